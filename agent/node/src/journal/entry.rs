//! One attempt's files.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use prost::Message;
use stoker_io::durable::{draft_of, found, parent};
use stoker_model::job::{Job, Work};
use stoker_model::protocol::{AttemptId, Outcome, Report};

use super::{Disk, Log};
use crate::record;
use crate::state::StateDir;

/// One attempt's place in the journal, whether or not anything is there yet.
#[derive(Clone)]
pub struct Entry {
    disk: Arc<dyn Disk>,
    /// On the disk, and then in memory.
    places: [Place; 2],
}

#[derive(Clone)]
struct Place {
    folder: PathBuf,
    settled: PathBuf,
}

/// How a unit leaves its attempt.
pub enum Ending {
    Result(Report),
    Reboot(Reboot),
}

#[derive(Clone, Message, PartialEq)]
pub struct Reboot {
    /// The id of the boot that must end.
    #[prost(string, tag = 1)]
    pub boot: String,
    /// The node's other steps that were healthy then, each as `stack/step`.
    #[prost(string, repeated, tag = 2)]
    pub healthy: Vec<String>,
    /// What the script gave. However the attempt ends, they are reported, so that a secret one is masked.
    #[prost(btree_map = "string, string", tag = 3)]
    pub outputs: BTreeMap<String, String>,
}

impl Entry {
    pub(super) fn new(disk: Arc<dyn Disk>, state_dirs: &[StateDir; 2], id: &AttemptId) -> Self {
        let name = id.to_string();
        let place = |state_dir: &StateDir| Place {
            folder: state_dir.attempts().join(&name),
            settled: state_dir.settled().join(&name),
        };
        Self { disk, places: state_dirs.each_ref().map(place) }
    }

    pub fn folder(&self) -> &Path {
        &self.places[0].folder
    }

    fn file(&self, name: &str) -> PathBuf {
        self.folder().join(name)
    }

    /// What a unit does with its attempt: claim it, do the work, and store how that ended. With `resume`, an
    /// earlier unit has claimed it, and `work` does only what is safe to repeat.
    pub async fn carry_out(
        &self,
        resume: bool,
        work: impl AsyncFnOnce(Job, Log) -> (Ending, Log),
    ) -> anyhow::Result<()> {
        let job = self.job()?.context("the journal has no such attempt")?;
        let ours = if resume {
            self.result()?.is_none()
        } else {
            self.mark_started().context("cannot mark the attempt as started")?
        };
        if !ours {
            return Ok(());
        }
        // The job's file is not read again, so the result names the very job that was carried out.
        let job_digest = job.digest.clone();
        let is_command = matches!(job.work, Work::Command(_));
        let (ending, log) = work(job, Log::open(self.disk.clone(), self.file("log"), is_command)).await;
        log.close();
        let report = match ending {
            Ending::Result(report) => report,
            Ending::Reboot(reboot) => match self.put(&self.file("reboot"), &reboot) {
                Ok(()) => return Ok(()),
                Err(error) => Report {
                    outcome: Outcome::Failed,
                    message: format!("cannot record the reboot: {error}"),
                    outputs: reboot.outputs,
                    ..Report::default()
                },
            },
        };
        self.store_result(&report, job_digest).context("cannot store the result")
    }

    /// Does nothing once the attempt has started, since its result must name the job that ran.
    pub fn record(&self, job: &Job) -> io::Result<()> {
        if self.started()? {
            return Ok(());
        }
        self.put(&self.file("job"), &stoker_proto::Job::from(job.clone()))
    }

    pub fn job(&self) -> io::Result<Option<Job>> {
        Ok(self.get::<stoker_proto::Job>(&self.file("job"))?.map(Job::from))
    }

    /// Keeps the job that a step with `confirm` goes back to.
    pub fn record_previous(&self, job: &Job) -> io::Result<()> {
        self.put(&self.file("previous"), &stoker_proto::Job::from(job.clone()))
    }

    pub fn previous(&self) -> io::Result<Option<Job>> {
        Ok(self.get::<stoker_proto::Job>(&self.file("previous"))?.map(Job::from))
    }

    pub fn reboot(&self) -> io::Result<Option<Reboot>> {
        self.get(&self.file("reboot"))
    }

