//! What one rendering may use.

/// The most that one rendering may do. An instruction costs one, and so do 64 bytes that are made or read.
pub const FUEL: u64 = 20_000_000;
pub const BYTES_PER_FUEL: usize = 64;

/// The most that one rendering may produce, in bytes.
pub const MAX_OUTPUT: usize = 16 << 20;
