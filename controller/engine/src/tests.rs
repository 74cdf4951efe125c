//! The engine on a store in memory, whose commits a test can make fail.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use stoker_model::facts::ReportedFacts;
use stoker_model::names::{Labels, NodeName};
use stoker_model::protocol::{AttemptId, Finding, FromNode, Hello, ToNode};
use stoker_plan::RenderRequest;
use stoker_scheduler::records::{self, AttemptKey, TokenRecord};
use stoker_scheduler::{self as scheduler, Applicant, Refusal, RunGoal, RunRequest};
use tokio::sync::mpsc;

use super::events::{AuditEntry, AuditKind};
use super::logs::MaskedLog;
use super::team::{Operator, Role};
use super::*;

#[derive(Clone, Default)]
struct Memory {
    commits: Arc<Mutex<Vec<Vec<Record>>>>,
    is_full: Arc<Mutex<bool>>,
}

impl Memory {
    fn records(&self) -> Vec<Record> {
        self.commits.lock().concat()
    }
}

/// It loads only the nodes, which is all that these tests need after a stall.
impl Store for Memory {
    async fn load(&self) -> anyhow::Result<Snapshot> {
        let mut snapshot = Snapshot::default();
        for record in self.records() {
            if let Record::Scheduler(records::Record::Node(node)) = record {
                snapshot.scheduler.nodes.push(node);
            }
        }
        Ok(snapshot)
    }

    async fn commit(&self, records: &[Record]) -> anyhow::Result<()> {
        self.try_writing().await?;
        self.commits.lock().push(records.into());
        Ok(())
    }

    async fn try_writing(&self) -> anyhow::Result<()> {
        anyhow::ensure!(!*self.is_full.lock(), "the disk is full");
        Ok(())
    }

    fn describe(&self, error: &anyhow::Error) -> String {
        error.to_string()
    }

    fn is_shared(&self) -> bool {
        false
    }
}

/// A command has no templates.
struct NoRenderer;

impl Renderer for NoRenderer {
    fn render(&self, _: &str, _: RenderRequest) -> Rendering {
        Box::pin(std::future::pending())
    }
}

struct Node {
    name: NodeName,
    stream: Outbox,
    inbox: mpsc::UnboundedReceiver<Result<Box<ToNode>, StreamEnd>>,
}

impl Node {
    async fn join(name: &str, engine: &Engine) -> Self {
        let name: NodeName = name.parse().unwrap();
        let facts = ReportedFacts { address: "192.0.2.1".into(), ..ReportedFacts::default() };
        engine.command(add_token(&name)).await.unwrap();
        let applicant =
            Applicant { name: name.clone(), token: name.to_string(), key: "key".into(), facts: facts.clone() };
        engine.command(scheduler::Command::Enrol(Box::new(applicant))).await.unwrap();
        let (stream, inbox) = mpsc::unbounded_channel();
        let hello = Box::new(Hello { facts, ..Hello::default() });
        engine.attach(name.clone(), "key".into(), hello, stream.clone()).await.unwrap();
        let mut node = Self { name, stream, inbox };
        assert!(matches!(node.next().await, Ok(ToNode::Welcome(_))));
        node
    }

    async fn next(&mut self) -> Result<ToNode, StreamEnd> {
        self.inbox.recv().await.unwrap().map(|message| *message)
    }

    async fn say(&self, message: NodeMessage, engine: &Engine) -> Result<bool, Error> {
        engine.receive(self.name.clone(), self.stream.clone(), vec![message]).await
    }

    /// Starts a command, and gives the attempt that the node is asked to inspect.
    async fn get_a_command(&mut self, engine: &Engine) -> AttemptId {
        let request = Box::new(RunRequest::new([1; 6].into(), "admin".into()));
        let goal = RunGoal::Exec(stoker_scheduler::records::CommandLine {
            select: Labels::new(),
            arguments: vec!["true".into()],
            timeout: Duration::from_secs(9),
            batch: None,
        });
        engine.command(scheduler::Command::Start { request, goal }).await.unwrap();
        let Ok(ToNode::Inspect(attempt, _)) = self.next().await else { panic!("the node was not asked to inspect") };
        attempt
    }
}

async fn start() -> (Engine, Memory) {
    let engine = Engine::stopped();
    let store = Memory::default();
    let on_commit = Box::new(|_: &[Record]| {});
    let setup =
        Setup { store: store.clone(), renderer: NoRenderer, plans: Vec::new(), grace: Duration::ZERO, on_commit };
    tokio::spawn(engine.start(setup).await.unwrap());
    (engine, store)
}

