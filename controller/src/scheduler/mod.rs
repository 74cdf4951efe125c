//! Decides what happens next. It is a pure state machine: each method is an event, time is an argument, and
//! what must be stored and sent collects in [`Effects`].
//!
//! Whoever drives it stores the records first and sends the messages after. If storing fails, it drops the
//! scheduler and restores another, as after a crash.

mod fleet;
mod progress;
pub mod records;
mod run;
mod seating;
pub mod status;

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use stoker_proto::{Attempt, Hello, from_agent, to_agent};

pub use self::fleet::{Applicant, Fleet, Node};
use self::records::{
    AttemptKey, NodeRecord, Record, Revision, RunRecord, StackRecord, Subject, TaskRecord, TokenRecord, Verdict,
};
use self::run::Run;
use crate::names::{NodeName, RunId, StackName};
use crate::plan::Plan;
use crate::problem::Problem;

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
    pub messages: Vec<(NodeName, to_agent::Message)>,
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
}

impl From<Problem> for Refusal {
    fn from(problem: Problem) -> Self {
        Self::Invalid(problem.to_string())
    }
}

/// What every run starts from.
#[derive(Clone, Debug)]
pub struct Order {
    pub id: RunId,
    pub operator: String,
    pub timeout: Option<Duration>,
}

/// What the store had.
#[derive(Default)]
pub struct Snapshot {
    pub tokens: Vec<TokenRecord>,
    pub nodes: Vec<NodeRecord>,
    pub stacks: Vec<StackRecord>,
    pub runs: Vec<UnfinishedRun>,
    /// Attempts that have been started and have no result yet, with the length of their stored logs.
    pub open: Vec<(AttemptKey, u64)>,
    pub last_sequence: i64,
}

pub struct UnfinishedRun {
    pub record: RunRecord,
    pub plan: Plan,
    pub tasks: Vec<(u32, NodeName, TaskRecord)>,
}

pub struct Scheduler {
    world: World,
    /// Those that have not ended.
    runs: BTreeMap<RunId, Run>,
    last_sequence: i64,
}

/// All that runs share.
struct World {
    now: Now,
    fleet: Fleet,
    stacks: BTreeMap<StackName, StackRecord>,
    /// As in [`Snapshot::open`].
    open: HashMap<AttemptKey, u64>,
    effects: Effects,
}

impl World {
    fn store(&mut self, record: Record) {
        self.effects.records.push(record);
    }

    fn send(&mut self, node: &NodeName, message: to_agent::Message) {
        self.effects.messages.push((node.clone(), message));
    }

    fn update_stack(&mut self, name: Option<&StackName>, update: impl FnOnce(&mut StackRecord)) {
        if let Some(stack) = name.and_then(|name| self.stacks.get_mut(name)) {
            update(stack);
            self.effects.records.push(Record::Stack(stack.clone()));
        }
    }
}

