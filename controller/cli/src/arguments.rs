//! The commands and their options.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use stoker_client::address;
use stoker_model::names::{self, FeedName, NodeName, OperatorName, StackName, WebhookName};

use crate::server::Database;

/// Deploys software to Linux nodes, step by step, as systemd units.
#[derive(Parser)]
#[command(
    name = "controller",
    version,
    after_help = "Exit status: 0 done; 1 failed, timed out or rolled back; 2 bad input, nothing touched; 3 from `plan --exit-code` when something would change."
)]
pub struct Arguments {
    /// The client configuration [default: ~/.config/stoker/config.toml, or the local server's admin.toml]
    #[arg(long, global = true, env = "STOKER_CONFIG", value_name = "FILE", help_heading = "Global options")]
    pub config: Option<PathBuf>,
    /// Print the result as JSON
    #[arg(long, global = true, help_heading = "Global options")]
    pub json: bool,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run the server. The first start makes its certificate authority, database and admin.toml
    Serve(Serve),
    /// Manage the tokens with which nodes join
    #[command(subcommand)]
    Token(Token),
    /// Manage who may use the controller, and for what
    #[command(subcommand)]
    Operator(Operator),
    /// Print a link that signs a browser in to the web page, once and within 5 minutes
    Web,
    /// Print user data that installs the agent and enrols it, with a new join token
    CloudInit(CloudInit),
    /// List the controllers, and which of them is the leader
    Controllers,
    /// List the enrolled nodes
    Nodes,
    /// Manage one node
    #[command(subcommand)]
    Node(Node),
    /// Write a small stack to start from, and its JSON Schema for editors
    Init {
        #[arg(default_value = ".")]
        folder: PathBuf,
    },
    /// Print the JSON Schema of the stack file
    Schema {
        /// That of a module.yaml
        #[arg(long)]
        module: bool,
    },
    /// Validate a stack without a server. Parameters may be left unset
    Check(Deploy),
    /// Show what `deploy` would change on the live nodes, touching nothing
    Plan {
        #[command(flatten)]
        options: Deploy,
        /// Exit with 3 if something would change, or cannot be told
        #[arg(long)]
        exit_code: bool,
    },
    /// Deploy a stack and follow the run
    Deploy(Deploy),
    /// Show the stacks, or one stack's latest run
    Status {
        stack: Option<String>,
        /// Follow the run to its end, and exit as `deploy` would
        #[arg(long)]
        wait: bool,
    },
    /// Print what a stack's steps logged on each node when they last did something
    Logs(Logs),
    /// Print a stack's outputs
    Outputs {
        stack: String,
        /// Show secrets too
        #[arg(long)]
        reveal: bool,
    },
    /// List a stack's runs: who, when, what, and how each ended
    History { stack: String },
    /// Deploy an earlier revision, with its own files and parameters
    Rollback {
        stack: String,
        /// [default: the last good one or, if the stack is at that, the one before]
        revision: Option<u32>,
        /// Go ahead though an `undo` would run, a `once` step or a package would go, the stack would leave a whole group, or another would replace it
        #[arg(long)]
        allow_removal: bool,
        #[command(flatten)]
        following: Following,
    },
    /// Take a stack off its nodes, and put back what was there before
    Destroy {
        stack: String,
        /// Do not ask first
        #[arg(short, long)]
        yes: bool,
        #[command(flatten)]
        following: Following,
    },
    /// Stop a stack's run, with the scripts that it is running
    Cancel { stack: String },
    /// List the built-in modules, or describe one's parameters
    Modules {
        /// A built-in module's name, or a folder such as ./my-module
        name: Option<String>,
    },
    /// Run one command on many nodes, each as a unit
    Exec(Exec),
    /// Print what has happened to the fleet
    Events {
        /// Go on printing
        #[arg(short, long)]
        follow: bool,
        /// Print who changed what, and who was refused
        #[arg(long)]
        audit: bool,
    },
    /// Manage the URLs that are told of events
    #[command(subcommand)]
    Webhook(Webhook),
    /// Manage the documents that templates read as feeds.NAME
    #[command(subcommand)]
    Feed(Feed),
    /// Save the running controller's keys and database in one file
    Backup { file: PathBuf },
    /// Make this machine's state folder from a backup, while no controller runs on it
    Restore {
        file: PathBuf,
        #[command(flatten)]
        state: State,
    },
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
    /// Write the manual's pages into a folder
    #[command(hide = true)]
    Manual { folder: PathBuf },
}

