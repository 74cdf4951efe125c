//! `apply` and `--local`: this machine as a fleet of one.
//!
//! A server on the loopback address and an agent run as transient units, for as long as a command or a run needs them.
//! They are the ordinary ones, with their state in one folder.

mod units;

use std::fs::{self, DirBuilder, File};
use std::io;
use std::net::{IpAddr, Ipv4Addr, UdpSocket};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Context;
use stoker_model::folders;
use stoker_proto::{LabelRequest, Nothing, RevokeTokenRequest, RunState, RunSummary};

pub use self::units::is_local_agent;
use self::units::{AGENT, SERVER};
use super::arguments::{Apply, Command, NewToken};
use super::client::{self, Client};
use super::progress::Progress;
use super::{Failure, Outcome, deploy, fleet, follow, text};

/// How long the agent may take to connect.
const CONNECTING: Duration = Duration::from_secs(20);

/// And to report on the steps.
const REPORTING: Duration = Duration::from_secs(5);

/// A command's use of the server and the agent.
pub struct Local {
    pub client: Client,
    /// Each command has a shared lock on it, so the last one knows that it is.
    users: File,
}

fn path(name: &str) -> PathBuf {
    Path::new(folders::LOCAL).join(name)
}

pub fn has_state() -> bool {
    Path::new(folders::LOCAL).exists()
}

impl Local {
    pub async fn start() -> Outcome<Self> {
        require_fit_machine()?;
        let failed = |error: io::Error| Failure::Failed(format!("{}: {error}", folders::LOCAL));
        DirBuilder::new().recursive(true).mode(0o700).create(folders::LOCAL).map_err(failed)?;
        let _turn = take_turn().map_err(failed)?;
        let users = File::create(path("users.lock")).map_err(failed)?;
        users.lock_shared().map_err(failed)?;

        let is_running = units::are_running()?;
        if !is_running {
            units::stop()?;
            units::install_programs().map_err(failed)?;
            units::label_programs();
            let state_dir = path("controller").display().to_string();
            SERVER.start(&["serve", "--only-this-machine", "--listen", "127.0.0.1:0", "--state-dir", &state_dir])?;
        }
        let mut client = Client::connect(Some(&path("controller/admin.toml"))).await?;
        if !is_running {
            join(&mut client).await?;
            AGENT.start(&["--state-dir", folders::LOCAL_AGENT, "run"])?;
        }
        await_agent(&mut client).await?;
        Ok(Self { client, users })
    }

    /// Until the agent has reported, the server has only the health that it stored when it last ran.
    pub async fn await_health(&mut self) -> Outcome {
        let since = Instant::now();
        for run in
            self.client.api.list_stacks(Nothing {}).await?.into_inner().stacks.into_iter().filter_map(|it| it.last_run)
        {
            while follow::fetch_nodes(&self.client, &run.stack).await?.awaits_health && since.elapsed() < REPORTING {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        }
        Ok(())
    }

    /// Stops the server and the agent, unless another command or a run still needs them.
    pub async fn finish(mut self) -> Outcome {
        let _turn = take_turn().context("cannot lock the state folder")?;
        if self.users.try_lock().is_ok() && running(&mut self.client).await?.is_empty() {
            units::stop()?;
        }
        Ok(())
    }
}

/// For `apply` and `--local`. The operator has another controller in mind, or the command would act on the fleet's.
pub fn refuse_other_targets(command: &Command, config: Option<&Path>) -> Outcome {
    let why = match command {
        _ if config.is_some() => {
            "`apply` and --local work on this machine, and take no --config; to reach a fleet, use `deploy`".into()
        }
        Command::Serve(_) | Command::Restore(_) | Command::StorageKey(_) => {
            format!(
                "this command takes no --local; for this machine's stacks, pass --state-dir {}",
                path("controller").display()
            )
        }
        _ => return Ok(()),
    };
    Err(Failure::BadInput(why))
}

/// One command at a time starts or stops the units.
fn take_turn() -> io::Result<File> {
    let turn = File::create(path("turn.lock"))?;
    turn.lock().map(|()| turn)
}

fn require_fit_machine() -> Outcome {
    let refuse = |why: &str| Err(Failure::BadInput(why.into()));
    if !nix::unistd::geteuid().is_root() {
        return refuse("deploying to this machine needs root; use sudo");
    }
    if !Path::new("/run/systemd/system").exists() {
        return refuse("this machine does not run systemd, which steps need");
    }
    if fs::exists(Path::new(folders::AGENT).join("identity.json")).map_err(anyhow::Error::from)? {
        return refuse(
            "this machine is enrolled, so its controller decides what runs here; deploy through that one, or run `stoker-agent leave` first",
        );
    }
    Ok(())
}

/// The server has another port on each start, and the agent learns it from a token.
async fn join(client: &mut Client) -> Outcome {
    // Joining again gives a node the token's labels.
    let nodes = client.api.list_nodes(Nothing {}).await?.into_inner().nodes;
    // A copy of this machine's disk goes on as the same node, whatever its host name.
    let name = nodes.first().map(|node| format!("--name={}", node.name));
    let token = NewToken {
        labels: nodes.into_iter().flat_map(|node| node.labels).collect(),
        uses: Some(1),
        ttl: Duration::from_secs(60),
    };
    let token = fleet::create_token(client, token).await?.text;
    let address = own_address().unwrap_or(Ipv4Addr::LOCALHOST.into()).to_string();
    let mut arguments = vec!["--state-dir", folders::LOCAL_AGENT, "join", "--address", &address, "-"];
    arguments.extend(name.as_deref());
    AGENT.run(&arguments, &token)?;
    client.api.revoke_token(RevokeTokenRequest { token }).await?;
    Ok(())
}

/// The one that leads to the default route. Connecting a UDP socket sends nothing.
fn own_address() -> io::Result<IpAddr> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    socket.connect((Ipv4Addr::new(192, 0, 2, 1), 9))?;
    Ok(socket.local_addr()?.ip())
}

async fn await_agent(client: &mut Client) -> Outcome {
    let since = Instant::now();
    while !client.api.list_nodes(Nothing {}).await?.into_inner().nodes.iter().any(|node| node.online) {
        if since.elapsed() > CONNECTING {
            return Err(Failure::Failed(format!("the agent has not connected; see `journalctl -u {}`", AGENT.name)));
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    Ok(())
}

async fn running(client: &mut Client) -> Outcome<Vec<RunSummary>> {
    let stacks = client.api.list_stacks(Nothing {}).await?.into_inner().stacks;
    Ok(stacks.into_iter().filter_map(|stack| stack.last_run).filter(|run| run.state() == RunState::Running).collect())
}

pub async fn apply(options: Apply, connect: impl Future<Output = Outcome<Client>>, json: bool) -> Outcome {
    let labels = fleet::labels(options.labels)?;
    let (mut client, stack) = deploy::prepare(&options.deploy, connect).await?;
    while let Some(run) = running(&mut client).await?.into_iter().find(|run| run.stack == stack.request.name) {
        text::say(format!("{} has a run that has not ended, and it goes on first.", run.stack));
        follow::watch(&client, client::of_run(&run.id), Progress::for_stderr()).await?;
    }
    if !labels.is_empty() {
        let nodes = client.api.list_nodes(Nothing {}).await?.into_inner().nodes;
        let node = nodes.into_iter().next().unwrap_or_default().name;
        let allow_removal = options.deploy.allow_removal;
        client.api.label_node(LabelRequest { node, set: labels, allow_removal, ..LabelRequest::default() }).await?;
    }
    deploy::deploy(client, stack, &options.deploy.following, json).await
}
