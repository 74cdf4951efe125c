//! Makes each part of the server, gives it what it uses, and routes the API's port to the parts.

use stoker_client::options::Machines;
use stoker_proto::agent_server::AgentServer;
use stoker_proto::enrolment_server::EnrolmentServer;
use stoker_proto::operator_server::OperatorServer;
use stoker_store::{Controller, Store};
use tokio::sync::watch;
use tonic::service::Routes;

use super::access::{Audit, Guard};
use super::admin_file::AdminFile;
use super::agents::AgentService;
use super::authorities::Authorities;
use super::backup::Backups;
use super::cluster::{Follower, Leadership, Relay, Roster};
use super::engine::Engine;
use super::enrolment::EnrolmentService;
use super::events::Events;
use super::feeds::Feeds;
use super::following::Following;
use super::leader::Leader;
use super::metrics::{Exporter, Metrics};
use super::operators::OperatorService;
use super::package_repository::PackageRepository;
use super::patches::Patches;
use super::planning::Planner;
use super::renderer::Renderer;
use super::revisions::Revisions;
use super::rotation::Rotation;
use super::runs::Runs;
use super::sessions::Sessions;
use super::stacks::Stacks;
use super::state::{STORAGE_KEY, StateDir};
use super::team::Team;
use super::tls::OwnCertificate;
use super::tokens::Tokens;
use super::transfers::{Links, Transfers};
use super::upkeep::Upkeep;
use super::uploads::Blobs;
use super::webhooks::Webhooks;
use super::{MAX_UNAUTHENTICATED_MESSAGE, access, cluster, enrolment, metrics, upkeep, web};
use crate::web::Pages;
use crate::{Arc, SocketAddr};

/// The largest message from a node: a step's outputs, with room to spare.
const MAX_FROM_NODE: usize = 4 << 20;

pub struct Setup {
    pub store: Store,
    pub state: Arc<StateDir>,
    pub authorities: Authorities,
    pub certificate: Arc<OwnCertificate>,
    pub packages: PackageRepository,
    /// This controller, as the others see it.
    pub own: Controller,
    pub bound: SocketAddr,
    /// Where this controller serves the web page.
    pub web_url: Option<String>,
    pub machines: Machines,
}

pub struct Services {
    pub leader: Leader,
    pub relay: Relay,
    pub admin_file: AdminFile,
    pub pages: Pages,
    guard: Guard,
    enrolment: EnrolmentService,
    agents: AgentService,
    operators: OperatorService,
    exporter: Exporter,
}

/// Makes a struct from the variables that have the names of its fields. Each is a handle, which is cheap to clone.
macro_rules! from_handles {
    ($type:ident { $($field:ident),* $(,)? }) => {
        $type { $($field: $field.clone()),* }
    };
}

impl Services {
    pub fn new(setup: Setup) -> anyhow::Result<Self> {
        let Setup { store, state, authorities, certificate, packages, own, bound, web_url, machines } = setup;
        let sessions = Arc::new(Sessions::new(&state.keys()?[STORAGE_KEY]));
        let engine = Engine { inner: stoker_engine::Engine::stopped() };
        let renderer = Renderer::new(store.clone(), machines);
        let audit = Audit::new(engine.clone());
        let metrics = Metrics::new()?;
        let leadership = Leadership::default();
        let (roster_sender, roster) = watch::channel(Roster::alone(own));
        let enrolments = Arc::new(enrolment::limiter());
        let starting = Arc::<tokio::sync::Mutex<()>>::default();
        let rotating = Arc::<tokio::sync::Mutex<()>>::default();
        let links = Links::default();
        let is_shared = store.is_shared();

        let admin_file = from_handles!(AdminFile { store, state, authorities, roster, bound });
        let patches = Patches::new(store.clone());
        let blobs = from_handles!(Blobs { engine, store, patches });
        let revisions = from_handles!(Revisions { engine, store, renderer });
        let following = from_handles!(Following { engine, store });
        let events = from_handles!(Events { engine, store });
        let webhooks = from_handles!(Webhooks { engine, store, audit, leadership });
        let feeds = from_handles!(Feeds { engine, audit, leadership });
        let tokens = from_handles!(Tokens { engine, audit, authorities, roster });
        let team = from_handles!(Team { engine, audit, authorities, roster, admin_file });
        let rotation = from_handles!(Rotation { engine, audit, authorities, roster, admin_file, rotating });
        let runs = from_handles!(Runs { engine, store, renderer, audit, revisions, blobs, starting });
        let planner = from_handles!(Planner { engine, store, renderer, audit, revisions, blobs });
        let stacks = from_handles!(Stacks { engine, store, audit, following });
        let backups = from_handles!(Backups { store, state });
        let transfers = from_handles!(Transfers { engine, audit, links });
        let operators = from_handles!(OperatorService {
            engine,
            audit,
            authorities,
            roster,
            packages,
            tokens,
            team,
            rotation,
            runs,
            revisions,
            planner,
            blobs,
            stacks,
            following,
            events,
            webhooks,
            feeds,
            backups,
            transfers,
            sessions,
            web_url,
        });

        Ok(Self {
            relay: from_handles!(Relay { leadership, audit, authorities, web_url, is_shared }),
            pages: from_handles!(Pages { engine, audit, sessions, operators }),
            guard: from_handles!(Guard { engine, audit, authorities }),
            enrolment: from_handles!(EnrolmentService { engine, authorities, roster, enrolments }),
            agents: from_handles!(AgentService {
                engine,
                store,
                audit,
                authorities,
                roster,
                metrics,
                packages,
                links,
                patches
            }),
            exporter: from_handles!(Exporter { engine, metrics, authorities, certificate, roster }),
            leader: Leader {
                follower: from_handles!(Follower { leadership, authorities, roster }),
                upkeep: from_handles!(Upkeep { store, patches, renderer, audit, authorities, enrolments }),
                roster: roster_sender,
                authorities,
                leadership,
                engine,
                store,
                renderer,
                metrics,
                events,
                feeds,
                webhooks,
            },
            admin_file,
            operators,
        })
    }

    /// All that the API's port serves, behind the guard.
    pub fn routes(&self) -> anyhow::Result<Routes> {
        let (reporter, health) = tonic_health::server::health_reporter();
        tokio::spawn(upkeep::report_health(self.guard.engine.clone(), reporter));
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(stoker_proto::DESCRIPTOR)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let enrolment =
            EnrolmentServer::new(self.enrolment.clone()).max_decoding_message_size(MAX_UNAUTHENTICATED_MESSAGE);
        let grpc = Routes::new(enrolment)
            .add_service(AgentServer::new(self.agents.clone()).max_decoding_message_size(MAX_FROM_NODE))
            .add_service(
                OperatorServer::new(self.operators.clone()).max_decoding_message_size(stoker_proto::MAX_MESSAGE),
            )
            .add_service(health)
            .add_service(reflection().build_v1()?)
            .add_service(reflection().build_v1alpha()?);
        let router = grpc
            .into_axum_router()
            .merge(self.agents.packages.clone().routes())
            .route("/metrics", axum::routing::get(metrics::serve).with_state(self.exporter.clone()))
            .route(cluster::PRESENCE, axum::routing::get(cluster::presence).with_state(self.relay.clone()))
            .nest(cluster::WEB, web::data(self.pages.clone()))
            .layer(axum::middleware::from_fn_with_state(self.guard.clone(), access::guard))
            .layer(axum::middleware::from_fn_with_state(self.relay.clone(), cluster::calls));
        Ok(router.into())
    }
}
