//! Simulated agents, which all run on one thread of this process.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use lab::command::{self, until};
use lab::database::Database;
use lab::site::Site;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use prost::Message;
use stoker_proto::{JoinToken, TOKEN_PREFIX};
use tokio::task::JoinSet;

use crate::measure::{median, row, seconds, time, timed};
use crate::servers::Servers;
use crate::simulated::{Agent, Fleet};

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

pub fn run(postgres: bool, programs: &Path) -> anyhow::Result<()> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    ensure!(most > 11_000, "10,000 agents need more than the {most} files that a process may open here");
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    let site = Site::named(&format!("bench-{}-fleet", std::process::id()));
    let _keeper = site.build(&programs.join("lab"))?;
    let database = postgres.then(|| Database::boot(&site)).transpose()?;
    let measure = |count: usize| {
        let name = format!("fleet{count}");
        let url = database
            .as_ref()
            .map(|database| database.create(&name).map(|()| database.url_for_host(&name)))
            .transpose()?;
        // On a thread of its own, since later parts need the host's network.
        let on_network = || site.enter().and_then(|()| with_agents(count, postgres, Servers::start(url, programs)?));
        std::thread::scope(|scope| scope.spawn(on_network).join())
            .map_err(|_| anyhow::anyhow!("the benchmark has panicked"))?
    };
    let small = measure(1_000)?;
    let large = measure(10_000)?;
    row("an update of 10,000 against one of 1,000", format_args!("{:.1} times as long", large.div_duration_f64(small)));
    Ok(())
}

/// Gives the time of an update.
fn with_agents(count: usize, postgres: bool, mut server: Servers) -> anyhow::Result<Duration> {
    fs::write(server.folder.path().join("stack.yaml"), stack())?;
    let token = command::output(&mut server.controller("token create"))?;
    let alone = server.memory("VmRSS")?;
    let token =
        JoinToken::decode(BASE64_URL_SAFE_NO_PAD.decode(token.trim().trim_start_matches(TOKEN_PREFIX))?.as_slice())?;
    let admin: toml::Table = fs::read_to_string(server.folder.path().join("state0/admin.toml"))?.parse()?;
    let authority = admin.get("authority").and_then(toml::Value::as_str).context("admin.toml has no authority")?.into();
    let fleet = Arc::new(Fleet { addresses: token.addresses, authority, secret: token.secret, ..Fleet::default() });

    let (_running, stopped) = tokio::sync::oneshot::channel::<()>();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let agents = fleet.clone();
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
    let run = command::output(&mut server.controller("history fleet"))?;
    let run = run.lines().last().and_then(|line| line.split(' ').next()).unwrap_or_default().to_owned();
    let [of_run, of_nodes] = pages(&server, [&format!("runs/{run}"), "nodes"])?;
    row(
        "  the web page's answers for a run and for the nodes",
        format_args!("{} and {}", seconds(of_run), seconds(of_nodes)),
    );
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
    server.kill(0)?;
    let killed = Instant::now();
    until("the agents to notice", || (fleet.connected.load(Relaxed) == 0).then_some(()))?;
    if postgres {
        until("the takeover", || command::output(&mut server.controller("controllers")).ok())?;
        row("  the other controller takes over from a killed one", seconds(killed.elapsed()));
    } else {
        server.serve(0)?;
    }
    all_connect()?;
    let back = killed.elapsed();
    time(&mut server.controller("status fleet --wait"), &format!("{} changed", count * 4))?;
    let done = applied() - before;
    let repeated = fleet.repeated.load(Relaxed);
    ensure!(done == count * 4 && repeated == 0, "{done} tasks were carried out, {repeated} of them twice");
    row("  after a kill in mid-run", format_args!("all back in {}; no task lost or repeated", seconds(back)));
    Ok(changed)
}

fn pages(server: &Servers, paths: [&str; 2]) -> anyhow::Result<[Duration; 2]> {
    let link = command::output(&mut server.controller("web"))?;
    let (site, code) = link.trim().split_once("#/sign-in/").context("that is no link")?;
    let pass = command::output(Command::new("curl").args([
        "-fsS",
        "--noproxy",
        "*",
        "--data-raw",
        code,
        &format!("{site}sign-in"),
    ]))?;
    let header = format!("authorization: Bearer {}", pass.split('"').nth(3).unwrap_or_default());
    let ask = |path| {
        time(
            Command::new("curl").args(["-fsS", "--noproxy", "*", "-H", &header, &format!("{site}api/{path}")]),
            "simulated-",
        )
    };
    Ok([median(3, || ask(paths[0]))?, median(3, || ask(paths[1]))?])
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
    let mut numbers = 0..count as u32;
    let mut enrolling = JoinSet::new();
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
