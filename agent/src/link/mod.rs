//! `stoker-agent run`: keeps one stream to the controller, dialling again whenever it ends.

mod backoff;
pub(crate) mod dial;
mod relay;
mod session;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use sd_notify::NotifyState;

use crate::enrol::{self, Identity};
use crate::state::StateDir;
use crate::worker::Worker;
use crate::{facts, status};

/// How often an agent that has not joined looks for its identity.
const AWAIT_JOIN: Duration = Duration::from_millis(250);

/// A stream that lasted this long was a good one: after it, the backoff starts over.
const STEADY: Duration = Duration::from_secs(1);

pub async fn run(state: StateDir) -> anyhow::Result<()> {
    state.create()?;
    let _claim =
        state.claim()?.with_context(|| format!("another agent is already running on {}", state.root().display()))?;
    let (mut status, mut failures) = (status::Line::new(&state), 0);
    let worker = Worker::new(&state).context("cannot read the journal")?;
    sd_notify::notify(&[NotifyState::Ready])?;

    loop {
        let left_token = enrol::use_left_token(&state).await;
        let Some(identity) = Identity::load(&state)? else {
            let (line, pause) = match left_token {
                Ok(()) => ("run `stoker-agent join TOKEN`".into(), AWAIT_JOIN),
                Err(error) => {
                    failures += 1;
                    (format!("{error:#}"), backoff::pause(failures, fastrand::f64()))
                }
            };
            status.set(format!("not enrolled: {line}"));
            tokio::time::sleep(pause).await;
            continue;
        };
        let ignored = left_token.err().map(|error| format!("; {error:#}")).unwrap_or_default();
        let mut attached = None;
        let Err(error) = connect(&state, &identity, &worker, |address, version| {
            attached = Some(Instant::now());
            status.set(format!("{} {address} (controller {version}) as {}{ignored}", status::CONNECTED, identity.name));
        })
        .await;
        worker.channel.send_replace(None);
        status.set(format!("not connected: {error:#}"));
        failures = if attached.is_some_and(|since| since.elapsed() > STEADY) { 0 } else { failures + 1 };
        tokio::time::sleep(backoff::pause(failures, fastrand::f64())).await;
    }
}

async fn connect(
    state: &StateDir,
    identity: &Identity,
    worker: &Arc<Worker>,
    on_attach: impl FnOnce(&str, &str),
) -> anyhow::Result<std::convert::Infallible> {
    let (channel, address) = dial::as_node(state, identity).await?;
    session::run(channel, facts::gather(identity.address, &address)?, worker, |version| on_attach(&address, version))
        .await
}
