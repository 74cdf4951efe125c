//! Runs a script outside any attempt, such as a `run` check after its deployment.
//!
//! The script gets a process of its own, `stoker-agent script`, which answers for all that the script starts. The request
//! goes to that process's input and the ending comes from its output, both as JSON.

use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use stoker_model::protocol::ScriptEnding;
use stoker_model::step::Shell;
use tokio::io::AsyncWriteExt;

use crate::attempt::{Failure, Scripts};

/// How many of a failing script's last lines go into its message.
const SHOWN_LINES: usize = 3;

#[derive(Deserialize, Serialize)]
pub struct Request {
    /// What messages call the script.
    pub subject: String,
    pub text: String,
    pub shell: Shell,
    pub limit: Duration,
}

pub async fn run(request: &Request) -> ScriptEnding {
    let run = async {
        let mut command = tokio::process::Command::new("/proc/self/exe");
        command.arg("script").env_remove("NOTIFY_SOCKET");
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        child.stdin.take().context("it has no input")?.write_all(&serde_json::to_vec(request)?).await?;
        let output = child.wait_with_output().await?;
        ensure!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr).trim().trim_start_matches("error: ")
        );
        Ok(serde_json::from_slice(&output.stdout)?)
    };
    run.await.unwrap_or_else(|error| ScriptEnding::Failed(format!("cannot run {}: {error:#}", request.subject)))
}

/// `stoker-agent script`.
pub async fn serve() -> anyhow::Result<()> {
    let Request { subject, text, shell, limit } = serde_json::from_reader(std::io::stdin().lock())?;
    let scratch = tempfile::Builder::new()
        .prefix("stoker-script-")
        .permissions(PermissionsExt::from_mode(0o711))
        .tempdir_in("/run")?;
    let script = Scripts::new(scratch.path().into()).command(&text, &shell)?;
    // The script's path is new each time, and would make one failure look like many.
    let describe = |failure: &Failure| with_last_lines(failure).replace(&format!("{}/", scratch.path().display()), "");
    let mut has_timed_out = false;
    let overdue = async {
        tokio::time::sleep(limit).await;
        has_timed_out = true;
        Failure::failed(format!("{subject} did not end within {}", humantime::format_duration(limit)))
    };
    let ending = match script.command.run(&subject, None, overdue).await {
        Ok(()) => ScriptEnding::Succeeded,
        Err(failure) if has_timed_out => ScriptEnding::TimedOut(describe(&failure)),
        Err(failure) => ScriptEnding::Failed(describe(&failure)),
    };
    Ok(serde_json::to_writer(std::io::stdout(), &ending)?)
}

fn with_last_lines(failure: &Failure) -> String {
    let lines: Vec<_> = failure.tail().lines().filter(|line| !line.trim().is_empty()).collect();
    match &lines[lines.len().saturating_sub(SHOWN_LINES)..] {
        [] => failure.message().into(),
        last => format!("{}: {}", failure.message(), last.join("\n")),
    }
}
