use serde_json::json;
use stoker_model::job::{Job, Work};
use stoker_model::step::{File, Form, Step};

use super::*;
use crate::ledger::Content;
use crate::load;

fn input(digest: &str) -> serde_json::Value {
    json!({"version": {"digest": digest, "repairs": 1}, "since": 3})
}

/// A step with an input of every kind, and a unit that was started with a block which has since left the node.
fn format_1() -> String {
    let sets = json!({"mode": true, "owner": false, "group": false});
    let block = json!({"comment": "#", "marker": "logs in /var"});
    let step = json!({
        "applied": "fingerprint", "changed_at": 3, "altered_at": 2, "succeeded_at": 3, "needs": ["app/base"],
        "script_started": true, "once": true, "reboot_owed": null, "outputs": {"answer": "42"},
        "slots": [
            {"path": "/etc/a", "block": null, "follows_link": false, "unit": null, "sets": sets, "secret": true},
            {"path": "/etc/b", "block": block, "follows_link": true, "unit": null, "sets": sets, "secret": false},
        ],
        "units": ["web.service"], "blobs": ["abc"],
        "inputs": {
            "/etc/a": input("file"),
            "the block logs in /var in /etc/b": input("block"),
            "the definition of web.service\td1": input("d1"),
            "the packages of app/web": input("packages"),
            "the script of app/web": input("script"),
        },
    });
    let unit = json!({
        "was_running": true, "was_enabled": false, "started_at": 3, "invocation": "i1", "unproven": false,
        "started_with": {"the block gone in /etc/c": {"digest": "old", "repairs": 0}},
    });
    let ledger = json!({
        "format": 1, "clock": 3, "steps": {"app/web": step}, "units": {"web.service": unit},
        "originals": {"/etc/a": {"file": {"mode": 420, "uid": 1, "gid": 2}}, "/etc/b": "missing"},
        "folders": ["/srv/app"], "spent": {"app/gone": {"incarnation": "first", "outputs": {}}},
        "reload_owed": true, "generations": {"app": 7},
    });
    ledger.to_string()
}

fn state_with_format_1() -> (tempfile::TempDir, StateDir) {
    let folder = tempfile::tempdir().unwrap();
    let state = StateDir::new(folder.path().into());
    state.create().unwrap();
    std::fs::write(state.ledger_index(), format_1()).unwrap();
    (folder, state)
}

#[test]
fn every_phrase_becomes_the_input_that_it_named() {
    let (_folder, state) = state_with_format_1();
    let ledger = load::ledger(&state).unwrap();
    let web = StepKey::new("app", "web");
    let inputs: Vec<_> = ledger.steps[&web].inputs.iter().map(|(key, it)| (key.clone(), &*it.version.digest)).collect();
    assert_eq!(
        inputs,
        [
            (InputKey::File("/etc/a".into()), "file"),
            (InputKey::Block { path: "/etc/b".into(), marker: "logs in /var".into() }, "block"),
            (InputKey::Definition { unit: "web.service".into(), digest: "d1".into() }, "d1"),
            (InputKey::Packages(web.clone()), "packages"),
            (InputKey::Script(web.clone()), "script"),
        ]
    );
    let started_with: Vec<_> = ledger.units["web.service"].started_with.keys().cloned().collect();
    assert_eq!(started_with, [InputKey::Block { path: "/etc/c".into(), marker: "gone".into() }]);
}

#[test]
fn reading_leaves_the_old_file_for_an_old_program_that_still_runs() {
    let (_folder, state) = state_with_format_1();
    load::ledger(&state).unwrap();
    assert_eq!(std::fs::read_to_string(state.ledger_index()).unwrap(), format_1());
}

/// The snapshot is format 2. If it changes, nodes need a new format and a migration to it.
#[test]
fn a_converted_ledger_is_stored_whole() {
    let (_folder, state) = state_with_format_1();
    let mut converted = load::ledger(&state).unwrap();
    converted.save(&state).unwrap();
    assert_eq!(load::ledger(&state).unwrap(), converted);

    insta::assert_snapshot!(std::fs::read_to_string(state.ledger_index()).unwrap());
}

#[test]
fn a_path_is_not_taken_for_absent_if_a_later_attempt_may_have_written_it() {
    let contents = |ledger: String| {
        let (_folder, state) = state_with_format_1();
        std::fs::write(state.ledger_index(), ledger).unwrap();
        let files = vec![File { path: "/etc/a".into(), form: Form::Absent, ..File::default() }];
        let work = Work::Apply(Step { files, ..Step::default() });
        applied::save(&state, &Job { stack: "app".into(), step: "web".into(), work, ..Job::default() }).unwrap();
        load::ledger(&state).unwrap().steps[&StepKey::new("app", "web")].paths[0].contents.clone()
    };
    assert_eq!(contents(format_1()), [Content::Absent].into());
    assert_eq!(contents(format_1().replace(r#""fingerprint""#, "null")), [].into());
}
