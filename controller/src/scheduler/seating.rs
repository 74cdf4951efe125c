//! Which nodes are in which group.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::fleet::{Fleet, Node};
use super::records::Seats;
use crate::names::{NodeName, selects, show_labels};
use crate::plan::{GroupRule, Member, Members};
use crate::problem::Problem;

pub enum Seating {
    Full(Members),
    /// A line for each counted group that waits for nodes to enrol.
    Short(Vec<String>),
}

/// Members stay, with their indexes, as long as they match and there is room. A newcomer takes the lowest free index.
pub fn seat(rules: &[GroupRule], previous: &Seats, fleet: &Fleet) -> Result<Seating, Problem> {
    let mut nodes: Vec<_> = fleet.nodes().collect();
    nodes.sort_by_key(|node| (node.offline_since.is_some(), node.record.name.natural()));
    let matches: Vec<Vec<_>> = rules
        .iter()
        .map(|rule| nodes.iter().copied().filter(|node| selects(&rule.select, &node.record.labels)).collect())
        .collect();
    let nobody = BTreeMap::new();
    let before = |rule: &GroupRule| previous.get(&rule.name).unwrap_or(&nobody);

    let mut counted = Counted { matches: &matches, taken: HashMap::new(), looked: vec![0; rules.len()] };
    let mut lacking = vec![0; rules.len()];
    for (group, rule) in rules.iter().enumerate() {
        let Some(count) = rule.count else { continue };
        let free = matches[group].iter().filter(|node| !counted.taken.contains_key(&node.record.name));
        let mut staying: Vec<_> = free
            .filter_map(|node| {
                Some((node.offline_since.is_some(), before(rule).get(&node.record.name)?, &node.record.name))
            })
            .collect();
        staying.sort();
        lacking[group] = count.saturating_sub(staying.len());
        counted.taken.extend(staying.into_iter().take(count).map(|(.., name)| (name, Taken { group, movable: false })));
    }
    let mut short = Vec::new();
    for (group, rule) in rules.iter().enumerate() {
        while lacking[group] > 0 && counted.take_one(group, &mut BTreeSet::new()) {
            lacking[group] -= 1;
        }
        let wanted =
            if rule.select.is_empty() { String::new() } else { format!(" with {}", show_labels(&rule.select)) };
        match rule.count {
            Some(count) if lacking[group] > 0 => {
                short.push(format!(
                    "the group {} lacks {} of its {count} nodes; enrol more{wanted}",
                    rule.name, lacking[group]
                ));
            }
            None if matches[group].is_empty() && !rule.optional => {
                return Err(rule.at.problem(format!(
                    "the group {} is empty: no node{wanted} is enrolled; enrol one, or say `optional: true`",
                    rule.name
                )));
            }
            _ => {}
        }
    }
    if !short.is_empty() {
        return Ok(Seating::Short(short));
    }
    let members = rules.iter().enumerate().map(|(group, rule)| {
        let seated = |node: &&&Node| {
            rule.count.is_none() || counted.taken.get(&node.record.name).is_some_and(|taken| taken.group == group)
        };
        number(matches[group].iter().filter(seated).copied().collect(), before(rule))
    });
    Ok(Seating::Full(members.collect()))
}

/// The members that had these seats, with no newcomers.
pub fn reseat(rules: &[GroupRule], seats: &Seats, fleet: &Fleet) -> Members {
    let members =
        |seats: &BTreeMap<NodeName, u32>| number(seats.keys().filter_map(|name| fleet.node(name)).collect(), seats);
    rules.iter().map(|rule| seats.get(&rule.name).map(members).unwrap_or_default()).collect()
}

pub fn seats(rules: &[GroupRule], members: &Members) -> Seats {
    let indexes = |members: &Vec<Member>| members.iter().map(|member| (member.name.clone(), member.index)).collect();
    rules.iter().zip(members).map(|(rule, members)| (rule.name.clone(), indexes(members))).collect()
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
        found.map(|node| self.taken.insert(&node.record.name, Taken { group, movable: true })).is_some()
    }
}

fn number(mut nodes: Vec<&Node>, before: &BTreeMap<NodeName, u32>) -> Vec<Member> {
    nodes.sort_by_key(|node| node.record.name.natural());
    let kept: BTreeSet<_> = nodes.iter().filter_map(|node| before.get(&node.record.name)).collect();
    let mut free = (0..).filter(|index| !kept.contains(index));
    let member = |node: &Node| {
        let record = node.record.clone();
        let index = before.get(&record.name).copied().or_else(|| free.next()).unwrap_or_default();
        Member { name: record.name, address: record.address, labels: record.labels, facts: record.facts, index }
    };
    let mut members: Vec<_> = nodes.into_iter().map(member).collect();
    members.sort_by_key(|member| member.index);
    members
}
