//! The options of the commands that run the server, and that manage its operators, webhooks and feeds.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand};
use stoker_client::address;
use stoker_model::names::{FeedName, NodeName, OperatorName, WebhookName};

use super::values::{duration, duration_or_zero, label, lifetime};

const OPERATOR: &str = "Examples:
  controller operator add ci --role deployer --select team=shop >ci.toml";

#[derive(Args)]
pub struct State {
    /// Where the keys and the database are kept [default: /var/lib/stoker-controller for root, else ~/.local/state/stoker-controller]
    #[arg(long, value_name = "DIR")]
    pub state_dir: Option<PathBuf>,
    /// A TOML file with the values of options that are not given [default: /etc/stoker/controller.toml, if the state folder is /var/lib/stoker-controller]
    #[arg(long, value_name = "FILE")]
    pub settings: Option<PathBuf>,
    #[command(flatten)]
    pub database: DatabaseOptions,
}

#[derive(Args, Default)]
pub struct DatabaseOptions {
    /// A PostgreSQL database, which several controllers can share, as postgres://USER@HOST/NAME [default: SQLite, in the state folder]
    #[arg(long = "database", value_name = "URL", env = "STOKER_DATABASE", hide_env_values = true)]
    pub url: Option<String>,
    /// A file that holds the database's password [default: $PGPASSWORD]
    #[arg(long = "database-password-file", value_name = "FILE", env = "STOKER_DATABASE_PASSWORD_FILE")]
    pub password_file: Option<PathBuf>,
}

#[derive(Args)]
pub struct Serve {
    #[command(flatten)]
    pub state: State,
    #[command(flatten)]
    pub options: ServeOptions,
    /// `apply` starts its server with this
    #[arg(long, hide = true)]
    pub only_this_machine: bool,
}

#[derive(Args, Clone, Default)]
pub struct ServeOptions {
    /// The address, the port, or both, at which nodes and operators connect [default: :7470]
    #[arg(long, value_name = "ADDR")]
    pub listen: Option<String>,
    /// An address for nodes to dial, as HOST or HOST:PORT; may be repeated [default: this machine's addresses]
    #[arg(long, value_name = "ADDR", value_parser = address::advertised)]
    pub advertise: Vec<(String, Option<u16>)>,
    /// The folder of the agent's packages, to serve to new machines and for upgrades [default: /usr/share/stoker/packages]
    #[arg(long, value_name = "DIR")]
    pub packages: Option<PathBuf>,
    /// How long the certificates of nodes, operators and the server are valid. Each is renewed halfway [default: 365d]
    #[arg(long, value_name = "DURATION", value_parser = lifetime)]
    pub certificate_lifetime: Option<Duration>,
    /// Serve the web page at this address, port, or both: over TLS, unless it is a loopback address [default port: 7471]
    #[arg(long, value_name = "ADDR")]
    pub web: Option<String>,
    /// A PEM file with the page's certificates and key [default: one that the controller signs]
    #[arg(long, value_name = "FILE")]
    pub web_certificate: Option<PathBuf>,
    /// Where browsers reach the page, for sign-in links [default: where it listens]
    #[arg(long, value_name = "URL", value_parser = address::web_url)]
    pub web_url: Option<String>,
}

#[derive(Args)]
pub struct Backup {
    /// The file to write
    pub file: PathBuf,
    /// Encrypt to this public key, from `age-keygen`; may be repeated
    #[arg(long = "recipient", value_name = "KEY", group = "encryption")]
    pub recipients: Vec<String>,
    /// Encrypt with the passphrase in this file
    #[arg(long, value_name = "FILE", group = "encryption")]
    pub passphrase_file: Option<PathBuf>,
    /// Do not encrypt. Whoever has the file is then root on every node
    #[arg(long, group = "encryption")]
    pub unencrypted: bool,
}

#[derive(Args)]
pub struct Restore {
    /// The file that `backup` wrote
    pub file: PathBuf,
    /// A file with the private key of one of the backup's recipients
    #[arg(long, value_name = "FILE", group = "decryption")]
    pub identity: Option<PathBuf>,
    /// A file with the backup's passphrase [default: ask for it]
    #[arg(long, value_name = "FILE", group = "decryption")]
    pub passphrase_file: Option<PathBuf>,
    #[command(flatten)]
    pub state: State,
}

