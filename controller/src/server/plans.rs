//! Makes plans from what the store keeps.

use std::sync::Arc;

use anyhow::Context;

use crate::names::StackName;
use crate::plan::Plan;
use crate::problem::Problem;
use crate::scheduler::records::{Revision, Subject};
use crate::scheduler::{Now, Scheduler, UnfinishedRun};
use crate::stack::{self, Compiled, Given, Missing};
use crate::store::Store;

pub fn compile(revision: &Revision, name: Option<StackName>) -> Result<Compiled, Problem> {
    let mut given = Given::default();
    revision.params.iter().for_each(|(name, value)| given.add_json(name, value));
    stack::compile(&revision.bundle.main, Arc::new(revision.bundle.clone()), name, &given, Missing::Refuse)
}

pub async fn of(subject: &Subject, store: &Store) -> anyhow::Result<Plan> {
    Ok(match subject.clone() {
        Subject::Stack { name, revision } => compile(&store.revision(&name, revision).await?, Some(name))?.plan,
        Subject::Command { select, arguments, timeout } => Plan::command(select, arguments, timeout)?,
    })
}

/// The scheduler as it was at the last commit.
pub async fn restore(store: &Store, now: Now) -> anyhow::Result<Scheduler> {
    let mut snapshot = store.snapshot().await?;
    for record in store.unfinished_runs().await? {
        let plan = of(&record.subject, store).await.with_context(|| format!("cannot resume the run {}", record.id))?;
        snapshot.runs.push(UnfinishedRun { tasks: store.tasks(&record.id).await?, record, plan });
    }
    Ok(Scheduler::restore(snapshot, now))
}
