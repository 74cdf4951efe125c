//! The single lines that a step keeps in files which others own. The editing itself is in [`files::lines`].

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::Context;
use async_trait::async_trait;
use stoker_model::digest;
use stoker_model::protocol::Change;
use stoker_model::step::{EditedFile, LineRule, Step};

use super::applying::Applying;
use super::impact::{Comparison, Effect, Impact};
use super::interface::{Inspecting, Phase, Resource, change};
use crate::attempt::Failure;
use crate::files::lines::{self, Edit};
use crate::files::{self, ExistingFile, Written};
use crate::ledger::{InputKey, Ledger, LineRecord, StepKey};

/// For each file that the step edits or has edited, whether its content is as it should be.
pub type Observed = BTreeMap<PathBuf, bool>;

/// What cannot be read does not match: editing it then gives the reason.
pub fn observe(key: &StepKey, step: &Step, ledger: &Ledger) -> Observed {
    let matches = |path: &Path| match edit(path, key, step, ledger) {
        Ok(Some((file, edit))) => edit.content == file.content,
        Ok(None) => true,
        Err(_) => false,
    };
    paths(key, step, ledger).into_iter().map(|path| (path.into(), matches(path))).collect()
}

pub fn drift(observed: Observed) -> Vec<String> {
    let changed = observed.into_iter().filter(|(_, matches)| !matches);
    changed.map(|(path, _)| format!("a line of {} was changed", path.display())).collect()
}

fn held<'a>(key: &StepKey, ledger: &'a Ledger) -> &'a [LineRecord] {
    ledger.steps.get(key).map_or(&[], |record| &record.lines)
}

fn paths<'a>(key: &StepKey, step: &'a Step, ledger: &'a Ledger) -> BTreeSet<&'a Path> {
    let declared = step.edited_files.iter().map(|file| Path::new(&file.path));
    declared.chain(held(key, ledger).iter().map(|record| record.path.as_path())).collect()
}

fn declared<'a>(path: &Path, step: &'a Step) -> Option<&'a EditedFile> {
    step.edited_files.iter().find(|file| *path == *file.path)
}

fn rules<'a>(path: &Path, step: &'a Step) -> &'a [LineRule] {
    declared(path, step).map_or(&[], |file| &file.rules)
}

/// Gives `None` if the file is missing, and need have no line.
fn edit(path: &Path, key: &StepKey, step: &Step, ledger: &Ledger) -> anyhow::Result<Option<(ExistingFile, Edit)>> {
    let rules = rules(path, step);
    let Some(file) = ExistingFile::read(path)? else {
        let needs_line = rules.iter().any(|rule| rule.line.is_some());
        anyhow::ensure!(!needs_line, "it does not exist; `lines` edits a file that is there, and `content` makes one");
        return Ok(None);
    };
    let is_own = |record: &&LineRecord| record.path == path && successor(record, key, step, ledger).is_none();
    let held: Vec<_> = held(key, ledger).iter().filter(is_own).collect();
    let edit = lines::edit(path, &file.content, rules, &held)?;
    Ok(Some((file, edit)))
}

/// The digest that the file would have without the step's lines, if it has any.
pub fn digest_without_own(path: &Path, key: &StepKey, ledger: &Ledger) -> Option<String> {
    if held(key, ledger).iter().all(|record| record.path != path) {
        return None;
    }
    let (_, undone) = edit(path, key, &Step::default(), ledger).ok()??;
    Some(digest::of(undone.content))
}

/// If the record's rule has left the step: the rule of another step that has kept or replaced its line since, by that
/// step and its position there. Taking the line back would then undo that rule.
fn successor(record: &LineRecord, key: &StepKey, step: &Step, ledger: &Ledger) -> Option<(StepKey, usize)> {
    if rules(&record.path, step).iter().any(|rule| rule.id() == record.rule) {
        return None;
    }
    let has_found_it = |theirs: &LineRecord| {
        theirs.path == record.path && record.own.iter().any(|own| theirs.replaced.as_deref() == Some(own.as_bytes()))
    };
    let mut others = ledger.steps.iter().filter(|(other, _)| *other != key);
    others.find_map(|(other, held)| Some((other.clone(), held.lines.iter().position(has_found_it)?)))
}

/// A successor gets what the line had replaced, so that its own removal brings the original back.
fn hand_over(path: &Path, applying: &mut Applying<'_>) {
    let own = Vec::from_iter(held(applying.key, &applying.ledger).iter().filter(|record| record.path == path).cloned());
    for record in own {
        if let Some((other, position)) = successor(&record, applying.key, applying.step, &applying.ledger) {
            applying.record().lines.retain(|held| held.path != path || held.rule != record.rule);
            let theirs = &mut applying.ledger.step(&other).lines[position];
            theirs.replaced = record.replaced;
            theirs.removed.extend(record.removed);
        }
    }
}

pub struct Lines {
    differing: BTreeSet<PathBuf>,
    /// A rule has left the step.
    releases: bool,
}

