//! `cargo lab chaos`: two operators deploy their stacks to the same nodes over and over, while faults strike and
//! clients use the balancer. Every run is held against what the nodes' scripts have noted.
//!
//! The seed picks the faults and the deployments; how they interleave is up to the machine.

mod audit;
mod faults;
mod load;
mod maintenance;
mod operator;

use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::Child;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, ScopedJoinHandle};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, anyhow};
use fastrand::Rng;
use parking_lot::{Mutex, RwLock};

use self::operator::{Operator, Stack};
use crate::cluster::Cluster;
use crate::command::{self, until};
use crate::machine::Machine;

/// One more node is the balancer.
const WEB_NODES: usize = 3;

const FILES: [(&str, &str); 4] = [
    ("shop.yaml", include_str!("stacks/shop.yaml")),
    ("base.yaml", include_str!("stacks/base.yaml")),
    ("note.sh", include_str!("stacks/note.sh")),
    ("server.py", include_str!("stacks/server.py")),
];

/// What the operators and the faults share.
struct Arena {
    cluster: Cluster,
    /// The operators' commands that are running, by stack.
    clients: Mutex<BTreeMap<Stack, Child>>,
    /// When each machine was rebooted or lost its power.
    downs: Mutex<Vec<(String, SystemTime)>>,
    /// When a node lacked its power or its network, so that requests could fail.
    outages: Mutex<Vec<Range<Instant>>>,
    /// How often the controller has been restored. A deployment holds the lock for reading.
    restores: RwLock<usize>,
    /// No more faults will come.
    calm: AtomicBool,
}

impl Arena {
    fn web_nodes(&self) -> &[Machine] {
        &self.cluster.nodes[..WEB_NODES]
    }

    fn balancer(&self) -> &Machine {
        &self.cluster.nodes[WEB_NODES]
    }

    /// The operators' working folder.
    fn folder(&self) -> PathBuf {
        self.cluster.site.folder().join("operator")
    }

    fn is_calm(&self) -> bool {
        self.calm.load(Ordering::Relaxed)
    }

    /// Repeats a `controller` command until it succeeds.
    fn ask(&self, arguments: &str) -> anyhow::Result<String> {
        let mut failure = String::new();
        let answer = until(arguments, || {
            let answer = command::output(self.cluster.operator().args(arguments.split(' ')).current_dir(self.folder()));
            answer.map_err(|error| failure = error.to_string()).ok()
        });
        answer.context(failure)
    }
}

type Counts = BTreeMap<String, usize>;

fn list<'a>(all: impl IntoIterator<Item = &'a Counts>) -> String {
    let mut sums = Counts::new();
    for (what, count) in all.into_iter().flatten() {
        *sums.entry(what.clone()).or_default() += count;
    }
    sums.iter().map(|(what, count)| format!("{count} {what}")).collect::<Vec<_>>().join(", ")
}

fn join<T>(thread: ScopedJoinHandle<anyhow::Result<T>>) -> anyhow::Result<T> {
    thread.join().unwrap_or_else(|_| Err(anyhow!("a thread has panicked")))
}

/// Gives what happened, or the first breach of the promise.
pub fn run(name: &str, seed: u64, faults: usize, postgres: bool, programs: &Path) -> anyhow::Result<String> {
    let mut cluster = Cluster::boot(name, WEB_NODES as u8 + 1, programs)?;
    let started = Instant::now();
    if postgres {
        cluster.share()?;
    }
    cluster.enrol(&cluster.nodes[..WEB_NODES], &["role=web"])?;
    cluster.enrol(&cluster.nodes[WEB_NODES..], &["role=front"])?;
    let arena = Arena {
        cluster,
        clients: Mutex::default(),
        downs: Mutex::default(),
        outages: Mutex::default(),
        restores: RwLock::default(),
        calm: AtomicBool::default(),
    };
    fs::create_dir(arena.folder())?;
    FILES.iter().try_for_each(|(name, content)| fs::write(arena.folder().join(name), content))?;
    let report = play(&arena, Rng::with_seed(seed), faults).with_context(|| format!("seed {seed}"))?;
    let took = humantime::format_duration(Duration::from_secs(started.elapsed().as_secs()));
    Ok(format!("seed {seed}, {took}\n{report}"))
}

fn play(arena: &Arena, mut rng: Rng, faults: usize) -> anyhow::Result<String> {
    let mut operators = [Stack::Shop, Stack::Base].map(|stack| Operator::new(arena, stack, rng.fork()));
    operators.iter_mut().try_for_each(Operator::deploy_in_calm)?;
    let (struck, requests) = thread::scope(|scope| {
        let deploying = operators.each_mut().map(|operator| scope.spawn(|| operator.deploy_until_calm()));
        let requesting = scope.spawn(|| load::request_until_calm(arena));
        let struck = faults::strike(arena, rng, faults, || deploying.iter().any(ScopedJoinHandle::is_finished));
        arena.calm.store(true, Ordering::Relaxed);
        let deployed = deploying.map(join).into_iter().collect::<anyhow::Result<()>>();
        let requests = join(requesting);
        anyhow::Ok((deployed.and(struck)?, requests?))
    })?;
    operators.iter_mut().try_for_each(Operator::deploy_in_calm)?;

    let audits = operators.map(|operator| operator.audit);
    Ok(format!(
        "faults: {}\nruns: {}\ntasks: {}\nrestores: {}\nrequests: {}\n{} scripts ran, none twice; every result was true",
        list([&struck]),
        list(audits.iter().map(|audit| &audit.runs)),
        list(audits.iter().map(|audit| &audit.tasks)),
        arena.restores.read(),
        load::judge(&requests, &arena.outages.lock())?,
        audits.iter().map(|audit| audit.scripts).max().unwrap_or_default(),
    ))
}
