//! Decides what becomes of a user's account. Pure.
//!
//! Stoker takes over only the settings that a step declares. The ledger has what each was before, and the setting goes
//! back to that when it is no longer declared. Locking an account is declaring a few settings in the same way.

use std::collections::BTreeSet;

use stoker_model::step::User;

use super::keys;
use crate::ledger::{Origin, Setting, Settings, UserRecord};

/// No password matches it. Unlike `!`, it does not make sshd refuse the account's keys.
const NO_PASSWORD: &str = "*";

/// What a step wants of an account.
#[derive(Clone, Copy)]
pub enum DesiredUser<'a> {
    Declared(&'a User),
    /// The account has left the step.
    Released,
}

#[derive(Debug, PartialEq)]
pub enum UserChange {
    None,
    Create(Settings),
    /// With the settings that differ.
    Modify(Settings),
    Delete,
}

fn declared(user: &User) -> Settings {
    let text = |text: &String| Some(text.clone()).filter(|text| !text.is_empty());
    let groups =
        |groups: &Vec<String>| Vec::from_iter(BTreeSet::from_iter(groups.iter().map(String::as_str))).join(",");
    let settings = [
        (Setting::Uid, user.uid.map(|uid| uid.to_string())),
        (Setting::Group, text(&user.group)),
        (Setting::Groups, user.groups.as_ref().map(groups)),
        (Setting::Home, text(&user.home)),
        (Setting::Shell, text(&user.shell)),
        (Setting::Password, text(&user.password_hash)),
        (Setting::Keys, user.ssh_keys.as_ref().map(|keys| keys.iter().map(|key| format!("{key}\n")).collect())),
        (Setting::SecondKeys, user.ssh_keys.as_ref().map(|_| String::new())),
    ];
    settings.into_iter().filter_map(|(setting, value)| Some((setting, value?))).collect()
}

fn is_of_keys(setting: &Setting) -> bool {
    matches!(setting, Setting::Keys | Setting::SecondKeys)
}

/// An expired account cannot sign in by any means.
fn locked() -> Settings {
    let settings = [(Setting::Password, "!"), (Setting::Expiry, "1"), (Setting::Keys, ""), (Setting::SecondKeys, "")];
    settings.map(|(setting, value)| (setting, value.into())).into()
}

/// What a new account has where the step says nothing.
fn defaults(is_system: bool) -> Settings {
    let shell = if is_system { "/usr/sbin/nologin" } else { "/bin/bash" };
    let none = [Setting::Groups, Setting::Keys, Setting::SecondKeys].map(|setting| (setting, ""));
    let settings = [(Setting::Shell, shell), (Setting::Password, NO_PASSWORD)].into_iter().chain(none);
    settings.map(|(setting, value)| (setting, value.into())).collect()
}

