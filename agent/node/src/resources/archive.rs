//! A step's archives, each unpacked into a folder. The work on the disk is in [`crate::archives`].

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use async_trait::async_trait;
use stoker_model::protocol::Change;
use stoker_model::step::{Archive, Step};

use super::applying::{Applying, Switch, off_thread};
use super::declared::Declared;
use super::file::{SharedDigests, describe_drift};
use super::impact::{Comparison, Effect, Impact};
use super::interface::{Inspecting, Phase, Resource, change};
use super::lines;
use crate::archives::{self, Manifest, Owner, Staging};
use crate::attempt::Failure;
use crate::blobs;
use crate::files::{self, Digests, Place, Written};
use crate::ledger::{Attributes, InputKey, Ledger, LineRecord, Role, StepKey, StepRecord, UnpackedFolder};
use crate::state::StateDir;

/// How an archive's folder differs from it.
#[derive(Clone)]
pub enum Difference {
    NotUnpacked,
    /// It is unpacked, and these paths are no longer as they were.
    Changed(Vec<PathBuf>),
}

/// For each of the step's archives. `None` if its folder is as it should be.
pub type Observed = Vec<Option<Difference>>;

/// Off the main thread, since many files take long to hash.
pub async fn observe(
    key: &StepKey,
    step: &Step,
    ledger: &Arc<Ledger>,
    state: &StateDir,
    digests: &SharedDigests,
) -> anyhow::Result<Observed> {
    let mut observed = Vec::new();
    for archive in step.archives.iter().cloned() {
        let held = ledger.steps.get(key).and_then(|record| record.archives.get(Path::new(&archive.path)));
        if held.is_none_or(|held| held.contents != [content_of(&archive)].into()) {
            observed.push(Some(Difference::NotUnpacked));
            continue;
        }
        let ledger = ledger.clone();
        let state = state.clone();
        let digests = digests.clone();
        let compare = move || compare(&archive, &ledger, &state, &mut digests.lock());
        // What cannot be read or looked up does not match: unpacking then gives the reason.
        observed.push(tokio::task::spawn_blocking(compare).await?.unwrap_or(Some(Difference::NotUnpacked)));
    }
    Ok(observed)
}

fn compare(
    archive: &Archive,
    ledger: &Ledger,
    state: &StateDir,
    digests: &mut Digests,
) -> anyhow::Result<Option<Difference>> {
    let folder = Path::new(&archive.path);
    let (digest, strip) = content_of(archive);
    let manifest = Manifest::load(&digest, strip, state)?.context("it has no manifest")?;
    let due = folder_attributes(archive)?;
    let metadata = Place::find(folder, false)?.map(|place| place.metadata()).transpose()?.flatten();
    if !metadata.is_some_and(|metadata| metadata.is_dir() && files::attributes(&metadata) == due) {
        return Ok(Some(Difference::Changed(vec![folder.into()])));
    }
    let owner = Owner { uid: due.uid, gid: due.gid };
    let paths = archives::differences(folder, &manifest, owner, declared_in(folder, ledger), digests);
    Ok((!paths.is_empty()).then_some(Difference::Changed(paths)))
}

pub fn drift(step: &Step, observed: Observed) -> Vec<String> {
    let changed = step.archives.iter().zip(observed).flat_map(|(archive, difference)| match difference {
        None => Vec::new(),
        Some(Difference::NotUnpacked) => vec![archive.path.clone().into()],
        Some(Difference::Changed(paths)) => paths,
    });
    changed.map(|path| describe_drift(path.display(), &path)).collect()
}

fn content_of(archive: &Archive) -> (String, u32) {
    (archive.form.stored_digest().unwrap_or_default().into(), archive.strip)
}

fn folder_attributes(archive: &Archive) -> anyhow::Result<Attributes> {
    let id = |name: &str, look_up: fn(&str) -> _| if name.is_empty() { Ok(0) } else { look_up(name) };
    Ok(Attributes {
        mode: archive.mode.unwrap_or(0o755),
        uid: id(&archive.owner, files::uid)?,
        gid: id(&archive.group, files::gid)?,
    })
}

