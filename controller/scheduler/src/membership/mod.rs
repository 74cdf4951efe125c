//! A stack's members: which nodes are in which group, and the state of each.
//!
//! [`Members`] keeps four memberships.
//!
//! | membership | is |
//! |---|---|
//! | current | that of the last run whose groups were full |
//! | good | the one that an automatic rollback goes back to |
//! | agreed | for each group, the last one that all of its members have been given |
//! | proposed | for each group, the step away from the agreed one that only some of its members may have been given |
//!
//! The last two limit how a group with `grow` may change, in [`quorum`].

pub(crate) mod machines;
pub(crate) mod quorum;
pub(crate) mod selection;

use std::collections::{BTreeMap, BTreeSet};

use stoker_model::names::{GroupName, NodeName};
use stoker_plan::{GroupRule, Member};

use crate::fleet::Fleet;
use crate::node_map::NodeMap;
use crate::records::{Drain, Indexes, MemberEvent, MemberRecord, MemberState, Membership, SyncState};

/// One group's members and their indexes.
pub(crate) type Group = BTreeMap<NodeName, u32>;

static NOBODY: Group = Group::new();

#[derive(Default)]
pub struct Members {
    current: Membership,
    good: Membership,
    agreed: Membership,
    proposed: Membership,
    /// Without the nodes that are [`MemberState::Outside`].
    states: NodeMap<MemberState>,
    /// Without the nodes that are [`SyncState::InSync`].
    out_of_sync: BTreeMap<NodeName, SyncState>,
    /// The nodes that are out of traffic. One that has left stays so, to be put back if a node of its name returns.
    drains: BTreeMap<NodeName, Vec<Drain>>,
    /// The nodes whose records have changed since they were last stored.
    unstored: BTreeSet<NodeName>,
}

impl Members {
    pub fn current(&self) -> &Membership {
        &self.current
    }

    /// The current members of a group.
    pub fn group(&self, name: &str) -> &Group {
        self.current.get(name).unwrap_or(&NOBODY)
    }

    pub(crate) fn good(&self) -> &Membership {
        &self.good
    }

    pub fn state(&self, node: &str) -> MemberState {
        self.states.get(node).copied().unwrap_or_default()
    }

    pub fn sync(&self, node: &str) -> SyncState {
        self.out_of_sync.get(node).copied().unwrap_or_default()
    }

    /// The nodes whose state passes the test. [`MemberState::Outside`] never does.
    pub(crate) fn such_that(&self, test: impl Fn(MemberState) -> bool) -> impl Iterator<Item = &NodeName> {
        self.states.iter().filter(move |(_, state)| test(**state)).map(|(node, _)| node)
    }

    pub fn behind(&self) -> impl Iterator<Item = &NodeName> {
        self.out_of_sync.iter().filter(|(_, sync)| **sync == SyncState::Behind).map(|(node, _)| node)
    }

    /// Each with the generation that it has had.
    pub fn ahead(&self) -> impl Iterator<Item = (&NodeName, i64)> {
        self.out_of_sync.iter().filter_map(|(node, sync)| match sync {
            SyncState::Ahead { generation } => Some((node, *generation)),
            _ => None,
        })
    }

    /// The member of each group whose name sorts first.
    pub fn firsts(&self, fleet: &Fleet) -> BTreeMap<GroupName, Member> {
        let first = |(name, group): (&GroupName, &Group)| Some((name.clone(), member(group.iter().next()?, fleet)?));
        self.current.iter().filter_map(first).collect()
    }

    pub(crate) fn apply(&mut self, node: &NodeName, event: MemberEvent) {
        let before = self.state(node);
        let after = before.after(event);
        if after == before {
            return;
        }
        self.unstored.insert(node.clone());
        if after == MemberState::Outside {
            self.states.remove(node);
        } else {
            self.states.insert(node.clone(), after);
        }
    }

    /// Applies the event to the nodes that `picks` picks.
    pub(crate) fn apply_to(&mut self, event: MemberEvent, picks: impl Fn(&NodeName) -> bool) {
        let affected = self.such_that(|state| state.after(event) != state);
        for node in Vec::from_iter(affected.filter(|node| picks(node)).cloned()) {
            self.apply(&node, event);
        }
    }

    pub(crate) fn set_sync(&mut self, node: &NodeName, sync: SyncState) {
        let before = match sync {
            SyncState::InSync => self.out_of_sync.remove(node),
            _ => self.out_of_sync.insert(node.clone(), sync),
        };
        if before.unwrap_or_default() != sync {
            self.unstored.insert(node.clone());
        }
    }

