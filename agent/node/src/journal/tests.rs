use std::fs;

use futures_util::FutureExt;
use stoker_model::job::Job;
use stoker_model::protocol::{AttemptId, Report};

use super::*;

fn journal() -> (tempfile::TempDir, Journal, AttemptId) {
    let folder = tempfile::tempdir().unwrap();
    let state_dirs = ["state", "memory"].map(|name| StateDir::new(folder.path().join(name)));
    (folder, Journal::on(Arc::new(Local), state_dirs), "0123456789ab-0-1".parse().unwrap())
}

/// The stored log of an attempt that prints these pieces.
fn log_of<'a>(pieces: impl Iterator<Item = &'a [u8]>) -> String {
    let (_folder, journal, id) = journal();
    let entry = journal.entry(&id);
    entry.record(&Job::default()).unwrap();
    let print = async |_, mut log: Log| {
        pieces.for_each(|piece| log.write(piece));
        (Ending::Result(Report::default()), log)
    };
    entry.carry_out(false, print).now_or_never().unwrap().unwrap();
    String::from_utf8(entry.read_log(0, usize::MAX).unwrap()).unwrap()
}

#[test]
fn an_attempt_can_be_claimed_only_once() {
    let (_folder, journal, id) = journal();
    journal.entry(&id).record(&Job::default()).unwrap();
    assert!(journal.entry(&id).mark_started().unwrap());
    assert!(!journal.entry(&id).mark_started().unwrap());
}

#[test]
fn a_settled_attempt_is_no_longer_held_and_keeps_its_result() {
    let (_folder, journal, id) = journal();
    let report = Report { exit_status: Some(7), ..Report::default() };
    journal.entry(&id).finish(&report).unwrap();
    assert_eq!(journal.held().unwrap(), [id.clone()].into());
    journal.settle(&id).unwrap();
    assert_eq!(journal.held().unwrap(), [].into());
    assert_eq!(journal.entry(&id).result().unwrap(), Some(report));
    assert!(!journal.entry(&id).mark_started().unwrap());
}

#[test]
fn an_attempt_without_a_result_is_not_settled() {
    let (_folder, journal, id) = journal();
    journal.entry(&id).record(&Job::default()).unwrap();
    journal.settle(&id).unwrap();
    assert_eq!(journal.held().unwrap(), [id].into());
}

#[test]
fn only_so_many_results_are_kept() {
    let (_folder, journal, id) = journal();
    let settled = journal.state_dirs[0].settled();
    fs::create_dir_all(&settled).unwrap();
    for step in 0..SETTLED_KEPT + 5 {
        let old = fs::File::create(settled.join(format!("old-{step}-1"))).unwrap();
        old.set_modified(std::time::UNIX_EPOCH).unwrap();
    }
    journal.entry(&id).finish(&Report::default()).unwrap();
    journal.settle(&id).unwrap();
    assert_eq!(fs::read_dir(settled).unwrap().count(), SETTLED_KEPT);
    assert!(journal.entry(&id).result().unwrap().is_some());
}

#[test]
fn a_result_that_is_cut_short_or_changed_anywhere_is_called_damaged() {
    let (_folder, journal, id) = journal();
    let entry = journal.entry(&id);
    let report = Report { message: "no".into(), exit_status: Some(7), ..Report::default() };
    entry.finish(&report).unwrap();
    let path = entry.folder().join("result");
    let whole = fs::read(&path).unwrap();
    for at in 0..whole.len() {
        let mut flipped = whole.clone();
        flipped[at] ^= 1;
        for damaged in [&whole[..at], &flipped] {
            fs::write(&path, damaged).unwrap();
            assert!(entry.result().unwrap_err().to_string().ends_with("result is damaged"));
        }
    }
}

#[test]
fn a_long_log_keeps_whole_lines_of_its_head_and_tail_and_counts_the_rest() {
    let printed: String = (0..120_000).map(|line| format!("{line:099}\n")).collect();
    for piece in [777, 4096, 1 << 20] {
        let log = log_of(printed.as_bytes().chunks(piece));
        let (head, rest) = log.split_once("stoker: the output is too long to keep whole\nstoker: ").unwrap();
        let (cut, tail) = rest.split_once(" bytes of output were cut here\n").unwrap();
        assert!(printed.starts_with(head) && printed.ends_with(tail));
        assert_eq!((head.len(), tail.len(), cut), (7_340_100, 1_048_500, "3611400"));
    }
    let just_under = &printed[..8 << 20];
    assert!(log_of(just_under.as_bytes().chunks(4096)) == just_under);
}

#[test]
fn a_line_without_an_end_is_cut_too() {
    let line = format!("<{}>", "x".repeat(10_000_000));
    let log = log_of(line.as_bytes().chunks(65536));
    assert_eq!(
        log.replace('x', ""),
        "<\nstoker: the output is too long to keep whole\nstoker: 1545858 bytes of output were cut here\n>"
    );
}

#[test]
fn an_id_cannot_leave_the_journal() {
    assert!("../x-0-1".parse::<AttemptId>().is_err());
}

#[test]
fn a_result_names_the_job_that_started_whatever_is_sent_later() {
    let job = |digest: &str| Job { digest: digest.into(), ..Job::default() };
    for is_cut_short in [false, true] {
        let (_folder, journal, id) = journal();
        let entry = journal.entry(&id);
        entry.record(&job("first")).unwrap();
        if is_cut_short {
            entry.mark_started().unwrap();
            entry.record(&job("second")).unwrap();
            entry.finish(&Report::default()).unwrap();
        } else {
            let work = async |_, log| (Ending::Result(Report::default()), log);
            entry.carry_out(false, work).now_or_never().unwrap().unwrap();
        }
        journal.settle(&id).unwrap();
        assert_eq!(entry.result().unwrap().unwrap().job_digest, "first");
    }
}
