//! A worker's own side: it answers requests until its parent closes its standard input.

use std::collections::HashMap;
use std::io::{self, Read as _, Write};
use std::process::ExitCode;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use stoker_model::bundle::Source;
use stoker_model::problem::{Location, Problem};
use stoker_plan::StackFiles;

use super::protocol::{self, Read, Remember, Reply, Request};
use super::session::Session;
use crate as front;
use crate::input::{Given, Input, Sources};
use crate::limits;

/// With this as its only argument, the program is a worker.
pub const ARGUMENT: &str = "render-worker";

pub fn main() -> ExitCode {
    let thread = std::thread::Builder::new().stack_size(limits::STACK).spawn(serve);
    match thread.map(std::thread::JoinHandle::join) {
        Ok(Ok(Ok(()))) => return ExitCode::SUCCESS,
        Ok(Ok(Err(error))) => eprintln!("{error:#}"),
        Err(error) => eprintln!("{error}"),
        // A panic has printed its own message.
        Ok(Err(_)) => {}
    }
    ExitCode::FAILURE
}

fn serve() -> anyhow::Result<()> {
    limits::impose()?;
    let mut session = None;
    loop {
        let request = match receive() {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(()),
            request => request?,
        };
        limits::restart_clock();
        send(&answer(request, &mut session).unwrap_or_else(Reply::Problem))?;
    }
}

fn answer(request: Request, session: &mut Option<Session>) -> Result<Reply, Problem> {
    let begin = |main: &str| limits::note(&Location::new(main, 0));
    match request {
        Request::DeclaredParams(bundle) => {
            begin(&bundle.main);
            front::declared_params(&bundle).map(Reply::Params)
        }
        Request::Remember(remember) => {
            begin(&remember.new.bundle.main);
            memory(&remember).map(Reply::Memory)
        }
        Request::Compile(files) => {
            begin(&files.bundle.main);
            *session = None;
            let (compiled, recipe) = front::compile(input(&files, &Given::of_files(&files)))?;
            *session = Some(Session::new(compiled.plan.clone(), recipe));
            Ok(Reply::Compiled(compiled.into()))
        }
        Request::CompileDraft(draft) => {
            begin(&draft.main);
            let (compiled, _) = front::compile(Input {
                main: &draft.main,
                sources: Arc::new(ParentsFiles::default()),
                name: draft.name,
                given: &draft.given,
                missing: draft.missing,
                environments: &draft.environments,
                select: draft.select.as_ref(),
                cloud: Some(&draft.cloud),
                memory: "",
                stage: &draft.stage,
            })?;
            Ok(Reply::Compiled(compiled.into()))
        }
        Request::Render { context, results, target } => {
            let session = session.as_mut().ok_or_else(|| Location::default().problem("no stack has been compiled"))?;
            session.render(context, &results, target).map(Reply::Rendered)
        }
    }
}

fn input<'a>(files: &'a StackFiles, given: &'a Given) -> Input<'a> {
    Input::stored(&files.bundle, Some(files.name.clone()), given)
}

fn memory(Remember { new, current, members, seed, trigger }: &Remember) -> Result<String, Problem> {
    let given_now = Given::from_json(&new.params);
    let given_before = current.as_ref().map(|current| Given::from_json(&current.params)).unwrap_or_default();
    let current = current.as_ref().map(|current| input(current, &given_before));
    front::remember(
        &input(new, &given_now),
        current.as_ref().map(|current| (current, members)),
        *seed,
        trigger.as_ref(),
    )
}

fn send(reply: &Reply) -> io::Result<()> {
    let mut output = io::stdout().lock();
    output.write_all(&protocol::encode(reply)?)?;
    output.flush()
}

fn receive<T: DeserializeOwned>() -> io::Result<T> {
    let mut length = [0; 4];
    io::stdin().read_exact(&mut length)?;
    let mut body = vec![0; u32::from_be_bytes(length) as usize];
    io::stdin().read_exact(&mut body)?;
    protocol::decode(&body)
}

/// The files on the operator's disk. The parent reads them, since it keeps what was read as the bundle to send, and
/// since hashing a large file must not count against the worker's time.
#[derive(Default)]
struct ParentsFiles {
    texts: Mutex<HashMap<String, Result<String, String>>>,
}

fn ask<T: DeserializeOwned>(read: Read) -> Result<T, String> {
    send(&Reply::Read(read)).and_then(|()| receive()).map_err(|error| error.to_string())
}

impl Sources for ParentsFiles {
    fn text(&self, path: &str) -> Result<String, String> {
        let mut texts = self.texts.lock();
        texts.entry(path.into()).or_insert_with(|| ask(Read::Text(path.into()))?).clone()
    }

    fn tree(&self, path: &str) -> Result<Vec<(String, Source)>, String> {
        ask(Read::Tree(path.into()))?
    }

    fn matching(&self, pattern: &str) -> Vec<String> {
        ask(Read::Matching(pattern.into())).unwrap_or_default()
    }
}
