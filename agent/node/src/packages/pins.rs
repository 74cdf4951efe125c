//! Lets apt install an older version of a package together with the older dependencies that it needs.
//!
//! For a dependency, apt considers only the newest version. So `app=1` cannot be installed if it needs `app-common`
//! of the same version, and the repository has a 2.

use std::collections::BTreeSet;
use std::io::Write;

use anyhow::Context;
use stoker_io::durable;
use stoker_model::step::Package;
use tempfile::NamedTempFile;
use tokio::process::Command;

/// The file that the pins stand in for. Those in `preferences.d` still count.
const PREFERENCES: &str = "/etc/apt/preferences";

pub(super) struct Pins {
    /// The packages whose version is fixed. Only their dependencies get a pin, so nothing is downgraded needlessly.
    fixed: BTreeSet<String>,
    text: String,
    file: Option<NamedTempFile>,
}

/// A dependency that needs a version at or below some bound.
#[derive(Debug, PartialEq)]
struct Unmet<'a> {
    needed_by: &'a str,
    name: &'a str,
    /// As `dpkg --compare-versions` calls it.
    relation: &'static str,
    bound: &'a str,
}

impl Pins {
    pub fn new(wanted: &[Package]) -> Self {
        let fixed =
            wanted.iter().filter(|package| !package.version.is_empty()).map(|package| bare(&package.name).into());
        Self { fixed: fixed.collect(), text: String::new(), file: None }
    }

    /// For apt's command line.
    pub fn options(&self) -> impl Iterator<Item = String> {
        self.file.iter().map(|file| format!("-oDir::Etc::preferences={}", file.path().display()))
    }

    /// Pins the dependencies that apt has complained of. Gives `false` if there is none left to pin.
    pub async fn add_unmet(&mut self, printed: &str) -> anyhow::Result<bool> {
        let before = self.fixed.len();
        for unmet in unmet(printed) {
            if self.fixed.contains(bare(unmet.needed_by))
                && !self.fixed.contains(bare(unmet.name))
                && let Some(version) = newest_that_fits(&unmet).await.context("cannot list a package's versions")?
            {
                self.fixed.insert(bare(unmet.name).into());
                // Above 1000, a pin may downgrade.
                self.text += &format!("Package: {}\nPin: version {version}\nPin-Priority: 1001\n\n", unmet.name);
            }
        }
        if self.fixed.len() == before {
            return Ok(false);
        }
        let file = self.file.insert(NamedTempFile::new_in("/run")?);
        file.write_all(self.text.as_bytes())?;
        file.write_all(&durable::read(PREFERENCES.as_ref())?.unwrap_or_default())?;
        Ok(true)
    }
}

/// Without an architecture.
fn bare(name: &str) -> &str {
    name.split(':').next().unwrap_or(name)
}

/// Reads ` app : Depends: app-common (= 1) but 2 is to be installed`. Further lines of one package lack its name.
fn unmet(printed: &str) -> Vec<Unmet<'_>> {
    let mut found = Vec::new();
    let mut needed_by = "";
    for line in printed.lines() {
        let words: Vec<_> = line.split_whitespace().collect();
        let complaint = match words.as_slice() {
            [package, ":", complaint @ ..] => {
                needed_by = package;
                complaint
            }
            complaint => complaint,
        };
        let ["Depends:" | "PreDepends:", name, relation, bound, ..] = complaint else { continue };
        let relation = match *relation {
            "(=" => "eq",
            "(<=" => "le",
            "(<" | "(<<" => "lt",
            _ => continue,
        };
        found.push(Unmet { needed_by, name, relation, bound: bound.trim_end_matches(')') });
    }
    found
}

async fn newest_that_fits(unmet: &Unmet<'_>) -> std::io::Result<Option<String>> {
    // It lists the newest first, as `name | version | source`.
    let listed = Command::new("apt-cache").args(["madison", unmet.name]).output().await?;
    for version in String::from_utf8_lossy(&listed.stdout).lines().filter_map(|line| line.split('|').nth(1)) {
        let version = version.trim();
        if Command::new("dpkg")
            .args(["--compare-versions", version, unmet.relation, unmet.bound])
            .status()
            .await?
            .success()
        {
            return Ok(Some(version.into()));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_upper_bounds_are_read_from_apts_complaints() {
        let printed = "The following packages have unmet dependencies:
 app : Depends: libc6 (>= 9) but 2.36 is to be installed
       Depends: app-data (< 1.1~) but 2 is to be installed
       Depends: missing but it is not installable";
        assert_eq!(unmet(printed), [Unmet { needed_by: "app", name: "app-data", relation: "lt", bound: "1.1~" }]);
    }
}
