//! The steps that resources come to, and what each comes after.

use std::collections::BTreeSet;
use std::time::Duration;

use indexmap::IndexMap;
use stoker_model::problem::Location;
use stoker_plan::Rollout;

use super::deployment::Deployment;
use super::value::{Gap, Path, Value};

// The steps that no one resource comes to. A resource's own name has no dot that is not escaped.
pub const FIREWALL: &str = "stoker.firewall";
pub const SERVERS: &str = "stoker.servers";
pub const SIGNALS: &str = "stoker.signals";

/// The latest steps that something comes after.
#[derive(Clone, Default)]
pub struct Frontier {
    pub waits_for: BTreeSet<Path>,
    /// These go first only on the nodes that they share with it. Heat waits for neither a server's user data nor a
    /// deployment without a signal, and one of those may well be waiting for another server.
    pub follows: BTreeSet<Path>,
}

impl Frontier {
    pub fn of<'a>(all: impl IntoIterator<Item = &'a Self>) -> Self {
        all.into_iter().fold(Self::default(), |mut union, one| {
            union.waits_for.extend(one.waits_for.iter().cloned());
            union.follows.extend(one.follows.iter().cloned());
            union
        })
    }
}

pub struct Step {
    pub at: Location,
    pub after: Frontier,
    pub work: Work,
}

pub enum Work {
    /// `files` is a map from paths to text.
    Boot {
        server: Path,
        user_data: Value,
        files: Value,
    },
    Deploy {
        members: Vec<Deployment>,
        rollout: Rollout,
        install_rollout: Option<Rollout>,
    },
    Wait {
        handle: Path,
        count: usize,
        timeout: Duration,
    },
    /// By server, a map with the keys of a stack file's step.
    Native(IndexMap<Path, Value>),
    /// A server's first script and its last, which stops what the others have started.
    Occupy(Vec<Path>),
    /// It passes `again` when its `cause` has changed.
    Pause {
        cause: Value,
        first: Duration,
        again: Duration,
        fails: bool,
    },
}

impl Step {
    pub fn new(at: &Location, after: Frontier, work: Work) -> Self {
        Self { at: at.clone(), after, work }
    }

    /// What comes after the step that has this path.
    pub fn done(&self, path: &Path) -> Frontier {
        let is_unheard = match &self.work {
            Work::Deploy { members, .. } => members.iter().all(Deployment::is_unheard),
            work => matches!(work, Work::Boot { .. }),
        };
        match is_unheard {
            true => Frontier { waits_for: self.after.waits_for.clone(), follows: [path.clone()].into() },
            false => Frontier { waits_for: [path.clone()].into(), follows: BTreeSet::new() },
        }
    }

    /// What it is made of and is not known yet.
    pub fn gap(&self) -> Option<Gap> {
        match &self.work {
            Work::Boot { user_data, files, .. } => Gap::of([user_data, files]),
            // A group's members differ only in their servers.
            Work::Deploy { members, .. } => Gap::of(members.iter().take(1).flat_map(Deployment::values)),
            Work::Pause { cause, .. } => {
                Gap::of([cause]).map(|gap| Gap { unknowable: None, handles: BTreeSet::new(), ..gap })
            }
            Work::Native(keys) => Gap::of(keys.values()),
            Work::Wait { .. } | Work::Occupy(_) => None,
        }
    }
}

/// For each item, how long the longest chain is of those that it needs. The error is an item in a circle.
pub fn levels(needs: &[Vec<usize>]) -> Result<Vec<usize>, usize> {
    let mut open = Vec::from_iter(needs.iter().map(Vec::len));
    let mut needed_by = vec![Vec::new(); needs.len()];
    needs.iter().enumerate().for_each(|(item, needs)| needs.iter().for_each(|needed| needed_by[*needed].push(item)));
    let mut levels = vec![0; needs.len()];
    let mut ready = Vec::from_iter((0..needs.len()).filter(|item| open[*item] == 0));
    while let Some(item) = ready.pop() {
        for &later in &needed_by[item] {
            levels[later] = levels[later].max(levels[item] + 1);
            open[later] -= 1;
            ready.extend((open[later] == 0).then_some(later));
        }
    }
    let stuck = |among: &mut dyn Iterator<Item = usize>| among.filter(|item| open[*item] > 0).min();
    let chain = std::iter::successors(stuck(&mut (0..needs.len())), |item| stuck(&mut needs[*item].iter().copied()));
    chain.take(needs.len() + 1).last().map_or(Ok(levels), Err)
}

/// The step that takes the signals which a condition's servers have given by the end of their scripts. It tells how
/// many each must still wait for, and a condition with one server needs none.
pub fn early(wait: &str) -> Path {
    format!("{wait}.early").into()
}

/// The step that makes the accounts and the files which a server's cloud-config asks for.
pub fn settings(server: &str) -> Path {
    format!("{server}.cloud-config").into()
}
