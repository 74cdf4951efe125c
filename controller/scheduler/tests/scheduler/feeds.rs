//! What a feed's documents do to the stacks that read them.

use std::time::{Duration, Instant};

use stoker_plan::feed::{Document, Format};
use stoker_scheduler::records::Feed;
use stoker_scheduler::{Command, Fetch};

use crate::model::Model;

const READER: &str = "groups: {all: {select: {}}}
steps: {plain: {nodes: all, run: x}, reads: {nodes: all, run: x, env: {V: '{{ feeds.f.v }}'}}}";

pub fn with_feed(nodes: usize, format: Format, max_random_wait: Duration) -> Model {
    let mut model = Model::new(nodes);
    let (uri, poll, good, error, seen, fetched) = Default::default();
    let feed = Feed {
        name: "f".parse().unwrap(),
        id: 0,
        uri,
        poll,
        max_random_wait,
        format,
        share: None,
        good,
        error,
        seen,
        fetched,
    };
    model.bench.handle(Command::AddFeed(Box::new(feed))).unwrap();
    model
}

/// Gives the feed's error.
pub fn fetch(model: &mut Model, text: &str) -> String {
    let Feed { name, format, .. } = model.bench.scheduler.feeds().get("f").unwrap().clone();
    let fetch = Fetch { feed: name, id: 0, began: Instant::now(), document: Document::parse(text.as_bytes(), format) };
    model.bench.handle(Command::FeedFetched(fetch)).unwrap();
    model.bench.scheduler.feeds().get("f").unwrap().error.clone()
}

#[test]
fn only_a_good_document_that_differs_starts_a_run() {
    let mut model = with_feed(1, Format::Data, Duration::ZERO);
    let request = model.bench.request();
    assert!(model.bench.try_deploy(request, READER).unwrap_err().to_string().contains("no good document yet"));
    fetch(&mut model, "v: a");
    model.establish(READER);
    for same in [r#"{"v": "a"}"#, "{broken", "v: a"] {
        fetch(&mut model, same);
        model.bench.crash();
        model.reconnect("n1");
        model.live(20);
    }
    fetch(&mut model, "v: b");
    assert_eq!((model.live(20), model.value("n1", "reads")), (vec!["n1 reads".into()], Some("b")));
    assert_eq!(model.bench.history(), ["deploy succeeded", "feed succeeded"]);
}

#[test]
fn a_document_that_the_stack_cannot_render_touches_no_node_and_stops_no_scaling() {
    let mut model = with_feed(1, Format::Data, Duration::ZERO);
    fetch(&mut model, "v: a");
    model.establish(READER);
    fetch(&mut model, "other: b");
    assert_eq!(model.live(200), [""; 0]);
    assert_eq!(model.bench.events("run.refused").len(), 1);
    model.enrol("n2", &[]);
    assert_eq!((model.live(10).len(), model.value("n2", "reads")), (2, Some("a")));
}

#[test]
fn each_node_takes_a_new_document_after_a_random_wait_of_its_own() {
    let mut model = with_feed(40, Format::Data, Duration::from_secs(100));
    fetch(&mut model, "v: a");
    model.establish(READER);
    fetch(&mut model, "v: b");
    let quarters = [26, 25, 25, 25].map(|seconds| model.live(seconds).join(" ").matches("reads").count());
    assert!(quarters.iter().sum::<usize>() == 40 && quarters.iter().all(|nodes| *nodes >= 3), "{quarters:?}");
}

#[test]
fn a_profile_never_changes_even_after_it_has_gone_and_the_controller_has_restarted() {
    let matrix = |plugin: &str, stripes: u8| {
        format!(
            r#"{{"profile_matrix": {{"p": {{"csi_plugin_type_selector": {{"plugin_type": "{plugin}"}}, "create_parameters": {{"stripes": "{stripes}"}},
                "volume_capabilities": {{"block": {{}}, "access_mode": {{"mode": 1}}}}}}}}}}"#
        )
    };
    let mut model = with_feed(0, Format::DiskProfiles, Duration::ZERO);
    assert_eq!(fetch(&mut model, &matrix("lvm", 3)) + &fetch(&mut model, "{}"), "");
    model.bench.crash();
    assert!(fetch(&mut model, &matrix("lvm", 4)).starts_with(r#"it changes the profile "p""#));
    assert_eq!(fetch(&mut model, &matrix("other", 3)), "");
}

#[test]
fn a_rollback_has_the_document_that_its_revision_last_ran_with() {
    let mut model = with_feed(1, Format::Data, Duration::ZERO);
    fetch(&mut model, "v: a");
    model.establish(READER);
    fetch(&mut model, "w: b");
    model.bench.deploy(&READER.replace("x, env", "bad, env").replace("f.v", "f.w"));
    model.waves();
    assert_eq!(
        (model.bench.history().pop().unwrap(), model.value("n1", "reads")),
        ("automatic_rollback succeeded".into(), Some("a"))
    );
}

#[test]
fn a_member_that_rejects_a_bad_document_is_replaced_only_if_it_stops_working() {
    let mut model = with_feed(4, Format::Data, Duration::ZERO);
    fetch(&mut model, "v: a");
    model.establish(
        "groups: {web: {select: {}, count: 3, replace_after: 30s}}
steps: {serve: {nodes: web, run: x, services: [serve], env: {V: '{{ feeds.f.v }}'}}}",
    );
    fetch(&mut model, "v: invalid");
    model.live(1000);
    assert_eq!(model.members("web"), "n1=0 n2=1 n3=2");
    let held = model.bench.events("group.held");
    assert!(held.len() == 1 && held[0].contains("n1 is not replaced, since it still works"), "{held:?}");

    model.set_up("n1", "serve", false);
    model.live(25);
    assert_eq!(model.members("web"), "n1=0 n2=1 n3=2");
    model.live(10);
    assert_eq!(model.members("web"), "n4=0 n2=1 n3=2");
}
