//! `plan`: drives a preview over the live nodes, and puts its findings into diffs.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use prost::Message;
use stoker_engine::State;
use stoker_engine::team::Role;
use stoker_model::job::Job;
use stoker_model::names::{NodeName, StackName};
use stoker_model::protocol::{Change, Finding, MAX_DIFFED, NewText, PreviewId, TextChange};
use stoker_model::timeouts::PLAN_ANSWER;
use stoker_plan::Plan;
use stoker_proto::plan_response::{Entry, Item, Kind};
use stoker_proto::{DeployRequest, PlanResponse};
use stoker_redaction::{Masker, Secrets};
use stoker_scheduler::RunRequest;
use stoker_scheduler::preview::{Outlook, Preview};
use stoker_scheduler::records::Revision;
use stoker_store::Store;
use tonic::Status;

use super::access::{Audit, Call};
use super::engine::Engine;
use super::redaction::blocking;
use super::renderer::Renderer;
use super::revisions::{Revisions, Submission};
use super::status::{internal, of_engine};
use super::uploads::Blobs;

#[derive(Clone)]
pub struct Planner {
    pub engine: Engine,
    pub store: Store,
    pub renderer: Renderer,
    pub audit: Audit,
    pub revisions: Revisions,
    pub blobs: Blobs,
}

impl Planner {
    pub async fn plan(&self, call: &Call, request: DeployRequest) -> Result<PlanResponse, Status> {
        if call.operator.role < Role::Deployer {
            // No real secret is masked, since a mask would confirm a guess.
            let preview = self.compare(call, request).await?;
            let plan = present(preview, Secrets::default(), Vec::new(), &HashMap::new());
            return Ok(PlanResponse { compares_revisions: true, ..plan });
        }
        let Submission { run_request, name, plan, revision, .. } = self.revisions.submission(call, request).await?;
        let mut preview = self.lay_out(call, &name, &plan, &run_request).await?;
        self.ask_nodes(call, &mut preview, |_, _| true).await?;
        let presented = self.present_masked(call, &name, preview, &revision).await?;
        Ok(PlanResponse { unmanaged: stoker_client::shown::unmanaged(&plan), ..presented })
    }

    /// `revision` is the one that the preview is of.
    pub async fn present_masked(
        &self,
        call: &Call,
        name: &StackName,
        mut preview: Preview,
        revision: &Revision,
    ) -> Result<PlanResponse, Status> {
        let changing = preview
            .entries
            .iter()
            .filter(|entry| !entry.outlook.changes().is_empty() || matches!(entry.outlook, Outlook::Unhealthy(_)));
        let nodes: BTreeSet<_> = changing.map(|entry| entry.node.clone()).collect();
        let name = name.clone();
        let look = move |State { scheduler, secrets, .. }: &State| {
            let on_nodes = nodes.iter().map(|node| (node.clone(), secrets.on_node(node, "", scheduler)));
            (secrets.of_stack(&name, scheduler), Vec::from_iter(on_nodes))
        };
        let (known, on_nodes) = self.engine.look_at_state(look).await?;
        let mut own = preview.take_secrets();
        own.sets.extend(known.sets);
        let texts = self.source_texts(&preview, &self.blobs.usable(call, revision).await?).await?;
        blocking(move || present(preview, own, on_nodes, &texts)).await
    }

    pub async fn lay_out(
        &self,
        call: &Call,
        name: &StackName,
        plan: &Plan,
        run_request: &RunRequest,
    ) -> Result<Preview, Status> {
        let attempt = |rehearsals| {
            let run_request = RunRequest { rehearsals, ..run_request.clone() };
            let name = name.clone();
            let plan = plan.clone();
            self.engine.look(move |scheduler| scheduler.preview(&run_request, name, plan))
        };
        self.renderer.for_operator(&call.operator.name).with_rehearsals(1, attempt).await
    }

    pub async fn render_next_step(&self, call: &Call, preview: &mut Preview) {
        let renderer = self.renderer.for_operator(&call.operator.name);
        while let Some(request) = preview.render_request() {
            preview.take_rendered(renderer.render(request).await);
        }
    }

    /// Renders the next step, and gives its jobs.
    pub async fn next_questions(&self, call: &Call, preview: &mut Preview) -> Option<Vec<(NodeName, PreviewId, Job)>> {
        self.render_next_step(call, preview).await;
        preview.questions()
    }

    /// A job that is not `wanted` counts as unchanged.
    pub async fn ask_nodes(
        &self,
        call: &Call,
        preview: &mut Preview,
        wanted: impl Fn(&NodeName, &Job) -> bool,
    ) -> Result<(), Status> {
        // The nodes run the steps' `unless` scripts, as root.
        self.audit.note(call, "").await;
        while let Some(questions) = self.next_questions(call, preview).await {
            let (questions, others): (Vec<_>, Vec<_>) =
                questions.into_iter().partition(|(node, _, job)| wanted(node, job));
            let mut answers = BTreeMap::new();
            for (node, _, job) in others {
                let outputs = preview.last_outputs(&node, &job.step);
                answers.insert(node, Finding { unchanged: true, outputs, ..Finding::default() });
            }
            let deadline = tokio::time::Instant::now() + PLAN_ANSWER;
            for (node, answer) in self.engine.inner.preview(questions).await.map_err(of_engine)? {
                if let Ok(Ok(finding)) = tokio::time::timeout_at(deadline, answer).await {
                    answers.insert(node, finding);
                }
            }
            preview.take_answers(answers);
        }
        Ok(())
    }

