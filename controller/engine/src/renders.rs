//! The renders that the scheduler has asked for and that have yet to end. The engine's loop only starts them, and
//! takes each reply as a command.

use std::collections::HashMap;
use std::pin::Pin;

use stoker_model::problem::Problem;
use stoker_plan::{RenderReply, RenderRequest};
use stoker_scheduler::Ticket;
use tokio::task::{AbortHandle, JoinSet};

/// Runs a stack's templates, outside the engine's loop and outside this process.
pub trait Renderer: Send + Sync + 'static {
    /// The render counts against the operator's share of the workers. Dropping the future stops it.
    fn render(&self, operator: &str, request: RenderRequest) -> Rendering;
}

pub type Rendering = Pin<Box<dyn Future<Output = Result<RenderReply, Problem>> + Send>>;

type Reply = (Ticket, Result<RenderReply, Problem>);

/// Dropping it stops them all.
#[derive(Default)]
pub(crate) struct Renders {
    tasks: JoinSet<Reply>,
    handles: HashMap<Ticket, AbortHandle>,
}

impl Renders {
    pub fn start(&mut self, ticket: Ticket, reply: Rendering) {
        let own = ticket.clone();
        self.handles.insert(ticket, self.tasks.spawn(async move { (own, reply.await) }));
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
