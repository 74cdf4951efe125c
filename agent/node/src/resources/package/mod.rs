//! A step's packages. The package managers themselves are in [`crate::packages`].
//!
//! A package that leaves a step stays on the node. One that was removed as `absent` comes back when that leaves.

mod drift;
pub mod hold;
mod install;
mod lock;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Context;
use async_trait::async_trait;
use stoker_model::job::Job;
use stoker_model::protocol::Change;
use stoker_model::step::{Kind, Package, PackageState, Step};
use stoker_model::timeouts::PLAN_PACKAGES;
use stoker_proto::fingerprint;

pub use self::drift::KnownPackages;
use self::install::Installer;
pub use self::install::run_manager;
use super::applying::Applying;
use super::declared::Declared;
use super::impact::{Comparison, Effect, Impact};
use super::interface::{Inspecting, Phase, Resource, change};
use crate::attempt::Failure;
use crate::files::Written;
use crate::ledger::{InputKey, Ledger, Role, StepKey};
use crate::packages::{self, Installation, Removal, Transaction};
use crate::systemd::{Activity, Enablement, UnitStatus};
use crate::units;

#[derive(Default)]
pub struct Observed {
    /// The step's packages that are not as declared. A `latest` one has the version that it would get.
    differing: Vec<Package>,
    /// Why that version is not known. The step may be about to repair the repository that is the cause.
    unresolved: Option<String>,
}

pub async fn observe(step: &Step, job: &Job) -> anyhow::Result<Observed> {
    let resolved =
        if job.goes_back { Ok(step.packages.clone()) } else { packages::resolve_latest(&step.packages).await };
    let differing = packages::differing(resolved.as_ref().unwrap_or(&step.packages)).await?;
    Ok(Observed { differing, unresolved: resolved.err().map(|error| format!("{error:#}")) })
}

pub struct Packages {
    differing: Vec<Package>,
    unresolved: Option<String>,
    /// The names that the step no longer keeps absent.
    left: Vec<String>,
    /// Those among them that Stoker has set out to remove, and that no step declares.
    returning: Vec<Package>,
    /// A repository changes, so what is `latest` is known only afterwards.
    looks_again: bool,
}

impl Packages {
    pub fn diff(comparison: &Comparison, Observed { differing, unresolved }: Observed, impact: &mut Impact) -> Self {
        let Comparison { key, step, ledger, record, .. } = comparison;
        let left = record.names_that_left(Kind::Package, absent_names(step));
        let returns = |name: &&String| {
            ledger.node.removed_packages.contains(*name)
                && !ledger.is_name_shared(Kind::Package, name, key)
                && step.packages.iter().all(|package| package.name != **name)
        };
        let returning: Vec<_> =
            left.iter().filter(returns).map(|name| Package { name: name.clone(), ..Package::default() }).collect();
        let has_latest = step.packages.iter().any(|package| package.state == PackageState::Latest);
        let drops_repository = impact.released.iter().any(|owned| owned.role == Role::Repository);
        let looks_again = has_latest && !comparison.goes_back && (impact.changes_repositories || drops_repository);

        // The restart that an upgrade calls for must be known beforehand, so looking again counts as one.
        let changes = !differing.is_empty() || looks_again;
        if !step.packages.is_empty() {
            let input = InputKey::Packages((*key).clone());
            impact.add_input(comparison, input, fingerprint::of_packages(&step.packages), Effect::of(!changes, true));
        }
        impact.installs = changes || unresolved.is_some() || !returning.is_empty();
        impact.repeats_script |= changes;
        impact.warrants_reboot |= changes;
        Self { differing, unresolved, left, returning, looks_again }
    }