impl DesiredUser<'_> {
    /// The settings that Stoker holds while this is desired.
    fn held(self, record: &UserRecord) -> Settings {
        match self {
            Self::Declared(user) => declared(user),
            // Keys that no step has declared may be in a home that other machines share.
            Self::Released if record.origin == Origin::Created => {
                let is_held = |setting: &Setting| !is_of_keys(setting) || record.originals.contains_key(setting);
                locked().into_iter().filter(|(setting, _)| is_held(setting)).collect()
            }
            Self::Released => Settings::new(),
        }
    }

    /// `current` has all of the account's settings, if there is one. Save `record` before making the change.
    pub fn change(self, current: Option<&Settings>, record: &mut UserRecord) -> UserChange {
        match (self, current) {
            (Self::Declared(user), None) if user.absent => {
                // Whoever adds the account from now on makes drift, which must never come back.
                if !record.is_deleted {
                    *record = UserRecord { is_deleted: true, ..UserRecord::default() };
                }
                UserChange::None
            }
            (Self::Declared(user), Some(current)) if user.absent => {
                if !record.is_deleted {
                    record.origin = if record.origin == Origin::Missing { Origin::Found } else { record.origin };
                    record.originals = current.clone().into_iter().chain(record.originals.clone()).collect();
                    record.is_deleted = true;
                }
                UserChange::Delete
            }
            (Self::Declared(user), None) => {
                record.origin = if record.origin == Origin::Missing { Origin::Created } else { record.origin };
                let held = declared(user);
                let mut defaults = defaults(user.system);
                for (setting, value) in defaults.iter().filter(|(setting, _)| held.contains_key(setting)) {
                    record.originals.entry(*setting).or_insert(value.clone());
                }
                // Its home may be there already, as on NFS.
                defaults.retain(|setting, _| !is_of_keys(setting));
                UserChange::Create(defaults.into_iter().chain(record.originals.clone()).chain(held).collect())
            }
            (Self::Released, None) if record.is_deleted && record.origin == Origin::Found => {
                UserChange::Create(record.originals.clone())
            }
            (Self::Released, None) => UserChange::None,
            (_, Some(current)) => self.modification(current, record),
        }
    }

    fn modification(self, current: &Settings, record: &mut UserRecord) -> UserChange {
        if matches!(self, Self::Declared(_)) && record.origin == Origin::Missing {
            record.origin = Origin::Found;
        }
        let held = self.held(record);
        for (setting, value) in current.iter().filter(|(setting, _)| held.contains_key(setting)) {
            record.originals.entry(*setting).or_insert(value.clone());
        }
        let mut due: Settings = record.originals.clone().into_iter().chain(held).collect();
        due.retain(|setting, value| match current.get(setting) {
            Some(now) => now != value,
            // The account cannot have this setting, which is a fault only if the step asks for it.
            None => matches!(self, Self::Declared(user) if declared(user).contains_key(setting)),
        });
        if due.is_empty() { UserChange::None } else { UserChange::Modify(due) }
    }

    /// Once the account is as desired. Gives the record that the ledger must keep, if any.
    pub fn fulfilled(self, mut record: UserRecord) -> Option<UserRecord> {
        match self {
            Self::Declared(user) if user.absent => return Some(record),
            Self::Released if record.origin != Origin::Created => return None,
            Self::Released if record.is_deleted => return None,
            _ => {}
        }
        let held = self.held(&record);
        record.originals.retain(|setting, _| held.contains_key(setting));
        Some(UserRecord { is_deleted: false, deleted_gid: None, ..record })
    }
}

