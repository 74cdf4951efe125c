//! What a confined operator may see and touch.
//!
//! A stack's *scope* is the labels that all of its groups select. Its automatic runs go by those groups too, so a stack
//! whose scope has an operator's labels never comes to another node, however the fleet changes.

use stoker_model::names::{Labels, selects, show_labels};
use stoker_plan::Plan;

use crate::effects::Refusal;
use crate::feeds::Feeds;
use crate::fleet::{Fleet, Node};
use crate::records::RunRecord;
use crate::stack::Stack;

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

    pub(crate) fn may_return_to(&self, stack: &Stack, revision: u32) -> Result<(), Refusal> {
        let kept = stack.record.revisions.get(&revision);
        kept.iter().try_for_each(|kept| {
            self.require(&kept.scope, || format!("revision {revision} of {} is not", stack.record.name))
        })
    }

    /// A run of the stack would also clean the nodes that have left it, and a failed one goes back to the last good
    /// revision, so all of those must be in the access scope.
    pub(crate) fn may_change(&self, stack: &Stack, fleet: &Fleet) -> Result<(), Refusal> {
        if self.is_whole() {
            return Ok(());
        }
        let name = &self.sees_stack(stack)?.record.name;
        let until = "until a run of it by an unconfined operator has succeeded";
        for scope in stack.plans.values().filter_map(scope) {
            self.require(&scope, || format!("the last good revision of {name} is not, {until}"))?;
        }
        let groups = stack.members.current().values().chain(stack.members.good().values());
        let names = groups.flat_map(|group| group.keys()).chain(stack.placements.nodes());
        names.filter_map(|node| fleet.node(node)).try_for_each(|node| {
            self.require(&node.record.labels, || format!("{name} is still on {}", node.record.name))
        })
    }

    /// A template can print what it reads. The refusal is the same whether or not the feed exists.
    pub(crate) fn may_read_feeds(&self, plan: &Plan, feeds: &Feeds) -> Result<(), Refusal> {
        match plan.feeds.iter().find(|name| !self.is_whole() && !feeds.is_shared_with(name, &self.0)) {
            Some(name) => Err(self.refuse(format!(
                "no feed {name} is shared with you; an admin can share it with `controller feed share`"
            ))),
            None => Ok(()),
        }
    }

    pub fn nodes<'a>(&self, fleet: &'a Fleet) -> impl Iterator<Item = &'a Node> {
        fleet.nodes().filter(|node| self.covers(&node.record.labels))
    }

    pub(crate) fn may_deploy(&self, plan: &Plan) -> Result<(), Refusal> {
        let advice = "add those labels to its `select`, or for a Heat template to --select";
        plan.groups
            .iter()
            .try_for_each(|rule| self.require(&rule.select, || format!("the group {} is not; {advice}", rule.name)))
    }
}

/// Gives `None` for a plan without groups.
pub(crate) fn scope(plan: &Plan) -> Option<Labels> {
    plan.groups.iter().map(|rule| rule.select.clone()).reduce(|mut common, other| {
        common.retain(|key, value| other.get(key) == Some(value));
        common
    })
}
