//! Reads a `-f` file, through the user's `sops` if it is encrypted.

use std::io::ErrorKind;
use std::path::Path;
use std::process::Command;

use stoker_plan::yaml;

use super::disk;

pub fn read(path: &Path) -> Result<String, String> {
    let text = disk::read_text(path)?;
    if is_encrypted(&text) { decrypt(path) } else { Ok(text) }
}

/// SOPS keeps its metadata under the key `sops`, in YAML and in JSON.
fn is_encrypted(text: &str) -> bool {
    yaml::parse("", text).is_ok_and(|document| document.to_json()["sops"].get("mac").is_some())
}

/// The clear text goes through a pipe, and never to the disk.
fn decrypt(path: &Path) -> Result<String, String> {
    let format = if path.extension().is_some_and(|extension| extension == "json") { "json" } else { "yaml" };
    let ended = Command::new("sops")
        .args(["--decrypt", "--input-type", format, "--output-type", format])
        .arg(Path::new(".").join(path))
        .stdin(std::process::Stdio::inherit())
        .output()
        .map_err(|error| match error.kind() {
            ErrorKind::NotFound => "it is encrypted with SOPS, and there is no `sops` on the PATH; install it".into(),
            _ => format!("cannot run `sops`: {error}"),
        })?;
    if !ended.status.success() {
        return Err(format!("`sops` cannot decrypt it: {}", String::from_utf8_lossy(&ended.stderr).trim()));
    }
    String::from_utf8(ended.stdout).map_err(|_| "`sops` has printed something other than text".into())
}