    /// Claims the attempt. Of any number of callers, ever, at most one gets `true`.
    pub fn mark_started(&self) -> io::Result<bool> {
        let mark = self.file("started");
        self.disk.make_folder(self.folder())?;
        match self.disk.create(&mark) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Ok(false),
            created => created?,
        }
        self.disk.sync(&mark)?;
        self.sync_names(self.folder())?;
        // The first mark went with the folder if the attempt has been settled, and a full disk took none.
        Ok(self.result()?.is_none())
    }

    pub fn started(&self) -> io::Result<bool> {
        self.has(&self.file("started"))
    }

    /// Says what holds the attempt up, or with an empty reason that nothing does. It need not survive a crash, and
    /// it is only for the display, so it cannot fail the attempt.
    pub fn set_waiting(&self, reason: &str) {
        let path = self.file("waiting");
        if self.draft(&path, reason.as_bytes()).and_then(|draft| self.disk.rename(&draft, &path)).is_err() {
            let _ = self.disk.remove(&path);
        }
    }

    pub fn waiting(&self) -> String {
        String::from_utf8_lossy(&self.disk.read(&self.file("waiting"), 0, usize::MAX).unwrap_or_default()).into()
    }

    /// Says that the attempt has saved the ledger and only watches its services, so another may begin beside it. It
    /// need not survive a crash. If it cannot be made, the other waits.
    pub fn mark_settling(&self) {
        drop(self.disk.append(&self.file("settling"), b"\n"));
    }

    pub fn is_settling(&self) -> bool {
        self.has(&self.file("settling")).unwrap_or(false)
    }

    /// In memory, so that a full disk does not keep it from being made.
    pub fn mark_cancelled(&self) -> io::Result<()> {
        self.put(&self.places[1].folder.join("cancelled"), &())
    }

    pub fn cancelled(&self) -> io::Result<bool> {
        self.has(&self.places[1].folder.join("cancelled"))
    }

    /// The log's next bytes; empty at its end.
    pub fn read_log(&self, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        Ok(found(self.disk.read(&self.file("log"), offset, length))?.unwrap_or_default())
    }

    /// Stores the result with the digest of the recorded job. The digest is empty if no job can be read.
    pub fn finish(&self, report: &Report) -> io::Result<()> {
        let job = self.job().ok().flatten();
        self.store_result(report, job.map(|job| job.digest).unwrap_or_default())
    }

    fn store_result(&self, report: &Report, job_digest: String) -> io::Result<()> {
        let mut outputs = self.reboot().ok().flatten().map(|reboot| reboot.outputs).unwrap_or_default();
        outputs.extend(report.outputs.clone());
        let report = &stoker_proto::Report::from(Report { outputs, job_digest, ..report.clone() });
        let [on_disk, in_memory] = self.places.each_ref().map(|place| place.folder.join("result"));
        self.put(&on_disk, report).or_else(|error| {
            tracing::error!("cannot write {}, so it is kept in memory: {error}", on_disk.display());
            self.put(&in_memory, report)
        })
    }

    pub fn result(&self) -> io::Result<Option<Report>> {
        let paths = self.places.iter().flat_map(|place| [place.folder.join("result"), place.settled.clone()]);
        let stored = paths.map(|path| self.get::<stoker_proto::Report>(&path)).find_map(Result::transpose);
        Ok(stored.transpose()?.map(Report::from))
    }

    /// Does nothing to an attempt that has no result.
    pub(super) fn settle(&self) -> io::Result<()> {
        let mut over = false;
        for Place { folder, settled } in &self.places {
            if self.has(&folder.join("result"))? {
                self.disk.make_folder(parent(settled))?;
                self.disk.rename(&folder.join("result"), settled)?;
            }
            if self.has(settled)? {
                self.disk.sync(parent(settled))?;
                over = true;
            }
        }
        if over {
            for place in self.places.iter() {
                found(self.disk.remove(&place.folder))?;
            }
        }
        Ok(())
    }

    fn has(&self, path: &Path) -> io::Result<bool> {
        Ok(found(self.disk.size(path))?.is_some())
    }

    fn get<M: Message + Default>(&self, path: &Path) -> io::Result<Option<M>> {
        found(self.disk.read(path, 0, usize::MAX))?.map(|bytes| record::decode(&bytes, path)).transpose()
    }

    fn put(&self, path: &Path, message: &impl Message) -> io::Result<()> {
        self.disk.make_folder(parent(path))?;
        let draft = self.draft(path, &record::encode(message))?;
        self.disk.sync(&draft)?;
        self.disk.rename(&draft, path)?;
        self.sync_names(parent(path))
    }

    fn draft(&self, path: &Path, content: &[u8]) -> io::Result<PathBuf> {
        let draft = draft_of(path);
        found(self.disk.remove(&draft))?;
        self.disk.append(&draft, content).map(|()| draft)
    }

    /// The folder's own name too, every time: whoever made the folder may have been killed before it could.
    fn sync_names(&self, folder: &Path) -> io::Result<()> {
        self.disk.sync(folder)?;
        self.disk.sync(parent(folder))
    }
}