fn add_token(digest: &str) -> scheduler::Command {
    let labels = Labels::new();
    let token =
        TokenRecord { digest: digest.into(), labels, uses: None, used: 0, expires_at: i64::MAX, revoked: false };
    scheduler::Command::AddToken(token)
}

fn differs(attempt: &AttemptId) -> NodeMessage {
    NodeMessage::Other(FromNode::Finding(attempt.clone(), Finding::default()))
}

#[tokio::test]
async fn a_change_and_its_audit_entry_are_one_commit_and_a_refusal_leaves_neither() {
    let (engine, store) = start().await;
    let operator = Operator {
        name: "ops".into(),
        id: "1".into(),
        role: Role::Admin,
        select: Labels::new(),
        added_by: "admin".into(),
        since: 0,
        expires_at: None,
        authority: String::new(),
    };
    let audited = |change: scheduler::Command| {
        let entry = AuditEntry { kind: AuditKind::Done, message: String::new(), about: Default::default() };
        Command::Audited { operator: operator.clone(), change: Box::new(change.into()), entry }
    };
    engine.command(Command::AddOperator(operator.clone())).await.unwrap();
    engine.command(audited(add_token("first"))).await.unwrap();
    let last_commit = store.commits.lock().last().cloned().unwrap();
    assert!(
        matches!(&last_commit[..], [Record::Scheduler(records::Record::Token(_)), Record::Event(event)] if event.is_audit())
    );

    let unknown = engine.command(audited(scheduler::Command::RevokeToken("other".into()))).await;
    engine.command(Command::RevokeOperator { name: "ops".into(), fresh_id: String::new() }).await.unwrap();
    let revoked = engine.command(audited(add_token("second"))).await;
    assert!(matches!(
        (unknown, revoked),
        (Err(Error::Refused(Refusal::Unknown(_))), Err(Error::Refused(Refusal::Denied(_))))
    ));
    assert_eq!(store.commits.lock().len(), 3);
}

#[tokio::test(start_paused = true)]
async fn an_attempt_that_cannot_be_stored_is_not_started_and_the_engine_recovers() {
    let (engine, store) = start().await;
    let mut node = Node::join("n1", &engine).await;
    let attempt = node.get_a_command(&engine).await;

    *store.is_full.lock() = true;
    assert!(matches!(node.say(differs(&attempt), &engine).await, Err(Error::NotStored(_))));
    assert!(matches!(engine.command(add_token("late")).await, Err(Error::NotStored(_))));
    assert!(engine.look(|state| state.stalled.is_some() && state.scheduler.fleet().is_online("n1")).await.unwrap());

    *store.is_full.lock() = false;
    assert!(matches!(node.next().await, Err(StreamEnd::Recovered)), "no start may come before this");
    engine.command(add_token("late")).await.unwrap();
}

#[tokio::test]
async fn only_what_continues_the_nodes_own_log_is_stored() {
    let (engine, store) = start().await;
    let mut node = Node::join("n1", &engine).await;
    let attempt = node.get_a_command(&engine).await;
    node.say(differs(&attempt), &engine).await.unwrap();
    let other = Node::join("n2", &engine).await;
    let parts = [
        (&other, 0, "forged"),
        (&node, 0, "abc"),
        (&node, 0, "ab"),
        (&node, 3, "de"),
        (&node, 3, "de"),
        (&node, 9, "gap"),
        (&node, 5, "f"),
    ];
    for (node, offset, data) in parts {
        let key = AttemptKey::new(&node.name, attempt.clone());
        let log = MaskedLog { key, received: offset..offset + data.len() as u64, data: data.into() };
        node.say(NodeMessage::Log(log), &engine).await.unwrap();
    }
    let data = |record| if let Record::Log(log) = record { log.data } else { Vec::new() };
    assert_eq!(Vec::from_iter(store.records().into_iter().flat_map(data)), b"abcdef");
}

#[tokio::test]
async fn a_removed_nodes_stream_is_ended_and_no_longer_heard() {
    let (engine, _) = start().await;
    let mut node = Node::join("n1", &engine).await;
    engine.command(scheduler::Command::RemoveNode(node.name.clone())).await.unwrap();
    assert!(matches!(node.next().await, Err(StreamEnd::Removed)));
    assert!(!node.say(NodeMessage::Other(FromNode::Drift(Vec::new())), &engine).await.unwrap());
}
