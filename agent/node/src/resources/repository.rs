//! A step's repositories. Their files are written with the step's others. This proves that the node can use them.

use async_trait::async_trait;
use stoker_model::protocol::Change;

use super::applying::Applying;
use super::impact::{Comparison, Impact};
use super::interface::{Inspecting, Phase, Resource, change};
use super::package::run_manager;
use crate::attempt::Failure;
use crate::files::Written;
use crate::packages::Manager;

pub struct Repositories {
    /// Their lists are fetched.
    refreshes: bool,
}

impl Repositories {
    pub fn diff(Comparison { step, record, .. }: &Comparison, impact: &Impact) -> Self {
        Self { refreshes: !step.repositories.is_empty() && (impact.changes_repositories || record.applied.is_none()) }
    }
}

#[async_trait]
impl Resource for Repositories {
    fn is_unchanged(&self) -> bool {
        true
    }

    async fn apply(&self, phase: Phase, applying: &mut Applying) -> Result<(), Failure> {
        if phase != Phase::Fetch || !self.refreshes {
            return Ok(());
        }
        for repository in &applying.step.repositories {
            applying.context.log.note(format_args!("reading the repository {}", repository.name));
            let read = run_manager(Manager::required()?.refresh_one(repository), applying.context).await;
            read.map_err(|failure| failure.context(&format!("cannot use the repository {}", repository.name)))?;
        }
        Ok(())
    }

    async fn describe(&self, phase: Phase, inspecting: &Inspecting, _: &Written) -> Vec<Change> {
        if phase != Phase::Fetch || !self.refreshes {
            return Vec::new();
        }
        let repositories = inspecting.declared.step.repositories.iter();
        repositories.map(|repository| change(format!("read the repository {}", repository.name))).collect()
    }
}
