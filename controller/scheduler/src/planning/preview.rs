//! What a deployment would change. It goes through the steps one at a time, asks each node, and starts nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use stoker_model::job::{Job, Work};
use stoker_model::names::{NodeName, RunId};
use stoker_model::problem::Problem;
use stoker_model::protocol::{Change, Finding, Health, Outputs, PreviewId};
use stoker_model::step::{Claim, Step};
use stoker_plan::{Plan, RenderReply, RenderRequest, RenderTarget, Rendered, SecretValues, not_known_yet};
use stoker_redaction::{Secret, SecretSet, Secrets};

use super::arrange::{Arrangement, Readiness};
use super::layout::{Layout, RunStep, TaskId, secret_values};
use super::once_per::{self, Need};
use crate::bounded;
use crate::fleet::Fleet;
use crate::placement::Placements;
use crate::records::RunRecord;
use crate::stack::Stack;

pub struct Preview {
    id: RunId,
    plan: Plan,
    layout: Layout,
    placements: Placements,
    /// What the nodes have reported, for a step whose health a node does not tell in time.
    troubles: foldhash::HashMap<NodeName, Vec<(String, String)>>,
    /// The next step to ask about.
    step: usize,
    allow_removal: bool,
    /// For the first few of that step's nodes, as they are rendered.
    rendered: Vec<Result<Arc<Rendered>, Problem>>,
    /// For each of them, once the nodes have been asked.
    pending: Vec<Pending>,
    /// The steps with outputs that only a run would produce.
    unproduced: BTreeSet<usize>,
    /// By step, whether its `once_per` script would run.
    once_per: BTreeMap<usize, Need>,
    drained: BTreeSet<NodeName>,
    /// Nodes that have failed to answer. Their later steps cannot be told either.
    lost: BTreeSet<NodeName>,
    pub entries: Vec<Entry>,
    /// What the groups lack.
    pub waits: Vec<String>,
    /// Why a deployment would be refused.
    pub warning: Option<String>,
    /// What the new revision has, and the stack may not know yet.
    secrets: Secrets,
    secret_outputs: Vec<Secret>,
    /// The files in which the stack has only a block, so that others have written the rest.
    pub shared_files: BTreeSet<String>,
}

enum Pending {
    Nothing,
    /// With whether the job would run an `undo` script.
    Asked(bool),
    Unrenderable(String),
    /// The controller knows the answer.
    Answered(Box<Finding>),
    Drained,
}

pub struct Entry {
    pub step: String,
    pub node: NodeName,
    pub outlook: Outlook,
}

/// A step as a revision has it for one node.
pub struct Declaration {
    pub step: String,
    pub node: NodeName,
    /// The value of its `once_per`.
    pub once_per: Option<String>,
    /// `None` if it cannot be rendered.
    pub rendered: Option<Arc<Rendered>>,
}

pub enum Outlook {
    Unchanged,
    /// Nothing would change, and the step is not healthy. With the reason.
    Unhealthy(String),
    Change(Vec<Change>),
    /// With the reason, and the changes as far as they can be told.
    Uncertain(String, Vec<Change>),
    /// The node is offline, or did not answer. With what is known all the same.
    Unknown(Vec<Change>),
    /// The node would get the step when it is resumed.
    Drained,
}

impl Outlook {
    pub fn changes(&self) -> &[Change] {
        match self {
            Self::Unchanged | Self::Unhealthy(_) | Self::Drained => &[],
            Self::Change(changes) | Self::Uncertain(_, changes) | Self::Unknown(changes) => changes,
        }
    }
}

