//! A wait condition's signals: giving one, waiting for them, and what they have said.

use std::time::Duration;

use serde_json::{Value as Json, json};
use stoker_model::protocol::Outputs;

use super::{Folders, Scripts, files, quote, start};
use crate::heat::python::{self, Keys};
use crate::heat::value::Map;

/// A handle's `curl_cli`. Its first word is a bare name, as `curl` is, since some scripts put a folder before it.
pub fn command(handle: &str) -> String {
    format!("env sh /var/lib/stoker-heat/signal {handle}")
}

/// Where a node takes signals over HTTP. Only its own programs can reach that.
const LISTENER: &str = "127.0.0.1:7472";

/// A handle's URL. `secret` keeps the node's other users from signalling.
pub fn url(handle: &str, secret: &str) -> String {
    format!("http://{LISTENER}/{handle}/{secret}")
}

/// The keys of the step that answers at these URLs.
pub fn listener<'a>(urls: impl Iterator<Item = &'a String>) -> Json {
    let paths = String::from_iter(urls.map(|url| url.replace(&format!("http://{LISTENER}"), "") + "\n"));
    let socket = format!("[Socket]\nListenStream={LISTENER}\nAccept=yes\n[Install]\nWantedBy=sockets.target\n");
    let service = "[Unit]\nCollectMode=inactive-or-failed\n\
        [Service]\nExecStart=/bin/sh /etc/stoker/heat-signals/listen\nStandardInput=socket\nStandardError=journal\nRuntimeMaxSec=30\n";
    json!({
        "files": {
            "/etc/stoker/heat-signals/listen": {"content": include_str!("listen.sh")},
            "/etc/stoker/heat-signals/paths": {"content": paths, "mode": "0600", "on_change": "none"},
            "/etc/systemd/system/stoker-heat-signals.socket": {"content": socket},
            "/etc/systemd/system/stoker-heat-signals@.service": {"content": service},
        },
        "services": ["stoker-heat-signals.socket"],
        "settle": "0s",
    })
}

/// What a script needs if it has any handles.
pub(super) fn definitions(handles: &[String]) -> Result<String, String> {
    Ok(if handles.is_empty() { String::new() } else { format!("signaller={}\n", quote(include_str!("signal.sh"))?) })
}

/// Gives the signals that are there.
pub fn gather(handle: &str, folders: &Folders) -> Scripts {
    Scripts { run: format!("{}report \"$home/signals/{handle}\"\n", start(folders)), ..Scripts::default() }
}

/// Waits for `wanted` signals from this node, unless the condition has been met before with this `count` or more.
pub fn wait(handle: &str, folders: &Folders, count: usize, wanted: usize, timeout: Duration) -> Scripts {
    let variables = format!("handle={handle} total={count} wanted={wanted} seconds={}\n", timeout.as_secs());
    Scripts {
        run: [start(folders), variables, include_str!("wait.sh").into()].concat(),
        undo: start(folders) + "forget\n",
        ..Scripts::default()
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
            // The second name of each is CloudFormation's.
            let id = signal.get("id").or(signal.get("UniqueId")).map_or((data.len() + 1).to_string(), python::text);
            data.insert(id.into(), signal.get("data").or(signal.get("Data")).cloned().unwrap_or_default());
        }
    }
    Some(python::json(&data.into(), Keys::AsGiven))
}
