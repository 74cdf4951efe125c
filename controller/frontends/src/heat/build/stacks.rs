//! One use of a template: its parameters, its resources in order, and its outputs.

use std::collections::BTreeMap;
use std::sync::Arc;

use indexmap::IndexMap;
use stoker_model::problem::{Location, Problem};
use stoker_plan::yaml::Node;

use super::properties::{self, Properties};
use super::{Builder, Definition, Place, Stop};
use crate::heat::document::{self, name};
use crate::heat::expression::{Facade, Scope};
use crate::heat::parameter::{self, Parameter, Type};
use crate::heat::resources::{Attributes, Resource};
use crate::heat::steps::{self, Frontier};
use crate::heat::template::Template;
use crate::heat::value::{Gap, Value};
use crate::heat::version::NEWTON;
use crate::heat::{leaves, python};

/// There is no cloud, and so only one.
const PROJECT: &str = "stoker";

type Outputs = IndexMap<String, Result<Value, Problem>>;

impl<'a> Builder<'a> {
    pub(super) fn top(&mut self) -> Result<Outputs, Problem> {
        let main = &self.program.main;
        let name = self.program.name.to_string();
        let place = Place { name, id: self.id(""), templates: vec![main.path.clone()], ..Place::default() };
        let mut scope = self.scope(main.clone(), self.program.parameters.clone(), &place);
        self.stack(&mut scope, &place, &Frontier::default(), false)
    }

    fn scope(&mut self, template: Arc<Template>, mut parameters: BTreeMap<String, Value>, place: &Place) -> Scope<'a> {
        let hidden = template
            .parameters
            .iter()
            .filter(|parameter| parameter.hidden)
            .filter_map(|parameter| parameters.get(&parameter.name));
        self.built.secrets.extend(hidden.flat_map(leaves));
        let pseudo =
            [("OS::stack_id", place.id.as_str()), ("OS::stack_name", &place.name), ("OS::project_id", PROJECT)];
        parameters.extend(pseudo.map(|(name, value)| (name.into(), value.into())));
        Scope::new(template, parameters, &self.program.files, self.fuel)
    }

    pub(super) fn nested(&mut self, definition: &Definition, place: &Place) -> Result<Resource, Stop> {
        let template = self.program.files.template(&definition.kind, &definition.at)?;
        let properties = &definition.properties;
        properties
            .only(&Vec::from_iter(template.parameters.iter().map(|parameter| parameter.name.as_str())).join(" "))?;
        let parameters = template
            .parameters
            .iter()
            .map(|parameter| Ok((parameter.name.clone(), self.argument(parameter, properties)?)));
        let parameters = parameters.collect::<Result<_, Problem>>()?;
        let mut place = self.inside(definition, place)?;
        place.templates.push(template.path.clone());

        let mut scope = self.scope(template, parameters, &place);
        let policy = if definition.retained { "Retain" } else { "Delete" };
        scope.facade = Some(Facade {
            metadata: definition.metadata.clone(),
            deletion_policy: policy.into(),
            update_policy: definition.update_policy.values.clone().into(),
        });
        let outputs = self.stack(&mut scope, &place, &definition.after, definition.retained)?;
        let arn = || format!("arn:openstack:heat::{PROJECT}:stacks/{}/{}", place.name, place.id).into();
        let reference = outputs.get("OS::stack_id").cloned().transpose()?.unwrap_or_else(arn);
        let done = Frontier::of(scope.resources.values().map(|resource| &resource.done).chain([&definition.after]));
        Ok(Resource {
            done,
            ..definition.resource(reference, Attributes::Nested { outputs, resources: scope.resources })
        })
    }

    /// A nested template's parameter, from the property of its name.
    fn argument(&self, parameter: &Parameter, properties: &Properties) -> Result<Value, Problem> {
        let default =
            self.program.environment.defaults.get(&parameter.name).map_or(&parameter.default, |(value, _)| value);
        let value = match (parameter.kind, properties.raw(&parameter.name)) {
            (_, Value::Null) if !default.is_null() => default.clone(),
            (Type::Json, given @ (Value::Text(_) | Value::List(_))) | (Type::List, given @ Value::Text(_)) => given,
            // A list reaches the template as text with commas.
            (Type::List, Value::List(items)) if Gap::of(items.iter()).is_none() => {
                let item = |item: &Value| {
                    python::text(&properties::coerce(item, Type::String).unwrap_or_else(|_| item.clone()))
                };
                parameter::split(&Vec::from_iter(items.iter().map(item)).join(","))
            }
            (kind, _) => properties.require(&parameter.name)?.typed(&parameter.name, kind)?,
        };
        parameter.accept(&value).map_err(|cause| properties.at.problem(cause))
    }

    fn stack(
        &mut self,
        scope: &mut Scope,
        place: &Place,
        after: &Frontier,
        retained: bool,
    ) -> Result<Outputs, Problem> {
        let template = scope.template.clone();
        let mut needs = IndexMap::new();
        for (key, node) in &template.resources {
            match node.get("condition").map_or(Ok(Value::Bool(true)), |condition| scope.condition(condition))? {
                Value::Bool(false) => {}
                decision => {
                    needs.insert(name(key), (key, node, decision, dependencies(node, scope)?));
                }
            }
        }
        let mut edges = Vec::new();
        for (.., needed) in needs.values() {
            let position = |Dependency { name, at, may_be_absent }: &Dependency| match needs.get_index_of(name.as_str())
            {
                None if *may_be_absent && scope.declares(name) => None,
                found => Some(found.ok_or_else(|| scope.no_resource(name, at))),
            };
            edges.push(needed.iter().filter_map(position).collect::<Result<Vec<_>, _>>()?);
        }
        let circle = |position: usize| {
            needs[position]
                .0
                .at
                .problem(format!("{} depends on itself, through others or directly", name(needs[position].0)))
        };
        let levels = steps::levels(&edges).map_err(circle)?;
        let mut order = Vec::from_iter(0..needs.len());
        order.sort_by_key(|position| levels[*position]);

        for position in order {
            let (key, node, decision, _) = &needs[position];
            let needed = edges[position].iter().filter_map(|needed| scope.resources.get(name(needs[*needed].0)));
            let after = Frontier::of(needed.map(|resource| &resource.done).chain([after]));
            let made = match decision {
                Value::Gap(gap) => Err(Stop::because(gap, "its condition", &key.at)),
                _ => self.define(key, node, scope, place, after.clone()).and_then(|definition| {
                    self.make(&Definition { retained: retained || definition.retained, ..definition }, place)
                }),
            };
            let resource = match made {
                Ok(resource) => resource,
                Err(Stop::Problem(problem)) => return Err(problem),
                Err(Stop::Unset) => {
                    self.built.is_partial = true;
                    Resource {
                        name: name(key).into(),
                        reference: Gap::unset().into(),
                        attributes: Attributes::Any(Gap::unset().into()),
                        done: after,
                    }
                }
            };
            scope.resources.insert(name(key).into(), resource);
        }
        template.outputs.iter().map(|(key, node)| Ok((name(key).into(), output(node, scope)?))).collect()
    }

    fn define(
        &self,
        key: &Node,
        node: &Node,
        scope: &Scope,
        place: &Place,
        after: Frontier,
    ) -> Result<Definition, Stop> {
        let at = &key.at;
        let written = node.get("type").unwrap_or(node);
        let kind =
            self.resolve(name(key), written.text().ok_or_else(|| written.expected("a type"))?, &written.at, place)?;
        let field = |key| match node.get(key) {
            Some(node) if kind != "OS::Heat::None" => scope.value(node),
            _ => Ok(Value::default()),
        };
        let map = |key| Properties::new(&field(key)?, node.get(key), at);
        let fields = ["deletion_policy", "external_id"].map(|key| Ok((key, field(key)?)));
        let fields = Properties::new(&fields.into_iter().collect::<Result<_, Problem>>()?, Some(node), at)?;
        let policies = ["Delete", "Retain", "Snapshot", "delete", "retain", "snapshot"];
        let policy =
            fields.choice("deletion_policy", &policies[..if scope.template.version < NEWTON { 3 } else { 6 }])?;
        Ok(Definition {
            name: name(key).into(),
            path: place.path(name(key)),
            at: at.clone(),
            properties: map("properties")?,
            metadata: properties::coerce(&field("metadata")?, Type::Json)
                .map_err(|_| at.problem("`metadata` must be a map"))?,
            update_policy: map("update_policy")?,
            retained: policy.eq_ignore_ascii_case("retain"),
            external_id: Some(fields.text("external_id", "")?).filter(|id| !id.is_empty()),
            after,
            kind,
        })
    }
}

