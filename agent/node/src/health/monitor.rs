//! Runs the steps' checks side by side between deployments, so that a slow one hides no other step's failure.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::{Mutex, MutexGuard};
use stoker_model::step::Step;
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;

use super::check::{self, CheckFailure};
use crate::inspect::Inspector;
use crate::ledger::StepKey;
use crate::{applied, probe};

/// How many checks may be running at once.
const AT_ONCE: usize = 64;

/// A check has this long to itself before the next starts. So quick checks take turns, and cause no spike of load.
const HEAD_START: Duration = Duration::from_millis(100);

/// How long a probe waits for the checks that it has started. A slower one counts with its previous result.
const LOOK_LIMIT: Duration = Duration::from_secs(1);

/// It outlives the streams to the controller, so that a check which hangs is not started over with each.
pub struct Monitor {
    checks: Mutex<BTreeMap<StepKey, Watched>>,
    places: Arc<Semaphore>,
}

struct Watched {
    /// The step's success that the check belongs to. What was found before a later one says nothing.
    succeeded_at: u64,
    latest: Latest,
}

/// The latest result of a check. Its sender is dropped when the running try ends.
type Latest = watch::Receiver<Result<(), CheckFailure>>;

impl Default for Monitor {
    fn default() -> Self {
        Self { checks: Mutex::default(), places: Arc::new(Semaphore::new(AT_ONCE)) }
    }
}

impl Monitor {
    /// What is wrong with each step that is not healthy.
    pub async fn look(&self, inspector: &Inspector) -> anyhow::Result<BTreeMap<StepKey, String>> {
        let ledger = inspector.ledger()?;
        self.checks()
            .retain(|key, watched| ledger.steps.get(key).is_some_and(|it| it.succeeded_at == watched.succeeded_at));
        let mut troubles = BTreeMap::new();
        let mut started = Vec::new();
        for (key, record) in &ledger.steps {
            match step_to_check(inspector, key).await {
                Ok(Some(step)) => {
                    if let Some(latest) = self.start(inspector, key, step, record.succeeded_at) {
                        drop(timeout(HEAD_START, ended(latest.clone())).await);
                        started.push(latest);
                    }
                }
                Ok(None) => {
                    self.checks().remove(key);
                }
                Err(trouble) => {
                    troubles.insert(key.clone(), format!("{trouble:#}"));
                }
            }
        }
        drop(timeout(LOOK_LIMIT, join_all(started.into_iter().map(ended))).await);
        for (key, watched) in self.checks().iter() {
            if let Err(failure) = &*watched.latest.borrow() {
                troubles.entry(key.clone()).or_insert_with(|| failure.to_string());
            }
        }
        Ok(troubles)
    }

    /// Whether the last try at the step's check used up its time.
    pub fn hangs(&self, key: &StepKey) -> bool {
        self.checks()
            .get(key)
            .is_some_and(|watched| watched.latest.borrow().as_ref().is_err_and(|failure| failure.hangs))
    }

    /// Gives `None` if the previous try is still running.
    fn start(&self, inspector: &Inspector, key: &StepKey, step: Step, succeeded_at: u64) -> Option<Latest> {
        let mut checks = self.checks();
        let previous = match checks.get(key) {
            Some(watched) if watched.latest.has_changed().is_ok() => return None,
            Some(watched) => watched.latest.borrow().clone(),
            None => Ok(()),
        };
        let (result, latest) = watch::channel(previous);
        checks.insert(key.clone(), Watched { succeeded_at, latest: latest.clone() });
        let places = self.places.clone();
        let state = inspector.state.clone();
        let key = key.clone();
        tokio::spawn(async move {
            let _place = places.acquire().await;
            drop(result.send(check::run(&state, &key, &step, probe::time_limit(&step)).await));
        });
        Some(latest)
    }

    fn checks(&self) -> MutexGuard<'_, BTreeMap<StepKey, Watched>> {
        self.checks.lock()
    }
}

/// Fails if a service of the step is not up. Gives `None` if there is no check to try.
async fn step_to_check(inspector: &Inspector, key: &StepKey) -> anyhow::Result<Option<Step>> {
    let Some(step) = applied::step(&inspector.state, key)? else { return Ok(None) };
    super::services(inspector, &step, false).await?;
    Ok(step.check.is_some().then_some(step))
}

async fn ended(mut latest: Latest) {
    drop(latest.changed().await);
}
