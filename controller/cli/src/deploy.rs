//! `check`, `deploy`, `promote` and `run`, and what `plan` shares with them: from files on the operator's disk to a run.

use std::path::Path;
use std::sync::Arc;

use prost::Message;
use serde_json::json;
use stoker_frontends::input::{Compiled, Given, Missing};
use stoker_frontends::worker::{self, Draft, Worker};
use stoker_model::bundle::CloudOptions;
use stoker_proto::{DeployRequest, MAX_MESSAGE, OmittedParams, PromoteRequest, ScaleRequest, StackRequest, Unmanaged};

use super::arguments::{CloudResources, Deploy, Following, Promote, Sources};
use super::client::{self, Client};
use super::disk::{self, Disk};
use super::{Failure, Outcome, fleet, follow, params_file, text, unmanaged, upload};

/// A stack that has been read and found sound.
pub struct Stack {
    pub request: DeployRequest,
    /// As far as the files alone tell. Only the controller knows which members a group has lost.
    pub unmanaged: Vec<Unmanaged>,
    disk: Arc<Disk>,
}

impl Stack {
    /// Uploads those of its `source` files that the controller lacks and that have at most `limit` bytes.
    pub async fn upload(&self, client: &Client, limit: u64) -> Outcome {
        let mut blobs = self.disk.gathered().blobs.clone();
        blobs.retain(|_, (blob, _)| blob.size <= limit);
        upload::upload(client, &self.request.name, &blobs).await
    }

    /// The controller names files as the stack does, and the operator needs them from where they stand.
    pub fn failure(&self, status: tonic::Status) -> Failure {
        match status.into() {
            Failure::BadInput(message) => Failure::BadInput(self.disk.locate(&message)),
            other => other,
        }
    }
}

pub async fn compile(
    worker: &mut Worker,
    options: &Sources,
    given: &Given,
    missing: Missing,
) -> Outcome<(Compiled, Arc<Disk>)> {
    let file = if options.file.is_dir() { options.file.join("stack.yaml") } else { options.file.clone() };
    let main = file.file_name().unwrap_or_default().to_string_lossy();
    let disk = Arc::new(Disk::new(file.parent().unwrap_or(Path::new("")).into(), &main));
    let name = |path: &std::path::PathBuf| {
        disk.name_of(path).map_err(|error| Failure::BadInput(format!("{}: {error}", path.display())))
    };
    let environments: Vec<_> = options.environments.iter().map(name).collect::<Outcome<_>>()?;
    let select = Some(fleet::labels(options.select.clone())?).filter(|labels| options.all || !labels.is_empty());
    let stage = options.stage.as_ref().map(ToString::to_string).unwrap_or_default();
    let cloud = CloudOptions {
        leaves_security_groups: options.unmanaged.contains(&CloudResources::SecurityGroups),
        leaves_balancers: options.unmanaged.contains(&CloudResources::Balancers),
        devices: options.devices.iter().cloned().collect(),
        balancer: options.balancer.clone(),
        replace_after: options.replace_after,
    };
    let draft = Draft {
        cloud: cloud.clone(),
        stage: stage.clone(),
        main: main.into(),
        name: options.name.clone(),
        given: given.clone(),
        missing,
        environments: environments.clone(),
        select: select.clone(),
    };
    let compiled = worker.compile_draft(draft, &*disk).await;
    disk.gathered().bundle.environments = environments;
    disk.gathered().bundle.cloud = select.is_some().then_some(cloud);
    disk.gathered().bundle.select = select;
    disk.gathered().bundle.stage = stage;
    let compiled = compiled.map_err(|failure| of_worker(failure, &disk))?;
    if stoker_proto::Bundle::from(disk.gathered().bundle.clone()).encoded_len() > MAX_MESSAGE / 2 {
        return Err(Failure::BadInput(format!(
            "the stack's templates, scripts and list of files are over {} MiB together",
            MAX_MESSAGE >> 21
        )));
    }
    Ok((compiled, disk))
}

