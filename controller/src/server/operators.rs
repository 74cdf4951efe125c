//! The service that operators call. The guard has held each call to its role, and here it is held to its reach.

use stoker_model::names::{self, RunId, StackName};
use stoker_model::problem::suggestion;
use stoker_plan::StackOutput;
use stoker_proto::operator_server::Operator;
use stoker_proto::run_selector::Selector;
use stoker_proto::*;
use stoker_redaction::{MASK, Masker};
use stoker_scheduler::health::Health;
use stoker_scheduler::team::Role;
use stoker_scheduler::{Scheduler, Stack};
use stoker_store::{Controller, Listed};
use tonic::{Request, Response, Status, Streaming};

use super::access::{Call, Relayed};
use super::following::{self, Stream};
use super::redaction::with_masker;
use super::{Api, events, feeds, internal, invalid, refused, tls, tokens};
use crate::server::views;

type Reply<T> = Result<Response<T>, Status>;

fn open<T>(request: Request<T>) -> Result<(Call, T), Status> {
    Ok((Call::of(&request)?, request.into_inner()))
}

fn nothing((): ()) -> Response<Nothing> {
    Response::new(Nothing {})
}

#[tonic::async_trait]
impl Operator for Api {
    type WatchStream = Stream<RunStatus>;
    type LogsStream = Stream<LogPart>;
    type BackupStream = Stream<BackupPart>;
    type EventsStream = Stream<Event>;