#[derive(Args)]
pub struct State {
    /// Where the keys and the database are kept [default: /var/lib/stoker-controller for root, else ~/.local/state/stoker-controller]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// A PostgreSQL database, which several controllers can share, as postgres://USER@HOST/NAME [default: SQLite, in the state folder]
    #[arg(long, value_name = "URL", env = "STOKER_DATABASE", hide_env_values = true)]
    database: Option<String>,
    /// A file that holds its password [default: $PGPASSWORD]
    #[arg(long, value_name = "FILE", env = "STOKER_DATABASE_PASSWORD_FILE", requires = "database")]
    database_password_file: Option<PathBuf>,
}

impl State {
    pub fn database(&self) -> Result<Option<Database>, String> {
        let Some(url) = self.database.clone() else { return Ok(None) };
        let Some(file) = &self.database_password_file else { return Ok(Some(Database { url, password: None })) };
        let text = std::fs::read_to_string(file).map_err(|error| format!("cannot read {}: {error}", file.display()))?;
        let password = stoker_plan::yaml::clean_text(&text).trim_end_matches('\n').into();
        Ok(Some(Database { url, password: Some(password) }))
    }

    pub fn folder(self) -> PathBuf {
        self.state_dir.unwrap_or_else(stoker_client::config::default_state_dir)
    }
}

#[derive(Args)]
pub struct Serve {
    #[command(flatten)]
    pub state: State,
    /// The address, the port, or both
    #[arg(long, value_name = "ADDR", default_value = ":7470")]
    pub listen: String,
    /// An address for nodes to dial, as HOST or HOST:PORT; may be repeated [default: this machine's addresses]
    #[arg(long, value_name = "ADDR", value_parser = address::advertised)]
    pub advertise: Vec<(String, Option<u16>)>,
    /// The agent's packages, to serve to new machines and for upgrades
    #[arg(long, value_name = "DIR", default_value = "/usr/share/stoker/packages")]
    pub packages: PathBuf,
    /// How long the certificates of nodes, operators and the server are valid. Each is renewed after half of that
    #[arg(long, value_name = "T", default_value = "365d", value_parser = lifetime)]
    pub certificate_lifetime: Duration,
    /// Serve the web page at this address, port, or both: over TLS, unless it is a loopback address [default port: 7471]
    #[arg(long, value_name = "ADDR")]
    pub web: Option<String>,
    /// A PEM file with the page's certificates and key [default: one that the controller signs]
    #[arg(long, value_name = "FILE", requires = "web")]
    pub web_certificate: Option<PathBuf>,
    /// Where browsers reach the page, for sign-in links [default: where it listens]
    #[arg(long, value_name = "URL", requires = "web", value_parser = address::web_url)]
    pub web_url: Option<String>,
}

