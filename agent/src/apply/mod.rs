//! `stoker-agent apply`: the process in an attempt's unit.
//!
//! It claims the attempt, does the job, and stores the result, all without the agent, which may be
//! restarted or upgraded meanwhile.

pub mod bookkeeping;
mod check;
mod failure;
mod log;
mod process;
mod script;
mod services;
mod step;
mod stop;
mod tree;

use std::time::Duration;

use anyhow::{Context, anyhow};
use stoker_proto::Outcome;
use stoker_proto::{Job, Report, Shell, job};

use self::failure::Failure;
use self::log::Log;
pub use self::process::become_user;
use self::script::Scripts;
use self::stop::Stop;
use crate::journal::AttemptId;
use crate::journal::Journal;
use crate::state::StateDir;

/// The name of the attempt's unit without its suffix, and of its scratch folder under `/run`.
pub fn name(id: &AttemptId) -> String {
    format!("stoker-step-{id}")
}

pub async fn run(state: &StateDir, id: &AttemptId) -> anyhow::Result<()> {
    let entry = Journal::new(state).entry(id);
    let job = entry.job()?.context("the journal has no such attempt")?;
    let mut stop = Stop::new(entry.clone(), Duration::from_millis(job.timeout_ms))?;
    if !entry.mark_started().context("cannot mark the attempt as started")? {
        return Ok(());
    }
    let mut log = Log::create(&entry.log())?;
    let scripts = Scripts::new(format!("/run/{}", name(id)).into());
    let report = match carry_out(&job, state, &scripts, &mut log, &mut stop).await {
        Ok(report) => report,
        Err(failure) => failure.into_report(),
    };
    // A log that could not be synced is no reason to keep the result back.
    let synced = log.sync();
    entry.finish(&report).context("cannot store the result")?;
    Ok(synced?)
}

async fn carry_out(
    job: &Job,
    state: &StateDir,
    scripts: &Scripts,
    log: &mut Log,
    stop: &mut Stop,
) -> Result<Report, Failure> {
    let changed = Report { outcome: Outcome::Changed.into(), ..Report::default() };
    match &job.work {
        Some(job::Work::Apply(declared)) => {
            let applied = step::apply(job, declared, state, scripts, log, stop).await;
            let outputs = applied.inspect_err(|failure| log.note(failure.message()))?;
            Ok(Report { outputs, ..changed })
        }
        Some(job::Work::Command(command)) => {
            let command = process::Command::new(command.arguments.clone(), &Shell::default())?;
            command.run("the command", Some(log), stop.arrived()).await?;
            Ok(Report { exit_status: Some(0), ..changed })
        }
        None => Err(anyhow!("this agent does not know that kind of job; upgrade it").into()),
    }
}
