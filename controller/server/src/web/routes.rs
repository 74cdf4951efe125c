//! The page's files, and the JSON that it asks for. Only the files are served without a pass, and they hold no data.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Instant;

use axum::body::Body;
use axum::extract::{DefaultBodyLimit, Path, Query, Request, State};
use axum::http::{Extensions, HeaderName, HeaderValue, StatusCode, Uri, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use futures_util::{StreamExt, TryStreamExt};
use include_dir::{Dir, include_dir};
use serde::Deserialize;
use serde_json::{Value, json};
use stoker_client::shown;
use stoker_engine::team::Role;
use stoker_model::wall_clock;
use stoker_proto::operator_server::Operator;
use stoker_proto::run_selector::Selector;
use stoker_proto::{
    LogPart, LogsRequest, Nothing, OutputsRequest, RunSelector, RunStatus, StackNodeList, StackRequest,
};
use tonic::transport::server::TcpConnectInfo;
use tonic::{Code, Status};

use super::activity;
use super::views::{self, Filter};
use crate::access::{self, Audit, Call, Entry, Refused};
use crate::cluster::Relay;
use crate::engine::Engine;
use crate::listener::Peer;
use crate::operators::OperatorService;
use crate::sessions::{Holder, Sessions};
use crate::status::{internal, invalid, stopping};
use crate::{cluster, team};

static FILES: Dir = include_dir!("$CARGO_MANIFEST_DIR/web");

const HEADERS: [(HeaderName, &str); 4] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; \
         form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "no-referrer"),
    (header::CACHE_CONTROL, "no-store"),
];

/// What the page's requests are answered from.
#[derive(Clone)]
pub struct Pages {
    pub engine: Engine,
    pub audit: Audit,
    pub sessions: Arc<Sessions>,
    pub operators: OperatorService,
}

impl Pages {
    fn recognise(&self, holder: &Holder) -> Result<stoker_engine::team::Operator, Status> {
        self.operators.authorities.require(&holder.authority)?;
        self.engine.recognise(&holder.name, &holder.id)
    }
}

pub fn all(pages: Pages, relay: Relay) -> Router {
    let with_headers = async |mut response: Response| {
        response.headers_mut().extend(HEADERS.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    };
    let data = data(pages).route_layer(middleware::from_fn_with_state(relay, cluster::pages));
    data.fallback(get(file)).layer(middleware::map_response(with_headers))
}

/// What the leader answers.
pub fn data(pages: Pages) -> Router {
    Router::new()
        .route("/api/session", get(session))
        .route("/api/stacks", get(stacks))
        .route("/api/stacks/{name}", get(stack))
        .route("/api/stacks/{name}/values", get(values))
        .route("/api/stacks/{name}/diff/{old}/{new}", get(revision_diff))
        .route("/api/stacks/{name}/drift/{node}", get(drift_diff))
        .route("/api/activity/{kind}", get(activity))
        .route("/api/runs/{id}", get(run))
        .route("/api/runs/{id}/{step}/{node}", get(task))
        .route("/api/runs/{id}/{step}/{node}/log", get(log))
        .route("/api/nodes", get(nodes))
        .route("/api/nodes/{name}", get(node))
        .route_layer(middleware::from_fn_with_state(pages.clone(), require_pass))
        .route("/sign-in", post(sign_in).layer(DefaultBodyLimit::max(1024)))
        .with_state(pages)
}

struct Failure(Status);

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        Self(status)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let mut response = access::plain_answer(&self.0);
        response.extensions_mut().insert(self.0);
        response
    }
}

type Reply = Result<Json<Value>, Failure>;

async fn file(uri: Uri) -> Response {
    let name = Some(uri.path().trim_start_matches('/')).filter(|name| !name.is_empty()).unwrap_or("index.html");
    let kind = match name.rsplit('.').next() {
        Some("js") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/html; charset=utf-8",
    };
    FILES.get_file(name).map_or(StatusCode::NOT_FOUND.into_response(), |file| {
        ([(header::CONTENT_TYPE, kind)], file.contents()).into_response()
    })
}

fn entry(connection: &Extensions, action: &'static str, target: &str) -> Entry {
    let plain = || Some(connection.get::<TcpConnectInfo>()?.remote_addr()?.ip());
    let address = connection.get::<Arc<Peer>>().map(|peer| peer.address).or_else(plain);
    Entry { address: address.unwrap_or(IpAddr::V4(Ipv4Addr::UNSPECIFIED)), action, target: target.into() }
}

