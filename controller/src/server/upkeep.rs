//! What the server does by itself from time to time.

use std::time::Duration;

use super::{Api, wall_clock};

const EVERY: Duration = Duration::from_secs(60);

impl Api {
    /// `local` has the addresses for `admin.toml`.
    pub(super) async fn keep_up(self, local: Vec<String>) {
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
            self.enrolments.retain_recent();
            tokio::time::sleep(EVERY.min(self.authority.between_looks())).await;
            // One that has been taken away is made again only at the next start.
            if self.state.admin_file().exists()
                && let Err(error) = self.state.keep_admin(&self.authority, &local)
            {
                tracing::warn!("{error:#}");
            }
        }
    }
}
