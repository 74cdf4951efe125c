//! Whether a run has to run a `once_per` script.

use stoker_model::protocol::Outputs;

use super::layout::RunStep;
use crate::policy::RunPolicy;
use crate::records::{ExecutionState, RunRecord};
use crate::stack::Stack;

#[derive(Clone)]
pub(crate) enum Need {
    Due,
    /// It has succeeded for this value, and gave these outputs.
    Done(Outputs),
    /// It has not run for this value, and this is no run in which it may.
    NotNow,
    /// With the question for the operator.
    Unknown(String),
}

/// Gives `None` for a step without `once_per`.
pub(crate) fn need(run_step: &RunStep, record: &RunRecord, stack: &Stack) -> Option<Need> {
    let value = run_step.once_per.as_ref()?;
    let RunStep { id, title, .. } = run_step;
    let is_release = RunPolicy::of(&record.subject).is_release;
    let has_rerun = || record.inputs.canary_steps.keys().any(|node| record.has_rerun_on_canary(node, id));
    let advice = format!("find out what it has done, and then deploy with `--rerun {title}`");
    Some(match stack.record.once_per.get(id, value) {
        _ if record.inputs.rerun.contains(id) && !has_rerun() => Need::Due,
        Some(ExecutionState::Succeeded(outputs)) => Need::Done(outputs.clone()),
        _ if !is_release => Need::NotNow,
        Some(ExecutionState::Started { run, node, .. }) => Need::Unknown(format!(
            "the step {title} was started for {value:?} on {node} in the run {run}, and its outcome is not known; {advice}"
        )),
        None if !record.inputs.ahead.is_empty() => Need::Unknown(format!(
            "the step {title} may have run for {value:?} in a run that the restored controller does not know; {advice}"
        )),
        None => Need::Due,
    })
}
