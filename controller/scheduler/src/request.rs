//! What an operator, or the controller itself, asks for when it starts a run.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use stoker_model::digest;
use stoker_model::names::{Labels, NodeName, RunId, StackName, selects, show_labels};
use stoker_model::problem::suggestion;
use stoker_plan::Plan;

use crate::access_scope::AccessScope;
use crate::effects::Refusal;
use crate::fleet::Fleet;
use crate::records::{CommandLine, Limit, MemberState, Revision, RunInputs};
use crate::rehearsals::Rehearsals;
use crate::stack::Stack;
use crate::{AUTOMATIC, World, sharing};

/// What every run starts from.
#[derive(Clone, Debug)]
pub struct RunRequest {
    pub id: RunId,
    pub operator: String,
    pub access: AccessScope,
    pub timeout: Option<Duration>,
    pub skip_offline: bool,
    /// The run may do what the guard forbids otherwise.
    pub allow_removal: bool,
    /// Members, by name or address, that leave their counted groups.
    pub remove: Vec<String>,
    /// The nodes that the run is limited to. It has no limit if this is empty.
    pub limit: NodeFilter,
    /// The names of the steps that apply although they have not changed.
    pub rerun: Vec<String>,
    /// For the history.
    pub what: String,
    pub rehearsals: Rehearsals,
}

impl RunRequest {
    pub fn new(id: RunId, operator: String) -> Self {
        Self {
            id,
            operator,
            access: AccessScope::default(),
            timeout: None,
            skip_offline: false,
            allow_removal: false,
            remove: Vec::new(),
            limit: NodeFilter::default(),
            rerun: Vec::new(),
            what: String::new(),
            rehearsals: Rehearsals::default(),
        }
    }
}

/// Picks the nodes that have one of the names, and those that have all of the labels.
#[derive(Clone, Debug, Default)]
pub struct NodeFilter {
    pub names: BTreeSet<NodeName>,
    pub labels: Labels,
}

impl NodeFilter {
    /// Gives `None` if the filter is empty. A name must be that of a node in the operator's access scope.
    pub(crate) fn resolve(&self, access: &AccessScope, fleet: &Fleet) -> Result<Option<BTreeSet<NodeName>>, Refusal> {
        for name in &self.names {
            access.sees_node(fleet.enrolled(name)?)?;
        }
        let mut nodes = self.names.clone();
        if !self.labels.is_empty() {
            let labelled = access.nodes(fleet).filter(|node| selects(&self.labels, &node.record.labels));
            let labelled: Vec<_> = labelled.map(|node| node.record.name.clone()).collect();
            if labelled.is_empty() {
                return Err(Refusal::Unknown(format!("no node has {}", show_labels(&self.labels))));
            }
            nodes.extend(labelled);
        }
        Ok((!nodes.is_empty()).then_some(nodes))
    }
}

/// What an operator's run is to reach.
#[derive(Clone)]
pub enum RunGoal {
    Deploy(Box<Deployment>),
    /// An earlier revision, with its plan.
    Rollback {
        stack: StackName,
        revision: u32,
        plan: Box<Plan>,
    },
    /// The revision that awaits promotion, with its plan.
    Promote {
        stack: StackName,
        revision: u32,
        plan: Box<Plan>,
    },
    Destroy(StackName),
    /// The services of these steps, or of all steps if none is named.
    Restart {
        stack: StackName,
        steps: Vec<String>,
    },
    Job(Box<Deployment>),
    Exec(CommandLine),
}

#[derive(Clone)]
pub struct Deployment {
    pub stack: StackName,
    pub revision: Arc<Revision>,
    /// The same for the same files and parameters, in every release. Those of the current revision keep its number.
    pub digest: String,
    pub plan: Plan,
    /// A failed update is rolled back.
    pub roll_back: bool,
    /// The parameters with `generate` that have got their first value, though nobody has asked for a new one.
    pub first_generated: Vec<String>,
}

impl RunRequest {
    /// A request that the controller gives itself. Its id follows from the run before, so it takes no randomness.
    pub(crate) fn after(before: &RunId, what: String, world: &World) -> Self {
        let id = digest::of(format!("{}{before}", world.salt))[..12].parse().unwrap_or_else(|_| before.clone());
        Self { what, ..Self::new(id, AUTOMATIC.into()) }
    }

    /// The inputs of an operator's run. It reads the latest document of each feed. `ids` has what the nodes call the plan's
    /// steps.
    pub(crate) fn inputs(
        &self,
        plan: &Plan,
        ids: &[String],
        stack: &Stack,
        world: &World,
    ) -> Result<RunInputs, Refusal> {
        let dismissed = self.remove.iter().map(|given| member_to_remove(given, plan, stack, &world.fleet));
        Ok(RunInputs {
            dismissed: dismissed.collect::<Result<_, _>>().map_err(Refusal::Invalid)?,
            ahead: world.nodes_ahead(stack).map(|node| (node.clone(), BTreeSet::new())).collect(),
            feeds: world.feeds.pin(plan, &BTreeMap::new())?,
            shared: sharing::pin(plan, &stack.record.reconcile.shared, world)?,
            limit: self.limit.resolve(&self.access, &world.fleet)?.map(Limit::Nodes),
            rerun: steps_to_rerun(&self.rerun, plan, ids)?,
            canary_steps: stack.record.candidate.as_ref().map(|it| it.canary_steps.clone()).unwrap_or_default(),
            ..RunInputs::default()
        })
    }
}

/// Whether an operator who gives the name means the step: by its own name, or by that of the step whose `each` or module
/// it comes from.
pub(crate) fn names_step(given: &str, step: &str) -> bool {
    step.strip_prefix(given).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

fn steps_to_rerun(names: &[String], plan: &Plan, ids: &[String]) -> Result<BTreeSet<String>, Refusal> {
    let mut found = BTreeSet::new();
    for name in names {
        let mut named = plan.steps.iter().zip(ids).filter(|(step, _)| names_step(name, &step.name)).peekable();
        if named.peek().is_none() {
            let hint = suggestion(name, plan.steps.iter().map(|step| &*step.name));
            return Err(Refusal::Invalid(format!("--rerun: there is no step {name}{hint}")));
        }
        found.extend(named.map(|(_, id)| id.clone()));
    }
    Ok(found)
}

/// The member that `--remove` means by a name or an address.
fn member_to_remove(given: &str, plan: &Plan, stack: &Stack, fleet: &Fleet) -> Result<NodeName, String> {
    let counted_groups = plan.groups.iter().filter(|rule| rule.count.is_some());
    let members = counted_groups.flat_map(|rule| stack.members.group(&rule.name).keys());
    // The same command may be given again, after it has had its effect.
    let former_members =
        stack.record.reconcile.dismissed.iter().chain(stack.members.such_that(|state| state == MemberState::Replaced));

    let address = given.parse::<IpAddr>().ok().map(|address| address.to_string());
    let has_address = |name: &str| fleet.node(name).is_some_and(|node| Some(&node.record.address) == address.as_ref());
    let meant: BTreeSet<_> =
        members.chain(former_members).filter(|name| ***name == *given || has_address(name)).collect();
    match Vec::from_iter(meant).as_slice() {
        [member] => Ok(NodeName::clone(member)),
        [] => Err(format!(
            "--remove {given}: no group with a `count` has that member; a group without one is left by `controller node label`"
        )),
        _ => Err(format!("--remove {given}: several members have that address; name one")),
    }
}
