//! What the agent says and does on one stream to the controller, from Hello until it breaks.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use anyhow::Context;
use stoker_proto::{Assignment, Attempt, Facts, Finding, Hello, from_agent, to_agent};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::relay::relay;
use crate::journal::AttemptId;
use crate::ledger::Ledger;
use crate::worker::{Host, Worker};

/// How many plans can be made at once.
const REHEARSALS: usize = 16;

/// Dropping it ends its tasks. The attempts themselves belong to the worker, and go on.
pub struct Session<H> {
    worker: Arc<Worker<H>>,
    out: mpsc::Sender<from_agent::Message>,
    tasks: JoinSet<()>,
    relayed: HashSet<AttemptId>,
    /// By run, the latest first.
    rehearsals: VecDeque<(String, Rehearsal)>,
}

/// The ledger as a run's previews so far would leave it.
type Rehearsal = Arc<tokio::sync::Mutex<Option<Ledger>>>;

impl<H: Host> Session<H> {
    /// Says Hello on `out`, which must have room for it.
    pub fn open(worker: Arc<Worker<H>>, facts: Facts, out: mpsc::Sender<from_agent::Message>) -> anyhow::Result<Self> {
        let held = worker.held().context("cannot read the journal")?;
        let unstarted = held.iter().filter(|id| !worker.journal.entry(id).started().unwrap_or(true));
        out.try_send(from_agent::Message::Hello(Hello {
            facts: Some(facts),
            unstarted: unstarted.map(Attempt::from).collect(),
            held: held.iter().map(Attempt::from).collect(),
            generations: worker.host.generations(),
        }))?;
        Ok(Self { worker, out, tasks: JoinSet::new(), relayed: HashSet::new(), rehearsals: VecDeque::new() })
    }

    pub fn spawn(&mut self, task: impl Future<Output = ()> + Send + 'static) {
        while self.tasks.try_join_next().is_some() {}
        self.tasks.spawn(task);
    }

    pub fn receive(&mut self, message: to_agent::Message) -> anyhow::Result<()> {
        let worker = self.worker.clone();
        let id = |attempt: Option<Attempt>| AttemptId::try_from(attempt.context("a message names no attempt")?);
        match message {
            to_agent::Message::Welcome(welcome) => {
                for resume in welcome.resume {
                    self.relay(id(resume.attempt)?, resume.offset);
                }
            }
            to_agent::Message::Inspect(Assignment { attempt, job }) => {
                self.answer(async move {
                    from_agent::Message::Finding(Finding {
                        attempt,
                        ..worker.host.inspect(job.unwrap_or_default()).await
                    })
                });
            }
            to_agent::Message::Preview(Assignment { attempt, job }) => {
                let rehearsal = self.rehearsal(&attempt.clone().unwrap_or_default().run);
                self.answer(async move {
                    let finding = worker.host.preview(job.unwrap_or_default(), &mut *rehearsal.lock().await).await;
                    from_agent::Message::Finding(Finding { attempt, ..finding })
                });
            }
            to_agent::Message::Probe(probe) => {
                self.answer(async move { from_agent::Message::Health(worker.host.probe(probe).await) });
            }
            to_agent::Message::RollCall(boot) => self.answer(async { from_agent::Message::Present(boot) }),
            // That is for whoever dials.
            to_agent::Message::Certificate(_) | to_agent::Message::Addresses(_) => {}
            to_agent::Message::Start(assignment) => {
                let id = id(assignment.attempt)?;
                worker.start(id.clone(), assignment.job.unwrap_or_default());
                self.relay(id, 0);
            }
            to_agent::Message::Cancel(attempt) => {
                let id = id(Some(attempt))?;
                worker.cancel(id.clone());
                self.relay(id, 0);
            }
            to_agent::Message::Acknowledge(attempt) => {
                let id = id(Some(attempt))?;
                worker.acknowledge(&id);
                self.relayed.remove(&id);
            }
        }
        Ok(())
    }

    /// If the stream ends first, the controller asks again on the next.
    fn answer(&mut self, answer: impl Future<Output = from_agent::Message> + Send + 'static) {
        let out = self.out.clone();
        self.spawn(async move { drop(out.send(answer.await).await) });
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
            let worker = self.worker.clone();
            let out = self.out.clone();
            self.spawn(async move { drop(relay(&worker, &id, offset, &out).await) });
        }
    }
}
