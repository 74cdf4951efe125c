//! Downloads a file over HTTP, through the node's proxy. A download that breaks off goes on where it was.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow};
use stoker_io::{durable, http};
use stoker_model::step::Download;
use stoker_model::{Backoff, digest};
use ureq::Proxy;
use ureq::http::{StatusCode, Uri};

use crate::proxy;

/// A server that is silent for this long is asked again.
const SILENCE: Duration = Duration::from_secs(30);

/// How many tries in a row may bring no new byte.
const FRUITLESS_TRIES: u32 = 4;
const BETWEEN_TRIES: Backoff = Backoff { initial: Duration::from_millis(500), max: Duration::from_secs(5) };

/// A download leaves this much of the disk to the node's services. Only its server knows how large it is.
const RESERVE: u64 = 64 << 20;

enum DownloadError {
    /// Another try may help.
    Transient(anyhow::Error),
    Permanent(anyhow::Error),
}

/// It blocks. Afterwards `whole` has the content with the download's digest.
pub fn fetch(download: &Download, whole: &Path) -> anyhow::Result<()> {
    let uri: Uri = download.url.parse().context("its URL is not valid")?;
    let agent: ureq::Agent = http::client(SILENCE)
        .timeout_global(None)
        .timeout_connect(Some(SILENCE))
        .timeout_per_read(Some(SILENCE))
        .proxy(proxy_for(&uri, &proxy::variables()?).context("the node's proxy is not a valid URL")?)
        .build()
        .into();
    let part = whole.with_extension("download");
    loop {
        let was_resumed = length(&part) > 0;
        receive_all(&agent, &uri, &part)?;
        let found = digest::of_reader(File::open(&part)?)?;
        if found == download.digest {
            File::open(&part)?.sync_all()?;
            fs::rename(&part, whole)?;
            return Ok(durable::sync_parent(whole)?);
        }
        fs::remove_file(&part)?;
        // What an earlier attempt left may be from another URL, or may have been lost in a power cut.
        anyhow::ensure!(was_resumed, "what arrived has the sha256 {found}, and not {}", download.digest);
    }
}

fn length(path: &Path) -> u64 {
    fs::metadata(path).map_or(0, |metadata| metadata.len())
}

fn receive_all(agent: &ureq::Agent, uri: &Uri, part: &Path) -> anyhow::Result<()> {
    let mut most = length(part);
    let mut fruitless = 0;
    loop {
        match receive_rest(agent, uri, part) {
            Ok(()) => return Ok(()),
            Err(DownloadError::Permanent(error)) => {
                // It may have nearly filled the disk.
                durable::found(fs::remove_file(part))?;
                return Err(error);
            }
            Err(DownloadError::Transient(error)) => {
                fruitless = if length(part) > most { 0 } else { fruitless + 1 };
                most = most.max(length(part));
                if fruitless == FRUITLESS_TRIES {
                    return Err(error);
                }
                std::thread::sleep(BETWEEN_TRIES.delay(fruitless));
            }
        }
    }
}

fn receive_rest(agent: &ureq::Agent, uri: &Uri, part: &Path) -> Result<(), DownloadError> {
    let of_disk = |error: io::Error| DownloadError::Permanent(anyhow!(error).context("cannot store it"));
    let mut file = File::options().create(true).append(true).open(part).map_err(of_disk)?;
    let mut request = agent.get(uri);
    if let received @ 1.. = length(part) {
        request = request.header("Range", format!("bytes={received}-"));
    }
    let answer = request.call().map_err(|error| DownloadError::Transient(error.into()))?;
    match answer.status() {
        StatusCode::PARTIAL_CONTENT => {}
        // The server cannot resume.
        StatusCode::OK => file.set_len(0).map_err(of_disk)?,
        // All of it is here already.
        StatusCode::RANGE_NOT_SATISFIABLE => return Ok(()),
        status => {
            let error = anyhow!("the server answered {status}");
            let may_pass = status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS;
            return Err(if may_pass { DownloadError::Transient(error) } else { DownloadError::Permanent(error) });
        }
    }
    require_room(&file, answer.body().content_length().unwrap_or_default()).map_err(of_disk)?;
    let mut body = answer.into_body().into_reader();
    let mut buffer = vec![0; 256 << 10];
    loop {
        match body.read(&mut buffer).map_err(|error| DownloadError::Transient(error.into()))? {
            0 => return Ok(()),
            count => {
                require_room(&file, count as u64).map_err(of_disk)?;
                file.write_all(&buffer[..count]).map_err(of_disk)?;
            }
        }
    }
}

fn require_room(file: &File, size: u64) -> io::Result<()> {
    let disk = nix::sys::statvfs::fstatvfs(file)?;
    let free = disk.blocks_available().saturating_mul(disk.fragment_size());
    if free < size.saturating_add(RESERVE) {
        let message = format!("it would leave less than {} MiB free on the disk of the agent's state", RESERVE >> 20);
        return Err(io::Error::new(io::ErrorKind::StorageFull, message));
    }
    Ok(())
}

/// As curl picks it. A name in `no_proxy` stands for its subdomains too.
fn proxy_for(uri: &Uri, variables: &BTreeMap<String, String>) -> Result<Option<Proxy>, ureq::Error> {
    let setting = |name: &str| variables.get(name).filter(|value| !value.is_empty());
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']).to_lowercase();
    let is_exempt = |name: &str| {
        let name = name.trim().trim_start_matches("*.").trim_start_matches('.').to_lowercase();
        name == "*" || host == name || host.ends_with(&format!(".{name}"))
    };
    if setting("no_proxy").is_some_and(|names| names.split(',').any(is_exempt)) {
        return Ok(None);
    }
    let url = setting(&format!("{}_proxy", uri.scheme_str().unwrap_or_default())).or(setting("all_proxy"));
    url.map(|url| Proxy::new(url)).transpose()
}

/// Names a download in a message. A URL's password and query may be secret.
pub fn title(download: &Download) -> String {
    let uri: Uri = download.url.parse().unwrap_or_default();
    let server = uri.authority().and_then(|authority| authority.as_str().rsplit('@').next()).unwrap_or_default();
    format!("{}://{server}{}", uri.scheme_str().unwrap_or_default(), uri.path())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_proxy_is_that_of_the_scheme_unless_the_host_is_exempt() {
        let variables = [("https_proxy", "http://secure:1"), ("all_proxy", "socks5://any:2"), ("no_proxy", "a, .Lan")];
        let variables = variables.map(|(name, value)| (name.into(), value.into())).into();
        let through = |url: &str| proxy_for(&url.parse().unwrap(), &variables).unwrap().map(|proxy| proxy.port());
        let urls = ["https://b/", "http://b/", "https://a:8/", "http://x.lan/", "http://plan/"];
        assert_eq!(urls.map(through), [Some(1), Some(2), None, None, Some(2)]);
    }

    #[test]
    fn a_message_has_neither_the_password_nor_the_query() {
        let download = Download { url: "https://me:pw@example.com:8443/a.tgz?token=t".into(), ..Download::default() };
        assert_eq!(title(&download), "https://example.com:8443/a.tgz");
    }
}
