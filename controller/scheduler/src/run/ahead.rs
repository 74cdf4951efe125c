//! Has a node inspect its tasks before their turn, which saves a round trip for each.
//!
//! Tasks that are likely to be unchanged go in one request. And with an attempt goes a request for the task after it.
//! A finding is used only while nothing that the run knows of could have changed it. Otherwise the node is asked again.

use std::collections::VecDeque;
use std::time::Duration;

use stoker_model::job::{DeclaredUnit, Handover, INSPECT_AHEAD, Job, Work};
use stoker_model::names::NodeName;
use stoker_model::protocol::{AheadId, AttemptId, Finding, InspectAhead, ToNode};
use stoker_model::step::{Form, Step};

use super::{Phase, Run};
use crate::World;
use crate::planning::layout::TaskId;

/// How long a finding may wait for its task's turn.
const FRESH: Duration = Duration::from_secs(2);

/// About how many bytes of jobs go in one request. All but the first are sent in vain if that one has changed.
const REQUEST_SIZE: usize = 128 << 10;

/// A node's latest request.
pub(super) struct Ahead {
    number: u32,
    tasks: VecDeque<Asked>,
    /// On the steady clock.
    answered_at: Option<Duration>,
}

struct Asked {
    id: TaskId,
    /// It waits for a step that had not finished.
    was_blocked: bool,
    /// The parts of its job that the node's earlier tasks can change.
    handovers: Vec<Handover>,
    other_units: Vec<DeclaredUnit>,
    finding: Option<Finding>,
}

impl Run {
    /// For a task that has become [`Phase::Inspecting`].
    pub(super) fn inspect(&mut self, id: TaskId, world: &mut World) {
        if let Phase::Inspecting(work) = &self.task(id).phase
            && let Some(finding) = self.known_finding(id, work, world)
        {
            return self.inspected(&self.key(id), finding, world);
        }
        let node = self.node(id).clone();
        let ahead = self.lanes.get(&node).and_then(|lane| lane.ahead.as_ref());
        if ahead.is_some_and(|ahead| ahead.answered_at.is_none() && ahead.tasks.iter().any(|task| task.id == id)) {
            return;
        }
        if let Some(finding) = self.take_finding(id, world) {
            return self.inspected(&self.key(id), finding, world);
        }
        let has_succeeded = |id| self.placement(id, world).is_some_and(|placement| placement.state.has_succeeded());
        let tasks = self.lanes.get(&node).into_iter().flat_map(|lane| &lane.tasks);
        let jobs = self.jobs_ahead(tasks.copied().take_while(|id| has_succeeded(*id)), world);
        if jobs.len() > 1 && jobs[0].0 == id {
            self.ask_ahead(&node, None, jobs, world);
        } else {
            self.forget_ahead(&node);
            self.dispatch(id, world);
        }
    }

    /// For a task whose attempt has just been sent. What was found before that says nothing any more.
    pub(super) fn inspect_after(&mut self, id: TaskId, world: &mut World) {
        let node = self.node(id).clone();
        self.forget_ahead(&node);
        let next = self.lanes.get(&node).and_then(|lane| lane.tasks.iter().skip_while(|task| **task != id).nth(1));
        let jobs = self.jobs_ahead(next.copied().into_iter(), world);
        if !jobs.is_empty() {
            self.ask_ahead(&node, Some(self.key(id).attempt()), jobs, world);
        }
    }

    pub(super) fn forget_ahead(&mut self, node: &NodeName) {
        self.lanes.get_mut(node).into_iter().for_each(|lane| lane.ahead = None);
    }

