//! Pairs what two revisions declare for each step and node, and says how the two differ. Nothing here is masked yet.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::{Arc, LazyLock};

use stoker_model::job::{Job, Work};
use stoker_model::names::NodeName;
use stoker_model::protocol::{Change, MAX_DIFFED, NewText, TextChange};
use stoker_model::script_changes;
use stoker_model::step::{File, Form, Step, differences};
use stoker_plan::Rendered;
use stoker_scheduler::preview::{Declaration, Entry, Outlook};

/// Those that may differ, in the new revision's order. The steps that only the old one has come last.
pub struct Pairs(Vec<(String, NodeName, Option<Pair>)>);

/// A revision that lacks the step has no work for it.
struct Pair {
    old: Arc<Rendered>,
    new: Arc<Rendered>,
    /// The new revision's `once_per`, if the old one has another.
    new_once_per: Option<String>,
}

/// The texts of `source` files, by digest.
type Texts = HashMap<String, String>;

impl Pairs {
    pub fn new(old: Vec<Declaration>, new: Vec<Declaration>) -> Self {
        let mut old: BTreeMap<_, _> = old.into_iter().map(|old| ((old.step.clone(), old.node.clone()), old)).collect();
        let mut pairs = Vec::new();
        for new in new {
            let (step, node) = (new.step.clone(), new.node.clone());
            let old = old.remove(&(step.clone(), node.clone()));
            pairs.push((step, node, Pair::new(old, Some(new))));
        }
        pairs.extend(old.into_iter().map(|((step, node), old)| (step, node, Pair::new(Some(old), None))));
        pairs.retain(|(.., pair)| pair.as_ref().is_none_or(|pair| pair.old != pair.new || pair.new_once_per.is_some()));
        Self(pairs)
    }

    /// Of the `source` files that differ and are not secret.
    pub fn source_digests(&self) -> BTreeSet<&String> {
        let pairs = self.0.iter().filter_map(|(.., pair)| pair.as_ref());
        let files = pairs.flat_map(Pair::edited_files).filter(|edit| !edit.is_secret());
        let forms = files.flat_map(|edit| [edit.old, edit.new]).flatten().map(|file| &file.form);
        forms.filter_map(|form| if let Form::Blob(blob) = form { Some(&blob.digest) } else { None }).collect()
    }

    /// Without `texts`, the entries name what differs and have no diffs.
    pub fn entries(self, texts: Option<&Texts>) -> Vec<Entry> {
        let entry = |(step, node, pair): (_, _, Option<Pair>)| {
            let Some(pair) = pair else {
                let outlook =
                    Outlook::Uncertain("it cannot be rendered with today's nodes and outputs".into(), Vec::new());
                return Some(Entry { step, node, outlook });
            };
            let mut summaries = pair.summaries();
            let mut diffs = Vec::new();
            if let Some(texts) = texts {
                let edits = Vec::from_iter(pair.edited_files());
                let replaced = HashSet::<_>::from_iter(edits.iter().map(Edit::summary));
                summaries.retain(|summary| !replaced.contains(summary));
                diffs.extend(edits.iter().map(|edit| edit.change(texts)).chain(pair.script_changes()));
            }
            let changes = Vec::from_iter(summaries.into_iter().map(Change::new).chain(diffs));
            (!changes.is_empty()).then_some(Entry { step, node, outlook: Outlook::Change(changes) })
        };
        self.0.into_iter().filter_map(entry).collect()
    }
}

fn step_of(rendered: &Rendered) -> &Step {
    static EMPTY: LazyLock<Step> = LazyLock::new(Step::default);
    rendered.work.as_ref().and_then(Work::step).unwrap_or(&EMPTY)
}

impl Pair {
    /// Gives `None` if either cannot be rendered.
    fn new(old: Option<Declaration>, new: Option<Declaration>) -> Option<Self> {
        let once_per = |declaration: &Option<Declaration>| declaration.as_ref()?.once_per.clone();
        let new_once_per = once_per(&new).filter(|value| Some(value) != once_per(&old).as_ref());
        let rendered = |declaration: Option<Declaration>| declaration.map_or(Some(Arc::default()), |it| it.rendered);
        Some(Self { old: rendered(old)?, new: rendered(new)?, new_once_per })
    }

