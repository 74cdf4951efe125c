//! What an operator, or the controller itself, asks for when it starts a run.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use stoker_model::digest;
use stoker_model::names::{NodeName, RunId};
use stoker_plan::Plan;

use super::records::RunInputs;
use super::stack::Stack;
use super::{AccessScope, Refusal, Rehearsals, World, team};

/// What every run starts from.
#[derive(Clone, Debug)]
pub struct RunRequest {
    pub id: RunId,
    pub operator: String,
    pub access: AccessScope,
    pub timeout: Option<Duration>,
    pub skip_offline: bool,
    /// The run may do what [`super::guard`] forbids.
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

impl World {
    /// A request that the controller gives itself. Its id follows from the run before, so it takes no randomness.
    pub(super) fn request_after(&self, before: &RunId, what: String) -> RunRequest {
        let id = digest::of(format!("{}{before}", self.salt))[..12].parse().unwrap_or_else(|_| before.clone());
        RunRequest { what, ..RunRequest::new(id, team::AUTOMATIC.into()) }
    }

    /// The inputs of an operator's run. It reads the latest document of each feed.
    pub(super) fn operators_inputs(
        &self,
        request: &RunRequest,
        plan: &Plan,
        stack: &Stack,
    ) -> Result<RunInputs, Refusal> {
        let dismissed = request.remove.iter().map(|given| self.member_to_remove(given, plan, stack));
        Ok(RunInputs {
            dismissed: dismissed.collect::<Result<_, _>>().map_err(Refusal::Invalid)?,
            ahead: stack.record.ahead.keys().map(|node| (node.clone(), BTreeSet::new())).collect(),
            feeds: self.pin_feeds(plan, &BTreeMap::new())?,
            ..RunInputs::default()
        })
    }

    /// The member that `--remove` means by a name or an address.
    fn member_to_remove(&self, given: &str, plan: &Plan, stack: &Stack) -> Result<NodeName, String> {
        let counted_groups = plan.groups.iter().filter(|rule| rule.count.is_some());
        let members =
            counted_groups.filter_map(|rule| stack.record.membership.get(&rule.name)).flat_map(BTreeMap::keys);
        // The same command may be given again, after it has had its effect.
        let former_members = stack.record.reconcile.dismissed.iter().chain(&stack.record.reconcile.replaced);

        let address = given.parse::<IpAddr>().ok().map(|address| address.to_string());
        let has_address =
            |name: &str| self.fleet.node(name).is_some_and(|node| Some(&node.record.address) == address.as_ref());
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
}
