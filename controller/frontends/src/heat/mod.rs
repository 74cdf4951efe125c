//! The front end for Heat templates.
//!
//! [`build`] makes the resources on paper. Each server becomes a group of one node. Each deployment, server with user
//! data, wait condition and delay becomes one of the [`steps`], with a [`script`] that keeps Heat's rules on the node.
//! Security groups, balancers and some of cloud-config become [`native`] steps, as a stack file would have them.

mod build;
mod deployment;
mod document;
mod environment;
mod expression;
mod functions;
mod memory;
mod mime;
mod native;
mod order;
mod parameter;
mod recipe;
mod resources;
mod script;
mod steps;
mod template;
mod value;
mod version;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value as Json;
use stoker_model::bundle::{Bundle, CloudOptions};
use stoker_model::names::{GroupName, StackName};
use stoker_model::problem::{Location, Problem, suggestion};
use stoker_plan::{GroupRule, Member, Plan, Recipe};
use stoker_redaction::Secret;

use self::build::{Built, Knowledge};
use self::environment::Environment;
use self::memory::Memory;
use self::recipe::Outline;
use self::steps::Work;
use self::template::{Files, Template};
use self::value::{Gap, Value, python};
use crate::input::{Compiled, DeclaredParam, DeclaredParams, Input, Missing, Sources, Trigger};

/// Heat's, for a stack that is given none.
const TIMEOUT: Duration = Duration::from_secs(3600);

/// All that a revision's resources are made from.
struct Program {
    name: StackName,
    files: Files,
    main: Arc<Template>,
    environment: Environment,
    parameters: BTreeMap<String, Value>,
    /// Those of them that were given, as they were.
    given: serde_json::Map<String, Json>,
    memory: Memory,
    /// `None` for a revision from before Stoker stood in for the cloud. Its automatic runs must bring nothing new, such
    /// as a firewall.
    cloud: Option<CloudOptions>,
}

/// One that does not parse is taken at its word, so that its mistake is what is reported.
pub fn is_template(main: &str, sources: &dyn Sources) -> bool {
    let is_one = |text: String| {
        text.contains(template::MARK)
            && document::parse(main, &text).map_or(true, |root| root.get(template::MARK).is_some())
    };
    sources.text(main).is_ok_and(is_one)
}

pub fn declared_params(bundle: &Bundle) -> Result<DeclaredParams, Problem> {
    let main = Files::new(Arc::new(bundle.clone())).template(&bundle.main, &Location::new(&bundle.main, 0))?;
    Ok(main
        .parameters
        .iter()
        .map(|parameter| {
            (parameter.name.clone(), DeclaredParam { is_secret: parameter.hidden, generated_length: None })
        })
        .collect())
}

/// The text of a secret value, or of each value in it.
fn leaves(value: &Value) -> Vec<String> {
    crate::input::leaves(&value.to_json()).into_iter().filter(|text| !text.is_empty()).collect()
}

