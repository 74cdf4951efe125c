//! The command line. Results go to standard output; progress and errors go to standard error.

mod arguments;
mod authority;
mod backup;
mod client;
mod copy;
mod deploy;
mod disk;
mod events;
mod exec;
mod feeds;
mod fleet;
mod follow;
mod init;
mod install;
mod journal;
mod local;
mod logs;
mod maintenance;
mod modules;
mod node;
mod operator_file;
mod outputs;
mod params_file;
mod plan;
mod progress;
mod render;
mod report;
mod revert;
mod run;
mod serve;
mod server;
mod settings;
mod stacks;
mod storage_key;
mod team;
mod text;
mod unmanaged;
mod upload;

use std::process::ExitCode;

use anyhow::Context;
use clap::{CommandFactory, Parser};
use stoker_frontends::stack::schema;
use tonic::{Code, Status};

use self::arguments::{Arguments, Command};
use self::client::Client;
use self::local::Local;
pub use self::local::is_local_agent;
pub use self::server::{Database, Server};

/// Why a command did not do its job.
#[derive(Debug)]
enum Failure {
    /// Status 1.
    Failed(String),
    /// Status 2: nothing was touched.
    BadInput(String),
    /// What there was to say has been said.
    Exit(u8),
}

type Outcome<T = ()> = Result<T, Failure>;

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        match status.code() {
            Code::InvalidArgument | Code::NotFound | Code::FailedPrecondition => {
                Self::BadInput(status.message().into())
            }
            _ => Self::Failed(client::cause(&status)),
        }
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self::Failed(format!("{error:#}"))
    }
}

/// The commands and their options, from which the manual's list is generated.
pub fn command() -> clap::Command {
    Arguments::command()
}

pub fn main<S: Server>() -> ExitCode {
    let arguments = Arguments::parse();
    let mut runtime = match arguments.command {
        Command::Serve(_) => tokio::runtime::Builder::new_multi_thread(),
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    let outcome =
        runtime.enable_all().build().map_err(|error| Failure::Failed(error.to_string())).and_then(|runtime| {
            let outcome = runtime.block_on(run::<S>(arguments));
            runtime.shutdown_background();
            outcome
        });
    let (status, message) = match outcome {
        Ok(()) => return ExitCode::SUCCESS,
        Err(Failure::Exit(status)) => return ExitCode::from(status),
        Err(Failure::Failed(message)) => (1, message),
        Err(Failure::BadInput(message)) => (2, message),
    };
    text::say(format!("{} {}", console::style("error:").for_stderr().red().bold(), text::harmless(&message)));
    ExitCode::from(status)
}

async fn run<S: Server>(Arguments { config, local, json, command }: Arguments) -> Outcome {
    if !local && !matches!(command, Command::Apply(_)) {
        return carry_out::<S>(command, async || Client::connect(config.as_deref()).await, json).await;
    }
    local::refuse_other_targets(&command, config.as_deref())?;
    text::advise_local_commands();
    let mut started = None;
    let shows_health = matches!(command, Command::Status { .. });
    let ends_by_ctrl_c = matches!(command, Command::Logs(_) | Command::Events { .. });
    let connect = async || {
        let local = started.insert(Local::start().await?);
        if shows_health {
            local.await_health().await?;
        }
        Ok(local.client.clone())
    };
    let outcome = tokio::select! {
        outcome = carry_out::<S>(command, connect, json) => outcome,
        _ = tokio::signal::ctrl_c(), if ends_by_ctrl_c => Err(Failure::Exit(130)),
    };
    match started {
        Some(local) => outcome.and(local.finish().await),
        None => outcome,
    }
}

async fn carry_out<S: Server>(command: Command, connect: impl AsyncFnOnce() -> Outcome<Client>, json: bool) -> Outcome {
    match command {
        Command::Apply(options) => local::apply(options, connect(), json).await,
        Command::Cp { from, to } => copy::copy(from, to, connect(), json).await,
        Command::Serve(options) => serve::serve::<S>(options).await,
        Command::Operator(command) => team::operator(connect().await?, command, json).await,
        Command::Authority(command) => authority::authority(connect().await?, command, json).await,
        Command::Web => team::web(connect().await?, json).await,
        Command::Init { folder } => init::init(&folder, json),
        Command::Schema { module } => text::print_json(&if module { schema::of_module() } else { schema::of_stack() }),
        Command::Token(command) => fleet::token(connect().await?, command, json).await,
        Command::CloudInit(options) => install::cloud_init::print(connect().await?, options, json).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "controller", &mut script);
            text::print(String::from_utf8_lossy(&script))
        }
        Command::Manual { folder } => {
            Ok(clap_mangen::generate_to(Arguments::command(), folder).context("cannot write the manual")?)
        }
        Command::Controllers => fleet::controllers(connect().await?, json).await,
        Command::Nodes => fleet::nodes(connect().await?, json).await,
        Command::Node(command) => node::node(connect().await?, command, json).await,
        Command::Events { follow, audit } => events::events(connect().await?, follow, audit, json).await,
        Command::Webhook(command) => events::webhook(connect().await?, command, json).await,
        Command::Feed(command) => feeds::feed(connect().await?, command, json).await,
        Command::Backup(options) => backup::backup(options, connect(), json).await,
        Command::Restore(options) => backup::restore::<S>(options, json).await,
        Command::StorageKey(arguments::StorageKey::Rotate(state)) => storage_key::rotate::<S>(state, json).await,
        Command::Check(options) => deploy::check(&options.sources, json).await,
        Command::Plan { options, format, exit_code } => {
            let (client, stack) = deploy::prepare(&options, connect()).await?;
            plan::plan(client, stack, format, exit_code, json).await
        }
        Command::Render(options) => render::render(options, connect(), json).await,
        Command::Deploy(options) => {
            let (client, stack) = deploy::prepare(&options, connect()).await?;
            deploy::deploy(client, stack, &options.following, json).await
        }
        Command::Run(options) => {
            let options = options.into();
            let (client, stack) = deploy::prepare(&options, connect()).await?;
            deploy::run_job(client, stack, &options.following, json).await
        }
        Command::Promote(options) => deploy::promote(connect().await?, options, json).await,
        Command::Scale { stack, policy, following } => {
            deploy::scale(connect().await?, stack, policy, &following, json).await
        }
        Command::Restart(options) => maintenance::restart(connect().await?, options, json).await,
        Command::Rollback { stack, revision, allow_removal, following } => {
            revert::rollback(connect().await?, stack, revision, allow_removal, &following, json).await
        }
        Command::Destroy { stack, yes, following } => {
            revert::destroy(connect().await?, stack, yes, &following, json).await
        }
        Command::History { stack } => stacks::history(connect().await?, stack, json).await,
        Command::Status { stack, wait } => stacks::status(connect().await?, stack, wait, json).await,
        Command::Logs(mut options) => match options.service.take() {
            Some(service) => journal::show(connect().await?, service, options, json).await,
            None => logs::logs(connect().await?, options, json).await,
        },
        Command::Outputs { stack, reveal } => outputs::show(connect().await?, stack, reveal, json).await,
        Command::Params { stack } => outputs::params(connect().await?, stack, json).await,
        Command::Cancel { stack } => stacks::cancel(connect().await?, stack, json).await,
        Command::Modules { name } => modules::modules(name, json),
        Command::Exec(options) => exec::exec(connect().await?, options, json).await,
    }
}
