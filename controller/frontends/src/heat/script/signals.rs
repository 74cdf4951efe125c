//! A wait condition's signals: giving one, waiting for them, and what they have said.

use std::time::Duration;

use stoker_model::protocol::Outputs;

use super::{Scripts, files, quote, start};
use crate::heat::python::{self, Keys};
use crate::heat::value::Map;

/// A handle's `curl_cli`. Its first word is a bare name, as `curl` is, since some scripts put a folder before it.
pub fn command(handle: &str) -> String {
    format!("env sh /var/lib/stoker-heat/signal {handle}")
}

/// What a script needs if it has any handles.
pub(super) fn definitions(handles: &[String]) -> Result<String, String> {
    Ok(if handles.is_empty() { String::new() } else { format!("signaller={}\n", quote(include_str!("signal.sh"))?) })
}

/// Gives the signals that are there.
pub fn gather(handle: &str) -> Scripts {
    Scripts { run: format!("{}report \"$home/signals/{handle}\"\n", start("none", &[])), ..Scripts::default() }
}

/// Waits for `wanted` signals from this node, unless the condition has been met before with this `count` or more.
pub fn wait(handle: &str, state: &str, count: usize, wanted: usize, timeout: Duration) -> Scripts {
    let variables = format!("handle={handle} total={count} wanted={wanted} seconds={}\n", timeout.as_secs());
    Scripts {
        run: [start(state, &[]), variables, include_str!("wait.sh").into()].concat(),
        undo: start(state, &[]) + "forget\n",
        deletes: false,
    }
}

pub fn count(outputs: &Outputs) -> usize {
    files(outputs).map_or(0, |files| files.len())
}

/// A condition's `data`, from each of its nodes' results.
pub fn data<'a>(results: impl Iterator<Item = &'a Outputs>) -> Option<String> {
    let mut data = Map::new();
    for mut signals in results.map(files).collect::<Option<Vec<_>>>()? {
        signals.sort_by_key(|(name, _)| (name.len(), *name));
        for (_, body) in signals {
            let signal = python::load(&body).unwrap_or_default();
            let id = signal.get("id").map_or((data.len() + 1).to_string(), python::text);
            data.insert(id.into(), signal.get("data").cloned().unwrap_or_default());
        }
    }
    Some(python::json(&data.into(), Keys::AsGiven))
}
