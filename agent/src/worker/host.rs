//! What the agent asks of the machine that it is on, apart from the journal. A simulation stands in for it.

use std::collections::BTreeMap;

use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use stoker_model::job::Job;
use stoker_model::protocol::{AttemptId, Finding, Health, HealthProbe, ScriptEnding, TrafficScript};
use stoker_node::journal::Entry;
use stoker_node::ledger::Ledger;

/// Says what holds an attempt up.
pub type Waiting<'a> = &'a (dyn Fn(&str) + Sync);

#[tonic::async_trait]
pub trait Host: Send + Sync + 'static {
    /// Changes with every boot.
    fn boot(&self) -> &str;

    /// As in [`stoker_model::protocol::Hello`].
    fn generations(&self) -> BTreeMap<String, i64>;

    async fn inspect(&self, job: Job) -> Finding;

    /// `rehearsal` is the ledger as earlier previews would leave it.
    async fn preview(&self, job: Job, rehearsal: &mut Option<Ledger>) -> Finding;

    async fn probe(&self, probe: HealthProbe) -> Health;

    /// The script takes its place among those for its member before this returns, and goes on if the future is dropped.
    fn run_traffic_script(&self, script: TrafficScript) -> BoxFuture<'static, ScriptEnding>;
    /// Before the attempt takes its turn.
    async fn await_readiness(&self, job: &Job, waiting: Waiting<'_>) -> anyhow::Result<()>;

    async fn fetch_files(&self, job: &Job, waiting: Waiting<'_>) -> anyhow::Result<()>;

    /// Starts the process that calls [`Entry::carry_out`]. One that is there already counts as started.
    async fn start_unit(&self, id: &AttemptId, job: &Job, resume: bool) -> anyhow::Result<()>;

    /// Asks for a stop, without waiting for it.
    async fn stop_unit(&self, id: &AttemptId) -> anyhow::Result<()>;

    async fn is_alive(&self, id: &AttemptId) -> anyhow::Result<bool>;

    /// Yields when the unit has written to the entry.
    fn news(&self, entry: &Entry) -> BoxStream<'static, ()>;

    /// Asking twice does no harm.
    async fn reboot(&self) -> anyhow::Result<()>;

    /// After an attempt; with its job, if it had its turn and no other attempt has.
    fn tidy(&self, job: Option<&Job>);
}
