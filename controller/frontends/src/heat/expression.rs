//! Evaluates what a template writes, within one of its stacks.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;

use stoker_model::problem::{Location, Problem, suggestion};
use stoker_plan::yaml::{self, Node};

use super::functions::{self, Form, Function};
use super::resources::Resource;
use super::template::{self, Files, Template};
use super::value::{Gap, Value};
use super::version::{LIBERTY, PIKE, WALLABY};
use super::{document, python, version};

/// The most that all of a stack's functions may give. A part costs one, and so do 64 bytes.
const FUEL: usize = 20_000_000;

/// How deep a value may be, and a chain of conditions.
const MAX_DEPTH: usize = 64;

pub struct Fuel(Cell<usize>);

impl Default for Fuel {
    fn default() -> Self {
        Self(FUEL.into())
    }
}

impl Fuel {
    pub fn charge(&self, value: &Value, at: &Location) -> Result<(), Problem> {
        let mut next = vec![(value, 0)];
        while let Some((value, depth)) = next.pop() {
            let left = self.0.get().checked_sub(1 + value.text().map_or(0, str::len) / 64);
            self.0
                .set(left.ok_or_else(|| at.problem(format!("the templates take more than {FUEL} steps to evaluate")))?);
            match value {
                _ if depth > MAX_DEPTH => {
                    return Err(at.problem(format!("values are nested more than {MAX_DEPTH} deep")));
                }
                Value::List(items) => next.extend(items.iter().map(|item| (item, depth + 1))),
                Value::Map(map) => {
                    next.extend(map.iter().flat_map(|(key, item)| [(key, depth + 1), (item, depth + 1)]))
                }
                _ => {}
            }
        }
        Ok(())
    }
}

/// What a nested stack can read of the resource that it is.
pub struct Facade {
    pub metadata: Value,
    pub deletion_policy: Value,
    pub update_policy: Value,
}

/// One use of a template.
pub struct Scope<'a> {
    pub template: Arc<Template>,
    pub parameters: BTreeMap<String, Value>,
    /// Only a nested stack has one.
    pub facade: Option<Facade>,
    /// Those that have been made so far.
    pub resources: BTreeMap<String, Resource>,
    files: &'a Files,
    fuel: &'a Fuel,
    /// `None` while it is being worked out.
    conditions: RefCell<BTreeMap<String, Option<Value>>>,
    depth: Cell<usize>,
}

fn items(node: &Node) -> &[Node] {
    if let yaml::Value::List(items) = &node.value { items } else { &[] }
}

fn children(node: &Node) -> impl Iterator<Item = &Node> {
    items(node).iter().chain(node.entries().unwrap_or_default().iter().map(|(_, value)| value))
}

/// The key and the value of a map that has just one.
fn sole_entry(node: &Node) -> Option<(&str, &Node)> {
    if let Ok([(key, value)]) = node.entries() { Some((key.text()?, value)) } else { None }
}

impl<'a> Scope<'a> {
    pub fn new(template: Arc<Template>, parameters: BTreeMap<String, Value>, files: &'a Files, fuel: &'a Fuel) -> Self {
        let facade = Default::default();
        let resources = Default::default();
        let conditions = Default::default();
        let depth = Default::default();
        Self { template, parameters, facade, resources, files, fuel, conditions, depth }
    }

