//! The guard that every request passes: it knows the caller, holds the call to its rule, records a refusal, and
//! cuts the call if its operator is revoked.

mod audit;
mod rules;

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::future::{BoxFuture, Either, select};
use futures_util::{FutureExt, StreamExt, stream};
use http_body::Frame;
use http_body_util::{BodyStream, StreamBody};
use stoker_engine::Command;
use stoker_engine::team::Operator;
use stoker_pki::{Caller, Party};
use stoker_proto::MAX_MESSAGE;
use tonic::{Code, Status};

pub use self::audit::{Audit, Call, Entry, Refused};
use self::rules::{Effect, Rule, Who};
use super::MAX_UNAUTHENTICATED_MESSAGE;
use super::authorities::Authorities;
use super::engine::Engine;
use super::listener::Peer;
use super::status::refused;

/// Marks a request that another controller has sent.
#[derive(Clone)]
pub struct Relayed {
    /// Where that one serves the web page.
    pub web_url: Option<String>,
}

/// What gRPC puts before each message: a flag, and its length.
const PREFIX: usize = 5;

pub async fn guard(State(guard): State<Guard>, request: Request, next: Next) -> Response {
    let answer = answerer(&request);
    let (Some(rule), Some(peer)) = (rules::of(request.uri().path()), request.extensions().get::<Arc<Peer>>().cloned())
    else {
        return answer(Status::unimplemented("this controller has no such call"));
    };
    let mut entry = Entry { address: peer.address, action: rule.action, target: String::new() };
    let operator = guard.operator(&peer);
    let known = operator.as_ref().ok().map(|operator| Refused::Operator(operator.name.clone()));
    let response = guard.admit(rule, &peer, operator, &mut entry, request, next).await;

    let status = match &response {
        Ok(response) => Status::from_header_map(response.headers()),
        Err(status) => Some(status.clone()),
    };
    let is_refusal = |status: &Status| match status.code() {
        Code::PermissionDenied | Code::Unauthenticated => true,
        Code::InvalidArgument | Code::NotFound | Code::FailedPrecondition => rule.effect != Effect::Reads,
        _ => false,
    };
    if let Some(status) = status.filter(is_refusal) {
        let named = peer.caller.iter().filter(|caller| caller.party == Party::Operator).map(|caller| &*caller.name);
        guard.audit.note_refusal(known.unwrap_or(Refused::Other(named.collect())), entry, &status).await;
    }
    response.unwrap_or_else(answer)
}

/// Puts a refusal into the request's own protocol.
pub fn answerer(request: &Request) -> fn(Status) -> Response {
    match request.headers().get(header::CONTENT_TYPE) {
        Some(kind) if kind.as_bytes().starts_with(b"application/grpc") => Status::into_http,
        _ => |status| plain_answer(&status),
    }
}

/// For a caller that does not speak gRPC.
pub fn plain_answer(status: &Status) -> Response {
    let code = match status.code() {
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        Code::NotFound | Code::Unimplemented => StatusCode::NOT_FOUND,
        Code::InvalidArgument | Code::FailedPrecondition => StatusCode::BAD_REQUEST,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    };
    (code, format!("{}\n", status.message())).into_response()
}

/// A node's certificate may have expired: the handshake has proved its key, and the fleet says whether that is still
/// the node's.
fn require(party: Party, peer: &Peer) -> Result<&Caller, Status> {
    match peer
        .caller
        .as_ref()
        .ok_or_else(|| Status::unauthenticated("this call needs a certificate from this controller"))?
    {
        caller if caller.party == party => Ok(caller),
        caller => Err(Status::permission_denied(format!(
            "this call is for {}s, and the certificate is the {} {}'s",
            party.word(),
            caller.party.word(),
            caller.name
        ))),
    }
}

#[derive(Clone)]
pub struct Guard {
    pub engine: Engine,
    pub audit: Audit,
    pub authorities: Authorities,
}

impl Guard {
    fn operator(&self, peer: &Peer) -> Result<Operator, Status> {
        let caller = require(Party::Operator, peer)?;
        if caller.expires < peer.since {
            let advice = match &*caller.name {
                stoker_model::names::ADMIN => "copy the server's admin.toml again",
                _ => "ask an admin for a new one",
            };
            return Err(Status::unauthenticated(format!(
                "the certificate of {} expired on {}; {advice}",
                caller.name,
                caller.expires.date()
            )));
        }
        self.engine.recognise(&caller.name, &caller.id)
    }

