//! The authorities that count: one, or two during a rotation.
//!
//! | | signs for clients | signs for servers | its clients are accepted |
//! |---|---|---|---|
//! | the current one | yes | once the other is retired | yes |
//! | the outgoing one | only for those that cannot move | yes | yes |
//!
//! So a client that knows only the outgoing authority can still connect, and is then given both.

use crate::{Authority, Caller};

pub struct Trust {
    pub current: Authority,
    pub outgoing: Option<Authority>,
}

impl Trust {
    pub fn for_servers(&self) -> &Authority {
        self.outgoing.as_ref().unwrap_or(&self.current)
    }

    /// That for servers is first, since an earlier release of a client reads no further.
    pub fn all(&self) -> impl Iterator<Item = &Authority> {
        self.outgoing.iter().chain([&self.current])
    }

    /// The certificates that a client is to trust.
    pub fn pem(&self) -> String {
        self.all().map(|authority| authority.pem.as_str()).collect()
    }

    /// Gives `None` for one that has been retired.
    pub fn named(&self, name: &str) -> Option<&Authority> {
        self.all().find(|authority| authority.name == name)
    }

    pub fn is_of_current(&self, caller: &Caller) -> bool {
        caller.authority == self.current.name
    }

    /// For a client that will not learn of a new authority. With a certificate from that, it would count as moved.
    pub fn renew_without_moving(&self, caller: &Caller) -> anyhow::Result<String> {
        self.named(&caller.authority).unwrap_or(&self.current).renew(caller)
    }
}
