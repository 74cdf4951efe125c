//! Sends `source` files to the controller: those that it lacks, from where it lacks them. What a large one shares
//! with the files that it replaces, the controller copies from those.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use stoker_model::step::Blob;
use stoker_patch::{BlockIndex, CHUNK, Location, Stretch};
use stoker_proto::upload_part::{Begin, Copy, Part};
use stoker_proto::{Digests, SignaturesRequest, UploadPart};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status};

use super::client::{Client, Outage};
use super::{Failure, Outcome, text};

/// How many parts may be read ahead of the connection.
const READ_AHEAD: usize = 64;

/// The controller's blobs that an upload may copy from.
#[derive(Default)]
struct Bases {
    digests: Vec<String>,
    index: BlockIndex,
}

impl Bases {
    async fn fetch(client: &Client, request: SignaturesRequest) -> Result<Self, Status> {
        let mut signatures = Vec::<(String, Vec<_>)>::new();
        let mut parts = client.api.clone().signatures(request).await?.into_inner();
        while let Some(part) = parts.message().await? {
            match signatures.last_mut() {
                Some((digest, blocks)) if *digest == part.digest => blocks.extend(part.blocks),
                _ => signatures.push((part.digest, part.blocks)),
            }
        }
        let mut bases = Self::default();
        for (digest, blocks) in signatures {
            bases.digests.push(digest);
            bases.index.add(&blocks);
        }
        Ok(bases)
    }

    fn part(&self, stretch: Stretch) -> io::Result<Part> {
        Ok(match stretch {
            Stretch::Known(Location { base, start, length }) => {
                Part::Copy(Copy { digest: self.digests[base].clone(), start, length })
            }
            Stretch::New(data) => stoker_patch::compress(&data)?.map_or(Part::Data(data), Part::Compressed),
        })
    }
}

/// `blobs` are by digest, each with a file that holds it.
pub async fn upload(client: &Client, stack: &str, blobs: &BTreeMap<String, (Blob, PathBuf)>) -> Outcome {
    if blobs.is_empty() {
        return Ok(());
    }
    // What an earlier try left may have come from a file that was changing, or from a base that is damaged. The
    // controller has then dropped it.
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

        let mut bases = None;
        if !second_try && missing.iter().any(|((blob, _), _)| !blob.is_small()) {
            let staying = blobs.values().filter(|(blob, _)| !blob.is_small()).map(|(blob, _)| blob.digest.clone());
            let request = SignaturesRequest { stack: stack.into(), staying: staying.collect(), missing_bytes: left };
            // If that fails, as with an earlier release of the controller, the files go as they are.
            bases = Bases::fetch(client, request).await.ok();
        }
        let (parts, outgoing) = mpsc::channel(READ_AHEAD);
        let send = async { Ok(client.api.clone().upload(ReceiverStream::new(outgoing)).await) };
        // One thread reads all files. Handing each read to another thread takes minutes on a busy machine.
        let reading = tokio::task::spawn_blocking(move || read(missing, bases.as_ref(), &parts));
        let read = async { reading.await.map_err(anyhow::Error::from)? };
        match tokio::try_join!(read, send)?.1 {
            Ok(_) => return Ok(()),
            Err(status) if status.code() == Code::DataLoss && !std::mem::replace(&mut second_try, true) => {}
            Err(status) if outage.is_long() => return Err(status.into()),
            Err(status) => outage.wait_out(status, text::say).await?,
        }
    }
}

fn read(missing: Vec<((Blob, PathBuf), u64)>, bases: Option<&Bases>, parts: &mpsc::Sender<UploadPart>) -> Outcome {
    let send = |part| parts.blocking_send(UploadPart { part: Some(part) }).map_err(io::Error::other);
    for ((blob, path), offset) in missing {
        let bases = if blob.is_small() { None } else { bases };
        match send_file(&blob, &path, offset, bases, send) {
            // The call has ended, and its status says why.
            Err(_) if parts.is_closed() => return Ok(()),
            sent => sent.map_err(|error| Failure::BadInput(format!("cannot read {}: {error}", path.display())))?,
        }
    }
    Ok(())
}

fn send_file(
    blob: &Blob,
    path: &Path,
    offset: u64,
    bases: Option<&Bases>,
    send: impl Fn(Part) -> io::Result<()>,
) -> io::Result<()> {
    let mut file = File::open(path)?;
    file.seek(SeekFrom::Start(offset))?;
    send(Part::Begin(Begin { blob: Some(blob.clone().into()), offset }))?;
    if let Some(bases) = bases {
        return stoker_patch::stretches(file, &bases.index, |stretch| send(bases.part(stretch)?));
    }
    loop {
        // A whole chunk's buffer for each of thousands of tiny files would take longer than sending them.
        let mut data = Vec::with_capacity(blob.size.min(CHUNK as u64) as usize);
        if file.by_ref().take(CHUNK as u64).read_to_end(&mut data)? == 0 {
            return Ok(());
        }
        send(Part::Data(data))?;
    }
}
