//! Works out a run before it touches a node. Nothing here changes the world.
//!
//! [`arrange`] picks the members and makes the [`layout`] of tasks. [`guard`], [`coverage`], [`drained`], [`limit`], [`lines`] and
//! [`once_per`] may object to it.
//! [`preview`] walks a layout for `controller plan`.

pub(crate) mod arrange;
pub(crate) mod coverage;
pub(crate) mod drained;
pub(crate) mod guard;
pub(crate) mod layout;
pub(crate) mod limit;
pub(crate) mod lines;
pub(crate) mod once_per;
pub mod preview;
