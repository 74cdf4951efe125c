//! The part of applying a step that installs its packages.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Context;

use super::Applying;
use crate::apply::failure::Failure;
use crate::apply::install::Installer;
use crate::apply::{hold, units};
use crate::files::Digests;
use crate::inspect;
use crate::systemd::{Activity, Enablement, UnitStatus};

impl Applying<'_> {
    pub(super) async fn install_packages(&mut self) -> Result<(), Failure> {
        if self.work.install.is_empty() {
            return Ok(());
        }
        let held = self.units_to_hold().await?;
        let variables = self.hold(&held).await?;
        let installed = self.install(&held, variables).await;
        hold::end(&mut self.ledger, &self.context.state)?;
        let quieted = self.quiet_new_units(&held).await;
        installed.and(quieted)?;

        let same = inspect::observe_files(&self.key, self.step, &self.ledger, &mut Digests::default());
        let write: BTreeSet<_> =
            (0..same.len()).filter(|at| !same[*at]).chain(self.work.write.iter().copied()).collect();
        self.work.write = write.into_iter().collect();
        Ok(())
    }

    /// The units that only this step or a later one may start, and those that the stack keeps stopped.
    async fn units_to_hold(&self) -> anyhow::Result<Vec<(String, UnitStatus)>> {
        let others = self.job.other_units.iter().filter(|other| other.is_later || other.stopped);
        let names: BTreeSet<_> =
            self.step.services.iter().map(|it| &it.unit).chain(others.map(|it| &it.unit)).collect();
        let mut held = Vec::new();
        for name in names {
            let status = self.status(name).await?;
            // A new daemon may come with a socket, and each would start the other.
            if !status.loaded
                && let Some(counterpart) = counterpart(name)
            {
                let status = self.status(&counterpart).await?;
                held.extend((!status.loaded).then_some((counterpart, status)));
            }
            held.push((name.clone(), status));
        }
        Ok(held)
    }

    /// Gives the variables for the package manager.
    async fn hold(&self, held: &[(String, UnitStatus)]) -> anyhow::Result<BTreeMap<String, String>> {
        if held.is_empty() {
            return Ok(BTreeMap::new());
        }
        let variables = hold::begin(held, self.context.scripts.scratch(), &self.context.state)
            .context("cannot keep the packages from starting the stack's services")?;
        // systemd reads the drop-ins of a new unit with its file.
        if held.iter().any(|(_, status)| status.loaded && !status.running()) {
            self.bus.call(|systemd| async move { systemd.reload().await }).await?;
        }
        Ok(variables)
    }

    async fn install(
        &mut self,
        held: &[(String, UnitStatus)],
        variables: BTreeMap<String, String>,
    ) -> Result<(), Failure> {
        let wanted = self.work.install.clone();
        let mut installer = Installer::new(&wanted, self.job.allow_removal, variables)?;
        let installation = installer.prepare(self.context).await?;
        // A package's own scripts may stop its service.
        for (unit, status) in held {
            if status.running() && self.step.services.iter().any(|service| service.unit == *unit) {
                self.drain(unit).await?;
            }
        }
        installer.install(&installation, self.context).await
    }

    /// A package enables its units, and a boot before their own step would start them.
    async fn quiet_new_units(&mut self, held: &[(String, UnitStatus)]) -> Result<(), Failure> {
        self.reload_if_owed().await?;
        for (unit, _) in held.iter().filter(|(_, before)| !before.loaded && before.activity == Activity::Down) {
            let status = self.status(unit).await?;
            if status.name != *unit {
                // Before the alias goes with the unit's other links.
                self.ledger.note_real_name(unit, &status.name);
                self.save()?;
            }
            if status.enablement == Enablement::Enabled {
                units::set_boot(self.bus, &status, false).await?;
            }
            if status.activity != Activity::Down && !status.refuses_stop {
                units::stop(self.bus, &status).await?;
            }
        }
        Ok(())
    }
}

/// The socket of a service's name, or the service of a socket's.
fn counterpart(unit: &str) -> Option<String> {
    match unit.rsplit_once('.')? {
        (stem, "service") => Some(format!("{stem}.socket")),
        (stem, "socket") => Some(format!("{stem}.service")),
        _ => None,
    }
}
