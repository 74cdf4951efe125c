//! Finds what systemd would skip in a service's files. It says so only in the journal, and a limit, a sandbox or a
//! variable that is silently missing is not what was deployed.

use stoker_model::step::{Form, Service, Step};

use crate::systemd::{Bus, UnitStatus};

/// Older releases drop a variable whose value has a control character, and write the whole value to the journal.
const TAKES_CONTROL_CHARACTERS: u32 = 248;

/// Why a unit that is not loaded cannot be used.
pub fn unusable(status: &UnitStatus) -> String {
    let unit = &status.name;
    match status.file.as_str() {
        "" => format!("systemd has no unit {unit}; install it first, or give the service an `exec`"),
        file => format!("systemd refuses {file}: {}", complaints(unit).join("; ")),
    }
}

pub fn verify_directives(service: &Service) -> anyhow::Result<()> {
    match complaints(&service.unit).iter().find(|line| skips_directive(line, service)) {
        Some(line) => anyhow::bail!("systemd does not understand a directive: {line}"),
        None => Ok(()),
    }
}

fn skips_directive(complaint: &str, service: &Service) -> bool {
    let is_ours = service.files.iter().any(|file| complaint.starts_with(&format!("{}:", file.path)));
    // systemd 239 says "Unknown lvalue 'X' in section 'Y'", and no more.
    is_ours && ["ignoring", "unknown lvalue"].iter().any(|sign| complaint.to_lowercase().contains(sign))
}

/// What systemd's own parser says about a unit's files. Nothing, where `systemd-analyze` is not installed.
fn complaints(unit: &str) -> Vec<String> {
    let output = std::process::Command::new("systemd-analyze")
        .args(["verify", "--man=no", "--", unit])
        .current_dir("/")
        .output();
    output.map(|output| String::from_utf8_lossy(&output.stderr).lines().map(Into::into).collect()).unwrap_or_default()
}

/// Call it before the step changes anything.
pub async fn verify_environments(step: &Step, bus: &Bus) -> anyhow::Result<()> {
    for service in &step.services {
        let Some(variable) = variable_with_control_character(service) else { continue };
        let version = bus.call(|systemd| async move { systemd.version().await }).await?;
        anyhow::ensure!(
            version >= TAKES_CONTROL_CHARACTERS,
            "{variable} in the `env` of {} has a carriage return or another control character, which systemd {version} \
             cannot pass on; remove it, or encode the value",
            service.unit
        );
    }
    Ok(())
}

/// The controller writes each variable as `NAME="VALUE"`, with a backslash before each quote and backslash in the value.
fn variable_with_control_character(service: &Service) -> Option<String> {
    let file = service.files.iter().find(|file| file.path.ends_with(".env"))?;
    let Form::Content(content) = &file.form else { return None };
    let mut bytes = content.iter().copied();
    loop {
        let name: Vec<_> = bytes.by_ref().take_while(|byte| *byte != b'"').collect();
        loop {
            match bytes.next()? {
                b'"' => break,
                b'\\' => drop(bytes.next()),
                b'\t' | b'\n' => {}
                byte if byte.is_ascii_control() => {
                    return Some(String::from_utf8_lossy(&name).trim_matches(['\n', '=']).into());
                }
                _ => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {

    use stoker_model::step::File;

    use super::*;

    fn service_with(path: &str, content: &str) -> Service {
        let file = File { path: path.into(), form: Form::Content(content.into()), ..File::default() };
        Service { files: vec![file], ..Service::default() }
    }

    #[test]
    fn an_unknown_directive_is_recognised_in_the_words_of_each_release() {
        let service = service_with("/etc/a.service", "");
        for complaint in [
            "/etc/a.service:5: Unknown lvalue 'Memory' in section 'Service'",
            "/etc/a.service:5: Unknown key name 'Memory' in section 'Service', ignoring.",
        ] {
            assert!(skips_directive(complaint, &service), "{complaint}");
        }
        assert!(!skips_directive("/etc/b.service:5: Unknown lvalue 'Memory' in section 'Service'", &service));
    }

    #[test]
    fn the_variable_with_a_control_character_is_named_and_no_part_of_a_value() {
        let found = |content| variable_with_control_character(&service_with("/etc/stoker/services/a.env", content));
        assert_eq!(found("A=\"tab\tand\nline\"\n"), None);
        assert_eq!(found("A=\"\\\\\"\nKEY=\"secret\\\"\nB=\\\"x\r\n\"\nC=\"\"\n").as_deref(), Some("KEY"));
    }
}
