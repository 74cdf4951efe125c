//! The units that do a unit's work for it: a socket's service, a timer's job, a target's members.
//!
//! A socket, a timer, a target or an umbrella service such as Debian's `postgresql.service` has no process. systemd
//! calls it active whatever has become of its companions.

use std::collections::BTreeSet;

use super::{Activity, Enablement, Properties, Systemd, UnitStatus};

#[derive(Clone, Debug, PartialEq)]
pub struct Companion {
    pub role: Role,
    pub status: UnitStatus,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// The service that a socket starts, and hands itself to.
    Server,
    /// What a socket with `Accept=yes` has started for one connection.
    Connection,
    /// What a timer, a path or an automount starts when its time comes.
    Triggered,
    /// A unit that a target wants, or that is `PartOf` a target or an umbrella service.
    Member {
        /// It is both, and is no one-shot, so it is meant to be up whenever the whole is.
        must_run: bool,
    },
}

impl Companion {
    pub fn is_member(&self) -> bool {
        matches!(self.role, Role::Member { .. })
    }

    /// Whether it runs only because a socket has started it.
    pub fn is_socket_activated(&self) -> bool {
        matches!(self.role, Role::Server | Role::Connection) && self.status.enablement != Enablement::Enabled
    }

    /// What is wrong with it. A job whose last run failed is no fault of its timer.
    pub fn fault(&self) -> Option<String> {
        let UnitStatus { name, program, .. } = &self.status;
        match self.role {
            Role::Server | Role::Triggered if !self.status.loaded => {
                Some(format!("it starts {name}, which is missing, masked or invalid"))
            }
            Role::Server | Role::Triggered if self.status.lacks_program => {
                Some(format!("it starts {name}, whose program {program} is missing or cannot be executed"))
            }
            Role::Member { .. } if self.status.failing => Some(format!("its member {name} has failed")),
            Role::Member { must_run: true } if self.status.activity == Activity::Down => {
                Some(format!("its member {name} is down"))
            }
            _ => None,
        }
    }
}

impl Systemd {
    pub(super) async fn companions(&self, all: &Properties) -> zbus::Result<Vec<Companion>> {
        let role = match kind(all) {
            "socket" if all.flag("Accept") => Role::Connection,
            "socket" => Role::Server,
            "timer" | "path" | "automount" => Role::Triggered,
            _ => return self.members(all).await,
        };
        let mut companions = Vec::new();
        for name in all.names("Triggers") {
            companions.push(Companion { role, status: self.status_alone(&self.properties(&name, "").await?).await? });
        }
        Ok(companions)
    }

    /// With the members of those members that are part of it, as Ceph's targets are nested.
    async fn members(&self, whole: &Properties) -> zbus::Result<Vec<Companion>> {
        let mut members = Vec::new();
        let mut seen = BTreeSet::from([whole.text("Id").to_owned()]);
        let mut next = candidates(whole);
        while let Some(Candidate { name, is_part, is_wanted }) = next.pop() {
            if !seen.insert(name.clone()) {
                continue;
            }
            let member = self.properties(&name, "").await?;
            // One that a socket or a timer starts comes and goes.
            if member.text("LoadState") != "loaded" || !member.names("TriggeredBy").is_empty() {
                continue;
            }
            if is_part {
                next.extend(candidates(&member));
            }
            let was_skipped =
                !member.flag("ConditionResult") && member.get("ConditionTimestampMonotonic") != Some(0_u64);
            let must_run = is_part && is_wanted && member.text("Type") != "oneshot" && !was_skipped;
            members.push(Companion { role: Role::Member { must_run }, status: self.status_alone(&member).await? });
        }
        members.sort_by(|a, b| a.status.name.cmp(&b.status.name));
        Ok(members)
    }
}

struct Candidate {
    name: String,
    is_part: bool,
    is_wanted: bool,
}

/// A service wants much that is none of its own, such as the network. So only its parts count.
fn candidates(whole: &Properties) -> Vec<Candidate> {
    let is_target = kind(whole) == "target";
    if !is_target && whole.text("Type") != "oneshot" {
        return Vec::new();
    }
    let parts = whole.names("ConsistsOf");
    let wanted = [whole.names("Wants"), whole.names("Requires")].concat();
    let names = if is_target { [parts.as_slice(), &wanted].concat() } else { parts.clone() };
    let candidate = |name| Candidate { is_part: parts.contains(&name), is_wanted: wanted.contains(&name), name };
    names.into_iter().map(candidate).collect()
}

fn kind(unit: &Properties) -> &str {
    unit.text("Id").rsplit('.').next().unwrap_or_default()
}
