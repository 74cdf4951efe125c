//! A step's groups of users.
//!
//! A group that Stoker has made stays when it leaves the step. Files may have its id, and a later group must not get them.

use std::collections::BTreeMap;

use async_trait::async_trait;
use stoker_model::protocol::Change;
use stoker_model::step::{Kind, Step, UserGroup};

use super::applying::Applying;
use super::declared::Declared;
use super::impact::{Comparison, Impact};
use super::interface::{Inspecting, Phase, Resource, change};
use crate::accounts::Accounts;
use crate::attempt::Failure;
use crate::files::Written;
use crate::ledger::{Ledger, LocalGroup, StepKey};

/// The changes that the step's groups need.
pub type Observed = BTreeMap<String, GroupChange>;

#[derive(Clone, Debug, PartialEq)]
pub enum GroupChange {
    Create { gid: Option<u32>, is_system: bool, members: Vec<String> },
    Renumber(u32),
    Delete,
}

impl GroupChange {
    /// `declared` is `None` for a group that has left the step. `original` is what Stoker has changed or deleted.
    fn of(declared: Option<&UserGroup>, current: Option<&LocalGroup>, original: Option<&LocalGroup>) -> Option<Self> {
        let gid = declared.and_then(|group| group.gid).or(original.map(|group| group.gid));
        match (declared, current) {
            (Some(UserGroup { absent: true, .. }), current) => current.map(|_| Self::Delete),
            (_, Some(current)) => gid.filter(|gid| *gid != current.gid).map(Self::Renumber),
            (None, None) if original.is_none() => None,
            (_, None) => Some(Self::Create {
                gid,
                is_system: declared.is_some_and(|group| group.system),
                members: original.map(|group| group.members.clone()).unwrap_or_default(),
            }),
        }
    }

    /// A group goes once no user has it as its primary group.
    fn phase(&self) -> Phase {
        if *self == Self::Delete { Phase::Run } else { Phase::Configure }
    }

    fn describe(&self, name: &str) -> String {
        match self {
            Self::Create { gid: Some(gid), .. } => format!("create the group {name}, with the gid {gid}"),
            Self::Create { .. } => format!("create the group {name}"),
            Self::Renumber(gid) => format!("give the group {name} the gid {gid}"),
            Self::Delete => format!("delete the group {name}"),
        }
    }

    fn command(&self, name: &str) -> Vec<String> {
        let mut words = Vec::new();
        match self {
            Self::Create { gid, is_system, .. } => {
                words.push("groupadd".into());
                words.extend(gid.map(|gid| format!("--gid={gid}")));
                words.extend(is_system.then(|| "--system".into()));
            }
            Self::Renumber(gid) => words.extend(["groupmod".into(), format!("--gid={gid}")]),
            Self::Delete => words.push("groupdel".into()),
        }
        words.extend(["--".into(), name.into()]);
        words
    }
}

fn left(key: &StepKey, step: &Step, ledger: &Ledger) -> Vec<String> {
    let declared = step.user_groups.iter().map(|group| &group.name);
    ledger.steps.get(key).map(|record| record.names_that_left(Kind::UserGroup, declared)).unwrap_or_default()
}

pub fn observe(key: &StepKey, step: &Step, ledger: &Ledger) -> anyhow::Result<Observed> {
    let released =
        left(key, step, ledger).into_iter().filter(|name| !ledger.is_name_shared(Kind::UserGroup, name, key));
    let declared = step.user_groups.iter().map(|group| (group.name.clone(), Some(group)));
    let groups: Vec<_> = released.map(|name| (name, None)).chain(declared).collect();
    if groups.is_empty() {
        return Ok(Observed::new());
    }
    let accounts = Accounts::read()?;
    let change = |(name, declared): (String, _)| {
        let change = GroupChange::of(declared, accounts.group(&name).as_ref(), ledger.node.original_groups.get(&name))?;
        Some((name, change))
    };
    Ok(groups.into_iter().filter_map(change).collect())
}

pub fn drift(observed: Observed) -> Vec<String> {
    observed.keys().map(|name| format!("the group {name} was changed")).collect()
}

pub struct UserGroups {
    changes: Observed,
    left: Vec<String>,
}

impl UserGroups {
    pub fn diff(Comparison { key, step, ledger, .. }: &Comparison, changes: Observed, impact: &mut Impact) -> Self {
        impact.moves_paths |= !changes.is_empty();
        Self { changes, left: left(key, step, ledger) }
    }

    fn forget_left(&self, key: &StepKey, ledger: &mut Ledger) {
        for name in &self.left {
            if !ledger.is_name_shared(Kind::UserGroup, name, key) {
                ledger.node.original_groups.remove(name);
            }
            ledger.step(key).drop_name(Kind::UserGroup, name);
        }
    }
}

#[async_trait]
impl Resource for UserGroups {
    fn is_unchanged(&self) -> bool {
        self.changes.is_empty() && self.left.is_empty()
    }

    async fn verify(&self, Inspecting { declared, .. }: &Inspecting) -> anyhow::Result<()> {
        if declared.step.user_groups.is_empty() {
            return Ok(());
        }
        let accounts = Accounts::read()?;
        declared.step.user_groups.iter().try_for_each(|group| accounts.refuse_foreign_group(&group.name))
    }

    fn record_intent(&self, Declared { key, step, .. }: &Declared, _: &Impact, ledger: &mut Ledger) {
        ledger.step(key).add_names(Kind::UserGroup, step.user_groups.iter().map(|group| &group.name));
    }

    /// The groups are read anew, since a package may just have made one.
    async fn apply(&self, phase: Phase, applying: &mut Applying) -> Result<(), Failure> {
        if phase != Phase::Configure && phase != Phase::Run {
            return Ok(());
        }
        for (name, change) in observe(applying.key, applying.step, &applying.ledger)? {
            if change.phase() == phase {
                let made = make(&name, &change, applying).await;
                made.map_err(|failure| failure.context(&format!("cannot {}", change.describe(&name))))?;
            }
        }
        self.forget_left(applying.key, &mut applying.ledger);
        Ok(())
    }

    async fn describe(&self, phase: Phase, _: &Inspecting, _: &Written) -> Vec<Change> {
        let changes = self.changes.iter().filter(|(_, change)| change.phase() == phase);
        changes.map(|(name, it)| change(it.describe(name))).collect()
    }

    fn rehearse(&self, declared: &Declared, ledger: &mut Ledger) {
        self.forget_left(&declared.key, ledger);
    }
}

async fn make(name: &str, change: &GroupChange, applying: &mut Applying<'_>) -> Result<(), Failure> {
    let accounts = Accounts::read()?;
    // What somebody has changed since the step succeeded is drift, and no original.
    if applying.impact.is_due
        && let Some(current) = accounts.group(name)
    {
        applying.ledger.node.original_groups.entry(name.into()).or_insert(current);
        applying.save()?;
    }
    applying.context.log.note(change.describe(name));
    let command = change.command(name);
    applying.run_program(&command[0].clone(), command).await?;
    if let GroupChange::Create { members, .. } = change {
        let members: Vec<_> = members.iter().filter(|member| accounts.user(member).is_some()).cloned().collect();
        if !members.is_empty() {
            applying
                .run_program("gpasswd", vec!["gpasswd".into(), "-M".into(), members.join(","), name.into()])
                .await?;
        }
    }
    Ok(())
}
