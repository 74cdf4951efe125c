//! A planner's plan: the controller compares the new revision with the current one, and asks no node.
//!
//! A planner writes the templates, and a template can put any value that it reads into a path or an error. So neither
//! revision is rendered with a real secret, and the answer names resources and has none of their content.

use std::collections::{BTreeMap, HashMap, HashSet};

use stoker_model::job::{Job, Work};
use stoker_model::names::{NodeName, StackName};
use stoker_model::protocol::{Change, Finding, Health};
use stoker_model::step::{Step, differences};
use stoker_plan::{SecretValues, StackFiles};
use stoker_proto::DeployRequest;
use stoker_scheduler::RunRequest;
use stoker_scheduler::preview::Preview;
use stoker_scheduler::records::Revision;
use tonic::Status;

use super::access::Call;
use super::planning::Planner;
use super::renderer::render_failed;
use super::status::invalid;
use super::{plans, revisions};

impl Planner {
    pub async fn compare(&self, call: &Call, mut request: DeployRequest) -> Result<Preview, Status> {
        let name: StackName = request.name.parse().map_err(invalid)?;
        let (current, new) = self.revisions.with_stand_ins(call, &name, &mut request).await?;
        let run_request = revisions::run_request(call, request)?;

        let mut current_jobs = HashMap::new();
        if let Some(current) = current {
            // Heat's generated values are in the memory, and any of them may be a secret.
            if !current.bundle.memory.is_empty() {
                return Err(for_deployers(&name, "was deployed from a Heat template"));
            }
            // The cause may quote the current revision's files.
            let unrenderable =
                |_| for_deployers(&name, "has a current revision that does not render without its secrets");
            let plain = call.run_request(&run_request.id.to_string())?;
            let mut preview = self.without_secrets(call, &name, current, &plain).await.map_err(unrenderable)?;
            self.answer_for_nodes(call, &mut preview, |_, node, job| {
                current_jobs.insert((node.clone(), job.step.clone()), job);
                finding(Vec::new())
            })
            .await;
        }

        let mut changing = HashSet::new();
        let mut preview = self.without_secrets(call, &name, new, &run_request).await?;
        self.answer_for_nodes(call, &mut preview, |preview, node, job| {
            let current = current_jobs.get(&(node.clone(), job.step.clone()));
            let mut changes = changes(&job, current, preview.has_succeeded(node, &job.step));
            let runs_again = |step: &&Step| !step.script.is_empty() && !step.script.once;
            let mut needs = job.work.step().filter(runs_again).into_iter().flat_map(|step| &step.needs);
            if changes.is_empty() && needs.any(|needed| changing.contains(&(node.clone(), needed.clone()))) {
                changes.push("run the script: a step that it needs changes".into());
            }
            changing.extend((!changes.is_empty()).then(|| (node.clone(), job.step.clone())));
            let has_script = job.work.step().is_some_and(|step| !step.script.is_empty());
            Finding { runs_script: has_script && !changes.is_empty(), ..finding(changes) }
        })
        .await;
        Ok(preview)
    }

    async fn without_secrets(
        &self,
        call: &Call,
        name: &StackName,
        revision: Revision,
        request: &RunRequest,
    ) -> Result<Preview, Status> {
        let files = StackFiles { secrets: SecretValues::StandIns, ..plans::files(name, revision) };
        let plan = self.renderer.for_operator(&call.operator.name).compile(files).await.map_err(render_failed)?.plan;
        if !plan.feeds.is_empty() {
            return Err(for_deployers(name, "reads a feed"));
        }
        self.lay_out(call, name, &plan, request).await
    }

    async fn answer_for_nodes(
        &self,
        call: &Call,
        preview: &mut Preview,
        mut answer: impl FnMut(&Preview, &NodeName, Job) -> Finding,
    ) {
        while let Some(questions) = self.next_questions(call, preview).await {
            let mut answers = BTreeMap::new();
            for (node, _, job) in questions {
                let finding = answer(preview, &node, job);
                answers.insert(node, finding);
            }
            preview.take_answers(answers);
        }
    }
}

fn for_deployers(name: &StackName, cause: &str) -> Status {
    Status::permission_denied(format!("{name} {cause}, so only a deployer can plan it"))
}

fn finding(changes: Vec<String>) -> Finding {
    Finding {
        unchanged: changes.is_empty(),
        changes: changes.into_iter().map(Change::new).collect(),
        health: Some(Health::Healthy),
        ..Finding::default()
    }
}

/// `current` is the job of the current revision. `has_succeeded` is `None` if the node has never had the step.
fn changes(job: &Job, current: Option<&Job>, has_succeeded: Option<bool>) -> Vec<String> {
    let Work::Apply(step) = &job.work else {
        let undo = (!job.undo.is_empty()).then_some("run the undo script");
        return undo.into_iter().chain(["take the step off the node"]).map(String::from).collect();
    };
    let before = if has_succeeded.is_some() { current.and_then(|current| current.work.step()) } else { None };
    let mut lines = differences(before.unwrap_or(&Step::default()), step);
    if has_succeeded == Some(false) {
        lines.push("apply the step again, since it has not succeeded here".into());
    } else if job.recurrence == stoker_model::job::Recurrence::Rerun {
        lines.push("apply the step again".into());
    }
    if job.reboot && !lines.is_empty() {
        lines.push("reboot the node".into());
    }
    lines
}
