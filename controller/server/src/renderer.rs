//! The server's pool of worker processes, which compile and render stacks.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use stoker_client::options::Machines;
use stoker_frontends::input::{Compiled, DeclaredParams};
use stoker_frontends::worker::{Failure, Remember, Worker};
use stoker_model::bundle::Bundle;
use stoker_model::problem::{Location, Problem};
use stoker_plan::{RenderReply, RenderRequest, Source, StackFiles};
use stoker_redaction::{LONGEST_SECRET, Masker, Secret};
use stoker_scheduler::{Refusal, Rehearsals};
use stoker_store::Store;
use tokio::sync::Semaphore;
use tonic::Status;

use super::status::refused;

/// How many workers may be busy at once, in all and for one operator's commands and stacks.
const WORKERS: usize = 24;
const WORKERS_OF_AN_OPERATOR: usize = 8;

/// How many workers wait for work, and for how long.
const IDLE_WORKERS: usize = 4;
const IDLE_TIME: Duration = Duration::from_secs(60);

/// How often a command's rehearsal may be outdated by a change to the fleet before the command is refused.
const OUTDATED_REHEARSALS: usize = 10;

#[derive(Clone)]
pub struct Renderer {
    pool: Arc<Pool>,
    /// The share of the operator whom this handle works for.
    share: Option<Arc<Semaphore>>,
}

struct Pool {
    store: Store,
    machines: Machines,
    turns: Semaphore,
    shares: Mutex<HashMap<String, Weak<Semaphore>>>,
    /// Each with the time since when it has waited, the longest first.
    idle: Mutex<Vec<(Worker, Instant)>>,
}

impl Renderer {
    pub fn new(store: Store, machines: Machines) -> Self {
        let pool =
            Pool { store, machines, turns: Semaphore::new(WORKERS), shares: Mutex::default(), idle: Mutex::default() };
        Self { pool: Arc::new(pool), share: None }
    }

    /// A handle that keeps to an operator's share, so that one operator's requests cannot take every worker.
    pub fn for_operator(&self, name: &str) -> Self {
        let mut shares = self.pool.shares.lock();
        shares.retain(|_, share| share.strong_count() > 0);
        let share = shares.get(name).and_then(Weak::upgrade);
        let share = share.unwrap_or_else(|| Arc::new(Semaphore::new(WORKERS_OF_AN_OPERATOR)));
        shares.insert(name.into(), Arc::downgrade(&share));
        Self { pool: self.pool.clone(), share: Some(share) }
    }

    pub async fn declared_params(&self, bundle: Bundle) -> Result<DeclaredParams, Failure> {
        self.with_worker(None, async move |worker| worker.declared_params(bundle).await).await
    }

    pub async fn remember(&self, remember: Remember) -> Result<String, Failure> {
        self.with_worker(None, async move |worker| worker.remember(remember).await).await
    }

    pub async fn compile(&self, files: StackFiles) -> Result<Compiled, Failure> {
        let mut compiled = self.with_worker(None, async move |worker| worker.compile(Arc::new(files)).await).await?;
        if self.pool.machines == Machines::OnlyItsOwn {
            compiled.plan.fit_to_one_machine();
        }
        Ok(compiled)
    }

    /// A failure of the system is a problem too, since all that a run can do about either is to fail.
    pub async fn render(&self, request: RenderRequest) -> Result<RenderReply, Problem> {
        let secrets = request.secrets.clone();
        let mut reply = self.render_unmasked(request).await;
        let problems = match &mut reply {
            Ok(RenderReply::Tasks(tasks)) => tasks.problems_mut().collect(),
            Ok(_) => Vec::new(),
            Err(problem) => vec![problem],
        };
        // A message may quote a script's output, and that may hold a secret which no template has read.
        if let Some(secrets) = secrets
            && !problems.is_empty()
        {
            let masker = Masker::new(vec![secrets.patterns()], []);
            problems.into_iter().for_each(|problem| masker.mask(&mut problem.message));
        }
        reply
    }

