//! A step's services. Their unit files are written with the step's other files, and the work on each unit is in
//! [`crate::units`].

mod images;
mod leaving;
mod records;
mod restart;
mod start;
mod supervisor;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use stoker_model::protocol::Change;
use stoker_model::step::{Service, Step};

pub(super) use self::restart::Action;
use self::restart::{Fate, Inputs, LeavingUnit};
use super::applying::Applying;
use super::declared::Declared;
use super::impact::{Comparison, Impact};
use super::interface::{Inspecting, Phase, Resource, change};
use crate::attempt::Failure;
use crate::files::Written;
use crate::ledger::Ledger;
use crate::systemd::{Activity, Bus, UnitStatus};
use crate::units;

/// The status of each of the step's services.
pub type Observed = Vec<UnitStatus>;

pub async fn observe(step: &Step, ledger: &Ledger, bus: &Bus) -> anyhow::Result<Observed> {
    units::observe(step, ledger, bus).await
}

pub async fn drift(step: &Step, ledger: &Ledger, bus: &Bus) -> anyhow::Result<Vec<String>> {
    units::amiss(step, ledger, bus).await
}

/// Restarts the services of a step that is not being applied, and proves them as applying it would.
pub async fn restart_services(applying: &mut Applying<'_>) -> Result<(), Failure> {
    let mut inputs = recorded_inputs(applying);
    inputs.forces_restart = true;
    start_as_recorded(applying, &inputs).await
}

/// As [`restart_services`], for those that are not running.
pub async fn start_services(applying: &mut Applying<'_>) -> Result<(), Failure> {
    let inputs = recorded_inputs(applying);
    start_as_recorded(applying, &inputs).await
}

fn recorded_inputs(applying: &mut Applying) -> Inputs {
    let record = applying.record().clone();
    Inputs::new(applying.key, record.inputs, &record.needs, &applying.ledger)
}

async fn start_as_recorded(applying: &mut Applying<'_>, inputs: &Inputs) -> Result<(), Failure> {
    start::start(applying, inputs).await?;
    records::proved(&mut applying.ledger, applying.step);
    Ok(())
}

pub struct Services {
    observed: Observed,
    /// For each service, as things stand. The attempt decides again when it gets there, since its script may have
    /// started or stopped the unit.
    pub(super) actions: Vec<Action>,
    /// A service would not be as declared after a boot.
    boot_differs: bool,
    /// Last first.
    leaving: Vec<LeavingUnit>,
    inputs: Inputs,
}

impl Services {
    pub fn diff(comparison: &Comparison, observed: Observed, impact: &mut Impact) -> Self {
        let Comparison { key, step, ledger, needs, .. } = comparison;
        let mut inputs = Inputs::new(key, impact.inputs.clone(), needs, ledger);
        inputs.forces_restart = comparison.is_rerun;
        let services = || step.services.iter().zip(&observed);
        let actions: Vec<_> = services().map(|(service, status)| inputs.action(service, status, ledger)).collect();
        let boot_differs = services().any(|(service, status)| status.boot_differs(!service.stopped));
        let leaving = restart::leaving_units(comparison, &observed, &inputs);

        for (status, _) in observed.iter().zip(&actions).filter(|(_, action)| action.disrupts()) {
            impact.disrupted_units.push(status.name.clone());
            impact.disrupted_units.extend(status.companions.iter().map(|companion| companion.status.name.clone()));
        }
        impact.has_crashed_service =
            observed.iter().flat_map(UnitStatus::with_servers).any(|status| status.restarts > 0);
        impact.halts_a_service = actions.iter().any(Action::halts);
        for leaving in leaving.iter().filter(|leaving| leaving.fate != Fate::Stay) {
            impact.disrupted_units.push(leaving.unit.clone());
            impact.halts_a_service = true;
        }
        // A script or a package could have systemd look for a unit before its file is written.
        if !impact.may_change_anything() {
            impact.unread_unit_files = files_of_unknown_units(step, &observed);
        }
        Self { observed, actions, boot_differs, leaving, inputs }
    }

    /// Each of the step's services, with its status and its action.
    fn each<'a>(&'a self, step: &'a Step) -> impl Iterator<Item = (&'a Service, &'a UnitStatus, &'a Action)> {
        let services = step.services.iter().zip(&self.observed).zip(&self.actions);
        services.map(|((service, status), action)| (service, status, action))
    }
}

#[async_trait]
impl Resource for Services {
    fn is_unchanged(&self) -> bool {
        self.leaving.is_empty() && !self.boot_differs && self.actions.iter().all(|action| *action == Action::Keep)
    }

