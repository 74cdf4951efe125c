//! Sends `source` files to the controller: those that it lacks, from where it lacks them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::PathBuf;

use stoker_model::step::Blob;
use stoker_proto::upload_part::{Begin, Part};
use stoker_proto::{Digests, UploadPart};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Code;

use super::client::{Client, Outage};
use super::{Failure, Outcome, text};

const CHUNK: u64 = 256 << 10;

/// How many parts may be read ahead of the connection.
const READ_AHEAD: usize = 64;

/// `blobs` are by digest, each with a file that holds it.
pub async fn upload(client: &Client, blobs: &BTreeMap<String, (Blob, PathBuf)>) -> Outcome {
    if blobs.is_empty() {
        return Ok(());
    }
    // What an earlier try left may have come from a file that was changing. The controller has then dropped it.
    let mut second_try = false;
    let mut outage = Outage::default();
    let mut least = u64::MAX;
    loop {
        let digests = &Digests { digests: blobs.keys().cloned().collect() };
        let offsets = client
            .insist(|mut api| async move { api.missing_blobs(digests.clone()).await })
            .await?
            .into_inner()
            .offsets;
        let missing: Vec<_> =
            offsets.iter().filter_map(|(digest, offset)| Some((blobs.get(digest)?.clone(), *offset))).collect();
        if missing.is_empty() {
            return Ok(());
        }
        let left = missing.iter().map(|((blob, _), offset)| blob.size.saturating_sub(*offset)).sum();
        if left < least {
            outage = Outage::default();
            least = left;
        }
        let size = indicatif::HumanBytes(left);
        let rest = if missing.iter().any(|(_, offset)| *offset > 0) { "the rest of " } else { "" };
        text::say(format!("sending {rest}{} ({size}) to the controller", text::count(missing.len(), "file")));

        let (parts, outgoing) = mpsc::channel(READ_AHEAD);
        let send = async { Ok(client.api.clone().upload(ReceiverStream::new(outgoing)).await) };
        // One thread reads all files. Handing each read to another thread takes minutes on a busy machine.
        let reading = tokio::task::spawn_blocking(move || read(missing, &parts));
        let read = async { reading.await.map_err(anyhow::Error::from)? };
        match tokio::try_join!(read, send)?.1 {
            Ok(_) => return Ok(()),
            Err(status) if status.code() == Code::DataLoss && !std::mem::replace(&mut second_try, true) => {}
            Err(status) if outage.is_long() => return Err(status.into()),
            Err(status) => outage.wait_out(status, text::say).await?,
        }
    }
}

fn read(missing: Vec<((Blob, PathBuf), u64)>, parts: &mpsc::Sender<UploadPart>) -> Outcome {
    for ((blob, path), offset) in missing {
        let unreadable = |error| Failure::BadInput(format!("cannot read {}: {error}", path.display()));
        let mut file = File::open(&path).map_err(unreadable)?;
        file.seek(SeekFrom::Start(offset)).map_err(unreadable)?;
        let mut part = Some(Part::Begin(Begin { blob: Some(blob.clone().into()), offset }));
        while part.is_some() {
            if parts.blocking_send(UploadPart { part }).is_err() {
                // The call has ended, and its status says why.
                return Ok(());
            }
            // A whole chunk's buffer for each of thousands of tiny files would take longer than sending them.
            let mut data = Vec::with_capacity(CHUNK.min(blob.size) as usize);
            (&mut file).take(CHUNK).read_to_end(&mut data).map_err(unreadable)?;
            part = (!data.is_empty()).then_some(Part::Data(data));
        }
    }
    Ok(())
}
