//! What the engine needs of a database.

use std::sync::Arc;

use stoker_model::names::WebhookName;
use stoker_redaction::SecretSet;
use stoker_scheduler::records::AttemptKey;

use super::authorities::AuthorityKeys;
use super::events::Event;
use super::logs::{LogPosition, LogRecord};
use super::team::Operator;
use super::webhooks::Webhook;

pub trait Store: Send + Sync + 'static {
    /// All that has been committed. The scheduler's plans and its `grace` are left for the engine to fill in.
    fn load(&self) -> impl Future<Output = anyhow::Result<Snapshot>> + Send;

    /// Stores all of the records or none.
    fn commit(&self, records: &[Record]) -> impl Future<Output = anyhow::Result<()>> + Send;

    /// Finds out whether commits would work again, and leaves nothing behind.
    fn try_writing(&self) -> impl Future<Output = anyhow::Result<()>> + Send;

    /// One of its errors, in words for an operator.
    fn describe(&self, error: &anyhow::Error) -> String;

    /// Whether other controllers may write to it.
    fn is_shared(&self) -> bool;
}

/// Where a variant has an `Option`, `None` deletes.
#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "most records are the large one")]
pub enum Record {
    /// Never one of the scheduler's events. Those get a number, and become [`Self::Event`].
    Scheduler(stoker_scheduler::records::Record),
    Event(Event),
    Log(LogRecord),
    Operator(String, Option<Operator>),
    Authorities(AuthorityKeys),
    Webhook(WebhookName, Option<Webhook>),
    /// By its id.
    Secrets(String, Option<Arc<SecretSet>>),
}

#[derive(Default)]
pub struct Snapshot {
    pub scheduler: stoker_scheduler::Snapshot,
    /// The number of the latest event.
    pub last_event: i64,
    /// Those of the attempts that have no result yet.
    pub logs: Vec<(AttemptKey, LogPosition)>,
    pub operators: Vec<Operator>,
    pub webhooks: Vec<Webhook>,
    pub secrets: Vec<Arc<SecretSet>>,
}
