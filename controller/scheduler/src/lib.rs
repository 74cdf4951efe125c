//! Decides what happens next. It is a pure state machine: each method is an event, time is an argument, and
//! what must be stored and sent collects in [`Effects`].
//!
//! Whoever drives it stores the records first and sends the messages after. If storing fails, it drops the
//! scheduler and restores another, as after a crash.

mod abilities;
mod access_scope;
mod arrange;
mod claims;
mod coverage;
pub mod events;
pub mod feeds;
mod finish;
mod fleet;
mod guard;
mod healing;
pub mod health;
mod launch;
mod layout;
mod machines;
mod membership;
mod moves;
mod nodes;
mod pacing;
mod policy;
pub mod preview;
mod reconcile;
pub mod records;
mod rehearsals;
mod request;
mod run;
mod secrets;
mod stack;
pub mod status;
pub mod team;
mod ticket;
mod transitions;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use stoker_model::names::{FeedName, GroupName, NodeName, RunId, StackName, WebhookName, show_labels};
use stoker_model::problem::Problem;
use stoker_model::protocol::ToNode;
use stoker_plan::feed::Document;
use stoker_plan::{Member, Plan, RenderContext, RenderRequest};
use stoker_redaction::SecretSet;

pub use self::access_scope::AccessScope;
use self::events::Webhook;
use self::feeds::Feed;
pub use self::fleet::{Applicant, Fleet, Node};
use self::health::Condition;
pub use self::moves::{LabelEffects, Relabelling};
pub use self::nodes::{MAX_DRIFT, MAX_LOG, MaskedLog, NodeMessage};
use self::records::{
    AttemptKey, NodeRecord, Placement, Record, RunRecord, StackRecord, TaskRecord, TokenRecord, Verdict,
};
pub use self::rehearsals::Rehearsals;
pub use self::request::RunRequest;
use self::run::Run;
pub use self::secrets::{OpenLog, SecretOutputs, Secrets};
pub use self::stack::Stack;
use self::team::{Operator, Team};
pub use self::ticket::Ticket;

/// A node's words are kept up to this many bytes.
const MAX_TEXT: usize = 16 << 10;

fn bounded(mut text: String) -> String {
    text.truncate(text.floor_char_boundary(MAX_TEXT));
    text
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Now {
    /// Milliseconds since the Unix epoch, for records.
    pub wall: i64,
    /// Since any fixed moment, for every timer: a clock that jumps fires none.
    pub steady: Duration,
}

#[derive(Debug, Default)]
pub struct Effects {
    pub records: Vec<Record>,
    pub messages: Vec<(NodeName, ToNode)>,
    /// Each reply goes to [`Scheduler::rendered`].
    pub renders: Vec<(Ticket, RenderRequest)>,
    /// For the controller's own log.
    pub warnings: Vec<String>,
}

/// Why a request was not carried out. Nothing has changed.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Unknown(String),
    #[error("{0}")]
    Denied(String),
    /// It may be possible later.
    #[error("{0}")]
    NotNow(String),
    /// It will be possible once an automatic run has given way.
    #[error("{0}")]
    Soon(String),
    /// It is to be asked again with a rehearsal in this context, as [`Rehearsals`] describes.
    #[error("the stack's nodes keep changing while it is rendered; try again")]
    Unrehearsed(Arc<RenderContext>),
}

impl From<Problem> for Refusal {
    fn from(problem: Problem) -> Self {
        Self::Invalid(problem.to_string())
    }
}

/// What the store had.
#[derive(Default)]
pub struct Snapshot {
    pub tokens: Vec<TokenRecord>,
    pub nodes: Vec<NodeRecord>,
    pub stacks: Vec<StackRecord>,
    pub runs: Vec<UnfinishedRun>,
    /// Each with its stack, its node and what the node calls the step.
    pub placements: Vec<(StackName, NodeName, String, Placement)>,
    /// Those of each stack's current and last good revision.
    pub plans: Vec<(StackName, u32, Plan)>,
    pub open: Vec<(AttemptKey, OpenAttempt)>,
    pub secrets: Vec<Arc<SecretSet>>,
    pub conditions: Vec<(StackName, NodeName, Condition)>,
    pub operators: Vec<Operator>,
    pub webhooks: Vec<Webhook>,
    pub feeds: Vec<Feed>,
    pub documents: Vec<Document>,
    pub last_event: i64,
    pub last_sequence: i64,
    /// The ids of automatic runs follow from it. It is random, and new at each start, so that a controller that was
    /// restored from a backup repeats no id.
    pub salt: String,
    /// How much longer than usual the nodes may take to dial, as they may still be waiting on another controller.
    pub grace: Duration,
}

