//! Brings a step's services into their declared state, and proves that they stay up.

use std::time::{Duration, SystemTime};

use stoker_model::step::{Service, Step};

use super::restart::Action;
use crate::attempt::Failure;
use crate::journal::Log;
use crate::ledger::Ledger;
use crate::resources::impact::Impact;
use crate::systemd::{Activity, Bus, Companion, Role, UnitStatus};
use crate::units::{self, failure, journal};

/// How often services are looked at while they settle. A restart in between shows in the invocation id.
const GLANCE: Duration = Duration::from_millis(100);

pub struct Supervisor<'a> {
    bus: &'a Bus,
    step: &'a Step,
    impact: &'a Impact,
    /// When the step turned to its services. Their journals are shown from then on.
    since: SystemTime,
    watched: Vec<Watched<'a>>,
}

/// A service that must stay up.
struct Watched<'a> {
    unit: &'a str,
    /// Before the step acted on it.
    before: UnitStatus,
    /// Just after its start.
    started: UnitStatus,
}

/// A step's services start as declared, but sockets first, since a socket cannot start once its service has.
pub fn start_rank(service: &Service) -> u8 {
    if service.unit.ends_with(".socket") { 0 } else { 1 }
}

pub fn in_start_order(step: &Step) -> Vec<&Service> {
    let mut services: Vec<_> = step.services.iter().collect();
    services.sort_by_key(|service| start_rank(service));
    services
}

impl<'a> Supervisor<'a> {
    pub fn new(bus: &'a Bus, step: &'a Step, impact: &'a Impact) -> Self {
        Self { bus, step, impact, since: SystemTime::now(), watched: Vec::new() }
    }

    /// Carries out the action, and gives the id of the start that the service is then in.
    pub async fn act(
        &mut self,
        service: &'a Service,
        before: UnitStatus,
        action: &Action,
        ledger: &Ledger,
        log: &mut Log,
    ) -> Result<String, Failure> {
        let unit = service.unit.as_str();
        units::let_start(self.bus, &before.name).await?;
        units::set_boot(self.bus, &before, !service.stopped).await?;
        let done = self.carry_out(unit, &before, action, ledger, log).await?;
        if !service.stopped && done && *action != Action::Keep {
            self.start_members(&before, action, log).await?;
        }
        let status = units::status(unit, ledger, self.bus).await?;
        if service.stopped {
            return match status.activity {
                Activity::Down => Ok(String::new()),
                _ => Err(failure(&format!("{unit} did not stop"), &status, self.since)),
            };
        }
        if !done || !status.running() {
            let verb = match action {
                Action::Reload(_) => "reload",
                _ if status.running() => "stop for its restart",
                _ => "start",
            };
            // systemd does not start a socket or a timer whose service it lacks.
            self.verify_companions(unit, &before, &status)?;
            return Err(failure(&format!("{unit} did not {verb}"), &status, self.since));
        }
        let invocation = status.invocation.clone();
        self.watched.push(Watched { unit, before, started: status });
        Ok(invocation)
    }

    /// Gives `false` if systemd says that it failed.
    async fn carry_out(
        &self,
        unit: &str,
        status: &UnitStatus,
        action: &Action,
        ledger: &Ledger,
        log: &mut Log,
    ) -> anyhow::Result<bool> {
        let is_in_step = |name: &str| self.step.services.iter().any(|service| ledger.real_name(&service.unit) == name);
        let is_undeclared = |companion: &Companion| !ledger.is_declared(&companion.status.name);
        match action {
            Action::Keep | Action::Repair(_) => Ok(true),
            Action::Start => {
                log.note(format_args!("starting {unit}"));
                units::restart(self.bus, status, is_in_step).await
            }
            Action::Restart(reason) => {
                log.note(format_args!("restarting {unit}: {reason}"));
                units::restart(self.bus, status, is_in_step).await
            }
            Action::RestartServer(reason) => {
                for server in status.live_servers().filter(|server| is_undeclared(server)) {
                    log.note(format_args!("restarting {}: {reason}", server.status.name));
                    units::restart(self.bus, &server.status, is_in_step).await?;
                }
                Ok(true)
            }
            Action::Reload(reason) => {
                log.note(format_args!("reloading {unit}: {reason}"));
                units::reload(self.bus, status).await
            }
            Action::Stop => {
                log.note(format_args!("stopping {unit}"));
                let goes = |companion: &Companion| companion.is_socket_activated() && is_undeclared(companion);
                for name in units::stop_with_companions(self.bus, status, goes).await? {
                    log.note(format_args!("stopped {name}, which {unit} had started"));
                }
                Ok(true)
            }
        }
    }

