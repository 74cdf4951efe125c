//! `logs --service`: a service's journal from every node that has it, with secrets masked.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap, VecDeque};
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::stream::{self, BoxStream, StreamExt};
use serde_json::Value as Json;
use stoker_engine::State;
use stoker_model::names::{NodeName, some_of};
use stoker_model::step::Claim;
use stoker_model::transfer::{JournalQuery, Reply, Request};
use stoker_proto::{ServiceLogEntry, ServiceLogsRequest};
use stoker_redaction::Masker;
use stoker_scheduler::{AccessScope, Refusal, Scheduler};
use tonic::Status;

use super::link::Link;
use super::{Transfers, require_ability};
use crate::access::Call;
use crate::redaction::with_masker;
use crate::status::refused;

/// A longer entry is left out, and a line says so.
const MAX_ENTRY: usize = 1 << 20;

/// How often a followed journal is opened again while its node is unreachable.
const REOPEN: Duration = Duration::from_secs(1);

impl Transfers {
    pub async fn service_logs(
        &self,
        call: &Call,
        request: ServiceLogsRequest,
    ) -> Result<BoxStream<'static, ServiceLogEntry>, Status> {
        let access = call.access();
        let asked = request.clone();
        let units =
            self.engine.look(move |scheduler| units_by_node(scheduler, &access, &asked)).await?.map_err(refused)?;
        self.audit.note(call, "").await;
        let ServiceLogsRequest { since, follow, mut cursors, .. } = request;
        let journal = |(node, units): (NodeName, Vec<String>)| {
            let query = JournalQuery { units, since, cursor: cursors.remove(&*node).unwrap_or_default(), follow };
            let reader = Reader {
                transfers: self.clone(),
                node,
                query,
                link: None,
                rest: Vec::new(),
                ready: VecDeque::new(),
                has_failed: false,
            };
            stream::unfold(reader, |mut reader| async move { Some((reader.next().await?, reader)) }).boxed()
        };
        let journals = units.into_iter().map(journal).collect();
        Ok(if follow { stream::select_all(journals).boxed() } else { in_order_of_time(journals).await })
    }
}

/// For each node, those of the stack's units there that the operator means.
fn units_by_node(
    scheduler: &Scheduler,
    access: &AccessScope,
    ServiceLogsRequest { stack, service, node, .. }: &ServiceLogsRequest,
) -> Result<BTreeMap<NodeName, Vec<String>>, Refusal> {
    let placements = &scheduler.stack_in(access, stack)?.placements;
    scheduler.may_change(access, stack)?;
    if !node.is_empty() {
        access.sees_node(scheduler.fleet().enrolled(node)?)?;
    }
    let mut declared = BTreeSet::new();
    let mut units = BTreeMap::<NodeName, Vec<String>>::new();
    for (on, _, placement) in placements.iter().filter(|(on, ..)| node.is_empty() || ***on == **node) {
        if scheduler.fleet().node(on).is_none_or(|on| access.sees_node(on).is_err()) {
            continue;
        }
        for claim in &placement.claims {
            let (Claim::OwnUnit(unit) | Claim::InstalledUnit { name: unit, .. }) = claim else { continue };
            declared.insert(unit.as_str());
            if is_meant(service, unit) {
                units.entry(on.clone()).or_default().extend(with_its_service(unit));
            }
        }
    }
    if units.is_empty() {
        let on_node = if node.is_empty() { String::new() } else { format!(" on {node}") };
        let others = if declared.is_empty() { "none".into() } else { some_of(declared) };
        return Err(Refusal::Unknown(format!("{stack} has no service {service}{on_node}; it has {others}")));
    }
    Ok(units)
}

/// `shop` means `shop.service`, `shop.timer` and every `shop@….service`. `shop*` means `shop-worker.service` too.
fn is_meant(given: &str, unit: &str) -> bool {
    if let Some(start) = given.strip_suffix('*') {
        return unit.starts_with(start);
    }
    let given = given.trim_end_matches("@.service").trim_end_matches('@');
    unit.strip_prefix(given).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '@']))
}

/// A timer's output is that of the service which it starts.
fn with_its_service(unit: &str) -> impl Iterator<Item = String> {
    [unit.to_owned()].into_iter().chain(unit.strip_suffix(".timer").map(|name| format!("{name}.service")))
}

/// Holds the next entry of each journal, and no more.
async fn in_order_of_time(
    mut journals: Vec<BoxStream<'static, ServiceLogEntry>>,
) -> BoxStream<'static, ServiceLogEntry> {
    let heads = join_all(journals.iter_mut().map(StreamExt::next)).await;
    let times = heads.iter().enumerate().filter_map(|(index, head)| Some(Reverse((head.as_ref()?.at, index))));
    let earliest: BinaryHeap<_> = times.collect();
    let merged = stream::unfold((journals, heads, earliest), |(mut journals, mut heads, mut earliest)| async move {
        let Reverse((_, index)) = earliest.pop()?;
        let next = journals[index].next().await;
        earliest.extend(next.as_ref().map(|next| Reverse((next.at, index))));
        let entry = std::mem::replace(&mut heads[index], next)?;
        Some((entry, (journals, heads, earliest)))
    });
    merged.boxed()
}

