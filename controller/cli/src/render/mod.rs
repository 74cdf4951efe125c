//! `render`: writes the files that a node would get into a folder. The templates run here, and no node is touched.

mod folder;
mod members;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use serde_json::json;
use stoker_frontends::input::{Compiled, Missing};
use stoker_frontends::worker::{self, Remember, Worker};
use stoker_model::job::Work;
use stoker_model::names::NodeName;
use stoker_model::protocol::Outputs;
use stoker_model::step::Step;
use stoker_plan::{
    Members, Plan, RenderContext, RenderReply, RenderRequest, RenderTarget, SecretValues, SharedOutputs, StackFiles,
    StackOutput, StepResults, not_known_yet,
};

use self::folder::Folder;
use super::client::Client;
use super::disk::Disk;
use super::{Failure, Outcome, arguments, deploy, text};

pub async fn render(options: arguments::Render, connect: impl Future<Output = Outcome<Client>>, json: bool) -> Outcome {
    let mut worker = Worker::start().map_err(anyhow::Error::from)?;
    let given = deploy::given(&options.sources)?;
    let (compiled, disk) = deploy::compile(&mut worker, &options.sources, &given, Missing::Refuse).await?;
    deploy::warnings(&compiled, &disk).iter().for_each(text::warn);
    if let Some(feed) = compiled.plan.feeds.first() {
        return Err(Failure::BadInput(format!("the stack reads the feed {feed}, which only the controller has")));
    }
    let members = match &options.node {
        Some(_) => members::of_fleet(connect.await?, &compiled.name, &compiled.plan).await?,
        None => members::made_up(&compiled.plan)?,
    };
    let targets = targets(options.node, &compiled.plan, &members)?;
    let failure = |failure| deploy::of_worker(failure, &disk);
    let files = stack_files(&mut worker, &compiled, &disk).await.map_err(failure)?;
    let RenderedSteps { steps, unrendered } =
        render_steps(&mut worker, files, members, &targets).await.map_err(failure)?;

    let mut folder = Folder::replace(&options.out)?;
    for (node, step) in &steps {
        folder.add(&targets[node], step, &disk.gathered().blobs)?;
    }
    if json {
        return text::print_json(
            &json!({"stack": compiled.name, "files": folder.written, "left_out": folder.left_out, "steps_left_out": unrendered}),
        );
    }
    folder
        .left_out
        .iter()
        .for_each(|path| text::say(format!("left out, since the node makes it: {}", text::harmless(path))));
    for step in &unrendered {
        text::say(format!("left out, since it needs the real output of a script: the step {step}"));
    }
    text::print(format!("Wrote {} to {}.", text::count(folder.written.len(), "file"), options.out.display()))
}

/// The nodes to render for, each with the folder for its files: the named one, or else the first member of each group.
fn targets(node: Option<NodeName>, plan: &Plan, members: &Members) -> Outcome<BTreeMap<NodeName, PathBuf>> {
    let Some(node) = node else {
        let firsts = plan.groups.iter().zip(members).filter_map(|(group, members)| Some((members.first()?, group)));
        return Ok(firsts.map(|(member, group)| (member.name.clone(), group.name.to_string().into())).collect());
    };
    if !members.iter().flatten().any(|member| member.name == node) {
        return Err(Failure::BadInput(format!(
            "no node {node} is in a group of the stack; `controller nodes` lists the nodes and their labels"
        )));
    }
    Ok([(node, PathBuf::new())].into())
}

/// A parameter with `generate` gets a stand-in, since its value never leaves the controller.
async fn stack_files(worker: &mut Worker, compiled: &Compiled, disk: &Disk) -> Result<StackFiles, worker::Failure> {
    let bundle = disk.gathered().bundle.clone();
    let mut params = compiled.given.clone();
    for (name, param) in worker.declared_params(bundle.clone()).await? {
        if let Some(length) = param.generated_length {
            params.entry(name).or_insert("x".repeat(length).into());
        }
    }
    let files = || StackFiles {
        name: compiled.name.clone(),
        bundle: bundle.clone(),
        params: params.clone(),
        secrets: SecretValues::Real,
    };
    let remember =
        Remember { new: files(), current: None, members: Default::default(), seed: Default::default(), trigger: None };
    let mut files = files();
    files.bundle.memory = worker.remember(remember).await?;
    Ok(files)
}

struct RenderedSteps {
    steps: Vec<(NodeName, Step)>,
    /// The names of those that fail with a stand-in for a script's output.
    unrendered: BTreeSet<String>,
}

async fn render_steps(
    worker: &mut Worker,
    files: StackFiles,
    members: Members,
    targets: &BTreeMap<NodeName, PathBuf>,
) -> Result<RenderedSteps, worker::Failure> {
    let files = Arc::new(files);
    let plan = worker.compile(files.clone()).await?.plan;
    let context = Arc::new(RenderContext {
        members,
        ids: plan.steps.iter().map(|step| step.name.to_string()).collect(),
        shared: unknown_shared_outputs(&plan),
        ..RenderContext::default()
    });
    let mut steps = Vec::new();
    let mut results = Vec::new();
    let mut unrendered = BTreeSet::new();
    for (position, step) in plan.steps.iter().enumerate() {
        let unknown = |name: &String| (name.clone(), not_known_yet(&step.name, name));
        let stand_ins: Outputs = step.outputs.iter().map(|output| unknown(&output.name)).collect();
        let mut outputs = Vec::new();
        for (index, node) in step.nodes(&context.members).into_iter().enumerate() {
            let is_target = targets.contains_key(&node.name);
            // A later step may read on which nodes this one's condition holds.
            let target = RenderTarget::Tasks { step: position, nodes: vec![index] };
            let request = RenderRequest { context: context.clone(), results: results.clone(), target, secrets: None };
            let RenderReply::Tasks(tasks) = worker.render(&files, request).await? else { continue };
            for rendered in tasks.iter() {
                let rendered = match rendered {
                    Err(_) if !step.reads_outputs_of.is_empty() => {
                        outputs.push(Some(stand_ins.clone()));
                        unrendered.extend(is_target.then(|| step.name.to_string()));
                        continue;
                    }
                    rendered => rendered.clone().map_err(worker::Failure::Problem)?,
                };
                outputs.push(rendered.work.is_some().then(|| stand_ins.clone()));
                if is_target && let Some(Work::Apply(step)) = rendered.work.as_ref() {
                    steps.push((node.name.clone(), step.clone()));
                }
            }
        }
        results.push(Arc::new(StepResults { step: position, outputs }));
    }
    Ok(RenderedSteps { steps, unrendered })
}

fn unknown_shared_outputs(plan: &Plan) -> SharedOutputs {
    let mut shared = SharedOutputs::new();
    for (stack, names) in &plan.stacks {
        for name in names {
            let value = not_known_yet(stack, name).into();
            let output = StackOutput { name: name.clone(), value, secret: false, from_scripts: false, share: None };
            shared.entry(stack.clone()).or_default().insert(name.clone(), output);
        }
    }
    shared
}
