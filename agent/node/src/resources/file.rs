//! A step's files, and those that define its repositories and services. The work on each path is in [`crate::files`].

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::path::Path;
use std::sync::{Arc, Weak};

use anyhow::Context;
use async_trait::async_trait;
use parking_lot::Mutex;
use stoker_model::protocol::Change;
use stoker_model::step::{Form, Step};
use stoker_proto::fingerprint;

use super::applying::Applying;
use super::declared::Declared;
use super::impact::{Comparison, Effect, Impact};
use super::interface::{Inspecting, Phase, Resource, change};
use crate::attempt::Failure;
use crate::files::{self, Backup, Batch, Digests, Labels, Wanted, Watch, Written};
use crate::ledger::{InputKey, Ledger, OwnedPath, Role, StepKey};
use crate::state::StateDir;
use crate::{applied, blobs};

/// Spares hashing a file again that has not changed.
pub type SharedDigests = Arc<Mutex<Digests>>;

/// For each of the step's [wanted files](files::wanted), whether it is as declared.
pub type Observed = Vec<bool>;

/// Off the main thread, since a large file takes long to hash.
pub async fn observe(
    key: &StepKey,
    step: &Step,
    ledger: &Arc<Ledger>,
    digests: &SharedDigests,
) -> anyhow::Result<Observed> {
    let key = key.clone();
    let step = step.clone();
    let ledger = ledger.clone();
    let digests = digests.clone();
    let observe = move || {
        let mut digests = digests.lock();
        files::wanted(&key, &step, &ledger).iter().map(|wanted| files::matches(wanted, &ledger, &mut digests)).collect()
    };
    Ok(tokio::task::spawn_blocking(observe).await?)
}

/// For each step, how its files have drifted. They are compared again only once they or the ledger may have changed.
#[derive(Default)]
pub struct KnownDrift(Mutex<BTreeMap<StepKey, Known>>);

#[derive(Default)]
struct Known {
    ledger: Weak<Ledger>,
    watch: Watch,
    drift: Vec<String>,
}

impl KnownDrift {
    pub async fn of(
        &self,
        key: &StepKey,
        ledger: &Arc<Ledger>,
        state: &StateDir,
        digests: &SharedDigests,
    ) -> anyhow::Result<Vec<String>> {
        let known = self.0.lock().remove(key).filter(|known| known.ledger.as_ptr() == Arc::as_ptr(ledger));
        if known.is_none() {
            self.0.lock().retain(|key, _| ledger.steps.contains_key(key));
        }
        let Known { mut watch, mut drift, .. } = known.unwrap_or_default();
        let ask_watch = {
            let key = key.clone();
            let ledger = ledger.clone();
            move || (ledger.steps.get(&key).is_some_and(|record| watch.may_have_changed(&record.paths)), watch)
        };
        let (may_have_changed, watch) = tokio::task::spawn_blocking(ask_watch).await?;
        if may_have_changed {
            let step = applied::step(state, key)?.unwrap_or_default();
            let matching = observe(key, &step, ledger, digests).await?;
            let wanted = files::wanted(key, &step, ledger).into_iter().zip(matching);
            let changed = wanted.filter(|(wanted, matches)| !matches && !wanted.file.initial);
            drift = changed.map(|(wanted, _)| describe_drift(wanted.owned.input_key(), &wanted.owned.path)).collect();
        }
        self.0.lock().insert(key.clone(), Known { ledger: Arc::downgrade(ledger), watch, drift: drift.clone() });
        Ok(drift)
    }
}

/// `what` is the path, or a part of its file.
pub fn describe_drift(what: impl Display, path: &Path) -> String {
    format!("{what} was {}", if path.symlink_metadata().is_ok() { "changed" } else { "deleted" })
}

pub struct Files {
    /// Positions among the wanted files.
    to_write: BTreeSet<usize>,
    /// What has left the step. A folder comes after what is in it.
    to_release: Vec<OwnedPath>,
}

