//! `cloud-init`: user data that takes a bare machine to an enrolled node.

use serde_json::json;
use stoker_client::shown;
use stoker_proto::{Nothing, PackageList};

use super::client::Client;
use super::{Failure, Outcome, arguments, fleet, text};

/// Where the script works, and finds what it needs.
const FOLDER: &str = "/var/lib/stoker-bootstrap";

/// Ends each here-document of the user data.
const END_OF_FILE: &str = "STOKER_END_OF_FILE";

pub async fn print(mut client: Client, options: arguments::CloudInit, json: bool) -> Outcome {
    let offered = client.api.list_packages(Nothing {}).await?.into_inner();
    let sources = sources(&options.package_urls, &offered).map_err(Failure::BadInput)?;
    if options.proxy.as_deref().is_some_and(|proxy| !is_word(proxy) || !proxy.contains("://")) {
        return Err(Failure::BadInput("--proxy takes a URL, with any password percent-encoded".into()));
    }
    let created = fleet::create_token(&mut client, options.token).await?;
    let expires_at = shown::time(created.token.unwrap_or_default().expires_at);
    let mut files = vec![
        ("/etc/systemd/system/stoker-bootstrap.service".to_owned(), "0644", include_str!("bootstrap.service")),
        (format!("{FOLDER}/bootstrap.sh"), "0600", include_str!("bootstrap.sh")),
        (format!("{FOLDER}/packages"), "0600", &sources),
        (format!("{FOLDER}/authority.pem"), "0600", &offered.authority),
        (format!("{FOLDER}/join-token"), "0600", &created.text),
    ];
    files.extend(options.proxy.as_deref().map(|proxy| (format!("{FOLDER}/proxy"), "0600", proxy)));
    let user_data = user_data(&files, &expires_at);
    if json {
        text::print_json(&json!({"user_data": user_data, "expires_at": expires_at}))
    } else {
        text::print(user_data)
    }
}

/// A shell script, which cloud-init runs whatever else it is given. A `#cloud-config` would be merged with the others:
/// a later part would replace its lists, and its own would replace those of the vendor data.
///
/// Each file is a path, a mode and a content, no line of which is [`END_OF_FILE`].
fn user_data(files: &[(String, &str, &str)], expires_at: &str) -> String {
    let mut lines = vec![
        "#!/bin/sh".to_owned(),
        format!("# Installs Stoker's agent and enrols it. The join token in here admits machines until {expires_at}."),
        "set -eu".into(),
        format!("mkdir -p {FOLDER}"),
        "umask 077".into(),
    ];
    for (path, mode, content) in files {
        lines.push(format!("\ncat >{path} <<'{END_OF_FILE}'"));
        lines.extend(content.lines().map(String::from));
        lines.push(END_OF_FILE.into());
        lines.push(format!("chmod {mode} {path}"));
    }
    lines.extend([
        "\n# The boot waits a minute at most for the first try, which removes this file when it ends.".into(),
        format!("touch {FOLDER}/awaited"),
        "systemctl enable --now --no-block stoker-bootstrap.service".into(),
        format!("timeout 60 sh -c 'while [ -f {FOLDER}/awaited ]; do sleep 0.2; done' || rm -f {FOLDER}/awaited"),
    ]);
    lines.join("\n")
}

fn is_word(text: &str) -> bool {
    text.chars().all(|character| character.is_ascii_graphic())
}

/// The script's table: on each line a format, an architecture or `any`, a digest or `-`, who serves it, and a URL.
fn sources(urls: &[String], offered: &PackageList) -> Result<String, String> {
    if !urls.is_empty() {
        return urls.iter().map(|url| outside(url, offered)).collect();
    }
    if offered.packages.is_empty() {
        return Err(
            "the controller has no packages of the agent; start it with --packages DIR, or give --package-url".into()
        );
    }
    let mut seen = std::collections::HashSet::new();
    let newest = offered.packages.iter().filter(|package| seen.insert((&package.format, &package.architecture)));
    let lines = newest.flat_map(|package| {
        offered.addresses.iter().map(move |address| {
            let format = &package.format;
            let architecture = &package.architecture;
            let digest = &package.digest;
            let file = &package.file;
            format!("{format} {architecture} {digest} controller https://{address}/packages/{file}\n")
        })
    });
    Ok(lines.collect())
}

fn outside(given: &str, offered: &PackageList) -> Result<String, String> {
    let wrong = |what| format!("--package-url {what}");
    let (url, digest) = given.split_once("#sha256=").map_or((given, None), |(url, digest)| (url, Some(digest)));
    let file = url.split('?').next().and_then(|path| path.rsplit('/').next()).unwrap_or_default();
    let format = ["deb", "rpm"].into_iter().find(|format| file.rsplit_once('.').is_some_and(|(_, end)| end == *format));
    let is_web = is_word(url) && (url.starts_with("https://") || url.starts_with("http://"));
    let format = match format {
        Some(format) if is_web => format,
        _ => return Err(wrong("takes the http or https URL of a .deb or .rpm file")),
    };
    let architecture = [("x86_64", "amd64"), ("aarch64", "arm64")]
        .into_iter()
        .find(|(kernel, debian)| file.contains(kernel) || file.contains(debian))
        .map_or("any", |(kernel, _)| kernel);
    let known = offered.packages.iter().find(|package| package.file == file).map(|package| package.digest.as_str());
    let digest = match digest.or(known) {
        Some(digest) if hex::decode(digest).is_ok_and(|bytes| bytes.len() == 32) => digest.to_ascii_lowercase(),
        Some(_) => return Err(wrong("needs 64 hexadecimal digits after #sha256=")),
        None if url.starts_with("https://") => "-".into(),
        None => {
            return Err(wrong("needs https, or #sha256=HEX after it: otherwise anybody on the way could become root"));
        }
    };
    Ok(format!("{format} {architecture} {digest} other {url}\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_package_from_elsewhere_is_held_to_a_digest_or_comes_over_tls() {
        let line = |url: &str| outside(url, &PackageList::default());
        assert_eq!(
            line("https://a.test/agent_arm64.deb?key=1").unwrap(),
            "deb aarch64 - other https://a.test/agent_arm64.deb?key=1\n"
        );
        assert_eq!(
            line(&format!("http://a.test/a.rpm#sha256={}", "AB".repeat(32))).unwrap(),
            format!("rpm any {} other http://a.test/a.rpm\n", "ab".repeat(32))
        );
        for (url, cause) in [
            ("http://a.test/a.deb", "needs https"),
            ("https://a.test/a.deb#sha256=12", "64 hexadecimal"),
            ("https://a.test/", ".deb or .rpm"),
            ("file:///a.deb", "http or https"),
            ("https://a.test/\nruncmd:/a.deb", "http or https"),
        ] {
            assert!(line(url).unwrap_err().contains(cause), "{url}");
        }
    }
}
