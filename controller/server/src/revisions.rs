//! Makes a revision from a request, in the light of the stack's current one.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::Value as Json;
use stoker_frontends::input::{DeclaredParams, Trigger};
use stoker_frontends::worker::{Failure, Remember};
use stoker_model::bundle::{Bundle, CloudOptions};
use stoker_model::names::{StackName, some_of};
use stoker_model::problem::suggestion;
use stoker_model::random;
use stoker_plan::{Plan, stand_in};
use stoker_proto::{DeployRequest, OmittedParams, Params, ScaleRequest};
use stoker_redaction::{Masker, SecretSet};
use stoker_scheduler::records::Revision;
use stoker_scheduler::{NodeFilter, RunRequest, Scheduler, Stack};
use stoker_store::Store;
use tonic::Status;

use super::access::Call;
use super::engine::Engine;
use super::plans;
use super::redaction::with_masker;
use super::renderer::{Renderer, render_failed};
use super::status::{check_labels, internal, invalid, refused};

/// A request to deploy, compiled.
pub struct Submission {
    pub run_request: RunRequest,
    pub name: StackName,
    pub revision: Revision,
    pub plan: Plan,
    pub roll_back: bool,
    /// As in a [`stoker_scheduler::Deployment`].
    pub first_generated: Vec<String>,
}

/// A revision, with its declared parameters.
struct Declared {
    revision: Revision,
    params: DeclaredParams,
    /// As in a [`Submission`].
    first_generated: Vec<String>,
}

impl Declared {
    /// If its declarations cannot be read, every parameter is taken for a secret.
    async fn new(revision: Revision, renderer: &Renderer) -> Result<Self, Status> {
        let params = match renderer.declared_params(revision.bundle.clone()).await {
            Err(Failure::Problem(_)) => DeclaredParams::new(),
            params => params.map_err(render_failed)?,
        };
        Ok(Self { params, revision, first_generated: Vec::new() })
    }

    fn is_secret(&self, name: &str) -> bool {
        self.params.get(name).is_none_or(|param| param.is_secret)
    }
}

#[derive(Clone)]
pub struct Revisions {
    pub engine: Engine,
    pub store: Store,
    pub renderer: Renderer,
}

impl Revisions {
    /// The parameters that the stack's current revision was given, without the secret ones.
    pub async fn given_params(&self, call: &Call, name: &StackName) -> Result<Params, Status> {
        let Some(current) = self.current_revision(call, name).await? else { return Ok(Params::default()) };
        let public = current.revision.params.iter().filter(|(name, _)| !current.is_secret(name));
        Ok(Params { params: public.map(|(name, value)| (name.clone(), value.to_string())).collect() })
    }

    async fn current_revision(&self, call: &Call, name: &StackName) -> Result<Option<Declared>, Status> {
        let asked = name.clone();
        let access = call.access();
        let current = move |scheduler: &Scheduler| {
            scheduler.may_change(&access, &asked).map(|()| {
                scheduler.stack(&asked).map_or(0, |stack| if stack.is_job() { 0 } else { stack.latest_revision() })
            })
        };
        match self.engine.look(current).await?.map_err(refused)? {
            0 => Ok(None),
            current => {
                let revision = self.store.revision(name, current).await.map_err(internal)?;
                Declared::new(revision, &self.renderer.for_operator(&call.operator.name)).await.map(Some)
            }
        }
    }

