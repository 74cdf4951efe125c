//! The renders that the scheduler has asked for and that have yet to end. The engine's loop only starts them, and
//! takes each reply as an event.

use std::collections::HashMap;

use stoker_model::problem::Problem;
use stoker_plan::{RenderReply, RenderRequest};
use stoker_scheduler::Ticket;
use tokio::task::{AbortHandle, JoinSet};

use super::renderer::Renderer;

pub type Reply = (Ticket, Result<RenderReply, Problem>);

/// Dropping it stops them all.
#[derive(Default)]
pub struct Renders {
    tasks: JoinSet<Reply>,
    handles: HashMap<Ticket, AbortHandle>,
}

impl Renders {
    pub fn start(&mut self, renderer: Renderer, ticket: Ticket, request: RenderRequest) {
        let own = ticket.clone();
        self.handles.insert(ticket, self.tasks.spawn(async move { (own, renderer.render(request).await) }));
    }

    /// Kills the workers whose replies nobody waits for any more, as after `cancel`.
    pub fn stop_unless(&mut self, is_awaited: impl Fn(&Ticket) -> bool) {
        for (_, handle) in self.handles.extract_if(|ticket, _| !is_awaited(ticket)) {
            handle.abort();
        }
    }

    /// Waits for good while there is none.
    pub async fn next_reply(&mut self) -> Reply {
        loop {
            match self.tasks.join_next().await {
                Some(Ok(reply)) => return reply,
                Some(Err(_stopped)) => {}
                None => std::future::pending().await,
            }
        }
    }
}
