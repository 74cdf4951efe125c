//! Decides what happens next. It is a pure state machine: [`Scheduler::handle`] takes a [`Command`] and the time, and
//! gives the [`Effects`] that must be stored and sent.
//!
//! Whoever drives it stores the records first and sends the messages after. If storing fails, it drops the
//! scheduler and restores another, as after a crash.
//!
//! | module | owns |
//! |---|---|
//! | `fleet` | the nodes, which of them are connected, and the join tokens |
//! | `feeds` | the feeds and their documents |
//! | `sharing` | which stack may read which output of another. It has no state |
//! | `disruptions` | which nodes runs are making unavailable, and which rollouts wait for each other |
//! | `traffic` | which members the balancers have taken out of traffic, and putting them back |
//! | `membership` | a stack's members, and how groups are filled |
//! | `placement` | which of a stack's steps are on which nodes |
//! | `stack` | a stack between its runs: its revisions, its members' health, and the pace of its automatic runs |
//! | `planning` | working out a run before it touches a node. It has no state |
//! | `run` | one run: its tasks and its rollouts |
//! | `runs` | the runs that have not ended, with how they start and finish |
//! | `reconcile` | which automatic run is due. It has no state |
//!
//! `nodes`, `labels`, `replacement` and `review` carry out the commands that concern several of those.

mod access_scope;
mod command;
mod disruptions;
mod effects;
mod feeds;
mod fleet;
mod labels;
mod membership;
mod node_map;
mod nodes;
mod placement;
mod planning;
mod policy;
mod probes;
mod reconcile;
pub mod records;
mod rehearsals;
mod replacement;
mod request;
mod reservation;
mod review;
mod run;
mod runs;
mod sharing;
mod snapshot;
mod stack;
mod traffic;

use std::collections::BTreeMap;
use std::time::Duration;

use stoker_model::names::{NodeName, RunId, StackName};
use stoker_model::problem::{Problem, suggestion};
use stoker_plan::{Plan, RenderReply};

pub use self::access_scope::AccessScope;
pub use self::command::{Command, Consequences, Relabelling};
use self::disruptions::Disruptions;
use self::effects::Owner;
pub use self::effects::{Effects, Refusal, Ticket};
pub use self::feeds::{Feeds, Fetch};
pub use self::fleet::{Applicant, Fleet, KeyChange, Node};
pub use self::membership::Members;
pub use self::nodes::MAX_DRIFT;
pub use self::placement::Placements;
pub use self::planning::preview;
use self::records::{AttemptKey, Event, EventKind, OpenAttempt, Placement, Record, StepRef};
pub use self::rehearsals::Rehearsals;
pub use self::request::{Deployment, NodeFilter, RunGoal, RunRequest};
use self::review::Reviewer;
pub use self::run::{OFFLINE_LIMIT, Run, RunStatus, STALL_LIMIT, TaskStatus};
use self::runs::Runs;
pub use self::snapshot::{Snapshot, UnfinishedRun};
pub use self::stack::Stack;
use self::traffic::Traffic;

/// The operator that the history gives for the controller's own runs.
pub const AUTOMATIC: &str = "stoker";

/// A node's words are kept up to this many bytes.
const MAX_TEXT: usize = 16 << 10;

