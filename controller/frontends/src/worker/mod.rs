//! Worker processes, in which every stack is compiled and rendered.
//!
//! A template is a program that a user wrote. It may overflow the stack, fill the memory or never end, so neither the
//! server nor the command line runs one. Each starts this same program again as a worker, which puts [limits] on
//! itself, and talks to it over its standard input and output.
//!
//! [limits]: crate::limits

mod child;
mod process;
mod protocol;
mod session;

pub use self::child::{ARGUMENT, main};
pub use self::process::{Failure, Worker};
pub use self::protocol::{Draft, Remember};
pub use self::session::Session;
