//! Sees attempts through, one at a time, whether or not the controller is there.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, anyhow};
use futures_util::StreamExt;
use inotify::{EventStream, Inotify, WatchMask};
use stoker_proto::Outcome;
use stoker_proto::{Job, Report};
use tokio::sync::watch;
use tonic::transport::Channel;
use tonic::{Code, Status};

use crate::journal::{AttemptId, Entry, Journal};
use crate::state::StateDir;
use crate::survey::Surveyor;
use crate::systemd::{Bus, Transient};
use crate::{apply, blobs, cloud_init};

/// How often a running attempt's unit is looked at. Results arrive by inotify; this finds a unit that died without one.
const LOOK_IN: Duration = Duration::from_secs(1);

/// How long after its timeout systemd stops a unit whose `apply` has not stopped by itself.
const OVERTIME: Duration = Duration::from_secs(30);

/// How long a step waits for cloud-init.
const FIRST_BOOT: Duration = Duration::from_secs(30 * 60);

pub struct Worker {
    pub journal: Journal,
    pub surveyor: Arc<Surveyor>,
    /// The connection that blobs are fetched over, while there is one.
    pub channel: watch::Sender<Option<Channel>>,
    state: StateDir,
    /// Taken at start, because the kernel's name for the file changes when an upgrade replaces it.
    program: String,
    bus: Arc<Bus>,
    /// Held by the attempt that runs. Tokio's lock is first come, first served.
    turn: tokio::sync::Mutex<()>,
    attempts: Mutex<HashMap<AttemptId, Active>>,
    progress: watch::Sender<()>,
    ended: watch::Sender<()>,
}

struct Active {
    cancel: watch::Sender<bool>,
    waiting: String,
    /// A result that the disk would not take.
    unsaved: Option<Report>,
}

impl Worker {
    /// Takes up the attempts that had started when the last agent stopped. One that had not waits for the
    /// controller's word, since it may have been cancelled meanwhile.
    pub fn new(state: &StateDir) -> anyhow::Result<Arc<Self>> {
        let bus = Arc::new(Bus::default());
        let worker = Arc::new(Self {
            journal: Journal::new(state),
            surveyor: Arc::new(Surveyor::new(state.clone(), bus.clone())),
            channel: watch::Sender::new(None),
            state: state.clone(),
            program: std::env::current_exe()?
                .into_os_string()
                .into_string()
                .map_err(|_| anyhow!("the agent's path is not UTF-8"))?,
            bus,
            turn: tokio::sync::Mutex::default(),
            attempts: Mutex::default(),
            progress: watch::Sender::new(()),
            ended: watch::Sender::new(()),
        });
        for id in worker.journal.held()? {
            let entry = worker.journal.entry(&id);
            if entry.started()? {
                worker.take_up(id, Job::default(), entry.cancelled()?);
            }
        }
        Ok(worker)
    }

    pub fn start(self: &Arc<Self>, id: AttemptId, job: Job) {
        self.take_up(id, job, false);
    }

    pub fn cancel(self: &Arc<Self>, id: AttemptId) {
        self.take_up(id, Job::default(), true);
    }

    pub fn acknowledge(&self, id: &AttemptId) {
        self.attempts().retain(|other, active| other != id || active.unsaved.is_none());
        if let Err(error) = self.journal.settle(id) {
            tracing::warn!("cannot clear attempt {id} from the journal: {error}");
        }
        self.ended.send_replace(());
    }

    /// Wakes when an attempt's log, wait or result has changed.
    pub fn progress(&self) -> watch::Receiver<()> {
        self.progress.subscribe()
    }

    /// Wakes when an attempt has been acknowledged.
    pub fn ended(&self) -> watch::Receiver<()> {
        self.ended.subscribe()
    }

    pub fn waiting(&self, id: &AttemptId) -> String {
        let own = self.attempts().get(id).map(|active| active.waiting.clone()).filter(|reason| !reason.is_empty());
        own.unwrap_or_else(|| self.journal.entry(id).waiting())
    }

    pub fn result(&self, id: &AttemptId) -> Option<Report> {
        let stored = self.journal.entry(id).result();
        let stored = stored
            .unwrap_or_else(|error| Some(report(Outcome::Interrupted, format!("its result cannot be read: {error}"))));
        stored.or_else(|| self.attempts().get(id)?.unsaved.clone())
    }

    fn attempts(&self) -> MutexGuard<'_, HashMap<AttemptId, Active>> {
        self.attempts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn set_waiting(&self, id: &AttemptId, reason: String) {
        if let Some(active) = self.attempts().get_mut(id) {
            active.waiting = reason;
        }
        self.progress.send_replace(());
    }