/// A resource that another one names.
struct Dependency {
    name: String,
    at: Location,
    /// Its condition may be false.
    may_be_absent: bool,
}

fn dependencies(node: &Node, scope: &Scope) -> Result<Vec<Dependency>, Problem> {
    let mut read = Vec::new();
    ["properties", "metadata", "update_policy"]
        .iter()
        .filter_map(|key| node.get(key))
        .try_for_each(|node| scope.scan(node, &mut read))?;
    let mut all = Vec::from_iter(read.into_iter().map(|(name, at)| Dependency { name, at, may_be_absent: false }));
    if let Some(named) = node.get("depends_on") {
        let value = document::value(named);
        for name in value.list().unwrap_or(std::slice::from_ref(&value)) {
            all.push(Dependency {
                name: name.text().ok_or_else(|| named.expected("a resource's name, or a list of them"))?.into(),
                at: named.at.clone(),
                may_be_absent: true,
            });
        }
    }
    Ok(all)
}

/// The outer error is in how it is written, and the inner in what it comes to.
fn output(node: &Node, scope: &Scope) -> Result<Result<Value, Problem>, Problem> {
    let decision = node.get("condition").map_or(Ok(Value::Bool(true)), |condition| scope.condition(condition))?;
    let mut read = Vec::new();
    match (decision, node.get("value")) {
        (Value::Bool(true), Some(value)) => {
            scope.scan(value, &mut read)?;
            let absent = read.iter().find(|(name, _)| !scope.resources.contains_key(name));
            absent.map_or_else(|| Ok(scope.value(value)), |(name, at)| Err(scope.no_resource(name, at)))
        }
        (gap @ Value::Gap(_), _) => Ok(Ok(gap)),
        _ => Ok(Ok(Value::Null)),
    }
}
