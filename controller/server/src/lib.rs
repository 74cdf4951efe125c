//! `controller serve`: the state folder, the listener, and the three gRPC services around the engine.

mod access;
mod addresses;
mod admin_file;
mod agents;
mod authorities;
mod backup;
mod blob_reader;
mod cluster;
mod comparison;
mod diffs;
mod engine;
mod enrolment;
mod events;
mod feeds;
mod following;
mod http;
mod leader;
mod listener;
mod metrics;
mod node_certificate;
mod operators;
mod package_repository;
mod patches;
mod planning;
mod plans;
mod redaction;
mod renderer;
mod revisions;
mod rotation;
mod runs;
mod services;
mod sessions;
mod stacks;
mod state;
mod status;
mod storage_key;
mod streaming;
mod team;
mod tls;
mod token_id;
mod tokens;
mod transfers;
mod upkeep;
mod uploads;
mod views;
mod web;
mod webhooks;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use sd_notify::NotifyState;
use stoker_client::options::ServerOptions;
use stoker_model::timeouts::PING;
use stoker_store::{self as store, Controller, Database, Server, Store, StoreError};

use self::authorities::Authorities;
pub use self::backup::restore;
use self::package_repository::PackageRepository;
use self::services::{Services, Setup};
use self::state::StateDir;
pub use self::storage_key::rotate as rotate_storage_key;

/// How many bytes a caller may have on their way. An upload over a round trip of 50 ms gets 80 MB/s with it.
const WINDOW: u32 = 4 << 20;

/// How long one try at opening the database may take, with its migrations.
const OPENING: Duration = Duration::from_secs(10 * 60);

/// The largest message from a caller without a certificate.
const MAX_UNAUTHENTICATED_MESSAGE: usize = 64 << 10;

/// Waits for a database that is unreachable, as at a boot. Any other failure needs an operator.
async fn open(database: &Database, state: &StateDir, authorities: &Authorities) -> anyhow::Result<Store> {
    let mut said = String::new();
    let pin = authorities.trust().current.pin();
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

pub async fn serve(options: ServerOptions, server: Option<Server>) -> anyhow::Result<()> {
    let state = Arc::new(StateDir::claim(options.state_dir)?);
    backup::refuse_half_restored(&state)?;
    storage_key::refuse_half_rotated(&state)?;
    let database = state.database(server)?;
    let authorities = Authorities::in_folder(state.clone(), options.certificate_life)?;
    let store = open(&database, &state, &authorities).await?;
    authorities.adopt(store.authorities().await?)?;

    let listener = listener::bind(&options.listen)?;
    let bound = listener.local_addr()?;
    let addresses = addresses::to_advertise(bound, &options.advertise)?;
    let certificate = tls::OwnCertificate::new(&authorities, addresses.iter().map(|address| tls::host(address)))?;
    let incoming = listener::incoming(listener, tls::config(certificate.clone())?);
    let (site, web_url) = options.web.map(|web| web::bind(web, &authorities, &addresses)).transpose()?.unzip();

    let mut ready = format!("listening on {bound}; nodes will dial {}", addresses.join(", "));
    ready.extend(web_url.iter().map(|url| format!("; the web page is at {url}")));
    let own = Controller {
        addresses,
        direct: addresses::to_advertise(bound, &[])?,
        version: env!("CARGO_PKG_VERSION").into(),
        authority: authorities.trust().current.name.clone(),
    };
    let admin_path = state.admin_file();
    let packages = PackageRepository(options.packages);
    let services = Services::new(Setup {
        store: store.clone(),
        state,
        authorities,
        certificate,
        packages,
        own: own.clone(),
        bound,
        web_url,
        machines: options.machines,
    })?;
    // The nodes need no operator file, so a full disk or a damaged one does not keep them out.
    if let Err(error) = store.admin_id().await.and_then(|id| services.admin_file.write(&id)) {
        tracing::error!("{error:#}");
    }
    tokio::spawn(services.admin_file.clone().keep_current());
    let mut part = tokio::spawn(services.leader.clone().take_part(store.candidate(own)));
    // With SQLite, a database that cannot be read fails the start.
    tokio::select! {
        _ = services.relay.leadership.route(), if !store.is_shared() => {}
        () = std::future::ready(()), if store.is_shared() => {}
        ended = &mut part => return ended?,
    }
    let server = tonic::transport::Server::builder()
        .http2_keepalive_interval(Some(PING))
        .http2_keepalive_timeout(Some(PING))
        // A controller that relays has thousands of streams on one connection, and they may end together.
        .http2_max_pending_accept_reset_streams(Some(1024))
        .max_frame_size(2 * stoker_patch::CHUNK as u32)
        .initial_stream_window_size(WINDOW)
        .initial_connection_window_size(WINDOW)
        // For the packages and the metrics, which any curl must be able to fetch.
        .accept_http1(true)
        .add_routes(services.routes()?)
        .serve_with_incoming(incoming);
    let page = async {
        match site {
            Some(site) => site.serve(services.pages.clone(), services.relay.clone()).await,
            None => std::future::pending().await,
        }
    };

    tracing::info!("{ready}; the admin's operator file is {}", admin_path.display());
    sd_notify::notify(&[NotifyState::Ready, NotifyState::Status(&ready)])?;
    // Nothing needs finishing at a stop: all that was acknowledged is stored, so being killed is safe.
    tokio::select! {
        served = server => served.context("the server stopped"),
        served = page => served.context("the web page stopped"),
        ended = part => ended.context("the scheduler stopped")?,
    }
}
