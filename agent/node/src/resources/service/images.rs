//! Has a step's container images on the node before any container is stopped.

use anyhow::Context;
use stoker_model::step::{Shell, Step};

use crate::attempt::{AttemptContext, Command, Failure};

/// In the order in which a container's unit looks for them.
const ENGINES: [&str; 2] = ["docker", "podman"];

pub async fn pull_missing(step: &Step, context: &mut AttemptContext) -> Result<(), Failure> {
    for service in step.services.iter().filter(|service| !service.image.is_empty() && !service.stopped) {
        let path = std::env::var_os("PATH").unwrap_or_default();
        let engine =
            ENGINES.into_iter().find(|engine| std::env::split_paths(&path).any(|folder| folder.join(engine).is_file()));
        let engine = engine
            .with_context(|| format!("{} is a container, and the node has neither Docker nor podman", service.unit))?;
        // podman pulls by itself. Docker's daemon does, with its own proxy.
        let shell = Shell { env: crate::proxy::variables()?, ..Shell::default() };
        let command = |verb: &[&str]| {
            Command::new([&[engine], verb, &[&service.image]].concat().into_iter().map(Into::into).collect(), &shell)
        };
        match command(&["image", "inspect"])?.run(engine, None, context.stop.arrived()).await {
            Err(failure) if failure.has_exit() => {
                context.log.note(format_args!("pulling {}", service.image));
                let pulled = command(&["pull"])?.run(engine, Some(&mut context.log), context.stop.arrived()).await;
                pulled.map_err(|failure| failure.context(&format!("cannot pull {}", service.image)))?;
            }
            inspected => inspected?,
        }
    }
    Ok(())
}
