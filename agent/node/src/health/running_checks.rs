//! Runs the steps' checks side by side between deployments, so that a slow one hides no other step's failure.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use stoker_model::step::{Check, Shell};
use tokio::sync::{Semaphore, watch};

use super::check::{self, CheckFailure};
use crate::ledger::{Ledger, StepKey};

/// The time between tries at a check that has no `interval`.
const USUAL_INTERVAL: Duration = Duration::from_secs(5);
/// How many checks may be running at once.
const AT_ONCE: usize = 64;

#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct CheckId {
    pub step: StepKey,
    /// Among the step's checks.
    pub position: usize,
}

pub struct RunningChecks {
    checks: BTreeMap<CheckId, Watched>,
    slots: Arc<Semaphore>,
}

struct Watched {
    /// The step's success that the check belongs to. What was found before a later one says nothing.
    succeeded_at: u64,
    interval: Duration,
    /// `None` if the check is due, whatever its interval.
    last_try: Option<Instant>,
    latest: Latest,
}

/// The latest result of a check. Its sender is dropped when the running try ends.
pub type Latest = watch::Receiver<Result<(), CheckFailure>>;

impl Default for RunningChecks {
    fn default() -> Self {
        Self { checks: BTreeMap::new(), slots: Arc::new(Semaphore::new(AT_ONCE)) }
    }
}

impl RunningChecks {
    pub fn forget_outdated(&mut self, ledger: &Ledger) {
        self.checks
            .retain(|id, watched| ledger.steps.get(&id.step).is_some_and(|it| it.succeeded_at == watched.succeeded_at));
    }

    pub fn make_all_due(&mut self) {
        self.checks.values_mut().for_each(|watched| watched.last_try = None);
    }

    /// The shortest time between two tries at any check.
    pub fn shortest_interval(&self) -> Duration {
        self.checks.values().map(|watched| watched.interval).fold(USUAL_INTERVAL, Duration::min)
    }

    /// Gives `None` if the check is not due, or its previous try is still running.
    pub fn start(&mut self, id: CheckId, check: &Check, shell: &Shell, succeeded_at: u64) -> Option<Latest> {
        let interval = check.interval.unwrap_or(USUAL_INTERVAL);
        let is_recent = |tried: Instant| tried.elapsed() < interval;
        let previous = match self.checks.get(&id) {
            Some(watched) if watched.last_try.is_some_and(is_recent) || watched.latest.has_changed().is_ok() => {
                return None;
            }
            Some(watched) => watched.latest.borrow().clone(),
            None => Ok(()),
        };
        let (result, latest) = watch::channel(previous);

        self.checks
            .insert(id, Watched { succeeded_at, interval, last_try: Some(Instant::now()), latest: latest.clone() });
        let slots = self.slots.clone();
        let check = check.clone();
        let shell = shell.clone();
        tokio::spawn(async move {
            let _slot = slots.acquire().await;
            drop(result.send(check::run(&check, &shell, check.try_limit()).await));
        });
        Some(latest)
    }

    /// Whether the last try at the check used up its time.
    pub fn hangs(&self, id: &CheckId) -> bool {
        self.checks.get(id).is_some_and(|watched| watched.latest.borrow().as_ref().is_err_and(|failure| failure.hangs))
    }

    /// Each check whose last try has failed, with the reason.
    pub fn failures(&self) -> impl Iterator<Item = (StepKey, String)> {
        self.checks.iter().filter_map(|(id, watched)| {
            Some((id.step.clone(), watched.latest.borrow().as_ref().err()?.trouble.reason.clone()))
        })
    }

    /// For a step whose services are down. Once they are up, its checks are tried at once.
    pub fn make_due(&mut self, step: &StepKey) {
        self.checks.iter_mut().filter(|(id, _)| id.step == *step).for_each(|(_, watched)| watched.last_try = None);
    }
}
