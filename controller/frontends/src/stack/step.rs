//! Reads one step, from its own keys or from its module's.

use std::time::Duration;

use stoker_model::job::{Disclosure, Work};
use stoker_model::problem::Problem;
use stoker_model::step::{Check, KillMode, Script, Shell, Step};
use stoker_plan::{Rendered, Rollout, Traffic};
use stoker_redaction::Secret;

use super::fields::Fields;
use super::nesting::{self, Conditions, Inherited};
use super::outline::{Entry, StepOutline};
use super::params::Params;
use super::reader::Reader;
use super::scalar::Expected;
use super::scope::Computed;
use super::{accounts, checks, files, keys, packages, scalar, scripts, services, sysctl, traffic};

const TIMEOUT: Duration = Duration::from_secs(30 * 60);
const SETTLE: Duration = Duration::from_secs(3);

/// The most that a step may render to for one node, `source` files apart.
const MAX_RENDERED: usize = 32 << 20;

/// The keys that a step with `once_per` cannot have.
const BESIDE_ONCE_PER: [&str; 17] = [
    "repositories",
    "packages",
    "user_groups",
    "users",
    "files",
    "validate",
    "sysctl",
    "services",
    "once",
    "undo",
    "unless",
    "drain",
    "check",
    "reboot",
    "confirm",
    "rollout",
    "traffic",
];

pub struct ReadStep {
    pub rendered: Rendered,

    pub computed: Computed,
}

/// Where a step's keys come from.
struct Keys<'a> {
    outline: &'a StepOutline,
    /// The module's, if it has one.
    params: Option<Params>,
    inherited: Fields,
}

impl<'a> Keys<'a> {
    fn new(reader: &mut Reader, outline: &'a StepOutline, inherited: &Inherited) -> Result<Self, Problem> {
        let Entry { fields, module, .. } = &outline.entry;
        let params =
            module.as_ref().map(|module| super::binding::bind(module, reader, fields.get("with"))).transpose()?;
        Ok(Self {
            outline,
            params,
            inherited: Fields { at: fields.at.clone(), what: fields.what, entries: inherited.clone() },
        })
    }

    /// Reads where the parts are: in the module if there is one.
    fn parts<T>(
        &self,
        reader: &mut Reader,
        read: impl FnOnce(&mut Reader, &Fields) -> Result<T, Problem>,
    ) -> Result<T, Problem> {
        match self.outline.entry.module.as_ref().zip(self.params.as_ref()) {
            Some((module, params)) => reader
                .inside(module, params, None, |reader| read(reader, &module.fields))
                .map_err(|problem| module.blame_user(problem)),
            None => read(reader, &self.outline.entry.fields),
        }
    }

    /// Reads where a key is that a step can say in place of its module.
    fn limit<T>(
        &self,
        reader: &mut Reader,
        name: &str,
        read: impl FnOnce(&mut Reader, &Fields) -> Result<T, Problem>,
    ) -> Result<T, Problem> {
        if self.inherited.get(name).is_some() {
            read(reader, &self.inherited)
        } else if self.outline.entry.fields.get(name).is_some() {
            read(reader, &self.outline.entry.fields)
        } else {
            self.parts(reader, read)
        }
    }

    fn traffic(&self, reader: &mut Reader) -> Result<Option<Traffic>, Problem> {
        let own = match self.outline.entry.fields.get("traffic").map(|node| traffic::read(reader, node)).transpose()? {
            Some(None) => return Ok(None),
            own => own.flatten(),
        };
        let read = |reader: &mut Reader, fields: &Fields| {
            fields.get("traffic").map_or(Ok(None), |node| traffic::read(reader, node))
        };
        let of_module = if self.params.is_some() { self.parts(reader, read)? } else { None };
        traffic::combine(own, of_module, reader)
    }

    fn scalar<T>(
        &self,
        reader: &mut Reader,
        name: &str,
        parse: fn(&str) -> Result<T, Expected>,
    ) -> Result<Option<T>, Problem> {
        self.limit(reader, name, |reader, fields| reader.field(fields, name, parse))
    }
}

/// Runs `read` where the step is written, unless its own condition or that of a module around it is false.
fn enter<T>(
    reader: &mut Reader,
    outline: &StepOutline,
    read: impl Fn(&mut Reader, &Inherited) -> Result<T, Problem>,
) -> Result<Option<T>, Problem> {
    nesting::enter(reader, &outline.parents, Conditions::Heeded, Vec::new(), &mut |reader, inherited| {
        nesting::with_item_of(&outline.entry, reader, |reader| {
            reader.when(&outline.entry.fields, |reader| read(reader, inherited))
        })
    })
}