    fn take_up(self: &Arc<Self>, id: AttemptId, job: Job, cancel: bool) {
        if self.result(&id).is_some() {
            return;
        }
        let mut attempts = self.attempts();
        if let Some(active) = attempts.get(&id) {
            active.cancel.send_if_modified(|cancelled| cancel && !std::mem::replace(cancelled, true));
            return;
        }
        let (cancel, cancelled) = watch::channel(cancel);
        attempts.insert(id.clone(), Active { cancel, waiting: String::new(), unsaved: None });
        tokio::spawn(self.clone().see_through(id, job, cancelled));
    }

    async fn see_through(self: Arc<Self>, id: AttemptId, job: Job, mut cancelled: watch::Receiver<bool>) {
        let entry = self.journal.entry(&id);
        let mut turn = None;
        let launch = async {
            self.await_cloud_init(&id, &job).await?;
            turn = Some(self.await_turn(&id).await);
            self.launch(&id, &job).await
        };
        let unlaunched = tokio::select! {
            biased;
            _ = cancelled.wait_for(|cancelled| *cancelled) => Some(report(Outcome::Cancelled, "cancelled before it started".into())),
            launched = launch => launched.err().map(|error| report(Outcome::Failed, format!("{error:#}"))),
        };
        self.set_waiting(&id, String::new());
        // Whoever makes the start mark writes the result. If `apply` has it, the attempt is running after all.
        let own_result = match unlaunched {
            Some(report) if entry.mark_started().unwrap_or(true) => Some(report),
            _ => self.follow(&id, &entry, cancelled).await,
        };
        let unsaved = own_result.filter(|report| entry.finish(report).is_err());
        match (unsaved, self.attempts()) {
            (None, mut attempts) => drop(attempts.remove(&id)),
            (unsaved, mut attempts) => drop(attempts.entry(id).and_modify(|active| active.unsaved = unsaved)),
        }
        self.surveyor.forget_ledger();
        self.progress.send_replace(());
        if turn.is_some()
            && let Err(error) = self.prune_blobs(&job)
        {
            tracing::warn!("cannot remove unused source files: {error:#}");
        }
    }

    /// A command does not wait, so that an operator can look into a first boot that hangs.
    async fn await_cloud_init(&self, id: &AttemptId, job: &Job) -> anyhow::Result<()> {
        let finished = async {
            while !job.stack.is_empty()
                && !self.journal.entry(id).started()?
                && cloud_init::is_running(&self.bus).await?
            {
                self.set_waiting(id, "cloud-init has not finished".into());
                tokio::time::sleep(LOOK_IN).await;
            }
            Ok(())
        };
        tokio::time::timeout(FIRST_BOOT, finished)
            .await
            .with_context(|| format!("cloud-init did not finish within {}", humantime::format_duration(FIRST_BOOT)))?
    }

