//! `controller serve`: the state folder, the listener, and the three gRPC services around the engine.

mod access;
mod addresses;
mod agents;
mod authority;
mod backup;
mod bulletin;
mod engine;
mod enrolment;
mod events;
mod feeds;
mod following;
mod http;
mod listener;
mod masking;
mod metrics;
mod nodes;
mod operators;
mod planning;
mod plans;
mod revisions;
mod shelf;
mod state;
mod team;
mod tls;
mod tokens;
mod upkeep;
pub mod web;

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
use tonic::{Code, Status};

pub use self::addresses::{advertised, listening};
use self::authority::Authority;
pub use self::authority::Caller;
pub use self::backup::restore;
use self::engine::Engine;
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
    pub web: Option<web::Options>,
}

/// What the services share.
struct Services {
    engine: Engine,
    store: Store,
    state: StateDir,
    authority: Arc<Authority>,
    certificate: Arc<tls::OwnCertificate>,
    enrolments: governor::DefaultKeyedRateLimiter<IpAddr>,
    refusals: governor::DefaultKeyedRateLimiter<IpAddr>,
    tally: metrics::Tally,
    web: Option<web::Sessions>,
    /// What join tokens carry.
    addresses: Vec<String>,
    /// What `admin.toml` does.
    local_addresses: Vec<String>,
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
    let certificate = tls::OwnCertificate::new(&authority, addresses.iter().map(|address| tls::host(address)))?;
    let incoming = listener::incoming(listener, tls::config(certificate.clone())?);
    let (site, web) = options.web.map(|web| web::bind(web, &authority, &addresses, &state)).transpose()?.unzip();
    let tally = metrics::Tally::new()?;
    let (engine, driver) = Engine::start(store.clone(), tally.clone()).await?;

    let mut ready = format!("listening on {bound}; nodes will dial {}", addresses.join(", "));
    ready.extend(web.iter().map(|web| format!("; the web page is at {}", web.url)));
    let api = Api(Arc::new(Services {
        engine,
        store,
        state,
        authority,
        certificate,
        enrolments: enrolment::limiter(),
        refusals: access::limiter(),
        tally,
        web,
        local_addresses: addresses::for_local_client(bound, &addresses),
        addresses,
        starting: tokio::sync::Mutex::default(),
        masks: masking::Cache::default(),
        shelf: Shelf(options.packages),
    }));
    // The nodes need no client configuration, so a full disk or a damaged one does not keep them out.
    if let Err(error) = api.keep_admin() {
        tracing::error!("{error:#}");
    }
    tokio::spawn(api.clone().keep_up());
    api.log_events();
    api.resume_feeds().await?;
    api.resume_webhooks().await?;
    let server = tonic::transport::Server::builder()
        .http2_keepalive_interval(Some(PING))
        .http2_keepalive_timeout(Some(PING_ANSWER))
        // For the packages and the metrics, which any curl must be able to fetch.
        .accept_http1(true)
        .add_routes(routes(&api)?)
        .serve_with_incoming(incoming);
    let page = async {
        match site {
            Some(site) => site.serve(api.clone()).await,
            None => std::future::pending().await,
        }
    };

    tracing::info!("{ready}; the client configuration is {}", api.state.admin_file().display());
    sd_notify::notify(&[NotifyState::Ready, NotifyState::Status(&ready)])?;
    // There is no orderly shutdown: all that was acknowledged is stored, so being killed is safe.
    tokio::select! {
        served = server => served.context("the server stopped"),
        served = page => served.context("the web page stopped"),
        driven = driver => driven.context("the scheduler stopped")?,
    }
}

/// All that the port serves, behind the guard.
fn routes(api: &Api) -> anyhow::Result<Routes> {
    let (reporter, health) = tonic_health::server::health_reporter();
    tokio::spawn(api.clone().report_health(reporter));
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(stoker_proto::DESCRIPTOR)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let services = Routes::new(EnrolmentServer::new(api.clone()).max_decoding_message_size(MAX_FROM_STRANGER))
        .add_service(AgentServer::new(api.clone()).max_decoding_message_size(MAX_FROM_NODE))
        .add_service(OperatorServer::new(api.clone()).max_decoding_message_size(MAX_MESSAGE))
        .add_service(health)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?);
    let router = services.into_axum_router().merge(api.shelf.clone().routes());
    let router = router.route("/metrics", axum::routing::get(metrics::serve).with_state(api.clone()));
    Ok(router.layer(axum::middleware::from_fn_with_state(api.clone(), access::guard)).into())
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
