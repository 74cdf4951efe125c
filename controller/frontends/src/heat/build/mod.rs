//! Makes a template's resources in the order of their dependencies, as Heat's engine would, but touches nothing.
//!
//! It is done anew whenever more is known: without nodes, to find the servers and the steps; with the nodes, to
//! rehearse a run; and with the results of steps, for those that read them.

mod balancers;
mod cloud;
mod configs;
mod deployments;
mod groups;
mod healing;
mod ports;
mod properties;
mod scaling;
mod security_groups;
mod servers;
mod simple;
mod stacks;
mod volumes;
mod waits;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use indexmap::IndexMap;
use stoker_model::names::NodeName;
use stoker_model::problem::{Location, Problem};
use stoker_model::protocol::Outputs;
use stoker_plan::{Member, Unmanaged};

use self::properties::Properties;
pub use self::scaling::Policy;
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
    pub outputs: Vec<(String, Result<Value, Problem>)>,
    pub unmanaged: Vec<Unmanaged>,
    /// By each balancer's step, the servers that are members of its pools.
    pub balanced: BTreeMap<Path, BTreeSet<Path>>,
    /// The groups that have a policy for rolling updates.
    rolling_groups: Vec<Path>,
    pub policies: BTreeMap<Path, Policy>,
    /// As in [`super::memory::Memory`].
    pub user_data: BTreeMap<Path, String>,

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
    /// These hold what has been declared so far. It becomes steps once every resource has been made.
    security: security_groups::Declared,
    balancing: balancers::Declared,
    healing: healing::Declared,
    /// By handle, the URLs that scripts may signal.
    signal_urls: BTreeMap<Path, String>,
    /// By id, the AutoScalingGroups.
    scaling_groups: BTreeMap<String, scaling::Limits>,
    /// By server's id, how many volumes have been attached without a device's name.
    unnamed_volumes: BTreeMap<String, u8>,
}

pub fn build(program: &Program, knowledge: &Knowledge) -> Result<Built, Problem> {
    let mut builder = Builder {
        program,
        knowledge,
        fuel: &Fuel::default(),
        built: Built::default(),
        count: 0,
        security: Default::default(),
        balancing: Default::default(),
        healing: Default::default(),
        signal_urls: BTreeMap::new(),
        scaling_groups: BTreeMap::new(),
        unnamed_volumes: BTreeMap::new(),
    };
    builder.built.outputs = builder.top()?.into_iter().collect();
    match builder.finish() {
        Err(Stop::Problem(problem)) => Err(problem),
        Ok(()) | Err(Stop::Unset) => Ok(builder.built),
    }
}

impl Built {
    pub fn is_balanced(&self, server: &Path) -> bool {
        self.balanced.values().any(|members| members.contains(server))
    }

    /// Whether the server is in a group that is updated in batches.
    pub fn rolls(&self, server: &Path) -> bool {
        self.rolling_groups.iter().any(|group| server.strip_prefix(&**group).is_some_and(|rest| rest.starts_with('.')))
    }

    /// Follows the links from a port or a floating address.
    fn server_behind(&self, id: &String) -> Option<&Path> {
        std::iter::successors(Some(id), |id| self.links.get(*id)).take(4).find_map(|id| self.server_paths.get(id))
    }

    pub fn attachments(&self) -> Attached {
        let named = self.servers.iter().rev().filter(|(_, server)| !server.is_borrowed);
        Attached {
            ids: self.links.keys().filter_map(|id| Some((id.clone(), self.server_behind(id)?.clone()))).collect(),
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
            "ResourceChain" => self.chain(definition, place),
            "AutoScalingGroup" => self.scaling_group(definition, place),
            "ScalingPolicy" => self.scaling_policy(definition),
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
            _ if definition.kind == "AWS::CloudFormation::WaitConditionHandle" => self.aws_handle(definition),
            _ if definition.kind == "AWS::CloudFormation::WaitCondition" => self.aws_wait_condition(definition),
            _ => self.cloud(definition),
        }
    }

    /// Adds the steps that follow from the resources as a whole. Each node takes them in this order.
    fn finish(&mut self) -> Result<(), Stop> {
        let balancers = self.balancers()?;
        self.add_firewall(&balancers)?;
        self.add_occupation();
        self.add_signal_listener();
        self.add_balancers(&balancers);
        self.turn_on_healing();
        Ok(())
    }

    /// Lists the resource's properties that have a value, and are not among the `heeded` ones.
    fn ignore_all_but(&mut self, definition: &Definition, heeded: &str) {
        for (name, value) in &definition.properties.values {
            let name = super::python::text(name);
            let is_heeded = heeded.split_whitespace().chain(["name", "description"]).any(|heeded| heeded == name);
            if value.is_true() && !is_heeded {
                self.ignore(definition, &name);
            }
        }
    }

    fn ignore(&mut self, definition: &Definition, property: &str) {
        let ignored = Unmanaged {
            name: definition.path.to_string(),
            kind: definition.kind.clone(),
            property: Some(property.into()),
        };
        if self.built.unmanaged.last() != Some(&ignored) {
            self.built.unmanaged.push(ignored);
        }
    }

    /// Adds the resource's step, and gives what then comes after it.
    fn add_step(&mut self, path: &Path, step: Step) -> Frontier {
        let done = step.done(path);
        self.built.steps.insert(path.clone(), step);
        done
    }
}
