//! The controller's state folder: its keys, its database and the first client configuration.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use rcgen::KeyPair;

use super::authority::{Authority, Caller, Role};
use crate::config::{ADMIN_FILE, ClientConfig, write_private};
use crate::store::Seal;

const AUTHORITY: &str = "authority.pem";
const STORAGE_KEY: &str = "storage.key";
pub const KEYS: [&str; 2] = [AUTHORITY, STORAGE_KEY];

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
        ensure!(lock.try_lock().is_ok(), "a controller is already running on {}; stop it first", root.display());
        Ok(Self { root, _lock: lock })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn database(&self) -> PathBuf {
        self.root.join("stoker.db")
    }

    /// `life` is that of the certificates that it signs.
    pub fn authority(&self, life: Duration) -> anyhow::Result<Authority> {
        self.key(AUTHORITY, "every enrolled node would be locked out", Authority::generate, |pem| {
            Authority::from_pem(pem, life)
        })
    }

    pub fn seal(&self) -> anyhow::Result<Seal> {
        self.key(
            STORAGE_KEY,
            "the database could not be read",
            || Ok(hex::encode(super::random::<32>()?)),
            |text| Seal::new(&hex::decode(text.trim())?),
        )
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
                ensure!(!self.database().try_exists()?, "it is missing, and with a new one {loss}; restore it");
                write_private(&path, &generate()?)?;
            }
            parse(&fs::read_to_string(&path)?)
        };
        load().with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn admin_file(&self) -> PathBuf {
        self.root.join(ADMIN_FILE)
    }

    /// Makes `admin.toml`, or brings its addresses and its certificate up to date.
    pub fn keep_admin(&self, authority: &Authority, addresses: &[String]) -> anyhow::Result<()> {
        let path = self.admin_file();
        let Some(before) = path.try_exists()?.then(|| ClientConfig::read(&path)).transpose()? else {
            let key = KeyPair::generate()?;
            let (addresses, certificate) = (addresses.into(), authority.certify(Role::Operator, "admin", &key)?);
            return ClientConfig { addresses, authority: authority.pem.clone(), certificate, key: key.serialize_pem() }
                .write(&path);
        };
        let mut after = ClientConfig { addresses: addresses.into(), ..before.clone() };
        if let Some(admin) = Caller::of_pem(&before.certificate).filter(|admin| authority.is_due(admin.expires)) {
            after.certificate = authority.renew(&admin)?;
        }
        if after == before { Ok(()) } else { after.write(&path) }
    }
}
