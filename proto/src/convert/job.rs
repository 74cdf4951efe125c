//! A job.

use std::time::Duration;

use stoker_model::job as model;
use stoker_model::step::Kind;

use super::{each, millis};
use crate::{Command, DeclaredUnit, Handover, Job, Nothing, Recurrence, ServiceAction, handover, job};

same_fields!(model::DeclaredUnit, DeclaredUnit, [step, unit, stopped, is_later]);

impl From<model::Job> for Job {
    fn from(job: model::Job) -> Self {
        let work = match job.work {
            model::Work::Apply(step) => Some(job::Work::Apply(step.into())),
            model::Work::Command(arguments) => Some(job::Work::Command(Command { arguments })),
            model::Work::Remove(shell) => Some(job::Work::Remove(shell.into())),
            model::Work::Retire => Some(job::Work::Retire(Nothing {})),
            model::Work::Services(action) => Some(job::Work::Services(ServiceAction::from(action).into())),
            model::Work::Unknown => None,
        };
        Self {
            stack: job.stack,
            step: job.step,
            incarnation: job.incarnation,
            generation: job.generation,
            digest: job.digest,
            work,
            timeout_ms: millis(job.timeout),
            spent_ms: millis(job.spent),
            other_drains: job.other_drains,
            recurrence: Recurrence::from(job.recurrence).into(),
            shows_scripts: job.disclosure.shows_scripts,
            secret_variables: job.disclosure.secret_variables.into_iter().collect(),
            prerequisites: each(job.prerequisites),
            goes_back: job.goes_back,
            is_urgent: job.turn.is_urgent,
            overlaps_settling: job.turn.overlaps_settling,
            settle_ms: millis(job.settle),
            confirm_ms: millis(job.confirm),
            reboot: job.reboot,
            undo: job.undo,
            drain: job.drain,
            allow_removal: job.allow_removal,
            handovers: each(job.handovers),
            other_units: each(job.other_units),
        }
    }
}

impl From<model::Prerequisite> for crate::Prerequisite {
    fn from(model::Prerequisite { paths, warning }: model::Prerequisite) -> Self {
        Self { paths, warning }
    }
}

impl From<crate::Prerequisite> for model::Prerequisite {
    fn from(crate::Prerequisite { paths, warning }: crate::Prerequisite) -> Self {
        Self { paths, warning }
    }
}

impl From<Job> for model::Job {
    fn from(job: Job) -> Self {
        let recurrence = job.recurrence().into();
        let work = match job.work {
            Some(job::Work::Apply(step)) => model::Work::Apply(step.into()),
            Some(job::Work::Command(command)) => model::Work::Command(command.arguments),
            Some(job::Work::Remove(shell)) => model::Work::Remove(shell.into()),
            Some(job::Work::Retire(_)) => model::Work::Retire,
            Some(job::Work::Services(action)) => {
                known_action(action).map_or(model::Work::Unknown, model::Work::Services)
            }
            None => model::Work::Unknown,
        };
        Self {
            stack: job.stack,
            step: job.step,
            incarnation: job.incarnation,
            generation: job.generation,
            digest: job.digest,
            work,
            timeout: Duration::from_millis(job.timeout_ms),
            spent: Duration::from_millis(job.spent_ms),
            other_drains: job.other_drains,
            recurrence,
            disclosure: model::Disclosure {
                shows_scripts: job.shows_scripts,
                secret_variables: job.secret_variables.into_iter().collect(),
            },
            prerequisites: each(job.prerequisites),
            goes_back: job.goes_back,
            turn: model::Turn { is_urgent: job.is_urgent, overlaps_settling: job.overlaps_settling },
            settle: Duration::from_millis(job.settle_ms),
            confirm: Duration::from_millis(job.confirm_ms),
            reboot: job.reboot,
            undo: job.undo,
            drain: job.drain,
            allow_removal: job.allow_removal,
            handovers: job.handovers.into_iter().filter_map(known_handover).collect(),
            other_units: each(job.other_units),
        }
    }
}

impl From<model::Recurrence> for Recurrence {
    fn from(recurrence: model::Recurrence) -> Self {
        match recurrence {
            model::Recurrence::OnChange => Self::OnChange,
            model::Recurrence::Rerun => Self::Rerun,
            model::Recurrence::OneOff => Self::OneOff,
        }
    }
}

impl From<Recurrence> for model::Recurrence {
    fn from(recurrence: Recurrence) -> Self {
        match recurrence {
            Recurrence::OnChange => Self::OnChange,
            Recurrence::Rerun => Self::Rerun,
            Recurrence::OneOff => Self::OneOff,
        }
    }
}

impl From<model::ServiceAction> for ServiceAction {
    fn from(action: model::ServiceAction) -> Self {
        match action {
            model::ServiceAction::Restart => Self::Restart,
            model::ServiceAction::Stop => Self::Stop,
            model::ServiceAction::Start => Self::Start,
        }
    }
}

fn known_action(number: i32) -> Option<model::ServiceAction> {
    match ServiceAction::try_from(number).ok()? {
        ServiceAction::Restart => Some(model::ServiceAction::Restart),
        ServiceAction::Stop => Some(model::ServiceAction::Stop),
        ServiceAction::Start => Some(model::ServiceAction::Start),
        ServiceAction::Unspecified => None,
    }
}

impl From<model::Handover> for Handover {
    fn from(model::Handover { to, what }: model::Handover) -> Self {
        match what {
            model::HandedOver::Path { path, marker } => Self { to, what: Some(handover::What::Path(path)), marker },
            model::HandedOver::Unit(unit) => Self { to, what: Some(handover::What::Unit(unit)), marker: String::new() },
            model::HandedOver::Named(kind, name) => {
                let what = match kind {
                    Kind::Package => handover::What::Package(name),
                    Kind::Sysctl => handover::What::Sysctl(name),
                    Kind::User => handover::What::User(name),
                    Kind::UserGroup => handover::What::UserGroup(name),
                };
                Self { to, what: Some(what), marker: String::new() }
            }
        }
    }
}

/// Gives `None` for a kind that only a newer controller knows. No step on this node can own one of those.
fn known_handover(Handover { to, what, marker }: Handover) -> Option<model::Handover> {
    let what = match what? {
        handover::What::Path(path) => model::HandedOver::Path { path, marker },
        handover::What::Unit(unit) => model::HandedOver::Unit(unit),
        handover::What::Package(name) => model::HandedOver::Named(Kind::Package, name),
        handover::What::Sysctl(name) => model::HandedOver::Named(Kind::Sysctl, name),
        handover::What::User(name) => model::HandedOver::Named(Kind::User, name),
        handover::What::UserGroup(name) => model::HandedOver::Named(Kind::UserGroup, name),
    };
    Some(model::Handover { to, what })
}
