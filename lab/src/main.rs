mod demo;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, ensure};
use clap::Parser;
use lab::machine::Machine;
use lab::site::Site;
use lab::{cluster, command, conda, host, image};

/// Throwaway systemd nodes for trying and testing Stoker.
#[derive(Parser)]
#[command(name = "cargo lab", bin_name = "cargo lab")]
enum Task {
    /// Boot three nodes and deploy examples/mesos to them
    Demo {
        /// Leave the nodes up afterwards
        #[arg(long)]
        keep: bool,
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
    /// Install the lab's packages and build its image
    #[command(hide = true)]
    Prepare {
        /// Also fetch what only the tests need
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
    if matches!(task, Task::Demo { .. } | Task::Test { .. }) && std::env::var_os(BUILT).is_none() {
        let testing = matches!(task, Task::Test { .. });
        command::show(as_root(&lab).arg("prepare").args(testing.then_some("--tests")))?;
        command::show(
            cargo(workspace).args(["build", "--locked", "--workspace"]).args(testing.then_some("--all-targets")),
        )?;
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
            replace_self(test.arg("--").args(arguments))
        }
        _ if !host::is_root() => replace_self(as_root(&lab).args(std::env::args_os().skip(1))),
        Task::Demo { keep, name } => demo::run(&name, workspace, programs, keep),
        Task::Controller { arguments } => replace_self(cluster::operator(&standing_demo()?, programs).args(arguments)),
        Task::Shell { machine, command } => {
            let command = if command.is_empty() { vec!["bash".into()] } else { command };
            replace_self(&mut Machine::standing(&standing_demo()?, &machine).command(&command)?)
        }
        Task::Down => Site::unowned().iter().try_for_each(Site::remove),
        Task::Prepare { tests } => {
            host::install_packages()?;
            Site::unowned().iter().filter(|site| site.name() != demo::NAME).try_for_each(Site::remove)?;
            // The tests that need these then fail with the same reason, and the others still run.
            if let Some(Err(error)) = tests.then(conda::ensure) {
                eprintln!("lab: {error:#}");
            }
            image::ensure().map(drop)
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