pub fn of_worker(failure: worker::Failure, disk: &Disk) -> Failure {
    match failure {
        worker::Failure::Problem(problem) => Failure::BadInput(disk.locate(&problem.to_string())),
        worker::Failure::System(_) => Failure::Failed(failure.to_string()),
    }
}

pub fn warnings(compiled: &Compiled, disk: &Disk) -> Vec<String> {
    compiled.warnings.iter().map(|warning| disk.locate(&warning.to_string())).collect()
}

/// Reads the stack, and only then connects, so that a mistake in it shows without a server.
pub async fn prepare(options: &Deploy, connect: impl Future<Output = Outcome<Client>>) -> Outcome<(Client, Stack)> {
    // The secret parameters that are reused never leave the controller.
    let missing = if options.reuse_params { Missing::Allow } else { Missing::Refuse };
    let mut worker = Worker::start().map_err(anyhow::Error::from)?;
    let mut given = given(&options.sources)?;
    let (mut compiled, mut disk) = compile(&mut worker, &options.sources, &given, missing).await?;
    if options.sources.stage.is_none() && !compiled.stages.is_empty() {
        // It is refused with the reason, as it is without --reuse-params.
        compile(&mut worker, &options.sources, &given, Missing::Refuse).await?;
    }
    let mut client = connect.await?;
    if options.reuse_params {
        // A reused value may name a file that has to go along.
        let bundle = disk.gathered().bundle.clone();
        let declared = worker.declared_params(bundle).await.map_err(anyhow::Error::from)?;
        let earlier =
            client.api.given_params(StackRequest { stack: compiled.name.to_string() }).await?.into_inner().params;
        for (name, json) in
            earlier.iter().filter(|(name, _)| declared.contains_key(*name) && !compiled.given.contains_key(*name))
        {
            given.add_json(name, &serde_json::from_str(json).map_err(anyhow::Error::from)?);
        }
        (compiled, disk) = compile(&mut worker, &options.sources, &given, missing).await?;
    }
    warnings(&compiled, &disk).iter().for_each(text::warn);
    let omitted = match (options.reuse_params, options.reset_params) {
        (true, _) => OmittedParams::Reuse,
        (_, true) => OmittedParams::Reset,
        _ => OmittedParams::Refuse,
    };
    let request = DeployRequest {
        run: client::new_run_id()?,
        bundle: Some(disk.gathered().bundle.clone().into()),
        params: compiled.given.iter().map(|(name, value)| (name.clone(), value.to_string())).collect(),
        name: compiled.name.to_string(),
        timeout_ms: options.following.timeout_ms(),
        no_rollback: options.no_rollback,
        skip_offline: options.skip_offline,
        allow_removal: options.allow_removal,
        omitted_params: omitted.into(),
        remove: options.remove.clone(),
        limit: Some(fleet::node_filter(&options.limit)?),
        rerun: options.rerun.clone(),
        rotate: options.rotate.clone(),
    };
    Ok((client, Stack { request, unmanaged: stoker_client::shown::unmanaged(&compiled.plan), disk }))
}

pub fn given(options: &Sources) -> Outcome<Given> {
    let mut given = Given::default();
    for file in &options.files {
        let name = file.display().to_string();
        let text = params_file::read(file).map_err(|cause| Failure::BadInput(format!("{name}: {cause}")))?;
        given.add_file(&name, &text).map_err(|problem| Failure::BadInput(problem.to_string()))?;
    }
    for option in &options.secret_env {
        let (name, variables) = match option.split_once('=') {
            Some((name, variable)) => (name, vec![variable.into()]),
            None => (option.as_str(), vec![option.clone(), option.to_uppercase().replace('-', "_")]),
        };
        // What follows a `=` is not repeated: it may be the secret itself, given by mistake.
        let unset =
            || Failure::BadInput(format!("--secret-env {name}: its environment variable is not set, or is empty"));
        given.add_secret(
            name,
            &variables.iter().flat_map(std::env::var).find(|value| !value.is_empty()).ok_or_else(unset)?,
        );
    }
    for param in &options.params {
        // Not clap's job: its message would repeat what may be a secret.
        let (name, value) = param.split_once('=').ok_or_else(|| Failure::BadInput("-p takes NAME=VALUE".into()))?;
        match value.strip_prefix('@') {
            Some(path) => given.add_option_or_file(name, value, disk::read_text(path.as_ref())),
            None => given.add_option(name, value),
        }
    }
    Ok(given)
}

