//! What a confined operator may see and touch.
//!
//! A stack's *scope* is the labels that all of its groups select. Its automatic runs go by those groups too, so a stack
//! whose scope has an operator's labels never comes to another node, however the fleet changes.

use stoker_model::names::{Labels, selects, show_labels};
use stoker_plan::Plan;

use super::records::RunRecord;
use super::{Node, Refusal, Scheduler, Stack};

/// The labels that an operator is confined to. With none, it reaches everything.
#[derive(Clone, Debug, Default)]
pub struct AccessScope(pub Labels);

impl AccessScope {
    pub fn is_whole(&self) -> bool {
        self.0.is_empty()
    }

    /// `labels` are a node's, or a scope.
    pub fn covers(&self, labels: &Labels) -> bool {
        selects(&self.0, labels)
    }

    pub fn refuse(&self, why: impl std::fmt::Display) -> Refusal {
        Refusal::Denied(format!("you are confined to the nodes with {}, and {why}", show_labels(&self.0)))
    }

    fn require(&self, labels: &Labels, why: impl FnOnce() -> String) -> Result<(), Refusal> {
        if self.covers(labels) { Ok(()) } else { Err(self.refuse(why())) }
    }

    pub fn sees_run(&self, run: &RunRecord) -> Result<(), Refusal> {
        self.require(&run.scope, || format!("the run {} is not", run.id))
    }

    pub fn sees_stack<'a>(&self, stack: &'a Stack) -> Result<&'a Stack, Refusal> {
        self.require(&stack.record.scope, || format!("the stack {} is not", stack.record.name)).map(|()| stack)
    }

    pub fn sees_node(&self, node: &Node) -> Result<(), Refusal> {
        self.require(&node.record.labels, || format!("{} is not one of them", node.record.name))
    }

    /// A command's selection, among the operator's nodes.
    pub fn narrow(&self, mut select: Labels) -> Result<Labels, Refusal> {
        for (key, value) in &self.0 {
            select.entry(key.clone()).or_insert_with(|| value.clone());
        }
        self.require(&select, || "the selection names others".into()).map(|()| select)
    }

    pub(super) fn may_return_to(&self, stack: &Stack, revision: u32) -> Result<(), Refusal> {
        let kept = stack.record.revisions.get(&revision);
        kept.iter().try_for_each(|kept| {
            self.require(&kept.scope, || format!("revision {revision} of {} is not", stack.record.name))
        })
    }

    pub(super) fn may_deploy(&self, plan: &Plan) -> Result<(), Refusal> {
        let advice = "add those labels to its `select`, or for a Heat template to --select";
        plan.groups
            .iter()
            .try_for_each(|rule| self.require(&rule.select, || format!("the group {} is not; {advice}", rule.name)))
    }
}

/// Gives `None` for a plan without groups.
pub(super) fn scope(plan: &Plan) -> Option<Labels> {
    plan.groups.iter().map(|rule| rule.select.clone()).reduce(|mut common, other| {
        common.retain(|key, value| other.get(key) == Some(value));
        common
    })
}

impl Scheduler {
    pub fn nodes_in(&self, access: &AccessScope) -> impl Iterator<Item = &Node> {
        self.fleet().nodes().filter(|node| access.covers(&node.record.labels))
    }

    /// A run of the stack would also clean the nodes that have left it, and a failed one goes back to the last good
    /// revision, so all of those must be in reach. A name that no stack has is free.
    pub fn may_change(&self, access: &AccessScope, name: &str) -> Result<(), Refusal> {
        let Some(stack) =
            self.world.stacks.get(name).filter(|stack| !access.is_whole() && !self.is_gone_and_idle(stack))
        else {
            return Ok(());
        };
        let record = &access.sees_stack(stack)?.record;
        let until = "until a run of it by an unconfined operator has succeeded";
        for scope in stack.plans.values().filter_map(scope) {
            access.require(&scope, || format!("the last good revision of {name} is not, {until}"))?;
        }
        let members = [&record.membership, &record.good_membership]
            .into_iter()
            .flat_map(|members| members.values())
            .flat_map(|members| members.keys());
        let mut nodes = members.chain(stack.placements.keys()).filter_map(|node| self.fleet().node(node));
        nodes.try_for_each(|node| {
            access.require(&node.record.labels, || format!("{name} is still on {}", node.record.name))
        })
    }

    pub(super) fn is_gone_and_idle(&self, stack: &Stack) -> bool {
        stack.is_gone() && !self.is_running(&stack.record.last_run)
    }

    /// Replacing a node starts a run of each stack that counts it.
    pub fn may_replace(&self, access: &AccessScope, node: &str) -> Result<(), Refusal> {
        let node = self.fleet().enrolled(node)?;
        access.sees_node(node)?;
        let counts = |stack: &&Stack| {
            let rules = stack.plans.get(&stack.record.current).into_iter().flat_map(|plan| &plan.groups);
            let mut membership =
                rules.filter(|rule| rule.count.is_some()).filter_map(|rule| stack.record.membership.get(&rule.name));
            membership.any(|members| members.contains_key(&node.record.name))
                || stack.record.reconcile.pending_replacement.contains(&node.record.name)
        };
        self.stacks().filter(counts).try_for_each(|stack| self.may_change(access, &stack.record.name))
    }
}