impl Files {
    pub fn diff(comparison: &Comparison, observed: &Observed, impact: &mut Impact) -> Self {
        let wanted = files::wanted(comparison.key, comparison.step, comparison.ledger);
        let to_release = paths_that_left(comparison, &wanted);
        let matching = matching_after(&to_release, &wanted, observed);
        let to_write: BTreeSet<_> = (0..wanted.len()).filter(|position| !matching[*position]).collect();
        let written = || to_write.iter().map(|position| &wanted[*position].owned);

        add_inputs(comparison, &wanted, &matching, impact);
        for owned in written().filter(|owned| owned.role != Role::Repository) {
            // A service's own unit file is nothing that the script reads.
            impact.repeats_script |= owned.unit.is_none();
            impact.warrants_reboot |= files::outlasts_a_boot(&owned.path);
        }
        impact.warrants_reboot |= to_release.iter().any(|owned| owned.role == Role::Ordinary);
        impact.writes_files |= !to_write.is_empty();
        impact.changes_repositories = written().any(|owned| owned.role == Role::Repository);
        impact.released = to_release.clone();
        Self { to_write, to_release }
    }

    /// Whether what is at the step's paths changes before its files are written: as by a package that brings its own,
    /// or by the release of a link that they led through. The originals are then kept only after that.
    fn is_way_cleared_first(&self, impact: &Impact) -> bool {
        !self.to_release.is_empty() || impact.may_change_paths()
    }

    fn preserve(&self, applying: &mut Applying) -> anyhow::Result<()> {
        if let Some(record) = applying.ledger.steps.get(applying.key)
            && record.applied.is_none()
        {
            files::remove_drafts(&record.paths);
        }
        if !self.is_way_cleared_first(applying.impact) {
            remember_originals(applying, |_| true)?;
        }
        self.copy_originals_of_initial(applying)
    }

    /// A path that turns `initial` and is not released loses its original, which may be a program's data.
    fn copy_originals_of_initial(&self, applying: &mut Applying) -> anyhow::Result<()> {
        let mut notes = Vec::new();
        for file in applying.step.files.iter().filter(|file| file.initial) {
            let path = Path::new(&file.path);
            if self.to_release.iter().all(|owned| owned.path != path) {
                keep(Backup::of_original(path, &applying.ledger, &applying.context.state)?, &mut notes)?;
            }
        }
        applying.context.log.note_all(notes);
        Ok(())
    }

    /// For the files of repositories, which must be in place before the step's packages are installed.
    async fn prepare(&self, applying: &mut Applying<'_>) -> Result<(), Failure> {
        self.release(Phase::Prepare, applying)?;
        if !applying.step.repositories.is_empty() {
            remember_originals(applying, |owned| owned.role == Role::Repository)?;
            applying.save()?;
            self.write(Phase::Prepare, applying).await?;
        }
        Ok(())
    }

    fn release(&self, phase: Phase, applying: &mut Applying) -> anyhow::Result<()> {
        let leaving: Vec<_> = self.to_release.iter().filter(|owned| released_in(owned) == phase).collect();
        if leaving.is_empty() {
            return Ok(());
        }
        // A block leaves the record only in its turn, since the blocks of one file share its attributes.
        let whole: BTreeSet<_> =
            leaving.iter().filter(|owned| owned.block.is_none()).map(|owned| owned.place()).collect();
        applying.record().paths.retain(|held| !whole.contains(&held.place()));
        let of_others = applying.ledger.others(applying.key).flat_map(|other| &other.paths);
        let of_others: BTreeSet<_> = of_others.map(OwnedPath::place).collect();
        let are_shared: Vec<_> = leaving.iter().map(|owned| of_others.contains(&owned.place())).collect();

        let mut batch = Batch::for_paths(leaving.len());
        let mut notes = Vec::new();
        for (position, owned) in leaving.iter().enumerate() {
            if let Err(error) = release_one(owned, are_shared[position], &mut batch, &mut notes, applying) {
                applying.context.log.note_all(notes);
                let paths = &mut applying.record().paths;
                paths.retain(|held| !held.same_place(owned));
                let unreleased = leaving[position + 1..].iter().filter(|owned| owned.block.is_none());
                paths.extend([owned].into_iter().chain(unreleased).map(|owned| (*owned).clone()));
                batch.finish()?;
                return Err(error.context(format!("cannot put back {}", owned.path.display())));
            }
        }
        applying.context.log.note_all(notes);
        batch.finish()
    }

