//! The runs that nobody asks for. From time to time each stack is held against the fleet and the feeds, and what
//! differs starts an ordinary run of its current revision. So nothing is queued, and nothing can be lost.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::healing::{Notice, Replacement};
use super::launch::{Order, Start};
use super::records::{Cause, Seats, Shift};
use super::rendering::{Owner, Ticket};
use super::seating;
use super::stack::Stack;
use super::{Node, Now, Refusal, Rehearsals, Scheduler, World};
use crate::names::{NodeName, RunId, StackName};
use crate::plan::{GroupRule, Plan, RenderContext, RenderReply, RenderRequest};
use crate::problem::Problem;

/// The first at least, and the second for each node, since a review looks at every node.
const BETWEEN_REVIEWS: (Duration, Duration) = (Duration::from_millis(500), Duration::from_micros(500));

/// If a review is later than this, the controller was as good as down.
const LOOKED_AWAY: Duration = Duration::from_secs(10);

/// Newcomers are gathered until none has come for the first, or for the second at most.
const GATHERING: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(15));

/// The pause after an unasked run doubles from the first to the second, and starts over after the third without one.
const PAUSES: (Duration, Duration, Duration) =
    (Duration::from_secs(5), Duration::from_secs(300), Duration::from_secs(900));

/// How long a run that cannot be laid out, or the newcomer that was the cause, is left alone.
const AFTER_REFUSAL: Duration = Duration::from_secs(60);

/// When a stack's unasked runs may start. Every time is on the steady clock, and none is stored.
#[derive(Default)]
pub(super) struct Pacing {
    /// For every run: an operator is waiting for a turn.
    pub yields_until: Duration,
    /// For a run that only does again what an earlier one did.
    quiet_until: Duration,
    quiet_since: Duration,
    repeats: u32,
    /// When the first newcomer and the latest were seen, and how many there are.
    gathering: Option<(Duration, Duration, usize)>,
    /// While the one that cannot be laid out is looked for, so many newcomers are taken at once.
    admitted: Option<usize>,
    unfit: BTreeMap<NodeName, Duration>,
    /// Those that have been unfit. A group that has only these still needs a spare, though they are tried again.
    pub doubtful: BTreeSet<NodeName>,
    /// By what the run was for.
    refused: BTreeMap<String, Duration>,
    last_refusal: String,
    /// The run that starts once a worker has rehearsed it.
    rehearsing: Option<(Ticket, Arc<RenderContext>, Wish)>,
}

impl Pacing {
    pub fn awaited_ticket(&self) -> Option<&Ticket> {
        self.rehearsing.as_ref().map(|(ticket, ..)| ticket)
    }

    /// For when another run has started meanwhile.
    pub fn forget_rehearsal(&mut self) {
        self.rehearsing = None;
    }

    /// So that something that keeps failing, or keeps undoing a repair, is not fought without rest.
    pub fn back_off(&mut self, now: Now) {
        let (first, longest, forget) = PAUSES;
        self.repeats = if now.steady > self.quiet_until + forget { 0 } else { self.repeats };
        self.quiet_until = now.steady + first.saturating_mul(2_u32.saturating_pow(self.repeats)).min(longest);
        (self.quiet_since, self.repeats) = (now.steady, self.repeats + 1);
    }

    fn has_gathered(&mut self, newcomers: usize, now: Duration) -> bool {
        let (first, latest, known) = self.gathering.filter(|_| newcomers > 0).unwrap_or((now, now, newcomers));
        let latest = if newcomers > known { now } else { latest };
        self.gathering = (newcomers > 0).then_some((first, latest, newcomers));
        newcomers == 0 || now >= (latest + GATHERING.0).min(first + GATHERING.1)
    }
}

/// A run that is due.
#[derive(Clone)]
pub(super) struct Wish {
    pub cause: Cause,
    pub what: String,
    pub seats: Seats,
    pub shift: Shift,
}

impl Stack {
    /// Whether anything is done unasked.
    pub fn is_paused(&self) -> bool {
        !self.record.steady || !self.record.ahead.is_empty()
    }

    fn may_run_unasked(&self, now: Now) -> bool {
        !self.is_paused() && self.pacing.yields_until <= now.steady
    }

    /// Whether an unasked run may give the node a seat that it does not have.
    pub(super) fn welcomes(&self, rule: &GroupRule, node: &Node) -> bool {
        let (standing, name) = (&self.record.standing, &node.record.name);
        node.offline_since.is_none()
            && standing.admits(rule, name, &standing.dismissed)
            && !standing.condemned.contains(name)
            && !self.pacing.unfit.contains_key(name)
    }

