//! The real [`Host`]: systemd, the ledger, and files from the controller.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use inotify::{Inotify, WatchMask};
use stoker_model::job::Job;
use stoker_model::protocol::{AttemptId, Finding, Health, HealthProbe, ScriptEnding, TrafficScript};
use stoker_model::timeouts::PLAN_CHECK;
use stoker_node::health::Monitor;
use stoker_node::inspect::Inspector;
use stoker_node::journal::Entry;
use stoker_node::ledger::{Ledger, StepKey};
use stoker_node::state::StateDir;
use stoker_node::systemd::{Bus, Transient};
use stoker_node::{apply, blobs, cloud_init, facts};
use tokio::sync::watch;
use tonic::transport::Channel;
use tonic::{Code, Status};

use super::fetch::{SMALL_AT_ONCE, fetch, fetch_small};
use super::traffic::TrafficScripts;
use super::{Host, Waiting};

/// How long after its timeout systemd stops a unit whose `apply` has not stopped by itself.
const OVERTIME: Duration = Duration::from_secs(30);

/// How long a step waits for cloud-init.
const FIRST_BOOT: Duration = Duration::from_secs(30 * 60);

const BETWEEN_TRIES: Duration = Duration::from_secs(1);

pub struct Node {
    pub inspector: Arc<Inspector>,
    pub monitor: Monitor,
    /// The connection that blobs are fetched over, while there is one.
    pub channel: watch::Sender<Option<Channel>>,
    traffic: TrafficScripts,
    state: StateDir,
    /// Taken at start, because the kernel's name for the file changes when an upgrade replaces it.
    program: String,
    boot: String,
    bus: Arc<Bus>,
}

impl Node {
    pub fn new(state: &StateDir) -> anyhow::Result<Self> {
        let bus = Arc::new(Bus::default());
        let program = std::env::current_exe()?.into_os_string();
        let inspector = Arc::new(Inspector::new(state.clone(), bus.clone()));
        Ok(Self {
            monitor: Monitor::new(inspector.clone()),
            inspector,
            channel: watch::Sender::new(None),
            traffic: TrafficScripts::default(),
            state: state.clone(),
            program: program.into_string().map_err(|_| anyhow!("the agent's path is not UTF-8"))?,
            boot: facts::boot()?,
            bus,
        })
    }

    /// Keeps what steps use, and what this job had begun to fetch, for its next attempt.
    fn prune_blobs(&self, job: &Job) -> anyhow::Result<()> {
        let ledger = self.inspector.ledger()?;
        let of_steps = ledger
            .steps
            .values()
            .flat_map(|record| record.blobs.iter().chain(&record.earlier_downloads))
            .map(String::as_str);
        Ok(blobs::prune(&self.state, &of_steps.chain(job.work.step().into_iter().flat_map(blobs::digests)).collect())?)
    }
}

fn unit(id: &AttemptId) -> String {
    format!("{}.service", apply::name(id))
}

fn is_passing(status: &Status) -> bool {
    !matches!(status.code(), Code::PermissionDenied | Code::NotFound | Code::DataLoss)
}

#[tonic::async_trait]
impl Host for Node {
    fn boot(&self) -> &str {
        &self.boot
    }

    /// A ledger that cannot be read fails each of the node's tasks with the reason, so it need not keep the node away.
    fn generations(&self) -> BTreeMap<String, i64> {
        self.inspector.ledger().map(|ledger| ledger.node.generations.clone()).unwrap_or_default()
    }

    async fn inspect(&self, job: Job) -> Finding {
        self.inspector.inspect(&job).await
    }

    async fn preview(&self, job: Job, rehearsal: &mut Option<Ledger>) -> Finding {
        let mut finding = self.inspector.preview(&job, rehearsal).await;
        if finding.unchanged && finding.health.is_none() {
            let health = tokio::time::timeout(PLAN_CHECK, self.monitor.health(&StepKey::of(&job), false)).await;
            finding.health = health.ok();
        }
        finding
    }

    async fn probe(&self, probe: HealthProbe) -> Health {
        self.monitor.probe(&probe).await
    }

