//! Renders a template's steps for their nodes.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use indexmap::IndexMap;
use parking_lot::Mutex;
use stoker_model::digest;
use stoker_model::problem::{Location, Problem};
use stoker_model::protocol::Outputs;
use stoker_model::step::{KillMode, Script, Shell};

use stoker_plan::{Member, Pause, Recipe, RemovalGuard, Render, RenderContext, Rendered, StackOutput};
use stoker_redaction::{Masker, Patterns, SHORTEST_SECRET, Secret};

use super::build::{self, Built, Knowledge};
use super::order::Slot;
use super::python::{self, Keys};
use super::script::{self, Scripts};
use super::steps::{self, Work};
use super::value::{Path, Value};
use super::{Program, leaves};

/// Heat limits only the stack's time, and so does a deploy. This is for the runs that have no such limit.
const STEP_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

/// What the templates come to without nodes.
pub struct Outline {
    pub program: Program,
    pub attached: build::Attached,
    /// In the order of the plan's groups and steps.
    pub servers: Vec<Path>,
    pub slots: IndexMap<Path, Slot>,
    /// The secrets that are known without nodes.
    pub secrets: BTreeSet<String>,
}

struct Bound {
    outline: Arc<Outline>,
    knowledge: Knowledge,
    /// The last build, and the steps that have been learnt since.
    latest: Mutex<Option<(Arc<Built>, BTreeSet<Path>)>>,
}

impl Recipe for Outline {
    fn bind(self: Arc<Self>, context: &RenderContext) -> Box<dyn Render> {
        let nodes = self
            .servers
            .iter()
            .zip(&context.members)
            .filter_map(|(server, members)| Some((server.clone(), members.first()?.clone())));
        let knowledge =
            Knowledge { attached: Some(self.attached.clone()), nodes: Some(nodes.collect()), ..Knowledge::default() };
        Box::new(Bound { outline: self, knowledge, latest: Mutex::default() })
    }
}

/// A message about a value may quote it, and a task's message is for every viewer.
fn masked<'a>(mut problem: Problem, secrets: impl IntoIterator<Item = &'a String>) -> Problem {
    let patterns = Patterns::new(&Vec::from_iter(secrets.into_iter().cloned().map(Secret::Text)));
    Masker::new(vec![Arc::new(patterns)], []).mask(&mut problem.message);
    problem
}

impl Bound {
    /// Builds anew only if a step that the caller `reads` has been learnt since the last time.
    fn built(&self, reads: impl Fn(&Path) -> bool) -> Result<Arc<Built>, Problem> {
        let mut latest = self.latest.lock();
        if let Some((built, _)) = latest.as_ref().filter(|(_, learnt)| !learnt.iter().any(&reads)) {
            return Ok(built.clone());
        }
        let built = build::build(&self.outline.program, &self.knowledge);
        let built = built.map_err(|problem| masked(problem, &self.outline.secrets))?;
        match built.servers.iter().find(|(path, _)| self.node_of(path).is_none()) {
            Some((path, server)) => Err(server.at.problem(format!("{path} has no node"))),
            None => Ok(latest.insert((built.into(), BTreeSet::new())).0.clone()),
        }
    }

    fn node_of(&self, server: &Path) -> Option<&Member> {
        self.knowledge.nodes.as_ref()?.get(server)
    }

    fn server_of<'a>(&self, slot: &'a Slot, node: &Member) -> Option<&'a Path> {
        slot.servers.iter().find(|server| self.node_of(server).is_some_and(|own| own.name == node.name))
    }

    fn with_step<T>(
        &self,
        position: usize,
        then: impl FnOnce(&Built, &steps::Step) -> Result<T, String>,
    ) -> Result<T, Problem> {
        let slot = &self.outline.slots[position];
        let built = self.built(|learnt| slot.reads.contains(learnt))?;
        let step = built.steps.get(&slot.step).ok_or_else(|| {
            Location::new(&self.outline.program.main.path, 0).problem(format!("{} has gone", slot.step))
        })?;
        then(&built, step).map_err(|cause| masked(step.at.problem(cause), &built.secrets))
    }

    /// How many signals the server must have given.
    fn share(&self, slot: &Slot, server: &Path, count: usize) -> usize {
        let Some(early) = self.knowledge.results.get(&steps::early(&slot.step)) else { return count };
        let given = |server: &Path| early.get(server).map_or(0, script::signals::count);
        let missing = count.saturating_sub(slot.servers.iter().map(given).sum());
        match (slot.servers.iter().filter(|server| given(server) == 0).count(), given(server)) {
            (0, own) => own + missing.div_ceil(slot.servers.len()),
            (silent, 0) => missing.div_ceil(silent),
            (_, own) => own,
        }
    }
}

