//! Drives the scheduler: takes a batch of events, stores what they caused in one commit, and only then
//! sends messages and answers.
//!
//! While the store takes no writes, the engine is *stalled*. It answers questions from what was stored and keeps
//! the nodes' streams, but refuses every change and passes over what nodes report. They report it again afterwards.
//! With a shared database it stops instead, since another controller may be able to write.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use stoker_model::job::Job;
use stoker_model::names::{NodeName, RunId};
use stoker_model::protocol::{Finding, FromNode, Hello, PreviewId, ToNode};
use stoker_plan::RenderRequest;
use stoker_proto::RunStatus;
use stoker_scheduler::records::Record;
use stoker_scheduler::{NodeMessage, Now, Refusal, Scheduler, Ticket};
use stoker_store::Store;
use tokio::sync::{mpsc, oneshot, watch};
use tonic::Status;

use super::metrics::Metrics;
use super::published::PublishedState;
use super::renderer::Renderer;
use super::renders::Renders;
use super::{plans, refused};

/// The most events in one commit.
const BATCH: usize = 512;

/// How often timers are looked at, while there are any.
const TICK: Duration = Duration::from_millis(250);

/// How often a stalled engine tries the store.
const RETRY: Duration = Duration::from_secs(1);

/// Runs on the engine's state, and gives what to do once its effects are stored, or have failed to be.
type Event = Box<dyn FnOnce(&mut State) -> Answer + Send>;
type Answer = Box<dyn FnOnce(Result<(), Status>) + Send>;

/// Boxed, since a channel holds room for dozens of messages, and there is one for each node.
pub type Outbox = mpsc::UnboundedSender<Result<Box<ToNode>, Status>>;

pub struct Engine {
    /// Each start has an inbox of its own, so what was refused at the end of one is not done in the next.
    events: watch::Sender<mpsc::Sender<Event>>,
    changed: watch::Sender<()>,
    published: PublishedState,
    renderer: Renderer,
}

struct State {
    scheduler: Scheduler,
    /// Each connected node's current stream.
    streams: HashMap<NodeName, Outbox>,
    /// What the scheduler said, bound to the stream that it was meant for.
    outgoing: Vec<(Outbox, Box<ToNode>)>,
    records: Vec<Record>,
    /// What the scheduler wants rendered, and what is being rendered for it.
    to_render: Vec<(Ticket, RenderRequest)>,
    renders: Renders,
    /// Who waits for each node's answer to a preview, by the preview's id. These pass the scheduler by.
    previews: HashMap<NodeName, HashMap<RunId, oneshot::Sender<Finding>>>,
    /// Something that a watcher can see may have changed.
    changed: bool,
    /// Why the last commit failed, until the store takes writes again.
    stalled: Option<Status>,
}

impl State {
    fn new(scheduler: Scheduler) -> Self {
        Self {
            scheduler,
            streams: HashMap::new(),
            outgoing: Vec::new(),
            records: Vec::new(),
            to_render: Vec::new(),
            renders: Renders::default(),
            previews: HashMap::new(),
            changed: true,
            stalled: None,
        }
    }

    fn is_current(&self, node: &NodeName, stream: &Outbox) -> bool {
        self.streams.get(node).is_some_and(|current| current.same_channel(stream))
    }

    fn collect_effects(&mut self) {
        let mut effects = self.scheduler.take_effects();
        if self.stalled.is_some() {
            effects.records.clear();
            effects.renders.clear();
            effects.messages.retain(|(_, message)| matches!(message, ToNode::Welcome(_) | ToNode::RollCall(_)));
        }
        self.changed |= !effects.records.is_empty() || !effects.messages.is_empty();
        effects.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        self.records.extend(effects.records);
        self.to_render.extend(effects.renders);
        let bound = effects
            .messages
            .into_iter()
            .filter_map(|(node, message)| Some((self.streams.get(&node)?.clone(), message.into())));
        self.outgoing.extend(bound);
    }

    fn receive(&mut self, node: &NodeName, message: NodeMessage) {
        match message {
            NodeMessage::Other(FromNode::Preview(id, finding)) => {
                let asker = self.previews.get_mut(node).and_then(|askers| askers.remove(&id.plan));
                asker.map(|asker| asker.send(finding));
                return;
            }
            _ if self.stalled.is_some() => return,
            NodeMessage::Log(log) => self.scheduler.append_log(log),
            NodeMessage::Other(message) => self.scheduler.receive(node, message),
        }
        self.changed = true;
    }

    /// For an event that may have to be stored.
    fn changeable(&mut self) -> Result<&mut Scheduler, Status> {
        self.stalled.clone().map_or(Ok(&mut self.scheduler), Err)
    }

