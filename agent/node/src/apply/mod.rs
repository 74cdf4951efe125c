//! `stoker-agent apply`: the process in an attempt's unit.
//!
//! It claims the attempt, does the job, and stores the result, all without the agent, which may be
//! restarted or upgraded meanwhile.

mod command;
mod confirm;
mod reboot;
mod retire;
mod services;
mod step;

use std::collections::BTreeMap;

use stoker_model::job::{Job, Recurrence, Work};
use stoker_model::protocol::{AttemptId, Outcome, Report};
use stoker_model::step::Shell;

pub use crate::attempt::become_user;
use crate::attempt::{AttemptContext, Command, Failure, Scripts, Stop};
use crate::journal::{Ending, Journal, Log, Reboot};
use crate::state::StateDir;

pub const CUT_SHORT: &str = "it started and left no result, as after a power cut; how far it got is not known";

/// The name of the attempt's unit without its suffix, and of its scratch folder under `/run`.
pub fn name(id: &AttemptId) -> String {
    format!("stoker-step-{id}")
}

/// With `resume`, an earlier unit has started the attempt. `ping` makes one try at a new connection to the controller,
/// for a step with `confirm`.
pub async fn run(
    state: &StateDir,
    id: &AttemptId,
    resume: bool,
    ping: impl AsyncFn() -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let entry = Journal::new(state).entry(id);
    // Before the attempt is claimed, so that from then on SIGTERM leaves a result.
    let mut stop = Stop::new(entry.clone())?;
    let work = async |job: Job, log| {
        stop.allow(&job);
        let scripts = Scripts::new(format!("/run/{}", name(id)).into());
        let mut context =
            AttemptContext { entry: entry.clone(), state: state.clone(), scripts, log, stop, outputs: BTreeMap::new() };
        let done = if resume { go_on(&job, &mut context).await } else { begin(&job, &mut context).await };
        // Taken first, since reverting the step would leave other outputs.
        let outputs = std::mem::take(&mut context.outputs);
        let confirmed = confirm::or_revert(&job, &mut context, ping).await;
        let mut done = confirmed.and(done);
        if job.recurrence == Recurrence::OneOff && !matches!(done, Ok(Some(_))) {
            let disowned = step::disown(&job, state).map_err(Failure::from);
            done = done.and_then(|reboot| disowned.map(|()| reboot));
        }
        (conclude(&job, done, outputs, &mut context.log), context.log)
    };
    entry.carry_out(resume, work).await
}

/// Gives the reboot that must come before the rest, if one must.
async fn begin(job: &Job, context: &mut AttemptContext) -> Result<Option<Reboot>, Failure> {
    if let Work::Command(arguments) = &job.work {
        let command = Command::new(arguments.clone(), &Shell::default())?;
        return command.run("the command", Some(&mut context.log), context.stop.arrived()).await.map(|()| None);
    }
    if let Work::Retire = job.work {
        return retire::retire(job, context).await.map(|()| None);
    }
    if let Work::Services(action) = job.work {
        return services::act(action, job, context).await.map(|()| None);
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

fn conclude(
    job: &Job,
    done: Result<Option<Reboot>, Failure>,
    outputs: BTreeMap<String, String>,
    log: &mut Log,
) -> Ending {
    let is_command = matches!(job.work, Work::Command(_));
    let report = match done {
        Ok(Some(reboot)) => return Ending::Reboot(Reboot { outputs, ..reboot }),
        Ok(None) => Report { outcome: Outcome::Changed, exit_status: is_command.then_some(0), ..Report::default() },
        Err(failure) => failure.into_report(),
    };
    if is_command {
        return Ending::Result(command::account_for_output(report, log));
    }
    if !report.message.is_empty() {
        log.note(&report.message);
    }
    Ending::Result(Report { outputs, ..report })
}
