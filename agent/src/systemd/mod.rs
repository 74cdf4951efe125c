//! The one place that talks to systemd, over the system bus. It keeps to what systemd 239 has.

mod bus;

use std::collections::HashMap;
use std::time::Duration;

use anyhow::Context;
use systemd_zbus::{ManagerProxy, Mode};
use zbus::proxy::CacheProperties;
use zbus::zvariant::{OwnedObjectPath, OwnedValue, Value};

pub use self::bus::Bus;

/// How long a stopped step has to end by itself before systemd kills what is left.
const STOP_GRACE: Duration = Duration::from_secs(10);

const BOOT_WANTS: &str = "/etc/systemd/system/multi-user.target.wants";

#[derive(Clone)]
pub struct Systemd {
    manager: ManagerProxy<'static>,
}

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

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Enablement {
    #[default]
    Disabled,
    Enabled,
    /// It has no `[Install]` section, or is generated, as from an init script, and nothing starts it at boot.
    Static,
    /// A generator or a program made it, and has it start.
    Foreign,
    Masked,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct UnitStatus {
    /// systemd found and understood its file.
    pub loaded: bool,
    pub file: String,
    /// What it executes first.
    pub program: String,
    pub activity: Activity,
    pub enablement: Enablement,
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
}

impl UnitStatus {
    pub fn running(&self) -> bool {
        matches!(self.activity, Activity::Up | Activity::Done)
    }

    /// Whether enabling or disabling it is needed to have it start at boot, or not.
    pub fn boot_differs(&self, should_start: bool) -> bool {
        self.enablement != Enablement::Foreign && (self.enablement == Enablement::Enabled) != should_start
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exit {
    Status(i32),
    Signal(i32),
}

#[derive(Clone, Copy, Debug)]
pub enum Verb {
    /// Starts a unit that is down too. A plain start would only join the pending restart of a failing service, and
    /// do nothing for a dead one that systemd calls active.
    Restart,
    Reload,
    Stop,
}

/// A unit that exists for one attempt.
#[derive(Clone, Copy)]
pub struct Transient<'a> {
    pub unit: &'a str,
    pub description: &'a str,
    pub command: &'a [String],
    /// A folder under `/run` that goes when the unit does.
    pub scratch: &'a str,
    /// When systemd stops it, should it not end by itself.
    pub limit: Duration,
    /// Its other processes outlive it.
    pub lingers: bool,
}

impl Systemd {
    async fn connect() -> anyhow::Result<Self> {
        let bus =
            zbus::Connection::system().await.context("cannot reach systemd over the system bus; is D-Bus running?")?;
        Ok(Self { manager: ManagerProxy::builder(&bus).cache_properties(CacheProperties::No).build().await? })
    }

    /// Starts a transient unit. One that is already there counts as started.
    pub async fn start_transient(&self, transient: Transient<'_>) -> anyhow::Result<()> {
        let microseconds = |duration: Duration| u64::try_from(duration.as_micros()).unwrap_or(u64::MAX);
        let program = transient.command.first().cloned().unwrap_or_default();
        let arguments: Vec<_> = transient.command.iter().map(|argument| argument.replace('$', "$$")).collect();
        let properties = [
            ("Description", Value::from(transient.description)),
            ("ExecStart", Value::from(vec![(program, arguments, false)])),
            // Only `apply` gets the SIGTERM, so that it can tell a stop from a script's own death.
            ("KillMode", Value::from(if transient.lingers { "process" } else { "mixed" })),
            ("TimeoutStopUSec", Value::from(microseconds(STOP_GRACE))),
            ("RuntimeMaxUSec", Value::from(microseconds(transient.limit))),
            ("RuntimeDirectory", Value::from(vec![transient.scratch])),
            ("RuntimeDirectoryMode", Value::from(0o711_u32)),
            ("CollectMode", Value::from("inactive-or-failed")),
        ];
        let started = self.manager.start_transient_unit(transient.unit, Mode::Fail, &properties, &[]).await;
        tolerate(started, &["UnitExists"]).with_context(|| format!("cannot start {}", transient.unit))?;
        Ok(())
    }

    /// Asks for a stop, without waiting for it.
    pub async fn request_stop(&self, unit: &str) -> anyhow::Result<()> {
        tolerate(self.manager.stop_unit(unit, Mode::Replace).await, &["NoSuchUnit"])?;
        Ok(())
    }

    /// Whether the unit has a process or is about to.
    pub async fn alive(&self, unit: &str) -> anyhow::Result<bool> {
        let properties = self.properties(unit, "Unit").await?;
        Ok(!matches!(text(&properties, "ActiveState"), "inactive" | "failed") || has_job(&properties))
    }

    /// Whether the unit is yet to be started or stopped, or is in the middle of that.
    pub async fn has_job(&self, unit: &str) -> anyhow::Result<bool> {
        Ok(has_job(&self.properties(unit, "Unit").await?))
    }

    pub async fn is_shutting_down(&self) -> anyhow::Result<bool> {
        Ok(self.manager.inner().get_property::<String>("SystemState").await? == "stopping")
    }

    pub async fn reboot(&self) -> anyhow::Result<()> {
        self.manager.inner().call_method("StartUnit", &("reboot.target", "replace-irreversibly")).await?;
        Ok(())
    }

    async fn enqueue(&self, verb: Verb, unit: &str) -> zbus::Result<OwnedObjectPath> {
        match verb {
            Verb::Restart => self.manager.restart_unit(unit, Mode::Replace).await,
            Verb::Reload => self.manager.reload_or_restart_unit(unit, Mode::Replace).await,
            Verb::Stop => self.manager.stop_unit(unit, Mode::Replace).await,
        }
    }

    /// Forgets a unit's failure, and with it the count towards its start limit.
    pub async fn reset_failed(&self, unit: &str) -> anyhow::Result<()> {
        tolerate(self.manager.reset_failed_unit(unit).await, &["NoSuchUnit"])?;
        Ok(())
    }

    pub async fn reload(&self) -> anyhow::Result<()> {
        self.manager.reload().await.context("systemd did not reload its unit files")
    }

    /// Makes the unit start at boot. It needs no reload, since only the next boot reads it.
    pub async fn enable(&self, unit: &str, status: &UnitStatus) -> anyhow::Result<()> {
        let enable = async {
            if status.enablement == Enablement::Static {
                // What `systemctl add-wants` makes. systemd refuses to do it for a generated unit.
                std::fs::create_dir_all(BOOT_WANTS)?;
                return Ok(std::os::unix::fs::symlink(&status.file, boot_link(unit))?);
            }
            // Untyped, because the typed replies cannot hold every answer that systemd gives.
            self.manager.inner().call_method("EnableUnitFiles", &(&[unit][..], false, false)).await?;
            anyhow::Ok(())
        };
        enable.await.with_context(|| format!("cannot enable {unit}"))
    }

    pub async fn disable(&self, unit: &str) -> anyhow::Result<()> {
        let disabled = self.manager.inner().call_method("DisableUnitFiles", &(&[unit][..], false)).await;
        tolerate(disabled, &["NoSuchUnit", "FileNotFound"]).with_context(|| format!("cannot disable {unit}"))?;
        Ok(())
    }

    async fn with_process(&self, units: &[&str]) -> zbus::Result<Vec<String>> {
        type Listed = (String, String, String, String, String, String, OwnedObjectPath, u32, String, OwnedObjectPath);
        let listed: Vec<Listed> = self.manager.inner().call("ListUnitsByNames", &(units,)).await?;
        Ok(listed.into_iter().filter(|unit| unit.3 == "active" && unit.4 == "running").map(|unit| unit.0).collect())
    }

    async fn status(&self, unit: &str) -> zbus::Result<UnitStatus> {
        // One call for all interfaces, so that the answers belong to one moment.
        let all = self.properties(unit, "").await?;
        let number = |name| all.get(name).and_then(|value| i32::try_from(value).ok());
        let filled =
            |name| all.get(name).is_some_and(|value| matches!(&**value, Value::Array(items) if !items.is_empty()));
        let crashed = all.get("NRestarts").is_some_and(|count| u32::try_from(count).is_ok_and(|count| count > 0));
        let restarted_at =
            all.get("ActiveEnterTimestampMonotonic").and_then(|time| u64::try_from(time).ok()).filter(|_| crashed);
        let now = nix::time::ClockId::CLOCK_MONOTONIC.now().ok().map(Duration::from);
        let invocation = all.get("InvocationID").and_then(|id| Vec::<u8>::try_from(id.try_clone().ok()?).ok());
        Ok(UnitStatus {
            loaded: text(&all, "LoadState") == "loaded",
            file: text(&all, "FragmentPath").into(),
            program: all.get("ExecStart").and_then(|commands| first_text(commands)).unwrap_or_default().into(),
            activity: match (text(&all, "ActiveState"), text(&all, "SubState"), text(&all, "Type")) {
                ("active", "exited", "oneshot") => Activity::Done,
                ("active", "exited", _) | ("inactive" | "failed", ..) => Activity::Down,
                ("active" | "reloading" | "refreshing", ..) => Activity::Up,
                _ => Activity::Between,
            },
            enablement: self.enablement(unit, ["WantedBy", "RequiredBy"].into_iter().any(filled)).await?,
            invocation: hex::encode(invocation.unwrap_or_default()),
            recovered: restarted_at.zip(now).map(|(then, now)| now.saturating_sub(Duration::from_micros(then))),
            stale: all.get("NeedDaemonReload").is_some_and(|value| bool::try_from(value) == Ok(true)),
            exit: match (number("ExecMainCode"), number("ExecMainStatus")) {
                (Some(nix::libc::CLD_EXITED), Some(status)) => Some(Exit::Status(status)),
                (Some(nix::libc::CLD_KILLED | nix::libc::CLD_DUMPED), Some(signal)) => Some(Exit::Signal(signal)),
                _ => None,
            },
            result: text(&all, "Result").into(),
        })
    }

    /// Read from the disk, where the unit's property would be as old as the last reload.
    async fn enablement(&self, unit: &str, wanted: bool) -> zbus::Result<Enablement> {
        let state = self.manager.inner().call::<_, _, String>("GetUnitFileState", &(unit,)).await;

        Ok(match tolerate(state, &["NoSuchUnit", "FileNotFound"])?.as_deref() {
            Some("enabled") => Enablement::Enabled,
            Some("static" | "indirect" | "generated") if boot_link(unit).is_symlink() => Enablement::Enabled,
            Some("generated") if !wanted => Enablement::Static,
            Some("static" | "indirect") => Enablement::Static,
            Some("generated" | "transient" | "alias") => Enablement::Foreign,
            Some("masked" | "masked-runtime") => Enablement::Masked,
            _ => Enablement::Disabled,
        })
    }

    async fn properties(&self, unit: &str, interface: &str) -> zbus::Result<HashMap<String, OwnedValue>> {
        let path = self.manager.load_unit(unit).await?;
        let interface =
            if interface.is_empty() { String::new() } else { format!("org.freedesktop.systemd1.{interface}") };
        let bus = self.manager.inner().connection();
        let properties = Some("org.freedesktop.DBus.Properties");
        bus.call_method(Some("org.freedesktop.systemd1"), &path, properties, "GetAll", &(interface,))
            .await?
            .body()
            .deserialize()
    }
}

fn boot_link(unit: &str) -> std::path::PathBuf {
    std::path::Path::new(BOOT_WANTS).join(unit)
}

/// The first string in a nest of arrays and structures.
fn first_text<'a>(value: &'a Value) -> Option<&'a str> {
    match value {
        Value::Str(text) => Some(text),
        Value::Array(items) => first_text(items.first()?),
        Value::Structure(structure) => first_text(structure.fields().first()?),
        _ => None,
    }
}

fn has_job(properties: &HashMap<String, OwnedValue>) -> bool {
    let job = properties.get("Job").and_then(|job| <(u32, OwnedObjectPath)>::try_from(job.try_clone().ok()?).ok());
    job.is_some_and(|(id, _)| id != 0)
}

fn text<'a>(properties: &'a HashMap<String, OwnedValue>, name: &str) -> &'a str {
    properties.get(name).and_then(|value| <&str>::try_from(value).ok()).unwrap_or_default()
}

/// Turns the D-Bus errors with one of these last names into `None`.
fn tolerate<T>(result: zbus::Result<T>, names: &[&str]) -> zbus::Result<Option<T>> {
    match result {
        Err(zbus::Error::MethodError(name, ..))
            if name.rsplit('.').next().is_some_and(|name| names.contains(&name)) =>
        {
            Ok(None)
        }
        other => other.map(Some),
    }
}