    async fn change(
        &self,
        applying: &mut Applying<'_>,
        held: &[(String, UnitStatus)],
        variables: BTreeMap<String, String>,
    ) -> Result<(), Failure> {
        let step = applying.step;
        let differing = if self.looks_again {
            packages::differing(&packages::resolve_latest(&step.packages).await?).await?
        } else {
            self.differing.clone()
        };
        let (unwanted, wanted): (Vec<_>, Vec<_>) = differing.into_iter().partition(Package::is_absent);
        let removable = removable(applying);
        let mut installer = Installer::new(&wanted, &removable, applying.job.allow_removal, variables.clone())?;
        let installation = if wanted.is_empty() { None } else { Some(installer.prepare(applying.context).await?) };
        // A package's own scripts may stop its service.
        let changes_packages = !wanted.is_empty() || !unwanted.is_empty();
        for (unit, status) in held {
            if changes_packages && status.running() && step.services.iter().any(|service| service.unit == *unit) {
                applying.drain(unit).await?;
            }
        }
        applying.unvalidated.has_changed_packages = changes_packages;
        if let Some(installation) = installation {
            note_replacements(&installation.transaction, applying)?;
            installer.install(&installation, applying.context).await?;
        }
        installer.remove(&step.packages, applying.context).await?;
        self.bring_back(applying, variables).await
    }

    /// A package that can no longer be had must not keep the step on the node for good.
    async fn bring_back(
        &self,
        applying: &mut Applying<'_>,
        variables: BTreeMap<String, String>,
    ) -> Result<(), Failure> {
        let missing = packages::differing(&self.returning).await?;
        if missing.is_empty() {
            return Ok(());
        }
        let removable = removable(applying);
        let mut installer = Installer::new(&missing, &removable, false, variables)?;
        let installed = match installer.prepare(applying.context).await {
            Ok(installation) => installer.install(&installation, applying.context).await,
            Err(failure) => Err(failure),
        };
        match installed {
            Err(failure) if failure.is_failed() => {
                let names = packages::list(&missing);
                applying.context.log.note(format_args!("going on without {names}: {}", failure.message()));
                Ok(())
            }
            other => other,
        }
    }

    fn forget_left(&self, key: &StepKey, ledger: &mut Ledger) {
        for name in &self.left {
            if !ledger.is_name_shared(Kind::Package, name, key) {
                ledger.node.removed_packages.remove(name);
            }
            ledger.step(key).drop_name(Kind::Package, name);
        }
    }
}

/// As `absent` packages, those that may go without `--allow-removal`.
fn removable(Applying { job, step, ledger, .. }: &Applying) -> Vec<Package> {
    let mut removable: Vec<_> = step.packages.iter().filter(|package| package.is_absent()).cloned().collect();
    if job.goes_back {
        let is_undeclared = |name: &&String| step.packages.iter().all(|package| package.name != **name);
        let absent = |name: &String| Package { name: name.clone(), state: PackageState::Absent, ..Package::default() };
        removable.extend(ledger.node.replacing_packages.iter().filter(is_undeclared).map(absent));
    }
    removable
}

fn note_replacements(transaction: &Transaction, applying: &mut Applying) -> anyhow::Result<()> {
    if transaction.remove.is_empty() {
        return Ok(());
    }
    applying.ledger.node.replacing_packages.extend(transaction.installed_names().map(String::from));
    applying.save()
}

fn absent_names(step: &Step) -> impl Iterator<Item = &String> {
    step.packages.iter().filter(|package| package.is_absent()).map(|package| &package.name)
}

#[async_trait]
impl Resource for Packages {
    fn is_unchanged(&self) -> bool {
        self.differing.is_empty() && self.left.is_empty() && self.unresolved.is_none()
    }

    async fn verify(&self, _: &Inspecting) -> anyhow::Result<()> {
        match &self.unresolved {
            Some(cause) if !self.looks_again => anyhow::bail!("{cause}"),
            _ => Ok(()),
        }
    }

    /// A package that somebody has installed since the step kept it absent is drift, and does not come back.
    fn record_intent(&self, Declared { key, step, .. }: &Declared, _: &Impact, ledger: &mut Ledger) {
        for package in self.differing.iter().filter(|package| package.is_absent()) {
            if !ledger.steps.values().any(|record| record.names(Kind::Package).any(|name| name == package.name)) {
                ledger.node.removed_packages.insert(package.name.clone());
            }
        }
        ledger.step(key).add_names(Kind::Package, absent_names(step));
    }

