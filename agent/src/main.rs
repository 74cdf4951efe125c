use std::ffi::OsString;
use std::net::IpAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use stoker_agent::journal::AttemptId;
use stoker_agent::state::StateDir;
use stoker_agent::{apply, enrol, link};

/// Runs Stoker's deployment steps on this node.
#[derive(Parser)]
#[command(name = "stoker-agent", version)]
struct Arguments {
    /// Where the node's identity and records are kept
    #[arg(long, global = true, value_name = "DIR", default_value = "/var/lib/stoker-agent")]
    state_dir: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Enrol this machine with a controller
    Join {
        /// What `controller token create` printed
        token: String,
        /// The node's name [default: its host name]
        #[arg(long)]
        name: Option<String>,
        /// The address by which other nodes reach this one [default: the one that leads to the controller]
        #[arg(long, value_name = "IP")]
        address: Option<IpAddr>,
    },
    /// Stay connected to the controller and run its steps; stoker-agent.service starts this
    Run,
    /// Carry out one attempt from the journal; each step's unit starts this
    #[command(hide = true)]
    Apply {
        attempt: AttemptId,
        /// The attempt was cut short: only see its `confirm` through
        #[arg(long)]
        confirm_only: bool,
    },
    /// Try a step's `run` check once
    #[command(hide = true)]
    Probe { stack: String, step: String },
    /// Become a user, with that user's groups, and execute a command
    #[command(hide = true)]
    Become {
        user: String,
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
}

fn run(arguments: Arguments) -> anyhow::Result<()> {
    let state = StateDir::new(std::path::absolute(arguments.state_dir)?);
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build();
    match arguments.command {
        Command::Join { token, name, address } => runtime()?.block_on(enrol::join(&state, &token, name, address)),
        Command::Run => runtime()?.block_on(link::run(state)),
        Command::Probe { stack, step } => runtime()?.block_on(apply::probe(&state, &stack, &step)),
        Command::Apply { attempt, confirm_only } => {
            let runtime = runtime()?;
            let ended = runtime.block_on(apply::run(&state, &attempt, confirm_only));
            // A check that is still dialling must not keep the unit alive.
            runtime.shutdown_background();
            ended
        }
        Command::Become { user, command } => apply::become_user(&user, &command),
    }
}

fn main() -> ExitCode {
    tracing_subscriber::fmt().with_writer(std::io::stderr).without_time().with_target(false).init();
    match run(Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
