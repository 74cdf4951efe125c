//! What a stack costs on 1,000 and on 10,000 simulated agents.

use std::process::Command;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use lab::command::{self, until};

use crate::measure::{median, row, seconds, time, timed};
use crate::servers::Servers;
use crate::simulated::{Agents, await_count};

/// Four steps, each of which waits for the one before on all nodes, and reads a group of three.
pub fn stack(name: &str, work: impl Fn(usize) -> String) -> String {
    let step = |number: usize| {
        let needs = if number > 1 { format!("s{}", number - 1) } else { String::new() };
        format!("  s{number}: {{nodes: all, needs: [{needs}], {}}}\n", work(number))
    };
    let groups = "{all: {select: {}}, masters: {select: {}, count: 3}}";
    format!(
        "name: {name}\nparams: {{version: {{}}}}\ngroups: {groups}\nsteps:\n{}",
        String::from_iter((1..=4).map(step))
    )
}

const ENVIRONMENT: &str =
    "env: {MASTERS: \"{{ groups.masters | join(',', attribute='address') }}\", VERSION: '{{ params.version }}'}";

pub fn script(_: usize) -> String {
    format!("{ENVIRONMENT}, run: 'true'")
}

fn service(number: usize) -> String {
    format!("services: {{s{number}: {{exec: [/bin/sleep, infinity], {ENVIRONMENT}}}}}")
}

pub fn run(count: u32, mut servers: Servers) -> anyhow::Result<()> {
    let agents = Agents::none()?;
    let alone = servers.memory("VmRSS")?;
    enrol(count, &agents, &servers)?;
    let each = |field| anyhow::Ok((servers.memory(field)? - alone) / f64::from(count));
    row("  the controller's memory for each", format_args!("{:.1} KiB", each("VmRSS")?));

    let tasks = count as usize * 4;
    deploy("four scripts with barriers", &stack("fleet", script), tasks, &agents, &servers)?;
    ask(&servers)?;
    let memory = format!("{:.1} KiB, at its peak {:.1} KiB", each("VmRSS")?, each("VmHWM")?);
    row("  the controller's memory for each, after those", memory);
    kill_in_mid_run(count as usize, &agents, &mut servers)?;
    add_newcomer(count, &agents, &servers)?;
    servers.run("destroy fleet --yes")?;
    deploy("four services, through the rollout gate", &stack("services", service), tasks + 4, &agents, &servers)
}

/// While a deploy waits for one node more than will come.
fn enrol(count: u32, agents: &Agents, servers: &Servers) -> anyhow::Result<()> {
    let group = format!("{{select: {{}}, count: {}}}", count + 1);
    let stack = format!("name: waiting\ngroups: {{all: {group}}}\nsteps: {{s: {{nodes: all, run: 'true'}}}}");
    servers.write("waiting.yaml", &stack)?;
    servers.run("deploy waiting.yaml --detach")?;
    let invitation = servers.invite("")?;
    let time = timed(|| agents.add(invitation, 0..count))?;
    row(&format!("{count} simulated agents enrol while a deploy waits"), seconds(time));
    let lacks_one = format!("lacks 1 of its {}", count + 1);
    until("the deploy to count them", || servers.run("status waiting").ok().filter(|it| it.contains(&lacks_one)))?;
    // It exits as the cancelled run does.
    servers.controller("cancel waiting").output()?;
    servers.run("destroy waiting --yes").map(drop)
}

fn deploy(what: &str, stack: &str, tasks: usize, agents: &Agents, servers: &Servers) -> anyhow::Result<()> {
    servers.write("stack.yaml", stack)?;
    let mut version = 0;
    let deploy = |version: usize, says: &str| {
        time(&mut servers.controller(&format!("deploy . -p version={version}")), &format!("{tasks} {says}"))
    };
    let first = deploy(version, "changed")?;
    let changed = median(3, || {
        version += 1;
        agents.counts.probed.store(0, Relaxed);
        deploy(version, "changed")
    })?;
    let probes = agents.counts.probed.load(Relaxed);
    let unchanged = median(3, || deploy(version, "unchanged"))?;
    let [first, changed, unchanged] = [first, changed, unchanged].map(seconds);
    row(
        &format!("  {what}"),
        format_args!("first {first}, an update {changed} with {probes} probes, unchanged {unchanged}"),
    );
    Ok(())
}

