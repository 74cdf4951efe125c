//! systemd's units as steps see them: with their aliases and companions, and with the ledger's record of each.

mod control;
mod directives;
mod failure;
mod keep_down;
mod observe;

pub use self::control::{reload, restart, set_boot, stop, stop_and_disable, stop_with_companions};
pub use self::directives::{verify_directives, verify_environments};
pub use self::failure::{failure, journal};
pub use self::keep_down::let_start;
pub use self::observe::{
    amiss, is_wanted_by_others, observe, refuse_conflicts, status, to_drain, to_retire, undeclared_sockets,
};
