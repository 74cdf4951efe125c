//! Sees attempts through, each in its turn, whether or not the controller is there. It keeps to the journal, and
//! leaves all else on the node to its [`Host`].

mod fetch;
mod host;
mod node;
mod traffic;
mod turns;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures_util::StreamExt;
use parking_lot::{Mutex, MutexGuard};
use stoker_model::job::{Job, Work};
use stoker_model::protocol::{AttemptId, Outcome, Report};
use stoker_node::apply;
use stoker_node::journal::{Entry, Journal};
use tokio::sync::watch;
use tokio::time::Instant;

pub use self::host::{Host, Waiting};
pub use self::node::Node;
use self::turns::{Turn, Turns};

/// How often a running attempt's unit is looked at. Its news comes by itself; this finds a unit that died without any.
const LOOK_IN: Duration = Duration::from_secs(1);

/// How long a node may take to go down for a reboot.
const SHUTDOWN: Duration = Duration::from_secs(10 * 60);

pub struct Worker<H> {
    pub journal: Journal,
    pub host: H,
    turns: Turns,
    attempts: Mutex<HashMap<AttemptId, Active>>,
    progress: watch::Sender<()>,
    ended: watch::Sender<()>,
}

struct Active {
    cancel: watch::Sender<bool>,
    waiting: String,
}

/// What has been tried for an attempt whose unit is gone and left no result.
#[derive(Default)]
struct Rescue {
    resumed: bool,
    resume_error: Option<anyhow::Error>,
    rebooting_since: Option<Instant>,
}

impl<H: Host> Worker<H> {
    /// Takes up the attempts that had started when the last agent stopped. One that had not waits for the
    /// controller's word, since it may have been cancelled meanwhile.
    pub fn new(journal: Journal, host: H) -> std::io::Result<Arc<Self>> {
        let worker = Arc::new(Self {
            journal,
            host,
            turns: Turns::default(),
            attempts: Mutex::default(),
            progress: watch::Sender::new(()),
            ended: watch::Sender::new(()),
        });
        for id in worker.journal.held()? {
            let entry = worker.journal.entry(&id);
            if entry.started()? {
                worker.take_up(id, entry.job().ok().flatten().unwrap_or_default(), entry.cancelled()?);
            } else if let Ok(Some(job)) = entry.job() {
                tokio::spawn(worker.clone().adopt(id, job));
            }
        }
        Ok(worker)
    }

    /// The last agent may have started a unit that has yet to make its mark. That must hold the turn too.
    async fn adopt(self: Arc<Self>, id: AttemptId, job: Job) {
        if self.host.is_alive(&id).await.unwrap_or(false) {
            self.start(id, job);
        }
    }

    pub fn start(self: &Arc<Self>, id: AttemptId, job: Job) {
        self.take_up(id, job, false);
    }

    pub fn cancel(self: &Arc<Self>, id: AttemptId) {
        self.take_up(id, Job::default(), true);
    }

    pub fn acknowledge(&self, id: &AttemptId) {
        if let Err(error) = self.journal.settle(id) {
            tracing::warn!("cannot clear attempt {id} from the journal: {error}");
        }
        self.ended.send_replace(());
    }

    /// The attempts that have not been acknowledged. One that waits to begin is not in the journal yet.
    pub fn held(&self) -> std::io::Result<BTreeSet<AttemptId>> {
        Ok(self.journal.held()?.into_iter().chain(self.attempts().keys().cloned()).collect())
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
        let unreadable = |error| Some(Report::new(Outcome::Interrupted, format!("its result cannot be read: {error}")));
        self.journal.entry(id).result().unwrap_or_else(unreadable)
    }

