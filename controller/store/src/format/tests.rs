//! Every state comes back from its row as it went in. `lab/tests/nodes/formats.rs` opens the released databases.

use std::time::Duration;

use stoker_plan::Traffic;
use stoker_scheduler::records::{
    Drain, Indexes, MemberRecord, MemberState, Placement, PlacementState, Presence, RemovalState, Skip, StepRef,
    SyncState, TaskRecord, TaskState, Tenure,
};

use super::{Stored, from_json, to_json};

fn assert_comes_back<T: Stored + PartialEq + std::fmt::Debug>(value: T) {
    assert_eq!(from_json::<T>(&to_json(&value).unwrap()).unwrap(), value);
}

#[test]
fn every_state_of_a_task_comes_back() {
    assert_comes_back(TaskRecord::default());
    let neighbours = vec![StepRef { stack: "blog".parse().unwrap(), id: "site".into() }];
    assert_comes_back(TaskRecord { neighbours, ..TaskRecord::default() });
    let mut states = vec![TaskState::Changed, TaskState::Unchanged, TaskState::Cancelled];
    states
        .extend([Skip::NothingToDo, Skip::Missed, Skip::MissedAfterSuccess, Skip::NewerOnNode].map(TaskState::Skipped));
    for flag in [false, true] {
        states.extend([
            TaskState::Running { job_digest: "digest".into(), disrupts: flag },
            TaskState::Retrying { was_interrupted: flag },
            TaskState::Failed { alone: flag },
            TaskState::Interrupted { alone: flag },
        ]);
    }
    for state in states {
        assert_comes_back(TaskRecord { state, attempts: 1, has_had_slot: true, ..TaskRecord::default() });
    }
}

#[test]
fn a_placement_of_format_4_is_read_and_every_state_of_it_comes_back() {
    let row = r#"{"name": "db", "position": 1, "revision": 2, "succeeded": true, "added_by": "0123456789ab",
        "claims": [{"own_unit": "db.service"}], "once": true, "undo": "wipe", "drain": "", "env": {"A": "b"}, "user": "db",
        "timeout_ms": 1500, "lingers": true, "expendable": true, "doomed": true, "stopped": true, "outputs": {}}"#;
    let placement: Placement = from_json(row.as_bytes()).unwrap();
    let state = PlacementState {
        presence: Presence::Stopped { was_applied: true },
        removal: RemovalState::Due { was_kept: false },
    };
    assert_eq!((placement.state, placement.timeout), (state, Duration::from_millis(1500)));

    let traffic = Traffic {
        steps: vec!["api".into()],
        drain: "out".into(),
        resume: "in".into(),
        timeout: Duration::from_secs(3),
    };
    assert_comes_back(Placement { traffic: Some(traffic), check_limit: Duration::ZERO, ..placement.clone() });

    let stopped = [false, true].map(|was_applied| Presence::Stopped { was_applied });
    for presence in [Presence::Partial, Presence::Applied].into_iter().chain(stopped) {
        let due = [false, true].map(|was_kept| RemovalState::Due { was_kept });
        for removal in [RemovalState::NotDue, RemovalState::Kept].into_iter().chain(due) {
            assert_comes_back(Placement { state: PlacementState { presence, removal }, ..placement.clone() });
        }
    }
}

#[test]
fn a_members_row_keeps_its_form() {
    let member = MemberRecord {
        state: MemberState::Member { tenure: Tenure::NewSpare, awaits_replacement: true },
        sync: SyncState::Ahead { generation: 7 },
        groups: [("db".parse().unwrap(), Indexes { current: Some(1), agreed: Some(2), ..Indexes::default() })].into(),
        drains: Vec::new(),
    };
    let row = r#"{"state":{"member":{"tenure":"new_spare","awaits_replacement":true}},"sync":{"ahead":{"generation":7}},"groups":{"db":{"current":1,"agreed":2}}}"#;
    assert_eq!(String::from_utf8(to_json(&member).unwrap()).unwrap(), row);
    let drain = Drain { balancer: "lb".parse().unwrap(), step: "proxy".into(), address: "192.0.2.1".into() };
    assert_comes_back(MemberRecord { drains: vec![drain], ..member });
}
