//! Masks what a node sends, before the scheduler sees it. So nothing that is stored or shown holds a secret, and the
//! work is done outside the engine's loop.

use std::collections::HashMap;

use stoker_engine::logs::{MAX_LOG, MaskedLog};
use stoker_engine::secrets::{OpenLog, SecretOutputs};
use stoker_engine::{NodeMessage, State};
use stoker_model::names::{NodeName, RunId};
use stoker_model::protocol::{FromNode, Health, LogChunk, Report, ScriptEnding};
use stoker_redaction::{Masker, Secret, SecretSet, Secrets};
use stoker_scheduler::records::AttemptKey;
use tonic::Status;

use super::engine::Engine;
use super::status::internal;

/// Runs `work` with the masker for those secrets. Both may take a while, so it is on a thread that may block.
pub async fn with_masker<T: Send + 'static>(
    secrets: Secrets,
    work: impl FnOnce(Masker) -> T + Send + 'static,
) -> Result<T, Status> {
    if secrets.sets.is_empty() {
        return Ok(work(Masker::default()));
    }
    blocking(move || work(secrets.into_masker())).await
}

pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, Status> {
    tokio::task::spawn_blocking(work).await.map_err(internal)
}

/// Belongs to one stream of one node. What it holds back when the stream ends has not been stored, so the node sends
/// that again on its next.
pub struct Redactor<'a> {
    engine: &'a Engine,
    node: &'a NodeName,
    logs: HashMap<AttemptKey, Pending>,
}

/// The part of a log that has come and has not been stored.
struct Pending {
    open: OpenLog,
    masker: Masker,
    /// It follows the `received` bytes.
    bytes: Vec<u8>,
}

impl Pending {
    /// Takes only what continues the log, so a repeated chunk does no harm.
    fn append(&mut self, log: &LogChunk) {
        let length = self.open.received + self.bytes.len() as u64;
        let known = length.checked_sub(log.offset).and_then(|known| usize::try_from(known).ok());
        if length < MAX_LOG
            && let Some(new) = known.and_then(|known| log.data.get(known..))
        {
            self.bytes.extend(new);
        }
    }

    /// `mask` takes the bytes that it has masked out of those that are pending.
    fn take(&mut self, key: &AttemptKey, mask: impl FnOnce(&Masker, &mut Vec<u8>) -> Vec<u8>) -> Option<NodeMessage> {
        let start = self.open.received;
        let before = self.bytes.len();
        let data = mask(&self.masker, &mut self.bytes);
        self.open.received += (before - self.bytes.len()) as u64;
        let received = start..self.open.received;
        (!received.is_empty()).then(|| NodeMessage::Log(MaskedLog { key: key.clone(), received, data }))
    }

    /// Masks the rest of the log, and the report.
    fn finish(mut self, key: &AttemptKey, mut report: Report) -> Vec<NodeMessage> {
        let is_secret = |name: &String| match &self.open.secret_outputs {
            SecretOutputs::None => false,
            SecretOutputs::Named(names) => names.contains(name),
            SecretOutputs::All => true,
        };
        let values = report.outputs.iter().filter(|(name, _)| is_secret(name));
        if let Some(outputs) = SecretSet::new(values.map(|(_, value)| Secret::Text(value.clone()))) {
            self.open.secrets.sets.push(outputs);
            self.masker = self.open.secrets.clone().into_masker();
        }
        if !matches!(self.open.secret_outputs, SecretOutputs::None) && report.may_have_lost_outputs() {
            self.bytes.clear();
        }
        self.masker.mask(&mut report.message);
        self.masker.mask(&mut report.tail);
        let rest = self.take(key, |masker, bytes| masker.bytes(&std::mem::take(bytes)));
        rest.into_iter().chain([NodeMessage::Other(FromNode::Finished(key.attempt(), report))]).collect()
    }
}

impl<'a> Redactor<'a> {
    pub fn new(engine: &'a Engine, node: &'a NodeName) -> Self {
        Self { engine, node, logs: HashMap::new() }
    }