pub fn read(reader: &mut Reader, outline: &StepOutline) -> Result<ReadStep, Problem> {
    let read = |reader: &mut Reader, inherited: &Inherited| {
        let keys = Keys::new(reader, outline, inherited)?;
        // A module that has nothing to do still has its outputs, such as the address of what stands in for it.
        Ok((work(reader, &keys)?, keys.parts(reader, |reader, _| computed(reader, outline))?))
    };
    let (read, reads_secret) = reader.tracking_secrets(|reader| enter(reader, outline, read))?;
    let reads_secret_results = reads_secret && !reader.seen.steps.is_empty();
    if reads_secret_results {
        reader.seen.secrets.extend(reader.names.scope.computed_secrets.iter().cloned().map(Secret::Text));
    }
    let (rendered, computed) = read.unwrap_or_default();
    let incomplete = reader.left_blanks();
    let uncertain = reader.seen.uncertain;
    let secrets = std::mem::take(&mut reader.seen.secrets);
    Ok(ReadStep {
        rendered: Rendered { incomplete, uncertain, secrets, reads_secret_results, ..rendered.unwrap_or_default() },
        computed,
    })
}

pub fn rollout(reader: &mut Reader, outline: &StepOutline) -> Result<Rollout, Problem> {
    let read = |reader: &mut Reader, fields: &Fields| super::rollout::read(reader, fields.get("rollout"));
    let own = outline.entry.fields.get("rollout");
    if own.is_some() || outline.parents.iter().any(|parent| parent.fields.get("rollout").is_some()) {
        // It holds for all of the step's nodes, whatever a condition says on one of them.
        let read = &mut |reader: &mut Reader, inherited: &Inherited| {
            let outer = inherited.iter().find(|(key, _)| key.text() == Some("rollout")).map(|(_, node)| node);
            nesting::with_item_of(&outline.entry, reader, |reader| {
                super::rollout::read(reader, outer.or(own)).map(Some)
            })
        };
        return Ok(nesting::enter(reader, &outline.parents, Conditions::Ignored, Vec::new(), read)?.unwrap_or_default());
    }
    // Under a false condition, `with` need not make sense.
    let of_module =
        |reader: &mut Reader, inherited: &Inherited| Keys::new(reader, outline, inherited)?.parts(reader, read);
    Ok(enter(reader, outline, of_module)?.unwrap_or_default())
}

/// It is one value for all of the step's nodes. It is empty while a parameter is not set.
pub fn once_per(reader: &mut Reader, outline: &StepOutline) -> Result<Option<String>, Problem> {
    let Some(node) = outline.parts().get("once_per") else { return Ok(None) };
    let why = "cannot go with `once_per`, which is for a script alone; put it in a step of its own";
    outline.parts().refuse(&BESIDE_ONCE_PER, why)?;
    outline.entry.fields.refuse(&BESIDE_ONCE_PER, why)?;
    let is_param_missing = reader.names.params.iter().any(|(_, param)| param.value.is_none() && !param.secret);
    let read = &mut |reader: &mut Reader, inherited: &Inherited| {
        nesting::with_item_of(&outline.entry, reader, |reader| {
            Keys::new(reader, outline, inherited)?.parts(reader, |reader, _| {
                match reader.tracking_secrets(|reader| reader.known(node, scalar::line))? {
                    (_, true) => {
                        Err(node.at.problem("`once_per` is shown in plans and messages, so it cannot hold a secret"))
                    }
                    (value, false) => Ok(value),
                }
            })
        })
    };
    match nesting::enter(reader, &outline.parents, Conditions::Ignored, Vec::new(), read)? {
        None if !is_param_missing => Err(node.at.problem("`once_per` can read only `params`")),
        value => Ok(Some(value.unwrap_or_default())),
    }
}