    async fn configure(&self, applying: &mut Applying<'_>) -> Result<(), Failure> {
        if self.is_way_cleared_first(applying.impact) {
            remember_originals(applying, |_| true)?;
            applying.save()?;
        }
        self.write(Phase::Configure, applying).await?;
        let wanted = files::wanted(applying.key, applying.step, &applying.ledger);
        applying.record().paths = wanted.into_iter().map(Wanted::into_owned_path).collect();
        Ok(())
    }

    /// Writes the files that differ, and whose turn is in the phase.
    async fn write(&self, phase: Phase, applying: &mut Applying<'_>) -> Result<(), Failure> {
        let wanted = files::wanted(applying.key, applying.step, &applying.ledger);
        let mut digests = Digests::default();
        let mut differing = Vec::new();
        for (position, wanted) in wanted.iter().enumerate().filter(|(_, wanted)| written_in(&wanted.owned) == phase) {
            // An initial file may have come since it was observed, and must not be overwritten.
            let differs = match wanted.file.initial || applying.impact.may_change_paths() {
                true => !files::matches(wanted, &applying.ledger, &mut digests),
                false => self.to_write.contains(&position),
            };
            differing.extend(differs.then_some(wanted));
        }
        // What a file's `validate` reads may be among the other files.
        differing.sort_by_key(|wanted| !wanted.file.validate.is_empty());
        let labels = Labels::for_new_paths(differing.iter().copied())?;
        let (plain, validated) =
            differing.split_at(differing.partition_point(|wanted| wanted.file.validate.is_empty()));
        write_all(plain, &labels, applying)?;
        for wanted in validated {
            let draft = files::draft(wanted, &labels, &mut applying.ledger, &applying.context.state);
            let draft = draft.with_context(|| format!("cannot write {}", wanted.file.path))?;
            applying.validate(&wanted.file.validate, draft, &wanted.file.path).await?;
            write_all(&[wanted], &labels, applying)?;
        }
        if differing.iter().any(|wanted| files::has_several_links(wanted)) {
            files::verify_links(&wanted, &applying.ledger)?;
        }
        Ok(())
    }
}

fn written_in(owned: &OwnedPath) -> Phase {
    if owned.role == Role::Repository { Phase::Prepare } else { Phase::Configure }
}

fn released_in(owned: &OwnedPath) -> Phase {
    if owned.role == Role::Repository { Phase::Prepare } else { Phase::Remove }
}

#[async_trait]
impl Resource for Files {
    fn is_unchanged(&self) -> bool {
        self.to_write.is_empty() && self.to_release.is_empty()
    }

    async fn verify(&self, Inspecting { declared, ledger, .. }: &Inspecting) -> anyhow::Result<()> {
        let wanted = files::wanted(&declared.key, &declared.step, ledger);
        wanted.iter().try_for_each(|wanted| files::refuse_tightening(wanted, ledger))
    }

    fn record_intent(&self, Declared { key, step, .. }: &Declared, impact: &Impact, ledger: &mut Ledger) {
        let wanted = files::wanted(key, step, ledger);
        let written = self.to_write.iter().map(|position| &wanted[*position].owned);
        ledger.node.reload_owed |= written.chain(&self.to_release).any(|owned| impact.calls_for_reload(&owned.path));

        let record = ledger.step(key);
        let secret_paths: BTreeSet<_> =
            wanted.iter().filter(|wanted| wanted.owned.secret).map(|wanted| wanted.owned.path.clone()).collect();
        let positions: BTreeMap<_, _> = record.paths.iter().enumerate().map(|(at, held)| (held.place(), at)).collect();
        let held_at: Vec<_> = wanted.iter().map(|wanted| positions.get(&wanted.owned.place()).copied()).collect();
        let leaving: BTreeSet<_> = self.to_release.iter().map(OwnedPath::place).collect();
        for (wanted, held_at) in wanted.into_iter().zip(held_at) {
            match held_at {
                // It keeps its original until it has been released.
                Some(_) if leaving.contains(&wanted.owned.place()) => {}
                // Either the old content or the new may be there after a crash.
                Some(at) => {
                    record.paths[at].contents.insert(wanted.content());
                    // An initial file is its program's until it is really written.
                    if record.paths[at].role != Role::Initial {
                        record.paths[at].role = wanted.owned.role;
                    }
                }
                None => record.paths.push(wanted.into_owned_path()),
            }
        }
        for held in &mut record.paths {
            held.secret |= secret_paths.contains(&held.path);
        }
        // The last good job's stay too, for `confirm` to go back to.
        record.blobs.extend(blobs::digests(step).map(String::from));
    }

