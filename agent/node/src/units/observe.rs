//! Looks at the units that steps declare, whichever alias they use.

use anyhow::ensure;
use stoker_model::job::Job;
use stoker_model::step::{Service, Step};

use crate::ledger::{Ledger, StepKey};
use crate::state::StateDir;
use crate::systemd::{Activity, Bus, Enablement, UnitStatus};
use crate::{AGENT_UNIT, applied};

/// The unit's status. A member that a step declares by itself is that step's to look after, so it is left out.
pub async fn status(unit: &str, ledger: &Ledger, bus: &Bus) -> anyhow::Result<UnitStatus> {
    let mut status = bus.status(unit).await?;
    // Disabling a unit removes its aliases.
    if !status.loaded && ledger.real_name(unit) != unit {
        let real = bus.status(ledger.real_name(unit)).await?;
        if real.loaded {
            status = real;
        }
    }
    status.companions.retain(|companion| !companion.is_member() || !ledger.is_declared(&companion.status.name));
    Ok(status)
}

/// The listening sockets that would start the unit, and that no step declares.
pub fn undeclared_sockets<'a>(status: &'a UnitStatus, ledger: &Ledger) -> impl Iterator<Item = &'a String> {
    status.listening_sockets.iter().filter(|socket| !ledger.is_declared(socket))
}

pub async fn observe(step: &Step, ledger: &Ledger, bus: &Bus) -> anyhow::Result<Vec<UnitStatus>> {
    let mut units = Vec::new();
    for service in &step.services {
        units.push(status(&service.unit, ledger, bus).await?);
    }
    Ok(units)
}

/// How each of the step's services is not in its declared state. It is cheap while they all have a process.
pub async fn amiss(step: &Step, ledger: &Ledger, bus: &Bus) -> anyhow::Result<Vec<String>> {
    let names: Vec<_> = step.services.iter().map(|service| ledger.real_name(&service.unit)).collect();
    let with_process = bus.with_process(&names).await?;
    let mut amiss = Vec::new();
    for (service, name) in step.services.iter().zip(names) {
        let unit = &service.unit;
        let (is_running, fault) = if with_process.iter().any(|busy| busy == name) {
            (true, None)
        } else {
            let status = status(unit, ledger, bus).await?;
            (status.running(), status.fault())
        };
        match (service.stopped, is_running, fault) {
            (true, true, _) => amiss.push(format!("{unit} is running")),
            (false, false, _) => amiss.push(format!("{unit} is down")),
            (false, true, Some(fault)) => amiss.push(format!("{unit} is not working: {fault}")),
            _ => {}
        }
    }
    Ok(amiss)
}

/// How each of the other steps that have the unit declared it when it last succeeded.
fn declarations(unit: &str, but: &StepKey, ledger: &Ledger, state: &StateDir) -> Vec<(StepKey, Service)> {
    let mut declarations = Vec::new();
    for owner in ledger.owners(unit).filter(|owner| *owner != but) {
        let Ok(Some(step)) = applied::step(state, owner) else { continue };
        let is_same = |service: &Service| ledger.real_name(&service.unit) == ledger.real_name(unit);
        declarations.extend(step.services.into_iter().filter(is_same).map(|service| (owner.clone(), service)));
    }
    declarations
}

/// Whether a step other than `key` wants the unit running.
pub fn is_wanted_by_others(unit: &str, key: &StepKey, ledger: &Ledger, state: &StateDir) -> bool {
    declarations(unit, key, ledger, state).iter().any(|(_, service)| !service.stopped)
}

