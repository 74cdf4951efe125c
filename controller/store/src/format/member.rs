//! The rows of `members`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use stoker_model::names::{GroupName, NodeName};
use stoker_scheduler::records::{Drain, Indexes, MemberRecord, MemberState, SyncState, Tenure};

use super::nested;

stored_as!(MemberRecord, MemberRow);

#[derive(Deserialize, Serialize)]
#[serde(remote = "MemberRecord")]
struct MemberRow {
    #[serde(with = "nested")]
    state: MemberState,
    #[serde(with = "nested")]
    sync: SyncState,
    #[serde(with = "nested")]
    groups: BTreeMap<GroupName, Indexes>,
    #[serde(default, with = "nested", skip_serializing_if = "Vec::is_empty")]
    drains: Vec<Drain>,
}

stored_as!(Drain, DrainRow);

#[derive(Deserialize, Serialize)]
#[serde(remote = "Drain")]
struct DrainRow {
    balancer: NodeName,
    step: String,
    address: String,
}

stored_as!(MemberState, MemberStateRow);

#[derive(Deserialize, Serialize)]
#[serde(remote = "MemberState", rename_all = "snake_case")]
enum MemberStateRow {
    Outside,
    Member {
        #[serde(with = "nested")]
        tenure: Tenure,
        awaits_replacement: bool,
    },
    Replaced,
}

stored_as!(Tenure, TenureRow);

#[derive(Deserialize, Serialize)]
#[serde(remote = "Tenure", rename_all = "snake_case")]
enum TenureRow {
    Newcomer,
    NewSpare,
    OnProbation,
    Established,
}

stored_as!(SyncState, SyncStateRow);

#[derive(Deserialize, Serialize)]
#[serde(remote = "SyncState", rename_all = "snake_case")]
enum SyncStateRow {
    InSync,
    Behind,
    Ahead { generation: i64 },
}

stored_as!(Indexes, IndexesRow);

#[derive(Deserialize, Serialize)]
#[serde(remote = "Indexes")]
struct IndexesRow {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    current: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    good: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    agreed: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    proposed: Option<u32>,
}
