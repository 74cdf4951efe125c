//! The programs that the tests need and Debian does not have: CoreDNS, and Kubernetes' API server with etcd.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::Context;

use crate::{command, host, image};

const PACKAGES: [&str; 4] = ["coredns", "etcd", "kubernetes-server", "kubernetes-client"];

/// The folder that holds them. Installs them from conda-forge if the cache has none.
pub fn ensure() -> anyhow::Result<PathBuf> {
    let prefix = Path::new(image::CACHE).join("conda-forge");
    fs::create_dir_all(image::CACHE)?;
    let lock = File::create(prefix.with_extension("lock"))?;
    lock.lock()?;
    let done = prefix.join("installed");
    if fs::read_to_string(&done).ok() != Some(PACKAGES.join(" ")) {
        let installer = ["micromamba", "mamba", "conda"].into_iter().find(|installer| host::has(installer));
        let installer = installer.context(
            "the tests of CoreDNS and of the Kubernetes manifests need micromamba, mamba or conda on the PATH",
        )?;
        eprintln!("lab: installing {} from conda-forge, once, in {}", PACKAGES.join(", "), prefix.display());
        if prefix.exists() {
            fs::remove_dir_all(&prefix)?;
        }
        let mut create = Command::new(installer);
        create
            .args(["create", "--quiet", "--yes", "--override-channels", "--channel", "conda-forge", "--prefix"])
            .arg(&prefix)
            .args(PACKAGES);
        command::output(create.stdin(Stdio::null()))?;
        fs::write(done, PACKAGES.join(" "))?;
    }
    Ok(prefix.join("bin"))
}
