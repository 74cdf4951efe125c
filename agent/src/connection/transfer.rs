//! The node's end of one transfer: a file to read or write, or a journal to read.

use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, bail, ensure};
use stoker_io::copy::{Destination, Source};
use stoker_model::protocol::FromNode;
use stoker_model::transfer::{JournalQuery, NewFile, Reply, Request};
use tokio::io::AsyncReadExt;
use tokio::process::Command;
use tokio::sync::mpsc;

/// How many of a journal's last lines are read, unless a time is given.
const LAST_LINES: &str = "100";

/// Smaller than a file's, since the controller reads many nodes' journals at once.
const JOURNAL_PIECE: usize = 32 << 10;

pub struct Transfer {
    pub id: u64,
    pub requests: mpsc::Receiver<Request>,
    pub out: mpsc::Sender<FromNode>,
}

impl Transfer {
    pub async fn serve(mut self) {
        let served = async {
            match self.next().await? {
                Request::OpenFile(path) => self.read_file(&path).await.context(path),
                Request::CreateFile(file) => self.write_file(&file).await.context(file.path),
                Request::OpenJournal(query) => self.read_journal(query).await,
                _ => bail!("the transfer is over"),
            }
        };
        if let Err(error) = served.await {
            let _ = self.reply(Reply::Failed(format!("{error:#}"))).await;
        }
    }

    async fn next(&mut self) -> anyhow::Result<Request> {
        self.requests.recv().await.context("the transfer is closed")
    }

    async fn reply(&self, reply: Reply) -> anyhow::Result<()> {
        self.out.send(FromNode::Transfer(self.id, reply)).await.context("the stream has ended")
    }

    async fn read_file(&mut self, path: &str) -> anyhow::Result<()> {
        let path = path.to_owned();
        let mut source = blocking(move || Source::open(Path::new(&path))).await??;
        self.reply(Reply::Ready(source.mode)).await?;
        while self.next().await? == Request::Read {
            let piece;
            (piece, source) = blocking(move || (source.read(), source)).await?;
            match piece? {
                piece if piece.is_empty() => return self.reply(Reply::End(source.digest())).await,
                piece => self.reply(Reply::Data(piece)).await?,
            }
        }
        bail!("the file is open only for reading")
    }

    async fn write_file(&mut self, file: &NewFile) -> anyhow::Result<()> {
        let NewFile { path, name, mode } = file.clone();
        let mut destination = blocking(move || Destination::create(Path::new(&path), &name, mode)).await??;
        loop {
            self.reply(Reply::Ready(0)).await?;
            match self.next().await? {
                Request::Write(piece) => {
                    destination = blocking(move || destination.write(&piece).map(|()| destination)).await??;
                }
                Request::Finish(digest) => {
                    let digest = blocking(move || destination.finish(&digest).map(|()| digest)).await??;
                    return self.reply(Reply::End(digest)).await;
                }
                _ => bail!("the file is open only for writing"),
            }
        }
    }

    async fn read_journal(&mut self, query: JournalQuery) -> anyhow::Result<()> {
        let mut journalctl = Command::new("journalctl");
        journalctl.args(["--output=json", "--all", "--output-fields=MESSAGE,_SYSTEMD_UNIT,UNIT"]);
        journalctl.args(with_related(query.units).await.iter().map(|unit| format!("--unit={unit}")));
        match query.since {
            _ if !query.cursor.is_empty() => journalctl.args(["--lines=all", "--after-cursor", &query.cursor]),
            Some(since) => journalctl.args(["--lines=all", &format!("--since=@{}", since / 1000)]),
            None => journalctl.args(["--lines", LAST_LINES]),
        };
        journalctl.args(query.follow.then_some("--follow"));
        journalctl.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        let mut journalctl = journalctl.spawn().context("cannot run journalctl")?;
        let mut output = journalctl.stdout.take().context("journalctl has no output")?;
        self.reply(Reply::Ready(0)).await?;
        while self.next().await? == Request::Read {
            let mut piece = Vec::with_capacity(JOURNAL_PIECE);
            if output.read_buf(&mut piece).await? == 0 {
                let ended = journalctl.wait_with_output().await?;
                ensure!(ended.status.success(), "journalctl says: {}", String::from_utf8_lossy(&ended.stderr).trim());
                return self.reply(Reply::End(String::new())).await;
            }
            self.reply(Reply::Data(piece)).await?;
        }
        bail!("the journal is open only for reading")
    }
}

/// The journal knows a unit by its real name, and not by an alias. The members of one such as `postgresql` do its work.
async fn with_related(mut units: Vec<String>) -> Vec<String> {
    let mut systemctl = Command::new("systemctl");
    systemctl.args(["show", "--value", "--property=Id,ConsistsOf", "--"]).args(&units);
    let related = systemctl.output().await.map(|ended| ended.stdout).unwrap_or_default();
    units.extend(String::from_utf8_lossy(&related).split_whitespace().map(String::from));
    units
}

/// A slow disk must not keep the agent from answering its controller.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> anyhow::Result<T> {
    Ok(tokio::task::spawn_blocking(work).await?)
}