impl Scheduler {
    pub fn restore(snapshot: Snapshot, now: Now) -> Self {
        let mut world = World {
            now,
            fleet: Fleet::new(snapshot.nodes, snapshot.tokens, now),
            stacks: snapshot.stacks.into_iter().map(|stack| (stack.name.clone(), stack)).collect(),
            open: snapshot.open.into_iter().collect(),
            effects: Effects::default(),
        };
        let runs =
            snapshot.runs.into_iter().map(|run| (run.record.id.clone(), Run::restore(run, &mut world))).collect();
        let mut scheduler = Self { world, runs, last_sequence: snapshot.last_sequence };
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

    pub fn stacks(&self) -> impl Iterator<Item = &StackRecord> {
        self.world.stacks.values()
    }

    pub fn stack(&self, name: &str) -> Result<&StackRecord, Refusal> {
        let unknown = || {
            format!(
                "there is no stack {name}{}",
                crate::problem::suggestion(name, self.world.stacks.keys().map(|name| &**name))
            )
        };
        self.world.stacks.get(name).ok_or_else(|| Refusal::Unknown(unknown()))
    }

    /// Whether [`Self::tick`] has anything to look at.
    pub fn has_timers(&self) -> bool {
        !self.runs.is_empty()
    }

    /// Fires the timers that are due.
    pub fn tick(&mut self) {
        self.each_run(Run::tick);
    }

    pub fn add_token(&mut self, token: TokenRecord) {
        self.world.fleet.add_token(token, &mut self.world.effects);
    }

    pub fn revoke_token(&mut self, id: &str) -> Result<(), Refusal> {
        self.world.fleet.revoke_token(id, &mut self.world.effects)
    }

    pub fn enrol(&mut self, applicant: Applicant) -> Result<(), Refusal> {
        self.world.fleet.enrol(applicant, self.world.now, &mut self.world.effects)?;
        self.each_run(Run::form_groups);
        Ok(())
    }

    /// A node has opened a stream, which replaces any that it had. `key` is the digest of its public key.
    pub fn connect(&mut self, node: &NodeName, key: &str, hello: Hello) -> Result<(), Refusal> {
        self.world.fleet.connect(node, key, hello.facts.unwrap_or_default(), &mut self.world.effects)?;
        let (mut resume, mut unwanted) = (Vec::new(), Vec::new());
        for attempt in hello.held {
            let key = AttemptKey::new(node, &attempt);
            if !key.as_ref().is_some_and(|key| self.runs.get(&key.run).is_some_and(|run| run.is_running(key))) {
                unwanted.push(attempt.clone());
            }
            let offset = key.and_then(|key| self.world.open.get(&key).copied()).unwrap_or(u64::MAX);
            resume.push(stoker_proto::welcome::Resume { attempt: Some(attempt), offset });
        }
        self.world.send(node, to_agent::Message::Welcome(stoker_proto::Welcome { resume }));
        // Given up while the node was away. One that has finished keeps its true result.
        for attempt in unwanted {
            self.world.send(node, to_agent::Message::Cancel(attempt));
        }
        self.each_run(|run, world| run.node_connected(node, world));
        Ok(())
    }

    pub fn disconnect(&mut self, node: &NodeName) {
        self.world.fleet.disconnect(node, self.world.now);
    }

    /// A message on a node's current stream.
    pub fn receive(&mut self, node: &NodeName, message: from_agent::Message) {
        let key = |attempt: Option<Attempt>| AttemptKey::new(node, &attempt?);
        match message {
            from_agent::Message::Hello(_) => {}
            from_agent::Message::Finding(mut finding) => {
                self.with_run(key(finding.attempt.take()), |run, key, world| run.found(key, finding, world));
            }
            from_agent::Message::Waiting(waiting) => {
                self.with_run(key(waiting.attempt), |run, key, _| run.held_up(key, waiting.reason))
            }
            from_agent::Message::Log(log) => {
                if let Some(key) = key(log.attempt) {
                    self.append_log(key, log.offset, log.data);
                }
            }
            from_agent::Message::Finished(finished) => {
                let Some(attempt) = finished.attempt else { return };
                if let Some(key) = AttemptKey::new(node, &attempt).filter(|key| self.world.open.remove(key).is_some()) {
                    let result = progress::result_of(finished.report.unwrap_or_default(), self.world.now);
                    self.world.store(Record::Ended { key: key.clone(), result: result.clone() });
                    self.with_run(Some(key), |run, key, world| run.attempt_ended(key, result, world));
                }
                self.world.send(node, to_agent::Message::Acknowledge(attempt));
            }
        }
    }

    /// Keeps only what continues the stored log, so a repeated chunk does no harm.
    fn append_log(&mut self, key: AttemptKey, offset: u64, data: Vec<u8>) {
        let Some(length) = self.world.open.get_mut(&key) else { return };
        let known = length.checked_sub(offset).and_then(|known| usize::try_from(known).ok());
        if let Some(new) = known.and_then(|known| data.get(known..)).filter(|new| !new.is_empty()) {
            let record = Record::Log { key, offset: *length, data: new.to_vec() };
            *length += new.len() as u64;
            self.world.store(record);
        }
    }

    /// Whether an attempt that is running on the node names the blob.
    pub fn may_fetch(&self, node: &NodeName, key: &str, digest: &str) -> bool {
        self.world.fleet.node(node).is_some_and(|node| node.record.key == key)
            && self.runs.values().any(|run| run.has_sent(node, digest))
    }

    pub fn is_running(&self, run: &RunId) -> bool {
        self.runs.contains_key(run)
    }

    pub fn deploy(&mut self, order: Order, name: StackName, revision: Revision, plan: Plan) -> Result<(), Refusal> {
        let mut stack = self.world.stacks.get(&name).cloned().unwrap_or_else(|| StackRecord {
            name: name.clone(),
            revisions: Vec::new(),
            seats: BTreeMap::new(),
            last_run: order.id.clone(),
            outputs: None,
        });
        if let Some(run) = self.runs.get(&stack.last_run) {
            let RunRecord { id, operator, .. } = run.record();
            let advice =
                format!("follow it with `controller status {name} --wait`, or stop it with `controller cancel {name}`");
            return if *id == order.id {
                Ok(())
            } else {
                Err(Refusal::NotNow(format!("{name} already has a run, {id}, which {operator} started; {advice}")))
            };
        }
        let digest = revision.digest();
        let is_new = stack.revisions.last() != Some(&digest);
        stack.revisions.extend(is_new.then_some(digest));
        stack.last_run = order.id.clone();
        let number = stack.revisions.len() as u32;

        let run = Run::accept(
            self.run_record(order, Subject::Stack { name: name.clone(), revision: number }),
            plan,
            &stack.seats,
            &self.world,
        )?;
        if is_new {
            self.world.store(Record::Revision { stack: name.clone(), number, revision });
        }
        self.world.store(Record::Stack(stack.clone()));
        self.world.stacks.insert(name, stack);
        self.start(run);
        Ok(())
    }

    pub fn exec(&mut self, order: Order, subject: Subject, plan: Plan) -> Result<(), Refusal> {
        if !self.runs.contains_key(&order.id) {
            let run = Run::accept(self.run_record(order, subject), plan, &BTreeMap::new(), &self.world);
            self.start(
                run.map_err(|_| {
                    Refusal::Invalid("no enrolled node is selected; `controller nodes` lists them".into())
                })?,
            );
        }
        Ok(())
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

    fn run_record(&self, Order { id, operator, timeout }: Order, subject: Subject) -> RunRecord {
        RunRecord {
            id,
            sequence: self.last_sequence + 1,
            subject,
            operator,
            started_at: self.world.now.wall,
            timeout,
            steps: Vec::new(),
            members: None,
            verdict: None,
            message: String::new(),
            ended_at: None,
        }
    }

    fn start(&mut self, mut run: Run) {
        let id = run.record().id.clone();
        self.last_sequence = run.record().sequence;
        run.begin(&mut self.world);
        self.runs.insert(id.clone(), run);
        self.proceed(&id);
    }

    fn with_run(&mut self, key: Option<AttemptKey>, event: impl FnOnce(&mut Run, &AttemptKey, &mut World)) {
        if let Some(key) = key
            && let Some(run) = self.runs.get_mut(&key.run)
        {
            event(run, &key, &mut self.world);
            self.proceed(&key.run);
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
        if run.record().ended_at.is_some() {
            self.runs.remove(id);
        }
    }
}

#[cfg(test)]
mod tests;
