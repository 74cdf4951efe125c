//! An operator: deploys one version after another, and follows each to its end whatever happens to the command.

use std::fs::{self, File};
use std::process::{ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use fastrand::Rng;
use serde_json::Value as Json;

use super::audit::Audit;
use super::{Arena, maintenance};
use crate::command::until;

/// A command that takes longer follows a run that does not end.
const ENDLESS: Duration = Duration::from_secs(15 * 60);

/// How many versions of the shop share a value of its `once_per`.
const VERSIONS_PER_SCHEMA: usize = 3;

const SERVERS_IN_TRAFFIC: &str =
    "echo show stat | socat - /run/haproxy-stoker.sock | awk -F, '$2 ~ /^n/ && $18 ~ /^UP/' | wc -l";

const BALANCER_STATE: &str = "echo show servers state | socat - /run/haproxy-stoker.sock; cat /etc/haproxy/*.state; \
    journalctl --output short-precise --unit haproxy --unit stoker-agent --lines 80";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stack {
    /// It has a balancer, a `once_per` step and promotion. Its operator also drains nodes, and restores the controller.
    Shop,
    /// It shares the shop's nodes, and reboots them too.
    Base,
}

impl Stack {
    pub fn name(self) -> &'static str {
        match self {
            Self::Shop => "shop",
            Self::Base => "base",
        }
    }

    fn port(self) -> u16 {
        match self {
            Self::Shop => 8080,
            Self::Base => 8081,
        }
    }
}

#[derive(Default)]
struct Release {
    fails: bool,
    reboots: bool,
    awaits_promotion: bool,
}

#[derive(PartialEq)]
enum Ending {
    Succeeded,
    Failed,
    /// The command started no run, and an earlier command's deploy succeeded.
    FollowedAnother,
}

pub struct Operator<'a> {
    arena: &'a Arena,
    stack: Stack,
    rng: Rng,
    version: usize,
    pub audit: Audit<'a>,
}

impl<'a> Operator<'a> {
    pub fn new(arena: &'a Arena, stack: Stack, rng: Rng) -> Self {
        Self { arena, stack, rng, version: 0, audit: Audit::new(arena, stack) }
    }

    pub fn deploy_until_calm(&mut self) -> anyhow::Result<()> {
        while !self.arena.is_calm() {
            // Only a controller on SQLite is restored in place.
            let restores = self.stack == Stack::Shop && self.arena.cluster.database.is_none() && self.one_in(8);
            if restores {
                maintenance::back_up(self.arena)?;
            }
            let release = Release { fails: self.one_in(5), reboots: self.one_in(8), awaits_promotion: self.one_in(4) };
            let succeeded = self.deploy(&release)? == Ending::Succeeded;
            if restores {
                maintenance::restore(self.arena)?;
            } else if self.stack == Stack::Shop && succeeded && self.one_in(4) {
                let nodes = self.arena.web_nodes();
                maintenance::drain_and_resume(self.arena, &nodes[self.rng.usize(..nodes.len())])?;
            }
        }
        Ok(())
    }

    fn one_in(&mut self, count: u8) -> bool {
        self.rng.u8(..count) == 0
    }

    pub fn deploy_in_calm(&mut self) -> anyhow::Result<()> {
        let cluster = &self.arena.cluster;
        for node in &cluster.nodes {
            node.await_boot()?;
            cluster.await_state(node, "online")?;
        }
        let mut ending = self.deploy(&Release::default())?;
        // The run of the last command that was killed may have started late, and turned this one away.
        if ending == Ending::FollowedAnother {
            ending = self.deploy(&Release::default())?;
        }
        let result = fs::read_to_string(self.arena.folder().join(self.stack.name()).with_extension("out"))?;
        ensure!(
            ending == Ending::Succeeded,
            "a deployment without faults did not succeed:\n{}{result}",
            self.last_said()?
        );
        Ok(())
    }

