//! What a run waits to have rendered. It has one request out at a time, and gathers what falls due meanwhile.

use std::collections::BTreeMap;
use std::sync::Arc;

use stoker_model::names::NodeName;
use stoker_model::problem::Problem;
use stoker_model::protocol::{AttemptId, Report};
use stoker_plan::{RenderContext, RenderReply, RenderRequest, RenderTarget, StackOutput};

use super::{Phase, Run};
use crate::World;
use crate::effects::{Owner, Ticket};
use crate::planning::layout::TaskId;
use crate::records::Verdict;
use crate::rehearsals::Rehearsed;

#[derive(Default)]
pub(super) struct Rendering {
    /// Until this has been rehearsed, no task is rendered.
    pub rehearsal: Option<Arc<RenderContext>>,
    /// By step, the positions of the nodes whose tasks wait.
    pub tasks: BTreeMap<usize, Vec<usize>>,
    /// The stack's outputs, once they have been rendered.
    pub outputs: Option<Result<Vec<StackOutput>, Problem>>,
    held_results: HeldResults,
    sent: Option<(Ticket, RenderTarget)>,
}

/// Results that came while their tasks were being rendered again. They are neither stored nor acknowledged yet.
pub(crate) type HeldResults = Vec<(NodeName, AttemptId, Report)>;

impl Run {
    pub(crate) fn awaited_ticket(&self) -> Option<&Ticket> {
        self.rendering.sent.as_ref().map(|(ticket, _)| ticket)
    }

    /// For a task that is [`Phase::Resuming`]. The result comes back from [`Self::take_reply`].
    pub(crate) fn hold_result(&mut self, node: &NodeName, attempt: AttemptId, report: Report) {
        self.rendering.held_results.push((node.clone(), attempt, report));
    }

    fn awaits_render(&self, id: TaskId) -> bool {
        matches!(self.task(id).phase, Phase::Rendering | Phase::Resuming)
    }

    /// Asks for the next thing that is due, unless a request is out.
    pub(super) fn request_render(&mut self, world: &mut World) {
        if self.rendering.sent.is_some() {
            return;
        }
        let request = match self.rendering.rehearsal.clone() {
            Some(context) => Some(RenderRequest::rehearsal(context)),
            None => self.next_target().map(|target| self.layout.request(target)),
        };
        if let Some(request) = request {
            let target = request.target.clone();
            self.rendering.sent = Some((world.request_render(Owner::Run(self.record.id.clone()), request), target));
        }
    }

    fn next_target(&mut self) -> Option<RenderTarget> {
        while let Some((step, mut nodes)) = self.rendering.tasks.pop_first() {
            nodes.retain(|target| self.awaits_render(TaskId { step, target: *target }));
            if !nodes.is_empty() {
                return Some(RenderTarget::Tasks { step, nodes });
            }
        }
        if let Some(step) = self.due_pause() {
            return Some(RenderTarget::Pause { step });
        }
        (self.open == 0 && self.record.members.is_some()).then_some(RenderTarget::Outputs)
    }

    /// Gives the results that have waited for it, to be taken in again.
    pub(crate) fn take_reply(&mut self, reply: Result<RenderReply, Problem>, world: &mut World) -> HeldResults {
        if let Some((_, target)) = self.rendering.sent.take() {
            self.take_rendered_target(target, reply, world);
        }
        std::mem::take(&mut self.rendering.held_results)
    }

    fn take_rendered_target(&mut self, target: RenderTarget, reply: Result<RenderReply, Problem>, world: &mut World) {
        match (target, reply) {
            (RenderTarget::Rehearsal, reply) => {
                if let Some(context) = self.rendering.rehearsal.take() {
                    self.take_rehearsal(Rehearsed::new(context, reply), world);
                }
            }
            (RenderTarget::Tasks { step, nodes }, Ok(RenderReply::Tasks(tasks))) => {
                let mut nodes = nodes.into_iter();
                for (rendered, target) in tasks.iter().zip(&mut nodes) {
                    let id = TaskId { step, target };
                    if self.awaits_render(id) {
                        self.take_rendered(id, rendered.as_deref().map_err(ToString::to_string), world);
                    }
                }
                self.rendering.tasks.entry(step).or_default().extend(nodes);
            }
            (RenderTarget::Tasks { step, nodes }, Err(problem)) => {
                for id in nodes.into_iter().map(|target| TaskId { step, target }) {
                    if self.awaits_render(id) {
                        self.take_rendered(id, Err(problem.to_string()), world);
                    }
                }
            }
            (RenderTarget::Pause { step }, Ok(RenderReply::Pause(pause))) => self.begin_pause(step, pause, world),
            (RenderTarget::Outputs, Ok(RenderReply::Outputs(outputs))) => self.rendering.outputs = Some(Ok(outputs)),
            (RenderTarget::Outputs, Err(problem)) => self.rendering.outputs = Some(Err(problem)),
            (RenderTarget::Pause { .. }, Err(problem)) => self.halt(Verdict::Failed, problem.to_string(), world),
            (target, Ok(_)) => self.halt(Verdict::Failed, format!("the reply does not fit {target:?}"), world),
        }
    }
}
