//! Reads `/etc/passwd`, `/etc/shadow` and `/etc/group`. An account that only LDAP or the like has is not *local*.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, ensure};
use nix::unistd::{Gid, Group, User};
use stoker_io::durable;

use super::keys;
use crate::ledger::{LocalGroup, Setting, Settings};

/// The lines of an account file by their first field, each with its other fields.
type Table = BTreeMap<String, Vec<String>>;

pub struct Accounts {
    passwd: Table,
    shadow: Table,
    group: Table,
}

fn table(path: &str) -> anyhow::Result<Table> {
    let content = durable::read(path.as_ref()).with_context(|| format!("cannot read {path}"))?.unwrap_or_default();
    let row = |line: &str| {
        let (name, rest) = line.split_once(':')?;
        Some((name.into(), rest.split(':').map(Into::into).collect()))
    };
    Ok(String::from_utf8_lossy(&content).lines().filter_map(row).collect())
}

/// As `/root` is for Red Hat's account `operator`. The keys in that folder are its owner's.
fn is_anothers_home(home: &Path, name: &str) -> bool {
    let owner = home.metadata().ok().and_then(|folder| User::from_uid(folder.uid().into()).ok()?);
    owner.is_some_and(|owner| owner.name != name && owner.dir == home)
}

impl Accounts {
    pub fn read() -> anyhow::Result<Self> {
        Ok(Self { passwd: table("/etc/passwd")?, shadow: table("/etc/shadow")?, group: table("/etc/group")? })
    }

    /// All of a local user's settings. One that lives in another's home has none for keys.
    pub fn user(&self, name: &str) -> Option<Settings> {
        let [_, uid, gid, comment, home, shell] = self.passwd.get(name)?.as_slice() else { return None };
        let shadow = |field: usize| self.shadow.get(name).and_then(|row| row.get(field)).cloned().unwrap_or_default();
        let has_member =
            |group: &&String| self.group(group).is_some_and(|group| group.members.iter().any(|it| it == name));
        let groups: BTreeSet<_> = self.group.keys().filter(has_member).map(String::as_str).collect();
        let mut settings = Settings::from([
            (Setting::Uid, uid.clone()),
            (Setting::Group, self.group_name(gid)),
            (Setting::Groups, Vec::from_iter(groups).join(",")),
            (Setting::Home, home.clone()),
            (Setting::Shell, shell.clone()),
            (Setting::Comment, comment.clone()),
            (Setting::Password, shadow(0)),
            (Setting::Expiry, shadow(6)),
        ]);
        if !is_anothers_home(home.as_ref(), name) {
            settings.extend(keys::FILES.map(|(setting, file)| (setting, keys::read(home.as_ref(), file, uid))));
        }
        Some(settings)
    }

    pub fn group(&self, name: &str) -> Option<LocalGroup> {
        let [_, gid, members] = self.group.get(name)?.as_slice() else { return None };
        let members = members.split(',').filter(|member| !member.is_empty()).map(Into::into).collect();
        Some(LocalGroup { gid: gid.parse().ok()?, members })
    }

    /// The number itself if it has no name.
    fn group_name(&self, gid: &str) -> String {
        let local = self.group.iter().find(|(_, row)| row.get(1).is_some_and(|own| own == gid));
        let other = || Some(Group::from_gid(Gid::from_raw(gid.parse().ok()?)).ok()??.name);
        local.map(|(name, _)| name.clone()).or_else(other).unwrap_or(gid.into())
    }

    pub fn refuse_foreign_user(&self, name: &str) -> anyhow::Result<()> {
        let is_foreign = !self.passwd.contains_key(name) && User::from_name(name)?.is_some();
        ensure!(
            !is_foreign,
            "the user {name} comes from LDAP or another directory, and Stoker changes only local accounts"
        );
        Ok(())
    }

    pub fn refuse_foreign_group(&self, name: &str) -> anyhow::Result<()> {
        let is_foreign = !self.group.contains_key(name) && Group::from_name(name)?.is_some();
        ensure!(
            !is_foreign,
            "the group {name} comes from LDAP or another directory, and Stoker changes only local groups"
        );
        Ok(())
    }
}