    /// Only now is it known that the client has kept a renewed certificate.
    async fn note_certificate(&self, operator: &Operator, shown: &Caller) {
        let mut noted = operator.clone();
        noted.expires_at = operator.expires_at.map(|known| known.max(shown.expires.unix_timestamp() * 1000));
        if self.authorities.trust().outgoing.is_some() {
            noted.authority.clone_from(&shown.authority);
        }
        if noted.expires_at != operator.expires_at || noted.authority != operator.authority {
            // If it cannot be stored, the next call tries again.
            let _ = self.engine.command(Command::OperatorRenewed(noted)).await;
        }
    }

    async fn admit(
        &self,
        rule: Rule,
        peer: &Peer,
        operator: Result<Operator, Status>,
        entry: &mut Entry,
        request: Request,
        next: Next,
    ) -> Result<Response, Status> {
        if let Some(caller) = &peer.caller {
            self.authorities.require(&caller.authority)?;
        }
        let role = match rule.who {
            Who::Anyone => {
                return Ok(next.run(read_target(rule, request, MAX_UNAUTHENTICATED_MESSAGE, entry).await?).await);
            }
            Who::Node => return Ok(require(Party::Node, peer).map(|_| next.run(request))?.await),
            Who::Controller if request.extensions().get::<Relayed>().is_some() => return Ok(next.run(request).await),
            Who::Controller | Who::Nobody => return Err(Status::permission_denied("this call is for controllers")),
            Who::Operator(role) => role,
        };
        let operator = operator?;
        let caller = require(Party::Operator, peer)?;
        self.note_certificate(&operator, caller).await;
        let mut request = read_target(rule, request, MAX_MESSAGE, entry).await?;
        let retired = self.authorities.retirement(caller.authority.clone()).boxed();
        let revoked =
            select(self.engine.revocation(&operator).boxed(), retired).map(|either| either.factor_first().0).boxed();
        let call = Call { operator, entry: entry.clone() };
        call.require(role, rule.action)?;
        if rule.of_whole_fleet && !call.access().is_whole() {
            return Err(refused(call.access().refuse("this call is about the whole fleet")));
        }
        request.extensions_mut().insert(call);
        if rule.effect == Effect::Changes {
            return Ok(next.run(request).await);
        }
        until(revoked, next.run(request).map(Ok).boxed()).await
    }
}

async fn read_target(rule: Rule, request: Request, limit: usize, entry: &mut Entry) -> Result<Request, Status> {
    let Some(target) = rule.target else { return Ok(request) };
    let (head, body) = request.into_parts();
    let too_large = |_| Status::out_of_range(format!("the request is cut short, or has more than {} KiB", limit >> 10));
    let bytes = axum::body::to_bytes(body, PREFIX + limit).await.map_err(too_large)?;
    let message = bytes
        .split_first_chunk::<PREFIX>()
        .and_then(|([_, length @ ..], rest)| rest.get(..u32::from_be_bytes(*length) as usize));
    entry.target = message.map(target).unwrap_or_default();
    Ok(Request::from_parts(head, bytes.into()))
}

/// Gives the response, or as much of it as has come when `end` does. That is always polled first.
pub async fn until(
    end: BoxFuture<'static, Status>,
    response: BoxFuture<'_, Result<Response, Status>>,
) -> Result<Response, Status> {
    match select(end, response).await {
        Either::Left((status, _)) | Either::Right((Err(status), _)) => Err(status),
        // An error has no body.
        Either::Right((Ok(response), _)) if response.headers().contains_key(Status::GRPC_STATUS) => Ok(response),
        Either::Right((Ok(response), end)) => Ok(response.map(|body| cut(body, end))),
    }
}

/// Ends the body with gRPC's trailers.
fn cut(body: Body, end: BoxFuture<'static, Status>) -> Body {
    let frames = stream::unfold(Some((BodyStream::new(body), end)), |state| async {
        let (mut frames, end) = state?;
        let status = match select(end, frames.next()).await {
            Either::Left((status, _)) => status,
            Either::Right((frame, end)) => match frame? {
                Ok(frame) => return Some((Ok::<_, Infallible>(frame), Some((frames, end)))),
                Err(error) => Status::unavailable(format!("the answer broke off: {error}")),
            },
        };
        let mut trailers = HeaderMap::new();
        status.add_header(&mut trailers).ok()?;
        Some((Ok(Frame::<Bytes>::trailers(trailers)), None))
    });
    Body::new(StreamBody::new(frames))
}