impl Preview {
    pub(crate) fn new(
        record: &RunRecord,
        plan: Plan,
        Arrangement { readiness, objection }: Arrangement,
        stack: &Stack,
        fleet: &Fleet,
    ) -> Self {
        let (layout, waits) = match readiness {
            Readiness::LaidOut(layout) => (*layout, Vec::new()),
            Readiness::WaitsForNodes(shortfall) => (Layout::empty(), shortfall.lines),
        };
        let needs = layout.steps.iter().map(|run_step| once_per::need(run_step, record, stack));
        Self {
            id: record.id.clone(),
            once_per: needs.enumerate().filter_map(|(step, need)| Some((step, need?))).collect(),
            drained: fleet.drained().clone(),
            secrets: Secrets { sets: Vec::from_iter(layout.secrets.clone()), public_names: Vec::new() },
            secret_outputs: Vec::new(),
            shared_files: BTreeSet::new(),
            plan,
            layout,
            placements: stack.placements.clone(),
            troubles: stack.troubles.clone(),
            step: 0,
            allow_removal: record.allow_removal,
            rendered: Vec::new(),
            pending: Vec::new(),
            unproduced: BTreeSet::new(),
            lost: BTreeSet::new(),
            entries: Vec::new(),
            waits,
            warning: objection.map(|refusal| refusal.to_string()),
        }
    }

    /// What must be rendered before [`Self::questions`], if anything. [`Self::take_rendered`] must follow.
    pub fn render_request(&mut self) -> Option<RenderRequest> {
        let targets = &self.layout.steps.get(self.step)?.targets;
        self.rendered.extend(targets[self.rendered.len()..].iter().map_while(|target| target.rendered.clone()).map(Ok));
        let nodes = Vec::from_iter(self.rendered.len()..targets.len());
        (!nodes.is_empty()).then(|| self.layout.request(RenderTarget::Tasks { step: self.step, nodes }))
    }

    pub fn take_rendered(&mut self, reply: Result<RenderReply, Problem>) {
        let problem = match reply {
            Ok(RenderReply::Tasks(tasks)) => return self.rendered.extend(tasks.iter().cloned()),
            Ok(_) => stoker_model::problem::Location::default().problem("the reply has no tasks"),
            Err(problem) => problem,
        };
        self.rendered.resize(self.layout.steps[self.step].targets.len(), Err(problem));
    }

    /// What to ask the nodes about the next step; `None` after the last. [`Self::take_answers`] must follow.
    pub fn questions(&mut self) -> Option<Vec<(NodeName, PreviewId, Job)>> {
        let step = self.step;
        let mut questions = Vec::new();
        let run_step = self.layout.steps.get(step)?;
        self.pending.clear();
        let mut names = BTreeSet::from([run_step.title.clone()]);
        let mut once_per = self.once_per.get(&step).cloned();
        for (position, (target, rendered)) in run_step.targets.iter().zip(self.rendered.drain(..)).enumerate() {
            let placement = self.placements.get(&target.node, &run_step.id);
            let rendered = rendered.map_err(|problem| problem.to_string());
            let id = TaskId { step, target: position };
            self.pending.push(match rendered.and_then(|rendered| self.layout.assignment(id, &rendered, placement)) {
                Ok(None) => Pending::Nothing,
                Ok(Some(_)) if once_per.is_some() => answer_once_per(&mut once_per, run_step),
                Ok(Some(_)) if self.drained.contains(&target.node) => Pending::Drained,
                Ok(Some(work)) => {
                    // The rehearsal has given those of the tasks that it could render.
                    if target.rendered.is_none() {
                        self.secrets.sets.extend(work.secrets);
                    }
                    let claims = work.claims.iter().chain(placement.iter().flat_map(|placement| &placement.claims));
                    for claim in claims {
                        names.insert(claim.place().0.to_owned());
                        if let Claim::Block { path, .. } | Claim::Line { path, .. } = claim {
                            self.shared_files.insert(path.clone());
                        }
                    }
                    names.extend(work.job.work.step().into_iter().flat_map(Step::public_names).map(String::from));
                    let undoes = matches!(work.job.work, Work::Remove(_)) && !work.job.undo.is_empty();
                    let job = Job { allow_removal: self.allow_removal, ..work.job };
                    if !self.lost.contains(&target.node) {
                        questions.push((
                            target.node.clone(),
                            PreviewId { plan: self.id.clone(), step: step as u32 },
                            job,
                        ));
                    }
                    Pending::Asked(undoes)
                }
                Err(message) => Pending::Unrenderable(message),
            });
        }
        self.secrets.public_names.extend(names);
        Some(questions)
    }

