//! Keeps needrestart away from running steps and from the services that steps declare.
//!
//! On Ubuntu, needrestart restarts every service whose libraries an upgrade has replaced. That would end a running
//! step, and would restart a service on all nodes at once.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use stoker_io::durable;

use crate::ledger::Ledger;

/// For every process that a step starts. needrestart's hook in apt then does nothing.
pub const SUSPEND: (&str, &str) = ("NEEDRESTART_SUSPEND", "1");

const FOLDER: &str = "/etc/needrestart/conf.d";

/// Writes the settings for upgrades that no step has started, if the node has needrestart and they have changed. A
/// failure is no reason to fail a step.
pub fn configure(ledger: &Ledger) {
    let path = Path::new(FOLDER).join("stoker.conf");
    if !Path::new(FOLDER).is_dir() {
        return;
    }
    let text = settings(ledger);
    let write = || durable::put_in_place(durable::draft_with_mode(&path, &text, 0o644)?, &path);
    if fs::read(&path).ok().as_deref() != Some(text.as_bytes())
        && let Err(error) = write()
    {
        tracing::warn!("cannot write {}: {error}", path.display());
    }
}

/// The file is Perl. A socket or an umbrella stands for the service of its name, and for that one's instances.
fn settings(ledger: &Ledger) -> String {
    let units = ledger.steps.values().flat_map(|record| &record.units).map(|unit| ledger.real_name(unit));
    let stems: BTreeSet<_> = units.filter_map(|unit| Some(unit.rsplit_once('.')?.0)).collect();
    let escape = |byte: u8| match byte {
        b'-' | b'_' => char::from(byte).into(),
        _ if byte.is_ascii_alphanumeric() => char::from(byte).into(),
        _ => format!("\\x{byte:02x}"),
    };
    let patterns =
        stems.iter().map(|stem| format!(r"^{}(\@.*)?\.service$", String::from_iter(stem.bytes().map(escape))));
    let mut text =
        String::from("# Written by Stoker, which overwrites changes. Only a deployment restarts these services.\n");
    for pattern in ["^stoker-step-".to_owned()].into_iter().chain(patterns) {
        text += &format!("$nrconf{{override_rc}}{{qr({pattern})}} = 0;\n");
    }
    text
}
