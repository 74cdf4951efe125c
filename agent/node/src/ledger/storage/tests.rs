use std::os::unix::fs::MetadataExt;

use super::*;

fn new_state() -> (tempfile::TempDir, StateDir) {
    let folder = tempfile::tempdir().unwrap();
    let state = StateDir::new(folder.path().into());
    state.create().unwrap();
    (folder, state)
}

fn with_steps(count: u64) -> Ledger {
    let mut ledger = Ledger::default();
    for number in 0..count {
        let record = ledger.step(&StepKey::new("app", &number.to_string()));
        record.changed_at = number;
        record.units = vec![format!("{number}.service")];
        ledger.units.insert(format!("{number}.service"), UnitRecord::default());
    }
    ledger
}

fn current(state: &StateDir) -> anyhow::Result<Ledger> {
    let Stored::Current(ledger) = read(state, &KnownFiles::default())? else { panic!("it has an old format") };
    Ok(*ledger)
}

/// Each with its inode, which a rewrite would change.
fn step_files(state: &StateDir) -> BTreeSet<(PathBuf, u64)> {
    let entries = fs::read_dir(state.ledger_steps()).unwrap().map(Result::unwrap);
    entries.map(|entry| (entry.path(), entry.metadata().unwrap().ino())).collect()
}

#[test]
fn a_save_of_one_step_leaves_the_files_of_the_others_alone_and_the_index_small() {
    let (_folder, state) = new_state();
    let mut ledger = with_steps(200);
    ledger.save(&state).unwrap();
    let before = step_files(&state);
    ledger.units.get_mut("99.service").unwrap().unproven = true;
    ledger.save(&state).unwrap();
    let after = step_files(&state);
    assert!(before.len() > 100);
    assert_eq!((before.difference(&after).count(), after.difference(&before).count()), (1, 1));
    assert!(fs::metadata(state.ledger_index()).unwrap().len() < 2 * INLINE_LIMIT as u64);
    assert_same(current(&state).unwrap(), ledger);
}

#[test]
fn a_save_keeps_what_another_process_has_saved_for_another_step() {
    for count in [2, 200] {
        let (_folder, state) = new_state();
        with_steps(count).save(&state).unwrap();
        let [mut one, mut other] = [(); 2].map(|()| current(&state).unwrap());
        let first = StepKey::new("app", "0");
        let last = one.steps.last_key_value().unwrap().0.clone();
        other.step(&last).succeeded_at = 7;
        other.save(&state).unwrap();
        for succeeded_at in [8, 9] {
            one.step(&first).succeeded_at = succeeded_at;
            one.save(&state).unwrap();
        }
        let steps = current(&state).unwrap().steps;
        assert_eq!((steps[&first].succeeded_at, steps[&last].succeeded_at), (9, 7));
    }
}

#[test]
fn a_save_of_a_step_keeps_what_another_process_has_saved_for_one_of_its_units() {
    let (_folder, state) = new_state();
    let mut ledger = with_steps(2);
    ledger.step(&StepKey::new("app", "both")).units = vec!["0.service".into(), "1.service".into()];
    ledger.save(&state).unwrap();
    let [mut one, mut other] = [(); 2].map(|()| current(&state).unwrap());
    other.amend(&state, |ledger| ledger.units.get_mut("0.service").unwrap().started_at = 7).unwrap();
    one.units.get_mut("1.service").unwrap().started_at = 8;
    one.save(&state).unwrap();
    assert_eq!(Vec::from_iter(current(&state).unwrap().units.values().map(|unit| unit.started_at)), [7, 8]);
}

fn assert_same(read: Ledger, saved: Ledger) {
    assert_eq!(Ledger { files: saved.files.clone(), ..read }, saved);
}

#[test]
fn what_no_step_owns_is_kept() {
    let (_folder, state) = new_state();
    let mut ledger = with_steps(2);
    ledger.steps.pop_first();
    ledger.originals.insert("/etc/a".into(), Original::Missing);
    ledger.public_originals.insert("/etc/a".into());
    ledger.save(&state).unwrap();
    assert_same(current(&state).unwrap(), ledger);
}

#[test]
fn a_damaged_or_missing_step_is_an_error_that_names_it() {
    let (_folder, state) = new_state();
    let mut ledger = with_steps(1);
    ledger.step(&StepKey::new("app", "0")).blobs.insert("0".repeat(INLINE_LIMIT));
    ledger.save(&state).unwrap();
    let (path, _) = step_files(&state).pop_first().unwrap();
    let altered = fs::read_to_string(&path).unwrap().replace("false", "true");
    fs::write(&path, altered).unwrap();
    assert_eq!(
        current(&state).unwrap_err().to_string(),
        format!("the record of app/0, {}, is damaged", path.display())
    );
    fs::remove_file(&path).unwrap();
    assert!(current(&state).unwrap_err().to_string().starts_with("the record of app/0"));
}

#[test]
fn a_save_that_fails_leaves_the_ledger_as_it_was_and_no_file_behind() {
    let (_folder, state) = new_state();
    let mut ledger = with_steps(1);
    ledger.save(&state).unwrap();
    let before = step_files(&state);
    fs::create_dir(durable::draft_of(&state.ledger_index())).unwrap();
    ledger.step(&StepKey::new("app", "new")).blobs.insert("0".repeat(INLINE_LIMIT));
    ledger.save(&state).unwrap_err();
    assert_eq!(step_files(&state), before);
    assert_eq!(current(&state).unwrap().steps, with_steps(1).steps);
}

#[test]
fn a_reader_sees_each_save_whole() {
    let (_folder, state) = new_state();
    let mut ledger = with_steps(3);
    ledger.step(&StepKey::new("app", "0")).blobs.insert("0".repeat(INLINE_LIMIT));
    ledger.save(&state).unwrap();
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            for _ in 0..50 {
                ledger.steps.values_mut().for_each(|record| record.succeeded_at += 1);
                ledger.save(&state).unwrap();
            }
        });
        while !writer.is_finished() {
            let seen: BTreeSet<_> = current(&state).unwrap().steps.values().map(|it| it.succeeded_at).collect();
            assert_eq!(seen.len(), 1);
        }
    });
}
