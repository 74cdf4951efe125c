//! Drives the scheduler: takes a batch of events, stores what they caused in one commit, and only then
//! sends messages and answers.

use std::collections::HashMap;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use stoker_proto::{Assignment, Finding, Hello, ToAgent, from_agent, to_agent};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinHandle;
use tonic::Status;

use super::plans;
use crate::names::NodeName;
use crate::scheduler::{Now, Scheduler};
use crate::store::Store;

/// The most events in one commit.
const BATCH: usize = 512;

/// How often timers are looked at, while there are any.
const TICK: Duration = Duration::from_millis(250);

/// Runs on the engine's state, and gives what to do once its effects are stored, or have failed to be.
type Event = Box<dyn FnOnce(&mut State) -> Answer + Send>;
type Answer = Box<dyn FnOnce(Result<(), Status>) + Send>;

pub type Outbox = mpsc::UnboundedSender<Result<ToAgent, Status>>;

#[derive(Clone)]
pub struct Engine {
    events: mpsc::Sender<Event>,
    changes: watch::Receiver<()>,
}

struct State {
    scheduler: Scheduler,
    /// Each connected node's current stream.
    streams: HashMap<NodeName, Outbox>,
    /// What the scheduler said, bound to the stream that it was meant for.
    outgoing: Vec<(Outbox, ToAgent)>,
    records: Vec<crate::scheduler::records::Record>,
    /// Who waits for each node's answer to a preview, by the preview's id. These pass the scheduler by.
    previews: HashMap<NodeName, HashMap<String, oneshot::Sender<Finding>>>,
    /// Something that a watcher can see may have changed.
    changed: bool,
}

impl State {
    fn new(scheduler: Scheduler) -> Self {
        Self {
            scheduler,
            streams: HashMap::new(),
            outgoing: Vec::new(),
            records: Vec::new(),
            previews: HashMap::new(),
            changed: true,
        }
    }

    fn is_current(&self, node: &NodeName, stream: &Outbox) -> bool {
        self.streams.get(node).is_some_and(|current| current.same_channel(stream))
    }

    fn collect_effects(&mut self) {
        let effects = self.scheduler.take_effects();
        self.changed |= !effects.records.is_empty() || !effects.messages.is_empty();
        effects.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        self.records.extend(effects.records);
        let bound = effects
            .messages
            .into_iter()
            .filter_map(|(node, message)| Some((self.streams.get(&node)?.clone(), ToAgent { message: Some(message) })));
        self.outgoing.extend(bound);
    }
}

impl Engine {
    pub async fn start(store: Store) -> anyhow::Result<(Self, JoinHandle<anyhow::Result<()>>)> {
        let epoch = Instant::now();
        let scheduler = plans::restore(&store, now(epoch)).await?;
        let (events, inbox) = mpsc::channel(BATCH * 2);
        let (changed, changes) = watch::channel(());
        Ok((Self { events, changes }, tokio::spawn(drive(State::new(scheduler), inbox, changed, store, epoch))))
    }

    /// Wakes when a run's state or logs may have changed.
    pub fn changes(&self) -> watch::Receiver<()> {
        let mut changes = self.changes.clone();
        changes.mark_unchanged();
        changes
    }

