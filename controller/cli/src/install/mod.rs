//! Ways to put the agent on a machine and enrol it. Each has the machine run a shell script.

pub mod cloud_init;
mod packages;
pub mod ssh;

use crate::{Failure, Outcome};

/// No message shows the URL, which may hold a password.
fn check_controller_proxy(url: Option<&str>) -> Outcome {
    let is_whole = |url: &str| packages::is_word(url) && stoker_io::proxy::Proxy::new(url).is_ok();
    match url {
        Some(url) if !is_whole(url) => Err(Failure::BadInput(
            "--controller-proxy takes http://[USER:PASSWORD@]HOST:PORT, with the password percent-encoded".into(),
        )),
        _ => Ok(()),
    }
}

/// A command that writes a file. No line of the content may be the word that ends it.
fn here_document(path: &str, content: &str) -> String {
    let lines: String = content.lines().map(|line| format!("{line}\n")).collect();
    format!("cat >{path} <<'STOKER_END_OF_FILE'\n{lines}STOKER_END_OF_FILE")
}
