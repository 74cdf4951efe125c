//! SHA-256, written in lower-case hexadecimal.

use aws_lc_rs::digest::{Context, SHA256};

pub struct Hasher(Context);

impl Default for Hasher {
    fn default() -> Self {
        Self::new()
    }
}

impl Hasher {
    pub fn new() -> Self {
        Self(Context::new(&SHA256))
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub fn finish(self) -> String {
        hex::encode(self.0.finish())
    }
}

impl std::io::Write for Hasher {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

pub fn of(bytes: impl AsRef<[u8]>) -> String {
    let mut hasher = Hasher::new();
    hasher.update(bytes.as_ref());
    hasher.finish()
}

pub fn of_reader(reader: impl std::io::Read) -> std::io::Result<String> {
    let mut hasher = Hasher::new();
    std::io::copy(&mut std::io::BufReader::with_capacity(64 << 10, reader), &mut hasher)?;
    Ok(hasher.finish())
}

/// It is the same for equal values within one build of the program. Another release may give another.
pub fn of_value(value: &impl std::hash::Hash) -> String {
    struct Bytes(Hasher);
    impl std::hash::Hasher for Bytes {
        fn write(&mut self, bytes: &[u8]) {
            self.0.update(bytes);
        }

        /// `Hash` only writes. The digest is taken from the inner hasher.
        fn finish(&self) -> u64 {
            0
        }
    }
    let mut bytes = Bytes(Hasher::new());
    value.hash(&mut bytes);
    bytes.0.finish()
}
