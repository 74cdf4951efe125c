//! One suite, for both databases.

mod sharing;

use std::collections::BTreeSet;

use sqlx::AssertSqlSafe;
use stoker_engine::logs::LogRecord;
use stoker_engine::{Record, events};
use stoker_model::bundle::{Bundle, Source};
use stoker_model::digest;
use stoker_model::names::RunId;
use stoker_model::step::Blob;
use stoker_scheduler::records::{self, AttemptKey, Cause, Revision, RunRecord, Subject, TaskRecord};

use super::*;

fn seal() -> Seal {
    Seal::new(&[7; 32]).unwrap()
}

/// Where a test makes its databases.
enum Place {
    Folder(tempfile::TempDir),
    Lab(lab::database::Database, #[allow(dead_code, reason = "dropping it removes the lab")] lab::site::Keeper),
}

impl Place {
    /// It moves the thread to the lab's network.
    fn lab(name: &str) -> Self {
        let site = lab::site::Site::named(&format!("test-{}-{}", std::process::id(), &digest::of(name)[..8]));
        let keeper = site.build(&std::env::current_exe().unwrap().parent().unwrap().with_file_name("lab"));
        let keeper = keeper.expect("PostgreSQL runs in a lab; run this test with `cargo lab test`");
        let database = lab::database::Database::boot(&site).unwrap();
        site.enter().unwrap();
        Self::Lab(database, keeper)
    }

    fn empty(&self, name: &str) -> Database {
        match self {
            Self::Folder(folder) => Database::File(folder.path().join(name)),
            Self::Lab(database, _) => {
                database.create(name).unwrap();
                Database::Server(Server::new(&database.url_for_host(name), Some(lab::database::PASSWORD)).unwrap())
            }
        }
    }

