//! A step as a list of *resources*: packages, users, files, a script, services and so on.
//!
//! Each kind is one module. It *observes* the node, works out a *diff* from that without I/O, and the diff then has
//! the [`Resource`] interface. `plan`, `deploy` and removal all use the one [`Diff`], and [`Diff::turns`] is the only
//! statement of the order. A new kind is named in this file, and nowhere else on the agent.

mod applying;
mod archive;
mod declared;
mod download;
mod drain;
mod file;
mod impact;
mod interface;
mod lines;
mod needs;
mod package;
mod repository;
mod script;
mod service;
mod sysctl;
mod user;
mod user_group;
mod validation;

use std::collections::BTreeSet;
use std::sync::Arc;

use stoker_model::step::{Check, Step};

pub use self::applying::{Applying, LedgerAccess};
use self::archive::Archives;
pub use self::declared::Declared;
use self::download::Downloads;
use self::file::{Files, KnownDrift, SharedDigests};
use self::impact::Comparison;
pub use self::impact::Impact;
pub use self::interface::{Inspecting, Phase, Resource, change};
use self::lines::Lines;
use self::needs::Needs;
pub use self::package::hold;
use self::package::{KnownPackages, Packages};
use self::repository::Repositories;
use self::script::{RecentAnswers, Script};
use self::service::Services;
pub use self::service::{restart_services, start_services};
use self::sysctl::Sysctls;
use self::user::Users;
use self::user_group::UserGroups;
use self::validation::Validation;
pub use self::validation::put_files_back;
use crate::ledger::{Ledger, ScriptRecord, Spent, StepKey, StepRecord};
use crate::state::StateDir;
use crate::systemd::Bus;

/// The node, with what observing it has already found out.
pub struct Observer<'a> {
    pub state: &'a StateDir,
    pub bus: &'a Bus,
    pub cache: &'a Cache,
}

#[derive(Default)]
pub struct Cache {
    digests: SharedDigests,
    file_drift: KnownDrift,
    packages: KnownPackages,
    unless: RecentAnswers,
}

/// What each kind has found on the node.
#[derive(Default)]
pub struct Observed {
    packages: package::Observed,
    user_groups: user_group::Observed,
    users: user::Observed,
    archives: archive::Observed,
    files: file::Observed,
    lines: lines::Observed,
    sysctls: sysctl::Observed,
    script: script::Observed,
    services: service::Observed,
    /// The step differs from how it last succeeded only in the text of a `once` script, which will not run again.
    is_edit_of_spent_script: bool,
}

impl Observer<'_> {
    pub async fn observe(
        &self,
        Declared { job, key, step }: &Declared<'_>,
        ledger: &Arc<Ledger>,
    ) -> anyhow::Result<Observed> {
        Ok(Observed {
            packages: package::observe(step, job).await?,
            user_groups: user_group::observe(key, step, ledger)?,
            users: user::observe(key, step, ledger)?,
            archives: archive::observe(key, step, ledger, self.state, &self.cache.digests).await?,
            files: file::observe(key, step, ledger, &self.cache.digests).await?,
            lines: lines::observe(key, step, ledger),
            sysctls: sysctl::observe(step),
            script: script::observe(step).await,
            services: service::observe(step, ledger, self.bus).await?,
            is_edit_of_spent_script: script::is_edit_of_spent(key, step, ledger, self.state)?,
        })
    }

    /// How the node has moved away from a step that has succeeded. It runs every few seconds, so what is costly to
    /// observe comes from the cache. `step` need not have its files.
    pub async fn drift(&self, key: &StepKey, step: &Step, ledger: &Arc<Ledger>) -> anyhow::Result<Vec<String>> {
        let applied_at = ledger.steps.get(key).map_or(0, |record| record.changed_at);
        let found = [
            service::drift(step, ledger, self.bus).await?,
            self.cache.packages.drift(key, &step.packages).await?,
            user_group::drift(user_group::observe(key, step, ledger)?),
            user::drift(key, step, ledger)?,
            archive::drift(step, archive::observe(key, step, ledger, self.state, &self.cache.digests).await?),
            self.cache.file_drift.of(key, ledger, self.state, &self.cache.digests).await?,
            lines::drift(lines::observe(key, step, ledger)),
            sysctl::drift(sysctl::observe(step)),
            Vec::from_iter(self.cache.unless.drift(key, step, applied_at).await),
        ];
        Ok(found.concat())
    }
}

