//! No file makes the reader of backups panic, or fill the memory.
#![no_main]

#[path = "../../../../controller/cli/src/backup/archive.rs"]
#[expect(dead_code, reason = "only the reader takes a user's bytes")]
mod archive;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let file = [b"Stoker backup\n", bytes].concat();
    drop(archive::parts(file.as_slice()).and_then(|mut parts| parts.try_for_each(|part| part.map(drop))));
});
