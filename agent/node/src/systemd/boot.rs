//! Whether a unit starts at boot, and changing that. None of it needs a reload, since only the next boot reads it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use stoker_io::durable;

use super::{Enablement, Properties, Systemd, UnitStatus, tolerate};

const BOOT_WANTS: &str = "/etc/systemd/system/multi-user.target.wants";

/// An init script has a link in each: `S01name` to start it, or `K01name` not to.
const RUNLEVELS: [&str; 4] = ["/etc/rc2.d", "/etc/rc3.d", "/etc/rc4.d", "/etc/rc5.d"];

impl Systemd {
    /// Read from the disk, where the unit's property would be as old as the last reload.
    pub(super) async fn enablement(&self, all: &Properties) -> zbus::Result<Enablement> {
        let unit = all.text("Id");
        let is_wanted = ["WantedBy", "RequiredBy"].into_iter().any(|name| !all.names(name).is_empty());
        Ok(match self.file_state(unit).await?.as_deref() {
            Some("enabled") => Enablement::Enabled,
            Some("static" | "indirect" | "generated") if boot_link(unit).is_symlink() => Enablement::Enabled,
            Some("generated") if is_init_script(all) && init_script_starts_at_boot(unit) => Enablement::Enabled,
            Some("generated") if is_init_script(all) && has_runlevel_link(unit, 'K') => Enablement::Disabled,
            Some("generated") if is_init_script(all) || !is_wanted => Enablement::Static,
            Some("static" | "indirect") => Enablement::Static,
            Some("generated" | "transient") => Enablement::Foreign,
            Some("masked" | "masked-runtime") => Enablement::Masked,
            _ => Enablement::Disabled,
        })
    }

    /// Gives `None` for a unit without a file.
    async fn file_state(&self, unit: &str) -> zbus::Result<Option<String>> {
        let state = self.manager.inner().call::<_, _, String>("GetUnitFileState", &(unit,)).await;
        tolerate(state, &["NoSuchUnit", "FileNotFound"])
    }

    /// Whether a generator has enabled it, as one does again at each boot.
    pub async fn is_enabled_at_runtime(&self, unit: &str) -> anyhow::Result<bool> {
        Ok(self.file_state(unit).await?.as_deref() == Some("enabled-runtime"))
    }

    pub async fn enable(&self, status: &UnitStatus) -> anyhow::Result<()> {
        let unit = status.name.as_str();
        let enable = async {
            if status.enablement == Enablement::Static {
                // What `systemctl add-wants` makes. systemd refuses to do it for a generated unit.
                fs::create_dir_all(BOOT_WANTS)?;
                return Ok(std::os::unix::fs::symlink(&status.file, boot_link(unit))?);
            }
            if status.is_init_script {
                return set_runlevels("enable", unit).await;
            }
            // Untyped, because the typed replies cannot hold every answer that systemd gives.
            self.manager.inner().call_method("EnableUnitFiles", &(&[unit][..], false, false)).await?;
            Ok(())
        };
        enable.await.with_context(|| format!("cannot enable {unit}"))
    }

    pub async fn disable(&self, status: &UnitStatus) -> anyhow::Result<()> {
        let unit = status.name.as_str();
        let disable = async {
            if status.is_init_script {
                durable::found(fs::remove_file(boot_link(unit)))?;
                return if init_script_starts_at_boot(unit) { set_runlevels("disable", unit).await } else { Ok(()) };
            }
            let disabled = self.manager.inner().call_method("DisableUnitFiles", &(&[unit][..], false)).await;
            Ok(tolerate(disabled, &["NoSuchUnit", "FileNotFound"]).map(drop)?)
        };
        disable.await.with_context(|| format!("cannot disable {unit}"))
    }
}

/// systemd has no call for it. `systemctl` hands it to the distribution's tool.
async fn set_runlevels(verb: &str, unit: &str) -> anyhow::Result<()> {
    let mut systemctl = tokio::process::Command::new("systemctl");
    let output = systemctl.args([verb, "--no-reload", "--", unit]).output().await.context("cannot run systemctl")?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

pub(super) fn is_init_script(all: &Properties) -> bool {
    durable::parent(Path::new(all.text("SourcePath"))).ends_with("init.d")
}

/// Whether the runlevels start it, as against a link that Stoker has made.
pub fn init_script_starts_at_boot(unit: &str) -> bool {
    has_runlevel_link(unit, 'S')
}

fn has_runlevel_link(unit: &str, action: char) -> bool {
    let script = unit.trim_end_matches(".service");
    RUNLEVELS.iter().flat_map(fs::read_dir).flatten().flatten().any(|link| {
        let name = link.file_name();
        let after_order = name.to_str().and_then(|name| name.strip_prefix(action)?.get(2..));
        after_order.is_some_and(|name| name.trim_end_matches(".sh") == script)
    })
}

fn boot_link(unit: &str) -> PathBuf {
    Path::new(BOOT_WANTS).join(unit)
}
