//! The values of `node`, `groups` and `steps` in templates. Each list is built once and shared by all nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use minijinja::Value;
use minijinja::value::{Enumerator, Object, ObjectRepr, Serde};

use super::outline::{Outline, StepOutline};
use crate::plan::{Facts, Member, Members, Outputs};

pub struct Scope {
    /// The nodes are made up. A template that reads them is tried for its mistakes, and its result is not used.
    pub stand_in: bool,
    pub groups: Value,
    pub steps: Value,
    learnt: BTreeMap<String, Value>,
    positions: BTreeSet<usize>,
}

impl Scope {
    pub fn new(outline: &Outline, members: &Members) -> Self {
        let groups = outline
            .groups
            .iter()
            .zip(members)
            .map(|(group, members)| (group.name.to_string(), Value::from(Serde(members))));
        Self::with_groups(Value::from_pairs(groups), false)
    }

    pub fn stand_in(outline: &Outline) -> Self {
        Self::with_groups(
            Value::from_pairs(
                outline.groups.iter().map(|group| (group.name.to_string(), Value::from_object(AnyGroup))),
            ),
            true,
        )
    }

    fn with_groups(groups: Value, stand_in: bool) -> Self {
        Self {
            stand_in,
            groups,
            steps: Value::from(BTreeMap::<String, Value>::new()),
            learnt: BTreeMap::new(),
            positions: BTreeSet::new(),
        }
    }

    pub fn learn(&mut self, position: usize, step: &StepOutline, results: &[(&Member, Option<&Outputs>)]) {
        let column = |name: &String| {
            Value::from(Serde(
                results.iter().map(|(_, outputs)| outputs.and_then(|outputs| outputs.get(name))).collect::<Vec<_>>(),
            ))
        };
        let outputs = Value::from_pairs(step.outputs.iter().map(|name| (name.clone(), column(name))));
        let nodes: Vec<_> =
            results.iter().filter(|(_, outputs)| outputs.is_some()).map(|(member, _)| node(member)).collect();
        self.learnt
            .insert(step.name.to_string(), Value::from_pairs([("outputs", outputs), ("nodes", Value::from(nodes))]));
        self.steps = Value::from(self.learnt.clone());
        self.positions.insert(position);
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
