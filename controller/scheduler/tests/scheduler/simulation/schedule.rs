//! One schedule: an operator's commands, with every choice of what happens next made by the seed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use stoker_engine::logs::{LogPosition, LogRecord, Logs, MaskedLog};
use stoker_model::names::{NodeName, RunId};
use stoker_model::protocol::{FromNode, Health, Hello, LogChunk, ToNode, Welcome};
use stoker_scheduler::records::{AttemptKey, Record};
use stoker_scheduler::{Command, Consequences, Effects, Refusal, Relabelling, RunRequest};

use super::disk::Flaw;
use super::fate::{Crashes, Fate};
use super::judge;
use super::machine::Machine;
use super::network::Stream;
use crate::bench::{self, Bench};

const NODES: [&str; 3] = ["n1", "n2", "n3"];

/// A run that takes more turns than this does not end.
const TURNS: usize = 20_000;

const INSTANT: Duration = Duration::from_millis(1);

pub struct Node {
    pub machine: Machine,
    streams: Vec<Stream>,
}

pub struct Schedule {
    pub bench: Bench,
    pub nodes: BTreeMap<NodeName, Node>,
    pub fate: Arc<Fate>,
    rng: Rng,
    /// Messages are dropped and repeated, and disks fill up.
    hostile: bool,
    flaw: Option<Flaw>,
    /// How many records there were after each commit. A backup holds what one of them has left.
    pub commits: Vec<usize>,
    /// After a restore: how many records the backup had, and the later ones.
    pub lost: Option<(usize, Vec<Record>)>,
    logs: Logs,
    /// Each part of a log that has been stored, with how many records there were before it.
    pub stored_logs: Vec<(usize, LogRecord)>,
    /// What the commands since the last commit have led to.
    uncommitted: Uncommitted,
}

#[derive(Default)]
struct Uncommitted {
    effects: Effects,
    logs: Vec<LogRecord>,
}

#[derive(Clone, Copy)]
enum Turn {
    Dial,
    Work,
    /// On the stream at that position.
    Up(usize),
    Down(usize),
    AgentNotices,
    ControllerNotices(usize),
}

