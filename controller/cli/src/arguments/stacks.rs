//! The options of the commands that work on stacks, and of those that start runs.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use stoker_model::names::{NodeName, StackName};

use super::values::{NodeOrLabel, duration, label, node_or_label, past_time};

#[derive(Args, Clone)]
pub struct Sources {
    /// The stack file or Heat template, or a folder that holds stack.yaml
    pub file: PathBuf,
    /// Which of the file's `stages` to use; the stack is then named NAME-STAGE
    #[arg(long, value_name = "STAGE")]
    pub stage: Option<StackName>,
    /// A parameter's value; may be repeated, and wins over -f. A secret parameter also takes NAME=@FILE
    #[arg(short = 'p', long = "param", value_name = "NAME=VALUE")]
    pub params: Vec<String>,
    /// A YAML map of parameters, which may be encrypted with SOPS; may be repeated, and later files win
    #[arg(short = 'f', long = "params-file", value_name = "PARAMS.yaml")]
    pub files: Vec<PathBuf>,
    /// A Heat environment file; may be repeated, and later files win
    #[arg(short = 'e', long = "environment", value_name = "HEAT-ENV.yaml", help_heading = "Heat templates")]
    pub environments: Vec<PathBuf>,
    /// A label that a node must have to be a Heat template's server; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = label, conflicts_with = "all", help_heading = "Heat templates")]
    pub select: Vec<(String, String)>,
    /// Let a Heat template's servers take any node
    #[arg(long, help_heading = "Heat templates")]
    pub all: bool,
    /// Leave these resources of a Heat template to others; may be repeated
    #[arg(long, value_name = "KIND", value_delimiter = ',', help_heading = "Heat templates")]
    pub unmanaged: Vec<CloudResources>,
    /// A block device that the servers' nodes have in the place of a volume; may be repeated. Scripts may format it
    #[arg(long = "device", value_name = "PATH", help_heading = "Heat templates")]
    pub devices: Vec<String>,
    /// Run the load balancers on this node [default: a free node for each]
    #[arg(long, value_name = "NODE", help_heading = "Heat templates")]
    pub balancer: Option<NodeName>,
    /// Have a free node take the place of a server that has been failing for so long
    #[arg(long, value_name = "DURATION", value_parser = duration, help_heading = "Heat templates")]
    pub replace_after: Option<Duration>,
    /// Deploy the stack under this name [default: the name in the file, or a Heat template's file name]
    #[arg(long)]
    pub name: Option<StackName>,
    /// Take a secret parameter from the environment variable VAR; may be repeated [default VAR: NAME, as is or in capitals]
    #[arg(long, value_name = "NAME[=VAR]")]
    pub secret_env: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum CloudResources {
    SecurityGroups,
    Balancers,
}

#[derive(Args)]
pub struct Deploy {
    #[command(flatten)]
    pub sources: Sources,
    /// For each parameter that is left out, keep the value that the current revision was given
    #[arg(long, conflicts_with = "reset_params")]
    pub reuse_params: bool,
    /// For each parameter that is left out, take its default
    #[arg(long)]
    pub reset_params: bool,
    /// Give a parameter with `generate` a new value; may be repeated
    #[arg(long, value_name = "NAME")]
    pub rotate: Vec<String>,
    /// Apply a step although it has not changed: run its script, and restart its services; may be repeated
    #[arg(long, value_name = "STEP")]
    pub rerun: Vec<String>,
    /// Change only this node, or the nodes with this label, and then await `promote`; may be repeated
    #[arg(long, value_name = "NODE|KEY=VALUE", value_parser = node_or_label, value_delimiter = ',')]
    pub limit: Vec<NodeOrLabel>,
    /// Leave a failed update in place
    #[arg(long)]
    pub no_rollback: bool,
    /// Leave offline nodes out; they catch up when they return
    #[arg(long)]
    pub skip_offline: bool,
    /// Allow a change that runs an `undo`, drops a `once` step, removes a package, empties a group, or replaces every step
    #[arg(long)]
    pub allow_removal: bool,
    /// A member, by name or address, to take out of its counted group; may be repeated
    #[arg(long, value_name = "NODE")]
    pub remove: Vec<String>,
    #[command(flatten)]
    pub following: Following,
}

#[derive(Args)]
pub struct Apply {
    #[command(flatten)]
    pub deploy: Deploy,
    /// A label that this machine has from now on, for templates and optional groups; may be repeated
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = label)]
    pub labels: Vec<(String, String)>,
}

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    pub sources: Sources,
    /// Only on this node, or on the nodes with this label; may be repeated
    #[arg(long, value_name = "NODE|KEY=VALUE", value_parser = node_or_label, value_delimiter = ',')]
    pub limit: Vec<NodeOrLabel>,
    /// Leave offline nodes out
    #[arg(long)]
    pub skip_offline: bool,
    /// Let the package manager remove packages that no step declares absent
    #[arg(long)]
    pub allow_removal: bool,
    #[command(flatten)]
    pub following: Following,
}

