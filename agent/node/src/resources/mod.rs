//! A step as a list of *resources*: packages, files, a script and services.
//!
//! Each kind is one module. It *observes* the node, works out a *diff* from that without I/O, and the diff then has
//! the [`Resource`] interface. `plan`, `deploy` and removal all use the one [`Diff`], and [`Diff::turns`] is the only
//! statement of the order. A new kind is named in this file, and nowhere else on the agent.

mod applying;
mod declared;
mod drain;
mod file;
mod impact;
mod interface;
mod needs;
mod package;
mod script;
mod service;

use std::collections::BTreeSet;
use std::sync::Arc;

use stoker_model::step::Step;

pub use self::applying::{Applying, LedgerAccess};
pub use self::declared::Declared;
use self::file::Files;
pub use self::file::SharedDigests;
use self::impact::{Comparison, Impact};
pub use self::interface::{Inspecting, Phase, Resource, change};
use self::needs::Needs;
use self::package::Packages;
pub use self::package::hold;
use self::script::Script;
use self::service::Services;
use crate::ledger::{Ledger, ScriptRecord, Spent, StepKey, StepRecord};
use crate::systemd::Bus;

/// What each kind has found on the node.
pub struct Observed {
    packages: package::Observed,
    files: file::Observed,
    services: service::Observed,
}

pub async fn observe(
    Declared { key, step, .. }: &Declared<'_>,
    ledger: &Arc<Ledger>,
    bus: &Bus,
    digests: &SharedDigests,
) -> anyhow::Result<Observed> {
    Ok(Observed {
        packages: package::observe(step).await?,
        files: file::observe(key, step, ledger, digests).await?,
        services: service::observe(step, ledger, bus).await?,
    })
}

/// How the node has moved away from a step that has succeeded. It runs every few seconds, so it leaves out packages,
/// which are costly to observe.
pub async fn drift(
    key: &StepKey,
    step: &Step,
    ledger: &Arc<Ledger>,
    bus: &Bus,
    digests: &SharedDigests,
) -> anyhow::Result<Vec<String>> {
    let of_files = file::drift(key, step, ledger, digests).await?;
    let of_services = service::drift(step, ledger, bus).await?;
    Ok([of_services, of_files].concat())
}

/// What applying a step would have to do.
pub struct Diff {
    pub impact: Impact,
    fingerprint: String,
    needs: BTreeSet<StepKey>,
    packages: Packages,
    files: Files,
    script: Script,
    services: Services,
}

impl Diff {
    /// Pure.
    pub fn new(declared: &Declared, ledger: &Ledger, observed: Observed) -> Self {
        let Declared { key, step, .. } = declared;
        let never_applied = StepRecord::default();
        let record = ledger.steps.get(key).unwrap_or(&never_applied);
        let fingerprint = stoker_proto::fingerprint::of_step(step);
        let is_redeclared = record.applied.as_ref() != Some(&fingerprint);
        let needs = Needs::of(key, step, record, ledger);

        let comparison = Comparison { key, step, ledger, record, is_redeclared, needs: &needs.on_node };
        let mut impact = Impact {
            is_due: is_redeclared || needs.have_changed,
            warrants_reboot: needs.have_altered,
            ..Impact::default()
        };
        // The order matters. Each kind reads what the earlier kinds have added to `impact`.
        let packages = Packages::diff(&comparison, observed.packages, &mut impact);
        let files = Files::diff(&comparison, &observed.files, &mut impact);
        let script = Script::diff(&comparison, declared, &mut impact);
        let services = Services::diff(&comparison, observed.services, &mut impact);
        Self { impact, fingerprint, needs: needs.on_node, packages, files, script, services }
    }

    fn resources(&self) -> [&dyn Resource; 4] {
        [&self.packages, &self.files, &self.script, &self.services]
    }

    /// The resources, in the order in which they have their turn in the phase.
    pub fn turns(&self, phase: Phase) -> Vec<&dyn Resource> {
        let mut resources = Vec::from(self.resources());
        if phase == Phase::Remove {
            resources.reverse();
        }
        resources
    }

    pub fn is_empty(&self) -> bool {
        !self.impact.is_due && self.resources().iter().all(|resource| resource.is_unchanged())
    }

    /// Whether the job reboots the node, which is in this `boot`.
    pub fn reboots(&self, declared: &Declared, ledger: &Ledger, boot: &str) -> bool {
        let is_owed = |record: &StepRecord| record.reboot_owed.as_deref() == Some(boot);
        declared.job.reboot && (self.impact.warrants_reboot || ledger.steps.get(&declared.key).is_none_or(is_owed))
    }

    pub async fn verify(&self, inspecting: &Inspecting<'_>) -> anyhow::Result<()> {
        for resource in self.resources() {
            resource.verify(inspecting).await?;
        }
        Ok(())
    }

    pub fn record_intent(&self, declared: &Declared, ledger: &mut Ledger) {
        ledger.node.clock += 1;
        let now = ledger.node.clock;
        let record = ledger.step(&declared.key);
        record.applied = None;
        record.changed_at = now;
        if self.impact.warrants_reboot {
            record.altered_at = now;
        }
        record.needs = self.needs.clone();
        record.inputs = self.impact.inputs.clone();
        for resource in self.resources() {
            resource.record_intent(declared, &self.impact, ledger);
        }
    }

    pub fn record_success(&self, declared: &Declared, ledger: &mut Ledger) {
        if declared.is_removal() {
            return record_removal(declared, ledger);
        }
        let record = ledger.step(&declared.key);
        record.applied = Some(self.fingerprint.clone());
        record.succeeded_at = record.changed_at;
        record.reboot_owed = None;
        for resource in self.resources() {
            resource.record_success(declared, ledger);
        }
    }

    /// Enters the step in a plan's copy of the ledger, as if it had applied.
    pub fn rehearse(&self, declared: &Declared, ledger: &mut Ledger) {
        self.record_intent(declared, ledger);
        for resource in self.resources() {
            resource.rehearse(declared, ledger);
        }
        self.record_success(declared, ledger);
    }
}

/// Only a `once` script that was not undone is remembered.
fn record_removal(Declared { job, key, .. }: &Declared, ledger: &mut Ledger) {
    let script = ledger.steps.remove(key).map(|record| record.script);
    if let Some(ScriptRecord { once: true, outputs: Some(outputs), .. }) = script {
        ledger.node.spent.insert(key.clone(), Spent { incarnation: job.incarnation.clone(), outputs });
    }
}

#[cfg(test)]
mod tests;
