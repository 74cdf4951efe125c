//! Picks the nodes for a plan's groups.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::{HashMap, HashSet};
use stoker_model::names::{NodeName, StackName, selects, show_labels, some_of};
use stoker_model::problem::Problem;
use stoker_plan::{GroupRule, Machine};

use super::Group;
use super::machines::Machines;
use crate::fleet::Node;
use crate::records::Membership;
use crate::{World, reservation};

pub struct Selection {
    pub membership: Membership,
    /// For each group, how many nodes it lacks of its count.
    pub lacking: Vec<usize>,
    /// The nodes that such a group could take if they were not reserved for another stack.
    reserved: BTreeSet<NodeName>,
}

/// What the counted groups lack.
#[derive(Default)]
pub struct Shortfall {
    pub nodes: usize,
    /// One for each group that waits for nodes to enrol.
    pub lines: Vec<String>,
}

impl Selection {
    /// An empty group without a count is an error.
    pub fn short(&self, rules: &[GroupRule]) -> Result<Shortfall, Problem> {
        let mut short = Vec::new();
        for (rule, lacking) in rules.iter().zip(&self.lacking) {
            let wanted =
                if rule.select.is_empty() { String::new() } else { format!(" with {}", show_labels(&rule.select)) };
            match rule.count {
                Some(count) if *lacking > 0 => short.push(match &rule.machine {
                    Some(Machine { name: Some(name), only_by_name: true, .. }) => {
                        format!("{} waits for the node {name}{wanted}", rule.name)
                    }
                    Some(Machine { likes, .. }) => {
                        let likes = if likes.is_empty() {
                            String::new()
                        } else {
                            format!(", whose labels do not contradict {}", show_labels(likes))
                        };
                        format!("{} lacks a node; enrol one{wanted} that no stack has taken{likes}", rule.name)
                    }
                    None => format!("the group {} lacks {lacking} of its {count} nodes; enrol more{wanted}", rule.name),
                }),
                None if self.membership.get(&rule.name).is_none_or(Group::is_empty) && !rule.optional => {
                    if let Some(Machine { name: Some(name), .. }) = &rule.machine {
                        return Err(rule.at.problem(format!("no node {name}{wanted} is enrolled")));
                    }
                    return Err(rule.at.problem(format!(
                        "the group {} is empty: no node{wanted} is enrolled; enrol one, or say `optional: true`",
                        rule.name
                    )));
                }
                _ => {}
            }
        }
        if !self.reserved.is_empty() {
            let nodes = some_of(self.reserved.iter().map(|node| &**node));
            short.push(format!("{nodes} may still hold another stack's data; see `controller node release`"));
        }
        Ok(Shortfall { nodes: self.lacking.iter().sum(), lines: short })
    }
}

