//! The operator's commands that start runs, or that lead to them. Each is rehearsed outside the engine's loop.

use stoker_model::names::{NodeName, RunId, show_labels, some_of};
use stoker_proto::{
    DeployRequest, DestroyRequest, ExecRequest, LabelRequest, MaintenanceRequest, PromoteRequest, ReplaceRequest,
    RestartRequest, RollbackRequest, ScaleRequest,
};
use stoker_scheduler::records::CommandLine;
use stoker_scheduler::{Command, Consequences, Deployment, Refusal, Rehearsals, Relabelling, RunGoal, RunRequest};
use stoker_store::Store;
use tonic::Status;

use super::access::{Audit, Call};
use super::engine::Engine;
use super::plans;
use super::renderer::Renderer;
use super::revisions::{Revisions, Submission, node_filter};
use super::status::{check_labels, internal, invalid, refused, stopping};
use super::uploads::Blobs;
use crate::{Arc, Duration};

#[derive(Clone)]
pub struct Runs {
    pub engine: Engine,
    pub store: Store,
    pub renderer: Renderer,
    pub audit: Audit,
    pub revisions: Revisions,
    pub blobs: Blobs,
    /// Held while a run is being started.
    pub starting: Arc<tokio::sync::Mutex<()>>,
}

impl Runs {
    /// `goal` says whether the files are a stack or a job.
    pub async fn deploy(
        &self,
        call: &Call,
        request: DeployRequest,
        goal: fn(Box<Deployment>) -> RunGoal,
    ) -> Result<(), Status> {
        let submission = self.revisions.submission(call, request).await?;
        self.submit(call, submission, goal).await
    }

    pub async fn scale(&self, call: &Call, request: ScaleRequest) -> Result<(), Status> {
        // An earlier copy of the request has changed the group's size already.
        if self.has_started(&request.run).await? {
            return Ok(());
        }
        let submission = self.revisions.scaled(call, request).await?;
        self.submit(call, submission, RunGoal::Deploy).await
    }

    async fn submit(
        &self,
        call: &Call,
        submission: Submission,
        goal: fn(Box<Deployment>) -> RunGoal,
    ) -> Result<(), Status> {
        let Submission { run_request, name, revision, plan, roll_back, first_generated } = submission;
        if self.blobs.usable(call, &revision).await?.len() < revision.blobs().len() {
            return Err(Status::failed_precondition("the stack's source files have not all been uploaded"));
        }
        let params = serde_json::Value::from(revision.params.clone()).to_string();
        let digest = stoker_proto::fingerprint::of_revision(&revision.bundle, &params);
        let deployment =
            Deployment { stack: name, revision: Arc::new(revision), digest, plan, roll_back, first_generated };
        self.start_once(call, "", run_request, goal(Box::new(deployment))).await
    }

    pub async fn rollback(&self, call: &Call, request: RollbackRequest) -> Result<(), Status> {
        let RollbackRequest { run, stack, revision, timeout_ms, allow_removal } = request;
        // The stack has another revision to go back to if an earlier copy of the request has started the run.
        if self.has_started(&run).await? {
            return Ok(());
        }
        let chosen = self.engine.look_at_stack(call.access(), stack, move |stack| {
            let name = stack.record.name.clone();
            let revision = revision.map_or_else(|| stack.revision_to_roll_back_to(), Ok)?;
            stack.keeps(revision).map(|()| (name, revision, stack.latest_revision()))
        });
        let (name, revision, current) = chosen.await?.map_err(refused)?;
        let renderer = self.renderer.for_operator(&call.operator.name);
        let plan =
            plans::of_revision(&name, revision, &self.store, &renderer).await.map_err(internal)?.map_err(invalid)?;
        let what = if current == 0 { "after destroy".into() } else { format!("from revision {current}") };
        let run_request = RunRequest {
            timeout: timeout_ms.map(Duration::from_millis),
            allow_removal,
            what,
            ..call.run_request(&run)?
        };
        self.start_once(call, "", run_request, RunGoal::Rollback { stack: name, revision, plan: Box::new(plan) }).await
    }