async fn sign_in(State(pages): State<Pages>, connection: Extensions, code: String) -> Reply {
    let entry = entry(&connection, "web sign-in", "");
    let sessions = &pages.sessions;
    let holder = sessions
        .redeem(&code, Instant::now())
        .ok_or_else(|| Status::unauthenticated("the link has been used, or has expired"));
    match holder.and_then(|holder| Ok((pages.recognise(&holder)?, holder))) {
        Ok((operator, holder)) => {
            pages.audit.note(&Call { operator, entry }, "").await;
            Ok(Json(json!({"pass": sessions.pass(&holder, wall_clock())})))
        }
        Err(status) => {
            pages.audit.note_refusal(Refused::Other(String::new()), entry, &status).await;
            Err(status.into())
        }
    }
}

async fn require_pass(State(pages): State<Pages>, mut request: Request, next: Next) -> Response {
    let entry = entry(request.extensions(), "web", request.uri().path());
    let pass =
        request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    let holder = pass.and_then(|pass| pages.sessions.verify(pass, wall_clock()));
    let name = holder.as_ref().map(|holder| holder.name.clone()).unwrap_or_default();
    let holder = holder.ok_or_else(|| Status::unauthenticated("the page is not signed in"));
    let (who, response) = match holder.and_then(|holder| Ok((pages.recognise(&holder)?, holder))) {
        Ok((operator, holder)) => {
            request.extensions_mut().insert(Call { operator, entry: entry.clone() });
            request.extensions_mut().insert(holder);
            (Refused::Operator(name), next.run(request).await)
        }
        Err(status) => (Refused::Other(name), Failure(status).into_response()),
    };
    let status = response.extensions().get::<Status>();
    if let Some(status) =
        status.filter(|status| matches!(status.code(), Code::PermissionDenied | Code::Unauthenticated)).cloned()
    {
        pages.audit.note_refusal(who, entry, &status).await;
    }
    response
}

fn ask<T>(call: &Call, message: T) -> tonic::Request<T> {
    let mut request = tonic::Request::new(message);
    request.extensions_mut().insert(call.clone());
    request
}

fn of_run(id: String) -> RunSelector {
    RunSelector { selector: Some(Selector::Run(id)) }
}

async fn session(
    State(pages): State<Pages>,
    Extension(call): Extension<Call>,
    Extension(holder): Extension<Holder>,
) -> Reply {
    let operator = team::show(&call.operator);
    let pass = pages.sessions.pass(&holder, wall_clock());
    Ok(Json(json!({"pass": pass, "name": operator.name, "select": operator.select})))
}

async fn stacks(State(pages): State<Pages>, Extension(call): Extension<Call>) -> Reply {
    let stacks = pages.operators.list_stacks(ask(&call, Nothing {})).await?.into_inner().stacks;
    let access = call.access();
    let count = move |scheduler: &stoker_scheduler::Scheduler| {
        let offline = access.nodes(scheduler.fleet()).filter(|node| node.offline_since.is_some()).count();
        json!({"all": access.nodes(scheduler.fleet()).count(), "offline": offline})
    };
    Ok(Json(json!({"stacks": views::stacks(stacks), "nodes": pages.engine.look(count).await?})))
}

async fn stack(
    State(pages): State<Pages>,
    Extension(call): Extension<Call>,
    Path(stack): Path<String>,
    Query(filter): Query<Filter>,
) -> Reply {
    let request = || ask(&call, StackRequest { stack: stack.clone() });
    let (members, history) =
        tokio::try_join!(pages.operators.stack_nodes(request()), pages.operators.history(request()))?;
    Ok(Json(views::stack(members.get_ref(), &history.get_ref().runs, &filter)))
}

/// What `params` and `outputs` print. The first is null for a viewer, and the second until a run has succeeded.
async fn values(State(pages): State<Pages>, Extension(call): Extension<Call>, Path(stack): Path<String>) -> Reply {
    let parse = |json: &str| serde_json::from_str::<Value>(json).unwrap_or_default();
    let outputs =
        match pages.operators.outputs(ask(&call, OutputsRequest { stack: stack.clone(), reveal: false })).await {
            Err(status) if status.code() == Code::FailedPrecondition => None,
            outputs => Some(parse(&outputs?.get_ref().json)),
        };
    let mut params = None;
    if call.operator.role >= Role::Planner {
        let given = pages.operators.given_params(ask(&call, StackRequest { stack })).await?.into_inner().params;
        params = Some(Value::from_iter(given.into_iter().map(|(name, json)| (name, parse(&json)))));
    }
    Ok(Json(json!({"params": params, "outputs": outputs})))
}

async fn revision_diff(
    State(pages): State<Pages>,
    Extension(call): Extension<Call>,
    Path((stack, old, new)): Path<(String, u32, u32)>,
) -> Reply {
    Ok(Json(views::diff(&pages.operators.planner.diff_revisions(&call, stack, old, new).await?)))
}