    async fn apply(&self, phase: Phase, applying: &mut Applying) -> Result<(), Failure> {
        match phase {
            Phase::Preserve => self.preserve(applying)?,
            Phase::Prepare => self.prepare(applying).await?,
            Phase::Remove => self.release(phase, applying)?,
            Phase::Configure => self.configure(applying).await?,
            // Those that the boot has lost.
            Phase::AfterBoot => self.write(Phase::Configure, applying).await?,
            _ => {}
        }
        Ok(())
    }

    async fn describe(&self, phase: Phase, inspecting: &Inspecting, written: &Written) -> Vec<Change> {
        if !matches!(phase, Phase::Prepare | Phase::Remove | Phase::Configure) {
            return Vec::new();
        }
        let Inspecting { declared, ledger, state, .. } = inspecting;
        // What cannot be read gets no copy here. Its write fails with the reason.
        let keep = |backup: std::io::Result<Option<Backup>>| Some(change(format!("keep {}", backup.ok()??)));
        let mut changes = Vec::new();
        let of_others: BTreeSet<_> =
            ledger.others(&declared.key).flat_map(|other| &other.paths).map(OwnedPath::place).collect();
        for owned in
            self.to_release.iter().filter(|owned| released_in(owned) == phase && !of_others.contains(&owned.place()))
        {
            changes.extend(keep(Backup::before_release(owned, ledger, state)));
            changes.extend(files::describe_release(owned, ledger, state, written));
        }
        let wanted = files::wanted(&declared.key, &declared.step, ledger);
        for wanted in
            self.to_write.iter().map(|position| &wanted[*position]).filter(|wanted| written_in(&wanted.owned) == phase)
        {
            changes.extend(keep(Backup::before_write(wanted, ledger, state)));
            changes.push(files::describe_write(wanted, ledger, written));
        }
        changes
    }

    fn rehearse(&self, declared: &Declared, ledger: &mut Ledger) {
        let released: BTreeSet<_> = self.to_release.iter().map(OwnedPath::place).collect();
        ledger.step(&declared.key).paths.retain(|held| !released.contains(&held.place()));
    }

    fn record_success(&self, declared: &Declared, ledger: &mut Ledger) {
        ledger.step(&declared.key).blobs = blobs::digests(&declared.step).map(String::from).collect();
    }
}

/// A path that goes back to being `initial` counts as one, since its original is what its program had written.
fn paths_that_left(Comparison { record, goes_back, .. }: &Comparison, wanted: &[Wanted]) -> Vec<OwnedPath> {
    let roles: BTreeMap<_, _> = wanted.iter().map(|wanted| (wanted.owned.place(), wanted.owned.role)).collect();
    let has_left = |held: &&OwnedPath| match roles.get(&held.place()) {
        None => true,
        Some(role) => *goes_back && *role == Role::Initial && held.role != Role::Initial,
    };
    let mut left: Vec<_> = record.paths.iter().filter(has_left).cloned().collect();
    left.sort_by(|a, b| b.path.cmp(&a.path));
    left
}

/// For each wanted file, whether it is as declared once the `released` paths are gone. What was seen at or through a
/// released path, such as a link, says nothing.
fn matching_after(released: &[OwnedPath], wanted: &[Wanted], observed: &[bool]) -> Vec<bool> {
    if released.is_empty() {
        return observed.into();
    }
    let released: BTreeSet<_> = released.iter().map(|owned| owned.path.as_path()).collect();
    let is_affected = |wanted: &Wanted| wanted.owned.path.ancestors().any(|path| released.contains(path));
    wanted.iter().zip(observed).map(|(wanted, matches)| *matches && !is_affected(wanted)).collect()
}

