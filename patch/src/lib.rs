//! Sends a large file as its difference from a *base*: an earlier file that the receiver has.
//!
//! | module | is for |
//! |---|---|
//! | `blocks` | finding what a file shares with a base, from the base's *signature* alone. An upload has no more than that |
//! | `encode` | the controller, which has both files, and so can also compress what differs against the base |
//! | `decode` | the node |
//!
//! Nothing here proves that the result is right. The receiver checks its SHA-256.

mod blocks;
mod decode;
mod encode;
mod frame;

pub use self::blocks::{BlockIndex, Location, Stretch, signature, stretches};
pub use self::decode::Decoder;
pub use self::encode::{Base, SEGMENT, encode};
pub use self::frame::{compress, decompress};

/// The most data in one message.
pub const CHUNK: usize = 256 << 10;

#[cfg(test)]
mod tests;
