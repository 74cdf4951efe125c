//! `node add`: installs and enrols the agent through the operator's own `ssh`.

use std::io::{ErrorKind, IsTerminal};
use std::process::Stdio;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use serde_json::json;
use stoker_proto::{Nothing, RevokeTokenRequest};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use super::{check_controller_proxy, here_document, packages};
use crate::arguments::{AddNodes, NewToken};
use crate::client::Client;
use crate::{Failure, Outcome, fleet, text};

/// How many machines are worked on at once.
const PARALLEL: usize = 16;

/// The script comes on standard input, so the token in it is on no command line.
const REMOTE_COMMAND: &str = r#"sh -c 'if [ "$(id -u)" = 0 ]; then exec sh -s; else exec sudo -n sh -s; fi'"#;

/// Starts the line on which the script gives the node's name.
const NAME_PREFIX: &str = "stoker-node: ";

/// The script prints this line for a machine that is one of this controller's nodes already.
const WAS_ENROLLED: &str = "stoker-was-enrolled";

/// It outlasts a wait for the package manager's lock.
const TOKEN_LIFE: Duration = Duration::from_secs(30 * 60);

struct Added {
    node: String,
    was_enrolled: bool,
}

pub async fn add(mut client: Client, mut options: AddNodes, json: bool) -> Outcome {
    fleet::labels(options.labels.clone())?;
    check_controller_proxy(options.controller_proxy.as_deref())?;
    let offered = client.api.list_packages(Nothing {}).await?.into_inner();
    // A machine that has the agent needs no package.
    let sources = match options.package_urls.is_empty() && offered.packages.is_empty() {
        true => String::new(),
        false => packages::sources(&options.package_urls, &offered).map_err(Failure::BadInput)?,
    };
    let mut files = vec![here_document("packages", &sources), here_document("authority.pem", &offered.authority)];
    files.extend(options.controller_proxy.as_deref().map(|proxy| here_document("controller-proxy", proxy)));
    let files = files.join("\n");
    let mut seen = std::collections::HashSet::new();
    options.machines.retain(|machine| seen.insert(machine.clone()));
    // Several prompts at once could not be told apart.
    let may_prompt = options.machines.len() == 1 && std::io::stdin().is_terminal();

    let add = async |machine: &String| {
        let added = add_one(client.clone(), machine, &options.labels, &files, may_prompt).await?;
        match &added {
            Ok(Added { node, was_enrolled: false }) => {
                text::say(format!("{machine}: is the node {}", text::harmless(node)))
            }
            Ok(Added { node, was_enrolled: true }) => text::say(format!(
                "{machine}: is already the node {}, and keeps its labels; `controller node label` changes them",
                text::harmless(node)
            )),
            Err(cause) => text::say(format!("{machine}: failed: {}", text::harmless(cause))),
        }
        Outcome::Ok(added)
    };
    let results: Vec<_> = stream::iter(&options.machines).map(add).buffered(PARALLEL).collect().await;
    let results: Vec<_> = results.into_iter().collect::<Outcome<_>>()?;
    let added = results.iter().flatten().count();
    if json {
        let describe = |(machine, result): (&String, &Result<Added, String>)| {
            let added = result.as_ref().ok();
            json!({"machine": machine, "node": added.map(|it| &it.node), "was_enrolled": added.is_some_and(|it| it.was_enrolled), "error": result.as_ref().err()})
        };
        text::print_json(&options.machines.iter().zip(&results).map(describe).collect())?;
    } else {
        text::print(format!("Added {added} of {}.", text::count(results.len(), "machine")))?;
    }
    if added == results.len() { Ok(()) } else { Err(Failure::Exit(1)) }
}

/// The inner error is why this machine has failed. Its token admits one machine, and is revoked afterwards.
async fn add_one(
    mut client: Client,
    machine: &str,
    labels: &[(String, String)],
    files: &str,
    may_prompt: bool,
) -> Outcome<Result<Added, String>> {
    let token = NewToken { labels: labels.into(), uses: Some(1), ttl: TOKEN_LIFE };
    let token = fleet::create_token(&mut client, token).await?.text;
    let added = run(machine, &script(files, &token), may_prompt).await;
    if let Err(status) = client.api.revoke_token(RevokeTokenRequest { token }).await {
        text::warn(format!("the token for {machine} is not revoked: {}", crate::client::cause(&status)));
    }
    added
}

/// The shell reads the whole group before it runs any of it, so no command in it can read the rest as its input.
fn script(files: &str, token: &str) -> String {
    let token = here_document("join-token", token);
    let steps = concat!(include_str!("package.sh"), include_str!("ssh.sh"));
    format!(
        "{{\nset -eu\nfolder=$(mktemp -d)\ntrap 'rm -r \"$folder\"' EXIT\ntrap 'exit 1' HUP INT TERM PIPE\ncd \"$folder\"\n{files}\n{token}\n{steps}}} </dev/null 2>&1\n"
    )
}

async fn run(machine: &str, script: &str, may_prompt: bool) -> Outcome<Result<Added, String>> {
    let failed = |error: std::io::Error| match error.kind() {
        ErrorKind::NotFound => Failure::BadInput("there is no `ssh` on the PATH; install it".into()),
        _ => Failure::Failed(format!("cannot run `ssh`: {error}")),
    };
    let mut ssh = Command::new("ssh");
    if !may_prompt {
        ssh.args(["-o", "BatchMode=yes", "-o", "ConnectTimeout=30"]);
    }
    ssh.args(["-T", "--", machine, REMOTE_COMMAND]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut ssh = ssh.kill_on_drop(true).spawn().map_err(failed)?;
    if let Some(mut input) = ssh.stdin.take() {
        // If `ssh` has ended already, its own message says why.
        let _ = input.write_all(script.as_bytes()).await;
    }
    let ended = ssh.wait_with_output().await.map_err(failed)?;
    let printed = String::from_utf8_lossy(&[ended.stderr, ended.stdout].concat()).into_owned();
    let name = if ended.status.success() {
        printed.lines().rev().find_map(|line| line.strip_prefix(NAME_PREFIX))
    } else {
        None
    };
    let last_lines = || {
        let lines: Vec<_> = printed.lines().filter(|line| !line.trim().is_empty() && *line != WAS_ENROLLED).collect();
        if lines.is_empty() {
            format!("`ssh` has ended with {}", ended.status)
        } else {
            lines[lines.len().saturating_sub(4)..].join("\n  ")
        }
    };
    let was_enrolled = printed.lines().any(|line| line == WAS_ENROLLED);
    let added = name.map(|node| Added { node: node.into(), was_enrolled });
    // The agent's advice for a name that is taken is for `stoker-agent join`.
    let advice =
        if printed.contains("--name") { "\n  For `node add`, give the machine a host name of its own." } else { "" };
    Ok(added.ok_or_else(|| last_lines() + advice))
}
