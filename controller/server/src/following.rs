//! Streams a run's state and its logs as they change.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::{Duration, Instant};

use stoker_engine::State;
use stoker_engine::team::Role;
use stoker_model::names::{NodeName, RunId, StackName};
use stoker_model::problem::suggestion;
use stoker_proto::run_selector::Selector;
use stoker_proto::{LogPart, LogsRequest, RunSelector, RunStatus};
use stoker_scheduler::records::{AttemptKey, RunRecord, Subject};
use stoker_scheduler::{AccessScope, Scheduler};
use stoker_store::{Store, StoredAttempt};
use tokio::sync::watch;
use tonic::Status;

use super::access::Call;
use super::engine::Engine;
use super::status::{internal, invalid, refused, stopping};
use super::streaming::{Out, Stream, stream};
use crate::views;

#[derive(Clone)]
pub struct Following {
    pub engine: Engine,
    pub store: Store,
}

impl Following {
    pub async fn run_record(&self, id: &RunId) -> Result<RunRecord, Status> {
        self.store.run(id).await.map_err(internal)?.ok_or_else(|| Status::not_found(format!("there is no run {id}")))
    }

    /// Tells the operator's nodes. A stack that is its own may have had others, and its run then cleans those too.
    pub async fn visible_nodes(&self, access: &AccessScope) -> Result<impl Fn(&str) -> bool + use<>, Status> {
        let asked = access.clone();
        let names =
            move |scheduler: &Scheduler| asked.nodes(scheduler.fleet()).map(|node| node.record.name.clone()).collect();
        let own: Option<HashSet<NodeName>> =
            if access.is_whole() { None } else { Some(self.engine.look(names).await?) };
        Ok(move |node: &str| own.as_ref().is_none_or(|own| own.contains(node)))
    }

    /// The run that a selector means, and the stack if it named one.
    pub async fn select(&self, call: &Call, selector: RunSelector) -> Result<(RunId, Option<StackName>), Status> {
        let (id, stack) = match selector.selector.ok_or_else(|| invalid("name a stack or a run"))? {
            Selector::Run(id) => (id.parse().map_err(invalid)?, None),
            Selector::Stack(name) => {
                let as_run = name.parse().map(|id| (id, None));
                let as_stack = self.engine.look_at_stack(call.access(), name, |stack| {
                    (stack.record.last_run.clone(), Some(stack.record.name.clone()))
                });
                as_stack.await.or_else(|unknown| as_run.map_err(|_| unknown))?
            }
        };
        // The record of a large run takes time to read.
        if !call.access().is_whole() {
            call.access().sees_run(&self.run_record(&id).await?).map_err(refused)?;
        }
        Ok((id, stack))
    }

    /// A command may print any file of its node, so its output is only for those who could have run it.
    async fn hides_output(&self, call: &Call, id: &RunId) -> Result<bool, Status> {
        Ok(call.operator.role < Role::Deployer && matches!(self.run_record(id).await?.subject, Subject::Command(_)))
    }

    /// Refuses a step or a node that is not there, so that a typo does not look like an empty log.
    pub async fn logs(&self, call: &Call, mut request: LogsRequest) -> Result<Stream<LogPart>, Status> {
        let (id, stack) = self.select(call, request.of.take().unwrap_or_default()).await?;
        if self.hides_output(call, &id).await? {
            call.require(Role::Deployer, "logs of an exec")?;
        }
        if !request.step.is_empty() {
            let mut steps = BTreeSet::from_iter(self.run_record(&id).await?.steps);
            if let Some(stack) = &stack
                && !steps.contains(&request.step)
            {
                steps.extend(self.store.attempted_steps(stack).await.map_err(internal)?);
            }
            if !steps.contains(&request.step) {
                let hint = suggestion(&request.step, &steps);
                return Err(Status::not_found(format!("there is no step {}{hint}", request.step)));
            }
        }
        if !request.node.is_empty() {
            let node = request.node.clone();
            self.engine.look(move |scheduler| scheduler.fleet().enrolled(&node).map(drop)).await?.map_err(refused)?;
        }
        Ok(stream(|out| self.clone().stream_logs(id, stack, call.access(), request, out)))
    }

    /// Waits for the next change. A look at a large run is costly, so a pause keeps looking to a fifth of the time. The
    /// run's end cuts the pause short.
    async fn next_change(&self, id: &RunId, changes: &mut watch::Receiver<()>, looked: Instant) -> Result<(), Status> {
        let pause = (looked.elapsed() * 4).min(Duration::from_secs(1));
        let until = Instant::now() + pause;
        changes.changed().await.map_err(|_| stopping())?;
        if pause < Duration::from_millis(10) {
            return Ok(());
        }
        while self.is_running(id).await? {
            let Ok(changed) = tokio::time::timeout_at(until.into(), changes.changed()).await else { break };
            changed.map_err(|_| stopping())?;
        }
        Ok(())
    }

    async fn is_running(&self, id: &RunId) -> Result<bool, Status> {
        let id = id.clone();
        self.engine.look(move |scheduler| scheduler.run(&id).is_some()).await
    }