    /// Starts the members that were down and that the action on the whole has not reached. A restart reaches only
    /// those that are `PartOf` the whole, so the others are restarted if the step writes their unit file.
    async fn start_members(&self, before: &UnitStatus, action: &Action, log: &mut Log) -> anyhow::Result<()> {
        for member in before.companions.iter().filter(|companion| companion.is_member()) {
            let name = &member.status.name;
            while self.bus.has_job(name).await? {
                tokio::time::sleep(GLANCE).await;
            }
            let now = self.bus.status(name).await?;
            let is_untouched = now.invocation == member.status.invocation || now.invocation.is_empty();
            let is_steps = self.step.files.iter().any(|file| file.path == now.file);
            let is_outdated =
                is_steps && name.ends_with(".service") && now.running() && matches!(action, Action::Restart(_));
            if is_untouched && (is_outdated || (member.fault().is_some() && !now.running())) {
                log.note(format_args!("starting {name}, a member of {}", before.name));
                units::restart(self.bus, &now, |_| false).await?;
            }
        }
        Ok(())
    }

    /// Runs `proof` while the services stay in the start that they were in. Fails as soon as one does not.
    pub async fn stay_up_through(
        &self,
        ledger: &Ledger,
        proof: impl Future<Output = Result<(), Failure>>,
    ) -> Result<(), Failure> {
        let watch = async {
            loop {
                tokio::time::sleep(GLANCE).await;
                if let Err(failure) = self.verify(ledger).await {
                    return failure;
                }
            }
        };
        let proved = tokio::select! {
            failure = watch => return Err(failure),
            proved = proof => proved,
        };
        self.verify(ledger).await?;
        // When a `tcp` or `http` check fails, the services' own words are the best clue.
        proved.map_err(|failure| {
            if failure.has_tail() || self.watched.is_empty() {
                return failure;
            }
            let units = self.watched.iter().map(|watched| &watched.started);
            let with_companions = units.flat_map(|unit| unit.companions.iter().map(|it| &it.status).chain([unit]));
            failure.with_tail(journal(self.since, with_companions.map(|unit| unit.name.as_str())))
        })
    }

    async fn verify(&self, ledger: &Ledger) -> Result<(), Failure> {
        for Watched { unit, before, started } in &self.watched {
            let now = units::status(unit, ledger, self.bus).await?;
            self.verify_companions(unit, before, &now)?;
            self.verify_same_start(unit, started, &now)?;
            for member in now.companions.iter().filter(|companion| companion.role == Role::Member { must_run: true }) {
                if let Some(started) = same_companion(started, member).filter(|started| started.running()) {
                    self.verify_same_start(&format!("{}, a member of {unit},", started.name), started, &member.status)?;
                }
            }
        }
        Ok(())
    }

    fn verify_same_start(&self, subject: &str, started: &UnitStatus, now: &UnitStatus) -> Result<(), Failure> {
        if now.invocation != started.invocation && now.running() {
            return Err(Failure::failed(format!("{subject} did not stay up: it was restarted"))
                .with_tail(journal(self.since, [now.name.as_str()])));
        }
        if now.activity != started.activity {
            return Err(failure(&format!("{subject} did not stay up"), now, self.since));
        }
        Ok(())
    }

    fn verify_companions(&self, unit: &str, before: &UnitStatus, now: &UnitStatus) -> Result<(), Failure> {
        for companion in &now.companions {
            let status = &companion.status;
            let has_just_failed = status.failing && self.answers_for(companion, before);
            let fault = match companion.fault() {
                Some(fault) if companion.is_member() && status.failing => fault,
                Some(fault) => return Err(Failure::failed(format!("{unit} is not working: {fault}"))),
                None if has_just_failed => format!("it starts {}, which has failed", status.name),
                None => continue,
            };
            return Err(failure(&format!("{unit} is not working: {fault}"), status, self.since));
        }
        Ok(())
    }

    /// Whether a failure of the companion, in its present start, would be the step's.
    fn answers_for(&self, companion: &Companion, before: &UnitStatus) -> bool {
        let same_start =
            same_companion(before, companion).filter(|before| before.invocation == companion.status.invocation);
        match companion.role {
            Role::Server => !same_start.is_some_and(|before| before.failing),
            // A job fails for reasons of its own too. Only a run that has begun after a change tells of that change.
            Role::Triggered => self.impact.is_due && same_start.is_none(),
            Role::Connection | Role::Member { .. } => false,
        }
    }
}

/// How a companion was in an earlier status of its unit.
fn same_companion<'a>(earlier: &'a UnitStatus, companion: &Companion) -> Option<&'a UnitStatus> {
    earlier.companions.iter().map(|other| &other.status).find(|other| other.name == companion.status.name)
}
