//! How one step differs from another, in words that tell nothing of any content.

use std::collections::BTreeMap;

use super::Step;

/// A line for each resource that is added, changed or removed, in the order in which they apply.
pub fn differences(old: &Step, new: &Step) -> Vec<String> {
    let mut lines = Vec::new();
    compare(&old.repositories, &new.repositories, |it| format!("the repository {}", it.name), &mut lines);
    compare(&old.packages, &new.packages, |it| format!("the package {}", it.name), &mut lines);
    compare(&old.user_groups, &new.user_groups, |it| format!("the group {}", it.name), &mut lines);
    compare(&old.users, &new.users, |it| format!("the user {}", it.name), &mut lines);
    compare(&old.archives, &new.archives, |it| format!("the archive at {}", it.path), &mut lines);
    compare(&old.files, &new.files, |it| it.path.clone(), &mut lines);
    compare(&old.edited_files, &new.edited_files, |it| format!("lines of {}", it.path), &mut lines);
    lines.extend((old.validate != new.validate).then(|| "change the validate script".into()));
    compare(&old.sysctls, &new.sysctls, |it| format!("the sysctl {}", it.key), &mut lines);
    match (old.script.is_empty(), new.script.is_empty()) {
        (true, false) => lines.push("add the script".into()),
        (false, true) => lines.push("remove the script".into()),
        _ => lines.extend((old.script != new.script).then(|| "change the script".into())),
    }
    compare(&old.services, &new.services, |it| format!("the service {}", it.unit), &mut lines);
    lines.extend((old.checks != new.checks).then(|| "change the checks".into()));
    let has_both_scripts = !old.script.is_empty() && !new.script.is_empty();
    if old.shell != new.shell && (has_both_scripts || lines.is_empty()) {
        lines.push("change the environment of its scripts".into());
    }
    if lines.is_empty() && old != new {
        lines.push("change the order of its resources, or the steps that it needs".into());
    }
    lines
}

/// Resources with one name, such as two blocks of a file, count as one.
fn compare<T: PartialEq>(old: &[T], new: &[T], name: impl Fn(&T) -> String, lines: &mut Vec<String>) {
    let mut by_name = BTreeMap::<String, (Vec<&T>, Vec<&T>)>::new();
    old.iter().for_each(|resource| by_name.entry(name(resource)).or_default().0.push(resource));
    new.iter().for_each(|resource| by_name.entry(name(resource)).or_default().1.push(resource));
    for (name, (old, new)) in by_name {
        let verb = match (old.is_empty(), new.is_empty()) {
            (true, _) => "add",
            (_, true) => "remove",
            _ if old != new => "change",
            _ => continue,
        };
        lines.push(format!("{verb} {name}"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::step::{File, Form};

    fn files(files: &[(&str, &str)]) -> Step {
        let file = |(path, text): &(&str, &str)| File {
            path: path.to_string(),
            form: Form::Content(text.as_bytes().into()),
            ..File::default()
        };
        Step { files: files.iter().map(file).collect(), ..Step::default() }
    }

    #[test]
    fn every_difference_has_a_line_and_no_line_has_content() {
        let old = files(&[("/a", "same"), ("/b", "one"), ("/c", "gone")]);
        let new = files(&[("/a", "same"), ("/b", "two"), ("/d", "new")]);
        assert_eq!(differences(&old, &new), ["change /b", "remove /c", "add /d"]);
        assert_eq!(differences(&old, &old), [""; 0]);
        let needing = Step { needs: vec!["other".into()], ..old.clone() };
        assert_eq!(differences(&old, &needing).len(), 1);
    }
}
