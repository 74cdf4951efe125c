//! Who may make each call. A path that is not here is served to nobody.

use prost::Message;
use stoker_engine::team::Role::{self, Admin, Deployer, Planner, Viewer};
use stoker_model::names::show_labels;
use stoker_proto::run_selector::Selector;
use stoker_proto::*;

#[derive(Clone, Copy, PartialEq)]
pub enum Who {
    Anyone,
    /// The call is made only to be refused, and so to be in the audit.
    Nobody,
    Node,
    /// Another controller, for itself or for a browser.
    Controller,
    /// With this role, or a higher one.
    Operator(Role),
}

/// The audit has a call that asks for a change, whatever it is refused for.
#[derive(Clone, Copy, PartialEq)]
pub enum Effect {
    Reads,
    /// The change is short, and is held against the team as it is made. So one who revokes itself gets the answer.
    Changes,
    /// The call is cut, as one that reads is, if its operator is revoked meanwhile.
    ChangesUntilRevoked,
}

#[derive(Clone, Copy)]
pub struct Rule {
    pub who: Who,
    /// For the audit, in the command line's words.
    pub action: &'static str,
    pub effect: Effect,
    /// It is not for a confined operator.
    pub of_whole_fleet: bool,
    /// Says what an encoded request is about, and never a secret.
    pub target: Option<fn(&[u8]) -> String>,
}

fn reads(role: Role, action: &'static str) -> Rule {
    open_to(Who::Operator(role), action)
}

fn open_to(who: Who, action: &'static str) -> Rule {
    Rule { who, action, effect: Effect::Reads, of_whole_fleet: false, target: None }
}

fn changes(role: Role, action: &'static str) -> Rule {
    Rule { effect: Effect::Changes, ..reads(role, action) }
}

fn changes_until_revoked(role: Role, action: &'static str) -> Rule {
    Rule { effect: Effect::ChangesUntilRevoked, ..reads(role, action) }
}

macro_rules! on {
    ($rule:expr, |$request:ident: $type:ty| $target:expr) => {
        Rule { target: Some(|bytes| <$type>::decode(bytes).map(|$request| $target).unwrap_or_default()), ..$rule }
    };
}

pub fn of(path: &str) -> Option<Rule> {
    Some(match path.strip_prefix('/')?.split_once('/').unwrap_or((path, "")) {
        ("stoker.v1.Operator", method) => of_operator(method)?,
        ("stoker.v1.Agent", "Attach" | "Ping" | "Leave" | "ReplaceKey" | "Fetch" | "FetchSmall" | "FetchPackage") => {
            open_to(Who::Node, "agent")
        }
        ("stoker.v1.Enrolment", "Enrol") => on!(open_to(Who::Anyone, "join"), |request: EnrolRequest| request.name),
        ("relay", "refused") => open_to(Who::Nobody, "relay"),
        ("relay", _) => open_to(Who::Controller, "relay"),
        ("packages", _) => open_to(Who::Anyone, "download"),
        ("grpc.health.v1.Health", "Check" | "Watch") => reads(Viewer, "health"),
        (
            "grpc.reflection.v1.ServerReflection" | "grpc.reflection.v1alpha.ServerReflection",
            "ServerReflectionInfo",
        ) => reads(Viewer, "reflection"),
        ("/metrics", _) => Rule { of_whole_fleet: true, ..reads(Viewer, "metrics") },
        _ => return None,
    })
}