    /// The scheduler knows things that the store does not, so one that was `restored` takes its place, as after a crash.
    fn stall(&mut self, mut restored: Scheduler, cause: Status) {
        self.streams.keys().for_each(|node| restored.assume_online(node));
        *self = Self { streams: std::mem::take(&mut self.streams), stalled: Some(cause), ..Self::new(restored) };
    }

    fn recover(&mut self, restored: Scheduler) {
        tracing::info!("the database takes writes again");
        let again = Status::unavailable("the controller can store again, and asks for a new stream");
        self.streams.values().for_each(|stream| drop(stream.send(Err(again.clone()))));
        *self = Self::new(restored);
    }
}

impl Engine {
    pub fn stopped(renderer: Renderer) -> Self {
        Self {
            events: watch::Sender::new(mpsc::channel(1).0),
            changed: watch::Sender::new(()),
            published: PublishedState::new(),
            renderer,
        }
    }

    /// It runs while the future that this gives is polled. `grace` is as in the scheduler's snapshot.
    pub async fn start(
        &self,
        store: Store,
        metrics: Metrics,
        grace: Duration,
    ) -> anyhow::Result<impl Future<Output = anyhow::Result<()>> + use<>> {
        let epoch = Instant::now();
        store.finish_migrations().await?;
        let plans = plans::compile_all(&store, &self.renderer).await?;
        let scheduler = store.in_time(plans::restore(&store, plans, || now(epoch), grace)).await?;
        let (events, inbox) = mpsc::channel(BATCH * 2);
        self.events.send_replace(events);
        self.published.publish(&scheduler, true);
        let audience = Audience { changed: self.changed.clone(), published: self.published.clone(), metrics };
        Ok(drive(State::new(scheduler), inbox, audience, store, self.renderer.clone(), epoch))
    }

    pub fn published(&self) -> &PublishedState {
        &self.published
    }

