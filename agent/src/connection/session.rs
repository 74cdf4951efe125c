//! What the agent says and does on one stream to the controller, from Hello until it breaks.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use anyhow::Context;
use stoker_model::facts::ReportedFacts;
use stoker_model::names::RunId;
use stoker_model::protocol::{AttemptId, FromNode, Hello, InspectAhead, ToNode};
use stoker_model::transfer::{Request, WINDOW};
use stoker_node::ledger::Ledger;
use tokio::sync::{mpsc, oneshot};
use tokio::task::{AbortHandle, JoinSet};

use super::ahead;
use super::relay::relay;
use super::transfer::Transfer;
use crate::worker::{Host, Worker};

/// How many plans can be made at once.
const REHEARSALS: usize = 16;

/// Dropping it ends its tasks. The attempts themselves belong to the worker, and go on.
pub struct Session<H> {
    worker: Arc<Worker<H>>,
    out: mpsc::Sender<FromNode>,
    tasks: JoinSet<()>,
    /// Each with what tells of its end, until a request waits for that.
    relayed: HashMap<AttemptId, Option<oneshot::Receiver<()>>>,
    /// By run, the latest first.
    rehearsals: VecDeque<(RunId, Rehearsal)>,
    transfers: HashMap<u64, (mpsc::Sender<Request>, AbortHandle)>,
}

/// The ledger as a run's previews so far would leave it.
type Rehearsal = Arc<tokio::sync::Mutex<Option<Ledger>>>;

impl<H: Host> Session<H> {
    /// Says Hello on `out`, which must have room for it.
    pub fn open(worker: Arc<Worker<H>>, facts: ReportedFacts, out: mpsc::Sender<FromNode>) -> anyhow::Result<Self> {
        let held = worker.held().context("cannot read the journal")?;
        let unstarted = held.iter().filter(|id| !worker.journal.entry(id).started().unwrap_or(true));
        out.try_send(FromNode::Hello(Box::new(Hello {
            facts,
            unstarted: unstarted.cloned().collect(),
            held: held.iter().cloned().collect(),
            generations: worker.host.generations(),
        })))?;
        Ok(Self {
            worker,
            out,
            tasks: JoinSet::new(),
            relayed: HashMap::new(),
            rehearsals: VecDeque::new(),
            transfers: HashMap::new(),
        })
    }

    pub fn spawn(&mut self, task: impl Future<Output = ()> + Send + 'static) {
        while self.tasks.try_join_next().is_some() {}
        self.tasks.spawn(task);
    }

    pub fn receive(&mut self, message: ToNode) {
        let worker = self.worker.clone();
        match message {
            ToNode::Welcome(welcome) => {
                for (id, offset) in welcome.resume {
                    self.relay(id, offset);
                }
            }
            ToNode::Inspect(id, job) => {
                self.answer(async move { FromNode::Finding(id, worker.host.inspect(*job).await) })
            }
            ToNode::InspectAhead(request) => self.inspect_ahead(*request),
            ToNode::Preview(id, job) => {
                let rehearsal = self.rehearsal(&id.plan);
                self.answer(async move {
                    FromNode::Preview(id, worker.host.preview(*job, &mut *rehearsal.lock().await).await)
                });
            }
            ToNode::Probe(probe) => {
                self.answer(async move { FromNode::Health(probe.id.clone(), worker.host.probe(probe).await) });
            }
            ToNode::TrafficScript(script) => {
                let id = script.id;
                let ending = worker.host.run_traffic_script(*script);
                self.answer(async move { FromNode::TrafficScriptEnded(id, ending.await) });
            }
            ToNode::Transfer(id, request) => self.transfer(id, request),
            ToNode::RollCall(boot) => self.answer(async { FromNode::Present(boot) }),
            // That is for whoever dials.
            ToNode::Certificate(_) | ToNode::Authorities { .. } | ToNode::Addresses(_) => {}
            ToNode::Start(id, job) => {
                worker.start(id.clone(), *job);
                self.relay(id, 0);
            }
            ToNode::Cancel(id) => {
                worker.cancel(id.clone());
                self.relay(id, 0);
            }
            ToNode::Acknowledge(id) => {
                worker.acknowledge(&id);
                self.relayed.remove(&id);
            }
        }
    }

    /// If the stream ends first, the controller asks again on the next.
    fn answer(&mut self, answer: impl Future<Output = FromNode> + Send + 'static) {
        let out = self.out.clone();
        self.spawn(async move { drop(out.send(answer.await).await) });
    }

    fn inspect_ahead(&mut self, InspectAhead { id, after, jobs }: InspectAhead) {
        let worker = self.worker.clone();
        let has_ended = after.map(|attempt| self.relayed.get_mut(&attempt).and_then(Option::take));
        self.answer(async move {
            let may_inspect = match has_ended {
                None => true,
                Some(None) => false,
                Some(Some(has_ended)) => has_ended.await.is_ok(),
            };
            let findings = if may_inspect { ahead::inspect(&worker.host, jobs).await } else { Vec::new() };
            FromNode::FindingsAhead(id, findings)
        });
    }

    fn transfer(&mut self, id: u64, request: Request) {
        if request == Request::Close {
            self.transfers.remove(&id).into_iter().for_each(|(_, task)| task.abort());
            while self.tasks.try_join_next().is_some() {}
            return;
        }
        let (requests, _) = self.transfers.entry(id).or_insert_with(|| {
            let (sender, requests) = mpsc::channel(WINDOW);
            (sender, self.tasks.spawn(Transfer { id, requests, out: self.out.clone() }.serve()))
        });
        // The controller keeps to the window, so this fails only once the transfer has given its last reply.
        let _ = requests.try_send(request);
    }

    fn rehearsal(&mut self, run: &RunId) -> Rehearsal {
        if let Some((_, rehearsal)) = self.rehearsals.iter().find(|(known, _)| known == run) {
            return rehearsal.clone();
        }
        let rehearsal = Rehearsal::default();
        self.rehearsals.push_front((run.clone(), rehearsal.clone()));
        self.rehearsals.truncate(REHEARSALS);
        rehearsal
    }

    fn relay(&mut self, id: AttemptId, offset: u64) {
        if !self.relayed.contains_key(&id) {
            let (ended, has_ended) = oneshot::channel();
            self.relayed.insert(id.clone(), Some(has_ended));
            let worker = self.worker.clone();
            let out = self.out.clone();
            self.spawn(async move { drop(relay(&worker, &id, offset, &out, ended).await) });
        }
    }
}
