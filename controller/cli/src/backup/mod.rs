//! `backup` and `restore`.

mod archive;
mod encryption;

use std::io::{self, BufWriter, Write};
use std::path::Path;

use anyhow::Context;
use serde_json::json;
use stoker_io::draft::Draft;
use stoker_io::durable;
use stoker_proto::Nothing;

use super::client::Client;
use super::server::Server;
use super::settings::Settings;
use super::{Failure, Outcome, arguments, text};

/// The file appears only when it is whole, so a failure leaves an earlier one of that name as it was.
pub async fn backup(options: arguments::Backup, connect: impl Future<Output = Outcome<Client>>, json: bool) -> Outcome {
    let file = &options.file;
    let unwritable = unwritable(file);
    if file.metadata().is_ok_and(|found| !found.is_file()) {
        return Err(Failure::BadInput(format!("{} is not a regular file", file.display())));
    }
    let encryptor = encryption::encryptor(&options).map_err(|error| Failure::BadInput(format!("{error:#}")))?;
    let path = file.canonicalize().or_else(|_| std::path::absolute(file)).map_err(unwritable)?;
    let draft = Draft::new(durable::parent(&path))
        .map_err(|error| Failure::BadInput(format!("cannot write {}: {}", file.display(), error.kind())))?;

    let client = connect.await?;
    let mut out = BufWriter::new(&draft.file);
    match encryptor {
        Some(encryptor) => {
            let mut encrypting = encryptor.wrap_output(&mut out).map_err(unwritable)?;
            download(client, &mut encrypting, file).await?;
            encrypting.finish().map_err(unwritable)?;
        }
        None => download(client, &mut out, file).await?,
    }
    out.flush().map_err(unwritable)?;
    drop(out);
    let size = draft.file.metadata().map_err(unwritable)?.len();
    draft.put_in_place(&path).map_err(unwritable)?;
    if json {
        return text::print_json(
            &json!({"file": file.to_string_lossy(), "bytes": size, "encrypted": !options.unencrypted}),
        );
    }
    let size = indicatif::HumanBytes(size);
    let who = if options.unencrypted { "It is not encrypted: whoever has it" } else { "Whoever can decrypt it" };
    text::print(format!("Wrote {} ({size}). {who} is root on every node.", file.display()))
}

async fn download(mut client: Client, out: impl Write, file: &Path) -> Outcome {
    let mut archive = archive::Writer::new(out).map_err(unwritable(file))?;
    let mut parts = client.api.backup(Nothing {}).await?.into_inner();
    while let Some(part) = parts.message().await? {
        archive.add(&part).map_err(unwritable(file))?;
    }
    archive.finish().map_err(unwritable(file))
}

fn unwritable(file: &Path) -> impl Fn(io::Error) -> Failure + Copy {
    move |error| Failure::Failed(format!("cannot write {}: {error}", file.display()))
}

pub async fn restore<S: Server>(options: arguments::Restore, json: bool) -> Outcome {
    let cannot = format!("cannot restore {}", options.file.display());
    let bad = |error| Failure::BadInput(format!("{cannot}: {error:#}"));
    let source = encryption::Source::new(&options).map_err(bad)?;
    let how = if options.state.database.url.is_some() { ", with the same --database" } else { "" };
    let settings = Settings::new(options.state)?;
    let database = settings.database::<S>()?;
    let state_dir = settings.state_dir;

    let parts = || archive::parts(source.open()?);
    // Read through once first, so that a file that is not whole is called that, and nothing is made of it.
    parts().and_then(|mut parts| parts.try_for_each(|part| part.map(drop))).map_err(bad)?;
    let replaced = S::restore(state_dir.clone(), database, parts()?).await.context(cannot)?;
    let replaced = replaced.map(|folder| folder.display().to_string());
    if json {
        return text::print_json(&json!({"state_dir": state_dir.to_string_lossy(), "replaced": replaced}));
    }
    let before = replaced.map(|folder| format!(" What was there before is in {folder}.")).unwrap_or_default();
    text::print(format!("Restored into {}.{before} Start the controller{how}.", state_dir.display()))
}
