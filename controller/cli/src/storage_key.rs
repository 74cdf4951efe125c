//! `storage-key rotate`.

use anyhow::Context;
use serde_json::json;

use super::server::Server;
use super::settings::Settings;
use super::{Outcome, arguments, text};

pub async fn rotate<S: Server>(state: arguments::State, json: bool) -> Outcome {
    stoker_logging::init();
    let settings = Settings::new(state)?;
    let database = settings.database::<S>()?;
    let share = if database.is_some() { " Copy it to every other controller." } else { "" };
    let path = S::rotate_storage_key(settings.state_dir, database).await.context("cannot rotate the storage key")?;
    if json {
        return text::print_json(&json!({"file": path.to_string_lossy()}));
    }
    text::print(format!(
        "The database has a new key, in {}.{share} Then start the controller, and make a new backup.",
        path.display()
    ))
}
