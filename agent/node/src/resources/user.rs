//! A step's users. What becomes of an account is decided in [`crate::accounts`].

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, ensure};
use async_trait::async_trait;
use nix::unistd::Group;
use stoker_model::protocol::Change;
use stoker_model::step::{Kind, Step, User};

use super::applying::Applying;
use super::declared::Declared;
use super::impact::{Comparison, Effect, Impact};
use super::interface::{Inspecting, Phase, Resource, change};
use crate::accounts::{self, Accounts, DesiredUser, UserChange, keys};
use crate::attempt::Failure;
use crate::files::{self, Place, Properties, Written};
use crate::ledger::{Attributes, InputKey, Ledger, Origin, Setting, Settings, StepKey, UserRecord};

/// The home of an account that has none.
const NO_HOME: &str = "/nonexistent";

/// The local accounts among those that the step declares or has declared.
pub type Observed = BTreeMap<String, Settings>;

pub fn observe(key: &StepKey, step: &Step, ledger: &Ledger) -> anyhow::Result<Observed> {
    let desired_users = desired_users(key, step, ledger);
    if desired_users.is_empty() {
        return Ok(Observed::new());
    }
    let accounts = Accounts::read()?;
    Ok(desired_users.into_iter().filter_map(|(name, _)| Some((name.clone(), accounts.user(&name)?))).collect())
}

pub fn drift(key: &StepKey, step: &Step, ledger: &Ledger) -> anyhow::Result<Vec<String>> {
    let describe = |(name, change): (String, UserChange)| match change {
        UserChange::Create(_) => format!("the user {name} was deleted"),
        UserChange::Delete => format!("the user {name} was added"),
        _ => format!("the user {name} was changed"),
    };
    Ok(changes(key, step, ledger, &observe(key, step, ledger)?).into_iter().map(describe).collect())
}

/// Those that have left come first, since they may free an id.
fn desired_users<'a>(key: &StepKey, step: &'a Step, ledger: &Ledger) -> Vec<(String, DesiredUser<'a>)> {
    let names = step.users.iter().map(|user| &user.name);
    let left = ledger.steps.get(key).map(|record| record.names_that_left(Kind::User, names)).unwrap_or_default();
    let released = left.into_iter().filter(|name| !ledger.is_name_shared(Kind::User, name, key));
    let declared = step.users.iter().map(|user| (user.name.clone(), DesiredUser::Declared(user)));
    released.map(|name| (name, DesiredUser::Released)).chain(declared).collect()
}

fn changes(key: &StepKey, step: &Step, ledger: &Ledger, observed: &Observed) -> Vec<(String, UserChange)> {
    let change = |(name, desired): (String, DesiredUser)| {
        let change =
            desired.change(observed.get(&name), &mut ledger.node.users.get(&name).cloned().unwrap_or_default());
        (name, change)
    };
    desired_users(key, step, ledger).into_iter().map(change).filter(|(_, change)| *change != UserChange::None).collect()
}

pub struct Users {
    observed: Observed,
    changes: Vec<(String, UserChange)>,
    left: Vec<String>,
}

impl Users {
    pub fn diff(comparison: &Comparison, observed: Observed, impact: &mut Impact) -> Self {
        let Comparison { key, step, ledger, record, .. } = comparison;
        let changes = changes(key, step, ledger, &observed);
        impact.moves_paths |= changes.iter().any(|(_, change)| changes_identity(change));
        for user in step.users.iter().filter(|user| user.runs_service) {
            let is_same = !changes.iter().any(|(name, change)| *name == user.name && changes_identity(change));
            let version = format!("{:?} {} {:?} {}", user.uid, user.group, user.groups, user.home);
            impact.add_input(comparison, InputKey::User(user.name.clone()), version, Effect::of(is_same, true));
        }
        Self { observed, changes, left: record.names_that_left(Kind::User, step.users.iter().map(|user| &user.name)) }
    }
}

/// Whether it changes what a process of that user starts with.
fn changes_identity(change: &UserChange) -> bool {
    let of_process = [Setting::Uid, Setting::Group, Setting::Groups, Setting::Home];
    !matches!(change, UserChange::Modify(settings) if !of_process.iter().any(|setting| settings.contains_key(setting)))
}

#[async_trait]
impl Resource for Users {
    fn is_unchanged(&self) -> bool {
        self.changes.is_empty() && self.left.is_empty()
    }

    async fn verify(&self, Inspecting { declared, .. }: &Inspecting) -> anyhow::Result<()> {
        let not_local: Vec<_> =
            declared.step.users.iter().filter(|user| !self.observed.contains_key(&user.name)).collect();
        if not_local.is_empty() {
            return Ok(());
        }
        let accounts = Accounts::read()?;
        not_local.iter().try_for_each(|user| accounts.refuse_foreign_user(&user.name))
    }

    fn record_intent(&self, Declared { key, step, .. }: &Declared, _: &Impact, ledger: &mut Ledger) {
        ledger.step(key).add_names(Kind::User, step.users.iter().map(|user| &user.name));
    }

    /// Each account is read anew, since a package may just have made it.
    async fn apply(&self, phase: Phase, applying: &mut Applying) -> Result<(), Failure> {
        if phase != Phase::Configure {
            return Ok(());
        }
        for (name, desired) in desired_users(applying.key, applying.step, &applying.ledger) {
            let fulfilled = fulfil(&name, desired, applying).await;
            fulfilled.map_err(|failure| failure.context(&format!("cannot change the user {name}")))?;
        }
        self.left.iter().for_each(|name| applying.record().drop_name(Kind::User, name));
        Ok(())
    }