    /// By digest, the `source` files that the changes name. A node may name any, so only the `usable` ones are read.
    async fn source_texts(
        &self,
        preview: &Preview,
        usable: &BTreeSet<String>,
    ) -> Result<HashMap<String, String>, Status> {
        let mut digests = BTreeSet::new();
        for change in preview.entries.iter().flat_map(|entry| entry.outlook.changes()) {
            if let Some(TextChange { after: NewText::Blob(blob), .. }) = &change.text {
                digests.extend(usable.get(&blob.digest));
            }
        }
        self.texts_of(digests).await
    }

    /// By digest. A file that is not text, or is too large for a diff, is left out.
    pub async fn texts_of(&self, digests: BTreeSet<&String>) -> Result<HashMap<String, String>, Status> {
        let mut texts = HashMap::new();
        for digest in digests {
            let text = self.store.blob_text(digest, MAX_DIFFED).await.map_err(internal)?;
            texts.extend(text.map(|text| (digest.clone(), text)));
        }
        Ok(texts)
    }
}

/// Nodes with the same change to a step share one entry. `own` has the stack's secrets.
fn present(
    preview: Preview,
    own: Secrets,
    on_nodes: Vec<(NodeName, Secrets)>,
    texts: &HashMap<String, String>,
) -> PlanResponse {
    let own = own.into_masker();
    let no_secrets = Masker::default();
    let on_nodes: HashMap<_, _> = on_nodes.into_iter().map(|(node, secrets)| (node, secrets.into_masker())).collect();
    let mut entries = Vec::<Entry>::new();
    let mut positions = HashMap::new();
    for found in preview.entries {
        let on_node = on_nodes.get(&found.node).unwrap_or(&no_secrets);
        let (kind, note, changes) = match found.outlook {
            Outlook::Unhealthy(mut reason) => {
                own.mask(&mut reason);
                on_node.mask(&mut reason);
                (Kind::Unhealthy, reason, Vec::new())
            }
            Outlook::Drained => {
                (Kind::Unknown, "the node is drained, and would catch up when it is resumed".into(), Vec::new())
            }
            Outlook::Unchanged => (Kind::Unchanged, String::new(), Vec::new()),
            Outlook::Change(changes) => (Kind::Change, String::new(), changes),
            Outlook::Uncertain(note, changes) => (Kind::Uncertain, note, changes),
            Outlook::Unknown(changes) => (Kind::Unknown, "the node is offline, or did not answer".into(), changes),
        };
        let item = |change: Change| {
            let is_shared = change.text.as_ref().is_some_and(|text| preview.shared_files.contains(&text.path));
            item(change, is_shared, &own, on_node, texts)
        };
        let items = changes.into_iter().map(item).collect();
        let entry = Entry { step: found.step, nodes: Vec::new(), kind: kind.into(), note, items };
        let position = *positions.entry(stoker_model::digest::of(entry.encode_to_vec())).or_insert(entries.len());
        entries.extend((position == entries.len()).then_some(entry));
        entries[position].nodes.push(found.node.to_string());
    }
    PlanResponse {
        unmanaged: Vec::new(),
        entries,
        waits: preview.waits,
        warnings: preview.warning.into_iter().collect(),
        compares_revisions: false,
    }
}

/// Other stacks' secrets on the node are masked in the lines that would go, and around a block in a file that `is_shared`.
/// None went into what this stack writes.
fn item(change: Change, is_shared: bool, own: &Masker, on_node: &Masker, texts: &HashMap<String, String>) -> Item {
    let Change { mut summary, text } = change;
    own.mask(&mut summary);
    let Some(TextChange { path, mut before, after }) = text else { return Item { summary, diff: String::new() } };
    let after = match after {
        NewText::Text(text) => Some(text),
        NewText::Blob(blob) => texts.get(&blob.digest).cloned(),
    };
    let Some(mut after) = after else { return Item { summary, diff: String::new() } };
    // Before the diff, whose marks would break up a secret of several lines.
    own.mask(&mut before);
    own.mask(&mut after);
    let diff = similar::TextDiff::configure().timeout(Duration::from_secs(1)).diff_lines(&before, &after);
    let mut lines =
        Vec::from_iter(diff.unified_diff().header(&path, &path).to_string().split_inclusive('\n').map(String::from));
    // The first line is the header, which starts with `---`.
    for line in lines.iter_mut().skip(1).filter(|line| line.starts_with('-') || (is_shared && line.starts_with(' '))) {
        on_node.mask(line);
    }
    Item { summary, diff: lines.concat() }
}