    /// What the next step declares on each of its nodes; `None` after the last. It takes the place of [`Self::questions`]
    /// and [`Self::take_answers`], and later steps read the outputs that the nodes last gave.
    pub fn declarations(&mut self) -> Option<Vec<Declaration>> {
        let run_step = self.layout.steps.get(self.step)?;
        let all_rendered = std::mem::take(&mut self.rendered);
        let mut declarations = Vec::new();
        let mut results = Vec::new();
        let mut names = BTreeSet::new();
        let targets = if run_step.is_removal() { &[][..] } else { &run_step.targets };
        for (target, rendered) in targets.iter().zip(all_rendered) {
            let rendered = rendered.ok().filter(|rendered| !rendered.incomplete);
            if let Some(rendered) = &rendered {
                self.secrets.sets.extend(SecretSet::new(rendered.secrets.iter().cloned()));
                names
                    .extend(rendered.work.iter().filter_map(Work::step).flat_map(Step::public_names).map(String::from));
            }
            let is_absent = rendered.as_ref().is_some_and(|rendered| rendered.work.is_none());
            let mut outputs = stand_ins(run_step);
            outputs.extend(self.last_outputs(&target.node, &run_step.id));
            results.push((!is_absent).then_some(outputs));
            declarations.push(Declaration {
                step: run_step.title.clone(),
                node: target.node.clone(),
                once_per: run_step.once_per.clone(),
                rendered,
            });
        }
        self.secrets.public_names.extend(names);
        self.layout.learn(self.step, results.iter().map(Option::as_ref));
        self.step += 1;
        Some(declarations)
    }

    /// What the step's script gave when it last succeeded on the node.
    pub fn last_outputs(&self, node: &NodeName, step_id: &str) -> Outputs {
        self.placements.get(node, step_id).map(|placement| placement.outputs.clone()).unwrap_or_default()
    }

    /// Whether the step has succeeded on the node, or `None` if it has never been there.
    pub fn has_succeeded(&self, node: &NodeName, step_id: &str) -> Option<bool> {
        self.placements.get(node, step_id).map(|placement| placement.state.has_succeeded())
    }

    /// Those of another revision, whose texts are among the entries.
    pub fn add_secrets(&mut self, other: Secrets) {
        self.secrets.sets.extend(other.sets);
        self.secrets.public_names.extend(other.public_names);
    }

    /// Those of the new revision, once every step has been asked about.
    pub fn take_secrets(&mut self) -> Secrets {
        let mut secrets = std::mem::take(&mut self.secrets);
        secrets.sets.extend(SecretSet::new(self.secret_outputs.drain(..)));
        secrets.sets.sort_by(|one, other| one.id().cmp(other.id()));
        secrets.sets.dedup_by(|one, other| one.id() == other.id());
        secrets
    }

