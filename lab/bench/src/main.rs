//! `cargo lab bench`. Each part checks that the work was done, and prints its figures.

mod base_layer;
mod busy_fleet;
mod command;
mod fleet;
mod idle;
mod job;
mod latency;
mod measure;
mod patches;
mod peers;
mod servers;
mod simulated;
mod size;
mod slow_link;
mod transfer;
mod tree;

use std::path::Path;

use anyhow::Context;
use clap::Parser;
use lab::cluster::Cluster;
use lab::{host, image};

use self::peers::Peers;
use self::servers::with_servers;
use self::slow_link::SlowLink;

/// Measure the release build: on ten nodes, and with thousands of simulated agents.
#[derive(Parser)]
#[command(
    name = "cargo lab bench",
    bin_name = "cargo lab bench",
    args_conflicts_with_subcommands = true,
    disable_help_subcommand = true
)]
struct Arguments {
    /// The parts to run [default: all]
    parts: Vec<Part>,
    /// Also time Salt, Ansible and pyinfra, which come from PyPI
    #[arg(long)]
    peers: bool,
    /// Give the simulated agents two controllers on PostgreSQL
    #[arg(long)]
    postgres: bool,
    #[command(subcommand)]
    internal: Option<Internal>,
}

#[derive(clap::Subcommand)]
enum Internal {
    #[command(hide = true)]
    Simulate(command::Simulation),
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    /// Four steps on ten nodes, beside a shell that does the same
    Job,
    /// An agent's memory and processor time
    Idle,
    /// 1,000 and 10,000 simulated agents
    Fleet,
    /// An idle controller with 10,000 simulated agents and 400 stacks
    Stacks,
    /// `history` after 1,000 runs with 10,000 simulated members
    History,
    /// One command to 50,000 simulated agents, on PostgreSQL
    Command,
    /// Large stacks and a long history
    Size,
    /// 500 MB to ten nodes, and to one over a slow link, beside curl
    Transfer,
    /// The bytes that an update of a large file takes, beside rsync
    Patches,
    /// 60 resources on ten nodes over a slow link, always beside the peers
    BaseLayer,
    /// 40 steps over a link with a round trip of 50 ms
    Latency,
    /// A folder of 4,000 small files, beside tar
    Tree,
}

fn main() -> anyhow::Result<()> {
    let Arguments { parts, peers, postgres, internal } = Arguments::parse();
    if let Some(Internal::Simulate(simulation)) = internal {
        return command::simulate(simulation);
    }
    let on_postgres = postgres.then_some(2);
    let own = std::env::current_exe()?;
    let programs = own.parent().context("this program is in no folder")?;
    let all = <Part as clap::ValueEnum>::value_variants();
    for part in if parts.is_empty() { all } else { &parts } {
        match part {
            Part::Job if peers => {
                host::install_packages(host::FOR_PEERS)?;
                let image = image::with_peers()?;
                let cluster = enrolled(&image, 10, programs)?;
                job::run(&cluster)?;
                job::run_peers(&cluster, &Peers::new(&cluster, &image, None)?)?
            }
            Part::BaseLayer => {
                host::install_packages(host::FOR_PEERS)?;
                let image = image::with_peers()?;
                let cluster = booted(&image, 10, programs)?;
                let link = SlowLink::insert(&cluster)?;
                cluster.enrol(&cluster.nodes, &[])?;
                base_layer::run(&cluster, &link, &Peers::new(&cluster, &image, Some(&link))?)?
            }
            Part::Patches => patches::run(&booted(&image::ensure()?, 1, programs)?)?,
            Part::Job => job::run(&enrolled(&image::ensure()?, 10, programs)?)?,
            Part::Idle => idle::run(|| enrolled(&image::ensure()?, 1, programs))?,
            Part::Latency => latency::run(&booted(&image::ensure()?, 1, programs)?)?,
            Part::Tree => tree::run(&enrolled(&image::ensure()?, 1, programs)?)?,
            Part::Fleet => {
                for count in [1_000, 10_000] {
                    with_servers(on_postgres, programs, |servers| fleet::run(count, servers))?
                }
            }
            Part::Stacks => with_servers(on_postgres, programs, busy_fleet::idle)?,
            Part::History => with_servers(on_postgres, programs, busy_fleet::history)?,
            Part::Command => with_servers(Some(command::CONTROLLERS), programs, command::run)?,
            Part::Size => size::run(|| enrolled(&image::ensure()?, 1, programs))?,
            Part::Transfer => {
                transfer::run(&enrolled(&image::ensure()?, 10, programs)?)?;
                transfer::over_slow_link(&booted(&image::ensure()?, 1, programs)?)?
            }
        }
    }
    Ok(())
}

fn booted(image: &Path, nodes: u8, programs: &Path) -> anyhow::Result<Cluster> {
    Cluster::boot_from(image, &format!("bench-{}-{:x}", std::process::id(), fastrand::u16(..)), nodes, programs)
}

fn enrolled(image: &Path, nodes: u8, programs: &Path) -> anyhow::Result<Cluster> {
    let cluster = booted(image, nodes, programs)?;
    cluster.enrol(&cluster.nodes, &[]).map(|()| cluster)
}
