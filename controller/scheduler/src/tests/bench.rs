//! The scheduler on a bench: a store that is a list of records, and messages that wait until a test delivers them.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use stoker_frontends::input::{Given, Missing};
use stoker_frontends::stack;
use stoker_frontends::worker::Session;
use stoker_model::bundle::Bundle;
use stoker_model::digest;
use stoker_model::facts::{Facts, ReportedFacts};
use stoker_model::job::ABILITIES;
use stoker_model::names::{NodeName, RunId};
use stoker_model::problem::Problem;
use stoker_model::protocol::{AttemptId, Finding, FromNode, Hello, Outcome, Report, ToNode};
use stoker_plan::{Plan, Recipe, RenderReply, RenderRequest, Source, StackFiles};

use crate::records::{Record, Revision, RunRecord, Subject, TaskRecord, TokenRecord, Verdict};
use crate::{
    Applicant, Now, OpenAttempt, Refusal, Rehearsals, Relabelling, RunRequest, Scheduler, Snapshot, Ticket,
    UnfinishedRun,
};

pub struct Bench {
    pub scheduler: Scheduler,
    pub stored: Vec<Record>,
    /// What each node has been sent and has not taken yet.
    pub inboxes: BTreeMap<NodeName, VecDeque<ToNode>>,
    /// While this is `Some`, the renders wait in it. Otherwise each is done at once.
    pub held_renders: Option<VecDeque<(Ticket, RenderRequest)>>,
    now: Now,
    runs: u8,
    /// How often the scheduler has been restored. It is also the salt of its runs' ids.
    pub starts: u32,
}

pub fn name(text: &str) -> NodeName {
    text.parse().unwrap()
}

pub fn facts() -> ReportedFacts {
    let facts = Facts { abilities: ABILITIES.map(Into::into).into(), ..Facts::default() };
    ReportedFacts { address: "192.0.2.1".into(), machine: String::new(), facts }
}

/// The usual facts, with a change.
pub fn facts_with(change: impl FnOnce(&mut Facts)) -> ReportedFacts {
    let mut reported = facts();
    change(&mut reported.facts);
    reported
}

/// `rest` is a stack file without its name.
pub fn revision(rest: &str) -> Revision {
    let texts = [("stack.yaml".into(), format!("name: s\n{rest}"))].into();
    Revision { bundle: Bundle { main: "stack.yaml".into(), texts, ..Bundle::default() }, params: Default::default() }
}

/// Compiles each text once.
fn compiled(files: &StackFiles) -> (Plan, Arc<dyn Recipe>) {
    type Plans = BTreeMap<String, (Plan, Arc<dyn Recipe>)>;
    thread_local!(static PLANS: RefCell<Plans> = RefCell::default());
    let compile = || {
        let sources = Arc::new(files.bundle.clone());
        let (compiled, recipe) =
            stack::compile("stack.yaml", sources, None, &Given::default(), Missing::Refuse).unwrap();
        (compiled.plan, recipe)
    };
    let text = files.bundle.texts["stack.yaml"].clone();
    PLANS.with_borrow_mut(|plans| plans.entry(text).or_insert_with(compile).clone())
}

pub fn plan_of(revision: &Revision) -> Plan {
    let files = StackFiles { name: "s".parse().unwrap(), bundle: revision.bundle.clone(), params: Default::default() };
    let (plan, _) = compiled(&files);
    Plan { source: Source::Files(Arc::new(files)), ..plan }
}

/// As a worker would, in this process.
pub fn render(request: RenderRequest) -> Result<RenderReply, Problem> {
    let Source::Files(files) = &request.context.source else { panic!("a fixed plan needs no worker") };
    let (plan, recipe) = compiled(files);
    Session::new(plan, recipe).render(Some(request.context.clone()), &request.results, request.target)
}

