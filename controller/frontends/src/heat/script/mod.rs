//! The scripts that do on a node what Heat's agent and cloud-init would. Each is some definitions, in which all of a
//! template's text is quoted, and then one of the shell files beside this one.

pub mod boot;
mod cloud_config;
pub mod deployment;
mod settings;
pub mod signals;

use base64::prelude::{BASE64_STANDARD, Engine};
use stoker_model::job::Prerequisite;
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
    pub prerequisites: Vec<Prerequisite>,
}

/// The names of the folders in which a node keeps its records.
#[derive(Clone, Default)]
pub struct Folders {
    pub stack: String,
    pub step: String,
    /// Of the handles that the step may signal.
    pub handles: Vec<String>,
}

/// One word of shell.
fn quote(text: &str) -> Result<String, String> {
    if text.contains('\0') {
        Err("a NUL character cannot reach a script".into())
    } else {
        Ok(format!("'{}'", text.replace('\'', r"'\''")))
    }
}

/// How every script starts.
fn start(Folders { stack, step, handles }: &Folders) -> String {
    format!("#!/bin/sh\nstack={stack}\nstep={step}\nhandles='{}'\n{COMMON}", handles.join(" "))
}

/// Makes the folder in which a server's scripts note what they start. Its `undo` stops all that.
pub fn occupy(folders: &Folders) -> Scripts {
    Scripts {
        run: start(folders) + "private \"$server\"\n[ -e \"$server/since\" ] || date +%s | store \"$server/since\"\n",
        undo: start(folders) + include_str!("leave.sh"),
        ..Scripts::default()
    }
}

/// Gives `None` for what is no result, such as a plan's stand-in.
fn files(outputs: &Outputs) -> Option<Vec<(&str, String)>> {
    let lines = outputs.get(RESULT)?.lines().map(|line| {
        let (name, encoded) = line.split_once(' ')?;
        Some((name, String::from_utf8_lossy(&BASE64_STANDARD.decode(encoded).ok()?).into()))
    });
    lines.collect()
}
