//! The folder that `render` writes.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use stoker_io::durable;
use stoker_model::step::{Blob, File, Form, Step};

use crate::{Failure, Outcome};

/// Marks a folder as one that may be replaced.
const MARKER: &str = ".stoker-render";

pub struct Folder {
    root: PathBuf,
    /// Both are relative to the root.
    pub written: Vec<String>,
    pub left_out: Vec<String>,
}

impl Folder {
    /// Only its owner may enter it, since its files may hold secrets.
    pub fn replace(root: &Path) -> Outcome<Self> {
        let failed = |error: io::Error| Failure::BadInput(format!("--out {}: {error}", root.display()));
        let entries = durable::found(fs::read_dir(root)).map_err(failed)?.into_iter().flatten();
        let entries: Vec<_> = entries.collect::<Result<_, _>>().map_err(failed)?;
        if !entries.is_empty() && !root.join(MARKER).exists() {
            return Err(failed(io::Error::other("the folder has files that `render` did not write; name a new one")));
        }
        for entry in entries.iter().filter(|entry| entry.file_name() != MARKER) {
            let remove = if entry.file_type().map_err(failed)?.is_dir() { fs::remove_dir_all } else { fs::remove_file };
            remove(entry.path()).map_err(failed)?;
        }
        DirBuilder::new().recursive(true).create(root).map_err(failed)?;
        fs::set_permissions(root, Permissions::from_mode(0o700)).map_err(failed)?;
        fs::write(root.join(MARKER), "`controller render` has written this folder, and may replace it.\n")
            .map_err(failed)?;
        Ok(Self { root: root.into(), written: Vec::new(), left_out: Vec::new() })
    }

    /// Writes a step's files below the folder `below`. `blobs` are by digest, each with a file that holds it.
    pub fn add(&mut self, below: &Path, step: &Step, blobs: &BTreeMap<String, (Blob, PathBuf)>) -> Outcome {
        let relative = |path: &str| below.join(path.trim_start_matches('/'));
        for file in step.all_files().filter(|file| file.form != Form::Absent) {
            let path = relative(&file.path);
            let shown = path.display().to_string();
            let is_written = self
                .write(&path, file, blobs)
                .map_err(|error| Failure::Failed(format!("cannot write {shown}: {error}")))?;
            let list = if is_written { &mut self.written } else { &mut self.left_out };
            if file.form != Form::Directory && list.last() != Some(&shown) {
                list.push(shown);
            }
        }
        let of_node = step.archives.iter().map(|it| &it.path).chain(step.edited_files.iter().map(|it| &it.path));
        self.left_out.extend(of_node.map(|path| relative(path).display().to_string()));
        Ok(())
    }

    /// Tells whether the file could be written without the node.
    fn write(&self, relative: &Path, file: &File, blobs: &BTreeMap<String, (Blob, PathBuf)>) -> io::Result<bool> {
        // A link of the stack's may lead anywhere on this machine.
        if relative.ancestors().any(|part| !part.as_os_str().is_empty() && self.root.join(part).is_symlink()) {
            return Ok(false);
        }
        let path = self.root.join(relative);
        DirBuilder::new().recursive(true).mode(0o755).create(path.parent().unwrap_or(&self.root))?;
        match &file.form {
            Form::Content(content) => fs::write(&path, content)?,
            Form::Blob(blob) => {
                let Some((_, source)) = blobs.get(&blob.digest) else { return Ok(false) };
                io::copy(&mut fs::File::open(source)?, &mut fs::File::create(&path)?)?;
            }
            Form::Block(block) => {
                let mut shared = OpenOptions::new().create(true).append(true).open(&path)?;
                writeln!(shared, "{}", block.text.trim_end_matches('\n'))?;
            }
            Form::Link(target) => return symlink(target, &path).map(|()| true),
            Form::Directory => return fs::create_dir_all(&path).map(|()| true),
            Form::Download(_) | Form::Absent | Form::Unknown => return Ok(false),
        }
        // Its owner can still write it, and it is never setuid.
        let mode = file.mode.unwrap_or(0o644) & 0o777 | 0o600;
        fs::set_permissions(&path, Permissions::from_mode(mode)).map(|()| true)
    }
}
