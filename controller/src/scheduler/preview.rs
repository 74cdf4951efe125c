//! What a deployment would change. It goes through the steps one at a time, asks each node, and starts nothing.

use std::collections::{BTreeMap, BTreeSet};

use stoker_proto::{Assignment, Attempt, Change, Finding};

use super::layout::{Layout, TaskId};
use super::records::Placement;
use crate::names::{NodeName, RunId};
use crate::plan::{Outputs, Plan, Secret};

pub struct Preview {
    id: RunId,
    plan: Plan,
    layout: Layout,
    placements: BTreeMap<NodeName, BTreeMap<String, Placement>>,
    /// The next step to ask about.
    step: usize,
    /// For each of that step's seats, once it has been rendered.
    pending: Vec<Pending>,
    /// The steps with outputs that only a run would produce.
    unproduced: BTreeSet<usize>,
    /// Nodes that have failed to answer. Their later steps cannot be told either.
    lost: BTreeSet<NodeName>,
    pub entries: Vec<Entry>,
    /// What the groups lack.
    pub waits: Vec<String>,
    /// Why a deployment would be refused.
    pub warning: Option<String>,
    pub secrets: Vec<Secret>,
}

enum Pending {
    Nothing,
    Asked,
    Unrenderable(String),
}

pub struct Entry {
    pub step: String,
    pub node: NodeName,
    pub outlook: Outlook,
}

pub enum Outlook {
    Unchanged,
    Change(Vec<Change>),
    /// With the reason, and the changes as far as they can be told.
    Uncertain(String, Vec<Change>),
    /// The node is offline, or did not answer.
    Unknown,
}

impl Preview {
    pub(super) fn new(
        id: RunId,
        plan: Plan,
        arranged: Result<Layout, Vec<String>>,
        placements: BTreeMap<NodeName, BTreeMap<String, Placement>>,
        warning: Option<String>,
    ) -> Self {
        let (layout, waits) = arranged.map_or_else(|short| (Layout::empty(), short), |layout| (layout, Vec::new()));
        let (pending, unproduced, lost, entries) = Default::default();
        Self {
            id,
            secrets: plan.secrets.clone(),
            plan,
            layout,
            placements,
            step: 0,
            pending,
            unproduced,
            lost,
            entries,
            waits,
            warning,
        }
    }

    /// What to ask the nodes about the next step; `None` after the last. [`Self::take_answers`] must follow.
    pub fn questions(&mut self) -> Option<Vec<(NodeName, Assignment)>> {
        let (step, mut questions) = (self.step, Vec::new());
        let stage = self.layout.stages.get(step)?;
        self.pending.clear();
        for (position, seat) in stage.seats.iter().enumerate() {
            let placement = self.placements.get(&seat.node).and_then(|placements| placements.get(&stage.id));
            self.pending.push(match self.layout.work(TaskId { step, seat: position }, placement) {
                Ok(None) => Pending::Nothing,
                Ok(Some(work)) => {
                    self.secrets.extend(work.secrets);
                    let attempt = Attempt { run: self.id.to_string(), step: step as u32, number: 0 };
                    questions.extend(
                        (!self.lost.contains(&seat.node))
                            .then(|| (seat.node.clone(), Assignment { attempt: Some(attempt), job: Some(work.job) })),
                    );
                    Pending::Asked
                }
                Err(message) => Pending::Unrenderable(message),
            });
        }
        Some(questions)
    }

    /// Takes the findings of the nodes that answered.
    pub fn take_answers(&mut self, mut answers: BTreeMap<NodeName, Finding>) {
        let stage = &self.layout.stages[self.step];
        let awaited = self
            .plan
            .steps
            .get(self.step)
            .into_iter()
            .flat_map(|step| &step.reads_outputs_of)
            .find(|read| self.unproduced.contains(read));
        let doubt = awaited.map(|step| {
            format!("it depends on an output of {} that has not been produced yet", self.layout.stages[*step].title)
        });
        let stand_ins = || {
            stage
                .outputs
                .iter()
                .map(|output| (output.name.clone(), format!("(not known yet: {}.{})", stage.title, output.name)))
                .collect()
        };
        let mut results: Vec<Option<Outputs>> = Vec::new();
        for (seat, pending) in stage.seats.iter().zip(self.pending.drain(..)) {
            let (outlook, outputs) = match (pending, answers.remove(&seat.node), doubt.clone()) {
                // With the real output, its condition may hold after all.
                (Pending::Nothing, _, Some(doubt)) if !seat.absent => (Outlook::Uncertain(doubt, Vec::new()), None),
                (Pending::Nothing, ..) => {
                    results.push(None);
                    continue;
                }
                (Pending::Unrenderable(_), _, Some(doubt)) => (Outlook::Uncertain(doubt, Vec::new()), None),
                (Pending::Unrenderable(message), ..) => {
                    (Outlook::Change(vec![Change { summary: format!("fail: {message}"), ..Change::default() }]), None)
                }
                (Pending::Asked, None, _) => (Outlook::Unknown, None),
                (Pending::Asked, Some(finding), Some(doubt)) => (Outlook::Uncertain(doubt, finding.changes), None),
                (Pending::Asked, Some(finding), None) if finding.unchanged => {
                    (Outlook::Unchanged, Some(finding.outputs))
                }
                (Pending::Asked, Some(finding), None) => {
                    (Outlook::Change(finding.changes), Some(finding.outputs).filter(|_| !finding.runs_script))
                }
            };
            self.lost.extend(matches!(outlook, Outlook::Unknown).then(|| seat.node.clone()));
            self.unproduced.extend(outputs.is_none().then_some(self.step));
            let secret_outputs = stage.outputs.iter().filter(|output| output.secret);
            self.secrets.extend(
                secret_outputs.filter_map(|output| outputs.as_ref()?.get(&output.name)).cloned().map(Secret::Text),
            );
            results.push(Some(outputs.unwrap_or_else(stand_ins)));
            self.entries.push(Entry { step: stage.title.clone(), node: seat.node.clone(), outlook });
        }
        self.layout.learn(self.step, results.iter().map(Option::as_ref));
        self.step += 1;
    }
}
