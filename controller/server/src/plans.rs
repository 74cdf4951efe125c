//! Makes plans from what the store keeps.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use stoker_frontends::worker::Failure;
use stoker_model::names::StackName;
use stoker_plan::{Plan, SecretValues, StackFiles};
use stoker_scheduler::records::Revision;
use stoker_store::Store;

use super::renderer::Renderer;

pub fn files(name: &StackName, Revision { bundle, params }: Revision) -> StackFiles {
    StackFiles { name: name.clone(), bundle, params, secrets: SecretValues::Real }
}

/// The inner error is that the revision's own files are at fault.
pub async fn of_revision(
    name: &StackName,
    revision: u32,
    store: &Store,
    renderer: &Renderer,
) -> anyhow::Result<Result<Plan, String>> {
    if revision == 0 {
        return Ok(Ok(Plan::empty()));
    }
    match renderer.compile(files(name, store.in_time(store.revision(name, revision)).await?)).await {
        Ok(compiled) => Ok(Ok(compiled.plan)),
        Err(Failure::Problem(problem)) => {
            Ok(Err(format!("revision {revision} of {name} no longer compiles: {problem}")))
        }
        Err(failure) => Err(failure.into()),
    }
}

/// Compiles the revisions that the scheduler needs, side by side. One that no longer compiles does not keep the other
/// stacks from running.
pub async fn compile_all(store: &Store, renderer: &Renderer) -> anyhow::Result<Vec<(StackName, u32, Plan)>> {
    let mut wanted = BTreeSet::new();
    for stack in store.in_time(store.stacks()).await? {
        wanted.extend(
            stack.good_revisions.last().into_iter().chain([&stack.current]).map(|number| (stack.name.clone(), *number)),
        );
    }
    let compiled = join_all(wanted.iter().map(|(name, number)| of_revision(name, *number, store, renderer))).await;
    let mut plans = Vec::new();
    for ((name, number), plan) in wanted.into_iter().zip(compiled) {
        match plan? {
            Ok(plan) => plans.push((name, number, plan)),
            Err(cause) => tracing::warn!("{cause}"),
        }
    }
    Ok(plans)
}