    /// Gives what the scheduler is to get in the message's place, in order.
    pub async fn redact(&mut self, mut message: FromNode) -> Result<Vec<NodeMessage>, Status> {
        match message {
            FromNode::Log(log) => return self.log(log).await,
            FromNode::Finished(attempt, report) => {
                return self.finished(AttemptKey::new(self.node, attempt), report).await;
            }
            FromNode::Waiting(ref attempt, ref mut reason) => self.mask_in_run(&attempt.run, reason).await?,
            FromNode::Health(ref round, Health::Unhealthy { ref mut reason, .. }) => {
                self.mask_in_run(&round.run, reason).await?
            }
            FromNode::TrafficScriptEnded(
                _,
                ScriptEnding::Failed(ref mut why) | ScriptEnding::TimedOut(ref mut why),
            ) => {
                let node = self.node.clone();
                self.mask(why, move |state| state.secrets.on_node(&node, "", &state.scheduler)).await?
            }
            FromNode::Troubles(ref mut troubles) => {
                for entry in troubles.iter_mut().take(stoker_scheduler::MAX_DRIFT) {
                    let node = self.node.clone();
                    let stack = entry.stack.clone();
                    self.mask(&mut entry.what, move |state| state.secrets.on_node(&node, &stack, &state.scheduler))
                        .await?;
                }
            }
            // These hold only names and paths, or outputs. Whoever asks for a preview or a journal masks its answer.
            FromNode::Hello(_)
            | FromNode::Transfer(..)
            | FromNode::Finding(..)
            | FromNode::Preview(..)
            | FromNode::Health(..)
            | FromNode::Settling(_)
            | FromNode::TrafficScriptEnded(..)
            | FromNode::Drift(_)
            | FromNode::Present(_)
            | FromNode::Facts(_) => {}
        }
        Ok(vec![NodeMessage::Other(message)])
    }

    /// Gives `None` if the attempt is not open, so that nothing of it would be stored.
    async fn pending(&mut self, key: &AttemptKey) -> Result<Option<Pending>, Status> {
        if let Some(pending) = self.logs.remove(key) {
            return Ok(Some(pending));
        }
        let asked = key.clone();
        let Some(open) = self.engine.look_at_state(move |state| state.open_log(&asked)).await? else { return Ok(None) };
        let masker = with_masker(open.secrets.clone(), |masker| masker).await?;
        Ok(Some(Pending { open, masker, bytes: Vec::new() }))
    }

    async fn log(&mut self, log: LogChunk) -> Result<Vec<NodeMessage>, Status> {
        let key = AttemptKey::new(self.node, log.attempt.clone());
        let Some(mut pending) = self.pending(&key).await? else { return Ok(Vec::new()) };
        pending.append(&log);
        let own = key.clone();
        let (masked, pending) = match pending.open.secret_outputs {
            // It may hold a secret that only the attempt's result will make known.
            SecretOutputs::Named(_) | SecretOutputs::All => (None, pending),
            SecretOutputs::None if pending.masker.is_empty() => (pending.take(&own, Masker::drain), pending),
            SecretOutputs::None => blocking(move || (pending.take(&own, Masker::drain), pending)).await?,
        };
        self.logs.insert(key, pending);
        Ok(Vec::from_iter(masked))
    }

    async fn finished(&mut self, key: AttemptKey, report: Report) -> Result<Vec<NodeMessage>, Status> {
        let has_text = !report.message.is_empty() || !report.tail.is_empty() || self.logs.contains_key(&key);
        if has_text && let Some(pending) = self.pending(&key).await? {
            return match (&pending.open.secret_outputs, pending.masker.is_empty()) {
                (SecretOutputs::None, true) => Ok(pending.finish(&key, report)),
                _ => blocking(move || pending.finish(&key, report)).await,
            };
        }
        Ok(vec![NodeMessage::Other(FromNode::Finished(key.attempt(), report))])
    }

    async fn mask_in_run(&self, run: &RunId, text: &mut String) -> Result<(), Status> {
        let node = self.node.clone();
        let run = run.clone();
        self.mask(text, move |state| state.secrets.in_run(&node, &run, &state.scheduler)).await
    }

    async fn mask(
        &self,
        text: &mut String,
        secrets: impl FnOnce(&State) -> Secrets + Clone + Send + 'static,
    ) -> Result<(), Status> {
        if !text.is_empty() {
            let mut own = std::mem::take(text);
            let mask = move |masker: Masker| {
                masker.mask(&mut own);
                own
            };
            *text = with_masker(self.engine.look_at_state(secrets).await?, mask).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_is_masked_once_however_its_chunks_overlap() {
        let secrets =
            Secrets { sets: Vec::from_iter(SecretSet::new([Secret::Text("sesame".into())])), ..Secrets::default() };
        let open = OpenLog { secrets: secrets.clone(), received: 2, secret_outputs: SecretOutputs::None };
        let mut pending = Pending { open, masker: secrets.into_masker(), bytes: Vec::new() };
        let key = AttemptKey { node: "n1".parse().unwrap(), run: [0; 6].into(), step: 0, number: 1 };
        let mut stored = Vec::new();
        for (offset, data) in [(0, "a\nb\nses"), (0, "a\n"), (5, "esame"), (20, "gap"), (10, "!\n")] {
            pending.append(&LogChunk { attempt: key.attempt(), offset, data: data.into() });
            if let Some(NodeMessage::Log(log)) = pending.take(&key, Masker::drain) {
                stored.extend(log.data);
            }
        }
        assert_eq!((String::from_utf8(stored).unwrap().as_str(), pending.open.received), ("b\n***!\n", 12));
    }
}