/// Whether the step's condition, and its module's, may be true. Nothing else of the step is rendered.
pub fn applies(reader: &mut Reader, outline: &StepOutline) -> Result<bool, Problem> {
    let has_condition = |entry: &Entry| {
        entry.fields.get("when").is_some()
            || entry.module.as_ref().is_some_and(|module| module.fields.get("when").is_some())
    };
    if !has_condition(&outline.entry) && !outline.parents.iter().any(|parent| has_condition(parent)) {
        return Ok(true);
    }
    let of_module = |reader: &mut Reader, inherited: &Inherited| match &outline.entry.module {
        Some(module) if module.fields.get("when").is_some() => {
            Keys::new(reader, outline, inherited)?.parts(reader, |reader, fields| reader.when(fields, |_| Ok(())))
        }
        _ => Ok(Some(())),
    };
    Ok(enter(reader, outline, of_module)?.flatten().is_some())
}

/// Whether one of those conditions reads nodes.
pub fn picks_nodes(reader: &mut Reader, outline: &StepOutline) -> Result<bool, Problem> {
    applies(reader, outline).map(|_| reader.seen.reads_nodes)
}

/// Gives `None` if the module's own condition is false.
fn work(reader: &mut Reader, keys: &Keys) -> Result<Option<Rendered>, Problem> {
    let own = &*keys.outline.entry.fields;
    // The step's own checks are outside the module's condition, and the module's are inside.
    let own_checks = own.get("check").map(|node| checks::read(reader, node)).transpose()?;
    let parts = keys.parts(reader, |reader, fields| {
        let read = |reader: &mut Reader| {
            let checks = match (own_checks, fields.get("check")) {
                (Some(own), _) => own,
                (None, Some(node)) => checks::read(reader, node)?,
                (None, None) => Vec::new(),
            };
            let (step, disclosure) = parts(reader, fields, keys.outline, checks)?;
            let mut hook = |name| fields.get(name).map_or(Ok(String::new()), |node| scripts::inline(reader, node));
            Ok((step, disclosure, hook("undo")?, hook("drain")?))
        };
        if keys.params.is_some() { reader.when(fields, read) } else { read(reader).map(Some) }
    })?;
    let Some((mut step, disclosure, undo, drain)) = parts else { return Ok(None) };
    // One that is named twice is listed twice, since the list is a part of the step's fingerprint.
    let outline = reader.names.outline;
    let named = keys.outline.needs.iter().copied().filter(|need| !outline.steps[*need].has_once_per());
    let inherited = outline.needs_on_node(keys.outline).into_iter().filter(|need| !keys.outline.needs.contains(need));
    step.needs = named.chain(inherited).map(|need| reader.id(need).to_owned()).collect();
    step.needs.sort();
    if crate::limits::encoded_size(&step) > MAX_RENDERED {
        return Err(own.at.problem(format!(
            "the step renders to more than {} MiB; send large files with `source`",
            MAX_RENDERED >> 20
        )));
    }
    let timeout = keys.scalar(reader, "timeout", scalar::positive_duration)?.unwrap_or(TIMEOUT);
    let settle = keys.scalar(reader, "settle", scalar::duration)?.unwrap_or(SETTLE);
    if timeout <= settle && step.services.iter().any(|service| !service.stopped) && !reader.left_blanks() {
        return Err(own.at.problem(format!(
            "the step would time out before its services had settled for {}",
            humantime::format_duration(settle)
        )));
    }
    let confirm = keys.scalar(reader, "confirm", scalar::duration)?.unwrap_or_default();
    let reboot = keys.scalar(reader, "reboot", scalar::boolean)?.unwrap_or_default();
    if reboot && !confirm.is_zero() {
        return Err(own.at.problem("`confirm` cannot revert a reboot; put the two in steps of their own"));
    }
    let traffic = keys.traffic(reader)?;
    Ok(Some(Rendered {
        work: Some(Work::Apply(step)),
        disclosure,
        traffic,
        timeout,
        settle,
        undo,
        drain,
        confirm,
        reboot,
        retries: keys.scalar(reader, "retries", scalar::count)?.unwrap_or(0),
        ..Rendered::default()
    }))
}

/// The keys of which a step needs at least one.
const SUBSTANCE: [&str; 13] = [
    "packages",
    "files",
    "run",
    "script",
    "services",
    "check",
    "reboot",
    "repositories",
    "users",
    "user_groups",
    "sysctl",
    "traffic",
    "validate",
];

