//! A step, rendered for one node: an ordered list of *resources*, and the checks that prove them.
//!
//! Each kind of resource has a module here, with what it claims on a node. The scheduler knows a step only by the
//! methods of [`Step`], so a new kind needs no change there.

mod account;
mod archive;
mod check;
mod claim;
mod difference;
mod file;
mod lines;
mod notify;
mod package;
mod script;
mod service;
mod sysctl;

use serde::{Deserialize, Serialize};

pub use self::account::{User, UserGroup};
pub use self::archive::Archive;
pub use self::check::{Check, HttpProbe, Probe};
pub use self::claim::{Attributes, Claim, Kind};
pub use self::difference::differences;
pub use self::file::{Blob, Block, Download, File, Form};
pub use self::lines::{EditedFile, LineRule};
pub use self::notify::{Notify, OnChange};
pub use self::package::{Package, PackageState, Repository};
pub use self::script::{KillMode, Script, Shell};
pub use self::service::Service;
pub use self::sysctl::Sysctl;

/// What a step declares. It holds no templates. The resources are listed in the order in which they apply.
#[derive(Clone, Default, Deserialize, Hash, PartialEq, Serialize)]
pub struct Step {
    pub repositories: Vec<Repository>,
    pub packages: Vec<Package>,
    pub user_groups: Vec<UserGroup>,
    pub users: Vec<User>,
    pub archives: Vec<Archive>,
    /// A folder comes before what is in it.
    pub files: Vec<File>,
    pub edited_files: Vec<EditedFile>,
    /// A script that must accept the files, or empty for none.
    pub validate: String,
    pub sysctls: Vec<Sysctl>,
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
    /// The step's own files, and then those that define its repositories and services.
    pub fn all_files(&self) -> impl Iterator<Item = &File> {
        let of_repositories = self.repositories.iter().flat_map(|repository| &repository.files);
        self.files.iter().chain(of_repositories).chain(self.services.iter().flat_map(|service| &service.files))
    }

    /// What the step owns on its node.
    pub fn claims(&self) -> Vec<Claim> {
        let mut claims: Vec<_> = self.all_files().map(File::claim).collect();
        claims.extend(self.services.iter().map(Service::claim));
        claims.extend(self.packages.iter().map(Package::claim));
        claims.extend(self.user_groups.iter().map(UserGroup::claim));
        claims.extend(self.users.iter().map(User::claim));
        claims.extend(self.archives.iter().map(Archive::claim));
        claims.extend(self.edited_files.iter().flat_map(EditedFile::claims));
        claims.extend(self.sysctls.iter().map(Sysctl::claim));
        claims
    }

    /// The forms of its files and archives, each with its path.
    pub fn forms(&self) -> impl Iterator<Item = (&str, &Form)> {
        let of_archives = self.archives.iter().map(|archive| (archive.path.as_str(), &archive.form));
        self.all_files().map(|file| (file.path.as_str(), &file.form)).chain(of_archives)
    }

    /// The `source` files that the node fetches, each with a path that it is for.
    pub fn blobs(&self) -> impl Iterator<Item = (&str, &Blob)> {
        self.forms().filter_map(|(path, form)| match form {
            Form::Blob(blob) => Some((path, blob)),
            _ => None,
        })
    }

    /// Whether it declares anything but checks.
    pub fn has_resources(&self) -> bool {
        !self.script.is_empty() || !self.claims().is_empty()
    }

    /// Whether anything must accept its files.
    pub fn validates(&self) -> bool {
        !self.validate.is_empty()
            || self.files.iter().any(|file| !file.validate.is_empty())
            || self.edited_files.iter().any(|file| !file.validate.is_empty())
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
    pub(crate) fn needed_abilities(&self) -> impl Iterator<Item = (&'static str, bool)> {
        let has_containers = self.services.iter().any(|service| !service.image.is_empty());
        let has_rich_checks = self.checks.len() > 1 || self.checks.iter().any(Check::has_settings);
        [
            ("packages", !self.packages.is_empty()),
            ("containers", has_containers),
            ("checks", has_rich_checks),
            ("repositories", !self.repositories.is_empty()),
            ("package-states", self.packages.iter().any(|package| package.state != PackageState::Present)),
            ("users", !self.users.is_empty() || !self.user_groups.is_empty()),
            ("url", self.forms().any(|(_, form)| matches!(form, Form::Download(_)))),
            ("unpack", !self.archives.is_empty()),
            ("lines", !self.edited_files.is_empty()),
            ("initial", self.files.iter().any(|file| file.initial)),
            ("on-change", self.files.iter().any(|file| file.notify.on_change.is_some())),
            ("validate", self.validates()),
            ("sysctl", !self.sysctls.is_empty()),
            ("unless", !self.script.unless.is_empty()),
            ("instances", self.services.iter().any(|service| !service.instance.is_empty())),
        ]
        .into_iter()
    }

    /// Drops the content of files, scripts and variables. What the step claims, and whether it has a script, stay.
    pub fn leave_blank(&mut self) {
        self.shell = Shell::default();
        self.checks = Vec::new();
        self.users.iter_mut().for_each(|user| user.password_hash = String::new());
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
