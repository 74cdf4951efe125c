//! The result of a command from `controller exec`. Its log holds only its output, so all else goes into the message.

use stoker_model::protocol::{Outcome, Report};

use crate::journal::{COMMAND_OUTPUT, Log, Lost};

/// Fails a command whose output is not all there, since a reader would take the part for the whole. The exit status
/// stays the command's own.
pub fn account_for_output(mut report: Report, log: &mut Log) -> Report {
    let (lost, notes) = log.end_command();
    let loss = describe(&lost);
    if loss.is_some() && report.outcome == Outcome::Changed {
        report.outcome = Outcome::Failed;
    }
    let own = Some(report.message).filter(|message| !message.is_empty());
    report.message = own.into_iter().chain(loss).chain(notes).collect::<Vec<_>>().join("; ");
    report
}

fn describe(lost: &Lost) -> Option<String> {
    let total = lost.beyond_limit + lost.not_stored;
    let cause = if lost.not_stored > 0 {
        "the node could not store them; make room on the disk that holds the agent's state folder".into()
    } else {
        format!(
            "`exec` keeps {} MiB; have the command print less, or write to a file on the node and read that in parts",
            COMMAND_OUTPUT >> 20
        )
    };
    (total > 0).then(|| format!("the last {total} bytes of the output are lost, since {cause}"))
}
