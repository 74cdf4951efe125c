//! No Heat template makes the front end panic, while it is compiled or while its functions are evaluated.
#![no_main]

use stoker_frontends::input::{Given, Input};
use stoker_model::bundle::Bundle;
use stoker_model::problem::Problem;
use stoker_plan::{Member, RenderContext};

fn member(number: usize) -> Member {
    let name = format!("n{number}").parse().expect("it is a valid name");
    Member { name, address: "192.0.2.1".into(), labels: Default::default(), facts: Default::default(), index: 0 }
}

fn evaluate(template: &str) -> Result<(), Problem> {
    let texts = [("a.yaml".into(), template.into())].into();
    let mut bundle = Bundle { main: "a.yaml".into(), texts, select: Some(Default::default()), ..Bundle::default() };
    let given = Given::default();
    bundle.memory = stoker_frontends::remember(&Input::stored(&bundle, None, &given), None, [1; 32])?;
    let (compiled, recipe) = stoker_frontends::compile(Input::stored(&bundle, None, &given))?;
    let members = (0..compiled.plan.groups.len()).map(|number| vec![member(number)]).collect();
    let render = recipe.bind(&RenderContext { members, ..RenderContext::default() });
    for step in 0..compiled.plan.steps.len().min(20) {
        drop(render.step(step, &member(0)));
    }
    render.outputs().map(drop)
}

libfuzzer_sys::fuzz_target!(|template: &str| drop(evaluate(template)));
