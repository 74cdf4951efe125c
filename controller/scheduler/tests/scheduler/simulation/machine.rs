//! A simulated machine. Its agent is the real worker and session on a paused clock, and its units are the real
//! journal's `carry_out` around a script that only says what it did.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use fastrand::Rng;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use stoker_agent::connection::Session;
use stoker_agent::worker::{Host, Worker};
use stoker_model::job::{Job, Work};
use stoker_model::protocol::{AttemptId, FromNode, LogChunk, Outcome, Report, ToNode};
use stoker_node::journal::{Disk, Ending, Log, Reboot};
use tokio::runtime::Runtime;
use tokio::sync::{mpsc, watch};

use super::disk::{Files, Flaw};
use super::fate::Fate;
use super::process::{Process, System};
use crate::{bench, model};

/// What really became of an attempt.
#[derive(Debug, Default)]
pub struct Truth {
    pub runs: usize,
    pub log: String,
    pub result: Option<Report>,
    /// Its unit stored the result and ended, with room on the disk all the while.
    pub stored: bool,
    /// It is in the middle of a step that was up.
    pub disrupting: Option<String>,
    /// It has begun to reboot the node or to restart the step `a`, which was up.
    pub takes_down_a: bool,
    /// It began while another attempt was settling.
    pub overlapped: bool,
    met_full_disk: bool,
    /// One of its units was cut short.
    pub log_torn: bool,
}

type Truths = Rc<RefCell<BTreeMap<AttemptId, Truth>>>;

pub struct Machine {
    system: Arc<Mutex<System>>,
    fate: Arc<Fate>,
    rng: Rng,
    pub boots: usize,
    agent: Option<Agent>,
    running: BTreeMap<AttemptId, (Process, LocalBoxFuture<'static, bool>)>,
    pub truths: Truths,
}

struct Agent {
    process: Process,
    worker: Arc<Worker<Process>>,
    stream: Option<(Session<Process>, mpsc::Receiver<FromNode>)>,
    runtime: Runtime,
}

impl Machine {
    pub fn new(fate: &Arc<Fate>, flaw: Option<Flaw>, rng: Rng) -> Self {
        let files = Files::new(flaw);
        let node = model::Node::default();
        let news = watch::Sender::new(());
        let system = System { files, node, units: BTreeMap::new(), news, power_cut: false, reboot_asked: false };
        let running = Default::default();
        let truths = Default::default();
        Self { system: Arc::new(Mutex::new(system)), fate: fate.clone(), rng, boots: 0, agent: None, running, truths }
    }

    pub fn system(&self) -> MutexGuard<'_, System> {
        self.system.lock().unwrap()
    }

    fn process(&self) -> Process {
        Process::new(&self.system, &self.fate, format!("boot-{}", self.boots))
    }

    pub fn is_dialling(&self) -> bool {
        self.agent.as_ref().is_none_or(|agent| agent.stream.is_none())
    }

    pub fn is_busy(&self) -> bool {
        let system = self.system();
        !system.units.is_empty() || system.reboot_asked
    }

    /// The attempts that the agent holds, each with its files.
    pub fn held(&self) -> Vec<String> {
        let held = self.agent.iter().flat_map(|agent| agent.worker.held().unwrap());
        held.map(|id| format!("{id}: {:?}", self.process().list(self.process().journal().entry(&id).folder())))
            .collect()
    }

    /// Starts the agent if it is not running, and has it open a stream.
    pub fn dial(&mut self) {
        let process = self.process();
        let agent = self.agent.get_or_insert_with(|| {
            let runtime =
                tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
            let worker = runtime.block_on(async { Worker::new(process.journal(), process.clone()) }).unwrap();
            Agent { process, worker, stream: None, runtime }
        });
        let (out, said) = mpsc::channel(1024);
        let facts = bench::facts_with(|facts| {
            facts.boot_id = agent.process.boot().into();
            facts.abilities = stoker_model::job::ABILITIES.map(Into::into).into();
        });
        agent.stream = Session::open(agent.worker.clone(), facts, out).ok().map(|session| (session, said));
    }

    pub fn hang_up(&mut self) {
        self.agent.iter_mut().for_each(|agent| agent.stream = None);
    }

    pub fn receive(&mut self, message: ToNode) {
        if let Some(Agent { stream: Some((session, _)), runtime, .. }) = &mut self.agent {
            let _inside = runtime.enter();
            session.receive(message);
        }
    }

