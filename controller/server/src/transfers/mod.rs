//! `cp` and `logs --service`, which stream between an operator and a node. See [`stoker_model::transfer`].

mod journal;
mod link;

use futures_util::stream::{self, BoxStream, StreamExt};
use stoker_model::job::TRANSFERS;
use stoker_model::names::NodeName;
use stoker_model::transfer::{PIECE, Reply, Request, WINDOW};
use stoker_proto::write_file_part::{Begin, Part};
use stoker_proto::{ReadFilePart, ReadFileRequest, WriteFilePart, read_file_part};
use stoker_scheduler::{Refusal, Scheduler};
use tonic::{Status, Streaming};

use self::link::Link;
pub use self::link::Links;
use super::access::{Audit, Call};
use super::engine::Engine;
use super::status::{invalid, refused};

#[derive(Clone)]
pub struct Transfers {
    pub engine: Engine,
    pub audit: Audit,
    pub links: Links,
}

impl Transfers {
    pub async fn read_file(
        &self,
        call: &Call,
        ReadFileRequest { node, path }: ReadFileRequest,
    ) -> Result<BoxStream<'static, Result<ReadFilePart, Status>>, Status> {
        require_absolute(&path)?;
        let (link, mode) = self.open(call, &node, Request::OpenFile(path), "from the node").await?;
        let rest = stream::try_unfold(Some(link), |link| async move {
            let Some(mut link) = link else { return Ok(None) };
            while link.unanswered < WINDOW {
                link.send(Request::Read);
            }
            match link.reply().await? {
                Reply::Data(data) => Ok(Some((read_file_part::Part::Data(data), Some(link)))),
                Reply::End(digest) => Ok(Some((read_file_part::Part::Digest(digest), None))),
                _ => Err(link.out_of_step()),
            }
        });
        let parts = stream::iter([Ok(read_file_part::Part::Mode(mode))]).chain(rest);
        Ok(parts.map(|part| Ok(ReadFilePart { part: Some(part?) })).boxed())
    }

    pub async fn write_file(&self, mut call: Call, mut parts: Streaming<WriteFilePart>) -> Result<(), Status> {
        let mut next = async || Ok::<_, Status>(parts.message().await?.and_then(|message| message.part));
        let Some(Part::Begin(Begin { node, file: Some(file) })) = next().await? else {
            return Err(invalid("a file must open with `begin`"));
        };
        require_absolute(&file.path)?;
        call.entry.target = format!("{node}:{}", file.path);
        let (mut link, _) = self.open(&call, &node, Request::CreateFile(file.into()), "to the node").await?;
        loop {
            if link.unanswered == WINDOW {
                link.reply().await?;
            }
            match next().await? {
                Some(Part::Data(data)) if data.len() <= PIECE => link.send(Request::Write(data)),
                Some(Part::Digest(digest)) => break link.send(Request::Finish(digest)),
                _ => return Err(invalid(format!("expected at most {} KiB of data, or the digest", PIECE >> 10))),
            }
        }
        while link.unanswered > 0 {
            link.reply().await?;
        }
        Ok(())
    }

    /// The audit has the transfer before the node hears of it.
    async fn open(&self, call: &Call, node: &str, first: Request, detail: &str) -> Result<(Link, u32), Status> {
        let node: NodeName = node.parse().map_err(invalid)?;
        let access = call.access();
        let asked = node.clone();
        let check = move |scheduler: &Scheduler| {
            access.sees_node(scheduler.fleet().enrolled(&asked)?)?;
            require_ability(scheduler, &asked)
        };
        self.engine.look(check).await?.map_err(refused)?;
        self.audit.note(call, detail).await;
        self.links.open(&node, first).await
    }
}

fn require_ability(scheduler: &Scheduler, node: &NodeName) -> Result<(), Refusal> {
    match scheduler.fleet().has_ability(node, TRANSFERS) {
        true => Ok(()),
        false => Err(Refusal::NotNow(format!("the agent of {node} is too old for this; upgrade it"))),
    }
}

fn require_absolute(path: &str) -> Result<(), Status> {
    if path.starts_with('/') { Ok(()) } else { Err(invalid("a path on a node must start with /")) }
}