    fn summaries(&self) -> Vec<String> {
        let Self { old, new, new_once_per } = self;
        let mut lines = match (&old.work, &new.work) {
            (None, Some(_)) => vec!["add the step".into()],
            (Some(_), None) => vec!["remove the step".into()],
            _ => Vec::new(),
        };
        lines.extend(new_once_per.iter().map(|value| format!("run the script once for {value:?}")));
        lines.extend(differences(step_of(old), step_of(new)));
        if old.work.is_some() && new.work.is_some() {
            let settings = [
                ("undo", old.undo != new.undo),
                ("drain", old.drain != new.drain),
                ("traffic", old.traffic != new.traffic),
                ("reboot", old.reboot != new.reboot),
                ("timeout", old.timeout != new.timeout),
                ("settle", old.settle != new.settle),
                ("confirm", old.confirm != new.confirm),
                ("retries", old.retries != new.retries),
            ];
            lines.extend(settings.iter().filter(|(_, differs)| *differs).map(|(key, _)| format!("change `{key}`")));
        }
        lines
    }

    fn edited_files(&self) -> impl Iterator<Item = Edit<'_>> {
        let mut edits = BTreeMap::<_, Edit>::new();
        for (name, file) in files_with_text(&self.old) {
            edits.entry(name).or_insert(Edit { path: &file.path, old: None, new: None }).old = Some(file);
        }
        for (name, file) in files_with_text(&self.new) {
            edits.entry(name).or_insert(Edit { path: &file.path, old: None, new: None }).new = Some(file);
        }
        edits.into_values().filter(|edit| edit.old.map(|file| &file.form) != edit.new.map(|file| &file.form))
    }

    fn script_changes(&self) -> Vec<Change> {
        let present = Vec::from_iter([&self.old, &self.new].into_iter().filter(|rendered| rendered.work.is_some()));
        let job = |rendered: &Rendered| {
            let mut disclosure = rendered.disclosure.clone();
            disclosure.shows_scripts = present.iter().all(|rendered| rendered.disclosure.shows_scripts);
            Job { work: Work::Apply(step_of(rendered).clone()), disclosure, ..Job::default() }
        };
        script_changes::between(&job(&self.old), &job(&self.new))
    }
}

/// Each with its path, and the marker if it is a block.
fn files_with_text(rendered: &Rendered) -> impl Iterator<Item = ((&str, &str), &File)> {
    step_of(rendered).all_files().filter_map(|file| match &file.form {
        Form::Content(_) | Form::Blob(_) => Some(((&*file.path, ""), file)),
        Form::Block(block) => Some(((&*file.path, &*block.marker), file)),
        _ => None,
    })
}

/// A file whose content differs. It is `None` in a revision that lacks it.
struct Edit<'a> {
    path: &'a str,
    old: Option<&'a File>,
    new: Option<&'a File>,
}

impl Edit<'_> {
    fn is_secret(&self) -> bool {
        self.old.into_iter().chain(self.new).any(|file| file.secret)
    }

    /// As [`differences`] has it, so that the diff takes that line's place.
    fn summary(&self) -> String {
        let verb = match (self.old, self.new) {
            (None, _) => "add",
            (_, None) => "remove",
            _ => "change",
        };
        format!("{verb} {}", self.path)
    }

    fn change(&self, texts: &Texts) -> Change {
        let summary = self.summary();
        if self.is_secret() {
            return Change::new(format!("{summary} (secret, not shown)"));
        }
        let text = |file: Option<&File>| match file.map(|file| &file.form) {
            Some(Form::Content(bytes)) => String::from_utf8(bytes.clone()).ok().filter(|text| text.len() <= MAX_DIFFED),
            Some(Form::Block(block)) => Some(block.text.clone()),
            Some(Form::Blob(blob)) => texts.get(&blob.digest).cloned(),
            _ => Some(String::new()),
        };
        match (text(self.old), text(self.new)) {
            (Some(before), Some(after)) => Change {
                summary,
                text: Some(TextChange { path: self.path.into(), before, after: NewText::Text(after) }),
            },
            _ => Change::new(format!("{summary} (not text, or too large to show)")),
        }
    }
}
