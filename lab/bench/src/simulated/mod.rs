//! Thousands of simulated agents, which all run on one thread of a process.

mod agent;

use std::fs;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use prost::Message;
use stoker_proto::{JoinToken, TOKEN_PREFIX};
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use self::agent::Agent;

/// How many enrol at once.
const ENROLLING: usize = 64;

/// What the agents have done, together.
#[derive(Default)]
pub struct Counts {
    pub connected: AtomicUsize,
    pub inspected: AtomicUsize,
    pub probed: AtomicUsize,
    /// How many jobs have been carried out, and how many of those for the second time.
    pub applied: AtomicUsize,
    pub repeated: AtomicUsize,
}

/// What an agent needs to enrol.
pub struct Invitation {
    token: JoinToken,
    authority: String,
}

impl Invitation {
    /// The authority's certificate is taken from an operator file.
    pub fn new(token: &str, operator_file: &Path) -> anyhow::Result<Self> {
        let token = BASE64_URL_SAFE_NO_PAD.decode(token.trim().trim_start_matches(TOKEN_PREFIX))?;
        let operator: toml::Table = fs::read_to_string(operator_file)?.parse()?;
        let authority = operator.get("authority").and_then(toml::Value::as_str).context("it has no authority")?;
        Ok(Self { token: JoinToken::decode(token.as_slice())?, authority: authority.into() })
    }
}

/// Dropping it stops the agents.
pub struct Agents {
    pub counts: Arc<Counts>,
    runtime: Handle,
    _running: oneshot::Sender<()>,
}

impl Agents {
    /// They will be in the calling thread's network.
    pub fn none() -> anyhow::Result<Self> {
        let (running, stopped) = oneshot::channel();
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let agents = Self { counts: Arc::default(), runtime: runtime.handle().clone(), _running: running };
        std::thread::spawn(move || runtime.block_on(stopped));
        Ok(agents)
    }

    /// Returns when the new agents, `simulated-NUMBER`, are connected.
    pub fn add(&self, invitation: Invitation, numbers: Range<u32>) -> anyhow::Result<()> {
        let wanted = self.counts.connected.load(Ordering::Relaxed) + numbers.len();
        self.runtime.block_on(self.runtime.spawn(enrol(Arc::new(invitation), numbers, self.counts.clone())))??;
        await_count(&self.counts.connected, wanted)
    }
}

pub fn await_count(count: &AtomicUsize, wanted: usize) -> anyhow::Result<()> {
    let began = Instant::now();
    while count.load(Ordering::Relaxed) < wanted {
        ensure!(began.elapsed() < Duration::from_secs(300), "only {count:?} of {wanted} came");
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}

async fn enrol(invitation: Arc<Invitation>, mut numbers: Range<u32>, counts: Arc<Counts>) -> anyhow::Result<()> {
    let mut enrolling = JoinSet::new();
    loop {
        let next = numbers.by_ref().take(ENROLLING - enrolling.len());
        enrolling.extend(next.map(|number| Agent::enrol(invitation.clone(), number, counts.clone())));
        let Some(enrolled) = enrolling.join_next().await else { return Ok(()) };
        tokio::spawn(enrolled?.context("a simulated agent could not enrol")?.run());
    }
}
