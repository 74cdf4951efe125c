//! Diffs of what is already deployed: between two kept revisions, and between a node that has drifted and its revision.
//! Both are shown as a plan is, under its rules for secrets.

mod pairs;

use std::collections::BTreeMap;

use stoker_engine::team::Role;
use stoker_model::names::{NodeName, RunId, StackName};
use stoker_model::random;
use stoker_proto::PlanResponse;
use stoker_scheduler::Stack;
use stoker_scheduler::preview::{Declaration, Preview};
use stoker_scheduler::records::Revision;
use tonic::Status;

use self::pairs::Pairs;
use super::access::Call;
use super::planning::Planner;
use super::plans;
use super::redaction::blocking;
use super::renderer::render_failed;
use super::status::{internal, refused};

impl Planner {
    /// Renders both revisions for today's nodes, and asks no node. A planner gets the names of what differs, and no diffs.
    pub async fn diff_revisions(&self, call: &Call, stack: String, old: u32, new: u32) -> Result<PlanResponse, Status> {
        call.require(Role::Planner, "a comparison of revisions")?;
        let name = self.engine.look_at_stack(call.access(), stack, |stack| stack.record.name.clone()).await?;
        let (_, mut old_preview) = self.lay_out_kept(call, &name, old).await?;
        let (revision, mut preview) = self.lay_out_kept(call, &name, new).await?;

        let pairs =
            Pairs::new(self.declarations(call, &mut old_preview).await, self.declarations(call, &mut preview).await);
        let texts = match call.operator.role >= Role::Deployer {
            true => Some(self.texts_of(pairs.source_digests()).await?),
            false => None,
        };
        let compares_revisions = texts.is_none();
        preview.entries = blocking(move || pairs.entries(texts.as_ref())).await?;
        preview.add_secrets(old_preview.take_secrets());
        let entries = self.present_masked(call, &name, preview, &revision).await?.entries;
        Ok(PlanResponse { entries, compares_revisions, ..PlanResponse::default() })
    }

    /// Asks the node what it would take to repair its drifted steps, each by the revision that the node has of it.
    pub async fn diff_drift(&self, call: &Call, stack: String, node: NodeName) -> Result<PlanResponse, Status> {
        call.require(Role::Deployer, "the diff of a drifted file")?;
        let asked = node.clone();
        let look = move |stack: &Stack| (stack.record.name.clone(), drifted_steps(stack, &asked));
        let (name, by_revision) = self.engine.look_at_stack(call.access(), stack, look).await?;
        let mut entries = Vec::new();
        for (number, steps) in by_revision {
            let (revision, mut preview) = self.lay_out_kept(call, &name, number).await?;
            self.ask_nodes(call, &mut preview, |asked, job| *asked == node && steps.contains_key(&job.step)).await?;
            preview.entries.retain(|entry| entry.node == node && steps.values().any(|step| *step == entry.step));
            entries.extend(self.present_masked(call, &name, preview, &revision).await?.entries);
        }
        Ok(PlanResponse { entries, ..PlanResponse::default() })
    }

    async fn lay_out_kept(&self, call: &Call, name: &StackName, number: u32) -> Result<(Revision, Preview), Status> {
        let access = call.access();
        let look =
            move |stack: &Stack| stack.keeps(number).map(|()| access.covers(&stack.record.revisions[&number].scope));
        if !self.engine.look_at_stack(call.access(), name.to_string(), look).await?.map_err(refused)? {
            return Err(Status::permission_denied(format!("revision {number} of {name} does not keep to your nodes")));
        }
        let revision = self.store.revision(name, number).await.map_err(internal)?;
        let request = call.run_request(&RunId::from(random().map_err(internal)?).to_string())?;
        let laid_out = async {
            let files = plans::files(name, revision.clone());
            let compiled =
                self.renderer.for_operator(&call.operator.name).compile(files).await.map_err(render_failed)?;
            self.lay_out(call, name, &compiled.plan, &request).await
        };
        match laid_out.await {
            Ok(preview) => match preview.waits.first() {
                Some(lack) => {
                    Err(Status::failed_precondition(format!("today's nodes do not suit revision {number}: {lack}")))
                }
                None => Ok((revision, preview)),
            },
            // The cause may quote the revision's files.
            Err(status) if call.operator.role < Role::Deployer => {
                Err(Status::new(status.code(), format!("revision {number} of {name} cannot be rendered today")))
            }
            Err(status) => Err(status),
        }
    }

    async fn declarations(&self, call: &Call, preview: &mut Preview) -> Vec<Declaration> {
        let mut all = Vec::new();
        loop {
            self.render_next_step(call, preview).await;
            let Some(of_step) = preview.declarations() else { return all };
            all.extend(of_step);
        }
    }
}

/// By revision, the ids and names of the steps that have drifted on the node.
fn drifted_steps(stack: &Stack, node: &NodeName) -> BTreeMap<u32, BTreeMap<String, String>> {
    let mut by_revision = BTreeMap::<u32, BTreeMap<_, _>>::new();
    for (id, _) in stack.drift.get(node).into_iter().flatten() {
        if let Some(placement) = stack.placements.get(node, id) {
            by_revision.entry(placement.revision).or_default().insert(id.clone(), placement.name.clone());
        }
    }
    by_revision
}