#[derive(Subcommand)]
pub enum StorageKey {
    /// Encrypt the whole database anew, with a new storage.key
    ///
    /// Run it on a controller's machine, and stop every controller first. If it is cut short, run it again.
    Rotate(State),
}

#[derive(Subcommand)]
pub enum Authority {
    /// Make a new authority, and move the nodes and the controllers to it
    ///
    /// Nobody enrols anew. An offline node moves when it connects, and an operator file moves with its next command.
    Rotate,
    /// Show who is still on the old authority
    Status,
    /// Refuse the old authority's certificates from now on
    ///
    /// The command refuses while anybody is still on the old authority.
    Retire {
        /// Lock out whoever has not moved
        #[arg(long)]
        force: bool,
    },
}

#[derive(Subcommand)]
pub enum Operator {
    /// Add an operator, and print its operator file
    ///
    /// The file holds the operator's private key, which the controller never has.
    #[command(after_help = OPERATOR)]
    Add {
        /// The name that the history and the audit show
        name: OperatorName,
        /// What the operator may do
        #[arg(long, value_enum)]
        role: Role,
        /// Confine the operator to the nodes with this label, and to their stacks; may be repeated
        #[arg(long, value_name = "KEY=VALUE", value_parser = label)]
        select: Vec<(String, String)>,
    },
    /// List the operators
    List,
    /// Refuse an operator from now on
    ///
    /// Its open calls are cut. If you revoke admin, the server writes a new admin.toml.
    Revoke {
        /// The operator's name
        name: OperatorName,
    },
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Role {
    /// Reads everything but secrets
    Viewer,
    /// Also plans, without asking the nodes and without diffs
    Planner,
    /// Also deploys and runs commands, so it is root on its nodes
    Deployer,
    /// Also manages tokens, operators, feeds, webhooks, labels and backups
    Admin,
}

#[derive(Subcommand)]
pub enum Webhook {
    /// Send events to a URL from now on
    ///
    /// The command prints the secret that the requests are signed with, once.
    Add {
        /// A name for the webhook
        name: WebhookName,
        /// Where each event is POSTed
        url: String,
        /// Only this kind of event, such as group.needs_spare, or the kinds that start so, such as member; may be repeated
        #[arg(long = "event", value_name = "KIND")]
        kinds: Vec<String>,
    },
    /// List the webhooks, and why any is failing
    List,
    /// Remove a webhook
    Remove {
        /// The webhook's name
        name: WebhookName,
    },
}

#[derive(Subcommand)]
pub enum Feed {
    /// Add a feed, and fetch it
    Add {
        /// Templates read it as feeds.NAME
        name: FeedName,
        /// http://…, https://…, or an absolute path on the controller
        uri: String,
        /// The time between fetches [default: it is read once]
        #[arg(long, value_name = "DURATION", value_parser = duration, allow_hyphen_values = true)]
        poll: Option<Duration>,
        /// Spread a new document over the nodes: each waits for a random time up to this
        #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = duration_or_zero)]
        max_random_wait: Duration,
        /// What the document holds
        #[arg(long, value_enum, default_value_t = FeedFormat::Data)]
        format: FeedFormat,
    },
    /// Say which confined operators may read a feed
    ///
    /// A new feed is shared with none of them.
    #[command(group = clap::ArgGroup::new("with").required(true))]
    Share {
        /// The feed's name
        name: FeedName,
        /// The operators who are confined to these labels
        #[arg(value_name = "KEY=VALUE", value_parser = label, group = "with")]
        labels: Vec<(String, String)>,
        /// Every confined operator
        #[arg(long, group = "with")]
        all: bool,
        /// No confined operator
        #[arg(long, group = "with")]
        none: bool,
    },
    /// List the feeds
    List,
    /// Show a feed's last good document, and why the last fetch failed
    Show {
        /// The feed's name
        name: FeedName,
        /// Show the part that this node gets
        #[arg(long, value_name = "NODE")]
        node: Option<NodeName>,
    },
    /// Fetch a feed now
    ///
    /// The command exits with 1 unless the document is good.
    Refresh {
        /// The feed's name
        name: FeedName,
    },
    /// Remove a feed
    ///
    /// The stacks that read it keep the document that they have.
    Remove {
        /// The feed's name
        name: FeedName,
    },
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum FeedFormat {
    /// JSON or YAML
    Data,
    /// Mesos's profile_matrix
    DiskProfiles,
}
