//! Takes in `source` files, and says which of them a caller may use.

use std::collections::{BTreeMap, BTreeSet};

use stoker_engine::team::Role;
use stoker_model::names::StackName;
use stoker_model::step::Blob;
use stoker_model::wall_clock;
use stoker_proto::{Remainders, Signature, SignaturesRequest, UploadPart, upload_part};
use stoker_scheduler::records::{NO_REVISION, Revision};
use stoker_scheduler::{AccessScope, Scheduler};
use stoker_store::{BlobUser, Store, Upload};
use tonic::{Status, Streaming};

use super::access::Call;
use super::blob_reader;
use super::engine::Engine;
use super::patches::Patches;
use super::status::{internal, invalid};
use super::streaming::{self, Stream};

/// The bases of an upload have at most so many times its bytes.
const BASES_FOR_EACH_BYTE: u64 = 4;

const BLOCKS_IN_A_MESSAGE: usize = 50_000;

#[derive(Clone)]
pub struct Blobs {
    pub engine: Engine,
    pub store: Store,
    pub patches: Patches,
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

    /// A stack that is new, or outside the caller's access scope, has none.
    pub async fn signatures(&self, call: &Call, request: SignaturesRequest) -> Result<Stream<Signature>, Status> {
        let bases = self.bases(call, request).await?;
        let patches = self.patches.clone();
        Ok(streaming::stream(async move |out| {
            for base in bases {
                for blocks in patches.signature(&base).await?.blocks.chunks(BLOCKS_IN_A_MESSAGE) {
                    out.send(Signature { digest: base.digest.clone(), blocks: blocks.into() }).await?;
                }
            }
            Ok(())
        }))
    }

    /// The large blobs that are about to leave the stack. Their paths do not count, since a release's often holds its version.
    async fn bases(&self, call: &Call, request: SignaturesRequest) -> Result<Vec<Blob>, Status> {
        let latest = self
            .engine
            .look_at_stack(call.access(), request.stack, |stack| (stack.record.name.clone(), stack.latest_revision()));
        let Some((stack, number)) = latest.await.ok().filter(|(_, number)| *number != NO_REVISION) else {
            return Ok(Vec::new());
        };
        let revision = self.store.revision(&stack, number).await.map_err(internal)?;
        let staying = BTreeSet::from_iter(&request.staying);
        let leaving = revision.bundle.blobs().filter(|blob| !blob.is_small() && !staying.contains(&blob.digest));
        let leaving: BTreeMap<_, _> = leaving.map(|blob| (blob.digest.as_str(), blob)).collect();
        let digests = Vec::from_iter(leaving.keys().copied());
        let usable = self.store.usable_blobs(&self.blob_user(call).await?, &digests).await.map_err(internal)?;

        let mut room = request.missing_bytes.saturating_mul(BASES_FOR_EACH_BYTE);
        let mut bases = Vec::from_iter(leaving.into_values().filter(|blob| usable.contains(&blob.digest)).cloned());
        bases.sort_by_key(|blob| std::cmp::Reverse(blob.size));
        bases.retain(|blob| room.checked_sub(blob.size).map(|left| room = left).is_some());
        Ok(bases)
    }

    pub async fn receive(&self, call: &Call, mut parts: Streaming<UploadPart>) -> Result<(), Status> {
        let user = self.blob_user(call).await?;
        let mut upload = Upload::by(user.clone(), &self.store, wall_clock());
        let mut bases = BTreeSet::new();
        while let Some(UploadPart { part }) = parts.message().await? {
            match part.ok_or_else(|| invalid("a part is empty"))? {
                upload_part::Part::Begin(begin) => {
                    upload.begin(begin.blob.unwrap_or_default().into(), begin.offset).await.map_err(internal)?
                }
                upload_part::Part::Data(data) => upload.append(&data).await.map_err(internal)?,
                upload_part::Part::Compressed(frame) => {
                    let data = stoker_patch::decompress(&[], &frame, stoker_patch::CHUNK).map_err(invalid)?;
                    upload.append(&data).await.map_err(internal)?
                }
                upload_part::Part::Copy(copy) => {
                    if !bases.contains(&copy.digest) {
                        bases.extend(self.store.usable_blobs(&user, &[&copy.digest]).await.map_err(internal)?);
                    }
                    if !bases.contains(&copy.digest) {
                        return Err(no_base());
                    }
                    self.copy(copy, &mut upload).await?
                }
            }
        }
        upload.finish().await.map_err(internal)
    }

    async fn copy(&self, copy: upload_part::Copy, upload: &mut Upload<'_>) -> Result<(), Status> {
        let mut copied = 0;
        while copied < copy.length {
            let mut data =
                blob_reader::stored_chunk(&self.store, &copy.digest, copy.start.saturating_add(copied)).await?;
            data.truncate((copy.length - copied).try_into().unwrap_or(usize::MAX));
            if data.is_empty() {
                return Err(no_base());
            }
            upload.append(&data).await.map_err(internal)?;
            copied += data.len() as u64;
        }
        Ok(())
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

/// It is the same whether or not somebody else has such a blob. The caller then sends all of its own.
fn no_base() -> Status {
    Status::data_loss("the controller lacks the earlier file that the upload refers to")
}

/// A stack that is in the access scope now may keep revisions from a time when it was not.
fn revisions_in(access: &AccessScope, scheduler: &Scheduler) -> BTreeMap<StackName, Vec<u32>> {
    let mut revisions = BTreeMap::new();
    for stack in scheduler.stacks().filter(|stack| access.covers(&stack.record.scope)) {
        let in_scope = stack.record.revisions.iter().filter(|(_, revision)| access.covers(&revision.scope));
        revisions.insert(stack.record.name.clone(), in_scope.map(|(number, _)| *number).collect());
    }
    revisions
}
