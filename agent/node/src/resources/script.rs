//! A step's `run` script, the `unless` that says whether it is needed, and the `undo` that removes it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use parking_lot::Mutex;
use stoker_model::protocol::{Change, ScriptEnding};
use stoker_model::step::Step;
use stoker_model::timeouts::PLAN_CHECK;
use stoker_proto::fingerprint;

use super::applying::Applying;
use super::declared::Declared;
use super::impact::{Comparison, Effect, Impact};
use super::interface::{Inspecting, Phase, Resource, change};
use crate::applied;
use crate::attempt::Failure;
use crate::files::Written;
use crate::ledger::{InputKey, Ledger, StepKey};
use crate::standalone::{self, Request};
use crate::state::StateDir;

const UNLESS: &str = "the unless script";

/// Drift asks an `unless` this often. Each time costs two processes at least.
const BETWEEN_QUESTIONS: Duration = Duration::from_secs(30);

/// Whether the step's `unless` succeeds. `None` if it has none.
pub type Observed = Option<bool>;

pub async fn observe(step: &Step) -> Observed {
    if step.script.unless.is_empty() {
        return None;
    }
    let request = Request {
        subject: UNLESS.into(),
        text: step.script.unless.clone(),
        shell: step.shell.clone(),
        limit: PLAN_CHECK,
    };
    Some(matches!(standalone::run(&request).await, ScriptEnding::Succeeded))
}

/// Whether the step is as it last succeeded, but for the text of a `once` script that has run.
pub fn is_edit_of_spent(key: &StepKey, step: &Step, ledger: &Ledger, state: &StateDir) -> std::io::Result<bool> {
    let Some(record) = ledger.steps.get(key).filter(|record| record.script.has_spent(&step.script)) else {
        return Ok(false);
    };
    let Some(last) = applied::step(state, key)? else { return Ok(false) };
    let mut unedited = step.clone();
    unedited.script.run = last.script.run;
    Ok(record.applied == Some(fingerprint::of_step(&unedited)))
}

/// What each step's `unless` said when drift last asked it, and when that was.
#[derive(Default)]
pub struct RecentAnswers(Mutex<BTreeMap<StepKey, (u64, Instant, Observed)>>);

impl RecentAnswers {
    /// `applied_at` is when the step last applied. An answer from before that is void.
    pub async fn drift(&self, key: &StepKey, step: &Step, applied_at: u64) -> Option<String> {
        if step.script.unless.is_empty() {
            return None;
        }
        let known = self.0.lock().get(key).copied();
        let answer = match known.filter(|(at, asked, _)| *at == applied_at && asked.elapsed() < BETWEEN_QUESTIONS) {
            Some((.., answer)) => answer,
            None => {
                let answer = observe(step).await;
                self.0.lock().insert(key.clone(), (applied_at, Instant::now(), answer));
                answer
            }
        };
        (answer == Some(false)).then(|| format!("{UNLESS} fails"))
    }
}

/// Without `unless`, a script leaves nothing that could be observed, and the ledger alone tells whether it must run.
pub enum Script {
    /// The step has none, or it need not run again.
    Skip,
    Run {
        reason: &'static str,
    },
    /// It runs if its `unless` fails when its turn has come.
    Unless {
        is_satisfied: bool,
    },
    /// The step is being removed, and its script has been started here.
    Undo,
    /// The step is being removed, and has nothing to undo.
    Forget,
}

impl Script {
    pub fn diff(comparison: &Comparison, declared: &Declared, observed: Observed, impact: &mut Impact) -> Self {
        let Comparison { key, step, record, .. } = comparison;
        if declared.is_removal() {
            return if record.script.started && !declared.job.undo.is_empty() { Self::Undo } else { Self::Forget };
        }
        let input_key = InputKey::Script((*key).clone());
        let previous = record.inputs.get(&input_key);
        if record.script.has_spent(&step.script) {
            // It never runs again, so editing it changes nothing on the node.
            impact.inputs.extend(previous.map(|input| (input_key, input.clone())));
            return Self::Skip;
        }
        if step.script.run.is_empty() {
            return Self::Skip;
        }
        let digest = fingerprint::of_script(step);
        if let Some(is_satisfied) = observed {
            impact.add_input(comparison, input_key, digest, Effect::of(is_satisfied, true));
            // What the step changes before the script's turn may change the answer.
            impact.runs_script = !is_satisfied || impact.repeats_script || impact.may_change_paths();
            impact.warrants_reboot |= !is_satisfied;
            return if impact.runs_script { Self::Unless { is_satisfied } } else { Self::Skip };
        }
        let is_same = previous.is_some_and(|input| input.version.digest == digest);
        impact.add_input(comparison, input_key, digest, Effect::of(is_same && !comparison.is_rerun, is_same));

        let reason = match &record.applied {
            _ if comparison.is_rerun => "--rerun names the step",
            None if record.succeeded_at == 0 => "it has not succeeded here yet",
            None => "its last attempt did not succeed",
            Some(_) if comparison.is_redeclared => "the step changed",
            Some(_) if impact.is_due => "a step that it needs changes",
            Some(_) if impact.repeats_script => "a file or package of the step has drifted",
            Some(_) => return Self::Skip,
        };
        impact.runs_script = true;
        impact.warrants_reboot |= comparison.is_redeclared;
        Self::Run { reason }
    }
}

