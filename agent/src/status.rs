//! How the agent is: what it says of itself, and `stoker-agent status`.

use std::fs;
use std::io::Write;

use anyhow::Context;
use sd_notify::NotifyState;
use stoker_io::durable;
use stoker_node::cloud_init;
use stoker_node::state::StateDir;
use stoker_node::systemd::Bus;

use crate::identity::Identity;

/// What the line starts with while the agent has a stream.
pub const CONNECTED: &str = "connected to";

/// The running agent's line, for `status`, for `systemctl status` and for the log.
pub struct Line<'a> {
    state: &'a StateDir,
    said: String,
}

impl<'a> Line<'a> {
    pub fn new(state: &'a StateDir) -> Self {
        let mut line = Self { state, said: String::new() };
        line.set("starting".into());
        line
    }

    pub fn set(&mut self, line: String) {
        if line == self.said {
            return;
        }
        tracing::info!("{line}");
        // Only the display depends on these. On a full disk, no line is better than an old one.
        let _ = sd_notify::notify(&[NotifyState::Status(&line)]);
        let written = tempfile::NamedTempFile::new_in(self.state.root()).and_then(|mut file| {
            file.write_all(line.as_bytes())?;
            Ok(file.persist(self.state.status())?)
        });
        if written.is_err() {
            let _ = fs::remove_file(self.state.status());
        }
        self.said = line;
    }
}

/// Prints how the node is, and tells whether it is connected.
pub async fn show(state: &StateDir) -> anyhow::Result<bool> {
    let identity = Identity::load(state).context("`status` must run as root")?;
    let line = if state.root().exists() && state.claim()?.is_none() {
        durable::found(fs::read_to_string(state.status()))?.unwrap_or("running, and cannot say more".into())
    } else if identity.is_some() {
        format!("not running; start it with `systemctl enable --now {}`", stoker_node::AGENT_UNIT)
    } else {
        "not running; run `stoker-agent join TOKEN`".into()
    };
    let enrolled =
        identity.map_or("no".into(), |node| format!("as {}, with {}", node.name, node.controllers.join(", ")));
    let mut out = std::io::stdout();
    writeln!(out, "version:  {}\nenrolled: {enrolled}\nagent:    {line}", env!("CARGO_PKG_VERSION"))?;
    if cloud_init::is_running(&Bus::default()).await.unwrap_or(false) {
        writeln!(out, "cloud-init has not finished, and steps wait for it")?;
    }
    Ok(line.starts_with(CONNECTED))
}