    /// The stack's current revision, and the request's with the parameters that carry over. No template is run.
    async fn current_and_new(
        &self,
        call: &Call,
        name: &StackName,
        request: &mut DeployRequest,
    ) -> Result<(Option<Declared>, Declared), Status> {
        let omitted = request.omitted_params();
        let parse = |(name, json): (String, String)| {
            Ok((name, serde_json::from_str(&json).map_err(|_| invalid("a parameter is not JSON"))?))
        };
        let params = std::mem::take(&mut request.params).into_iter().map(parse).collect::<Result<_, Status>>()?;
        let renderer = self.renderer.for_operator(&call.operator.name);
        let mut revision = Revision { bundle: request.bundle.take().unwrap_or_default().into(), params };
        // An older client must not get a revision whose security groups are left open.
        if revision.bundle.select.is_some() {
            revision.bundle.cloud.get_or_insert_default();
        }
        let current = self.current_revision(call, name).await?;
        let mut new = match &current {
            Some(current)
                if current.revision.bundle.texts == revision.bundle.texts
                    && current.revision.bundle.main == revision.bundle.main =>
            {
                Declared { revision, params: current.params.clone(), first_generated: Vec::new() }
            }
            _ => Declared::new(revision, &renderer).await?,
        };
        self.fill_generated(call, name, current.as_ref(), &mut new, &request.rotate).await?;
        if let Some(current) = &current {
            refuse_other_stage(name, &current.revision.bundle, &new.revision.bundle)?;
            carry_params(current, &mut new, omitted)?;
            if let (Some(old), Some(new)) = (&current.revision.bundle.cloud, &mut new.revision.bundle.cloud) {
                carry_cloud_options(old, new, omitted)?;
            }
        }
        Ok((current, new))
    }

    /// The current revision and the request's, with the same stand-ins for the secrets of both.
    pub async fn with_stand_ins(
        &self,
        call: &Call,
        name: &StackName,
        request: &mut DeployRequest,
    ) -> Result<(Option<Revision>, Revision), Status> {
        let (current, new) = self.current_and_new(call, name, request).await?;
        let hide = |mut declared: Declared| {
            let secret: Vec<_> =
                declared.revision.params.keys().filter(|name| declared.is_secret(name)).cloned().collect();
            for name in secret {
                declared.revision.params[&name] = stand_in(&declared.revision.params[&name]);
            }
            declared.revision
        };
        let mut new = hide(new);
        for (_, value) in new.params.iter_mut().filter(|(name, _)| request.rotate.contains(name)) {
            *value = "StandInForASecretThatIsRotated00".into();
        }
        Ok((current.map(hide), new))
    }

    pub async fn submission(&self, call: &Call, mut request: DeployRequest) -> Result<Submission, Status> {
        let name: StackName = request.name.parse().map_err(invalid)?;
        let (current, new) = self.current_and_new(call, &name, &mut request).await?;
        let renderer = self.renderer.for_operator(&call.operator.name);
        let mut what = current.as_ref().map_or("first deployment".into(), |current| differences(current, &new));
        if !request.rerun.is_empty() {
            what += &format!("; rerun {}", some_of(request.rerun.iter().map(String::as_str)));
        }
        let run_request = RunRequest { what, ..run_request(call, request.clone())? };
        let asked = name.clone();
        let seed = random().map_err(internal)?;
        let look = move |scheduler: &Scheduler| {
            let left = scheduler.stack(&asked).ok().filter(|stack| stack.record.current == 0 && !stack.is_gone());
            (
                scheduler.stack(&asked).map(|stack| stack.members.firsts(scheduler.fleet())).unwrap_or_default(),
                left.and_then(|stack| stack.record.revisions.keys().next_back().copied()),
            )
        };
        // What a `destroy` has failed to remove is still of the last revision.
        let (members, current) = match self.engine.look(look).await? {
            (members, Some(last)) => (members, Some(self.store.revision(&name, last).await.map_err(internal)?)),
            (members, None) => (members, current.map(|current| current.revision)),
        };
        let mut revision = new.revision;
        revision.bundle.memory = match current {
            // The same sources keep the same memory, and so stay the same revision.
            Some(current) if has_same_sources(&current, &revision) => current.bundle.memory,
            current => {
                let new = plans::files(&name, revision.clone());
                let current = current.map(|current| plans::files(&name, current));
                renderer
                    .remember(Remember { new, current, members, seed, trigger: None })
                    .await
                    .map_err(render_failed)?
            }
        };
        let compiled = renderer.compile(plans::files(&name, revision.clone())).await.map_err(render_failed)?;
        let what = self.masked(run_request.what.clone(), &name, &revision, &compiled.plan).await?;
        let run_request = RunRequest { timeout: run_request.timeout.or(compiled.timeout), what, ..run_request };
        let roll_back = compiled.rolls_back && !request.no_rollback;
        Ok(Submission {
            run_request,
            name,
            revision,
            plan: compiled.plan,
            roll_back,
            first_generated: new.first_generated,
        })
    }

