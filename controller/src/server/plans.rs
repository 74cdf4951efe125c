//! Makes plans from what the store keeps.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Context;

use crate::front;
use crate::input::{Compiled, Given, Input};
use crate::names::StackName;
use crate::plan::Plan;
use crate::problem::Problem;
use crate::scheduler::records::{Revision, Subject};
use crate::scheduler::{Now, Scheduler, Snapshot, UnfinishedRun};
use crate::store::Store;

pub fn compile(revision: &Revision, name: Option<StackName>) -> Result<Compiled, Problem> {
    front::compile(Input::stored(&revision.bundle, name, &Given::from_json(&revision.params)))
}

pub async fn of(subject: &Subject, store: &Store) -> anyhow::Result<Plan> {
    match subject {
        Subject::Stack { name, revision, .. } => of_revision(name, *revision, store).await,
        Subject::Command { select, arguments, timeout } => {
            Ok(Plan::command(select.clone(), arguments.clone(), *timeout)?)
        }
    }
}

pub async fn of_revision(name: &StackName, revision: u32, store: &Store) -> anyhow::Result<Plan> {
    if revision == 0 {
        return Ok(Plan::empty());
    }
    let compiled = compile(&store.revision(name, revision).await?, Some(name.clone()));
    Ok(compiled.with_context(|| format!("revision {revision} of {name} no longer compiles"))?.plan)
}

/// The scheduler as it was at the last commit. One stack that no longer compiles does not keep the others from running.
pub async fn restore(store: &Store, now: impl FnOnce() -> Now, grace: Duration) -> anyhow::Result<Scheduler> {
    let mut snapshot = Snapshot { grace, ..store.snapshot().await? };
    for stack in &snapshot.stacks {
        for revision in stack.trail.last().into_iter().chain([&stack.current]).collect::<BTreeSet<_>>() {
            match of_revision(&stack.name, *revision, store).await {
                Ok(plan) => snapshot.plans.push((stack.name.clone(), *revision, plan)),
                Err(error) if error.is::<Problem>() => tracing::warn!("{error:#}"),
                Err(error) => return Err(error),
            }
        }
    }
    for record in store.unfinished_runs().await? {
        let plan = of(&record.subject, store).await.map_err(|error| format!("{error:#}"));
        snapshot.runs.push(UnfinishedRun { tasks: store.tasks(&record.id).await?, record, plan });
    }
    Ok(Scheduler::restore(snapshot, now()))
}
