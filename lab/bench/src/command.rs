//! One command to 50,000 simulated agents. A process may open only so many files, so there are several controllers,
//! and the agents are in several copies of this program.

use std::io::{BufRead, BufReader, Read};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, ensure};

use crate::measure::{median, row, seconds, time, timed};
use crate::servers::Servers;
use crate::simulated::{Agents, Invitation};

pub const CONTROLLERS: usize = 4;
const PROCESSES: u32 = 5;
const AGENTS_IN_A_PROCESS: u32 = 10_000;

/// What a copy of this program is told.
#[derive(clap::Args)]
pub struct Simulation {
    token: String,
    operator_file: PathBuf,
    first: u32,
}

/// Prints a line when its agents are connected, and ends when its standard input is closed.
pub fn simulate(Simulation { token, operator_file, first }: Simulation) -> anyhow::Result<()> {
    let agents = Agents::none()?;
    agents.add(Invitation::new(&token, &operator_file)?, first..first + AGENTS_IN_A_PROCESS)?;
    println!("connected");
    std::io::stdin().read_to_end(&mut Vec::new())?;
    Ok(())
}

fn start_agents(first: u32, servers: &Servers) -> anyhow::Result<Child> {
    let mut copy = Command::new(std::env::current_exe()?);
    copy.args(["simulate", servers.run("token create")?.trim()]).arg(servers.operator_file()).arg(first.to_string());
    let mut process = copy.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let said = BufReader::new(process.stdout.take().context("it has no output")?).lines().next();
    ensure!(said.is_some(), "the simulated agents from {first} on have not connected");
    Ok(process)
}

pub fn run(servers: Servers) -> anyhow::Result<()> {
    let count = PROCESSES * AGENTS_IN_A_PROCESS;
    let mut processes = Vec::new();
    let enrolment = timed(|| {
        for process in 0..PROCESSES {
            processes.push(start_agents(process * AGENTS_IN_A_PROCESS, &servers)?);
        }
        Ok(())
    })?;
    row(&format!("{count} simulated agents enrol with {CONTROLLERS} controllers"), seconds(enrolment));

    let command = median(3, || time(&mut servers.controller("exec --all -- /bin/true"), ""))?;
    let results = servers.run("exec --all --json -- /bin/true")?.matches("\"exit_status\": 0").count();
    ensure!(results == count as usize, "only {results} nodes have run the command");
    row("  one command to all", seconds(command));
    row("  the controllers' memory", format_args!("{:.0} MiB", servers.memory("VmRSS")? / 1024.0));
    // `wait` closes their standard input.
    processes.iter_mut().try_for_each(|process| process.wait().map(drop)).context("cannot stop the agents")
}
