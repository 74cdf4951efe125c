//! Installs and removes packages: never interactively, in one transaction, and after whoever holds the manager's lock.

use std::collections::BTreeMap;
use std::fs;

use stoker_model::step::{Package, Shell};

use super::lock::{LOOK_AGAIN, await_lock, was_locked_out};
use crate::attempt::{AttemptContext, Command, Failure};
use crate::packages::{self, Installation, Manager, Removal, Transaction, words};

pub struct Installer<'a> {
    wanted: &'a [Package],
    /// As `absent` packages, those that may go without `allow_removal`.
    removable: &'a [Package],
    allow_removal: bool,
    manager: Manager,
    shell: Shell,
    /// Why the lists could not be refreshed. One broken source need not keep the packages away, but it is the likely
    /// cause if they cannot be installed.
    stale_lists: Option<String>,
}

impl<'a> Installer<'a> {
    /// `variables` reach the packages' own scripts.
    pub fn new(
        wanted: &'a [Package],
        removable: &'a [Package],
        allow_removal: bool,
        variables: BTreeMap<String, String>,
    ) -> anyhow::Result<Self> {
        let manager = Manager::required()?;
        let env = packages::environment(manager)?.into_iter().chain(variables).collect();
        Ok(Self {
            wanted,
            removable,
            allow_removal,
            manager,
            shell: Shell { env, ..Shell::default() },
            stale_lists: None,
        })
    }

    /// Refreshes the manager's lists. Without `allow_removal`, it fails if the installation would remove a package.
    pub async fn prepare(&mut self, context: &mut AttemptContext) -> Result<Installation, Failure> {
        context.log.note(format_args!("installing {}", packages::list(self.wanted)));
        match self.manager {
            Manager::Apt => self.prepare_apt(context).await?,
            Manager::Dnf => self.run(Manager::Dnf.refresh(), context).await?,
        }
        await_lock(context).await?;
        let rehearsal = context.stop.or(async { Ok(Installation::rehearse(self.wanted).await?) });
        let installation = rehearsal.await.map_err(|failure| self.blame_lists(failure))?;
        self.refuse_removals(
            &installation.transaction,
            &format!("installing {}", packages::list(self.wanted)),
            "installed",
        )?;
        Ok(installation)
    }

    fn refuse_removals(&self, transaction: &Transaction, action: &str, done: &str) -> Result<(), Failure> {
        let removed = transaction.undeclared_removals(self.removable);
        if self.allow_removal || removed.is_empty() {
            return Ok(());
        }
        let removed = removed.join(", ");
        Err(Failure::failed(format!(
            "{action} would remove {removed}, so nothing was {done}; pass --allow-removal if that is what you want"
        )))
    }

    /// Removes those that are declared absent and are still there.
    pub async fn remove(&self, declared: &[Package], context: &mut AttemptContext) -> Result<(), Failure> {
        let absent: Vec<_> = declared.iter().filter(|package| package.is_absent()).cloned().collect();
        let unwanted = packages::differing(&absent).await?;
        if unwanted.is_empty() {
            return Ok(());
        }
        let action = format!("removing {}", packages::list(&unwanted));
        context.log.note(&action);
        await_lock(context).await?;
        let removal = context.stop.or(async { Ok(Removal::rehearse(&unwanted).await?) }).await?;
        self.refuse_removals(&removal.transaction, &action, "removed")?;
        self.run(removal.command, context).await
    }

    async fn prepare_apt(&mut self, context: &mut AttemptContext) -> Result<(), Failure> {
        await_lock(context).await?;
        // apt does nothing while an earlier dpkg, cut short, has left its journal.
        if fs::read_dir("/var/lib/dpkg/updates").is_ok_and(|mut journal| journal.next().is_some()) {
            self.run(words("dpkg --configure --pending --force-confdef --force-confold"), context).await?;
        }
        match self.run(Manager::Apt.refresh(), context).await {
            Err(failure) if failure.has_exit() => {
                context.log.note(format_args!("{}; going on with the lists that there are", failure.message()));
                let first_error = failure.tail().lines().find_map(|line| line.strip_prefix("E: "));
                self.stale_lists = Some(first_error.unwrap_or(failure.message()).into());
                Ok(())
            }
            updated => updated,
        }
    }

    pub async fn install(&self, installation: &Installation, context: &mut AttemptContext) -> Result<(), Failure> {
        match self
            .run(installation.command(self.allow_removal || !installation.transaction.remove.is_empty()), context)
            .await
        {
            Err(failure) if failure.tail().contains("Failed to fetch") => return Err(self.blame_lists(failure)),
            installed => installed?,
        }
        match packages::differing(self.wanted).await?.as_slice() {
            [] => Ok(()),
            missing => Err(Failure::failed(format!(
                "{} succeeded, and yet this is not installed: {}",
                self.manager.name(),
                packages::list(missing)
            ))),
        }
    }

    fn blame_lists(&self, failure: Failure) -> Failure {
        match &self.stale_lists {
            Some(cause) if failure.is_failed() => {
                failure.context(&format!("apt-get update failed ({cause}), and then"))
            }
            _ => failure,
        }
    }

    async fn run(&self, arguments: Vec<String>, context: &mut AttemptContext) -> Result<(), Failure> {
        run_with(arguments, &self.shell, context).await
    }
}

/// Runs one of the manager's programs, once no other process holds its lock.
pub async fn run_manager(arguments: Vec<String>, context: &mut AttemptContext) -> Result<(), Failure> {
    run_with(arguments, &Shell { env: packages::environment(Manager::required()?)?, ..Shell::default() }, context).await
}

async fn run_with(arguments: Vec<String>, shell: &Shell, context: &mut AttemptContext) -> Result<(), Failure> {
    let command = Command::new(arguments, shell)?;
    let subject = command.arguments[..2].join(" ");
    loop {
        await_lock(context).await?;
        match command.run(&subject, Some(&mut context.log), context.stop.arrived()).await {
            Err(failure) if was_locked_out(&failure) => tokio::time::sleep(LOOK_AGAIN).await,
            ended => return ended,
        }
    }
}