    async fn apply(&self, phase: Phase, applying: &mut Applying) -> Result<(), Failure> {
        if phase != Phase::Fetch {
            return Ok(());
        }
        if applying.impact.installs {
            let held = units_to_hold(applying).await?;
            let variables = begin_hold(applying, &held).await?;
            let changed = self.change(applying, &held, variables).await;
            hold::end(&mut applying.ledger, &applying.context.state)?;
            let quieted = quiet_new_units(applying, &held).await;
            changed.and(quieted)?;
        }
        self.forget_left(applying.key, &mut applying.ledger);
        Ok(())
    }

    async fn describe(&self, phase: Phase, Inspecting { declared, .. }: &Inspecting, _: &Written) -> Vec<Change> {
        let mut changes = Vec::new();
        if phase == Phase::Fetch {
            let (unwanted, wanted): (Vec<_>, Vec<_>) = self.differing.iter().cloned().partition(Package::is_absent);
            if !wanted.is_empty() {
                changes.extend(describe(declared, &wanted).await);
            }
            if self.looks_again {
                changes.push("upgrade the `latest` packages, if the new lists have later versions".into());
            }
            if !unwanted.is_empty() {
                changes.extend(describe_removal(declared, &unwanted).await);
            }
            let missing = packages::differing(&self.returning).await.unwrap_or_else(|_| self.returning.clone());
            if !missing.is_empty() {
                changes.push(format!("install {} again", packages::list(&missing)));
            }
        }
        changes.into_iter().map(change).collect()
    }

    fn rehearse(&self, declared: &Declared, ledger: &mut Ledger) {
        self.forget_left(&declared.key, ledger);
    }
}

async fn describe_removal(declared: &Declared<'_>, unwanted: &[Package]) -> Vec<String> {
    let rehearsal = tokio::time::timeout(PLAN_PACKAGES, Removal::rehearse(unwanted)).await;
    let remark = match rehearsal.context("the package manager did not answer").flatten() {
        Ok(removal) => describe_undeclared_removals(&removal.transaction, &declared.step),
        Err(error) => Some(format!("{error:#}")),
    };
    [format!("remove {}", packages::list(unwanted))].into_iter().chain(remark).collect()
}

fn describe_undeclared_removals(transaction: &Transaction, step: &Step) -> Option<String> {
    let names = transaction.undeclared_removals(&step.packages);
    (!names.is_empty())
        .then(|| format!("the package manager removes {}, which needs --allow-removal", names.join(", ")))
}

/// What the package manager would do. It answers from the lists that the node has, which a deployment refreshes first.
async fn describe(Declared { job, step, .. }: &Declared<'_>, wanted: &[Package]) -> Vec<String> {
    let mut changes = vec![format!("install {}", packages::list(wanted))];
    let rehearsal = tokio::time::timeout(PLAN_PACKAGES, Installation::rehearse(wanted)).await;
    match rehearsal.unwrap_or_else(|_| Err(anyhow::anyhow!("the package manager did not answer"))) {
        Ok(Installation { transaction, .. }) => {
            let Transaction { install, upgrade, .. } = &transaction;
            let later = job.other_units.iter().filter(|other| other.is_later && !other.stopped && !upgrade.is_empty());
            let later: Vec<_> = later.map(|other| other.unit.as_str()).collect();
            for (verb, names) in
                [("adds", install), ("changes to", upgrade)].into_iter().filter(|(_, names)| !names.is_empty())
            {
                changes
                    .push(format!("the package manager {verb} {}", Vec::from_iter(names.iter().cloned()).join(", ")));
            }
            changes.extend(describe_undeclared_removals(&transaction, step));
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
        applying.bus.daemon_reload().await?;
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
