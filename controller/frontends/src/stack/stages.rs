//! A stack's `stages`: each has parameters of its own, and labels that all of its groups select.

use stoker_model::names::{self, Labels, StackName};
use stoker_model::problem::{Problem, suggestion};
use stoker_plan::GroupRule;
use stoker_plan::yaml::Node;

use super::declaration::Declarations;
use super::fields::Fields;
use super::{keys, scalar};

pub struct Stages(Vec<Stage>);

pub struct Stage {
    name: String,
    select: Labels,
    params: Vec<(String, Node)>,
}

impl Stages {
    /// Every stage is checked, so that a mistake in production's shows while staging is deployed.
    pub fn read(top: &Fields, declarations: &Declarations) -> Result<Self, Problem> {
        let entries = top.get("stages").map(Node::entries).transpose()?.unwrap_or_default();
        entries.iter().map(|(key, node)| Stage::read(key, node, declarations)).collect::<Result<_, _>>().map(Self)
    }

    pub fn names(&self) -> Vec<String> {
        self.0.iter().map(|stage| stage.name.clone()).collect()
    }

    /// `name` is empty if the operator has named none. That is an error if one `is_required` and the file has stages.
    pub fn pick(&self, name: &str, is_required: bool, top: &Fields) -> Result<Option<&Stage>, Problem> {
        let at = top.get("stages").map_or(&top.at, |node| &node.at);
        match (name, self.0.as_slice()) {
            ("", stages) if stages.is_empty() || !is_required => Ok(None),
            ("", _) => {
                Err(at.problem(format!("the stack has stages; pass --stage with one of: {}", self.names().join(", "))))
            }
            (_, []) => Err(at.problem(format!("--stage {name}: the stack has no `stages`"))),
            (_, stages) => {
                let unknown = || at.problem(format!("there is no stage `{name}`{}", suggestion(name, self.names())));
                stages.iter().find(|stage| stage.name == name).map(Some).ok_or_else(unknown)
            }
        }
    }
}

impl Stage {
    fn read(key: &Node, node: &Node, declarations: &Declarations) -> Result<Self, Problem> {
        let name: StackName = scalar::name(key)?;
        let fields = Fields::of(node, &keys::STAGE)?;
        let entries = |name| fields.get(name).map(Node::entries).transpose().map(Option::unwrap_or_default);
        let mut stage = Self { name: name.to_string(), select: Labels::new(), params: Vec::new() };
        for (key, value) in entries("select")? {
            let label = scalar::literal(key, scalar::text)?;
            let value = scalar::literal(value, scalar::text)?;
            names::check_label(&label, &value).map_err(|cause| key.at.problem(cause))?;
            stage.select.insert(label, value);
        }
        for (key, value) in entries("params")? {
            let param = scalar::literal(key, scalar::text)?;
            let declaration = declarations.get(&param, &key.at)?;
            if declaration.generated_length.is_some() {
                return Err(key.at.problem(format!("`{param}` has `generate`, so each stage gets a value of its own")));
            }
            declaration.check(value).map_err(|problem| super::params::about(&param, problem))?;
            stage.params.push((param, value.clone()));
        }
        Ok(stage)
    }

    pub fn param(&self, name: &str) -> Option<&Node> {
        self.params.iter().find(|(param, _)| param == name).map(|(_, value)| value)
    }

    pub fn stack_name(&self, name: &StackName, top: &Fields) -> Result<StackName, Problem> {
        format!("{name}-{}", self.name).parse().map_err(|bad| top.at.problem(format!("with its stage, {bad}")))
    }

    pub fn narrow(&self, group: &mut GroupRule) -> Result<(), Problem> {
        for (key, value) in &self.select {
            if let Some(own) = group.select.insert(key.clone(), value.clone()).filter(|own| own != value) {
                let stage = &self.name;
                return Err(group
                    .at
                    .problem(format!("the group selects {key}={own}, and the stage {stage} selects {key}={value}")));
            }
        }
        Ok(())
    }
}