/// An attempt that has been started and has no result yet.
pub struct OpenAttempt {
    /// Of the log as it is stored, and of the part of the node's own that this stands for.
    pub log_length: u64,
    pub received: u64,
    /// As in [`Record::Attempt`].
    pub withheld: bool,
}

pub struct UnfinishedRun {
    pub record: RunRecord,
    /// Or why it no longer compiles.
    pub plan: Result<Plan, String>,
    pub tasks: Vec<(u32, NodeName, TaskRecord)>,
}

pub struct Scheduler {
    world: World,
    /// Those that have not ended.
    runs: BTreeMap<RunId, Run>,
    last_sequence: i64,
    /// When the stacks were last held against the fleet, on the steady clock.
    reviewed: Duration,
}

/// All that runs share.
struct World {
    now: Now,
    fleet: Fleet,
    stacks: BTreeMap<StackName, Stack>,
    open: BTreeMap<AttemptKey, OpenAttempt>,
    /// The nodes that a running attempt makes unavailable, with its run and step.
    disrupted: HashMap<NodeName, HashSet<(RunId, usize)>>,
    /// By id.
    secrets: BTreeMap<String, Arc<SecretSet>>,
    team: Arc<Team>,
    webhooks: BTreeMap<WebhookName, Webhook>,
    feeds: BTreeMap<FeedName, Feed>,
    /// By digest: the feeds' last good ones, and those that stacks are at.
    documents: BTreeMap<String, Arc<Document>>,
    last_event: i64,
    last_ticket: u64,
    salt: String,
    effects: Effects,
}

impl World {
    fn store(&mut self, record: Record) {
        self.effects.records.push(record);
    }

    fn send(&mut self, node: &NodeName, message: ToNode) {
        self.effects.messages.push((node.clone(), message));
    }

    fn update_stack(&mut self, name: Option<&StackName>, update: impl FnOnce(&mut Stack)) {
        if let Some(stack) = name.and_then(|name| self.stacks.get_mut(name)) {
            update(stack);
            self.effects.records.push(Record::Stack(stack.record.clone()));
        }
    }
}

impl Scheduler {
    pub fn restore(snapshot: Snapshot, now: Now) -> Self {
        let mut stacks: BTreeMap<_, _> =
            snapshot.stacks.into_iter().map(|stack| (stack.name.clone(), Stack::restore(stack))).collect();
        for (name, node, step, placement) in snapshot.placements {
            if let Some(stack) = stacks.get_mut(&name) {
                stack.placements.entry(node).or_default().insert(step, placement);
            }
        }
        for (name, revision, plan) in snapshot.plans {
            if let Some(stack) = stacks.get_mut(&name) {
                stack.plans.insert(revision, plan);
            }
        }
        for (name, node, condition) in snapshot.conditions {
            if let Some(stack) = stacks.get_mut(&name) {
                stack.conditions.insert(node, condition);
            }
        }
        let mut world = World {
            now,
            fleet: Fleet::new(snapshot.nodes, snapshot.tokens, now.steady + snapshot.grace),
            stacks,
            open: snapshot.open.into_iter().collect(),
            disrupted: HashMap::new(),
            secrets: snapshot.secrets.into_iter().map(|set| (set.id().into(), set)).collect(),
            team: Arc::new(Team::new(snapshot.operators)),
            webhooks: snapshot.webhooks.into_iter().map(|webhook| (webhook.name.clone(), webhook)).collect(),
            feeds: snapshot.feeds.into_iter().map(|feed| (feed.name.clone(), feed)).collect(),
            documents: snapshot.documents.into_iter().map(|document| (document.digest(), Arc::new(document))).collect(),
            last_event: snapshot.last_event,
            last_ticket: 0,
            salt: snapshot.salt,
            effects: Effects::default(),
        };
        let runs =
            snapshot.runs.into_iter().map(|run| (run.record.id.clone(), Run::restore(run, &mut world))).collect();
        let mut scheduler = Self { world, runs, last_sequence: snapshot.last_sequence, reviewed: now.steady };
        scheduler.each_run(Run::form_groups);
        scheduler
    }

    /// Sets the time of the events that follow.
    pub fn set_time(&mut self, now: Now) {
        self.world.now = now;
    }

    pub fn now(&self) -> Now {
        self.world.now
    }

    pub fn take_effects(&mut self) -> Effects {
        std::mem::take(&mut self.world.effects)
    }

    pub fn fleet(&self) -> &Fleet {
        &self.world.fleet
    }

