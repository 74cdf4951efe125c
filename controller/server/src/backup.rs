//! A backup's two ends: its parts leave a running server, and become a state folder again.

use std::fs::{self};
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use stoker_client::config::ADMIN_FILE;
use stoker_io::durable::{sync_folder, write_private};
use stoker_model::wall_clock;
use stoker_proto::BackupPart;
use stoker_proto::backup_part::{Header, Part};
use stoker_store::{Server, Store};
use tonic::Status;

use super::authorities::Authorities;
use super::state::{KEYS, StateDir};
use super::status::internal;
use super::streaming::Out;

/// The folder that a restore is put together in has the first name, and the second once it is whole. The files are
/// then moved one by one, so a server must not start while that is there.
const DRAFT: &str = "restore.draft";
const READY: &str = "restore.ready";

#[derive(Clone)]
pub struct Backups {
    pub store: Store,
    pub state: Arc<StateDir>,
}

impl Backups {
    pub async fn send(self, out: Out<BackupPart>) -> Result<(), Status> {
        let out = &out;
        let send = |part| async move { Ok(out.send(BackupPart { part: Some(part) }).await?) };
        let whole = async {
            send(Part::Header(Header { schema: Store::schema(), keys: self.state.keys()? })).await?;
            self.store.dump(|row| send(Part::Row(row))).await
        };
        whole.await.map_err(internal)
    }
}

pub fn refuse_half_restored(state: &StateDir) -> anyhow::Result<()> {
    ensure!(
        !state.root().join(READY).try_exists()?,
        "a restore into {} was cut short; run it again",
        state.root().display()
    );
    Ok(())
}

/// Gives the folder that the state from before was moved to, if there was any. Until the parts have all been read,
/// nothing of that is touched.
pub async fn restore(
    root: PathBuf,
    server: Option<Server>,
    mut parts: impl Iterator<Item = anyhow::Result<Part>>,
) -> anyhow::Result<Option<PathBuf>> {
    let Some(Part::Header(header)) = parts.next().transpose()? else { bail!("it is not a backup") };
    let state = StateDir::claim(root)?;
    let draft = state.root().join(DRAFT);
    let ready = state.root().join(READY);
    remove(&draft)?;
    if let Err(error) = build(&draft, server, header, parts).await {
        return remove(&draft).and(Err(error));
    }
    remove(&ready)?;
    fs::rename(&draft, &ready)?;
    sync_folder(state.root())?;

    let replaced = state.root().join(format!("replaced-{}", wall_clock()));
    let is_state =
        |name: &str| KEYS.iter().any(|key| name.starts_with(key)) || name == ADMIN_FILE || name.starts_with("stoker.");
    for entry in fs::read_dir(state.root())?.collect::<Result<Vec<_>, _>>()? {
        if entry.file_name().to_str().is_some_and(is_state) {
            fs::create_dir_all(&replaced)?;
            fs::rename(entry.path(), replaced.join(entry.file_name()))?;
        }
    }
    // Root restores, and the folder's owner serves.
    let owner = fs::metadata(state.root())?;
    for entry in fs::read_dir(&ready)?.collect::<Result<Vec<_>, _>>()? {
        chown(entry.path(), Some(owner.uid()), Some(owner.gid()))?;
        fs::rename(entry.path(), state.root().join(entry.file_name()))?;
    }
    sync_folder(state.root())?;
    remove(&ready)?;
    sync_folder(state.root())?;
    Ok(replaced.exists().then_some(replaced))
}

async fn build(
    folder: &Path,
    server: Option<Server>,
    header: Header,
    parts: impl Iterator<Item = anyhow::Result<Part>>,
) -> anyhow::Result<()> {
    let state = Arc::new(StateDir::claim(folder.into())?);
    for name in KEYS {
        write_private(&folder.join(name), header.keys.get(name).with_context(|| format!("it has no {name}"))?)?;
    }
    let rows = parts.map(|part| if let Part::Row(row) = part? { Ok(row) } else { bail!("it is damaged") });
    let database = state.database(server)?;
    Store::load(&database, state.seal()?, header.schema, rows).await?;
    // From now on, a controller with other keys is refused.
    let authorities = Authorities::in_folder(state.clone(), Duration::ZERO)?;
    let store = Store::open(&database, state.seal()?, &authorities.trust().current.pin()).await?;
    authorities.adopt(store.authorities().await?)?;
    if store.is_shared() {
        // The server renews it and gives it addresses. Until then it shows that the folder has a database elsewhere.
        state.keep_admin(&authorities.trust(), &store.admin_id().await?, &[])?;
    }
    store.close().await;
    Ok(sync_folder(folder)?)
}

fn remove(folder: &Path) -> anyhow::Result<()> {
    if folder.try_exists()? { Ok(fs::remove_dir_all(folder)?) } else { Ok(()) }
}
