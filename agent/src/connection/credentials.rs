//! Stores the certificates and authorities that the controller sends on one stream.

use std::time::Duration;

use anyhow::ensure;
use stoker_node::state::StateDir;
use tokio::time::Interval;

use crate::identity::Identity;

/// How often new authorities are offered to a disk that has refused them.
const STORE_AGAIN: Duration = Duration::from_secs(2);

pub struct Credentials<'a> {
    state: &'a StateDir,
    /// The key with which the stream was opened.
    key: String,
    /// The controller sends them once on each stream, so they are kept until the disk takes them.
    unstored: Option<NewAuthorities>,
    tries: Interval,
}

struct NewAuthorities {
    pem: String,
    /// The node's own, from the new authority.
    certificate: Option<String>,
}

impl<'a> Credentials<'a> {
    pub fn new(state: &'a StateDir, key: String) -> Self {
        Self { state, key, unstored: None, tries: tokio::time::interval(STORE_AGAIN) }
    }

    pub fn store_certificate(&self, pem: &String) {
        self.store(Some(pem), None);
    }

    /// [`Self::stored_new_certificate`] stores them.
    pub fn take_authorities(&mut self, pem: String, certificate: Option<String>) {
        let earlier = self.unstored.take().and_then(|unstored| unstored.certificate);
        self.unstored = Some(NewAuthorities { pem, certificate: certificate.or(earlier) });
        self.tries.reset_immediately();
    }

    /// Keeps trying to store new authorities. It returns once that has given the node a new certificate, and can be cancelled.
    pub async fn stored_new_certificate(&mut self) {
        while let Some(NewAuthorities { pem, certificate }) = &self.unstored {
            self.tries.tick().await;
            if self.store(certificate.as_ref(), Some(pem))
                && self.unstored.take().is_some_and(|it| it.certificate.is_some())
            {
                return;
            }
        }
        std::future::pending().await
    }

    /// Tells whether it has.
    fn store(&self, certificate: Option<&String>, authority: Option<&String>) -> bool {
        Identity::amend(self.state, |identity| {
            ensure!(identity.key(self.state)? == self.key, "it has another key than this stream");
            identity.certificate = certificate.unwrap_or(&identity.certificate).clone();
            identity.authority = authority.unwrap_or(&identity.authority).clone();
            Ok(())
        })
    }
}
