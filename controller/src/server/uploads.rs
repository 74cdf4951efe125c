//! Takes in `source` files, and says which of them a caller may use.

use std::collections::BTreeSet;

use stoker_proto::{Remainders, UploadPart, upload_part};
use tonic::{Status, Streaming};

use super::access::Call;
use super::{Api, internal, invalid, wall_clock};
use crate::scheduler::records::Revision;
use crate::store::Upload;

impl Api {
    /// For each file that the caller has yet to send, the offset to send it from.
    pub(super) async fn remainders(&self, _: &Call, digests: Vec<String>) -> Result<Remainders, Status> {
        let mut remainders = Remainders::default();
        for digest in digests {
            let offset = self.store.blob_remainder(&digest, wall_clock()).await.map_err(internal)?;
            remainders.offsets.extend(offset.map(|offset| (digest, offset)));
        }
        Ok(remainders)
    }

    pub(super) async fn receive_upload(&self, _: &Call, mut parts: Streaming<UploadPart>) -> Result<(), Status> {
        let mut upload = Upload::new(&self.store, wall_clock());
        while let Some(UploadPart { part }) = parts.message().await? {
            match part.ok_or_else(|| invalid("a part is empty"))? {
                upload_part::Part::Begin(begin) => upload.begin(begin.blob.unwrap_or_default(), begin.offset).await,
                upload_part::Part::Data(data) => upload.append(&data).await,
            }
            .map_err(internal)?;
        }
        upload.finish().await.map_err(internal)
    }

    /// The digests of the revision's `source` files that are stored whole, and that the caller may use.
    pub(super) async fn usable_blobs(&self, _: &Call, revision: &Revision) -> Result<BTreeSet<String>, Status> {
        let mut usable = BTreeSet::new();
        for digest in revision.blobs() {
            if self.store.has_blob(digest).await.map_err(internal)? {
                usable.insert(digest.to_owned());
            }
        }
        Ok(usable)
    }
}
