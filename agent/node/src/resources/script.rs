//! A step's `run` script, and the `undo` that removes it.

use async_trait::async_trait;
use stoker_model::protocol::Change;
use stoker_proto::fingerprint;

use super::applying::Applying;
use super::declared::Declared;
use super::impact::{Comparison, Effect, Impact};
use super::interface::{Inspecting, Phase, Resource, change};
use crate::attempt::Failure;
use crate::files::Written;
use crate::ledger::InputKey;

/// A script leaves nothing that could be observed. The ledger alone tells whether it must run.
pub enum Script {
    /// The step has none, or it need not run again.
    Skip,
    Run {
        reason: &'static str,
    },
    /// The step is being removed, and its script has been started here.
    Undo,
    /// The step is being removed, and has nothing to undo.
    Forget,
}

impl Script {
    pub fn diff(comparison: &Comparison, declared: &Declared, impact: &mut Impact) -> Self {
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
        let is_same = previous.is_some_and(|input| input.version.digest == digest);
        impact.add_input(comparison, input_key, digest, if is_same { Effect::Untouched } else { Effect::Changed });

        let reason = match &record.applied {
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
        matches!(self, Self::Skip | Self::Forget)
    }

    async fn apply(&self, phase: Phase, applying: &mut Applying) -> Result<(), Failure> {
        match (phase, self) {
            (Phase::Remove, Self::Undo) => undo(applying).await,
            (Phase::Run, Self::Run { .. }) => run(applying).await,
            (Phase::Run, Self::Skip) => skip(applying),
            _ => Ok(()),
        }
    }

    async fn describe(&self, phase: Phase, _: &Inspecting, _: &Written) -> Vec<Change> {
        match (phase, self) {
            (Phase::Remove, Self::Undo) => vec![change("run the undo script")],
            (Phase::Run, Self::Run { reason }) => vec![change(format!("run the script: {reason}"))],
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