/// `matching` says for each wanted file whether it is as declared. A service's files are one input together.
fn add_inputs(comparison: &Comparison, wanted: &[Wanted], matching: &[bool], impact: &mut Impact) {
    let held: BTreeSet<_> = comparison.record.paths.iter().map(OwnedPath::place).collect();
    let mut definitions = BTreeMap::new();
    for (wanted, matches) in wanted.iter().zip(matching) {
        let effect = Effect::of(*matches, held.contains(&wanted.owned.place()));
        match (&wanted.owned.unit, &wanted.file.form) {
            (Some(unit), _) => {
                let greatest = definitions.entry(unit).or_insert(effect);
                *greatest = effect.max(*greatest);
            }
            // A folder's mode is nothing that a running service has read.
            (None, Form::Directory) => {}
            // An initial file is its service's own from then on. A repository matters through its packages.
            (None, _) if wanted.owned.role != Role::Ordinary => {}
            (None, _) => {
                let digest = fingerprint::of_file(wanted.file);
                impact.add_file_input(comparison, wanted.owned.input_key(), digest, effect, &wanted.file.notify)
            }
        }
    }
    for service in &comparison.step.services {
        if let Some(effect) = definitions.get(&service.unit) {
            impact.add_input(comparison, InputKey::definition_of(service), service.definition.clone(), *effect);
        }
    }
}

fn remember_originals(applying: &mut Applying, is_meant: fn(&OwnedPath) -> bool) -> anyhow::Result<()> {
    for wanted in files::wanted(applying.key, applying.step, &applying.ledger).iter().filter(|it| is_meant(&it.owned)) {
        files::remember_original(wanted, &mut applying.ledger, &applying.context.state)
            .with_context(|| format!("cannot take over {}", wanted.file.path))?;
    }
    Ok(())
}

/// A path that `is_shared` with another step stays as it is.
fn release_one(
    owned: &OwnedPath,
    is_shared: bool,
    batch: &mut Batch,
    notes: &mut Vec<String>,
    applying: &mut Applying,
) -> anyhow::Result<()> {
    keep(Backup::before_release(owned, &applying.ledger, &applying.context.state)?, notes)?;
    if owned.block.is_some() {
        applying.record().paths.retain(|held| !held.same_place(owned));
    }
    if !is_shared {
        files::release(owned, batch, &mut applying.ledger, &applying.context.state)?;
    }
    notes.push(format!("released {}", owned.input_key()));
    Ok(())
}

/// Records that those of the files which have been `initial` are Stoker's from now on.
fn take_over_initial(files: &[&Wanted], applying: &mut Applying) -> anyhow::Result<()> {
    let roles: BTreeMap<_, _> = files.iter().map(|wanted| (wanted.owned.place(), wanted.owned.role)).collect();
    let mut has_changed = false;
    for held in applying.record().paths.iter_mut().filter(|held| held.role == Role::Initial) {
        let role = roles.get(&held.place()).copied().unwrap_or(Role::Initial);
        has_changed |= role != Role::Initial;
        held.role = role;
    }
    if has_changed { applying.save() } else { Ok(()) }
}

fn write_all(files: &[&Wanted], labels: &Labels, applying: &mut Applying) -> anyhow::Result<()> {
    take_over_initial(files, applying)?;
    let mut batch = Batch::for_paths(files.len());
    let mut notes = Vec::new();
    let written = files.iter().try_for_each(|wanted| write_one(wanted, labels, &mut batch, &mut notes, applying));
    applying.context.log.note_all(notes);
    batch.finish().and(written)
}

fn write_one(
    wanted: &Wanted,
    labels: &Labels,
    batch: &mut Batch,
    notes: &mut Vec<String>,
    applying: &mut Applying,
) -> anyhow::Result<()> {
    let (verb, done) = if let Form::Absent = wanted.file.form { ("remove", "removed") } else { ("write", "wrote") };
    let cannot = || format!("cannot {verb} {}", wanted.file.path);
    let backup = Backup::before_write(wanted, &applying.ledger, &applying.context.state);
    keep(backup.with_context(cannot)?, notes)?;
    applying.ledger.node.reload_owed |= applying.impact.calls_for_reload(&wanted.owned.path);
    files::write(wanted, labels, batch, &mut applying.ledger, &applying.context.state).with_context(cannot)?;
    notes.push(format!("{done} {}", wanted.owned.input_key()));
    applying.unvalidated.initial_files.extend(wanted.file.initial.then(|| wanted.owned.path.clone()));
    Ok(())
}

fn keep(backup: Option<Backup>, notes: &mut Vec<String>) -> anyhow::Result<()> {
    if let Some(backup) = backup {
        backup.keep().with_context(|| format!("cannot keep {backup}"))?;
        notes.push(format!("kept {backup}"));
    }
    Ok(())
}
