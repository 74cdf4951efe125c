//! What the package manager says that it would do.

use std::collections::BTreeSet;

use stoker_model::step::Package;

const ARCHITECTURES: [&str; 4] = [".noarch", ".x86_64", ".i686", ".aarch64"];

/// Each package is given by its name, and then its version unless it is removed.
#[derive(Debug, Default, PartialEq)]
pub struct Transaction {
    pub install: BTreeSet<String>,
    /// Packages that get another version, which may be an older one.
    pub upgrade: BTreeSet<String>,
    pub remove: BTreeSet<String>,
}

impl Transaction {
    pub fn installed_names(&self) -> impl Iterator<Item = &str> {
        self.install.iter().filter_map(|package| package.split(' ').next())
    }

    /// What it would remove beside the packages that are declared absent.
    pub fn undeclared_removals(&self, declared: &[Package]) -> Vec<&str> {
        // apt may add an architecture after a colon, and dnf after a dot.
        let is_named = |removed: &str, name: &str| {
            let rest = removed.strip_prefix(name.split(':').next().unwrap_or(name));
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(':') || ARCHITECTURES.contains(&rest))
        };
        let is_asked =
            |removed: &str| declared.iter().any(|package| package.is_absent() && is_named(removed, &package.name));
        self.remove.iter().map(String::as_str).filter(|removed| !is_asked(removed)).collect()
    }

    /// Reads lines such as `Inst app [1] (2 stable [all])`, where the brackets hold the version that is installed.
    pub(super) fn from_apt(printed: &str) -> Self {
        let mut transaction = Self::default();
        for line in printed.lines() {
            match line.split(' ').collect::<Vec<_>>().as_slice() {
                ["Inst", name, old, new, ..] if old.starts_with('[') => {
                    transaction.upgrade.insert(format!("{name} {}", new.trim_start_matches('(')))
                }
                ["Inst", name, new, ..] => {
                    transaction.install.insert(format!("{name} {}", new.trim_start_matches('(')))
                }
                ["Remv" | "Purg", name, ..] => transaction.remove.insert(name.to_string()),
                _ => continue,
            };
        }
        transaction
    }

    /// Reads dnf's table. A heading starts in the first column, and a package in the second. A long name pushes the
    /// other columns onto the next line. Below a package, lines name what it replaces, which in dnf 5 includes its
    /// own older version.
    pub(super) fn from_dnf(printed: &str) -> Self {
        let mut transaction = Self::default();
        let mut heading = "";
        let mut package = "";
        let mut lines = printed.lines().take_while(|line| !line.starts_with("Transaction Summary"));
        while let Some(line) = lines.next() {
            let indent = line.len() - line.trim_start().len();
            let mut words: Vec<_> = line.split_whitespace().collect();
            if indent == 1 && words.len() == 1 {
                words.extend(lines.next().unwrap_or_default().split_whitespace());
            }
            match (indent, words.as_slice()) {
                (0, _) => heading = line,
                (1, [name, _architecture, version, ..]) => {
                    package = name;
                    match heading.split([' ', ':']).next() {
                        Some("Installing") => transaction.install.insert(format!("{name} {version}")),
                        Some("Upgrading" | "Downgrading") => transaction.upgrade.insert(format!("{name} {version}")),
                        Some("Removing") => transaction.remove.insert(name.to_string()),
                        _ => continue,
                    };
                }
                (_, ["replacing", old, ..]) if *old != package => transaction.remove.extend([old.to_string()]),
                _ => {}
            }
        }
        transaction
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dnfs_table_tells_what_is_replaced_or_removed_from_what_is_upgraded() {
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
        let transaction = Transaction::from_dnf(&table.join("\n"));
        assert_eq!(Vec::from_iter(transaction.install), ["new 1-1"]);
        assert_eq!(Vec::from_iter(transaction.upgrade), ["same 2-1"]);
        assert_eq!(Vec::from_iter(transaction.remove), ["a-name-too-long-for-its-column", "old.noarch"]);
    }
}
