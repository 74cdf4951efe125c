//! The one guard against destruction: what needs `--allow-removal`.
//!
//! [`losses`] decides it from what would leave which node, whatever command or event causes that. An operator's
//! command is refused if there are losses. An automatic run stops those steps' services and keeps the rest.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::{HashMap, HashSet};
use stoker_model::names::{GroupName, NodeName, some_of};
use stoker_plan::{Members, Plan, Rehearsal, RemovalGuard};

use crate::effects::Refusal;
use crate::records::{Membership, Placement, StepsByNode};
use crate::stack::Stack;

/// Where a stack is to end up.
pub(crate) struct Destination<'a> {
    pub plan: &'a Plan,
    /// What the nodes call the plan's steps.
    pub ids: &'a [String],
    pub membership: &'a Membership,
    /// The steps whose conditions are known to be false.
    pub absent: StepsByNode,
}

/// A step that would leave a node, and must not do so by mistake.
#[derive(Clone, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) struct Loss {
    pub reason: Reason,
    /// The step's name, and what the node calls it.
    pub step: String,
    pub id: String,
    pub node: NodeName,
}

#[derive(Clone, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) enum Reason {
    /// The new revision shares no step with the stack.
    StackReplaced,
    /// The stack would leave every member of this group. Without a name, it is every one of its whole machines.
    GroupEmptied(Option<GroupName>),
    Undo,
    Once,
    /// An automatic run has kept it, since removing it was a loss then.
    Kept,
}

impl Loss {
    /// Whether a command whose `--remove` names these nodes may cause it without `--allow-removal`.
    pub fn is_excused_by(&self, dismissed: &BTreeSet<NodeName>) -> bool {
        matches!(self.reason, Reason::Undo | Reason::Once | Reason::Kept) && dismissed.contains(&self.node)
    }
}

impl Placement {
    /// Why removing the step is a loss, whatever else happens.
    pub(crate) fn loss(&self) -> Option<Reason> {
        let is_guarded = self.removal_guard == RemovalGuard::Guarded;
        if is_guarded && !self.undo.is_empty() {
            Some(Reason::Undo)
        } else if is_guarded && self.once {
            Some(Reason::Once)
        } else {
            self.state.is_kept().then_some(Reason::Kept)
        }
    }
}

/// The steps that a rehearsal has found not to apply.
pub(crate) fn absent_steps(plan: &Plan, ids: &[String], members: &Members, rehearsal: &Rehearsal) -> StepsByNode {
    let mut absent = StepsByNode::new();
    for ((step, id), tasks) in plan.steps.iter().zip(ids).zip(&rehearsal.steps) {
        for (node, rendered) in step.nodes(members).into_iter().zip(tasks.iter()) {
            if rendered.as_ref().is_ok_and(|rendered| rendered.work.is_none()) {
                absent.entry(node.name.clone()).or_default().insert(id.clone());
            }
        }
    }
    absent
}

pub(crate) fn by_node(losses: &[Loss]) -> StepsByNode {
    let mut steps = StepsByNode::new();
    for loss in losses {
        steps.entry(loss.node.clone()).or_default().insert(loss.id.clone());
    }
    steps
}

pub(crate) fn holds(steps: &StepsByNode, node: &str, id: &str) -> bool {
    steps.get(node).is_some_and(|ids| ids.contains(id))
}

impl Destination<'_> {
    fn has_member(&self, group: &GroupName, node: &NodeName) -> bool {
        self.membership.get(group).is_some_and(|members| members.contains_key(node))
    }

    fn gives(&self, position: usize, node: &NodeName) -> bool {
        let mut groups = self.plan.steps[position].groups.iter().map(|group| &self.plan.groups[*group].name);
        self.plan.steps[position].once_per.is_none()
            && groups.any(|group| self.has_member(group, node))
            && !holds(&self.absent, node, &self.ids[position])
    }
}

