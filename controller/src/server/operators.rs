//! The service that operators call.

use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine as _};
use prost::Message;
use stoker_proto::operator_server::Operator;
use stoker_proto::run_selector::Selector;
use stoker_proto::*;
use tonic::{Request, Response, Status, Streaming};

use super::following::{self, Stream};
use super::revisions::Submission;
use super::{Api, events, feeds, internal, invalid, plans, random, tls, wall_clock};
use crate::digest;
use crate::names::{self, RunId, StackName};
use crate::problem::suggestion;
use crate::scheduler::health::Health;
use crate::scheduler::records::{Subject, TokenRecord};
use crate::scheduler::{self, Now, Order, Refusal, Scheduler, Stack, status};
use crate::store::Upload;

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl Operator for Api {
    type WatchStream = Stream<RunStatus>;
    type LogsStream = Stream<LogPart>;
    type BackupStream = Stream<BackupPart>;
    type EventsStream = Stream<Event>;

    async fn create_token(&self, request: Request<CreateTokenRequest>) -> Reply<CreateTokenResponse> {
        let CreateTokenRequest { labels, uses, ttl_ms } = request.into_inner();
        labels.iter().try_for_each(|(key, value)| names::check_label(key, value)).map_err(invalid)?;
        let secret = random::<24>().map_err(internal)?.to_vec();
        let digest = digest::of(&secret);
        let token = self.engine.call(move |scheduler| {
            let expires_at = scheduler.now().wall.saturating_add_unsigned(ttl_ms);
            let token = TokenRecord { digest, labels, uses, used: 0, expires_at, revoked: false };
            scheduler.add_token(token.clone());
            token
        });
        let token = Some(show_token(&token.await?));
        let join = JoinToken { addresses: self.addresses.clone(), pin: self.authority.pin(), secret };
        Ok(Response::new(CreateTokenResponse {
            text: format!("{TOKEN_PREFIX}{}", BASE64_URL_SAFE_NO_PAD.encode(join.encode_to_vec())),
            token,
        }))
    }

    async fn list_packages(&self, _: Request<Nothing>) -> Reply<PackageList> {
        let packages = self.shelf.describe().await.map_err(internal)?;
        Ok(Response::new(PackageList {
            packages,
            addresses: self.addresses.clone(),
            authority: self.authority.pem.clone(),
        }))
    }

    async fn list_tokens(&self, _: Request<Nothing>) -> Reply<TokenList> {
        let mut tokens: Vec<_> =
            self.engine.look(|scheduler| scheduler.fleet().tokens().map(show_token).collect()).await?;
        tokens.sort_by_key(|token| token.expires_at);
        Ok(Response::new(TokenList { tokens }))
    }

    async fn revoke_token(&self, request: Request<RevokeTokenRequest>) -> Reply<Nothing> {
        let text = request.into_inner().token;
        let whole = text
            .strip_prefix(TOKEN_PREFIX)
            .and_then(|text| JoinToken::decode(BASE64_URL_SAFE_NO_PAD.decode(text).ok()?.as_slice()).ok());
        let id = whole.map_or(text, |token| digest::of(token.secret));
        self.engine.call(move |scheduler| scheduler.revoke_token(&id)).await??;
        Ok(Response::new(Nothing {}))
    }

    async fn list_nodes(&self, _: Request<Nothing>) -> Reply<NodeList> {
        let nodes = self.engine.look(|scheduler| {
            let mut nodes: Vec<_> = scheduler.fleet().nodes().collect();
            nodes.sort_by_key(|node| node.record.name.natural());
            nodes.into_iter().map(|node| show_node(node, scheduler.now())).collect()
        });
        Ok(Response::new(NodeList { nodes: nodes.await? }))
    }

    async fn remove_node(&self, request: Request<NodeRequest>) -> Reply<Nothing> {
        let (operator, node) = (tls::caller(&request)?.name, request.into_inner().node);
        self.engine.remove(node.parse().map_err(invalid)?, Scheduler::remove).await?;
        tracing::info!("{operator} has removed {node}");
        Ok(Response::new(Nothing {}))
    }

    async fn label_node(&self, request: Request<LabelRequest>) -> Reply<Consequences> {
        let LabelRequest { node, set, unset, dry_run } = request.into_inner();
        set.iter().try_for_each(|(key, value)| names::check_label(key, value)).map_err(invalid)?;
        let node = node.parse().map_err(invalid)?;
        Ok(Response::new(Consequences {
            lines: self.engine.call(move |scheduler| scheduler.label(&node, set, &unset, dry_run)).await??,
        }))
    }

    async fn replace_node(&self, request: Request<ReplaceRequest>) -> Reply<Consequences> {
        let ReplaceRequest { node, cancel } = request.into_inner();
        let (node, act) =
            (node.parse().map_err(invalid)?, if cancel { Scheduler::cancel_replacement } else { Scheduler::replace });
        Ok(Response::new(Consequences { lines: self.engine.call(move |scheduler| act(scheduler, &node)).await?? }))
    }

    async fn events(&self, request: Request<EventsRequest>) -> Reply<Self::EventsStream> {
        Ok(Response::new(following::stream(|out| self.clone().stream_events(request.into_inner(), out))))
    }

    async fn add_webhook(&self, request: Request<Webhook>) -> Reply<Webhook> {
        self.new_webhook(request.into_inner()).await.map(Response::new)
    }

    async fn list_webhooks(&self, _: Request<Nothing>) -> Reply<WebhookList> {
        let webhooks = self.engine.look(|scheduler| {
            scheduler.webhooks().map(|webhook| events::show_webhook(webhook, scheduler.last_event())).collect()
        });
        Ok(Response::new(WebhookList { webhooks: webhooks.await? }))
    }

    async fn remove_webhook(&self, request: Request<Webhook>) -> Reply<Nothing> {
        self.engine.call(|scheduler| scheduler.remove_webhook(&request.into_inner().name)).await??;
        Ok(Response::new(Nothing {}))
    }

    async fn add_feed(&self, request: Request<Feed>) -> Reply<Feed> {
        self.new_feed(request.into_inner()).await.map(Response::new)
    }

    async fn list_feeds(&self, _: Request<Nothing>) -> Reply<FeedList> {
        let feeds = self.engine.look(|scheduler| scheduler.feeds().map(|feed| feeds::show(feed, scheduler)).collect());
        Ok(Response::new(FeedList { feeds: feeds.await? }))
    }

    async fn show_feed(&self, request: Request<FeedRequest>) -> Reply<Feed> {
        self.feed_with_document(request.into_inner()).await.map(Response::new)
    }

    async fn refresh_feed(&self, request: Request<FeedRequest>) -> Reply<Feed> {
        self.refresh(request.into_inner().feed).await.map(Response::new)
    }

    async fn remove_feed(&self, request: Request<FeedRequest>) -> Reply<Nothing> {
        self.engine.call(|scheduler| scheduler.remove_feed(&request.into_inner().feed)).await??;
        Ok(Response::new(Nothing {}))
    }

    async fn translate_profile(&self, request: Request<TranslateRequest>) -> Reply<DiskProfile> {
        self.translate(request.into_inner()).await.map(Response::new)
    }

    async fn watch_profiles(&self, request: Request<WatchProfilesRequest>) -> Reply<ProfileNames> {
        Ok(Response::new(ProfileNames { profiles: self.await_profiles(request.into_inner()).await? }))
    }

    async fn renew(&self, request: Request<Nothing>) -> Reply<Renewal> {
        Ok(Response::new(Renewal { certificate: self.authority.renew(&tls::caller(&request)?).map_err(internal)? }))
    }

    async fn backup(&self, _: Request<Nothing>) -> Reply<Self::BackupStream> {
        Ok(Response::new(following::stream(|out| self.clone().send_backup(out))))
    }

    async fn missing_blobs(&self, request: Request<Digests>) -> Reply<Remainders> {
        let mut remainders = Remainders::default();
        for digest in request.into_inner().digests {
            let offset = self.store.blob_remainder(&digest, wall_clock()).await.map_err(internal)?;
            remainders.offsets.extend(offset.map(|offset| (digest, offset)));
        }
        Ok(Response::new(remainders))
    }

    async fn upload(&self, request: Request<Streaming<UploadPart>>) -> Reply<Nothing> {
        let (mut parts, mut upload) = (request.into_inner(), Upload::new(&self.store, wall_clock()));
        while let Some(UploadPart { part }) = parts.message().await? {
            match part.ok_or_else(|| invalid("a part is empty"))? {
                upload_part::Part::Begin(begin) => upload.begin(begin.blob.unwrap_or_default(), begin.offset).await,
                upload_part::Part::Data(data) => upload.append(&data).await,
            }
            .map_err(internal)?;
        }
        upload.finish().await.map_err(internal)?;
        Ok(Response::new(Nothing {}))
    }

    async fn deploy(&self, request: Request<DeployRequest>) -> Reply<Nothing> {
        let operator = tls::caller(&request)?.name;
        let Submission { order, name, revision, plan, roll_back } =
            self.submission(request.into_inner(), operator).await?;
        for digest in revision.blobs() {
            if !self.store.has_blob(digest).await.map_err(internal)? {
                return Err(Status::failed_precondition("the stack's source files have not all been uploaded"));
            }
        }
        self.start_once(order, move |scheduler, order| scheduler.deploy(order, name, revision, plan, roll_back)).await
    }

    async fn plan(&self, request: Request<DeployRequest>) -> Reply<PlanResponse> {
        let operator = tls::caller(&request)?.name;
        Ok(Response::new(self.preview(self.submission(request.into_inner(), operator).await?).await?))
    }

    async fn given_params(&self, request: Request<StackRequest>) -> Reply<Params> {
        let current = self.current_revision(&request.into_inner().stack.parse().map_err(invalid)?).await?;
        let public = current
            .iter()
            .flat_map(|current| current.revision.params.iter().filter(|(name, _)| !current.is_secret(name)));
        Ok(Response::new(Params { params: public.map(|(name, value)| (name.clone(), value.to_string())).collect() }))
    }

    async fn rollback(&self, request: Request<RollbackRequest>) -> Reply<Nothing> {
        let operator = tls::caller(&request)?.name;
        let RollbackRequest { run, stack, revision, timeout_ms, allow_removal } = request.into_inner();
        let chosen = self.about(stack, move |stack| {
            let name = stack.record.name.clone();
            let none =
                || format!("{name} has no earlier good revision; name one of those in `controller history {name}`");
            let revision = revision.or(stack.revision_before()).ok_or_else(|| Refusal::NotNow(none()))?;
            stack.keeps(revision).map(|()| (name, revision, stack.record.current))
        });
        let (name, revision, current) = chosen.await??;
        let plan = plans::of_revision(&name, revision, &self.store).await.map_err(internal)?;
        let what = if current == 0 { "after destroy".into() } else { format!("from revision {current}") };
        let order = Order {
            timeout: timeout_ms.map(Duration::from_millis),
            allow_removal,
            what,
            ..Order::new(run.parse().map_err(invalid)?, operator)
        };
        self.start_once(order, move |scheduler, order| scheduler.rollback(order, &name, revision, plan)).await
    }

    async fn destroy(&self, request: Request<DestroyRequest>) -> Reply<Nothing> {
        let operator = tls::caller(&request)?.name;
        let DestroyRequest { run, stack, timeout_ms } = request.into_inner();
        let name = self.about(stack, |stack| stack.record.name.clone()).await?;
        let order = Order {
            timeout: timeout_ms.map(Duration::from_millis),
            ..Order::new(run.parse().map_err(invalid)?, operator)
        };
        self.start_once(order, move |scheduler, order| scheduler.destroy(order, &name)).await
    }

    async fn exec(&self, request: Request<ExecRequest>) -> Reply<Nothing> {
        let operator = tls::caller(&request)?.name;
        let ExecRequest { run, select, arguments, timeout_ms, skip_offline } = request.into_inner();
        if arguments.is_empty() || timeout_ms == 0 {
            return Err(invalid("a command and a timeout above zero are needed"));
        }
        let subject = Subject::Command { select, arguments, timeout: Duration::from_millis(timeout_ms) };
        let plan = plans::of(&subject, &self.store).await.map_err(internal)?;
        let order = Order { skip_offline, ..Order::new(run.parse().map_err(invalid)?, operator) };
        self.start_once(order, move |scheduler, order| scheduler.exec(order, subject, plan)).await
    }

    async fn cancel(&self, request: Request<RunSelector>) -> Reply<RunSummary> {
        let operator = tls::caller(&request)?.name;
        let (id, _) = self.select(request.into_inner()).await?;
        let record = self.run_record(&id).await?;
        self.engine.call(move |scheduler| scheduler.cancel(&id, &operator)).await??;
        Ok(Response::new(self.masker().await?.summary(status::summary(&record))))
    }

    async fn list_stacks(&self, _: Request<Nothing>) -> Reply<StackList> {
        let counts = |stack: &Stack| {
            let failing =
                stack.conditions.values().filter(|condition| condition.health != Health::Healthy).count() as u32;
            let (drifted, behind) = (stack.drift.len() as u32, stack.record.behind.len() as u32);
            (
                stack.record.last_run.clone(),
                stack_list::Stack { last_run: None, drifted, behind, failing, paused: stack.is_paused() },
            )
        };
        let listed = self
            .engine
            .look(move |scheduler| scheduler.stacks().filter(|stack| !stack.is_gone()).map(counts).collect::<Vec<_>>())
            .await?;
        let (masker, mut stacks) = (self.masker().await?, Vec::new());
        for (id, stack) in listed {
            let run = self.run_record(&id).await?;
            let paused = stack.paused && run.ended_at.is_some();
            stacks.push(stack_list::Stack { last_run: Some(masker.summary(status::summary(&run))), paused, ..stack });
        }
        Ok(Response::new(StackList { stacks }))
    }

    async fn stack_nodes(&self, request: Request<StackRequest>) -> Reply<StackNodeList> {
        let stack = request.into_inner().stack;
        let (mut list, masker) =
            (self.engine.look(move |scheduler| scheduler.stack_nodes(&stack)).await??, self.masker().await?);
        list.nodes
            .iter_mut()
            .flat_map(|node| node.drift.iter_mut().chain([&mut node.trouble]))
            .for_each(|text| masker.mask(text));
        Ok(Response::new(list))
    }

    async fn history(&self, request: Request<StackRequest>) -> Reply<RunList> {
        let name = self.about(request.into_inner().stack, |stack| stack.record.name.clone()).await?;
        let (runs, masker) = (self.store.runs_of(&name).await.map_err(internal)?, self.masker().await?);
        Ok(Response::new(RunList { runs: runs.iter().map(|run| masker.summary(status::summary(run))).collect() }))
    }

    async fn watch(&self, request: Request<RunSelector>) -> Reply<Self::WatchStream> {
        let (id, _) = self.select(request.into_inner()).await?;
        Ok(Response::new(following::stream(|out| self.clone().watch_run(id, out))))
    }

    async fn logs(&self, request: Request<LogsRequest>) -> Reply<Self::LogsStream> {
        let mut request = request.into_inner();
        let (id, stack) = self.select(request.of.take().unwrap_or_default()).await?;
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
        Ok(Response::new(following::stream(|out| self.clone().stream_logs(id, stack, request, out))))
    }

    async fn outputs(&self, request: Request<OutputsRequest>) -> Reply<OutputsResponse> {
        let OutputsRequest { stack, reveal } = request.into_inner();
        let none = Status::failed_precondition(format!("{stack} has no outputs yet: none of its runs has succeeded"));
        let (outputs, masker) =
            (self.about(stack, |stack| stack.record.outputs.clone()).await?.ok_or(none)?, self.masker().await?);
        let shown = outputs
            .into_iter()
            .map(|output| (output.name.clone(), if reveal { output.value } else { masker.output(output) }));
        Ok(Response::new(OutputsResponse { json: shown.collect::<serde_json::Value>().to_string() }))
    }
}