async fn drift_diff(
    State(pages): State<Pages>,
    Extension(call): Extension<Call>,
    Path((stack, node)): Path<(String, String)>,
) -> Reply {
    let node = node.parse().map_err(invalid)?;
    Ok(Json(views::diff(&pages.operators.planner.diff_drift(&call, stack, node).await?)))
}

async fn activity(
    State(pages): State<Pages>,
    Extension(call): Extension<Call>,
    Path(kind): Path<String>,
    Query(filter): Query<Filter>,
) -> Reply {
    let store = &pages.operators.following.store;
    let list = match kind.as_str() {
        "events" => activity::events(store, &call, &filter, false).await,
        "audit" => activity::events(store, &call, &filter, true).await,
        "commands" => activity::commands_and_jobs(store, &call, &filter).await,
        _ => return Err(Status::not_found("there is no such page").into()),
    };
    Ok(Json(list.map_err(internal)?))
}

async fn status(pages: &Pages, call: &Call, id: String) -> Result<RunStatus, Status> {
    pages.operators.watch(ask(call, of_run(id))).await?.into_inner().next().await.unwrap_or_else(|| Err(stopping()))
}

async fn run(
    State(pages): State<Pages>,
    Extension(call): Extension<Call>,
    Path(id): Path<String>,
    Query(filter): Query<Filter>,
) -> Reply {
    let run = status(&pages, &call, id.clone()).await?;
    let mut view = views::run(&run, &filter, wall_clock());
    let store = &pages.operators.following.store;
    view["is_pruned"] =
        (run.tasks.is_empty() && store.prunes_tasks_of(&id.parse().map_err(invalid)?).await.map_err(internal)?).into();
    Ok(Json(view))
}

async fn task(
    State(pages): State<Pages>,
    Extension(call): Extension<Call>,
    Path((id, step, node)): Path<(String, String, String)>,
) -> Reply {
    let run = status(&pages, &call, id).await?;
    let task = run.tasks.iter().find(|task| task.node == node && run.steps.get(task.step as usize) == Some(&step));
    let task = task.ok_or_else(|| Status::not_found("the run has no such task, or no longer keeps its tasks"))?;
    Ok(Json(json!({"run": shown::summary_json(&run.summary.clone().unwrap_or_default()), "task": views::task(task)})))
}

/// The last part that the page has of a log.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Received {
    attempt: u16,
    position: u64,
}

/// A line of JSON for each further part, until the run ends, and then `null`.
async fn log(
    State(pages): State<Pages>,
    Extension(call): Extension<Call>,
    Path((id, step, node)): Path<(String, String, String)>,
    Query(Received { attempt: latest, position }): Query<Received>,
) -> Result<Body, Failure> {
    let received = (1..=latest).map(|attempt| LogPart {
        step: step.clone(),
        node: node.clone(),
        attempt: attempt.into(),
        position,
        last: attempt < latest,
        data: Vec::new(),
    });
    let received = received.collect();
    let request = LogsRequest { of: Some(of_run(id)), step, node, follow: true, received };
    let parts = pages.operators.logs(ask(&call, request)).await?;
    let line = |LogPart { attempt, position, data, .. }| {
        format!("{}\n", json!({"attempt": attempt, "position": position, "data": BASE64_STANDARD.encode(data)}))
    };
    Ok(Body::from_stream(
        parts
            .into_inner()
            .map_ok(line)
            .chain(futures_util::stream::iter([Ok("null\n".into())]))
            .take_until(pages.engine.revocation(&call.operator)),
    ))
}

/// What each stack has on the nodes.
async fn places(pages: &Pages, call: &Call) -> Result<Vec<(String, StackNodeList)>, Status> {
    let mut places = Vec::new();
    for stack in pages.operators.list_stacks(ask(call, Nothing {})).await?.into_inner().stacks {
        let stack = stack.last_run.unwrap_or_default().stack;
        places
            .push((stack.clone(), pages.operators.stack_nodes(ask(call, StackRequest { stack })).await?.into_inner()));
    }
    Ok(places)
}

async fn nodes(State(pages): State<Pages>, Extension(call): Extension<Call>, Query(filter): Query<Filter>) -> Reply {
    let nodes = pages.operators.list_nodes(ask(&call, Nothing {})).await?.into_inner().nodes;
    Ok(Json(views::nodes(&nodes, &places(&pages, &call).await?, &filter)))
}

async fn node(State(pages): State<Pages>, Extension(call): Extension<Call>, Path(name): Path<String>) -> Reply {
    let nodes = pages.operators.list_nodes(ask(&call, Nothing {})).await?.into_inner().nodes;
    let node = nodes.iter().find(|node| node.name == name).ok_or_else(|| Status::not_found("there is no such node"))?;
    Ok(Json(views::node(node, &places(&pages, &call).await?)))
}
