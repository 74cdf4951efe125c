//! A plan laid over its nodes: which tasks there are, and the job of each. A run and a preview share it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use stoker_proto::{Job, Nothing, Shell, job};

use super::World;
use super::claims::{Claim, Owner, Register};
use super::records::{Placement, Removal};
use super::stack::Stack;
use crate::feed::Documents;
use crate::names::{NodeName, StackName};
use crate::plan::{Member, Members, OutputPlan, Outputs, Pause, Plan, Render, Rollout, Secret, StackOutput};
use crate::problem::Problem;

pub struct Layout {
    stack: Option<StackName>,
    incarnation: String,
    /// The plan's steps, and then the removals.
    pub stages: Vec<Stage>,
    /// Each node's tasks, in order.
    pub lanes: BTreeMap<NodeName, Vec<TaskId>>,
    render: Box<dyn Render>,
}

pub struct Stage {
    pub title: String,
    /// What the nodes call the step.
    pub id: String,
    pub is_removal: bool,
    /// It is a removal that only stops the step's services.
    pub only_stops: bool,
    /// One of its groups has `grow`.
    pub is_quorum: bool,
    /// None of its groups has a `count` or `grow`, so no member is one that the others cannot do without.
    pub is_elastic: bool,
    pub reads_feeds: bool,
    pub waits_for: Vec<usize>,
    pub outputs: Vec<OutputPlan>,
    pub rollout: Rollout,
    pub seats: Vec<Seat>,
}

pub struct Seat {
    pub node: NodeName,
    /// `None` in a removal.
    member: Option<Arc<Member>>,
    /// As far as they are known without outputs, until the task has been rendered.
    claims: Vec<Claim>,
    /// The claims may still change.
    provisional: bool,
    /// The step's condition is false here.
    pub absent: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TaskId {
    pub step: usize,
    pub seat: usize,
}

/// What a run does about a step on a node that is no longer to have it.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub enum Fate {
    Stop,
    Remove,
}

/// A task, rendered.
pub struct Work {
    pub job: Job,
    pub retries: u32,
    pub expendable: bool,
    pub claims: Vec<Claim>,
    /// What goes to later steps, by their position.
    pub handed_over: Vec<(usize, Claim)>,
    pub secrets: Vec<Secret>,
}

impl Layout {
    /// Renders every task as far as it can be without outputs, so that a mistake shows before any node is touched.
    pub fn new(
        stack: Option<(StackName, String)>,
        plan: &Plan,
        ids: &[String],
        members: &Members,
        feeds: &Documents,
    ) -> Result<Self, Problem> {
        let render = plan.recipe.clone().bind(members, ids, feeds);
        let (mut stages, mut shared) = (Vec::new(), HashMap::new());
        for (position, (step, id)) in plan.steps.iter().zip(ids).enumerate() {
            let seat = |member: &Member| {
                let on_node = |problem: Problem| {
                    problem.at.problem(format!("{} (for the node {})", problem.message, member.name))
                };
                let rendered = render.step(position, member).map_err(on_node)?;
                let (claims, absent) = (Claim::of(rendered.work.as_ref()), rendered.work.is_none());
                Ok(Seat {
                    node: member.name.clone(),
                    member: Some(
                        shared
                            .entry((member.name.clone(), member.index))
                            .or_insert_with(|| Arc::new(member.clone()))
                            .clone(),
                    ),
                    claims,
                    provisional: rendered.uncertain,
                    absent,
                })
            };
            let rules = || step.groups.iter().map(|group| &plan.groups[*group]);
            stages.push(Stage {
                only_stops: false,
                is_quorum: rules().any(|rule| rule.grow.is_some()),
                is_elastic: rules().all(|rule| rule.grow.is_none() && rule.count.is_none()),
                reads_feeds: step.reads_feeds,
                title: step.name.to_string(),
                id: id.clone(),
                is_removal: false,
                waits_for: step.waits_for.clone(),
                outputs: step.outputs.clone(),
                rollout: step.rollout,
                seats: step.nodes(members).into_iter().map(seat).collect::<Result<_, Problem>>()?,
            });
        }
        render.outputs()?;
        let (stack, incarnation) = stack.unzip();
        let mut layout = Self {
            stack,
            incarnation: incarnation.unwrap_or_default(),
            stages: Vec::new(),
            lanes: BTreeMap::new(),
            render,
        };
        stages.into_iter().for_each(|stage| layout.push(stage));
        Ok(layout)
    }

    fn push(&mut self, stage: Stage) {
        for (seat, Seat { node, .. }) in stage.seats.iter().enumerate() {
            self.lanes.entry(node.clone()).or_default().push(TaskId { step: self.stages.len(), seat });
        }
        self.stages.push(stage);
    }