/// What applying a step would have to do.
pub struct Diff {
    pub impact: Impact,
    /// The step is stopped for maintenance, and applying it ends that.
    was_drained: bool,
    fingerprint: String,
    needs: BTreeSet<StepKey>,
    repositories: Repositories,
    packages: Packages,
    user_groups: UserGroups,
    users: Users,
    archives: Archives,
    files: Files,
    lines: Lines,
    validation: Validation,
    sysctls: Sysctls,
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
        let is_rerun = declared.is_rerun();
        let is_same = record.applied.as_ref() == Some(&fingerprint) || observed.is_edit_of_spent_script;
        let is_redeclared = is_rerun || !is_same;
        let needs = Needs::of(key, step, record, ledger);

        let comparison = Comparison {
            key,
            step,
            ledger,
            record,
            is_redeclared,
            is_rerun,
            goes_back: declared.job.goes_back,
            needs: &needs.on_node,
        };
        let is_due =
            if declared.is_one_off() { is_one_off_due(declared, record) } else { is_redeclared || needs.have_changed };
        let mut impact = Impact { is_due, warrants_reboot: needs.have_altered, ..Impact::default() };
        // The order matters. Each kind reads what the earlier kinds have added to `impact`.
        let files = Files::diff(&comparison, &observed.files, &mut impact);
        let packages = Packages::diff(&comparison, observed.packages, &mut impact);
        let user_groups = UserGroups::diff(&comparison, observed.user_groups, &mut impact);
        let users = Users::diff(&comparison, observed.users, &mut impact);
        let archives = Archives::diff(&comparison, observed.archives, &mut impact);
        let repositories = Repositories::diff(&comparison, &impact);
        let lines = Lines::diff(&comparison, observed.lines, &mut impact);
        let validation = Validation::diff(&comparison, &impact);
        let sysctls = Sysctls::diff(&comparison, observed.sysctls);
        let script = Script::diff(&comparison, declared, observed.script, &mut impact);
        let services = Services::diff(&comparison, observed.services, &mut impact);
        let needs = needs.on_node;
        Self {
            impact,
            was_drained: record.drained,
            fingerprint,
            needs,
            repositories,
            packages,
            user_groups,
            users,
            archives,
            files,
            lines,
            validation,
            sysctls,
            script,
            services,
        }
    }

    fn resources(&self) -> [&dyn Resource; 12] {
        [
            &self.repositories,
            &self.packages,
            &Downloads,
            &self.user_groups,
            &self.users,
            &self.archives,
            &self.files,
            &self.lines,
            &self.validation,
            &self.sysctls,
            &self.script,
            &self.services,
        ]
    }

    /// The resources, in the order in which they have their turn in the phase.
    pub fn turns(&self, phase: Phase) -> Vec<&dyn Resource> {
        phase.turns(&self.resources())
    }

    pub fn is_empty(&self) -> bool {
        !self.impact.is_due && !self.was_drained && self.resources().iter().all(|resource| resource.is_unchanged())
    }

    /// Whether the job reboots the node, which is in this `boot`.
    pub fn reboots(&self, declared: &Declared, ledger: &Ledger, boot: &str) -> bool {
        let is_owed = |record: &StepRecord| record.reboot_owed.as_deref() == Some(boot);
        let record = ledger.steps.get(&declared.key);
        // A one-off step is new every time, so it reboots only for a change, unless a reboot is all that it asks for.
        let is_reason_enough = if declared.is_one_off() { !declared.step.has_resources() } else { record.is_none() };
        declared.job.reboot && (self.impact.warrants_reboot || is_reason_enough || record.is_some_and(is_owed))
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
        record.drained = false;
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

/// Whether a one-off step needs an attempt even though its resources are as declared.
fn is_one_off_due(Declared { job, step, .. }: &Declared, record: &StepRecord) -> bool {
    let must_reboot = job.reboot && (!step.has_resources() || record.reboot_owed.is_some());
    must_reboot || step.checks.iter().any(Check::is_script)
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
