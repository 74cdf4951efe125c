//! Whether a node's agent can carry a job out.

use stoker_model::facts::Facts;
use stoker_model::job::Job;

/// Says why not, if it cannot.
pub fn check(job: &Job, facts: &Facts) -> Result<(), String> {
    match job.needed_abilities().find(|needed| !facts.abilities.iter().any(|has| has == needed)) {
        None => Ok(()),
        Some(ability) => Err(format!(
            "its agent, version {}, cannot do `{ability}`, so nothing of the step was applied; upgrade it with the module upgrade-agent",
            facts.agent_version
        )),
    }
}
