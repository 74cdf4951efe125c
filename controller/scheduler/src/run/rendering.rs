//! What a run waits to have rendered. It has one request out at a time, and gathers what falls due meanwhile.

use std::collections::BTreeMap;
use std::sync::Arc;

use stoker_model::problem::Problem;
use stoker_plan::{RenderContext, RenderReply, RenderRequest, RenderTarget, StackOutput};

use super::{Phase, Run};
use crate::layout::TaskId;
use crate::records::Verdict;
use crate::rehearsals::Rehearsed;
use crate::ticket::{Owner, Ticket};
use crate::{Scheduler, World};

#[derive(Default)]
pub(crate) struct Rendering {
    /// Until this has been rehearsed, no task is rendered.
    pub rehearsal: Option<Arc<RenderContext>>,
    /// By step, the positions of the nodes whose tasks wait.
    pub tasks: BTreeMap<usize, Vec<usize>>,
    /// The stack's outputs, once they have been rendered.
    pub outputs: Option<Result<Vec<StackOutput>, Problem>>,
    sent: Option<(Ticket, RenderTarget)>,
}

impl Scheduler {
    /// Whether the reply is still wanted. If it is not, the render can be stopped.
    pub fn awaits(&self, ticket: &Ticket) -> bool {
        let awaited = match &ticket.owner {
            Owner::Run(id) => self.runs.get(id).and_then(|run| run.rendering.sent.as_ref()).map(|(sent, _)| sent),
            Owner::Stack(name) => self.world.stacks.get(name).and_then(|stack| stack.pacing.awaited_ticket()),
        };
        awaited == Some(ticket)
    }

    /// The operator whose stack the render is for.
    pub fn operator_of(&self, ticket: &Ticket) -> &str {
        let stack = match &ticket.owner {
            Owner::Run(id) => self.runs.get(id).and_then(|run| run.stack(&self.world)),
            Owner::Stack(name) => self.world.stacks.get(name),
        };
        stack.map_or("", |stack| &stack.record.reconcile.operator)
    }

    /// Takes the reply to one of [`crate::Effects::renders`].
    pub fn rendered(&mut self, ticket: &Ticket, reply: Result<RenderReply, Problem>) {
        if !self.awaits(ticket) {
            return;
        }
        match &ticket.owner {
            Owner::Stack(name) => self.proposal_rehearsed(name, reply),
            Owner::Run(id) => {
                let Some(run) = self.runs.get_mut(id) else { return };
                run.take_reply(reply, &mut self.world);
                let held_results = std::mem::take(&mut run.held_results);
                self.proceed(id);
                for (node, (attempt, report)) in held_results {
                    self.take_result(&node, attempt, report);
                }
            }
        }
    }
}

impl Run {
    fn awaits_render(&self, id: TaskId) -> bool {
        matches!(self.task(id).phase, Phase::Rendering | Phase::Resuming)
    }

    /// Asks for the next thing that is due, unless a request is out.
    pub(crate) fn request_render(&mut self, world: &mut World) {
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

    fn take_reply(&mut self, reply: Result<RenderReply, Problem>, world: &mut World) {
        let Some((_, target)) = self.rendering.sent.take() else { return };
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
