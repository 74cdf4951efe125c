//! Model nodes on the bench. Each has steps that are up or down, and does what an agent would, a message at a time.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use stoker_model::job::{Job, Recurrence, ServiceAction, Work};
use stoker_model::names::RunId;
use stoker_model::protocol::{
    AttemptId, Finding, FromNode, Health, HealthProbe, Outcome, Report, ScriptEnding, StepNote, ToNode, TrafficScript,
};
use stoker_model::step::Step;
use stoker_scheduler::preview::Outlook;
use stoker_scheduler::records::Verdict;
use stoker_scheduler::{RunGoal, RunRequest};

use crate::bench::{self, Bench};

#[derive(Default)]
pub struct Node {
    /// How many it has answered.
    pub probes: usize,
    /// The steps that it has been asked to inspect.
    pub inspected: Vec<String>,
    /// By what the node calls the step.
    pub steps: BTreeMap<String, Installed>,
    pub running: Option<(AttemptId, Job)>,
    /// The attempts of other runs, which wait for their turn.
    queued: VecDeque<(AttemptId, Job)>,
    finished: BTreeSet<AttemptId>,
    /// As a balancer: the members that it has out of traffic.
    pub drained: BTreeSet<String>,
    /// Its `traffic` scripts with this text fail.
    pub failing_script: &'static str,
    /// How long a step that is down may take to recover.
    pub grace: Duration,
    /// Every step fails on it.
    pub broken: bool,
    /// By stack, the latest of the jobs that it has carried out.
    pub generations: BTreeMap<String, i64>,
    pub undos: Vec<Undo>,
}

/// An `undo` script that has run.
#[derive(Debug)]
pub struct Undo {
    pub step: String,
    /// The run that undid the step, and the run that had brought it to the node.
    pub run: String,
    pub added_by: String,
}

pub struct Installed {
    /// `None` after a failure.
    pub applied: Option<Step>,
    established: bool,
    pub up: bool,
    stack: String,
    added_by: String,
}

impl Node {
    pub fn inspect(&self, job: &Job) -> Finding {
        let installed = self.steps.get(&job.step);
        let (established, up) = installed.map_or((false, false), |step| (step.established, step.up));
        match &job.work {
            _ if job.recurrence == Recurrence::OneOff => {
                Finding { runs_script: true, reboots: job.reboot, disrupts: job.reboot, ..Finding::default() }
            }
            Work::Services(action) => Finding {
                unchanged: *action == ServiceAction::Start && up,
                disrupts: up,
                established,
                ..Finding::default()
            },
            Work::Apply(step) => {
                let same = installed.is_some_and(|installed| installed.applied.as_ref() == Some(step))
                    && job.recurrence != Recurrence::Rerun;
                Finding {
                    unchanged: same && up,
                    only_drift: same,
                    disrupts: job.reboot || (up && !step.services.is_empty()),
                    established,
                    script_started: installed.is_some(),
                    outputs: if same { self.outputs(&job.step) } else { BTreeMap::new() },
                    reboots: job.reboot,
                    ..Finding::default()
                }
            }
            Work::Retire => Finding { unchanged: !up, ..Finding::default() },
            _ => Finding { unchanged: installed.is_none(), disrupts: up, established, ..Finding::default() },
        }
    }

    /// The variable `V` of a step, as it was last applied.
    pub fn value(&self, step: &str) -> Option<&str> {
        Some(self.steps.get(step)?.applied.as_ref()?.shell.env.get("V")?)
    }

    /// A step gives its variable `V` as the output `v`.
    fn outputs(&self, step: &str) -> BTreeMap<String, String> {
        self.value(step).map(|value| ("v".into(), value.into())).into_iter().collect()
    }

    pub fn health(&self, probe: &HealthProbe) -> Health {
        match self.steps.get(&probe.step).filter(|step| step.established) {
            None => Health::New,
            Some(step) if step.up => Health::Healthy,
            Some(_) => Health::Unhealthy { reason: "its service is down".into(), grace: self.grace },
        }
    }

