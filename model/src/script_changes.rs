//! How a step's scripts, and their variables, differ between two of its jobs, in words and texts that hold no secret.

use std::collections::BTreeSet;

use crate::job::Job;
use crate::protocol::{Change, NewText, TextChange};
use crate::step::Step;

pub fn between(before: &Job, after: &Job) -> Vec<Change> {
    let (Some(old), Some(new)) = (before.work.step(), after.work.step()) else { return Vec::new() };
    if !after.disclosure.shows_scripts {
        return Vec::new();
    }
    let scripts = [
        ("run", "the script", &old.script.run, &new.script.run),
        ("unless", "the `unless` script", &old.script.unless, &new.script.unless),
        ("validate", "the `validate` script", &old.validate, &new.validate),
    ];
    let mut changes = Vec::new();
    for (key, subject, old, new) in scripts.into_iter().filter(|(.., old, new)| old != new) {
        changes.push(change(format!("edit {subject}"), key, ending_a_line(old), ending_a_line(new)));
    }
    changes.extend(variables(old, new, &(&before.disclosure.secret_variables | &after.disclosure.secret_variables)));
    changes
}

/// The diff has only the variables that differ. It shows no value of a secret one, nor of one that goes: an earlier
/// agent did not record which were secret.
fn variables(old: &Step, new: &Step, secret: &BTreeSet<String>) -> Option<Change> {
    let (old, new) = (&old.shell.env, &new.shell.env);
    let names: BTreeSet<_> = old.keys().chain(new.keys()).filter(|name| old.get(*name) != new.get(*name)).collect();
    let mut before = String::new();
    let mut after = String::new();
    for name in &names {
        let is_hidden = secret.contains(*name) || !new.contains_key(*name);
        if let Some(value) = old.get(*name) {
            before += &format!("{name}={}\n", if is_hidden { "(its old value)" } else { value });
        }
        if let Some(value) = new.get(*name) {
            after += &format!("{name}={}\n", if is_hidden { "(a new secret)" } else { value });
        }
    }
    (!names.is_empty()).then(|| change("change the scripts' `env`".into(), "env", before, after))
}

fn change(summary: String, key: &str, before: String, after: String) -> Change {
    Change { summary, text: Some(TextChange { path: key.into(), before, after: NewText::Text(after) }) }
}

fn ending_a_line(text: &str) -> String {
    if text.is_empty() || text.ends_with('\n') { text.into() } else { format!("{text}\n") }
}