/// Tells whether a step declares a path in the folder by itself. Such a path wins over the archive's.
fn declared_in(folder: &Path, ledger: &Ledger) -> impl Fn(&Path) -> bool + use<> {
    let inside = declared_paths(folder, ledger, ledger.steps.values());
    move |path| inside.contains(path)
}

/// The owned paths in the folder, and those whose lines one of the `editors` keeps.
fn declared_paths<'a>(
    folder: &Path,
    ledger: &'a Ledger,
    editors: impl Iterator<Item = &'a StepRecord>,
) -> BTreeSet<PathBuf> {
    let edited = editors.flat_map(|record| &record.lines).map(|line| &line.path);
    let paths = ledger.owned_paths().map(|owned| &owned.path).chain(edited);
    paths.filter(|path| path.starts_with(folder)).cloned().collect()
}

fn manifests(held: &UnpackedFolder, state: &StateDir) -> anyhow::Result<Vec<Manifest>> {
    held.contents.iter().filter_map(|(digest, strip)| Manifest::load(digest, *strip, state).transpose()).collect()
}

pub struct Archives {
    /// By position among the step's archives.
    to_unpack: BTreeMap<usize, Difference>,
    to_release: Vec<PathBuf>,
}

impl Archives {
    pub fn diff(comparison: &Comparison, observed: Observed, impact: &mut Impact) -> Self {
        let Comparison { step, record, .. } = comparison;
        let mut to_unpack = BTreeMap::new();
        for (position, (archive, difference)) in step.archives.iter().zip(observed).enumerate() {
            let path = PathBuf::from(&archive.path);
            let effect = Effect::of(difference.is_none(), record.archives.contains_key(&path));
            if let Some(difference) = difference {
                impact.add_written(&path);
                to_unpack.insert(position, difference);
            }
            let (digest, strip) = content_of(archive);
            let version = format!("{digest} {strip} {}:{} {:?}", archive.owner, archive.group, archive.mode);
            impact.add_file_input(comparison, InputKey::File(path), version, effect, &archive.notify);
        }
        let has_left = |path: &&PathBuf| step.archives.iter().all(|archive| **path != archive.path);
        let to_release: Vec<_> = record.archives.keys().rev().filter(has_left).cloned().collect();
        impact.warrants_reboot |= !to_release.is_empty();
        impact.moves_paths |= !to_unpack.is_empty() || !to_release.is_empty();
        Self { to_unpack, to_release }
    }

    /// An old release goes only once the new one is complete, unless it is in the way.
    fn released_in(&self, phase: Phase, step: &Step) -> impl Iterator<Item = &PathBuf> {
        let is_in_the_way = |old: &Path| {
            step.archives.iter().any(|new| old.starts_with(&new.path) || Path::new(&new.path).starts_with(old))
        };
        let phase_of = move |old: &Path| if is_in_the_way(old) { Phase::Remove } else { Phase::Configure };
        self.to_release.iter().filter(move |old| phase_of(old) == phase)
    }
}

#[async_trait]
impl Resource for Archives {
    fn is_unchanged(&self) -> bool {
        self.to_unpack.is_empty() && self.to_release.is_empty()
    }

    async fn apply(&self, phase: Phase, applying: &mut Applying) -> Result<(), Failure> {
        let step = applying.step;
        if phase == Phase::Prepare {
            applying.record().archives.keys().try_for_each(|folder| Staging::remove_draft(folder))?;
        }
        if phase == Phase::Configure || phase == Phase::AfterBoot {
            for archive in self.to_unpack.keys().map(|position| &step.archives[*position]) {
                let unpacked = unpack(archive, applying).await;
                unpacked
                    .map_err(|failure| failure.context(&format!("cannot unpack the archive for {}", archive.path)))?;
            }
        }
        for folder in self.released_in(phase, step) {
            release(folder, applying).with_context(|| format!("cannot remove {}", folder.display()))?;
        }
        Ok(())
    }

