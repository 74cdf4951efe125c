//! A worker as its parent sees it. Dropping it ends the process, and so whatever it was rendering.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Stdio};
use std::sync::{Arc, Weak};
use std::time::Duration;

use nix::sys::memfd::{MFdFlags, memfd_create};
use serde::Serialize;
use stoker_model::bundle::Bundle;
use stoker_model::problem::{Location, Problem};
use stoker_plan::{RenderContext, RenderReply, RenderRequest, Source, StackFiles};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use super::protocol::{self, Draft, Read, Remember, Reply, Request};
use crate::input::{Compiled, DeclaredParams, Sources};
use crate::limits;

/// How long a worker may take over one request, however many tasks that has.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10 * 60);

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// The user's files are wrong, or have overrun a limit.
    #[error(transparent)]
    Problem(#[from] Problem),
    /// It is no fault of the files.
    #[error("cannot run a worker process for templates: {0}")]
    System(#[from] io::Error),
}

pub struct Worker {
    child: Child,
    input: ChildStdin,
    output: BufReader<ChildStdout>,
    /// Its standard error: first the note of where it is, and then what the runtime says as it dies.
    last_words: File,
    /// The stack that it has compiled.
    files: Option<Arc<StackFiles>>,
    /// The context that it renders in, and how many steps' results it has had.
    context: Option<(Weak<RenderContext>, usize)>,
}

impl Worker {
    pub fn start() -> Result<Self, Failure> {
        let mut last_words = File::from(memfd_create("worker", MFdFlags::MFD_CLOEXEC).map_err(io::Error::from)?);
        last_words.seek(SeekFrom::Start(limits::NOTE_SIZE as u64))?;
        // This names the running program even after an upgrade has replaced its file.
        let mut child = Command::new("/proc/self/exe")
            .arg0("controller")
            .arg(super::ARGUMENT)
            .env_clear()
            .envs(std::env::var_os("LD_LIBRARY_PATH").map(|path| ("LD_LIBRARY_PATH", path)))
            // The allocator reserves 1 GiB at a time, which would all count against the limit on memory.
            .env("MIMALLOC_ARENA_RESERVE", "32MiB")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(last_words.try_clone()?)
            .kill_on_drop(true)
            .spawn()?;
        let (input, output) = child.stdin.take().zip(child.stdout.take()).ok_or(io::Error::other("it has no pipes"))?;
        Ok(Self { child, input, output: BufReader::new(output), last_words, files: None, context: None })
    }

    pub fn is_alive(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    pub fn has_compiled(&self, files: &Arc<StackFiles>) -> bool {
        self.files.as_ref().is_some_and(|own| Arc::ptr_eq(own, files))
    }

    /// The parameters that a stack declares.
    pub async fn declared_params(&mut self, bundle: Bundle) -> Result<DeclaredParams, Failure> {
        let main = bundle.main.clone();
        match self.call(&Request::DeclaredParams(bundle), &main).await? {
            Reply::Params(params) => Ok(params),
            _ => Err(out_of_step()),
        }
    }

    /// The memory of a new revision.
    pub async fn remember(&mut self, remember: Remember) -> Result<String, Failure> {
        let main = remember.new.bundle.main.clone();
        match self.call(&Request::Remember(Box::new(remember)), &main).await? {
            Reply::Memory(memory) => Ok(memory),
            _ => Err(out_of_step()),
        }
    }

    pub async fn compile(&mut self, files: Arc<StackFiles>) -> Result<Compiled, Failure> {
        self.files = None;
        self.context = None;
        let Reply::Compiled(mut compiled) = self.call(&Request::Compile(files.clone()), &files.bundle.main).await?
        else {
            return Err(out_of_step());
        };
        compiled.plan.source = Source::Files(files.clone());
        self.files = Some(files);
        Ok(*compiled)
    }

    /// The plan that this gives cannot be rendered.
    pub async fn compile_draft(&mut self, draft: Draft, sources: &dyn Sources) -> Result<Compiled, Failure> {
        let main = draft.main.clone();
        let mut reply = self.call(&Request::CompileDraft(draft), &main).await?;
        loop {
            reply = match reply {
                Reply::Compiled(compiled) => return Ok(*compiled),
                Reply::Read(Read::Text(path)) => self.call(&sources.text(&path), &main).await?,
                Reply::Read(Read::Matching(pattern)) => self.call(&sources.matching(&pattern), &main).await?,
                Reply::Read(Read::Tree(path)) => self.call(&sources.tree(&path), &main).await?,
                _ => return Err(out_of_step()),
            };
        }
    }

    /// Sends only what the worker does not have yet.
    pub async fn render(&mut self, files: &Arc<StackFiles>, request: RenderRequest) -> Result<RenderReply, Failure> {
        if !self.has_compiled(files) {
            self.compile(files.clone()).await?;
        }
        let RenderRequest { context, mut results, target, .. } = request;
        let before = self.context.replace((Arc::downgrade(&context), results.len()));
        let known = before.filter(|(own, count)| own.as_ptr() == Arc::as_ptr(&context) && *count <= results.len());
        let request = match known {
            Some((_, count)) => Request::Render { context: None, results: results.split_off(count), target },
            None => Request::Render { context: Some(context), results, target },
        };
        match self.call(&request, &files.bundle.main).await? {
            Reply::Rendered(reply) => Ok(reply),
            _ => Err(out_of_step()),
        }
    }

    /// If the worker dies before it has noted where it is, `main` is blamed.
    async fn call(&mut self, message: &impl Serialize, main: &str) -> Result<Reply, Failure> {
        let frame = protocol::encode(message)?;
        let exchange = async {
            self.input.write_all(&frame).await?;
            let mut body = vec![0; self.output.read_u32().await? as usize];
            self.output.read_exact(&mut body).await.map(|_| body)
        };
        let cause = match tokio::time::timeout(REQUEST_TIMEOUT, exchange).await {
            Ok(Ok(body)) => {
                return match protocol::decode(&body)? {
                    Reply::Problem(problem) => Err(problem.into()),
                    reply => Ok(reply),
                };
            }
            Ok(Err(_)) => {
                let status = self.child.wait().await?;
                cause_of_death(status, &self.read_last_words(limits::NOTE_SIZE)?)
            }
            Err(_) => {
                self.child.kill().await?;
                format!(
                    "the stack takes more than {} to render for all of its nodes",
                    humantime::format_duration(REQUEST_TIMEOUT)
                )
            }
        };
        let at = limits::read_note(&self.read_last_words(0)?).unwrap_or_else(|| Location::new(main, 0));
        Err(at.problem(cause).into())
    }

    fn read_last_words(&self, offset: usize) -> io::Result<Vec<u8>> {
        let mut words = vec![0; limits::NOTE_SIZE];
        let length = self.last_words.read_at(&mut words, offset as u64)?;
        words.truncate(length);
        Ok(words)
    }
}

fn out_of_step() -> Failure {
    io::Error::other("its answer does not fit the request").into()
}

/// The last words are not quoted, since those of a panic may hold a secret.
fn cause_of_death(status: ExitStatus, last_words: &[u8]) -> String {
    let last_words = String::from_utf8_lossy(last_words);
    if status.signal() == Some(limits::OUT_OF_TIME as i32) {
        format!("the template takes more than {} to render", humantime::format_duration(limits::TIME))
    } else if last_words.contains("overflowed its stack") {
        "the template is nested too deeply, or has a value that holds itself".into()
    } else if last_words.contains("memory allocation") {
        format!("the template takes more than {} MiB of memory to render", limits::MEMORY >> 20)
    } else {
        format!("the worker process died while it rendered this ({status})")
    }
}
