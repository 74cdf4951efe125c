//! `cp`: one file to or from a node.

use std::path::{Path, PathBuf};

use serde_json::json;
use stoker_io::copy::{Destination, Source};
use stoker_model::names::NodeName;
use stoker_model::transfer::WINDOW;
use stoker_proto::write_file_part::Begin;
use stoker_proto::{NewFile, ReadFileRequest, WriteFilePart, read_file_part, write_file_part};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::arguments::Location;
use super::client::Client;
use super::{Failure, Outcome, text};

struct Copied {
    size: u64,
    digest: String,
}

pub async fn copy(from: Location, to: Location, connect: impl Future<Output = Outcome<Client>>, json: bool) -> Outcome {
    let copy = async {
        match (&from, &to) {
            (Location::OnNode(node, path), Location::Here(to)) => from_node(connect.await?, node, path, to).await,
            (Location::Here(from), Location::OnNode(node, path)) => {
                to_node(connect.await?, from.clone(), node, path).await
            }
            _ => Err(Failure::BadInput("exactly one of the two paths must be on a node, as NODE:PATH".into())),
        }
    };
    // Dropping the copy removes its draft.
    let Copied { size, digest } = tokio::select! {
        copied = copy => copied?,
        _ = tokio::signal::ctrl_c() => return Err(Failure::Exit(130)),
    };
    if json {
        return text::print_json(
            &json!({"from": from.to_string(), "to": to.to_string(), "size": size, "sha256": digest}),
        );
    }
    text::print(format!("Copied {from} to {to}: {}, with the SHA-256 {digest}.", indicatif::HumanBytes(size)))
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

async fn from_node(mut client: Client, node: &NodeName, path: &str, to: &Path) -> Outcome<Copied> {
    use read_file_part::Part;
    let failed = |error| Failure::Failed(format!("{}: {error}", to.display()));
    let cut_short = || Failure::Failed("the controller has not sent the whole file".into());
    let mut parts =
        client.api.read_file(ReadFileRequest { node: node.to_string(), path: path.into() }).await?.into_inner();
    let mut next = async || Outcome::Ok(parts.message().await?.and_then(|message| message.part));
    let Some(Part::Mode(mode)) = next().await? else { return Err(cut_short()) };
    // A node does not get to make a file that others can write.
    let mut destination = Destination::create(to, &file_name(path.as_ref()), mode & 0o755).map_err(failed)?;
    let mut size = 0;
    loop {
        match next().await? {
            Some(Part::Data(data)) => {
                size += data.len() as u64;
                destination.write(&data).map_err(failed)?;
            }
            Some(Part::Digest(digest)) => {
                return destination.finish(&digest).map(|()| Copied { size, digest }).map_err(failed);
            }
            _ => return Err(cut_short()),
        }
    }
}

async fn to_node(mut client: Client, from: PathBuf, node: &NodeName, path: &str) -> Outcome<Copied> {
    use write_file_part::Part;
    let name = file_name(&from);
    let source = Source::open(&from);
    let unreadable = move |error| Failure::BadInput(format!("{}: {error}", from.display()));
    let mut source = source.map_err(&unreadable)?;
    let begin = Begin { node: node.to_string(), file: Some(NewFile { path: path.into(), name, mode: source.mode }) };
    let (parts, outgoing) = mpsc::channel(WINDOW);
    let reading = tokio::task::spawn_blocking(move || {
        // If it fails the call has ended, and its status says why.
        let send = |part| parts.blocking_send(WriteFilePart { part: Some(part) }).is_ok();
        let mut size = 0;
        let mut goes_on = send(Part::Begin(begin));
        while goes_on {
            let piece = source.read().map_err(&unreadable)?;
            size += piece.len() as u64;
            goes_on = !piece.is_empty() && send(Part::Data(piece));
        }
        let digest = source.digest();
        send(Part::Digest(digest.clone()));
        Ok(Copied { size, digest })
    });
    let read = async { reading.await.map_err(anyhow::Error::from)? };
    let write = async { Outcome::Ok(client.api.write_file(ReceiverStream::new(outgoing)).await?) };
    Ok(tokio::try_join!(read, write)?.0)
}