    async fn describe(&self, phase: Phase, inspecting: &Inspecting, _: &Written) -> Vec<Change> {
        let step = &inspecting.declared.step;
        let unpack = |(position, difference): (&usize, &Difference)| {
            let archive = &step.archives[*position];
            change(match difference {
                Difference::NotUnpacked => {
                    let summary = format!("unpack {:.12}… into {}", content_of(archive).0, archive.path);
                    let folder = Path::new(&archive.path);
                    // Such files may leave before the archive has its turn.
                    let has_declared_files =
                        inspecting.ledger.owned_paths().any(|owned| owned.path.starts_with(folder));
                    match refuse_foreign(folder, &inspecting.declared.key, inspecting.ledger) {
                        Err(error) if !has_declared_files => format!("{summary}; as things are now, {error:#}"),
                        _ => summary,
                    }
                }
                Difference::Changed(paths) => {
                    let paths: Vec<_> = paths.iter().map(|path| path.to_string_lossy()).collect();
                    let changed = stoker_model::names::some_of(paths.iter().map(|path| &**path));
                    format!("unpack {} again, to repair {changed}", archive.path)
                }
            })
        };
        let mut changes: Vec<_> =
            if phase == Phase::Configure { self.to_unpack.iter().map(unpack).collect() } else { Vec::new() };
        let release = |folder: &PathBuf| change(format!("remove what was unpacked into {}", folder.display()));
        changes.extend(self.released_in(phase, step).map(release));
        changes
    }

    fn rehearse(&self, declared: &Declared, ledger: &mut Ledger) {
        ledger.step(&declared.key).archives.retain(|folder, _| !self.to_release.contains(folder));
    }
}

async fn unpack(archive: &Archive, applying: &mut Applying<'_>) -> Result<(), Failure> {
    let folder = Path::new(&archive.path);
    let (digest, strip) = content_of(archive);
    let attributes = folder_attributes(archive)?;
    let held = take_over(folder, applying)?;
    // With the record, a later attempt finds the draft of one that has crashed.
    applying.record().archives.insert(folder.into(), held.clone());
    applying.save()?;
    let staging = Staging::begin(folder, &mut applying.ledger)?;
    let file = File::open(blobs::path(&applying.context.state, &digest)?).map_err(anyhow::Error::from)?;
    let extract = move || {
        let owner = Owner { uid: attributes.uid, gid: attributes.gid };
        Ok((archives::extract(file, &staging.draft(), strip, owner)?, staging))
    };
    let (manifest, staging) = applying.context.stop.or(off_thread(extract)).await?;
    manifest.save(&digest, strip, &applying.context.state)?;

    let unpacked = manifests(&held, &applying.context.state)?;
    let mut during = held.clone();
    during.contents.insert((digest.clone(), strip));
    applying.record().archives.insert(folder.into(), during.clone());
    applying.save()?;
    // A file whose lines this step edits comes with the new release, and is then edited anew. Another step has no turn
    // to do that before this step's services start.
    let kept = declared_paths(folder, &applying.ledger, applying.ledger.others(applying.key));
    keep_changed(folder, &during, &kept, applying)?;
    let is_listed =
        |path: &Path, manifest: &Manifest| path.strip_prefix(folder).is_ok_and(|below| manifest.0.contains_key(below));
    let is_archives = |path: &Path| unpacked.iter().chain([&manifest]).any(|manifest| is_listed(path, manifest));
    let owned = applying.ledger.owned_paths().filter(|owned| owned.role != Role::Initial && is_archives(&owned.path));
    let overridden: BTreeSet<_> = owned.map(|owned| owned.path.clone()).collect();
    let mut originals = Vec::new();
    for path in &overridden {
        let new = staging.in_draft(path);
        originals.push(files::replace_original(path, new.as_ref(), &mut applying.ledger, &applying.context.state)?);
    }
    let old_content = staging.switch(attributes, &unpacked, &|path: &Path| kept.contains(path))?;
    let is_outdated = |line: &mut LineRecord| !kept.contains(&line.path) && is_listed(&line.path, &manifest);
    let lines = applying.record().lines.extract_if(.., is_outdated).collect();
    if let Some(old_content) = old_content
        && applying.step.validates()
    {
        applying.unvalidated.switches.push(Switch {
            folder: folder.into(),
            old_content,
            before: held.clone(),
            originals,
            lines,
        });
    }
    applying.record().archives.insert(folder.into(), UnpackedFolder { contents: [(digest, strip)].into(), ..held });
    applying.context.log.note(format_args!("unpacked {} entries into {}", manifest.0.len(), archive.path));
    Ok(())
}

