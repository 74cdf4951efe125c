//! Puts a file together from the chunks that a node has fetched.

use std::io::{self, Read, Seek, SeekFrom};

use bytes::Bytes;
use stoker_proto::{Chunk, Patch};

use crate::encode::SEGMENT;
use crate::frame::decompress;

pub struct Decoder<B> {
    base: Option<B>,
    /// A patch, with as much of its frame as has come.
    open: Option<(Patch, Vec<u8>)>,
}

impl<B: Read + Seek> Decoder<B> {
    pub fn new(base: Option<B>) -> Self {
        Self { base, open: None }
    }

    /// Gives the file's next bytes. There are none while a frame is incomplete.
    pub fn decode(&mut self, Chunk { data, patch }: Chunk) -> io::Result<Bytes> {
        let Some((patch, mut frame)) = self.open.take().or(patch.map(|patch| (patch, Vec::new()))) else {
            return Ok(data);
        };
        if patch.length.max(patch.frame_length).max(patch.base_length / 3) > SEGMENT as u64 {
            return Err(io::Error::other("a patch is too large"));
        }
        frame.extend_from_slice(&data);
        if (frame.len() as u64) < patch.frame_length {
            self.open = Some((patch, frame));
            return Ok(Bytes::new());
        }
        let mut of_base = vec![0; patch.base_length as usize];
        if !of_base.is_empty() {
            let base = self.base.as_mut().ok_or_else(|| io::Error::other("a patch has come, and there is no base"))?;
            base.seek(SeekFrom::Start(patch.base_start))?;
            base.read_exact(&mut of_base)?;
        }
        Ok(if frame.is_empty() { of_base } else { decompress(&of_base, &frame, patch.length as usize)? }.into())
    }
}
