//! The operator: deploys one version after another, and follows each to its end whatever happens to the command.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use fastrand::Rng;
use serde_json::Value as Json;

use super::Arena;
use super::audit::Audit;
use crate::command::until;

/// A command that takes longer follows a run that does not end.
const ENDLESS: Duration = Duration::from_secs(15 * 60);

pub struct Operator<'a> {
    arena: &'a Arena,
    rng: Rng,
    folder: PathBuf,
    version: usize,
    pub audit: Audit<'a>,
}

impl<'a> Operator<'a> {
    pub fn new(arena: &'a Arena, rng: Rng) -> anyhow::Result<Self> {
        let folder = arena.cluster.site.folder().join("operator");
        fs::create_dir(&folder)?;
        fs::write(folder.join("stack.yaml"), include_str!("stack.yaml"))?;
        Ok(Self { arena, rng, folder, version: 0, audit: Audit::new(arena) })
    }

    /// One in five deployments has a script that fails, and one in eight reboots the nodes.
    pub fn deploy_until_calm(&mut self) -> anyhow::Result<()> {
        while !self.arena.calm.load(Ordering::Relaxed) {
            let fails = self.rng.u8(..5) == 0;
            let reboots = self.rng.u8(..8) == 0;
            self.deploy(fails, reboots)?;
        }
        Ok(())
    }

    pub fn deploy_in_calm(&mut self) -> anyhow::Result<()> {
        let cluster = &self.arena.cluster;
        cluster
            .nodes
            .iter()
            .try_for_each(|node| node.await_boot().and_then(|()| cluster.await_state(node, "online")))?;
        ensure!(self.deploy(false, false)?, "a deployment without faults did not succeed");
        Ok(())
    }

    /// Tells whether it succeeded.
    fn deploy(&mut self, fails: bool, reboots: bool) -> anyhow::Result<bool> {
        self.version += 1;
        let version = self.version.to_string();
        let status = if fails { 3 } else { 0 };
        let mut result =
            self.follow(&format!("deploy . -p version={version} -p status={status} -p reboot={reboots}"))?;
        while result.is_none() {
            result = self.follow("status chaos --wait")?;
        }
        let result = result.unwrap_or_default();
        let is_this_version = result["what"]
            .as_str()
            .is_some_and(|what| what.ends_with(&format!("version={version}")) || self.version == 1);
        let succeeded = result["state"] == "succeeded" && result["cause"] == "deploy" && is_this_version;
        if succeeded {
            for node in &self.arena.cluster.nodes {
                let serves = || node.sh("curl -sf http://127.0.0.1:8080/").ok().filter(|served| *served == version);
                until(&format!("{} to serve version {version}, whose deployment has succeeded", node.name), serves)?;
            }
        }
        self.audit.ended_runs()?;
        Ok(succeeded)
    }

    /// Gives the run's result, or `None` if the command was killed or never got as far as a run.
    fn follow(&self, arguments: &str) -> anyhow::Result<Option<Json>> {
        let out = self.folder.join("out");
        let err = self.folder.join("err");
        let started = Instant::now();
        let mut command = self.arena.cluster.operator();
        command.args(arguments.split(' ')).arg("--json").current_dir(&self.folder).stdin(Stdio::null());
        *self.arena.client.lock() = Some(command.stdout(File::create(&out)?).stderr(File::create(&err)?).spawn()?);
        let status = loop {
            std::thread::sleep(Duration::from_millis(50));
            let mut client = self.arena.client.lock();
            let child = client.as_mut().context("the command has gone")?;
            if let Some(status) = child.try_wait()? {
                *client = None;
                break status;
            }
            if started.elapsed() > ENDLESS {
                child.kill()?;
                anyhow::bail!("a run did not end:\n{}", fs::read_to_string(&err)?);
            }
        };
        let result = serde_json::from_slice::<Json>(&fs::read(out)?).ok();
        let said = fs::read_to_string(err)?;
        let Some(code) = status.code() else { return Ok(None) };
        ensure!(result.is_some() || !said.contains("(run "), "`{arguments}` lost the run that it followed:\n{said}");
        let succeeded =
            result.as_ref().is_some_and(|run| run["state"] == "succeeded" && run["cause"] != "automatic_rollback");
        ensure!((code == 0) == succeeded, "`{arguments}` exited with {code}:\n{said}");
        Ok(result)
    }
}
