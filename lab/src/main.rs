//! The lab's command line, `cargo lab`.

mod demo;
mod launch;
mod standing;
mod testing;

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::Context;
use clap::{Parser, Subcommand};
use lab::package::Architecture;
use lab::site::Site;
use lab::{chaos, cluster, command, conda, fixture, host, image, relay, trial, virtual_image};

use crate::launch::{BUILT, Launcher, as_root};

/// Throwaway systemd nodes for trying and testing Stoker.
#[derive(Parser)]
#[command(name = "cargo lab", bin_name = "cargo lab")]
struct Arguments {
    /// The name of the lab that stays up, for having several at once
    #[arg(long, value_name = "NAME", default_value = standing::NAME)]
    lab: String,
    #[command(subcommand)]
    task: Task,
}

#[derive(Subcommand)]
enum Task {
    /// Boot a controller and nodes with the label role=web, and leave them up
    Up {
        #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(..=100))]
        nodes: u8,
    },
    /// Boot three nodes and deploy examples/mesos to them
    Demo {
        /// Leave the nodes up afterwards
        #[arg(long)]
        keep: bool,
        /// Further nodes to enrol, labelled role=spare
        #[arg(long, default_value_t = 0, value_parser = clap::value_parser!(u8).range(..=100))]
        spares: u8,
    },
    /// Run every test: unit, property and end-to-end
    Test {
        /// Run the tests on virtual machines instead, which are slow
        #[arg(long)]
        vm: bool,
        /// Passed to the test programs, such as parts of the names of the tests to run
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Deploy two stacks over and over while faults strike, and check that nothing is lost or run twice
    Chaos {
        /// Picks the faults and the deployments
        #[arg(long, default_value_t = 1)]
        seed: u64,
        #[arg(long, default_value_t = 50)]
        faults: usize,
        /// With two controllers on PostgreSQL, and their faults too
        #[arg(long)]
        postgres: bool,
    },
    /// Measure the release build: on ten nodes, and with thousands of simulated agents
    #[command(disable_help_flag = true)]
    Bench {
        #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
        arguments: Vec<OsString>,
    },
    /// Record the state of a controller and a node, for the tests that every later version must pass
    Fixture {
        /// The new folder's name in lab/tests/fixtures
        name: String,
    },
    /// Build the .deb and .rpm packages into dist/
    Package {
        /// Sign them with this GnuPG key, and write repositories for apt and dnf
        #[arg(long, value_name = "KEY")]
        sign: Option<String>,
        /// Build for this architecture; may be repeated. Rust must have its target [default: this machine's]
        #[arg(long = "architecture", value_name = "NAME")]
        architectures: Vec<Architecture>,
    },
    /// Follow the installation page with those packages, on fresh machines
    Try {
        /// Debian releases, such as bullseye, bookworm and trixie
        #[arg(required = true)]
        suites: Vec<String>,
    },
    /// Run `controller` against the lab that is up
    #[command(disable_help_flag = true)]
    Controller {
        #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
        arguments: Vec<OsString>,
    },
    /// Open a shell, or run a command, on one of its machines
    Shell {
        machine: String,
        #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// Cut the power of one of its machines
    PowerOff { machine: String },
    /// Boot that machine again
    PowerOn { machine: String },
    /// Remove the lab that is up
    Down,
    /// Install and fetch what those jobs need
    #[command(hide = true)]
    Prepare {
        #[arg(long)]
        nodes: bool,
        #[arg(long)]
        packaging: Option<Architecture>,
        #[arg(long)]
        signing: bool,
        #[arg(long)]
        tests: bool,
        #[arg(long)]
        virtual_machines: bool,
    },
    /// Remove a lab when standard input closes
    #[command(hide = true)]
    Keep { name: String },
    /// Pass what comes to the socket on standard input on to a lab's web page
    #[command(hide = true)]
    Relay { name: String },
}

fn run(Arguments { lab: name, task }: Arguments) -> anyhow::Result<()> {
    let lab = std::env::current_exe()?;
    let programs = lab.parent().context("the lab's binary is in no folder")?;
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).parent().context("the lab is in no workspace")?;
    host::require_privileges()?;
    let launcher = Launcher { lab: &lab, programs, workspace };
    match &task {
        _ if std::env::var_os(BUILT).is_some() => {}
        Task::Up { .. } | Task::Demo { .. } | Task::Chaos { .. } | Task::Fixture { .. } => {
            launcher.build(&["--nodes"], &[])?
        }
        Task::Bench { .. } => launcher.build(&["--nodes"], &["--release"])?,
        Task::Package { sign, architectures } if architectures.is_empty() => {
            launcher.package(&[Architecture::OWN], sign.as_deref())?
        }
        Task::Package { sign, architectures } => launcher.package(architectures, sign.as_deref())?,
        Task::Try { .. } => launcher.package(&[Architecture::OWN], None)?,
        _ => {}
    }
    let replace_self = |command: &mut Command| Err(command.exec().into());
    match task {
        Task::Test { vm: false, arguments } => testing::run(&launcher, &arguments),
        Task::Test { vm: true, arguments } => testing::run_on_virtual_machines(&launcher, &arguments),
        Task::Bench { arguments } => {
            replace_self(as_root(&programs.with_file_name("release").join("lab-bench")).args(arguments))
        }
        Task::Package { .. } => command::show(Command::new("ls").args(["-l", "dist"]).current_dir(workspace)),
        _ if !host::is_root() => replace_self(as_root(&lab).args(std::env::args_os().skip(1))),
        Task::Up { nodes } => standing::up(&name, nodes, programs),
        Task::Demo { keep, spares } => demo::run(&name, workspace, programs, keep, spares),
        Task::Chaos { seed, faults, postgres } => {
            println!("{}", chaos::run(&format!("chaos-{}", std::process::id()), seed, faults, postgres, programs)?);
            Ok(())
        }
        Task::Fixture { name } => fixture::record(&workspace.join("lab/tests/fixtures").join(name), programs),
        Task::Try { suites } => suites.iter().try_for_each(|suite| {
            host::install_packages(host::FOR_NODES)?;
            let name = format!("try-{}-{suite}", std::process::id());
            println!("Debian {suite}:\n{}", trial::run(&name, suite, workspace, &workspace.join("dist"), &lab)?);
            Ok(())
        }),
        Task::Controller { arguments } => {
            replace_self(cluster::operator(&standing::site(&name)?, programs).args(arguments))
        }
        Task::Shell { machine, command } => {
            let command = if command.is_empty() { vec!["bash".into()] } else { command };
            replace_self(&mut standing::machine(&name, &machine)?.command(&command)?)
        }
        Task::PowerOff { machine } => standing::machine(&name, &machine)?.cut_power(),
        Task::PowerOn { machine } => standing::power_on(standing::machine(&name, &machine)?, programs),
        Task::Down => standing::remove(&name),
        Task::Prepare { nodes, packaging, signing, tests, virtual_machines } => {
            if signing || tests {
                host::install_packages(host::FOR_SIGNING)?;
            }
            if let Some(architecture) = packaging {
                host::install_packages(host::FOR_PACKAGING)?;
                architecture.prepare()?;
            }
            if tests {
                host::install_packages(host::FOR_TESTS)?;
                conda::SERVERS.ensure()?;
                conda::CLIENTS.ensure()?;
                host::unpack_packages(&["prometheus"])?;
            }
            if nodes {
                host::install_packages(host::FOR_NODES)?;
                Site::unowned().iter().filter(|site| !site.was_left_standing()).try_for_each(Site::remove)?;
                image::ensure()?;
            }
            if virtual_machines {
                host::install_packages(host::FOR_VIRTUAL_MACHINES)?;
                virtual_image::cloud(Architecture::OWN)?;
                virtual_image::server()?;
            }
            Ok(())
        }
        Task::Relay { name } => relay::run(std::io::stdin().as_fd().try_clone_to_owned()?.into(), &Site::named(&name)),
        Task::Keep { name } => Site::named(&name).keep(),
    }
}

fn main() -> ExitCode {
    match run(Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("lab: {error:#}");
            ExitCode::FAILURE
        }
    }
}
