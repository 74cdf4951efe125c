//! One controller on the loopback address, with simulated agents. They all run on one thread of this process.

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use prost::Message;
use stoker_proto::{JoinToken, TOKEN_PREFIX};
use tokio::task::JoinSet;

use crate::measure::{median, memory, row, seconds, time, timed};
use crate::simulated::{Agent, Fleet};
use lab::command::{self, until};

/// How many enrol at once.
const ENROLLING: usize = 64;

/// Each step waits for the one before on all nodes.
fn stack() -> String {
    let step = |number: usize| {
        let needs = if number > 1 { format!("s{}", number - 1) } else { String::new() };
        let env =
            "{MASTERS: \"{{ groups.masters | join(',', attribute='address') }}\", VERSION: '{{ params.version }}'}";
        format!("  s{number}: {{nodes: all, needs: [{needs}], env: {env}, run: 'true'}}\n")
    };
    format!(
        "name: fleet\nparams: {{version: {{}}}}\ngroups: {{all: {{select: {{}}}}, masters: {{select: {{}}, count: 3}}}}\nsteps:\n{}",
        String::from_iter((1..=4).map(step))
    )
}

struct Server<'a> {
    programs: &'a Path,
    folder: tempfile::TempDir,
    address: String,
    process: Option<Child>,
}

impl Server<'_> {
    fn controller(&self, arguments: &str) -> Command {
        let mut command = Command::new(self.programs.join("controller"));
        command.args(arguments.split(' ')).current_dir(&self.folder).env("STOKER_CONFIG", "state/admin.toml");
        command
    }

    fn start(&mut self) -> anyhow::Result<()> {
        let mut serve = self.controller(&format!("serve --state-dir state --listen {}", self.address));
        self.process = Some(serve.stderr(File::create(self.folder.path().join("log"))?).spawn()?);
        until("the controller", || command::output(&mut self.controller("token list")).ok()).map(drop)
    }

    fn kill(&mut self) -> std::io::Result<()> {
        self.process.take().map_or(Ok(()), |mut process| process.kill().and_then(|()| process.wait()).map(drop))
    }

    fn read(&self, file: &str) -> anyhow::Result<String> {
        Ok(fs::read_to_string(format!("/proc/{}/{file}", self.process.as_ref().context("it is not running")?.id()))?)
    }

    /// In KiB.
    fn memory(&self, field: &str) -> anyhow::Result<f64> {
        memory(&self.read("status")?, field)
    }

    /// In hundredths of a second.
    fn processor_time(&self) -> anyhow::Result<f64> {
        self.read("stat")?.split(' ').skip(13).take(2).map(|ticks| Ok(ticks.parse::<f64>()?)).sum()
    }
}

impl Drop for Server<'_> {
    fn drop(&mut self) {
        let _ = self.kill();
    }
}

pub fn run(programs: &Path) -> anyhow::Result<()> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    ensure!(most > 11_000, "10,000 agents need more than the {most} files that a process may open here");
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    let (small, large) = (with_agents(1_000, programs)?, with_agents(10_000, programs)?);
    row("an update of 10,000 against one of 1,000", format_args!("{:.1} times as long", large.div_duration_f64(small)));
    Ok(())
}

