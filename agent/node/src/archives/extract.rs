//! Extracts a tar or zip archive into an empty folder that only root can reach. No entry can write outside it.

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::os::unix::fs::{PermissionsExt, fchown, lchown, symlink};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail, ensure};
use stoker_model::digest::Hasher;
use tar::EntryType;

use super::manifest::{Entry, Manifest};

/// An archive may expand to this many times its size, or else to [`ALWAYS_ALLOWED`] bytes.
const MAX_RATIO: u64 = 100;
const ALWAYS_ALLOWED: u64 = 256 << 20;
const MAX_ENTRIES: usize = 200_000;

/// The most that tar's headers and padding take for one entry.
const TAR_OVERHEAD: u64 = 4096;
const MAX_XZ_MEMORY_KIB: u32 = 256 << 10;
const MAX_LINK: u64 = 4096;

/// No entry is set-user-ID, or writable by others than its owner.
const ALLOWED_MODE: u32 = 0o755;

#[derive(Clone, Copy)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
}

/// The format is told by the content, since a URL need not end in a file's name.
pub fn extract(mut archive: File, into: &Path, strip: u32, owner: Owner) -> anyhow::Result<Manifest> {
    let limit = archive.metadata()?.len().saturating_mul(MAX_RATIO).max(ALWAYS_ALLOWED);
    let mut tree = Tree { root: into, strip, owner, limit, size: 0, entries: 0, manifest: Manifest::default() };
    let mut start = Vec::new();
    (&archive).take(262).read_to_end(&mut start)?;
    archive.rewind()?;
    let archive = BufReader::with_capacity(256 << 10, archive);
    match start.as_slice() {
        [b'P', b'K', 3, 4, ..] => tree.add_zip(archive)?,
        [0x1f, 0x8b, ..] => tree.add_tar(flate2::bufread::MultiGzDecoder::new(archive))?,
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => {
            tree.add_tar(lzma_rust2::XzReader::new_mem_limit(archive, true, MAX_XZ_MEMORY_KIB))?
        }
        [0x28, 0xb5, 0x2f, 0xfd, ..] => tree.add_tar(zstd::Decoder::with_buffer(archive)?)?,
        _ if start.get(257..) == Some(b"ustar") => tree.add_tar(archive)?,
        _ => bail!("it is neither a zip archive, nor a tar archive that is plain or compressed with gzip, xz or zstd"),
    }
    let has_content = tree.manifest.0.values().any(|entry| !matches!(entry, Entry::Folder { .. }));
    ensure!(has_content, "it has no files{}", if strip > 0 { " below the folders that `strip` takes off" } else { "" });
    Ok(tree.manifest)
}

enum Item<'a> {
    Folder {
        mode: u32,
    },
    File {
        mode: u32,
        size: u64,
        modified: Option<SystemTime>,
        content: &'a mut dyn Read,
    },
    Link(PathBuf),
    /// With the name of an earlier entry.
    HardLink(PathBuf),
}

/// What has been extracted so far.
struct Tree<'a> {
    root: &'a Path,
    strip: u32,
    owner: Owner,
    /// These two are in bytes.
    limit: u64,
    size: u64,
    entries: usize,
    manifest: Manifest,
}

