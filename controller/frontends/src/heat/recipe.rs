//! Renders a template's steps for their nodes.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use indexmap::IndexMap;
use parking_lot::Mutex;
use serde_json::Value as Json;
use stoker_model::digest;
use stoker_model::job::{self, Disclosure};
use stoker_model::problem::{Location, Problem};
use stoker_model::protocol::Outputs;
use stoker_model::step::{KillMode, Script, Shell, Step};
use stoker_plan::{Member, Pause, Recipe, RemovalGuard, Render, RenderContext, Rendered, StackOutput};
use stoker_redaction::{Masker, Patterns, SHORTEST_SECRET, Secret};

use super::build::{self, Built, Knowledge};
use super::order::{Part, Slot};
use super::python::{self, Keys};
use super::script::{self, Folders};
use super::steps::{self, Work};
use super::value::{Gap, Path, Value};
use super::{Program, leaves, native};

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
    /// The outputs that cannot be evaluated, whatever the nodes. The operator has been warned of them.
    pub failed_outputs: BTreeSet<String>,
}

struct Bound {
    outline: Arc<Outline>,
    knowledge: Knowledge,
    /// What the nodes call each step.
    ids: Vec<String>,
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
        Box::new(Bound { outline: self, knowledge, ids: context.ids.clone(), latest: Mutex::default() })
    }
}

/// A message about a value may quote it, and a task's message is for every viewer.
pub fn masked<'a>(mut problem: Problem, secrets: impl IntoIterator<Item = &'a String>) -> Problem {
    let patterns = Patterns::new(&Vec::from_iter(secrets.into_iter().cloned().map(Secret::Text)));
    Masker::new(vec![Arc::new(patterns)], []).mask(&mut problem.message);
    problem
}

/// Stands for a step that reads results which are not known yet.
fn blank() -> Rendered {
    let work = Some(job::Work::Apply(Step::default()));
    Rendered {
        work,
        incomplete: true,
        removal_guard: RemovalGuard::Unguarded,
        timeout: STEP_TIMEOUT,
        ..Rendered::default()
    }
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

    fn id(&self, position: usize) -> String {
        self.ids.get(position).cloned().unwrap_or_default()
    }

    fn has_settings(&self, position: usize) -> bool {
        self.outline.slots.contains_key(&steps::settings(&self.outline.slots[position].step))
    }

    fn native(&self, position: usize, keys: &Json, node: &Member) -> Result<Rendered, String> {
        let slots = &self.outline.slots;
        let mut rendered = native::render(keys, &self.outline.program, &self.id(position), node)?;
        if let Some(traffic) = &mut rendered.traffic {
            let balanced = &slots[position].balances;
            let is_of_member = |(_, (path, slot)): &(usize, (&Path, &Slot))| {
                ***path != *steps::FIREWALL
                    && slot.balances.is_empty()
                    && slot.servers.iter().any(|server| balanced.contains(server))
            };
            traffic.steps =
                slots.iter().enumerate().filter(is_of_member).map(|(position, _)| self.id(position)).collect();
        }
        // Its `undo` is Stoker's own. Nor may a plan show it, or the script: a secret may be in their text.
        Ok(Rendered { removal_guard: RemovalGuard::Unguarded, disclosure: Disclosure::default(), ..rendered })
    }

    /// A step that is one of the [`script`]s.
    fn scripted(&self, slot: &Slot, work: &Work, server: &Path) -> Result<Rendered, String> {
        let program = &self.outline.program;
        let folders = Folders {
            stack: program.folder(""),
            step: program.folder(&slot.step),
            handles: slot.handles.iter().map(|handle| program.folder(handle)).collect(),
        };
        let scripts = match work {
            Work::Boot { user_data, files, .. } => script::boot::scripts(user_data, files, &folders)?,
            Work::Deploy { members, .. } => match members.iter().find(|member| member.server == *server) {
                Some(member) => script::deployment::scripts(member, &folders)?,
                None => return Ok(Rendered::default()),
            },
            Work::Wait { handle, .. } if slot.part == Part::EarlySignals => {
                script::signals::gather(&program.folder(handle), &folders)
            }
            Work::Wait { handle, count, timeout } => {
                let wanted = self.share(slot, server, *count);
                script::signals::wait(&program.folder(handle), &folders, *count, wanted, *timeout)
            }
            Work::Occupy(_) => script::occupy(&folders),
            Work::Pause { .. } | Work::Native(_) => return Ok(Rendered::default()),
        };
        let has_result = matches!(work, Work::Deploy { .. } | Work::Wait { .. });
        let outputs = if has_result { vec![script::RESULT.into()] } else { Vec::new() };
        let step = Step {
            script: Script {
                run: scripts.run,
                once: matches!(work, Work::Boot { .. }),
                outputs,
                unless: String::new(),
            },
            // As under Heat's hook, a daemon that the script starts lives on.
            shell: Shell { kill_mode: KillMode::ScriptOnly, ..Shell::default() },
            ..Step::default()
        };
        Ok(Rendered {
            work: Some(job::Work::Apply(step)),
            removal_guard: if scripts.deletes { RemovalGuard::Guarded } else { RemovalGuard::Unguarded },
            undo: scripts.undo,
            prerequisites: scripts.prerequisites,
            timeout: STEP_TIMEOUT,
            ..Rendered::default()
        })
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
        self.with_step(position, |built, step| {
            let server = self.server_of(slot, node).ok_or("the node is none of its servers")?;
            let mut rendered = match (&step.work, slot.part) {
                (Work::Native(keys), _) if Gap::of(keys.get(server)).is_some() => blank(),
                (Work::Native(keys), _) => self.native(position, &keys[server].to_json(), node)?,
                (Work::Boot { user_data, .. }, _) if step.gap().is_some() => {
                    script::boot::check(user_data).map(|()| blank())?
                }
                _ if step.gap().is_some() => blank(),
                (Work::Boot { user_data, .. }, Part::Settings) => match script::boot::settings(user_data, &node.facts)?
                {
                    Some(keys) => self.native(position, &keys, node)?,
                    None => Rendered::default(),
                },
                (Work::Boot { user_data, .. }, _)
                    if !self.has_settings(position) && script::boot::may_have_settings(user_data) =>
                {
                    return Err("the keys of its cloud-config must be known before any node is touched".into());
                }
                (work, _) => self.scripted(slot, work, server)?,
            };
            rendered.secrets.extend(built.secrets.iter().cloned().map(Secret::Text));
            Ok(rendered)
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
        let output = |(name, value): &(String, Result<Value, Problem>)| {
            let value = match value {
                Err(_) if self.outline.failed_outputs.contains(name) => Value::Null,
                other => other.clone().map_err(|problem| masked(problem, &built.secrets))?,
            };
            let secret = leaves(&value).into_iter().any(holds_secret);
            Ok(StackOutput { share: None, name: name.clone(), value: value.to_json(), secret, from_scripts: true })
        };
        built.outputs.iter().map(output).collect()
    }
}