    /// The seats that the fleet calls for, before any `grow`. Only the newcomers that `may_come` are thought of.
    pub(super) fn wanted_seats(
        &self,
        plan: &Plan,
        world: &World,
        may_come: impl Fn(&NodeName) -> bool,
    ) -> seating::Seating {
        let (seats, standing) = (&self.record.seats, &self.record.standing);
        seating::seat(&plan.groups, seats, world, |rule, node| {
            let name = &node.record.name;
            match seats.get(&rule.name).is_some_and(|seats| seats.contains_key(name)) {
                true => standing.admits(rule, name, &standing.dismissed),
                false => self.welcomes(rule, node) && may_come(name),
            }
        })
    }

    fn wish(&self, cause: Cause, what: String) -> Wish {
        let standing = &self.record.standing;
        let shift = Shift { dismissed: standing.dismissed.clone(), feeds: standing.feeds.clone(), ..Shift::default() };
        Wish { cause, what, seats: self.record.seats.clone(), shift }
    }

    fn wish_to_replace(&self, rule: &GroupRule, Replacement { member, spare, reason }: Replacement) -> Wish {
        let mut wish = self.wish(Cause::Replace, format!("{spare} replaces {member}: {reason}"));
        for (group, seats) in &mut wish.seats {
            let index = seats.remove(&member).filter(|_| *group == rule.name);
            seats.extend(index.map(|index| (spare.clone(), index)));
        }
        wish.shift.replacement = Some((member, spare));
        wish
    }

    pub(super) fn wish_to_scale(&self, plan: &Plan, world: &World, notices: &mut Vec<Notice>) -> Option<Wish> {
        let (current, mut wanted) = (&self.record.seats, self.wanted_seats(plan, world, |_| true));
        for (rule, lacking) in plan.groups.iter().zip(&wanted.lacking).filter(|(rule, _)| rule.count.is_some()) {
            let seated = wanted.seats.get(&rule.name).into_iter().flat_map(BTreeMap::keys);
            let lacking = lacking + seated.filter(|node| self.pacing.doubtful.contains(*node)).count();
            let message = || format!("the group {} lacks {lacking} of its nodes", rule.name);
            notices.extend((lacking > 0).then(|| Notice::needs_spare(rule, None, message())));
        }
        if let Some(count) = self.pacing.admitted {
            let first: BTreeSet<_> =
                seating::beyond(&wanted.seats, current).map(|(_, node)| node.clone()).take(count).collect();
            wanted = self.wanted_seats(plan, world, |node| first.contains(node));
        }
        let mut seats = wanted.seats;
        let partial = seating::pace(&plan.groups, &self.record.standing, &mut seats, &world.fleet);
        // A quorum does not change while a member that stays could not be told.
        for (group, present) in
            plan.groups.iter().filter(|rule| rule.grow.is_some()).filter_map(|rule| current.get_key_value(&rule.name))
        {
            let stays = |node: &&NodeName| seats.get(group).is_some_and(|seats| seats.contains_key(*node));
            if present.keys().filter(stays).any(|node| !world.fleet.is_online(node)) {
                seats.insert(group.clone(), present.clone());
            }
        }
        let joins = seating::beyond(&seats, current).map(|(group, node)| format!("{node} joins {group}"));
        let mut moves: Vec<_> = joins
            .chain(seating::beyond(current, &seats).map(|(group, node)| format!("{node} leaves {group}")))
            .collect();
        let more = moves.drain(moves.len().min(5)..).count();
        moves.extend((more > 0).then(|| format!("and {more} more")));
        let what: Vec<_> = self.record.standing.stale.iter().cloned().chain(moves).collect();
        let wish = self.wish(Cause::Scale, what.join(", "));
        (!what.is_empty()).then_some(Wish { seats, shift: Shift { partial, ..wish.shift }, ..wish })
    }

    fn wish_to_read_feeds(&self, world: &World) -> Option<Wish> {
        let (mut wish, mut news) = (self.wish(Cause::Feed, String::new()), Vec::new());
        for (name, pinned) in &mut wish.shift.feeds {
            if let Some(feed) = world.feeds.get(name)
                && let Some((latest, _)) = feed.good.as_ref().filter(|(latest, _)| latest != pinned)
            {
                pinned.clone_from(latest);
                wish.shift.spread = wish.shift.spread.max(feed.max_random_wait);
                news.push(format!("the feed {name} changed to {}", &latest[..8]));
            }
        }
        (!news.is_empty()).then(|| Wish { what: news.join(", "), ..wish })
    }