/// Gives the time of an update.
fn with_agents(count: usize, programs: &Path) -> anyhow::Result<Duration> {
    let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string();
    let mut server =
        Server { programs, folder: tempfile::tempdir_in("/var/tmp")?, address: address.clone(), process: None };
    fs::write(server.folder.path().join("stack.yaml"), stack())?;
    server.start()?;
    let (token, alone) = (command::output(&mut server.controller("token create"))?, server.memory("VmRSS")?);
    let token =
        JoinToken::decode(BASE64_URL_SAFE_NO_PAD.decode(token.trim().trim_start_matches(TOKEN_PREFIX))?.as_slice())?;
    let admin: toml::Table = fs::read_to_string(server.folder.path().join("state/admin.toml"))?.parse()?;
    let authority = admin.get("authority").and_then(toml::Value::as_str).context("admin.toml has no authority")?.into();
    let fleet = Arc::new(Fleet { address, authority, secret: token.secret, ..Fleet::default() });

    let (_running, stopped) = tokio::sync::oneshot::channel::<()>();
    let (runtime, agents) = (tokio::runtime::Builder::new_current_thread().enable_all().build()?, fleet.clone());
    std::thread::spawn(move || runtime.block_on(async { tokio::join!(enrol(agents, count), stopped) }));
    let all_connect = || timed(|| await_count(|| fleet.connected.load(Relaxed), count));
    row(&format!("{count} simulated agents enrol and connect"), seconds(all_connect()?));

    let each = |field| anyhow::Ok((server.memory(field)? - alone) / count as f64);
    row("  the controller's memory for each", format_args!("{:.1} KiB", each("VmRSS")?));

    let mut version = 0;
    let deploy = |version: usize, says: &str| {
        time(&mut server.controller(&format!("deploy . -p version={version}")), &format!("{} {says}", count * 4))
    };
    let first = deploy(version, "changed")?;
    let changed = median(3, || {
        version += 1;
        deploy(version, "changed")
    })?;
    let unchanged = deploy(version, "unchanged")?;
    row(
        "  four steps with barriers",
        format_args!("first {}, an update {}, unchanged {}", seconds(first), seconds(changed), seconds(unchanged)),
    );
    let [status, nodes] = [("status fleet", "healthy"), ("nodes", "online")]
        .map(|(arguments, says)| median(3, || time(&mut server.controller(arguments), says)));
    row("  `status` and `nodes`", format_args!("{} and {}", seconds(status?), seconds(nodes?)));
    let before = server.processor_time()?;
    std::thread::sleep(Duration::from_secs(10));
    row(
        "  the controller's memory for each, after those",
        format_args!("{:.1} KiB, at its peak {:.1} KiB", each("VmRSS")?, each("VmHWM")?),
    );
    row("  the idle controller", format_args!("{:.1}% of a core", (server.processor_time()? - before) / 10.0));

    let applied = || fleet.applied.load(Relaxed);
    let before = applied();
    command::output(&mut server.controller("deploy . -p version=last --detach"))?;
    await_count(applied, before + count * 3 / 2)?;
    server.kill()?;
    let killed = Instant::now();
    until("the agents to notice", || (fleet.connected.load(Relaxed) == 0).then_some(()))?;
    server.start()?;
    all_connect()?;
    let back = killed.elapsed();
    time(&mut server.controller("status fleet --wait"), &format!("{} changed", count * 4))?;
    let (done, repeated) = (applied() - before, fleet.repeated.load(Relaxed));
    ensure!(done == count * 4 && repeated == 0, "{done} tasks were carried out, {repeated} of them twice");
    row("  after a kill in mid-run", format_args!("all back in {}; no task lost or repeated", seconds(back)));
    Ok(changed)
}

fn await_count(count: impl Fn() -> usize, wanted: usize) -> anyhow::Result<()> {
    let began = Instant::now();
    while count() < wanted {
        ensure!(began.elapsed() < Duration::from_secs(300), "only {} of {wanted} came", count());
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}

async fn enrol(fleet: Arc<Fleet>, count: usize) {
    let (mut numbers, mut enrolling) = (0..count as u32, JoinSet::new());
    loop {
        enrolling.extend(
            numbers.by_ref().take(ENROLLING - enrolling.len()).map(|number| Agent::enrol(fleet.clone(), number)),
        );
        match enrolling.join_next().await {
            Some(Ok(Ok(agent))) => drop(tokio::spawn(agent.run())),
            Some(Ok(Err(error))) => eprintln!("lab: a simulated agent could not enrol: {error:#}"),
            Some(Err(_)) | None => return,
        }
    }
}
