//! What the lab needs and Debian does not have, from conda-forge.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::Context;

use crate::{command, host};

/// Packages that are installed together, in a folder of the cache.
pub struct Set {
    folder: &'static str,
    packages: &'static [&'static str],
}

/// For the tests of modules.
pub const SERVERS: Set =
    Set { folder: "conda-forge", packages: &["coredns", "etcd", "kubernetes-server", "kubernetes-client"] };

/// Other people's programs, for the tests of the API, the schema, encrypted parameters and the CI guide.
pub const CLIENTS: Set =
    Set { folder: "clients", packages: &["grpcurl", "check-jsonschema", "go-sops", "age", "actionlint"] };

/// Two builds of one program, for the benchmark of patches.
pub const REBUILT: [Set; 2] = [
    Set { folder: "sops-before", packages: &["go-sops=3.10.1"] },
    Set { folder: "sops-after", packages: &["go-sops=3.10.2"] },
];

/// For linking the packaged programs.
pub const OLD_GLIBC_FOR_AMD64: Set = Set { folder: "glibc-amd64", packages: &["sysroot_linux-64=2.28"] };
pub const OLD_GLIBC_FOR_ARM64: Set = Set { folder: "glibc-arm64", packages: &["sysroot_linux-aarch64=2.28"] };

impl Set {
    pub fn prefix(&self) -> PathBuf {
        Path::new(crate::host::CACHE).join(self.folder)
    }

    /// Gives the folder that holds them. Installs them if the cache has none.
    pub fn ensure(&self) -> anyhow::Result<PathBuf> {
        let prefix = self.prefix();
        let names = self.packages.join(" ");
        fs::create_dir_all(crate::host::CACHE)?;
        let lock = File::create(prefix.with_extension("lock"))?;
        lock.lock()?;
        let done = prefix.join("installed");
        if fs::read_to_string(&done).ok().as_ref() != Some(&names) {
            let installer = ["micromamba", "mamba", "conda"].into_iter().find(|installer| host::has(installer));
            let installer =
                installer.with_context(|| format!("getting {names} needs micromamba, mamba or conda on the PATH"))?;
            eprintln!("lab: installing {names} from conda-forge, once, in {}", prefix.display());
            if prefix.exists() {
                fs::remove_dir_all(&prefix)?;
            }
            let mut create = Command::new(installer);
            create.args(["create", "--quiet", "--yes", "--override-channels", "--channel", "conda-forge", "--prefix"]);
            command::output(create.arg(&prefix).args(self.packages).stdin(Stdio::null()))?;
            fs::write(done, names)?;
        }
        Ok(prefix)
    }
}