fn ask(servers: &Servers) -> anyhow::Result<()> {
    let commands = [
        ("status fleet", "healthy"),
        ("nodes", "online"),
        ("plan . -p version=4", "no changes"),
        ("logs fleet --node simulated-7", ""),
        ("backup fleet.backup --unencrypted", ""),
    ];
    for (arguments, says) in commands {
        let once = || {
            stoker_io::durable::found(std::fs::remove_file(servers.folder.path().join("fleet.backup")))?;
            time(&mut servers.controller(arguments), says)
        };
        row(&format!("  `{arguments}`"), seconds(median(1, once)?));
    }
    let history = servers.run("history fleet")?;
    let run = history.lines().last().and_then(|line| line.split(' ').next()).unwrap_or_default();
    let [of_run, of_nodes] = pages(servers, [&format!("runs/{run}"), "nodes"])?.map(seconds);
    row("  the web page's answers for a run and for the nodes", format_args!("{of_run} and {of_nodes}"));
    Ok(())
}

fn pages(servers: &Servers, paths: [&str; 2]) -> anyhow::Result<[Duration; 2]> {
    let curl = || {
        let mut curl = Command::new("curl");
        curl.args(["-fsS", "--noproxy", "*"]);
        curl
    };
    let link = servers.run("web")?;
    let (site, code) = link.trim().split_once("#/sign-in/").context("that is no link")?;
    let pass = command::output(curl().args(["--data-raw", code, &format!("{site}sign-in")]))?;
    let header = format!("authorization: Bearer {}", pass.split('"').nth(3).unwrap_or_default());
    let ask = |path| time(curl().args(["-H", &header, &format!("{site}api/{path}")]), "simulated-");
    Ok([median(3, || ask(paths[0]))?, median(3, || ask(paths[1]))?])
}

fn kill_in_mid_run(count: usize, agents: &Agents, servers: &mut Servers) -> anyhow::Result<()> {
    let counts = &agents.counts;
    counts.applied.store(0, Relaxed);
    servers.run("deploy . -p version=last --detach")?;
    await_count(&counts.applied, count * 3 / 2)?;
    servers.kill(0)?;
    let killed = Instant::now();
    until("the agents to notice", || (counts.connected.load(Relaxed) == 0).then_some(()))?;
    if servers.are_several() {
        until("the takeover", || servers.run("controllers").ok())?;
        row("  the other controller takes over from a killed one", seconds(killed.elapsed()));
    } else {
        servers.serve(0)?;
    }
    await_count(&counts.connected, count)?;
    let back = killed.elapsed();
    time(&mut servers.controller("status fleet --wait"), &format!("{} changed", count * 4))?;
    let done = counts.applied.load(Relaxed);
    let repeated = counts.repeated.load(Relaxed);
    ensure!(done == count * 4 && repeated == 0, "{done} tasks were carried out, {repeated} of them twice");
    row("  after a kill in mid-run", format_args!("all back in {}; no task lost or repeated", seconds(back)));
    Ok(())
}

/// The time is from the first inspection to the end of the run.
fn add_newcomer(number: u32, agents: &Agents, servers: &Servers) -> anyhow::Result<()> {
    let counts = &agents.counts;
    counts.inspected.store(0, Relaxed);
    let before = servers.processor_time()?;
    agents.add(servers.invite("")?, number..number + 1)?;
    await_count(&counts.inspected, 1)?;
    let time = time(&mut servers.controller("status fleet --wait"), "4 changed")?;
    let inspected = counts.inspected.load(Relaxed);
    let work = seconds(servers.processor_time()? - before);
    row("  one newcomer", format_args!("{}, with {inspected} inspections and {work} of processor time", seconds(time)));
    Ok(())
}
