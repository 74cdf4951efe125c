//! Large blobs in the form in which nodes fetch them. Each segment is read and encoded once, however many nodes fetch it.

use std::io::{self};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, Stream, StreamExt, TryStreamExt};
use moka::future::Cache;
use stoker_model::step::Blob;
use stoker_patch::{Base, BlockIndex, SEGMENT};
use stoker_proto::{BlockHash, Chunk};
use stoker_store::Store;
use tokio::sync::Semaphore;
use tonic::Status;

use super::blob_reader::{BlobReader, read_range};
use super::status::internal;

/// How many bytes are kept. A patch is costly to make, and each batch of a rollout asks for it. A segment without a base
/// is kept only for the nodes that fetch it side by side.
const KEPT_OF_PATCHES: u64 = 256 << 20;
const KEPT_OF_OTHER_SEGMENTS: u64 = 32 << 20;
const KEPT_OF_SIGNATURES: u64 = 64 << 20;

/// After their last use.
const KEPT_FOR: Duration = Duration::from_secs(10 * 60);

/// Without a base, a longer segment would compress little better. Each node's stream holds two.
const SEGMENT_WITHOUT_BASE: usize = 1 << 20;

/// How many blobs are being read and encoded at once. Each takes a core, and up to 80 MiB.
const WORKERS: usize = 4;

#[derive(Clone)]
pub struct Patches {
    store: Store,
    workers: Arc<Semaphore>,
    /// By digest.
    signatures: Cache<String, Arc<Signature>>,
    patches: Cache<Segment, Arc<Vec<Chunk>>>,
    other_segments: Cache<Segment, Arc<Vec<Chunk>>>,
}

pub struct Signature {
    pub blocks: Vec<BlockHash>,
    index: BlockIndex,
}

#[derive(Clone, Eq, Hash, PartialEq)]
struct Segment {
    blob: Blob,
    base: Option<Blob>,
    range: Range<u64>,
}

impl Patches {
    pub fn new(store: Store) -> Self {
        const BOOKKEEPING: usize = 128;
        let size_of_segment = |chunks: &Vec<Chunk>| chunks.iter().map(|chunk| BOOKKEEPING + chunk.data.len()).sum();
        Self {
            store,
            workers: Arc::new(Semaphore::new(WORKERS)),
            signatures: cache(KEPT_OF_SIGNATURES, |signature: &Signature| signature.blocks.len() * BOOKKEEPING),
            patches: cache(KEPT_OF_PATCHES, size_of_segment),
            other_segments: cache(KEPT_OF_OTHER_SEGMENTS, size_of_segment),
        }
    }

    pub async fn forget_unused(&self) {
        self.signatures.run_pending_tasks().await;
        self.patches.run_pending_tasks().await;
        self.other_segments.run_pending_tasks().await;
    }

    pub async fn signature(&self, blob: &Blob) -> Result<Arc<Signature>, Status> {
        let content = BlobReader::new(&self.store, &blob.digest, 0);
        let make = self.work(move || {
            let blocks = stoker_patch::signature(content)?;
            let mut index = BlockIndex::default();
            index.add(&blocks);
            Ok(Signature { blocks, index })
        });
        self.signatures.try_get_with_by_ref(&blob.digest, make).await.map_err(Arc::unwrap_or_clone)
    }

    /// The blob from `offset` on.
    pub fn chunks(self, blob: Blob, base: Option<Blob>, offset: u64) -> impl Stream<Item = Result<Chunk, Status>> {
        let length = if base.is_some() { SEGMENT } else { SEGMENT_WITHOUT_BASE } as u64;
        let size = blob.size;
        let ranges = (offset / length..size.div_ceil(length))
            .map(move |number| offset.max(number * length)..size.min((number + 1) * length));
        let segment = move |range| self.clone().segment(Segment { blob: blob.clone(), base: base.clone(), range });
        let segments = stream::iter(ranges).map(segment).buffered(2);
        segments.map_ok(|chunks| stream::iter(Vec::clone(&chunks)).map(Ok)).try_flatten()
    }

    async fn segment(self, segment: Segment) -> Result<Arc<Vec<Chunk>>, Status> {
        // In a task of its own, so that a node which reads slowly does not hold up the others that wait for it.
        let get = async move {
            let cache = if segment.base.is_some() { &self.patches } else { &self.other_segments };
            let chunks = cache.try_get_with_by_ref(&segment, self.encode(segment.clone())).await;
            // By itself, the cache evicts only after dozens of new entries.
            cache.run_pending_tasks().await;
            chunks
        };
        tokio::spawn(get).await.map_err(internal)?.map_err(Arc::unwrap_or_clone)
    }

    async fn encode(&self, Segment { blob, base, range }: Segment) -> Result<Arc<Vec<Chunk>>, Status> {
        let signature = match &base {
            Some(base) => Some(self.signature(base).await?),
            None => None,
        };
        let store = self.store.clone();
        self.work(move || {
            let content = read_range(&store, &blob, range.clone())?.into();
            let Some((base, signature)) = base.zip(signature) else { return stoker_patch::encode(content, None) };
            let expected_start = (u128::from(range.start) * u128::from(base.size) / u128::from(blob.size)) as u64;
            let read = |range| read_range(&store, &base, range);
            stoker_patch::encode(
                content,
                Some(&Base { size: base.size, index: &signature.index, expected_start, read: &read }),
            )
        })
        .await
    }

    async fn work<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> Result<Arc<T>, Status> {
        let _turn = self.workers.acquire().await;
        let done = tokio::task::spawn_blocking(work).await.map_err(internal)?;
        done.map(Arc::new).map_err(|error| error.downcast().unwrap_or_else(internal))
    }
}

fn cache<K, V>(capacity: u64, size_of: fn(&V) -> usize) -> Cache<K, Arc<V>>
where
    K: Eq + std::hash::Hash + Send + Sync + 'static,
    V: Send + Sync + 'static,
{
    let weigh = move |_: &K, value: &Arc<V>| size_of(value).try_into().unwrap_or(u32::MAX);
    // The default policy would keep the segments that most nodes have fetched already, and admit no new one.
    let policy = moka::policy::EvictionPolicy::lru();
    Cache::builder().eviction_policy(policy).max_capacity(capacity).weigher(weigh).time_to_idle(KEPT_FOR).build()
}
