//! The agent's command line.

use std::ffi::OsString;
use std::io::Write;
use std::net::IpAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use stoker_agent::{connection, dial, enrol, status, upgrade};
use stoker_model::protocol::AttemptId;
use stoker_node::state::{self, StateDir};
use stoker_node::{apply, standalone};

/// Runs Stoker's deployment steps on this node.
#[derive(Parser)]
#[command(name = "stoker-agent", version)]
struct Arguments {
    /// Where the node's identity and records are kept
    #[arg(long, global = true, value_name = "DIR", default_value = state::DEFAULT)]
    state_dir: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Enrol this machine with a controller, and start the service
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
    /// Say whether this machine is enrolled and connected, and why not; exit with 1 unless it is
    Status,
    /// Stop the service and remove this node's identity. What was deployed keeps running
    Leave,
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
    /// Write the manual's pages into a folder
    #[command(hide = true)]
    Manual { folder: PathBuf },
    /// Print the controller's package of that version of the agent; the module upgrade-agent runs this
    #[command(hide = true)]
    Download { version: String },
    /// Carry out one attempt from the journal; each step's unit starts this
    #[command(hide = true)]
    Apply {
        attempt: AttemptId,
        /// An earlier unit began it: go on after its reboot, or see its `confirm` through
        #[arg(long)]
        resume: bool,
    },
    /// Run one script outside any attempt, such as a `run` check; the agent starts this
    #[command(hide = true)]
    Script,
    /// Become a user, with that user's groups, and execute a command
    #[command(hide = true)]
    Become {
        user: String,
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
}

fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let state = StateDir::new(std::path::absolute(arguments.state_dir)?);
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build();
    let done = match arguments.command {
        Command::Join { token, name, address } => runtime()?.block_on(enrol::join(&state, &token, name, address)),
        Command::Run => runtime()?.block_on(connection::run(state)),
        Command::Status => {
            let connected = runtime()?.block_on(status::show(&state))?;
            return Ok(if connected { ExitCode::SUCCESS } else { ExitCode::FAILURE });
        }
        Command::Leave => runtime()?.block_on(enrol::leave(&state)),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "stoker-agent", &mut script);
            Ok(std::io::stdout().write_all(&script)?)
        }
        Command::Manual { folder } => Ok(clap_mangen::generate_to(Arguments::command(), folder)?),
        Command::Download { version } => runtime()?.block_on(upgrade::download(&state, version)),
        Command::Script => runtime()?.block_on(standalone::serve()),
        Command::Apply { attempt, resume } => {
            let runtime = runtime()?;
            let ended = runtime.block_on(apply::run(&state, &attempt, resume, async || dial::ping(&state).await));
            // A check that is still dialling must not keep the unit alive.
            runtime.shutdown_background();
            ended
        }
        Command::Become { user, command } => apply::become_user(&user, &command),
    };
    done.map(|()| ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    stoker_logging::init();
    match run(Arguments::parse()) {
        Ok(status) => status,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