/// As the server does: gives a command again with each rehearsal that it asks for.
pub fn rehearsed<T>(mut command: impl FnMut(Rehearsals) -> Result<T, Refusal>) -> Result<T, Refusal> {
    let mut rehearsals = Rehearsals::default();
    loop {
        match command(rehearsals.clone()) {
            Err(Refusal::Unrehearsed(context)) => {
                rehearsals.add(context.clone(), render(RenderRequest::rehearsal(context)))
            }
            decided => return decided,
        }
    }
}

/// Without the fields that are not stored.
fn stored<T: serde::Serialize + serde::de::DeserializeOwned>(record: &T) -> T {
    serde_json::from_value(serde_json::to_value(record).unwrap()).unwrap()
}

impl Bench {
    /// With nodes that are online and have no labels.
    pub fn new(nodes: &[&str]) -> Self {
        let now = Now::default();
        let mut bench = Self {
            scheduler: Scheduler::restore(Snapshot::default(), now),
            stored: Vec::new(),
            inboxes: BTreeMap::new(),
            held_renders: None,
            now,
            runs: 0,
            starts: 0,
        };
        nodes.iter().for_each(|node| bench.enrol(node, &[]));
        bench
    }

    pub fn event<T>(&mut self, event: impl FnOnce(&mut Scheduler) -> T) -> T {
        let answer = event(&mut self.scheduler);
        self.take_effects();
        answer
    }

    fn take_effects(&mut self) {
        let effects = self.scheduler.take_effects();
        self.stored.extend(effects.records);
        for (node, message) in effects.messages {
            if !matches!(message, ToNode::Welcome(_) | ToNode::Acknowledge(_)) {
                self.inboxes.entry(node).or_default().push_back(message);
            }
        }
        for (ticket, request) in effects.renders {
            match &mut self.held_renders {
                Some(held) => held.push_back((ticket, request)),
                None => {
                    self.scheduler.rendered(&ticket, render(request));
                    self.take_effects();
                }
            }
        }
    }

    /// Does the renders that have waited, and every later one at once.
    pub fn release_renders(&mut self) {
        for (ticket, request) in self.held_renders.take().unwrap_or_default() {
            self.event(|scheduler| scheduler.rendered(&ticket, render(request)));
        }
    }

    /// Gives an operator's command, with the rehearsals that it needs.
    pub fn command<T>(
        &mut self,
        request: RunRequest,
        command: impl Fn(&mut Scheduler, RunRequest) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        rehearsed(|rehearsals| self.event(|scheduler| command(scheduler, RunRequest { rehearsals, ..request.clone() })))
    }

    /// Sets one label, and says what the stacks will do.
    pub fn label(&mut self, node: &str, key: &str, value: &str, allow_removal: bool) -> Result<Vec<String>, Refusal> {
        let set = [(key.into(), value.into())].into();
        let change = Relabelling { node: name(node), set, unset: Vec::new(), allow_removal };
        rehearsed(|rehearsals| self.event(|scheduler| scheduler.label(&change, &rehearsals)))
            .map(|effects| effects.lines)
    }

    pub fn enrol(&mut self, node: &str, labels: &[(&str, &str)]) {
        self.enrol_with_token(node, node, labels);
    }

    /// The token is made first, and has these labels.
    pub fn enrol_with_token(&mut self, node: &str, digest: &str, labels: &[(&str, &str)]) {
        let labels = labels.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
        let token =
            TokenRecord { digest: digest.into(), labels, uses: None, used: 0, expires_at: i64::MAX, revoked: false };
        self.event(|scheduler| scheduler.add_token(token));
        self.event(|scheduler| {
            scheduler.enrol(Applicant { name: name(node), token: digest.into(), key: node.into(), facts: facts() })
        })
        .unwrap();
        self.connect(node, Vec::new());
    }

    pub fn connect(&mut self, node: &str, held: Vec<AttemptId>) {
        self.inboxes.remove(node);
        self.event(|scheduler| {
            scheduler.connect(&name(node), node, Hello { facts: facts(), held, ..Hello::default() })
        })
        .unwrap();
    }

    pub fn disconnect(&mut self, node: &str) {
        self.event(|scheduler| scheduler.disconnect(&name(node), Duration::ZERO));
        self.inboxes.remove(node);
    }

