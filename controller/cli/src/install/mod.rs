//! Ways to put the agent on a machine and enrol it. Each has the machine run a shell script.

pub mod cloud_init;
mod packages;
pub mod ssh;

/// A command that writes a file. No line of the content may be the word that ends it.
fn here_document(path: &str, content: &str) -> String {
    let lines: String = content.lines().map(|line| format!("{line}\n")).collect();
    format!("cat >{path} <<'STOKER_END_OF_FILE'\n{lines}STOKER_END_OF_FILE")
}
