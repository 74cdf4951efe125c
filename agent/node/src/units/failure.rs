//! Says why a unit is not up, from its status and its journal.

use std::time::{SystemTime, UNIX_EPOCH};

use crate::attempt::{Failure, Tail, ending};
use crate::systemd::{Activity, Exit, UnitStatus};

/// `what` is a sentence about the unit, to which the cause is added.
pub fn failure(what: &str, status: &UnitStatus, since: SystemTime) -> Failure {
    let exit = if status.activity == Activity::Up { None } else { status.exit };
    let cause = match (exit, status.result.as_str()) {
        (Some(Exit::Status(203)), _) => {
            format!(": its program {} is missing or cannot be executed (status 203)", status.program)
        }
        (Some(Exit::Status(status @ (216 | 217))), _) => {
            format!(": its user or group does not exist (status {status})")
        }
        (_, "oom-kill") => ": it ran out of memory, and the kernel killed it".into(),
        (Some(exit), "success" | "exit-code" | "signal" | "core-dump") => format!(": it {}", ending(exit)),
        (_, "success" | "") if status.activity == Activity::Down => {
            ": its process ended, or a unit or condition that it needs failed".into()
        }
        (_, "success" | "") => String::new(),
        (_, result) => format!(": systemd's result is {result}"),
    };
    Failure::failed(format!("{what}{cause}")).with_exit(exit).with_tail(journal(since, [status.name.as_str()]))
}

/// The last lines that the units have logged since then.
pub fn journal<'u>(since: SystemTime, units: impl IntoIterator<Item = &'u str>) -> String {
    let journalctl = || {
        let mut command = std::process::Command::new("journalctl");
        command.args(["--no-pager", "--quiet"]);
        command
    };
    let since = since.duration_since(UNIX_EPOCH).unwrap_or_default();
    let read = journalctl().arg("--sync").output().and_then(|_| {
        journalctl()
            .args([
                "--output=cat",
                // With `--since`, `--lines` would give the first lines and not the last.
                &format!("--since=@{}.{:06}", since.as_secs(), since.subsec_micros()),
            ])
            .args(units.into_iter().map(|unit| format!("--unit={unit}")))
            .output()
    });
    match read {
        Ok(output) if !output.status.success() => {
            format!("(cannot read the journal: {})", String::from_utf8_lossy(&output.stderr).trim())
        }
        Ok(output) => {
            let mut tail = Tail::default();
            tail.push(&output.stdout);
            tail.into_text()
        }
        Err(error) => format!("(cannot read the journal: {error})"),
    }
}
