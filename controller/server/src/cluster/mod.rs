//! Several controllers on one database.
//!
//! The one that holds the lease is the *leader*: it runs the scheduler, and is the only one to write. Every other takes
//! connections too, and relays each call to it. A controller on SQLite is a cluster of one whose term never ends.
//!
//! What the leader does during its term is in [`crate::leader`].

mod follow;
mod leadership;
mod relay;
mod roster;

pub use self::follow::Follower;
pub use self::leadership::{Leadership, Term};
pub use self::relay::{PRESENCE, Relay, WEB, calls, pages, presence, silence};
pub use self::roster::Roster;
