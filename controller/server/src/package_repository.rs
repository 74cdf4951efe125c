//! The agent's packages that the controller was given, and their download. They are no secret.

use std::cmp::Reverse;
use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::Context;
use axum::body::Body;
use axum::extract::Path;
use axum::http::StatusCode;
use stoker_model::digest;
use stoker_proto::{PackageRequest, package_list};
use tokio::fs::{self, File};
use tokio_util::io::ReaderStream;
use tonic::Status;

use super::status::internal;

/// A folder. It is read at each request, so a package can be added while the server runs.
#[derive(Clone)]
pub struct PackageRepository(pub PathBuf);

#[derive(Debug, PartialEq)]
struct Package {
    file: String,
    format: &'static str,
    /// As `uname -m` prints it.
    architecture: String,
    /// With the number of the build.
    version: String,
}

impl Package {
    fn named(file: &str) -> Option<Self> {
        if !file.chars().all(|c| c.is_ascii_alphanumeric() || "-_.+~".contains(c)) {
            return None;
        }
        let deb = || Some(("deb", file.strip_prefix("stoker-agent_")?.strip_suffix(".deb")?.split_once('_')?));
        let rpm = || Some(("rpm", file.strip_prefix("stoker-agent-")?.strip_suffix(".rpm")?.rsplit_once('.')?));
        let (format, (version, architecture)) = deb().or_else(rpm)?;
        let architecture = match architecture {
            "amd64" => "x86_64",
            "arm64" => "aarch64",
            other => other,
        };
        Some(Self { file: file.into(), format, architecture: architecture.into(), version: version.into() })
    }

    fn age(&self) -> Reverse<Vec<u64>> {
        Reverse(self.version.split(|c: char| !c.is_ascii_digit()).flat_map(str::parse).collect())
    }

    fn fits(&self, wanted: &PackageRequest) -> bool {
        let without_build = self.version.rsplit_once('-').map(|(version, _)| version);
        (self.format, &self.architecture) == (&wanted.format, &wanted.architecture)
            && (self.version == wanted.version || without_build == Some(&wanted.version))
    }
}

impl PackageRepository {
    /// The newest first.
    async fn packages(&self) -> anyhow::Result<Vec<Package>> {
        let mut entries = match fs::read_dir(&self.0).await {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.with_context(|| format!("cannot read {}", self.0.display()))?,
        };
        let mut packages = Vec::new();
        while let Some(entry) = entries.next_entry().await? {
            packages.extend(entry.file_name().to_str().and_then(Package::named));
        }
        packages.sort_by_key(|package| (package.age(), package.file.clone()));
        Ok(packages)
    }

    pub async fn describe(&self) -> anyhow::Result<Vec<package_list::Package>> {
        let mut described = Vec::new();
        for Package { file, format, architecture, .. } in self.packages().await? {
            let digest = digest::of(fs::read(self.0.join(&file)).await.with_context(|| format!("cannot read {file}"))?);
            described.push(package_list::Package { file, format: format.into(), architecture, digest });
        }
        Ok(described)
    }

    pub async fn matching(&self, wanted: &PackageRequest) -> Result<ReaderStream<File>, Status> {
        let packages = self.packages().await.map_err(internal)?;
        let Some(package) = packages.iter().find(|package| package.fits(wanted)) else {
            let PackageRequest { format, architecture, version } = wanted;
            return Err(Status::not_found(format!(
                "the controller has no {format} of the agent {version} for {architecture}; put one in {}",
                self.0.display()
            )));
        };
        Ok(self.open(package).await?)
    }

    async fn open(&self, package: &Package) -> std::io::Result<ReaderStream<File>> {
        Ok(ReaderStream::with_capacity(File::open(self.0.join(&package.file)).await?, 64 << 10))
    }

    /// `GET /packages/FILE`, for a machine that has no agent yet.
    pub fn routes(self) -> axum::Router {
        let download = async move |Path(file): Path<String>| {
            let package = Package::named(&file).ok_or(StatusCode::NOT_FOUND)?;
            self.open(&package).await.map(Body::from_stream).map_err(|_| StatusCode::NOT_FOUND)
        };
        axum::Router::new().route("/packages/{file}", axum::routing::get(download))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_agents_package_has_a_name_here() {
        let deb = Package::named("stoker-agent_1.10.0-2_amd64.deb").unwrap();
        let rpm = Package::named("stoker-agent-1.9.0-1.x86_64.rpm").unwrap();
        assert_eq!((deb.format, rpm.format, &deb.architecture), ("deb", "rpm", &rpm.architecture));
        assert!(deb.age() < rpm.age());
        let fits = |version: &str| {
            deb.fits(&PackageRequest { format: "deb".into(), architecture: "x86_64".into(), version: version.into() })
        };
        assert_eq!(["1.10.0", "1.10.0-2", "1.10.0-1", "1.1", ""].map(fits), [true, true, false, false, false]);
        for file in [
            "admin.toml",
            "stoker-controller_1-1_amd64.deb",
            "stoker-agent_/../../x_amd64.deb",
            "stoker-agent_1_a b.deb",
        ] {
            assert_eq!(Package::named(file), None);
        }
    }
}