    /// The time of day moves by `wall` milliseconds, whatever time has passed.
    pub fn move_clocks(&mut self, steady: Duration, wall: i64) {
        self.now = Now { wall: self.now.wall + wall, steady: self.now.steady + steady };
        self.scheduler.set_time(self.now);
    }

    pub fn pass(&mut self, time: Duration) {
        self.move_clocks(time, time.as_millis() as i64);
        self.event(Scheduler::tick);
    }

    pub fn request(&mut self) -> RunRequest {
        self.runs += 1;
        RunRequest::new([0, 0, 0, 0, 0, self.runs].into(), "admin".into())
    }

    pub fn try_deploy(&mut self, request: RunRequest, rest: &str) -> Result<RunId, Refusal> {
        let revision = revision(rest);
        let plan = plan_of(&revision);
        let id = request.id.clone();
        self.command(request, |scheduler, request| {
            scheduler.deploy(
                request,
                "s".parse().unwrap(),
                &revision,
                &digest::of_value(&revision.bundle),
                plan.clone(),
                true,
            )
        })?;
        Ok(id)
    }

    pub fn deploy(&mut self, rest: &str) -> RunId {
        let request = self.request();
        self.try_deploy(request, rest).unwrap()
    }

    pub fn say(&mut self, node: &str, message: FromNode) {
        self.event(|scheduler| scheduler.receive(&name(node), message));
    }

    pub fn take(&mut self, node: &str) -> Option<ToNode> {
        self.inboxes.get_mut(node)?.pop_front()
    }

    /// Answers the node's inspection with "changed", and gives the attempt that is then started.
    pub fn start(&mut self, node: &str) -> AttemptId {
        let Some(ToNode::Inspect(attempt, _)) = self.take(node) else { panic!("{node} was not asked to inspect") };
        self.say(node, FromNode::Finding(attempt, Finding::default()));
        let Some(ToNode::Start(attempt, _)) = self.take(node) else { panic!("{node} was not told to start") };
        attempt
    }

    pub fn finish(&mut self, node: &str, attempt: AttemptId, outcome: Outcome) {
        self.report(node, attempt, Report { outcome, ..Report::default() });
    }

    pub fn report(&mut self, node: &str, attempt: AttemptId, report: Report) {
        self.say(node, FromNode::Finished(attempt, report));
    }

    pub fn work(&mut self, node: &str, outcome: Outcome) {
        let attempt = self.start(node);
        self.finish(node, attempt, outcome);
    }

    pub fn run(&self, id: &RunId) -> &RunRecord {
        let mut runs =
            self.stored.iter().rev().filter_map(|record| if let Record::Run(run) = record { Some(run) } else { None });
        runs.find(|run| run.id == *id).unwrap()
    }

    /// The messages of the events of a kind.
    pub fn events(&self, kind: &str) -> Vec<&str> {
        let events =
            self.stored.iter().filter_map(|record| if let Record::Event(event) = record { Some(event) } else { None });
        events.filter(|event| event.kind == kind).map(|event| event.message.as_str()).collect()
    }

    /// Each run that has ended, as its cause and its verdict.
    pub fn history(&self) -> Vec<String> {
        let ended = |record: &Record| match record {
            Record::Event(event) if event.kind == "run.ended" => {
                Some(format!("{} {}", event.about["cause"], event.about["state"]))
            }
            _ => None,
        };
        self.stored.iter().filter_map(ended).collect()
    }

    /// `None` until the run has ended.
    pub fn verdict(&self, id: &RunId) -> Option<Verdict> {
        self.run(id).verdict.filter(|_| self.run(id).ended_at.is_some())
    }

    pub fn tasks(&self, id: &RunId) -> BTreeMap<(u32, NodeName), TaskRecord> {
        let of_run = |record: &Record| match record {
            Record::Task { run, step, node, task } if run == id => Some(((*step, node.clone()), task.clone())),
            _ => None,
        };
        self.stored.iter().filter_map(of_run).collect()
    }

