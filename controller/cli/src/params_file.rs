//! Reads a `-f` file, through the user's `sops` if it is encrypted.

use std::io::{ErrorKind, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use stoker_frontends::input::leaves;
use stoker_plan::yaml;

use super::disk;

pub fn read(path: &Path) -> Result<String, String> {
    let text = disk::read_text(path)?;
    let document = yaml::parse("", &text).map(|document| document.to_json()).unwrap_or_default();
    // SOPS keeps its metadata under the key `sops`, in YAML and in JSON.
    if document["sops"].get("mac").is_some() {
        return decrypt(&text);
    }
    if leaves(&document).iter().any(|value| value.starts_with("ENC[AES256_GCM,")) {
        return Err(
            "it has a value that SOPS has encrypted, and not the `sops` key that is needed to decrypt it".into()
        );
    }
    Ok(text)
}

/// The clear text goes through a pipe, and never to the disk. The file itself may be a pipe, which cannot be read again.
fn decrypt(text: &str) -> Result<String, String> {
    let format = if text.trim_start().starts_with('{') { "json" } else { "yaml" };
    let failed = |error: std::io::Error| match error.kind() {
        ErrorKind::NotFound => "it is encrypted with SOPS, and there is no `sops` on the PATH; install it".into(),
        _ => format!("cannot run `sops`: {error}"),
    };
    let mut sops = Command::new("sops");
    sops.args(["--decrypt", "--input-type", format, "--output-type", format, "/dev/stdin"]);
    let mut sops = sops.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().map_err(failed)?;
    // If it has ended already, its own message says why.
    let _ = sops.stdin.take().map(|mut input| input.write_all(text.as_bytes()));
    let ended = sops.wait_with_output().map_err(failed)?;
    if !ended.status.success() {
        return Err(format!("`sops` cannot decrypt it: {}", String::from_utf8_lossy(&ended.stderr).trim()));
    }
    String::from_utf8(ended.stdout).map_err(|_| "`sops` has printed something other than text".into())
}
