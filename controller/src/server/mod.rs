//! `controller serve`: the state folder, the listener, and the three gRPC services around the engine.

mod access;
mod addresses;
mod agents;
mod authority;
mod backup;
mod cluster;
mod engine;
mod enrolment;
mod events;
mod feeds;
mod following;
mod http;
mod listener;
mod metrics;
mod operators;
mod package_repository;
mod planning;
mod plans;
mod published;
mod redaction;
mod renderer;
mod renders;
mod revisions;
mod runs;
mod state;
mod team;
mod tls;
mod token_id;
mod tokens;
mod upkeep;
mod uploads;
mod views;
pub mod web;

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use sd_notify::NotifyState;
use stoker_model::{random, wall_clock};
use stoker_proto::MAX_MESSAGE;
use stoker_proto::agent_server::AgentServer;
use stoker_proto::enrolment_server::EnrolmentServer;
use stoker_proto::operator_server::OperatorServer;
use stoker_scheduler::Refusal;
use stoker_store::{self as store, Controller, Database, Server, Store, StoreError};
use tokio::sync::watch;
use tonic::service::Routes;
use tonic::{Code, Status};

pub use self::addresses::{advertised, listening};
use self::authority::Authority;
pub use self::authority::Caller;
pub use self::backup::restore;
use self::cluster::{Leadership, Roster};
use self::engine::Engine;
use self::package_repository::PackageRepository;
pub use self::planning::MAX_DIFFED;
use self::state::StateDir;

/// A silent connection is pinged this often, so this is how closely the time of a node's loss is known.
const PING: Duration = Duration::from_secs(5);

/// It is given up if the answer takes longer.
const PING_ANSWER: Duration = Duration::from_secs(15);

/// How long one try at opening the database may take, with its migrations.
const OPENING: Duration = Duration::from_secs(10 * 60);

/// The largest message from a node: a step's outputs, with room to spare.
const MAX_FROM_NODE: usize = 4 << 20;

/// The largest message from a caller without a certificate.
const MAX_UNAUTHENTICATED_MESSAGE: usize = 64 << 10;

pub struct Options {
    pub state_dir: PathBuf,
    /// In place of the file in the state folder.
    pub database: Option<Server>,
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
    renderer: renderer::Renderer,
    store: Store,
    state: StateDir,
    authority: Arc<Authority>,
    certificate: Arc<tls::OwnCertificate>,
    enrolments: governor::DefaultKeyedRateLimiter<IpAddr>,
    refusals: governor::DefaultKeyedRateLimiter<IpAddr>,
    metrics: metrics::Metrics,
    sessions: web::Sessions,
    /// Where this controller serves the web page.
    web_url: Option<String>,
    bound: SocketAddr,
    leadership: Leadership,
    roster: watch::Sender<Roster>,
    /// Held while a run is being started.
    starting: tokio::sync::Mutex<()>,
    packages: PackageRepository,
}

#[derive(Clone)]
struct Api(Arc<Services>);

impl std::ops::Deref for Api {
    type Target = Services;

    fn deref(&self) -> &Services {
        &self.0
    }
}