    async fn render_unmasked(&self, request: RenderRequest) -> Result<RenderReply, Problem> {
        let Source::Files(files) = request.context.source.clone() else {
            return Err(Location::default().problem("the plan has no templates"));
        };
        let main = Location::new(&files.bundle.main, 0);
        let rendered = self.with_worker(Some(files.clone()), async move |worker| worker.render(&files, request).await);
        let mut reply = rendered.await.map_err(|failure| match failure {
            Failure::Problem(problem) => problem,
            Failure::System(_) => main.problem(failure),
        })?;
        let unreadable =
            |error| main.problem(format!("cannot read a secret `source` file: {}", stoker_store::describe(&error)));
        self.read_secret_files(&mut reply).await.map_err(unreadable)?;
        Ok(reply)
    }

    /// Puts the text of each secret `source` file in the place of its digest. One that is large or no text stays unknown.
    async fn read_secret_files(&self, reply: &mut RenderReply) -> anyhow::Result<()> {
        let mut secrets: Vec<&mut Secret> = Vec::new();
        let steps = match reply {
            RenderReply::Rehearsal(rehearsal) => {
                secrets.extend(&mut rehearsal.secrets);
                &mut rehearsal.steps[..]
            }
            RenderReply::Tasks(tasks) => std::slice::from_mut(tasks),
            RenderReply::Pause(_) | RenderReply::Outputs(_) => &mut [],
        };
        for tasks in steps {
            for rendered in tasks.distinct_mut() {
                secrets.extend(&mut rendered.secrets);
            }
        }
        let mut texts: HashMap<String, String> = HashMap::new();
        for secret in secrets {
            let Secret::Blob(digest) = secret else { continue };
            if !texts.contains_key(digest) {
                let text = self.pool.store.blob_text(digest, LONGEST_SECRET).await?;
                texts.insert(digest.clone(), text.unwrap_or_default());
            }
            *secret = Secret::Text(texts[digest].clone());
        }
        Ok(())
    }

    /// Repeats `attempt` with each rehearsal that the scheduler asks for. It may be about so many `stacks`.
    pub async fn with_rehearsals<T, F: Future<Output = Result<Result<T, Refusal>, Status>>>(
        &self,
        stacks: usize,
        attempt: impl Fn(Rehearsals) -> F,
    ) -> Result<T, Status> {
        let mut rehearsals = Rehearsals::default();
        for _ in 0..stacks + OUTDATED_REHEARSALS {
            match attempt(rehearsals.clone()).await? {
                Err(Refusal::Unrehearsed(context)) => {
                    let reply = self.render(RenderRequest::rehearsal(context.clone())).await;
                    rehearsals.add(context, reply);
                }
                decided => return decided.map_err(refused),
            }
        }
        attempt(rehearsals).await?.map_err(refused)
    }

    pub fn stop_idle_workers(&self) {
        self.pool.idle.lock().retain(|(_, since)| since.elapsed() < IDLE_TIME);
    }

    /// Prefers a worker that has compiled `files`. If the future is dropped, the worker is killed.
    async fn with_worker<T>(
        &self,
        files: Option<Arc<StackFiles>>,
        work: impl AsyncFnOnce(&mut Worker) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let _share = match &self.share {
            Some(share) => Some(share.acquire().await),
            None => None,
        };
        let _turn = self.pool.turns.acquire().await;
        let mut worker = self.take_idle(files.as_ref()).map_or_else(Worker::start, Ok)?;
        let result = work(&mut worker).await;
        if !matches!(result, Err(Failure::System(_))) {
            let mut idle = self.pool.idle.lock();
            idle.push((worker, Instant::now()));
            if idle.len() > IDLE_WORKERS {
                idle.remove(0);
            }
        }
        result
    }

    fn take_idle(&self, files: Option<&Arc<StackFiles>>) -> Option<Worker> {
        let mut idle = self.pool.idle.lock();
        idle.retain_mut(|(worker, _)| worker.is_alive());
        let warm = files.and_then(|files| idle.iter().rposition(|(worker, _)| worker.has_compiled(files)));
        (!idle.is_empty()).then(|| idle.remove(warm.unwrap_or(0)).0)
    }
}

impl stoker_engine::Renderer for Renderer {
    fn render(&self, operator: &str, request: RenderRequest) -> stoker_engine::Rendering {
        let renderer = self.for_operator(operator);
        Box::pin(async move { renderer.render(request).await })
    }
}

pub fn render_failed(failure: Failure) -> Status {
    match failure {
        Failure::Problem(problem) => Status::invalid_argument(problem.to_string()),
        Failure::System(_) => Status::resource_exhausted(failure.to_string()),
    }
}
