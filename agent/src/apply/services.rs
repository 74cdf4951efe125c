//! Starts and stops a step's services, and proves that they stay up.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Context;
use stoker_proto::Service;

use super::failure::{Failure, ending};
use super::tail::Tail;
use crate::journal::Log;
use crate::survey::Action;
use crate::systemd::{Activity, Bus, Enablement, UnitStatus, Verb};

/// How often services are looked at while they settle. A restart in between shows in the invocation id.
const GLANCE: Duration = Duration::from_millis(100);

/// The services that must stay up, each as it was just after its start.
pub struct Services<'a> {
    bus: &'a Bus,
    since: SystemTime,
    watched: Vec<(&'a str, UnitStatus)>,
}

impl<'a> Services<'a> {
    pub fn new(bus: &'a Bus) -> Self {
        Self { bus, since: SystemTime::now(), watched: Vec::new() }
    }

    /// Carries out the action, and gives the id of the start that the service is then in.
    pub async fn act(
        &mut self,
        service: &'a Service,
        before: &UnitStatus,
        action: &Action,
        log: &mut Log,
    ) -> Result<String, Failure> {
        let unit = service.unit.as_str();
        self.set_boot(unit, before, !service.stopped).await?;
        let (verb, note) = match action {
            Action::Keep => (None, String::new()),
            Action::Stop => (Some(Verb::Stop), format!("stopping {unit}")),
            Action::Start => (Some(Verb::Restart), format!("starting {unit}")),
            Action::Restart(reason) => (Some(Verb::Restart), format!("restarting {unit}: {reason}")),
            Action::Reload(reason) => (Some(Verb::Reload), format!("reloading {unit}: {reason}")),
        };
        let done = match verb {
            Some(verb) => {
                log.note(note);
                self.run(verb, unit, before).await?
            }
            None => true,
        };
        let status = self.bus.status(unit).await?;
        if service.stopped {
            return if status.activity == Activity::Down {
                Ok(String::new())
            } else {
                Err(self.failure(unit, "did not stop", &status))
            };
        }
        if !done || !status.running() {
            return Err(self.failure(
                unit,
                if let Action::Reload(_) = action { "did not reload" } else { "did not start" },
                &status,
            ));
        }
        self.watched.push((unit, status.clone()));
        Ok(status.invocation)
    }

    pub async fn set_boot(&self, unit: &str, status: &UnitStatus, should_start: bool) -> anyhow::Result<()> {
        if !status.boot_differs(should_start) {
            return Ok(());
        }
        anyhow::ensure!(
            status.enablement != Enablement::Masked,
            "{unit} is masked; unmask it, or take it out of the step"
        );
        anyhow::ensure!(!should_start || status.loaded, "{}", unusable(unit, status));
        self.bus
            .call(|systemd| async move {
                if should_start { systemd.enable(unit, status).await } else { systemd.disable(unit).await }
            })
            .await
    }

    pub async fn run(&self, verb: Verb, unit: &str, before: &UnitStatus) -> anyhow::Result<bool> {
        let reset_failed = || self.bus.call(|systemd| async move { systemd.reset_failed(unit).await });
        // Otherwise an earlier crash loop could use up the start limit of the fix.
        reset_failed().await?;
        let stopping = matches!(verb, Verb::Stop);
        if stopping && before.activity == Activity::Down && !before.loaded {
            return Ok(true);
        }
        let done = self
            .bus
            .run(verb, unit, before)
            .await
            .with_context(|| format!("systemd refused to {} {unit}", if stopping { "stop" } else { "start" }))?;
        if stopping {
            reset_failed().await?;
        }
        Ok(done)
    }