#[derive(Subcommand)]
pub enum Operator {
    /// Print a new operator's client configuration
    Add {
        name: OperatorName,
        #[arg(long, value_enum)]
        role: Role,
        /// Confine it to the nodes with this label, and their stacks; may be repeated
        #[arg(long, value_name = "K=V", value_parser = label)]
        select: Vec<(String, String)>,
    },
    /// List the operators
    List,
    /// Refuse an operator from now on, and cut its open calls. For admin, the server writes a new admin.toml
    Revoke { name: OperatorName },
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Role {
    /// Reads, and never a secret
    Viewer,
    /// Also deploys and runs commands, so it is root on its nodes
    Deployer,
    /// Also manages tokens, operators, feeds, webhooks, labels and backups
    Admin,
}

#[derive(Subcommand)]
pub enum Node {
    /// Show a node, and its place and health in each stack
    Show { name: NodeName },
    /// Change a node's labels, after showing which groups it would join and leave
    Label {
        name: NodeName,
        /// The labels to set
        #[arg(value_name = "K=V", value_parser = label, required_unless_present = "unset")]
        labels: Vec<(String, String)>,
        /// A label to take away; may be repeated
        #[arg(long, value_name = "K")]
        unset: Vec<String>,
        /// Do not ask first
        #[arg(short, long)]
        yes: bool,
        /// Only show the effect
        #[arg(long, conflicts_with = "yes")]
        dry_run: bool,
        /// Go ahead though an `undo` would run, a `once` step would go, or a stack would leave a whole group
        #[arg(long)]
        allow_removal: bool,
    },
    /// Have a spare take a node's place in its counted groups
    Replace {
        name: NodeName,
        /// Take back a request that still waits for a spare
        #[arg(long)]
        cancel: bool,
    },
    /// Cut a node off for good, forget what stacks had on it, and free its name. Nothing on the machine is stopped
    Remove { name: NodeName },
}

#[derive(Subcommand)]
pub enum Webhook {
    /// Send events to a URL from now on, and print the secret that they are signed with
    Add {
        name: WebhookName,
        url: String,
        /// Only this kind, such as group.needs_spare, or these, such as member; may be repeated
        #[arg(long = "event", value_name = "KIND")]
        kinds: Vec<String>,
    },
    /// List the webhooks, and why any is failing
    List,
    /// Send no more events to one
    Remove { name: WebhookName },
}

#[derive(Subcommand)]
pub enum Feed {
    /// Add a feed, and fetch it
    Add {
        name: FeedName,
        /// http://…, https://…, or an absolute path on the controller
        uri: String,
        /// The time between fetches [default: it is read once]
        #[arg(long, value_name = "T", value_parser = duration, allow_hyphen_values = true)]
        poll: Option<Duration>,
        /// Each node takes a new document after a random part of this
        #[arg(long, value_name = "T", default_value = "0s", value_parser = duration_or_zero)]
        max_random_wait: Duration,
        #[arg(long, value_enum, default_value_t = FeedFormat::Data)]
        format: FeedFormat,
    },
    /// Say which confined operators may deploy stacks that read a feed. At first none may
    #[command(group = clap::ArgGroup::new("with").required(true))]
    Share {
        name: FeedName,
        /// Those who are confined to nodes with these labels
        #[arg(value_name = "K=V", value_parser = label, group = "with")]
        labels: Vec<(String, String)>,
        /// All of them
        #[arg(long, group = "with")]
        all: bool,
        /// None of them
        #[arg(long, group = "with")]
        none: bool,
    },
    /// List the feeds
    List,
    /// Show a feed's last good document, and why the last fetch failed
    Show {
        name: FeedName,
        /// As this node sees it
        #[arg(long, value_name = "N")]
        node: Option<NodeName>,
    },
    /// Fetch a feed now; exit with 1 unless that gives a good document
    Refresh { name: FeedName },
    /// Remove a feed. The stacks that read it keep the document that they have
    Remove { name: FeedName },
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum FeedFormat {
    /// JSON or YAML
    Data,
    /// Mesos's profile_matrix
    DiskProfiles,
}

#[derive(Subcommand)]
pub enum Token {
    /// Print a new join token
    Create(NewToken),
    /// List the tokens, without their secrets
    List,
    /// Let no more nodes join with a token
    Revoke {
        /// The id that `token list` shows, or the token itself
        token: String,
    },
}

#[derive(Args)]
pub struct NewToken {
    /// A label for every node that joins with it; may be repeated
    #[arg(long = "label", value_name = "K=V", value_parser = label)]
    pub labels: Vec<(String, String)>,
    /// How many nodes may join with it [default: any number]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub uses: Option<u32>,
    /// How long it is valid
    #[arg(long, value_name = "T", default_value = "1h", value_parser = duration)]
    pub ttl: Duration,
}

#[derive(Args)]
pub struct CloudInit {
    #[command(flatten)]
    pub token: NewToken,
    /// Where a .deb or .rpm of the agent is, as URL or URL#sha256=HEX; may be repeated [default: the controller's own]
    #[arg(long = "package-url", value_name = "URL")]
    pub package_urls: Vec<String>,
    /// A proxy for those URLs [default: the one in the machine's /etc/environment]
    #[arg(long, value_name = "URL", requires = "package_urls")]
    pub proxy: Option<String>,
}

#[derive(Args)]
pub struct Deploy {
    /// The stack file or Heat template, or a folder that holds stack.yaml
    pub file: PathBuf,
    /// A parameter's value, or for a secret one `@FILE`; may be repeated, and wins over -f
    #[arg(short = 'p', long = "param", value_name = "K=V")]
    pub params: Vec<String>,
    /// A YAML map of parameters; may be repeated, and later files win
    #[arg(short = 'f', long = "params-file", value_name = "PARAMS.yaml")]
    pub files: Vec<PathBuf>,
    /// A Heat environment file; may be repeated, and later files win
    #[arg(short = 'e', long = "environment", value_name = "HEAT-ENV.yaml")]
    pub environments: Vec<PathBuf>,
    /// A label that a node must have to be a Heat template's server; may be repeated
    #[arg(long, value_name = "K=V", value_parser = label, conflicts_with = "all")]
    pub select: Vec<(String, String)>,
    /// Let a Heat template's servers take any node
    #[arg(long)]
    pub all: bool,
    /// The stack's name, in place of the one in the file, or of a Heat template's file name
    #[arg(long)]
    pub name: Option<StackName>,
    /// Take a secret parameter from the environment variable VAR, or else from the one of its name, as is or in capitals
    #[arg(long, value_name = "NAME[=VAR]")]
    pub secret_env: Vec<String>,
    /// Keep the values of parameters that the last deploy gave and this one does not
    #[arg(long, conflicts_with = "reset_params")]
    pub reuse_params: bool,
    /// Let such parameters go back to their defaults
    #[arg(long)]
    pub reset_params: bool,
    /// Leave a failed update in place
    #[arg(long)]
    pub no_rollback: bool,
    /// Leave offline nodes out; they catch up when they return
    #[arg(long)]
    pub skip_offline: bool,
    /// Go ahead though an `undo` would run, a `once` step or a package would go, the stack would leave a whole group, or another would replace it
    #[arg(long)]
    pub allow_removal: bool,
    /// A member, by name or address, to take out of its counted group; may be repeated
    #[arg(long, value_name = "NODE")]
    pub remove: Vec<String>,
    #[command(flatten)]
    pub following: Following,
}

#[derive(Args)]
pub struct Following {
    /// Stop the run if it has not ended by then
    #[arg(long, value_name = "T", value_parser = duration)]
    pub timeout: Option<Duration>,
    /// Start the run and return at once
    #[arg(long)]
    pub detach: bool,
}

impl Following {
    pub fn timeout_ms(&self) -> Option<u64> {
        self.timeout.map(|timeout| timeout.as_millis() as u64)
    }
}

#[derive(Args)]
pub struct Logs {
    pub stack: String,
    /// Only this step's
    #[arg(long, value_name = "S")]
    pub step: Option<String>,
    /// Only this node's
    #[arg(long, value_name = "N")]
    pub node: Option<String>,
    /// Go on printing until the run ends
    #[arg(short, long)]
    pub follow: bool,
}

#[derive(Args)]
#[command(group(clap::ArgGroup::new("nodes").required(true).args(["select", "all"])))]
pub struct Exec {
    /// Only on nodes with this label; may be repeated
    #[arg(long, value_name = "K=V", value_parser = label)]
    pub select: Vec<(String, String)>,
    /// On every node
    #[arg(long)]
    pub all: bool,
    /// Leave offline nodes out, and do not wait for them
    #[arg(long)]
    pub skip_offline: bool,
    /// How long the command may take on a node
    #[arg(long, value_name = "T", default_value = "30m", value_parser = duration)]
    pub timeout: Duration,
    /// The program and its arguments. No shell reads them: for one, use `sh -c '…'`
    #[arg(last = true, required = true)]
    pub command: Vec<String>,
}

fn label(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').ok_or("expected K=V")?;
    names::check_label(key, value).map(|()| (key.into(), value.into()))
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    let within_reason = |duration: &Duration| (1..=100 * 365 * 86_400_000).contains(&duration.as_millis());
    humantime::parse_duration(text)
        .ok()
        .filter(within_reason)
        .ok_or("expected a duration above zero with its unit, such as 30s, 5m or 2h")
}

fn lifetime(text: &str) -> Result<Duration, &'static str> {
    Some(duration(text)?).filter(|life| life.as_secs() >= 10).ok_or("a certificate must be valid for at least 10s")
}

fn duration_or_zero(text: &str) -> Result<Duration, &'static str> {
    if humantime::parse_duration(text) == Ok(Duration::ZERO) { Ok(Duration::ZERO) } else { duration(text) }
}
