//! The `stoker-agent` program. The controller holds it too, for `controller apply`.

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use stoker_node::state::StateDir;
use stoker_node::{apply, standalone};

use crate::arguments::{Arguments, Command};
use crate::{connection, dial, enrol, key, status, upgrade};

fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let state = StateDir::new(std::path::absolute(arguments.state_dir)?);
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build();
    let done = match arguments.command {
        Command::Join { token, options } => {
            let token = if token == "-" { std::io::read_to_string(std::io::stdin())? } else { token };
            runtime()?.block_on(enrol::join(&state, &token, options))
        }
        Command::Run => runtime()?.block_on(connection::run(state)),
        Command::Status => {
            let connected = runtime()?.block_on(status::show(&state))?;
            return Ok(if connected { ExitCode::SUCCESS } else { ExitCode::FAILURE });
        }
        Command::RotateKey => runtime()?.block_on(key::rotate(&state)),
        Command::Leave => runtime()?.block_on(enrol::leave(&state)),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "stoker-agent", &mut script);
            Ok(std::io::stdout().write_all(&script)?)
        }
        Command::Manual { folder } => Ok(clap_mangen::generate_to(Arguments::command(), folder)?),
        Command::Download { version } => runtime()?.block_on(upgrade::download(&state, version)),
        Command::Script => runtime()?.block_on(standalone::serve()),
        Command::Apply { attempt, resume } => {
            let runtime = runtime()?;
            let ended = runtime.block_on(apply::run(&state, &attempt, resume, async || dial::ping(&state).await));
            // A check that is still dialling must not keep the unit alive.
            runtime.shutdown_background();
            ended
        }
        Command::Become { user, command } => apply::become_user(&user, &command),
    };
    done.map(|()| ExitCode::SUCCESS)
}

pub fn main() -> ExitCode {
    stoker_logging::init();
    match run(Arguments::parse()) {
        Ok(status) => status,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
