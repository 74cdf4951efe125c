//! Finds out which version `latest` stands for. That takes fresh lists, so it refreshes the manager's.

use std::time::Duration;

use anyhow::{Context, ensure};
use stoker_model::step::{Package, PackageState};

use super::{Answer, Manager, ask, words};

/// For refreshing the lists, with any wait for another process that is doing so.
const REFRESH_LIMIT: Duration = Duration::from_secs(5 * 60);

/// Gives the packages, each `latest` one with the version that an upgrade would install if there is one.
pub async fn resolve_latest(packages: &[Package]) -> anyhow::Result<Vec<Package>> {
    let mut packages = packages.to_vec();
    if packages.iter().all(|package| package.state != PackageState::Latest) {
        return Ok(packages);
    }
    let manager = Manager::required()?;
    let refreshed = tokio::time::timeout(REFRESH_LIMIT, refresh(manager)).await.context("it took too long").flatten();
    refreshed.context("cannot refresh the package lists, which `latest` needs")?;
    for package in packages.iter_mut().filter(|package| package.state == PackageState::Latest) {
        package.version = upgrade_of(&package.name, manager).await?.unwrap_or_default();
    }
    Ok(packages)
}

async fn refresh(manager: Manager) -> anyhow::Result<()> {
    loop {
        let Answer { succeeded, printed } = ask(manager, &manager.refresh()).await?;
        if succeeded || !printed.contains("Could not get lock") {
            let first_error = printed.lines().find_map(|line| line.strip_prefix("E: ")).or(printed.lines().last());
            ensure!(succeeded, "{}", first_error.unwrap_or_default());
            return Ok(());
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

async fn upgrade_of(name: &str, manager: Manager) -> anyhow::Result<Option<String>> {
    let question = match manager {
        Manager::Apt => "apt-cache policy -o APT::Cmd::Pattern-Only=true",
        Manager::Dnf => {
            "dnf repoquery --quiet --cacheonly --upgrades --latest-limit=1 --queryformat=Candidate:%{evr}\\n"
        }
    };
    let Answer { succeeded, printed } = ask(manager, &[words(question), vec![name.into()]].concat()).await?;
    ensure!(succeeded, "cannot look up the latest version of {name}: {}", printed.trim());
    let field = |name: &str| printed.lines().find_map(|line| line.trim().strip_prefix(name)).map(str::trim);
    let installed = field("Installed:");
    let is_upgrade = |version: &&str| *version != "(none)" && installed != Some(version) && installed != Some("(none)");
    Ok(field("Candidate:").filter(is_upgrade).map(Into::into))
}
