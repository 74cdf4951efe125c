//! A step's `validate` script, and what follows when the step's files are rejected: they are put back.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use stoker_model::protocol::Change;

use super::applying::Applying;
use super::archive::{self, Archives};
use super::declared::Declared;
use super::file::{self, Files, SharedDigests};
use super::impact::{Comparison, Impact};
use super::interface::{Inspecting, Phase, Resource, change};
use super::lines::{self, Lines};
use crate::applied;
use crate::attempt::Failure;
use crate::files::{self, Place, Written};
use crate::ledger::{Input, InputKey};

pub struct Validation {
    runs: bool,
}

impl Validation {
    /// A service that is merely down is started without it.
    pub fn diff(comparison: &Comparison, impact: &Impact) -> Self {
        let has_changed = impact.is_due || impact.writes_files || impact.may_change_paths();
        Self { runs: has_changed && !comparison.step.validate.is_empty() }
    }
}

#[async_trait]
impl Resource for Validation {
    fn is_unchanged(&self) -> bool {
        true
    }

    async fn apply(&self, phase: Phase, applying: &mut Applying) -> Result<(), Failure> {
        if phase != Phase::Configure || !self.runs {
            return Ok(());
        }
        applying.run_hook("the validate script", &applying.step.validate, &applying.step.shell).await
    }

    async fn describe(&self, phase: Phase, _: &Inspecting, _: &Written) -> Vec<Change> {
        Vec::from_iter((phase == Phase::Configure && self.runs).then(|| change("run the validate script")))
    }
}

fn is_of_a_file(input: &InputKey) -> bool {
    input.path().is_some() || input.defined_unit().is_some()
}

/// Makes the step's archives, files and lines as they were when it last succeeded, or takes them away if it never has.
/// `inputs_before` are the step's from before the attempt. With those back, no service is due for a restart.
pub async fn put_files_back(
    applying: &mut Applying<'_>,
    inputs_before: BTreeMap<InputKey, Input>,
) -> Result<(), Failure> {
    applying.context.log.note("putting the step's files back");
    for path in std::mem::take(&mut applying.unvalidated.initial_files).iter().rev() {
        let place = Place::find(path, false).map_err(anyhow::Error::from)?;
        place.as_ref().map_or(Ok(()), files::remove).map_err(anyhow::Error::from)?;
    }
    for switch in std::mem::take(&mut applying.unvalidated.switches) {
        archive::switch_back(switch, applying)?;
    }
    let Applying { job, key, bus, access, .. } = *applying;
    let mut step = applied::step(&applying.context.state, key).map_err(anyhow::Error::from)?.unwrap_or_default();
    step.files.iter_mut().for_each(|file| file.validate.clear());
    step.edited_files.iter_mut().for_each(|file| file.validate.clear());
    let has_same_packages = !applying.unvalidated.has_changed_packages;
    let goes_back =
        |input: &InputKey| is_of_a_file(input) || (has_same_packages && matches!(input, InputKey::Packages(_)));
    let inputs = &mut applying.record().inputs;
    inputs.retain(|input, _| !goes_back(input));
    inputs.extend(inputs_before.into_iter().filter(|(input, _)| goes_back(input)));

    let ledger = Arc::new(applying.ledger.clone());
    let digests = SharedDigests::default();
    let record = applying.record().clone();
    let comparison = Comparison {
        key,
        step: &step,
        ledger: &ledger,
        record: &record,
        is_redeclared: true,
        is_rerun: false,
        goes_back: true,
        needs: &record.needs,
    };
    let mut impact = Impact::default();
    let observed = archive::observe(key, &step, &ledger, &applying.context.state, &digests).await?;
    let archives = Archives::diff(&comparison, observed, &mut impact);
    let files = Files::diff(&comparison, &file::observe(key, &step, &ledger, &digests).await?, &mut impact);
    let lines = Lines::diff(&comparison, lines::observe(key, &step, &ledger), &mut impact);
    applying.record().inputs.extend(impact.inputs.clone());
    let declared = Declared { job, key: key.clone(), step: Cow::Borrowed(&step) };
    files.record_intent(&declared, &impact, &mut applying.ledger);
    applying.save()?;

    let mut back = Applying {
        job,
        key,
        step: &step,
        impact: &impact,
        ledger: std::mem::take(&mut applying.ledger),
        context: applying.context,
        bus,
        drained: Default::default(),
        access,
        unvalidated: Default::default(),
    };
    let done = apply_all([&archives, &files, &lines], &mut back).await;
    applying.ledger = back.ledger;
    done
}

async fn apply_all(resources: [&dyn Resource; 3], applying: &mut Applying<'_>) -> Result<(), Failure> {
    for phase in [Phase::Prepare, Phase::Remove, Phase::Configure] {
        for resource in phase.turns(&resources) {
            resource.apply(phase, applying).await?;
        }
    }
    Ok(())
}
