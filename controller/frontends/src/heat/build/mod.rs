//! Makes a template's resources in the order of their dependencies, as Heat's engine would, but touches nothing.
//!
//! It is done anew whenever more is known: without nodes, to find the servers and the steps; with the nodes, to
//! rehearse a run; and with the results of steps, for those that read them.

mod cloud;
mod configs;
mod deployments;
mod groups;
mod properties;
mod servers;
mod simple;
mod stacks;
mod waits;

use std::collections::BTreeMap;
use std::sync::Arc;

use indexmap::IndexMap;
use stoker_model::names::NodeName;
use stoker_model::problem::{Location, Problem};
use stoker_model::protocol::Outputs;
use stoker_plan::Member;

use self::properties::Properties;
pub use self::servers::Server;
use super::deployment::Config;
use super::expression::Fuel;
use super::memory::GroupMemory;
use super::resources::{Attributes, Resource};
use super::steps::{Frontier, Step};
use super::value::{Gap, Path, Value};
use super::{Program, template};

const MAX_RESOURCES: usize = 20_000;

/// Of stacks and groups within each other.
const MAX_NESTING: usize = 10;

/// What is known apart from the templates.
#[derive(Default)]
pub struct Knowledge {
    /// `None` on the first pass.
    pub attached: Option<Attached>,
    /// By server. `None` until a run has its nodes.
    pub nodes: Option<BTreeMap<Path, Member>>,
    /// Of the steps that are through, by step and then by server.
    pub results: BTreeMap<Path, IndexMap<Path, Outputs>>,
    /// While a revision's memory is made: each group's members in the revision before, with their references.
    pub before: Option<BTreeMap<Path, IndexMap<String, Value>>>,
}

/// The server that each of these leads to, which may be made after what reads it.
#[derive(Clone)]
pub struct Attached {
    /// Of ports and floating addresses.
    ids: BTreeMap<String, Path>,
    names: BTreeMap<NodeName, Path>,
}

#[derive(Default)]
pub struct Built {
    pub servers: IndexMap<Path, Server>,
    pub steps: IndexMap<Path, Step>,
    pub outputs: Vec<(String, Value)>,
    /// Each with its type.
    pub unmanaged: Vec<(String, String)>,
    pub secrets: Vec<String>,
    pub groups: BTreeMap<Path, GroupMemory>,
    /// As in [`Knowledge::before`].
    pub members: BTreeMap<Path, IndexMap<String, Value>>,
    /// Some resources could not be made, for lack of a parameter.
    pub is_partial: bool,
    /// From the id of a port or a floating address to that of what it is bound to.
    links: BTreeMap<String, String>,
    /// These three are by id.
    server_paths: BTreeMap<String, Path>,
    configs: BTreeMap<String, Arc<Config>>,
    handles: BTreeMap<String, Path>,
}

/// Why a resource cannot be made.
pub enum Stop {
    Problem(Problem),
    /// It needs a parameter that `check` was not given.
    Unset,
}

impl From<Problem> for Stop {
    fn from(problem: Problem) -> Self {
        Self::Problem(problem)
    }
}

impl Stop {
    fn because(gap: &Gap, what: &str, at: &Location) -> Self {
        match &gap.unknowable {
            _ if gap.unset => Self::Unset,
            Some(cause) => at.problem(format!("{what} cannot be known: {cause}")).into(),
            None => at
                .problem(format!(
                    "{what} must be known before any node is touched, so it cannot read an address or a deployment"
                ))
                .into(),
        }
    }
}

/// The stack or the group that a resource is in.
#[derive(Clone, Default)]
struct Place {
    /// Starts the paths of its resources.
    prefix: String,
    /// As `OS::stack_name` and `OS::stack_id`.
    name: String,
    id: String,
    /// The templates that it is within, the innermost last.
    templates: Vec<String>,
    nesting: usize,
}

/// A resource to be made, with its functions evaluated.
#[derive(Clone)]
struct Definition {
    name: String,
    path: Path,
    at: Location,
    /// A type, or a template's path.
    kind: String,
    properties: Properties,
    metadata: Value,
    update_policy: Properties,
    /// Nothing is run when it is deleted.
    retained: bool,
    external_id: Option<String>,
    after: Frontier,
}

struct Builder<'a> {
    program: &'a Program,
    knowledge: &'a Knowledge,
    fuel: &'a Fuel,
    built: Built,
    count: usize,
}

pub fn build(program: &Program, knowledge: &Knowledge) -> Result<Built, Problem> {
    let mut builder = Builder { program, knowledge, fuel: &Fuel::default(), built: Built::default(), count: 0 };
    builder.built.outputs = builder.top()?;
    Ok(builder.built)
}

