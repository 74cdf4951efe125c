//! Keeps a group with `grow` safe while its size changes.

use stoker_model::names::NodeName;
use stoker_plan::GroupRule;

use super::Members;
use crate::fleet::Fleet;
use crate::records::Membership;

/// Holds each group with `grow` to one step from the membership that its members have `agreed` on, since two quorums can
/// form across any longer one. After a step that not all have taken, it can only finish that step or take it back.
/// Tells whether any group falls short of what was `wanted`.
pub fn limit_step(
    rules: &[GroupRule],
    Members { agreed, proposed, .. }: &Members,
    wanted: &mut Membership,
    fleet: &Fleet,
) -> bool {
    let mut partial = false;
    for rule in rules {
        let (Some(grow), Some(base), Some(wanted)) = (rule.grow, agreed.get(&rule.name), wanted.get_mut(&rule.name))
        else {
            continue;
        };
        let mut leavers: Vec<_> = base.iter().filter(|(name, _)| !wanted.contains_key(*name)).collect();
        leavers.sort_by_key(|(name, index)| (fleet.is_online(name), std::cmp::Reverse(**index)));
        let mut joiners: Vec<_> = wanted.iter().filter(|(name, _)| !base.contains_key(*name)).collect();
        joiners.sort_by_key(|(_, index)| **index);

        // A step never both adds and removes. Members leave first, so that their indexes are free for the joiners.
        let mut next = base.clone();
        if leavers.is_empty() {
            next.extend(joiners.into_iter().take(grow).map(|(name, index)| (name.clone(), *index)));
        } else {
            for (leaver, _) in leavers.into_iter().take(grow) {
                next.remove(leaver);
            }
        }
        // Some members may already have a different step. That step is taken back before this one starts.
        let is_other_step_pending = proposed.get(&rule.name).is_some_and(|pending| *pending != next);
        // A member that was removed from the fleet cannot be given any list, so its leaving is a step by itself.
        let is_enrolled = |name: &NodeName| fleet.node(name).is_some();
        let has_removed_member = !base.keys().all(is_enrolled);
        if is_other_step_pending || has_removed_member {
            next = base.clone();
            next.retain(|name, _| is_enrolled(name));
        }
        partial |= next != *wanted;
        *wanted = next;
    }
    partial
}