impl Render for Bound {
    fn learn(&mut self, position: usize, results: &[(&Member, Option<&Outputs>)]) {
        let Some((path, slot)) = self.outline.slots.get_index(position) else { return };
        let results = results
            .iter()
            .filter_map(|(node, outputs)| Some((self.server_of(slot, node)?.clone(), (*outputs)?.clone())));
        self.knowledge.results.insert(path.clone(), results.collect());
        if let Some((_, learnt)) = self.latest.get_mut() {
            learnt.insert(path.clone());
        }
    }

    fn step(&self, position: usize, node: &Member) -> Result<Rendered, Problem> {
        let slot = &self.outline.slots[position];
        let program = &self.outline.program;
        let is_early = self.outline.slots.get_index_of(&slot.step) != Some(position);
        self.with_step(position, |built, step| {
            let server = self.server_of(slot, node).ok_or("the node is none of its servers")?;
            let state = program.folder(&slot.step);
            let handles = Vec::from_iter(slot.handles.iter().map(|handle| program.folder(handle)));
            let incomplete = step.gap().is_some();
            let scripts = match &step.work {
                Work::Boot { user_data, .. } if incomplete => {
                    script::boot::check(user_data).map(|()| Some(Scripts::default()))?
                }
                _ if incomplete => Some(Scripts::default()),
                Work::Boot { user_data, files, .. } => Some(script::boot::scripts(user_data, files, &state, &handles)?),
                Work::Deploy { members, .. } => members
                    .iter()
                    .find(|member| member.server == *server)
                    .map(|member| script::deployment::scripts(member, &state, &handles))
                    .transpose()?,
                Work::Wait { handle, .. } if is_early => Some(script::signals::gather(&program.folder(handle))),
                Work::Wait { handle, count, timeout } => Some(script::signals::wait(
                    &program.folder(handle),
                    &state,
                    *count,
                    self.share(slot, server, *count),
                    *timeout,
                )),
                Work::Pause { .. } => None,
            };
            let work = |Scripts { run, .. }: &Scripts| {
                let once = matches!(step.work, Work::Boot { .. });
                let outputs = if once { Vec::new() } else { vec![script::RESULT.into()] };
                stoker_model::job::Work::Apply(stoker_model::step::Step {
                    script: Script { run: run.clone(), once, outputs, unless: String::new() },
                    // As under Heat's hook, a daemon that the script starts lives on.
                    shell: Shell { kill_mode: KillMode::ScriptOnly, ..Shell::default() },
                    ..Default::default()
                })
            };
            let deletes = scripts.as_ref().is_some_and(|scripts| scripts.deletes);
            Ok(Rendered {
                work: scripts.as_ref().map(work),
                removal_guard: if deletes { RemovalGuard::Guarded } else { RemovalGuard::Unguarded },
                undo: scripts.map(|scripts| scripts.undo).unwrap_or_default(),
                incomplete,
                timeout: STEP_TIMEOUT,
                secrets: built.secrets.iter().cloned().map(Secret::Text).collect(),
                ..Rendered::default()
            })
        })
    }

    fn pause(&self, position: usize) -> Result<Pause, Problem> {
        self.with_step(position, |_, step| match &step.work {
            Work::Pause { cause, first, again, fails } => {
                let fingerprint =
                    digest::of(python::json(&vec![cause.clone(), Value::Bool(*fails)].into(), Keys::Sorted));
                Ok(Pause { fingerprint, first: *first, again: *again, fails: *fails })
            }
            _ => Ok(Pause::default()),
        })
    }

    fn outputs(&self) -> Result<Vec<StackOutput>, Problem> {
        let built = self.built(|_| true)?;
        let holds_secret = |text: String| {
            built
                .secrets
                .iter()
                .any(|secret| *secret == text || (secret.len() >= SHORTEST_SECRET && text.contains(secret)))
        };
        let output = |(name, value): &(String, Value)| StackOutput {
            share: None,
            name: name.clone(),
            value: value.to_json(),
            secret: leaves(value).into_iter().any(holds_secret),
            from_scripts: true,
        };
        Ok(built.outputs.iter().map(output).collect())
    }
}
