//! The options of the commands that work on nodes and tokens.

use std::time::Duration;

use clap::{Args, Subcommand};
use stoker_model::names::NodeName;

use super::Following;
use super::values::{duration, label, ssh_url};

const TOKEN: &str = "Examples:
  controller token create --label role=web --uses 3 --ttl 10m";

const ADD: &str = "Examples:
  controller node add ssh://root@web-1 ssh://admin@10.0.0.7:2222 --label role=web";

#[derive(Subcommand)]
pub enum Node {
    /// Install the agent on machines that already exist, and enrol them
    ///
    /// Your own `ssh` and its configuration are used. The user must be root, or be allowed `sudo` without a password.
    #[command(after_help = ADD)]
    Add(AddNodes),
    /// Show a node's labels, facts and health
    Show {
        /// The node's name
        name: NodeName,
    },
    /// Change a node's labels
    ///
    /// If that affects a stack, the command says how, and asks first.
    Label {
        /// The node's name
        name: NodeName,
        /// The labels to set
        #[arg(value_name = "KEY=VALUE", value_parser = label, required_unless_present = "unset")]
        labels: Vec<(String, String)>,
        /// A label to take away; may be repeated
        #[arg(long, value_name = "KEY")]
        unset: Vec<String>,
        /// Do not ask first
        #[arg(short, long)]
        yes: bool,
        /// Only show the effect
        #[arg(long, conflicts_with = "yes")]
        dry_run: bool,
        /// Allow a change that runs an `undo`, drops a `once` step, or empties a group
        #[arg(long)]
        allow_removal: bool,
        /// Change the labels even if one of the node's stacks cannot be rendered afterwards, as when a second change follows
        #[arg(long)]
        force: bool,
    },
    /// Take a node out of service, for maintenance
    ///
    /// The node is taken out of traffic, and its services stop. It keeps its files, its data and its place in each group.
    /// It stays drained through a reboot, and counts against every rollout's batch.
    Drain {
        /// The node's name
        name: NodeName,
        #[command(flatten)]
        following: Following,
    },
    /// Put a drained node back in service
    ///
    /// The node catches up with what it has missed, starts its services, and returns to traffic.
    Resume {
        /// The node's name
        name: NodeName,
        #[command(flatten)]
        following: Following,
    },
    /// Have a spare take a node's place
    ///
    /// This applies to the node's groups that have a `count`.
    Replace {
        /// The node's name
        name: NodeName,
        /// Take back a request that still waits for a spare
        #[arg(long)]
        cancel: bool,
    },
    /// Let other stacks take nodes that were a Heat template's servers
    ///
    /// Wipe them first: what the template's scripts wrote is still there.
    Release {
        /// The nodes' names
        #[arg(required = true)]
        names: Vec<NodeName>,
    },
    /// Remove a node from the fleet for good
    ///
    /// Its key is refused from then on, and its name is free. Nothing on the machine is stopped.
    Remove {
        /// The node's name
        name: NodeName,
    },
}

#[derive(Args)]
pub struct AddNodes {
    /// The machines. Each node is named after its machine's host name
    #[arg(value_name = "ssh://[USER@]HOST[:PORT]", value_parser = ssh_url, required = true)]
    pub machines: Vec<String>,
    /// A label for each of the nodes; may be repeated
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = label)]
    pub labels: Vec<(String, String)>,
    /// Where a .deb or .rpm of the agent is, as URL or URL#sha256=HEX; may be repeated [default: the controller's own]
    #[arg(long = "package-url", value_name = "URL")]
    pub package_urls: Vec<String>,
    /// An HTTP proxy through which the machines reach the controller, as http://[USER:PASSWORD@]HOST:PORT
    #[arg(long, value_name = "URL")]
    pub controller_proxy: Option<String>,
}

#[derive(Subcommand)]
pub enum Token {
    /// Print a new join token
    ///
    /// The token is all that is printed. Give it to `stoker-agent join` on each machine.
    #[command(after_help = TOKEN)]
    Create(NewToken),
    /// List the tokens, without their secrets
    List,
    /// Let no more nodes join with a token
    ///
    /// The nodes that have joined with it stay.
    Revoke {
        /// The id that `token list` shows, or the token itself
        token: String,
    },
}

#[derive(Args)]
pub struct NewToken {
    /// A label for every node that joins with it; may be repeated
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = label)]
    pub labels: Vec<(String, String)>,
    /// How many nodes may join with it [default: any number]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub uses: Option<u32>,
    /// How long the token is valid
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = duration)]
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
    /// An HTTP proxy through which the machines reach the controller, as http://[USER:PASSWORD@]HOST:PORT
    #[arg(long, value_name = "URL")]
    pub controller_proxy: Option<String>,
}
