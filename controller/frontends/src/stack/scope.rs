//! The values of `node`, `groups`, `steps`, `feeds` and `stacks` in templates. Each list is built once and shared by all nodes.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use minijinja::Value;
use minijinja::value::{Enumerator, Object, ObjectRepr, Serde};
use serde_json::Value as Json;
use stoker_model::facts::{Facts, Interface};
use stoker_model::names::{FeedName, Labels, NodeName, StackName};
use stoker_model::protocol::Outputs;
use stoker_plan::feed::Document;
use stoker_plan::{self as plan, Member, RenderContext, SharedOutputs, StackOutput};
use stoker_redaction::SHORTEST_SECRET;

use super::node_value::NodeValue;
use super::outline::{Outline, StepOutline, local_name};

pub type Computed = BTreeMap<String, (Json, bool)>;

pub struct Scope {
    /// The nodes are made up. A template that reads them is tried for its mistakes, and its result is not used.
    pub stand_in: bool,
    pub groups: Value,
    pub steps: Value,
    pub stacks: Value,
    shared: SharedOutputs,
    /// Each step's nodes.
    pub peers: Vec<Value>,
    /// What the nodes call each step.
    pub ids: Vec<String>,
    /// Each with all that it holds.
    feeds: Vec<(FeedName, Arc<Document>, Value)>,
    /// By [`member_key`].
    nodes: HashMap<(NodeName, u32), Value>,
    learnt: BTreeMap<String, Value>,
    positions: BTreeSet<usize>,
    /// Secret parameters and outputs, and the unmarked outputs that turned out to hold one.
    secrets: BTreeSet<String>,
    tainted: BTreeSet<(usize, String)>,
    /// The secret outputs that are expressions. No node reports these, so only a render can make them known.
    pub computed_secrets: BTreeSet<String>,
}

impl Scope {
    pub fn new(outline: &Outline, context: &RenderContext, mut secrets: Vec<String>) -> Self {
        let RenderContext { members, ids, feeds, shared, .. } = context;
        let shared_secrets = shared.values().flat_map(BTreeMap::values).filter(|output| output.secret);
        secrets.extend(shared_secrets.flat_map(|output| crate::input::leaves(&output.value)));
        let stack = |(name, outputs): (&StackName, &BTreeMap<String, StackOutput>)| {
            let values = outputs.iter().map(|(name, output)| (name.clone(), Value::from(Serde(&output.value))));
            (name.to_string(), Value::from_pairs([("outputs", Value::from_pairs(values))]))
        };
        let nodes: HashMap<_, _> =
            members.iter().flatten().map(|member| (member_key(member), Self::outsider(member))).collect();
        let list = |members: Vec<&Member>| {
            Value::from_iter(members.into_iter().map(|member| nodes[&member_key(member)].clone()))
        };
        let groups = outline.groups.iter().zip(members);
        let groups = groups.map(|(group, members)| (group.name.to_string(), list(members.iter().collect())));
        // Most steps have the groups of an earlier one.
        let mut lists = HashMap::new();
        let peers = outline.steps.iter().map(|step| {
            lists.entry(&step.groups).or_insert_with(|| list(plan::nodes_of(&step.groups, members))).clone()
        });
        Self {
            stand_in: false,
            peers: peers.collect(),
            groups: Value::from_pairs(groups),
            ids: ids.clone(),
            stacks: Value::from_pairs(shared.iter().map(stack)),
            shared: shared.clone(),
            feeds: feeds
                .iter()
                .map(|(name, document)| (name.clone(), document.clone(), Value::from(Serde(document.view(None)))))
                .collect(),
            secrets: secrets.into_iter().collect(),
            nodes,
            ..Self::stand_in(outline)
        }
    }

    pub fn stand_in(outline: &Outline) -> Self {
        Self {
            stand_in: true,
            groups: Value::from_pairs(
                outline.groups.iter().map(|group| (group.name.to_string(), Value::from_object(AnyGroup))),
            ),
            // With one for a step that is yet to be added to the outline.
            peers: vec![Value::from_object(AnyGroup); outline.steps.len() + 1],
            steps: Value::from(BTreeMap::<String, Value>::new()),
            ids: outline.steps.iter().map(|step| step.name.to_string()).collect(),
            feeds: Vec::new(),
            stacks: Value::from(BTreeMap::<String, Value>::new()),
            shared: SharedOutputs::new(),
            nodes: HashMap::new(),
            learnt: BTreeMap::new(),
            positions: BTreeSet::new(),
            secrets: BTreeSet::new(),
            tainted: BTreeSet::new(),
            computed_secrets: BTreeSet::new(),
        }
    }