    fn run_traffic_script(&self, script: TrafficScript) -> BoxFuture<'static, ScriptEnding> {
        self.traffic.start(script)
    }

    /// A command does not wait, so that an operator can look into a first boot that hangs.
    async fn await_readiness(&self, job: &Job, waiting: Waiting<'_>) -> anyhow::Result<()> {
        let finished = async {
            while !job.stack.is_empty() && cloud_init::is_running(&self.bus).await? {
                waiting("cloud-init has not finished");
                tokio::time::sleep(BETWEEN_TRIES).await;
            }
            Ok(())
        };
        tokio::time::timeout(FIRST_BOOT, finished)
            .await
            .with_context(|| format!("cloud-init did not finish within {}", humantime::format_duration(FIRST_BOOT)))?
    }

    async fn fetch_files(&self, job: &Job, waiting: Waiting<'_>) -> anyhow::Result<()> {
        let mut channels = self.channel.subscribe();
        let fetch = async {
            let is_missing = |digest: &String| blobs::path(&self.state, digest).is_ok_and(|path| !path.exists());
            let small = blobs::of(job).filter(|(_, blob)| blob.is_small()).map(|(_, blob)| blob.digest.clone());
            for digests in Vec::from_iter(small.filter(is_missing).collect::<BTreeSet<_>>()).chunks(SMALL_AT_ONCE) {
                waiting("the node is fetching the step's files");
                let channel = channels.wait_for(Option::is_some).await?.clone().context("no connection")?;
                // What is still missing is fetched one by one below, which tries again and names the file that fails.
                if let Err(error) = fetch_small(&self.state, channel, digests).await {
                    tracing::debug!("cannot fetch the small files together: {error:#}");
                }
            }
            let mut bases = None;
            for (path, blob) in blobs::of(job) {
                let mut may_patch = !blob.is_small();
                while !blobs::path(&self.state, &blob.digest)?.try_exists()? {
                    waiting("the node is fetching the step's files");
                    let channel = channels.wait_for(Option::is_some).await?.clone().context("no connection")?;
                    let bases = bases.get_or_insert_with(|| blobs::Bases::for_job(job, &self.state));
                    let base = if may_patch { bases.pick(path, blob) } else { None };
                    match fetch(&self.state, channel, blob, base).await {
                        Err(error) if error.downcast_ref::<Status>().is_some_and(is_passing) => {
                            tokio::time::sleep(BETWEEN_TRIES).await
                        }
                        Err(error) if base.is_some() => {
                            tracing::warn!("cannot patch the earlier {path}, so all of it is fetched: {error:#}");
                            may_patch = false;
                        }
                        fetched => fetched.with_context(|| format!("cannot fetch {path}"))?,
                    }
                }
            }
            Ok(())
        };
        let timeout = job.timeout;
        tokio::time::timeout(timeout, fetch).await.context("timed out while fetching the step's files")?
    }

    async fn start_unit(&self, id: &AttemptId, job: &Job, resume: bool) -> anyhow::Result<()> {
        let description = if job.stack.is_empty() {
            "Stoker command".into()
        } else {
            format!("Stoker step {}/{}", job.stack, job.step)
        };
        let state = self.state.root().display().to_string();
        let mut command = vec![self.program.clone(), "--state-dir".into(), state, "apply".into(), id.to_string()];
        command.extend(resume.then(|| "--resume".into()));
        // Reverting a step may take as long as applying it.
        let reverting = if !job.confirm.is_zero() { job.confirm.saturating_add(job.timeout) } else { Duration::ZERO };
        let transient = Transient {
            unit: &unit(id),
            description: &description,
            command: &command,
            scratch: &apply::name(id),
            limit: job.timeout.saturating_add(reverting).saturating_add(OVERTIME),
            kill_mode: job.kill_mode(),
        };
        tracing::info!(
            stack = job.stack,
            step = job.step,
            unit = transient.unit,
            "starting {}: {description}",
            transient.unit
        );
        self.bus.call(|systemd| async move { systemd.start_transient(transient).await }).await
    }

    async fn stop_unit(&self, id: &AttemptId) -> anyhow::Result<()> {
        self.bus.call(|systemd| async move { systemd.request_stop(&unit(id)).await }).await
    }

    async fn is_alive(&self, id: &AttemptId) -> anyhow::Result<bool> {
        self.bus.call(|systemd| async move { systemd.alive(&unit(id)).await }).await
    }

    fn news(&self, entry: &Entry) -> BoxStream<'static, ()> {
        let watch = || {
            let inotify = Inotify::init()?;
            inotify.watches().add(entry.folder(), WatchMask::MODIFY | WatchMask::MOVED_TO)?;
            inotify.into_event_stream([0; 1024])
        };
        let events = watch().inspect_err(|error| {
            tracing::warn!("cannot watch {}, so its log and result will be late: {error}", entry.folder().display())
        });
        stream::iter(events).flatten().take_while(|event| std::future::ready(event.is_ok())).map(drop).boxed()
    }

    async fn reboot(&self) -> anyhow::Result<()> {
        self.bus.call(|systemd| async move { systemd.reboot().await }).await
    }

    fn tidy(&self, job: Option<&Job>) {
        self.inspector.forget_ledger();
        let Some(job) = job else { return };
        // The attempt may have been killed before it could.
        stoker_node::ledger::storage::remove_unused(&self.state);
        if let Err(error) = self.prune_blobs(job) {
            tracing::warn!("cannot remove unused source files: {error:#}");
        }
    }
}
