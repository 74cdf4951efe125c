//! Installs packages: never interactively, in one transaction, and after whoever holds the manager's lock.

use std::fs::{self, File};
use std::time::Duration;

use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use stoker_proto::{Package, Shell};

use super::failure::Failure;
use super::process::Command;
use super::{Bench, removals};
use crate::packages::{self, Manager};

const LOOK_AGAIN: Duration = Duration::from_millis(250);

/// Locked with `fcntl`.
const LOCKS: [&str; 6] = [
    "/var/lib/dpkg/lock-frontend",
    "/var/lib/dpkg/lock",
    "/var/lib/apt/lists/lock",
    "/var/cache/apt/archives/lock",
    "/var/lib/rpm/.rpm.lock",
    "/usr/lib/sysimage/rpm/.rpm.lock",
];

/// dnf's locks, which hold their owner's process id.
const PID_LOCKS: [&str; 3] =
    ["/var/lib/dnf/rpmdb_lock.pid", "/var/cache/dnf/metadata_lock.pid", "/var/cache/dnf/download_lock.pid"];

pub(super) const ENVIRONMENT: [(&str, &str); 5] = [
    ("DEBIAN_FRONTEND", "noninteractive"),
    ("APT_LISTCHANGES_FRONTEND", "none"),
    ("UCF_FORCE_CONFFOLD", "1"),
    // Otherwise needrestart restarts other steps' services, outside any batch.
    ("NEEDRESTART_SUSPEND", "1"),
    ("LC_ALL", "C"),
];

pub(super) const APT_INSTALL: &str = "apt-get install --yes --quiet --allow-downgrades -o APT::Cmd::Pattern-Only=true \
    -o APT::Get::AutomaticRemove=false -o Dpkg::Use-Pty=false \
    -o Dpkg::Options::=--force-confdef -o Dpkg::Options::=--force-confold";

/// Refreshes the manager's lists. Without `allow_removal`, it fails if installing `wanted` would remove a package.
pub async fn prepare(wanted: &[Package], allow_removal: bool, bench: &mut Bench) -> Result<(), Failure> {
    let manager = Manager::required()?;
    bench.log.note(format_args!("installing {}", packages::list(wanted)));
    match manager {
        Manager::Apt => {
            await_lock(bench).await?;
            // apt does nothing while an earlier dpkg, cut short, has left its journal.
            if fs::read_dir("/var/lib/dpkg/updates").is_ok_and(|mut journal| journal.next().is_some()) {
                run("dpkg --configure --pending --force-confdef --force-confold", &[], bench).await?;
            }
            match run("apt-get update --quiet", &[], bench).await {
                // One broken source need not keep the packages away.
                Err(failure) if failure.has_exit() => {
                    bench.log.note(format_args!("{}; going on with the lists that there are", failure.message()))
                }
                updated => updated?,
            }
        }
        Manager::Dnf => run("dnf makecache --assumeyes --refresh", &[], bench).await?,
    }
    if allow_removal {
        return Ok(());
    }
    await_lock(bench).await?;
    let named = arguments(manager, wanted);
    let removed = bench.stop.or(async { Ok(removals::foresee(manager, &named).await?) }).await?;
    if removed.is_empty() {
        return Ok(());
    }
    Err(Failure::failed(format!(
        "installing {} would remove {}, so nothing was installed; pass --allow-removal if that is what you want",
        packages::list(wanted),
        Vec::from_iter(removed).join(", ")
    )))
}

/// Call [`prepare`] first.
pub async fn packages(wanted: &[Package], allow_removal: bool, bench: &mut Bench) -> Result<(), Failure> {
    let manager = Manager::required()?;
    let words = match (manager, allow_removal) {
        (Manager::Apt, true) => APT_INSTALL,
        // Somebody may have installed a conflicting package since the rehearsal.
        (Manager::Apt, false) => &format!("{APT_INSTALL} --no-remove"),
        (Manager::Dnf, true) => "dnf install --assumeyes --allowerasing",
        (Manager::Dnf, false) => "dnf install --assumeyes",
    };
    run(words, &arguments(manager, wanted), bench).await?;
    match packages::missing(wanted).await?.as_slice() {
        [] => Ok(()),
        missing => Err(Failure::failed(format!(
            "{} succeeded, and yet this is not installed: {}",
            manager.name(),
            packages::list(missing)
        ))),
    }
}

fn arguments(manager: Manager, wanted: &[Package]) -> Vec<String> {
    wanted.iter().map(|package| manager.argument(package)).collect()
}

async fn run(words: &str, packages: &[String], bench: &mut Bench) -> Result<(), Failure> {
    let shell = Shell {
        env: ENVIRONMENT.into_iter().map(|(name, value)| (name.into(), value.into())).collect(),
        ..Shell::default()
    };
    let command =
        Command::new(words.split_whitespace().map(Into::into).chain(packages.iter().cloned()).collect(), &shell)?;
    let subject = command.arguments[..2].join(" ");
    loop {
        await_lock(bench).await?;
        match command.run(&subject, Some(&mut bench.log), bench.stop.arrived()).await {
            // Somebody took the lock between the look and the command.
            Err(failure)
                if failure.has_exit()
                    && ["Could not get lock", "lock was locked by"]
                        .iter()
                        .any(|sign| failure.tail().contains(sign)) =>
            {
                tokio::time::sleep(LOOK_AGAIN).await;
            }
            ended => return ended,
        }
    }
}

async fn await_lock(bench: &mut Bench) -> Result<(), Failure> {
    let mut told = None;
    while let Some(pid) = lock_holder() {
        let name = fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
        let reason = format!("waiting for the package manager's lock, which process {pid} ({}) holds", name.trim());
        if told.replace(pid) != Some(pid) {
            bench.log.note(&reason);
            bench.entry.set_waiting(&reason);
        }
        bench.stop.pause(LOOK_AGAIN).await.map_err(|failure| failure.context(&reason))?;
    }
    if told.is_some() {
        bench.entry.set_waiting("");
    }
    Ok(())
}

fn lock_holder() -> Option<i32> {
    let holder = |path| {
        let mut lock = libc::flock { l_type: libc::F_WRLCK as _, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
        fcntl(File::open(path).ok()?, FcntlArg::F_GETLK(&mut lock)).ok()?;
        (i32::from(lock.l_type) != libc::F_UNLCK).then_some(lock.l_pid)
    };
    let owner = |path| {
        fs::read_to_string(path)
            .ok()?
            .trim()
            .parse()
            .ok()
            .filter(|pid| fs::exists(format!("/proc/{pid}")).unwrap_or(false))
    };
    LOCKS.into_iter().find_map(holder).or_else(|| PID_LOCKS.into_iter().find_map(owner))
}