fn bounded(mut text: String) -> String {
    text.truncate(text.floor_char_boundary(MAX_TEXT));
    text
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Now {
    /// Milliseconds since the Unix epoch, for records.
    pub wall: i64,
    /// Since any fixed moment, for every timer: a clock that jumps fires none.
    pub steady: Duration,
}

pub struct Scheduler {
    world: World,
    runs: Runs,
    reviewer: Reviewer,
}

/// All that runs share.
struct World {
    now: Now,
    fleet: Fleet,
    feeds: Feeds,
    stacks: BTreeMap<StackName, Stack>,
    /// The attempts that have been started and have no result yet.
    open_attempts: BTreeMap<AttemptKey, OpenAttempt>,
    /// By node and stack, the generations of runs that the controller does not know, as after a restore. It has those of the
    /// stacks that it does not know to be on the node. Each node says them again when it connects.
    lost_runs: BTreeMap<NodeName, BTreeMap<String, i64>>,
    disruptions: Disruptions,
    traffic: Traffic,
    /// As in the [`Snapshot`].
    salt: String,
    /// Those of the command that is being handled.
    effects: Effects,
    last_ticket: u64,
}

impl Scheduler {
    /// Every node starts offline. Runs that had not ended go on, and that has effects.
    pub fn restore(mut snapshot: Snapshot, now: Now) -> (Self, Effects) {
        let unfinished = std::mem::take(&mut snapshot.runs);
        let last_sequence = snapshot.last_sequence;
        let mut world = snapshot.into_world(now);
        let runs = Runs::restore(unfinished, last_sequence, &mut world);
        let effects = std::mem::take(&mut world.effects);
        (Self { world, runs, reviewer: Reviewer::new(now) }, effects)
    }

    /// A command that is refused has changed nothing, apart from the two cases that [`Refusal`] names.
    pub fn handle(&mut self, command: Command, now: Now) -> (Result<Consequences, Refusal>, Effects) {
        self.world.now = now;
        let answer = self.carry_out(command);
        self.runs.spread_news(&mut self.world);
        (answer, std::mem::take(&mut self.world.effects))
    }

    fn carry_out(&mut self, command: Command) -> Result<Consequences, Refusal> {
        let Self { world, runs, reviewer } = self;
        match command {
            Command::SetTime => {}
            Command::Tick => {
                runs.tick(world);
                world.traffic.look_at_all();
                reviewer.review(runs, world);
            }
            Command::Rendered { ticket, reply } => self.take_rendered(&ticket, reply),

            Command::Enrol(applicant) => nodes::enrol(*applicant, runs, world)?,
            Command::Connect { node, key, hello } => nodes::connect(&node, &key, *hello, runs, world)?,
            Command::AssumeOnline(node) => world.fleet.assume_online(&node),
            Command::Disconnect { node, silent } => world.fleet.disconnect(&node, silent, world.now),
            Command::Receive { node, message } => nodes::receive(&node, message, runs, world),
            Command::AnnounceKey(change) => world.fleet.announce_key(*change, world.now, &mut world.effects)?,
            Command::NoteAuthority { node, authority } => {
                world.fleet.note_authority(&node, authority, &mut world.effects)
            }
            Command::Leave { node, key, facts } => nodes::leave(&node, &key, *facts, runs, world)?,

            Command::AddToken(token) => world.fleet.tokens_mut().add(token, world.now, &mut world.effects),
            Command::RevokeToken(id) => world.fleet.tokens_mut().revoke(&id, &mut world.effects)?,
            Command::RemoveNode(node) => nodes::remove(&node, runs, world)?,
            Command::ReleaseNode(node) => reservation::release(&node, runs, world)?,
            Command::PreviewLabels(change) => return labels::preview(&change, world),
            Command::Label(change) => return labels::change(&change, runs, world),
            Command::Replace { node, access } => return replacement::request(&node, &access, runs, world),
            Command::CancelReplacement { node, access } => return replacement::cancel(&node, &access, runs, world),

            Command::Drain { node, request } => return runs.drain(&node, &request, world),
            Command::Resume { node, request } => return runs.resume(&node, &request, world),
            Command::Start { request, goal } => runs.start_for_operator(*request, goal, world)?,
            Command::Cancel { run, operator, access } => runs.cancel(&run, &operator, &access, world)?,

            Command::AddFeed(feed) => world.feeds.add(*feed, &mut world.effects)?,
            Command::ShareFeed { name, share } => world.feeds.share(&name, share, &mut world.effects)?,
            Command::RemoveFeed(name) => {
                world.feeds.remove(&name, &mut world.effects)?;
                world.drop_unused_documents();
            }
            Command::FeedFetched(fetch) => {
                let name = fetch.feed.clone();
                if let Some((kind, message)) = world.feeds.take_fetch(fetch, world.now, &mut world.effects) {
                    world.emit(kind, &[("feed", &name)], message);
                    world.drop_unused_documents();
                }
            }
        }
        Ok(Consequences::default())
    }

    fn take_rendered(&mut self, ticket: &Ticket, reply: Result<RenderReply, Problem>) {
        if !self.awaits(ticket) {
            return;
        }
        let Self { world, runs, .. } = self;
        match &ticket.owner {
            Owner::Stack(name) => review::proposal_rehearsed(name, reply, runs, world),
            Owner::Run(id) => {
                let held_results = runs.with(id, world, |run, world| run.take_reply(reply, world));
                for (node, attempt, report) in held_results.unwrap_or_default() {
                    nodes::take_result(&node, attempt, report, runs, world);
                }
            }
        }
    }

    /// The time of the last command.
    pub fn now(&self) -> Now {
        self.world.now
    }

    pub fn fleet(&self) -> &Fleet {
        &self.world.fleet
    }

    pub fn feeds(&self) -> &Feeds {
        &self.world.feeds
    }

    pub fn stacks(&self) -> impl Iterator<Item = &Stack> {
        self.world.stacks.values()
    }

    pub fn stack(&self, name: &str) -> Result<&Stack, Refusal> {
        self.world.stack(name)
    }

    pub fn stack_in(&self, access: &AccessScope, name: &str) -> Result<&Stack, Refusal> {
        self.world.stack_in(access, name)
    }

    /// Says which of the stack's balancers have the member out of traffic, if any has.
    pub fn traffic_of(&self, member: &NodeName, stack: &StackName) -> Option<String> {
        traffic::describe(member, stack, &self.world)
    }

    /// Why a member is not replaced or a place not filled, and what waits for an operator.
    pub fn notices_of(&self, stack: &Stack) -> Vec<String> {
        let withdrawn = stack.current_plan().into_iter().flat_map(|plan| sharing::withdrawn(plan, &self.world));
        stack.notices(&self.world.fleet).into_iter().chain(withdrawn).collect()
    }

    /// The stack that the node has left, if no other may take the node yet.
    pub fn reserved_for<'a>(&self, node: &'a Node) -> Option<&'a StackName> {
        reservation::reserved_for(node, &self.world)
    }

    /// Those that have not ended.
    pub fn runs(&self) -> impl ExactSizeIterator<Item = &Run> {
        self.runs.iter()
    }

    /// Gives `None` once the run has ended; the store has it then.
    pub fn run(&self, id: &RunId) -> Option<&Run> {
        self.runs.get(id)
    }

    /// The last run to end is still known for a moment.
    pub fn just_ended(&self, id: &RunId) -> Option<&Run> {
        self.runs.just_ended().filter(|run| run.record().id == *id)
    }

    /// Whether the operator may start a run of a stack of this name.
    pub fn may_change(&self, access: &AccessScope, name: &str) -> Result<(), Refusal> {
        self.runs.may_change(access, name, &self.world)
    }

    /// Lays out what a deployment of the plan would run, and changes nothing.
    pub fn preview(&self, request: &RunRequest, name: StackName, plan: Plan) -> Result<preview::Preview, Refusal> {
        self.runs.preview(request, name, plan, &self.world)
    }

    /// A node may fetch the blobs that its running attempts name. Gives the stacks of the attempts that name the first.
    pub fn may_fetch(&self, node: &NodeName, key: &str, digests: &[String]) -> Result<Vec<StackName>, Refusal> {
        nodes::may_fetch(node, key, digests, &self.runs, &self.world)
    }

    /// Whether [`Command::Tick`] has anything to look at.
    pub fn has_timers(&self) -> bool {
        self.runs().len() > 0
            || self.runs.just_ended().is_some()
            || !self.world.traffic.is_idle()
            || self.stacks().any(|stack| !stack.is_gone() || !stack.conditions.is_empty())
    }

    /// Whether the reply to a render is still wanted. If it is not, the render can be stopped.
    pub fn awaits(&self, ticket: &Ticket) -> bool {
        let awaited = match &ticket.owner {
            Owner::Run(id) => self.run(id).and_then(Run::awaited_ticket),
            Owner::Stack(name) => self.world.stacks.get(name).and_then(|stack| stack.pacing.awaited_ticket()),
        };
        awaited == Some(ticket)
    }

    /// The operator whose stack the render is for.
    pub fn operator_of(&self, ticket: &Ticket) -> &str {
        let stack = match &ticket.owner {
            Owner::Run(id) => self.run(id).and_then(|run| run.stack(&self.world)),
            Owner::Stack(name) => self.world.stacks.get(name),
        };
        stack.map_or("", |stack| &stack.record.reconcile.operator)
    }
}

