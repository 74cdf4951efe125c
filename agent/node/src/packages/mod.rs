//! Which of a step's packages are installed, and what installing the others would do. Nothing here changes the node.

mod installation;
mod latest;
mod pins;
mod removal;
mod transaction;

use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, ensure};
use stoker_model::step::{Package, PackageState, Repository};
use tokio::process::Command;

pub use self::installation::{Installation, environment};
pub use self::latest::resolve_latest;
pub use self::removal::Removal;
pub use self::transaction::Transaction;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Manager {
    Apt,
    Dnf,
}

impl Manager {
    pub fn of_this_node() -> Option<Self> {
        let has = |program: &str| Path::new("/usr/bin").join(program).exists();
        [(Self::Apt, "apt-get"), (Self::Dnf, "dnf")]
            .into_iter()
            .find(|(_, program)| has(program))
            .map(|(manager, _)| manager)
    }

    pub fn required() -> anyhow::Result<Self> {
        Self::of_this_node().context("the node has neither apt nor dnf")
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Apt => "apt",
            Self::Dnf => "dnf",
        }
    }

    /// The command that refreshes its lists. Without apt's last option, a source that it cannot reach is no failure.
    pub fn refresh(self) -> Vec<String> {
        words(match self {
            Self::Apt => "apt-get update --quiet -o APT::Update::Error-Mode=any",
            Self::Dnf => "dnf makecache --assumeyes --refresh",
        })
    }

    /// As [`Self::refresh`], for one repository alone.
    pub fn refresh_one(self, Repository { name, files }: &Repository) -> Vec<String> {
        let list = files.last().map_or("", |file| &file.path);
        let options = match self {
            Self::Apt => {
                format!("-o Dir::Etc::SourceList={list} -o Dir::Etc::SourceParts=- -o APT::Get::List-Cleanup=0")
            }
            Self::Dnf => format!("--repo={name} --setopt={name}.skip_if_unavailable=0"),
        };
        [self.refresh(), words(&options)].concat()
    }

    /// How the manager's command line names a package.
    pub fn argument(self, Package { name, version, .. }: &Package) -> String {
        match self {
            _ if version.is_empty() => name.clone(),
            Self::Apt => format!("{name}={version}"),
            Self::Dnf => format!("{name}-{version}"),
        }
    }
}

pub fn words(command: &str) -> Vec<String> {
    command.split_whitespace().map(Into::into).collect()
}

struct Answer {
    succeeded: bool,
    /// On both of its streams.
    printed: String,
}

/// Runs one of the manager's programs, for what it says.
async fn ask(manager: Manager, arguments: &[String]) -> anyhow::Result<Answer> {
    let mut command = Command::new(&arguments[0]);
    command.args(&arguments[1..]).envs(environment(manager)?).stdin(Stdio::null()).kill_on_drop(true);
    let output = command.output().await.with_context(|| format!("cannot run {}", arguments[0]))?;
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into();
    Ok(Answer { succeeded: output.status.success(), printed })
}

pub fn list(packages: &[Package]) -> String {
    packages.iter().map(|package| Manager::Apt.argument(package)).collect::<Vec<_>>().join(", ")
}

/// Those that are not installed as declared, or that are installed and declared absent.
pub async fn differing(packages: &[Package]) -> anyhow::Result<Vec<Package>> {
    let mut differing = packages.to_vec();
    if differing.is_empty() {
        return Ok(differing);
    }
    match Manager::required()? {
        Manager::Apt => {
            let format = "${db:Status-Status}\t${Package}\t${Architecture}\t${Version}\t${Provides}\n";
            let listed = Command::new("dpkg-query")
                .args(["--show", "--showformat", format])
                .output()
                .await
                .context("cannot run dpkg-query")?;
            ensure!(listed.status.success(), "dpkg-query failed: {}", String::from_utf8_lossy(&listed.stderr).trim());
            let listed = String::from_utf8_lossy(&listed.stdout);
            differing.retain(|package| listed.lines().any(|line| satisfies(line, package)) == package.is_absent());
        }
        Manager::Dnf => {
            differing.clear();
            for package in packages {
                let is_there = rpm_has(package).await.context("cannot run rpm")?;
                differing.extend((is_there == package.is_absent()).then(|| package.clone()));
            }
        }
    }
    Ok(differing)
}

/// Whether a line of `dpkg-query` is the package, or provides one that is wanted.
fn satisfies(line: &str, package: &Package) -> bool {
    let ["installed" | "triggers-pending" | "triggers-awaited", name, architecture, version, provides] =
        line.split('\t').collect::<Vec<_>>()[..]
    else {
        return false;
    };
    let named = match package.name.split_once(':') {
        // A package of the architecture `all` serves for each.
        Some((bare, wanted)) => bare == name && (architecture == wanted || architecture == "all"),
        None => package.name == name,
    };
    match package.version.strip_suffix('*') {
        _ if package.state == PackageState::Absent => named,
        _ if package.version.is_empty() => {
            named || provides.split(", ").any(|provided| provided.split(' ').next() == Some(&package.name))
        }
        Some(start) => named && version.starts_with(start),
        None => named && version == package.version,
    }
}

async fn rpm_has(package: &Package) -> std::io::Result<bool> {
    let rpm = async |arguments: &[&str]| Command::new("rpm").args(arguments).stdin(Stdio::null()).output().await;
    if package.version.is_empty() {
        return Ok(rpm(&["--query", &package.name]).await?.status.success()
            || (!package.is_absent() && rpm(&["--query", "--whatprovides", &package.name]).await?.status.success()));
    }
    // dnf takes a version with or without its release and its epoch.
    let format = "%{VERSION}\n%{VERSION}-%{RELEASE}\n%{EPOCHNUM}:%{VERSION}\n%{EPOCHNUM}:%{VERSION}-%{RELEASE}\n";
    let installed = rpm(&["--query", "--queryformat", format, &package.name]).await?;
    let fits = |version: &str| {
        package.version.strip_suffix('*').map_or(version == package.version, |start| version.starts_with(start))
    };
    Ok(installed.status.success() && String::from_utf8_lossy(&installed.stdout).lines().any(fits))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_package_counts_when_it_is_fully_installed_at_its_version_or_provided() {
        let holds = |line, name: &str, version: &str| {
            satisfies(line, &Package { name: name.into(), version: version.into(), ..Package::default() })
        };
        let mawk = "installed\tmawk\tamd64\t1.3.4-1\tawk (= 1), other";
        assert!(
            holds(mawk, "mawk", "")
                && holds(mawk, "mawk:amd64", "1.3.4-1")
                && holds(mawk, "mawk", "1.3.*")
                && holds(mawk, "awk", "")
        );
        assert!(holds("installed\ttzdata\tall\t1\t", "tzdata:amd64", ""));
        assert!(!holds(mawk, "mawk", "1.3.4") && !holds(mawk, "mawk:i386", "") && !holds(mawk, "aw", ""));
        assert!(
            !holds("config-files\tmawk\tamd64\t1\t", "mawk", "")
                && !holds("half-configured\tmawk\tamd64\t1\t", "mawk", "")
        );
    }
}
