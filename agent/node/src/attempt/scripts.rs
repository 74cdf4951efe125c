//! A step's scripts: how their text becomes a command, and how their outputs come back.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, chown, fchown};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, ensure};
use nix::libc::{O_NOFOLLOW, O_NONBLOCK};
use stoker_io::durable;
use stoker_model::step::Shell;

use super::process::Command;

/// The most that a step's outputs may hold together, in bytes.
const MAX_OUTPUTS: usize = 1 << 20;

/// Writes scripts into the unit's scratch folder, which an ordinary user can enter but not list.
pub struct Scripts {
    scratch: PathBuf,
    written: AtomicU32,
}

pub struct Script {
    pub command: Command,
    outputs: PathBuf,
}

impl Scripts {
    pub fn new(scratch: PathBuf) -> Self {
        Self { scratch, written: AtomicU32::new(0) }
    }

    pub fn scratch(&self) -> &Path {
        &self.scratch
    }

    pub fn command(&self, text: &str, shell: &Shell) -> anyhow::Result<Script> {
        let number = self.written.fetch_add(1, Ordering::Relaxed);
        let path = self.scratch.join(format!("script-{number}"));
        let outputs = self.scratch.join(format!("outputs-{number}"));
        let mut arguments = interpreter(text);
        arguments.push(path.display().to_string());
        let mut command = Command::new(arguments, shell)?;
        let uid = Some(command.user.uid.as_raw());
        let gid = Some(command.user.gid.as_raw());
        let write = || {
            let mut file = File::options().write(true).create_new(true).mode(0o500).open(&path)?;
            file.write_all(text.as_bytes())?;
            fchown(&file, uid, gid)?;
            fs::DirBuilder::new().mode(0o700).create(&outputs)?;
            chown(&outputs, uid, gid)
        };
        write().with_context(|| format!("cannot write {}", path.display()))?;
        command.env.insert("STOKER_OUTPUTS".into(), outputs.clone().into());
        Ok(Script { command, outputs })
    }
}

impl Script {
    /// Adds what the script wrote to `outputs`. If one is amiss, the others are still added.
    pub fn collect(&self, declared: &[String], outputs: &mut BTreeMap<String, String>) -> anyhow::Result<()> {
        let mut room = MAX_OUTPUTS;
        let mut outcome = Ok(());
        for output in declared {
            let text =
                read_output(&self.outputs, output, room).with_context(|| format!("cannot read the output {output}"));
            match text.and_then(|text| {
                text.with_context(|| format!("the script did not write its output to $STOKER_OUTPUTS/{output}"))
            }) {
                Ok(text) => {
                    room -= text.len();
                    outputs.insert(output.clone(), text.strip_suffix('\n').unwrap_or(&text).into());
                }
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        outcome
    }
}

/// Reads the `#!` line as the kernel would. The script is not executed itself, since `/run` is often `noexec`.
fn interpreter(text: &str) -> Vec<String> {
    let Some(line) = text.lines().next().and_then(|line| line.strip_prefix("#!")) else {
        return vec!["/bin/sh".into(), "-e".into()];
    };
    line.trim().splitn(2, [' ', '\t']).map(|word| word.trim().into()).collect()
}

/// The script's user owns the folder, and must not be able to make root read somebody else's file.
fn read_output(folder: &Path, name: &str, room: usize) -> anyhow::Result<Option<String>> {
    let opened = File::options().read(true).custom_flags(O_NOFOLLOW | O_NONBLOCK).open(folder.join(name));
    ensure!(
        opened.as_ref().err().and_then(std::io::Error::raw_os_error) != Some(nix::libc::ELOOP),
        "it is a symbolic link"
    );
    let Some(file) = durable::found(opened)? else { return Ok(None) };
    let metadata = file.metadata()?;
    let user = fs::metadata(folder)?.uid();
    ensure!(
        metadata.is_file() && (user == 0 || metadata.uid() == user),
        "it is not a regular file of the script's user"
    );
    let mut bytes = Vec::new();
    file.take(room as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= room, "a step's outputs may hold {} KiB together", MAX_OUTPUTS >> 10);
    String::from_utf8(bytes).map(Some).ok().context("it is not UTF-8 text; encode it, as with base64")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_line_picks_the_interpreter_and_at_most_one_argument() {
        assert_eq!(interpreter("echo hi\n"), ["/bin/sh", "-e"]);
        assert_eq!(interpreter("#!/bin/bash\necho"), ["/bin/bash"]);
        assert_eq!(interpreter("#! /usr/bin/env  -S bash -eu \n"), ["/usr/bin/env", "-S bash -eu"]);
    }

    #[test]
    fn an_output_that_is_a_link_or_too_long_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("real"), "12345").unwrap();
        std::os::unix::fs::symlink("real", folder.path().join("link")).unwrap();
        assert_eq!(read_output(folder.path(), "real", 5).unwrap().as_deref(), Some("12345"));
        assert!(read_output(folder.path(), "real", 4).is_err());
        assert!(read_output(folder.path(), "link", 5).unwrap_err().to_string().contains("symbolic link"));
    }
}
