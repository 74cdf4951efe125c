//! The commands. Their options are in the modules below, by subject.

mod admin;
mod fleet;
mod stacks;
mod values;

use std::path::PathBuf;

use clap::{Parser, Subcommand};

pub use self::admin::*;
pub use self::fleet::*;
pub use self::stacks::*;
pub use self::values::{Location, NodeOrLabel, lifetime};

const DEPLOY: &str = "Examples:
  controller deploy . -p version=2
  controller deploy shop/stack.yaml -f production.yaml --secret-env password
  controller deploy shop --stage prod -f secrets.sops.yaml --limit web-1";

const RUN: &str = "Examples:
  controller run patch.yaml
  controller run patch.yaml --limit zone=a";

const EXEC: &str = "Examples:
  controller exec --all -- uptime
  controller exec --node web-1 -- df -h
  controller exec --select role=web -- sh -c 'journalctl -u shop | tail'";

const LOGS: &str = "Examples:
  controller logs shop --step migrate
  controller logs shop --follow
  controller logs shop --service shop --since 10m";

const APPLY: &str = "Examples:
  sudo controller --local plan stack.yaml
  sudo controller apply stack.yaml
  sudo controller --local rollback hello";

const CP: &str = "Examples:
  controller cp web-1:/var/log/shop/error.log .
  controller cp dump.sql db-1:/var/tmp/";

const BACKUP: &str = "Examples:
  controller backup stoker.backup --recipient age1…
  controller backup stoker.backup --passphrase-file /root/backup.passphrase";

const OVERVIEW: &str = "To start, run `controller init`. `controller help COMMAND` describes a command.

Exit status:
  0    done
  1    failed, timed out, cancelled or rolled back; not allowed; or no controller answers
  2    bad input, and nothing was touched
  3    from `plan --exit-code`: something would change, is unhealthy, or is unknown
  4    the run awaits `promote`
  130  interrupted by Ctrl-C; the run goes on";

