//! Answers for the health of the node's steps: of one step when it is asked, and of all from time to time.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use stoker_model::protocol::{Health, HealthProbe};
use stoker_model::step::{Check, Step};
use tokio::sync::Notify;
use tokio::time::timeout;

use super::crashes::Crashes;
use super::running_checks::{CheckId, Latest, RunningChecks};
use super::trouble::Trouble;
use super::{check, services};
use crate::facts;
use crate::inspect::Inspector;
use crate::ledger::StepKey;

/// A check has this long to itself before the next starts. So quick checks take turns, and cause no spike of load.
const HEAD_START: Duration = Duration::from_millis(100);
/// How long a survey waits for the checks that it has started. A slower one counts with its previous result.
const SURVEY_LIMIT: Duration = Duration::from_secs(1);

/// What is wrong with each step that is not healthy.
type Troubles = BTreeMap<StepKey, String>;

/// It outlives the streams to the controller, so that a check which hangs is not started over with each.
pub struct Monitor {
    inspector: Arc<Inspector>,
    checks: Mutex<RunningChecks>,
    crashes: Mutex<Crashes>,
    last_survey: Mutex<Survey>,
    contradicted: Notify,
}

#[derive(Default)]
struct Survey {
    found: Troubles,
    /// With what the survey before had found.
    reported: Troubles,
}

impl Monitor {
    pub fn new(inspector: Arc<Inspector>) -> Self {
        Self {
            inspector,
            checks: Mutex::default(),
            crashes: Mutex::default(),
            last_survey: Mutex::default(),
            contradicted: Notify::new(),
        }
    }

    /// Answers the controller, with a fresh try at the checks.
    pub async fn probe(&self, probe: &HealthProbe) -> Health {
        let key = StepKey::new(&probe.stack, &probe.step);
        let health = self.health(&key, probe.updated && self.has_succeeded_in_this_boot(&key)).await;
        if matches!(health, Health::Unhealthy { .. }) != self.last_survey.lock().reported.contains_key(&key) {
            self.contradicted.notify_one();
        }
        health
    }

    /// A service may crash once at boot, before what it needs is up. That says nothing of its update.
    fn has_succeeded_in_this_boot(&self, key: &StepKey) -> bool {
        let (Ok(ledger), Ok(boot)) = (self.inspector.ledger(), facts::boot()) else { return false };
        ledger.steps.get(key).is_some_and(|record| record.succeeded_in == boot)
    }

    /// With `is_updated`, a run has just changed the step, so even one crash counts.
    pub async fn health(&self, key: &StepKey, is_updated: bool) -> Health {
        match self.inspector.outline(key) {
            Ok(None) => Health::New,
            Ok(Some(step)) => {
                self.examine(key, &step, is_updated).await.map_or_else(Health::from, |()| Health::Healthy)
            }
            Err(error) => Trouble::lasting(error.to_string()).into(),
        }
    }

    async fn examine(&self, key: &StepKey, step: &Step, is_updated: bool) -> Result<(), Trouble> {
        self.refuse_drained(key)?;
        services::examine(step, is_updated, &self.inspector, &self.crashes).await?;
        for (position, check) in step.checks.iter().enumerate() {
            let id = CheckId { step: key.clone(), position };
            // Every round waits for every node, so a check that is known to hang is not given its whole time again.
            let hangs = self.checks.lock().hangs(&id);
            let limit = if hangs { check.try_limit().min(Check::SHORTEST_TRY) } else { check.try_limit() };
            check::run(check, &step.shell, limit).await.map_err(|failure| failure.trouble)?;
        }
        Ok(())
    }

    /// Looks at every step, and tries the checks that are due. A step that flaps is up now and then, so it takes two good
    /// surveys in a row to be healthy again. With `afresh`, every check is due and earlier surveys count for nothing.
    pub async fn survey(&self, afresh: bool) -> anyhow::Result<Troubles> {
        let ledger = self.inspector.ledger()?;
        self.checks.lock().forget_outdated(&ledger);
        if afresh {
            self.checks.lock().make_all_due();
        }
        let mut found = Troubles::new();
        let mut started = Vec::new();
        for (key, record) in &ledger.steps {
            let step = self.step_to_check(key).await.unwrap_or_else(|trouble| {
                self.checks.lock().make_due(key);
                found.insert(key.clone(), trouble.reason);
                Arc::default()
            });
            for (position, check) in step.checks.iter().enumerate() {
                let id = CheckId { step: key.clone(), position };
                let latest = self.checks.lock().start(id, check, &step.shell, record.succeeded_at);
                if let Some(latest) = latest {
                    drop(timeout(HEAD_START, ended(latest.clone())).await);
                    started.push(latest);
                }
            }
        }
        drop(timeout(SURVEY_LIMIT, join_all(started.into_iter().map(ended))).await);
        for (key, reason) in self.checks.lock().failures() {
            found.entry(key).or_insert(reason);
        }
        let mut last = self.last_survey.lock();
        let mut reported = if afresh { Troubles::new() } else { std::mem::take(&mut last.found) };
        reported.extend(found.clone());
        *last = Survey { found, reported: reported.clone() };
        Ok(reported)
    }

    /// Fails if a service of the step is not up. A step that has never succeeded is an empty one.
    async fn step_to_check(&self, key: &StepKey) -> Result<Arc<Step>, Trouble> {
        let step = self.inspector.outline(key).map_err(anyhow::Error::from)?.unwrap_or_default();
        self.refuse_drained(key)?;
        services::examine(&step, false, &self.inspector, &self.crashes).await?;
        Ok(step)
    }

    fn refuse_drained(&self, key: &StepKey) -> Result<(), Trouble> {
        if self.inspector.ledger()?.is_drained(key) {
            return Err(Trouble::lasting("its services are stopped, since the node was drained".into()));
        }
        Ok(())
    }

    /// Waits until the next survey is due. Gives `true` if that must be made afresh, because a probe has contradicted the
    /// last one.
    pub async fn await_next_survey(&self) -> bool {
        let interval = self.checks.lock().shortest_interval();
        timeout(interval, self.contradicted.notified()).await.is_ok()
    }
}

async fn ended(mut latest: Latest) {
    drop(latest.changed().await);
}