    /// Runs `proof` while the services stay in the start that they were in. Fails as soon as one does not.
    pub async fn stay_up_through(&self, proof: impl Future<Output = Result<(), Failure>>) -> Result<(), Failure> {
        let watch = async {
            loop {
                tokio::time::sleep(GLANCE).await;
                if let Err(failure) = self.verify().await {
                    return failure;
                }
            }
        };
        let proved = tokio::select! {
            failure = watch => return Err(failure),
            proved = proof => proved,
        };
        self.verify().await?;
        // When a `tcp` or `http` check fails, the services' own words are the best clue.
        proved.map_err(|failure| match failure.has_tail() || self.watched.is_empty() {
            true => failure,
            false => failure.with_tail(self.journal(self.watched.iter().map(|(unit, _)| *unit))),
        })
    }

    async fn verify(&self) -> Result<(), Failure> {
        for (unit, started) in &self.watched {
            let now = self.bus.status(unit).await?;
            if now.invocation != started.invocation && now.running() {
                return Err(Failure::failed(format!("{unit} did not stay up: it was restarted"))
                    .with_tail(self.journal([*unit])));
            }
            if now.activity != started.activity {
                return Err(self.failure(unit, "did not stay up", &now));
            }
        }
        Ok(())
    }

    fn failure(&self, unit: &str, what: &str, status: &UnitStatus) -> Failure {
        let exit = status.exit.filter(|_| status.activity != Activity::Up);
        let cause = match (exit, status.result.as_str()) {
            (Some(crate::systemd::Exit::Status(203)), _) => {
                format!(": its program {} is missing or cannot be executed (status 203)", status.program)
            }
            (Some(crate::systemd::Exit::Status(status @ (216 | 217))), _) => {
                format!(": its user or group does not exist (status {status})")
            }
            (Some(exit), "success" | "exit-code" | "signal" | "core-dump") => format!(": it {}", ending(exit)),
            (_, "success" | "") if status.activity == Activity::Down => {
                ": its process ended, or a unit or condition that it needs failed".into()
            }
            (_, "success" | "") => String::new(),
            (_, result) => format!(": systemd's result is {result}"),
        };
        Failure::failed(format!("{unit} {what}{cause}")).with_exit(exit).with_tail(self.journal([unit]))
    }

    /// The last lines that the units have logged since this step turned to its services.
    fn journal<'u>(&self, units: impl IntoIterator<Item = &'u str>) -> String {
        let journalctl = || {
            let mut command = std::process::Command::new("journalctl");
            command.args(["--no-pager", "--quiet"]);
            command
        };
        let since = self.since.duration_since(UNIX_EPOCH).unwrap_or_default();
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
            Ok(output) => {
                let mut tail = Tail::default();
                tail.push(&output.stdout);
                tail.into_text()
            }
            Err(error) => format!("(cannot read the journal: {error})"),
        }
    }
}

fn unusable(unit: &str, status: &UnitStatus) -> String {
    match status.file.as_str() {
        "" => format!("systemd has no unit {unit}; install it first, or give the service an `exec`"),
        file => format!("systemd refuses {file}: {}", complaints(unit).join("; ")),
    }
}

/// systemd skips a directive that it does not understand, and says so only in the journal. A limit or a sandbox that
/// is silently missing is not what was deployed.
pub fn verify_directives(service: &Service) -> anyhow::Result<()> {
    let ours = |line: &&String| service.files.iter().any(|file| line.starts_with(&format!("{}:", file.path)));
    match complaints(&service.unit).iter().filter(ours).find(|line| line.to_lowercase().contains("ignoring")) {
        Some(line) => anyhow::bail!("systemd does not understand a directive: {line}"),
        None => Ok(()),
    }
}

/// What systemd's own parser says about a unit's files. Nothing, where `systemd-analyze` is not installed.
fn complaints(unit: &str) -> Vec<String> {
    let output = std::process::Command::new("systemd-analyze")
        .args(["verify", "--man=no", "--", unit])
        .current_dir("/")
        .output();
    output.map(|output| String::from_utf8_lossy(&output.stderr).lines().map(Into::into).collect()).unwrap_or_default()
}
