//! `stoker-agent apply`: the process in an attempt's unit.
//!
//! It claims the attempt, does the job, and stores the result, all without the agent, which may be
//! restarted or upgraded meanwhile.

mod check;
mod command;
mod confirm;
mod directives;
mod failure;
mod hold;
mod images;
mod install;
mod package_lock;
mod process;
mod reboot;
mod retire;
mod script;
mod services;
mod step;
mod stop;
mod tail;
mod tree;
mod unit_failure;
mod units;

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use anyhow::{Context, bail};
use stoker_model::job::{Job, Work};
use stoker_model::protocol::{AttemptId, Outcome, Report};
use stoker_model::step::Shell;

use self::failure::Failure;
pub use self::process::become_user;
use self::script::Scripts;
use self::stop::Stop;
use crate::applied;
use crate::journal::{Ending, Entry, Journal, Log, Reboot};
use crate::ledger::StepKey;
use crate::state::StateDir;

pub const CUT_SHORT: &str = "it started and left no result, as after a power cut; how far it got is not known";

/// How many of a failing check's last lines go into a node's health.
const SHOWN_LINES: usize = 3;

/// The name of the attempt's unit without its suffix, and of its scratch folder under `/run`.
pub fn name(id: &AttemptId) -> String {
    format!("stoker-step-{id}")
}

/// What an attempt works with.
struct AttemptContext {
    entry: Entry,
    state: StateDir,
    scripts: Scripts,
    log: Log,
    stop: Stop,
    /// They are reported after a failure too, so that the controller can mask a secret one in the log.
    outputs: BTreeMap<String, String>,
}

/// With `resume`, an earlier unit has started the attempt.
pub async fn run(state: &StateDir, id: &AttemptId, resume: bool) -> anyhow::Result<()> {
    let entry = Journal::new(state).entry(id);
    // Before the attempt is claimed, so that from then on SIGTERM leaves a result.
    let mut stop = Stop::new(entry.clone())?;
    let work = async |job: Job, log| {
        stop.allow(job.timeout);
        let scripts = Scripts::new(format!("/run/{}", name(id)).into());
        let mut context =
            AttemptContext { entry: entry.clone(), state: state.clone(), scripts, log, stop, outputs: BTreeMap::new() };
        let done = if resume { go_on(&job, &mut context).await } else { begin(&job, &mut context).await };
        (conclude(&job, done, &mut context).await, context.log)
    };
    entry.carry_out(resume, work).await
}

/// Gives the reboot that must come before the rest, if one must.
async fn begin(job: &Job, context: &mut AttemptContext) -> Result<Option<Reboot>, Failure> {
    if let Work::Command(arguments) = &job.work {
        let command = process::Command::new(arguments.clone(), &Shell::default())?;
        return command.run("the command", Some(&mut context.log), context.stop.arrived()).await.map(|()| None);
    }
    if let Work::Retire = job.work {
        return retire::retire(job, context).await.map(|()| None);
    }
    if !job.confirm.is_zero() {
        confirm::prepare(job, &context.state, &context.entry)?;
    }
    step::apply(job, context).await
}

async fn go_on(job: &Job, context: &mut AttemptContext) -> Result<Option<Reboot>, Failure> {
    match context.entry.reboot().map_err(anyhow::Error::from)? {
        Some(reboot) => step::after_boot(job, &reboot, context).await.map(|()| None),
        None => Err(Failure::new(Outcome::Interrupted, CUT_SHORT.into())),
    }
}

async fn conclude(job: &Job, done: Result<Option<Reboot>, Failure>, context: &mut AttemptContext) -> Ending {
    let outputs = std::mem::take(&mut context.outputs);
    let is_command = matches!(job.work, Work::Command(_));
    let report = match confirm::or_revert(job, context).await.and(done) {
        Ok(Some(reboot)) => return Ending::Reboot(Reboot { outputs, ..reboot }),
        Ok(None) => Report { outcome: Outcome::Changed, exit_status: is_command.then_some(0), ..Report::default() },
        Err(failure) => failure.into_report(),
    };
    if is_command {
        return Ending::Result(command::account_for_output(report, &mut context.log));
    }
    if !report.message.is_empty() {
        context.log.note(&report.message);
    }
    Ending::Result(Report { outputs, ..report })
}

/// `stoker-agent probe`: one try at the `run` check of a step as it last succeeded.
pub async fn probe(state: &StateDir, stack: &str, step: &str, limit: Duration) -> anyhow::Result<()> {
    let job = applied::load(state, &StepKey::new(stack, step))?.context("the step has not succeeded here")?;
    let Work::Apply(step) = &job.work else { return Ok(()) };
    let scratch = tempfile::Builder::new()
        .prefix("stoker-probe-")
        .permissions(PermissionsExt::from_mode(0o711))
        .tempdir_in("/run")?;
    let Err(failure) = check::once(step, limit, &Scripts::new(scratch.path().into())).await else { return Ok(()) };
    let lines: Vec<_> = failure.tail().lines().filter(|line| !line.trim().is_empty()).collect();
    match &lines[lines.len().saturating_sub(SHOWN_LINES)..] {
        [] => bail!("{}", failure.message()),
        last => bail!("{}: {}", failure.message(), last.join("\n")),
    }
}
