//! The SELinux labels that the node's policy assigns to new paths.
//!
//! The kernel gives a new file its folder's label. The policy often wants another, and a confined service can then
//! not read the file. The exception is a folder with a custom label, as from `chcon` or a container's `:z` volume. What is
//! new in it inherits that label.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};
use stoker_io::durable::{found, parent};
use stoker_model::step::Form;

use super::Wanted;
use super::extended::{SELINUX_LABEL, if_supported};

/// Keeps a command line well below the kernel's limit.
const PATHS_PER_LOOKUP: usize = 256;

/// What `matchpathcon` prints for a path that the policy leaves alone.
const NO_LABEL: &str = "<<none>>";

#[derive(Default)]
pub struct Labels(BTreeMap<PathBuf, String>);

impl Labels {
    /// Looks up the paths that writing `files` would create, their missing folders included. On a node without labels
    /// it runs no program.
    pub fn for_new_paths<'a>(files: impl Iterator<Item = &'a Wanted<'a>>) -> anyhow::Result<Self> {
        let mut by_kind: BTreeMap<&str, BTreeSet<&Path>> = BTreeMap::new();
        let mut follows_policy: BTreeMap<&Path, bool> = BTreeMap::new();
        for wanted in files {
            let path = wanted.owned.path.as_path();
            let (kind, is_kind): (_, fn(&std::fs::Metadata) -> bool) = match wanted.file.form {
                Form::Content(_) | Form::Blob(_) | Form::Download(_) | Form::Block(_) => {
                    ("file", std::fs::Metadata::is_file)
                }
                Form::Directory => ("dir", std::fs::Metadata::is_dir),
                // A link is always made anew.
                Form::Link(_) => ("lnk_file", |_| false),
                Form::Absent | Form::Unknown => continue,
            };
            let metadata = if wanted.owned.follows_link { path.metadata() } else { path.symlink_metadata() };
            let folders = || path.ancestors().skip(1);
            let is_new = !metadata.is_ok_and(|metadata| is_kind(&metadata));
            let Some(existing) = folders().find(|folder| is_new && folder.exists()) else { continue };
            if !follows_policy.contains_key(existing) {
                follows_policy.insert(existing, has_label_from_policy(existing)?);
            }
            if follows_policy[existing] {
                by_kind.entry(kind).or_default().insert(path);
                by_kind.entry("dir").or_default().extend(folders().take_while(|folder| !folder.exists()));
            }
        }
        let mut labels = Self::default();
        for (kind, paths) in by_kind {
            for paths in Vec::from_iter(paths).chunks(PATHS_PER_LOOKUP) {
                labels.look_up(kind, paths)?;
            }
        }
        Ok(labels)
    }

    fn look_up(&mut self, kind: &str, paths: &[&Path]) -> anyhow::Result<()> {
        let output = Command::new("matchpathcon").args(["-n", "-m", kind]).args(paths).output();
        let Some(output) = found(output).context("cannot look up SELinux labels")? else { return Ok(()) };
        let printed = String::from_utf8_lossy(&output.stdout);
        if printed.lines().count() != paths.len() {
            // A disk may have labels from a policy that is no longer installed.
            let is_enabled = Path::new("/sys/fs/selinux/enforce").exists();
            ensure!(
                !is_enabled,
                "cannot look up SELinux labels; matchpathcon says: {}",
                String::from_utf8_lossy(&output.stderr).trim()
            );
            return Ok(());
        }
        let assigned = paths.iter().zip(printed.lines()).filter(|(_, label)| *label != NO_LABEL);
        self.0.extend(assigned.map(|(path, label)| (path.into(), label.into())));
        Ok(())
    }

    pub fn of(&self, path: &Path) -> Option<&str> {
        self.0.get(path).map(String::as_str)
    }
}

/// Gives a folder and all that is in it the labels of the node's policy, unless its parent has a custom label. On a node
/// without labels it runs no program.
pub fn relabel(folder: &Path) -> anyhow::Result<()> {
    if !has_label_from_policy(parent(folder))? {
        return Ok(());
    }
    let Some(output) = found(Command::new("restorecon").arg("-R").arg(folder).output())? else { return Ok(()) };
    ensure!(output.status.success(), "restorecon says: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

/// Whether the folder has the type that the policy gives to it or, as after a plain `mkdir`, to a folder above it.
fn has_label_from_policy(folder: &Path) -> anyhow::Result<bool> {
    let Ok(Some(label)) = xattr::get_deref(folder, SELINUX_LABEL) else { return Ok(false) };
    let label = String::from_utf8_lossy(&label);
    let mut of_policy = Labels::default();
    of_policy.look_up("dir", &Vec::from_iter(folder.ancestors()))?;
    Ok(of_policy.0.values().any(|assigned| type_of(assigned) == type_of(&label)))
}

/// A label is `USER:ROLE:TYPE`, and may end in `:LEVEL`.
fn type_of(label: &str) -> Option<&str> {
    label.trim_end_matches('\0').split(':').nth(2)
}

/// Does not follow a link at `path`. A file system that is mounted with one label for all takes no other.
pub fn set_label(path: &Path, label: Option<&str>) -> std::io::Result<()> {
    let Some(label) = label else { return Ok(()) };
    if_supported(xattr::set(path, SELINUX_LABEL, format!("{label}\0").as_bytes())).map(drop)
}
