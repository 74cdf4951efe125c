//! Finds a step that should run somewhere and runs nowhere, so that it is not skipped in silence.

use stoker_model::names::some_of;

use super::layout::{Layout, TaskId};
use crate::policy::Coverage;

/// Why tasks get no turn.
#[derive(Clone, Copy, PartialEq, strum::Display)]
pub(crate) enum Absence {
    #[strum(serialize = "offline or removed")]
    Offline,
    #[strum(serialize = "drained, offline or removed")]
    Drained,
}

/// Says why the run cannot go on past the step, if it cannot. `is_missed` tells the tasks that get no turn, because
/// of `why`.
pub(crate) fn gap(
    layout: &Layout,
    step: usize,
    coverage: Coverage,
    is_missed: impl Fn(TaskId) -> bool,
    why: Absence,
) -> Option<String> {
    let run_step = &layout.steps[step];
    if run_step.is_removal() || coverage == Coverage::Unchecked {
        return None;
    }
    let checks_picked = coverage == Coverage::NeededAndPickedSteps;
    let tasks_of = |step: usize| {
        let tasks = (0..layout.steps[step].targets.len()).map(move |target| TaskId { step, target });
        tasks.filter(|id| !layout.target(*id).absent)
    };
    let name = &run_step.title;
    if tasks_of(step).next().is_none() {
        if !checks_picked {
            return None;
        }
        let member = run_step.meant_for.as_ref()?;
        return Some(format!(
            "the step {name} would run nowhere: its `when` picks {member}, which has left the group; pick a present member, as with `when: node.name == peers[0].name`, or take the step out"
        ));
    }
    if !tasks_of(step).all(&is_missed) {
        return None;
    }
    let nodes = some_of(tasks_of(step).map(|id| &*layout.target(id).node));
    let needs_it = |later: &usize| {
        let waits = !layout.steps[*later].is_removal() && layout.steps[*later].waits_for.contains(&step);
        waits && !tasks_of(*later).all(&is_missed)
    };
    match (step + 1..layout.steps.len()).find(needs_it) {
        Some(later) => Some(format!(
            "the step {} needs the step {name}, which would run nowhere: all of its nodes are {why} ({nodes})",
            layout.steps[later].title
        )),
        None if run_step.once_per.is_some() => {
            Some(format!("the step {name} would run nowhere: all of its nodes are {why} ({nodes})"))
        }
        None if checks_picked && run_step.picks_nodes && run_step.has_script => {
            Some(format!("the step {name} would run nowhere: all the nodes that its `when` picks are {why} ({nodes})"))
        }
        None => None,
    }
}