    /// `computed` has, for each node, the outputs that are expressions, and whether each is secret.
    pub fn learn(
        &mut self,
        position: usize,
        step: &StepOutline,
        results: &[(&Member, Option<&Outputs>)],
        computed: &[Computed],
    ) {
        let mut columns = Vec::new();
        for output in &step.outputs {
            let name = &output.name;
            let of_node = |((_, outputs), computed): (&(&Member, Option<&Outputs>), &Computed)| match output.value {
                Some(_) => computed.get(name).map(|(value, _)| value.clone()),
                None => outputs.and_then(|outputs| outputs.get(name)).map(|text| Json::from(text.as_str())),
            };
            let column: Vec<_> = results.iter().zip(computed).map(of_node).collect();
            let mut texts = column.iter().flatten().filter_map(Json::as_str);
            if output.secret && output.value.is_some() {
                self.computed_secrets.extend(column.iter().flatten().flat_map(crate::input::leaves));
            }
            if output.secret {
                self.secrets.extend(texts.map(Into::into));
            } else if computed.iter().any(|computed| computed.get(name).is_some_and(|(_, secret)| *secret))
                || texts.any(|text| {
                    self.secrets.iter().any(|secret| secret.len() >= SHORTEST_SECRET && text.contains(secret))
                })
            {
                self.tainted.insert((position, name.clone()));
            }
            columns.push((name.clone(), Value::from(Serde(column))));
        }
        let nodes: Vec<_> =
            results.iter().filter(|(_, outputs)| outputs.is_some()).map(|(member, _)| self.node(member)).collect();
        let learnt = Value::from_pairs([("outputs", Value::from_pairs(columns)), ("nodes", Value::from(nodes))]);
        self.learnt.extend(step.aliases.iter().chain([&step.name]).map(|name| (name.to_string(), learnt.clone())));
        self.steps = Value::from(self.learnt.clone());
        self.positions.insert(position);
    }

    /// `steps` inside the module that a step uses.
    pub fn steps_within(&self, step: &str) -> Value {
        let inner =
            |(name, learnt): (&String, &Value)| Some((local_name(Some(step), name)?.to_owned(), learnt.clone()));
        Value::from_pairs(self.learnt.iter().filter_map(inner))
    }

    pub fn node(&self, member: &Member) -> Value {
        self.nodes.get(&member_key(member)).cloned().unwrap_or_else(|| Self::outsider(member))
    }

    /// A node that is in none of the groups.
    pub fn outsider(member: &Member) -> Value {
        NodeValue::of(member)
    }

    /// As that node sees them.
    pub fn feeds(&self, node: Option<&Value>) -> Value {
        let labels =
            || serde_json::from_value::<Labels>(serde_json::to_value(node?.get_attr("labels").ok()?).ok()?).ok();
        let view = |document: &Document| Value::from(Serde(document.view(Some(&labels().unwrap_or_default()))));
        Value::from_pairs(self.feeds.iter().map(|(name, document, whole)| {
            (name.to_string(), if document.varies() && node.is_some() { view(document) } else { whole.clone() })
        }))
    }

    pub fn shared_output(&self, stack: &StackName, name: &str) -> Option<&StackOutput> {
        self.shared.get(stack)?.get(name)
    }

    pub fn holds_secret(&self, step: usize, output: &str) -> bool {
        self.tainted.contains(&(step, output.into()))
    }

    pub fn knows(&self, step: usize) -> bool {
        self.positions.contains(&step)
    }
}

/// A node differs from one group to another only by its index.
fn member_key(member: &Member) -> (NodeName, u32) {
    (member.name.clone(), member.index)
}

/// Has every key that a real node has, every label and every interface.
pub fn stand_in_node() -> Value {
    let facts = Facts {
        addresses: stand_in_addresses(),
        hostname: "node".into(),
        fqdn: "node.example.com".into(),
        kernel: "6.1.0-1-amd64".into(),
        cpus: 1,
        memory: 1 << 30,
        ..Facts::default()
    };
    Value::from_pairs([
        ("name", Value::from("node")),
        ("address", Value::from("192.0.2.1")),
        ("labels", Value::from_object(AnyLabels)),
        ("facts", minijinja::context! { interfaces => Value::from_object(AnyInterfaces), ..Value::from(Serde(facts)) }),
        ("index", Value::from(0)),
    ])
}

fn stand_in_addresses() -> Vec<String> {
    vec!["192.0.2.1".into(); 8]
}

#[derive(Debug)]
struct AnyInterfaces;

impl Object for AnyInterfaces {
    fn get_value(self: &Arc<Self>, _: &Value) -> Option<Value> {
        Some(Value::from(Serde(Interface { mac: "02:00:00:00:00:01".into(), addresses: stand_in_addresses() })))
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Str(&["eth0"])
    }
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