    /// The current revision, after one of its scaling policies has been applied.
    pub async fn scaled(&self, call: &Call, request: ScaleRequest) -> Result<Submission, Status> {
        let ScaleRequest { run, stack, policy, timeout_ms } = request;
        let look = |stack: &stoker_scheduler::Stack| {
            (stack.record.name.clone(), !stack.is_paused() && stack.record.candidate.is_none())
        };
        let (name, is_settled) = self.engine.look_at_stack(call.access(), stack, look).await?;
        let current = if is_settled { self.current_revision(call, &name).await? } else { None };
        let unsettled =
            || Status::failed_precondition(format!("{name} cannot be scaled until a deploy of it has succeeded"));
        let mut revision = current.ok_or_else(unsettled)?.revision;

        let renderer = self.renderer.for_operator(&call.operator.name);
        let what = format!("scaled by {policy}");
        let trigger = Some(Trigger { policy, at: self.engine.look(|scheduler| scheduler.now().wall).await? });
        let files = || plans::files(&name, revision.clone());
        let remember =
            Remember { new: files(), current: Some(files()), members: Default::default(), seed: [0; 32], trigger };
        revision.bundle.memory = renderer.remember(remember).await.map_err(render_failed)?;
        let compiled = renderer.compile(plans::files(&name, revision.clone())).await.map_err(render_failed)?;
        // The policy asks for servers to go, and a server that is down must not keep the group from growing.
        let run_request = RunRequest {
            timeout: timeout_ms.map(Duration::from_millis).or(compiled.timeout),
            allow_removal: true,
            skip_offline: true,
            what,
            ..call.run_request(&run)?
        };
        Ok(Submission {
            run_request,
            name,
            revision,
            plan: compiled.plan,
            roll_back: compiled.rolls_back,
            first_generated: Vec::new(),
        })
    }

    /// Gives each parameter with `generate` the value that it has had, or a new one.
    async fn fill_generated(
        &self,
        call: &Call,
        name: &StackName,
        current: Option<&Declared>,
        new: &mut Declared,
        rotate: &[String],
    ) -> Result<(), Status> {
        let generated = || new.params.iter().filter_map(|(name, param)| Some((name, param.generated_length?)));
        for param in rotate {
            if generated().all(|(name, _)| name != param) {
                let hint = suggestion(param, generated().map(|(name, _)| name));
                return Err(invalid(format!("--rotate: no parameter `{param}` has `generate`{hint}")));
            } else if new.revision.params.contains_key(param) {
                return Err(invalid(format!("--rotate: `{param}` is given a value too")));
            }
        }
        let lacking: Vec<_> = generated().filter(|(name, _)| !new.revision.params.contains_key(*name)).collect();
        let mut kept = current.map(|current| current.revision.params.clone()).unwrap_or_default();
        // A `once` script may have used the value that was made for another revision since the last `destroy`.
        let is_missing = |kept: &serde_json::Map<_, _>| lacking.iter().any(|(name, _)| !kept.contains_key(*name));
        if current.is_some() && is_missing(&kept) {
            let access = call.access();
            let look = move |stack: &Stack| stack.revisions_since_destroy(&access);
            let renderer = self.renderer.for_operator(&call.operator.name);
            for number in self.engine.look_at_stack(call.access(), name.to_string(), look).await?.into_iter().rev() {
                let earlier = self.store.revision(name, number).await.map_err(internal)?;
                let Declared { revision, params, .. } = Declared::new(earlier, &renderer).await?;
                let was_generated =
                    |name: &String| params.get(name).is_some_and(|param| param.generated_length.is_some());
                kept = revision.params.into_iter().filter(|(name, _)| was_generated(name)).chain(kept).collect();
                if !is_missing(&kept) {
                    break;
                }
            }
        }
        for (param, length) in lacking {
            let value = match kept.remove(param).filter(|value| value.is_string() && !rotate.contains(param)) {
                Some(value) => value,
                None => {
                    new.first_generated.extend((!rotate.contains(param)).then(|| param.clone()));
                    generate(length).map_err(internal)?.into()
                }
            };
            new.revision.params.insert(param.clone(), value);
        }
        new.revision.params.sort_keys();
        Ok(())
    }