    async fn store(&self) -> Store {
        let store = open(&self.empty("first")).await;
        if let Some(mut candidate) = store.candidate(controller("a")) {
            assert!(candidate.call_in(None).await.unwrap().is_own);
        }
        store
    }
}

async fn open(database: &Database) -> Store {
    Store::open(database, seal(), b"pin").await.unwrap()
}

fn controller(address: &str) -> Controller {
    Controller { addresses: vec![address.into()], ..Controller::default() }
}

macro_rules! on_both {
    ($($test:ident),* $(,)?) => {
        mod sqlite {$(
            #[tokio::test]
            async fn $test() {
                super::$test(super::Place::Folder(tempfile::tempdir().unwrap())).await
            }
        )*}
        mod postgres {$(
            #[tokio::test]
            async fn $test() {
                super::$test(super::Place::lab(stringify!($test))).await
            }
        )*}
    };
}

on_both!(
    old_runs_tasks_and_logs_go_and_give_their_room_back,
    automatic_runs_push_out_no_run_or_log_of_an_operator,
    a_blob_stays_while_a_revision_names_it_or_a_client_has_asked_after_it,
    an_upload_that_goes_on_from_a_wrong_part_is_dropped_and_can_be_made_again,
    a_dump_has_every_table_as_it_was_at_one_moment_while_commits_go_on,
    a_flood_of_unauthenticated_clients_pushes_no_other_event_out,
    a_schema_from_a_newer_controller_is_refused
);

async fn rows(store: &Store, table: &str) -> i64 {
    query_scalar(AssertSqlSafe(format!("SELECT COUNT(*) FROM {table}"))).fetch_one(&store.readers()).await.unwrap()
}

/// A run that has ended, with one attempt at one step.
fn run(sequence: i64, stack: &str, step_name: &str, reported: bool) -> Vec<Record> {
    let (id, node): (RunId, _) = (format!("{sequence:012x}").parse().unwrap(), "n1".parse().unwrap());
    let operator = Default::default();
    let what = Default::default();
    let message = Default::default();
    let steps = Default::default();
    let ids = Default::default();
    let removals = Default::default();
    let removed = Default::default();
    let spent = Default::default();
    let subject =
        Subject::Stack { name: stack.parse().unwrap(), revision: 1, cause: Cause::Deploy { roll_back: true } };
    let key = AttemptKey { node, run: id.clone(), step: 0, number: 1 };
    let run = RunRecord {
        id: id.clone(),
        sequence,
        subject,
        operator,
        started_at: 0,
        timeout: None,
        spent,
        skip_offline: false,
        allow_removal: false,
        membership: None,
        what,
        steps,
        ids,
        removals,
        service_steps: Vec::new(),
        members: None,
        removed,
        verdict: None,
        message,
        ended_at: Some(0),
        rolled_back_by: None,
        continued_by: None,
        inputs: Default::default(),
        scope: Default::default(),
    };
    let mut records = vec![
        Record::Scheduler(records::Record::Run(run)),
        Record::Scheduler(records::Record::Task {
            run: id,
            step: 0,
            node: key.node.clone(),
            task: TaskRecord::default(),
        }),
        Record::Scheduler(records::Record::Attempt {
            key: key.clone(),
            step_name: step_name.into(),
            has_secret_outputs: false,
        }),
        Record::Log(LogRecord { key: key.clone(), offset: 0, data: vec![b'x'; 5000], received: 5000 }),
    ];
    records
        .extend(reported.then(|| Record::Scheduler(records::Record::Ended { key, report: Default::default(), at: 0 })));
    records
}

fn blob(content: &[u8]) -> Blob {
    Blob { digest: digest::of(content), size: content.len() as u64 }
}

async fn upload(store: &Store, blob: Blob, offset: u64, content: &[u8]) -> anyhow::Result<()> {
    let mut upload = Upload::new(store, 0);
    upload.begin(blob, offset).await?;
    for piece in content[offset as usize..].chunks(100_000) {
        upload.append(piece).await?;
    }
    upload.finish().await
}

async fn old_runs_tasks_and_logs_go_and_give_their_room_back(place: Place) {
    let store = place.store().await;
    let first = [run(1, "quiet", "a", true), run(2, "busy", "a", false), run(500, "busy", "seldom", true)];
    let others = (3..1200).filter(|sequence| *sequence != 500).map(|sequence| run(sequence, "busy", "a", true));
    store.commit(&first.into_iter().chain(others).flatten().collect::<Vec<_>>()).await.unwrap();
    let pages = async || query_scalar::<_, i64>("PRAGMA page_count").fetch_one(&store.writer()).await.ok();
    let before = pages().await;
    store.prune_runs().await.unwrap();

    // The other stack's run stays, and so does the one that a node has yet to report on.
    assert_eq!(rows(&store, "runs").await, retention::RUNS + 2);
    assert_eq!(rows(&store, "tasks").await, retention::RUNS_WITH_TASKS + 2);
    assert_eq!([rows(&store, "attempts").await, rows(&store, "log_chunks").await], [retention::LOGS + 3; 2]);
    let kept = store.runs_of(&"busy".parse().unwrap()).await.unwrap();
    for run in kept.iter().rev().skip(retention::RUNS_WITH_TASKS as usize - 2).take(4) {
        assert_eq!(store.prunes_tasks_of(&run.id).await.unwrap(), store.tasks(&run.id).await.unwrap().is_empty());
    }
    let latest = store.latest_attempts(&"busy".parse().unwrap(), "").await.unwrap();
    assert_eq!(latest.iter().map(|attempt| &attempt.step_name).collect::<Vec<_>>(), ["seldom", "a"]);
    assert!(store.is_shared() || pages().await.unwrap() < before.unwrap() / 4);
}

async fn automatic_runs_push_out_no_run_or_log_of_an_operator(place: Place) {
    let store = place.store().await;
    let mut retries = Vec::from_iter((2..1200).flat_map(|sequence| run(sequence, "s", "a", true)));
    for record in &mut retries {
        if let Record::Scheduler(records::Record::Run(RunRecord { subject: Subject::Stack { cause, .. }, .. })) = record
        {
            *cause = Cause::CatchUp;
        }
    }
    store.commit(&[run(1, "s", "a", true), retries].concat()).await.unwrap();
    store.prune_runs().await.unwrap();

    let runs = store.runs_of(&"s".parse().unwrap()).await.unwrap();
    assert_eq!((runs[0].sequence, runs.len() as i64), (1, retention::RUNS + 1));
    assert_eq!(store.tasks(&runs[0].id).await.unwrap().len(), 1);
    let attempts = store.attempts_of_run(&runs[0].id, "").await.unwrap();
    assert_eq!(store.log(&attempts[0].key, 0).await.unwrap().len(), 5000);
}

async fn a_blob_stays_while_a_revision_names_it_or_a_client_has_asked_after_it(place: Place) {
    let store = place.store().await;
    let contents = ["named", "asked", "unused"];
    let [named, asked, _] = contents.map(|content| blob(content.as_bytes()));
    for content in contents.map(str::as_bytes) {
        upload(&store, blob(content), 0, content).await.unwrap();
    }
    let bundle = Bundle { sources: [("f".into(), Source::File(named))].into(), ..Bundle::default() };
    let stack = "s".parse::<stoker_model::names::StackName>().unwrap();
    let revision = Revision { bundle, params: Default::default() };
    store
        .commit(&[Record::Scheduler(records::Record::Revision {
            stack: stack.clone(),
            number: 1,
            revision: Some(revision.into()),
        })])
        .await
        .unwrap();
    let kept_at = async |now| {
        store.prune_blobs(now).await.unwrap();
        let mut kept = Vec::new();
        for content in contents {
            kept.extend(store.blob_text(&digest::of(content), 100).await.unwrap());
        }
        kept
    };
    let day = retention::UNUSED_BLOB;
    assert_eq!(kept_at(day).await, contents);
    assert_eq!(store.blob_remainder(&asked.digest, day).await.unwrap(), None);
    assert_eq!(kept_at(day + 1).await, ["named", "asked"]);
    store.commit(&[Record::Scheduler(records::Record::Revision { stack, number: 1, revision: None })]).await.unwrap();
    assert_eq!(kept_at(3 * day).await, [""; 0]);
    assert_eq!(rows(&store, "blob_chunks").await, 0);
}

async fn an_upload_that_goes_on_from_a_wrong_part_is_dropped_and_can_be_made_again(place: Place) {
    let store = place.store().await;
    let content = vec![1; 10 << 20];
    let mut broken_off = Upload::new(&store, 0);
    broken_off.begin(blob(&content), 0).await.unwrap();
    broken_off.append(&vec![2; 9 << 20]).await.unwrap();
    let digest = &blob(&content).digest;
    let offset = store.blob_remainder(digest, 0).await.unwrap().unwrap();
    assert!(offset > 8 << 20 && !store.has_blob(digest).await.unwrap());
    let refusal = upload(&store, blob(&content), offset, &content).await.unwrap_err();
    assert_eq!(
        (StoreError::of(&refusal), store.blob_remainder(digest, 0).await.unwrap()),
        (Some(StoreError::WrongContent), Some(0))
    );
    upload(&store, blob(&content), 0, &content).await.unwrap();
    assert!(store.has_blob(digest).await.unwrap());
}

async fn a_dump_has_every_table_as_it_was_at_one_moment_while_commits_go_on(place: Place) {
    let store = place.store().await;
    let list = match store.is_shared() {
        true => "SELECT CAST(tablename AS TEXT) FROM pg_tables WHERE schemaname = 'public'",
        false => "SELECT name FROM sqlite_master WHERE type = 'table'",
    };
    let tables: Vec<String> = query_scalar(list).fetch_all(&store.readers()).await.unwrap();
    let dumped_or_not = archive::TABLES.into_iter().chain(archive::NOT_DUMPED).map(String::from);
    assert_eq!(BTreeSet::from_iter(tables), dumped_or_not.collect());

    store.commit(&[run(1, "s", "a", true), run(2, "s", "a", false)].concat()).await.unwrap();
    let dumped = std::sync::Mutex::new(Vec::new());
    let take = async |row| {
        let count = {
            let mut dumped = dumped.lock().unwrap();
            dumped.push(Ok(row));
            dumped.len()
        };
        store.commit(&run(10 + count as i64, "s", "a", true)).await
    };
    store.dump(&take).await.unwrap();
    let path = place.empty("copy");
    Store::load(&path, seal(), Store::schema(), dumped.into_inner().unwrap().into_iter()).await.unwrap();
    let copy = open(&path).await;
    for table in ["runs", "tasks", "attempts", "log_chunks"] {
        assert_eq!((rows(&copy, table).await, rows(&store, table).await), (2, 10), "{table}");
    }
    assert_eq!(copy.snapshot().await.unwrap().logs.len(), 1);
}

async fn a_flood_of_unauthenticated_clients_pushes_no_other_event_out(place: Place) {
    let store = place.store().await;
    let event = |(sequence, kind): (i64, &str)| {
        let at = Default::default();
        let message = Default::default();
        let about = Default::default();
        let scope = Default::default();
        Record::Event(events::Event { sequence, kind: kind.into(), at, message, about, scope })
    };
    let flood = std::iter::repeat_n("audit.turned_away", retention::EVENTS as usize + 5);
    let kinds = ["node.enrolled", "audit.done", "audit.refused"].into_iter().chain(flood);
    store.commit(&Vec::from_iter((1..).zip(kinds).map(event))).await.unwrap();
    store.prune_events().await.unwrap();
    let kept = store.events_after(0).await.unwrap();
    assert_eq!(Vec::from_iter(kept[..4].iter().map(|event| event.sequence)), [1, 2, 3, 9]);
}

async fn a_schema_from_a_newer_controller_is_refused(place: Place) {
    let database = place.empty("newer");
    let newer = "INSERT INTO _sqlx_migrations (version, description, success, checksum, execution_time) VALUES (99, '', TRUE, $1, 0)";
    query(newer).bind(vec![0_u8]).execute(&open(&database).await.writer()).await.unwrap();
    let refusal = Store::open(&database, seal(), b"pin").await.err().unwrap();
    assert!(format!("{refusal:#}").contains("a newer controller has changed the database's schema"), "{refusal:#}");
}