/// Reads one node's journal. If that is followed, it goes on where it was once a lost node is back.
struct Reader {
    transfers: Transfers,
    node: NodeName,
    query: JournalQuery,
    link: Option<Link>,
    /// The start of a line.
    rest: Vec<u8>,
    ready: VecDeque<ServiceLogEntry>,
    has_failed: bool,
}

impl Reader {
    async fn next(&mut self) -> Option<ServiceLogEntry> {
        while self.ready.is_empty() {
            if self.has_failed {
                if !self.query.follow {
                    return None;
                }
                tokio::time::sleep(REOPEN).await;
            }
            match self.read_piece().await {
                Ok(true) => {}
                Ok(false) => return None,
                Err(status) => {
                    self.link = None;
                    if !std::mem::replace(&mut self.has_failed, true) {
                        let failure = status.message().into();
                        return Some(ServiceLogEntry { node: self.node.to_string(), failure, ..Default::default() });
                    }
                }
            }
        }
        self.ready.pop_front()
    }

    /// Tells whether there may be more.
    async fn read_piece(&mut self) -> Result<bool, Status> {
        let Transfers { engine, links, .. } = &self.transfers;
        let node = self.node.clone();
        let link = match &mut self.link {
            Some(link) => link,
            None => {
                let asked = node.clone();
                engine.look(move |scheduler| require_ability(scheduler, &asked)).await?.map_err(refused)?;
                let (link, _) = links.open(&node, Request::OpenJournal(self.query.clone())).await?;
                self.has_failed = false;
                self.rest.clear();
                self.link.insert(link)
            }
        };
        link.send(Request::Read);
        let Reply::Data(piece) = link.reply().await? else { return Ok(false) };
        let mut entries = take_entries(&mut self.rest, &piece, &node);
        let cursor = entries.iter().map(|entry| &entry.cursor).rfind(|cursor| !cursor.is_empty()).cloned();
        let secrets =
            engine.look_at_state(move |state: &State| state.secrets.on_node(&node, "", &state.scheduler)).await?;
        let mask = move |masker: Masker| {
            entries.iter_mut().for_each(|entry| masker.mask(&mut entry.message));
            entries
        };
        self.ready.extend(with_masker(secrets, mask).await?);
        // Only now, so that the entries are read again after a failure.
        if let Some(cursor) = cursor {
            self.query.cursor = cursor;
        }
        Ok(true)
    }
}

/// The entries whose lines end in `piece`. `rest` has the start of the first, and gets that of the next.
fn take_entries(rest: &mut Vec<u8>, piece: &[u8], node: &NodeName) -> Vec<ServiceLogEntry> {
    let mut entries = Vec::new();
    for part in piece.split_inclusive(|byte| *byte == b'\n') {
        if rest.len() <= MAX_ENTRY {
            rest.extend(part);
        }
        if part.ends_with(b"\n") {
            entries.push(ServiceLogEntry { node: node.to_string(), ..entry(&std::mem::take(rest)) });
        }
    }
    entries
}

fn entry(line: &[u8]) -> ServiceLogEntry {
    let Ok(fields) = serde_json::from_slice::<Json>(line) else {
        return ServiceLogEntry { message: "(an entry is too long to show)".into(), ..Default::default() };
    };
    // The journal gives a value that is not printable text as its bytes.
    let text = |name: &str| match &fields[name] {
        Json::String(text) => Some(text.clone()),
        bytes => Some(String::from_utf8_lossy(&serde_json::from_value::<Vec<u8>>(bytes.clone()).ok()?).into_owned()),
    };
    let microseconds: i64 = text("__REALTIME_TIMESTAMP").and_then(|time| time.parse().ok()).unwrap_or_default();
    ServiceLogEntry {
        // What systemd itself says about a unit has the first.
        unit: text("UNIT").or_else(|| text("_SYSTEMD_UNIT")).unwrap_or_default(),
        at: microseconds / 1000,
        message: text("MESSAGE").unwrap_or_default(),
        cursor: text("__CURSOR").unwrap_or_default(),
        ..Default::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_are_whole_wherever_a_piece_ends_and_one_that_is_too_long_is_not_held() {
        let long = format!("{{\"MESSAGE\":\"{}\"}}\n", "x".repeat(3 * MAX_ENTRY));
        let journal = format!("{{\"MESSAGE\":\"one\"}}\n{long}{{\"MESSAGE\":[116,27,255]}}\n");
        for size in [7, 4096] {
            let mut rest = Vec::new();
            let mut messages = Vec::new();
            for piece in journal.as_bytes().chunks(size) {
                messages
                    .extend(take_entries(&mut rest, piece, &"n1".parse().unwrap()).into_iter().map(|it| it.message));
                assert!(rest.len() <= MAX_ENTRY + size);
            }
            assert_eq!(messages, ["one", "(an entry is too long to show)", "t\x1b\u{fffd}"]);
        }
    }

    #[test]
    fn a_name_means_its_units_and_its_instances_and_no_longer_name() {
        let units = ["shop.service", "shop@8001.service", "shop.timer", "shop-worker.service"];
        let meant = |given| units.map(|unit| is_meant(given, unit));
        assert_eq!(meant("shop"), [true, true, true, false]);
        assert_eq!(meant("shop*"), [true; 4]);
        assert_eq!(meant("shop@8001"), [false, true, false, false]);
        assert_eq!(meant("shop.service"), [true, false, false, false]);
    }
}
