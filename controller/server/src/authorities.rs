//! This controller's view of the certificate authorities. Once they have been rotated, the database has them, and
//! `authority.pem` only follows it.

use std::sync::Arc;
use std::time::Duration;

use stoker_engine::authorities::AuthorityKeys;
use stoker_pki::{Authority, Trust};
use tokio::sync::watch;
use tonic::Status;

use super::state::StateDir;

/// The keys, as they are stored and as they are used.
pub struct Loaded {
    pub keys: AuthorityKeys,
    pub trust: Arc<Trust>,
}

#[derive(Clone)]
pub struct Authorities {
    loaded: watch::Sender<Loaded>,
    state: Arc<StateDir>,
    /// Of the certificates that they sign.
    life: Duration,
}

fn load(keys: AuthorityKeys, life: Duration) -> anyhow::Result<Loaded> {
    let read = |pem: &str| Authority::from_pem(pem, life);
    let trust = Trust { current: read(&keys.current)?, outgoing: keys.outgoing.as_deref().map(read).transpose()? };
    Ok(Loaded { keys, trust: Arc::new(trust) })
}

impl Authorities {
    pub fn in_folder(state: Arc<StateDir>, life: Duration) -> anyhow::Result<Self> {
        let keys =
            AuthorityKeys { generation: 0, current: state.authority()?, outgoing: None, earlier_tokens: Vec::new() };
        Ok(Self { loaded: watch::Sender::new(load(keys, life)?), state, life })
    }

    /// Takes what the database has, unless this controller knows of something later.
    pub fn adopt(&self, stored: Option<AuthorityKeys>) -> anyhow::Result<()> {
        let Some(keys) = stored.filter(|keys| keys.generation > self.loaded.borrow().keys.generation) else {
            return Ok(());
        };
        let new = load(keys, self.life)?;
        self.loaded.send_if_modified(|loaded| {
            if new.keys.generation <= loaded.keys.generation {
                return false;
            }
            if let Err(error) = self.state.keep_authority(&new.keys.current) {
                tracing::warn!("{error:#}");
            }
            *loaded = new;
            true
        });
        Ok(())
    }

    pub fn trust(&self) -> Arc<Trust> {
        self.loaded.borrow().trust.clone()
    }

    pub fn keys(&self) -> AuthorityKeys {
        self.loaded.borrow().keys.clone()
    }

    pub fn have_been_rotated(&self) -> bool {
        self.loaded.borrow().keys.generation > 0
    }

    pub fn changes(&self) -> watch::Receiver<Loaded> {
        self.loaded.subscribe()
    }

    /// A connection, or a page's pass, can be older than the retirement of its authority.
    pub fn require(&self, authority: &str) -> Result<(), Status> {
        self.trust().named(authority).map(drop).ok_or_else(retired)
    }

    /// Is ready once the authority has been retired.
    pub fn retirement(&self, authority: String) -> impl Future<Output = Status> + use<> {
        let mut changes = self.changes();
        async move {
            drop(changes.wait_for(|loaded| loaded.trust.named(&authority).is_none()).await);
            retired()
        }
    }
}

fn retired() -> Status {
    Status::unauthenticated("the certificate is from an authority that has been retired")
}