impl Built {
    pub fn attachments(&self) -> Attached {
        let server = |id| {
            std::iter::successors(Some(id), |id| self.links.get(*id)).take(4).find_map(|id| self.server_paths.get(id))
        };
        let named = self.servers.iter().rev().filter(|(_, server)| !server.is_borrowed);
        Attached {
            ids: self.links.keys().filter_map(|id| Some((id.clone(), server(id)?.clone()))).collect(),
            names: named.filter_map(|(path, server)| Some((server.machine.name.clone()?, path.clone()))).collect(),
        }
    }
}

impl Place {
    fn path(&self, resource: &str) -> Path {
        format!("{}{}", self.prefix, resource.replace('\\', r"\\").replace('.', r"\.")).into()
    }
}

impl Definition {
    fn resource(&self, reference: impl Into<Value>, attributes: Attributes) -> Resource {
        Resource { name: self.name.clone(), reference: reference.into(), attributes, done: self.after.clone() }
    }
}

fn known<const N: usize>(attributes: [(&str, Value); N]) -> super::value::Map {
    attributes.into_iter().map(|(name, value)| (name.into(), value)).collect()
}

impl Builder<'_> {
    fn id(&self, path: &str) -> String {
        self.program.memory.id(path)
    }

    fn physical_name(&self, definition: &Definition, place: &Place) -> String {
        format!("{}-{}-{}", place.name, definition.name, &self.id(&definition.path)[24..])
    }

    /// The place of what is within a resource.
    fn inside(&self, definition: &Definition, place: &Place) -> Result<Place, Problem> {
        if place.nesting == MAX_NESTING {
            return Err(definition.at.problem(format!("templates and groups are nested more than {MAX_NESTING} deep")));
        }
        let name = self.physical_name(definition, place);
        let id = self.id(&definition.path);
        Ok(Place {
            prefix: format!("{}.", definition.path),
            name,
            id,
            templates: place.templates.clone(),
            nesting: place.nesting + 1,
        })
    }

    /// What a type that is written in `place` stands for.
    fn resolve(&self, resource: &str, kind: &str, at: &Location, place: &Place) -> Result<String, Problem> {
        if template::is_file(kind) {
            return template::locate(place.templates.last().map_or("", String::as_str), kind)
                .map_err(|cause| at.problem(cause));
        }
        let resolved = self.program.environment.registry.resolve(
            if place.nesting == 0 { resource } else { "" },
            kind,
            &place.templates,
        );
        resolved.ok_or_else(|| at.problem(format!("the resource_registry maps {kind} in a circle")))
    }

    fn make(&mut self, definition: &Definition, place: &Place) -> Result<Resource, Stop> {
        crate::limits::note(&definition.at);
        self.count += 1;
        if self.count > MAX_RESOURCES {
            return Err(definition.at.problem(format!("the stack has more than {MAX_RESOURCES} resources")).into());
        }
        match definition.kind.strip_prefix("OS::Heat::").unwrap_or_default() {
            "DeployedServer" => self.server(definition),
            _ if definition.kind == "OS::Nova::Server" => self.server(definition),
            _ if definition.external_id.is_some() => Ok(self.unmanaged(definition)),
            _ if template::is_file(&definition.kind) => self.nested(definition, place),
            "None" => Ok(definition.resource(self.id(&definition.path), Attributes::Any(Value::Null))),
            "Value" => self.value(definition, place),
            "RandomString" => self.random_string(definition),
            "TestResource" => self.test_resource(definition, place),
            "Delay" => self.delay(definition),
            "ResourceGroup" => self.group(definition, place),
            "SoftwareConfig" | "StructuredConfig" | "SoftwareComponent" | "CloudConfig" | "MultipartMime" => {
                self.config(definition, place)
            }
            "SoftwareDeployment" | "StructuredDeployment" => self.deployment(definition, place),
            "SoftwareDeploymentGroup"
            | "SoftwareDeployments"
            | "StructuredDeploymentGroup"
            | "StructuredDeployments" => self.deployments(definition, place),
            "WaitConditionHandle" => self.handle(definition),
            "WaitCondition" => self.wait_condition(definition),
            _ => self.cloud(definition),
        }
    }

    /// Adds the resource's step, and gives what then comes after it.
    fn add_step(&mut self, path: &Path, step: Step) -> Frontier {
        let done = step.done(path);
        self.built.steps.insert(path.clone(), step);
        done
    }
}
