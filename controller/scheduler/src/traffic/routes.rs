//! A *route* is one member at one balancer. This has the state of each route whose member is out of traffic, or may be.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use foldhash::HashMap;
use stoker_model::names::NodeName;
use stoker_model::protocol::{Health, ProbeId};

use crate::Now;
use crate::disruptions::RolloutId;
use crate::probes::{Round, StepOnNode};
use crate::records::{Drain, StepRef};
use crate::stack::Stack;

/// A step with `traffic`, on one of its nodes.
pub(crate) type Balancer = StepOnNode;

pub(crate) struct Traffic {
    /// An entry for each stored [`Drain`], by member and balancer.
    pub(super) routes: BTreeMap<NodeName, BTreeMap<Balancer, State>>,
    /// The member and the balancer of each script that is running.
    pub(super) scripts: HashMap<u64, (NodeName, Balancer)>,
    /// The nodes whose balancers are being changed, each with the tasks that do so.
    pub(super) busy: HashMap<NodeName, Vec<RolloutId>>,
    /// The members whose routes may be able to move on.
    pub(super) woken: BTreeSet<NodeName>,
    /// The members and balancers' nodes for which a script or a probe has ended.
    pub(super) news: BTreeSet<NodeName>,
    /// Numbers scripts and rounds.
    last_id: u64,
}

pub(super) enum State {
    /// Its balancer has been changed, and may have forgotten that it is out.
    InDoubt,
    Draining,
    Drained {
        in_time: bool,
    },
    DrainFailed(String),
    /// It is probed at this moment on the steady clock, or as soon after as can be. `failure` is that of the last `resume`.
    Waiting {
        until: Duration,
        failure: Option<String>,
    },
    Probing {
        round: Box<Round>,
        failure: Option<String>,
        /// The last probe found it unhealthy, or its `resume` failed.
        is_repeat: bool,
    },
    Resuming {
        failure: Option<String>,
    },
}

pub(super) const DUE: State = State::Waiting { until: Duration::ZERO, failure: None };

impl State {
    /// Whether a script is running, or is likely to be about to.
    fn is_active(&self) -> bool {
        matches!(self, Self::Draining | Self::Probing { is_repeat: false, .. } | Self::Resuming { .. })
    }

    pub(super) fn resume_failure(&self) -> Option<&String> {
        match self {
            Self::Waiting { failure, .. } | Self::Probing { failure, .. } | Self::Resuming { failure } => {
                failure.as_ref()
            }
            Self::InDoubt | Self::Draining | Self::Drained { .. } | Self::DrainFailed(_) => None,
        }
    }
}

impl Traffic {
    pub fn restore<'a>(stacks: impl Iterator<Item = &'a Stack>, now: Now) -> Self {
        let mut routes = BTreeMap::<_, BTreeMap<_, _>>::new();
        for stack in stacks {
            for (member, drains) in stack.members.drains() {
                for Drain { balancer, step, .. } in drains {
                    let step = StepRef { stack: stack.record.name.clone(), id: step.clone() };
                    routes.entry(member.clone()).or_default().insert(Balancer { node: balancer.clone(), step }, DUE);
                }
            }
        }
        // A stream can outlive a scheduler, and an answer to the last one must not pass for an answer to this one.
        let last_id = now.wall.unsigned_abs();
        Self {
            routes,
            scripts: HashMap::default(),
            busy: HashMap::default(),
            woken: BTreeSet::new(),
            news: BTreeSet::new(),
            last_id,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.routes.is_empty()
    }

    /// For when time has passed.
    pub fn look_at_all(&mut self) {
        self.woken.extend(self.routes.keys().cloned());
    }

    pub fn wake(&mut self, member: &NodeName) {
        if let Some(routes) = self.routes.get_mut(member) {
            self.woken.insert(member.clone());
            for state in routes.values_mut() {
                if let State::Waiting { until, .. } = state {
                    *until = Duration::ZERO;
                }
            }
        }
    }

    /// What was asked on the node's last stream is not answered any more, so it is asked again.
    pub fn node_connected(&mut self, node: &NodeName) {
        for (_, (member, balancer)) in self.scripts.extract_if(|_, (_, balancer)| balancer.node == *node) {
            self.routes.entry(member.clone()).or_default().insert(balancer, DUE);
            self.news.insert(member);
        }
        let states = self.routes.get_mut(node).into_iter().flat_map(BTreeMap::values_mut);
        states.filter(|state| matches!(state, State::Probing { .. })).for_each(|state| *state = DUE);
    }

    pub fn health_reported(&mut self, member: &NodeName, id: &ProbeId, health: Health) {
        for state in self.routes.get_mut(member).into_iter().flat_map(BTreeMap::values_mut) {
            if let State::Probing { round, .. } = state {
                round.take_answer(member, id, health.clone());
                self.woken.insert(member.clone());
            }
        }
    }

    /// Whether a script is running on the node, or may be about to. A change to its balancer must wait for that.
    pub fn is_active_on(&self, node: &NodeName) -> bool {
        self.routes.values().flatten().any(|(balancer, state)| balancer.node == *node && state.is_active())
    }

    /// Whether the member is being put back, and nothing has gone wrong with that.
    pub fn is_returning(&self, member: &NodeName) -> bool {
        let mut states = self.routes.get(member).into_iter().flat_map(BTreeMap::values);
        states.any(|state| state.is_active() && state.resume_failure().is_none())
    }

    /// The members that are out of the balancer's traffic, and that no probe or script has yet failed to bring back.
    pub fn expected_back<'a>(&'a self, balancer: &'a Balancer) -> impl Iterator<Item = &'a NodeName> {
        let is_expected = |state: &State| match state {
            State::Waiting { until, failure } => until.is_zero() && failure.is_none(),
            State::Drained { .. } => true,
            other => other.is_active() && other.resume_failure().is_none(),
        };
        self.routes
            .iter()
            .filter(move |(_, routes)| routes.get(balancer).is_some_and(is_expected))
            .map(|(member, _)| member)
    }

    /// Whether the member is out, and cannot be put back before an attempt on its balancer has ended.
    pub fn awaits_busy_balancer(&self, member: &NodeName) -> bool {
        self.routes
            .get(member)
            .into_iter()
            .flat_map(BTreeMap::keys)
            .any(|balancer| self.busy.contains_key(&balancer.node))
    }

    pub fn begin_change(&mut self, node: &NodeName, id: RolloutId) {
        self.busy.entry(node.clone()).or_default().push(id);
    }

    /// Does nothing if it had not begun.
    pub fn end_change(&mut self, node: &NodeName, id: &RolloutId) {
        if let Some(mut tasks) = self.busy.remove(node) {
            tasks.retain(|task| task != id);
            self.busy.extend((!tasks.is_empty()).then(|| (node.clone(), tasks)));
            let routes = self.routes.values_mut().flatten().filter(|(balancer, _)| balancer.node == *node);
            for (_, state) in routes.filter(|(_, state)| !matches!(state, State::Draining | State::Resuming { .. })) {
                *state = State::InDoubt;
            }
            self.look_at_all();
        }
    }

    pub(super) fn set(&mut self, member: &NodeName, balancer: &Balancer, state: State) {
        self.routes.entry(member.clone()).or_default().insert(balancer.clone(), state);
    }

    pub(super) fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }
}
