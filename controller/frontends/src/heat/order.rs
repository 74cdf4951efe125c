//! Puts the steps that resources have come to in the plan's order.

use std::collections::{BTreeMap, BTreeSet};

use indexmap::{IndexMap, IndexSet};
use stoker_model::names::StepName;
use stoker_model::problem::Problem;
use stoker_plan::{OutputPlan, Rollout, StepKind, StepPlan};

use super::build::Built;
use super::script;
use super::steps::{self, FIREWALL, Frontier, SERVERS, SIGNALS, Work, early, levels};
use super::value::{Gap, Path};

/// Most steps have one place in the plan. Some have another before it.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Part {
    #[default]
    Main,
    /// Of a wait condition. See [`early`].
    EarlySignals,
    /// Of user data: the keys of cloud-config that become accounts and files.
    Settings,
}

/// A step in its place in the plan.
#[derive(Default)]
pub struct Slot {
    pub step: Path,
    pub part: Part,
    pub servers: IndexSet<Path>,
    /// The handles that its scripts may signal.
    pub handles: BTreeSet<Path>,
    pub reads: BTreeSet<Path>,
    /// For a balancer, the servers that it takes out of traffic.
    pub balances: BTreeSet<Path>,
    after: Frontier,
}

/// By path, in the order in which each node takes them.
pub fn arrange(built: &Built) -> Result<IndexMap<Path, Slot>, Problem> {
    let mut slots = IndexMap::new();
    for (path, step) in &built.steps {
        let Gap { reads, handles, unknowable, .. } = step.gap().unwrap_or_default();
        if let Some(Problem { at, message }) = unknowable {
            return Err(at.problem(format!("{message}, and {path} ({}) needs that on its node; an environment can map the resource to a template that gives it", step.at)));
        }
        let servers = match &step.work {
            Work::Boot { server, .. } => [server.clone()].into(),
            Work::Deploy { members, .. } => members.iter().map(|member| member.server.clone()).collect(),
            Work::Native(keys) => keys.keys().cloned().collect(),
            Work::Occupy(servers) => servers.iter().cloned().collect(),
            Work::Wait { .. } | Work::Pause { .. } => IndexSet::new(),
        };
        let mut after = step.after.clone();
        if matches!(step.work, Work::Native(_)) {
            // It stands for several resources, so it has none of their dependencies.
            after.waits_for.extend(reads.iter().cloned());
        }
        if matches!(step.work, Work::Boot { .. } | Work::Deploy { .. }) {
            // A script may talk to any server, so every firewall must know of its own first.
            let known = |name: &str| built.steps.get_key_value(name).map(|(path, _)| path.clone());
            after.waits_for.extend(known(FIREWALL));
            after.follows.extend([SERVERS, SIGNALS].into_iter().filter_map(known));
        }
        if matches!(&step.work, Work::Boot { user_data, .. } if script::boot::may_have_settings(user_data)) {
            let first = steps::settings(path);
            let settings = Slot {
                step: path.clone(),
                part: Part::Settings,
                servers: servers.clone(),
                reads: reads.clone(),
                after: after.clone(),
                ..Slot::default()
            };
            slots.insert(first.clone(), settings);
            after.follows.insert(first);
        }
        let balances = built.balanced.get(path).cloned().unwrap_or_default();
        slots.insert(
            path.clone(),
            Slot { step: path.clone(), part: Part::Main, servers, handles, reads, balances, after },
        );
    }
    let mut signallers = BTreeMap::<_, Vec<_>>::new();
    slots.iter().for_each(|(path, slot)| {
        slot.handles.iter().for_each(|handle| signallers.entry(handle.clone()).or_default().push(path.clone()))
    });
    for (path, step) in &built.steps {
        let Work::Wait { handle, .. } = &step.work else { continue };
        let signallers = Vec::from_iter(
            signallers.get(handle).into_iter().flatten().filter(|other| !comes_after(other, path, &slots)).cloned(),
        );
        let servers = IndexSet::from_iter(signallers.iter().flat_map(|other| slots[other].servers.iter().cloned()));
        if servers.is_empty() && !built.is_partial {
            return Err(step.at.problem(format!(
                "nothing can signal {path}: no user data or deployment before it has the `curl_cli` or the URL of its handle"
            )));
        }
        // It holds its nodes, and any of their steps may be the one that uses a command which another has saved.
        let is_beside = |slot: &Slot| {
            !matches!(built.steps[&slot.step].work, Work::Wait { .. }) && !slot.servers.is_disjoint(&servers)
        };
        let beside = Vec::from_iter(
            slots
                .iter()
                .filter(|(other, slot)| is_beside(slot) && !comes_after(other, path, &slots))
                .map(|(other, _)| other.clone()),
        );
        let slot = &mut slots[path];
        slot.after.follows.extend(beside);
        slot.servers = servers.clone();
        if servers.len() > 1 {
            let first = Slot {
                step: path.clone(),
                part: Part::EarlySignals,
                servers,
                after: slot.after.clone(),
                ..Slot::default()
            };
            slot.reads.insert(early(path));
            slot.after.waits_for.insert(early(path));
            slots.insert(early(path), first);
        }
    }

    let needs = Vec::from_iter(
        slots.values().map(|slot| Vec::from_iter(slot.before().filter_map(|path| slots.get_index_of(path)))),
    );
    let circle = |position: usize| {
        built.steps[&slots[position].step].at.problem("this waits for a signal from a step that waits for it")
    };
    let levels = BTreeMap::from_iter(slots.keys().cloned().zip(levels(&needs).map_err(circle)?));
    // As Heat's agent orders the deployments that it gets at once.
    let name = |slot: &Slot| match &built.steps[&slot.step].work {
        Work::Deploy { members, .. } => {
            members.first().map(|first| first.name.text().filter(|name| !name.is_empty()).unwrap_or(&first.config.name))
        }
        _ => None,
    };
    slots.sort_by(|a, one, b, other| (levels[a], name(one)).cmp(&(levels[b], name(other))));
    Ok(slots)
}

