//! The values of `node`, `groups` and `steps` in templates. Each list is built once and shared by all nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use minijinja::Value;
use minijinja::value::{Enumerator, Object, ObjectRepr, Serde};

use super::outline::{Outline, StepOutline};
use crate::plan::{Facts, Member, Members, OutputPlan, Outputs, SHORTEST_SECRET};

pub struct Scope {
    /// The nodes are made up. A template that reads them is tried for its mistakes, and its result is not used.
    pub stand_in: bool,
    pub groups: Value,
    pub steps: Value,
    /// What the nodes call each step.
    pub ids: Vec<String>,
    learnt: BTreeMap<String, Value>,
    positions: BTreeSet<usize>,
    /// Secret parameters and outputs, and the unmarked outputs that turned out to hold one.
    secrets: BTreeSet<String>,
    tainted: BTreeSet<(usize, String)>,
}

impl Scope {
    pub fn new(outline: &Outline, members: &Members, ids: &[String], secrets: Vec<String>) -> Self {
        let groups = outline
            .groups
            .iter()
            .zip(members)
            .map(|(group, members)| (group.name.to_string(), Value::from(Serde(members))));
        Self {
            stand_in: false,
            groups: Value::from_pairs(groups),
            ids: ids.into(),
            secrets: secrets.into_iter().collect(),
            ..Self::stand_in(outline)
        }
    }

    pub fn stand_in(outline: &Outline) -> Self {
        Self {
            stand_in: true,
            groups: Value::from_pairs(
                outline.groups.iter().map(|group| (group.name.to_string(), Value::from_object(AnyGroup))),
            ),
            steps: Value::from(BTreeMap::<String, Value>::new()),
            ids: outline.steps.iter().map(|step| step.name.to_string()).collect(),
            learnt: BTreeMap::new(),
            positions: BTreeSet::new(),
            secrets: BTreeSet::new(),
            tainted: BTreeSet::new(),
        }
    }

    pub fn learn(&mut self, position: usize, step: &StepOutline, results: &[(&Member, Option<&Outputs>)]) {
        let mut columns = Vec::new();
        for OutputPlan { name, secret } in &step.outputs {
            let column: Vec<_> =
                results.iter().map(|(_, outputs)| outputs.and_then(|outputs| outputs.get(name))).collect();
            let mut values = column.iter().flatten();
            if *secret {
                self.secrets.extend(values.map(|value| (*value).clone()));
            } else if values.any(|value| {
                self.secrets.iter().any(|secret| secret.len() >= SHORTEST_SECRET && value.contains(secret))
            }) {
                self.tainted.insert((position, name.clone()));
            }
            columns.push((name.clone(), Value::from(Serde(column))));
        }
        let nodes: Vec<_> =
            results.iter().filter(|(_, outputs)| outputs.is_some()).map(|(member, _)| node(member)).collect();
        self.learnt.insert(
            step.name.to_string(),
            Value::from_pairs([("outputs", Value::from_pairs(columns)), ("nodes", Value::from(nodes))]),
        );
        self.steps = Value::from(self.learnt.clone());
        self.positions.insert(position);
    }

    pub fn holds_secret(&self, step: usize, output: &str) -> bool {
        self.tainted.contains(&(step, output.into()))
    }

    pub fn knows(&self, step: usize) -> bool {
        self.positions.contains(&step)
    }
}

pub fn node(member: &Member) -> Value {
    Value::from(Serde(member))
}

/// Has every key that a real node has, and every label.
pub fn stand_in_node() -> Value {
    let facts = Facts {
        addresses: vec!["192.0.2.1".into(); 8],
        hostname: "node".into(),
        cpus: 1,
        memory: 1 << 30,
        ..Facts::default()
    };
    Value::from_pairs([
        ("name", Value::from("node")),
        ("address", Value::from("192.0.2.1")),
        ("labels", Value::from_object(AnyLabels)),
        ("facts", Value::from(Serde(facts))),
        ("index", Value::from(0)),
    ])
}

#[derive(Debug)]
struct AnyLabels;

impl Object for AnyLabels {
    fn get_value(self: &Arc<Self>, _: &Value) -> Option<Value> {
        Some(Value::from("1"))
    }
}

/// Has one member, and one at any index too.
#[derive(Debug)]
struct AnyGroup;

impl Object for AnyGroup {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Seq
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        key.is_integer().then(stand_in_node)
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Seq(1)
    }
}
