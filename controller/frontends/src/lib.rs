//! The front ends: they compile a user's files into a plan, and render its steps. They know nothing of nodes or runs.
//!
//! [`stack`] reads stack files, and `heat` reads Heat templates. [`compile`] picks between them. Both run the user's
//! templates, so the server and the command line call them only through a [`worker`] process.

mod heat;
pub mod input;
mod limits;
pub mod stack;
pub mod worker;

use std::collections::BTreeMap;
use std::sync::Arc;

use stoker_model::bundle::{Bundle, CloudOptions};
use stoker_model::names::GroupName;
use stoker_model::problem::{Location, Problem};
use stoker_plan::{Member, Recipe};

use crate::input::{Compiled, DeclaredParams, Input, Trigger};

/// This runs the user's templates, so outside tests only a worker calls it.
pub fn compile(input: Input) -> Result<(Compiled, Arc<dyn Recipe>), Problem> {
    if heat::is_template(input.main, &*input.sources) {
        if !input.stage.is_empty() {
            return Err(
                Location::new(input.main, 0).problem("--stage is for stack files; give a Heat template -e and --name")
            );
        }
        return heat::compile(&input);
    }
    let has_cloud_options = input.cloud.is_some_and(|options| *options != CloudOptions::default());
    if !input.environments.is_empty() || input.select.is_some() || has_cloud_options {
        let message = "-e, --select, --all, --unmanaged, --device, --balancer and --replace-after are for Heat templates, and this file has no `heat_template_version`";
        return Err(Location::new(input.main, 0).problem(message));
    }
    stack::compile(input)
}

/// The parameters that a stack declares.
pub fn declared_params(bundle: &Bundle) -> Result<DeclaredParams, Problem> {
    if heat::is_template(&bundle.main, bundle) { heat::declared_params(bundle) } else { stack::declared_params(bundle) }
}

/// The memory of a new revision. It follows from the `current` one, with the first member of each of its groups, or
/// else from a random `seed`.
pub fn remember(
    new: &Input,
    current: Option<(&Input, &BTreeMap<GroupName, Member>)>,
    seed: [u8; 32],
    trigger: Option<&Trigger>,
) -> Result<String, Problem> {
    if !heat::is_template(new.main, &*new.sources) {
        return match trigger {
            None => Ok(String::new()),
            Some(_) => Err(Location::new(new.main, 0)
                .problem("only a Heat template has scaling policies; deploy with another `count`")),
        };
    }
    heat::remember(new, current.filter(|(current, _)| !current.memory.is_empty()), seed, trigger)
}
