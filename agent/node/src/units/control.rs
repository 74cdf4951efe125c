//! Starts, stops, enables and disables one unit, each type of unit by its own rules.

use anyhow::{Context, ensure};

use super::directives;
use super::keep_down::keep_down;
use crate::journal::Log;
use crate::ledger::Ledger;
use crate::systemd::{Activity, Bus, Companion, Enablement, UnitStatus, Verb};

pub async fn set_boot(bus: &Bus, status: &UnitStatus, should_start: bool) -> anyhow::Result<()> {
    if !status.boot_differs(should_start) {
        return Ok(());
    }
    ensure!(
        status.enablement != Enablement::Masked,
        "{} is masked; unmask it, or take it out of the step",
        status.name
    );
    ensure!(!should_start || status.loaded, "{}", directives::unusable(status));
    bus.call(|systemd| async move {
        if should_start { systemd.enable(status).await } else { systemd.disable(status).await }
    })
    .await
}

/// Starts the unit anew, whether it is up or down. Gives `false` if systemd says that this failed.
///
/// A socket's service is stopped meanwhile, and started again unless `starts_later` says that the caller will.
pub async fn restart(bus: &Bus, status: &UnitStatus, starts_later: impl Fn(&str) -> bool) -> anyhow::Result<bool> {
    for server in status.live_servers() {
        stop(bus, &server.status).await?;
    }
    for companion in status.companions.iter().filter(|companion| companion.status.failing) {
        reset_failed(bus, &companion.status).await?;
    }
    let is_start = status.refuses_stop && !status.running();
    let done = run(bus, if is_start { Verb::Start } else { Verb::Restart }, status).await?;
    for server in status.live_servers().filter(|server| done && !starts_later(&server.status.name)) {
        run(bus, Verb::Start, &server.status).await?;
    }
    Ok(done)
}

pub async fn reload(bus: &Bus, status: &UnitStatus) -> anyhow::Result<bool> {
    run(bus, Verb::Reload, status).await
}

pub async fn stop(bus: &Bus, status: &UnitStatus) -> anyhow::Result<()> {
    if status.activity != Activity::Down || (status.loaded && !status.refuses_stop) {
        let done = run(bus, Verb::Stop, status).await?;
        let hint = if status.name.ends_with(".mount") { "; is it in use?" } else { "" };
        ensure!(done || !bus.status(&status.name).await?.running(), "{} did not stop{hint}", status.name);
    }
    reset_failed(bus, status).await
}

async fn run(bus: &Bus, verb: Verb, status: &UnitStatus) -> anyhow::Result<bool> {
    let unit = &status.name;
    match verb {
        Verb::Restart => ensure!(
            !status.refuses_stop,
            "{unit} has RefuseManualStop, so it cannot be restarted; give it `on_change: reload`, or stop it by its own means"
        ),
        Verb::Stop => ensure!(!status.refuses_stop, "{unit} has RefuseManualStop, so it cannot be stopped"),
        Verb::Start | Verb::Reload => {}
    }
    // Otherwise an earlier crash loop could use up the start limit of the fix.
    reset_failed(bus, status).await?;
    let asked = if let Verb::Stop = verb { "stop" } else { "start" };
    bus.run(verb, status).await.with_context(|| format!("systemd refused to {asked} {unit}"))
}

async fn reset_failed(bus: &Bus, status: &UnitStatus) -> anyhow::Result<()> {
    bus.call(|systemd| async move { systemd.reset_failed(&status.name).await }).await
}

/// Leaves a unit down, now and after a boot.
pub async fn stop_and_disable(bus: &Bus, status: &UnitStatus, ledger: &Ledger, log: &mut Log) -> anyhow::Result<()> {
    if status.enablement != Enablement::Masked {
        set_boot(bus, status, false).await?;
    }
    if status.refuses_stop {
        log.note(format_args!("{} has RefuseManualStop, and runs on until the next boot", status.name));
        return Ok(());
    }
    keep_down(bus, status, ledger).await?;
    let goes = |it: &Companion| it.is_socket_activated() && !ledger.is_declared(&it.status.name);
    stop_with_companions(bus, status, goes).await.map(drop)
}

/// Stops a unit, and then those of its companions that `goes` picks. Gives their names.
pub async fn stop_with_companions(
    bus: &Bus,
    unit: &UnitStatus,
    goes: impl Fn(&Companion) -> bool,
) -> anyhow::Result<Vec<String>> {
    stop(bus, unit).await?;
    let mut stopped = Vec::new();
    // Read again, since a connection may have come in meanwhile.
    for companion in bus.status(&unit.name).await?.companions {
        let is_left = companion.status.activity != Activity::Down || companion.status.failing;
        if is_left && !companion.status.refuses_stop && goes(&companion) {
            stop(bus, &companion.status).await?;
            stopped.push(companion.status.name);
        }
    }
    Ok(stopped)
}
