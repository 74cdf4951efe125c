//! The engine as the services use it: every failure is a gRPC status.

use stoker_engine::team::Operator;
use stoker_engine::{Command, Error, State};
use stoker_scheduler::{AccessScope, Consequences, Refusal, Scheduler, Stack};
use tokio::sync::watch;
use tonic::Status;

use super::status::{of_engine, refused};

#[derive(Clone)]
pub struct Engine {
    pub inner: stoker_engine::Engine,
}

impl Engine {
    /// The answer comes once all that the command has led to is stored.
    pub async fn command(&self, command: impl Into<Command>) -> Result<Consequences, Status> {
        self.inner.command(command).await.map_err(of_engine)
    }

    /// As [`Self::command`], for a caller that deals with some refusals itself.
    pub async fn attempt(&self, command: impl Into<Command>) -> Result<Result<Consequences, Refusal>, Status> {
        match self.inner.command(command).await {
            Err(Error::Refused(refusal)) => Ok(Err(refusal)),
            other => other.map(Ok).map_err(of_engine),
        }
    }

    /// Asks a question. The answer tells only of what is stored.
    pub async fn look_at_state<T: Send + 'static>(
        &self,
        look: impl FnOnce(&State) -> T + Clone + Send + 'static,
    ) -> Result<T, Status> {
        self.inner.look(look).await.map_err(of_engine)
    }

    pub async fn look<T: Send + 'static>(
        &self,
        look: impl FnOnce(&Scheduler) -> T + Clone + Send + 'static,
    ) -> Result<T, Status> {
        self.look_at_state(|state| look(&state.scheduler)).await
    }

    /// Refuses a stack that is not there, or not in the operator's access scope.
    pub async fn look_at_stack<T: Send + 'static>(
        &self,
        access: AccessScope,
        name: String,
        look: impl FnOnce(&Stack) -> T + Clone + Send + 'static,
    ) -> Result<T, Status> {
        self.look(move |scheduler| scheduler.stack_in(&access, &name).map(look)).await?.map_err(refused)
    }

    /// Wakes when a run's state or logs may have changed.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.inner.published().changes()
    }

    /// The number of the latest event.
    pub fn last_event(&self) -> watch::Receiver<i64> {
        self.inner.published().last_event()
    }

    pub fn is_stalled(&self) -> watch::Receiver<bool> {
        self.inner.published().is_stalled()
    }

    pub fn operators(&self) -> Vec<Operator> {
        self.inner.published().team().borrow().operators().cloned().collect()
    }

    /// The operator whose certificate has this name and id.
    pub fn recognise(&self, name: &str, id: &str) -> Result<Operator, Status> {
        let team = self.inner.published().team();
        let operator = team.borrow().recognise(name, id).cloned();
        operator.map_err(|revoked| Status::unauthenticated(revoked.to_string()))
    }

    /// Is ready once the operator has been revoked.
    pub fn revocation(&self, operator: &Operator) -> impl Future<Output = Status> + use<> {
        let engine = self.clone();
        let Operator { name, id, .. } = operator.clone();
        async move {
            let mut changes = engine.inner.published().team();
            loop {
                if let Err(revoked) = engine.recognise(&name, &id) {
                    return revoked;
                }
                // It cannot fail, since `engine` keeps the sender.
                let _ = changes.changed().await;
            }
        }
    }
}