impl Program {
    fn read(input: &Input) -> Result<Self, Problem> {
        let files = Files::new(input.sources.clone());
        let whole = Location::new(input.main, 0);
        let main = files.template(input.main, &whole)?;
        let environment = Environment::read(input.environments, &files, &main)?;
        files.gather([vec![input.main.to_owned()], environment.registry.templates()].concat());
        let stem = input.main.rsplit_once('.').map_or(input.main, |(stem, _)| stem).replace('.', "-");
        let name = input
            .name
            .clone()
            .map_or_else(|| stem.parse().map_err(|bad| whole.problem(format!("{bad}; give one with --name"))), Ok)?;

        let mut values = environment.parameters.clone();
        for (name, entry) in input.given.iter() {
            let typed = entry.typed_text(main.parameter(name).is_some_and(|parameter| parameter.hidden))?;
            values.insert(
                name.clone(),
                (typed.map_or_else(|| document::value(&entry.value), Value::from), entry.at.clone()),
            );
        }
        if let Some((name, (_, at))) = values.iter().find(|(name, _)| main.parameter(name).is_none()) {
            let known = main.parameters.iter().map(|parameter| &parameter.name);
            return Err(at.problem(format!("the template has no parameter `{name}`{}", suggestion(name, known))));
        }
        values.retain(|_, (value, _)| !value.is_null());
        let mut parameters = BTreeMap::new();
        for parameter @ parameter::Parameter { name, default, at, .. } in &main.parameters {
            let given = values.get(name).or(environment.defaults.get(name)).map(|(value, at)| (value, at));
            let value = match given.or((!default.is_null()).then_some((default, at))) {
                Some((value, at)) => parameter.accept(value).map_err(|cause| at.problem(cause))?,
                None if input.missing == Missing::Allow => Gap::unset().into(),
                None => {
                    return Err(at.problem(format!(
                        "the parameter `{name}` is missing; give it with `-p {name}=VALUE` or in a `-e` file"
                    )));
                }
            };
            parameters.insert(name.clone(), value);
        }
        let memory = match input.memory {
            "" => Memory::default(),
            stored => serde_json::from_str(stored)
                .map_err(|error| whole.problem(format!("its revision's memory cannot be read: {error}")))?,
        };
        let given = values.into_iter().map(|(name, (value, _))| (name, value.to_json())).collect();
        Ok(Self { name, files, main, environment, parameters, given, memory, cloud: input.cloud.cloned() })
    }

    /// Of a step's folder on the nodes, or a handle's. It does not depend on the seed, so any revision finds it.
    fn folder(&self, path: &str) -> String {
        stoker_model::digest::of(format!("{} {path}", self.name))[..32].into()
    }

    /// Twice, since a port is made before the server that it leads to.
    fn build(&self, mut knowledge: Knowledge) -> Result<Built, Problem> {
        knowledge.attached = Some(build::build(self, &knowledge)?.attachments());
        build::build(self, &knowledge)
    }
}

pub fn compile(input: &Input) -> Result<(Compiled, Arc<dyn Recipe>), Problem> {
    let program = Program::read(input)?;
    let built = program.build(Knowledge::default())?;
    let slots = order::arrange(&built)?;
    for step in built.steps.values() {
        check(&step.work, &program).map_err(|cause| recipe::masked(step.at.problem(cause), &built.secrets))?;
    }
    if input.select.is_none()
        && input.missing == Missing::Refuse
        && let Some(server) = built.servers.values().next()
    {
        return Err(server
            .at
            .problem("the template has servers; say which nodes they may take, with --select KEY=VALUE or --all"));
    }
    let group = |(path, server): (&value::Path, &build::Server)| GroupRule {
        name: GroupName::derive(path),
        at: server.at.clone(),
        select: input.select.cloned().unwrap_or_default(),
        count: (!server.is_borrowed).then_some(1),
        optional: false,
        grow: None,
        replace_after: server.replace_after,
        machine: Some(server.machine.clone()),
    };
    let groups = built.servers.iter().map(group).collect();
    let steps = slots.iter().map(|(path, slot)| slot.plan(path, &slots, &built)).collect();
    let name = program.name.clone();
    let given = program.given.clone();
    let known = BTreeSet::from_iter(built.secrets.iter().cloned());
    let secrets = known.iter().cloned().map(Secret::Text).collect();
    let failed_outputs = built.outputs.iter().filter_map(|(name, value)| Some((name, value.as_ref().err()?)));
    let warning = |(name, problem): (&String, &Problem)| {
        recipe::masked(problem.at.problem(format!("{}; so the output {name} is null", problem.message)), &known)
    };
    let warnings = failed_outputs.clone().map(warning).collect();
    let failed_outputs = failed_outputs.map(|(name, _)| name.clone()).collect();

    let outline = Outline {
        failed_outputs,
        program,
        attached: built.attachments(),
        servers: built.servers.into_keys().collect(),
        slots,
        secrets: known,
    };
    let plan = Plan {
        stacks: BTreeMap::new(),
        groups,
        steps,
        feeds: BTreeSet::new(),
        repairs_drift: false,
        secrets,
        has_outputs: true,
        facts: ["address".into(), "addresses".into()].into(),
        unmanaged: built.unmanaged,
        source: Default::default(),
    };
    let compiled =
        Compiled { stages: Vec::new(), name, plan, given, rolls_back: false, timeout: Some(TIMEOUT), warnings };
    Ok((compiled, Arc::new(outline)))
}