/// Takes back the switch of a folder whose new content has been rejected.
pub fn switch_back(switch: Switch, applying: &mut Applying) -> anyhow::Result<()> {
    let Switch { folder, old_content, before, originals, lines } = switch;
    let rejected = applying.record().archives.get(&folder).cloned().context("the folder has no record")?;
    let mut during = before.clone();
    during.contents.extend(rejected.contents.iter().cloned());
    applying.record().archives.insert(folder.clone(), during);
    applying.save()?;
    old_content
        .switch_back(&manifests(&rejected, &applying.context.state)?, &declared_in(&folder, &applying.ledger))?;
    for original in originals {
        original.put_back(&mut applying.ledger, &applying.context.state)?;
    }
    let held = &mut applying.record().lines;
    held.retain(|new| lines.iter().all(|old| old.path != new.path));
    held.extend(lines);
    applying.record().archives.insert(folder, before);
    Ok(())
}

/// A switch would replace all of a folder, so it must be one that holds nothing of others.
fn refuse_foreign(folder: &Path, key: &StepKey, ledger: &Ledger) -> anyhow::Result<()> {
    let is_held = ledger.steps.get(key).is_some_and(|record| record.archives.contains_key(folder));
    ensure!(
        is_held || ledger.node.folders.contains(folder) || archives::is_free(folder)?,
        "something is there already; an archive needs a folder of its own"
    );
    Ok(())
}

/// Gives the folder's record.
fn take_over(folder: &Path, applying: &mut Applying) -> anyhow::Result<UnpackedFolder> {
    refuse_foreign(folder, applying.key, &applying.ledger)?;
    if let Some(held) = applying.record().archives.get(folder) {
        return Ok(held.clone());
    }
    let is_stokers = applying.ledger.node.folders.contains(folder);
    Ok(UnpackedFolder { contents: BTreeSet::new(), existed: !is_stokers && folder.exists() })
}

/// Copies the unpacked files that somebody else has changed, apart from those that are `kept` in place.
fn keep_changed(
    folder: &Path,
    held: &UnpackedFolder,
    kept: &BTreeSet<PathBuf>,
    applying: &mut Applying,
) -> anyhow::Result<()> {
    let context = &mut *applying.context;
    let manifests = manifests(held, &context.state)?;
    let has_only_own_lines = |path: &Path| {
        let found = lines::digest_without_own(path, applying.key, &applying.ledger);
        let below = path.strip_prefix(folder).unwrap_or(path);
        found.is_some_and(|found| manifests.iter().any(|manifest| manifest.has_file(below, &found)))
    };
    let needs_no_copy = |path: &Path| kept.contains(path) || has_only_own_lines(path);
    archives::keep_changed(folder, &manifests, needs_no_copy, &context.state, |backup| {
        backup.keep().with_context(|| format!("cannot keep {backup}"))?;
        context.log.note(format_args!("kept {backup}"));
        Ok(())
    })
}

fn release(folder: &Path, applying: &mut Applying) -> anyhow::Result<()> {
    let Some(held) = applying.record().archives.get(folder).cloned() else { return Ok(()) };
    let declared = declared_paths(folder, &applying.ledger, applying.ledger.steps.values());
    keep_changed(folder, &held, &declared, applying)?;
    let manifests = manifests(&held, &applying.context.state)?;
    archives::remove_unpacked(folder, &manifests, |path| declared.contains(path))?;
    if !held.existed || !archives::is_free(folder)? {
        // It goes once it is empty. Until then, an archive may be unpacked there again.
        applying.ledger.node.folders.insert(folder.into());
        files::prune_folders(folder, &mut applying.ledger)?;
    }
    applying.record().archives.remove(folder);
    applying.context.log.note(format_args!("removed what was unpacked into {}", folder.display()));
    Ok(())
}
