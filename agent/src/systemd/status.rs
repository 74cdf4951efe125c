//! What systemd says of one unit.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use super::{Companion, Enablement, Properties, Role, Systemd};

/// Where systemd looks for a program that is given by its bare name.
const PROGRAM_FOLDERS: [&str; 6] = ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"];

/// With any of these, the service's program need not be at its path before the service starts.
const PROVIDE_PROGRAM: [&str; 6] =
    ["RootDirectory", "RootImage", "BindPaths", "BindReadOnlyPaths", "ExecSearchPath", "ExecStartPre"];

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Activity {
    #[default]
    Down,
    /// Starting, stopping, or waiting to be restarted.
    Between,
    Up,
    /// A one-shot that has done its work and remains active. Any other service without a process is down,
    /// though systemd calls an init script whose daemon has died active too.
    Done,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct UnitStatus {
    /// The unit's real name, whichever alias it was asked for by.
    pub name: String,
    /// systemd found and understood its file.
    pub loaded: bool,
    pub file: String,
    /// systemd has generated it from an init script.
    pub is_init_script: bool,
    /// What it executes first.
    pub program: String,
    pub lacks_program: bool,
    pub activity: Activity,
    /// It has failed, or waits to be restarted after a crash.
    pub failing: bool,
    pub enablement: Enablement,
    /// It has `RefuseManualStop`, which refuses a restart too.
    pub refuses_stop: bool,
    /// Changes with every start.
    pub invocation: String,
    /// How long ago systemd last restarted it after a crash, if it has since it was started.
    pub recovered: Option<Duration>,
    /// Its file changed since systemd read it.
    pub stale: bool,
    /// How its main process last ended.
    pub exit: Option<Exit>,
    /// systemd's word for how it failed; `success` if it has not.
    pub result: String,
    pub companions: Vec<Companion>,
    /// The sockets that would start it and are listening.
    pub listening_sockets: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exit {
    Status(i32),
    Signal(i32),
}

impl UnitStatus {
    pub fn running(&self) -> bool {
        matches!(self.activity, Activity::Up | Activity::Done)
    }

    /// Whether enabling or disabling it is needed to have it start at boot, or not.
    pub fn boot_differs(&self, should_start: bool) -> bool {
        self.enablement != Enablement::Foreign && (self.enablement == Enablement::Enabled) != should_start
    }

    /// Why it cannot do its work, though it may be active itself.
    pub fn fault(&self) -> Option<String> {
        self.companions.iter().find_map(Companion::fault)
    }

    /// If it is a socket, its services that are not down. systemd does not start a socket whose service is up.
    pub fn live_servers(&self) -> impl Iterator<Item = &Companion> {
        let is_live = |companion: &&Companion| companion.status.activity != Activity::Down;
        self.companions.iter().filter(|companion| companion.role == Role::Server).filter(is_live)
    }
}

impl Systemd {
    pub(super) async fn status(&self, unit: &str) -> zbus::Result<UnitStatus> {
        // One call for all interfaces, so that the answers belong to one moment.
        let all = self.properties(unit, "").await?;
        let status = self.status_alone(&all).await?;
        let mut listening_sockets = Vec::new();
        for socket in all.names("TriggeredBy").into_iter().filter(|name| name.ends_with(".socket")) {
            if self.properties(&socket, "Unit").await?.text("ActiveState") == "active" {
                listening_sockets.push(socket);
            }
        }
        Ok(UnitStatus { companions: self.companions(&all).await?, listening_sockets, ..status })
    }

    /// Without its companions.
    pub(super) async fn status_alone(&self, all: &Properties) -> zbus::Result<UnitStatus> {
        let has_crashed = all.get::<u32>("NRestarts").is_some_and(|count| count > 0);
        let restarted_at = if has_crashed { all.get::<u64>("ActiveEnterTimestampMonotonic") } else { None };
        let now = nix::time::ClockId::CLOCK_MONOTONIC.now().ok().map(Duration::from);
        Ok(UnitStatus {
            name: all.text("Id").into(),
            loaded: all.text("LoadState") == "loaded",
            file: all.text("FragmentPath").into(),
            is_init_script: super::boot::is_init_script(all),
            program: all.first_text("ExecStart").unwrap_or_default().into(),
            lacks_program: lacks_program(all),
            activity: match (all.text("ActiveState"), all.text("SubState"), all.text("Type")) {
                ("active", "exited", "oneshot") => Activity::Done,
                ("active", "exited", _) | ("inactive" | "failed", ..) => Activity::Down,
                ("active" | "reloading" | "refreshing", ..) => Activity::Up,
                _ => Activity::Between,
            },
            failing: all.text("ActiveState") == "failed" || all.text("SubState").starts_with("auto-restart"),
            enablement: self.enablement(all).await?,
            refuses_stop: all.flag("RefuseManualStop"),
            invocation: hex::encode(all.get::<Vec<u8>>("InvocationID").unwrap_or_default()),
            recovered: restarted_at.zip(now).map(|(then, now)| now.saturating_sub(Duration::from_micros(then))),
            stale: all.flag("NeedDaemonReload"),
            exit: match (all.get("ExecMainCode"), all.get("ExecMainStatus")) {
                (Some(nix::libc::CLD_EXITED), Some(status)) => Some(Exit::Status(status)),
                (Some(nix::libc::CLD_KILLED | nix::libc::CLD_DUMPED), Some(signal)) => Some(Exit::Signal(signal)),
                _ => None,
            },
            result: all.text("Result").into(),
            companions: Vec::new(),
            listening_sockets: Vec::new(),
        })
    }
}

fn lacks_program(all: &Properties) -> bool {
    let Some(program) = all.first_text("ExecStart") else { return false };
    // An absolute path replaces the folder that it is joined to.
    let found = PROGRAM_FOLDERS.iter().flat_map(|folder| Path::new(folder).join(program).metadata());
    let is_there = found.into_iter().any(|file| file.is_file() && file.mode() & 0o111 != 0);
    !is_there && PROVIDE_PROGRAM.iter().all(|name| all.first_text(name).is_none())
}
