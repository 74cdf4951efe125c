//! What nodes do: connect, report, and leave the fleet.

use std::ops::Range;
use std::time::Duration;

use stoker_model::facts::ReportedFacts;
use stoker_model::names::NodeName;
use stoker_model::protocol::{AttemptId, FromNode, Hello, Outcome, Report, StepNote, ToNode, Welcome};

use super::records::{AttemptKey, Record, Verdict};
use super::run::progress;
use super::{OpenAttempt, Refusal, Scheduler, Stack, bounded};

/// The most drift that is kept for one node.
pub const MAX_DRIFT: usize = 1000;

/// An agent cuts a log well short of this, in bytes. It is for one that does not.
pub const MAX_LOG: u64 = 16 << 20;

/// The most of a log that one record holds, in bytes.
const LOG_CHUNK: usize = 256 << 10;

/// What a node has sent, with its secrets masked.
pub enum NodeMessage {
    Log(MaskedLog),
    Other(FromNode),
}

pub struct MaskedLog {
    pub key: AttemptKey,
    /// The part of the node's own log that `data` stands for.
    pub received: Range<u64>,
    pub data: Vec<u8>,
}

impl Scheduler {
    /// A node has opened a stream, which replaces any that it had. `key` is the digest of its public key.
    pub fn connect(&mut self, node: &NodeName, key: &str, hello: Hello) -> Result<(), Refusal> {
        let before = self.world.fleet.node(node).map(|node| node.record.clone());
        self.world.fleet.connect(node, key, hello.facts, self.world.now, &mut self.world.effects)?;
        self.world.compare_facts(before);
        let is_running = |key: &AttemptKey| self.runs.get(&key.run).is_some_and(|run| run.is_running(key));
        let open = |attempt: &AttemptId| self.world.open.get(&AttemptKey::new(node, attempt.clone()));
        // One that has begun and that the controller has no record of is from before a restore, and may finish.
        let unknown = hello.unstarted.into_iter().filter(|attempt| open(attempt).is_none());
        let given_up = self.open_on(node).filter(|key| !is_running(key)).map(AttemptKey::attempt);
        let unwanted: Vec<_> = given_up.chain(unknown).collect();
        let resume = |attempt| (open(&attempt).map_or(u64::MAX, |open| open.received), attempt);
        let resume = hello.held.into_iter().map(resume).map(|(offset, attempt)| (attempt, offset)).collect();
        let spread = self.world.fleet.spread();
        self.world.send(node, ToNode::Welcome(Welcome { resume, spread, ..Welcome::default() }));
        // Given up while the node was unreachable. One that has finished keeps its true result.
        for attempt in unwanted {
            self.world.send(node, ToNode::Cancel(attempt));
        }
        for (stack, generation) in hello.generations {
            self.compare_generation(node, &stack, generation);
        }
        self.each_run(|run, world| run.node_connected(node, world));
        Ok(())
    }

    fn open_on(&self, node: &NodeName) -> impl Iterator<Item = &AttemptKey> {
        let first = AttemptKey { node: node.clone(), run: [0; 6].into(), step: 0, number: 0 };
        self.world.open.range(first..).map(|(key, _)| key).take_while(move |key| key.node == *node)
    }

    /// A node that is ahead of a restored controller must not be taken back to an older revision by an automatic run.
    fn compare_generation(&mut self, node: &NodeName, stack: &str, generation: i64) {
        let behind =
            self.world.stacks.get(stack).filter(|stack| stack.record.generation < generation && stack.has(node));
        let Some((name, last_run)) = behind.map(|stack| (stack.record.name.clone(), stack.record.last_run.clone()))
        else {
            return;
        };
        self.world.update_stack(Some(&name), |stack| stack.record.ahead.extend([(node.clone(), generation)]));
        self.world.withdraw_removals(&name, node);
        if let Some(run) = self.runs.get_mut(&last_run) {
            let message = format!("{node} has had a later run, which the restored controller does not know");
            run.halt(Verdict::Cancelled, message, &mut self.world);
        }
    }

    /// For a stream that outlives the scheduler which welcomed it. The node is shown as online, and is told nothing.
    pub fn assume_online(&mut self, node: &NodeName) {
        self.world.fleet.assume_online(node);
    }

    pub fn leave(&mut self, node: &NodeName, key: &str, facts: ReportedFacts) -> Result<(), Refusal> {
        self.world.fleet.recognise(node, key, facts, self.world.now, &mut self.world.effects)?;
        self.remove(node)
    }

    /// Forgets the node everywhere, so that a machine that takes its name inherits nothing.
    pub fn remove(&mut self, node: &NodeName) -> Result<(), Refusal> {
        let runs_on = self.world.fleet.is_online(node);
        self.world.fleet.remove(node, &mut self.world.effects)?;
        self.world.open.retain(|key, _| key.node != *node);
        self.world.stacks.values_mut().for_each(|stack| stack.forget(node, runs_on, &mut self.world.effects));
        self.world.emit("node.removed", &[("node", node)], format!("{node} was removed"));
        self.each_run(|run, world| run.node_removed(node, world));
        self.world.forget_unused_secrets();
        Ok(())
    }

