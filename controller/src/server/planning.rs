//! `plan`: drives a preview over the live nodes, and puts its findings into diffs.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use prost::Message;
use stoker_proto::change::After;
use stoker_proto::plan_response::{Entry, Item, Kind};
use stoker_proto::{Change, PlanResponse};
use tonic::Status;

use super::access::Call;
use super::masking::Masker;
use super::revisions::Submission;
use super::{Api, internal};
use crate::scheduler::Order;
use crate::scheduler::preview::{Outlook, Preview};

/// How long the nodes have to answer about one step. Hashing large files takes its time.
const PATIENCE: Duration = Duration::from_secs(60);

/// The largest `source` file that gets a diff, in bytes.
pub const MAX_DIFFED: usize = 256 << 10;

impl Api {
    pub(super) async fn preview(
        &self,
        call: &Call,
        Submission { order, name, plan, .. }: Submission,
    ) -> Result<PlanResponse, Status> {
        let attempt = |rehearsals| {
            let (order, name, plan) = (Order { rehearsals, ..order.clone() }, name.clone(), plan.clone());
            self.engine.look(|scheduler| Ok((scheduler.preview(order, name, plan)?, scheduler.secrets().clone())))
        };
        let (mut preview, known) = self.with_rehearsals(call, 1, attempt).await?;
        let renderer = self.renderer.for_operator(&call.operator.name);
        loop {
            while let Some(request) = preview.render_request() {
                preview.take_rendered(renderer.render(request).await);
            }
            let Some(questions) = preview.questions() else { break };
            let (deadline, mut answers) = (tokio::time::Instant::now() + PATIENCE, BTreeMap::new());
            for (node, answer) in self.engine.preview(questions).await? {
                if let Ok(Ok(finding)) = tokio::time::timeout_at(deadline, answer).await {
                    answers.insert(node, finding);
                }
            }
            preview.take_answers(answers);
        }
        let masker = self.masker_of(known.into_iter().chain(std::mem::take(&mut preview.secrets))).await?;
        self.present(preview, &masker).await.map_err(internal)
    }

    /// Nodes with the same change to a step share one entry.
    async fn present(&self, preview: Preview, masker: &Masker) -> anyhow::Result<PlanResponse> {
        let (mut entries, mut positions) = (Vec::<Entry>::new(), HashMap::new());
        for found in preview.entries {
            let (kind, note, changes) = match found.outlook {
                Outlook::Unchanged => (Kind::Unchanged, String::new(), Vec::new()),
                Outlook::Change(changes) => (Kind::Change, String::new(), changes),
                Outlook::Uncertain(note, changes) => (Kind::Uncertain, note, changes),
                Outlook::Unknown(changes) => (Kind::Unknown, "the node is offline, or did not answer".into(), changes),
            };
            let mut entry = Entry { step: found.step, nodes: Vec::new(), kind: kind.into(), note, items: Vec::new() };
            for change in changes {
                entry.items.push(self.item(change, masker).await?);
            }
            let position = *positions.entry(crate::digest::of(entry.encode_to_vec())).or_insert(entries.len());
            entries.extend((position == entries.len()).then_some(entry));
            entries[position].nodes.push(found.node.to_string());
        }
        Ok(PlanResponse { entries, waits: preview.waits, warnings: preview.warning.into_iter().collect() })
    }

    async fn item(
        &self,
        Change { mut summary, path, mut before, after }: Change,
        masker: &Masker,
    ) -> anyhow::Result<Item> {
        let after = match after {
            Some(After::Text(text)) => Some(text),
            Some(After::Blob(blob)) => self.store.blob_text(&blob.digest, MAX_DIFFED).await?,
            None => None,
        };
        masker.mask(&mut summary);
        let Some(mut after) = after else { return Ok(Item { summary, diff: String::new() }) };
        // Before the diff, whose marks would break up a secret of several lines.
        masker.mask(&mut before);
        masker.mask(&mut after);
        let diff = similar::TextDiff::configure()
            .timeout(Duration::from_secs(1))
            .diff_lines(&before, &after)
            .unified_diff()
            .header(&path, &path)
            .to_string();
        Ok(Item { summary, diff })
    }
}