    fn wish_to_repeat(&self, plan: &Plan, world: &World) -> Option<Wish> {
        let drifted = self.drift.iter().filter(|(node, _)| plan.repairs_drift && world.fleet.is_online(node));
        let mut drift = drifted
            .filter(|(node, _)| self.is_member(node))
            .flat_map(|(node, drift)| drift.iter().map(move |(_, what)| (node, what)));
        let runs_on = |node: &&NodeName| {
            let mut placements = self.placements.get(*node).into_iter().flat_map(BTreeMap::values);
            world.fleet.is_online(node) && placements.any(|placement| !placement.stopped)
        };
        let replaced = self.record.standing.retired.iter().find(runs_on);
        let is_urgent = replaced
            .and_then(|node| world.fleet.node(node))
            .is_some_and(|node| node.online_since > self.pacing.quiet_since);
        match replaced.or_else(|| self.record.behind.iter().find(|node| world.fleet.is_online(node))) {
            _ if world.now.steady < self.pacing.quiet_until && !is_urgent => None,
            _ if self.record.standing.unfinished => {
                let mut wish = self.wish(Cause::CatchUp, format!("another try after the run {}", self.record.last_run));
                wish.shift.spread = self.record.standing.spread;
                Some(wish)
            }
            Some(node) => Some(self.wish(Cause::CatchUp, format!("{node} returned"))),
            None => drift.next().map(|(node, what)| self.wish(Cause::Repair, format!("on {node}, {what}"))),
        }
    }

    /// The runs that are due, the most urgent first.
    fn wishes(&self, plan: &Plan, world: &World, notices: &mut Vec<Notice>) -> Vec<Wish> {
        let mut wishes = Vec::new();
        for rule in &plan.groups {
            let replacement = self.replacement(rule, plan, world, notices);
            wishes.extend(replacement.map(|replacement| self.wish_to_replace(rule, replacement)));
        }
        wishes.extend(
            [
                self.wish_to_scale(plan, world, notices),
                self.wish_to_read_feeds(world),
                self.wish_to_repeat(plan, world),
            ]
            .into_iter()
            .flatten(),
        );
        wishes
    }
}

impl Scheduler {
    pub(super) fn review(&mut self) {
        let now = self.world.now;
        let pause = BETWEEN_REVIEWS.0.max(BETWEEN_REVIEWS.1 * self.world.fleet.nodes().len() as u32);
        let Some(late) = now.steady.checked_sub(self.reviewed + pause) else { return };
        self.reviewed = now.steady;
        for name in self.world.stacks.keys().cloned().collect::<Vec<_>>() {
            let running =
                self.world.stacks.get(&name).is_some_and(|stack| self.runs.contains_key(&stack.record.last_run));
            self.world.update_health(&name, running);
            let Some(stack) = self.world.stacks.get_mut(&name) else { continue };
            let Some(plan) = stack.plan(stack.record.current) else { continue };
            stack.hold_timers(&plan, |node| late > LOOKED_AWAY || self.world.disrupted.contains_key(node), now);
            stack.pacing.unfit.retain(|_, until| *until > now.steady);
            stack.pacing.refused.retain(|_, until| *until > now.steady);
            if !running && stack.may_run_unasked(now) && stack.pacing.rehearsing.is_none() {
                self.grant_a_wish(&name, &plan);
            }
        }
    }

    fn grant_a_wish(&mut self, name: &StackName, plan: &Plan) {
        let (Some(stack), mut notices) = (self.world.stacks.get(name), Vec::new()) else { return };
        let (mut wishes, now) = (stack.wishes(plan, &self.world, &mut notices), self.world.now.steady);
        // Just after a start, neither the members' failures nor the spares are known.
        if self.world.fleet.has_had_time_to_dial(self.world.now) {
            self.post(name, notices);
        }
        let Some(stack) = self.world.stacks.get_mut(name) else { return };
        let scaling = wishes.iter().find(|wish| wish.cause == Cause::Scale);
        let newcomers = scaling.map_or(0, |wish| seating::beyond(&wish.seats, &stack.record.seats).count());
        let gathered = stack.pacing.has_gathered(newcomers, now);
        wishes
            .retain(|wish| (gathered || wish.cause != Cause::Scale) && !stack.pacing.refused.contains_key(&wish.what));
        if let Some(wish) = wishes.into_iter().next() {
            self.grant(name, wish, Start::Rehearsed, Rehearsals::default());
        }
    }