    /// The function that the node calls, with its arguments.
    fn call<'n>(&self, node: &'n Node) -> Result<Option<(&'static Function, &'n Node)>, Problem> {
        let version = self.template.version;
        let found = |node: &'n Node| {
            sole_entry(node).and_then(|(name, arguments)| Some((functions::find(name, version)?, arguments)))
        };
        let Some((function @ Function { name, .. }, arguments)) = found(node) else { return Ok(None) };
        match (function.form, &arguments.value) {
            _ if *name == "yaql" => Err(node.at.problem("`yaql` is not supported")),
            _ if version >= function.until => {
                Err(node.at.problem(format!("this template version no longer has `{name}`")))
            }
            (Form::Any, _) | (Form::List, yaml::Value::List(_)) => Ok(Some((function, arguments))),
            (Form::Map, yaml::Value::Map(_)) if found(arguments).is_none() => Ok(Some((function, arguments))),
            (form, _) => {
                Err(node.at.problem(format!("`{name}` takes {}", if form == Form::List { "a list" } else { "a map" })))
            }
        }
    }

    pub fn value(&self, node: &Node) -> Result<Value, Problem> {
        Ok(self.evaluate(node)?.unwrap_or_default())
    }

    /// Gives `None` for an `if` without an `else` whose condition is false. What holds that leaves it out.
    fn evaluate(&self, node: &Node) -> Result<Option<Value>, Problem> {
        let value = match (self.call(node)?, &node.value) {
            (Some((Function { name: "if", .. }, arguments)), _) => {
                let (decision, branches) = self.branches(arguments)?;
                let mut values = branches.iter().map(|branch| self.evaluate(branch)).collect::<Result<Vec<_>, _>>()?;
                let undecided =
                    decision.is_gap().then(|| Gap::of(values.iter().flatten().chain([&decision]))).flatten();
                return Ok(undecided.map(Value::from).or(values.pop().flatten()));
            }
            (Some((function, arguments)), _) => {
                let value = self.apply(function, &self.value(arguments)?, &node.at)?;
                self.fuel.charge(&value, &node.at).map(|()| value)?
            }
            (None, yaml::Value::List(items)) => {
                items.iter().filter_map(|item| self.evaluate(item).transpose()).collect::<Result<_, _>>()?
            }
            (None, yaml::Value::Map(entries)) => {
                let entry = |(key, item): &(Node, Node)| {
                    Some(self.evaluate(item).transpose()?.map(|item| (document::value(key), item)))
                };
                entries.iter().filter_map(entry).collect::<Result<_, _>>()?
            }
            (None, yaml::Value::Scalar { .. }) => document::value(node),
        };
        self.fuel.charge(&Value::Null, &node.at)?;
        Ok(Some(value))
    }

    /// The decision of an `if`, and its branches that may count.
    fn branches<'n>(&self, arguments: &'n Node) -> Result<(Value, &'n [Node]), Problem> {
        let (condition, branches) = match items(arguments) {
            [condition, branches @ ..]
                if branches.len() == 2 || (branches.len() == 1 && self.template.version >= WALLABY) =>
            {
                (condition, branches)
            }
            _ => return Err(arguments.at.problem("`if` takes a condition and two values")),
        };
        Ok(match self.condition(condition)? {
            decision @ Value::Bool(true) => (decision, &branches[..1]),
            decision @ Value::Bool(false) => (decision, &branches[1..]),
            gap => (gap, branches),
        })
    }

    fn apply(&self, function: &Function, arguments: &Value, at: &Location) -> Result<Value, Problem> {
        let problem = |cause: String| at.problem(format!("`{}`: {cause}", function.name));
        if let Some(outcome) = function.apply(arguments, self.template.version) {
            return outcome.map_err(problem);
        }
        let (first, path) = arguments.list().and_then(<[_]>::split_first).unwrap_or((arguments, &[]));
        let name = match first {
            _ if function.name == "Fn::GetAZs" => {
                return Ok(Gap {
                    unknowable: Some(at.problem("the availability zones belong to the cloud")),
                    ..Gap::default()
                }
                .into());
            }
            Value::Text(name) if arguments.text().is_some() || matches!(function.name, "get_param" | "get_attr") => {
                &**name
            }
            Value::Gap(_) => return Ok(first.select(&[Value::Null])),
            _ => return Err(problem("it takes a name".into())),
        };
        match function.name {
            "get_resource" => Ok(self.resource(name, at)?.reference.clone()),
            "Ref" if self.declares(name) => Ok(self.resource(name, at)?.reference.clone()),
            "get_attr" if path.is_empty() && self.template.version < LIBERTY => {
                Err(problem("it takes a resource and an attribute".into()))
            }
            // Before Juno, the resource was not shown the path.
            "get_attr" if self.template.version < version::JUNO && self.resource(name, at)?.is_group() => {
                Ok(self.resource(name, at)?.attribute(&path[..1], at)?.select(&path[1..]))
            }
            "get_attr" => self.resource(name, at)?.attribute(path, at),
            "get_file" => {
                Ok(Value::Text(self.files.text(&template::locate(&self.template.path, name).map_err(problem)?, at)?))
            }
            "resource_facade" | "Fn::ResourceFacade" => {
                let known = if function.name == "resource_facade" {
                    ["metadata", "deletion_policy", "update_policy"]
                } else {
                    ["Metadata", "DeletionPolicy", "UpdatePolicy"]
                };
                let facade = self.facade.as_ref().ok_or_else(|| problem("this template is not nested".into()))?;
                let values = [&facade.metadata, &facade.deletion_policy, &facade.update_policy];
                let asked = known.iter().zip(values).find(|(known, _)| **known == name);
                asked
                    .map(|(_, value)| value.clone())
                    .ok_or_else(|| problem(format!("it takes one of {}", known.join(", "))))
            }
            _ => {
                let unknown =
                    || problem(format!("there is no parameter `{name}`{}", suggestion(name, self.parameters.keys())));
                let step = |value: Value, key: &Value| {
                    let is_index_as_text = key.text().is_some() && value.map().is_none() && !value.is_gap();
                    if is_index_as_text { value.item(&Value::Int(python::integer(key)?)) } else { value.item(key) }
                };
                Ok(path
                    .iter()
                    .try_fold(self.parameters.get(name).ok_or_else(unknown)?.clone(), step)
                    .unwrap_or("".into()))
            }
        }
    }

    pub fn declares(&self, resource: &str) -> bool {
        self.template.resources.iter().any(|(key, _)| key.text() == Some(resource))
    }

    fn resource(&self, name: &str, at: &Location) -> Result<&Resource, Problem> {
        self.resources.get(name).ok_or_else(|| self.no_resource(name, at))
    }

    pub fn no_resource(&self, name: &str, at: &Location) -> Problem {
        let declared = self.template.resources.iter().map(|(key, _)| document::name(key));
        let hint =
            if self.declares(name) { ", since its condition is false".into() } else { suggestion(name, declared) };
        at.problem(format!("there is no resource `{name}`{hint}"))
    }

    /// Adds the resources that the node reads.
    pub fn scan(&self, node: &Node, read: &mut Vec<(String, Location)>) -> Result<(), Problem> {
        let named = match self.call(node)? {
            Some((Function { name: "if", .. }, arguments)) => {
                return self.branches(arguments)?.1.iter().try_for_each(|branch| self.scan(branch, read));
            }
            Some((Function { name: "get_attr", .. }, arguments)) => items(arguments).first(),
            Some((Function { name: "get_resource", .. }, arguments)) => Some(arguments),
            Some((Function { name: "Ref", .. }, arguments)) => {
                Some(arguments).filter(|name| self.declares(document::name(name)))
            }
            _ => None,
        };
        read.extend(
            named
                .map(|name| self.value(name))
                .transpose()?
                .and_then(|name| Some((name.text()?.into(), node.at.clone()))),
        );
        children(node).try_for_each(|child| self.scan(child, read))
    }

    /// A boolean, or a gap.
    pub fn condition(&self, node: &Node) -> Result<Value, Problem> {
        self.decide(self.term(node)?, &node.at)
    }

    /// Takes a condition's name for that condition.
    fn decide(&self, term: Value, at: &Location) -> Result<Value, Problem> {
        let name = match &term {
            Value::Bool(_) | Value::Gap(_) => return Ok(term),
            Value::Null => return Ok(Value::Bool(true)),
            Value::Text(name) => &**name,
            _ => return Err(at.problem(format!("expected a condition, found {}", term.kind()))),
        };
        let conditions = &self.template.conditions;
        // The text is not repeated, since it may be a parameter's.
        let node = conditions
            .get(name)
            .ok_or_else(|| at.problem(format!("this names no condition{}", suggestion(name, conditions.keys()))))?;
        if let Some(known) = self.conditions.borrow().get(name) {
            return known.clone().ok_or_else(|| at.problem(format!("the condition {name} depends on itself")));
        }
        self.conditions.borrow_mut().insert(name.into(), None);
        let decision = self.term(node)?;
        if !matches!(decision, Value::Bool(_) | Value::Gap(_)) {
            return Err(node
                .at
                .problem(format!("the condition {name} gives {}, and must give a boolean", decision.kind())));
        }
        self.conditions.borrow_mut().insert(name.into(), Some(decision.clone()));
        Ok(decision)
    }

    /// A value within a condition, where other functions hold.
    fn term(&self, node: &Node) -> Result<Value, Problem> {
        if self.depth.replace(self.depth.get() + 1) > MAX_DEPTH {
            return Err(node.at.problem(format!("conditions are nested more than {MAX_DEPTH} deep")));
        }
        let term = self.nested_term(node);
        self.depth.set(self.depth.get() - 1);
        term
    }

    fn nested_term(&self, node: &Node) -> Result<Value, Problem> {
        let at = &node.at;
        let operands = |arguments| items(arguments).iter().map(|item| self.term(item)).collect::<Result<Vec<_>, _>>();
        Ok(match (sole_entry(node), self.call(node)?, &node.value) {
            (Some(("equals", arguments)), ..) => match operands(arguments)?.as_slice() {
                [Value::Gap(gap), other] | [other, Value::Gap(gap)] if gap.is_word && !other.is_true() => {
                    Value::Bool(false)
                }
                both @ [a, b] => Gap::of(both).map_or(Value::Bool(a == b), Value::from),
                _ => return Err(at.problem("`equals` takes two values")),
            },
            (Some(("not", arguments)), ..) if arguments.is_null() => return Err(at.problem("`not` takes a condition")),
            (Some(("not", arguments)), ..) => match self.condition(arguments)? {
                Value::Bool(truth) => Value::Bool(!truth),
                gap => gap,
            },
            (Some((name @ ("and" | "or"), arguments)), ..) => {
                let operands = operands(arguments)?;
                let decisive = Value::Bool(name == "or");
                let mut decisions = Vec::new();
                if operands.len() < 2 {
                    return Err(at.problem(format!("`{name}` takes a list of at least two conditions")));
                }
                for operand in operands {
                    decisions.push(self.decide(operand, at)?);
                    if decisions.last() == Some(&decisive) {
                        return Ok(decisive);
                    }
                }
                Gap::of(&decisions).map_or(Value::Bool(name == "and"), Value::from)
            }
            (_, Some((function @ Function { name: "get_param", .. }, arguments)), _) => {
                self.apply(function, &self.term(arguments)?, at)?
            }
            (_, Some((function @ Function { name: "contains", .. }, arguments)), _)
                if self.template.version >= PIKE =>
            {
                self.apply(function, &self.term(arguments)?, at)?
            }
            (_, Some((function, _)), _) => {
                return Err(at.problem(format!("a condition cannot use `{}`", function.name)));
            }
            (.., yaml::Value::List(_)) => operands(node)?.into(),
            (.., yaml::Value::Map(entries)) => entries
                .iter()
                .map(|(key, item)| Ok((document::value(key), self.term(item)?)))
                .collect::<Result<_, Problem>>()?,
            _ => document::value(node),
        })
    }
}
