//! The agent's commands and their options.

use std::ffi::OsString;
use std::net::IpAddr;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use stoker_model::protocol::AttemptId;
use stoker_node::state;

/// Run Stoker's deployment steps on this machine
///
/// The agent dials the controller, and listens on no port. It runs each step as a systemd unit.
#[derive(Parser)]
#[command(name = "stoker-agent", version)]
pub struct Arguments {
    /// Where the node's identity and records are kept
    #[arg(long, global = true, value_name = "DIR", default_value = state::DEFAULT)]
    pub state_dir: PathBuf,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Enrol this machine with a controller, and start the service
    ///
    /// You can safely repeat the command: it spends no further use of the token.
    Join {
        /// What `controller token create` printed, or `-` to read that from standard input
        token: String,
        #[command(flatten)]
        options: JoinOptions,
    },
    /// Stay connected to the controller, and run its steps
    ///
    /// stoker-agent.service starts this. Until the machine is enrolled, it waits for `join`, or for a token in
    /// /etc/stoker/join-token.
    Run,
    /// Say whether this machine is connected, and if not, why
    ///
    /// The command exits with 1 unless the machine is connected.
    Status,
    /// Replace this node's private key
    ///
    /// The node keeps its name and its steps. The agent restarts, and the controller then refuses the old key.
    RotateKey,
    /// Take this machine out of the fleet
    ///
    /// The service is disabled, the controller removes the node, and the node's identity is deleted. What was deployed
    /// keeps running. If no controller answers, run `controller node remove` afterwards.
    Leave,
    /// Print a shell's completions
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Write the man pages into a folder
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

#[derive(Args, Default)]
pub struct JoinOptions {
    /// The node's name [default: its host name]
    #[arg(long)]
    pub name: Option<String>,
    /// The address by which other nodes reach this one [default: the one that leads to the controller]
    #[arg(long, value_name = "IP")]
    pub address: Option<IpAddr>,
    /// Reach the controller through this HTTP proxy, now and later [default: the one in /etc/stoker/controller-proxy]
    #[arg(long, value_name = "URL")]
    pub proxy: Option<String>,
    /// Trust the token's authority, for a node whose own was retired while it was offline
    #[arg(long)]
    pub new_authority: bool,
}