    async fn await_turn(&self, id: &AttemptId) -> tokio::sync::MutexGuard<'_, ()> {
        if let Ok(turn) = self.turn.try_lock() {
            return turn;
        }
        self.set_waiting(id, "the node is busy with another task".into());
        self.turn.lock().await
    }

    async fn launch(&self, id: &AttemptId, job: &Job) -> anyhow::Result<()> {
        let entry = self.journal.entry(id);
        if entry.started()? {
            return Ok(());
        }
        let timeout = Duration::from_millis(job.timeout_ms);
        tokio::time::timeout(timeout, self.fetch_blobs(id, job))
            .await
            .context("timed out while fetching the step's files")??;
        entry.record(job).context("cannot record the attempt in the journal")?;
        self.start_unit(id, job, &[]).await
    }

    async fn start_unit(&self, id: &AttemptId, job: &Job, options: &[&str]) -> anyhow::Result<()> {
        let name = apply::name(id);
        let description = if job.stack.is_empty() {
            "Stoker command".into()
        } else {
            format!("Stoker step {}/{}", job.stack, job.step)
        };
        let (state, id) = (self.state.root().display().to_string(), id.to_string());
        let command: Vec<_> = [&self.program, "--state-dir", &state, "apply", &id]
            .iter()
            .chain(options)
            .map(ToString::to_string)
            .collect();
        // Reverting a step may take as long as applying it.
        let reverting = if job.confirm_ms > 0 { job.confirm_ms.saturating_add(job.timeout_ms) } else { 0 };
        let limit = Duration::from_millis(job.timeout_ms.saturating_add(reverting)) + OVERTIME;
        let transient = Transient {
            unit: &format!("{name}.service"),
            description: &description,
            command: &command,
            scratch: &name,
            limit,
        };
        tracing::info!("starting {}: {description}", transient.unit);
        self.bus.call(|systemd| async move { systemd.start_transient(transient).await }).await
    }

    /// A step with `confirm` that was cut short may have locked the node out for good, so that part is still done.
    async fn resume_confirm(&self, id: &AttemptId, entry: &Entry) -> bool {
        match (entry.job(), entry.previous()) {
            (Ok(Some(job)), Ok(Some(_))) => self.start_unit(id, &job, &["--confirm-only"]).await.is_ok(),
            _ => false,
        }
    }

    async fn fetch_blobs(&self, id: &AttemptId, job: &Job) -> anyhow::Result<()> {
        let mut channels = self.channel.subscribe();
        for (path, blob) in blobs::of(job) {
            while !blobs::path(&self.state, blob)?.try_exists()? {
                self.set_waiting(id, "the node is fetching the step's files".into());
                let channel = channels.wait_for(Option::is_some).await?.clone().context("no connection")?;
                match blobs::fetch(&self.state, channel, blob).await {
                    Err(error) if error.downcast_ref::<Status>().is_some_and(is_passing) => {
                        tokio::time::sleep(LOOK_IN).await
                    }
                    fetched => fetched.with_context(|| format!("cannot fetch {path}"))?,
                }
            }
        }
        Ok(())
    }

    /// Waits for `apply` to store a result. If its unit ends without one, gives the result to store.
    async fn follow(&self, id: &AttemptId, entry: &Entry, mut cancelled: watch::Receiver<bool>) -> Option<Report> {
        let unit = &format!("{}.service", apply::name(id));
        let mut events = watch_folder(entry)
            .inspect_err(|error| tracing::warn!("cannot watch attempt {id}, so its news will be late: {error}"))
            .ok();
        let mut look_in = tokio::time::interval_at(tokio::time::Instant::now() + LOOK_IN, LOOK_IN);
        let (mut stopping, mut resumed) = (false, false);
        while self.result(id).is_none() {
            self.progress.send_replace(());
            if *cancelled.borrow_and_update() && !stopping {
                let marked = entry.mark_cancelled();
                stopping = self.bus.call(|systemd| async move { systemd.request_stop(unit).await }).await.is_ok()
                    && marked.is_ok();
            }
            tokio::select! {
                Some(Ok(_)) = async { events.as_mut()?.next().await } => {}
                Ok(()) = cancelled.changed() => {}
                _ = look_in.tick() => {
                    let alive = self.bus.call(|systemd| async move { systemd.alive(unit).await }).await;
                    if alive.is_ok_and(|alive| !alive) && self.result(id).is_none() {
                        if resumed || !self.resume_confirm(id, entry).await {
                            return Some(vanished(entry, unit));
                        }
                        resumed = true;
                    }
                }
            }
        }
        None
    }

    /// Keeps what steps use, and what this job had begun to fetch, for its next attempt.
    fn prune_blobs(&self, job: &Job) -> anyhow::Result<()> {
        let ledger = self.surveyor.ledger()?;
        let used =
            ledger.steps.values().flat_map(|record| &record.blobs).chain(blobs::of(job).map(|(_, blob)| &blob.digest));
        Ok(blobs::prune(&self.state, &used.map(String::as_str).collect())?)
    }
}

fn watch_folder(entry: &Entry) -> std::io::Result<EventStream<[u8; 1024]>> {
    let inotify = Inotify::init()?;
    inotify.watches().add(entry.folder(), WatchMask::MODIFY | WatchMask::MOVED_TO)?;
    inotify.into_event_stream([0; 1024])
}

/// The result of an attempt whose unit is gone and left none.
fn vanished(entry: &Entry, unit: &str) -> Report {
    match (entry.mark_started(), entry.cancelled()) {
        (_, Ok(true)) => report(Outcome::Cancelled, "cancelled".into()),
        (Ok(true), _) => {
            report(Outcome::Failed, format!("{unit} ended before it began the step; see the node's journal"))
        }
        (Err(error), _) => report(Outcome::Failed, format!("the attempt cannot be marked as started: {error}")),
        (Ok(false), _) => report(Outcome::Interrupted, apply::CUT_SHORT.into()),
    }
}

fn is_passing(status: &Status) -> bool {
    !matches!(status.code(), Code::PermissionDenied | Code::NotFound | Code::DataLoss)
}

fn report(outcome: Outcome, message: String) -> Report {
    Report { outcome: outcome.into(), message, ..Report::default() }
}