    /// After a run that has succeeded without these nodes. A node that is ahead stays so.
    pub(crate) fn set_behind(&mut self, missed: &BTreeSet<NodeName>) {
        for node in Vec::from_iter(self.behind().filter(|node| !missed.contains(*node)).cloned()) {
            self.set_sync(&node, SyncState::InSync);
        }
        for node in missed {
            if self.sync(node) == SyncState::InSync {
                self.set_sync(node, SyncState::Behind);
            }
        }
    }

    /// When a run's groups are full. `joined` is the event for each node that is new to a group. `replacement` has a
    /// member, and the spare that takes its place.
    pub(crate) fn set_current(
        &mut self,
        mut new: Membership,
        joined: MemberEvent,
        replacement: Option<&(NodeName, NodeName)>,
    ) {
        new.retain(|_, group| !group.is_empty());
        for node in Vec::from_iter(difference(&new, &self.current).map(|(_, node)| node.clone())) {
            self.apply(&node, joined);
        }
        self.apply_to(MemberEvent::Left, |node| !new.values().any(|group| group.contains_key(node)));
        replace(&mut self.current, new, &mut self.unstored);
        if let Some((member, spare)) = replacement {
            self.note_replacement(member, spare);
        }

        let mut proposed = self.proposed.clone();
        for (name, agreed) in &self.agreed {
            if let Some(group) = self.current.get(name).filter(|group| *group != agreed) {
                proposed.insert(name.clone(), group.clone());
            }
        }
        replace(&mut self.proposed, proposed, &mut self.unstored);
    }

    /// The spare takes the member's index, so to a quorum it is the same voter, and no change has to be agreed.
    fn note_replacement(&mut self, member: &NodeName, spare: &NodeName) {
        self.apply(member, MemberEvent::LostItsPlace);
        self.apply(spare, MemberEvent::TookAPlace);
        let mut agreed = self.agreed.clone();
        for (name, group) in &mut agreed {
            let Some(index) = group.remove(member) else { continue };
            let spare_joins_group = self.group(name).contains_key(spare);
            if spare_joins_group {
                group.insert(spare.clone(), index);
            }
        }
        replace(&mut self.agreed, agreed, &mut self.unstored);
    }

    /// Whether all of the group's members have been given a list with the node in it.
    pub(crate) fn has_agreed_on(&self, group: &GroupName, node: &NodeName) -> bool {
        self.agreed.get(group).is_some_and(|members| members.contains_key(node))
    }

    /// From now on, an automatic rollback goes back to the current membership.
    pub(crate) fn mark_good(&mut self) {
        replace(&mut self.good, self.current.clone(), &mut self.unstored);
    }

    /// After a run that has succeeded. A group has agreed on its members if none of them was `left_out`, or if it is new.
    pub(crate) fn agree(&mut self, left_out: &BTreeSet<NodeName>) {
        let mut agreed = Membership::new();
        let mut proposed = Membership::new();
        for (name, group) in &self.current {
            match self.agreed.get(name) {
                Some(earlier) if group.keys().any(|node| left_out.contains(node)) => {
                    agreed.insert(name.clone(), earlier.clone());
                    proposed.extend(self.proposed.get(name).map(|group| (name.clone(), group.clone())));
                }
                _ => {
                    agreed.insert(name.clone(), group.clone());
                }
            }
        }
        replace(&mut self.agreed, agreed, &mut self.unstored);
        replace(&mut self.proposed, proposed, &mut self.unstored);
    }

    /// For a node that has been removed from the fleet. One that `runs_on` may still vote, so a quorum must agree on its
    /// leaving before another takes its index.
    pub(crate) fn forget(&mut self, node: &NodeName, runs_on: bool) {
        let before = self.record(node);
        self.states.remove(node);
        self.out_of_sync.remove(node);
        let agreed = (!runs_on).then_some(&mut self.agreed);
        for membership in [&mut self.current, &mut self.good, &mut self.proposed].into_iter().chain(agreed) {
            membership.retain(|_, group| {
                group.remove(node);
                !group.is_empty()
            });
        }
        if self.record(node) != before {
            self.unstored.insert(node.clone());
        }
    }

    pub(crate) fn drains(&self) -> &BTreeMap<NodeName, Vec<Drain>> {
        &self.drains
    }

    pub(crate) fn update_drains(&mut self, node: &NodeName, update: impl FnOnce(&mut Vec<Drain>)) {
        let mut drains = self.drains.remove(node).unwrap_or_default();
        update(&mut drains);
        if !drains.is_empty() {
            self.drains.insert(node.clone(), drains);
        }
        self.unstored.insert(node.clone());
    }