    /// The scripts are called `drain` and `resume`.
    pub fn run_traffic_script(&mut self, script: &TrafficScript) -> ScriptEnding {
        let member = script.shell.env["STOKER_MEMBER_NAME"].clone();
        match script.text.as_str() {
            text if text == self.failing_script => {
                return ScriptEnding::Failed("the script exited with status 1".into());
            }
            "drain" => self.drained.insert(member),
            _ => self.drained.remove(&member),
        };
        ScriptEnding::Succeeded
    }

    /// Takes the step down, as an attempt does until it has succeeded. Tells whether it was up.
    pub fn begin(&mut self, job: &Job) -> bool {
        self.steps.get_mut(&job.step).is_some_and(|step| {
            step.applied = None;
            std::mem::take(&mut step.up)
        })
    }

    /// A step whose script says `bad` fails, and leaves its service down. One whose variable `V` is `invalid` fails, and
    /// leaves its service as it was. The script `stop NAME` stops that step's service.
    pub fn apply(&mut self, run: &str, job: &Job) -> Outcome {
        let generation = self.generations.entry(job.stack.clone()).or_default();
        *generation = job.generation.max(*generation);
        if job.recurrence == Recurrence::OneOff {
            let is_bad = job.work.step().is_some_and(|step| step.script.run.contains("bad"));
            return if is_bad || self.broken { Outcome::Failed } else { Outcome::Changed };
        }
        if let (Work::Services(action), Some(step)) = (&job.work, self.steps.get_mut(&job.step)) {
            step.up = *action != ServiceAction::Stop && !self.broken;
            return if self.broken { Outcome::Failed } else { Outcome::Changed };
        }
        let Work::Apply(step) = &job.work else {
            if self.broken {
                return Outcome::Failed;
            }
            self.begin(job);
            if !matches!(job.work, Work::Retire)
                && let Some(Installed { added_by, .. }) = self.steps.remove(&job.step)
                && !job.undo.is_empty()
            {
                self.undos.push(Undo { step: job.step.clone(), run: run.into(), added_by });
            }
            return Outcome::Changed;
        };
        if step.shell.env.get("V").is_some_and(|value| value == "invalid") {
            return Outcome::Failed;
        }
        let good = !step.script.run.contains("bad") && !self.broken;
        if let Some(other) = step.script.run.strip_prefix("stop ").and_then(|name| self.steps.get_mut(name)) {
            other.up = false;
        }
        let established = good || self.steps.get(&job.step).is_some_and(|step| step.established);
        let added_by = self.steps.get(&job.step).map_or(run, |step| &step.added_by).to_string();
        let applied = good.then(|| step.clone());
        self.steps
            .insert(job.step.clone(), Installed { applied, established, up: good, stack: job.stack.clone(), added_by });
        if good { Outcome::Changed } else { Outcome::Failed }
    }
}

pub struct Model {
    pub bench: Bench,
    pub nodes: BTreeMap<String, Node>,
    /// Each job that a node has carried out, as "NODE STEP", "NODE remove STEP" or "NODE stop STEP".
    pub done: Vec<String>,
}

impl Model {
    /// With the nodes `n1` and so on, each labelled `is` with its name.
    pub fn new(count: usize) -> Self {
        let nodes: BTreeMap<_, _> = (1..=count).map(|number| (format!("n{number}"), Node::default())).collect();
        let mut bench = Bench::new(&[]);
        nodes.keys().for_each(|node| bench.enrol(node, &[("is", node)]));
        Self { bench, nodes, done: Vec::new() }
    }

    pub fn enrol(&mut self, name: &str, labels: &[(&str, &str)]) -> &mut Node {
        self.bench.enrol(name, labels);
        self.nodes.entry(name.into()).or_default()
    }

    /// As `stoker-agent join` does with a new token.
    pub fn enrol_again(&mut self, name: &str, labels: &[(&str, &str)]) {
        let token = format!("token-{}", self.bench.stored.len());
        self.bench.enrol_with_token(name, &token, labels);
    }

    pub fn node(&mut self, name: &str) -> &mut Node {
        self.nodes.get_mut(name).unwrap()
    }

    pub fn reconnect(&mut self, name: &str) {
        let held = self.node(name).running.iter().map(|(attempt, _)| attempt.clone()).collect();
        self.bench.connect(name, held);
    }

    pub fn reconnect_all(&mut self) {
        for name in Vec::from_iter(self.nodes.keys().cloned()) {
            self.reconnect(&name);
        }
    }

