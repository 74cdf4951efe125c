//! What the controller and a node say to each other on the node's stream.
//!
//! A task goes `Inspect`, `Finding`, and then, only if something must change, `Start`, `Log`, `Finished` and
//! `Acknowledge`. Any message to a node may come twice.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::facts::ReportedFacts;
use crate::job::Job;
use crate::names::RunId;
use crate::step::{Blob, Shell};
use crate::transfer;

/// The largest file that gets a diff in a plan, in bytes.
pub const MAX_DIFFED: usize = 256 << 10;

/// A script's outputs, by name.
pub type Outputs = BTreeMap<String, String>;

#[derive(Clone, Debug, PartialEq)]
pub enum ToNode {
    Welcome(Welcome),
    /// Compare the job with the node, and change nothing.
    Inspect(AttemptId, Box<Job>),
    /// Answered with [`FromNode::FindingsAhead`].
    InspectAhead(Box<InspectAhead>),
    /// Carry the job out. A repeated attempt gets its stored result.
    Start(AttemptId, Box<Job>),
    /// Stop the attempt, or see that it never starts. It is answered with [`FromNode::Finished`].
    Cancel(AttemptId),
    /// The log and the result are stored, so the node may drop them.
    Acknowledge(AttemptId),
    Probe(HealthProbe),
    /// Run one of a balancer's `traffic` scripts, beside any attempt. It is answered with [`FromNode::TrafficScriptEnded`].
    TrafficScript(Box<TrafficScript>),
    /// As `Inspect`, and the finding lists the changes. It sees the node as the plan's earlier previews would leave it.
    Preview(PreviewId, Box<Job>),
    /// Another boot claims to be this node, and this is its id. If this stream still answers, one of them is a clone.
    RollCall(String),
    /// A new certificate (PEM) for the node's key.
    Certificate(String),
    /// The authorities that the node is to trust (PEM). With a certificate from the newest, the node also dials again.
    Authorities {
        pem: String,
        certificate: Option<String>,
    },
    /// Controllers have come or gone. The node moves to the first address, if that is new in its place.
    Addresses(Vec<String>),
    /// With the transfer's id.
    Transfer(u64, transfer::Request),
}

/// Jobs whose turn is about to come. The node inspects them in order, and stops at the first that would change it.
#[derive(Clone, Debug, PartialEq)]
pub struct InspectAhead {
    pub id: AheadId,
    /// The node first waits for this attempt's result. If the attempt begins to settle, it inspects nothing.
    pub after: Option<AttemptId>,
    pub jobs: Vec<Job>,
}

/// Names an [`InspectAhead`].
#[derive(Clone, Debug, PartialEq)]
pub struct AheadId {
    pub run: RunId,
    pub number: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub enum FromNode {
    Hello(Box<Hello>),
    Finding(AttemptId, Finding),
    /// For the first few jobs of the request, in order. There may be none.
    FindingsAhead(AheadId, Vec<Finding>),
    Preview(PreviewId, Finding),
    /// What holds a started attempt up. It is empty once nothing does.
    Waiting(AttemptId, String),
    /// The attempt's checks have passed, and it only watches its services settle. It is sent again on every stream.
    Settling(AttemptId),
    Log(LogChunk),
    /// It follows the whole of the attempt's log, on every stream until it is acknowledged.
    Finished(AttemptId, Report),
    Health(ProbeId, Health),
    /// With the script's id.
    TrafficScriptEnded(u64, ScriptEnding),
    /// With the transfer's id.
    Transfer(u64, transfer::Reply),
    /// Everything on the node that is no longer as a step left it. It is sent whenever that changes.
    Drift(Vec<StepNote>),
    /// Every step whose services or check are not up, and why. It is sent whenever that changes.
    Troubles(Vec<StepNote>),
    /// Answers a roll call, with its text.
    Present(String),
    /// Sent when the facts differ from those that the node last sent on this stream.
    Facts(Box<ReportedFacts>),
}

/// One try at one task on a node. Its text is safe in a path and in a unit's name.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct AttemptId {
    pub run: RunId,
    /// The step's position in the run.
    pub step: u32,
    /// From 1.
    pub number: u32,
}

/// One probe in a round of them.
#[derive(Clone, Debug, PartialEq)]
pub struct ProbeId {
    pub run: RunId,
    pub round: u32,
    /// Among the round's probes.
    pub position: u32,
}

