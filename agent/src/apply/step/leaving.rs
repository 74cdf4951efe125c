//! The part of applying a step that deals with the units which leave it.

use std::collections::BTreeSet;

use super::Applying;
use crate::apply::failure::Failure;
use crate::apply::unit_failure::failure;
use crate::apply::units;
use crate::inspect::{self, Leaving};
use crate::systemd::{Activity, Companion, Enablement, UnitStatus};

impl Applying<'_> {
    /// Before the step's files change.
    pub(super) async fn stop_what_left(&mut self) -> Result<(), Failure> {
        for (unit, leaving) in self.work.retire.clone() {
            let status = self.status(&unit).await?;
            if leaving != Leaving::Stay && status.running() {
                self.drain(&unit).await?;
            }
            if let Some(record) = self.ledger.units.get(&unit)
                && self.is_last_owner(&unit)
                && status.enablement != Enablement::Masked
            {
                units::set_boot(self.bus, &status, record.was_enabled && status.loaded).await?;
            }
            if leaving == Leaving::Stop && !status.refuses_stop {
                self.stop_for_good(&unit, &status).await?;
            }
        }
        Ok(())
    }

    /// With it go the services that it has started as a socket, and those whose unit file leaves too.
    async fn stop_for_good(&mut self, unit: &str, status: &UnitStatus) -> Result<(), Failure> {
        self.context.log.note(format_args!("stopping {unit}, which has left the step"));
        let declared = |companion: &&Companion| self.is_still_declared(&companion.status.name);
        let staying: Vec<_> = status.companions.iter().filter(declared).map(|it| it.status.name.as_str()).collect();
        let goes = |companion: &Companion| {
            let UnitStatus { name, file, .. } = &companion.status;
            let loses_file = self.work.release.iter().any(|slot| slot.block.is_none() && slot.path == *file);
            (companion.is_socket_activated() || loses_file) && !staying.contains(&name.as_str())
        };
        // A socket that has come with the service would start it again.
        let had_no_socket = self.ledger.units.get(unit).is_some_and(|record| record.had_no_socket);
        let sockets: Vec<_> = status
            .listening_sockets
            .iter()
            .filter(|socket| had_no_socket && !self.ledger.is_declared(socket))
            .collect();
        let stop = async {
            for socket in sockets {
                units::stop(self.bus, &self.bus.status(socket).await?).await?;
            }
            units::stop(self.bus, status).await?;
            Ok(units::stop_companions(self.bus, status, goes).await?)
        };
        for name in self.context.stop.or(stop).await? {
            self.context.log.note(format_args!("stopped {name}, which {unit} had started"));
        }
        Ok(())
    }

    /// Whether this step or another will have the unit, by any name, once this step has applied.
    fn is_still_declared(&self, unit: &str) -> bool {
        let real_name = self.ledger.real_name(unit);
        self.step.services.iter().any(|service| self.ledger.real_name(&service.unit) == real_name)
            || self.ledger.is_shared(unit, &self.key)
    }

    fn is_last_owner(&self, unit: &String) -> bool {
        self.ledger.steps.get(&self.key).is_some_and(|record| record.units.contains(unit))
            && !self.is_still_declared(unit)
    }

    /// After the step's files have changed.
    pub(super) async fn settle_what_left(&mut self) -> Result<(), Failure> {
        for (unit, leaving) in self.work.retire.clone().into_iter().rev() {
            if leaving == Leaving::Stop {
                self.stop_what_refused(&unit).await?;
            } else {
                self.revive(&unit, leaving).await?;
            }
        }
        Ok(())
    }

    /// `RefuseManualStop` may have gone with the step's files.
    async fn stop_what_refused(&mut self, unit: &str) -> Result<(), Failure> {
        let status = self.status(unit).await?;
        if !status.refuses_stop || status.activity == Activity::Down {
            return Ok(());
        }
        self.reload_if_owed().await?;
        let status = self.status(unit).await?;
        if status.refuses_stop {
            self.context.log.note(format_args!("{unit} has RefuseManualStop, and runs on until the next boot"));
            return Ok(());
        }
        self.stop_for_good(unit, &status).await
    }

    /// A unit that ran before Stoker, or that another step wants running, runs on as it would without this step.
    async fn revive(&mut self, unit: &String, leaving: Leaving) -> Result<(), Failure> {
        let status = self.status(unit).await?;
        let record = self.ledger.units.get(unit).cloned().unwrap_or_default();
        let is_wanted = inspect::units::is_wanted_by_others(unit, &self.key, &self.ledger, &self.context.state)
            || (record.was_running && !self.is_still_declared(unit));
        let is_sound = status.running() && status.fault().is_none() && !record.unproven;
        let is_outdated = status.running() && leaving == Leaving::Restart;
        if !is_outdated && (is_sound || !is_wanted || !status.loaded) {
            return Ok(());
        }
        self.reload_if_owed().await?;
        self.context.log.note(format_args!("starting {unit} again, without this step's settings"));
        let since = std::time::SystemTime::now();
        let status = self.status(unit).await?;
        let revive = async {
            if status.refuses_stop && status.running() {
                return Ok(units::reload(self.bus, &status).await.unwrap_or(true));
            }
            Ok(units::restart(self.bus, &status, |_| false).await?)
        };
        let done = self.context.stop.or(revive).await?;
        let status = self.status(unit).await?;
        if done && status.running() {
            self.ledger.units.entry(unit.clone()).or_default().unproven = false;
            return Ok(());
        }
        let failure = failure(&format!("{unit} did not start without this step's settings"), &status, since);
        // Another step has the unit, and this one had changed nothing for it.
        let is_others_doing = leaving == Leaving::Stay && self.ledger.is_shared(unit, &self.key);
        if self.has_siblings_to_remove() {
            self.ledger.starts_owed.insert(unit.clone());
        } else if !is_others_doing {
            return Err(failure);
        }
        self.context.log.note(failure.message());
        Ok(())
    }

    /// Whether a file of another step of the stack may be what keeps a unit down. Steps are removed last first, so the
    /// step with the configuration comes after the one with the service.
    fn has_siblings_to_remove(&self) -> bool {
        let mut siblings =
            self.ledger.steps.iter().filter(|(key, _)| **key != self.key && key.parts().0 == self.job.stack);
        inspect::is_removal(self.job) && siblings.any(|(_, sibling)| !sibling.slots.is_empty())
    }

    /// A file that has just been put back may be what had broken a unit that this step does not declare. So each
    /// failed unit that should run gets another start. If that fails too, the cause is not this step's.
    pub(super) async fn restart_failed_units(&mut self) -> Result<(), Failure> {
        if self.work.release.is_empty() {
            return Ok(());
        }
        let of_other_stacks = self.ledger.steps.iter().filter(|(key, _)| key.parts().0 != self.job.stack);
        let candidates: BTreeSet<_> =
            of_other_stacks.flat_map(|(_, record)| &record.units).chain(&self.ledger.starts_owed).cloned().collect();
        for unit in candidates {
            let status = self.status(&unit).await?;
            let is_owed = self.ledger.starts_owed.remove(&unit);
            if !status.failing
                || !(is_owed
                    || inspect::units::is_wanted_by_others(&unit, &self.key, &self.ledger, &self.context.state))
            {
                continue;
            }
            self.reload_if_owed().await?;
            let restart = async { Ok(units::restart(self.bus, &status, |_| false).await.unwrap_or(false)) };
            if self.context.stop.or(restart).await? {
                self.context.log.note(format_args!("started {unit}, which had failed"));
                if let Some(record) = self.ledger.units.get_mut(&unit) {
                    record.unproven = false;
                }
            } else {
                self.context
                    .log
                    .note(format_args!("{unit} has failed, and does not start without this step's files either"));
                if is_owed && self.has_siblings_to_remove() {
                    self.ledger.starts_owed.insert(unit);
                }
            }
        }
        Ok(())
    }
}