    /// Has the node deal with its next message. Tells whether there was one.
    pub fn deliver(&mut self, name: &str) -> bool {
        let Some(message) = self.bench.take(name) else { return false };
        let node = self.node(name);
        let answer = match message {
            ToNode::Inspect(attempt, job) => {
                node.inspected.push(job.step.clone());
                FromNode::Finding(attempt, node.inspect(&job))
            }
            ToNode::Probe(probe) => {
                node.probes += 1;
                FromNode::Health(probe.id.clone(), node.health(&probe))
            }
            ToNode::TrafficScript(script) => FromNode::TrafficScriptEnded(script.id, node.run_traffic_script(&script)),
            ToNode::Start(attempt, job) => {
                let is_known = node.finished.contains(&attempt)
                    || node.running.iter().chain(&node.queued).any(|(known, _)| *known == attempt);
                match &node.running {
                    _ if is_known => {}
                    None => node.running = Some((attempt, *job)),
                    Some((_, other)) => {
                        assert!(other.stack != job.stack, "{name} has two attempts of one stack at once");
                        node.queued.push_back((attempt, *job));
                    }
                }
                return true;
            }
            ToNode::Cancel(attempt) if node.running.as_ref().is_none_or(|(running, _)| *running != attempt) => {
                node.queued.retain(|(queued, _)| *queued != attempt);
                self.bench.finish(name, attempt, Outcome::Cancelled);
                return true;
            }
            _ => return true,
        };
        self.bench.say(name, answer);
        true
    }

    /// Ends the node's attempt, if it has one.
    pub fn finish(&mut self, name: &str) -> bool {
        let node = self.node(name);
        let Some((attempt, job)) = node.running.take() else { return false };
        node.finished.insert(attempt.clone());
        node.running = node.queued.pop_front();
        let outcome = node.apply(&attempt.run.to_string(), &job);
        let outputs = match job.work.step().and_then(|step| step.shell.env.get("V")) {
            Some(value) if job.recurrence == Recurrence::OneOff => [("v".into(), value.clone())].into(),
            _ => node.outputs(&job.step),
        };
        let report = Report { outcome, outputs, ..Report::default() };
        let verb = match job.work {
            Work::Remove(_) => "remove ",
            Work::Retire | Work::Services(ServiceAction::Stop) => "stop ",
            Work::Services(ServiceAction::Start) => "start ",
            Work::Services(ServiceAction::Restart) => "restart ",
            _ => "",
        };
        self.done.push(format!("{name} {verb}{}", job.step));
        self.bench.report(name, attempt, report);
        true
    }

    /// Delivers messages until there are none, and gives the nodes that then have an attempt running.
    pub fn running(&mut self) -> Vec<String> {
        let names: Vec<_> = self.nodes.keys().cloned().collect();
        while names.iter().filter(|name| self.deliver(name)).count() > 0 {}
        names.into_iter().filter(|name| self.nodes[name].running.is_some()).collect()
    }

    /// Goes on until only time could bring more, and gives the jobs that were done in each wave.
    pub fn waves(&mut self) -> Vec<String> {
        let mut waves = Vec::new();
        loop {
            let running = self.running();
            let before = self.done.len();
            if running.iter().filter(|name| self.finish(name)).count() == 0 {
                return waves;
            }
            waves.push(self.done[before..].join(", "));
        }
    }

    /// As [`Self::waves`], after some time.
    pub fn waves_after(&mut self, time: Duration) -> Vec<String> {
        self.bench.pass(time);
        self.waves()
    }

    /// Has the node say which of its steps are down, if it is online.
    pub fn report(&mut self, name: &str) {
        let down = self.nodes[name].steps.iter().filter(|(_, step)| step.established && !step.up);
        let entries = down.map(|(step, installed)| StepNote {
            stack: installed.stack.clone(),
            step: step.clone(),
            what: "it is down".into(),
        });
        let troubles = FromNode::Troubles(entries.collect());
        if self.bench.scheduler.fleet().is_online(name) {
            self.bench.say(name, troubles);
        }
    }

