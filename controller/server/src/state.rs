//! The controller's state folder: its keys, its database and the first operator file.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use rcgen::KeyPair;
use stoker_client::config::{ADMIN_FILE, ClientConfig};
use stoker_io::durable::write_private;
use stoker_model::names::ADMIN;
use stoker_pki::{Authority, Caller, Party, Trust};
use stoker_store::{Database, Seal, Server};

const AUTHORITY: &str = "authority.pem";
pub const STORAGE_KEY: &str = "storage.key";
pub const KEYS: [&str; 2] = [AUTHORITY, STORAGE_KEY];

pub fn new_storage_key() -> anyhow::Result<String> {
    Ok(hex::encode(stoker_model::random::<32>()?))
}

pub fn seal_of(storage_key: &str) -> anyhow::Result<Seal> {
    Seal::new(&hex::decode(storage_key.trim())?)
}

pub struct StateDir {
    root: PathBuf,
    /// Held while the server runs.
    _lock: File,
    admin_turn: Mutex<()>,
}

impl StateDir {
    pub fn claim(root: PathBuf) -> anyhow::Result<Self> {
        let create = || {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(&root)?;
            File::open(&root)
        };
        let lock = create().with_context(|| {
            format!("cannot use {} as the state folder; name another with --state-dir", root.display())
        })?;
        ensure!(lock.try_lock().is_ok(), "a controller is already running on {}; stop it first", root.display());
        Ok(Self { root, _lock: lock, admin_turn: Mutex::default() })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    fn file(&self) -> PathBuf {
        self.root.join("stoker.db")
    }

    /// An empty database with a fleet's keys would turn every node away, so a folder is not taken from one kind to the other.
    pub fn database(&self, server: Option<Server>) -> anyhow::Result<Database> {
        let has_file = self.file().with_extension("commits").try_exists()? || self.file().try_exists()?;
        let root = self.root.display();
        match server {
            Some(_) if has_file => bail!(
                "{root} has an SQLite database; to move its fleet, make a backup, and `restore` that with --database"
            ),
            Some(server) => Ok(Database::Server(server)),
            None if !has_file && self.admin_file().try_exists()? => {
                bail!("{root} has a controller's keys and no database; give its --database, or restore a backup")
            }
            None => Ok(Database::File(self.file())),
        }
    }

    /// Its certificate and key, as PEM.
    pub fn authority(&self) -> anyhow::Result<String> {
        self.key(AUTHORITY, "every enrolled node would be locked out", Authority::generate, |pem| {
            Authority::from_pem(pem, Duration::ZERO).map(|_| pem.into())
        })
    }

    pub fn keep_authority(&self, pem: &str) -> anyhow::Result<()> {
        let path = self.root.join(AUTHORITY);
        if fs::read_to_string(&path).is_ok_and(|kept| kept == pem) {
            return Ok(());
        }
        write_private(&path, pem).with_context(|| format!("cannot write {}", path.display()))
    }

    pub fn seal(&self) -> anyhow::Result<Seal> {
        self.key(STORAGE_KEY, "the database could not be read", new_storage_key, seal_of)
    }

    /// The text of each, by the name of its file.
    pub fn keys(&self) -> std::io::Result<BTreeMap<String, String>> {
        KEYS.into_iter().map(|name| Ok((name.into(), fs::read_to_string(self.root.join(name))?))).collect()
    }

    /// Loads a key, or makes it at the first start. `loss` says what would follow from making it anew later.
    fn key<T>(
        &self,
        name: &str,
        loss: &str,
        generate: fn() -> anyhow::Result<String>,
        parse: impl Fn(&str) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let path = self.root.join(name);
        let load = || {
            if !path.try_exists()? {
                ensure!(
                    !self.file().try_exists()? && !self.admin_file().try_exists()?,
                    "it is missing, and with a new one {loss}; restore it"
                );
                write_private(&path, &generate()?)?;
            }
            parse(&fs::read_to_string(&path)?)
        };
        load().with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn admin_file(&self) -> PathBuf {
        self.root.join(ADMIN_FILE)
    }

    /// Makes `admin.toml`, or brings it up to date. `id` is that of the operator `admin`.
    pub fn keep_admin(&self, trust: &Trust, id: &str, addresses: &[String]) -> anyhow::Result<()> {
        let _turn = self.admin_turn.lock();
        let path = self.admin_file();
        let authority = &trust.current;
        let before = path.try_exists()?.then(|| ClientConfig::read(&path)).transpose()?;
        let mut after = match before.and_then(|before| Some((Caller::of_pem(&before.certificate)?, before))) {
            Some((admin, before))
                if admin.id == id && (authority.is_due(admin.expires) || !trust.is_of_current(&admin)) =>
            {
                ClientConfig { certificate: authority.renew(&admin)?, ..before }
            }
            Some((admin, before)) if admin.id == id => before,
            _ => {
                let key = KeyPair::generate()?;
                let certificate = authority.certify(Party::Operator, ADMIN, id, &key)?;
                ClientConfig { addresses: Vec::new(), authority: String::new(), certificate, key: key.serialize_pem() }
            }
        };
        after.addresses = addresses.into();
        after.authority = trust.pem();
        if fs::read_to_string(&path).ok() == Some(after.text()?) { Ok(()) } else { after.write(&path) }
    }
}