fn parts(
    reader: &mut Reader,
    fields: &Fields,
    outline: &StepOutline,
    checks: Vec<Check>,
) -> Result<(Step, Disclosure), Problem> {
    refuse_idle_keys(fields, outline)?;
    // It is a part of files' names.
    let owner = format!("{}.{}", reader.names.outline.name, reader.id(reader.names.position).replace('/', "."));
    let mut step = Step { checks, script: script(reader, fields, outline)?, ..Step::default() };
    let (env, secret_variables) =
        fields.get("env").map(|node| reader.variables_and_secret_ones(node)).transpose()?.unwrap_or_default();
    step.shell = Shell {
        kill_mode: KillMode::All,
        env,
        user: reader.public_field(fields, "user", scalar::account)?.unwrap_or_default(),
    };
    // Files come before services, which must know whether one of them asks for a reload.
    for keys::Key(name, ..) in &keys::PARTS {
        let Some(node) = fields.get(name) else { continue };
        match *name {
            "repositories" => step.repositories = packages::repositories(reader, node)?,
            "packages" => step.packages = reader.in_public(node, |reader| packages::read(reader, node))?,
            "user_groups" => step.user_groups = accounts::groups(reader, node)?,
            "users" => step.users = accounts::users(reader, node)?,
            "files" => files::read(reader, node, &owner, &mut step)?,
            "validate" => step.validate = scripts::inline(reader, node)?,
            "sysctl" => step.sysctls = reader.in_public(node, |reader| sysctl::read(reader, node))?,
            "services" => services::read(reader, node, &owner, &mut step)?,
            _ => {}
        }
    }
    step.files.extend(sysctl::boot_file(&step.sysctls, &owner));
    services::tie_instances(&mut step);
    Ok((step, Disclosure { shows_scripts: true, secret_variables }))
}

/// Refuses a step that has nothing to do, and the keys that would have no effect.
fn refuse_idle_keys(fields: &Fields, outline: &StepOutline) -> Result<(), Problem> {
    let has_any = |names: &[&str]| names.iter().any(|name| fields.get(name).is_some());
    if !has_any(&SUBSTANCE) {
        return Err(fields.at.problem(format!("a step needs `use`, or at least one of: {}", SUBSTANCE.join(", "))));
    }
    if !has_any(&["run", "script", "drain", "traffic", "validate"])
        && !fields.get("check").is_some_and(checks::may_have_script)
    {
        fields
            .refuse(&["env", "user"], "applies to a step's scripts, and this step has none; a service takes its own")?;
    }
    if !has_any(&["services", "reboot"]) && outline.entry.fields.get("reboot").is_none() {
        fields
            .refuse(&["drain"], "runs before a step's services stop or before its reboot, and this step has neither")?;
    }
    Ok(())
}

fn script(reader: &mut Reader, fields: &Fields, outline: &StepOutline) -> Result<Script, Problem> {
    let outputs: Vec<_> =
        outline.outputs.iter().filter(|output| output.value.is_none()).map(|output| output.name.clone()).collect();
    let written_outputs: &[_] = if outputs.is_empty() { &[] } else { &["outputs"] };
    let run = match fields.at_most_one(&["run", "script"])? {
        Some(("run", node)) => scripts::inline(reader, node)?,
        Some((_, node)) => scripts::from_file(reader, node)?,
        None => {
            let keys = [written_outputs, &["once", "once_per", "undo", "unless"]].concat();
            fields.refuse(&keys, "belongs to a script, and this step has no `run` or `script`")?;
            String::new()
        }
    };
    let unless = fields.get("unless").map(|node| scripts::inline(reader, node)).transpose()?;
    if unless.is_some() {
        let why = "cannot go with `unless`, which alone says whether the script runs";
        fields.refuse(&[written_outputs, &["once"]].concat(), why)?;
    }
    let once = reader.field(fields, "once", scalar::boolean)?.unwrap_or_default();
    Ok(Script { run, once, outputs, unless: unless.unwrap_or_default() })
}

/// The outputs that are expressions.
fn computed(reader: &mut Reader, outline: &StepOutline) -> Result<Computed, Problem> {
    let mut computed = Computed::new();
    for (output, node) in outline.outputs.iter().filter_map(|output| Some((output, output.value.as_ref()?))) {
        let (value, tainted) = reader.tracking_secrets(|reader| reader.json(node))?;
        if output.secret {
            reader.seen.secrets.extend(crate::input::leaves(&value).into_iter().map(Secret::Text));
        }
        computed.insert(output.name.clone(), (value, tainted));
    }
    Ok(computed)
}