/// Refuses two names for one unit whose steps disagree on its state. The controller compares only the names.
pub fn refuse_conflicts(
    job: &Job,
    step: &Step,
    observed: &[UnitStatus],
    ledger: &Ledger,
    state: &StateDir,
) -> anyhow::Result<()> {
    let key = StepKey::of(job);
    for (service, status) in step.services.iter().zip(observed) {
        // The stack's other steps count as this run leaves them, and other stacks' as they are.
        let in_step = step.services.iter().zip(observed).filter(|(_, other)| other.name == status.name);
        let in_step = in_step.map(|(other, _)| (key.clone(), other.unit.clone(), other.stopped));
        let in_stack = job.other_units.iter().filter(|other| ledger.real_name(&other.unit) == status.name);
        let in_stack = in_stack.map(|other| (StepKey::new(&job.stack, &other.step), other.unit.clone(), other.stopped));
        let elsewhere = declarations(&status.name, &key, ledger, state).into_iter();
        let elsewhere = elsewhere
            .filter(|(owner, _)| owner.stack() != job.stack)
            .map(|(owner, other)| (owner, other.unit, other.stopped));
        for (owner, name, stopped) in in_step.chain(in_stack).chain(elsewhere) {
            ensure!(
                name == service.unit || stopped == service.stopped,
                "{} and {name} are one unit, and the step {owner} wants it {}",
                service.unit,
                if stopped { "stopped" } else { "running" }
            );
        }
    }
    Ok(())
}

/// How the names begin of the units that an operator needs, to get to the node and fix it.
const LIFELINES: [&str; 6] = [AGENT_UNIT, "ssh", "systemd-", "dbus", "network", "NetworkManager"];

/// For a node that has been replaced: the step's units that are running or would start at boot, last first. A lifeline that ran before Stoker stays, and
/// so does a unit that another stack has too.
pub async fn to_retire(job: &Job, ledger: &Ledger, bus: &Bus) -> anyhow::Result<Vec<(String, UnitStatus)>> {
    let elsewhere = |unit: &str| ledger.owners(unit).any(|owner| owner.stack() != job.stack);
    let was_running = |unit: &String| unit == AGENT_UNIT || ledger.units.get(unit).is_some_and(|unit| unit.was_running);
    let is_lifeline = |unit: &String| was_running(unit) && LIFELINES.iter().any(|start| unit.starts_with(start));
    live_units(&StepKey::of(job), |unit| is_lifeline(unit) || elsewhere(unit), |_| false, ledger, bus).await
}

/// How the names begin of the units that keep the node closed to outsiders.
const FIREWALLS: [&str; 7] =
    ["stoker-firewall", "nftables", "firewalld", "ufw", "iptables", "ip6tables", "netfilter-persistent"];

/// As [`to_retire`], for the node's maintenance. Lifelines, firewalls and file systems stay.
pub async fn to_drain(job: &Job, ledger: &Ledger, bus: &Bus) -> anyhow::Result<Vec<(String, UnitStatus)>> {
    let stays = |unit: &String| {
        LIFELINES.iter().chain(&FIREWALLS).any(|start| unit.starts_with(start))
            || [".mount", ".automount", ".swap"].iter().any(|kind| unit.ends_with(kind))
    };
    let is_busy = |status: &UnitStatus| status.running_job().is_some();
    live_units(&StepKey::of(job), stays, is_busy, ledger, bus).await
}

/// A unit that `is_busy` counts although it is down.
async fn live_units(
    key: &StepKey,
    stays: impl Fn(&String) -> bool,
    is_busy: impl Fn(&UnitStatus) -> bool,
    ledger: &Ledger,
    bus: &Bus,
) -> anyhow::Result<Vec<(String, UnitStatus)>> {
    let units = ledger.steps.get(key).map(|record| record.units.as_slice());
    let mut live = Vec::new();
    for unit in units.unwrap_or_default().iter().rev().filter(|unit| !stays(unit)) {
        let status = status(unit, ledger, bus).await?;
        if (status.activity != Activity::Down && !status.refuses_stop)
            || status.enablement == Enablement::Enabled
            || undeclared_sockets(&status, ledger).next().is_some()
            || is_busy(&status)
        {
            live.push((unit.clone(), status));
        }
    }
    Ok(live)
}
