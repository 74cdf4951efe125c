//! What has become of the steps that a step needs. Pure.

use std::collections::BTreeSet;

use stoker_model::step::Step;

use crate::ledger::{Ledger, StepKey, StepRecord};

pub struct Needs {
    pub on_node: BTreeSet<StepKey>,
    /// One has changed the node, or has left it, since this step last succeeded.
    pub have_changed: bool,
    /// One has made a change of the kind that calls for a reboot, since this step last changed the node.
    pub have_altered: bool,
}

impl Needs {
    pub fn of(key: &StepKey, step: &Step, record: &StepRecord, ledger: &Ledger) -> Self {
        let mut needs = Self { on_node: BTreeSet::new(), have_changed: false, have_altered: false };
        for need in step.needs.iter().map(|need| StepKey::new(key.stack(), need)) {
            match ledger.steps.get(&need) {
                Some(needed) => {
                    needs.have_changed |= needed.changed_at > record.succeeded_at;
                    needs.have_altered |= needed.altered_at > record.changed_at;
                    needs.on_node.insert(need);
                }
                None => needs.have_changed |= record.needs.contains(&need),
            }
        }
        needs
    }
}
