//! How many round trips to a node a deploy takes: its time over a slow link, less its time without the delay.

use std::fs;
use std::time::Duration;

use lab::cluster::Cluster;

use crate::measure::{median, operate, row, seconds};
use crate::slow_link::{ROUND_TRIP, SlowLink};

const STEPS: usize = 40;
const ROUNDS: usize = 5;

/// The cluster's nodes have not enrolled yet.
pub fn run(cluster: &Cluster) -> anyhow::Result<()> {
    let link = SlowLink::insert(cluster)?;
    cluster.enrol(&cluster.nodes, &[])?;
    let step =
        |step| format!("  s{step}: {{nodes: all, files: {{/srv/far/{step}: {{content: '{{{{ params.word }}}}'}}}}}}\n");
    let head = "name: far\nparams: {word: {}}\ngroups: {all: {select: {}}}\nsteps:\n";
    fs::write(cluster.site.folder().join("stack.yaml"), head.to_owned() + &String::from_iter((0..STEPS).map(step)))?;

    let deploy = |word: &str, state: &str| {
        let time = operate(cluster, &format!("deploy . -p word={word}"), &format!("{STEPS} {state}"))?;
        cluster.nodes[0].sh(&format!("test $(grep -lx {word} /srv/far/* | wc -l) = {STEPS}")).map(|_| time)
    };
    let measure = |what: &str, deploy: &dyn Fn() -> anyhow::Result<Duration>| {
        let [near, far] = [false, true].map(|is_slow| {
            link.set_slow(is_slow);
            median(ROUNDS, deploy)
        });
        let [near, far] = [near?, far?];
        let trips = far.saturating_sub(near).div_duration_f64(ROUND_TRIP);
        let figures = format!("{}, and {} over 50 ms: {trips:.1} round trips", seconds(near), seconds(far));
        row(&format!("{STEPS} {what} steps"), figures);
        anyhow::Ok(())
    };
    deploy("same", "changed")?;
    measure("unchanged", &|| deploy("same", "unchanged"))?;
    measure("changed", &|| deploy(&format!("w{}", fastrand::u64(..)), "changed"))
}