pub async fn check(options: &Sources, json: bool) -> Outcome {
    let mut worker = Worker::start().map_err(anyhow::Error::from)?;
    let given = given(options)?;
    let (compiled, disk) = compile(&mut worker, options, &given, Missing::Allow).await?;
    let mut warnings = warnings(&compiled, &disk);
    let stages = if options.stage.is_none() { compiled.stages.clone() } else { Vec::new() };
    for stage in &stages {
        let of_stage = Sources { stage: stage.parse().ok(), ..options.clone() };
        let (compiled, disk) = compile(&mut worker, &of_stage, &given, Missing::Allow).await?;
        let more: Vec<_> = self::warnings(&compiled, &disk).into_iter().filter(|it| !warnings.contains(it)).collect();
        warnings.extend(more);
    }
    warnings.iter().for_each(text::warn);
    let Compiled { name, plan, .. } = compiled;
    let unmanaged = stoker_client::shown::unmanaged(&plan);
    if json {
        let groups: Vec<_> = plan.groups.iter().map(|group| &group.name).collect();
        let steps: Vec<_> = plan.steps.iter().map(|step| &step.name).collect();
        return text::print_json(
            &json!({"stack": name, "valid": true, "groups": groups, "steps": steps, "stages": stages, "unmanaged": unmanaged::json(&unmanaged), "warnings": warnings}),
        );
    }
    if !unmanaged.is_empty() {
        text::print(unmanaged::text(&unmanaged))?;
    }
    let stages = if stages.is_empty() { String::new() } else { format!(", and the stages {}", stages.join(", ")) };
    text::print(format!(
        "{name} is valid: {}, {}{stages}",
        text::count(plan.groups.len(), "group"),
        text::count(plan.steps.len(), "step")
    ))
}

pub async fn deploy(client: Client, stack: Stack, following: &Following, json: bool) -> Outcome {
    stack.upload(&client, u64::MAX).await?;
    let request = &stack.request;
    let start = async {
        let started = client.insist(|mut api| async move { api.deploy(request.clone()).await }).await;
        started.map_err(|status| stack.failure(status))?;
        if !stack.unmanaged.is_empty() {
            text::say(unmanaged::text(&follow::fetch_nodes(&client, &request.name).await?.unmanaged));
        }
        Ok(())
    };
    follow::start_and_follow(&client, &request.name, &request.run, start, following, json).await
}

pub async fn run_job(client: Client, stack: Stack, following: &Following, json: bool) -> Outcome {
    stack.upload(&client, u64::MAX).await?;
    let request = &stack.request;
    let start = async {
        client
            .insist(|mut api| async move { api.run_job(request.clone()).await })
            .await
            .map_err(|status| stack.failure(status))
    };
    follow::start_and_follow(&client, &request.name, &request.run, start, following, json).await
}

pub async fn promote(client: Client, options: Promote, json: bool) -> Outcome {
    let request = &PromoteRequest {
        run: client::new_run_id()?,
        stack: options.stack,
        revision: options.revision,
        timeout_ms: options.following.timeout_ms(),
        skip_offline: options.skip_offline,
        allow_removal: options.allow_removal,
        limit: Some(fleet::node_filter(&options.limit)?),
    };
    let start = async { Ok(client.insist(|mut api| async move { api.promote(request.clone()).await }).await?) };
    follow::start_and_follow(&client, &request.stack, &request.run, start, &options.following, json).await
}

pub async fn scale(client: Client, stack: String, policy: String, following: &Following, json: bool) -> Outcome {
    let request = &ScaleRequest { run: client::new_run_id()?, stack, policy, timeout_ms: following.timeout_ms() };
    let start = async { Ok(client.insist(|mut api| async move { api.scale(request.clone()).await }).await?) };
    follow::start_and_follow(&client, &request.stack, &request.run, start, following, json).await
}
