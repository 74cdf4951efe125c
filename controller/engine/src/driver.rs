//! The engine's loop: take a batch, commit, and then send and answer.

use std::sync::Arc;
use std::time::Duration;

use stoker_model::names::{NodeName, StackName};
use stoker_model::protocol::{FromNode, ToNode};
use stoker_plan::Plan;
use stoker_scheduler::records::Record as SchedulerRecord;
use stoker_scheduler::{self as scheduler, Consequences, Now};
use tokio::sync::mpsc;
use tokio::time::{Instant, MissedTickBehavior};

use super::command::Command;
use super::error::Error;
use super::published::PublishedState;
use super::renders::{Renderer, Renders};
use super::request::{Answer, Commit, NodeMessage, Request, answer};
use super::state::{Effects, State};
use super::store::{Record, Store};
use super::streams::{StreamEnd, Streams};

/// The most requests in one commit.
pub(crate) const BATCH: usize = 2048;

/// How often timers are looked at, while there are any.
const TICK: Duration = Duration::from_millis(250);

/// How often a stalled engine tries the store.
const RETRY: Duration = Duration::from_secs(1);

pub struct Setup<S, R> {
    pub store: S,
    pub renderer: R,
    /// As in the scheduler's snapshot. The engine keeps them up to date with each commit, so that starting again from
    /// the store need not wait for a worker.
    pub plans: Vec<(StackName, u32, Plan)>,
    /// As in the scheduler's snapshot. It is for the first start only.
    pub grace: Duration,
    pub on_commit: OnCommit,
}

/// Is given the records of each commit.
type OnCommit = Box<dyn Fn(&[Record]) + Send + Sync>;

pub(crate) struct Driver<S, R> {
    setup: Setup<S, R>,
    published: PublishedState,
    /// The start of the steady clock.
    epoch: Instant,
    state: State,
    streams: Streams,
    renders: Renders,
    /// Those of the batch so far. Its messages are in `streams`.
    effects: Effects,
    /// Something that a watcher can see may have changed in this batch.
    has_news: bool,
    /// When a stalled engine last tried the store.
    last_try: Instant,
}

impl<S: Store, R: Renderer> Driver<S, R> {
    pub async fn load(mut setup: Setup<S, R>, published: PublishedState) -> anyhow::Result<Self> {
        let epoch = Instant::now();
        let (state, effects) = load_state(&setup, epoch).await?;
        setup.grace = Duration::ZERO;
        published.publish(&state);
        let streams = Streams::default();
        let renders = Renders::default();
        Ok(Self { setup, published, epoch, state, streams, renders, effects, has_news: true, last_try: epoch })
    }

    pub async fn run(mut self, mut inbox: mpsc::Receiver<Request>) -> anyhow::Result<()> {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut requests = Vec::new();
        loop {
            let has_timers = self.state.scheduler.has_timers() || self.state.stalled.is_some();
            let first = tokio::select! {
                (ticket, reply) = self.renders.next_reply() => {
                    self.has_news = true;
                    scheduler::Command::Rendered { ticket, reply }
                }
                _ = ticks.tick(), if has_timers => scheduler::Command::Tick,
                count = inbox.recv_many(&mut requests, BATCH) => match count {
                    0 => return Ok(()),
                    _ => scheduler::Command::SetTime,
                },
            };
            self.try_to_recover().await?;
            let now = now(self.epoch);
            let first = if self.state.stalled.is_some() { scheduler::Command::SetTime } else { first };
            self.notify(first, now);
            let answers: Vec<_> = requests.drain(..).filter_map(|request| self.take(request, now)).collect();
            self.start_renders();

            let commit = match self.commit().await {
                Ok(()) => Commit::Stored,
                Err(cause) if self.setup.store.is_shared() => {
                    let shown = self.setup.store.describe(&cause);
                    answers.into_iter().for_each(|answer| answer(Commit::MayBeStored(shown.clone())));
                    return Err(cause);
                }
                Err(cause) => {
                    let cause = Arc::new(cause);
                    self.stall(cause.clone()).await?;
                    Commit::NotStored(cause)
                }
            };
            self.published.publish(&self.state);
            for answer in answers {
                answer(commit.clone());
            }
            if std::mem::take(&mut self.has_news) {
                self.published.announce_change();
            }
        }
    }

    fn take(&mut self, request: Request, now: Now) -> Option<Answer> {
        Some(match request {
            Request::Command(command, reply) => {
                let stalled = self.state.stalled.clone();
                answer(reply, stalled.map_or_else(|| self.handle(*command, now), |cause| Err(Error::NotStored(cause))))
            }
            Request::Look(look) => look(&self.state),
            Request::Attach { node, key, hello, stream, reply } => {
                let connect = scheduler::Command::Connect { node: node.clone(), key, hello };
                let connected = self.state.handle(connect.into(), now, &mut self.effects);
                // The welcome goes to the new stream. If it is refused, a roll call goes to the old one.
                if connected.is_ok() {
                    self.streams.attach(node, stream);
                }
                self.queue_messages();
                answer(reply, connected.map(drop).map_err(Error::from))
            }
            Request::Receive { node, stream, messages, reply } => {
                let is_current = self.streams.is_current(&node, &stream);
                if is_current {
                    messages.into_iter().for_each(|message| self.receive(&node, message, now));
                }
                answer(reply, Ok(is_current))
            }
            Request::Detach { node, stream, silent } => {
                if self.streams.is_current(&node, &stream) {
                    self.streams.detach(&node);
                    self.has_news = true;
                    self.notify(scheduler::Command::Disconnect { node, silent }, now);
                }
                return None;
            }
            Request::Preview(questions, reply) => {
                let ask = |(node, id, job)| self.streams.ask_for_preview(&node, id, job).map(|answer| (node, answer));
                answer(reply, Ok(questions.into_iter().filter_map(ask).collect()))
            }
        })
    }