    /// For the history's line about a revision, since an ordinary parameter may have been given a secret.
    async fn masked(
        &self,
        mut what: String,
        name: &StackName,
        revision: &Revision,
        plan: &Plan,
    ) -> Result<String, Status> {
        if !what.contains('=') {
            return Ok(what);
        }
        let stack = name.clone();
        let mut secrets =
            self.engine.look_at_state(move |state| state.secrets.of_stack(&stack, &state.scheduler)).await?;
        secrets.sets.extend(SecretSet::new(plan.secrets.iter().cloned()));
        let names = revision.params.keys().map(|param| format!("{param}="));
        secrets.public_names.extend(names.chain(revision.params.keys().map(|param| format!("{param} changed"))));
        secrets.public_names.extend(revision.bundle.texts.keys().chain(revision.bundle.sources.keys()).cloned());
        let mask = move |masker: Masker| {
            masker.mask(&mut what);
            what
        };
        with_masker(secrets, mask).await
    }
}

pub fn run_request(call: &Call, request: DeployRequest) -> Result<RunRequest, Status> {
    Ok(RunRequest {
        timeout: request.timeout_ms.map(Duration::from_millis),
        skip_offline: request.skip_offline,
        allow_removal: request.allow_removal,
        remove: request.remove,
        limit: node_filter(request.limit)?,
        rerun: request.rerun,
        ..call.run_request(&request.run)?
    })
}

pub fn node_filter(filter: Option<stoker_proto::NodeFilter>) -> Result<NodeFilter, Status> {
    let stoker_proto::NodeFilter { names, labels } = filter.unwrap_or_default();
    check_labels(&labels)?;
    Ok(NodeFilter { names: names.iter().map(|name| name.parse()).collect::<Result<_, _>>().map_err(invalid)?, labels })
}

/// Letters and digits, which need no quoting in a URL, a shell or a settings file. Each is equally likely.
fn generate(length: usize) -> anyhow::Result<String> {
    let mut secret = String::new();
    while secret.len() < length {
        secret.extend(random::<64>()?.into_iter().filter(u8::is_ascii_alphanumeric).map(char::from));
    }
    secret.truncate(length);
    Ok(secret)
}

/// `--name` could otherwise send one stage's values to another's stack.
fn refuse_other_stage(name: &StackName, current: &Bundle, new: &Bundle) -> Result<(), Status> {
    if current.stage.is_empty() || new.stage.is_empty() || current.stage == new.stage {
        return Ok(());
    }
    Err(Status::failed_precondition(format!(
        "{name} is of the stage {}, and these values are for {}",
        current.stage, new.stage
    )))
}

fn has_same_sources(one: &Revision, other: &Revision) -> bool {
    one.params == other.params && Bundle { memory: other.bundle.memory.clone(), ..one.bundle.clone() } == other.bundle
}

/// A parameter that was given, is still declared and is now left out never goes back to its default silently.
fn carry_params(current: &Declared, new: &mut Declared, omitted: OmittedParams) -> Result<(), Status> {
    let left_out = current
        .revision
        .params
        .iter()
        .filter(|(name, _)| new.params.contains_key(*name) && !new.revision.params.contains_key(*name));
    let left_out: Vec<_> = left_out.map(|(name, value)| (name.clone(), value.clone())).collect();
    match omitted {
        OmittedParams::Reuse => {
            if let Some((name, _)) = left_out.iter().find(|(name, _)| current.is_secret(name) && !new.is_secret(name)) {
                return Err(Status::failed_precondition(format!(
                    "`{name}` is no longer declared secret, so its secret value is not reused; give it again"
                )));
            }
            new.revision.params.extend(left_out);
        }
        OmittedParams::Refuse if !left_out.is_empty() => {
            return Err(refuse_left_out(&Vec::from_iter(left_out.iter().map(|(name, _)| name.as_str()))));
        }
        OmittedParams::Refuse | OmittedParams::Reset => {}
    }
    new.revision.params.sort_keys();
    Ok(())
}