    /// Takes the findings of the nodes that answered.
    pub fn take_answers(&mut self, mut answers: BTreeMap<NodeName, Finding>) {
        let run_step = &self.layout.steps[self.step];
        let awaited = self
            .plan
            .steps
            .get(self.step)
            .into_iter()
            .flat_map(|step| &step.reads_outputs_of)
            .find(|read| self.unproduced.contains(read));
        let doubt = awaited.map(|step| {
            format!("it depends on an output of {} that has not been produced yet", self.layout.steps[*step].title)
        });
        let reads_stand_ins = self.plan.secret_values() == SecretValues::StandIns
            && self.plan.steps.get(self.step).is_some_and(|step| !step.reads_outputs_of.is_empty());

        let mut results: Vec<Option<Outputs>> = Vec::new();
        for (target, pending) in run_step.targets.iter().zip(self.pending.drain(..)) {
            let (outlook, outputs) = match (pending, answers.remove(&target.node), doubt.clone()) {
                (Pending::Answered(finding), ..) if finding.unchanged => (Outlook::Unchanged, Some(finding.outputs)),
                (Pending::Answered(finding), ..) => (Outlook::Change(finding.changes), None),
                (Pending::Drained, ..) => {
                    let last = self.placements.get(&target.node, &run_step.id);
                    (Outlook::Drained, last.map(|placement| placement.outputs.clone()))
                }
                // With the real output, its condition may hold after all.
                (Pending::Nothing, _, Some(doubt)) if !target.absent => (Outlook::Uncertain(doubt, Vec::new()), None),
                (Pending::Nothing, ..) => {
                    results.push(None);
                    continue;
                }
                (Pending::Unrenderable(_), _, Some(doubt)) => (Outlook::Uncertain(doubt, Vec::new()), None),
                (Pending::Unrenderable(_), ..) if reads_stand_ins => {
                    (Outlook::Uncertain("it cannot be rendered without the real outputs".into(), Vec::new()), None)
                }
                (Pending::Unrenderable(message), ..) => {
                    (Outlook::Change(vec![Change::new(format!("fail: {message}"))]), None)
                }
                (Pending::Asked(undoes), None, _) => {
                    let undo = Change::new("run the undo script");
                    (Outlook::Unknown(Vec::from_iter(undoes.then_some(undo))), None)
                }
                (Pending::Asked(_), Some(finding), Some(doubt)) => (Outlook::Uncertain(doubt, finding.changes), None),
                (Pending::Asked(_), Some(finding), None) if finding.unchanged => {
                    let reported = || self.troubles.get(&target.node)?.iter().find(|(step, _)| *step == run_step.id);
                    let trouble = match finding.health {
                        Some(Health::Unhealthy { reason, .. }) => Some(bounded(reason)),
                        Some(Health::Healthy | Health::New) => None,
                        None => reported().map(|(_, reason)| reason.clone()),
                    };
                    (trouble.map_or(Outlook::Unchanged, Outlook::Unhealthy), Some(finding.outputs))
                }
                (Pending::Asked(_), Some(finding), None) => {
                    (Outlook::Change(finding.changes), (!finding.runs_script).then_some(finding.outputs))
                }
            };
            if let Outlook::Unknown(_) = outlook {
                self.lost.insert(target.node.clone());
            }
            if outputs.is_none() {
                self.unproduced.insert(self.step);
            }
            // Any output may hold a secret.
            let outputs = if self.plan.secret_values() == SecretValues::Real { outputs } else { None };
            self.secret_outputs.extend(outputs.iter().flat_map(|outputs| secret_values(&run_step.outputs, outputs)));
            results.push(Some(outputs.unwrap_or_else(|| stand_ins(run_step))));
            self.entries.push(Entry { step: run_step.title.clone(), node: target.node.clone(), outlook });
        }
        self.layout.learn(self.step, results.iter().map(Option::as_ref));
        self.step += 1;
    }
}

/// For outputs that only a run would produce.
fn stand_ins(run_step: &RunStep) -> Outputs {
    run_step.outputs.iter().map(|output| (output.name.clone(), not_known_yet(&run_step.title, &output.name))).collect()
}

/// The change is shown for the step's first node alone, though any of them may get it.
fn answer_once_per(need: &mut Option<Need>, run_step: &RunStep) -> Pending {
    let finding = match need {
        Some(Need::Done(outputs)) => Finding { unchanged: true, outputs: outputs.clone(), ..Finding::default() },
        Some(Need::Due | Need::Unknown(_)) => {
            *need = Some(Need::NotNow);
            let value = run_step.once_per.as_deref().unwrap_or_default();
            let change = Change::new(format!("run the script for {value:?}, here or on another of the step's nodes"));
            Finding { changes: vec![change], ..Finding::default() }
        }
        Some(Need::NotNow) | None => return Pending::Nothing,
    };
    Pending::Answered(Box::new(finding))
}
