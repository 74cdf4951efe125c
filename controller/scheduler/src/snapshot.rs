//! What the store had, from which a scheduler is restored.

use std::collections::BTreeMap;
use std::time::Duration;

use stoker_model::names::{NodeName, StackName};
use stoker_plan::Plan;
use stoker_plan::feed::Document;

use super::effects::Effects;
use super::feeds::Feeds;
use super::fleet::Fleet;
use super::records::{
    AttemptKey, Condition, Feed, MemberRecord, NodeRecord, OpenAttempt, Placement, RunRecord, StackRecord, TaskRecord,
    TokenRecord,
};
use super::stack::Stack;
use super::{Now, World};
use crate::disruptions::Disruptions;
use crate::traffic::Traffic;

#[derive(Default)]
pub struct Snapshot {
    pub tokens: Vec<TokenRecord>,
    pub nodes: Vec<NodeRecord>,
    pub stacks: Vec<StackRecord>,
    pub members: Vec<(StackName, NodeName, MemberRecord)>,
    pub conditions: Vec<(StackName, NodeName, Condition)>,
    /// Each with its stack, its node and what the node calls the step.
    pub placements: Vec<(StackName, NodeName, String, Placement)>,
    /// Those of each stack's current and last good revision. One that no longer compiles is left out.
    pub plans: Vec<(StackName, u32, Plan)>,
    pub runs: Vec<UnfinishedRun>,
    /// The attempts that have no result yet.
    pub open_attempts: Vec<(AttemptKey, OpenAttempt)>,
    pub feeds: Vec<Feed>,
    pub documents: Vec<Document>,
    /// That of the latest run.
    pub last_sequence: i64,
    /// The ids of automatic runs follow from it. It is random, and new at each start, so that a controller that was
    /// restored from a backup repeats no id.
    pub salt: String,
    /// How much longer than usual the nodes may take to dial, as they may still be waiting on another controller.
    pub grace: Duration,
}

pub struct UnfinishedRun {
    pub record: RunRecord,
    /// Those that have begun, each with its step and its node.
    pub tasks: Vec<(u32, NodeName, TaskRecord)>,
}

impl Snapshot {
    /// All but the runs.
    pub(crate) fn into_world(self, now: Now) -> World {
        let mut stacks: BTreeMap<_, _> =
            self.stacks.into_iter().map(|record| (record.name.clone(), Stack::restore(record))).collect();
        for (name, node, member) in self.members {
            stacks.entry(name).and_modify(|stack| stack.members.restore(node, member));
        }
        for (name, node, step, placement) in self.placements {
            stacks.entry(name).and_modify(|stack| stack.placements.restore(node, step, placement));
        }
        for (name, node, condition) in self.conditions {
            if let Some(stack) = stacks.get_mut(&name) {
                stack.conditions.insert(node, condition);
            }
        }
        for (name, revision, plan) in self.plans {
            if let Some(stack) = stacks.get_mut(&name) {
                stack.plans.insert(revision, plan);
            }
        }
        let traffic = Traffic::restore(stacks.values(), now);
        World {
            now,
            fleet: Fleet::new(self.nodes, self.tokens, now.steady + self.grace),
            feeds: Feeds::new(self.feeds, self.documents),
            stacks,
            open_attempts: self.open_attempts.into_iter().collect(),
            lost_runs: Default::default(),
            disruptions: Disruptions::default(),
            traffic,
            salt: self.salt,
            effects: Effects::default(),
            last_ticket: 0,
        }
    }
}