    /// Gives the scheduler an event or a question. The answer comes once all that led to it is stored.
    pub async fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Scheduler) -> T + Send + 'static,
    ) -> Result<T, Status> {
        self.submit(|state| call(&mut state.scheduler)).await
    }

    /// Makes `stream` the node's current one.
    pub async fn attach(&self, node: NodeName, key: String, hello: Hello, stream: Outbox) -> Result<(), Status> {
        self.submit(move |state| {
            state.scheduler.connect(&node, &key, hello)?;
            state.previews.remove(&node);
            if let Some(old) = state.streams.insert(node, stream) {
                // If nobody hears this, the old stream is gone already.
                let _ = old.send(Err(Status::aborted("a newer stream of this node has replaced this one")));
            }
            Ok(())
        })
        .await?
    }

    /// Tells whether the stream is still the node's current one. A message on any other is dropped.
    pub async fn receive(&self, node: NodeName, stream: Outbox, message: from_agent::Message) -> Result<bool, Status> {
        self.submit(move |state| {
            let current = state.is_current(&node, &stream);
            match message {
                _ if !current => {}
                // Attempts count from 1, so this answers a preview.
                from_agent::Message::Finding(finding)
                    if finding.attempt.as_ref().is_some_and(|attempt| attempt.number == 0) =>
                {
                    let asker = finding
                        .attempt
                        .as_ref()
                        .and_then(|attempt| state.previews.get_mut(&node)?.remove(&attempt.run));
                    asker.map(|asker| asker.send(finding));
                }
                message => {
                    state.scheduler.receive(&node, message);
                    state.changed = true;
                }
            }
            current
        })
        .await
    }

    /// Sends previews to the nodes that are online. An answer that will never come closes its channel.
    pub async fn preview(
        &self,
        questions: Vec<(NodeName, Assignment)>,
    ) -> Result<Vec<(NodeName, oneshot::Receiver<Finding>)>, Status> {
        self.submit(|state| {
            let ask = |(node, assignment): (NodeName, Assignment)| {
                let (stream, (asker, answer)) = (state.streams.get(&node)?.clone(), oneshot::channel());
                state.previews.entry(node.clone()).or_default().insert(assignment.attempt.clone()?.run, asker);
                state.outgoing.push((stream, ToAgent { message: Some(to_agent::Message::Preview(assignment)) }));
                Some((node, answer))
            };
            questions.into_iter().filter_map(ask).collect()
        })
        .await
    }

    /// Cuts the node's stream too, whoever holds it.
    pub async fn leave(&self, node: NodeName, key: String) -> Result<(), Status> {
        self.submit(move |state| {
            state.scheduler.leave(&node, &key)?;
            state.previews.remove(&node);
            if let Some(stream) = state.streams.remove(&node) {
                let _ = stream.send(Err(Status::permission_denied("this node has left")));
            }
            Ok(())
        })
        .await?
    }

    pub async fn detach(&self, node: NodeName, stream: Outbox) -> Result<(), Status> {
        self.submit(move |state| {
            if state.is_current(&node, &stream) {
                state.streams.remove(&node);
                state.previews.remove(&node);
                state.scheduler.disconnect(&node);
                state.changed = true;
            }
        })
        .await
    }

    async fn submit<T: Send + 'static>(
        &self,
        event: impl FnOnce(&mut State) -> T + Send + 'static,
    ) -> Result<T, Status> {
        let (answer, answered) = oneshot::channel();
        let event: Event = Box::new(|state| {
            let value = event(state);
            Box::new(|stored| drop(answer.send(stored.map(|()| value))))
        });
        let stopped = || Status::unavailable("the controller is stopping");
        self.events.send(event).await.map_err(|_| stopped())?;
        answered.await.map_err(|_| stopped())?
    }
}

async fn drive(
    mut state: State,
    mut inbox: mpsc::Receiver<Event>,
    changed: watch::Sender<()>,
    store: Store,
    epoch: Instant,
) -> anyhow::Result<()> {
    let mut ticks = tokio::time::interval(TICK);
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let mut events = Vec::new();
    loop {
        let ticked = tokio::select! {
            _ = ticks.tick(), if state.scheduler.has_timers() => true,
            count = inbox.recv_many(&mut events, BATCH) => if count == 0 { return Ok(()) } else { false },
        };
        state.scheduler.set_time(now(epoch));
        if ticked {
            state.scheduler.tick();
        }
        state.collect_effects();
        let mut answers = Vec::new();
        for event in events.drain(..) {
            answers.push(event(&mut state));
            state.collect_effects();
        }

        let stored = store.commit(&std::mem::take(&mut state.records)).await.map_err(super::internal);
        match &stored {
            Ok(()) => state.outgoing.drain(..).for_each(|(stream, message)| drop(stream.send(Ok(message)))),
            // The scheduler now knows things that the store does not. Start again from the store, as after a crash.
            Err(status) => {
                state.streams.values().for_each(|stream| drop(stream.send(Err(status.clone()))));
                state = State::new(plans::restore(&store, now(epoch)).await?);
            }
        }
        answers.into_iter().for_each(|answer| answer(stored.clone()));
        if std::mem::take(&mut state.changed) {
            changed.send_replace(());
        }
    }
}

fn now(epoch: Instant) -> Now {
    let wall = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    Now { wall: i64::try_from(wall.as_millis()).unwrap_or(i64::MAX), steady: epoch.elapsed() }
}
