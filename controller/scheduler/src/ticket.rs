//! Asks for a render, and ties the reply to whoever asked.

use stoker_model::names::{RunId, StackName};
use stoker_plan::RenderRequest;

use super::World;

/// Names a request to render, and comes back with the reply.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct Ticket {
    pub(crate) number: u64,
    pub(crate) owner: Owner,
}

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(super) enum Owner {
    Run(RunId),
    /// It is for an automatic run that the stack may start.
    Stack(StackName),
}

impl World {
    pub(super) fn request_render(&mut self, owner: Owner, request: RenderRequest) -> Ticket {
        self.last_ticket += 1;
        let ticket = Ticket { number: self.last_ticket, owner };
        self.effects.renders.push((ticket.clone(), request));
        ticket
    }
}
