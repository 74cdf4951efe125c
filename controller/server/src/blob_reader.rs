//! Reads stored blobs, and drops one that turns out to be damaged.

use std::io::{self, Read};
use std::ops::Range;

use stoker_model::step::Blob;
use stoker_store::{Store, StoreError};
use tokio::runtime::Handle;
use tonic::Status;

use super::status::internal;

/// The blob's next bytes.
pub async fn stored_chunk(store: &Store, digest: &str, offset: u64) -> Result<Vec<u8>, Status> {
    drop_if_damaged(store, digest, store.blob_chunk(digest, offset).await).await
}

/// So that the next deploy sends the blob again.
pub async fn drop_if_damaged<T>(store: &Store, digest: &str, read: anyhow::Result<T>) -> Result<T, Status> {
    if read.as_ref().is_err_and(|error| StoreError::of(error) == Some(StoreError::Damaged)) {
        store.drop_blob(digest).await.map_err(internal)?;
    }
    read.map_err(internal)
}

pub fn read_range(store: &Store, blob: &Blob, range: Range<u64>) -> io::Result<Vec<u8>> {
    let mut content = vec![0; range.end.saturating_sub(range.start) as usize];
    match BlobReader::new(store, &blob.digest, range.start).read_exact(&mut content) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
            Err(io::Error::other(Status::data_loss("the controller no longer has all of the file; deploy again")))
        }
        read => read.map(|()| content),
    }
}

/// For a thread that may block. Its errors hold a [`Status`].
pub struct BlobReader {
    store: Store,
    digest: String,
    /// That of the first byte after `chunk`.
    offset: u64,
    chunk: io::Cursor<Vec<u8>>,
}

impl BlobReader {
    pub fn new(store: &Store, digest: &str, offset: u64) -> Self {
        Self { store: store.clone(), digest: digest.into(), offset, chunk: io::Cursor::default() }
    }
}

impl Read for BlobReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.chunk.position() == self.chunk.get_ref().len() as u64 {
            let next = Handle::current().block_on(stored_chunk(&self.store, &self.digest, self.offset));
            self.chunk = io::Cursor::new(next.map_err(io::Error::other)?);
            self.offset += self.chunk.get_ref().len() as u64;
        }
        self.chunk.read(buffer)
    }
}
