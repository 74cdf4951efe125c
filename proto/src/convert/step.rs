//! A step and its resources.

use std::time::Duration;

use stoker_model::step as model;

use super::{each, millis};
use crate::{Blob, Block, Check, File, Nothing, Package, Service, Shell, Step, check, file};

same_fields!(model::Package, Package, [name, version]);
same_fields!(model::Blob, Blob, [digest, size]);
same_fields!(model::Block, Block, [marker, comment, text]);

impl From<model::Step> for Step {
    fn from(model::Step { packages, files, script, services, checks, shell, needs }: model::Step) -> Self {
        Self {
            packages: each(packages),
            files: each(files),
            run: script.run,
            once: script.once,
            outputs: script.outputs,
            services: each(services),
            checks: each(checks),
            shell: Some(shell.into()),
            needs,
        }
    }
}

impl From<Step> for model::Step {
    fn from(Step { packages, files, run, once, outputs, services, checks, shell, needs }: Step) -> Self {
        Self {
            packages: each(packages),
            files: each(files),
            script: model::Script { run, once, outputs },
            services: each(services),
            checks: each(checks),
            shell: shell.unwrap_or_default().into(),
            needs,
        }
    }
}

impl From<model::Shell> for Shell {
    fn from(model::Shell { env, user, kill_mode }: model::Shell) -> Self {
        Self { env, user, lingers: kill_mode == model::KillMode::ScriptOnly }
    }
}

impl From<Shell> for model::Shell {
    fn from(Shell { env, user, lingers }: Shell) -> Self {
        Self { env, user, kill_mode: if lingers { model::KillMode::ScriptOnly } else { model::KillMode::All } }
    }
}

impl From<model::File> for File {
    fn from(model::File { path, form, mode, owner, group, secret, mode_is_implied }: model::File) -> Self {
        let form = match form {
            model::Form::Content(content) => Some(file::Form::Content(content)),
            model::Form::Blob(blob) => Some(file::Form::Blob(blob.into())),
            model::Form::Block(block) => Some(file::Form::Block(block.into())),
            model::Form::Link(target) => Some(file::Form::Link(target)),
            model::Form::Directory => Some(file::Form::Directory(Nothing {})),
            model::Form::Absent => Some(file::Form::Absent(Nothing {})),
            model::Form::Unknown => None,
        };
        Self { path, form, mode, owner, group, secret, mode_is_implied }
    }
}

impl From<File> for model::File {
    fn from(File { path, form, mode, owner, group, secret, mode_is_implied }: File) -> Self {
        let form = match form {
            Some(file::Form::Content(content)) => model::Form::Content(content),
            Some(file::Form::Blob(blob)) => model::Form::Blob(blob.into()),
            Some(file::Form::Block(block)) => model::Form::Block(block.into()),
            Some(file::Form::Link(target)) => model::Form::Link(target),
            Some(file::Form::Directory(_)) => model::Form::Directory,
            Some(file::Form::Absent(_)) => model::Form::Absent,
            None => model::Form::Unknown,
        };
        Self { path, form, mode, owner, group, secret, mode_is_implied }
    }
}

impl From<model::Service> for Service {
    fn from(
        model::Service { unit, files, definition, stopped, reload, has_directives, image }: model::Service,
    ) -> Self {
        Self { unit, files: each(files), definition, stopped, reload, has_directives, image }
    }
}

impl From<Service> for model::Service {
    fn from(Service { unit, files, definition, stopped, reload, has_directives, image }: Service) -> Self {
        Self { unit, files: each(files), definition, stopped, reload, has_directives, image }
    }
}

impl From<model::Check> for Check {
    fn from(model::Check { probe, timeout, interval, probe_timeout }: model::Check) -> Self {
        let check = Self {
            timeout_ms: millis(timeout),
            interval_ms: interval.map(millis),
            probe_timeout_ms: probe_timeout.map(millis),
            ..Self::default()
        };
        match probe {
            model::Probe::Tcp(address) => Self { probe: Some(check::Probe::Tcp(address)), ..check },
            model::Probe::Http(model::HttpProbe { url, statuses, body }) => {
                Self { probe: Some(check::Probe::Http(url)), statuses, body, ..check }
            }
            model::Probe::Run(script) => Self { probe: Some(check::Probe::Run(script)), ..check },
            model::Probe::Unknown => check,
        }
    }
}

impl From<Check> for model::Check {
    fn from(Check { probe, timeout_ms, statuses, body, interval_ms, probe_timeout_ms }: Check) -> Self {
        let probe = match probe {
            Some(check::Probe::Tcp(address)) => model::Probe::Tcp(address),
            Some(check::Probe::Http(url)) => model::Probe::Http(model::HttpProbe { url, statuses, body }),
            Some(check::Probe::Run(script)) => model::Probe::Run(script),
            None => model::Probe::Unknown,
        };
        Self {
            probe,
            timeout: Duration::from_millis(timeout_ms),
            interval: interval_ms.map(Duration::from_millis),
            probe_timeout: probe_timeout_ms.map(Duration::from_millis),
        }
    }
}