    /// With the moment at which the look began. Gives no status once the run has ended, unless it `was_seen_running`.
    /// So an ended run's tasks always come in the store's order, to a client that does not know them yet.
    async fn live_status(&self, id: RunId, was_seen_running: bool) -> Result<(Instant, Option<RunStatus>), Status> {
        let look = move |State { scheduler, stalled, .. }: &State| {
            let began = Instant::now();
            let just_ended = if was_seen_running { scheduler.just_ended(&id) } else { None };
            let run = scheduler.run(&id).or(just_ended);
            let mut status = run.map(|run| views::run(run.status(scheduler.fleet())));
            if let (Some(status), Some(cause)) = (&mut status, stalled) {
                status.waits.push(stoker_store::describe(cause));
            }
            (began, status)
        };
        self.engine.look_at_state(look).await
    }

    pub async fn watch_run(self, id: RunId, call: Call, out: Out<RunStatus>) -> Result<(), Status> {
        let hides_output = self.hides_output(&call, &id).await?;
        let mut changes = self.engine.changes();
        let mut known = None::<RunStatus>;
        loop {
            let (looked, live) = self.live_status(id.clone(), known.is_some()).await?;
            let is_visible = self.visible_nodes(&call.access()).await?;
            let restrict = |status: &mut RunStatus| {
                status.tasks.retain(|task| is_visible(&task.node));
                if hides_output {
                    status.tasks.iter_mut().for_each(|task| task.tail.clear());
                }
            };
            let Some(mut status) = live else {
                let mut ended =
                    views::ended_run(&self.run_record(&id).await?, self.store.tasks(&id).await.map_err(internal)?);
                restrict(&mut ended);
                return out.send(ended).await;
            };
            restrict(&mut status);
            if known.as_ref() != Some(&status) {
                let before = known.map(|known| known.tasks).unwrap_or_default();
                let changed = status
                    .tasks
                    .iter()
                    .enumerate()
                    .filter(|(at, task)| before.get(*at) != Some(task))
                    .map(|(_, task)| task.clone());
                out.send(RunStatus {
                    tasks: changed.collect(),
                    summary: status.summary.clone(),
                    waits: status.waits.clone(),
                    steps: status.steps.clone(),
                })
                .await?;
            }
            if status.summary.as_ref().is_some_and(|summary| summary.ended_at.is_some()) {
                return Ok(());
            }
            known = Some(status);
            self.next_change(&id, &mut changes, looked).await?;
        }
    }

    /// With `stack`, and unless a run is being followed, each task's logs come from the last run that it had any in.
    async fn stream_logs(
        self,
        id: RunId,
        mut stack: Option<StackName>,
        access: AccessScope,
        request: LogsRequest,
        out: Out<LogPart>,
    ) -> Result<(), Status> {
        let mut changes = self.engine.changes();
        let mut sent = HashMap::<AttemptKey, Option<u64>>::new();
        let received: HashMap<_, _> =
            request.received.iter().map(|part| ((&*part.step, &*part.node, part.attempt), part)).collect();
        loop {
            let more = request.follow && self.is_running(&id).await?;
            let looked = Instant::now();
            if more {
                stack = None;
            }
            let attempts = match &stack {
                Some(stack) => self.store.latest_attempts(stack, &request.node).await,
                None => self.store.attempts_of_run(&id, &request.node).await,
            };

            let mut attempts = attempts.map_err(internal)?;
            let is_visible = self.visible_nodes(&access).await?;
            attempts.retain(|attempt| is_visible(&attempt.key.node));
            for attempt in
                attempts.iter().filter(|attempt| request.step.is_empty() || request.step == attempt.step_name)
            {
                let cursor = sent.entry(attempt.key.clone()).or_insert_with(|| {
                    match received.get(&(&*attempt.step_name, &*attempt.key.node, attempt.key.number)) {
                        Some(part) => (!part.last).then_some(part.position),
                        None => Some(0),
                    }
                });
                if let Some(from) = cursor.take() {
                    *cursor = self.send_log(attempt, from, attempt.ended || !more, &out).await?;
                }
            }
            if !more {
                return Ok(());
            }
            self.next_change(&id, &mut changes, looked).await?;
        }
    }

    /// Sends what there is from `offset` on. Gives the new offset, or `None` if that was the `last` of it.
    async fn send_log(
        &self,
        attempt: &StoredAttempt,
        mut offset: u64,
        last: bool,
        out: &Out<LogPart>,
    ) -> Result<Option<u64>, Status> {
        let key = &attempt.key;
        let part = |data, position, last| LogPart {
            position,
            step: attempt.step_name.clone(),
            node: key.node.to_string(),
            attempt: key.number,
            data,
            last,
        };
        while offset < attempt.log_length {
            let data = self.store.log(key, offset).await.map_err(internal)?;
            if data.is_empty() {
                return Err(Status::data_loss("part of the log is missing from the database"));
            }
            offset += data.len() as u64;
            out.send(part(data, offset, false)).await?;
        }
        if last {
            out.send(part(Vec::new(), offset, true)).await?;
        }
        Ok((!last).then_some(offset))
    }
}
