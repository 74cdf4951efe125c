//! A message as a file: its encoding, and then the SHA-256 of that. An empty or shortened encoding would
//! otherwise be read as a message with fewer fields.

use std::io;
use std::path::Path;

use aws_lc_rs::digest::{SHA256, SHA256_OUTPUT_LEN, digest};
use prost::Message;

pub fn encode(message: &impl Message) -> Vec<u8> {
    let mut bytes = message.encode_to_vec();
    bytes.extend(digest(&SHA256, &bytes).as_ref());
    bytes
}

/// `path` is for the error.
pub fn decode<M: Message + Default>(bytes: &[u8], path: &Path) -> io::Result<M> {
    let whole =
        bytes.split_last_chunk::<SHA256_OUTPUT_LEN>().filter(|(body, sum)| digest(&SHA256, body).as_ref() == *sum);
    whole
        .and_then(|(body, _)| M::decode(body).ok())
        .ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, format!("{} is damaged", path.display())))
}
