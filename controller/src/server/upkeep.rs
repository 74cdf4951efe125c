//! What the server does by itself from time to time.

use std::time::Duration;

use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use super::{Api, addresses, wall_clock};

const EVERY: Duration = Duration::from_secs(60);

impl Api {
    pub(super) fn keep_admin(&self, id: &str) -> anyhow::Result<()> {
        self.state.keep_admin(
            &self.authority,
            id,
            &addresses::for_local_client(self.bound, &self.roster.borrow().addresses()),
        )
    }

    /// Every controller has an `admin.toml` of its own. One that has been taken away is made again only at the next start.
    pub(super) async fn keep_admin_file(self) {
        let mut roster = self.roster.subscribe();
        loop {
            drop(tokio::time::timeout(EVERY.min(self.authority.between_looks()), roster.changed()).await);
            // Read anew, since an id that is out of date would undo a revocation in the file.
            if self.state.admin_file().exists()
                && let Ok(Ok(id)) = tokio::time::timeout(EVERY, self.store.admin_id()).await
                && let Err(error) = self.keep_admin(&id)
            {
                tracing::warn!("{error:#}");
            }
        }
    }

    /// gRPC's health service says whether changes can be stored.
    pub(super) async fn report_health(self, reporter: HealthReporter) {
        let mut storing = self.engine.published().storing.subscribe();
        loop {
            let status = if *storing.borrow_and_update() { ServingStatus::Serving } else { ServingStatus::NotServing };
            for service in ["", stoker_proto::operator_server::SERVICE_NAME] {
                reporter.set_service_status(service, status).await;
            }
            drop(storing.changed().await);
        }
    }

    pub(super) async fn keep_up(self) {
        let mut pruned_after = None;
        loop {
            let prune = async {
                let ended = self.store.last_ended_run().await?;
                if ended != pruned_after {
                    self.store.prune_runs().await?;
                }
                pruned_after = ended;
                self.store.prune_events().await?;
                self.store.prune_blobs(wall_clock()).await
            };
            if let Err(error) = prune.await {
                tracing::warn!("cannot delete old runs and files: {error:#}");
            }
            self.renderer.stop_idle_workers();
            self.enrolments.retain_recent();
            self.refusals.retain_recent();
            tokio::time::sleep(EVERY.min(self.authority.between_looks())).await;
        }
    }
}
