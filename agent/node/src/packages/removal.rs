//! The command that removes some packages, and what else it would remove. Their configuration files stay.

use anyhow::ensure;
use stoker_model::step::Package;

use super::{Manager, Transaction, ask, words};

const APT_REMOVE: &str = "apt-get remove --quiet -o APT::Cmd::Pattern-Only=true -o APT::Get::AutomaticRemove=false \
    -o Dpkg::Use-Pty=false";

pub struct Removal {
    pub command: Vec<String>,
    pub transaction: Transaction,
}

impl Removal {
    pub async fn rehearse(unwanted: &[Package]) -> anyhow::Result<Self> {
        let manager = Manager::required()?;
        let with = |option: &str| {
            let command = if manager == Manager::Apt { APT_REMOVE } else { "dnf remove --noautoremove" };
            let names = unwanted.iter().map(|package| package.name.clone());
            words(command).into_iter().chain([option.into()]).chain(names).collect::<Vec<_>>()
        };
        let (rehearse, confirm, read): (_, _, fn(&str) -> _) = match manager {
            Manager::Apt => ("--simulate", "--yes", Transaction::from_apt),
            Manager::Dnf => ("--assumeno", "--assumeyes", Transaction::from_dnf),
        };
        let printed = ask(manager, &with(rehearse)).await?.printed;
        let transaction = read(&printed);
        let complaint = printed.lines().rfind(|line| !line.trim().is_empty()).unwrap_or_default();
        ensure!(!transaction.remove.is_empty(), "{} cannot remove the packages: {complaint}", manager.name());
        Ok(Self { command: with(confirm), transaction })
    }
}
