//! The numbered events: what has happened to the fleet, and the audit of who asked for what.

use std::collections::BTreeMap;

use stoker_model::names::Labels;
use stoker_scheduler::records::{self, EventKind};
use strum::VariantNames;

#[derive(Clone, Debug)]
pub struct Event {
    /// Counts from 1. After a restore, numbers that were lost are used again.
    pub sequence: i64,
    pub at: i64,
    /// One of [`kinds`].
    pub kind: String,
    pub message: String,
    pub about: BTreeMap<String, String>,
    /// It decides which confined operators see the event.
    pub scope: Labels,
}

/// It has names and never values, so it holds no secret.
#[derive(Clone)]
pub struct AuditEntry {
    pub kind: AuditKind,
    pub message: String,
    pub about: BTreeMap<String, String>,
}

/// Scripts read these names, so they never change.
#[derive(Clone, Copy, PartialEq, strum::Display, strum::VariantNames)]
pub enum AuditKind {
    #[strum(serialize = "audit.done")]
    Done,
    /// An operator's call was refused.
    #[strum(serialize = "audit.refused")]
    Refused,
    /// Anybody else's call was refused.
    #[strum(serialize = "audit.turned_away")]
    TurnedAway,
}

pub fn kinds() -> impl Iterator<Item = &'static str> {
    audit_kinds().chain(EventKind::VARIANTS.iter().copied())
}

pub fn audit_kinds() -> impl Iterator<Item = &'static str> {
    AuditKind::VARIANTS.iter().copied()
}

/// `wanted` is a kind, or the part of one before its dot.
pub(crate) fn covers(wanted: &str, kind: &str) -> bool {
    kind == wanted || kind.split('.').next() == Some(wanted)
}

impl Event {
    pub fn is_audit(&self) -> bool {
        covers("audit", &self.kind)
    }
}

/// Gives each event its number.
pub struct EventCounter {
    last: i64,
}

impl EventCounter {
    pub(crate) fn new(last: i64) -> Self {
        Self { last }
    }

    pub fn last(&self) -> i64 {
        self.last
    }

    pub(crate) fn number(&mut self, records::Event { at, kind, message, about, scope }: records::Event) -> Event {
        self.last += 1;
        Event { sequence: self.last, at, kind: kind.to_string(), message, about, scope }
    }

    pub(crate) fn number_entry(&mut self, AuditEntry { kind, message, about }: AuditEntry, at: i64) -> Event {
        self.last += 1;
        Event { sequence: self.last, at, kind: kind.to_string(), message, about, scope: Labels::new() }
    }
}
