//! Runs a balancer's `traffic` scripts, beside any attempt.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use stoker_model::protocol::{ScriptEnding, TrafficScript};
use stoker_node::standalone;
use tokio::sync::Semaphore;

/// How many scripts may be running at once. A batch may have thousands of members.
const AT_ONCE: usize = 64;

pub struct TrafficScripts {
    /// For each member, its latest script. A script outlives the stream that asked for it, and one that the next stream
    /// asks for must not overtake it.
    latest: Mutex<HashMap<String, Shared<BoxFuture<'static, ScriptEnding>>>>,
    slots: Arc<Semaphore>,
}

impl Default for TrafficScripts {
    fn default() -> Self {
        Self { latest: Mutex::default(), slots: Arc::new(Semaphore::new(AT_ONCE)) }
    }
}

impl TrafficScripts {
    pub fn start(
        &self,
        TrafficScript { member, text, shell, timeout, .. }: TrafficScript,
    ) -> BoxFuture<'static, ScriptEnding> {
        let mut latest = self.latest.lock();
        latest.retain(|_, script| script.peek().is_none());
        let previous = latest.remove(&member);
        let slots = self.slots.clone();
        let run = async move {
            if let Some(previous) = previous {
                previous.await;
            }
            let _slot = slots.acquire().await;
            standalone::run(&standalone::Request { subject: "the script".into(), text, shell, limit: timeout }).await
        };
        let script = run.boxed().shared();
        tokio::spawn(script.clone());
        latest.insert(member, script.clone());
        script.boxed()
    }
}
