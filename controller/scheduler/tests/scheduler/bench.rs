//! The scheduler on a bench: a store that is a list of records, and messages that wait until a test delivers them.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use stoker_frontends::input::{Given, Input, Missing};
use stoker_frontends::stack;
use stoker_frontends::worker::Session;
use stoker_model::bundle::Bundle;
use stoker_model::digest;
use stoker_model::facts::{Facts, ReportedFacts};
use stoker_model::job::{ABILITIES, INSPECT_AHEAD};
use stoker_model::names::{NodeName, RunId};
use stoker_model::problem::Problem;
use stoker_model::protocol::{AttemptId, Finding, FromNode, Hello, Outcome, Report, ToNode};
use stoker_plan::feed::Document;
use stoker_plan::{Plan, Recipe, RenderReply, RenderRequest, Source, StackFiles};
use stoker_scheduler::records::{
    AttemptKey, Condition, EventKind, Record, Revision, RunRecord, TaskRecord, TokenRecord, Verdict,
};
use stoker_scheduler::{
    Applicant, Command, Consequences, Deployment, Effects, Now, Refusal, Rehearsals, Relabelling, RunGoal, RunRequest,
    RunStatus, Scheduler, Snapshot, Ticket, UnfinishedRun,
};

pub struct Bench {
    pub scheduler: Scheduler,
    pub stored: Vec<Record>,
    /// What each node has been sent and has not taken yet.
    pub inboxes: BTreeMap<NodeName, VecDeque<ToNode>>,
    /// While this is `Some`, the renders wait in it. Otherwise each is done at once.
    pub held_renders: Option<VecDeque<(Ticket, RenderRequest)>>,
    pub now: Now,
    runs: u8,
    /// How often the scheduler has been restored. It is also the salt of its runs' ids.
    pub starts: u32,
}

pub fn name(text: &str) -> NodeName {
    text.parse().unwrap()
}

/// Of an agent that is asked about one task at a time, which keeps a test's messages simple.
pub fn facts() -> ReportedFacts {
    let abilities = ABILITIES.into_iter().filter(|ability| *ability != INSPECT_AHEAD).map(Into::into).collect();
    let facts = Facts { abilities, ..Facts::default() };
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
            stack::compile(Input::new("stack.yaml", sources, &Given::default(), Missing::Refuse)).unwrap();
        (compiled.plan, recipe)
    };
    let text = files.bundle.texts["stack.yaml"].clone();
    PLANS.with_borrow_mut(|plans| plans.entry(text).or_insert_with(compile).clone())
}

pub fn plan_of(revision: &Revision) -> Plan {
    let files = StackFiles {
        name: "s".parse().unwrap(),
        bundle: revision.bundle.clone(),
        params: Default::default(),
        secrets: Default::default(),
    };
    let (plan, _) = compiled(&files);
    Plan { source: Source::Files(Arc::new(files)), ..plan }
}

/// As a worker would, in this process.
pub fn render(request: RenderRequest) -> Result<RenderReply, Problem> {
    let Source::Files(files) = &request.context.source else { panic!("a fixed plan needs no worker") };
    let (plan, recipe) = compiled(files);
    Session::new(plan, recipe).render(Some(request.context.clone()), &request.results, request.target)
}

pub fn deployment(stack: &str, revision: &Revision, roll_back: bool) -> RunGoal {
    RunGoal::Deploy(Box::new(Deployment {
        stack: stack.parse().unwrap(),
        revision: Arc::new(revision.clone()),
        digest: digest::of_value(&revision.bundle),
        plan: plan_of(revision),
        roll_back,
        first_generated: Vec::new(),
    }))
}

/// As the server does: asks again with each rehearsal that the scheduler wants.
pub fn rehearsed<T>(mut ask: impl FnMut(Rehearsals) -> Result<T, Refusal>) -> Result<T, Refusal> {
    let mut rehearsals = Rehearsals::default();
    loop {
        match ask(rehearsals.clone()) {
            Err(Refusal::Unrehearsed(context)) => {
                rehearsals.add(context.clone(), render(RenderRequest::rehearsal(context)))
            }
            decided => return decided,
        }
    }
}

/// A table of the store, after one more record.
fn put<K: Ord, V>(table: &mut BTreeMap<K, V>, key: K, row: Option<V>) {
    match row {
        Some(row) => table.insert(key, row),
        None => table.remove(&key),
    };
}

