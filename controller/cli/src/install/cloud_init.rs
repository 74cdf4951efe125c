//! `cloud-init`: user data that takes a bare machine to an enrolled node.

use serde_json::json;
use stoker_client::shown;
use stoker_proto::Nothing;

use super::packages::{is_word, sources};
use super::{check_controller_proxy, here_document};
use crate::client::Client;
use crate::{Failure, Outcome, arguments, fleet, text};

/// Where the script works, and finds what it needs.
const FOLDER: &str = "/var/lib/stoker-bootstrap";

pub async fn print(mut client: Client, options: arguments::CloudInit, json: bool) -> Outcome {
    let offered = client.api.list_packages(Nothing {}).await?.into_inner();
    let sources = sources(&options.package_urls, &offered).map_err(Failure::BadInput)?;
    if options.proxy.as_deref().is_some_and(|proxy| !is_word(proxy) || !proxy.contains("://")) {
        return Err(Failure::BadInput("--proxy takes a URL, with any password percent-encoded".into()));
    }
    check_controller_proxy(options.controller_proxy.as_deref())?;
    let created = fleet::create_token(&mut client, options.token).await?;
    let expires_at = shown::time(created.token.unwrap_or_default().expires_at);
    let mut files = vec![
        ("/etc/systemd/system/stoker-bootstrap.service".to_owned(), "0644", include_str!("bootstrap.service")),
        (
            format!("{FOLDER}/bootstrap.sh"),
            "0600",
            concat!(include_str!("package.sh"), "\n", include_str!("bootstrap.sh")),
        ),
        (format!("{FOLDER}/packages"), "0600", &sources),
        (format!("{FOLDER}/authority.pem"), "0600", &offered.authority),
        (format!("{FOLDER}/join-token"), "0600", &created.text),
    ];
    files.extend(options.proxy.as_deref().map(|proxy| (format!("{FOLDER}/proxy"), "0600", proxy)));
    files
        .extend(options.controller_proxy.as_deref().map(|proxy| (format!("{FOLDER}/controller-proxy"), "0600", proxy)));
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
/// Each file is a path, a mode and a content.
fn user_data(files: &[(String, &str, &str)], expires_at: &str) -> String {
    let mut lines = vec![
        "#!/bin/sh".to_owned(),
        format!("# Installs Stoker's agent and enrols it. The join token in here admits machines until {expires_at}."),
        "set -eu".into(),
        format!("mkdir -p {FOLDER}"),
        "umask 077".into(),
    ];
    for (path, mode, content) in files {
        lines.push(format!("\n{}", here_document(path, content)));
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
