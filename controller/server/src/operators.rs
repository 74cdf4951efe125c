//! The service that operators call. The guard has held each call to its role, and here it is held to its access scope.

use futures_util::stream::{BoxStream, StreamExt};
use stoker_proto::operator_server::Operator;
use stoker_proto::*;
use stoker_scheduler::{Command, RunGoal};
use stoker_store::{Controller, Listed};
use tokio::sync::watch;
use tonic::{Request, Response, Status, Streaming};

use super::access::{Audit, Call, Relayed};
use super::authorities::Authorities;
use super::backup::Backups;
use super::cluster::Roster;
use super::engine::Engine;
use super::events::Events;
use super::feeds::Feeds;
use super::following::Following;
use super::package_repository::PackageRepository;
use super::planning::Planner;
use super::revisions::Revisions;
use super::rotation::Rotation;
use super::runs::Runs;
use super::sessions::Sessions;
use super::stacks::Stacks;
use super::status::{internal, invalid};
use super::streaming::{self, Stream};
use super::team::Team;
use super::tls;
use super::tokens::Tokens;
use super::transfers::Transfers;
use super::uploads::Blobs;
use super::webhooks::Webhooks;
use crate::{Arc, views};

type Reply<T> = Result<Response<T>, Status>;

fn open<T>(request: Request<T>) -> Result<(Call, T), Status> {
    Ok((Call::of(&request)?, request.into_inner()))
}

fn nothing((): ()) -> Response<Nothing> {
    Response::new(Nothing {})
}

/// For a change that has more to do after its commit. It goes on if the caller hangs up.
async fn to_the_end(change: impl Future<Output = Result<(), Status>> + Send + 'static) -> Reply<Nothing> {
    tokio::spawn(change).await.map_err(internal)?.map(nothing)
}

fn consequences(
    stoker_scheduler::Consequences { lines, needs_allow_removal, runs }: stoker_scheduler::Consequences,
) -> Response<Consequences> {
    Response::new(Consequences { lines, needs_allow_removal, runs: runs.iter().map(ToString::to_string).collect() })
}

/// It hands each call to the part that owns its subject.
#[derive(Clone)]
pub struct OperatorService {
    pub engine: Engine,
    pub audit: Audit,
    pub authorities: Authorities,
    pub roster: watch::Receiver<Roster>,
    pub packages: PackageRepository,
    pub tokens: Tokens,
    pub team: Team,
    pub rotation: Rotation,
    pub runs: Runs,
    pub revisions: Revisions,
    pub planner: Planner,
    pub blobs: Blobs,
    pub stacks: Stacks,
    pub following: Following,
    pub events: Events,
    pub webhooks: Webhooks,
    pub feeds: Feeds,
    pub backups: Backups,
    pub transfers: Transfers,
    pub sessions: Arc<Sessions>,
    /// Where this controller serves the web page.
    pub web_url: Option<String>,
}

#[tonic::async_trait]
impl Operator for OperatorService {
    type SignaturesStream = Stream<Signature>;
    type WatchStream = Stream<RunStatus>;
    type LogsStream = Stream<LogPart>;
    type BackupStream = Stream<BackupPart>;
    type EventsStream = Stream<Event>;
    type ReadFileStream = BoxStream<'static, Result<ReadFilePart, Status>>;
    type ServiceLogsStream = BoxStream<'static, Result<ServiceLogEntry, Status>>;

    async fn create_token(&self, request: Request<CreateTokenRequest>) -> Reply<CreateTokenResponse> {
        let (call, request) = open(request)?;
        self.tokens.create(&call, request).await.map(Response::new)
    }

    async fn list_controllers(&self, _: Request<Nothing>) -> Reply<ControllerList> {
        let show = |listed: Listed| {
            let Listed { controller: Controller { addresses, version, .. }, alive, is_leader } = listed;
            controller_list::Controller { addresses, version, alive, drives: is_leader }
        };
        Ok(Response::new(ControllerList {
            controllers: self.roster.borrow().controllers.iter().cloned().map(show).collect(),
        }))
    }