    fn deploy(&mut self, release: &Release) -> anyhow::Result<Ending> {
        let restores = self.arena.restores.read();
        self.version += 1;
        let name = self.stack.name();
        let version = self.version;
        let status = if release.fails { 3 } else { 0 };
        let mut deploy =
            format!("deploy {name}.yaml -p version={version} -p status={status} -p reboot={}", release.reboots);
        if self.stack == Stack::Shop {
            let promote = if release.awaits_promotion { "manual" } else { "automatic" };
            deploy += &format!(" -p promote={promote} -p schema={}", version / VERSIONS_PER_SCHEMA);
        }
        let mut result = self.run(&deploy)?;
        let is_this_version =
            result["what"].as_str().is_some_and(|what| what.ends_with(&format!("version={version}")) || version == 1);
        while result["state"] == "awaiting_promotion" {
            let command = if self.one_in(3) { "rollback" } else { "promote" };
            result = self.run(&format!("{command} {name}"))?;
        }
        let is_deployed = result["cause"] == "deploy" || result["cause"] == "promote";
        let succeeded = result["state"] == "succeeded" && is_deployed && is_this_version;
        if succeeded {
            self.await_serving()?;
        }
        self.audit.ended_runs(*restores)?;
        Ok(match (succeeded, is_this_version) {
            (true, _) => Ending::Succeeded,
            (false, false) if result["state"] == "succeeded" && is_deployed => Ending::FollowedAnother,
            (false, _) => Ending::Failed,
        })
    }

    /// What a success promises, once the nodes that a fault has struck since are back.
    fn await_serving(&self) -> anyhow::Result<()> {
        let version = self.version.to_string();
        let nodes = self.arena.web_nodes();
        for node in nodes {
            let request = format!("curl -sf http://127.0.0.1:{}/", self.stack.port());
            let serves = || node.sh(&request).ok().filter(|served| *served == version);
            until(
                &format!("{} to serve {} {version}, whose deployment has succeeded", node.name, self.stack.name()),
                serves,
            )?;
        }
        if self.stack == Stack::Shop {
            let in_traffic = || self.arena.balancer().sh(SERVERS_IN_TRAFFIC).ok()?.trim().parse::<usize>().ok();
            let all = until("every member to be in traffic", || in_traffic().filter(|count| *count == nodes.len()));
            all.with_context(|| {
                let on_balancer = self.arena.balancer().sh(BALANCER_STATE).unwrap_or_default();
                ["status shop", "events"].map(|command| self.arena.ask(command).unwrap_or_default()).concat()
                    + &on_balancer
            })?;
        }
        Ok(())
    }

    /// The result of the command's run. If the command started none, that of the stack's latest.
    fn run(&self, arguments: &str) -> anyhow::Result<Json> {
        let mut result = self.follow(arguments)?;
        if result.is_none() && self.last_said()?.contains("--rerun") {
            result = self.follow(&format!("{arguments} --rerun migrate"))?;
        }
        loop {
            match result {
                Some(result) => return Ok(result),
                None => result = self.follow(&format!("status {} --wait", self.stack.name()))?,
            }
        }
    }

    fn last_said(&self) -> anyhow::Result<String> {
        Ok(fs::read_to_string(self.arena.folder().join(self.stack.name()).with_extension("err"))?)
    }

    /// Gives the run's result, or `None` if the command was killed or never got as far as a run.
    fn follow(&self, arguments: &str) -> anyhow::Result<Option<Json>> {
        let folder = self.arena.folder();
        let [out, err] = ["out", "err"].map(|stream| folder.join(self.stack.name()).with_extension(stream));
        let mut command = self.arena.cluster.operator();
        command.args(arguments.split(' ')).arg("--json").current_dir(&folder).stdin(Stdio::null());
        let client = command.stdout(File::create(&out)?).stderr(File::create(&err)?).spawn()?;
        self.arena.clients.lock().insert(self.stack, client);
        let Some(code) = self.await_client()?.code() else { return Ok(None) };

        let result = serde_json::from_slice::<Json>(&fs::read(out)?).ok();
        let said = self.last_said()?;
        ensure!(result.is_some() || !said.contains("(run "), "`{arguments}` lost the run that it followed:\n{said}");
        let succeeded =
            result.as_ref().is_some_and(|run| run["state"] == "succeeded" && run["cause"] != "automatic_rollback");
        ensure!((code == 0) == succeeded, "`{arguments}` exited with {code}:\n{said}");
        Ok(result)
    }

    /// Meanwhile a fault may kill it.
    fn await_client(&self) -> anyhow::Result<ExitStatus> {
        let started = Instant::now();
        loop {
            thread::sleep(Duration::from_millis(50));
            let mut clients = self.arena.clients.lock();
            let client = clients.get_mut(&self.stack).context("the command has gone")?;
            if let Some(status) = client.try_wait()? {
                clients.remove(&self.stack);
                return Ok(status);
            }
            if started.elapsed() > ENDLESS {
                client.kill()?;
                bail!("a run did not end:\n{}", self.last_said()?);
            }
        }
    }
}
