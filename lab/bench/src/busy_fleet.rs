//! A controller that has been in use for long: 10,000 simulated agents, hundreds of stacks, and a long history.

use std::time::Duration;

use crate::fleet;
use crate::measure::{median, row, seconds, time};
use crate::servers::Servers;
use crate::simulated::Agents;

const STACKS: u32 = 200;
const NODES_IN_A_STACK: u32 = 50;
const RUNS: usize = 1000;
const IDLE: Duration = Duration::from_secs(60);

fn enrol(servers: &Servers) -> anyhow::Result<Agents> {
    let agents = Agents::none()?;
    for team in 0..STACKS {
        let numbers = team * NODES_IN_A_STACK..(team + 1) * NODES_IN_A_STACK;
        agents.add(servers.invite(&format!(" --label team={team}"))?, numbers)?;
    }
    Ok(agents)
}

/// Each node is in a stack with 49 others, has been in a destroyed one, and is in one with all nodes.
pub fn idle(servers: Servers) -> anyhow::Result<()> {
    let _agents = enrol(&servers)?;
    let group = "{select: {team: '{{ params.team }}'}}";
    let step = "{nodes: all, services: {app: {exec: [/bin/sleep, infinity]}}}";
    servers.write("team.yaml", &format!("params: {{team: {{}}}}\ngroups: {{all: {group}}}\nsteps: {{app: {step}}}"))?;
    for team in 0..STACKS {
        let deploy = |name: &str| {
            let arguments = format!("deploy team.yaml --name {name}{team} -p team={team}");
            time(&mut servers.controller(&arguments), &format!("{NODES_IN_A_STACK} changed"))
        };
        deploy("old")?;
        servers.run(&format!("destroy old{team} --yes"))?;
        deploy("team")?;
    }
    servers.write("stack.yaml", &fleet::stack("fleet", fleet::script))?;
    time(&mut servers.controller("deploy . -p version=1"), "40000 changed")?;

    // The controller tidies up in the minute after a run.
    std::thread::sleep(IDLE);
    let before = servers.processor_time()?;
    std::thread::sleep(IDLE);
    let share = (servers.processor_time()? - before).div_duration_f64(IDLE) * 100.0;
    row(
        "10000 simulated agents, 201 stacks and 200 destroyed ones",
        format_args!("idle {share:.1}% of a core, {:.0} MiB", servers.memory("VmRSS")? / 1024.0),
    );
    Ok(())
}

/// Every run has all nodes as members. Only three get a task, so that 1,000 runs take minutes and not hours.
pub fn history(servers: Servers) -> anyhow::Result<()> {
    let _agents = enrol(&servers)?;
    let groups = "{all: {select: {}}, masters: {select: {}, count: 3}}";
    let step = "{nodes: masters, run: 'true', env: {COUNT: '{{ groups.all | length }}'}}";
    servers.write("stack.yaml", &format!("name: old\ngroups: {groups}\nsteps: {{count: {step}}}"))?;
    for _ in 0..RUNS {
        servers.run("deploy .")?;
    }
    let before = servers.memory("VmRSS")?;
    let history = median(5, || time(&mut servers.controller("history old"), "succeeded"))?;
    let growth = (servers.memory("VmRSS")? - before) / 1024.0;
    anyhow::ensure!(servers.run("history old")?.matches("succeeded").count() == RUNS, "the history lacks runs");
    row(
        &format!("`history` after {RUNS} runs with 10000 simulated members"),
        format_args!("{}; the controller's memory grew by {growth:.1} MiB", seconds(history)),
    );
    Ok(())
}
