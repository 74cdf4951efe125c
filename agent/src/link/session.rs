//! One stream to the controller, from Hello until it breaks.

use std::collections::{HashSet, VecDeque};
use std::convert::Infallible;
use std::sync::Arc;

use anyhow::{Context, bail};
use stoker_proto::agent_client::AgentClient;
use stoker_proto::{Assignment, Attempt, Facts, Finding, FromAgent, Hello, MAX_MESSAGE, from_agent, to_agent};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::Channel;

use super::dial::refused;
use super::relay::relay;
use crate::journal::AttemptId;
use crate::ledger::Ledger;
use crate::worker::Worker;
use crate::{drift, health};

/// How many messages may wait to be sent. With the size of a log chunk, it bounds the memory of a talkative step.
const BACKLOG: usize = 8;

/// How many plans can be made at once.
const REHEARSALS: usize = 16;

pub async fn run(
    channel: Channel,
    facts: Facts,
    worker: &Arc<Worker>,
    on_welcome: impl FnOnce(&str),
) -> anyhow::Result<Infallible> {
    let (out, outgoing) = mpsc::channel(BACKLOG);
    let held = worker.journal.held()?.iter().map(Attempt::from).collect();
    out.send(from_agent::Message::Hello(Hello { facts: Some(facts), held })).await?;
    let outgoing = ReceiverStream::new(outgoing).map(|message| FromAgent { message: Some(message) });
    let mut client = AgentClient::new(channel.clone()).max_decoding_message_size(MAX_MESSAGE);
    let mut incoming = client.attach(outgoing).await.map_err(refused)?.into_inner();

    // Dropping the session ends its tasks. The attempts themselves belong to the worker, and go on.
    let mut session =
        Session { worker, out, tasks: JoinSet::new(), relayed: HashSet::new(), rehearsals: VecDeque::new() };
    session.tasks.spawn(drift::report(worker.clone(), session.out.clone()));
    let mut on_welcome = Some(on_welcome);
    while let Some(message) = incoming.message().await.map_err(refused)? {
        // A kind of message that this agent does not know is from a newer controller.
        let Some(message) = message.message else { continue };
        if let to_agent::Message::Welcome(welcome) = &message
            && let Some(on_welcome) = on_welcome.take()
        {
            worker.channel.send_replace(Some(channel.clone()));
            on_welcome(&welcome.controller_version);
        }
        session.receive(message)?;
        while session.tasks.try_join_next().is_some() {}
    }
    bail!("the controller closed the stream")
}

struct Session<'a> {
    worker: &'a Arc<Worker>,
    out: mpsc::Sender<from_agent::Message>,
    tasks: JoinSet<()>,
    relayed: HashSet<AttemptId>,
    /// By run, the latest first.
    rehearsals: VecDeque<(String, Rehearsal)>,
}

/// The ledger as a run's previews so far would leave it.
type Rehearsal = Arc<tokio::sync::Mutex<Option<Ledger>>>;

impl Session<'_> {
    fn receive(&mut self, message: to_agent::Message) -> anyhow::Result<()> {
        let id = |attempt: Option<Attempt>| AttemptId::try_from(attempt.context("a message names no attempt")?);
        match message {
            to_agent::Message::Welcome(welcome) => {
                for resume in welcome.resume {
                    self.relay(id(resume.attempt)?, resume.offset);
                }
            }
            to_agent::Message::Inspect(Assignment { attempt, job }) => {
                let surveyor = self.worker.surveyor.clone();
                self.answer(async {
                    from_agent::Message::Finding(Finding { attempt, ..surveyor.inspect(job.unwrap_or_default()).await })
                });
            }
            to_agent::Message::Preview(Assignment { attempt, job }) => {
                let (surveyor, rehearsal) =
                    (self.worker.surveyor.clone(), self.rehearsal(&attempt.clone().unwrap_or_default().run));
                self.answer(async move {
                    let finding = surveyor.preview(job.unwrap_or_default(), &mut *rehearsal.lock().await).await;
                    from_agent::Message::Finding(Finding { attempt, ..finding })
                });
            }
            to_agent::Message::Probe(probe) => {
                let surveyor = self.worker.surveyor.clone();
                self.answer(async move { from_agent::Message::Health(health::probe(&surveyor, probe).await) });
            }
            to_agent::Message::Start(assignment) => {
                let id = id(assignment.attempt)?;
                self.worker.start(id.clone(), assignment.job.unwrap_or_default());
                self.relay(id, 0);
            }
            to_agent::Message::Cancel(attempt) => {
                let id = id(Some(attempt))?;
                self.worker.cancel(id.clone());
                self.relay(id, 0);
            }
            to_agent::Message::Acknowledge(attempt) => {
                let id = id(Some(attempt))?;
                self.worker.acknowledge(&id);
                self.relayed.remove(&id);
            }
        }
        Ok(())
    }

    /// If the stream ends first, the controller asks again on the next.
    fn answer(&mut self, answer: impl Future<Output = from_agent::Message> + Send + 'static) {
        let out = self.out.clone();
        self.tasks.spawn(async move { drop(out.send(answer.await).await) });
    }

    fn rehearsal(&mut self, run: &str) -> Rehearsal {
        if let Some((_, rehearsal)) = self.rehearsals.iter().find(|(known, _)| known == run) {
            return rehearsal.clone();
        }
        let rehearsal = Rehearsal::default();
        self.rehearsals.push_front((run.into(), rehearsal.clone()));
        self.rehearsals.truncate(REHEARSALS);
        rehearsal
    }

    fn relay(&mut self, id: AttemptId, offset: u64) {
        if self.relayed.insert(id.clone()) {
            let (worker, out) = (self.worker.clone(), self.out.clone());
            self.tasks.spawn(async move { drop(relay(&worker, &id, offset, &out).await) });
        }
    }
}