impl Tree<'_> {
    fn add_tar(&mut self, content: impl Read) -> anyhow::Result<()> {
        // A long name is read into memory before its entry is seen.
        let mut archive = tar::Archive::new(content.take(self.limit + TAR_OVERHEAD * MAX_ENTRIES as u64));
        for entry in archive.entries()? {
            let mut entry = entry.context("it is no tar archive, or is damaged")?;
            let name = entry.path()?.into_owned();
            let target = entry.link_name()?.unwrap_or_default().into_owned();
            let header = entry.header();
            let modified =
                header.mtime().ok().and_then(|time| SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(time)));
            let item = match header.entry_type() {
                EntryType::XGlobalHeader => continue,
                EntryType::Directory => Item::Folder { mode: header.mode()? },
                EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                    Item::File { mode: header.mode()?, size: entry.size(), modified, content: &mut entry }
                }
                EntryType::Symlink => Item::Link(target),
                EntryType::Link => Item::HardLink(target),
                _ => bail!("its entry {name:?} is a device or a pipe"),
            };
            self.add(&name, item)?;
        }
        Ok(())
    }

    fn add_zip(&mut self, content: impl Read + Seek) -> anyhow::Result<()> {
        let mut archive = zip::ZipArchive::new(content)?;
        for index in 0..archive.len() {
            let mut entry = archive.by_index(index)?;
            // Some programs on Windows write backslashes.
            let name = entry.name()?.replace('\\', "/");
            let mode = entry.unix_mode().filter(|mode| mode & 0o777 != 0);
            let item = if name.ends_with('/') {
                Item::Folder { mode: mode.unwrap_or(0o755) }
            } else if entry.is_symlink() {
                Item::Link(io::read_to_string(entry.take(MAX_LINK))?.into())
            } else {
                Item::File { mode: mode.unwrap_or(0o644), size: entry.size(), modified: None, content: &mut entry }
            };
            self.add(name.as_ref(), item)?;
        }
        Ok(())
    }

    /// Gives `None` for an entry that `strip` takes off whole.
    fn path_of(&self, name: &Path) -> anyhow::Result<Option<PathBuf>> {
        ensure!(name.to_str().is_some(), "its name is not UTF-8");
        let parts = name.components().filter(|part| *part != Component::CurDir);
        ensure!(parts.clone().all(|part| matches!(part, Component::Normal(_))), "it leads out of the folder");
        Ok(Some(parts.skip(self.strip as usize).collect::<PathBuf>()).filter(|path| !path.as_os_str().is_empty()))
    }

    fn add(&mut self, name: &Path, item: Item) -> anyhow::Result<()> {
        self.entries += 1;
        if let Item::File { size, .. } = item {
            self.size = self.size.saturating_add(size);
        }
        ensure!(self.entries.max(self.manifest.0.len()) <= MAX_ENTRIES, "it has more than {MAX_ENTRIES} entries");
        ensure!(
            self.size <= self.limit,
            "it expands to more than {} MiB; the limit is {MAX_RATIO} times an archive's size, and at least {} MiB",
            self.limit >> 20,
            ALWAYS_ALLOWED >> 20
        );
        let add = || self.path_of(name)?.map_or(Ok(()), |path| self.put(path, item));
        add().with_context(|| format!("its entry {name:?}"))
    }

    fn put(&mut self, path: PathBuf, item: Item) -> anyhow::Result<()> {
        self.make_folders_above(&path)?;
        let on_disk = self.root.join(&path);
        // As with tar, a later entry replaces an earlier one.
        match (self.manifest.0.get(&path), &item) {
            (None, _) | (Some(Entry::Folder { .. }), Item::Folder { .. }) => {}
            (Some(Entry::Folder { .. }), _) => bail!("an earlier entry is a folder of that name"),
            (Some(_), _) => fs::remove_file(&on_disk)?,
        }
        let entry = match item {
            Item::Folder { mode } => self.put_folder(&on_disk, mode)?,
            Item::File { mode, size, modified, content } => {
                let file = File::create_new(&on_disk)?;
                let digest = copy(content, size, &file)?;
                fchown(&file, Some(self.owner.uid), Some(self.owner.gid))?;
                file.set_permissions(Permissions::from_mode(mode & ALLOWED_MODE))?;
                modified.map(|time| file.set_modified(time)).transpose()?;
                Entry::File { mode: mode & ALLOWED_MODE, digest }
            }
            Item::Link(target) => {
                ensure!(target.to_str().is_some(), "its target is not UTF-8");
                symlink(&target, &on_disk)?;
                lchown(&on_disk, Some(self.owner.uid), Some(self.owner.gid))?;
                Entry::Link { target }
            }
            Item::HardLink(name) => {
                let earlier = self.path_of(&name)?.and_then(|path| self.manifest.0.get_key_value(&path));
                let Some((earlier, entry @ Entry::File { .. })) = earlier else { bail!("it links to no earlier file") };
                fs::hard_link(self.root.join(earlier), &on_disk)?;
                entry.clone()
            }
        };
        self.manifest.0.insert(path, entry);
        Ok(())
    }

    /// Every folder on the way is one that the archive has made, so no link is ever followed.
    fn make_folders_above(&mut self, path: &Path) -> anyhow::Result<()> {
        let mut above = PathBuf::new();
        for part in path.parent().into_iter().flat_map(Path::components) {
            above.push(part);
            match self.manifest.0.get(&above) {
                Some(Entry::Folder { .. }) => {}
                Some(_) => bail!("it leads through {above:?}, which is no folder"),
                None => {
                    let entry = self.put_folder(&self.root.join(&above), ALLOWED_MODE)?;
                    self.manifest.0.insert(above.clone(), entry);
                }
            }
        }
        Ok(())
    }

    fn put_folder(&self, on_disk: &Path, mode: u32) -> io::Result<Entry> {
        fs::create_dir_all(on_disk)?;
        lchown(on_disk, Some(self.owner.uid), Some(self.owner.gid))?;
        fs::set_permissions(on_disk, Permissions::from_mode(mode & ALLOWED_MODE))?;
        Ok(Entry::Folder { mode: mode & ALLOWED_MODE })
    }
}