impl Lines {
    pub fn diff(comparison: &Comparison, observed: Observed, impact: &mut Impact) -> Self {
        let Comparison { key, step, record, .. } = comparison;
        let differing: BTreeSet<_> =
            observed.into_iter().filter(|(_, matches)| !matches).map(|(path, _)| path).collect();
        differing.iter().for_each(|path| impact.add_written(path));
        impact.writes_files |= !differing.is_empty();
        // The step may now declare all of such a file, whose original is then the file without the step's lines.
        impact.moves_paths |= differing.iter().any(|path| declared(path, step).is_none());
        for file in &step.edited_files {
            let path = PathBuf::from(&file.path);
            let effect = Effect::of(!differing.contains(&path), record.lines.iter().any(|line| line.path == path));
            let input = InputKey::Lines { path, step: (*key).clone() };
            let version = digest::of(serde_json::to_vec(&file.rules).unwrap_or_default());
            impact.add_file_input(comparison, input, version, effect, &file.notify);
        }
        let has_left = |line: &LineRecord| rules(&line.path, step).iter().all(|rule| rule.id() != line.rule);
        Self { differing, releases: record.lines.iter().any(has_left) }
    }
}

#[async_trait]
impl Resource for Lines {
    fn is_unchanged(&self) -> bool {
        self.differing.is_empty() && !self.releases
    }

    /// Each file is read anew, since a package may just have brought it. A file that leaves altogether goes first, as
    /// the step may now declare all of it.
    async fn apply(&self, phase: Phase, applying: &mut Applying) -> Result<(), Failure> {
        let paths: Vec<PathBuf> =
            paths(applying.key, applying.step, &applying.ledger).into_iter().map(Into::into).collect();
        let step = applying.step;
        for path in paths.iter().filter(|path| edited_in(path, step) == phase) {
            apply_to(path, applying).await?;
        }
        Ok(())
    }

    async fn describe(&self, phase: Phase, inspecting: &Inspecting, _: &Written) -> Vec<Change> {
        let Inspecting { declared, ledger, .. } = inspecting;
        let describe = |path: &PathBuf| {
            let summary = match phase {
                Phase::Remove => format!("take back the step's lines in {}", path.display()),
                _ => format!("edit lines of {}", path.display()),
            };
            match edit(path, &declared.key, &declared.step, ledger) {
                Ok(Some((_, edit))) => files::describe_edit(summary, path, &edit.content, ledger),
                Ok(None) => change(summary),
                Err(error) => change(format!("{summary}; as things are now, {error:#}")),
            }
        };
        self.differing.iter().filter(|path| edited_in(path, &declared.step) == phase).map(describe).collect()
    }
}

fn edited_in(path: &Path, step: &Step) -> Phase {
    if declared(path, step).is_some() { Phase::Configure } else { Phase::Remove }
}

async fn apply_to(path: &Path, applying: &mut Applying<'_>) -> Result<(), Failure> {
    let cannot = || format!("cannot edit {}", path.display());
    hand_over(path, applying);
    let edited = edit(path, applying.key, applying.step, &applying.ledger).with_context(cannot)?;
    let mut records = Vec::new();
    if let Some((file, edit)) = edited {
        if !applying.job.goes_back {
            refuse_conflicts(path, applying.key, applying.step, &applying.ledger).with_context(cannot)?;
        }
        if edit.content != file.content {
            if let Some(declared) = declared(path, applying.step).filter(|file| !file.validate.is_empty()) {
                let draft = file.draft(&edit.content, &applying.context.state).with_context(cannot)?;
                applying.validate(&declared.validate, draft, &declared.path).await?;
            }
            record_intent(&edit.records, &mut applying.record().lines);
            applying.ledger.node.reload_owed |= applying.impact.calls_for_reload(path);
            applying.save()?;
            file.replace(&edit.content, &applying.context.state).with_context(cannot)?;
            applying.context.log.note(format_args!("edited lines of {}", path.display()));
        }
        records = edit.records;
    }
    let held = &mut applying.record().lines;
    held.retain(|record| record.path != path);
    held.extend(records);
    Ok(())
}

/// Two rules that undo each other would both succeed, and leave one of the lines missing. The controller compares
/// a stack's own rules, since only it knows which of them stay.
fn refuse_conflicts(path: &Path, key: &StepKey, step: &Step, ledger: &Ledger) -> anyhow::Result<()> {
    for (other, record) in ledger.steps.iter().filter(|(other, _)| other.stack() != key.stack()) {
        for theirs in record.lines.iter().filter(|theirs| theirs.path == path) {
            if let Some(rule) = rules(path, step).iter().find(|rule| lines::conflicts(rule, theirs)) {
                anyhow::bail!(
                    "the rule for `{}` and the rule for `{}` of {other} would undo each other",
                    rule.id(),
                    theirs.rule
                );
            }
        }
    }
    Ok(())
}

/// Either the old line or the new may be there after a crash.
fn record_intent(records: &[LineRecord], held: &mut Vec<LineRecord>) {
    for record in records {
        match held.iter_mut().find(|held| held.path == record.path && held.rule == record.rule) {
            Some(held) => held.own.extend(record.own.iter().cloned()),
            None => held.push(record.clone()),
        }
    }
}