    /// The node is known to have been gone for `silent` already.
    pub fn disconnect(&mut self, node: &NodeName, silent: Duration) {
        self.world.fleet.disconnect(node, silent, self.world.now);
    }

    /// A message on a node's current stream.
    pub fn receive(&mut self, node: &NodeName, message: FromNode) {
        match message {
            FromNode::Hello(_) | FromNode::Preview(..) => {}
            FromNode::Facts(facts) => {
                let before = self.world.fleet.node(node).map(|node| node.record.clone());
                self.world.fleet.update_facts(node, *facts, &mut self.world.effects);
                self.world.compare_facts(before);
            }
            FromNode::Finding(attempt, finding) => {
                let key = AttemptKey::new(node, attempt);
                self.with_run(&key.run, |run, world| run.inspected(&key, finding, world));
            }
            FromNode::Waiting(attempt, reason) => {
                let key = AttemptKey::new(node, attempt);
                self.with_run(&key.run, |run, _| run.set_waiting_reason(&key, reason))
            }
            FromNode::Log(log) => {
                let received = log.offset..log.offset.saturating_add(log.data.len() as u64);
                self.append_log(MaskedLog { key: AttemptKey::new(node, log.attempt), received, data: log.data });
            }
            FromNode::Finished(attempt, report) => self.take_result(node, attempt, report),
            FromNode::Health(round, health) => {
                self.with_run(&round.run, |run, _| run.health_reported(node, &round, health))
            }
            FromNode::Drift(drift) => {
                self.take_entries(node, &drift, |stack, entries| stack.set_drift(node, |drift| *drift = entries))
            }
            FromNode::Troubles(troubles) => self.take_entries(node, &troubles, |stack, entries| {
                stack.troubles.insert(node.clone(), entries);
            }),
            FromNode::Present(boot) => self.world.fleet.answered(node, boot, &mut self.world.effects),
        }
    }

    pub(super) fn take_result(&mut self, node: &NodeName, attempt: AttemptId, mut report: Report) {
        let key = AttemptKey::new(node, attempt.clone());
        if let Some(run) = self.runs.get_mut(&key.run).filter(|run| run.is_running(&key) && run.is_resuming(node)) {
            run.held_results.insert(node.clone(), (attempt, report));
            return;
        }
        if let Some(open) = self.world.open.remove(&key) {
            if self.runs.get(&key.run).is_some_and(|run| run.is_of_another_job(&key, &report.job_digest)) {
                let message = "the node has the result of another job under this attempt's id, as after a restore; this job has not run";
                report = Report::new(Outcome::Failed, message);
            }
            let result = progress::result_of(report, self.world.now);
            // The run that knew which outputs are secret has given this attempt up.
            if open.withheld && !self.runs.get(&key.run).is_some_and(|run| run.is_running(&key)) {
                self.world.keep_late_outputs(node, &result.outputs);
            }
            self.world.store(Record::Ended { key: key.clone(), result: result.clone() });
            self.with_run(&key.run, |run, world| run.attempt_ended(&key, result, world));
        }
        self.world.send(node, ToNode::Acknowledge(attempt));
    }

    /// A node can speak only of the steps that it has.
    fn take_entries(&mut self, node: &NodeName, notes: &[StepNote], keep: impl Fn(&mut Stack, Vec<(String, String)>)) {
        for (name, stack) in &mut self.world.stacks {
            let own = notes.iter().take(MAX_DRIFT).filter(|entry| {
                entry.stack == **name && stack.placement(node, &entry.step).is_some_and(|placement| !placement.kept)
            });
            let entries = own.map(|entry| (entry.step.clone(), bounded(entry.what.clone()))).collect();
            keep(stack, entries);
        }
    }

    /// Keeps only what continues the stored log, so a repeated chunk does no harm.
    pub fn append_log(&mut self, MaskedLog { key, received, data }: MaskedLog) {
        let continues = |open: &&mut OpenAttempt| open.received == received.start && received.start < MAX_LOG;
        let Some(open) = self.world.open.get_mut(&key).filter(continues) else { return };
        open.received = received.end;
        for chunk in data.chunks(LOG_CHUNK) {
            let record =
                Record::Log { key: key.clone(), offset: open.log_length, data: chunk.into(), received: received.end };
            open.log_length += chunk.len() as u64;
            self.world.effects.records.push(record);
        }
    }

    /// A node may fetch the blobs that its running attempts name.
    pub fn may_fetch(&self, node: &NodeName, key: &str, digest: &str) -> Result<(), Refusal> {
        self.world.fleet.verify(node, key)?;
        if self.runs.values().any(|run| run.has_sent(node, digest)) {
            Ok(())
        } else if self.runs.values().any(|run| run.is_resuming(node)) {
            Err(Refusal::Soon("the controller has restarted, and is rendering the node's task again".into()))
        } else {
            Err(Refusal::Denied("no running task of this node has that file".into()))
        }
    }
}