/// As for a parameter. Forgetting `--unmanaged security-groups` would otherwise put a firewall on the nodes.
fn carry_cloud_options(old: &CloudOptions, new: &mut CloudOptions, omitted: OmittedParams) -> Result<(), Status> {
    let mut kept = new.clone();
    kept.leaves_security_groups |= old.leaves_security_groups;
    // These two exclude each other.
    if !new.leaves_balancers && new.balancer.is_none() {
        kept.leaves_balancers = old.leaves_balancers;
        kept.balancer.clone_from(&old.balancer);
    }
    if new.devices.is_empty() {
        kept.devices.clone_from(&old.devices);
    }
    kept.replace_after = new.replace_after.or(old.replace_after);
    let options = [
        ("--unmanaged security-groups", kept.leaves_security_groups != new.leaves_security_groups),
        ("--unmanaged balancers", kept.leaves_balancers != new.leaves_balancers),
        ("--balancer", kept.balancer != new.balancer),
        ("--device", kept.devices != new.devices),
        ("--replace-after", kept.replace_after != new.replace_after),
    ];
    let left_out =
        Vec::from_iter(options.into_iter().filter_map(|(option, is_left_out)| is_left_out.then_some(option)));
    match omitted {
        OmittedParams::Reuse => *new = kept,
        OmittedParams::Refuse if !left_out.is_empty() => return Err(refuse_left_out(&left_out)),
        OmittedParams::Refuse | OmittedParams::Reset => {}
    }
    Ok(())
}

fn refuse_left_out(names: &[&str]) -> Status {
    let names = Vec::from_iter(names.iter().map(|name| format!("`{name}`"))).join(", ");
    let advice = "pass --reuse-params to keep what was given, or --reset-params to go back to the default";
    Status::failed_precondition(format!("the last deploy gave {names}, and this one does not; {advice}"))
}

/// For the history: the parameters and files that differ.
fn differences(old: &Declared, new: &Declared) -> String {
    let before = &old.revision;
    let after = &new.revision;
    let names: BTreeSet<_> = before
        .params
        .keys()
        .chain(after.params.keys())
        .filter(|name| before.params.get(*name) != after.params.get(*name))
        .collect();
    let params = names.into_iter().map(|name| match after.params.get(name) {
        None => format!("{name} unset"),
        Some(value) if new.is_secret(name) || value.to_string().len() > 60 => format!("{name} changed"),
        Some(Json::String(text)) => format!("{name}={text}"),
        Some(value) => format!("{name}={value}"),
    });
    let texts = after
        .bundle
        .texts
        .iter()
        .filter(|(path, text)| before.bundle.texts.get(*path) != Some(text))
        .map(|(path, _)| path);
    let sources = after
        .bundle
        .sources
        .iter()
        .filter(|(path, source)| before.bundle.sources.get(*path) != Some(source))
        .map(|(path, _)| path);
    let gone = before.bundle.sources.keys().filter(|path| !after.bundle.sources.contains_key(*path));
    let mut all: Vec<_> = params.chain(texts.chain(sources).chain(gone).cloned()).collect();
    all.extend((before.bundle.select != after.bundle.select).then(|| "other nodes are selected".into()));
    all.extend((before.bundle.cloud != after.bundle.cloud).then(|| "other options for the cloud's resources".into()));
    let more = all.drain(all.len().min(5)..).count();
    all.extend((more > 0).then(|| format!("and {more} more")));
    if all.is_empty() { "no change".into() } else { all.join(", ") }
}
