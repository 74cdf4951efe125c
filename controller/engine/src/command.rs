//! Everything that can change the engine's state.

use super::authorities::AuthorityKeys;
use super::events::AuditEntry;
use super::logs::MaskedLog;
use super::team::Operator;
use super::webhooks::Webhook;

#[derive(strum::IntoStaticStr)]
pub enum Command {
    Schedule(stoker_scheduler::Command),
    AppendLog(MaskedLog),

    AddOperator(Operator),
    /// `admin` is not removed, but gets the fresh id.
    RevokeOperator {
        name: String,
        fresh_id: String,
    },
    /// The operator has shown a renewed certificate. This has what that changes.
    OperatorRenewed(Operator),
    ReplaceAuthorities(AuthorityKeys),

    AddWebhook(Webhook),
    /// Stores how far its deliveries have got, unless it has been removed.
    UpdateWebhook(Webhook),
    RemoveWebhook(String),

    /// An entry for a call that has changed nothing.
    Audit(AuditEntry),
    /// An operator's change and its entry, which go into one commit. It is refused if the operator has been revoked
    /// meanwhile. A change that is refused leaves no entry.
    Audited {
        operator: Operator,
        change: Box<Command>,
        entry: AuditEntry,
    },
}

impl From<stoker_scheduler::Command> for Command {
    fn from(command: stoker_scheduler::Command) -> Self {
        Self::Schedule(command)
    }
}

impl Command {
    /// For the log. It has no arguments, and so no secret.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Schedule(command) => command.into(),
            Self::Audited { change, .. } => change.name(),
            other => other.into(),
        }
    }
}