/// Waits for a database that is unreachable, as at a boot. Any other failure needs an operator.
async fn open(database: &Database, state: &StateDir, authority: &Authority) -> anyhow::Result<Store> {
    let mut said = String::new();
    let pin = authority.pin();
    loop {
        let cause = match tokio::time::timeout(OPENING, Store::open(database, state.seal()?, &pin)).await {
            Ok(Err(error)) if StoreError::of(&error) == Some(StoreError::Unreachable) => store::cause(&error),
            Ok(opened) => return opened,
            Err(_) => "it does not answer".into(),
        };
        let waiting = format!("waiting for the database {database}: {cause}");
        sd_notify::notify(&[NotifyState::Status(&waiting)])?;
        if waiting != std::mem::replace(&mut said, waiting.clone()) {
            tracing::warn!("{waiting}");
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

pub async fn serve(options: Options) -> anyhow::Result<()> {
    let state = StateDir::claim(options.state_dir)?;
    backup::refuse_half_restored(&state)?;
    let database = state.database(options.database)?;
    let authority = Arc::new(state.authority(options.certificate_life)?);
    let store = open(&database, &state, &authority).await?;

    let listener = listener::bind(&options.listen)?;
    let bound = listener.local_addr()?;
    let addresses = addresses::to_advertise(bound, &options.advertise)?;
    let certificate = tls::OwnCertificate::new(&authority, addresses.iter().map(|address| tls::host(address)))?;
    let incoming = listener::incoming(listener, tls::config(certificate.clone())?);
    let (site, web_url) = options.web.map(|web| web::bind(web, &authority, &addresses)).transpose()?.unzip();

    let mut ready = format!("listening on {bound}; nodes will dial {}", addresses.join(", "));
    ready.extend(web_url.iter().map(|url| format!("; the web page is at {url}")));
    let own = Controller {
        addresses,
        direct: addresses::to_advertise(bound, &[])?,
        version: env!("CARGO_PKG_VERSION").into(),
    };
    let renderer = renderer::Renderer::new(store.clone());
    let api = Api(Arc::new(Services {
        engine: Engine::stopped(renderer.clone()),
        renderer,
        store,
        sessions: web::Sessions::new(&state.keys()?),
        state,
        authority,
        certificate,
        enrolments: enrolment::limiter(),
        refusals: access::limiter(),
        metrics: metrics::Metrics::new()?,
        web_url,
        bound,
        leadership: Leadership::default(),
        roster: watch::Sender::new(Roster::alone(own.clone())),
        starting: tokio::sync::Mutex::default(),
        packages: PackageRepository(options.packages),
    }));
    // The nodes need no client configuration, so a full disk or a damaged one does not keep them out.
    if let Err(error) = api.store.admin_id().await.and_then(|id| api.keep_admin(&id)) {
        tracing::error!("{error:#}");
    }
    tokio::spawn(api.clone().keep_admin_file());
    let mut part = tokio::spawn(api.clone().take_part(api.store.candidate(own)));
    // With SQLite, a database that cannot be read fails the start.
    tokio::select! {
        _ = api.leadership.route(), if !api.store.is_shared() => {}
        () = std::future::ready(()), if api.store.is_shared() => {}
        ended = &mut part => return ended?,
    }
    let server = tonic::transport::Server::builder()
        .http2_keepalive_interval(Some(PING))
        .http2_keepalive_timeout(Some(PING_ANSWER))
        // A controller that relays has thousands of streams on one connection, and they may end together.
        .http2_max_pending_accept_reset_streams(Some(1024))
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
        ended = part => ended.context("the scheduler stopped")?,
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
    let services =
        Routes::new(EnrolmentServer::new(api.clone()).max_decoding_message_size(MAX_UNAUTHENTICATED_MESSAGE))
            .add_service(AgentServer::new(api.clone()).max_decoding_message_size(MAX_FROM_NODE))
            .add_service(OperatorServer::new(api.clone()).max_decoding_message_size(MAX_MESSAGE))
            .add_service(health)
            .add_service(reflection().build_v1()?)
            .add_service(reflection().build_v1alpha()?);
    let router = services.into_axum_router().merge(api.packages.clone().routes());
    let router = router.route("/metrics", axum::routing::get(metrics::serve).with_state(api.clone()));
    let router = router
        .route(cluster::PRESENCE, axum::routing::get(cluster::presence).with_state(api.clone()))
        .nest(cluster::WEB, web::data(api.clone()));
    let guarded = router.layer(axum::middleware::from_fn_with_state(api.clone(), access::guard));
    Ok(guarded.layer(axum::middleware::from_fn_with_state(api.clone(), cluster::calls)).into())
}

fn refused(refusal: Refusal) -> Status {
    let code = match refusal {
        Refusal::Invalid(_) => Code::InvalidArgument,
        Refusal::Unknown(_) => Code::NotFound,
        Refusal::Denied(_) => Code::PermissionDenied,
        Refusal::NotNow(_) | Refusal::Unrehearsed(_) => Code::FailedPrecondition,
        Refusal::Soon(_) => Code::Unavailable,
    };
    Status::new(code, refusal.to_string())
}

fn invalid(cause: impl std::fmt::Display) -> Status {
    Status::invalid_argument(cause.to_string())
}

fn describe(error: &anyhow::Error) -> String {
    match StoreError::of(error) {
        Some(_) if error.is::<StoreError>() => format!("{error:#}"),
        Some(kind) => format!("{kind}: {}", store::cause(error)),
        None => format!("the controller failed: {error:#}"),
    }
}

fn internal(error: impl Into<anyhow::Error>) -> Status {
    let error = error.into();
    let kind = StoreError::of(&error);
    let message = describe(&error);
    tracing::error!("{message}");
    let code = match kind {
        Some(StoreError::Full) => Code::ResourceExhausted,
        Some(StoreError::Damaged | StoreError::WrongContent) => Code::DataLoss,
        Some(StoreError::Unreachable | StoreError::Deposed | StoreError::Newer) => Code::Unavailable,
        None => Code::Aborted,
    };
    Status::new(code, message)
}
