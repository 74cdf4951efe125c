//! Reads one step.

use std::time::Duration;

use prost::Message;
use stoker_proto::check::Probe;
use stoker_proto::{Check, Shell, Step, job};

use super::fields::Fields;
use super::outline::{StepOutline, one_or_many};
use super::reader::Reader;
use super::{files, scalar, services};
use crate::plan::Rendered;
use crate::problem::Problem;
use crate::yaml::Node;

pub const KEYS: &[&str] = &[
    "nodes",
    "description",
    "files",
    "run",
    "script",
    "services",
    "check",
    "env",
    "user",
    "outputs",
    "once",
    "needs",
    "when",
    "timeout",
    "retries",
    "settle",
    "undo",
    "drain",
    "confirm",
    "rollout",
    "was",
];

const TIMEOUT: Duration = Duration::from_secs(30 * 60);
const SETTLE: Duration = Duration::from_secs(3);
const CHECK_TIMEOUT: Duration = Duration::from_secs(60);

/// The most that a step may render to for one node, `source` files apart.
const MAX_RENDERED: usize = 32 << 20;

pub struct ReadStep {
    pub rendered: Rendered,
    /// Positions of the steps in `needs`.
    pub needs: Vec<usize>,
}

pub fn read(reader: &mut Reader, outline: &StepOutline) -> Result<ReadStep, Problem> {
    let fields = &outline.fields;
    let needs = fields.get("needs").map(one_or_many).unwrap_or_default().iter().map(|need| {
        let name = need.text().ok_or_else(|| need.expected("a step's name"))?;
        reader.names.outline.step_above(name, reader.names.position).map_err(|message| need.at.problem(message))
    });
    let needs = needs.collect::<Result<Vec<_>, _>>()?;

    let rendered = reader.when(fields, |reader| {
        let mut step = parts(reader, outline)?;
        step.needs = needs.iter().map(|need| reader.id(*need).to_owned()).collect();
        step.needs.sort();
        if step.encoded_len() > MAX_RENDERED {
            return Err(fields.at.problem(format!(
                "the step renders to more than {} MiB; send large files with `source`",
                MAX_RENDERED >> 20
            )));
        }
        let timeout = reader.field(fields, "timeout", scalar::positive_duration)?.unwrap_or(TIMEOUT);
        let settle = reader.field(fields, "settle", scalar::duration)?.unwrap_or(SETTLE);
        if timeout <= settle && step.services.iter().any(|service| !service.stopped) && !reader.left_blanks() {
            return Err(fields.at.problem(format!(
                "the step would time out before its services had settled for {}",
                humantime::format_duration(settle)
            )));
        }
        Ok(Rendered {
            work: Some(job::Work::Apply(step)),
            undo: fields.get("undo").map(script).transpose()?.unwrap_or_default(),
            drain: fields.get("drain").map(script).transpose()?.unwrap_or_default(),
            confirm: reader.field(fields, "confirm", scalar::positive_duration)?.unwrap_or_default(),
            timeout,
            settle,
            retries: reader.field(fields, "retries", scalar::count)?.unwrap_or(0),
            ..Rendered::default()
        })
    })?;
    let (incomplete, uncertain, secrets) =
        (reader.left_blanks(), reader.uncertain, std::mem::take(&mut reader.secrets));
    Ok(ReadStep { rendered: Rendered { incomplete, uncertain, secrets, ..rendered.unwrap_or_default() }, needs })
}

fn parts(reader: &mut Reader, outline: &StepOutline) -> Result<Step, Problem> {
    let fields = &outline.fields;
    if ["files", "run", "script", "services", "check"].iter().all(|part| fields.get(part).is_none()) {
        return Err(fields.at.problem("a step needs at least one of: files, run, script, services, check"));
    }
    let run = match fields.at_most_one(&["run", "script"])? {
        Some(("run", node)) => script(node)?,
        Some((_, node)) => reader.with_source(node, |reader, path| reader.source_text(path, node))?.unwrap_or_default(),
        None => fields
            .refuse(&["outputs", "once", "undo"], "belongs to a script, and this step has no `run` or `script`")
            .map(|()| String::new())?,
    };
    let check = fields.get("check").map(|node| check(reader, node)).transpose()?.flatten();
    let checks_by_script =
        check.as_ref().is_some_and(|check| !matches!(check.probe, Some(Probe::Tcp(_) | Probe::Http(_))));
    if ["run", "script", "drain"].iter().all(|script| fields.get(script).is_none()) && !checks_by_script {
        fields
            .refuse(&["env", "user"], "applies to a step's scripts, and this step has none; a service takes its own")?;
    }
    if fields.get("services").is_none() {
        fields.refuse(&["drain"], "runs before a step's services stop, and this step has none")?;
    }
    let shell = Shell {
        env: fields.get("env").map(|node| reader.variables(node)).transpose()?.unwrap_or_default(),
        user: reader.public_field(fields, "user", scalar::account)?.unwrap_or_default(),
    };
    let owner = format!("{}.{}", reader.names.outline.name, reader.id(reader.names.position));
    Ok(Step {
        files: fields.get("files").map(|node| files::read(reader, node, &owner)).transpose()?.unwrap_or_default(),
        shell: Some(shell),
        run,
        once: reader.field(fields, "once", scalar::boolean)?.unwrap_or_default(),
        outputs: outline.outputs.iter().map(|output| output.name.clone()).collect(),
        services: fields
            .get("services")
            .map(|node| services::read(reader, node, &owner))
            .transpose()?
            .unwrap_or_default(),
        check,
        needs: Vec::new(),
    })
}

/// A script is never a template, so no value can become code.
fn script(node: &Node) -> Result<String, Problem> {
    node.text().filter(|text| !text.trim().is_empty()).map(Into::into).ok_or_else(|| node.expected("a script"))
}

fn check(reader: &mut Reader, node: &Node) -> Result<Option<Check>, Problem> {
    let Some(fields): Option<Fields> = reader.fields(node, "a check", &["tcp", "http", "run", "timeout"])? else {
        return Ok(Some(Check::default()));
    };
    let probe = match fields.one(&["tcp", "http", "run"])? {
        ("tcp", node) => Probe::Tcp(reader.known(node, scalar::socket_address)?.unwrap_or_default()),
        ("http", node) => Probe::Http(reader.known(node, scalar::url)?.unwrap_or_default()),
        (_, node) => Probe::Run(script(node)?),
    };
    let timeout = reader.field(&fields, "timeout", scalar::duration)?.unwrap_or(CHECK_TIMEOUT);
    Ok(Some(Check { probe: Some(probe), timeout_ms: timeout.as_millis() as u64 }))
}