    pub(crate) fn inspected_ahead(&mut self, node: &NodeName, number: u32, findings: Vec<Finding>, world: &mut World) {
        let ahead = self.lanes.get_mut(node).and_then(|lane| lane.ahead.as_mut());
        let Some(ahead) = ahead.filter(|ahead| ahead.number == number && ahead.answered_at.is_none()) else { return };
        ahead.answered_at = Some(world.now.steady);
        ahead.tasks.iter_mut().zip(findings).for_each(|(task, finding)| task.finding = Some(finding));
        let asked: Vec<_> = ahead.tasks.iter().map(|task| task.id).collect();
        let awaits_it = |id: &TaskId| asked.contains(id) && matches!(self.task(*id).phase, Phase::Inspecting(_));
        let Some(id) = self.current(node).filter(awaits_it) else { return };
        match self.take_finding(id, world) {
            Some(finding) => self.inspected(&self.key(id), finding, world),
            None => {
                self.forget_ahead(node);
                self.dispatch(id, world);
            }
        }
    }

    fn take_finding(&mut self, id: TaskId, world: &World) -> Option<Finding> {
        let ahead = self.lanes.get_mut(&self.layout.target(id).node)?.ahead.as_mut()?;
        let is_fresh = world.now.steady < ahead.answered_at? + FRESH;
        let position = ahead.tasks.iter().position(|task| task.id == id)?;
        let asked = ahead.tasks.drain(..=position).next_back()?;
        let Phase::Inspecting(work) = &self.task(id).phase else { return None };
        let is_same_job = asked.handovers == work.job.handovers && asked.other_units == work.job.other_units;
        let may_be_outdated = asked.was_blocked && self.has_changed_a_node;
        if is_fresh && is_same_job && !may_be_outdated { asked.finding } else { None }
    }

    /// Those of the first tasks that can be inspected now. They must be of one node.
    fn jobs_ahead(&self, tasks: impl Iterator<Item = TaskId>, world: &World) -> Vec<(TaskId, Job)> {
        let mut size = 0;
        let job = |id: TaskId| {
            let node = self.node(id);
            if !world.fleet.is_online(node) || !world.fleet.has_ability(node, INSPECT_AHEAD) {
                return None;
            }
            let rendered = self.layout.target(id).rendered.as_ref()?;
            let Some(Work::Apply(step)) = &rendered.work else { return None };
            // An `unless` script may count on the steps that its own step waits for.
            let may_go_first = !self.has_changed_a_node && step.script.unless.is_empty();
            size += estimated_bytes(step);
            if size > REQUEST_SIZE || (self.blocker(id.step).is_some() && !may_go_first) {
                return None;
            }
            let work = self.layout.assignment(id, rendered, self.placement(id, world)).ok()??;
            if self.known_finding(id, &work, world).is_some() {
                return None;
            }
            Some((id, self.job_to_send(work.job, world)))
        };
        let is_plain = |id: &TaskId| self.layout.steps[id.step].once_per.is_none() && !self.is_deferred(*id);
        tasks.take_while(is_plain).map_while(job).collect()
    }

    fn ask_ahead(&mut self, node: &NodeName, after: Option<AttemptId>, jobs: Vec<(TaskId, Job)>, world: &mut World) {
        let asked = |(id, job): &(TaskId, Job)| Asked {
            id: *id,
            was_blocked: self.blocker(id.step).is_some(),
            handovers: job.handovers.clone(),
            other_units: job.other_units.clone(),
            finding: None,
        };
        let tasks = jobs.iter().map(asked).collect();
        let number = self.rounds.next_number();
        self.lanes.get_or_default(node).ahead = Some(Ahead { number, tasks, answered_at: None });
        let id = AheadId { run: self.record.id.clone(), number };
        let jobs = jobs.into_iter().map(|(_, job)| job).collect();
        world.effects.send(node, ToNode::InspectAhead(Box::new(InspectAhead { id, after, jobs })));
    }
}

/// Roughly, in a message.
fn estimated_bytes(step: &Step) -> usize {
    const EACH: usize = 200;
    let of_file = |form: &Form| match form {
        Form::Content(content) => EACH + content.len(),
        Form::Block(block) => EACH + block.text.len(),
        _ => EACH,
    };
    let environment: usize = step.shell.env.values().map(String::len).sum();
    EACH + step.script.run.len() + environment + step.forms().map(|(_, form)| of_file(form)).sum::<usize>()
}