    async fn verify(&self, inspecting: &Inspecting) -> anyhow::Result<()> {
        let Inspecting { declared, ledger, state, bus, .. } = inspecting;
        units::verify_environments(&declared.step, bus).await?;
        units::refuse_conflicts(declared.job, &declared.step, &self.observed, ledger, state)
    }

    fn record_intent(&self, Declared { key, step, .. }: &Declared, _: &Impact, ledger: &mut Ledger) {
        for (service, status, _) in self.each(step) {
            records::found(ledger, &service.unit, status);
        }
        let units = &mut ledger.step(key).units;
        units.retain(|unit| self.leaving.iter().any(|leaving| leaving.unit == *unit));
        units.extend(step.services.iter().map(|service| service.unit.clone()));
    }

    async fn apply(&self, phase: Phase, applying: &mut Applying) -> Result<(), Failure> {
        // A script may be what builds or loads an image. Otherwise nothing changes unless the image is there.
        let pulls_in = if applying.impact.runs_script { Phase::Run } else { Phase::Fetch };
        match phase {
            _ if phase == pulls_in => images::pull_missing(applying.step, applying.context).await,
            Phase::Preserve | Phase::Prepare | Phase::Fetch | Phase::Run => Ok(()),
            Phase::Remove => leaving::stop_what_left(applying, &self.leaving).await,
            Phase::Configure => {
                leaving::settle_what_left(applying, &self.leaving).await?;
                records::left(&mut applying.ledger, applying.key, &self.inputs, &self.leaving);
                leaving::restart_failed_units(applying).await
            }
            Phase::BeforeReboot => start::prepare_for_reboot(applying).await,
            Phase::AfterBoot => start::await_boot(applying, &self.inputs).await,
            Phase::Start => start::start(applying, &self.inputs).await,
        }
    }

    async fn describe(&self, phase: Phase, inspecting: &Inspecting, _: &Written) -> Vec<Change> {
        let units_with = |fate| self.leaving.iter().filter(move |it| it.fate == fate).map(|it| &it.unit);
        match phase {
            Phase::Remove => units_with(Fate::Stop).map(|unit| change(format!("stop and disable {unit}"))).collect(),
            Phase::Configure => {
                let restarted = units_with(Fate::Restart).rev();
                restarted.map(|unit| change(format!("restart {unit}, without this step's settings"))).collect()
            }
            Phase::Start => {
                let mut services: Vec<_> = self.each(&inspecting.declared.step).collect();
                services.sort_by_key(|(service, ..)| supervisor::start_rank(service));
                services.into_iter().filter_map(|(service, status, action)| describe(service, status, action)).collect()
            }
            _ => Vec::new(),
        }
    }

    fn rehearse(&self, Declared { key, step, .. }: &Declared, ledger: &mut Ledger) {
        records::left(ledger, key, &self.inputs, &self.leaving);
        for (service, status, action) in self.each(step) {
            records::starting(ledger, &self.inputs, service, action);
            records::started(ledger, service, &status.invocation);
        }
    }

    fn record_success(&self, declared: &Declared, ledger: &mut Ledger) {
        records::proved(ledger, &declared.step);
    }
}

fn describe(service: &Service, status: &UnitStatus, action: &Action) -> Option<Change> {
    let unit = &service.unit;
    let summary = match action {
        Action::Keep if !status.boot_differs(!service.stopped) => return None,
        Action::Keep if service.stopped => format!("disable {unit}"),
        Action::Keep => format!("enable {unit}"),
        Action::Start => format!("start {unit}"),
        Action::Repair(fault) => format!("try to get {unit} working: {fault}"),
        Action::RestartServer(reason) => format!("restart the service behind {unit}: {reason}"),
        Action::Stop => format!("stop {unit}"),
        Action::Restart(reason) => format!("restart {unit}: {reason}"),
        Action::Reload(reason) => format!("reload {unit}: {reason}"),
    };
    Some(change(summary))
}

fn files_of_unknown_units(step: &Step, observed: &[UnitStatus]) -> BTreeSet<PathBuf> {
    let is_unknown =
        |status: &UnitStatus| !status.loaded && status.file.is_empty() && status.activity == Activity::Down;
    let unknown = step.services.iter().zip(observed).filter(|(_, status)| is_unknown(status));
    unknown.map(|(service, _)| Path::new("/etc/systemd/system").join(&service.unit)).collect()
}