    async fn create_token(&self, request: Request<CreateTokenRequest>) -> Reply<CreateTokenResponse> {
        let (call, request) = open(request)?;
        self.new_token(call, request).await.map(Response::new)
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
            authority: self.authority.pem.clone(),
        }))
    }

    async fn list_tokens(&self, _: Request<Nothing>) -> Reply<TokenList> {
        let mut tokens: Vec<_> =
            self.engine.look(|scheduler| scheduler.fleet().tokens().map(tokens::show).collect()).await?;
        tokens.sort_by_key(|token| token.expires_at);
        Ok(Response::new(TokenList { tokens }))
    }

    async fn revoke_token(&self, request: Request<RevokeTokenRequest>) -> Reply<Nothing> {
        let (call, request) = open(request)?;
        let id = crate::server::token_id::of(&request.token)
            .ok_or_else(|| invalid("give a whole token, or the id that `controller token list` shows"))?;
        self.change(call, "", move |scheduler| scheduler.revoke_token(&id)).await.map(nothing)
    }

    async fn add_operator(&self, request: Request<AddOperatorRequest>) -> Reply<AddOperatorResponse> {
        let (call, request) = open(request)?;
        self.new_operator(call, request).await.map(Response::new)
    }

    async fn list_operators(&self, _: Request<Nothing>) -> Reply<OperatorList> {
        Ok(Response::new(self.operators()))
    }

    async fn revoke_operator(&self, request: Request<OperatorRequest>) -> Reply<Nothing> {
        let (call, request) = open(request)?;
        self.revoke(call, request.name).await.map(nothing)
    }

    async fn sign_in(&self, request: Request<Nothing>) -> Reply<SignInLink> {
        let relays = request.extensions().get::<Relayed>().and_then(|relayed| relayed.web_url.clone());
        let none =
            || Status::failed_precondition("the controller serves no web page; start it with `serve --web ADDR`");
        self.sign_in_link(
            relays.or(self.web_url.clone()).ok_or_else(none)?,
            Call::of(&request)?,
            &tls::caller(&request)?,
        )
        .await
        .map(Response::new)
    }

    async fn list_nodes(&self, request: Request<Nothing>) -> Reply<NodeList> {
        let access = Call::of(&request)?.access();
        let nodes = self.engine.look(move |scheduler| {
            let mut nodes: Vec<_> = scheduler.nodes_in(&access).collect();
            nodes.sort_by_key(|node| node.record.name.natural());
            nodes.into_iter().map(|node| views::node(node, scheduler.now())).collect()
        });
        Ok(Response::new(NodeList { nodes: nodes.await? }))
    }

    async fn remove_node(&self, request: Request<NodeRequest>) -> Reply<Nothing> {
        let (call, request) = open(request)?;
        let remove =
            move |scheduler: &mut Scheduler, node: &_| call.make(scheduler, "", |scheduler| scheduler.remove(node));
        self.engine.remove(request.node.parse().map_err(invalid)?, remove).await.map(nothing)
    }

    async fn label_node(&self, request: Request<LabelRequest>) -> Reply<Consequences> {
        let (call, request) = open(request)?;
        self.relabel(call, request).await.map(Response::new)
    }

    async fn replace_node(&self, request: Request<ReplaceRequest>) -> Reply<Consequences> {
        let (call, ReplaceRequest { node, cancel }) = open(request)?;
        let node: names::NodeName = node.parse().map_err(invalid)?;
        let access = call.access();
        let act = if cancel { Scheduler::cancel_replacement } else { Scheduler::replace };
        let replace =
            move |scheduler: &mut Scheduler| scheduler.may_replace(&access, &node).and_then(|()| act(scheduler, &node));
        Ok(Response::new(Consequences {
            lines: self.change(call, if cancel { "taken back" } else { "" }, replace).await?,
            needs_allow_removal: false,
        }))
    }

    async fn events(&self, request: Request<EventsRequest>) -> Reply<Self::EventsStream> {
        let (call, request) = open(request)?;
        Ok(Response::new(following::stream(|out| self.clone().stream_events(call, request, out))))
    }

    async fn add_webhook(&self, request: Request<Webhook>) -> Reply<Webhook> {
        let (call, request) = open(request)?;
        self.new_webhook(call, request).await.map(Response::new)
    }

    async fn list_webhooks(&self, _: Request<Nothing>) -> Reply<WebhookList> {
        let webhooks = self.engine.look(|scheduler| {
            scheduler.webhooks().map(|webhook| events::show_webhook(webhook, scheduler.last_event())).collect()
        });
        Ok(Response::new(WebhookList { webhooks: webhooks.await? }))
    }

    async fn remove_webhook(&self, request: Request<Webhook>) -> Reply<Nothing> {
        let (call, request) = open(request)?;
        self.change(call, "", move |scheduler| scheduler.remove_webhook(&request.name)).await.map(nothing)
    }

    async fn add_feed(&self, request: Request<Feed>) -> Reply<Feed> {
        let (call, request) = open(request)?;
        self.new_feed(call, request).await.map(Response::new)
    }

    async fn list_feeds(&self, _: Request<Nothing>) -> Reply<FeedList> {
        let feeds = self.engine.look(|scheduler| scheduler.feeds().map(|feed| feeds::show(feed, scheduler)).collect());
        Ok(Response::new(FeedList { feeds: feeds.await? }))
    }

    async fn show_feed(&self, request: Request<FeedRequest>) -> Reply<Feed> {
        self.feed_with_document(request.into_inner()).await.map(Response::new)
    }

    async fn refresh_feed(&self, request: Request<FeedRequest>) -> Reply<Feed> {
        let (call, request) = open(request)?;
        let name = request.feed.clone();
        self.change(call, "", move |scheduler| scheduler.feed(&name).map(drop)).await?;
        self.refresh(request.feed).await.map(Response::new)
    }

    async fn share_feed(&self, request: Request<ShareFeedRequest>) -> Reply<Nothing> {
        let (call, ShareFeedRequest { feed, share }) = open(request)?;
        let share = feeds::read_share(share)?;
        let detail =
            share.as_ref().map_or("with nobody".into(), |labels| format!("with {{{}}}", names::show_labels(labels)));
        self.change(call, detail, move |scheduler| scheduler.share_feed(&feed, share)).await.map(nothing)
    }

    async fn remove_feed(&self, request: Request<FeedRequest>) -> Reply<Nothing> {
        let (call, request) = open(request)?;
        self.change(call, "", move |scheduler| scheduler.remove_feed(&request.feed)).await.map(nothing)
    }

    async fn translate_profile(&self, request: Request<TranslateRequest>) -> Reply<DiskProfile> {
        self.translate(request.into_inner()).await.map(Response::new)
    }

    async fn watch_profiles(&self, request: Request<WatchProfilesRequest>) -> Reply<ProfileNames> {
        Ok(Response::new(ProfileNames { profiles: self.await_profiles(request.into_inner()).await? }))
    }

    async fn renew(&self, request: Request<Nothing>) -> Reply<Renewal> {
        self.note(Call::of(&request)?, "").await;
        Ok(Response::new(Renewal { certificate: self.authority.renew(&tls::caller(&request)?).map_err(internal)? }))
    }

    async fn backup(&self, request: Request<Nothing>) -> Reply<Self::BackupStream> {
        self.note(Call::of(&request)?, "").await;
        Ok(Response::new(following::stream(|out| self.clone().send_backup(out))))
    }

    async fn missing_blobs(&self, request: Request<Digests>) -> Reply<Remainders> {
        let (call, request) = open(request)?;
        self.remainders(&call, request.digests).await.map(Response::new)
    }

    async fn upload(&self, request: Request<Streaming<UploadPart>>) -> Reply<Nothing> {
        let (call, parts) = open(request)?;
        self.receive_upload(&call, parts).await.map(nothing)
    }

    async fn deploy(&self, request: Request<DeployRequest>) -> Reply<Nothing> {
        let (call, request) = open(request)?;
        self.start_deploy(call, request).await.map(nothing)
    }

    async fn plan(&self, request: Request<DeployRequest>) -> Reply<PlanResponse> {
        let (call, request) = open(request)?;
        Ok(Response::new(self.preview(&call, self.submission(&call, request).await?).await?))
    }

    async fn given_params(&self, request: Request<StackRequest>) -> Reply<Params> {
        let (call, request) = open(request)?;
        let current = self.current_revision(&call, &request.stack.parse().map_err(invalid)?).await?;
        let public = current
            .iter()
            .flat_map(|current| current.revision.params.iter().filter(|(name, _)| !current.is_secret(name)));
        Ok(Response::new(Params { params: public.map(|(name, value)| (name.clone(), value.to_string())).collect() }))
    }

    async fn rollback(&self, request: Request<RollbackRequest>) -> Reply<Nothing> {
        let (call, request) = open(request)?;
        self.start_rollback(call, request).await.map(nothing)
    }

    async fn destroy(&self, request: Request<DestroyRequest>) -> Reply<Nothing> {
        let (call, request) = open(request)?;
        self.start_destroy(call, request).await.map(nothing)
    }

    async fn exec(&self, request: Request<ExecRequest>) -> Reply<Nothing> {
        let (call, request) = open(request)?;
        self.start_exec(call, request).await.map(nothing)
    }

    async fn cancel(&self, request: Request<RunSelector>) -> Reply<RunSummary> {
        let (call, request) = open(request)?;
        let (id, _) = self.select(&call, request).await?;
        let record = self.run_record(&id).await?;
        let access = call.access();
        let operator = call.operator.name.clone();
        let stack = record.subject.stack().cloned();
        let detail = format!("the run {id}");
        let cancel = move |scheduler: &mut Scheduler| {
            stack.iter().try_for_each(|stack| scheduler.may_change(&access, stack))?;
            scheduler.cancel(&id, &operator)
        };
        self.change(call, detail, cancel).await?;
        Ok(Response::new(views::summary(&record)))
    }

    async fn list_stacks(&self, request: Request<Nothing>) -> Reply<StackList> {
        let access = Call::of(&request)?.access();
        let counts = |stack: &Stack| {
            let failing =
                stack.conditions.values().filter(|condition| condition.health != Health::Healthy).count() as u32;
            let drifted = stack.drift.len() as u32;
            let behind = stack.record.behind.len() as u32;
            (
                stack.record.last_run.clone(),
                stack_list::Stack {
                    last_run: None,
                    drifted,
                    behind,
                    failing,
                    paused: stack.is_paused(),
                    members: stack.conditions.len() as u32,
                },
            )
        };
        let listed = self
            .engine
            .look(move |scheduler| {
                scheduler
                    .stacks()
                    .filter(|stack| !stack.is_gone() && access.covers(&stack.record.scope))
                    .map(counts)
                    .collect::<Vec<_>>()
            })
            .await?;
        let mut stacks = Vec::new();
        for (id, stack) in listed {
            let run = self.run_record(&id).await?;
            let paused = stack.paused && run.ended_at.is_some();
            stacks.push(stack_list::Stack { last_run: Some(views::summary(&run)), paused, ..stack });
        }
        Ok(Response::new(StackList { stacks }))
    }

    async fn stack_nodes(&self, request: Request<StackRequest>) -> Reply<StackNodeList> {
        let (call, request) = open(request)?;
        let access = call.access();
        let mut list = self
            .engine
            .look(move |scheduler| {
                scheduler.stack_in(&access, &request.stack).map(|stack| views::stack_nodes(stack, scheduler))
            })
            .await?
            .map_err(refused)?;
        let reached = self.reached(&call.access()).await?;
        list.nodes.retain(|node| reached(&node.name));
        Ok(Response::new(list))
    }

    async fn history(&self, request: Request<StackRequest>) -> Reply<RunList> {
        let (call, request) = open(request)?;
        let name = self.about(&call, request.stack, |stack| stack.record.name.clone()).await?;
        let access = call.access();
        let runs = self.store.runs_of(&name).await.map_err(internal)?;
        let seen = runs.iter().filter(|run| access.covers(&run.scope));
        Ok(Response::new(RunList { runs: seen.map(views::summary).collect() }))
    }

    async fn watch(&self, request: Request<RunSelector>) -> Reply<Self::WatchStream> {
        let (call, request) = open(request)?;
        let (id, _) = self.select(&call, request).await?;
        Ok(Response::new(following::stream(|out| self.clone().watch_run(id, call.access(), out))))
    }

    async fn logs(&self, request: Request<LogsRequest>) -> Reply<Self::LogsStream> {
        let (call, mut request) = open(request)?;
        let (id, stack) = self.select(&call, request.of.take().unwrap_or_default()).await?;
        if !request.step.is_empty() {
            let mut steps = self.run_record(&id).await?.steps;
            if let Some(stack) = stack.as_ref().filter(|_| !steps.contains(&request.step)) {
                steps.extend(
                    self.store
                        .latest_attempts(stack)
                        .await
                        .map_err(internal)?
                        .into_iter()
                        .map(|attempt| attempt.step_name),
                );
            }
            if !steps.contains(&request.step) {
                let known: std::collections::BTreeSet<_> = steps.iter().collect();
                return Err(Status::not_found(format!(
                    "there is no step {}{}",
                    request.step,
                    suggestion(&request.step, known)
                )));
            }
        }
        let node = request.node.clone();
        if !node.is_empty() && self.engine.look(move |scheduler| scheduler.fleet().node(&node).is_none()).await? {
            return Err(Status::not_found(format!("there is no node {}; `controller nodes` lists them", request.node)));
        }
        Ok(Response::new(following::stream(|out| self.clone().stream_logs(id, stack, call.access(), request, out))))
    }

    async fn outputs(&self, request: Request<OutputsRequest>) -> Reply<OutputsResponse> {
        let (call, OutputsRequest { stack, reveal }) = open(request)?;
        if reveal {
            call.require(Role::Deployer, "outputs --reveal")?;
            let access = call.access();
            let stack = stack.clone();
            self.engine.look(move |scheduler| scheduler.may_change(&access, &stack)).await?.map_err(refused)?;
        }
        let none = Status::failed_precondition(format!("{stack} has no outputs yet: none of its runs has succeeded"));
        let access = call.access();
        let look = move |scheduler: &Scheduler| {
            let outputs = scheduler.stack_in(&access, &stack).map_err(refused)?.record.outputs.clone();
            Ok::<_, Status>((outputs, scheduler.secrets_of_stack(&stack)))
        };
        let (outputs, secrets) = self.engine.look(look).await??;
        let outputs = outputs.ok_or(none)?;
        if reveal {
            self.note(call, "with their secrets").await;
        }
        let show = move |masker: Masker| {
            let value = |output: StackOutput| match output {
                _ if reveal => output.value,
                StackOutput { secret: true, .. } => MASK.into(),
                StackOutput { from_scripts: true, .. } => masker.json(output.value),
                _ => output.value,
            };
            outputs.into_iter().map(|output| (output.name.clone(), value(output))).collect::<serde_json::Value>()
        };
        Ok(Response::new(OutputsResponse { json: with_masker(secrets, show).await?.to_string() }))
    }
}

impl Api {
    pub(super) async fn about<T: Send + 'static>(
        &self,
        call: &Call,
        stack: String,
        look: impl FnOnce(&Stack) -> T + Clone + Send + 'static,
    ) -> Result<T, Status> {
        let access = call.access();
        self.engine.look(move |scheduler| scheduler.stack_in(&access, &stack).map(look)).await?.map_err(refused)
    }

    /// The run that a selector means, and the stack if it named one.
    async fn select(&self, call: &Call, selector: RunSelector) -> Result<(RunId, Option<StackName>), Status> {
        let (id, stack) = match selector.selector.ok_or_else(|| invalid("name a stack or a run"))? {
            Selector::Run(id) => (id.parse().map_err(invalid)?, None),
            Selector::Stack(name) => {
                let as_run = name.parse().map(|id| (id, None));
                let as_stack =
                    self.about(call, name, |stack| (stack.record.last_run.clone(), Some(stack.record.name.clone())));
                as_stack.await.or_else(|unknown| as_run.map_err(|_| unknown))?
            }
        };
        // The record of a large run takes time to read.
        if !call.access().is_whole() {
            call.access().sees_run(&self.run_record(&id).await?).map_err(refused)?;
        }
        Ok((id, stack))
    }
}
