mod cloud;
mod language;
mod resources;

use std::collections::BTreeMap;

use serde_json::Value as Json;
use stoker_model::bundle::Bundle;
use stoker_model::facts::Facts;
use stoker_model::problem::Problem;
use stoker_plan::{Member, Members};

use crate::input::{Compiled, Given, Input};
use crate::stack::library;

/// A revision. Its first file is the template, and one called `env…` is an environment.
struct Stack {
    bundle: Bundle,
    given: Given,
}

/// Each server's node is named after its position.
fn members(compiled: &Compiled) -> Members {
    let (labels, facts) = <(stoker_model::names::Labels, Facts)>::default();
    let node = |at: usize| Member {
        name: format!("n{at}").parse().unwrap(),
        address: format!("192.0.2.{at}"),
        labels: labels.clone(),
        facts: facts.clone().into(),
        index: 0,
    };
    (1..=compiled.plan.groups.len()).map(|at| vec![node(at)]).collect()
}

impl Stack {
    fn new(files: &[(&str, &str)], params: &[(&str, &str)]) -> Self {
        let versioned = |(name, text): &(&str, &str)| match name.ends_with(".yaml")
            && !name.starts_with("env")
            && !text.contains("heat_template_version")
        {
            true => (name.to_string(), format!("heat_template_version: wallaby\n{text}")),
            false => (name.to_string(), text.to_string()),
        };
        let environments =
            files.iter().filter(|(name, _)| name.starts_with("env")).map(|(name, _)| name.to_string()).collect();
        let main = files[0].0.into();
        let modules = [
            "firewall/firewall.nft.j2",
            "firewall/guard.sh",
            "firewall/module.yaml",
            "haproxy/haproxy.cfg.j2",
            "haproxy/module.yaml",
            "haproxy/traffic.sh",
        ];
        let modules = modules
            .map(|file| format!("{}/{file}", library::FOLDER))
            .map(|path| (path.clone(), library::text(&path).unwrap().unwrap()));
        let texts = files.iter().map(versioned).chain(modules).collect();
        let mut given = Given::default();
        params.iter().for_each(|(name, value)| given.add_option(name, value));
        Self {
            bundle: Bundle {
                main,
                texts,
                environments,
                select: Some(Default::default()),
                cloud: Some(Default::default()),
                ..Bundle::default()
            },
            given,
        }
    }

    fn input(&self) -> Input<'_> {
        Input::stored(&self.bundle, None, &self.given)
    }

    /// As the controller makes it of the revision before.
    fn after(mut self, before: Option<&Self>, seed: u8) -> Result<Self, Problem> {
        let members_of = |before: &Self| {
            let compiled = before.compile().unwrap();
            BTreeMap::from_iter(
                compiled.plan.groups.iter().map(|rule| rule.name.clone()).zip(members(&compiled).into_iter().flatten()),
            )
        };
        let before = before.map(|before| (before.input(), members_of(before)));
        self.bundle.memory = super::remember(
            &self.input(),
            before.as_ref().map(|(input, members_of)| (input, members_of)),
            [seed; 32],
            None,
        )?;
        Ok(self)
    }

    fn compile(&self) -> Result<Compiled, Problem> {
        crate::compile(self.input()).map(|(compiled, _)| compiled)
    }

    /// The output `o`, once the servers have their nodes.
    fn output(&self) -> Result<Json, Problem> {
        let (compiled, recipe) = crate::compile(self.input())?;
        compiled.warnings.first().cloned().map_or(Ok(()), Err)?;
        let outputs =
            recipe.bind(&stoker_plan::RenderContext { members: members(&compiled), ..Default::default() }).outputs()?;
        Ok(outputs.into_iter().find(|output| output.name == "o").unwrap().value)
    }
}

fn output(files: &[(&str, &str)]) -> Result<Json, Problem> {
    Stack::new(files, &[]).after(None, 1)?.output()
}

#[track_caller]
fn assert_refused(outcome: Result<Json, Problem>, cause: &str) {
    let refusal = outcome.unwrap_err().to_string();
    assert!(refusal.contains(cause), "{refusal}");
}
