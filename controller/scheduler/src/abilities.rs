//! Whether a node's agent can carry a job out.

use stoker_plan::Facts;
use stoker_proto::{Job, job};

/// Says why not, if it cannot.
pub fn check(job: &Job, facts: &Facts) -> Result<(), String> {
    let step = if let Some(job::Work::Apply(step)) = &job.work { Some(step) } else { None };
    let needs = [
        ("packages", step.is_some_and(|step| !step.packages.is_empty())),
        ("containers", step.is_some_and(|step| step.services.iter().any(|service| !service.image.is_empty()))),
        ("confirm", job.confirm_ms > 0),
        ("drain", !job.drain.is_empty()),
        ("reboot", job.reboot),
        ("linger", job.lingers()),
        ("retire", matches!(job.work, Some(job::Work::Retire(_)))),
    ];
    match needs.iter().find(|(ability, needed)| *needed && !facts.abilities.iter().any(|has| has == ability)) {
        None => Ok(()),
        Some((ability, _)) => Err(format!(
            "its agent, version {}, cannot do `{ability}`, so nothing of the step was applied; upgrade it with the module upgrade-agent",
            facts.agent_version
        )),
    }
}
