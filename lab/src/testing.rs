//! `cargo lab test`.

use std::ffi::OsString;
use std::process::Command;
use std::sync::mpsc;

use lab::package::Architecture;
use lab::{command, host, package};

use crate::launch::{Launcher, beside};

/// The tests of the packages have this in their names.
const PACKAGED: &str = "packaged";

/// The module of the tests on virtual machines.
const VIRTUAL: &str = "virtual_machines::";

/// The packages take minutes to build, so a run of some other tests does without them.
fn takes_packages(arguments: &[OsString]) -> bool {
    let names: Vec<_> =
        arguments.iter().map(|argument| argument.to_string_lossy()).filter(|name| !name.starts_with('-')).collect();
    names.is_empty() || names.iter().any(|name| name.contains(PACKAGED))
}

/// Every test but those on virtual machines, or those that the arguments name.
pub fn run(launcher: &Launcher, arguments: &[OsString]) -> anyhow::Result<()> {
    const NEEDS: &[&str] = &["--nodes", "--tests"];
    // The end-to-end tests mostly wait, so more of them fit than there are cores.
    let mut test = cargo_test(launcher, 4);
    test.args(arguments).args(["--skip", VIRTUAL]);
    if takes_packages(arguments) {
        return with_packages(launcher, NEEDS, test);
    }
    launcher.build(NEEDS, &["--all-targets"])?;
    command::show(test.args(["--skip", PACKAGED]))
}

/// A name among the arguments is the beginning of a test's path in its module, such as `docker`.
pub fn run_on_virtual_machines(launcher: &Launcher, arguments: &[OsString]) -> anyhow::Result<()> {
    let arguments = arguments.iter().map(|argument| argument.to_string_lossy());
    let (options, mut names): (Vec<_>, Vec<_>) = arguments.partition(|argument| argument.starts_with('-'));
    if names.is_empty() {
        names.push("".into());
    }
    // Each machine keeps a core busy.
    let mut test = cargo_test(launcher, std::thread::available_parallelism()?.get());
    test.args(options.iter().map(AsRef::<str>::as_ref)).args(names.iter().map(|name| format!("{VIRTUAL}{name}")));
    test.env(command::SLOWDOWN, "5");
    with_packages(launcher, &["--nodes", "--virtual-machines"], test)
}

/// Further arguments go to the test programs.
fn cargo_test(launcher: &Launcher, threads: usize) -> Command {
    let mut test = launcher.cargo();
    test.args(["test", "--locked", "--workspace", "--no-fail-fast"]);
    if !host::is_root() {
        let preserve = format!("--preserve-env=RUST_TEST_THREADS,{}", command::SLOWDOWN);
        test.args(["--config", &format!(r#"target."cfg(unix)".runner = ["sudo", "{preserve}"]"#)]);
    }
    test.env("RUST_TEST_THREADS", std::env::var_os("RUST_TEST_THREADS").unwrap_or(threads.to_string().into()));
    test.arg("--");
    test
}

/// Builds the programs and runs the tests, while the packages are built beside them.
fn with_packages(launcher: &Launcher, needs: &[&str], mut test: Command) -> anyhow::Result<()> {
    launcher.prepare(&["--packaging", Architecture::OWN.machine()])?;
    // Much of the agent's build is on one core, so it runs beside all else, and only the packages' own tests wait for it.
    let awaited = package::announce(launcher.programs)?;
    let (built, is_built) = mpsc::channel();
    let package = move || {
        let _awaited = awaited;
        let cargo = || {
            let mut cargo = launcher.cargo();
            cargo.arg("--quiet");
            cargo
        };
        let packer = launcher.packer();
        packer.stage_release(package::AGENT, Architecture::OWN, cargo)?;
        // If the build has failed, its own error is the one to show.
        let Ok(()) = is_built.recv() else { return Ok(()) };
        // Optimising and compressing the controller would take minutes, and only the agent's size is tested.
        packer.stage(
            package::CONTROLLER,
            Architecture::OWN,
            &launcher.programs.join(package::CONTROLLER.file),
            cargo,
        )?;
        let mut assemble = packer.assemble(&[Architecture::OWN], &package::for_tests(launcher.programs))?;
        command::output(assemble.arg("1").env("CONTROLLER_XZ_LEVEL", "0")).map(drop)
    };
    beside(package, move || {
        launcher.build(needs, &["--all-targets"])?;
        // If the packaging has failed, only its own tests do.
        let _ = built.send(());
        command::show(&mut test)
    })
}
