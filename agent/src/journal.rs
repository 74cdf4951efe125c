//! The durable record of attempts, shared by the agent and the `apply` process.
//!
//! An attempt is a folder. Its files appear in this order, and each says how far it got:
//!
//! | file | written by | means |
//! |---|---|---|
//! | `job` | agent | its unit may be started |
//! | `started` | apply | the node may have changed, so it must never run again |
//! | `previous` | apply | with `confirm`, the job to go back to |
//! | `log` | apply | what it has printed so far |
//! | `result` | either | it is over |
//!
//! `cancelled` tells `apply` why its unit is being stopped, and `waiting` tells the agent what holds `apply` up.
//! Once the controller has acknowledged
//! the result, the folder goes and the result alone is kept, to answer a repeated attempt.

use std::fmt;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, ensure};
use prost::Message;
use stoker_proto::{Attempt, Job, Report};

use crate::durable;
use crate::state::StateDir;

/// How many acknowledged results are kept.
const SETTLED_KEPT: usize = 1000;

/// Names an attempt. Its text is safe in a path and in a unit's name.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct AttemptId {
    run: String,
    step: u32,
    number: u32,
}

impl TryFrom<Attempt> for AttemptId {
    type Error = anyhow::Error;

    fn try_from(Attempt { run, step, number }: Attempt) -> anyhow::Result<Self> {
        let plain = (1..=32).contains(&run.len()) && run.bytes().all(|byte| byte.is_ascii_alphanumeric());
        ensure!(plain, "{run:?} is not a run's id");
        Ok(Self { run, step, number })
    }
}

impl From<&AttemptId> for Attempt {
    fn from(id: &AttemptId) -> Self {
        Self { run: id.run.clone(), step: id.step, number: id.number }
    }
}

impl fmt::Display for AttemptId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}-{}", self.run, self.step, self.number)
    }
}

impl FromStr for AttemptId {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (run, rest) = text.split_once('-').context("expected RUN-STEP-NUMBER")?;
        let (step, number) = rest.split_once('-').context("expected RUN-STEP-NUMBER")?;
        Attempt { run: run.into(), step: step.parse()?, number: number.parse()? }.try_into()
    }
}

#[derive(Clone, Debug)]
pub struct Journal {
    state: StateDir,
}

impl Journal {
    pub fn new(state: &StateDir) -> Self {
        Self { state: state.clone() }
    }

    pub fn entry(&self, id: &AttemptId) -> Entry {
        let name = id.to_string();
        Entry { folder: self.state.attempts().join(&name), settled: self.state.settled().join(name) }
    }

    /// The attempts that have not been acknowledged.
    pub fn held(&self) -> io::Result<Vec<AttemptId>> {
        let mut held = Vec::new();
        for entry in fs::read_dir(self.state.attempts())? {
            held.extend(entry?.file_name().to_str().and_then(|name| name.parse::<AttemptId>().ok()));
        }
        held.sort();
        Ok(held)
    }

    /// Drops an acknowledged attempt's job and log.
    pub fn settle(&self, id: &AttemptId) -> io::Result<()> {
        let entry = self.entry(id);
        if durable::found(fs::rename(entry.folder.join("result"), &entry.settled))?.is_some() {
            durable::sync_parent(&entry.settled)?;
        }
        if entry.settled.try_exists()? {
            durable::found(fs::remove_dir_all(&entry.folder))?;
        }
        self.prune()
    }

    fn prune(&self) -> io::Result<()> {
        let results = fs::read_dir(self.state.settled())?.collect::<io::Result<Vec<_>>>()?;
        if results.len() > SETTLED_KEPT + SETTLED_KEPT / 10 {
            let dated = results.iter().map(|result| Ok((result.metadata()?.modified()?, result.path())));
            let mut dated = dated.collect::<io::Result<Vec<_>>>()?;
            dated.sort();
            dated.iter().rev().skip(SETTLED_KEPT).try_for_each(|(_, path)| fs::remove_file(path))?;
        }
        Ok(())
    }
}

/// One attempt's place in the journal, whether or not anything is there yet.
#[derive(Clone, Debug)]
pub struct Entry {
    folder: PathBuf,
    settled: PathBuf,
}

impl Entry {
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn log(&self) -> PathBuf {
        self.folder.join("log")
    }

    pub fn record(&self, job: &Job) -> io::Result<()> {
        self.put("job", &job.encode_to_vec())
    }

