//! SHA-256, written in lower-case hexadecimal.

use std::io::{self, Read, Write};

use aws_lc_rs::digest::{Context, SHA256, digest};

pub fn of(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(digest(&SHA256, bytes.as_ref()))
}

pub fn of_reader(reader: impl Read) -> io::Result<String> {
    struct Hasher(Context);
    impl Write for Hasher {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0.update(bytes);
            Ok(bytes.len())
        }
        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let mut hasher = Hasher(Context::new(&SHA256));
    io::copy(&mut io::BufReader::with_capacity(64 << 10, reader), &mut hasher)?;
    Ok(hex::encode(hasher.0.finish()))
}
