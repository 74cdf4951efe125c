//! Has each request served by the leader. Another passes it on as it is, and says who the caller is.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, StatusCode, Uri, Version, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt, stream};
use http_body::Frame;
use http_body_util::{BodyStream, StreamBody};
use stoker_pki::{Caller, Party};
use time::OffsetDateTime;
use tonic::Status;
use tonic::metadata::MetadataMap;
use tonic::transport::server::TcpConnectInfo;
use tower::ServiceExt;

use super::leadership::{Leadership, Link, Route};
use crate::access;
use crate::access::{Audit, Entry, Refused, Relayed};
use crate::authorities::Authorities;
use crate::listener::Peer;

/// Answers, without end, while this controller is the leader.
pub const PRESENCE: &str = "/relay/presence";
/// Where the web page's requests are relayed to.
pub const WEB: &str = "/relay/web";

/// Stands in for any call under `/relay` that a controller has refused. The guard of the leader refuses
/// it in turn, whoever sends it, and so enters it in the audit.
const REFUSED: &str = "/relay/refused";

pub(super) const TERM: &str = "stoker-term";
/// The caller's address, when it connected, and its certificate if it has one, with spaces between.
const CALLER: &str = "stoker-caller";
const WEB_URL: &str = "stoker-web-url";
/// A trailer of a node's stream: how long the node had been silent at the end, in milliseconds.
const SILENCE: &str = "stoker-silence";

/// For the API's port.
pub async fn calls(State(relay): State<Relay>, mut request: Request, next: Next) -> Response {
    let answer = access::answerer(&request);
    let is_controller = |peer: &Arc<Peer>| {
        peer.caller.as_ref().is_some_and(|caller| {
            caller.party == Party::Controller
                && caller.expires >= peer.since
                && relay.authorities.require(&caller.authority).is_ok()
        })
    };
    let route = match request.extensions().get() {
        // They need no database.
        _ if request.uri().path().starts_with("/packages/") => return next.run(request).await,
        Some(peer) if is_controller(peer) => {
            // Nothing is relayed twice.
            let here = relay.leadership.route_now().filter(|route| matches!(route, Route::Here(_)));
            let address = peer.address;
            if let Err(refusal) = take_caller(&mut request) {
                let entry = Entry { address, action: "relay", target: String::new() };
                relay.audit.note_refusal(Refused::Other(String::new()), entry, &refusal).await;
                return answer(refusal);
            }
            here.ok_or_else(|| Status::unavailable("that controller is no longer the leader"))
        }
        // Passed on, it would look like this controller's own.
        _ if request.uri().path().starts_with("/relay/") => {
            relay.audit_refusal(request, next).await;
            return answer(Status::permission_denied("this call is for controllers"));
        }
        _ => relay.leadership.route().await,
    };
    relay.serve_by(route, request, next, "").await.unwrap_or_else(answer)
}

/// For the web page's port.
pub async fn pages(State(relay): State<Relay>, request: Request, next: Next) -> Response {
    relay
        .serve_by(relay.leadership.route().await, request, next, WEB)
        .await
        .unwrap_or_else(|status| access::plain_answer(&status))
}

pub async fn presence(State(relay): State<Relay>) -> Response {
    let term = relay.leadership.term().map_or(0, |term| term.number);
    ([(TERM, term.to_string())], Body::from_stream(stream::pending::<Result<Bytes, Infallible>>())).into_response()
}

pub fn silence(trailers: &MetadataMap) -> Option<Duration> {
    trailers.get(SILENCE)?.to_str().ok()?.parse().ok().map(Duration::from_millis)
}

/// Puts the first caller in the place of the controller that has relayed the request.
fn take_caller(request: &mut Request) -> Result<(), Status> {
    let text = |name| request.headers().get(name).and_then(|value: &HeaderValue| value.to_str().ok());
    let peer = text(CALLER).and_then(|text| {
        let mut words = text.split(' ');
        let address = words.next()?.parse().ok()?;
        let since = OffsetDateTime::from_unix_timestamp(words.next()?.parse().ok()?).ok()?;
        let caller = words.next().and_then(|certificate| Caller::of(&BASE64_STANDARD.decode(certificate).ok()?));
        Some(Arc::new(Peer::new(address, caller, since)))
    });
    let relayed = Relayed { web_url: text(WEB_URL).map(Into::into) };
    request.extensions_mut().insert(relayed);
    match peer {
        Some(peer) => drop(request.extensions_mut().insert(peer)),
        None if request.uri().path() == PRESENCE => {}
        None => return Err(Status::unauthenticated("the relayed call names no caller")),
    }
    Ok(())
}

