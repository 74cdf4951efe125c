//! Drives the scheduler: takes a batch of commands, stores what they caused in one commit, and only then sends messages
//! and answers. It knows neither gRPC nor SQL.
//!
//! [`State`] is all that a commit covers, and it does no I/O. Beside the scheduler it has the operators, the webhooks, the
//! events, the secrets and the open logs. [`Engine`] is the handle by which the server gives it [`Command`]s and asks it
//! questions.
//!
//! While the store takes no writes, the engine is *stalled*. It answers questions from what was stored and keeps the
//! nodes' streams, but refuses every change and passes over what nodes report. They report it again afterwards. With a
//! shared database it stops instead, since another controller may be able to write.

pub mod authorities;
mod command;
mod driver;
mod error;
pub mod events;
mod handle;
pub mod logs;
mod published;
mod renders;
mod request;
pub mod secrets;
mod state;
mod store;
mod streams;
pub mod team;
#[cfg(test)]
mod tests;
pub mod webhooks;

pub use self::command::Command;
pub use self::driver::Setup;
pub use self::error::Error;
pub use self::handle::Engine;
pub use self::published::PublishedState;
pub use self::renders::{Renderer, Rendering};
pub use self::request::NodeMessage;
pub use self::state::State;
pub use self::store::{Record, Snapshot, Store};
pub use self::streams::{Outbox, StreamEnd};
