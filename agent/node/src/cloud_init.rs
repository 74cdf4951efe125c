//! Whether cloud-init is still setting the machine up.

use crate::systemd::Bus;

/// It is asked of systemd, so a cloud-init that has failed or been killed counts as finished.
pub async fn is_running(bus: &Bus) -> anyhow::Result<bool> {
    const LAST_STAGE: &str = "cloud-final.service";
    if !std::fs::exists("/run/cloud-init")? {
        return Ok(false);
    }
    bus.call(|systemd| async move { systemd.has_job(LAST_STAGE).await }).await
}