impl World {
    fn stack(&self, name: &str) -> Result<&Stack, Refusal> {
        self.stack_in(&AccessScope::default(), name)
    }

    fn stack_in(&self, access: &AccessScope, name: &str) -> Result<&Stack, Refusal> {
        let seen = self.stacks.values().filter(|stack| access.covers(&stack.record.scope));
        let names = seen.map(|stack| &*stack.record.name);
        let unknown = || Refusal::Unknown(format!("there is no stack {name}{}", suggestion(name, names)));
        access.sees_stack(self.stacks.get(name).ok_or_else(unknown)?)
    }

    fn placement(&self, node: &str, step: &StepRef) -> Option<&Placement> {
        self.stacks.get(&step.stack)?.placements.get(node, &step.id)
    }

    /// As [`Stack::is_meant_to_run`]. It is false if the step is not on the node.
    fn is_meant_to_run(&self, node: &str, step: &StepRef) -> bool {
        let stack = self.stacks.get(&step.stack);
        stack.zip(self.placement(node, step)).is_some_and(|(stack, placement)| stack.is_meant_to_run(node, placement))
    }

    /// The steps of every stack that are on the node.
    fn steps_on<'a>(&'a self, node: &'a str) -> impl Iterator<Item = (StepRef, &'a Placement)> {
        self.stacks.iter().flat_map(move |(name, stack)| {
            stack
                .placements
                .steps_on(node)
                .map(move |(id, placement)| (StepRef { stack: name.clone(), id: id.clone() }, placement))
        })
    }

    /// The nodes that have had a later run of the stack than the controller knows.
    fn nodes_ahead<'a>(&'a self, stack: &'a Stack) -> impl Iterator<Item = &'a NodeName> {
        let has_lost_run = |runs: &BTreeMap<String, i64>| {
            runs.get(&*stack.record.name).is_some_and(|generation| *generation > stack.record.generation)
        };
        let others = self.lost_runs.iter().filter(move |(_, runs)| has_lost_run(runs)).map(|(node, _)| node);
        stack.members.ahead().map(|(node, _)| node).chain(others)
    }

    /// The node's attempts that have no result yet.
    fn open_attempts_on<'a>(&'a self, node: &'a NodeName) -> impl Iterator<Item = &'a AttemptKey> {
        let first = AttemptKey { node: node.clone(), run: [0; 6].into(), step: 0, number: 0 };
        self.open_attempts.range(first..).map(|(key, _)| key).take_while(move |key| key.node == *node)
    }

    /// Changes a stack, if it is there, and stores its record and those of its members that have changed.
    fn update_stack(&mut self, name: Option<&StackName>, update: impl FnOnce(&mut Stack)) {
        if let Some(stack) = name.and_then(|name| self.stacks.get_mut(name)) {
            update(stack);
            stack.store(&mut self.effects);
        }
    }

    /// Each stack whose current revision compiles, with its plan. A job that is running is not among them.
    fn deployed(&self) -> impl Iterator<Item = (&Stack, Plan)> {
        self.stacks
            .values()
            .filter(|stack| !stack.is_job())
            .filter_map(|stack| Some((stack, stack.plan(stack.record.current)?)))
    }

    fn drop_unused_documents(&mut self) {
        let reconcile_states = self.stacks.values().map(|stack| &stack.record.reconcile);
        let pinned = reconcile_states.flat_map(|state| state.feeds.values().chain(state.good_feeds.values()));
        self.feeds.drop_documents_but(pinned, &mut self.effects);
    }

    fn request_render(&mut self, owner: Owner, request: stoker_plan::RenderRequest) -> Ticket {
        self.last_ticket += 1;
        let ticket = Ticket { number: self.last_ticket, owner };
        self.effects.renders.push((ticket.clone(), request));
        ticket
    }

    fn emit(&mut self, kind: EventKind, about: &[(&str, &str)], message: String) {
        let about: BTreeMap<_, _> = about.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
        let scope = match (about.get("stack"), about.get("node")) {
            (Some(stack), _) => self.stacks.get(&**stack).map(|stack| stack.record.scope.clone()),
            (None, Some(node)) => self.fleet.node(node).map(|node| node.record.labels.clone()),
            (None, None) => None,
        };
        let event = Event { at: self.now.wall, kind, message, about, scope: scope.unwrap_or_default() };
        self.effects.store(Record::Event(event));
    }
}