    pub fn job(&self) -> io::Result<Option<Job>> {
        decode(&self.folder.join("job"))
    }

    /// Keeps the job that a step with `confirm` goes back to.
    pub fn record_previous(&self, job: &Job) -> io::Result<()> {
        self.put("previous", &job.encode_to_vec())
    }

    pub fn previous(&self) -> io::Result<Option<Job>> {
        decode(&self.folder.join("previous"))
    }

    /// Claims the attempt. Of any number of callers, ever, one gets `true`.
    pub fn mark_started(&self) -> io::Result<bool> {
        self.create()?;
        match File::create_new(self.folder.join("started")) {
            Ok(mark) => {
                mark.sync_all()?;
                durable::sync_folder(&self.folder)?;
                // The first mark went with the folder, if the attempt has been settled.
                Ok(!self.settled.try_exists()?)
            }
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
            Err(error) => Err(error),
        }
    }

    pub fn started(&self) -> io::Result<bool> {
        self.folder.join("started").try_exists()
    }

    /// Says what holds the attempt up, or with an empty reason that nothing does. It need not survive a crash.
    pub fn set_waiting(&self, reason: &str) -> io::Result<()> {
        let draft = self.folder.join("waiting.new");
        fs::write(&draft, reason).and_then(|()| fs::rename(draft, self.folder.join("waiting")))
    }

    pub fn waiting(&self) -> String {
        fs::read_to_string(self.folder.join("waiting")).unwrap_or_default()
    }

    pub fn mark_cancelled(&self) -> io::Result<()> {
        self.put("cancelled", &[])
    }

    pub fn cancelled(&self) -> io::Result<bool> {
        self.folder.join("cancelled").try_exists()
    }

    pub fn finish(&self, report: &Report) -> io::Result<()> {
        self.put("result", &report.encode_to_vec())
    }

    pub fn result(&self) -> io::Result<Option<Report>> {
        decode(&self.folder.join("result"))?.map_or_else(|| decode(&self.settled), |report| Ok(Some(report)))
    }

    fn put(&self, name: &str, content: &[u8]) -> io::Result<()> {
        self.create()?;
        durable::write(&self.folder.join(name), content)
    }

    fn create(&self) -> io::Result<()> {
        if !self.folder.try_exists()? {
            fs::create_dir_all(&self.folder)?;
            durable::sync_parent(&self.folder)?;
        }
        Ok(())
    }
}

pub(crate) fn decode<M: Message + Default>(path: &Path) -> io::Result<Option<M>> {
    let damaged = |error| io::Error::new(io::ErrorKind::InvalidData, format!("{} is damaged: {error}", path.display()));
    durable::read(path)?.map(|bytes| M::decode(bytes.as_slice()).map_err(damaged)).transpose()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn journal() -> (tempfile::TempDir, Journal, AttemptId) {
        let folder = tempfile::tempdir().unwrap();
        let state = StateDir::new(folder.path().join("state"));
        state.create().unwrap();
        (folder, Journal::new(&state), "abc-0-1".parse().unwrap())
    }

    #[test]
    fn an_attempt_can_be_claimed_only_once() {
        let (_folder, journal, id) = journal();
        journal.entry(&id).record(&Job::default()).unwrap();
        assert!(journal.entry(&id).mark_started().unwrap());
        assert!(!journal.entry(&id).mark_started().unwrap());
    }

    #[test]
    fn a_settled_attempt_is_no_longer_held_and_keeps_its_result() {
        let (_folder, journal, id) = journal();
        let report = Report { exit_status: Some(7), ..Report::default() };
        journal.entry(&id).finish(&report).unwrap();
        assert_eq!(journal.held().unwrap(), std::slice::from_ref(&id));
        journal.settle(&id).unwrap();
        assert_eq!(journal.held().unwrap(), []);
        assert_eq!(journal.entry(&id).result().unwrap(), Some(report));
        assert!(!journal.entry(&id).mark_started().unwrap());
    }

    #[test]
    fn an_attempt_without_a_result_is_not_settled() {
        let (_folder, journal, id) = journal();
        journal.entry(&id).record(&Job::default()).unwrap();
        journal.settle(&id).unwrap();
        assert_eq!(journal.held().unwrap(), [id]);
    }

    #[test]
    fn an_id_cannot_leave_the_journal() {
        assert!(AttemptId::try_from(Attempt { run: "../x".into(), step: 0, number: 1 }).is_err());
    }
}
