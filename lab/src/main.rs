mod demo;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, ensure};
use clap::Parser;
use lab::machine::Machine;
use lab::site::Site;
use lab::{chaos, cluster, command, conda, fixture, host, image, package, trial};

/// Throwaway systemd nodes for trying and testing Stoker.
#[derive(Parser)]
#[command(name = "cargo lab", bin_name = "cargo lab")]
enum Task {
    /// Boot three nodes and deploy examples/mesos to them
    Demo {
        /// Leave the nodes up afterwards
        #[arg(long)]
        keep: bool,
        /// Further nodes to enrol, labelled role=spare
        #[arg(long, default_value_t = 0, value_parser = clap::value_parser!(u8).range(..=100))]
        spares: u8,
        /// The lab's name, for running several at once
        #[arg(long, hide = true, default_value = demo::NAME)]
        name: String,
    },
    /// Run every test: unit, property and end-to-end
    Test {
        /// Passed to the test programs, such as parts of the names of the tests to run
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Deploy to three nodes over and over while faults strike, and check that nothing is lost or run twice
    Chaos {
        /// Picks the faults and the deployments
        #[arg(long, default_value_t = 1)]
        seed: u64,
        #[arg(long, default_value_t = 50)]
        faults: usize,
    },
    /// Record the state of a controller and a node, for the tests that every later version must pass
    Fixture {
        /// The new folder's name in lab/tests/fixtures
        name: String,
    },
    /// Build the .deb and .rpm packages into dist/
    Package,
    /// Follow the installation page with those packages, on fresh machines
    Try {
        /// Debian releases, such as bullseye, bookworm and trixie
        #[arg(required = true)]
        suites: Vec<String>,
    },
    /// Run `controller` against the nodes that `demo --keep` left
    #[command(disable_help_flag = true)]
    Controller {
        #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
        arguments: Vec<OsString>,
    },
    /// Open a shell, or run a command, on a machine that `demo --keep` left
    Shell {
        machine: String,
        #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// Remove the nodes that `demo --keep` left
    Down,
    /// Install and fetch what those jobs need
    #[command(hide = true)]
    Prepare {
        #[arg(long)]
        nodes: bool,
        #[arg(long)]
        packaging: bool,
        #[arg(long)]
        tests: bool,
    },
    /// Remove a lab when standard input closes
    #[command(hide = true)]
    Keep { name: String },
}

/// Set for this program when it runs itself again under sudo.
const BUILT: &str = "STOKER_LAB_BUILT";

fn cargo(workspace: &Path) -> Command {
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.current_dir(workspace);
    // `cargo run` describes this package in the environment, and build scripts that watch it would run again.
    for (name, _) in std::env::vars_os().filter(|(name, _)| {
        name.to_str().is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
    }) {
        cargo.env_remove(name);
    }
    cargo
}

fn as_root(lab: &Path) -> Command {
    if host::is_root() {
        return Command::new(lab);
    }
    let mut sudo = Command::new("sudo");
    // With the user's PATH, where micromamba may be, and root's own, where the lab's other programs are.
    let path = format!("PATH={}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or_default());
    sudo.args(["env", &format!("{BUILT}=1"), &path]).arg(lab);
    sudo
}

/// The tests of the packages have this in their names.
const PACKAGED: &str = "packaged";

/// The packages take minutes to build, so a run of some other tests does without them.
fn takes_packages(arguments: &[OsString]) -> bool {
    let names: Vec<_> =
        arguments.iter().map(|argument| argument.to_string_lossy()).filter(|name| !name.starts_with('-')).collect();
    names.is_empty() || names.iter().any(|name| name.contains(PACKAGED))
}

fn standing_demo() -> anyhow::Result<Site> {
    let site = Site::named(demo::NAME);
    ensure!(site.folder().exists(), "no nodes are up; start them with `cargo lab demo --keep`");
    Ok(site)
}

fn run(task: Task) -> anyhow::Result<()> {
    let lab = std::env::current_exe()?;
    let programs = lab.parent().context("the lab's binary is in no folder")?;
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).parent().context("the lab is in no workspace")?;
    host::require_privileges()?;
    // Building is left to the user's own account; only what needs root gets it.
    let prepare = |needs: &[&str]| command::show(as_root(&lab).arg("prepare").args(needs));
    let build =
        |targets: &[&str]| command::show(cargo(workspace).args(["build", "--locked", "--workspace"]).args(targets));
    let package = || prepare(&["--packaging"]).and_then(|()| package::build(cargo(workspace), workspace, programs));
    match &task {
        _ if std::env::var_os(BUILT).is_some() => {}
        Task::Demo { .. } | Task::Chaos { .. } | Task::Fixture { .. } => {
            prepare(&["--nodes"]).and_then(|()| build(&[]))?
        }
        Task::Test { arguments } => {
            prepare(&["--nodes", "--tests"])?;
            build(&["--all-targets"])?;
            if takes_packages(arguments) {
                package()?;
            }
        }
        Task::Package | Task::Try { .. } => package()?,
        _ => {}
    }
    let replace_self = |command: &mut Command| Err(command.exec().into());
    match task {
        Task::Test { arguments } => {
            let mut test = cargo(workspace);
            test.args(["test", "--locked", "--workspace", "--no-fail-fast"]);
            if !host::is_root() {
                test.args(["--config", r#"target."cfg(unix)".runner = ["sudo", "--preserve-env=RUST_TEST_THREADS"]"#]);
            }
            // The end-to-end tests mostly wait, so more of them fit than there are cores.
            test.env("RUST_TEST_THREADS", std::env::var_os("RUST_TEST_THREADS").unwrap_or("4".into()));
            test.arg("--").args(&arguments);
            if !takes_packages(&arguments) {
                test.args(["--skip", PACKAGED]);
            }
            replace_self(&mut test)
        }
        Task::Package => command::show(Command::new("ls").args(["-l", "dist"]).current_dir(workspace)),
        _ if !host::is_root() => replace_self(as_root(&lab).args(std::env::args_os().skip(1))),
        Task::Demo { keep, spares, name } => demo::run(&name, workspace, programs, keep, spares),
        Task::Chaos { seed, faults } => {
            println!("{}", chaos::run(&format!("chaos-{}", std::process::id()), seed, faults, programs)?);
            Ok(())
        }
        Task::Fixture { name } => fixture::record(&workspace.join("lab/tests/fixtures").join(name), programs),
        Task::Try { suites } => suites.iter().try_for_each(|suite| {
            host::install_packages(host::FOR_NODES)?;
            let name = format!("try-{}-{suite}", std::process::id());
            println!("Debian {suite}:\n{}", trial::run(&name, suite, workspace, &lab)?);
            Ok(())
        }),
        Task::Controller { arguments } => replace_self(cluster::operator(&standing_demo()?, programs).args(arguments)),
        Task::Shell { machine, command } => {
            let command = if command.is_empty() { vec!["bash".into()] } else { command };
            replace_self(&mut Machine::standing(&standing_demo()?, &machine).command(&command)?)
        }
        Task::Down => Site::unowned().iter().try_for_each(Site::remove),
        Task::Prepare { nodes, packaging, tests } => {
            if packaging {
                host::install_packages(host::FOR_PACKAGING)?;
                conda::OLD_GLIBC.ensure()?;
            }
            if tests {
                host::install_packages(host::FOR_TESTS)?;
                conda::SERVERS.ensure()?;
            }
            if nodes {
                host::install_packages(host::FOR_NODES)?;
                Site::unowned().iter().filter(|site| site.name() != demo::NAME).try_for_each(Site::remove)?;
                image::ensure()?;
            }
            Ok(())
        }
        Task::Keep { name } => Site::named(&name).keep(),
    }
}

fn main() -> ExitCode {
    match run(Task::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("lab: {error:#}");
            ExitCode::FAILURE
        }
    }
}