/// One step of one plan.
#[derive(Clone, Debug, PartialEq)]
pub struct PreviewId {
    pub plan: RunId,
    pub step: u32,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hello {
    pub facts: ReportedFacts,
    /// The attempts that the node has been given, and that have not been acknowledged.
    pub held: Vec<AttemptId>,
    /// Those of them that have not begun.
    pub unstarted: Vec<AttemptId>,
    /// For each stack, the latest [`Job::generation`] that has changed the node.
    pub generations: BTreeMap<String, i64>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Welcome {
    /// Each held attempt, with how much of its log the controller has.
    pub resume: Vec<(AttemptId, u64)>,
    pub controller_version: String,
    /// Where the node is to dial, in order.
    pub addresses: Vec<String>,
    /// The node adds a random part of this to each pause before it dials again, so that a fleet does not come at once.
    pub spread: Duration,
}

/// How a job compares with the node.
#[derive(Clone, Default, PartialEq)]
pub struct Finding {
    /// The node is as the job declares.
    pub unchanged: bool,
    /// What the step's script gave when it last ran.
    pub outputs: Outputs,
    /// A running service would be restarted, reloaded or stopped.
    pub disrupts: bool,
    /// It disrupts them by reloading them, and stops no process.
    pub only_reloads: bool,
    /// The other steps, each as `stack/step`, that have proved such a service healthy.
    pub disrupts_steps: Vec<String>,
    /// The step has succeeded here as it is now, and the node has changed since.
    pub only_drift: bool,
    /// Its script would run, so its outputs are not known.
    pub runs_script: bool,
    /// The step has succeeded on the node before.
    pub established: bool,
    pub reboots: bool,
    /// The step's script has been started on the node before, and has not been undone since.
    pub script_started: bool,
    /// How long one try at the step's check may take in a probe, before the job or after it.
    pub check_limit: Duration,
    /// For a step that is unchanged, if the inspection has shown all that a probe would. A preview always does.
    pub health: Option<Health>,
    /// For a preview.
    pub changes: Vec<Change>,
}

/// One thing that a job would do.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Change {
    /// Such as "restart app.service: /etc/app.conf changed".
    pub summary: String,
    pub text: Option<TextChange>,
}

/// For a file whose text would change and can be shown.
#[derive(Clone, Debug, PartialEq)]
pub struct TextChange {
    pub path: String,
    pub before: String,
    pub after: NewText,
}

#[derive(Clone, Debug, PartialEq)]
pub enum NewText {
    Text(String),
    Blob(Blob),
}

/// Asks whether the services and the check of a step are up, as they were declared when it last succeeded.
#[derive(Clone, Debug, PartialEq)]
pub struct HealthProbe {
    pub id: ProbeId,
    pub stack: String,
    pub step: String,
    /// A service that has just been restarted after one crash is not healthy, as where this run has changed the step.
    pub updated: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Health {
    Healthy,
    /// The step has never succeeded on the node.
    New,
    Unhealthy {
        reason: String,
        /// How long it may yet take to recover by itself, as a service that is starting does. Zero if it will not.
        grace: Duration,
    },
}

/// Takes a member out of a balancer's traffic, or puts it back.
#[derive(Clone, PartialEq)]
pub struct TrafficScript {
    pub id: u64,
    /// The node runs the scripts for one member one at a time, in the order in which they came.
    pub member: String,
    pub text: String,
    /// With the member's variables.
    pub shell: Shell,
    pub timeout: Duration,
}

/// How a script that ran outside any attempt has ended. The text says why, with its last lines.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub enum ScriptEnding {
    Succeeded,
    Failed(String),
    TimedOut(String),
}

/// Something that a node has noticed about one of its steps.
#[derive(Clone, Debug, PartialEq)]
pub struct StepNote {
    pub stack: String,
    pub step: String,
    /// Such as "/etc/app.conf was changed".
    pub what: String,
}

#[derive(Clone, PartialEq)]
pub struct LogChunk {
    pub attempt: AttemptId,
    pub offset: u64,
    pub data: Vec<u8>,
}

/// How an attempt ended.
#[derive(Clone, Default, PartialEq)]
pub struct Report {
    pub outcome: Outcome,
    /// Why it did not succeed.
    pub message: String,
    /// Of the script, command or service that failed.
    pub exit_status: Option<i32>,
    pub signal: Option<i32>,
    /// The last lines of the output or of the service's journal.
    pub tail: String,
    pub outputs: Outputs,
    /// The [`Job::digest`] of the job that the node carried out. Empty if the node never recorded the job.
    pub job_digest: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Outcome {
    Changed,
    Failed,
    /// It started, and how it ended cannot be known.
    #[default]
    Interrupted,
    Cancelled,
}

impl Change {
    pub fn new(summary: impl Into<String>) -> Self {
        Self { summary: summary.into(), text: None }
    }
}

impl Report {
    pub fn new(outcome: Outcome, message: impl Into<String>) -> Self {
        Self { outcome, message: message.into(), ..Self::default() }
    }

    /// Whether the attempt's unit did not live to report. Its log may then hold a secret output that nothing would mask.
    pub fn may_have_lost_outputs(&self) -> bool {
        !matches!(self.outcome, Outcome::Changed | Outcome::Failed) && self.outputs.is_empty() && self.tail.is_empty()
    }
}

impl fmt::Display for AttemptId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}-{}", self.run, self.step, self.number)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("an attempt's id is RUN-STEP-NUMBER")]
pub struct BadAttemptId;

impl FromStr for AttemptId {
    type Err = BadAttemptId;

    fn from_str(text: &str) -> Result<Self, BadAttemptId> {
        let parse = || {
            let (run, rest) = text.split_once('-')?;
            let (step, number) = rest.split_once('-')?;
            Some(Self { run: run.parse().ok()?, step: step.parse().ok()?, number: number.parse().ok()? })
        };
        parse().ok_or(BadAttemptId)
    }
}

/// These may hold a secret, so they show no field.
macro_rules! opaque_debug {
    ($($type:ident),*) => {$(
        impl fmt::Debug for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($type)).finish_non_exhaustive()
            }
        }
    )*};
}

opaque_debug!(Finding, LogChunk, Report, TrafficScript);