    pub async fn promote(&self, call: &Call, request: PromoteRequest) -> Result<(), Status> {
        let PromoteRequest { run, stack, revision, timeout_ms, skip_offline, allow_removal, limit } = request;
        let timeout = timeout_ms.map(Duration::from_millis);
        let limit = node_filter(limit)?;
        let run_request = RunRequest { timeout, skip_offline, allow_removal, limit, ..call.run_request(&run)? };
        // Nothing awaits promotion any more if an earlier copy of the request has started the run.
        if self.has_started(&run).await? {
            return Ok(());
        }
        let chosen = self.engine.look_at_stack(call.access(), stack, move |stack| {
            stack.candidate(revision).map(|candidate| (stack.record.name.clone(), candidate.run.subject.revision()))
        });
        let (name, revision) = chosen.await?.map_err(refused)?;
        let renderer = self.renderer.for_operator(&call.operator.name);
        let plan =
            plans::of_revision(&name, revision, &self.store, &renderer).await.map_err(internal)?.map_err(invalid)?;
        self.start_once(call, "", run_request, RunGoal::Promote { stack: name, revision, plan: Box::new(plan) }).await
    }

    pub async fn restart(&self, call: &Call, request: RestartRequest) -> Result<(), Status> {
        let RestartRequest { run, stack, steps, nodes, timeout_ms, skip_offline } = request;
        let name = self.engine.look_at_stack(call.access(), stack, |stack| stack.record.name.clone()).await?;
        let limit = node_filter(nodes)?;
        let mut what = if steps.is_empty() { "all services".into() } else { some_of(steps.iter().map(String::as_str)) };
        if !limit.names.is_empty() {
            what += &format!(" on {}", some_of(limit.names.iter().map(|node| &**node)));
        }
        let timeout = timeout_ms.map(Duration::from_millis);
        let run_request = RunRequest { timeout, skip_offline, limit, what, ..call.run_request(&run)? };
        self.start_once(call, "", run_request, RunGoal::Restart { stack: name, steps }).await
    }

    /// Drains or resumes a node, as `command` says. It waits for automatic runs to give way.
    pub async fn maintain(
        &self,
        call: &Call,
        MaintenanceRequest { run, node, timeout_ms }: MaintenanceRequest,
        command: fn(NodeName, Box<RunRequest>) -> Command,
    ) -> Result<Consequences, Status> {
        let node: NodeName = node.parse().map_err(invalid)?;
        let request = RunRequest { timeout: timeout_ms.map(Duration::from_millis), ..call.run_request(&run)? };
        let mut changes = self.engine.changes();
        loop {
            match self.engine.attempt(call.audited("", command(node.clone(), Box::new(request.clone())))).await? {
                Err(Refusal::Soon(_)) => changes.changed().await.map_err(|_| stopping())?,
                decided => return decided.map_err(refused),
            }
        }
    }

    pub async fn destroy(&self, call: &Call, request: DestroyRequest) -> Result<(), Status> {
        let name = self.engine.look_at_stack(call.access(), request.stack, |stack| stack.record.name.clone()).await?;
        let run_request =
            RunRequest { timeout: request.timeout_ms.map(Duration::from_millis), ..call.run_request(&request.run)? };
        self.start_once(call, "", run_request, RunGoal::Destroy(name)).await
    }

