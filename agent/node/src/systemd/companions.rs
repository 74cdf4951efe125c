//! The units that do a unit's work for it: a socket's service, a timer's job, a target's members.
//!
//! A socket, a timer, a target or an umbrella service such as Debian's `postgresql.service` has no process. systemd
//! calls it active whatever has become of its companions.

use std::collections::BTreeSet;

use super::{Companion, Properties, Role, Systemd};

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
