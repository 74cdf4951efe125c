//! What a command leads to: effects for the scheduler's driver to carry out, or a refusal.

use std::sync::Arc;

use stoker_model::names::{NodeName, RunId, StackName};
use stoker_model::problem::Problem;
use stoker_model::protocol::ToNode;
use stoker_plan::{RenderContext, RenderRequest};
use stoker_redaction::SecretSet;

use super::records::Record;

#[derive(Debug, Default)]
pub struct Effects {
    pub records: Vec<Record>,
    /// The sets of secrets that those records name by their ids. They are stored in the same commit.
    pub secret_sets: Vec<Arc<SecretSet>>,
    /// They are sent once the records are stored.
    pub messages: Vec<(NodeName, ToNode)>,
    /// Each reply comes back as [`crate::Command::Rendered`].
    pub renders: Vec<(Ticket, RenderRequest)>,
    /// For the controller's own log.
    pub warnings: Vec<String>,
}

impl Effects {
    pub(crate) fn store(&mut self, record: Record) {
        self.records.push(record);
    }

    pub(crate) fn send(&mut self, node: &NodeName, message: ToNode) {
        self.messages.push((node.clone(), message));
    }

    /// Gives the set's id, which the caller must put into a record.
    pub(crate) fn keep_secrets(&mut self, set: &Arc<SecretSet>) -> String {
        self.secret_sets.push(set.clone());
        set.id().into()
    }
}

/// Names a request to render, and comes back with the reply.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct Ticket {
    pub(crate) number: u64,
    pub(crate) owner: Owner,
}

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(crate) enum Owner {
    Run(RunId),
    /// It is for an automatic run that the stack may start.
    Stack(StackName),
}

/// Why a command was not carried out.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Unknown(String),
    #[error("{0}")]
    Denied(String),
    /// It may be possible later. If a second boot of a node has dialled, the first has been sent a roll call.
    #[error("{0}")]
    NotNow(String),
    /// It will be possible soon. If an automatic run is in the way, that has been told to stop.
    #[error("{0}")]
    Soon(String),
    /// It is to be given again with a rehearsal in this context, as [`crate::Rehearsals`] describes.
    #[error("the stack's nodes keep changing while it is rendered; try again")]
    Unrehearsed(Arc<RenderContext>),
}

impl From<Problem> for Refusal {
    fn from(problem: Problem) -> Self {
        Self::Invalid(problem.to_string())
    }
}