#[rustfmt::skip]
fn of_operator(method: &str) -> Option<Rule> {
    Some(match method {
        "ListNodes" => reads(Viewer, "nodes"),
        "ListStacks" => reads(Viewer, "status"),
        "ListControllers" => reads(Viewer, "controllers"),
        "ListPackages" => reads(Viewer, "packages"),
        "Events" => reads(Viewer, "events"),
        "StackNodes" => on!(reads(Viewer, "status"), |request: StackRequest| request.stack),
        "History" => on!(reads(Viewer, "history"), |request: StackRequest| request.stack),
        "Watch" => on!(reads(Viewer, "status"), |request: RunSelector| run(request)),
        "Logs" => on!(reads(Viewer, "logs"), |request: LogsRequest| run(request.of.unwrap_or_default())),
        // Its `reveal` takes a deployer.
        "Outputs" => on!(reads(Viewer, "outputs"), |request: OutputsRequest| request.stack),
        "Renew" => changes_until_revoked(Viewer, "renew"),
        "SignIn" => changes_until_revoked(Viewer, "web"),

        // Only a deployer's plan asks the nodes.
        "Plan" => on!(reads(Planner, "plan"), |request: DeployRequest| request.name),
        "GivenParams" => on!(reads(Planner, "params"), |request: StackRequest| request.stack),
        "MissingBlobs" => reads(Planner, "plan"),

        "Signatures" => on!(reads(Deployer, "deploy"), |request: SignaturesRequest| request.stack),
        "Upload" => reads(Deployer, "deploy"),
        "Deploy" => on!(changes(Deployer, "deploy"), |request: DeployRequest| request.name),
        "Rollback" => on!(changes(Deployer, "rollback"), |request: RollbackRequest| request.stack),
        "Promote" => on!(changes(Deployer, "promote"), |request: PromoteRequest| request.stack),
        "Scale" => on!(changes(Deployer, "scale"), |request: ScaleRequest| request.stack),
        "Restart" => on!(changes(Deployer, "restart"), |request: RestartRequest| request.stack),
        "RunJob" => on!(changes(Deployer, "run"), |request: DeployRequest| request.name),
        "DrainNode" => on!(changes(Deployer, "node drain"), |request: MaintenanceRequest| request.node),
        "ResumeNode" => on!(changes(Deployer, "node resume"), |request: MaintenanceRequest| request.node),
        "Destroy" => on!(changes(Deployer, "destroy"), |request: DestroyRequest| request.stack),
        "Cancel" => on!(changes(Deployer, "cancel"), |request: RunSelector| run(request)),
        "Exec" => on!(changes(Deployer, "exec"), |request: ExecRequest| nodes(&request)),
        "ReadFile" => on!(reads(Deployer, "cp"), |request: ReadFileRequest| format!("{}:{}", request.node, request.path)),
        "WriteFile" => changes_until_revoked(Deployer, "cp"),
        "ServiceLogs" => on!(reads(Deployer, "logs --service"), |request: ServiceLogsRequest| format!("{} {}", request.stack, request.service)),
        "ReplaceNode" => on!(changes(Deployer, "node replace"), |request: ReplaceRequest| request.node),

        "RemoveNode" => on!(changes(Admin, "node remove"), |request: NodeRequest| request.node),
        "ReleaseNode" => on!(changes(Admin, "node release"), |request: NodeRequest| request.node),
        "LabelNode" => on!(changes(Admin, "node label"), |request: LabelRequest| request.node),
        "CreateToken" => on!(changes(Admin, "token create"), |request: CreateTokenRequest| show_labels(&request.labels)),
        "ListTokens" => reads(Admin, "token list"),
        "RevokeToken" => on!(changes(Admin, "token revoke"), |request: RevokeTokenRequest| crate::token_id::of(&request.token).unwrap_or_default()),
        "AddOperator" => on!(changes(Admin, "operator add"), |request: AddOperatorRequest| request.name),
        "ListOperators" => reads(Admin, "operator list"),
        "RevokeOperator" => on!(changes(Admin, "operator revoke"), |request: OperatorRequest| request.name),
        "AddWebhook" => on!(changes(Admin, "webhook add"), |request: Webhook| request.name),
        "ListWebhooks" => reads(Admin, "webhook list"),
        "RemoveWebhook" => on!(changes(Admin, "webhook remove"), |request: Webhook| request.name),
        "AddFeed" => on!(changes(Admin, "feed add"), |request: Feed| request.name),
        "ListFeeds" => reads(Admin, "feed list"),
        "ShowFeed" => on!(reads(Admin, "feed show"), |request: FeedRequest| request.feed),
        "RefreshFeed" => on!(changes(Admin, "feed refresh"), |request: FeedRequest| request.feed),
        "ShareFeed" => on!(changes(Admin, "feed share"), |request: ShareFeedRequest| request.feed),
        "RemoveFeed" => on!(changes(Admin, "feed remove"), |request: FeedRequest| request.feed),
        "TranslateProfile" => on!(reads(Admin, "feed translate"), |request: TranslateRequest| request.feed),
        "WatchProfiles" => on!(reads(Admin, "feed watch"), |request: WatchProfilesRequest| request.feed),
        "ShowAuthority" => reads(Admin, "authority status"),
        "RotateAuthority" => changes(Admin, "authority rotate"),
        "RetireAuthority" => changes(Admin, "authority retire"),
        "Backup" => changes_until_revoked(Admin, "backup"),
        _ => return None,
    })
}

fn run(selector: RunSelector) -> String {
    selector.selector.map(|(Selector::Run(name) | Selector::Stack(name))| name).unwrap_or_default()
}

fn nodes(request: &ExecRequest) -> String {
    match request {
        ExecRequest { nodes, .. } if !nodes.is_empty() => nodes.join(","),
        ExecRequest { select, .. } if !select.is_empty() => show_labels(select),
        _ => "all".into(),
    }
}
