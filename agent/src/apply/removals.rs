//! Asks the package manager what an installation would remove, without changing anything.

use std::collections::BTreeSet;
use std::process::Stdio;

use anyhow::{Context, bail};

use super::install::{APT_INSTALL, ENVIRONMENT};
use crate::packages::Manager;

/// The installed packages that would go to make way for `named`.
pub async fn foresee(manager: Manager, named: &[String]) -> anyhow::Result<BTreeSet<String>> {
    match manager {
        // If apt finds no way, the real run says why, and `--no-remove` guards it.
        Manager::Apt => Ok(removed_by_apt(&rehearse(&format!("{APT_INSTALL} --simulate"), named).await?)),
        Manager::Dnf => foresee_dnf(named).await,
    }
}

/// dnf removes what a new package makes obsolete, and has no option that forbids it. So a rehearsal that gives no
/// answer is an error.
async fn foresee_dnf(named: &[String]) -> anyhow::Result<BTreeSet<String>> {
    let plain = rehearse("dnf install --assumeno", named).await?;
    if plain.contains("Transaction Summary") || plain.contains("Nothing to do") {
        return Ok(removed_by_dnf(&plain));
    }
    // dnf gives up at a conflict, unless it may erase.
    let erased = removed_by_dnf(&rehearse("dnf install --assumeno --allowerasing", named).await?);
    if erased.is_empty() {
        bail!("dnf cannot install the packages: {}", plain.trim());
    }
    Ok(erased)
}

/// Gives all that the command prints. Its exit status says little, as dnf fails whenever it is told no.
async fn rehearse(words: &str, named: &[String]) -> anyhow::Result<String> {
    let mut words = words.split_whitespace();
    let program = words.next().unwrap_or_default();
    let mut command = tokio::process::Command::new(program);
    command.args(words).args(named).envs(ENVIRONMENT).stdin(Stdio::null()).kill_on_drop(true);
    let output = command.output().await.with_context(|| format!("cannot run {program}"))?;
    Ok(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into())
}

fn removed_by_apt(printed: &str) -> BTreeSet<String> {
    let removals = printed.lines().filter_map(|line| line.strip_prefix("Remv ").or(line.strip_prefix("Purg ")));
    removals.filter_map(|rest| rest.split(' ').next()).map(Into::into).collect()
}

/// Reads dnf's table. A heading starts in the first column, and a package in the second. Below a package, lines that
/// are indented further name what it replaces, which in dnf 5 includes its own older version.
fn removed_by_dnf(printed: &str) -> BTreeSet<String> {
    let mut removed = BTreeSet::new();
    let mut heading = "";
    let mut package = "";
    for line in printed.lines().take_while(|line| !line.starts_with("Transaction Summary")) {
        let indent = line.len() - line.trim_start().len();
        match (indent, line.split_whitespace().collect::<Vec<_>>().as_slice()) {
            (0, _) => heading = line,
            (1, [name, ..]) if heading.starts_with("Removing") => {
                removed.insert(name.to_string());
            }
            (1, [name, ..]) => package = name,
            (_, ["replacing", old, ..]) if *old != package => {
                removed.insert(old.to_string());
            }
            _ => {}
        }
    }
    removed
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dnfs_table_names_what_is_replaced_or_removed_and_not_what_is_upgraded() {
        let table = [
            " Package  Arch  Version",
            "Installing:",
            " new      noarch 1-1",
            "     replacing  old.noarch 1-1",
            "Upgrading:",
            " same     noarch 2-1",
            "   replacing same noarch 1-1",
            "Removing dependent packages:",
            " a-name-too-long-for-its-column",
            "          noarch 1-1",
            "",
            "Transaction Summary",
            "Removing:",
            " 1 package",
        ];
        assert_eq!(Vec::from_iter(removed_by_dnf(&table.join("\n"))), ["a-name-too-long-for-its-column", "old.noarch"]);
    }
}
