//! The messages of a node's stream.
//!
//! On the wire, an [`Attempt`] also names a probe and a preview. A preview has the number 0, and its answer is
//! a [`Finding`] like any other. Nothing outside this module knows that.

use std::time::Duration;

use stoker_model::job::Job;
use stoker_model::protocol::{self as model, AheadId, AttemptId, FromNode, PreviewId, ProbeId, ToNode};

use super::{each, millis};
use crate::{
    Addresses, Assignment, Attempt, Authorities, Change, Drift, Finding, FindingsAhead, Finished, FromAgent, Health,
    Hello, InspectAhead, Log, Outcome, Probe, Report, ToAgent, TrafficScript, TrafficScriptEnded, TransferReply,
    TransferRequest, Waiting, Welcome, change, drift, from_agent, to_agent, welcome,
};

const PREVIEW: u32 = 0;
/// For an agent that does not say how long a step may take to recover.
const USUAL_GRACE: Duration = Duration::from_secs(30);

same_fields!(model::StepNote, drift::Entry, [stack, step, what]);

impl From<ToNode> for ToAgent {
    fn from(message: ToNode) -> Self {
        use to_agent::Message;
        let assignment = |attempt, job: Box<Job>| Assignment { attempt: Some(attempt), job: Some((*job).into()) };
        let message = match message {
            ToNode::Welcome(welcome) => Message::Welcome(welcome.into()),
            ToNode::Inspect(attempt, job) => Message::Inspect(assignment(attempt.into(), job)),
            ToNode::InspectAhead(request) => {
                let model::InspectAhead { id: AheadId { run, number }, after, jobs } = *request;
                Message::InspectAhead(InspectAhead {
                    run: run.to_string(),
                    number,
                    after: after.map(Into::into),
                    jobs: each(jobs),
                })
            }
            ToNode::Start(attempt, job) => Message::Start(assignment(attempt.into(), job)),
            ToNode::Preview(preview, job) => Message::Preview(assignment(preview.into(), job)),
            ToNode::Cancel(attempt) => Message::Cancel(attempt.into()),
            ToNode::Acknowledge(attempt) => Message::Acknowledge(attempt.into()),
            ToNode::Probe(model::HealthProbe { id, stack, step, updated }) => {
                Message::Probe(Probe { round: Some(id.into()), stack, step, updated })
            }
            ToNode::TrafficScript(script) => Message::TrafficScript((*script).into()),
            ToNode::Transfer(id, request) => Message::Transfer(TransferRequest::of(id, request)),
            ToNode::RollCall(boot) => Message::RollCall(boot),
            ToNode::Certificate(pem) => Message::Certificate(pem),
            ToNode::Authorities { pem, certificate } => Message::Authorities(Authorities { pem, certificate }),
            ToNode::Addresses(addresses) => Message::Addresses(Addresses { addresses }),
        };
        Self { message: Some(message) }
    }
}

impl ToAgent {
    /// Gives `None` for a kind of message that only a newer controller knows, and for one that is malformed.
    pub fn into_model(self) -> Option<ToNode> {
        use to_agent::Message;
        let job = |job: Option<crate::Job>| Box::new(job.unwrap_or_default().into());
        Some(match self.message? {
            Message::Welcome(welcome) => ToNode::Welcome(welcome.into()),
            Message::Inspect(inspect) => ToNode::Inspect(inspect.attempt?.id()?, job(inspect.job)),
            Message::InspectAhead(InspectAhead { run, number, after, jobs }) => {
                let id = AheadId { run: run.parse().ok()?, number };
                ToNode::InspectAhead(Box::new(model::InspectAhead {
                    id,
                    after: after.and_then(Attempt::id),
                    jobs: each(jobs),
                }))
            }
            Message::Start(start) => ToNode::Start(start.attempt?.id()?, job(start.job)),
            Message::Preview(preview) => ToNode::Preview(preview.attempt?.preview_id()?, job(preview.job)),
            Message::Cancel(attempt) => ToNode::Cancel(attempt.id()?),
            Message::Acknowledge(attempt) => ToNode::Acknowledge(attempt.id()?),
            Message::Probe(Probe { round, stack, step, updated }) => {
                ToNode::Probe(model::HealthProbe { id: round?.probe_id()?, stack, step, updated })
            }
            Message::TrafficScript(script) => ToNode::TrafficScript(Box::new(script.into())),
            Message::Transfer(request) => ToNode::Transfer(request.id, request.into_model()?),
            Message::RollCall(boot) => ToNode::RollCall(boot),
            Message::Certificate(pem) => ToNode::Certificate(pem),
            Message::Authorities(Authorities { pem, certificate }) => ToNode::Authorities { pem, certificate },
            Message::Addresses(given) => ToNode::Addresses(given.addresses),
        })
    }
}