/// Members stay, with their indexes, as long as they match and there is room. A newcomer takes the lowest free index.
/// Only the nodes that a group `admits` are thought of for it.
pub fn choose(
    stack: Option<&StackName>,
    rules: &[GroupRule],
    previous: &Membership,
    world: &World,
    admits: impl Fn(&GroupRule, &Node) -> bool,
) -> Selection {
    let machines = Machines::new(rules, previous, world);

    let nobody = BTreeMap::new();
    let before = |rule: &GroupRule| previous.get(&rule.name).unwrap_or(&nobody);
    let is_reserved = |node: &Node| reservation::is_reserved_for_another(node, stack, world);
    let matching = |rule: &GroupRule| {
        let fits = |node: &&Node| selects(&rule.select, &node.record.labels) && admits(rule, node);
        let Some(count) = rule.count else {
            let member = before(rule).keys().next().and_then(|name| world.fleet.node(name)).filter(fits);
            return match member {
                Some(member) if rule.machine.is_some() => vec![member],
                _ => machines.narrow(rule, world.fleet.selected(&rule.select).filter(fits).collect()),
            };
        };
        // A group that its members fill need not think of the rest of the fleet.
        let members = before(rule).keys().filter_map(|name| world.fleet.node(name)).filter(fits);
        let members = Vec::from_iter(members);
        let mut others = rules.iter().filter(|other| other.count.is_some() && other.name != rule.name);
        let is_contested = |other| members.iter().any(|node| before(other).contains_key(&node.record.name));
        if members.len() >= count && (rule.machine.is_some() || !others.any(is_contested)) {
            return members;
        }
        let mut nodes = Vec::from_iter(world.fleet.selected(&rule.select).filter(fits));
        nodes.retain(|node| !is_reserved(node) || before(rule).contains_key(&node.record.name));
        nodes.sort_by_cached_key(|node| (!node.is_in_service(), node.record.name.natural()));
        machines.narrow(rule, nodes)
    };
    let matches: Vec<Vec<_>> = rules.iter().map(matching).collect();

    let mut counted = Counted { matches: &matches, taken: HashMap::default(), looked: vec![0; rules.len()] };
    let mut lacking = vec![0; rules.len()];
    for (group, rule) in rules.iter().enumerate() {
        let Some(count) = rule.count else { continue };
        let free = matches[group].iter().filter(|node| !counted.taken.contains_key(&node.record.name));
        let mut staying: Vec<_> = free
            .filter_map(|node| {
                Some((node.offline_since.is_some(), before(rule).get(&node.record.name)?, &node.record.name))
            })
            .collect();
        // If the group must shrink, offline members leave first, and then those with the highest indexes.
        staying.sort();
        lacking[group] = count.saturating_sub(staying.len());
        counted.taken.extend(staying.into_iter().take(count).map(|(.., name)| (name, Taken { group, movable: false })));
    }
    for (group, lacking) in lacking.iter_mut().enumerate() {
        while *lacking > 0 && counted.take_one(group, &mut BTreeSet::new()) {
            *lacking -= 1;
        }
    }
    let membership = rules.iter().enumerate().map(|(group, rule)| {
        let members = |name: &&NodeName| {
            rule.count.is_none() || counted.taken.get(name).is_some_and(|taken| taken.group == group)
        };
        let names = matches[group].iter().map(|node| &node.record.name).filter(members);
        (rule.name.clone(), number(names.collect(), before(rule)))
    });
    let wanted: BTreeSet<_> =
        rules.iter().zip(&lacking).filter(|(_, lacking)| **lacking > 0).map(|(rule, _)| &rule.select).collect();
    let reserved = wanted.into_iter().flat_map(|select| world.fleet.selected(select)).filter(|node| is_reserved(node));
    let reserved = reserved.map(|node| node.record.name.clone()).collect();
    Selection { membership: membership.collect(), lacking, reserved }
}

struct Taken {
    group: usize,
    /// It is new to its group, so it can still go to another.
    movable: bool,
}

/// Shares nodes out among the counted groups, none twice.
struct Counted<'a> {
    matches: &'a [Vec<&'a Node>],
    taken: HashMap<&'a NodeName, Taken>,
    /// For each group, how many of its matches are known to be taken.
    looked: Vec<usize>,
}

impl Counted<'_> {
    /// Takes a free node, or else a newcomer from a group that can take another in its place. So a broad
    /// selector never starves a narrow one.
    fn take_one(&mut self, group: usize, asked: &mut BTreeSet<usize>) -> bool {
        asked.insert(group);
        let matches = &self.matches[group];
        self.looked[group] +=
            matches[self.looked[group]..].iter().take_while(|node| self.taken.contains_key(&node.record.name)).count();
        let found = matches.get(self.looked[group]).or_else(|| {
            matches.iter().find(|node| match self.taken.get(&node.record.name) {
                Some(&Taken { group: holder, movable: true }) if !asked.contains(&holder) => {
                    self.take_one(holder, asked)
                }
                _ => false,
            })
        });
        let Some(node) = found else { return false };
        self.taken.insert(&node.record.name, Taken { group, movable: true });
        true
    }
}

fn number(names: Vec<&NodeName>, before: &Group) -> Group {
    let mut members = Vec::new();
    let mut newcomers = Vec::new();
    for name in names {
        match before.get(name) {
            Some(index) => members.push((name.clone(), *index)),
            None => newcomers.push(name.clone()),
        }
    }
    newcomers.sort_by(|one, other| one.natural().cmp(&other.natural()));
    let kept: HashSet<_> = members.iter().map(|(_, index)| *index).collect();
    let free = (0..).filter(|index| !kept.contains(index));
    members.into_iter().chain(newcomers.into_iter().zip(free)).collect()
}