    /// Has the node say that one of its steps has drifted, if it is online.
    pub fn report_drift(&mut self, name: &str, step: &str) {
        let entry = StepNote { stack: "s".into(), step: step.into(), what: "it is down".into() };
        if self.bench.scheduler.fleet().is_online(name) {
            self.bench.say(name, FromNode::Drift(vec![entry]));
        }
    }

    /// Lets the seconds pass one by one, while the nodes work and report. Gives the waves.
    pub fn live(&mut self, seconds: u32) -> Vec<String> {
        let names: Vec<_> = self.nodes.keys().cloned().collect();
        let second = |_| {
            names.iter().for_each(|name| self.report(name));
            self.waves_after(Duration::from_secs(1))
        };
        (0..seconds).flat_map(second).collect()
    }

    pub fn notices(&self, stack: &str) -> Vec<String> {
        self.bench.scheduler.notices_of(self.bench.scheduler.stack(stack).unwrap())
    }

    /// Starts an operator's run, with the request that `ask` makes of a plain one.
    pub fn start(&mut self, goal: RunGoal, ask: impl FnOnce(&mut RunRequest)) -> Result<RunId, String> {
        let mut request = self.bench.request();
        ask(&mut request);
        let id = request.id.clone();
        self.bench.start_run(request, goal).map(|_| id).map_err(|refusal| refusal.to_string())
    }

    /// As after a restart of the controller.
    pub fn crash(&mut self) {
        self.bench.crash();
        self.reconnect_all();
    }

    /// A group's members, as `name=index`.
    pub fn members(&self, group: &str) -> String {
        let mut membership = Vec::from_iter(self.bench.scheduler.stack("s").unwrap().members.group(group));
        membership.sort_by_key(|(_, index)| **index);
        membership.iter().map(|(node, index)| format!("{node}={index}")).collect::<Vec<_>>().join(" ")
    }

    /// The variable `V` of a step, as it was last applied on the node.
    pub fn value(&self, node: &str, step: &str) -> Option<&str> {
        self.nodes[node].value(step)
    }

    /// Each `undo` script that has run, as "NODE STEP".
    pub fn undos(&self) -> Vec<String> {
        let undos = self.nodes.iter().flat_map(|(name, node)| node.undos.iter().map(move |undo| (name, undo)));
        undos.map(|(name, undo)| format!("{name} {}", undo.step)).collect()
    }

    /// Deploys, and expects that to succeed.
    pub fn establish(&mut self, stack: &str) -> RunId {
        let run = self.bench.deploy(stack);
        self.waves();
        assert_eq!(self.bench.verdict(&run), Some(Verdict::Succeeded));
        run
    }

    /// As [`Self::establish`], for [`Bench::deploy_as`].
    pub fn establish_as(&mut self, name: &str, stack: &str) {
        let run = self.bench.deploy_as(name, stack);
        self.waves();
        assert_eq!(self.bench.verdict(&run), Some(Verdict::Succeeded));
    }

    pub fn set_up(&mut self, node: &str, step: &str, up: bool) {
        self.node(node).steps.get_mut(step).unwrap().up = up;
    }

    /// What the run's tasks wait for, without repeats.
    pub fn reasons(&self, run: &RunId) -> Vec<String> {
        let tasks =
            self.bench.status(run).tasks.into_iter().filter(|task| !task.is_queued && !task.record.state.is_over());
        Vec::from_iter(BTreeSet::from_iter(tasks.map(|task| task.message).filter(|message| !message.is_empty())))
    }

    /// Whether `controller plan` would find nothing to do.
    pub fn plan_is_empty(&mut self, stack: &str) -> bool {
        let request = self.bench.request();
        let plan = bench::plan_of(&bench::revision(stack));
        let preview = |rehearsals| {
            self.bench.scheduler.preview(
                &RunRequest { rehearsals, ..request.clone() },
                "s".parse().unwrap(),
                plan.clone(),
            )
        };
        let mut preview = bench::rehearsed(preview).unwrap();
        loop {
            while let Some(request) = preview.render_request() {
                preview.take_rendered(bench::render(request));
            }
            let Some(questions) = preview.questions() else { break };
            preview.take_answers(
                questions.into_iter().map(|(node, _, job)| (node.clone(), self.nodes[&*node].inspect(&job))).collect(),
            );
        }
        preview.entries.iter().all(|entry| matches!(entry.outlook, Outlook::Unchanged))
    }
}
