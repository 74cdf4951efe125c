//! Refuses `lines` of two steps that would undo each other. Both steps would succeed, and one of the lines would be missing.

use std::collections::{BTreeMap, BTreeSet};

use stoker_model::job::Work;
use stoker_model::step::LineRule;

use super::layout::Layout;

/// Only steps that the rehearsal has rendered whole are compared.
pub(crate) fn conflict(layout: &Layout) -> Option<String> {
    // Most nodes have the same steps.
    let mut compared = BTreeSet::new();
    for tasks in layout.lanes.iter().map(|(_, tasks)| tasks) {
        let mut by_path = BTreeMap::<&str, Vec<(&str, &LineRule)>>::new();
        let mut digests = Vec::new();
        for id in tasks {
            let Some(rendered) = &layout.target(*id).rendered else { continue };
            for file in rendered.work.iter().filter_map(Work::step).flat_map(|step| &step.edited_files) {
                let step = layout.steps[id.step].title.as_str();
                by_path.entry(&file.path).or_default().extend(file.rules.iter().map(|rule| (step, rule)));
                digests.push(&rendered.work_digest);
            }
        }
        if digests.len() > 1
            && compared.insert(digests)
            && let Some(conflict) = by_path.iter().find_map(|(path, rules)| conflict_in(path, rules))
        {
            return Some(conflict);
        }
    }
    None
}

/// Each rule is with the name of its step.
fn conflict_in(path: &str, rules: &[(&str, &LineRule)]) -> Option<String> {
    for (step, rule) in rules {
        for (other, line) in rules.iter().filter_map(|(other, rule)| Some((other, rule.line.as_ref()?))) {
            if other != step && rule.deletes(line) {
                let pattern = &rule.pattern;
                return Some(format!(
                    "in {path}, the rule for `{pattern}` of the step {step} would undo the line `{line}` of the step {other}"
                ));
            }
        }
    }
    None
}
