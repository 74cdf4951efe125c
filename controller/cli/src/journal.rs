//! `logs --service`: a service's journal from a stack's nodes.

use serde_json::json;
use stoker_client::shown;
use stoker_proto::{ServiceLogEntry, ServiceLogsRequest};

use super::client::{Client, Outage};
use super::{Failure, Outcome, arguments, logs, text};

pub async fn show(mut client: Client, service: String, options: arguments::Logs, json: bool) -> Outcome {
    let arguments::Logs { stack, node, since, follow, .. } = options;
    let mut request = ServiceLogsRequest {
        stack,
        service,
        node: node.unwrap_or_default(),
        since,
        follow,
        cursors: Default::default(),
    };
    let mut outage = Outage::default();
    let mut is_whole = true;
    loop {
        let read = async {
            let mut entries = match client.api.service_logs(request.clone()).await {
                Ok(entries) => entries.into_inner(),
                Err(status) => return Outcome::Ok(Err(status)),
            };
            outage.over();
            loop {
                match entries.message().await {
                    Ok(Some(entry)) if !entry.failure.is_empty() => {
                        is_whole = false;
                        text::warn(&entry.failure);
                    }
                    Ok(Some(entry)) => {
                        print(&entry, json)?;
                        request.cursors.extend((!entry.cursor.is_empty()).then_some((entry.node, entry.cursor)));
                    }
                    Ok(None) => return Ok(Ok(())),
                    Err(status) => return Ok(Err(status)),
                }
            }
        };
        match read.await? {
            Ok(()) => return if is_whole { Ok(()) } else { Err(Failure::Exit(1)) },
            Err(status) if follow => outage.wait_out(status, text::say).await?,
            Err(status) => return Err(status.into()),
        }
    }
}

fn print(ServiceLogEntry { node, unit, at, message, .. }: &ServiceLogEntry, json: bool) -> Outcome {
    let at = shown::time(*at);
    if json {
        return text::print(text::escaped(
            &json!({"node": node, "unit": unit, "at": at, "message": message}).to_string(),
        ));
    }
    let unit = logs::printable(unit.trim_end_matches(".service"));
    logs::printable(message).split('\n').try_for_each(|line| text::print(format!("{at} {node} {unit} | {line}")))
}
