//! Cuts a file into *blocks* at points that its content picks. So an insertion changes only the blocks around it.

use std::collections::HashMap;
use std::io::{self, Read};

use fastcdc::v2020::StreamCDC;
use stoker_proto::BlockHash;
use xxhash_rust::xxh3::xxh3_64;

use crate::CHUNK;

/// The two ends of an upload must agree on these and on the hash, or they find nothing in common.
const SHORTEST: usize = 4 << 10;
const AVERAGE: usize = 16 << 10;
const LONGEST: usize = 64 << 10;

/// The most that one [`Stretch::Known`] covers.
const LONGEST_KNOWN: u64 = 8 << 20;

fn blocks(content: impl Read) -> impl Iterator<Item = io::Result<Vec<u8>>> {
    StreamCDC::new(content, SHORTEST, AVERAGE, LONGEST).map(|block| Ok(block?.data))
}

fn describe(block: &[u8]) -> BlockHash {
    BlockHash { hash: xxh3_64(block), length: block.len() as u32 }
}

pub fn signature(content: impl Read) -> io::Result<Vec<BlockHash>> {
    blocks(content).map(|block| Ok(describe(&block?))).collect()
}

/// Some bytes of one of an index's bases.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Location {
    /// The bases are numbered from 0, as they were added.
    pub base: usize,
    pub start: u64,
    pub length: u64,
}

impl Location {
    fn end(self) -> u64 {
        self.start + self.length
    }
}

/// Finds blocks in some bases.
#[derive(Default)]
pub struct BlockIndex {
    /// Each base's blocks, by where they start.
    bases: Vec<HashMap<u64, BlockHash>>,
    first_of: HashMap<BlockHash, Location>,
}

impl BlockIndex {
    pub fn add(&mut self, signature: &[BlockHash]) {
        let mut by_start = HashMap::new();
        let mut start = 0;
        for block in signature {
            let location = Location { base: self.bases.len(), start, length: block.length.into() };
            self.first_of.entry(*block).or_insert(location);
            by_start.insert(start, *block);
            start = location.end();
        }
        self.bases.push(by_start);
    }

    /// Of several equal blocks, it prefers the one that goes on `after` the last.
    fn find(&self, block: &[u8], after: Option<Location>) -> Option<Location> {
        let block = describe(block);
        match after {
            Some(last) if self.bases[last.base].get(&last.end()) == Some(&block) => {
                Some(Location { start: last.end(), length: block.length.into(), ..last })
            }
            _ => self.first_of.get(&block).copied(),
        }
    }
}

/// The next bytes of a file.
#[derive(Debug, PartialEq)]
pub enum Stretch {
    Known(Location),
    /// At most [`CHUNK`] bytes.
    New(Vec<u8>),
}

impl Stretch {
    /// Gives `next` back unless it can be part of this one.
    fn extend(&mut self, next: Self) -> Option<Self> {
        match (self, next) {
            (Self::Known(own), Self::Known(next))
                if own.base == next.base && own.end() == next.start && own.length + next.length <= LONGEST_KNOWN =>
            {
                own.length += next.length
            }
            (Self::New(own), Self::New(next)) if own.len() + next.len() <= CHUNK => own.extend(next),
            (_, next) => return Some(next),
        }
        None
    }
}

/// Gives `take` all of the content, in order.
pub fn stretches<E: From<io::Error>>(
    mut content: impl Read,
    index: &BlockIndex,
    mut take: impl FnMut(Stretch) -> Result<(), E>,
) -> Result<(), E> {
    // With nothing to find, cutting blocks would only take time.
    while index.first_of.is_empty() {
        let mut data = Vec::with_capacity(CHUNK);
        if content.by_ref().take(CHUNK as u64).read_to_end(&mut data)? == 0 {
            return Ok(());
        }
        take(Stretch::New(data))?;
    }
    let mut open = None::<Stretch>;
    let mut last_found = None;
    for block in blocks(content) {
        let block = block?;
        last_found = index.find(&block, last_found);
        let stretch = last_found.map_or(Stretch::New(block), Stretch::Known);
        let unjoined = match &mut open {
            Some(open) => open.extend(stretch),
            None => Some(stretch),
        };
        if let Some(ended) = unjoined.and_then(|next| open.replace(next)) {
            take(ended)?;
        }
    }
    open.map_or(Ok(()), take)
}
