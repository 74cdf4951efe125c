//! `stoker-agent apply`: the process in an attempt's unit.
//!
//! It claims the attempt, does the job, and stores the result, all without the agent, which may be
//! restarted or upgraded meanwhile.

pub mod bookkeeping;
mod check;
mod confirm;
mod failure;
mod images;
mod install;
mod log;
mod process;
mod script;
mod services;
mod step;
mod stop;
mod tree;

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use anyhow::{Context, anyhow};
use stoker_proto::{Job, Outcome, Report, Shell, job};

use self::failure::Failure;
use self::log::Log;
pub use self::process::become_user;
use self::script::Scripts;
use self::stop::Stop;
use crate::applied;
use crate::journal::{AttemptId, Entry, Journal};
use crate::ledger::StepKey;
use crate::state::StateDir;

pub const CUT_SHORT: &str = "it started and left no result, as after a power cut; how far it got is not known";

/// The name of the attempt's unit without its suffix, and of its scratch folder under `/run`.
pub fn name(id: &AttemptId) -> String {
    format!("stoker-step-{id}")
}

/// What an attempt works with.
struct Bench {
    entry: Entry,
    state: StateDir,
    scripts: Scripts,
    log: Log,
    stop: Stop,
    /// They are reported after a failure too, so that the controller can mask a secret one in the log.
    outputs: BTreeMap<String, String>,
}

/// With `confirm_only`, the attempt has been started before and was cut short.
pub async fn run(state: &StateDir, id: &AttemptId, confirm_only: bool) -> anyhow::Result<()> {
    let entry = Journal::new(state).entry(id);
    let job = entry.job()?.context("the journal has no such attempt")?;
    let stop = Stop::new(entry.clone(), Duration::from_millis(job.timeout_ms))?;
    if !confirm_only && !entry.mark_started().context("cannot mark the attempt as started")? {
        return Ok(());
    }
    let (scripts, log) = (Scripts::new(format!("/run/{}", name(id)).into()), Log::create(&entry.log())?);
    let mut bench = Bench { entry: entry.clone(), state: state.clone(), scripts, log, stop, outputs: BTreeMap::new() };

    let done = if confirm_only {
        Err(Failure::new(Outcome::Interrupted, CUT_SHORT.into()))
    } else {
        carry_out(&job, &mut bench).await
    };
    let outputs = std::mem::take(&mut bench.outputs);
    let is_command = matches!(job.work, Some(job::Work::Command(_)));
    let report = match confirm::or_revert(&job, &mut bench).await.and(done) {
        Ok(()) => {
            Report { outcome: Outcome::Changed.into(), exit_status: is_command.then_some(0), ..Report::default() }
        }
        Err(failure) => failure.into_report(),
    };
    // A command's log is its output and nothing else.
    if !report.message.is_empty() && !is_command {
        bench.log.note(&report.message);
    }
    // A log that could not be synced is no reason to keep the result back.
    let synced = bench.log.sync();
    entry.finish(&Report { outputs, ..report }).context("cannot store the result")?;
    Ok(synced?)
}

async fn carry_out(job: &Job, bench: &mut Bench) -> Result<(), Failure> {
    if let Some(job::Work::Command(command)) = &job.work {
        let command = process::Command::new(command.arguments.clone(), &Shell::default())?;
        return command.run("the command", Some(&mut bench.log), bench.stop.arrived()).await;
    }
    if job.confirm_ms > 0 {
        confirm::prepare(job, &bench.state, &bench.entry)?;
    }
    step::apply(job, bench).await
}

/// `stoker-agent probe`: one try at the `run` check of a step as it last succeeded.
pub async fn probe(state: &StateDir, stack: &str, step: &str) -> anyhow::Result<()> {
    let job = applied::load(state, &StepKey::new(stack, step))?.context("the step has not succeeded here")?;
    let Some(job::Work::Apply(step)) = &job.work else { return Ok(()) };
    let scratch = tempfile::Builder::new()
        .prefix("stoker-probe-")
        .permissions(PermissionsExt::from_mode(0o711))
        .tempdir_in("/run")?;
    check::once(step, &Scripts::new(scratch.path().into())).await.map_err(|failure| anyhow!("{}", failure.message()))
}
