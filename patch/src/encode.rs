//! Turns one *segment* of a file into the chunks that a node fetches.

use std::io;
use std::ops::Range;

use bytes::Bytes;
use stoker_proto::{Chunk, Patch};

use crate::CHUNK;
use crate::blocks::{BlockIndex, Location, Stretch, stretches};
use crate::frame::{compress, compress_after, looks_compressible};

/// The longest segment. A node holds this much of a file in memory, and three times as much of its base.
pub const SEGMENT: usize = 8 << 20;

/// A shorter stretch of the base is left to the compression of what is around it.
const SHORTEST_COPY: u64 = 256 << 10;

/// How much of the base a frame may refer to on each side of where its content is expected, at least.
const MARGIN: u64 = 256 << 10;

pub struct Base<'a> {
    pub size: u64,
    /// Of this base alone.
    pub index: &'a BlockIndex,
    /// Where the segment would start in the base, if both files had grown evenly.
    pub expected_start: u64,
    pub read: &'a dyn Fn(Range<u64>) -> io::Result<Vec<u8>>,
}

/// A stretch of the segment that the base has, with its offset in the segment.
#[derive(Clone, Copy)]
struct Shared {
    offset: usize,
    location: Location,
}

impl Shared {
    /// Where an offset in the segment is in the base, if nothing has moved between there and this stretch.
    fn project(self, offset: usize) -> u64 {
        (self.location.start + offset as u64).saturating_sub(self.offset as u64)
    }
}

pub fn encode(segment: Bytes, base: Option<&Base>) -> io::Result<Vec<Chunk>> {
    let Some(base) = base else { return Ok(chunks(compress(&segment)?, segment, 0..0)) };
    let shared = find_shared(&segment, base.index)?;
    let mut encoded = Vec::new();
    let mut done = 0;
    for copy in shared.iter().filter(|shared| shared.location.length >= SHORTEST_COPY) {
        encoded.extend(encode_changed(&segment, done..copy.offset, &shared, base)?);
        let Location { start, length, .. } = copy.location;
        let patch = Patch { base_start: start, base_length: length, length, frame_length: 0 };
        encoded.push(Chunk { data: Bytes::new(), patch: Some(patch) });
        done = copy.offset + length as usize;
    }
    encoded.extend(encode_changed(&segment, done..segment.len(), &shared, base)?);
    Ok(encoded)
}

fn find_shared(segment: &[u8], index: &BlockIndex) -> io::Result<Vec<Shared>> {
    let mut shared = Vec::new();
    let mut offset = 0;
    stretches(segment, index, |stretch| {
        match stretch {
            Stretch::New(data) => offset += data.len(),
            Stretch::Known(location) => {
                shared.push(Shared { offset, location });
                offset += location.length as usize;
            }
        }
        io::Result::Ok(())
    })?;
    Ok(shared)
}

/// Compresses part of the segment against the part of the base that it is likely to have come from.
fn encode_changed(segment: &Bytes, part: Range<usize>, shared: &[Shared], base: &Base) -> io::Result<Vec<Chunk>> {
    let content = segment.slice(part.clone());
    let touches = |it: &&Shared| it.offset <= part.end && part.start <= it.offset + it.location.length as usize;
    let mut starts = Vec::from_iter(shared.iter().filter(touches).map(|shared| shared.project(part.start)));
    if content.is_empty() || (starts.is_empty() && !looks_compressible(&content)?) {
        return Ok(chunks(None, content, 0..0));
    }
    starts.sort();
    let start = starts.get(starts.len() / 2).copied().unwrap_or(base.expected_start + part.start as u64);
    let length = content.len() as u64;
    let margin = length.max(MARGIN);
    let end = base.size.min(start + length + margin);
    let prefix = start.saturating_sub(margin).min(end)..end;
    Ok(chunks(compress_after(&(base.read)(prefix.clone())?, &content)?, content, prefix))
}

/// Without a frame, the content goes as it is.
fn chunks(frame: Option<Vec<u8>>, content: Bytes, prefix: Range<u64>) -> Vec<Chunk> {
    let mut patch = frame.as_ref().map(|frame| Patch {
        base_start: prefix.start,
        base_length: prefix.end - prefix.start,
        length: content.len() as u64,
        frame_length: frame.len() as u64,
    });
    let data = frame.map_or(content, Bytes::from);
    data.chunks(CHUNK).map(|part| Chunk { data: data.slice_ref(part), patch: patch.take() }).collect()
}
