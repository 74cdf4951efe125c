//! What the kinds of resource tell each other while they are compared with the node. Pure.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use stoker_model::step::{Notify, Step};

use crate::files;
use crate::ledger::{Input, InputKey, Ledger, OwnedPath, StepKey, StepRecord, Version};

/// What each kind's `diff` reads, beside its own observations.
pub struct Comparison<'a> {
    pub key: &'a StepKey,
    pub step: &'a Step,
    pub ledger: &'a Ledger,
    /// An empty one if the step has never been applied here.
    pub record: &'a StepRecord,
    /// The step has not succeeded here as it is now declared.
    pub is_redeclared: bool,
    /// An operator has asked for it to apply although it has not changed.
    pub is_rerun: bool,
    /// The step is as it was earlier, and is applied to take a later change back.
    pub goes_back: bool,
    /// The steps that it needs, and that are on this node.
    pub needs: &'a BTreeSet<StepKey>,
}

/// What applying the step would do, as far as that concerns another kind or the controller. Each kind's `diff` reads
/// what earlier kinds have put here, and adds its own part.
#[derive(Default)]
pub struct Impact {
    /// The step is redeclared, or a step that it needs has changed the node since it last succeeded.
    pub is_due: bool,
    /// The step's inputs, as they will be once it has applied.
    pub inputs: BTreeMap<InputKey, Input>,
    /// Something that the script may read is not as declared, so the script runs again.
    pub repeats_script: bool,
    /// This step, or one that it needs, makes a change that outlasts a boot. Starting a service is no such change. Nor
    /// is a file that every boot loses, or each reboot would call for another.
    pub warrants_reboot: bool,

    /// A package may change any file, and may restart any unit.
    pub installs: bool,
    /// A file that defines a repository is written.
    pub changes_repositories: bool,
    /// A folder is unpacked anew, or an account gets a home or another id.
    pub moves_paths: bool,
    pub writes_files: bool,
    /// The paths that have left the step.
    pub released: Vec<OwnedPath>,
    pub runs_script: bool,
    /// The running units that would be restarted, reloaded or stopped.
    pub disrupted_units: Vec<String>,
    /// A process would be stopped, so `drain` runs first.
    pub halts_a_service: bool,
    /// systemd has restarted one of the services after a crash. Only a probe can tell whether that is over.
    pub has_crashed_service: bool,
    /// The files of units that systemd has never loaded. Writing them needs no reload, which is the costliest thing in
    /// most steps.
    pub unread_unit_files: BTreeSet<PathBuf>,
}

/// What applying does to an input on the node, from the least to the most.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub enum Effect {
    Untouched,
    Changed,
    /// It is changed, and may have been right before. If its declaration is the same, this is a repair.
    MayBeRepair,
}

impl Effect {
    /// `was_held` says that the step has had it before.
    pub fn of(matches: bool, was_held: bool) -> Self {
        match (matches, was_held) {
            (true, _) => Self::Untouched,
            (false, true) => Self::MayBeRepair,
            (false, false) => Self::Changed,
        }
    }
}

impl Impact {
    /// `digest` is that of the input's declaration.
    pub fn add_input(&mut self, comparison: &Comparison, key: InputKey, digest: String, effect: Effect) {
        let Comparison { record, ledger, .. } = comparison;
        let during_attempt = ledger.node.clock + 1;
        let input = match (record.inputs.get(&key), effect) {
            // It may be declared in other words, and is the same on the node.
            (Some(previous), Effect::Untouched) => previous.clone(),
            (None, Effect::Untouched) => {
                Input { version: Version { digest, repairs: 0 }, since: 0, notify: Notify::default() }
            }
            (None, _) => {
                Input { version: Version { digest, repairs: 0 }, since: during_attempt, notify: Notify::default() }
            }
            (Some(previous), _) => {
                // Somebody else has changed it since the step succeeded, and a service may have loaded that change.
                let is_repair =
                    effect == Effect::MayBeRepair && previous.version.digest == digest && record.applied.is_some();
                let repairs = previous.version.repairs + u32::from(is_repair);
                Input { version: Version { digest, repairs }, since: during_attempt, notify: Notify::default() }
            }
        };
        self.inputs.insert(key, input);
    }

    /// As [`Self::add_input`], for a file that says what its change does to services.
    pub fn add_file_input(
        &mut self,
        comparison: &Comparison,
        key: InputKey,
        digest: String,
        effect: Effect,
        notify: &Notify,
    ) {
        self.add_input(comparison, key.clone(), digest, effect);
        self.inputs.entry(key).and_modify(|input| input.notify = notify.clone());
    }

    /// A file, or a part of one, is not as declared.
    pub fn add_written(&mut self, path: &Path) {
        self.repeats_script = true;
        self.warrants_reboot |= files::outlasts_a_boot(path);
    }

    /// Whether the step's paths may change between their observation and their turn.
    pub fn may_change_paths(&self) -> bool {
        self.installs || self.moves_paths
    }

    /// Whether systemd must reload its unit files after a change at the path.
    pub fn calls_for_reload(&self, path: &Path) -> bool {
        files::is_unit_path(path) && !self.unread_unit_files.contains(path)
    }

    /// Whether the step may put units or files on the node that it does not declare.
    pub fn may_change_anything(&self) -> bool {
        self.installs || self.runs_script
    }
}