/// Gives the content's digest. An entry that is not as long as it says is damaged, or is trying to pass the limit.
fn copy(content: &mut dyn Read, size: u64, mut file: &File) -> anyhow::Result<String> {
    let mut content = BufReader::with_capacity(64 << 10, content.take(size.saturating_add(1)));
    let mut hasher = Hasher::new();
    let mut copied = 0;
    while let chunk @ [_, ..] = content.fill_buf()? {
        file.write_all(chunk)?;
        hasher.update(chunk);
        let length = chunk.len();
        copied += length as u64;
        content.consume(length);
    }
    ensure!(copied == size, "it is cut short, or longer than it says");
    Ok(hasher.finish())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each entry is its type, its name, and its content or target. Names are written as they are, however bad.
    fn tar(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
        let mut builder = tar::Builder::new(Vec::new());
        for (kind, name, text) in entries {
            let mut header = tar::Header::new_gnu();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_entry_type(*kind);
            header.set_mode(0o4777);
            let content = if kind.is_file() { text.as_bytes() } else { &[] };
            if !kind.is_file() {
                header.set_link_name_literal(text).unwrap();
            }
            header.set_size(content.len() as u64);
            header.set_cksum();
            builder.append(&header, content).unwrap();
        }
        builder.into_inner().unwrap()
    }

    /// Fails unless the folder's parent is untouched.
    fn extracted(archive: &[u8], strip: u32) -> Result<Manifest, String> {
        let parent = tempfile::tempdir().unwrap();
        let folder = parent.path().join("folder");
        fs::create_dir(&folder).unwrap();
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(archive).and_then(|()| file.rewind()).unwrap();
        let owner = Owner { uid: nix::unistd::geteuid().as_raw(), gid: nix::unistd::getegid().as_raw() };
        let extracted = extract(file, &folder, strip, owner);
        assert_eq!(fs::read_dir(&parent).unwrap().count(), 1);
        extracted.map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn leading_folders_are_taken_off_and_no_file_is_set_user_id() {
        let entries = [(EntryType::Regular, "./app-1/bin/app", "x"), (EntryType::Link, "app-1/again", "app-1/bin/app")];
        let manifest = extracted(&tar(&entries), 1).unwrap().0;
        assert_eq!(Vec::from_iter(manifest.keys()), ["again", "bin", "bin/app"]);
        assert_eq!(manifest[Path::new("again")], Entry::File { mode: 0o755, digest: stoker_model::digest::of("x") });
    }

    #[test]
    fn no_entry_gets_out_of_the_folder() {
        use EntryType::{Char, Link, Regular, Symlink};
        let cases: [(&[_], &str); 6] = [
            (&[(Regular, "../out", "x")], "leads out of the folder"),
            (&[(Regular, "/out", "x")], "leads out of the folder"),
            (&[(Symlink, "up", ".."), (Regular, "up/out", "x")], "leads through \"up\""),
            (&[(Link, "mine", "../out")], "leads out of the folder"),
            (&[(Symlink, "up", ".."), (Link, "mine", "up/folder")], "links to no earlier file"),
            (&[(Char, "null", "")], "is a device"),
        ];
        for (entries, expected) in cases {
            let error = extracted(&tar(entries), 0).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
        assert!(extracted(&tar(&[(Symlink, "a", "../out"), (Regular, "a", "x")]), 0).is_ok());
    }

    #[test]
    fn what_is_too_large_cut_short_empty_or_no_archive_is_refused() {
        let whole = tar(&[(EntryType::Regular, "a", &"x".repeat(2000))]);
        let mut header = tar::Header::from_byte_slice(&whole[..512]).clone();
        header.set_size(ALWAYS_ALLOWED + 1);
        header.set_cksum();
        assert!(extracted(header.as_bytes(), 0).unwrap_err().contains("expands to more than 256 MiB"));
        assert!(extracted(&whole[..1024], 0).unwrap_err().contains("cut short"));
        assert!(extracted(&whole, 1).unwrap_err().contains("no files below the folders that `strip` takes off"));
        assert!(extracted(b"<html>Not found</html>", 0).unwrap_err().contains("neither a zip archive"));
    }
}
