//! The command that installs some packages, worked out by asking the package manager what it would do.

use std::collections::BTreeMap;

use anyhow::bail;
use stoker_model::step::Package;

use super::pins::Pins;
use super::{Answer, Manager, Transaction};
use crate::proxy;

const UNATTENDED: [(&str, &str); 4] = [
    ("DEBIAN_FRONTEND", "noninteractive"),
    ("APT_LISTCHANGES_FRONTEND", "none"),
    ("UCF_FORCE_CONFFOLD", "1"),
    ("LC_ALL", "C"),
];

/// With a terminal, dpkg would fill the log with its progress.
const APT_INSTALL: &str = "apt-get install --yes --quiet --allow-downgrades -o APT::Cmd::Pattern-Only=true \
    -o APT::Get::AutomaticRemove=false -o Dpkg::Use-Pty=false \
    -o Dpkg::Options::=--force-confdef -o Dpkg::Options::=--force-confold";

/// The variables for the package manager.
pub fn environment(manager: Manager) -> anyhow::Result<BTreeMap<String, String>> {
    let mut variables = proxy::variables()?;
    if manager == Manager::Apt {
        // apt knows SOCKS only in the form in which the proxy resolves the names.
        variables.values_mut().for_each(|url| *url = url.replace("socks5://", "socks5h://"));
    }
    variables.extend(UNATTENDED.map(|(name, value)| (name.into(), value.into())));
    Ok(variables)
}

pub struct Installation {
    manager: Manager,
    /// The packages as the command line names them.
    named: Vec<String>,
    pins: Pins,
    pub transaction: Transaction,
}

impl Installation {
    /// It uses the lists that the node has. It fails with the manager's words if that finds no way.
    pub async fn rehearse(wanted: &[Package]) -> anyhow::Result<Self> {
        let manager = Manager::required()?;
        let named = wanted.iter().map(|package| manager.argument(package)).collect();
        let mut installation = Self { manager, named, pins: Pins::new(wanted), transaction: Transaction::default() };
        installation.transaction = match manager {
            Manager::Apt => installation.rehearse_apt().await?,
            Manager::Dnf => installation.rehearse_dnf().await?,
        };
        Ok(installation)
    }

    pub fn command(&self, allow_removal: bool) -> Vec<String> {
        self.arguments(match (self.manager, allow_removal) {
            (Manager::Apt, true) => "",
            // Somebody may have installed a conflicting package since the rehearsal.
            (Manager::Apt, false) => "--no-remove",
            (Manager::Dnf, true) => "--assumeyes --allowerasing",
            (Manager::Dnf, false) => "--assumeyes",
        })
    }

    fn arguments(&self, options: &str) -> Vec<String> {
        let command = if self.manager == Manager::Apt { APT_INSTALL } else { "dnf install" };
        let words = command.split_whitespace().chain(options.split_whitespace()).map(Into::into);
        words.chain(self.pins.options()).chain(self.named.iter().cloned()).collect()
    }

    async fn rehearse_apt(&mut self) -> anyhow::Result<Transaction> {
        loop {
            let Answer { succeeded, printed } = self.ask("--simulate").await?;
            if succeeded {
                return Ok(Transaction::from_apt(&printed));
            }
            if !self.pins.add_unmet(&printed).await? {
                let is_complaint = |line: &&str| line.starts_with("E: ") || line.starts_with(' ');
                let complaints: Vec<_> = printed.lines().filter(is_complaint).map(str::trim).collect();
                bail!("apt cannot install the packages: {}", complaints.join("; "));
            }
        }
    }

    /// dnf's exit status says nothing, as it fails whenever it is told no. It works from its cache, so that a plan
    /// fetches nothing.
    async fn rehearse_dnf(&self) -> anyhow::Result<Transaction> {
        let plain = self.ask("--assumeno --cacheonly").await?.printed;
        if plain.contains("Transaction Summary") || plain.contains("Nothing to do") {
            return Ok(Transaction::from_dnf(&plain));
        }
        // dnf gives up at a conflict, unless it may erase.
        let erasing = self.ask("--assumeno --cacheonly --allowerasing").await?.printed;
        let transaction = Transaction::from_dnf(&erasing);
        if transaction.remove.is_empty() {
            let complaints: Vec<_> =
                plain.lines().filter(|line| !line.starts_with("Last metadata")).map(str::trim).collect();
            bail!("dnf cannot install the packages: {}", complaints.join("; "));
        }
        Ok(transaction)
    }

    async fn ask(&self, options: &str) -> anyhow::Result<Answer> {
        super::ask(self.manager, &self.arguments(options)).await
    }
}
