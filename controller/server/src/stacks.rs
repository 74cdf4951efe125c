//! Answers an operator's questions about stacks: their list, their nodes, their history and their outputs.

use stoker_engine::State;
use stoker_engine::team::Role;
use stoker_plan::StackOutput;
use stoker_proto::{OutputsRequest, OutputsResponse, RunList, StackList, StackNodeList, stack_list};
use stoker_redaction::{MASK, Masker};
use stoker_scheduler::records::Health;
use stoker_scheduler::{AccessScope, Scheduler, Stack};
use stoker_store::Store;
use tonic::Status;

use super::access::{Audit, Call};
use super::engine::Engine;
use super::following::Following;
use super::redaction::with_masker;
use super::status::{internal, refused};
use super::views;

#[derive(Clone)]
pub struct Stacks {
    pub engine: Engine,
    pub store: Store,
    pub audit: Audit,
    pub following: Following,
}

impl Stacks {
    pub async fn list(&self, access: AccessScope) -> Result<StackList, Status> {
        let list = move |scheduler: &Scheduler| {
            let seen = scheduler.stacks().filter(|stack| !stack.is_gone() && access.covers(&stack.record.scope));
            Vec::from_iter(seen.map(|stack| (stack.record.last_run.clone(), counts(stack))))
        };
        let mut stacks = Vec::new();
        for (id, stack) in self.engine.look(list).await? {
            let run = self.following.run_record(&id).await?;
            let paused = stack.paused && run.ended_at.is_some();
            stacks.push(stack_list::Stack { last_run: Some(views::summary(&run)), paused, ..stack });
        }
        Ok(StackList { stacks })
    }

    pub async fn nodes(&self, access: AccessScope, name: String) -> Result<StackNodeList, Status> {
        let is_visible = self.following.visible_nodes(&access).await?;
        let list = move |scheduler: &Scheduler| {
            scheduler.stack_in(&access, &name).map(|stack| views::stack_nodes(stack, scheduler))
        };
        let mut list = self.engine.look(list).await?.map_err(refused)?;
        list.nodes.retain(|node| is_visible(&node.name));
        Ok(list)
    }

    pub async fn history(&self, access: AccessScope, name: String) -> Result<RunList, Status> {
        let name = self.engine.look_at_stack(access.clone(), name, |stack| stack.record.name.clone()).await?;
        let runs = self.store.runs_of(&name).await.map_err(internal)?;
        Ok(RunList { runs: runs.iter().filter(|run| access.covers(&run.scope)).map(views::summary).collect() })
    }

    pub async fn outputs(
        &self,
        call: &Call,
        OutputsRequest { stack, reveal }: OutputsRequest,
    ) -> Result<OutputsResponse, Status> {
        if reveal {
            call.require(Role::Deployer, "outputs --reveal")?;
            let access = call.access();
            let stack = stack.clone();
            self.engine.look(move |scheduler| scheduler.may_change(&access, &stack)).await?.map_err(refused)?;
        }
        let none = Status::failed_precondition(format!("{stack} has no outputs yet: none of its runs has succeeded"));
        let access = call.access();
        let look = move |State { scheduler, secrets, .. }: &State| {
            let outputs = scheduler.stack_in(&access, &stack).map_err(refused)?.record.outputs.clone();
            Ok::<_, Status>((outputs, secrets.of_stack(&stack, scheduler)))
        };
        let (outputs, secrets) = self.engine.look_at_state(look).await??;
        let outputs = outputs.ok_or(none)?;
        if reveal {
            self.audit.note(call, "with their secrets").await;
        }
        let show = move |masker: Masker| {
            let value = |output: StackOutput| match output {
                _ if reveal => output.value,
                StackOutput { secret: true, .. } => MASK.into(),
                StackOutput { from_scripts: true, .. } => masker.json(output.value),
                _ => output.value,
            };
            outputs.into_iter().map(|output| (output.name.clone(), value(output))).collect::<serde_json::Value>()
        };
        Ok(OutputsResponse { json: with_masker(secrets, show).await?.to_string() })
    }
}

/// All but its last run.
fn counts(stack: &Stack) -> stack_list::Stack {
    stack_list::Stack {
        last_run: None,
        members: stack.conditions.len() as u32,
        failing: stack.conditions.values().filter(|condition| condition.health.is_failing()).count() as u32,
        drained: stack.conditions.values().filter(|condition| condition.health == Health::Drained).count() as u32,
        awaiting_promotion: views::awaiting_promotion(stack),
        live_revision: views::live_revision(stack),
        drifted: stack.drift.len() as u32,
        behind: stack.members.behind().count() as u32,
        paused: stack.is_paused(),
    }
}
