//! Reads a stack's files from the operator's disk, and keeps what was read as the bundle to send.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use parking_lot::{Mutex, MutexGuard};
use stoker_frontends::input::Sources;
use stoker_frontends::stack::library;
use stoker_model::bundle::{Bundle, Source};
use stoker_model::digest::Hasher;
use stoker_model::step::Blob;
use stoker_plan::yaml::clean_text;

/// The largest stack file, template, script or file of parameters, in bytes.
const MAX_TEXT: u64 = 8 << 20;

pub struct Disk {
    pub folder: PathBuf,
    read: Mutex<Gathered>,
}

#[derive(Clone, Default)]
pub struct Gathered {
    pub bundle: Bundle,
    /// By digest, with a file that holds each.
    pub blobs: BTreeMap<String, (Blob, PathBuf)>,
}

pub fn read_text(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_TEXT + 1).read_to_end(&mut bytes))
        .map_err(|error| error.to_string())?;
    if bytes.len() as u64 > MAX_TEXT {
        return Err(format!("it is over {} MiB; send large files with `source`", MAX_TEXT >> 20));
    }
    match std::str::from_utf8(&bytes) {
        Ok(text) if !text.contains('\0') => Ok(clean_text(text)),
        other => {
            let valid = other.map_or_else(|error| error.valid_up_to(), |text| text.find('\0').unwrap_or(0));
            Err(format!(
                "line {} is not UTF-8 text; save the file as UTF-8",
                bytes[..valid].split(|byte| *byte == b'\n').count()
            ))
        }
    }
}

impl Disk {
    pub fn new(folder: PathBuf, main: &str) -> Self {
        let bundle = Bundle { main: main.into(), ..Bundle::default() };
        Self { folder, read: Mutex::new(Gathered { bundle, blobs: BTreeMap::new() }) }
    }

    pub fn gathered(&self) -> MutexGuard<'_, Gathered> {
        self.read.lock()
    }

    /// What the bundle calls a file that the operator has named from where they stand.
    pub fn name_of(&self, path: &Path) -> io::Result<String> {
        let above = |path: &Path| fs::canonicalize(Path::new(".").join(path));
        let path = above(path.parent().unwrap_or(path))?.join(path.file_name().unwrap_or_default());
        Ok(pathdiff::diff_paths(&path, above(&self.folder)?).unwrap_or(path).to_string_lossy().into())
    }

    /// Puts the stack's folder before a message that starts with one of its files, so that an editor finds it.
    pub fn locate(&self, message: &str) -> String {
        let gathered = self.gathered();
        match message.split_once(':').filter(|(file, _)| library::text(file).is_none()) {
            Some((file, rest)) if gathered.bundle.texts.contains_key(file) || gathered.bundle.main == file => {
                format!("{}:{rest}", self.folder.join(file).display())
            }
            _ => message.into(),
        }
    }

    /// A link that is named is followed; one inside a folder stays a link.
    fn gather(&self, path: &str) -> io::Result<()> {
        let root = fs::canonicalize(self.folder.join(path))?;
        let mut found = Vec::new();
        for entry in walkdir::WalkDir::new(&root) {
            let entry = entry?;
            let unfit = |why: &str| io::Error::other(format!("{} {why}", entry.path().display()));
            let text = |name: &Path| {
                name.to_str()
                    .filter(|name| !name.contains(char::is_control))
                    .map(String::from)
                    .ok_or_else(|| unfit("has a name that is not plain UTF-8"))
            };
            let kind = match entry.file_type() {
                kind if kind.is_dir() => Source::Folder,
                kind if kind.is_symlink() => Source::Link(text(&fs::read_link(entry.path())?)?),
                kind if kind.is_file() => self.file(entry.path())?,
                _ => return Err(unfit("is not a file, a folder or a link")),
            };
            let below = text(entry.path().strip_prefix(&root).map_err(io::Error::other)?)?;
            found.push((if below.is_empty() { path.into() } else { format!("{path}/{below}") }, kind));
        }
        self.gathered().bundle.sources.extend(found);
        Ok(())
    }

    fn file(&self, path: &Path) -> io::Result<Source> {
        let file = File::open(path)?;
        let mut hasher = Hasher::new();
        let program = file.metadata()?.permissions().mode() & 0o100 != 0;
        let size = io::copy(&mut io::BufReader::with_capacity(256 << 10, file), &mut hasher)?;
        let blob = Blob { digest: hasher.finish(), size };
        self.gathered().blobs.insert(blob.digest.clone(), (blob.clone(), path.into()));
        Ok(if program { Source::Program(blob) } else { Source::File(blob) })
    }
}

impl Sources for Disk {
    fn text(&self, path: &str) -> Result<String, String> {
        if let Some(text) = self.gathered().bundle.texts.get(path) {
            return Ok(text.clone());
        }
        // A built-in module goes into the bundle like any file, so a revision keeps the module that it had.
        let text = library::text(path).unwrap_or_else(|| read_text(&self.folder.join(path)))?;
        self.gathered().bundle.texts.insert(path.into(), text.clone());
        Ok(text)
    }

    fn tree(&self, path: &str) -> Result<Vec<(String, Source)>, String> {
        if !self.gathered().bundle.sources.contains_key(path) {
            self.gather(path).map_err(|error| error.to_string())?;
        }
        self.gathered().bundle.tree(path)
    }

    fn matching(&self, pattern: &str) -> Vec<String> {
        let folder = std::path::absolute(self.folder.join(".")).unwrap_or_default();
        let whole = Path::new(&glob::Pattern::escape(&folder.to_string_lossy())).join(pattern);
        // A `*` stands for a node's name or the like, never for `.git`.
        let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
        let found = glob::glob_with(&whole.to_string_lossy(), options).into_iter().flatten().flatten();
        let relative = |path: PathBuf| {
            Some(if pattern.starts_with('/') { &path } else { path.strip_prefix(&folder).ok()? }.to_str()?.to_owned())
        };
        found.filter_map(relative).collect()
    }
}