    fn attempts(&self) -> MutexGuard<'_, HashMap<AttemptId, Active>> {
        self.attempts.lock()
    }

    fn set_waiting(&self, id: &AttemptId, reason: &str) {
        if let Some(active) = self.attempts().get_mut(id) {
            active.waiting = reason.into();
        }
        self.progress.send_replace(());
    }

    fn take_up(self: &Arc<Self>, id: AttemptId, job: Job, cancel: bool) {
        if self.result(&id).is_some() {
            // Its unit may have ended while nothing followed it.
            return self.progress.send_replace(());
        }
        let mut attempts = self.attempts();
        if let Some(active) = attempts.get(&id) {
            active.cancel.send_if_modified(|cancelled| cancel && !std::mem::replace(cancelled, true));
            return;
        }
        let (cancel, cancelled) = watch::channel(cancel);
        attempts.insert(id.clone(), Active { cancel, waiting: String::new() });
        tokio::spawn(self.clone().see_through(id, job, cancelled));
    }

    async fn see_through(self: Arc<Self>, id: AttemptId, job: Job, mut cancelled: watch::Receiver<bool>) {
        let entry = self.journal.entry(&id);
        let waiting = |reason: &str| self.set_waiting(&id, reason);
        // A command changes nothing that steps keep track of, and an operator may need it while a step hangs.
        let takes_turns = !matches!(job.work, Work::Command(_));
        let mut turn = (takes_turns && entry.started().unwrap_or(false)).then(|| self.turns.join(&id, &job, true));
        let launch = async {
            // A unit that the last agent started may begin, and even be settled, during any of these waits.
            let unbegun = || anyhow::Ok(!entry.started()? && self.result(&id).is_none());
            if unbegun()? {
                self.host.await_readiness(&job, &waiting).await?;
            }
            if takes_turns {
                turn.get_or_insert_with(|| self.turns.join(&id, &job, false)).wait(waiting).await;
            }
            if unbegun()? {
                self.host.fetch_files(&job, &waiting).await?;
            }
            if !self.is_taken_by_another_job(&id, &job).await? && unbegun()? {
                entry.record(&job).context("cannot record the attempt in the journal")?;
                self.host.start_unit(&id, &job, false).await?;
            }
            anyhow::Ok(())
        };
        let unlaunched = tokio::select! {
            biased;
            _ = cancelled.wait_for(|cancelled| *cancelled) => Some(Report::new(Outcome::Cancelled, "cancelled before it started")),
            launched = launch => launched.err().map(|error| failed(format!("{error:#}"))),
        };
        waiting("");
        // Whoever makes the start mark writes the result. Without the mark, a unit may be running after all.
        let own_result = match unlaunched {
            Some(report)
                if self.result(&id).is_none()
                    && entry.mark_started().unwrap_or_else(|_| matches!(entry.job(), Ok(None))) =>
            {
                Some(report)
            }
            _ => self.follow(&id, &entry, turn.as_ref(), cancelled).await,
        };
        while let Some(Err(error)) = own_result.as_ref().map(|report| entry.finish(report)) {
            waiting(&format!("the node cannot store the result: {error}"));
            tokio::time::sleep(LOOK_IN).await;
        }
        self.attempts().remove(&id);
        self.host.tidy(turn.as_ref().is_some_and(Turn::is_alone).then_some(&job));
        self.progress.send_replace(());
    }

    /// Whether a unit of the last agent is about to start the attempt with a different job. A controller that was
    /// restored from a backup can use one id for two jobs.
    async fn is_taken_by_another_job(&self, id: &AttemptId, job: &Job) -> anyhow::Result<bool> {
        match self.journal.entry(id).job() {
            Ok(Some(recorded)) if recorded.digest != job.digest => self.host.is_alive(id).await,
            _ => Ok(false),
        }
    }

    /// Waits for `apply` to store a result. If none can come, gives the result to store.
    async fn follow(
        &self,
        id: &AttemptId,
        entry: &Entry,
        turn: Option<&Turn>,
        mut cancelled: watch::Receiver<bool>,
    ) -> Option<Report> {
        let mut news = self.host.news(entry);
        let mut look_in = tokio::time::interval_at(Instant::now() + LOOK_IN, LOOK_IN);
        let mut stopping = false;
        let mut rescue = Rescue::default();
        while self.result(id).is_none() {
            if let Some(turn) = turn
                && entry.is_settling()
            {
                turn.begin_settling();
            }
            self.progress.send_replace(());
            let cancel = *cancelled.borrow_and_update();
            if cancel && !stopping {
                let marked = entry.mark_cancelled();
                stopping = self.host.stop_unit(id).await.is_ok() && marked.is_ok();
            }
            tokio::select! {
                biased;
                Ok(()) = cancelled.changed() => {}
                _ = look_in.tick() => {
                    if self.host.is_alive(id).await.is_ok_and(|alive| !alive) && self.result(id).is_none() {
                        let rescued = if cancel { Err(Report::new(Outcome::Cancelled, "cancelled")) } else { self.rescue(id, entry, &mut rescue).await };
                        if let Err(report) = rescued {
                            return Some(report);
                        }
                    }
                }
                Some(()) = news.next() => {}
            }
        }
        None
    }

    /// Keeps an attempt going whose unit is gone, or gives its result. It goes on over a reboot that it asked for.
    /// And one with `confirm` that was cut short may have locked the node out for good, so that part is still done.
    async fn rescue(&self, id: &AttemptId, entry: &Entry, rescue: &mut Rescue) -> Result<(), Report> {
        let read = || Ok((entry.job()?, entry.reboot()?, entry.previous()?));
        match read().map_err(|error: std::io::Error| vanished(id, entry, Some(error.into())))? {
            (_, Some(reboot), _) if reboot.boot == self.host.boot() => {
                self.set_waiting(id, "the node is rebooting");
                // A shutdown takes the bus away, so one refusal means nothing.
                let refusal = self.host.reboot().await.err().map(|error| format!(": {error:#}")).unwrap_or_default();
                if rescue.rebooting_since.get_or_insert_with(Instant::now).elapsed() > SHUTDOWN {
                    return Err(failed(format!(
                        "the node did not reboot within {}{refusal}",
                        humantime::format_duration(SHUTDOWN)
                    )));
                }
                Ok(())
            }
            (Some(job), reboot, previous) if (reboot.is_some() || previous.is_some()) && !rescue.resumed => {
                rescue.resumed = true;
                // systemd may have started the unit though its answer was lost. The next look shows that.
                rescue.resume_error = self.host.start_unit(id, &job, true).await.err();
                Ok(())
            }
            _ => Err(vanished(id, entry, rescue.resume_error.take())),
        }
    }
}

/// The result of an attempt whose unit is gone and left none.
fn vanished(id: &AttemptId, entry: &Entry, cause: Option<anyhow::Error>) -> Report {
    let because = |cause: Option<anyhow::Error>| cause.map(|cause| format!("; {cause:#}")).unwrap_or_default();
    let unbegun =
        |cause| failed(format!("{}.service ended before it began the step{}", apply::name(id), because(cause)));
    match entry.mark_started() {
        Ok(true) => unbegun(cause),
        Err(error) if entry.started().is_ok_and(|started| !started) => unbegun(Some(error.into())),
        _ => Report::new(Outcome::Interrupted, format!("{}{}", apply::CUT_SHORT, because(cause))),
    }
}

fn failed(message: String) -> Report {
    Report::new(Outcome::Failed, message)
}