    pub async fn exec(&self, call: &Call, request: ExecRequest) -> Result<(), Status> {
        let ExecRequest { run, select, arguments, timeout_ms, skip_offline, nodes, batch } = request;
        let program = arguments.first().ok_or_else(|| invalid("a command is needed"))?;
        if timeout_ms == 0 {
            return Err(invalid("the timeout must be above zero"));
        }
        if batch == Some(0) {
            return Err(invalid("the batch must be above zero"));
        }
        if !nodes.is_empty() && !select.is_empty() {
            return Err(invalid("name nodes or labels, and not both"));
        }
        let limit = node_filter(Some(stoker_proto::NodeFilter { names: nodes, labels: Default::default() }))?;
        // Its arguments may hold a password.
        let what = program.split([' ', '=']).next().unwrap_or_default().to_owned();
        let more = format!(", of {what}");
        let run_request = RunRequest { skip_offline, limit, what, ..call.run_request(&run)? };
        let select = call.access().narrow(select).map_err(refused)?;
        let timeout = Duration::from_millis(timeout_ms);
        self.start_once(call, &more, run_request, RunGoal::Exec(CommandLine { select, arguments, timeout, batch }))
            .await
    }

    pub async fn cancel(&self, call: &Call, run: RunId) -> Result<(), Status> {
        let detail = format!("the run {run}");
        let cancel = Command::Cancel { run, operator: call.operator.name.clone(), access: call.access() };
        self.audit.change(call, &detail, cancel).await.map(drop)
    }

    pub async fn label(&self, call: &Call, request: LabelRequest) -> Result<Consequences, Status> {
        let LabelRequest { node, set, unset, dry_run, allow_removal, force } = request;
        check_labels(&set)?;
        let detail = show_labels(&set) + &String::from_iter(unset.iter().map(|key| format!(" without {key}")));
        let node: NodeName = node.parse().map_err(invalid)?;
        let attempt = |rehearsals| {
            let change = Relabelling {
                node: node.clone(),
                set: set.clone(),
                unset: unset.clone(),
                allow_removal,
                force,
                rehearsals,
            };
            self.engine.attempt(match dry_run {
                true => Command::PreviewLabels(change).into(),
                false => call.audited(detail.trim(), Command::Label(change)),
            })
        };
        let stacks = self.engine.look(|scheduler| scheduler.stacks().count()).await?;
        self.renderer.for_operator(&call.operator.name).with_rehearsals(stacks, attempt).await
    }

    pub async fn replace(
        &self,
        call: &Call,
        ReplaceRequest { node, cancel }: ReplaceRequest,
    ) -> Result<Consequences, Status> {
        let node = node.parse().map_err(invalid)?;
        let access = call.access();
        match cancel {
            true => self.audit.change(call, "taken back", Command::CancelReplacement { node, access }).await,
            false => self.audit.change(call, "", Command::Replace { node, access }).await,
        }
    }

    async fn has_started(&self, run: &str) -> Result<bool, Status> {
        Ok(self.store.run(&run.parse().map_err(invalid)?).await.map_err(internal)?.is_some())
    }

    /// Starts a run, unless an earlier copy of the same request did. It waits for an automatic run to give way. The
    /// audit gets the run's id, and `more`.
    async fn start_once(&self, call: &Call, more: &str, request: RunRequest, goal: RunGoal) -> Result<(), Status> {
        let detail = &format!("the run {}{more}", request.id);
        let request = &request;
        let goal = &goal;
        let attempt = move |rehearsals: Rehearsals| async move {
            let mut changes = self.engine.changes();
            loop {
                // Held from the look to the commit, so that two copies cannot both find no run.
                let starting = self.starting.lock().await;
                if self.has_started(&request.id.to_string()).await? {
                    return Ok(Ok(()));
                }
                let request = Box::new(RunRequest { rehearsals: rehearsals.clone(), ..request.clone() });
                match self.engine.attempt(call.audited(detail, Command::Start { request, goal: goal.clone() })).await? {
                    Err(Refusal::Soon(_)) => drop(starting),
                    started => return Ok(started.map(drop)),
                }
                changes.changed().await.map_err(|_| stopping())?;
            }
        };
        self.renderer.for_operator(&call.operator.name).with_rehearsals(1, attempt).await
    }
}
