//! The scripts that do on a node what Heat's agent and cloud-init would. Each is some definitions, in which all of a
//! template's text is quoted, and then one of the shell files beside this one.

pub mod boot;
mod cloud_config;
pub mod deployment;
pub mod signals;

use base64::prelude::{BASE64_STANDARD, Engine};
use stoker_model::protocol::Outputs;

/// The one output of a step. Each of its lines has a name, a space, and a file in Base64.
pub const RESULT: &str = "result";

const COMMON: &str = include_str!("common.sh");

#[derive(Default)]
pub struct Scripts {
    pub run: String,
    pub undo: String,
    /// `undo` runs a DELETE action of the user's, and does not only clear up after Stoker.
    pub deletes: bool,
}

/// One word of shell.
fn quote(text: &str) -> Result<String, String> {
    if text.contains('\0') {
        Err("a NUL character cannot reach a script".into())
    } else {
        Ok(format!("'{}'", text.replace('\'', r"'\''")))
    }
}

/// How every script starts. `state` names the step's folder, and `handles` are those that it may signal.
fn start(state: &str, handles: &[String]) -> String {
    format!("#!/bin/sh\nstep={state}\nhandles='{}'\n{COMMON}", handles.join(" "))
}

/// Gives `None` for what is no result, such as a plan's stand-in.
fn files(outputs: &Outputs) -> Option<Vec<(&str, String)>> {
    let lines = outputs.get(RESULT)?.lines().map(|line| {
        let (name, encoded) = line.split_once(' ')?;
        Some((name, String::from_utf8_lossy(&BASE64_STANDARD.decode(encoded).ok()?).into()))
    });
    lines.collect()
}