#[async_trait]
impl Resource for Script {
    fn is_unchanged(&self) -> bool {
        matches!(self, Self::Skip | Self::Forget | Self::Unless { is_satisfied: true })
    }

    async fn apply(&self, phase: Phase, applying: &mut Applying) -> Result<(), Failure> {
        match (phase, self) {
            (Phase::Remove, Self::Undo) => undo(applying).await,
            (Phase::Run, Self::Run { .. }) => run(applying).await,
            (Phase::Run, Self::Unless { .. }) => run_unless_done(applying).await,
            (Phase::Run, Self::Skip) => skip(applying),
            _ => Ok(()),
        }
    }

    async fn describe(&self, phase: Phase, _: &Inspecting, _: &Written) -> Vec<Change> {
        match (phase, self) {
            (Phase::Remove, Self::Undo) => vec![change("run the undo script")],
            (Phase::Run, Self::Run { reason }) => vec![change(format!("run the script: {reason}"))],
            (Phase::Run, Self::Unless { is_satisfied: false }) => vec![change("run the script: its `unless` fails")],
            (Phase::Run, Self::Unless { .. }) => {
                vec![change("run the script if its `unless` fails after these changes")]
            }
            _ => Vec::new(),
        }
    }
}

async fn undo(applying: &mut Applying<'_>) -> Result<(), Failure> {
    applying.run_hook("the undo script", &applying.job.undo, &applying.step.shell).await?;
    let record = &mut applying.record().script;
    record.started = false;
    record.outputs = None;
    Ok(applying.save()?)
}

/// A script that does not satisfy its `unless` would run on every deploy, so that fails the step.
async fn run_unless_done(applying: &mut Applying<'_>) -> Result<(), Failure> {
    let Step { script, shell, .. } = applying.step;
    match applying.run_hook(UNLESS, &script.unless, shell).await {
        Err(failure) if failure.has_exit() => run(applying).await?,
        other => return other,
    }
    applying
        .run_hook(UNLESS, &script.unless, shell)
        .await
        .map_err(|failure| failure.context("the script has run, and yet"))
}

async fn run(applying: &mut Applying<'_>) -> Result<(), Failure> {
    let script = &applying.step.script;
    applying.record().script.once = script.once;
    // The script may start a unit that the step has just written.
    applying.reload_if_owed().await?;
    let prepared = applying.context.scripts.command(&script.run, &applying.step.shell)?;
    if !applying.record().script.started {
        applying.record().script.started = true;
        applying.save()?;
    }
    let context = &mut *applying.context;
    let ran = prepared.command.run("the script", Some(&mut context.log), context.stop.arrived()).await;
    let collected = prepared.collect(&script.outputs, &mut context.outputs);
    ran?;
    collected?;
    applying.record().script.outputs = Some(applying.context.outputs.clone());
    if script.once {
        applying.save()?;
    }
    Ok(())
}

/// The step's outputs are those of the script's last run.
fn skip(applying: &mut Applying) -> Result<(), Failure> {
    let script = &applying.step.script;
    let record = &mut applying.record().script;
    record.once = script.once;
    if script.run.is_empty() {
        record.outputs = None;
    }
    let is_known = |output: &String| record.outputs.as_ref().is_some_and(|known| known.contains_key(output));
    match script.outputs.iter().find(|output| !is_known(output)) {
        Some(output) => {
            Err(Failure::failed(format!("the script is marked `once`, and ran before it had the output {output}")))
        }
        None => Ok(()),
    }
}
