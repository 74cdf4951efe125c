//! Migration 6. Format 4 kept all that a stack knew of its nodes in the stack's own record, as sets and maps of names.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Context;
use serde::Deserialize;
use sqlx::query_scalar;
use stoker_engine::Record;
use stoker_model::names::NodeName;
use stoker_scheduler::records::{self, Indexes, MemberRecord, MemberState, Membership, StackRecord, SyncState, Tenure};

use crate::{Store, StoreError, format};

/// The fields of format 4 that the present row lacks.
#[derive(Deserialize)]
struct OldStack {
    seats: Membership,
    good_seats: Membership,
    ahead: BTreeMap<NodeName, i64>,
    behind: BTreeSet<NodeName>,
    standing: OldStanding,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct OldStanding {
    agreed: Membership,
    proposed: Membership,
    newcomers: BTreeSet<NodeName>,
    on_trial: BTreeSet<NodeName>,
    condemned: BTreeSet<NodeName>,
    retired: BTreeSet<NodeName>,
}

/// Each stack is converted in one commit, which also sets its `format`.
pub(super) async fn move_into_rows(store: &Store) -> anyhow::Result<()> {
    let select = query_scalar("SELECT record FROM stacks WHERE format = 4");
    let rows: Vec<Vec<u8>> = select.fetch_all(&store.readers()).await?;
    for sealed in rows {
        let json = store.seal.open(sealed)?;
        let stack: StackRecord = format::from_json(&json).context(StoreError::Damaged)?;
        let old: OldStack = serde_json::from_slice(&json).context(StoreError::Damaged)?;
        let row = |(node, member)| records::Record::Member(stack.name.clone(), node, Some(member));
        let mut converted = Vec::from_iter(old.into_members().into_iter().map(row));
        converted.push(records::Record::Stack(stack));
        store.commit(&Vec::from_iter(converted.into_iter().map(Record::Scheduler))).await?;
    }
    Ok(())
}

impl OldStack {
    fn into_members(self) -> BTreeMap<NodeName, MemberRecord> {
        let standing = &self.standing;
        let mut members = BTreeMap::<NodeName, MemberRecord>::new();
        let mut note = |membership: &Membership, field: fn(&mut Indexes) -> &mut Option<u32>| {
            for (group, indexes) in membership {
                for (node, index) in indexes {
                    let member = members.entry(node.clone()).or_default();
                    *field(member.groups.entry(group.clone()).or_default()) = Some(*index);
                }
            }
        };
        note(&self.seats, |indexes| &mut indexes.current);
        note(&self.good_seats, |indexes| &mut indexes.good);
        note(&standing.agreed, |indexes| &mut indexes.agreed);
        note(&standing.proposed, |indexes| &mut indexes.proposed);

        for node in &standing.retired {
            members.entry(node.clone()).or_default().state = MemberState::Replaced;
        }
        for node in self.seats.values().flat_map(BTreeMap::keys) {
            let tenure = match (standing.newcomers.contains(node), standing.on_trial.contains(node)) {
                (true, true) => Tenure::NewSpare,
                (true, false) => Tenure::Newcomer,
                (false, true) => Tenure::OnProbation,
                (false, false) => Tenure::Established,
            };
            let state = MemberState::Member { tenure, awaits_replacement: standing.condemned.contains(node) };
            members.entry(node.clone()).or_default().state = state;
        }
        for node in self.behind {
            members.entry(node).or_default().sync = SyncState::Behind;
        }
        for (node, generation) in self.ahead {
            members.entry(node).or_default().sync = SyncState::Ahead { generation };
        }
        members
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_set_of_format_4_becomes_a_state() {
        let old = json!({
            "seats": {"db": {"old": 0, "spare": 1, "new": 2, "tried": 3}},
            "good_seats": {"db": {"old": 0}},
            "ahead": {"tried": 7},
            "behind": ["tried", "left"],
            "standing": {
                "agreed": {"db": {"old": 0, "left": 4}},
                "proposed": {"db": {"new": 2}},
                "newcomers": ["spare", "new"],
                "on_trial": ["spare", "tried"],
                "condemned": ["old"],
                "retired": ["gone"],
            },
        });
        let members = serde_json::from_value::<OldStack>(old).unwrap().into_members();
        let member = |tenure, awaits_replacement| MemberState::Member { tenure, awaits_replacement };
        let found = Vec::from_iter(members.iter().map(|(node, record)| (&**node, record.state, record.sync)));
        let expected = [
            ("gone", MemberState::Replaced, SyncState::InSync),
            ("left", MemberState::Outside, SyncState::Behind),
            ("new", member(Tenure::Newcomer, false), SyncState::InSync),
            ("old", member(Tenure::Established, true), SyncState::InSync),
            ("spare", member(Tenure::NewSpare, false), SyncState::InSync),
            ("tried", member(Tenure::OnProbation, false), SyncState::Ahead { generation: 7 }),
        ];
        assert_eq!(found, expected);
        let indexes = |node: &str| members[node].groups["db"];
        assert_eq!(indexes("old"), Indexes { current: Some(0), good: Some(0), agreed: Some(0), proposed: None });
        assert_eq!(indexes("new"), Indexes { current: Some(2), proposed: Some(2), ..Indexes::default() });
        assert_eq!(indexes("left"), Indexes { agreed: Some(4), ..Indexes::default() });
    }
}
