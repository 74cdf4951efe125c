//! The one place that talks to systemd, over the system bus. It keeps to what systemd 239 has.

mod boot;
mod bus;
mod companions;
mod properties;
mod reading;
mod status;

use std::time::Duration;

use anyhow::Context;
use stoker_model::step::KillMode;
use systemd_zbus::{ManagerProxy, Mode};
use zbus::proxy::CacheProperties;
use zbus::zvariant::{OwnedObjectPath, Value};

pub use self::boot::init_script_starts_at_boot;
pub use self::bus::Bus;
use self::properties::Properties;
pub use self::status::{Activity, Companion, Enablement, Exit, Role, UnitStatus};

/// How long a stopped step has to end by itself before systemd kills what is left.
const STOP_GRACE: Duration = Duration::from_secs(10);

/// How long systemd has to answer a call. The slowest is a reload of its unit files.
const ANSWER_LIMIT: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Systemd {
    manager: ManagerProxy<'static>,
}

#[derive(Clone, Copy, Debug)]
pub enum Verb {
    /// For a unit that refuses to be stopped, and so to be restarted.
    Start,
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
    pub kill_mode: KillMode,
}

impl Systemd {
    async fn connect() -> anyhow::Result<Self> {
        let connecting = zbus::connection::Builder::system()?.method_timeout(ANSWER_LIMIT).build();
        let bus = tokio::time::timeout(ANSWER_LIMIT, connecting)
            .await
            .unwrap_or_else(|elapsed| Err(std::io::Error::from(elapsed).into()))
            .context("cannot reach systemd over the system bus; is D-Bus running?")?;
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
            ("KillMode", Value::from(if transient.kill_mode == KillMode::ScriptOnly { "process" } else { "mixed" })),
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
        Ok(!matches!(properties.text("ActiveState"), "inactive" | "failed") || properties.has_job())
    }

    /// Whether the unit is yet to be started or stopped, or is in the middle of that.
    pub async fn has_job(&self, unit: &str) -> anyhow::Result<bool> {
        Ok(self.properties(unit, "Unit").await?.has_job())
    }

    pub async fn is_shutting_down(&self) -> anyhow::Result<bool> {
        Ok(self.manager.inner().get_property::<String>("SystemState").await? == "stopping")
    }

    /// The number of systemd's release, such as 239.
    pub async fn version(&self) -> anyhow::Result<u32> {
        let version = self.manager.inner().get_property::<String>("Version").await?;
        let number = version.split(|character: char| !character.is_ascii_digit()).find(|digits| !digits.is_empty());
        number
            .and_then(|number| number.parse().ok())
            .with_context(|| format!("systemd's version {version} has no number"))
    }

    pub async fn reboot(&self) -> anyhow::Result<()> {
        self.manager.inner().call_method("StartUnit", &("reboot.target", "replace-irreversibly")).await?;
        Ok(())
    }

    async fn enqueue(&self, verb: Verb, unit: &str) -> zbus::Result<OwnedObjectPath> {
        match verb {
            Verb::Start => self.manager.start_unit(unit, Mode::Replace).await,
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

    /// Those of the units that are services with a process. A socket or a timer can be "running" too.
    async fn with_process(&self, units: &[&str]) -> zbus::Result<Vec<String>> {
        type Listed = (String, String, String, String, String, String, OwnedObjectPath, u32, String, OwnedObjectPath);
        let listed: Vec<Listed> = self.manager.inner().call("ListUnitsByNames", &(units,)).await?;
        let has_process = |(name, _, _, active, sub, ..): &Listed| {
            name.ends_with(".service") && active == "active" && sub == "running"
        };
        Ok(listed.into_iter().filter(has_process).map(|(name, ..)| name).collect())
    }

    async fn restarts(&self, service: &str) -> zbus::Result<u32> {
        let path = self.manager.load_unit(service).await?;
        let bus = self.manager.inner().connection();
        let properties = Some("org.freedesktop.DBus.Properties");
        let name = ("org.freedesktop.systemd1.Service", "NRestarts");
        let reply = bus.call_method(Some("org.freedesktop.systemd1"), &path, properties, "Get", &name).await?;
        Ok(reply.body().deserialize::<zbus::zvariant::OwnedValue>()?.try_into()?)
    }

    async fn properties(&self, unit: &str, interface: &str) -> zbus::Result<Properties> {
        let path = self.manager.load_unit(unit).await?;
        let interface =
            if interface.is_empty() { String::new() } else { format!("org.freedesktop.systemd1.{interface}") };
        let bus = self.manager.inner().connection();
        let properties = Some("org.freedesktop.DBus.Properties");
        bus.call_method(Some("org.freedesktop.systemd1"), &path, properties, "GetAll", &(interface,))
            .await?
            .body()
            .deserialize()
            .map(Properties)
    }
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