impl From<FromNode> for FromAgent {
    fn from(message: FromNode) -> Self {
        use from_agent::Message;
        let message = match message {
            FromNode::Hello(hello) => Message::Hello((*hello).into()),
            FromNode::Finding(attempt, finding) => Message::Finding(Finding::of(Some(attempt.into()), finding)),
            FromNode::FindingsAhead(AheadId { run, number }, findings) => {
                let findings = findings.into_iter().map(|finding| Finding::of(None, finding)).collect();
                Message::FindingsAhead(FindingsAhead { run: run.to_string(), number, findings })
            }
            FromNode::Preview(preview, finding) => Message::Finding(Finding::of(Some(preview.into()), finding)),
            FromNode::Waiting(attempt, reason) => Message::Waiting(Waiting { attempt: Some(attempt.into()), reason }),
            FromNode::Log(model::LogChunk { attempt, offset, data }) => {
                Message::Log(Log { attempt: Some(attempt.into()), offset, data })
            }
            FromNode::Finished(attempt, report) => {
                Message::Finished(Finished { attempt: Some(attempt.into()), report: Some(report.into()) })
            }
            FromNode::Health(round, health) => Message::Health(Health { round: Some(round.into()), ..health.into() }),
            FromNode::Settling(attempt) => Message::Settling(attempt.into()),
            FromNode::TrafficScriptEnded(id, ending) => Message::TrafficScriptEnded(TrafficScriptEnded::of(id, ending)),
            FromNode::Transfer(id, reply) => Message::Transfer(TransferReply::of(id, reply)),
            FromNode::Drift(notes) => Message::Drift(Drift { entries: each(notes) }),
            FromNode::Troubles(notes) => Message::Troubles(Drift { entries: each(notes) }),
            FromNode::Present(boot) => Message::Present(boot),
            FromNode::Facts(facts) => Message::Facts((*facts).into()),
        };
        Self { message: Some(message) }
    }
}

impl FromAgent {
    /// Gives `None` for a kind of message that only a newer agent knows, and for one that is malformed.
    pub fn into_model(self) -> Option<FromNode> {
        use from_agent::Message;
        Some(match self.message? {
            Message::Hello(hello) => FromNode::Hello(Box::new(hello.into())),
            Message::Finding(mut finding) => match finding.attempt.take()? {
                attempt if attempt.number == PREVIEW => FromNode::Preview(attempt.preview_id()?, finding.into()),
                attempt => FromNode::Finding(attempt.id()?, finding.into()),
            },
            Message::FindingsAhead(FindingsAhead { run, number, findings }) => {
                FromNode::FindingsAhead(AheadId { run: run.parse().ok()?, number }, each(findings))
            }
            Message::Waiting(Waiting { attempt, reason }) => FromNode::Waiting(attempt?.id()?, reason),
            Message::Log(Log { attempt, offset, data }) => {
                FromNode::Log(model::LogChunk { attempt: attempt?.id()?, offset, data })
            }
            Message::Finished(Finished { attempt, report }) => {
                FromNode::Finished(attempt?.id()?, report.unwrap_or_default().into())
            }
            Message::Health(mut health) => FromNode::Health(health.round.take()?.probe_id()?, health.into()),
            Message::Settling(attempt) => FromNode::Settling(attempt.id()?),
            Message::TrafficScriptEnded(ended) => FromNode::TrafficScriptEnded(ended.id, ended.into()),
            Message::Transfer(reply) => FromNode::Transfer(reply.id, reply.into_model()?),
            Message::Drift(drift) => FromNode::Drift(each(drift.entries)),
            Message::Troubles(troubles) => FromNode::Troubles(each(troubles.entries)),
            Message::Present(boot) => FromNode::Present(boot),
            Message::Facts(facts) => FromNode::Facts(Box::new(facts.into())),
        })
    }
}

