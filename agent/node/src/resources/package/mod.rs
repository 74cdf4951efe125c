//! A step's packages. The package managers themselves are in [`crate::packages`].
//!
//! A package that leaves a step stays on the node, so this kind has nothing to remove.

pub mod hold;
mod install;
mod lock;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Context;
use async_trait::async_trait;
use stoker_model::job::Job;
use stoker_model::protocol::Change;
use stoker_model::step::{Package, Step};
use stoker_model::timeouts::PLAN_PACKAGES;
use stoker_proto::fingerprint;

use self::install::Installer;
use super::applying::Applying;
use super::impact::{Comparison, Effect, Impact};
use super::interface::{Inspecting, Phase, Resource, change};
use crate::attempt::Failure;
use crate::files::Written;
use crate::ledger::InputKey;
use crate::packages::{self, Installation, Transaction};
use crate::systemd::{Activity, Enablement, UnitStatus};
use crate::units;

/// The step's packages that are not installed as declared.
pub type Observed = Vec<Package>;

pub async fn observe(step: &Step) -> anyhow::Result<Observed> {
    packages::missing(&step.packages).await
}

pub struct Packages {
    missing: Vec<Package>,
}

impl Packages {
    pub fn diff(comparison: &Comparison, missing: Observed, impact: &mut Impact) -> Self {
        let installs = !missing.is_empty();
        let declared = &comparison.step.packages;
        if !declared.is_empty() {
            let key = InputKey::Packages(comparison.key.clone());
            let effect = if installs { Effect::MayBeRepair } else { Effect::Untouched };
            impact.add_input(comparison, key, fingerprint::of_packages(declared), effect);
        }
        impact.installs = installs;
        impact.repeats_script |= installs;
        impact.warrants_reboot |= installs;
        Self { missing }
    }

    async fn install(
        &self,
        applying: &mut Applying<'_>,
        held: &[(String, UnitStatus)],
        variables: BTreeMap<String, String>,
    ) -> Result<(), Failure> {
        let mut installer = Installer::new(&self.missing, applying.job.allow_removal, variables)?;
        let installation = installer.prepare(applying.context).await?;
        // A package's own scripts may stop its service.
        for (unit, status) in held {
            if status.running() && applying.step.services.iter().any(|service| service.unit == *unit) {
                applying.drain(unit).await?;
            }
        }
        installer.install(&installation, applying.context).await
    }
}

#[async_trait]
impl Resource for Packages {
    fn is_unchanged(&self) -> bool {
        self.missing.is_empty()
    }

    async fn apply(&self, phase: Phase, applying: &mut Applying) -> Result<(), Failure> {
        if phase != Phase::Fetch || self.is_unchanged() {
            return Ok(());
        }
        let held = units_to_hold(applying).await?;
        let variables = begin_hold(applying, &held).await?;
        let installed = self.install(applying, &held, variables).await;
        hold::end(&mut applying.ledger, &applying.context.state)?;
        let quieted = quiet_new_units(applying, &held).await;
        installed.and(quieted)
    }

    async fn describe(&self, phase: Phase, inspecting: &Inspecting, _: &Written) -> Vec<Change> {
        if phase != Phase::Fetch || self.is_unchanged() {
            return Vec::new();
        }
        describe(inspecting.declared.job, &self.missing).await.into_iter().map(change).collect()
    }
}

/// What the package manager would do. It answers from the lists that the node has, which a deployment refreshes first.
async fn describe(job: &Job, wanted: &[Package]) -> Vec<String> {
    let mut changes = vec![format!("install {}", packages::list(wanted))];
    let rehearsal = tokio::time::timeout(PLAN_PACKAGES, Installation::rehearse(wanted)).await;
    match rehearsal.unwrap_or_else(|_| Err(anyhow::anyhow!("the package manager did not answer"))) {
        Ok(Installation { transaction: Transaction { install, upgrade, remove }, .. }) => {
            let later = job.other_units.iter().filter(|other| other.is_later && !other.stopped && !upgrade.is_empty());
            let later: Vec<_> = later.map(|other| other.unit.as_str()).collect();
            let parts = [
                ("adds", install, ""),
                ("changes to", upgrade, ""),
                ("removes", remove, ", which needs --allow-removal"),
            ];
            for (verb, names, remark) in parts.into_iter().filter(|(_, names, _)| !names.is_empty()) {
                changes.push(format!("the package manager {verb} {}{remark}", Vec::from_iter(names).join(", ")));
            }
            if !later.is_empty() {
                changes.push(format!("if a package asks for it, a later step restarts {}", later.join(", ")));
            }
        }
        Err(error) => changes.push(format!("refresh the package lists; with those that the node has now, {error:#}")),
    }
    changes
}

/// The units that only this step or a later one may start, and those that the stack keeps stopped.
async fn units_to_hold(applying: &Applying<'_>) -> anyhow::Result<Vec<(String, UnitStatus)>> {
    let others = applying.job.other_units.iter().filter(|other| other.is_later || other.stopped);
    let names: BTreeSet<_> =
        applying.step.services.iter().map(|it| &it.unit).chain(others.map(|it| &it.unit)).collect();
    let mut held = Vec::new();
    for name in names {
        let status = applying.status(name).await?;
        // A new daemon may come with a socket, and each would start the other.
        if !status.loaded
            && let Some(counterpart) = counterpart(name)
        {
            let status = applying.status(&counterpart).await?;
            held.extend((!status.loaded).then_some((counterpart, status)));
        }
        held.push((name.clone(), status));
    }
    Ok(held)
}

/// Gives the variables for the package manager.
async fn begin_hold(
    applying: &Applying<'_>,
    held: &[(String, UnitStatus)],
) -> anyhow::Result<BTreeMap<String, String>> {
    if held.is_empty() {
        return Ok(BTreeMap::new());
    }
    let variables = hold::begin(held, applying.context.scripts.scratch(), &applying.context.state)
        .context("cannot keep the packages from starting the stack's services")?;
    // systemd reads the drop-ins of a new unit with its file.
    if held.iter().any(|(_, status)| status.loaded && !status.running()) {
        applying.bus.call(|systemd| async move { systemd.reload().await }).await?;
    }
    Ok(variables)
}

/// A package enables its units, and a boot before their own step would start them.
async fn quiet_new_units(applying: &mut Applying<'_>, held: &[(String, UnitStatus)]) -> Result<(), Failure> {
    applying.reload_if_owed().await?;
    for (unit, _) in held.iter().filter(|(_, before)| !before.loaded && before.activity == Activity::Down) {
        let status = applying.status(unit).await?;
        if status.name != *unit {
            // Before the alias goes with the unit's other links.
            applying.ledger.note_real_name(unit, &status.name);
            applying.save()?;
        }
        if status.enablement == Enablement::Enabled {
            units::set_boot(applying.bus, &status, false).await?;
        }
        if status.activity != Activity::Down && !status.refuses_stop {
            units::stop(applying.bus, &status).await?;
        }
    }
    Ok(())
}

/// The socket of a service's name, or the service of a socket's.
fn counterpart(unit: &str) -> Option<String> {
    match unit.rsplit_once('.')? {
        (stem, "service") => Some(format!("{stem}.socket")),
        (stem, "socket") => Some(format!("{stem}.service")),
        _ => None,
    }
}