    /// The steps that leave nodes, last first: the placements that have no task, each by its `fate`.
    pub fn removals(&self, stack: &Stack, fate: impl Fn(&NodeName, &Placement) -> Option<Fate>) -> Vec<Removal> {
        let seats: HashMap<_, _> = self
            .stages
            .iter()
            .flat_map(|stage| stage.seats.iter().map(move |seat| ((&seat.node, &stage.id), seat)))
            .collect();
        let mut removals: BTreeMap<(Fate, &String), (usize, Removal)> = BTreeMap::new();
        for (node, placements) in &stack.placements {
            // A step whose condition has turned false is removed in its own turn, unless it has an `undo`. No rollback
            // can take that back, so it waits until all else has succeeded.
            let goes = |id, placement: &Placement| {
                seats.get(&(node, id)).is_none_or(|seat| seat.absent && !placement.undo.is_empty())
            };
            for (id, placement) in placements.iter().filter(|(id, placement)| goes(*id, placement)) {
                let Some(fate) = fate(node, placement) else { continue };
                let (name, only_stops) = (placement.name.clone(), fate == Fate::Stop);
                let first = (placement.position, Removal { id: id.clone(), name, nodes: Vec::new(), only_stops });
                removals.entry((fate, id)).or_insert(first).1.nodes.push(node.clone());
            }
        }
        let mut removals: Vec<_> = removals.into_values().collect();
        removals.sort_by_key(|(position, removal)| (!removal.only_stops, std::cmp::Reverse(*position)));
        removals.into_iter().map(|(_, removal)| removal).collect()
    }

    /// Nothing is removed until all that stays is up, and then one step at a time across the fleet. But a quorum's
    /// replaced member is stopped at once, since its spare has the same index.
    pub fn with_removals(mut self, removals: &[Removal]) -> Self {
        let (steps, is_quorum) =
            (self.stages.len(), |id: &String| self.stages.iter().any(|stage| stage.is_quorum && stage.id == *id));
        let stops_at_once = removals.iter().any(|removal| removal.only_stops && is_quorum(&removal.id));
        for (number, removal) in removals.iter().enumerate() {
            let seat = |node: &NodeName| Seat {
                node: node.clone(),
                member: None,
                claims: Vec::new(),
                provisional: false,
                absent: false,
            };
            self.push(Stage {
                title: format!("{} {}", if removal.only_stops { "stop" } else { "remove" }, removal.name),
                only_stops: removal.only_stops,
                is_quorum: false,
                is_elastic: false,
                reads_feeds: false,
                id: removal.id.clone(),
                is_removal: true,
                waits_for: (0..steps)
                    .filter(|_| !(removal.only_stops && stops_at_once))
                    .chain(number.checked_sub(1).map(|before| steps + before))
                    .collect(),
                outputs: Vec::new(),
                rollout: Rollout::default(),
                seats: removal.nodes.iter().map(seat).collect(),
            });
        }
        self
    }

    /// That of a run whose groups are not full.
    pub fn empty() -> Self {
        let render = Plan::empty().recipe.bind(&Vec::new(), &[], &Documents::new());
        Self { stack: None, incarnation: String::new(), stages: Vec::new(), lanes: BTreeMap::new(), render }
    }

    pub fn seat(&self, id: TaskId) -> &Seat {
        &self.stages[id.step].seats[id.seat]
    }

    /// Refuses a path or a unit that has two owners on a node.
    pub(super) fn check_claims(&self, world: &World) -> Result<(), String> {
        self.lanes.keys().try_for_each(|node| self.check_claims_on(node, world))
    }

    fn check_claims_on(&self, node: &NodeName, world: &World) -> Result<(), String> {
        let Some(name) = &self.stack else { return Ok(()) };
        let mut register = Register::default();
        for (stack, other) in world.stacks.iter().filter(|(other, _)| *other != name) {
            let placed = other
                .placements
                .get(node)
                .into_iter()
                .flat_map(BTreeMap::values)
                .map(|placement| (&placement.name, &placement.claims));
            let intended = other.intents.get(node).into_iter().flatten().map(|(step, claims)| (step, claims));
            placed.chain(intended).for_each(|(step, claims)| register.grant(Owner { stack, step }, claims));
        }
        let mut certain = self.lanes.get(node).into_iter().flatten().filter(|id| !self.seat(**id).provisional);
        certain.try_for_each(|id| {
            register.apply(Owner { stack: name, step: &self.stages[id.step].title }, &self.seat(*id).claims, node)
        })
    }

    /// Takes in a rendered task's claims. Those that waited for outputs are checked now.
    pub(super) fn settle_claims(&mut self, id: TaskId, work: Option<&Work>, world: &World) -> Result<(), String> {
        let (seat, claims) = (&mut self.stages[id.step].seats[id.seat], work.map_or(&[][..], |work| &work.claims));
        seat.absent =
            seat.member.is_some() && !work.is_some_and(|work| !matches!(work.job.work, Some(job::Work::Remove(_))));
        if !seat.provisional && seat.claims == claims {
            return Ok(());
        }
        (seat.claims, seat.provisional) = (claims.into(), false);
        self.check_claims_on(&self.seat(id).node, world)
    }

