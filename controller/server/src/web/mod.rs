//! `serve --web`: a page that only reads. It is the folder `web`, embedded, and a client of the operator's service.

mod activity;
mod routes;
mod views;

use anyhow::ensure;
use rustls::ServerConfig;
use stoker_client::options::WebOptions;
use tokio::net::TcpListener;
use tonic::service::Routes;
use tonic::transport::server::TcpIncoming;

pub(super) use self::routes::{Pages, data};
use super::cluster::Relay;
use super::{listener, tls};
use crate::authorities::Authorities;

pub(super) struct Site {
    listener: TcpListener,
    tls: Option<ServerConfig>,
}

/// `advertised` has the controller's addresses. It also gives the page's URL.
pub(super) fn bind(
    options: WebOptions,
    authorities: &Authorities,
    advertised: &[String],
) -> anyhow::Result<(Site, String)> {
    let listener = listener::bind(&options.listen)?;
    let bound = listener.local_addr()?;
    let secure = options.certificate.is_some() || !bound.ip().to_canonical().is_loopback();
    let address = match advertised.first() {
        Some(address) if bound.ip().is_unspecified() => format!("{}:{}", tls::host(address), bound.port()),
        _ => bound.to_string(),
    };
    let url = options.url.unwrap_or_else(|| format!("{}://{address}/", if secure { "https" } else { "http" }));
    ensure!(
        !secure || url.starts_with("https:"),
        "the page is served over TLS at {bound}, so --web-url must start with https://"
    );
    let uri: axum::http::Uri = url.parse()?;
    let hosts = advertised.iter().chain([&address]).map(|address| tls::host(address)).chain(uri.host());
    let certificate = match options.certificate {
        Some(file) => Some(tls::from_file(&file)?),
        None if secure => Some(tls::OwnCertificate::new(authorities, hosts)? as _),
        None => None,
    };
    Ok((Site { listener, tls: certificate.map(tls::for_browsers).transpose()? }, url))
}

impl Site {
    pub(super) async fn serve(self, pages: Pages, relay: Relay) -> Result<(), tonic::transport::Error> {
        let server =
            tonic::transport::Server::builder().accept_http1(true).add_routes(Routes::from(routes::all(pages, relay)));
        match self.tls {
            Some(tls) => server.serve_with_incoming(listener::incoming(self.listener, tls)).await,
            None => server.serve_with_incoming(TcpIncoming::from(self.listener).with_nodelay(Some(true))).await,
        }
    }
}