/// Deploy software to Linux machines, and keep it running
///
/// A stack is a YAML file of steps: packages, files, scripts, services and checks. `controller deploy` sends it to the
/// server, which has the agent on each node apply the steps. This one program is both the server and its client.
#[derive(Parser)]
#[command(name = "controller", version, after_help = OVERVIEW)]
pub struct Arguments {
    /// The operator file, which says who you are and where the server is [default: $STOKER_CONFIG, ~/.config/stoker/config.toml, or the local server's admin.toml]
    #[arg(long, global = true, value_name = "FILE", help_heading = "Global options")]
    pub config: Option<PathBuf>,
    /// Work on the stacks that `apply` has put on this machine, with no server
    #[arg(long, global = true, help_heading = "Global options")]
    pub local: bool,
    /// Print the result as JSON
    #[arg(long, global = true, help_heading = "Global options")]
    pub json: bool,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Write a small stack to start from
    ///
    /// The folder gets stack.yaml, and a JSON Schema for editors. An existing stack.yaml is never replaced.
    Init {
        /// The folder to write into
        #[arg(default_value = ".")]
        folder: PathBuf,
    },
    /// Deploy a stack, and follow the run to its end
    ///
    /// The command succeeds only if every step is healthy afterwards. A failed update is rolled back. The command never
    /// prompts. Ctrl-C leaves the run going; `cancel` stops it.
    #[command(after_help = DEPLOY)]
    Deploy(Deploy),
    /// Deploy a stack to this machine alone, with no server to set up
    ///
    /// It needs root. Every group that is not optional takes this machine. The other commands reach these stacks with
    /// `--local`. A machine that is enrolled is refused.
    #[command(after_help = APPLY)]
    Apply(Apply),
    /// Update the nodes that a canary or `--limit` has held back
    ///
    /// A failure is rolled back on all nodes. To abandon the revision instead, run `rollback`.
    Promote(Promote),
    /// Apply a ScalingPolicy of a Heat template
    ///
    /// This needs none of your files. It is refused during the policy's cooldown, and if the group's size would not change.
    Scale {
        /// The stack's name
        stack: String,
        /// The policy's resource, with those that it is nested in before it, as in `web.scale_up`
        policy: String,
        #[command(flatten)]
        following: Following,
    },
    /// Restart a stack's services, node by node
    ///
    /// The rollout rules of each step hold. No file changes, and no step's script runs.
    Restart(Restart),
    /// Run a stack file's steps once, as a job
    ///
    /// The nodes take their turns in batches, each out of traffic. A job has no rollback, and owns nothing afterwards. A
    /// node that it has missed never catches up.
    #[command(after_help = RUN)]
    Run(Run),
    /// Show what `deploy` would change, without changing it
    ///
    /// The live nodes are asked, so the diffs include changes that were made by hand.
    Plan {
        #[command(flatten)]
        options: Deploy,
        /// How to print the plan
        #[arg(long, value_enum, default_value = "text")]
        format: PlanFormat,
        /// Exit with 3 if something would change, is unhealthy, or is unknown
        #[arg(long)]
        exit_code: bool,
    },
    /// Write the files that a node would get into a folder
    ///
    /// Without `--node`, no server is needed. Outputs and generated secrets are not known, and get stand-ins.
    Render(Render),
    /// Validate a stack, without a server
    ///
    /// Required parameters may be left out. Without `--stage`, every stage is checked.
    Check(Deploy),
    /// List the stacks, or show one stack's run, health and drift
    ///
    /// For a run that is going on, it says what each task waits for.
    Status {
        /// A stack's name, or a run's id
        stack: Option<String>,
        /// Follow the run to its end, and exit as `deploy` would
        #[arg(long)]
        wait: bool,
    },
    /// Print the logs of a stack's steps, or a service's journal
    ///
    /// Each task's log is from the last run in which the task did something. For a service's own output, give
    /// `--service`.
    #[command(after_help = LOGS)]
    Logs(Logs),
    /// Print a stack's outputs, from its last successful run
    Outputs {
        /// The stack's name
        stack: String,
        /// Show secret outputs too
        #[arg(long)]
        reveal: bool,
    },
    /// Print the parameters that a stack's current revision was given
    ///
    /// These are what `--reuse-params` keeps. Secret parameters, and those that have their defaults, are not shown.
    Params {
        /// The stack's name
        stack: String,
    },
    /// List a stack's runs, with who started each and how it ended
    History {
        /// The stack's name
        stack: String,
    },
    /// Deploy an earlier revision again
    ///
    /// The controller has kept the revision's files and parameters.
    Rollback {
        /// The stack's name
        stack: String,
        /// A revision from `history` [default: the good one before the live one; after a failure or before a promotion, the last good one]
        revision: Option<u32>,
        /// Allow a change that runs an `undo`, drops a `once` step, removes a package, empties a group, or replaces every step
        #[arg(long)]
        allow_removal: bool,
        #[command(flatten)]
        following: Following,
    },
    /// Stop a stack's run, and its running scripts
    ///
    /// The nodes stay as they are. The stack is then paused until a deploy or a rollback succeeds.
    Cancel {
        /// A stack's name, or a run's id
        stack: String,
    },
    /// Take a stack off its nodes
    ///
    /// Its services stop, its `undo` scripts run, and its files go back to what they were before. Packages stay.
    Destroy {
        /// The stack's name
        stack: String,
        /// Do not ask first
        #[arg(short, long)]
        yes: bool,
        #[command(flatten)]
        following: Following,
    },
    /// Run one command as root on many nodes
    ///
    /// Without `--batch`, the nodes run it at the same time, and a failure on one does not stop the others.
    #[command(after_help = EXEC)]
    Exec(Exec),
    /// Copy one file to or from a node
    ///
    /// The copy is put in place only if it has the original's SHA-256. A file that is replaced keeps its mode and owner.
    #[command(after_help = CP)]
    Cp {
        /// The file, as PATH or NODE:PATH
        #[arg(value_parser = values::location)]
        from: Location,
        /// The new file or its folder, as PATH or NODE:PATH
        #[arg(value_parser = values::location)]
        to: Location,
    },
    /// List the nodes, with their addresses and labels
    Nodes,
    /// Add, show, relabel, drain, replace or remove a node
    #[command(subcommand)]
    Node(Node),
    /// Manage the tokens with which nodes join
    #[command(subcommand)]
    Token(Token),
    /// Print user data that installs the agent and enrols the machine
    ///
    /// The user data holds a new join token.
    CloudInit(CloudInit),
    /// List the built-in modules, or one module's parameters, without a server
    Modules {
        /// A built-in module's name, or a folder such as ./my-module
        name: Option<String>,
    },
    /// Print the JSON Schema of the stack file
    Schema {
        /// Print the schema of a module.yaml instead
        #[arg(long)]
        module: bool,
    },
    /// Print the fleet's events, or the audit
    Events {
        /// Go on printing new ones
        #[arg(short, long)]
        follow: bool,
        /// Print who changed what, and who was refused
        #[arg(long)]
        audit: bool,
    },
    /// Manage the URLs that events are sent to
    #[command(subcommand)]
    Webhook(Webhook),
    /// Manage the documents that templates read as feeds.NAME
    #[command(subcommand)]
    Feed(Feed),
    /// Manage who may use the controller
    #[command(subcommand)]
    Operator(Operator),
    /// Replace the certificate authority, while the fleet stays connected
    #[command(subcommand)]
    Authority(Authority),
    /// Print a sign-in link for the web page
    ///
    /// The link works once, within 5 minutes.
    Web,
    /// Run the server
    ///
    /// The first start makes a certificate authority, a database and admin.toml in the state folder.
    Serve(Serve),
    /// List the controllers that share the database
    ///
    /// The leader is `driving`, and the others are `relaying`. A controller that has stopped is `silent`.
    Controllers,
    /// Save the controller's keys and database in one file
    ///
    /// The controller keeps serving. Whoever can decrypt the file is root on every node. It is encrypted with age. Without
    /// an option, the command asks for a passphrase.
    #[command(after_help = BACKUP)]
    Backup(Backup),
    /// Restore a backup on this machine
    ///
    /// Stop this machine's controller first.
    Restore(Restore),
    /// Replace the key that encrypts the database
    #[command(subcommand)]
    StorageKey(StorageKey),
    /// Print a shell's completions
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Write the man pages into a folder
    #[command(hide = true)]
    Manual { folder: PathBuf },
}