    async fn list_packages(&self, _: Request<Nothing>) -> Reply<PackageList> {
        let packages = self.packages.describe().await.map_err(internal)?;
        Ok(Response::new(PackageList {
            packages,
            addresses: self.roster.borrow().addresses_for(""),
            authority: self.authorities.trust().pem(),
        }))
    }

    async fn read_file(&self, request: Request<ReadFileRequest>) -> Reply<Self::ReadFileStream> {
        let (call, request) = open(request)?;
        self.transfers.read_file(&call, request).await.map(Response::new)
    }

    async fn write_file(&self, request: Request<Streaming<WriteFilePart>>) -> Reply<Nothing> {
        let (call, parts) = open(request)?;
        self.transfers.write_file(call, parts).await.map(nothing)
    }

    async fn service_logs(&self, request: Request<ServiceLogsRequest>) -> Reply<Self::ServiceLogsStream> {
        let (call, request) = open(request)?;
        Ok(Response::new(self.transfers.service_logs(&call, request).await?.map(Ok).boxed()))
    }

    async fn list_tokens(&self, _: Request<Nothing>) -> Reply<TokenList> {
        self.tokens.list().await.map(Response::new)
    }

    async fn revoke_token(&self, request: Request<RevokeTokenRequest>) -> Reply<Nothing> {
        let (call, request) = open(request)?;
        self.tokens.revoke(&call, &request.token).await.map(nothing)
    }

    async fn add_operator(&self, request: Request<AddOperatorRequest>) -> Reply<AddOperatorResponse> {
        let (call, request) = open(request)?;
        self.team.add(&call, request).await.map(Response::new)
    }

    async fn list_operators(&self, _: Request<Nothing>) -> Reply<OperatorList> {
        Ok(Response::new(self.team.list()))
    }

    async fn revoke_operator(&self, request: Request<OperatorRequest>) -> Reply<Nothing> {
        let (call, request) = open(request)?;
        self.team.revoke(&call, request.name).await.map(nothing)
    }

    async fn sign_in(&self, request: Request<Nothing>) -> Reply<SignInLink> {
        let relays = request.extensions().get::<Relayed>().and_then(|relayed| relayed.web_url.clone());
        let none = || {
            Status::failed_precondition(
                "the controller serves no web page; set `web` in /etc/stoker/controller.toml, or start it with `serve --web ADDR`",
            )
        };
        let page = relays.or(self.web_url.clone()).ok_or_else(none)?;
        let link = self.sessions.link(&page, &tls::caller(&request)?)?;
        self.audit.note(&Call::of(&request)?, "a sign-in link").await;
        Ok(Response::new(link))
    }

    async fn list_nodes(&self, request: Request<Nothing>) -> Reply<NodeList> {
        let access = Call::of(&request)?.access();
        let nodes = self.engine.look(move |scheduler| {
            let mut nodes: Vec<_> = access.nodes(scheduler.fleet()).collect();
            nodes.sort_by_key(|node| node.record.name.natural());
            nodes.into_iter().map(|node| views::node(node, scheduler)).collect()
        });
        Ok(Response::new(NodeList { nodes: nodes.await? }))
    }

    async fn remove_node(&self, request: Request<NodeRequest>) -> Reply<Nothing> {
        let (call, request) = open(request)?;
        let remove = Command::RemoveNode(request.node.parse().map_err(invalid)?);
        self.audit.change(&call, "", remove).await.map(drop).map(nothing)
    }

    async fn release_node(&self, request: Request<NodeRequest>) -> Reply<Nothing> {
        let (call, request) = open(request)?;
        let release = Command::ReleaseNode(request.node.parse().map_err(invalid)?);
        self.audit.change(&call, "", release).await.map(drop).map(nothing)
    }

    async fn label_node(&self, request: Request<LabelRequest>) -> Reply<Consequences> {
        let (call, request) = open(request)?;
        self.runs.label(&call, request).await.map(consequences)
    }

    async fn replace_node(&self, request: Request<ReplaceRequest>) -> Reply<Consequences> {
        let (call, request) = open(request)?;
        self.runs.replace(&call, request).await.map(consequences)
    }

    async fn drain_node(&self, request: Request<MaintenanceRequest>) -> Reply<Consequences> {
        let (call, request) = open(request)?;
        self.runs.maintain(&call, request, |node, request| Command::Drain { node, request }).await.map(consequences)
    }

