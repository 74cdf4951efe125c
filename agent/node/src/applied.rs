//! For each step, the job that last succeeded: what drift and health are measured against, and what
//! `confirm` goes back to.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use stoker_io::durable;
use stoker_model::digest;
use stoker_model::job::{Job, Work};
use stoker_model::step::Step;

use crate::ledger::StepKey;
use crate::record;
use crate::stamp::Stamp;
use crate::state::StateDir;

fn path(state: &StateDir, key: &StepKey) -> PathBuf {
    state.applied().join(digest::of(key.to_string()))
}

pub fn load(state: &StateDir, key: &StepKey) -> io::Result<Option<Job>> {
    let path = path(state, key);
    let Some(bytes) = durable::read(&path)? else { return Ok(None) };
    Ok(Some(record::decode::<stoker_proto::Job>(&bytes, &path)?.into()))
}

/// What the job declares.
pub fn step(state: &StateDir, key: &StepKey) -> io::Result<Option<Step>> {
    match load(state, key)? {
        Some(Job { work: Work::Apply(step), .. }) => Ok(Some(step)),
        _ => Ok(None),
    }
}

/// The steps without their `files`, which can be thousands, for what the running agent does every few seconds.
#[derive(Default)]
pub struct Outlines(Mutex<BTreeMap<StepKey, (Stamp, Arc<Step>)>>);

impl Outlines {
    pub fn of(&self, state: &StateDir, key: &StepKey) -> io::Result<Option<Arc<Step>>> {
        let mut known = self.0.lock();
        let before = known.remove(key);
        let Some(file) = durable::found(std::fs::metadata(path(state, key)))? else { return Ok(None) };
        let stamp = Stamp::of(&file);
        let outline = match before.filter(|(known, _)| *known == stamp) {
            Some((_, outline)) => Some(outline),
            None => step(state, key)?.map(|step| Arc::new(Step { files: Vec::new(), ..step })),
        };
        known.extend(outline.clone().map(|outline| (key.clone(), (stamp, outline))));
        Ok(outline)
    }

    pub fn retain(&self, is_kept: impl Fn(&StepKey) -> bool) {
        self.0.lock().retain(|key, _| is_kept(key));
    }
}

pub fn save(state: &StateDir, job: &Job) -> io::Result<()> {
    // Its handovers have happened, and must not again. The rest was for one attempt.
    let job = Job {
        handovers: Vec::new(),
        other_units: Vec::new(),
        digest: String::new(),
        allow_removal: false,
        other_drains: Default::default(),
        turn: Default::default(),
        recurrence: Default::default(),
        ..job.clone()
    };
    let path = path(state, &StepKey::of(&job));
    durable::write(&path, record::encode(&stoker_proto::Job::from(job)).as_slice())
}

pub fn forget(state: &StateDir, key: &StepKey) -> io::Result<()> {
    durable::found(std::fs::remove_file(path(state, key))).map(drop)
}