    pub(crate) fn has_unstored(&self) -> bool {
        !self.unstored.is_empty()
    }

    /// The records that have changed since the last call. `None` is for a node that the stack knows nothing of any more.
    pub(crate) fn take_unstored(&mut self) -> impl Iterator<Item = (NodeName, Option<MemberRecord>)> {
        std::mem::take(&mut self.unstored).into_iter().map(|node| {
            let record = self.record(&node);
            (node, (record != MemberRecord::default()).then_some(record))
        })
    }

    fn record(&self, node: &NodeName) -> MemberRecord {
        let mut groups = BTreeMap::<GroupName, Indexes>::new();
        let mut note = |membership: &Membership, field: fn(&mut Indexes) -> &mut Option<u32>| {
            for (name, group) in membership {
                if let Some(index) = group.get(node) {
                    *field(groups.entry(name.clone()).or_default()) = Some(*index);
                }
            }
        };
        note(&self.current, |indexes| &mut indexes.current);
        note(&self.good, |indexes| &mut indexes.good);
        note(&self.agreed, |indexes| &mut indexes.agreed);
        note(&self.proposed, |indexes| &mut indexes.proposed);
        MemberRecord {
            state: self.state(node),
            sync: self.sync(node),
            groups,
            drains: self.drains.get(node).cloned().unwrap_or_default(),
        }
    }

    pub(crate) fn restore(&mut self, node: NodeName, MemberRecord { state, sync, groups, drains }: MemberRecord) {
        if !drains.is_empty() {
            self.drains.insert(node.clone(), drains);
        }
        for (name, Indexes { current, good, agreed, proposed }) in groups {
            let indexes = [
                (&mut self.current, current),
                (&mut self.good, good),
                (&mut self.agreed, agreed),
                (&mut self.proposed, proposed),
            ];
            for (membership, index) in indexes {
                if let Some(index) = index {
                    membership.entry(name.clone()).or_default().insert(node.clone(), index);
                }
            }
        }
        if state != MemberState::Outside {
            self.states.insert(node.clone(), state);
        }
        if sync != SyncState::InSync {
            self.out_of_sync.insert(node, sync);
        }
    }
}

/// Puts `new` in the place of a membership, and notes each node whose index differs.
fn replace(membership: &mut Membership, mut new: Membership, changed: &mut BTreeSet<NodeName>) {
    new.retain(|_, group| !group.is_empty());
    if *membership == new {
        return;
    }
    for (one, other) in [(&*membership, &new), (&new, &*membership)] {
        for (name, group) in one {
            let other = other.get(name).unwrap_or(&NOBODY);
            changed.extend(
                group.iter().filter(|(node, index)| other.get(*node) != Some(index)).map(|(node, _)| node.clone()),
            );
        }
    }
    *membership = new;
}

pub(crate) fn member((name, index): (&NodeName, &u32), fleet: &Fleet) -> Option<Member> {
    let record = &fleet.node(name)?.record;
    Some(Member {
        name: name.clone(),
        address: record.address.clone(),
        labels: record.labels.clone(),
        facts: record.facts.clone(),
        index: *index,
    })
}

/// The members, as templates see them.
pub(crate) fn members(rules: &[GroupRule], membership: &Membership, fleet: &Fleet) -> stoker_plan::Members {
    let in_order = |membership: &Group| {
        let mut members: Vec<_> = membership.iter().filter_map(|entry| member(entry, fleet)).collect();
        members.sort_by_key(|member| member.index);
        members
    };
    rules.iter().map(|rule| membership.get(&rule.name).map(in_order).unwrap_or_default()).collect()
}

pub(crate) fn of_members(rules: &[GroupRule], members: &stoker_plan::Members) -> Membership {
    let indexes = |members: &Vec<Member>| members.iter().map(|member| (member.name.clone(), member.index)).collect();
    rules.iter().zip(members).map(|(rule, members)| (rule.name.clone(), indexes(members))).collect()
}

/// Each group with the nodes that it has in `membership` and not in `other`.
pub(crate) fn difference<'a>(
    membership: &'a Membership,
    other: &'a Membership,
) -> impl Iterator<Item = (&'a GroupName, &'a NodeName)> {
    let pairs = membership.iter().flat_map(|(group, members)| members.keys().map(move |node| (group, node)));
    pairs.filter(|(group, node)| !other.get(*group).is_some_and(|members| members.contains_key(*node)))
}
