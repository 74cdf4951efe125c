//! Tells a rollout whether a step is up on this node.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{bail, ensure};
use stoker_proto::check::Probe as CheckProbe;
use stoker_proto::{Health, Job, Probe, Step, job};

use crate::applied;
use crate::ledger::StepKey;
use crate::survey::{self, Surveyor};

/// A node that is not healthy is disrupted without waiting its turn, so one failed try is not enough to say so.
const SECOND_TRY: Duration = Duration::from_millis(200);

/// A service in a crash loop is up now and then. One that crashed after its update must stay up this long.
const RECOVERY: Duration = Duration::from_secs(30);

pub async fn probe(surveyor: &Surveyor, Probe { round, stack, step, updated }: Probe) -> Health {
    let health = of(surveyor, &StepKey::new(&stack, &step), updated).await;
    let established = health.is_some();
    let trouble = health.and_then(Result::err).map(|error| format!("{error:#}")).unwrap_or_default();
    Health { round, established, trouble }
}

/// Gives `None` if the step has never succeeded here.
pub async fn of(surveyor: &Surveyor, key: &StepKey, updated: bool) -> Option<anyhow::Result<()>> {
    Some(match applied::load(&surveyor.state, key).transpose()? {
        Ok(job) => examine(surveyor, &job, updated).await,
        Err(error) => Err(error.into()),
    })
}

async fn examine(surveyor: &Surveyor, job: &Job, updated: bool) -> anyhow::Result<()> {
    let Some(job::Work::Apply(step)) = &job.work else { return Ok(()) };
    let units: Vec<_> =
        step.services.iter().filter(|service| !service.stopped).map(|service| service.unit.as_str()).collect();
    let ledger = surveyor.ledger()?;
    let amiss = survey::units::amiss(step, &ledger, &surveyor.bus).await?;
    if let Some((_, trouble)) = amiss.iter().find(|(service, _)| !service.stopped) {
        bail!("{trouble}");
    }
    for unit in units.iter().filter(|_| updated) {
        ensure!(
            surveyor.bus.status(unit).await?.recovered.is_none_or(|ago| ago > RECOVERY),
            "{unit} has crashed since its update"
        );
    }
    if let Some(unit) = units.iter().find(|unit| ledger.units.get(**unit).is_some_and(|unit| unit.unproven)) {
        bail!("the last start of {unit} never became healthy");
    }
    if check(surveyor, job, step).await.is_err() {
        tokio::time::sleep(SECOND_TRY).await;
        check(surveyor, job, step).await.map_err(|error| error.context("its check fails"))?;
    }
    Ok(())
}

async fn check(surveyor: &Surveyor, job: &Job, step: &Step) -> anyhow::Result<()> {
    if !matches!(step.check.as_ref().and_then(|check| check.probe.as_ref()), Some(CheckProbe::Run(_))) {
        return crate::probe::network(step).await;
    }
    // In a process of its own, which answers for all that the script starts.
    let mut probe = tokio::process::Command::new("/proc/self/exe");
    probe
        .arg("--state-dir")
        .arg(surveyor.state.root())
        .args(["probe", "--", &job.stack, &job.step])
        .env_remove("NOTIFY_SOCKET");
    let output = probe.stdin(Stdio::null()).output().await?;
    ensure!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr).trim().trim_start_matches("error: ")
    );
    Ok(())
}
