//! `controller serve`: the state folder, the listener, and the three gRPC services around the engine.

mod addresses;
mod agents;
mod authority;
mod backup;
mod engine;
mod enrolment;
mod events;
mod feeds;
mod following;
mod http;
mod listener;
mod masking;
mod operators;
mod planning;
mod plans;
mod revisions;
mod shelf;
mod state;
mod tls;
mod upkeep;

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Context;
use sd_notify::NotifyState;
use stoker_proto::MAX_MESSAGE;
use stoker_proto::agent_server::AgentServer;
use stoker_proto::enrolment_server::EnrolmentServer;
use stoker_proto::operator_server::OperatorServer;
use tonic::service::Routes;
use tonic::service::interceptor::InterceptedService;
use tonic::{Code, Status};

pub use self::addresses::{advertised, listening};
pub use self::authority::Caller;
use self::authority::{Authority, Role};
pub use self::backup::restore;
use self::engine::Engine;
pub use self::events::event_json;
pub use self::planning::MAX_DIFFED;
use self::shelf::Shelf;
use self::state::StateDir;
use crate::scheduler::Refusal;
use crate::store::{Store, Trouble};

/// A silent connection is pinged this often, so this is how closely the time of a node's loss is known.
const PING: Duration = Duration::from_secs(5);

/// It is given up if the answer takes longer.
const PING_ANSWER: Duration = Duration::from_secs(15);

/// The largest message from a node: a step's outputs, with room to spare.
const MAX_FROM_NODE: usize = 4 << 20;

/// The largest message from a caller without a certificate.
const MAX_FROM_STRANGER: usize = 64 << 10;

pub struct Options {
    pub state_dir: PathBuf,
    /// The first that can be bound is used.
    pub listen: Vec<SocketAddr>,
    /// Each a host, with a port unless that is the one listened on.
    pub advertise: Vec<(String, Option<u16>)>,
    /// The folder of the agent's packages.
    pub packages: PathBuf,
    pub certificate_life: Duration,
}

/// What the services share.
struct Services {
    engine: Engine,
    store: Store,
    state: StateDir,
    authority: Arc<Authority>,
    enrolments: governor::DefaultKeyedRateLimiter<IpAddr>,
    /// What join tokens carry.
    addresses: Vec<String>,
    /// Held while a run is being started.
    starting: tokio::sync::Mutex<()>,
    masks: masking::Cache,
    shelf: Shelf,
}

#[derive(Clone)]
struct Api(Arc<Services>);

impl std::ops::Deref for Api {
    type Target = Services;

    fn deref(&self) -> &Services {
        &self.0
    }
}

pub async fn serve(options: Options) -> anyhow::Result<()> {
    let state = StateDir::claim(options.state_dir)?;
    backup::refuse_half_restored(&state)?;
    let listener = listener::bind(&options.listen)?;
    let bound = listener.local_addr()?;
    let addresses = addresses::to_advertise(bound, &options.advertise)?;

    let (authority, seal) = (Arc::new(state.authority(options.certificate_life)?), state.seal()?);
    let store = Store::open(&state.database(), seal).await?;
    let (admin_file, local) = (state.admin_file(), addresses::for_local_client(bound, &addresses));
    // The nodes need no client configuration, so a full disk or a damaged one does not keep them out.
    if let Err(error) = state.keep_admin(&authority, &local) {
        tracing::error!("{error:#}");
    }
    let incoming = listener::incoming(listener, tls::config(&authority, &addresses)?);
    let (engine, driver) = Engine::start(store.clone()).await?;

    let ready = format!("listening on {bound}; nodes will dial {}", addresses.join(", "));
    let api = Api(Arc::new(Services {
        engine,
        store,
        state,
        authority,
        enrolments: enrolment::limiter(),
        addresses,
        starting: tokio::sync::Mutex::default(),
        masks: masking::Cache::default(),
        shelf: Shelf(options.packages),
    }));
    tokio::spawn(api.clone().keep_up(local));
    api.resume_feeds().await?;
    api.resume_webhooks().await?;
    let server = tonic::transport::Server::builder()
        .http2_keepalive_interval(Some(PING))
        .http2_keepalive_timeout(Some(PING_ANSWER))
        // For the packages, which any curl must be able to fetch.
        .accept_http1(true)
        .add_routes(Routes::from(Routes::default().into_axum_router().merge(api.shelf.clone().routes())))
        .add_service(EnrolmentServer::new(api.clone()).max_decoding_message_size(MAX_FROM_STRANGER))
        .add_service(InterceptedService::new(
            AgentServer::new(api.clone()).max_decoding_message_size(MAX_FROM_NODE),
            tls::only(Role::Node),
        ))
        .add_service(InterceptedService::new(
            OperatorServer::new(api).max_decoding_message_size(MAX_MESSAGE),
            tls::only(Role::Operator),
        ))
        .serve_with_incoming(incoming);

    tracing::info!("{ready}; the client configuration is {}", admin_file.display());
    sd_notify::notify(&[NotifyState::Ready, NotifyState::Status(&ready)])?;
    // There is no orderly shutdown: all that was acknowledged is stored, so being killed is safe.
    tokio::select! {
        served = server => served.context("the server stopped"),
        driven = driver => driven.context("the scheduler stopped")?,
    }
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        let code = match refusal {
            Refusal::Invalid(_) => Code::InvalidArgument,
            Refusal::Unknown(_) => Code::NotFound,
            Refusal::Denied(_) => Code::PermissionDenied,
            Refusal::NotNow(_) | Refusal::Soon(_) => Code::FailedPrecondition,
        };
        Self::new(code, refusal.to_string())
    }
}

fn invalid(cause: impl std::fmt::Display) -> Status {
    Status::invalid_argument(cause.to_string())
}

fn internal(error: anyhow::Error) -> Status {
    let trouble = Trouble::of(&error);
    let message = match trouble {
        Some(_) if error.is::<Trouble>() => format!("{error:#}"),
        Some(trouble) => format!("{trouble}: {}", error.root_cause()),
        None => format!("the controller failed: {error:#}"),
    };
    tracing::error!("{message}");
    let code = match trouble {
        Some(Trouble::Full) => Code::ResourceExhausted,
        Some(Trouble::Damaged | Trouble::WrongContent) => Code::DataLoss,
        None => Code::Aborted,
    };
    Status::new(code, message)
}

/// Milliseconds since the Unix epoch.
pub fn wall_clock() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64)
}

pub(crate) fn random<const N: usize>() -> anyhow::Result<[u8; N]> {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).context("the system gives no random numbers")?;
    Ok(bytes)
}