impl Schedule {
    pub fn new(seed: u64, crashes: Crashes, flaw: Option<Flaw>) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut bench = Bench::new(&NODES);
        bench.crash();
        bench.held_renders = Some(Default::default());
        let fate = Arc::new(Fate::new(crashes, rng.fork()));
        let node =
            |name| (bench::name(name), Node { machine: Machine::new(&fate, flaw, rng.fork()), streams: Vec::new() });
        let nodes = NODES.map(node).into();
        let hostile = matches!(crashes, Crashes::Random(_));
        Self {
            bench,
            nodes,
            fate,
            rng,
            hostile,
            flaw,
            commits: Vec::new(),
            lost: None,
            logs: Logs::default(),
            stored_logs: Vec::new(),
            uncommitted: Uncommitted::default(),
        }
    }

    /// Deploys, and goes on until that run and whatever follows it have ended. It is cancelled after so many turns.
    pub fn deploy(&mut self, stack: &str, cancel_after: Option<usize>) -> RunId {
        let id = self.start("s", stack);
        self.settle(cancel_after.map(|turns| (turns, &id)));
        id
    }

    /// Only starts the run.
    pub fn start(&mut self, name: &str, stack: &str) -> RunId {
        let request = self.bench.request();
        let revision = bench::revision(stack);
        let id = request.id.clone();
        let goal = bench::deployment(name, &revision, true);
        // The time of day tells a run from those that a restore has lost.
        self.bench.move_clocks(Duration::ZERO, 1000);
        // As the client does, until the run is there.
        while !self.bench.stored.iter().any(|record| matches!(record, Record::Run(run) if run.id == id)) {
            let start = |rehearsals| {
                self.handle(Command::Start {
                    request: Box::new(RunRequest { rehearsals, ..request.clone() }),
                    goal: goal.clone(),
                })
            };
            bench::rehearsed(start).unwrap();
            self.commit();
        }
        id
    }

    /// Sets the node's label `v`, and goes on until the runs that follow have ended.
    pub fn label(&mut self, node: &str, value: &str) {
        let set = BTreeMap::from([("v".to_string(), value.to_string())]);
        let change = Relabelling {
            force: false,
            node: bench::name(node),
            set,
            unset: Vec::new(),
            allow_removal: false,
            rehearsals: Default::default(),
        };
        while self.bench.scheduler.fleet().node(node).unwrap().record.labels != change.set {
            bench::rehearsed(|rehearsals| self.handle(Command::Label(Relabelling { rehearsals, ..change.clone() })))
                .unwrap();
            self.commit();
        }
        self.settle(None);
    }

    /// Starts the controller from its first so many records, and goes on until the runs in those have ended.
    pub fn restore(&mut self, backup: usize) {
        self.lost = Some((backup, self.bench.stored.split_off(backup)));
        self.stored_logs.retain(|(records_before, _)| *records_before < backup);
        self.crash();
        self.settle(None);
    }

    /// `cancel` has a run, and after how many turns it is cancelled.
    pub fn settle(&mut self, cancel: Option<(usize, &RunId)>) {
        for turn in 0..TURNS {
            if self.is_idle() {
                return;
            }
            if let Some((_, id)) = cancel.filter(|(turns, _)| *turns == turn) {
                self.event(Command::Cancel { run: id.clone(), operator: "admin".into(), access: Default::default() });
            }
            self.turn();
        }
        let open: Vec<_> = self
            .bench
            .scheduler
            .runs()
            .flat_map(|run| run.status(self.bench.scheduler.fleet()).tasks)
            .filter(|task| task.record.ended_at.is_none())
            .map(|task| (task.node, task.step, task.message))
            .collect();
        panic!("the run never ended: {open:?}");
    }

    /// Goes on without faults until every node has reported all that it holds.
    pub fn calm_down(&mut self) {
        self.fate.relent();
        self.hostile = false;
        self.nodes.values().for_each(|node| node.machine.system().files.full = false);
        for _ in 0..TURNS {
            let settled = |node: &Node| !node.machine.is_busy() && node.machine.held().is_empty();
            if self.choices().is_empty() && self.is_idle() && self.nodes.values().all(settled) {
                return;
            }
            self.turn();
        }
        panic!("a node never let go of {:?}", Vec::from_iter(self.nodes.values().flat_map(|node| node.machine.held())));
    }

    fn is_idle(&self) -> bool {
        let stack = self.bench.scheduler.stack("s").unwrap();
        let is_due = stack.members.behind().next().is_some() || stack.record.reconcile.stale.is_some();
        self.bench.scheduler.runs().len() == 0 && (!is_due || stack.is_paused())
    }

    fn choices(&self) -> Vec<(&NodeName, Turn)> {
        let mut choices = Vec::new();
        for (name, Node { machine, streams }) in &self.nodes {
            let mut offer = |possible: bool, turn| choices.extend(possible.then_some((name, turn)));
            offer(machine.is_dialling(), Turn::Dial);
            offer(machine.is_busy(), Turn::Work);
            for (at, stream) in streams.iter().enumerate() {
                offer(!stream.up.is_empty(), Turn::Up(at));
                offer(stream.at_agent && !stream.down.is_empty(), Turn::Down(at));
                offer(stream.at_agent && stream.broken, Turn::AgentNotices);
                offer(stream.at_controller && stream.broken, Turn::ControllerNotices(at));
            }
        }
        choices
    }

    fn turn(&mut self) {
        let pick = self.rng.usize(..);
        let chance = self.rng.u16(..1000);
        // A render takes a while, in which the nodes go on.
        if (self.choices().is_empty() || self.rng.u8(..4) == 0)
            && let Some((ticket, request)) = self.bench.held_renders.as_mut().unwrap().pop_front()
        {
            return self.event(Command::Rendered { ticket, reply: bench::render(request) });
        }
        let choices = self.choices();
        let Some((name, turn)) = choices.get(pick % choices.len().max(1)).map(|(name, turn)| ((*name).clone(), *turn))
        else {
            return self.pass(1);
        };
        let node = self.nodes.get_mut(&name).unwrap();
        match chance {
            _ if !self.hostile => self.take(&name, turn),
            0..12 => {
                node.streams.iter_mut().for_each(|stream| stream.drop_after(self.rng.usize(..2), self.rng.usize(..2)))
            }
            12..14 => node.machine.system().files.full = true,
            14..60 => node.machine.system().files.full = false,
            // Everything that is on its way is delayed, now and then past the time that a node may be offline.
            60..80 => self.pass(1),
            80..83 => self.pass(20),
            83 => self.pass(400),
            _ => self.take(&name, turn),
        }
        self.nodes.values_mut().for_each(|node| node.streams.retain(|stream| !stream.is_over()));
    }

    fn take(&mut self, name: &NodeName, turn: Turn) {
        let node = self.nodes.get_mut(name).unwrap();
        let repeat = self.hostile && self.rng.u8(..12) == 0;
        match turn {
            Turn::Dial => {
                node.streams.push(Stream { at_agent: true, ..Stream::default() });
                node.machine.dial();
            }
            Turn::Work => node.machine.work(),
            Turn::Down(at) => {
                let message = node.streams[at].down.pop_front().unwrap();
                // A stream keeps its order, and a repeat on a later stream has a new id.
                let may_come_late = !matches!(message, ToNode::TrafficScript(_));
                node.streams[at].down.extend((repeat && may_come_late).then(|| message.clone()));
                // A restored controller acknowledges the results of runs that it does not know.
                if let (ToNode::Acknowledge(attempt), None) = (&message, &self.lost) {
                    judge::acknowledged(&self.bench, name, attempt);
                }
                node.machine.receive(message);
            }
            Turn::AgentNotices => node.machine.hang_up(),
            Turn::Up(at) => return self.deliver(name, at, repeat),
            Turn::ControllerNotices(at) => {
                node.streams[at].at_controller = false;
                node.streams[at].up.clear();
                return self.event(Command::Disconnect { node: name.clone(), silent: Duration::ZERO });
            }
        }
        node.run_agent(INSTANT);
        if self.lost.is_none() {
            judge::batches(self);
            judge::budget_across_stacks(self);
        }
    }

    fn deliver(&mut self, name: &NodeName, at: usize, repeat: bool) {
        let stream = &mut self.nodes.get_mut(name).unwrap().streams[at];
        match stream.up.pop_front().unwrap() {
            FromNode::Hello(hello) => self.attach(name, at, hello),
            mut message if stream.at_controller => {
                if let (FromNode::Finding(_, finding), Some(Flaw::Adoption)) = (&mut message, self.flaw) {
                    finding.established = false;
                    finding.script_started = false;
                }
                if let (FromNode::Health(_, health), Some(Flaw::Probes)) = (&mut message, self.flaw) {
                    *health = Health::Healthy;
                }
                stream.up.extend(repeat.then(|| message.clone()));
                self.receive(name, message);
            }
            _ => {}
        }
        self.commit();
    }

    fn attach(&mut self, name: &NodeName, at: usize, hello: Box<Hello>) {
        let resume = self.logs.resume(name, &hello.held);
        let is_welcome = self.handle(Command::Connect { node: name.clone(), key: name.to_string(), hello }).is_ok();
        let streams = &mut self.nodes.get_mut(name).unwrap().streams;
        if is_welcome {
            let welcome = ToNode::Welcome(Welcome { resume, ..Welcome::default() });
            self.uncommitted.effects.messages.insert(0, (name.clone(), welcome));
            for stream in streams.iter_mut().filter(|stream| stream.at_controller) {
                stream.at_controller = false;
                stream.broken = true;
            }
        }
        streams[at].at_controller = is_welcome;
        streams[at].broken |= !is_welcome;
    }

    fn receive(&mut self, name: &NodeName, message: FromNode) {
        if let FromNode::Log(LogChunk { attempt, offset, data }) = message {
            let received = offset..offset + data.len() as u64;
            let log = MaskedLog { key: AttemptKey::new(name, attempt), received, data };
            self.uncommitted.logs.extend(self.logs.append(log));
        } else {
            self.handle(Command::Receive { node: name.clone(), message }).unwrap();
        }
    }

    pub fn pass(&mut self, seconds: u64) {
        self.bench.move_clocks(Duration::from_secs(seconds), seconds as i64 * 1000);
        self.event(Command::Tick);
        self.nodes.values_mut().for_each(|node| node.run_agent(Duration::from_secs(1)));
    }

    fn handle(&mut self, command: Command) -> Result<Consequences, Refusal> {
        let (answer, effects) = self.bench.scheduler.handle(command, self.bench.now);
        effects.records.iter().for_each(|record| self.logs.observe(record));
        self.uncommitted.effects.records.extend(effects.records);
        self.uncommitted.effects.messages.extend(effects.messages);
        self.uncommitted.effects.renders.extend(effects.renders);
        answer
    }

    /// A command in a commit of its own. It may be refused.
    fn event(&mut self, command: Command) {
        let _ = self.handle(command);
        self.commit();
    }

    /// As the engine does: store, and then send. There may be a crash before the commit, and before each message.
    fn commit(&mut self) {
        let Uncommitted { effects, logs } = std::mem::take(&mut self.uncommitted);
        if !effects.records.is_empty() || !logs.is_empty() {
            if self.fate.point().is_some() {
                return self.crash();
            }
            self.stored_logs.extend(logs.into_iter().map(|log| (self.bench.stored.len(), log)));
            let known = self.bench.stored.len();
            self.bench.stored.extend(effects.records);
            if self.lost.is_none() {
                judge::successes(self, known);
            }
            self.commits.push(self.bench.stored.len());
        }
        self.bench.held_renders.as_mut().unwrap().extend(effects.renders);
        for (name, message) in effects.messages {
            if self.fate.point().is_some() {
                return self.crash();
            }
            let current = self.nodes.get_mut(&name).unwrap().streams.iter_mut().find(|stream| stream.at_controller);
            current.into_iter().for_each(|stream| stream.send_down(message.clone()));
        }
    }

    fn crash(&mut self) {
        if matches!(self.flaw, Some(Flaw::Salt)) {
            self.bench.starts = 0;
        }
        self.bench.crash();
        let position = |key: &AttemptKey| match self.stored_logs.iter().rfind(|(_, log)| log.key == *key) {
            Some((_, log)) => {
                LogPosition { length: log.offset + log.data.len() as u64, received: log.received, is_withheld: false }
            }
            None => LogPosition::default(),
        };
        let open = self.bench.snapshot().open_attempts.into_iter().map(|(key, _)| (key.clone(), position(&key)));
        self.logs = Logs::new(open.collect());
        for stream in self.nodes.values_mut().flat_map(|node| &mut node.streams) {
            stream.at_controller = false;
            stream.drop_after(0, usize::MAX);
        }
    }
}

impl Node {
    fn run_agent(&mut self, time: Duration) {
        let sent = self.machine.run_agent(time);
        if let Some(stream) = self.streams.iter_mut().find(|stream| stream.at_agent) {
            stream.send_up(sent);
            if self.machine.is_dialling() {
                stream.at_agent = false;
                stream.broken = true;
            }
        }
    }
}