    pub fn stacks(&self) -> impl Iterator<Item = &Stack> {
        self.world.stacks.values()
    }

    pub fn stack(&self, name: &str) -> Result<&Stack, Refusal> {
        self.stack_in(&AccessScope::default(), name)
    }

    pub fn stack_in(&self, access: &AccessScope, name: &str) -> Result<&Stack, Refusal> {
        let seen = self.stacks().filter(|stack| access.covers(&stack.record.scope)).map(|stack| &*stack.record.name);
        let unknown =
            || Refusal::Unknown(format!("there is no stack {name}{}", stoker_model::problem::suggestion(name, seen)));
        access.sees_stack(self.world.stacks.get(name).ok_or_else(unknown)?)
    }

    /// Those of each stack's current and last good revision, as in a [`Snapshot`].
    pub fn plans(&self) -> Vec<(StackName, u32, Plan)> {
        let of_stack = |stack: &Stack| {
            Vec::from_iter(stack.plans.iter().map(|(number, plan)| (stack.record.name.clone(), *number, plan.clone())))
        };
        self.stacks().flat_map(of_stack).collect()
    }

    /// One member of each of a stack's groups.
    pub fn first_members(&self, stack: &str) -> BTreeMap<GroupName, Member> {
        let membership = self.world.stacks.get(stack).into_iter().flat_map(|stack| &stack.record.membership);
        membership
            .filter_map(|(group, members)| {
                Some((group.clone(), membership::member(members.iter().next()?, self.fleet())?))
            })
            .collect()
    }

    /// Whether [`Self::tick`] has anything to look at.
    pub fn has_timers(&self) -> bool {
        !self.runs.is_empty() || self.stacks().any(|stack| !stack.is_gone() || !stack.conditions.is_empty())
    }

    /// Fires the timers that are due.
    pub fn tick(&mut self) {
        self.each_run(Run::tick);
        self.review();
    }

    pub fn add_token(&mut self, token: TokenRecord) {
        self.world.fleet.add_token(token, self.world.now, &mut self.world.effects);
    }

    pub fn revoke_token(&mut self, id: &str) -> Result<(), Refusal> {
        self.world.fleet.revoke_token(id, &mut self.world.effects)
    }

    pub fn enrol(&mut self, applicant: Applicant) -> Result<(), Refusal> {
        let node = applicant.name.clone();
        let before = self.world.fleet.node(&node).map(|node| node.record.clone());
        self.world.fleet.enrol(applicant, self.world.now, &mut self.world.effects)?;
        self.world.compare_facts(before.clone());
        let labels = self.world.fleet.enrolled(&node)?.record.labels.clone();
        match before {
            None => {
                let message = format!("{node} has enrolled, with the labels {}", show_labels(&labels));
                self.world.emit("node.enrolled", &[("node", &node)], message);
            }
            Some(before) if before.labels != labels => self.world.relabelled(&node),
            Some(_) => {}
        }
        self.each_run(Run::form_groups);
        Ok(())
    }

    pub fn running(&self) -> usize {
        self.runs.len()
    }

    pub fn is_running(&self, run: &RunId) -> bool {
        self.runs.contains_key(run)
    }

    pub fn cancel(&mut self, id: &RunId, operator: &str) -> Result<(), Refusal> {
        let run = self
            .runs
            .get_mut(id)
            .ok_or_else(|| Refusal::NotNow(format!("there is nothing to cancel: the run {id} has ended")))?;
        run.halt(Verdict::Cancelled, format!("cancelled by {operator}"), &mut self.world);
        self.proceed(id);
        Ok(())
    }

    fn with_run(&mut self, id: &RunId, event: impl FnOnce(&mut Run, &mut World)) {
        if let Some(run) = self.runs.get_mut(id) {
            event(run, &mut self.world);
            self.proceed(id);
        }
    }

    fn each_run(&mut self, event: impl Fn(&mut Run, &mut World)) {
        for id in self.runs.keys().cloned().collect::<Vec<_>>() {
            if let Some(run) = self.runs.get_mut(&id) {
                event(run, &mut self.world);
                self.proceed(&id);
            }
        }
    }

    /// Follows every event: starts what can start, and lets go of a run that has ended.
    fn proceed(&mut self, id: &RunId) {
        let Some(run) = self.runs.get_mut(id) else { return };
        run.proceed(&mut self.world);
        if run.record().ended_at.is_some()
            && let Some(run) = self.runs.remove(id)
        {
            self.finish_run(run);
        }
    }
}

#[cfg(test)]
mod tests;