    async fn resume_node(&self, request: Request<MaintenanceRequest>) -> Reply<Consequences> {
        let (call, request) = open(request)?;
        self.runs.maintain(&call, request, |node, request| Command::Resume { node, request }).await.map(consequences)
    }

    async fn events(&self, request: Request<EventsRequest>) -> Reply<Self::EventsStream> {
        let (call, request) = open(request)?;
        Ok(Response::new(streaming::stream(|out| self.events.clone().stream(call, request, out))))
    }

    async fn add_webhook(&self, request: Request<Webhook>) -> Reply<Webhook> {
        let (call, request) = open(request)?;
        self.webhooks.add(call, request).await.map(Response::new)
    }

    async fn list_webhooks(&self, _: Request<Nothing>) -> Reply<WebhookList> {
        self.webhooks.list().await.map(Response::new)
    }

    async fn remove_webhook(&self, request: Request<Webhook>) -> Reply<Nothing> {
        let (call, request) = open(request)?;
        self.webhooks.remove(&call, request.name).await.map(nothing)
    }

    async fn add_feed(&self, request: Request<Feed>) -> Reply<Feed> {
        let (call, request) = open(request)?;
        self.feeds.add(call, request).await.map(Response::new)
    }

    async fn list_feeds(&self, _: Request<Nothing>) -> Reply<FeedList> {
        self.feeds.list().await.map(Response::new)
    }

    async fn show_feed(&self, request: Request<FeedRequest>) -> Reply<Feed> {
        self.feeds.show_with_document(request.into_inner()).await.map(Response::new)
    }

    async fn refresh_feed(&self, request: Request<FeedRequest>) -> Reply<Feed> {
        let (call, request) = open(request)?;
        self.feeds.refresh(&call, request.feed).await.map(Response::new)
    }

    async fn share_feed(&self, request: Request<ShareFeedRequest>) -> Reply<Nothing> {
        let (call, request) = open(request)?;
        self.feeds.share(&call, request).await.map(nothing)
    }

    async fn remove_feed(&self, request: Request<FeedRequest>) -> Reply<Nothing> {
        let (call, request) = open(request)?;
        self.feeds.remove(&call, request.feed).await.map(nothing)
    }

    async fn translate_profile(&self, request: Request<TranslateRequest>) -> Reply<DiskProfile> {
        self.feeds.translate(request.into_inner()).await.map(Response::new)
    }

    async fn watch_profiles(&self, request: Request<WatchProfilesRequest>) -> Reply<ProfileNames> {
        Ok(Response::new(ProfileNames { profiles: self.feeds.await_profiles(request.into_inner()).await? }))
    }

    async fn renew(&self, request: Request<RenewRequest>) -> Reply<Renewal> {
        self.audit.note(&Call::of(&request)?, "").await;
        let caller = tls::caller(&request)?;
        let trust = self.authorities.trust();
        let certificate = match request.get_ref().takes_authority {
            true => trust.current.renew(&caller),
            false => trust.renew_without_moving(&caller),
        };
        Ok(Response::new(Renewal { certificate: certificate.map_err(internal)?, authority: trust.pem() }))
    }

    async fn show_authority(&self, _: Request<Nothing>) -> Reply<AuthorityStatus> {
        self.rotation.status().await.map(Response::new)
    }

    async fn rotate_authority(&self, request: Request<Nothing>) -> Reply<Nothing> {
        to_the_end(self.rotation.clone().rotate(Call::of(&request)?)).await
    }

    async fn retire_authority(&self, request: Request<RetireAuthorityRequest>) -> Reply<Nothing> {
        let (call, request) = open(request)?;
        to_the_end(self.rotation.clone().retire(call, request.force)).await
    }

    async fn backup(&self, request: Request<Nothing>) -> Reply<Self::BackupStream> {
        self.audit.note(&Call::of(&request)?, "").await;
        // Most rows are short, and many go in one write.
        Ok(Response::new(streaming::stream_ahead(128, |out| self.backups.clone().send(out))))
    }

    async fn missing_blobs(&self, request: Request<Digests>) -> Reply<Remainders> {
        let (call, request) = open(request)?;
        self.blobs.remainders(&call, request.digests).await.map(Response::new)
    }

