//! A backup before it is encrypted: a first line, each part after its length, and last the digest of the parts.

use std::io::{self, ErrorKind, Read, Write};

use anyhow::{Context, bail, ensure};
use prost::Message;
use stoker_model::digest::Hasher;
use stoker_proto::BackupPart;
use stoker_proto::backup_part::Part;

const MAGIC: &[u8] = b"Stoker backup\n";

pub struct Writer<W> {
    out: W,
    hasher: Hasher,
}

impl<W: Write> Writer<W> {
    pub fn new(mut out: W) -> io::Result<Self> {
        out.write_all(MAGIC)?;
        Ok(Self { out, hasher: Hasher::new() })
    }

    pub fn add(&mut self, part: &BackupPart) -> io::Result<()> {
        let frame = frame(part)?;
        self.hasher.update(&frame);
        self.out.write_all(&frame)
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.out.write_all(&frame(&BackupPart { part: Some(Part::Digest(self.hasher.finish())) })?)
    }
}

fn frame(part: &BackupPart) -> io::Result<Vec<u8>> {
    let length = u32::try_from(part.encoded_len()).map_err(io::Error::other)?;
    Ok([&length.to_be_bytes()[..], &part.encode_to_vec()].concat())
}

/// All but the digest, which must be there and be right.
pub fn parts(mut file: impl Read) -> anyhow::Result<impl Iterator<Item = anyhow::Result<Part>>> {
    let magic = read(&mut file, MAGIC.len() as u64)?;
    ensure!(magic == MAGIC, "it is not a file that `controller backup` wrote");
    let mut hasher = Hasher::new();
    let mut next = move || {
        let length = <[u8; 4]>::try_from(read(&mut file, 4)?).ok().context("it is cut short")?;
        let body = read(&mut file, u32::from_be_bytes(length).into())?;
        ensure!(body.len() == u32::from_be_bytes(length) as usize, "it is cut short");
        match BackupPart::decode(body.as_slice()).ok().and_then(|part| part.part).context("it is damaged")? {
            Part::Digest(digest) => {
                ensure!(digest == std::mem::replace(&mut hasher, Hasher::new()).finish(), "it is damaged");
                Ok(None)
            }
            part => {
                hasher.update(&length);
                hasher.update(&body);
                Ok(Some(part))
            }
        }
    };
    Ok(std::iter::from_fn(move || next().transpose()))
}

/// Gives fewer bytes only at the end of the file.
fn read(file: &mut impl Read, length: u64) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match file.take(length).read_to_end(&mut bytes) {
        // Decryption fails so.
        Err(error) if matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::UnexpectedEof) => {
            bail!("it is damaged or cut short")
        }
        read => Ok(read.map(|_| bytes)?),
    }
}

#[cfg(test)]
mod tests {
    use stoker_proto::backup_part::Row;

    use super::*;

    #[test]
    fn no_cut_and_no_changed_bit_goes_unnoticed() {
        let rows = ["nodes", "runs"].map(|table| Part::Row(Row { table: table.into(), cells: Vec::new() }));
        let mut whole = Vec::new();
        let mut writer = Writer::new(&mut whole).unwrap();
        rows.iter().for_each(|row| writer.add(&BackupPart { part: Some(row.clone()) }).unwrap());
        writer.finish().unwrap();
        let read = |bytes: &[u8]| parts(bytes)?.collect::<anyhow::Result<Vec<_>>>();
        assert!(read(&whole).unwrap() == rows);
        for bit in 0..whole.len() * 8 {
            let mut changed = whole.clone();
            changed[bit / 8] ^= 1 << (bit % 8);
            assert!(read(&changed).is_err() && read(&whole[..bit / 8]).is_err(), "bit {bit}");
        }
    }
}
