//! `cargo lab chaos`: an operator deploys over and over while faults strike, and every run is held against what the
//! nodes' scripts have noted. The seed picks the faults and the deployments; how they interleave is up to the machine.

mod audit;
mod faults;
mod operator;

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Child;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, anyhow};
use fastrand::Rng;
use parking_lot::Mutex;

use self::operator::Operator;
use crate::cluster::Cluster;

const NODES: u8 = 3;

/// What the operator and the faults share.
struct Arena {
    cluster: Cluster,
    /// The operator's command, while one runs.
    client: Mutex<Option<Child>>,
    /// When each machine was rebooted or lost its power.
    downs: Mutex<Vec<(String, SystemTime)>>,
    /// No more faults will come.
    calm: AtomicBool,
}

type Counts = BTreeMap<String, usize>;

/// Gives what happened, or the first breach of the promise.
pub fn run(name: &str, seed: u64, faults: usize, postgres: bool, programs: &Path) -> anyhow::Result<String> {
    let mut cluster = Cluster::boot(name, NODES, programs)?;
    let started = Instant::now();
    if postgres {
        cluster.share()?;
    }
    cluster.enrol(&cluster.nodes, &[])?;
    let client = Default::default();
    let downs = Default::default();
    let calm = Default::default();
    let arena = Arena { cluster, client, downs, calm };
    let mut rng = Rng::with_seed(seed);
    let mut operator = Operator::new(&arena, rng.fork())?;
    operator.deploy_in_calm()?;

    let (struck, deployed) = std::thread::scope(|scope| {
        let deploying = scope.spawn(|| operator.deploy_until_calm());
        let struck = faults::strike(&arena, rng, faults, || deploying.is_finished());
        arena.calm.store(true, Ordering::Relaxed);
        (struck, deploying.join().unwrap_or_else(|_| Err(anyhow!("the operator panicked"))))
    });
    let struck = deployed.and(struck).and_then(|struck| operator.deploy_in_calm().map(|()| struck));
    let struck = struck.with_context(|| format!("seed {seed}"))?;

    let list =
        |counts: &Counts| counts.iter().map(|(what, count)| format!("{count} {what}")).collect::<Vec<_>>().join(", ");
    let took = humantime::format_duration(Duration::from_secs(started.elapsed().as_secs()));
    let audit = operator.audit;
    Ok(format!(
        "seed {seed}, {took}\nfaults: {}\nruns: {}\ntasks: {}\n{} scripts ran, none twice; every result was true",
        list(&struck),
        list(&audit.runs),
        list(&audit.tasks),
        audit.scripts
    ))
}
