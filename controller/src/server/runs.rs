//! The operator's commands that start runs, or that lead to them. Each is rehearsed outside the engine's loop.

use std::time::Duration;

use stoker_model::names::{self, show_labels};
use stoker_plan::{Plan, RenderRequest};
use stoker_proto::{Consequences, DeployRequest, DestroyRequest, ExecRequest, LabelRequest, RollbackRequest};
use stoker_scheduler::records::Subject;
use stoker_scheduler::{Refusal, Rehearsals, Relabelling, RunRequest, Scheduler};
use tonic::Status;

use super::access::Call;
use super::revisions::Submission;
use super::{Api, internal, invalid, plans, refused};

/// How often a command's rehearsal may be outdated by a change to the fleet before the command is refused.
const OUTDATED_REHEARSALS: usize = 10;

impl Api {
    pub(super) async fn start_deploy(&self, call: Call, request: DeployRequest) -> Result<(), Status> {
        let Submission { run_request, name, revision, plan, roll_back } = self.submission(&call, request).await?;
        if self.usable_blobs(&call, &revision).await?.len() < revision.blobs().len() {
            return Err(Status::failed_precondition("the stack's source files have not all been uploaded"));
        }
        let params = serde_json::Value::from(revision.params.clone()).to_string();
        let digest = stoker_proto::fingerprint::of_revision(&revision.bundle, &params);
        let revision = std::sync::Arc::new(revision);
        self.start_once(call, "", run_request, move |scheduler, run_request| {
            scheduler.deploy(run_request, name, &revision, &digest, plan, roll_back)
        })
        .await
    }

    pub(super) async fn start_rollback(&self, call: Call, request: RollbackRequest) -> Result<(), Status> {
        let RollbackRequest { run, stack, revision, timeout_ms, allow_removal } = request;
        let chosen = self.about(&call, stack, move |stack| {
            let name = stack.record.name.clone();
            let none =
                || format!("{name} has no earlier good revision; name one of those in `controller history {name}`");
            let revision = revision.or(stack.revision_before()).ok_or_else(|| Refusal::NotNow(none()))?;
            stack.keeps(revision).map(|()| (name, revision, stack.record.current))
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
        self.start_once(call, "", run_request, move |scheduler, run_request| {
            scheduler.rollback(run_request, &name, revision, plan)
        })
        .await
    }

    pub(super) async fn start_destroy(&self, call: Call, request: DestroyRequest) -> Result<(), Status> {
        let name = self.about(&call, request.stack, |stack| stack.record.name.clone()).await?;
        let run_request =
            RunRequest { timeout: request.timeout_ms.map(Duration::from_millis), ..call.run_request(&request.run)? };
        self.start_once(call, "", run_request, move |scheduler, run_request| scheduler.destroy(run_request, &name))
            .await
    }

    pub(super) async fn start_exec(&self, call: Call, request: ExecRequest) -> Result<(), Status> {
        let ExecRequest { run, select, arguments, timeout_ms, skip_offline } = request;
        let Some(program) = arguments.first().filter(|_| timeout_ms > 0) else {
            return Err(invalid("a command and a timeout above zero are needed"));
        };
        // Its arguments may hold a password.
        let more = format!(", of {}", program.split([' ', '=']).next().unwrap_or_default());
        let run_request = RunRequest { skip_offline, ..call.run_request(&run)? };
        let select = call.access().narrow(select).map_err(refused)?;
        let timeout = Duration::from_millis(timeout_ms);
        let plan = Plan::command(select.clone(), arguments.clone(), timeout).map_err(invalid)?;
        let subject = Subject::Command { select, arguments, timeout };
        self.start_once(call, &more, run_request, move |scheduler, run_request| {
            scheduler.exec(run_request, subject, plan)
        })
        .await
    }

    pub(super) async fn relabel(&self, call: Call, request: LabelRequest) -> Result<Consequences, Status> {
        let LabelRequest { node, set, unset, dry_run, allow_removal } = request;
        set.iter().try_for_each(|(key, value)| names::check_label(key, value)).map_err(invalid)?;
        let detail = show_labels(&set) + &String::from_iter(unset.iter().map(|key| format!(" without {key}")));
        let change = Relabelling { node: node.parse().map_err(invalid)?, set, unset, allow_removal };
        let stacks = self.engine.look(|scheduler| scheduler.stacks().count()).await?;
        let attempt = |rehearsals: Rehearsals| {
            let call = call.clone();
            let change = change.clone();
            let detail = detail.clone();
            self.engine.call(move |scheduler| match dry_run {
                true => scheduler.preview_labels(&change, &rehearsals),
                false => call.make(scheduler, detail.trim(), |scheduler| scheduler.label(&change, &rehearsals)),
            })
        };
        let effects = self.with_rehearsals(&call, stacks, attempt).await?;
        Ok(Consequences { needs_allow_removal: effects.needs_allow_removal(), lines: effects.lines })
    }

    /// Repeats `attempt` with each rehearsal that the scheduler asks for. It may be about so many `stacks`.
    pub(super) async fn with_rehearsals<T, F: Future<Output = Result<Result<T, Refusal>, Status>>>(
        &self,
        call: &Call,
        stacks: usize,
        attempt: impl Fn(Rehearsals) -> F,
    ) -> Result<T, Status> {
        let renderer = self.renderer.for_operator(&call.operator.name);
        let mut rehearsals = Rehearsals::default();
        for _ in 0..stacks + OUTDATED_REHEARSALS {
            match attempt(rehearsals.clone()).await? {
                Err(Refusal::Unrehearsed(context)) => {
                    let reply = renderer.render(RenderRequest::rehearsal(context.clone())).await;
                    rehearsals.add(context, reply);
                }
                decided => return decided.map_err(refused),
            }
        }
        attempt(rehearsals).await?.map_err(refused)
    }

    /// Starts a run, unless an earlier copy of the same request did. It waits for an automatic run to give way. The
    /// audit gets the run's id, and `more`.
    async fn start_once(
        &self,
        call: Call,
        more: &str,
        run_request: RunRequest,
        start: impl FnOnce(&mut Scheduler, RunRequest) -> Result<(), Refusal> + Clone + Send + Sync + 'static,
    ) -> Result<(), Status> {
        let detail = format!("the run {}{more}", run_request.id);
        let call = &call;
        let run_request = &run_request;
        let start = &start;
        let detail = &detail;
        let attempt = move |rehearsals: Rehearsals| async move {
            let mut changes = self.engine.changes();
            loop {
                // Held from the look to the commit, so that two copies cannot both find no run.
                let starting = self.starting.lock().await;
                if self.store.run(&run_request.id).await.map_err(internal)?.is_some() {
                    return Ok(Ok(()));
                }
                let call = call.clone();
                let start = start.clone();
                let detail = detail.clone();
                let run_request = RunRequest { rehearsals: rehearsals.clone(), ..run_request.clone() };
                let make = move |scheduler: &mut Scheduler| {
                    call.make(scheduler, &detail, |scheduler| start(scheduler, run_request))
                };
                match self.engine.call(make).await? {
                    Err(Refusal::Soon(_)) => drop(starting),
                    started => return Ok(started),
                }
                changes.changed().await.map_err(|_| Status::unavailable("the controller is stopping"))?;
            }
        };
        self.with_rehearsals(call, 1, attempt).await
    }
}
