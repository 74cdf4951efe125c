//! What the command line starts a server with.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

/// What `controller serve` is started with, apart from its database.
pub struct ServerOptions {
    pub state_dir: PathBuf,
    /// The first that can be bound is used.
    pub listen: Vec<SocketAddr>,
    /// Each a host, with a port unless that is the one listened on.
    pub advertise: Vec<(String, Option<u16>)>,
    /// The folder of the agent's packages.
    pub packages: PathBuf,
    pub certificate_life: Duration,
    pub web: Option<WebOptions>,
    pub machines: Machines,
}

/// What a server deploys to.
#[derive(Clone, Copy, PartialEq)]
pub enum Machines {
    Fleet,
    /// The machine that it runs on, for `apply`.
    OnlyItsOwn,
}

pub struct WebOptions {
    /// The first that can be bound is used.
    pub listen: Vec<SocketAddr>,
    /// In place of one that the controller signs itself.
    pub certificate: Option<PathBuf>,
    /// Where browsers reach the page, if not where it listens.
    pub url: Option<String>,
}