impl Api {
    async fn about<T: Send + 'static>(
        &self,
        stack: String,
        look: impl FnOnce(&Stack) -> T + Clone + Send + 'static,
    ) -> Result<T, Status> {
        Ok(self.engine.look(move |scheduler| scheduler.stack(&stack).map(look)).await??)
    }

    /// The run that a selector means, and the stack if it named one.
    async fn select(&self, selector: RunSelector) -> Result<(RunId, Option<StackName>), Status> {
        match selector.selector.ok_or_else(|| invalid("name a stack or a run"))? {
            Selector::Run(id) => Ok((id.parse().map_err(invalid)?, None)),
            Selector::Stack(name) => {
                let as_run = name.parse().map(|id| (id, None));
                let as_stack = self.engine.look(move |scheduler| {
                    scheduler.stack(&name).map(|stack| (stack.record.last_run.clone(), Some(stack.record.name.clone())))
                });
                Ok(as_stack.await?.or_else(|unknown| as_run.map_err(|_| unknown))?)
            }
        }
    }

    /// Starts a run, unless an earlier copy of the same request did. It waits for an unasked run to give way.
    async fn start_once(
        &self,
        order: Order,
        start: impl FnOnce(&mut Scheduler, Order) -> Result<(), Refusal> + Clone + Send + 'static,
    ) -> Reply<Nothing> {
        let mut changes = self.engine.changes();
        loop {
            // Held from the look to the commit, so that two copies cannot both find no run.
            let starting = self.starting.lock().await;
            if self.store.run(&order.id).await.map_err(internal)?.is_some() {
                return Ok(Response::new(Nothing {}));
            }
            let (start, order) = (start.clone(), order.clone());
            match self.engine.call(|scheduler| start(scheduler, order)).await? {
                Err(Refusal::Soon(_)) => drop(starting),
                started => return started.map(|()| Response::new(Nothing {})).map_err(Into::into),
            }
            changes.changed().await.map_err(|_| Status::unavailable("the controller is stopping"))?;
        }
    }
}

fn show_token(token: &TokenRecord) -> Token {
    Token {
        id: token.id().into(),
        labels: token.labels.clone(),
        uses: token.uses,
        used: token.used,
        expires_at: token.expires_at,
        revoked: token.revoked,
    }
}

fn show_node(node: &scheduler::Node, now: Now) -> Node {
    let record = node.record.clone();
    let crate::plan::Facts {
        addresses,
        hostname,
        os,
        os_version,
        architecture,
        cpus,
        memory,
        boot_id,
        agent_version,
        package_manager,
        abilities,
    } = record.facts;
    let facts = Facts {
        address: record.address,
        machine: record.machine,
        addresses,
        hostname,
        os,
        os_version,
        architecture,
        cpus,
        memory,
        boot_id,
        agent_version,
        package_manager,
        abilities,
    };
    Node {
        name: record.name.to_string(),
        labels: record.labels,
        facts: Some(facts),
        online: node.offline_since.is_none(),
        copies: node.copies(now).into_iter().map(Into::into).collect(),
    }
}