    /// Starts again from the records alone. Every node is then offline.
    pub fn crash(&mut self) {
        let mut nodes = Default::default();
        let mut stacks = Default::default();
        let mut runs = Default::default();
        let mut open = Default::default();
        let mut revisions = Default::default();
        let mut placed = Default::default();
        let mut conditions = Default::default();
        let mut feeds = Default::default();
        let mut documents = Default::default();
        let mut last_event = Default::default();
        for record in self.stored.clone() {
            match record {
                Record::Condition(stack, node, condition) => {
                    drop(BTreeMap::insert(&mut conditions, (stack, node), condition))
                }
                Record::Feed(name, feed) => drop(BTreeMap::insert(&mut feeds, name, feed)),
                Record::Document(digest, document) => drop(BTreeMap::insert(&mut documents, digest, document)),
                Record::Event(event) => last_event = event.sequence,
                Record::Webhook(..) | Record::Operator(..) => {}
                Record::Node(node) => drop(BTreeMap::insert(&mut nodes, node.name.clone(), node)),
                Record::Stack(stack) => drop(BTreeMap::insert(&mut stacks, stack.name.clone(), stack)),
                Record::Run(run) => drop(BTreeMap::insert(&mut runs, run.sequence, run)),
                Record::Revision { number, revision, .. } => drop(BTreeMap::insert(&mut revisions, number, revision)),
                Record::Attempt { key, .. } => {
                    BTreeMap::extend(&mut open, [(key, OpenAttempt { log_length: 0, received: 0, withheld: false })])
                }
                Record::Log { key, data, received, .. } => {
                    let open = open.get_mut(&key).unwrap();
                    open.log_length += data.len() as u64;
                    open.received = received;
                }
                Record::Ended { key, .. } => open.retain(|other, _| *other != key),
                Record::Placement { stack, node, step, placement } => {
                    drop(BTreeMap::insert(&mut placed, (stack, node, step), placement))
                }
                Record::NodeRemoved(name) => {
                    nodes.remove(&name);
                    open.retain(|key, _| key.node != name);
                }
                Record::RevisionDropped { number, .. } => drop(revisions.remove(&number)),
                Record::Secrets(..) | Record::Token(_) | Record::TokenDropped(_) | Record::Task { .. } => {}
            }
        }
        let unfinished = runs.values().filter(|run| run.ended_at.is_none()).map(|run| {
            let Subject::Stack { revision, .. } = &run.subject else { panic!("not a stack's run") };
            let tasks = self.tasks(&run.id).into_iter().map(|((step, node), task)| (step, node, task)).collect();
            UnfinishedRun {
                record: run.clone(),
                plan: Ok(revisions.get(revision).map_or_else(Plan::empty, plan_of)),
                tasks,
            }
        });
        let snapshot = Snapshot {
            runs: unfinished.collect(),
            plans: revisions
                .iter()
                .map(|(number, revision)| ("s".parse().unwrap(), *number, plan_of(revision)))
                .collect(),
            placements: placed
                .into_iter()
                .filter_map(|((stack, node, step), placement)| Some((stack, node, step, placement?)))
                .collect(),
            conditions: conditions
                .into_iter()
                .filter_map(|((stack, node), condition)| Some((stack, node, stored(&condition?))))
                .collect(),
            feeds: feeds.into_values().flatten().collect(),
            documents: documents.into_values().flatten().map(|document| stored(&*document)).collect(),
            last_event,
            nodes: nodes.into_values().collect(),
            stacks: stacks.into_values().collect(),
            open: open.into_iter().collect(),
            last_sequence: runs.into_keys().max().unwrap_or(0),
            salt: self.starts.to_string(),
            ..Snapshot::default()
        };
        self.starts += 1;
        self.inboxes.clear();
        self.held_renders.iter_mut().for_each(VecDeque::clear);
        self.scheduler = Scheduler::restore(snapshot, self.now);
        self.event(|_| ());
    }
}