    /// Wakes when a run's state or logs may have changed.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// Gives the scheduler an event. The answer comes once all that led to it is stored.
    pub async fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Scheduler) -> T + Send + 'static,
    ) -> Result<T, Status> {
        self.submit(|state| state.changeable().map(call)).await?
    }

    /// Asks the scheduler a question. The answer tells only of what is stored.
    pub async fn look<T: Send + 'static>(
        &self,
        look: impl FnOnce(&Scheduler) -> T + Clone + Send + 'static,
    ) -> Result<T, Status> {
        self.look_at_state(|state| look(&state.scheduler)).await
    }

    /// With the moment at which the look began. Gives no status once the run has ended.
    pub async fn status(&self, id: RunId) -> Result<(Instant, Option<RunStatus>), Status> {
        self.look_at_state(move |state| {
            let began = Instant::now();
            let mut status = state.scheduler.status(&id).map(super::views::run);
            let stalled = state.stalled.as_ref().map(|cause| cause.message().to_owned());
            status.iter_mut().for_each(|status| status.waits.extend(stalled.clone()));
            (began, status)
        })
        .await
    }

    async fn look_at_state<T: Send + 'static>(
        &self,
        look: impl FnOnce(&State) -> T + Clone + Send + 'static,
    ) -> Result<T, Status> {
        let first = look.clone();
        match self.submit(|state| first(state)).await {
            // It shared its batch with a commit that failed.
            Err(_) => self.submit(|state| look(state)).await,
            answer => answer,
        }
    }

    /// Makes `stream` the node's current one.
    pub async fn attach(&self, node: NodeName, key: String, hello: Hello, stream: Outbox) -> Result<(), Status> {
        self.submit(move |state| {
            state.scheduler.connect(&node, &key, hello).map_err(refused)?;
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
    pub async fn receive(&self, node: NodeName, stream: Outbox, messages: Vec<NodeMessage>) -> Result<bool, Status> {
        self.submit(move |state| {
            let current = state.is_current(&node, &stream);
            for message in messages.into_iter().filter(|_| current) {
                state.receive(&node, message);
            }
            current
        })
        .await
    }

    /// Sends previews to the nodes that are online. An answer that will never come closes its channel.
    pub async fn preview(
        &self,
        questions: Vec<(NodeName, PreviewId, Job)>,
    ) -> Result<Vec<(NodeName, oneshot::Receiver<Finding>)>, Status> {
        self.submit(|state| {
            let ask = |(node, id, job): (NodeName, PreviewId, Job)| {
                let stream = state.streams.get(&node)?.clone();
                let (asker, answer) = oneshot::channel();
                state.previews.entry(node.clone()).or_default().insert(id.plan.clone(), asker);
                state.outgoing.push((stream, ToNode::Preview(id, Box::new(job)).into()));
                Some((node, answer))
            };
            questions.into_iter().filter_map(ask).collect()
        })
        .await
    }

    /// `remove` takes the node out of the scheduler. Its stream is cut too, whoever holds it.
    pub async fn remove(
        &self,
        node: NodeName,
        remove: impl FnOnce(&mut Scheduler, &NodeName) -> Result<(), Refusal> + Send + 'static,
    ) -> Result<(), Status> {
        self.submit(move |state| {
            remove(state.changeable()?, &node).map_err(refused)?;
            state.previews.remove(&node);
            if let Some(stream) = state.streams.remove(&node) {
                let _ = stream.send(Err(Status::permission_denied("this node has been removed")));
            }
            Ok(())
        })
        .await?
    }

    pub async fn detach(&self, node: NodeName, stream: Outbox, silent: Duration) -> Result<(), Status> {
        self.submit(move |state| {
            if state.is_current(&node, &stream) {
                state.streams.remove(&node);
                state.previews.remove(&node);
                state.scheduler.disconnect(&node, silent);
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
        let stopped = || Status::unavailable("this controller is no longer the leader");
        let events = self.events.borrow().clone();
        events.send(event).await.map_err(|_| stopped())?;
        answered.await.map_err(|_| stopped())?
    }
}

/// Who hears of commits.
struct Audience {
    changed: watch::Sender<()>,
    published: PublishedState,
    metrics: Metrics,
}

async fn drive(
    mut state: State,
    mut inbox: mpsc::Receiver<Event>,
    Audience { changed, published, metrics }: Audience,
    store: Store,
    renderer: Renderer,
    epoch: Instant,
) -> anyhow::Result<()> {
    let mut ticks = tokio::time::interval(TICK);
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let mut events = Vec::new();
    let mut tried = Instant::now();
    // Those of the last commit, so that starting again from the store need not wait for a worker.
    let mut stored_plans = state.scheduler.plans();
    loop {
        let mut rendered = None;
        let ticked = tokio::select! {
            reply = state.renders.next_reply() => {
                rendered = Some(reply);
                false
            }
            _ = ticks.tick(), if state.scheduler.has_timers() || state.stalled.is_some() => true,
            count = inbox.recv_many(&mut events, BATCH) => if count == 0 { return Ok(()) } else { false },
        };
        if state.stalled.is_some() && tried.elapsed() >= RETRY {
            if store.try_writing().await.is_ok() {
                state.recover(plans::restore(&store, stored_plans.clone(), || now(epoch), Duration::ZERO).await?);
            }
            tried = Instant::now();
        }
        state.scheduler.set_time(now(epoch));
        if ticked && state.stalled.is_none() {
            state.scheduler.tick();
        }
        if let Some((ticket, reply)) = rendered {
            state.scheduler.rendered(&ticket, reply);
            state.changed = true;
        }
        state.collect_effects();
        let mut answers = Vec::new();
        for event in events.drain(..) {
            answers.push(event(&mut state));
            state.collect_effects();
        }

        // A render changes nothing, so it need not wait for the commit.
        for (ticket, request) in state.to_render.drain(..) {
            state.renders.start(renderer.for_operator(state.scheduler.operator_of(&ticket)), ticket, request);
        }
        state.renders.stop_unless(|ticket| state.scheduler.awaits(ticket));

        let records = std::mem::take(&mut state.records);
        let stored = match store.commit(&records).await {
            Err(error) if store.is_shared() => {
                // It may have been stored all the same, so the callers are told to ask again.
                let unknown = Status::unavailable(super::describe(&error));
                answers.into_iter().for_each(|answer| answer(Err(unknown.clone())));
                return Err(error);
            }
            stored => stored.map_err(super::internal),
        };
        match &stored {
            Ok(()) => {
                state.outgoing.drain(..).for_each(|(stream, message)| drop(stream.send(Ok(message))));
                metrics.count(&records);
                if records.iter().any(|record| matches!(record, Record::Run(_))) {
                    stored_plans = state.scheduler.plans();
                }
            }
            Err(cause) => {
                state.stall(
                    plans::restore(&store, stored_plans.clone(), || now(epoch), Duration::ZERO).await?,
                    cause.clone(),
                );
                tried = Instant::now();
            }
        }
        published.publish(&state.scheduler, state.stalled.is_none());
        answers.into_iter().for_each(|answer| answer(stored.clone()));
        if std::mem::take(&mut state.changed) {
            changed.send_replace(());
        }
    }
}

fn now(epoch: Instant) -> Now {
    Now { wall: super::wall_clock(), steady: epoch.elapsed() }
}