#[derive(Clone)]
pub struct Relay {
    pub leadership: Leadership,
    pub audit: Audit,
    pub authorities: Authorities,
    pub web_url: Option<String>,
    pub is_shared: bool,
}

impl Relay {
    /// Of the refused request, only its caller goes any further.
    async fn audit_refusal(&self, refused: Request, next: Next) {
        let Some(peer) = refused.extensions().get::<Arc<Peer>>().cloned() else { return };
        let mut stand_in = Request::new(Body::empty());
        *stand_in.uri_mut() = Uri::from_static(REFUSED);
        stand_in.extensions_mut().insert(peer.clone());
        let answer = self.serve_by(self.leadership.route().await, stand_in, next, "").await;
        if !answer.is_ok_and(|answer| answer.status() == StatusCode::FORBIDDEN) {
            let address = peer.address.to_string();
            tracing::warn!(address, action = "relay", "cannot store the audit's entry for a refused call under /relay");
        }
    }

    async fn serve_by(
        &self,
        route: Result<Route, Status>,
        request: Request,
        next: Next,
        prefix: &str,
    ) -> Result<Response, Status> {
        let (response, end): (BoxFuture<_>, _) = match route? {
            // Its term has no end.
            Route::Here(_) if !self.is_shared => return Ok(next.run(request).await),
            Route::Here(term) => (next.run(request).map(Ok).boxed(), self.leadership.ended(term).boxed()),
            Route::Elsewhere(link) => {
                let end = self.leadership.unlinked(link.term).boxed();
                (self.pass_on(link, request, prefix).boxed(), end)
            }
        };
        access::until(end, response).await
    }

    async fn pass_on(&self, link: Link, request: Request, prefix: &str) -> Result<Response, Status> {
        let failed =
            |error: &dyn std::fmt::Display| Status::unavailable(format!("cannot relay to the leader: {error}"));
        let (mut head, mut body) = request.into_parts();
        let plain = || {
            Some(Arc::new(Peer::new(
                head.extensions.get::<TcpConnectInfo>()?.remote_addr()?.ip(),
                None,
                OffsetDateTime::now_utc(),
            )))
        };
        let peer = head.extensions.get().cloned().or_else(plain).ok_or_else(|| failed(&"the caller is not known"))?;
        let certificate = peer.caller.iter().map(|caller| format!(" {}", BASE64_STANDARD.encode(&caller.certificate)));
        let caller = format!("{} {}{}", peer.address, peer.since.unix_timestamp(), String::from_iter(certificate));
        for name in [header::HOST.as_str(), header::CONNECTION.as_str(), WEB_URL] {
            head.headers.remove(name);
        }
        for (name, value) in [(CALLER, &caller)].into_iter().chain(self.web_url.iter().map(|url| (WEB_URL, url))) {
            head.headers.insert(name, value.parse().map_err(|error| failed(&error))?);
        }
        let path = head.uri.path_and_query().map_or("/", |path| path.as_str());
        let is_node =
            path == "/stoker.v1.Agent/Attach" && peer.caller.as_ref().is_some_and(|caller| caller.party == Party::Node);
        head.uri = format!("{prefix}{path}").parse().map_err(|error| failed(&error))?;
        head.version = Version::HTTP_2;
        if is_node {
            body = ending_in_silence(body, peer);
        }
        let channel = if is_node { link.streams } else { link.calls };
        let response = channel
            .oneshot(Request::from_parts(head, tonic::body::Body::new(body)))
            .await
            .map_err(|error| failed(&error))?;
        Ok(response.map(Body::new))
    }
}

/// Only this controller knows since when a lost node has not been heard.
fn ending_in_silence(body: Body, peer: Arc<Peer>) -> Body {
    let data = BodyStream::new(body).take_while(|frame| std::future::ready(frame.as_ref().is_ok_and(Frame::is_data)));
    let last = async move {
        Ok(Frame::trailers(HeaderMap::from_iter([(
            header::HeaderName::from_static(SILENCE),
            (peer.silence().as_millis() as u64).into(),
        )])))
    };
    Body::new(StreamBody::new(data.chain(stream::once(last))))
}