    fn receive(&mut self, node: &NodeName, message: NodeMessage, now: Now) {
        match message {
            NodeMessage::Other(FromNode::Preview(id, finding)) => {
                return self.streams.answer_preview(node, &id, finding);
            }
            _ if self.state.stalled.is_some() => return,
            NodeMessage::Log(log) => self.notify(Command::AppendLog(log), now),
            NodeMessage::Other(message) => {
                self.notify(scheduler::Command::Receive { node: node.clone(), message }, now)
            }
        }
        self.has_news = true;
    }

    /// For a command that cannot be refused.
    fn notify(&mut self, command: impl Into<Command>, now: Now) {
        let _ = self.handle(command.into(), now);
    }

    fn handle(&mut self, command: Command, now: Now) -> Result<Consequences, Error> {
        tracing::trace!(command = command.name());
        let records_before = self.effects.records.len();
        let answer = self.state.handle(command, now, &mut self.effects);
        for record in &self.effects.records[records_before..] {
            if let Record::Scheduler(SchedulerRecord::NodeRemoved(node)) = record {
                self.streams.end(node, StreamEnd::Removed);
            }
        }
        self.queue_messages();
        Ok(answer?)
    }

    /// Binds each message to the stream that its node has now. A stalled engine sends only what starts no work.
    fn queue_messages(&mut self) {
        for (node, message) in self.effects.messages.drain(..) {
            if self.state.stalled.is_none() || matches!(message, ToNode::Welcome(_) | ToNode::RollCall(_)) {
                self.has_news = true;
                self.streams.queue(&node, message);
            }
        }
    }

    /// A render changes nothing, so it need not wait for the commit.
    fn start_renders(&mut self) {
        let scheduler = &self.state.scheduler;
        for (ticket, request) in self.effects.renders.drain(..) {
            if self.state.stalled.is_none() {
                let reply = self.setup.renderer.render(scheduler.operator_of(&ticket), request);
                self.renders.start(ticket, reply);
            }
        }
        self.renders.stop_unless(|ticket| scheduler.awaits(ticket));
    }

    /// Stores the batch's records, and then sends its messages.
    async fn commit(&mut self) -> anyhow::Result<()> {
        let Effects { mut records, warnings, .. } = std::mem::take(&mut self.effects);
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        if self.state.stalled.is_some() {
            records.clear();
        }
        if !records.is_empty() {
            self.has_news = true;
            self.setup.store.commit(&records).await?;
            self.note_stored(&records);
        }
        self.streams.send_queued();
        Ok(())
    }

    fn note_stored(&mut self, records: &[Record]) {
        (self.setup.on_commit)(records);
        if records.iter().any(|record| matches!(record, Record::Scheduler(SchedulerRecord::Run(_)))) {
            self.setup.plans.clear();
            for stack in self.state.scheduler.stacks() {
                let plans =
                    stack.plans().iter().map(|(number, plan)| (stack.record.name.clone(), *number, plan.clone()));
                self.setup.plans.extend(plans);
            }
        }
    }

    /// The state knows things that the store does not, so it is loaded again, as after a crash.
    async fn stall(&mut self, cause: Arc<anyhow::Error>) -> anyhow::Result<()> {
        tracing::error!("{}", self.setup.store.describe(&cause));
        self.streams.drop_queued();
        self.reload().await?;
        self.state.stalled = Some(cause);
        let now = now(self.epoch);
        for node in Vec::from_iter(self.streams.nodes().cloned()) {
            self.notify(scheduler::Command::AssumeOnline(node), now);
        }
        self.last_try = Instant::now();
        Ok(())
    }

    async fn try_to_recover(&mut self) -> anyhow::Result<()> {
        if self.state.stalled.is_none() || self.last_try.elapsed() < RETRY {
            return Ok(());
        }
        if self.setup.store.try_writing().await.is_ok() {
            tracing::info!("the database takes writes again");
            for node in Vec::from_iter(self.streams.nodes().cloned()) {
                self.streams.end(&node, StreamEnd::Recovered);
            }
            self.reload().await?;
        }
        self.last_try = Instant::now();
        Ok(())
    }

    async fn reload(&mut self) -> anyhow::Result<()> {
        (self.state, self.effects) = load_state(&self.setup, self.epoch).await?;
        self.renders = Renders::default();
        self.has_news = true;
        Ok(())
    }
}

/// With the effects of the runs that go on.
async fn load_state<S: Store, R>(setup: &Setup<S, R>, epoch: Instant) -> anyhow::Result<(State, Effects)> {
    let mut snapshot = setup.store.load().await?;
    snapshot.scheduler.plans.clone_from(&setup.plans);
    snapshot.scheduler.grace = setup.grace;
    let mut effects = Effects::default();
    Ok((State::restore(snapshot, now(epoch), &mut effects), effects))
}

fn now(epoch: Instant) -> Now {
    Now { wall: stoker_model::wall_clock(), steady: epoch.elapsed() }
}
