//! For each step, the job that last succeeded: what drift and health are measured against, and what
//! `confirm` goes back to.

use std::io;
use std::path::PathBuf;

use stoker_model::digest;
use stoker_proto::{Job, Step, job};

use crate::ledger::StepKey;
use crate::state::StateDir;
use crate::{durable, record};

fn path(state: &StateDir, key: &StepKey) -> PathBuf {
    state.applied().join(digest::of(key.to_string()))
}

pub fn load(state: &StateDir, key: &StepKey) -> io::Result<Option<Job>> {
    let path = path(state, key);
    durable::read(&path)?.map(|bytes| record::decode(&bytes, &path)).transpose()
}

/// What the job declares.
pub fn step(state: &StateDir, key: &StepKey) -> io::Result<Option<Step>> {
    match load(state, key)? {
        Some(Job { work: Some(job::Work::Apply(step)), .. }) => Ok(Some(step)),
        _ => Ok(None),
    }
}

pub fn save(state: &StateDir, job: &Job) -> io::Result<()> {
    // Its handovers have happened, and must not again. The rest was for one attempt.
    let job = Job {
        handovers: Vec::new(),
        other_units: Vec::new(),
        digest: String::new(),
        allow_removal: false,
        ..job.clone()
    };
    durable::write(&path(state, &StepKey::of(&job)), record::encode(&job).as_slice())
}

pub fn forget(state: &StateDir, key: &StepKey) -> io::Result<()> {
    durable::found(std::fs::remove_file(path(state, key))).map(drop)
}