fn comes_after(step: &Path, other: &Path, slots: &IndexMap<Path, Slot>) -> bool {
    let mut next = vec![step];
    let mut seen = BTreeSet::new();
    while let Some(path) = next.pop() {
        next.extend(slots.get(path).into_iter().flat_map(Slot::before).filter(|earlier| seen.insert(*earlier)));
    }
    seen.contains(other)
}

impl Slot {
    fn before(&self) -> impl Iterator<Item = &Path> {
        self.after.waits_for.iter().chain(&self.after.follows)
    }

    pub fn plan(&self, path: &Path, slots: &IndexMap<Path, Slot>, built: &Built) -> StepPlan {
        let work = &built.steps[&self.step].work;
        let positions = |paths: &BTreeSet<Path>| paths.iter().filter_map(|path| slots.get_index_of(path)).collect();
        let kind = match work {
            Work::Deploy { rollout, install_rollout, .. } => {
                // So that each member of a pool leaves traffic for its turn in its group's rolling update.
                let rolls = self.servers.iter().any(|server| built.is_balanced(server) && built.rolls(server));
                let rollout = Rollout { every_change: rollout.every_change || rolls, ..*rollout };
                StepKind::Tasks { rollout, install_rollout: *install_rollout }
            }
            Work::Pause { .. } => StepKind::Pause,
            Work::Boot { .. } | Work::Wait { .. } | Work::Native(_) | Work::Occupy(_) => {
                StepKind::tasks(Rollout::default())
            }
        };
        let has_result = matches!(work, Work::Deploy { .. } | Work::Wait { .. });
        StepPlan {
            once_per: None,
            name: StepName::derive(path),
            groups: self.servers.iter().filter_map(|server| built.servers.get_index_of(server)).collect(),
            waits_for: positions(&(&self.after.waits_for | &self.reads)),
            reads_outputs_of: positions(&self.reads),
            reads_steps: !self.reads.is_empty() || !self.after.waits_for.is_empty(),
            reads_feeds: false,
            picks_nodes: false,
            outputs: has_result
                .then(|| OutputPlan { name: script::RESULT.into(), secret: false })
                .into_iter()
                .collect(),
            was: None,
            kind,
        }
    }
}