impl UserChange {
    /// For a plan and for the log. It shows no password's hash.
    pub fn describe(&self, name: &str, current: Option<&Settings>) -> Option<String> {
        let (verb, settings) = match self {
            Self::None => return None,
            Self::Delete => return Some(format!("delete the user {name}, and keep its home")),
            Self::Create(settings) => ("create", settings),
            Self::Modify(settings) if settings.get(&Setting::Expiry) == locked().get(&Setting::Expiry) => {
                ("lock", settings)
            }
            Self::Modify(settings) => ("change", settings),
        };
        let mut parts = Vec::new();
        for (setting, value) in settings {
            let before = current.and_then(|current| current.get(setting)).map(String::as_str);
            let shown = |value: &str| if value.is_empty() { "none".into() } else { value.to_owned() };
            let word = match setting {
                _ if before.is_none() && (value.is_empty() || value == NO_PASSWORD) => continue,
                Setting::Keys | Setting::SecondKeys => {
                    parts.extend(keys::differences(before.unwrap_or_default(), value));
                    continue;
                }
                Setting::Password => {
                    parts.push("set its password".into());
                    continue;
                }
                Setting::Expiry => {
                    parts.push(if value.is_empty() { "let it sign in again" } else { "set its expiry" }.into());
                    continue;
                }
                Setting::Uid => "uid",
                Setting::Group => "group",
                Setting::Groups => "groups",
                Setting::Home => "home",
                Setting::Shell => "shell",
                Setting::Comment => "comment",
            };
            parts.push(match before {
                Some(before) => format!("{word} {} to {}", shown(before), shown(value)),
                None => format!("{word} {value}"),
            });
        }
        Some(format!("{verb} the user {name}: {}", parts.join("; ")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An account and its record, on a node where every change succeeds.
    #[derive(Default)]
    struct Node {
        account: Option<Settings>,
        record: Option<UserRecord>,
    }

    impl Node {
        fn with(settings: &[(Setting, &str)]) -> Self {
            let given = settings.iter().map(|(setting, value)| (*setting, value.to_string()));
            Self { account: Some(Self::blank().into_iter().chain(given).collect()), record: None }
        }

        fn blank() -> Settings {
            defaults(false).into_iter().chain([(Setting::Expiry, String::new())]).collect()
        }

        fn apply(&mut self, desired: DesiredUser) {
            let mut record = self.record.take().unwrap_or_default();
            match desired.change(self.account.as_ref(), &mut record) {
                UserChange::None => {}
                UserChange::Create(settings) => {
                    self.account = Some(Self::blank().into_iter().chain(settings).collect())
                }
                UserChange::Modify(settings) => self.account.as_mut().unwrap().extend(settings),
                UserChange::Delete => self.account = None,
            }
            self.record = desired.fulfilled(record);
            let again = desired.change(self.account.as_ref(), &mut self.record.clone().unwrap_or_default());
            assert_eq!(again, UserChange::None);
        }

        fn has(&self, setting: Setting) -> &str {
            &self.account.as_ref().unwrap()[&setting]
        }
    }

    fn admin() -> User {
        User { groups: Some(vec!["sudo".into()]), ssh_keys: Some(vec!["key".into()]), ..User::default() }
    }

    #[test]
    fn an_account_that_stoker_made_is_locked_when_it_leaves_and_comes_back_with_its_own_password() {
        let mut node = Node::default();
        node.apply(DesiredUser::Declared(&admin()));
        node.account.as_mut().unwrap().insert(Setting::Password, "chosen".into());
        node.apply(DesiredUser::Released);
        let settings = [Setting::Password, Setting::Expiry, Setting::Keys, Setting::Groups];
        assert_eq!(settings.map(|setting| node.has(setting)), ["!", "1", "", ""]);
        node.apply(DesiredUser::Declared(&admin()));
        assert_eq!(settings.map(|setting| node.has(setting)), ["chosen", "", "key\n", "sudo"]);
    }

    #[test]
    fn an_account_that_was_added_while_it_was_declared_absent_does_not_come_back() {
        let absent = User { absent: true, ..User::default() };
        let mut node = Node::default();
        node.apply(DesiredUser::Declared(&absent));
        node.account = Some(Node::blank());
        node.apply(DesiredUser::Declared(&absent));
        node.apply(DesiredUser::Released);
        assert_eq!(node.account, None);
    }

    #[test]
    fn a_setting_that_is_no_longer_declared_goes_back() {
        let mut node = Node::default();
        node.apply(DesiredUser::Declared(&admin()));
        node.apply(DesiredUser::Declared(&User::default()));
        assert_eq!([node.has(Setting::Groups), node.has(Setting::Keys)], ["", ""]);
    }

    #[test]
    fn an_account_that_was_there_gets_its_settings_back_even_after_its_deletion() {
        let mut node = Node::with(&[(Setting::Groups, "adm"), (Setting::Keys, "theirs\n"), (Setting::Uid, "7")]);
        let before = node.account.clone();
        for desired_users in [vec![admin()], vec![admin(), User { absent: true, ..User::default() }]] {
            desired_users.iter().for_each(|user| node.apply(DesiredUser::Declared(user)));
            assert_ne!(node.account, before);
            node.apply(DesiredUser::Released);
            assert_eq!((&node.account, &node.record), (&before, &None));
        }
    }
}