    /// Starts the run that has been rehearsed, if it is still due.
    pub(super) fn wish_rehearsed(&mut self, name: &StackName, reply: Result<RenderReply, Problem>) {
        let rehearsing = self.world.stacks.get_mut(name).and_then(|stack| stack.pacing.rehearsing.take());
        let (Some((_, context, wish)), Some(stack)) = (rehearsing, self.world.stacks.get(name)) else { return };
        let Some(plan) = stack.plan(stack.record.current) else { return };
        // Further nodes may have come meanwhile. But a member that is to stay after all must not lose its steps.
        let leavers = BTreeSet::from_iter(seating::beyond(&stack.record.seats, &wish.seats));
        let is_same = |due: &Wish| {
            due.cause == wish.cause
                && due.shift.replacement == wish.shift.replacement
                && seating::beyond(&due.seats, &wish.seats).all(|seat| !leavers.contains(&seat))
        };
        if stack.may_run_unasked(self.world.now)
            && stack.wishes(&plan, &self.world, &mut Vec::new()).iter().any(is_same)
        {
            let mut rehearsals = Rehearsals::default();
            rehearsals.add(context, reply);
            self.grant(name, wish, Start::Rehearsed, rehearsals);
        }
    }

    /// Gives the run's id, if it has started.
    pub(super) fn grant(
        &mut self,
        name: &StackName,
        wish: Wish,
        start: Start,
        rehearsals: Rehearsals,
    ) -> Option<RunId> {
        let is_rehearsed = rehearsals.latest().is_some();
        let record = &self.world.stacks.get(name)?.record;
        let newcomers: BTreeSet<_> =
            seating::beyond(&wish.seats, &record.seats).map(|(_, node)| node.clone()).collect();
        let (order, revision, what) =
            (self.world.order_after(&record.last_run, wish.what.clone()), record.current, wish.what.clone());
        let (id, until) = (order.id.clone(), self.world.now.steady + AFTER_REFUSAL);
        let refusal = match self.launch_again(Order { rehearsals, ..order }, name, revision, wish.clone(), start) {
            // The members have changed meanwhile, so the next review starts from the fleet as it is then.
            Err(Refusal::Unrehearsed(_)) if is_rehearsed => return None,
            Err(Refusal::Unrehearsed(context)) => {
                let request = RenderRequest::rehearsal(context.clone());
                let ticket = self.world.request_render(Owner::Stack(name.clone()), request);
                self.world.stacks.get_mut(name)?.pacing.rehearsing = Some((ticket, context, wish));
                return None;
            }
            launched => launched.err(),
        };
        let pacing = &mut self.world.stacks.get_mut(name)?.pacing;
        pacing.admitted = Some(newcomers.len() / 2).filter(|half| *half > 0 && refusal.is_some());
        pacing.gathering.take_if(|_| refusal.is_none());
        let Some(refusal) = refusal else { return Some(id) };
        if pacing.admitted.is_none() {
            pacing.doubtful.extend(newcomers.iter().cloned());
            pacing.unfit.extend(newcomers.into_iter().map(|node| (node, until)));
            pacing.refused.insert(what.clone(), until);
            let message = format!("{name}: no run can start for this: {what}; {refusal}");
            if std::mem::replace(&mut pacing.last_refusal, message.clone()) != message {
                self.world.emit("run.refused", &[("stack", name)], message);
            }
        }
        None
    }

    fn post(&mut self, name: &StackName, notices: Vec<Notice>) {
        let Some(known) = self.world.stacks.get(name).map(|stack| stack.record.standing.notices.clone()) else {
            return;
        };
        let messages: BTreeSet<_> = notices.iter().map(|notice| notice.message.clone()).collect();
        if messages != known {
            self.world.update_stack(Some(name), |stack| stack.record.standing.notices = messages);
        }
        for Notice { kind, about, message } in notices.into_iter().filter(|notice| !known.contains(&notice.message)) {
            let about: Vec<_> =
                about.iter().map(|(key, value)| (*key, value.as_str())).chain([("stack", &**name)]).collect();
            self.world.emit(kind, &about, format!("{name}: {message}"));
        }
    }
}
