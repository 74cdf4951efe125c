//! A process on a simulated machine: the disk and the host as the agent's code sees them.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use stoker_agent::worker::{Host, Waiting};
use stoker_model::job::Job;
use stoker_model::protocol::{AttemptId, Finding, Health, HealthProbe, ScriptEnding, TrafficScript};
use stoker_node::journal::{Disk, Entry, Journal};
use stoker_node::ledger::Ledger;
use stoker_node::state::StateDir;
use tokio::sync::watch;

use super::disk::Files;
use super::fate::{Blow, Fate};
use crate::model;

/// What a machine's processes share.
pub struct System {
    pub files: Files,
    pub node: model::Node,
    pub units: BTreeMap<AttemptId, Unit>,
    pub news: watch::Sender<()>,
    pub power_cut: bool,
    pub reboot_asked: bool,
}

#[derive(Clone, Copy)]
pub struct Unit {
    pub resume: bool,
    pub stopping: bool,
}

#[derive(Clone)]
pub struct Process {
    system: Arc<Mutex<System>>,
    fate: Arc<Fate>,
    boot: String,
    killed: Arc<AtomicBool>,
}

impl Process {
    pub fn new(system: &Arc<Mutex<System>>, fate: &Arc<Fate>, boot: String) -> Self {
        Self { system: system.clone(), fate: fate.clone(), boot, killed: Arc::default() }
    }

    pub fn journal(&self) -> Journal {
        Journal::on(Arc::new(self.clone()), ["/state", "/run"].map(|root| StateDir::new(root.into())))
    }

    /// Rust code cannot be stopped in mid-call, so a dead process runs on until it yields, and can do nothing.
    pub fn system(&self) -> io::Result<MutexGuard<'_, System>> {
        let system = self.system.lock().unwrap();
        if system.power_cut || self.killed.load(Ordering::Relaxed) { Err(io::Error::other("dead")) } else { Ok(system) }
    }

    /// As [`Self::system`], for a call that a crash may come before.
    pub fn point(&self) -> io::Result<MutexGuard<'_, System>> {
        match self.system().map(|_| self.fate.point())? {
            Some(Blow::Kill) => self.killed.store(true, Ordering::Relaxed),
            Some(Blow::PowerCut) => self.system()?.power_cut = true,
            None => {}
        }
        self.system()
    }
}

impl Disk for Process {
    fn size(&self, path: &Path) -> io::Result<u64> {
        Ok(self.system()?.files.file(path)?.len() as u64)
    }

    fn read(&self, path: &Path, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        let mut system = self.system()?;
        let rest = system.files.file(path)?.get(offset as usize..).unwrap_or_default();
        Ok(rest[..length.min(rest.len())].into())
    }

    fn list(&self, folder: &Path) -> io::Result<Vec<String>> {
        Ok(self.system()?.files.folder(folder)?.keys().cloned().collect())
    }

    fn make_folder(&self, folder: &Path) -> io::Result<()> {
        self.point()?.files.make_folder(folder)
    }

    fn create(&self, path: &Path) -> io::Result<()> {
        self.point()?.files.create(path)
    }

    fn append(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        self.point()?.files.append(path, bytes)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.point()?.files.rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.point()?.files.remove(path)
    }

    fn sync(&self, path: &Path) -> io::Result<()> {
        self.point()?.files.sync(path)
    }
}

#[async_trait::async_trait]
impl Host for Process {
    fn boot(&self) -> &str {
        &self.boot
    }

    fn generations(&self) -> BTreeMap<String, i64> {
        self.system.lock().unwrap().node.generations.clone()
    }

    async fn inspect(&self, job: Job) -> Finding {
        self.system.lock().unwrap().node.inspect(&job)
    }

    async fn preview(&self, job: Job, _: &mut Option<Ledger>) -> Finding {
        self.inspect(job).await
    }

    async fn probe(&self, probe: HealthProbe) -> Health {
        self.system.lock().unwrap().node.health(&probe)
    }

    fn run_traffic_script(&self, script: TrafficScript) -> BoxFuture<'static, ScriptEnding> {
        let ending = self.point().map(|mut system| system.node.run_traffic_script(&script));
        Box::pin(async { ending.unwrap_or(ScriptEnding::Failed("dead".into())) })
    }

    async fn await_readiness(&self, _: &Job, _: Waiting<'_>) -> anyhow::Result<()> {
        Ok(())
    }

    /// One step takes a while over it, and is not in the journal meanwhile.
    async fn fetch_files(&self, job: &Job, _: Waiting<'_>) -> anyhow::Result<()> {
        if job.step == "b" {
            tokio::time::sleep(std::time::Duration::from_millis(1500)).await;
        }
        Ok(())
    }

    async fn start_unit(&self, id: &AttemptId, _: &Job, resume: bool) -> anyhow::Result<()> {
        self.point()?.units.entry(id.clone()).or_insert(Unit { resume, stopping: false });
        anyhow::ensure!(!self.fate.loses_answer(), "systemd did not answer");
        Ok(self.point().map(drop)?)
    }

    async fn stop_unit(&self, id: &AttemptId) -> anyhow::Result<()> {
        self.point()?.units.entry(id.clone()).and_modify(|unit| unit.stopping = true);
        Ok(())
    }

    async fn is_alive(&self, id: &AttemptId) -> anyhow::Result<bool> {
        Ok(self.system()?.units.contains_key(id))
    }

    fn news(&self, _: &Entry) -> BoxStream<'static, ()> {
        let news = self.system.lock().unwrap().news.subscribe();
        stream::unfold(news, |mut news| async { news.changed().await.ok().map(|()| ((), news)) }).boxed()
    }

    async fn reboot(&self) -> anyhow::Result<()> {
        self.point()?.reboot_asked = true;
        Ok(())
    }

    fn tidy(&self, _: Option<&Job>) {}
}