    /// By node and step, what is going to be claimed.
    pub(super) fn intents(&self) -> BTreeMap<NodeName, Vec<(String, Vec<Claim>)>> {
        let intent = |id: &TaskId| {
            Some(self.seat(*id))
                .filter(|seat| !seat.provisional && !seat.claims.is_empty())
                .map(|seat| (self.stages[id.step].title.clone(), seat.claims.clone()))
        };
        self.lanes.iter().map(|(node, lane)| (node.clone(), lane.iter().filter_map(intent).collect())).collect()
    }

    /// Hands a step's results to the templates: for each seat, its outputs if the task succeeded.
    pub fn learn<'a>(&mut self, step: usize, results: impl Iterator<Item = Option<&'a Outputs>>) {
        let stage = &self.stages[step];
        if !stage.is_removal {
            let results = stage
                .seats
                .iter()
                .zip(results)
                .filter_map(|(seat, outputs)| Some((seat.member.as_deref()?, outputs.filter(|_| !seat.absent))));
            self.render.learn(step, &results.collect::<Vec<_>>());
        }
    }

    pub fn pause(&self, step: usize) -> Result<Pause, Problem> {
        self.render.pause(step)
    }

    pub fn outputs(&self) -> Result<Vec<StackOutput>, Problem> {
        self.render.outputs()
    }

    /// Renders a task. `placement` is what the node has of the step. Gives `None` if there is nothing to do.
    pub fn work(&self, id: TaskId, placement: Option<&Placement>) -> Result<Option<Work>, String> {
        let rendered = self.seat(id).member.as_ref().map(|member| self.render.step(id.step, member)).transpose();
        let rendered = rendered.map_err(|problem| problem.to_string())?.unwrap_or_default();
        if rendered.incomplete {
            return Err("the step reads a step that it did not wait for".into());
        }
        let job = match (rendered.work, placement) {
            (None, None) => return Ok(None),
            (None, Some(_)) if self.later(id).any(|later| self.stages[later.step].id == self.stages[id.step].id) => {
                return Ok(None);
            }
            (None, Some(placement)) if self.stages[id.step].only_stops => {
                Job { work: Some(job::Work::Retire(Nothing {})), timeout_ms: placement.timeout_ms, ..Job::default() }
            }
            (None, Some(placement)) => Job {
                work: Some(job::Work::Remove(Shell {
                    env: placement.env.clone(),
                    user: placement.user.clone(),
                    lingers: placement.lingers,
                })),
                timeout_ms: placement.timeout_ms,
                undo: placement.undo.clone(),
                drain: placement.drain.clone(),
                ..Job::default()
            },
            (work, _) => Job {
                work,
                timeout_ms: rendered.timeout.as_millis() as u64,
                settle_ms: rendered.settle.as_millis() as u64,
                confirm_ms: rendered.confirm.as_millis() as u64,
                reboot: rendered.reboot,
                undo: rendered.undo,
                drain: rendered.drain,
                ..Job::default()
            },
        };
        let claims = Claim::of(job.work.as_ref());
        let handed_over =
            placement.map(|placement| self.handed_over(id, &placement.claims, &claims)).unwrap_or_default();
        let job = Job {
            stack: self.stack.as_ref().map(ToString::to_string).unwrap_or_default(),
            step: self.stages[id.step].id.clone(),
            incarnation: self.incarnation.clone(),
            handovers: handed_over.iter().map(|(to, claim)| claim.handover(&self.stages[*to].id)).collect(),
            ..job
        };
        Ok(Some(Work {
            job,
            retries: rendered.retries,
            expendable: rendered.expendable,
            claims,
            handed_over,
            secrets: rendered.secrets,
        }))
    }

    /// The tasks that follow one on its node.
    fn later(&self, id: TaskId) -> impl Iterator<Item = TaskId> {
        self.lanes.get(&self.seat(id).node).into_iter().flatten().copied().filter(move |later| later.step > id.step)
    }

    /// What a step had, no longer has, and a later step on the node will. Removing that in between would be an outage.
    fn handed_over(&self, id: TaskId, had: &[Claim], has: &[Claim]) -> Vec<(usize, Claim)> {
        let mut leaving: HashMap<_, _> = had.iter().map(|claim| (claim.place(), claim)).collect();
        for claim in has {
            leaving.remove(&claim.place());
        }
        if leaving.is_empty() {
            return Vec::new();
        }
        let claimed =
            self.later(id).flat_map(|later| self.seat(later).claims.iter().map(move |claim| (later.step, claim)));
        claimed.filter_map(|(step, claim)| Some((step, leaving.remove(&claim.place())?.clone()))).collect()
    }
}