impl From<Run> for Deploy {
    fn from(Run { sources, limit, skip_offline, allow_removal, following }: Run) -> Self {
        Self { limit, skip_offline, allow_removal, following, ..sources.into() }
    }
}

impl From<Sources> for Deploy {
    fn from(sources: Sources) -> Self {
        Self {
            sources,
            reuse_params: false,
            reset_params: false,
            rotate: Vec::new(),
            rerun: Vec::new(),
            limit: Vec::new(),
            no_rollback: false,
            skip_offline: false,
            allow_removal: false,
            remove: Vec::new(),
            following: Following::default(),
        }
    }
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum PlanFormat {
    Text,
    /// For a pull request
    Markdown,
}

#[derive(Args)]
pub struct Render {
    #[command(flatten)]
    pub sources: Sources,
    /// Render for this node of the fleet [default: for a made-up node of each group, in a folder with the group's name]
    #[arg(long, value_name = "NODE")]
    pub node: Option<NodeName>,
    /// A new or empty folder, or one that `render` has written before
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
}

#[derive(Args)]
pub struct Promote {
    /// The stack's name
    pub stack: String,
    /// Refuse if this is not the revision that awaits promotion
    pub revision: Option<u32>,
    /// Update only this node too, or the nodes with this label, and await `promote` again; may be repeated
    #[arg(long, value_name = "NODE|KEY=VALUE", value_parser = node_or_label, value_delimiter = ',')]
    pub limit: Vec<NodeOrLabel>,
    /// Leave offline nodes out; they catch up when they return
    #[arg(long)]
    pub skip_offline: bool,
    /// Allow a change that runs an `undo`, drops a `once` step, removes a package, empties a group, or replaces every step
    #[arg(long)]
    pub allow_removal: bool,
    #[command(flatten)]
    pub following: Following,
}

#[derive(Args)]
pub struct Restart {
    /// The stack's name
    pub stack: String,
    /// Only this step's services; may be repeated
    #[arg(long = "step", value_name = "STEP")]
    pub steps: Vec<String>,
    /// Only on this node; may be repeated
    #[arg(long = "node", value_name = "NODE", value_delimiter = ',')]
    pub nodes: Vec<NodeName>,
    /// Leave offline nodes out
    #[arg(long)]
    pub skip_offline: bool,
    #[command(flatten)]
    pub following: Following,
}

#[derive(Args, Default)]
pub struct Following {
    /// Fail the run if it takes longer than this, such as 10m
    #[arg(long, value_name = "DURATION", value_parser = duration)]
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
    /// A stack's name, or a run's id
    pub stack: String,
    /// Only this step's logs
    #[arg(long, value_name = "STEP")]
    pub step: Option<String>,
    /// Only this node's logs
    #[arg(long, value_name = "NODE")]
    pub node: Option<String>,
    /// Print this service's journal instead, from every node that has it
    #[arg(long, value_name = "UNIT", conflicts_with = "step")]
    pub service: Option<String>,
    /// Start the journal so long ago, or at this time in UTC [default: each node's last 100 lines]
    #[arg(long, value_name = "DURATION|TIME", value_parser = past_time, requires = "service")]
    pub since: Option<i64>,
    /// Go on printing until the run ends; a journal, until Ctrl-C
    #[arg(short, long)]
    pub follow: bool,
}

#[derive(Args)]
#[command(group(clap::ArgGroup::new("where").required(true).args(["select", "nodes", "all"])))]
pub struct Exec {
    /// Only on nodes with this label; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = label)]
    pub select: Vec<(String, String)>,
    /// Only on this node; may be repeated
    #[arg(long = "node", value_name = "NODE", value_delimiter = ',')]
    pub nodes: Vec<NodeName>,
    /// On every node
    #[arg(long)]
    pub all: bool,
    /// On at most so many nodes at once. After a failure, no further node starts
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub batch: Option<u32>,
    /// Leave offline nodes out, and do not wait for them
    #[arg(long)]
    pub skip_offline: bool,
    /// How long the command may take, with any wait for an offline node
    #[arg(long, value_name = "DURATION", default_value = "30m", value_parser = duration)]
    pub timeout: Duration,
    /// The program and its arguments. No shell reads them; for a pipe or a variable, use `sh -c '…'`
    #[arg(last = true, required = true)]
    pub command: Vec<String>,
}
