//! What an operator, or the controller itself, asks for when it starts a run.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use stoker_model::digest;
use stoker_model::names::{Labels, NodeName, RunId, StackName};
use stoker_plan::Plan;

use crate::access_scope::AccessScope;
use crate::effects::Refusal;
use crate::fleet::Fleet;
use crate::records::{MemberState, Revision, RunInputs};
use crate::rehearsals::Rehearsals;
use crate::stack::Stack;
use crate::{AUTOMATIC, World};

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
            what: String::new(),
            rehearsals: Rehearsals::default(),
        }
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
    Destroy(StackName),
    /// One program, on every node with these labels.
    Exec {
        select: Labels,
        arguments: Vec<String>,
        timeout: Duration,
    },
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
}

impl RunRequest {
    /// A request that the controller gives itself. Its id follows from the run before, so it takes no randomness.
    pub(crate) fn after(before: &RunId, what: String, world: &World) -> Self {
        let id = digest::of(format!("{}{before}", world.salt))[..12].parse().unwrap_or_else(|_| before.clone());
        Self { what, ..Self::new(id, AUTOMATIC.into()) }
    }

    /// The inputs of an operator's run. It reads the latest document of each feed.
    pub(crate) fn inputs(&self, plan: &Plan, stack: &Stack, world: &World) -> Result<RunInputs, Refusal> {
        let dismissed = self.remove.iter().map(|given| member_to_remove(given, plan, stack, &world.fleet));
        Ok(RunInputs {
            dismissed: dismissed.collect::<Result<_, _>>().map_err(Refusal::Invalid)?,
            ahead: stack.members.ahead().map(|(node, _)| (node.clone(), BTreeSet::new())).collect(),
            feeds: world.feeds.pin(plan, &BTreeMap::new())?,
            ..RunInputs::default()
        })
    }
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
