//! Keeps a stack's placements in step with a run's tasks. A placement is stored before the attempt that may
//! make it, so whatever is on a node can always be removed.

use std::collections::{BTreeMap, BTreeSet};

use stoker_model::job::{Recurrence, ServiceAction, Work};
use stoker_model::names::NodeName;
use stoker_model::protocol::Outputs;
use stoker_model::step::{Claim, Shell, Step};
use stoker_plan::{Member, Traffic};
use stoker_redaction::SecretSet;

use super::Run;
use crate::effects::Effects;
use crate::placement::Placements;
use crate::planning::guard;
use crate::planning::guard::Loss;
use crate::planning::layout::{Assignment, RunStepKind, TaskId, secret_values};
use crate::policy::Removals;
use crate::records::{PlacedSecrets, Placement, PlacementEvent, PlacementState, Subject};
use crate::{Duration, World, traffic};

impl Run {
    pub(super) fn placement<'a>(&self, id: TaskId, world: &'a World) -> Option<&'a Placement> {
        self.stack(world)?.placements.get(self.node(id), &self.layout.steps[id.step].id)
    }

    /// When a task is started, and again with its `outputs` when it has succeeded.
    pub(super) fn place(&self, id: TaskId, work: &Assignment, outputs: Option<&Outputs>, world: &mut World) {
        let Some(name) = self.record.subject.stack() else { return };
        let secrets = self.secrets_of(id, work, outputs, world);
        if work.job.recurrence == Recurrence::OneOff {
            return self.keep_one_off_secrets(secrets, world);
        }
        let traffic = outputs.map(|_| self.traffic_after(id, work, world));
        let Some(stack) = world.stacks.get_mut(name) else { return };
        let node = self.node(id);
        let step_id = &self.layout.steps[id.step].id;
        self.hand_over(id, work, &mut stack.placements, &mut world.effects);

        let succeeded = outputs.is_some();
        let placements = &mut stack.placements;
        let effects = &mut world.effects;
        match &work.job.work {
            Work::Apply(step) => {
                let known =
                    placements.get(node, step_id).cloned().unwrap_or_else(|| self.blank_placement(id.step, work));
                let mut placement = self.applying(id, work, step, known, outputs);
                if let Some(traffic) = traffic {
                    placement.traffic = traffic;
                }
                if succeeded {
                    placement.secrets.succeeded(secrets, step.script.once);
                } else {
                    placement.secrets.add(secrets);
                }
                placements.put(node, step_id, Some(placement), effects);
            }
            Work::Retire | Work::Services(ServiceAction::Stop) => {
                let event = if succeeded { PlacementEvent::Stopped } else { PlacementEvent::StopStarted };
                placements.apply(node, step_id, event, effects);
            }
            Work::Services(_) if succeeded => placements.apply(node, step_id, PlacementEvent::Started, effects),
            Work::Services(_) => {}
            _ if succeeded => placements.put(node, step_id, None, effects),
            _ => placements.apply(node, step_id, PlacementEvent::RemovalStarted, effects),
        }
        if succeeded {
            stack.set_drift(node, |drift| drift.retain(|(step, _)| step != step_id));
            // Only an attempt tries a `run` check, and only after one does the node report anew.
            let checked = self.task(id).record.state.is_running();
            stack.troubles.entry(node.clone()).or_default().retain(|(step, _)| step != step_id || !checked);
        }
    }

    /// A one-off step has no placement, so its stack keeps them.
    fn keep_one_off_secrets(&self, secrets: BTreeSet<String>, world: &mut World) {
        if self.stack(world).is_some_and(|stack| !secrets.is_subset(&stack.record.reconcile.one_off_secrets)) {
            world.update_stack(self.record.subject.stack(), |stack| {
                stack.record.reconcile.one_off_secrets.extend(secrets)
            });
        }
    }

    /// For a task that has succeeded. A balancer that loses its `traffic` keeps the scripts while it has a member to put back.
    fn traffic_after(&self, id: TaskId, work: &Assignment, world: &World) -> Option<Traffic> {
        let earlier = || self.placement(id, world)?.traffic.clone();
        let is_needed =
            |_: &Traffic| self.subject(id).is_some_and(|balancer| traffic::has_members_out(&balancer, world));
        work.traffic.clone().or_else(|| earlier().filter(is_needed).map(traffic::leaving))
    }

    /// What leaves the step for a later one belongs to that one's placement from now on.
    fn hand_over(&self, id: TaskId, work: &Assignment, placements: &mut Placements, effects: &mut Effects) {
        let node = self.node(id);
        for (later, claim) in &work.handed_over {
            let taker_id = &self.layout.steps[*later].id;
            let mut taker =
                placements.get(node, taker_id).cloned().unwrap_or_else(|| self.blank_placement(*later, work));
            if let Some(giver) = placements.get(node, &self.layout.steps[id.step].id) {
                taker.secrets.inherit(&giver.secrets);
            }
            taker.claims = union(taker.claims, std::slice::from_ref(claim));
            placements.put(node, taker_id, Some(taker), effects);
        }
    }

    /// For a step that this run brings to the node.
    fn blank_placement(&self, step: usize, work: &Assignment) -> Placement {
        Placement {
            state: PlacementState::default(),
            name: self.layout.steps[step].title.clone(),
            position: step,
            revision: self.record.subject.revision(),
            added_by: Some(self.record.id.clone()),
            claims: Vec::new(),
            once: false,
            removal_guard: work.removal_guard,
            undo: String::new(),
            drain: String::new(),
            traffic: None,
            check_limit: Duration::ZERO,
            shell: Shell::default(),
            timeout: work.job.timeout,
            secrets: PlacedSecrets::default(),
            outputs: Outputs::new(),
            work_digest: String::new(),
        }
    }

    /// What becomes of the `known` placement when the step is applied. `outputs` is as in [`Self::place`].
    fn applying(
        &self,
        id: TaskId,
        work: &Assignment,
        step: &Step,
        known: Placement,
        outputs: Option<&Outputs>,
    ) -> Placement {
        let succeeded = outputs.is_some();
        let was_found_there = self.task(id).was_there && known.added_by.as_ref() == Some(&self.record.id);
        Placement {
            state: known.state.after(if succeeded { PlacementEvent::Applied } else { PlacementEvent::ApplyStarted }),
            added_by: if was_found_there { None } else { known.added_by },
            // Until the task has succeeded, the node may have the old ones too.
            claims: if succeeded { work.claims.clone() } else { union(known.claims, &work.claims) },
            once: step.script.once,
            undo: work.job.undo.clone(),
            drain: work.job.drain.clone(),
            traffic: known.traffic,
            check_limit: if succeeded { step.check_limit() } else { step.check_limit().max(known.check_limit) },
            shell: step.shell.clone(),
            secrets: known.secrets,
            outputs: outputs.cloned().unwrap_or_default(),
            work_digest: if succeeded { work.work_digest.clone() } else { String::new() },
            ..self.blank_placement(id.step, work)
        }
    }

    /// The ids of the sets of secrets that the work, and its outputs, put on the node.
    fn secrets_of(
        &self,
        id: TaskId,
        work: &Assignment,
        outputs: Option<&Outputs>,
        world: &mut World,
    ) -> BTreeSet<String> {
        let declared = &self.layout.steps[id.step].outputs;
        let of_outputs = outputs.and_then(|outputs| SecretSet::new(secret_values(declared, outputs)));
        let mut ids: BTreeSet<_> =
            work.secrets.iter().chain(&of_outputs).map(|set| world.effects.keep_secrets(set)).collect();
        if work.reads_secret_results {
            ids.extend(self.layout.secrets.as_ref().map(|set| world.effects.keep_secrets(set)));
            ids.extend(
                self.stack(world).into_iter().flat_map(|stack| stack.record.reconcile.secret_outputs.values().cloned()),
            );
        }
        ids
    }

    /// For an attempt that has not succeeded. The node has its secret outputs all the same.
    pub(super) fn place_secret_outputs(&self, id: TaskId, outputs: &Outputs, world: &mut World) {
        let run_step = &self.layout.steps[id.step];
        if let Some(set) = SecretSet::new(secret_values(&run_step.outputs, outputs))
            && let Some(mut placement) = self.placement(id, world).cloned()
        {
            placement.secrets.failed(world.effects.keep_secrets(&set));
            if let Some(stack) = self.record.subject.stack().and_then(|name| world.stacks.get_mut(name)) {
                stack.placements.put(self.node(id), &run_step.id, Some(placement), &mut world.effects);
            }
        }
    }

    /// When a step has finished. Its secret outputs on all nodes are from then on secrets of the whole stack.
    pub(super) fn keep_secret_outputs(&self, step: usize, world: &mut World) {
        let run_step = &self.layout.steps[step];
        let values = self.steps[step]
            .tasks
            .iter()
            .flat_map(|task| secret_values(&run_step.outputs, &task.record.report.outputs));
        let Some(set) = SecretSet::new(values) else { return };
        let id = world.effects.keep_secrets(&set);
        if self.stack(world).is_some_and(|stack| stack.record.reconcile.secret_outputs.get(&run_step.id) != Some(&id)) {
            world.update_stack(self.record.subject.stack(), |stack| {
                stack.record.reconcile.secret_outputs.insert(run_step.id.clone(), id);
            });
        }
    }

    /// When the run has been rehearsed, and before its stack's record is stored.
    pub(super) fn keep_revision_secrets(&self, world: &mut World) {
        let Subject::Stack { name, revision, .. } = &self.record.subject else { return };
        let id = self.layout.secrets.as_ref().map(|set| world.effects.keep_secrets(set));
        if let Some(kept) = world.stacks.get_mut(name).and_then(|stack| stack.record.revisions.get_mut(revision)) {
            kept.secrets = id;
        }
    }

    /// For a step that would be removed in its own turn. Its condition may have read outputs, and so be known only now.
    /// If removing it is a loss that nobody has allowed, an operator's task fails, and any other keeps the step.
    pub(super) fn guard_removal(&self, id: TaskId, world: &mut World) -> Result<(), String> {
        let node = self.node(id);
        let run_step = &self.layout.steps[id.step];
        let (Some(stack), Some(placement)) = (self.stack(world), self.placement(id, world)) else { return Ok(()) };
        let Some(reason) = placement.loss() else { return Ok(()) };
        let is_allowed = match &self.policy.removals {
            Removals::AddedBy(run) => placement.added_by.as_ref() == Some(run),
            _ => self.record.allow_removal || guard::holds(&stack.record.reconcile.allowed_losses, node, &run_step.id),
        };
        let event = match &self.policy.removals {
            _ if is_allowed || placement.state.is_removal_due() => PlacementEvent::Released,
            Removals::Guarded => {
                let loss = Loss { reason, step: run_step.title.clone(), id: run_step.id.clone(), node: node.clone() };
                let loss = guard::describe(&[loss]).concat();
                return Err(format!(
                    "its `when` has turned false, which would {loss}; to go ahead, pass --allow-removal"
                ));
            }
            _ => PlacementEvent::Kept,
        };
        self.update_placement(node, &run_step.id, event, world);
        Ok(())
    }

    /// When the run begins, so that a later run stops their services if this one does not get that far.
    pub(super) fn keep_forbidden_removals(&self, world: &mut World) {
        for removal in self.record.removals.iter().filter(|removal| removal.keeps) {
            for node in &removal.nodes {
                self.update_placement(node, &removal.id, PlacementEvent::Kept, world);
            }
        }
    }

    fn update_placement(&self, node: &NodeName, step: &str, event: PlacementEvent, world: &mut World) {
        if let Some(stack) = self.record.subject.stack().and_then(|name| world.stacks.get_mut(name)) {
            stack.placements.apply(node, step, event, &mut world.effects);
        }
    }

    /// Notes that a removal is due, so that a later run carries it out if this one does not.
    pub(super) fn mark_pending_removal(&self, id: TaskId, world: &mut World) {
        let run_step = &self.layout.steps[id.step];
        if run_step.kind == RunStepKind::Removal {
            self.update_placement(self.node(id), &run_step.id, PlacementEvent::RemovalDue, world);
        }
    }

    /// Notes, for a run that has succeeded, which scripts their conditions give to a single member, as a migration's does.
    /// Only a deploy adds one, since a class of nodes that shrinks by itself has a last member too.
    pub(crate) fn note_sole_members(&self, sole_members: &mut BTreeMap<String, Member>) {
        let Some(members) = &self.record.members else { return };
        let is_release = self.policy.is_release;
        sole_members.retain(|id, _| self.record.ids.contains(id));
        for (step, run_step) in self.plan.steps.iter().zip(&self.layout.steps).filter(|(step, _)| step.picks_nodes) {
            let nodes = step.nodes(members).into_iter().zip(&run_step.targets);
            match Vec::from_iter(nodes.filter(|(_, target)| !target.absent).take(2))[..] {
                [] => {}
                [(member, _)] if run_step.has_script && (is_release || sole_members.contains_key(&run_step.id)) => {
                    sole_members.insert(run_step.id.clone(), member.clone());
                }
                _ => {
                    sole_members.remove(&run_step.id);
                }
            }
        }
    }
}

fn union(mut claims: Vec<Claim>, more: &[Claim]) -> Vec<Claim> {
    let known: foldhash::HashSet<_> = claims.iter().cloned().collect();
    claims.extend(more.iter().filter(|claim| !known.contains(claim)).cloned());
    claims
}
