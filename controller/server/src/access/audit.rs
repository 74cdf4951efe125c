//! What the audit says of a call. It has names and never values, so it holds no secret.

use std::net::IpAddr;
use std::num::NonZeroU32;
use std::sync::Arc;

use governor::{DefaultKeyedRateLimiter, Quota, RateLimiter};
use stoker_engine::Command;
use stoker_engine::events::{AuditEntry, AuditKind};
use stoker_engine::team::{Operator, Role};
use stoker_scheduler::{AccessScope, Consequences, RunRequest};
use tonic::{Code, Request, Status};

use crate::engine::Engine;
use crate::listener::origin;
use crate::status::invalid;

/// How many refusals one address gets in a second, and at once. Further answers wait, which slows a client that loops.
const RATE: NonZeroU32 = NonZeroU32::new(100).unwrap();
const BURST: NonZeroU32 = NonZeroU32::new(1000).unwrap();

/// Of a caller's own words, so many characters are kept.
const LONGEST: usize = 300;

#[derive(Clone)]
pub struct Entry {
    pub address: IpAddr,
    pub action: &'static str,
    pub target: String,
}

/// The caller of what is refused.
pub enum Refused {
    Operator(String),
    /// With what is known of it, such as the name in a revoked certificate.
    Other(String),
}

fn plain(text: &str) -> String {
    text.chars().take(LONGEST).map(|character| if character.is_control() { '?' } else { character }).collect()
}

impl Entry {
    fn worded(&self, kind: AuditKind, operator: &str, outcome: &str) -> AuditEntry {
        let address = self.address.to_string();
        let target = plain(&self.target);
        let who = if operator.is_empty() { address.clone() } else { format!("{operator} from {address}") };
        let what = [self.action, &target].join(" ");
        let message =
            format!("{who}: {}{}{}", what.trim_end(), if outcome.is_empty() { "" } else { ": " }, plain(outcome));
        let about = [("operator", operator), ("address", &address), ("action", self.action), ("target", &target)];
        AuditEntry { kind, message, about: about.map(|(key, value)| (key.into(), value.into())).into() }
    }
}

/// A call by an operator whose role allows it.
#[derive(Clone)]
pub struct Call {
    pub operator: Operator,
    pub entry: Entry,
}

impl Call {
    pub fn of<T>(request: &Request<T>) -> Result<Self, Status> {
        request.extensions().get().cloned().ok_or_else(|| Status::unauthenticated("the caller is not known"))
    }

    pub fn access(&self) -> AccessScope {
        AccessScope(self.operator.select.clone())
    }

    pub fn run_request(&self, run: &str) -> Result<RunRequest, Status> {
        Ok(RunRequest {
            access: self.access(),
            ..RunRequest::new(run.parse().map_err(invalid)?, self.operator.name.clone())
        })
    }

    pub fn require(&self, role: Role, action: &str) -> Result<(), Status> {
        let Operator { name, role: own, .. } = &self.operator;
        if *own >= role {
            return Ok(());
        }
        let whom = match role {
            Role::Admin => "admins",
            Role::Deployer => "deployers and admins",
            Role::Planner | Role::Viewer => "planners, deployers and admins",
        };
        let own = match own {
            Role::Viewer => "viewer",
            Role::Planner => "planner",
            Role::Deployer | Role::Admin => "deployer",
        };
        Err(Status::permission_denied(format!("`{action}` is for {whom}, and {name} is a {own}")))
    }

    /// The change with its entry, which go into one commit.
    pub fn audited(&self, detail: &str, change: impl Into<Command>) -> Command {
        let entry = self.entry.worded(AuditKind::Done, &self.operator.name, detail);
        Command::Audited { operator: self.operator.clone(), change: Box::new(change.into()), entry }
    }
}

#[derive(Clone)]
pub struct Audit {
    engine: Engine,
    refusals: Arc<DefaultKeyedRateLimiter<IpAddr>>,
}

impl Audit {
    pub fn new(engine: Engine) -> Self {
        Self { engine, refusals: Arc::new(RateLimiter::keyed(Quota::per_second(RATE).allow_burst(BURST))) }
    }

    /// Forgets the addresses that have had no refusal lately.
    pub fn tidy(&self) {
        self.refusals.retain_recent();
    }

    pub async fn change(&self, call: &Call, detail: &str, change: impl Into<Command>) -> Result<Consequences, Status> {
        self.engine.command(call.audited(detail, change)).await
    }

    /// For what must work on a full disk too, such as a backup. The log has the entry then.
    pub async fn note(&self, call: &Call, detail: &str) {
        self.write(&call.entry, AuditKind::Done, &call.operator.name, detail).await;
    }

    /// Only a denial's words are kept. Those of another refusal may quote a value.
    pub async fn note_refusal(&self, who: Refused, entry: Entry, status: &Status) {
        let cause = match status.code() {
            Code::InvalidArgument => "the request is not valid",
            Code::NotFound => "it names something that is not there",
            Code::FailedPrecondition => "it is not possible now",
            _ => status.message(),
        };
        let (kind, name) = match who {
            Refused::Operator(name) => (AuditKind::Refused, name),
            Refused::Other(name) => (AuditKind::TurnedAway, name),
        };
        self.write(&entry, kind, &name, cause).await;
        self.refusals.until_key_ready(&origin(entry.address)).await;
    }

    async fn write(&self, entry: &Entry, kind: AuditKind, operator: &str, outcome: &str) {
        let Err(status) = self.engine.command(Command::Audit(entry.worded(kind, operator, outcome))).await else {
            return;
        };
        let address = entry.address.to_string();
        let action = entry.action;
        let target = plain(&entry.target);
        tracing::warn!(
            operator,
            address,
            action,
            target,
            "cannot store the audit's entry for `{action}`: {}",
            status.message()
        );
    }
}