/// What reaching the destination would destroy, in order. A removal that is already due has been allowed before.
pub(crate) fn losses(stack: &Stack, to: &Destination) -> Vec<Loss> {
    let positions: HashMap<&String, usize> = to.ids.iter().zip(0..).collect();
    let mut leaving: BTreeMap<&NodeName, Vec<(&String, &Placement)>> = BTreeMap::new();
    for (node, id, placement) in stack.placements.iter() {
        let stays = positions.get(id).is_some_and(|position| to.gives(*position, node));
        if !stays && !placement.state.is_removal_due() {
            leaving.entry(node).or_default().push((id, placement));
        }
    }
    if leaving.is_empty() {
        return Vec::new();
    }

    let current = stack.current_plan();
    let current_ids = current.map(|plan| stack.ids_of(stack.record.current, plan)).unwrap_or_default();
    let placed_ids = stack.placements.iter().map(|(_, id, _)| id);
    let is_replaced = !current_ids.iter().chain(placed_ids).any(|id| positions.contains_key(id));

    // As a step does whose `when` picks one member, when it picks another.
    let moves_within = |group: &GroupName, id: &String| {
        let members = || to.membership.get(group).into_iter().flat_map(|members| members.keys());
        stack.members.current().get(group).is_some_and(|current| members().any(|node| current.contains_key(node)))
            && positions.get(id).is_some_and(|position| members().any(|node| to.gives(*position, node)))
    };
    // A member that stays for other groups counts too, if the group's steps go on elsewhere without it.
    let is_taken_off = |group: &GroupName, node: &NodeName| {
        leaving.get(node).filter(|steps| !steps.iter().all(|(id, _)| moves_within(group, id))).is_some_and(|steps| {
            let has_nothing = (0..to.ids.len()).all(|position| !to.gives(position, node));
            has_nothing || (!to.has_member(group, node) && steps.iter().any(|(id, _)| positions.contains_key(id)))
        })
    };
    let rules = current.iter().flat_map(|plan| &plan.groups);
    let machines: HashSet<_> = rules.filter(|rule| rule.machine.is_some()).map(|rule| &rule.name).collect();
    let mut groups: BTreeMap<Option<&GroupName>, Vec<(&GroupName, &NodeName)>> = BTreeMap::new();
    for (group, members) in stack.members.current() {
        let key = if machines.contains(group) { None } else { Some(group) };
        let with_steps = members.keys().filter(|node| stack.placements.has_node(node));
        groups.entry(key).or_default().extend(with_steps.map(|node| (group, node)));
    }
    let mut emptied: HashMap<&NodeName, Option<&GroupName>> = HashMap::default();
    for (key, members) in &groups {
        if members.iter().all(|(group, node)| is_taken_off(group, node)) {
            emptied.extend(members.iter().map(|(_, node)| (*node, *key)));
        }
    }

    let mut losses = Vec::new();
    for (node, steps) in leaving {
        let of_node = match emptied.get(node) {
            _ if is_replaced => Some(Reason::StackReplaced),
            Some(group) => Some(Reason::GroupEmptied(group.cloned())),
            None => None,
        };
        for (id, placement) in steps {
            let loss = |reason| Loss { reason, step: placement.name.clone(), id: id.clone(), node: node.clone() };
            losses.extend(of_node.clone().into_iter().chain(placement.loss()).map(loss));
        }
    }
    losses.sort();
    losses
}

/// A line for each kind of loss, which completes "this would".
pub(crate) fn describe(losses: &[Loss]) -> Vec<String> {
    let is_alike = |one: &Loss, other: &Loss| {
        one.reason == other.reason
            && (one.step == other.step || matches!(one.reason, Reason::StackReplaced | Reason::GroupEmptied(_)))
    };
    let line = |alike: &[Loss]| {
        let steps = some_of(alike.iter().map(|loss| loss.step.as_str()));
        let nodes = some_of(alike.iter().map(|loss| &*loss.node));
        match &alike[0].reason {
            Reason::StackReplaced => {
                format!("replace the stack by one that shares no step with it, and remove {steps} from {nodes}")
            }
            Reason::GroupEmptied(Some(group)) => {
                format!("take the stack off every member of the group {group}, and remove {steps} from {nodes}")
            }
            Reason::GroupEmptied(None) => {
                format!("take the stack off all of its servers, and remove {steps} from {nodes}")
            }
            Reason::Undo => format!("run the `undo` script of the step {steps} on {nodes}"),
            Reason::Once => format!("drop the step {steps}, which has `once`, from {nodes}"),
            Reason::Kept => {
                format!("remove the step {steps}, which an automatic run has stopped and kept, from {nodes}")
            }
        }
    };
    losses.chunk_by(is_alike).map(line).collect()
}

/// `ids` are those of the steps that stay in the stack.
pub(crate) fn refusal(losses: &[Loss], ids: &[String]) -> Refusal {
    let mut advice = String::new();
    if let Some(dropped) = losses.iter().find(|loss| !ids.contains(&loss.id)) {
        advice += &format!("If a step was renamed, give the new one `was: {}`. ", dropped.step);
    }
    if losses.iter().any(|loss| matches!(loss.reason, Reason::StackReplaced | Reason::GroupEmptied(_))) {
        advice += "If this is meant to be a second stack, give it its own --name. ";
    }
    refuse(&describe(losses), &advice)
}

pub(crate) fn refuse(lines: &[String], advice: &str) -> Refusal {
    let lines = String::from_iter(lines.iter().map(|line| format!("  {line}\n")));
    Refusal::NotNow(format!("this would\n{lines}Nothing has changed. {advice}To go ahead, pass --allow-removal."))
}
