//! One zstd frame. It may refer to a *prefix*: bytes that both ends have, as if those had come just before it.

use std::io;

use zstd::zstd_safe::{self, CCtx, CParameter, DCtx, ErrorCode};

const LEVEL: i32 = 3;

/// A rebuilt program differs all over, in a few bytes at a time. Lower levels miss many of the matches in between.
const LEVEL_WITH_PREFIX: i32 = 9;

/// How many bytes of the content are tried at the fastest level, at each of so many points.
const SAMPLE: usize = 8 << 10;
const SAMPLES: usize = 8;

fn failure(code: ErrorCode) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, zstd_safe::get_error_name(code))
}

/// A twentieth is not worth the receiver's time.
fn saves_enough(before: usize, after: usize) -> bool {
    after < before - before / 20
}

/// Most releases are compressed already, and this finds that out for a small part of what compressing them would cost.
pub(crate) fn looks_compressible(content: &[u8]) -> io::Result<bool> {
    let parts = content.chunks(content.len().div_ceil(SAMPLES).max(SAMPLE));
    let sample = Vec::from_iter(parts.map(|part| &part[..SAMPLE.min(part.len())])).concat();
    Ok(saves_enough(sample.len(), zstd::bulk::compress(&sample, 1)?.len()))
}

/// Gives `None` if that would save too little.
pub fn compress(content: &[u8]) -> io::Result<Option<Vec<u8>>> {
    if looks_compressible(content)? { compress_after(&[], content) } else { Ok(None) }
}

pub(crate) fn compress_after(prefix: &[u8], content: &[u8]) -> io::Result<Option<Vec<u8>>> {
    let mut context = CCtx::create();
    let parameters = match prefix {
        [] => vec![CParameter::CompressionLevel(LEVEL)],
        _ => vec![
            CParameter::CompressionLevel(LEVEL_WITH_PREFIX),
            CParameter::WindowLog(((prefix.len() + content.len()).ilog2() + 1).max(10)),
            CParameter::EnableLongDistanceMatching(true),
        ],
    };
    for parameter in parameters {
        context.set_parameter(parameter).map_err(failure)?;
    }
    context.ref_prefix(prefix).map_err(failure)?;
    let mut frame = Vec::with_capacity(zstd_safe::compress_bound(content.len()));
    context.compress2(&mut frame, content).map_err(failure)?;
    frame.shrink_to_fit();
    Ok(saves_enough(content.len(), frame.len()).then_some(frame))
}

/// It fails if the content is longer than `limit`.
pub fn decompress(prefix: &[u8], frame: &[u8], limit: usize) -> io::Result<Vec<u8>> {
    let mut context = DCtx::create();
    context.ref_prefix(prefix).map_err(failure)?;
    let mut content = Vec::with_capacity(limit);
    context.decompress(&mut content, frame).map_err(failure)?;
    Ok(content)
}
