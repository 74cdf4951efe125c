//! `backup` and `restore`: a backup's parts as a file.

use std::fs::File;
use std::io::{BufReader, BufWriter, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use prost::Message;
use serde_json::json;
use stoker_io::durable;
use stoker_model::digest::Hasher;
use stoker_proto::backup_part::Part;
use stoker_proto::{BackupPart, Nothing};

use super::client::Client;
use super::server::Server;
use super::settings::Settings;
use super::{Failure, Outcome, arguments, text};

const MAGIC: &[u8] = b"Stoker backup\n";

/// The file appears only when it is whole, so a failure leaves an earlier one of that name as it was.
pub async fn backup(mut client: Client, file: PathBuf, json: bool) -> Outcome {
    let unwritable = || format!("cannot write {}", file.display());
    if file.metadata().is_ok_and(|found| !found.is_file()) {
        return Err(Failure::BadInput(format!("{} is not a regular file", file.display())));
    }
    let path = file.canonicalize().or_else(|_| std::path::absolute(&file)).with_context(unwritable)?;
    let folder = path.parent().unwrap_or(&path);
    let draft = tempfile::NamedTempFile::new_in(folder)
        .map_err(|error| Failure::BadInput(format!("{}: {}", unwritable(), error.kind())))?;

    let mut out = BufWriter::new(draft.as_file());
    let mut hasher = Hasher::new();
    out.write_all(MAGIC).with_context(unwritable)?;
    let mut parts = client.api.backup(Nothing {}).await?.into_inner();
    while let Some(part) = parts.message().await? {
        let frame = frame(&part)?;
        hasher.update(&frame);
        out.write_all(&frame).with_context(unwritable)?;
    }
    let last = frame(&BackupPart { part: Some(Part::Digest(hasher.finish())) })?;
    out.write_all(&last).and_then(|()| out.flush()).with_context(unwritable)?;
    drop(out);
    let size = draft.as_file().metadata().with_context(unwritable)?.len();
    durable::put_in_place(draft, &path).with_context(unwritable)?;
    if json {
        return text::print_json(&json!({"file": file.to_string_lossy(), "bytes": size}));
    }
    let size = indicatif::HumanBytes(size);
    text::print(format!(
        "Wrote {} ({size}). It holds the controller's keys: whoever has it is root on every node.",
        file.display()
    ))
}

fn frame(part: &BackupPart) -> anyhow::Result<Vec<u8>> {
    Ok([&u32::try_from(part.encoded_len())?.to_be_bytes()[..], &part.encode_to_vec()].concat())
}

pub async fn restore<S: Server>(file: PathBuf, state: arguments::State, json: bool) -> Outcome {
    let how = if state.database.url.is_some() { ", with the same --database" } else { "" };
    let settings = Settings::new(state)?;
    let database = settings.database::<S>()?;
    let state_dir = settings.state_dir;
    let bad = |error| Failure::BadInput(format!("cannot restore {}: {error:#}", file.display()));
    // Read through once first, so that a file that is not whole is called that, and nothing is made of it.
    parts(&file).and_then(|mut parts| parts.try_for_each(|part| part.map(drop))).map_err(bad)?;
    let restored = S::restore(state_dir.clone(), database, parts(&file)?).await;
    let replaced = restored
        .with_context(|| format!("cannot restore {}", file.display()))?
        .map(|folder| folder.display().to_string());
    if json {
        return text::print_json(&json!({"state_dir": state_dir.to_string_lossy(), "replaced": replaced}));
    }
    let before = replaced.map(|folder| format!(" What was there before is in {folder}.")).unwrap_or_default();
    text::print(format!("Restored into {}.{before} Start the controller{how}.", state_dir.display()))
}

/// All but the digest, which must be there and be right.
fn parts(path: &Path) -> anyhow::Result<impl Iterator<Item = anyhow::Result<Part>> + use<>> {
    let mut file = BufReader::new(File::open(path)?);
    let mut magic = Vec::new();
    let mut hasher = Hasher::new();
    (&mut file).take(MAGIC.len() as u64).read_to_end(&mut magic)?;
    ensure!(magic == MAGIC, "it is not a file that `controller backup` wrote");
    let mut next = move || {
        let mut length = [0; 4];
        let mut body = Vec::new();
        match file.read_exact(&mut length) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => bail!("it is cut short"),
            read => read?,
        }
        let read = (&mut file).take(u32::from_be_bytes(length).into()).read_to_end(&mut body)?;
        ensure!(read == u32::from_be_bytes(length) as usize, "it is cut short");
        match BackupPart::decode(body.as_slice()).ok().and_then(|part| part.part).context("it is damaged")? {
            Part::Digest(digest) => {
                ensure!(digest == std::mem::replace(&mut hasher, Hasher::new()).finish(), "it is damaged");
                Ok(None)
            }
            part => {
                [&length[..], &body].into_iter().for_each(|bytes| hasher.update(bytes));
                Ok(Some(part))
            }
        }
    };
    Ok(std::iter::from_fn(move || next().transpose()))
}
