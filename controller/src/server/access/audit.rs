//! What the audit says of a call. It has names and never values, so it holds no secret.

use std::net::IpAddr;
use std::num::NonZeroU32;

use governor::{DefaultKeyedRateLimiter, Quota, RateLimiter};
use stoker_scheduler::events::{DONE, REFUSED, TURNED_AWAY};
use stoker_scheduler::team::{Operator, Role};
use stoker_scheduler::{AccessScope, Refusal, RunRequest, Scheduler};
use tonic::{Code, Request, Status};

use crate::server::listener::origin;
use crate::server::{Api, invalid, refused};

/// How many refusals one address gets in a second, and at once. Further answers wait, which slows a client that loops.
const RATE: NonZeroU32 = NonZeroU32::new(100).unwrap();
const BURST: NonZeroU32 = NonZeroU32::new(1000).unwrap();

/// Of a caller's own words, so many characters are kept.
const LONGEST: usize = 300;

pub fn limiter() -> DefaultKeyedRateLimiter<IpAddr> {
    RateLimiter::keyed(Quota::per_second(RATE).allow_burst(BURST))
}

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
    fn write(&self, scheduler: &mut Scheduler, kind: &'static str, operator: &str, outcome: &str) {
        let address = self.address.to_string();
        let target = plain(&self.target);
        let who = if operator.is_empty() { address.clone() } else { format!("{operator} from {address}") };
        let what = [self.action, &target].join(" ");
        let message =
            format!("{who}: {}{}{}", what.trim_end(), if outcome.is_empty() { "" } else { ": " }, plain(outcome));
        let about = [("operator", operator), ("address", &address), ("action", self.action), ("target", &target)];
        scheduler.audit(kind, &about, message);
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
        let (whom, own) = match (role, own) {
            _ if *own >= role => return Ok(()),
            (Role::Admin, Role::Viewer) => ("admins", "viewer"),
            (Role::Admin, _) => ("admins", "deployer"),
            _ => ("deployers and admins", "viewer"),
        };
        Err(Status::permission_denied(format!("`{action}` is for {whom}, and {name} is a {own}")))
    }

    /// Makes a change and its entry, which then go into one commit.
    pub fn make<T>(
        &self,
        scheduler: &mut Scheduler,
        detail: &str,
        change: impl FnOnce(&mut Scheduler) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        scheduler.team().recognise(&self.operator.name, &self.operator.id)?;
        let made = change(scheduler)?;
        self.entry.write(scheduler, DONE, &self.operator.name, detail);
        Ok(made)
    }
}

impl Api {
    pub(in crate::server) async fn change<T: Send + 'static>(
        &self,
        call: Call,
        detail: impl Into<String>,
        change: impl FnOnce(&mut Scheduler) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Status> {
        let detail = detail.into();
        self.engine.call(move |scheduler| call.make(scheduler, &detail, change)).await?.map_err(refused)
    }

    /// For what must work on a full disk too, such as a backup. The log has the entry then.
    pub(in crate::server) async fn note(&self, call: Call, detail: &'static str) {
        let Call { operator, entry } = call.clone();
        if let Err(status) = self.change(call, detail, |_| Ok(())).await {
            entry.log_lost(&operator.name, &status);
        }
    }

    /// Only a denial's words are kept. Those of another refusal may quote a value.
    pub(in crate::server) async fn note_refusal(&self, who: Refused, entry: Entry, status: &Status) {
        let cause = match status.code() {
            Code::InvalidArgument => "the request is not valid",
            Code::NotFound => "it names something that is not there",
            Code::FailedPrecondition => "it is not possible now",
            _ => status.message(),
        };
        let (kind, name) = match who {
            Refused::Operator(name) => (REFUSED, name),
            Refused::Other(name) => (TURNED_AWAY, name),
        };
        let written = entry.clone();
        let caller = name.clone();
        let cause = cause.to_owned();
        if let Err(status) = self.engine.call(move |scheduler| written.write(scheduler, kind, &caller, &cause)).await {
            entry.log_lost(&name, &status);
        }
        self.refusals.until_key_ready(&origin(entry.address)).await;
    }
}

impl Entry {
    fn log_lost(&self, operator: &str, status: &Status) {
        let address = self.address.to_string();
        let action = self.action;
        let target = plain(&self.target);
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
