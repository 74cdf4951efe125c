//! The parts of migrations that SQL cannot do, because the records are sealed. Nothing else knows an older format.
//!
//! Each part finds out by itself whether it is due, and can be cut short and repeated.

mod masking;
mod members;

use super::Store;

impl Store {
    /// On a shared database, only the holder of the lease can do it.
    pub async fn finish_migrations(&self) -> anyhow::Result<()> {
        // First, since the other rewrites stacks in their present form.
        members::move_into_rows(self).await?;
        masking::classify_runs(self).await?;
        masking::mask_stored_text(self).await
    }
}
