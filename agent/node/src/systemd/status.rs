//! What systemd says of one unit, and of its [companions](super::companions).

use std::time::Duration;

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
    pub can_reload: bool,
    /// Changes with every start.
    pub invocation: String,
    /// How often systemd has restarted it after a crash, since somebody last started it.
    pub restarts: u32,
    /// How long ago the last of those restarts was.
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

    /// The unit, and those of its companions that are meant to keep running.
    pub fn with_servers(&self) -> impl Iterator<Item = &Self> {
        let keeps_running =
            |companion: &&Companion| matches!(companion.role, Role::Server | Role::Member { must_run: true });
        [self].into_iter().chain(self.companions.iter().filter(keeps_running).map(|companion| &companion.status))
    }

    /// If it is a socket, its services that are not down. systemd does not start a socket whose service is up.
    pub fn live_servers(&self) -> impl Iterator<Item = &Companion> {
        let is_live = |companion: &&Companion| companion.status.activity != Activity::Down;
        self.companions.iter().filter(|companion| companion.role == Role::Server).filter(is_live)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Enablement {
    #[default]
    Disabled,
    Enabled,
    /// It has no `[Install]` section, or is generated, and nothing starts it at boot.
    Static,
    /// A generator or a program made it, and has it start, as for a line of `/etc/fstab`.
    Foreign,
    Masked,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Companion {
    pub role: Role,
    pub status: UnitStatus,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// The service that a socket starts, and hands itself to.
    Server,
    /// What a socket with `Accept=yes` has started for one connection.
    Connection,
    /// What a timer, a path or an automount starts when its time comes.
    Triggered,
    /// A unit that a target wants, or that is `PartOf` a target or an umbrella service.
    Member {
        /// It is both, and is no one-shot, so it is meant to be up whenever the whole is.
        must_run: bool,
    },
}

impl UnitStatus {
    /// The one-shot that this timer has started, until it has finished.
    pub fn running_job(&self) -> Option<&Self> {
        let mut triggered = self.companions.iter().filter(|it| it.role == Role::Triggered).map(|it| &it.status);
        triggered.find(|job| self.name.ends_with(".timer") && job.activity == Activity::Between)
    }
}

impl Companion {
    pub fn is_member(&self) -> bool {
        matches!(self.role, Role::Member { .. })
    }

    /// Whether it runs only because a socket has started it.
    pub fn is_socket_activated(&self) -> bool {
        matches!(self.role, Role::Server | Role::Connection) && self.status.enablement != Enablement::Enabled
    }

    /// What is wrong with it. A job whose last run failed is no fault of its timer.
    pub fn fault(&self) -> Option<String> {
        let UnitStatus { name, program, .. } = &self.status;
        match self.role {
            Role::Server | Role::Triggered if !self.status.loaded => {
                Some(format!("it starts {name}, which is missing, masked or invalid"))
            }
            Role::Server | Role::Triggered if self.status.lacks_program => {
                Some(format!("it starts {name}, whose program {program} is missing or cannot be executed"))
            }
            Role::Member { .. } if self.status.failing => Some(format!("its member {name} has failed")),
            Role::Member { must_run: true } if self.status.activity == Activity::Down => {
                Some(format!("its member {name} is down"))
            }
            _ => None,
        }
    }
}
