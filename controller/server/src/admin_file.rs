//! Keeps this controller's `admin.toml` current: its certificate, its addresses, and the id that `admin` has now.

use stoker_store::Store;
use tokio::sync::watch;

use super::addresses;
use super::authorities::Authorities;
use super::cluster::Roster;
use super::state::StateDir;
use crate::{Arc, Duration, SocketAddr};

const EVERY: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct AdminFile {
    pub store: Store,
    pub state: Arc<StateDir>,
    pub authorities: Authorities,
    pub roster: watch::Receiver<Roster>,
    pub bound: SocketAddr,
}

impl AdminFile {
    pub fn write(&self, id: &str) -> anyhow::Result<()> {
        self.state.keep_admin(
            &self.authorities.trust(),
            id,
            &addresses::for_local_client(self.bound, &self.roster.borrow().addresses()),
        )
    }

    /// Every controller has an `admin.toml` of its own. One that has been taken away is made again only at the next start.
    pub async fn keep_current(self) {
        let mut roster = self.roster.clone();
        let mut authorities = self.authorities.changes();
        loop {
            let pause = EVERY.min(self.authorities.trust().current.check_interval());
            tokio::select! {
                () = tokio::time::sleep(pause) => {}
                Ok(()) = roster.changed() => {}
                Ok(()) = authorities.changed() => {}
            }
            self.refresh().await
        }
    }

    pub async fn refresh(&self) {
        // Read anew, since an id that is out of date would undo a revocation in the file.
        if self.state.admin_file().exists()
            && let Ok(Ok(id)) = tokio::time::timeout(EVERY, self.store.admin_id()).await
            && let Err(error) = self.write(&id)
        {
            tracing::warn!("{error:#}");
        }
    }
}
