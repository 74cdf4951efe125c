//! `check` and `deploy`: from files on the operator's disk to a run.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use prost::Message;
use serde_json::json;
use stoker_proto::upload_part::Part;
use stoker_proto::{Blob, DeployRequest, Digests, MAX_MESSAGE, UploadPart};
use tokio::io::AsyncReadExt;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::arguments::Deploy;
use super::client::{self, Client};
use super::disk::{self, Disk};
use super::{Failure, Outcome, follow, text};
use crate::stack::{self, Compiled, Given, Missing};

const CHUNK: u64 = 256 << 10;

/// A stack that has been read and found sound.
pub struct Stack {
    compiled: Compiled,
    disk: Arc<Disk>,
}

pub fn read(options: &Deploy, missing: Missing) -> Outcome<Stack> {
    let file = if options.file.is_dir() { options.file.join("stack.yaml") } else { options.file.clone() };
    let main = file.file_name().unwrap_or_default().to_string_lossy();
    let disk = Arc::new(Disk::new(file.parent().unwrap_or(Path::new("")).into(), &main));
    let compiled = stack::compile(&main, disk.clone(), options.name.clone(), &given(options)?, missing);
    let compiled = compiled.map_err(|problem| Failure::BadInput(disk.locate(&problem.to_string())))?;
    if disk.gathered().bundle.encoded_len() > MAX_MESSAGE / 2 {
        return Err(Failure::BadInput(format!(
            "the stack's templates, scripts and list of files are over {} MiB together",
            MAX_MESSAGE >> 21
        )));
    }
    Ok(Stack { compiled, disk })
}

fn given(options: &Deploy) -> Outcome<Given> {
    let mut given = Given::default();
    for file in &options.files {
        let name = file.display().to_string();
        let text = disk::read_text(file).map_err(|cause| Failure::BadInput(format!("{name}: {cause}")))?;
        given.add_file(&name, &text).map_err(|problem| Failure::BadInput(problem.to_string()))?;
    }
    for param in &options.params {
        // Not clap's job: its message would repeat what may be a secret.
        let (name, value) = param.split_once('=').ok_or_else(|| Failure::BadInput("-p takes NAME=VALUE".into()))?;
        given.add_option(name, value);
    }
    Ok(given)
}

pub fn check(options: &Deploy, json: bool) -> Outcome {
    let Compiled { name, plan, .. } = read(options, Missing::Allow)?.compiled;
    if json {
        let groups: Vec<_> = plan.groups.iter().map(|group| &group.name).collect();
        let steps: Vec<_> = plan.steps.iter().map(|step| &step.name).collect();
        return text::print_json(&json!({"stack": name, "valid": true, "groups": groups, "steps": steps}));
    }
    text::print(format!(
        "{name} is valid: {}, {}",
        text::count(plan.groups.len(), "group"),
        text::count(plan.steps.len(), "step")
    ))
}

pub async fn deploy(mut client: Client, Stack { compiled, disk }: Stack, options: &Deploy, json: bool) -> Outcome {
    let gathered = disk.gathered().clone();
    if !gathered.blobs.is_empty() {
        let missing =
            client.api.missing_blobs(Digests { digests: gathered.blobs.keys().cloned().collect() }).await?.into_inner();
        upload(&mut client, missing.digests.iter().filter_map(|digest| gathered.blobs.get(digest).cloned()).collect())
            .await?;
    }
    let request = DeployRequest {
        run: client::new_run_id()?,
        bundle: Some(gathered.bundle),
        params: compiled.given.iter().map(|(name, value)| (name.clone(), value.to_string())).collect(),
        name: compiled.name.to_string(),
        timeout_ms: options.timeout.map(|timeout| timeout.as_millis() as u64),
    };
    let interrupt = follow::Interrupt::listen()?;
    let sent = client.start(|mut api| {
        let request = request.clone();
        async move { api.deploy(request).await }
    });
    interrupt
        .or_leave(&request.name, async {
            sent.await.map_err(|status| match status.into() {
                Failure::BadInput(message) => Failure::BadInput(disk.locate(&message)),
                other => other,
            })
        })
        .await?;

    if !options.detach {
        return interrupt
            .or_leave(&request.name, follow::to_the_end(&client, client::of_run(&request.run), json))
            .await;
    }
    text::say(follow::how_to_follow(&request.name));
    if json {
        text::print_json(&json!({"stack": request.name, "run": request.run}))
    } else {
        text::print(format!("{}: started the run {}", request.name, request.run))
    }
}

async fn upload(client: &mut Client, blobs: Vec<(Blob, PathBuf)>) -> Outcome {
    if blobs.is_empty() {
        return Ok(());
    }
    let size = indicatif::HumanBytes(blobs.iter().map(|(blob, _)| blob.size).sum());
    text::say(format!("sending {} ({size}) to the controller", text::count(blobs.len(), "file")));
    let (parts, outgoing) = mpsc::channel(4);
    let read = async move {
        for (blob, path) in blobs {
            let unreadable = |error| Failure::BadInput(format!("cannot read {}: {error}", path.display()));
            let mut file = tokio::fs::File::open(&path).await.map_err(unreadable)?;
            let mut part = Some(Part::Blob(blob));
            while part.is_some() {
                if parts.send(UploadPart { part }).await.is_err() {
                    // The call has ended, and its status says why.
                    return Ok(());
                }
                let mut data = Vec::new();
                (&mut file).take(CHUNK).read_to_end(&mut data).await.map_err(unreadable)?;
                part = (!data.is_empty()).then_some(Part::Data(data));
            }
        }
        Ok(())
    };
    let send = async { client.api.upload(ReceiverStream::new(outgoing)).await.map_err(Failure::from) };
    tokio::try_join!(read, send).map(drop)
}
