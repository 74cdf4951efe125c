//! Takes in `source` files, and says which of them a caller may use.

use std::collections::{BTreeMap, BTreeSet};

use stoker_engine::team::Role;
use stoker_model::names::StackName;
use stoker_model::wall_clock;
use stoker_proto::{Remainders, UploadPart, upload_part};
use stoker_scheduler::records::Revision;
use stoker_scheduler::{AccessScope, Scheduler};
use stoker_store::{BlobUser, Store, Upload};
use tonic::{Status, Streaming};

use super::access::Call;
use super::engine::Engine;
use super::status::{internal, invalid};

#[derive(Clone)]
pub struct Blobs {
    pub engine: Engine,
    pub store: Store,
}

impl Blobs {
    /// For each file that the caller has yet to send, the offset to send it from.
    pub async fn remainders(&self, call: &Call, digests: Vec<String>) -> Result<Remainders, Status> {
        // A planner's plan reads no file.
        if call.operator.role < Role::Deployer {
            return Ok(Remainders::default());
        }
        let user = self.blob_user(call).await?;
        let digests: Vec<_> = digests.iter().map(String::as_str).collect();
        let offsets = self.store.blob_remainders(&user, &digests, wall_clock()).await.map_err(internal)?;
        Ok(Remainders { offsets: offsets.into_iter().collect() })
    }

    pub async fn receive(&self, call: &Call, mut parts: Streaming<UploadPart>) -> Result<(), Status> {
        let mut upload = Upload::by(self.blob_user(call).await?, &self.store, wall_clock());
        while let Some(UploadPart { part }) = parts.message().await? {
            match part.ok_or_else(|| invalid("a part is empty"))? {
                upload_part::Part::Begin(begin) => {
                    upload.begin(begin.blob.unwrap_or_default().into(), begin.offset).await
                }
                upload_part::Part::Data(data) => upload.append(&data).await,
            }
            .map_err(internal)?;
        }
        upload.finish().await.map_err(internal)
    }

    /// The digests of the revision's `source` files that are stored whole, and that the caller may use.
    pub async fn usable(&self, call: &Call, revision: &Revision) -> Result<BTreeSet<String>, Status> {
        let user = self.blob_user(call).await?;
        let digests = Vec::from_iter(revision.blobs());
        self.store.usable_blobs(&user, &digests).await.map_err(internal)
    }

    async fn blob_user(&self, call: &Call) -> Result<BlobUser, Status> {
        let access = call.access();
        if access.is_whole() {
            return Ok(BlobUser::Unconfined);
        }
        let revisions = self.engine.look(move |scheduler| revisions_in(&access, scheduler)).await?;
        Ok(BlobUser::Confined { operator: format!("{} {}", call.operator.name, call.operator.id), revisions })
    }
}

/// A stack that is in reach now may keep revisions from a time when it was not.
fn revisions_in(access: &AccessScope, scheduler: &Scheduler) -> BTreeMap<StackName, Vec<u32>> {
    let mut revisions = BTreeMap::new();
    for stack in scheduler.stacks().filter(|stack| access.covers(&stack.record.scope)) {
        let in_reach = stack.record.revisions.iter().filter(|(_, revision)| access.covers(&revision.scope));
        revisions.insert(stack.record.name.clone(), in_reach.map(|(number, _)| *number).collect());
    }
    revisions
}