impl Attempt {
    fn id(self) -> Option<AttemptId> {
        Some(AttemptId { run: self.run.parse().ok()?, step: self.step, number: self.number })
    }

    fn probe_id(self) -> Option<ProbeId> {
        Some(ProbeId { run: self.run.parse().ok()?, round: self.number, position: self.step })
    }

    fn preview_id(self) -> Option<PreviewId> {
        Some(PreviewId { plan: self.run.parse().ok()?, step: self.step })
    }
}

impl From<AttemptId> for Attempt {
    fn from(AttemptId { run, step, number }: AttemptId) -> Self {
        Self { run: run.to_string(), step, number }
    }
}

impl From<ProbeId> for Attempt {
    fn from(ProbeId { run, round, position }: ProbeId) -> Self {
        Self { run: run.to_string(), step: position, number: round }
    }
}

impl From<PreviewId> for Attempt {
    fn from(PreviewId { plan, step }: PreviewId) -> Self {
        Self { run: plan.to_string(), step, number: PREVIEW }
    }
}

impl From<model::Hello> for Hello {
    fn from(model::Hello { facts, held, unstarted, generations }: model::Hello) -> Self {
        Self { facts: Some(facts.into()), held: each(held), unstarted: each(unstarted), generations }
    }
}

impl From<Hello> for model::Hello {
    fn from(Hello { facts, held, unstarted, generations }: Hello) -> Self {
        let ids = |attempts: Vec<Attempt>| attempts.into_iter().filter_map(Attempt::id).collect();
        Self { facts: facts.unwrap_or_default().into(), held: ids(held), unstarted: ids(unstarted), generations }
    }
}

impl From<model::Welcome> for Welcome {
    fn from(model::Welcome { resume, controller_version, addresses, spread }: model::Welcome) -> Self {
        let resume =
            resume.into_iter().map(|(attempt, offset)| welcome::Resume { attempt: Some(attempt.into()), offset });
        Self { resume: resume.collect(), controller_version, addresses, spread_ms: millis(spread) }
    }
}

impl From<Welcome> for model::Welcome {
    fn from(Welcome { resume, controller_version, addresses, spread_ms }: Welcome) -> Self {
        let resume = resume.into_iter().filter_map(|resume| Some((resume.attempt?.id()?, resume.offset)));
        Self { resume: resume.collect(), controller_version, addresses, spread: Duration::from_millis(spread_ms) }
    }
}

impl Finding {
    fn of(attempt: Option<Attempt>, finding: model::Finding) -> Self {
        Self {
            attempt,
            unchanged: finding.unchanged,
            outputs: finding.outputs,
            disrupts: finding.disrupts,
            only_reloads: finding.only_reloads,
            disrupts_steps: finding.disrupts_steps,
            only_drift: finding.only_drift,
            runs_script: finding.runs_script,
            established: finding.established,
            reboots: finding.reboots,
            script_started: finding.script_started,
            check_limit_ms: millis(finding.check_limit),
            health: finding.health.map(Into::into),
            changes: each(finding.changes),
        }
    }
}

impl From<Finding> for model::Finding {
    fn from(finding: Finding) -> Self {
        Self {
            unchanged: finding.unchanged,
            outputs: finding.outputs,
            disrupts: finding.disrupts,
            only_reloads: finding.only_reloads,
            disrupts_steps: finding.disrupts_steps,
            only_drift: finding.only_drift,
            runs_script: finding.runs_script,
            established: finding.established,
            reboots: finding.reboots,
            script_started: finding.script_started,
            check_limit: Duration::from_millis(finding.check_limit_ms),
            health: finding.health.map(Into::into),
            changes: each(finding.changes),
        }
    }
}

