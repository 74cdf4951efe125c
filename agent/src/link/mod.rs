//! `stoker-agent run`: keeps one stream to the controller, dialling again whenever it ends.

mod backoff;
pub(crate) mod dial;
mod relay;
mod session;

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use sd_notify::NotifyState;

use crate::enrol::Identity;
use crate::facts;
use crate::state::StateDir;
use crate::worker::Worker;

/// How often an agent that has not joined looks for its identity.
const AWAIT_JOIN: Duration = Duration::from_millis(250);

/// A stream that lasted this long was a good one: after it, the backoff starts over.
const STEADY: Duration = Duration::from_secs(1);

pub async fn run(state: StateDir) -> anyhow::Result<()> {
    state.create()?;
    let lock = File::create(state.lock())?;
    if lock.try_lock().is_err() {
        bail!("another agent is already running on {}", state.root().display());
    }
    let worker = Worker::new(&state).context("cannot read the journal")?;
    sd_notify::notify(&[NotifyState::Ready])?;

    let (mut status, mut failures) = (Status::default(), 0);
    loop {
        let Some(identity) = Identity::load(&state)? else {
            status.set("not enrolled; run `stoker-agent join TOKEN`".into());
            tokio::time::sleep(AWAIT_JOIN).await;
            continue;
        };
        let mut attached = None;
        let Err(error) = connect(&state, &identity, &worker, |address| {
            attached = Some(Instant::now());
            status.set(format!("connected to {address} as {}", identity.name));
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
    on_attach: impl FnOnce(&str),
) -> anyhow::Result<std::convert::Infallible> {
    let (channel, address) = dial::as_node(state, identity).await?;
    session::run(channel, facts::gather(identity.address, &address)?, worker, || on_attach(&address)).await
}

/// The line that `systemctl status` shows. It is logged when it changes.
#[derive(Default)]
struct Status(String);

impl Status {
    fn set(&mut self, line: String) {
        if line != self.0 {
            tracing::info!("{line}");
            // Only the display depends on it.
            let _ = sd_notify::notify(&[NotifyState::Status(&line)]);
            self.0 = line;
        }
    }
}
