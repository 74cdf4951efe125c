//! `logs`, and the stream of lines that `exec` prints too.

use std::collections::HashMap;

use serde_json::json;
use stoker_proto::{LogPart, LogsRequest};

use super::client::{self, Client, Outage};
use super::{Outcome, arguments, follow, text};

/// A longer line is printed in pieces.
const MAX_LINE: usize = 64 << 10;

pub async fn logs(client: Client, options: arguments::Logs, json: bool) -> Outcome {
    let mut of = client::of_stack(&options.stack);
    if options.follow {
        // After an outage the stack's latest run may be another one, or have ended.
        let run = follow::snapshot(&client, of.clone()).await?;
        of = if run.has_ended() { of } else { client::of_run(&run.summary.id) };
    }
    let request = LogsRequest {
        of: Some(of),
        received: Vec::new(),
        step: options.step.unwrap_or_default(),
        node: options.node.unwrap_or_default(),
        follow: options.follow,
    };
    // One task's log needs no labels, and is then fit for a pipe.
    let bare = !request.step.is_empty() && !request.node.is_empty();
    each_line(&client, request, |part, line| {
        let again = if part.attempt > 1 { format!(" (attempt {})", part.attempt) } else { String::new() };
        Some(match (json, bare) {
            (true, _) => {
                let line = line.strip_suffix('\n').unwrap_or(line);
                text::escaped(
                    &json!({"step": part.step, "node": part.node, "attempt": part.attempt, "line": line}).to_string(),
                )
            }
            (false, true) => printable(line),
            (false, false) => format!("{} {}{again} | {}", part.node, part.step, printable(line)),
        })
    })
    .await
}

pub fn printable(line: &str) -> String {
    text::harmless(line).trim_end_matches('\n').into()
}

/// Calls `show` for each line, with its newline if it has one, and prints what that gives. After an outage it goes on where it was.
pub async fn each_line(
    client: &Client,
    mut request: LogsRequest,
    mut show: impl FnMut(&LogPart, &str) -> Option<String>,
) -> Outcome {
    let mut logs = HashMap::<_, Log>::new();
    let mut outage = Outage::default();
    loop {
        let mut parts = client.api.clone().logs(request.clone()).await.map(tonic::Response::into_inner);
        let status = loop {
            let part = match parts.as_mut() {
                Ok(parts) => parts.message().await,
                Err(status) => break status.clone(),
            };
            match part {
                Ok(Some(part)) => {
                    outage.over();
                    let log = logs.entry((part.step.clone(), part.node.clone(), part.attempt)).or_default();
                    let shown = Vec::from_iter(log.lines(&part).iter().filter_map(|line| show(&part, line)));
                    // Together, since each print is a system call.
                    if !shown.is_empty() {
                        text::print(shown.join("\n"))?;
                    }
                    log.last = LogPart { data: Vec::new(), ..part };
                }
                Ok(None) => return Ok(()),
                Err(status) => break status,
            }
        };
        if !request.follow {
            return Err(status.into());
        }
        outage.wait_out(status, text::say).await?;
        request.received = logs.values().map(|log| log.last.clone()).collect();
    }
}

#[derive(Default)]
struct Log {
    /// The start of a line.
    open: Vec<u8>,
    /// The part that came last, without its data.
    last: LogPart,
}

impl Log {
    fn lines(&mut self, part: &LogPart) -> Vec<String> {
        let mut lines = Vec::new();
        let mut flush = |open: &mut Vec<u8>| lines.push(String::from_utf8_lossy(&std::mem::take(open)).into_owned());
        for byte in &part.data {
            let starts_character = byte & 0xc0 != 0x80;
            if self.open.len() >= MAX_LINE + if starts_character { 0 } else { 4 } {
                flush(&mut self.open);
            }
            self.open.push(*byte);
            if *byte == b'\n' {
                flush(&mut self.open);
            }
        }
        if part.last && !self.open.is_empty() {
            flush(&mut self.open);
        }
        lines
    }
}