impl Bench {
    /// With nodes that are online and have no labels.
    pub fn new(nodes: &[&str]) -> Self {
        let now = Now::default();
        let mut bench = Self {
            scheduler: Scheduler::restore(Snapshot::default(), now).0,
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

    pub fn handle(&mut self, command: Command) -> Result<Consequences, Refusal> {
        let (answer, effects) = self.scheduler.handle(command, self.now);
        self.carry_out(effects);
        answer
    }

    fn carry_out(&mut self, effects: Effects) {
        self.stored.extend(effects.records);
        for (node, message) in effects.messages {
            if !matches!(message, ToNode::Acknowledge(_)) {
                self.inboxes.entry(node).or_default().push_back(message);
            }
        }
        for (ticket, request) in effects.renders {
            match &mut self.held_renders {
                Some(held) => held.push_back((ticket, request)),
                None => self.answer_render(ticket, request),
            }
        }
    }

    fn answer_render(&mut self, ticket: Ticket, request: RenderRequest) {
        self.handle(Command::Rendered { ticket, reply: render(request) }).unwrap();
    }

    /// Does the renders that have waited, and every later one at once.
    pub fn release_renders(&mut self) {
        for (ticket, request) in self.held_renders.take().unwrap_or_default() {
            self.answer_render(ticket, request);
        }
    }

    /// Starts an operator's run, with the rehearsals that it needs.
    pub fn start_run(&mut self, request: RunRequest, goal: RunGoal) -> Result<Consequences, Refusal> {
        rehearsed(|rehearsals| {
            let request = Box::new(RunRequest { rehearsals, ..request.clone() });
            self.handle(Command::Start { request, goal: goal.clone() })
        })
    }

    pub fn cancel(&mut self, run: &RunId) -> Result<Consequences, Refusal> {
        self.handle(Command::Cancel { run: run.clone(), operator: "admin".into(), access: Default::default() })
    }

    pub fn status(&self, run: &RunId) -> RunStatus<'_> {
        self.scheduler.run(run).unwrap().status(self.scheduler.fleet())
    }

    /// Sets one label, and says what the stacks will do.
    pub fn label(&mut self, node: &str, key: &str, value: &str, allow_removal: bool) -> Result<Vec<String>, Refusal> {
        let label = |rehearsals| {
            let set = [(key.into(), value.into())].into();
            self.handle(Command::Label(Relabelling {
                force: false,
                node: name(node),
                set,
                unset: Vec::new(),
                allow_removal,
                rehearsals,
            }))
        };
        rehearsed(label).map(|consequences| consequences.lines)
    }

    pub fn enrol(&mut self, node: &str, labels: &[(&str, &str)]) {
        self.enrol_with_token(node, node, labels);
    }

    /// The token is made first, and has these labels.
    pub fn enrol_with_token(&mut self, node: &str, digest: &str, labels: &[(&str, &str)]) {
        let labels = labels.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
        let token =
            TokenRecord { digest: digest.into(), labels, uses: None, used: 0, expires_at: i64::MAX, revoked: false };
        self.handle(Command::AddToken(token)).unwrap();
        let applicant = Applicant { name: name(node), token: digest.into(), key: node.into(), facts: facts() };
        self.handle(Command::Enrol(Box::new(applicant))).unwrap();
        self.connect(node, Vec::new());
    }

    pub fn connect(&mut self, node: &str, held: Vec<AttemptId>) {
        self.inboxes.remove(node);
        self.say_hello(node, Hello { facts: facts(), held, ..Hello::default() }).unwrap();
    }

    pub fn say_hello(&mut self, node: &str, hello: Hello) -> Result<Consequences, Refusal> {
        self.handle(Command::Connect { node: name(node), key: node.into(), hello: Box::new(hello) })
    }

    pub fn disconnect(&mut self, node: &str) {
        self.handle(Command::Disconnect { node: name(node), silent: Duration::ZERO }).unwrap();
        self.inboxes.remove(node);
    }

    /// The time of day moves by `wall` milliseconds, whatever time has passed.
    pub fn move_clocks(&mut self, steady: Duration, wall: i64) {
        self.now = Now { wall: self.now.wall + wall, steady: self.now.steady + steady };
        self.handle(Command::SetTime).unwrap();
    }

    pub fn pass(&mut self, time: Duration) {
        self.move_clocks(time, time.as_millis() as i64);
        self.handle(Command::Tick).unwrap();
    }

    pub fn request(&mut self) -> RunRequest {
        self.runs += 1;
        RunRequest::new([0, 0, 0, 0, 0, self.runs].into(), "admin".into())
    }

    pub fn try_deploy(&mut self, request: RunRequest, rest: &str) -> Result<RunId, Refusal> {
        let id = request.id.clone();
        self.start_run(request, deployment("s", &revision(rest), true)).map(|_| id)
    }

    pub fn deploy(&mut self, rest: &str) -> RunId {
        let request = self.request();
        self.try_deploy(request, rest).unwrap()
    }

    /// A further stack. Model nodes tell steps apart by name alone, so its steps need names of their own.
    pub fn deploy_as(&mut self, stack: &str, rest: &str) -> RunId {
        let request = self.request();
        let id = request.id.clone();
        self.start_run(request, deployment(stack, &revision(rest), true)).unwrap();
        id
    }

    pub fn say(&mut self, node: &str, message: FromNode) {
        self.handle(Command::Receive { node: name(node), message }).unwrap();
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
        let mut runs = self.stored.iter().rev().filter_map(|record| {
            if let Record::Run(run) | Record::RunAmended(run) = record { Some(run) } else { None }
        });
        runs.find(|run| run.id == *id).unwrap()
    }

    /// The messages of the events of a kind.
    pub fn events(&self, kind: &str) -> Vec<&str> {
        let events =
            self.stored.iter().filter_map(|record| if let Record::Event(event) = record { Some(event) } else { None });
        events.filter(|event| event.kind.to_string() == kind).map(|event| event.message.as_str()).collect()
    }

    /// Each run that has ended, as its cause and its verdict.
    pub fn history(&self) -> Vec<String> {
        let ended = |record: &Record| match record {
            Record::Event(event) if event.kind == EventKind::RunEnded => {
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
        let snapshot = Snapshot { salt: self.starts.to_string(), ..self.snapshot() };
        self.starts += 1;
        self.inboxes.clear();
        self.held_renders.iter_mut().for_each(VecDeque::clear);
        let (scheduler, effects) = Scheduler::restore(snapshot, self.now);
        self.scheduler = scheduler;
        self.carry_out(effects);
    }

    /// What a store would have.
    pub fn snapshot(&self) -> Snapshot {
        let mut nodes = BTreeMap::new();
        let mut stacks = BTreeMap::new();
        let mut members = BTreeMap::new();
        let mut conditions = BTreeMap::new();
        let mut placements = BTreeMap::new();
        let mut revisions = BTreeMap::new();
        let mut runs = BTreeMap::new();
        let mut open = BTreeMap::new();
        let mut feeds = BTreeMap::new();
        let mut documents = BTreeMap::new();
        for record in self.stored.clone() {
            match record {
                Record::Node(node) => put(&mut nodes, node.name.clone(), Some(node)),
                Record::NodeRemoved(name) => {
                    nodes.remove(&name);
                    open.retain(|key: &AttemptKey, _| key.node != name);
                }
                Record::Stack(stack) => put(&mut stacks, stack.name.clone(), Some(stack)),
                Record::Member(stack, node, member) => put(&mut members, (stack, node), member),
                Record::Condition(stack, node, condition) => {
                    let stored = condition.map(|condition| Condition { seen_since: None, ..condition });
                    put(&mut conditions, (stack, node), stored)
                }
                Record::Placement { stack, node, step, placement } => {
                    put(&mut placements, (stack, node, step), placement)
                }
                Record::Revision { stack, number, revision } => put(&mut revisions, (stack, number), revision),
                Record::Run(run) | Record::RunAmended(run) => put(&mut runs, run.sequence, Some(run)),
                Record::Attempt { key, step_name, has_secret_outputs } => {
                    put(&mut open, key, Some(stoker_scheduler::records::OpenAttempt { step_name, has_secret_outputs }))
                }
                Record::Ended { key, .. } => put(&mut open, key, None),
                Record::Feed(name, feed) => put(&mut feeds, name, feed),
                Record::Document(digest, document) => put(&mut documents, digest, document),
                Record::Event(_) | Record::Token(_) | Record::TokenDropped(_) | Record::Task { .. } => {}
            }
        }
        let unfinished = runs.values().filter(|run| run.ended_at.is_none()).map(|run| {
            let tasks = self.tasks(&run.id).into_iter().map(|((step, node), task)| (step, node, task)).collect();
            UnfinishedRun { record: run.clone(), tasks }
        });
        let reread =
            |document: Arc<Document>| serde_json::from_value(serde_json::to_value(&*document).unwrap()).unwrap();
        Snapshot {
            runs: unfinished.collect(),
            nodes: nodes.into_values().collect(),
            stacks: stacks.into_values().collect(),
            members: members.into_iter().map(|((stack, node), member)| (stack, node, member)).collect(),
            conditions: conditions.into_iter().map(|((stack, node), condition)| (stack, node, condition)).collect(),
            placements: placements.into_iter().map(|((stack, node, step), it)| (stack, node, step, it)).collect(),
            plans: revisions.into_iter().map(|((stack, number), it)| (stack, number, plan_of(&it))).collect(),
            open_attempts: open.into_iter().collect(),
            feeds: feeds.into_values().collect(),
            documents: documents.into_values().map(reread).collect(),
            last_sequence: runs.into_keys().max().unwrap_or(0),
            ..Snapshot::default()
        }
    }
}
