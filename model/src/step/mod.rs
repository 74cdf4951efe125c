//! A step, rendered for one node: an ordered list of *resources*, and the checks that prove them.
//!
//! Each kind of resource has a module here, with what it claims on a node. The scheduler knows a step only by the
//! methods of [`Step`], so a new kind needs no change there.

mod check;
mod claim;
mod file;
mod package;
mod script;
mod service;

use serde::{Deserialize, Serialize};

pub use self::check::{Check, HttpProbe, Probe};
pub use self::claim::{Attributes, Claim};
pub use self::file::{Blob, Block, File, Form};
pub use self::package::Package;
pub use self::script::{KillMode, Script, Shell};
pub use self::service::Service;

/// What a step declares. It holds no templates. The resources are listed in the order in which they apply.
#[derive(Clone, Default, Deserialize, Hash, PartialEq, Serialize)]
pub struct Step {
    pub packages: Vec<Package>,
    /// A folder comes before what is in it.
    pub files: Vec<File>,
    pub script: Script,
    /// In the order in which they start.
    pub services: Vec<Service>,
    /// They are tried in this order.
    pub checks: Vec<Check>,
    /// How all of the step's scripts run.
    pub shell: Shell,
    /// Steps of the same stack whose changes on this node apply this one again.
    pub needs: Vec<String>,
}

impl Step {
    /// The step's own files, and then those that define its services.
    pub fn all_files(&self) -> impl Iterator<Item = &File> {
        self.files.iter().chain(self.services.iter().flat_map(|service| &service.files))
    }

    /// What the step owns on its node.
    pub fn claims(&self) -> Vec<Claim> {
        self.all_files().map(File::claim).chain(self.services.iter().map(Service::claim)).collect()
    }

    /// The `source` files that the node fetches, each with a path that it is for.
    pub fn blobs(&self) -> impl Iterator<Item = (&str, &Blob)> {
        self.files.iter().filter_map(|file| match &file.form {
            Form::Blob(blob) => Some((file.path.as_str(), blob)),
            _ => None,
        })
    }

    /// Names that the step shows in plans and logs, apart from its claims. They are never masked.
    pub fn public_names(&self) -> impl Iterator<Item = &str> {
        self.packages.iter().map(|package| package.name.as_str())
    }

    /// How long one try at all of its checks may take after the deployment. It is zero if there are none.
    pub fn check_limit(&self) -> std::time::Duration {
        self.checks.iter().map(Check::try_limit).fold(std::time::Duration::ZERO, std::time::Duration::saturating_add)
    }

    /// Whether applying it may start or restart a unit that it does not declare, as a package does.
    pub fn may_start_other_units(&self) -> bool {
        !self.packages.is_empty()
    }

    /// Those of [`crate::job::ABILITIES`] that its resources need.
    pub(crate) fn needed_abilities(&self) -> [(&'static str, bool); 3] {
        let has_containers = self.services.iter().any(|service| !service.image.is_empty());
        let has_rich_checks = self.checks.len() > 1 || self.checks.iter().any(Check::has_settings);
        [("packages", !self.packages.is_empty()), ("containers", has_containers), ("checks", has_rich_checks)]
    }

    /// Drops the content of files, scripts and variables. What the step claims, and whether it has a script, stay.
    pub fn leave_blank(&mut self) {
        self.shell = Shell::default();
        self.checks = Vec::new();
        self.script.run.truncate(self.script.run.ceil_char_boundary(1));
        let of_services = self.services.iter_mut().flat_map(|service| &mut service.files);
        self.files.iter_mut().chain(of_services).for_each(File::leave_blank);
    }
}

/// It shows no field, since any may hold a secret.
impl std::fmt::Debug for Step {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Step").finish_non_exhaustive()
    }
}
