//! The node's local users and groups. They are read from its account files, and changed with the tools of shadow-utils.

mod commands;
mod database;
pub mod keys;
mod rules;

pub use self::commands::{create_user, modify_user};
pub use self::database::Accounts;
pub use self::rules::{DesiredUser, UserChange};