impl From<model::Health> for Health {
    fn from(health: model::Health) -> Self {
        match health {
            model::Health::New => Self::default(),
            model::Health::Healthy => Self { established: true, ..Self::default() },
            model::Health::Unhealthy { reason, grace } => {
                Self { round: None, established: true, trouble: reason, grace_ms: Some(millis(grace)) }
            }
        }
    }
}

impl From<Health> for model::Health {
    fn from(Health { established, trouble, grace_ms, round: _ }: Health) -> Self {
        match established {
            false => Self::New,
            true if trouble.is_empty() => Self::Healthy,
            true => Self::Unhealthy { reason: trouble, grace: grace_ms.map_or(USUAL_GRACE, Duration::from_millis) },
        }
    }
}

impl From<model::TrafficScript> for TrafficScript {
    fn from(model::TrafficScript { id, member, text, shell, timeout }: model::TrafficScript) -> Self {
        Self { id, member, text, shell: Some(shell.into()), timeout_ms: millis(timeout) }
    }
}

impl From<TrafficScript> for model::TrafficScript {
    fn from(TrafficScript { id, member, text, shell, timeout_ms }: TrafficScript) -> Self {
        Self { id, member, text, shell: shell.unwrap_or_default().into(), timeout: Duration::from_millis(timeout_ms) }
    }
}

impl TrafficScriptEnded {
    fn of(id: u64, ending: model::ScriptEnding) -> Self {
        match ending {
            model::ScriptEnding::Succeeded => Self { id, failure: String::new(), timed_out: false },
            model::ScriptEnding::Failed(failure) => Self { id, failure, timed_out: false },
            model::ScriptEnding::TimedOut(failure) => Self { id, failure, timed_out: true },
        }
    }
}

impl From<TrafficScriptEnded> for model::ScriptEnding {
    fn from(TrafficScriptEnded { failure, timed_out, id: _ }: TrafficScriptEnded) -> Self {
        match timed_out {
            true => Self::TimedOut(failure),
            false if failure.is_empty() => Self::Succeeded,
            false => Self::Failed(failure),
        }
    }
}

impl From<model::Change> for Change {
    fn from(model::Change { summary, text }: model::Change) -> Self {
        let Some(model::TextChange { path, before, after }) = text else { return Self { summary, ..Self::default() } };
        let after = match after {
            model::NewText::Text(text) => change::After::Text(text),
            model::NewText::Blob(blob) => change::After::Blob(blob.into()),
        };
        Self { summary, path, before, after: Some(after) }
    }
}

impl From<Change> for model::Change {
    fn from(Change { summary, path, before, after }: Change) -> Self {
        let after = after.map(|after| match after {
            change::After::Text(text) => model::NewText::Text(text),
            change::After::Blob(blob) => model::NewText::Blob(blob.into()),
        });
        Self { summary, text: after.map(|after| model::TextChange { path, before, after }) }
    }
}

impl From<model::Report> for Report {
    fn from(model::Report { outcome, message, exit_status, signal, tail, outputs, job_digest }: model::Report) -> Self {
        let outcome = match outcome {
            model::Outcome::Changed => Outcome::Changed,
            model::Outcome::Failed => Outcome::Failed,
            model::Outcome::Interrupted => Outcome::Interrupted,
            model::Outcome::Cancelled => Outcome::Cancelled,
        };
        Self { outcome: outcome.into(), message, exit_status, signal, tail, outputs, job_digest }
    }
}

impl From<Report> for model::Report {
    fn from(report: Report) -> Self {
        let outcome = match report.outcome() {
            Outcome::Changed => model::Outcome::Changed,
            Outcome::Failed => model::Outcome::Failed,
            Outcome::Interrupted | Outcome::Unspecified => model::Outcome::Interrupted,
            Outcome::Cancelled => model::Outcome::Cancelled,
        };
        let Report { message, exit_status, signal, tail, outputs, job_digest, outcome: _ } = report;
        Self { outcome, message, exit_status, signal, tail, outputs, job_digest }
    }
}
