//! What the server does by itself from time to time.

use std::time::Duration;

use governor::DefaultKeyedRateLimiter;
use stoker_model::wall_clock;
use stoker_store::Store;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use super::access::Audit;
use super::authorities::Authorities;
use super::engine::Engine;
use super::patches::Patches;
use super::renderer::Renderer;
use crate::{Arc, IpAddr};

const EVERY: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Upkeep {
    pub store: Store,
    pub patches: Patches,
    pub renderer: Renderer,
    pub audit: Audit,
    pub authorities: Authorities,
    pub enrolments: Arc<DefaultKeyedRateLimiter<IpAddr>>,
}

impl Upkeep {
    pub async fn run(self) {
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
            self.patches.forget_unused().await;
            self.enrolments.retain_recent();
            self.audit.tidy();
            tokio::time::sleep(EVERY.min(self.authorities.trust().current.check_interval())).await;
        }
    }
}

/// gRPC's health service says whether changes can be stored.
pub async fn report_health(engine: Engine, reporter: HealthReporter) {
    let mut is_stalled = engine.is_stalled();
    loop {
        let status = if *is_stalled.borrow_and_update() { ServingStatus::NotServing } else { ServingStatus::Serving };
        for service in ["", stoker_proto::operator_server::SERVICE_NAME] {
            reporter.set_service_status(service, status).await;
        }
        drop(is_stalled.changed().await);
    }
}
