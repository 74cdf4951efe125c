//! The controller's state folder: its keys, its database and the first client configuration.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use rcgen::KeyPair;

use super::authority::{Authority, Role};
use crate::config::{ADMIN_FILE, ClientConfig};
use crate::store::Seal;

pub struct StateDir {
    root: PathBuf,
    /// Held while the server runs.
    _lock: File,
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
        ensure!(lock.try_lock().is_ok(), "another controller is already running on {}", root.display());
        Ok(Self { root, _lock: lock })
    }

    fn database_path(&self) -> PathBuf {
        self.root.join("stoker.db")
    }

    /// The database's path. A new one is made here, so that it and SQLite's side files are private in any folder.
    pub fn database(&self) -> std::io::Result<PathBuf> {
        File::options().create(true).append(true).mode(0o600).open(self.database_path())?;
        Ok(self.database_path())
    }

    pub fn authority(&self) -> anyhow::Result<Authority> {
        self.key("authority.pem", "every enrolled node would be locked out", Authority::generate, Authority::from_pem)
    }

    pub fn seal(&self) -> anyhow::Result<Seal> {
        self.key(
            "storage.key",
            "the database could not be read",
            || Ok(hex::encode(super::random::<32>()?)),
            |text| Seal::new(&hex::decode(text.trim())?),
        )
    }

    /// Loads a key, or makes it at the first start. `loss` says what would follow from making it anew later.
    fn key<T>(
        &self,
        name: &str,
        loss: &str,
        generate: fn() -> anyhow::Result<String>,
        parse: fn(&str) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let path = self.root.join(name);
        let load = || {
            if !path.try_exists()? {
                ensure!(!self.database_path().try_exists()?, "it is missing, and with a new one {loss}; restore it");
                write_private(&path, &generate()?)?;
            }
            parse(&fs::read_to_string(&path)?)
        };
        load().with_context(|| format!("cannot read {}", path.display()))
    }

    /// Makes `admin.toml`, or brings its addresses up to date.
    pub fn write_admin(&self, authority: &Authority, addresses: Vec<String>) -> anyhow::Result<PathBuf> {
        let path = self.root.join(ADMIN_FILE);
        let config = match path.try_exists()?.then(|| ClientConfig::read(&path)).transpose()? {
            Some(config) if config.addresses == addresses => return Ok(path),
            Some(config) => ClientConfig { addresses, ..config },
            None => {
                let key = KeyPair::generate()?;
                let certificate = authority.certify(Role::Operator, "admin", &key)?;
                ClientConfig { addresses, authority: authority.pem.clone(), certificate, key: key.serialize_pem() }
            }
        };
        let text = format!("# Whoever holds this file is root on every node.\n{}", toml::to_string_pretty(&config)?);
        write_private(&path, &text).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    }
}

fn write_private(path: &Path, text: &str) -> std::io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(text.as_bytes())?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    File::open(folder)?.sync_all()
}
