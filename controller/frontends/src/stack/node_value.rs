//! Members as templates see them, and the node that a step is rendered for.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use minijinja::Value;
use minijinja::value::{Enumerator, Object, Serde};
use stoker_plan::Member;

use super::scope::Scope;

/// It becomes a map when it is first read, so a large group costs little unless a template goes through it.
#[derive(Debug)]
pub struct NodeValue {
    member: Member,
    map: OnceLock<Value>,
}

impl NodeValue {
    pub fn of(member: &Member) -> Value {
        Value::from_object(Self { member: member.clone(), map: OnceLock::new() })
    }

    fn map(&self) -> &Value {
        self.map.get_or_init(|| Value::from(Serde(&self.member)))
    }
}

impl Object for NodeValue {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.map().as_object()?.get_value(key)
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        self.map().as_object().map_or(Enumerator::Empty, |map| map.enumerate())
    }
}

/// The part of the templates' context that differs from node to node. A step that reads none of it is rendered once
/// for all of its nodes.
#[derive(Debug)]
pub struct OwnNode {
    node: Option<Value>,
    feeds: Value,
    was_read: AtomicBool,
}

impl OwnNode {
    pub fn new(node: Option<Value>, scope: &Scope) -> Arc<Self> {
        Arc::new(Self { feeds: scope.feeds(node.as_ref()), node, was_read: AtomicBool::new(false) })
    }

    pub fn is_defined(&self) -> bool {
        self.node.is_some()
    }

    pub fn was_read(&self) -> bool {
        self.was_read.load(Ordering::Relaxed)
    }
}

impl Object for OwnNode {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let value = match key.as_str()? {
            "node" => self.node.clone().unwrap_or_default(),
            "feeds" => self.feeds.clone(),
            _ => return None,
        };
        self.was_read.store(true, Ordering::Relaxed);
        Some(value)
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Str(&["node", "feeds"])
    }
}
