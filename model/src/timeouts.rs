//! The times that the agent and the controller must agree on. Each side's limit is derived from the other's here.

use std::time::Duration;

use crate::backoff::Backoff;

/// Each end pings a silent connection this often, and gives it up if the answer takes as long again. So this is how
/// closely the time of a node's loss is known. Pings are most of what an idle controller does.
pub const PING: Duration = Duration::from_secs(10);

/// An agent has given up a silent controller after this long. A new leader waits so long for its nodes.
pub const SILENT_CONTROLLER: Duration = PING.saturating_mul(2);

/// An agent's pauses between tries to dial.
pub const REDIAL: Backoff = Backoff { initial: Duration::from_millis(200), max: Duration::from_secs(5) };

/// An agent that can reach the controller is back within this, and the fleet's spread: its longest pause, and time to
/// connect.
pub const RECONNECT: Duration = REDIAL.max.saturating_add(Duration::from_secs(3));

/// How long a plan waits for the nodes to answer about one step. Hashing large files takes its time.
pub const PLAN_ANSWER: Duration = Duration::from_secs(60);

/// How much of that a node gives to the step's check. A check that takes longer is left to an attempt.
pub const PLAN_CHECK: Duration = Duration::from_secs(PLAN_ANSWER.as_secs() / 2);

/// How much of that a node gives to its package manager.
pub const PLAN_PACKAGES: Duration = Duration::from_secs(PLAN_ANSWER.as_secs() / 3);