/// Finds what is wrong with a step, as far as it is known without nodes.
fn check(work: &Work, program: &Program) -> Result<(), String> {
    match work {
        Work::Boot { user_data, .. } => {
            script::boot::check(user_data)?;
            let settings =
                user_data.text().map(|_| script::boot::settings(user_data, &Default::default())).transpose()?;
            settings.flatten().map_or(Ok(()), |keys| native::check(&keys, program))
        }
        Work::Native(keys) => {
            // Most servers have the same.
            let distinct: BTreeSet<_> = keys.values().map(|keys| without_gaps(keys).to_json().to_string()).collect();
            distinct.iter().try_for_each(|keys| native::check(&serde_json::from_str(keys).unwrap_or_default(), program))
        }
        _ => Ok(()),
    }
}

/// Leaves them out of the lists that have them.
fn without_gaps(value: &Value) -> Value {
    match value {
        Value::List(items) => items.iter().filter(|item| !item.is_gap()).map(without_gaps).collect(),
        Value::Map(map) => map.iter().map(|(key, item)| (key.clone(), without_gaps(item))).collect(),
        other => other.clone(),
    }
}

/// As [`crate::remember`].
pub fn remember(
    new: &Input,
    current: Option<(&Input, &BTreeMap<GroupName, Member>)>,
    seed: [u8; 32],
    trigger: Option<&Trigger>,
) -> Result<String, Problem> {
    let memory = match trigger {
        Some(trigger) => scaled(new, trigger)?,
        None => updated(new, current, seed)?,
    };
    serde_json::to_string(&memory).map_err(|error| Location::new(new.main, 0).problem(error))
}

fn scaled(current: &Input, Trigger { policy, at }: &Trigger) -> Result<Memory, Problem> {
    let mut program = Program::read(current)?;
    let policies = program.build(Knowledge::default())?.policies;
    let Some(policy) = policies.get(policy.as_str()) else {
        let hint = suggestion(policy, policies.keys().map(|path| &**path));
        return Err(Location::new(current.main, 0).problem(format!("there is no scaling policy `{policy}`{hint}")));
    };
    for (path, group) in &mut program.memory.groups {
        // Any rolling update is over.
        group.change = memory::Change::Same;
        if path == policy.group() {
            group.scaling = Some(policy.apply(group.scaling.unwrap_or_default(), *at)?);
        }
    }
    let Built { groups, user_data, .. } = program.build(Knowledge::default())?;
    Ok(Memory { groups, user_data, ..program.memory })
}

fn updated(
    new: &Input,
    current: Option<(&Input, &BTreeMap<GroupName, Member>)>,
    seed: [u8; 32],
) -> Result<Memory, Problem> {
    let mut program = Program::read(new)?;
    let mut before = BTreeMap::new();
    program.memory = Memory { seed: hex::encode(seed), ..Memory::default() };
    if let Some((current, members)) = current {
        let old = Program::read(current)?;
        let has_changed =
            |name: &String| old.parameters.get(name).is_some_and(|value| program.parameters.get(name) != Some(value));
        if let Some(fixed) =
            program.main.parameters.iter().find(|parameter| parameter.immutable && has_changed(&parameter.name))
        {
            return Err(fixed
                .at
                .problem(format!("the parameter `{}` is immutable, and this would change it", fixed.name)));
        }
        // With its nodes, since a member's reference may be its address.
        let servers = old.build(Knowledge::default())?.servers.into_keys();
        let nodes =
            servers.filter_map(|server| Some((server.clone(), members.get(&GroupName::derive(&server))?.clone())));
        before = old.build(Knowledge { nodes: Some(nodes.collect()), ..Knowledge::default() })?.members;
        program.memory = old.memory;
    }
    let Built { groups, user_data, .. } = program.build(Knowledge { before: Some(before), ..Knowledge::default() })?;
    Ok(Memory { groups, user_data, ..program.memory })
}

#[cfg(test)]
mod tests;