    async fn describe(&self, phase: Phase, _: &Inspecting, _: &Written) -> Vec<Change> {
        if phase != Phase::Configure {
            return Vec::new();
        }
        self.changes.iter().filter_map(|(name, it)| it.describe(name, self.observed.get(name))).map(change).collect()
    }

    fn rehearse(&self, declared: &Declared, ledger: &mut Ledger) {
        self.left.iter().for_each(|name| ledger.step(&declared.key).drop_name(Kind::User, name));
    }
}

/// It takes up to two changes: a new account, or one with a new home, gets its password and keys in the second.
async fn fulfil(name: &str, desired: DesiredUser<'_>, applying: &mut Applying<'_>) -> Result<(), Failure> {
    let mut record = applying.ledger.node.users.get(name).cloned().unwrap_or_default();
    for round in 0.. {
        let accounts = Accounts::read()?;
        let current = accounts.user(name);
        let change = desired.change(current.as_ref(), &mut record);
        let Some(description) = change.describe(name, current.as_ref()) else { break };
        match round {
            0 => applying.context.log.note(&description),
            1 => {}
            _ => return Err(Failure::failed(format!("the tools have succeeded, and yet this is left: {description}"))),
        }
        if change == UserChange::Delete {
            record.deleted_gid = record.deleted_gid.or(accounts.group(name).map(|group| group.gid));
        }
        applying.ledger.node.users.insert(name.into(), record.clone());
        applying.save()?;
        match change {
            UserChange::Create(settings) => {
                accounts.refuse_foreign_user(name)?;
                restore_own_group(name, &record, applying).await?;
                let is_system = !matches!(desired, DesiredUser::Declared(User { system: false, .. }));
                applying.run_program("useradd", accounts::create_user(name, &settings, is_system)?).await?;
                make_home(name)?;
                set_credentials(name, &settings, applying)?;
            }
            UserChange::Modify(settings) => modify(name, &settings, applying).await?,
            UserChange::Delete => {
                let mut no_keys = Settings::from(keys::FILES.map(|(setting, _)| (setting, String::new())));
                no_keys.retain(|setting, _| current.iter().any(|current| current.contains_key(setting)));
                set_credentials(name, &no_keys, applying)?;
                applying.run_program("userdel", ["userdel", "--", name].map(Into::into).into()).await?
            }
            UserChange::None => {}
        }
    }
    match desired.fulfilled(record) {
        Some(record) => applying.ledger.node.users.insert(name.into(), record),
        None => applying.ledger.node.users.remove(name),
    };
    Ok(())
}

/// The account's files still have that group's id. `useradd` would pick another.
async fn restore_own_group(name: &str, record: &UserRecord, applying: &mut Applying<'_>) -> Result<(), Failure> {
    let Some(gid) = record.deleted_gid else { return Ok(()) };
    if record.origin != Origin::Missing
        && matches!((Group::from_name(name), Group::from_gid(gid.into())), (Ok(None), Ok(None)))
    {
        applying
            .run_program("groupadd", ["groupadd", &format!("--gid={gid}"), "--", name].map(Into::into).into())
            .await?;
    }
    Ok(())
}

async fn modify(name: &str, settings: &Settings, applying: &mut Applying<'_>) -> Result<(), Failure> {
    if let Some(command) = accounts::modify_user(name, settings) {
        applying.run_program("usermod", command).await?;
    }
    if settings.contains_key(&Setting::Home) || settings.get(&Setting::Keys).is_some_and(|keys| !keys.is_empty()) {
        make_home(name)?;
    }
    Ok(set_credentials(name, settings, applying)?)
}

fn account(name: &str) -> anyhow::Result<nix::unistd::User> {
    nix::unistd::User::from_name(name)?.context("the account is not there")
}

fn make_home(name: &str) -> anyhow::Result<()> {
    let account = account(name)?;
    if account.dir != Path::new(NO_HOME) && account.dir.symlink_metadata().is_err() {
        let attributes = Attributes { mode: 0o750, uid: account.uid.as_raw(), gid: account.gid.as_raw() };
        let place = Place::prepare(&account.dir, false, &mut Vec::new())?;
        files::put_folder(&place, &Properties { attributes, extended: None, label: None })?;
        files::relabel(&account.dir)?;
    }
    Ok(())
}

/// Sets the password and the keys among `settings`, where they differ.
fn set_credentials(name: &str, settings: &Settings, applying: &Applying) -> anyhow::Result<()> {
    let current = Accounts::read()?.user(name).context("the account is not there")?;
    let due = |setting| settings.get(&setting).filter(|value| current.get(&setting) != Some(value));
    if let Some(hash) = due(Setting::Password) {
        let mut command = std::process::Command::new("chpasswd");
        let mut child = command
            .arg("--encrypted")
            .stdin(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .context("cannot execute chpasswd")?;
        writeln!(child.stdin.take().context("chpasswd has no input")?, "{name}:{hash}")?;
        let output = child.wait_with_output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    }
    let account = account(name)?;
    for (setting, file) in keys::FILES {
        if let Some(text) = due(setting) {
            let ids = (account.uid.as_raw(), account.gid.as_raw());
            ensure!(account.dir != Path::new(NO_HOME), "it has no home for its SSH keys; give it a `home`");
            let home = account.dir.display();
            ensure!(
                current.contains_key(&setting),
                "the SSH keys in {home} are another account's; give it a `home` of its own"
            );
            keys::write(&account.dir, file, text, ids, &applying.context.state).context("cannot write its SSH keys")?;
        }
    }
    Ok(())
}
