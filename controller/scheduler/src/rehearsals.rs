//! Rehearsals: before a run is accepted, every task is rendered as far as it can be without outputs.
//!
//! The scheduler renders nothing itself. A command that lacks a rehearsal is refused with [`Refusal::Unrehearsed`],
//! which says what to render, and changes nothing. Its caller has that rendered, and gives the command again with the
//! result. The command is then decided afresh, so whatever happened in between is taken into account.

use std::sync::Arc;

use stoker_model::problem::{Location, Problem};
use stoker_plan::{Plan, Rehearsal, RenderContext, RenderReply, RenderedTasks, Source};

use crate::effects::Refusal;

/// The rehearsals that have been made for one command.
#[derive(Clone, Default)]
pub struct Rehearsals(Vec<Rehearsed>);

#[derive(Clone)]
pub(crate) struct Rehearsed {
    pub context: Arc<RenderContext>,
    pub result: Result<Arc<Rehearsal>, Problem>,
}

impl Rehearsed {
    pub fn new(context: Arc<RenderContext>, reply: Result<RenderReply, Problem>) -> Self {
        let result = reply.and_then(|reply| match reply {
            RenderReply::Rehearsal(rehearsal) => Ok(Arc::new(rehearsal)),
            _ => Err(Location::default().problem("the reply is no rehearsal")),
        });
        Self { context, result }
    }

    /// A plan without templates needs no worker.
    pub fn of_fixed(plan: &Plan, context: &Arc<RenderContext>) -> Option<Self> {
        let Source::Fixed(rendered) = &context.source else { return None };
        let mut rehearsal = Rehearsal::default();
        for step in &plan.steps {
            let mut tasks = RenderedTasks::default();
            tasks.push(Ok((**rendered).clone()));
            tasks.repeat_last(step.nodes(&context.members).len());
            rehearsal.steps.push(tasks);
        }
        Some(Self { context: context.clone(), result: Ok(Arc::new(rehearsal)) })
    }
}

impl Rehearsals {
    pub fn add(&mut self, context: Arc<RenderContext>, reply: Result<RenderReply, Problem>) {
        self.0.push(Rehearsed::new(context, reply));
    }

    pub(crate) fn latest(&self) -> Option<&RenderContext> {
        self.0.last().map(|rehearsed| &*rehearsed.context)
    }

    pub(crate) fn find(&self, plan: &Plan, context: RenderContext) -> Result<Rehearsed, Refusal> {
        let context = Arc::new(context);
        let made = || self.0.iter().find(|rehearsed| rehearsed.context.is_same(&context)).cloned();
        Rehearsed::of_fixed(plan, &context).or_else(made).ok_or(Refusal::Unrehearsed(context))
    }
}

impl From<Rehearsed> for Rehearsals {
    fn from(rehearsed: Rehearsed) -> Self {
        Self(vec![rehearsed])
    }
}

impl std::fmt::Debug for Rehearsals {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Rehearsals").field(&self.0.len()).finish()
    }
}
