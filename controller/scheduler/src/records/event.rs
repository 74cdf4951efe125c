//! Something that has happened to the fleet, for operators and their webhooks.

use std::collections::BTreeMap;

use stoker_model::names::Labels;

#[derive(Clone, Debug)]
pub struct Event {
    pub at: i64,
    pub kind: EventKind,
    pub message: String,
    /// Such as its `stack` and its `node`.
    pub about: BTreeMap<String, String>,
    /// That of its stack, or else its node's labels. It decides which confined operators see the event.
    pub scope: Labels,
}

/// Scripts read these names, so they never change.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::VariantNames)]
pub enum EventKind {
    #[strum(serialize = "node.enrolled")]
    NodeEnrolled,
    #[strum(serialize = "node.labelled")]
    NodeLabelled,
    #[strum(serialize = "node.removed")]
    NodeRemoved,
    #[strum(serialize = "node.drained")]
    NodeDrained,
    #[strum(serialize = "node.resumed")]
    NodeResumed,
    #[strum(serialize = "member.healthy")]
    MemberHealthy,
    #[strum(serialize = "member.unhealthy")]
    MemberUnhealthy,
    #[strum(serialize = "member.offline")]
    MemberOffline,
    #[strum(serialize = "member.replaced")]
    MemberReplaced,
    #[strum(serialize = "group.needs_spare")]
    GroupNeedsSpare,
    #[strum(serialize = "group.held")]
    GroupHeld,
    #[strum(serialize = "run.started")]
    RunStarted,
    #[strum(serialize = "run.ended")]
    RunEnded,
    #[strum(serialize = "run.refused")]
    RunRefused,
    #[strum(serialize = "feed.changed")]
    FeedChanged,
    #[strum(serialize = "feed.failed")]
    FeedFailed,
}