    /// Lets the agent run for some time, and gives what it has sent. A crash shows here.
    pub fn run_agent(&mut self, time: Duration) -> Vec<FromNode> {
        let mut sent = Vec::new();
        if let Some(Agent { process, stream, runtime, .. }) = &mut self.agent {
            runtime.block_on(async { tokio::time::sleep(time).await });
            sent.extend(std::iter::from_fn(|| stream.as_mut()?.1.try_recv().ok()));
            // Tokio wakes the relays of two attempts in a random order.
            sent.sort_by_cached_key(|message| match message {
                FromNode::Log(LogChunk { attempt, .. })
                | FromNode::Waiting(attempt, _)
                | FromNode::Finished(attempt, _) => Some(attempt.clone()),
                _ => None,
            });
            sent.retain(|_| process.point().is_ok());
            if process.system().is_err() {
                self.agent = None;
            }
        }
        if self.system().power_cut {
            self.boot_again(false);
        }
        sent
    }

    /// Moves one unit on, or carries out a reboot that was asked for.
    pub fn work(&mut self) {
        let units = self.system().units.clone();
        let Some((id, unit)) = self.rng.choice(units) else { return self.boot_again(true) };
        let process = self.process();
        let truths = self.truths.clone();
        truths.borrow_mut().entry(id.clone()).or_default();
        let begin = || (process.clone(), apply(process, id.clone(), unit.resume, truths).boxed_local());
        let (process, applying) = self.running.entry(id.clone()).or_insert_with(begin);
        let ended = applying.now_or_never();
        let dead = process.system().is_err();
        let mut truths = self.truths.borrow_mut();
        let truth = truths.entry(id.clone()).or_default();
        truth.met_full_disk |= self.system().files.full;
        if dead || ended.is_some() {
            truth.stored |= !dead && ended == Some(true) && truth.result.is_some() && !truth.met_full_disk;
            truth.log_torn |= dead;
            truth.disrupting = None;
            self.running.remove(&id);
            self.system().units.remove(&id);
        }
        self.system().news.send_replace(());
    }

    fn boot_again(&mut self, orderly: bool) {
        self.agent = None;
        self.boots += 1;
        for id in std::mem::take(&mut self.running).into_keys() {
            self.truths.borrow_mut().entry(id).or_default().log_torn = true;
        }
        self.truths.borrow_mut().values_mut().for_each(|truth| truth.disrupting = None);
        let mut system = self.system.lock().unwrap();
        let some_written_back = self.rng.u8(..4) == 0;
        system.files.power_off(|| orderly || (some_written_back && self.rng.bool()));
        system.units.clear();
        system.power_cut = false;
        system.reboot_asked = false;
    }
}

/// A unit's whole life. Tells whether it ended well.
async fn apply(process: Process, id: AttemptId, resume: bool, truths: Truths) -> bool {
    let entry = process.journal().entry(&id);
    // This disk can lose both names of a result that is being settled. What follows a reboot may then be done again,
    // as it safely can, when the controller already has the result.
    let is_repeated = resume && truths.borrow().get(&id).is_some_and(|truth| truth.stored);
    let note = |change: &dyn Fn(&mut Truth)| {
        truths.borrow_mut().entry(id.clone()).and_modify(|truth| {
            if !is_repeated {
                change(truth)
            }
        });
    };
    let work = async |job: Job, mut log: Log| {
        let script = if let Work::Apply(step) = &job.work { step.script.run.as_str() } else { "" };
        if !resume {
            let is_a_up = process.system().unwrap().node.steps.get("a").is_some_and(|step| step.up);
            note(&|truth| truth.takes_down_a = is_a_up && (job.reboot || job.step == "a"));
            note(&|truth| truth.overlapped = job.turn.overlaps_settling);
            let was_up = process.system().unwrap().node.begin(&job);
            note(&|truth| (truth.runs, truth.disrupting) = (truth.runs + 1, was_up.then(|| job.step.clone())));
        }
        for line in [format!("{id} begins\n"), format!("{id} ends\n")] {
            note(&|truth| truth.log += &line);
            log.write(line.as_bytes());
            yield_once().await;
        }
        if !job.reboot && !job.settle.is_zero() {
            entry.mark_settling();
            for _ in 0..3 {
                yield_once().await;
            }
        }
        let Ok(mut system) = process.system() else { return (Ending::Result(Report::default()), log) };
        let outcome = match script {
            _ if system.units[&id].stopping => Outcome::Cancelled,
            _ if job.reboot && !resume => {
                return (Ending::Reboot(Reboot { boot: process.boot().into(), ..Reboot::default() }), log);
            }
            "flaky" if id.number == 1 => Outcome::Failed,
            _ => system.node.apply(&id.run.to_string(), &job),
        };
        let report = Report { outcome, tail: id.to_string(), ..Report::default() };
        note(&|truth| (truth.result, truth.disrupting) = (Some(report.clone()), None));
        (Ending::Result(report), log)
    };
    entry.carry_out(resume, work).await.is_ok()
}

async fn yield_once() {
    let mut yielded = false;
    std::future::poll_fn(|_| if std::mem::replace(&mut yielded, true) { ().into() } else { std::task::Poll::Pending })
        .await
}