    async fn signatures(&self, request: Request<SignaturesRequest>) -> Reply<Self::SignaturesStream> {
        let (call, request) = open(request)?;
        self.blobs.signatures(&call, request).await.map(Response::new)
    }

    async fn upload(&self, request: Request<Streaming<UploadPart>>) -> Reply<Nothing> {
        let (call, request) = open(request)?;
        self.blobs.receive(&call, request).await.map(nothing)
    }

    async fn deploy(&self, request: Request<DeployRequest>) -> Reply<Nothing> {
        let (call, request) = open(request)?;
        self.runs.deploy(&call, request, RunGoal::Deploy).await.map(nothing)
    }

    async fn run_job(&self, request: Request<DeployRequest>) -> Reply<Nothing> {
        let (call, request) = open(request)?;
        self.runs.deploy(&call, request, RunGoal::Job).await.map(nothing)
    }

    async fn promote(&self, request: Request<PromoteRequest>) -> Reply<Nothing> {
        let (call, request) = open(request)?;
        self.runs.promote(&call, request).await.map(nothing)
    }

    async fn scale(&self, request: Request<stoker_proto::ScaleRequest>) -> Reply<Nothing> {
        let (call, request) = open(request)?;
        self.runs.scale(&call, request).await.map(nothing)
    }

    async fn restart(&self, request: Request<RestartRequest>) -> Reply<Nothing> {
        let (call, request) = open(request)?;
        self.runs.restart(&call, request).await.map(nothing)
    }

    async fn plan(&self, request: Request<DeployRequest>) -> Reply<PlanResponse> {
        let (call, request) = open(request)?;
        self.planner.plan(&call, request).await.map(Response::new)
    }

    async fn given_params(&self, request: Request<StackRequest>) -> Reply<Params> {
        let (call, request) = open(request)?;
        self.revisions.given_params(&call, &request.stack.parse().map_err(invalid)?).await.map(Response::new)
    }

    async fn rollback(&self, request: Request<RollbackRequest>) -> Reply<Nothing> {
        let (call, request) = open(request)?;
        self.runs.rollback(&call, request).await.map(nothing)
    }

    async fn destroy(&self, request: Request<DestroyRequest>) -> Reply<Nothing> {
        let (call, request) = open(request)?;
        self.runs.destroy(&call, request).await.map(nothing)
    }

    async fn exec(&self, request: Request<ExecRequest>) -> Reply<Nothing> {
        let (call, request) = open(request)?;
        self.runs.exec(&call, request).await.map(nothing)
    }

    async fn cancel(&self, request: Request<RunSelector>) -> Reply<RunSummary> {
        let (call, request) = open(request)?;
        let (id, _) = self.following.select(&call, request).await?;
        let record = self.following.run_record(&id).await?;
        self.runs.cancel(&call, id).await?;
        Ok(Response::new(views::summary(&record)))
    }

    async fn list_stacks(&self, request: Request<Nothing>) -> Reply<StackList> {
        self.stacks.list(Call::of(&request)?.access()).await.map(Response::new)
    }

    async fn stack_nodes(&self, request: Request<StackRequest>) -> Reply<StackNodeList> {
        let (call, request) = open(request)?;
        self.stacks.nodes(call.access(), request.stack).await.map(Response::new)
    }

    async fn history(&self, request: Request<StackRequest>) -> Reply<RunList> {
        let (call, request) = open(request)?;
        self.stacks.history(call.access(), request.stack).await.map(Response::new)
    }

    async fn watch(&self, request: Request<RunSelector>) -> Reply<Self::WatchStream> {
        let (call, request) = open(request)?;
        let (id, _) = self.following.select(&call, request).await?;
        Ok(Response::new(streaming::stream(|out| self.following.clone().watch_run(id, call, out))))
    }

    async fn logs(&self, request: Request<LogsRequest>) -> Reply<Self::LogsStream> {
        let (call, request) = open(request)?;
        self.following.logs(&call, request).await.map(Response::new)
    }

    async fn outputs(&self, request: Request<OutputsRequest>) -> Reply<OutputsResponse> {
        let (call, request) = open(request)?;
        self.stacks.outputs(&call, request).await.map(Response::new)
    }
}
