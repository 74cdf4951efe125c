//! `cargo lab test`.

use std::ffi::OsString;
use std::sync::mpsc;

use lab::package::Architecture;
use lab::{command, host, package};

use crate::launch::{Launcher, beside};

/// The tests of the packages have this in their names.
const PACKAGED: &str = "packaged";

/// The packages take minutes to build, so a run of some other tests does without them.
fn takes_packages(arguments: &[OsString]) -> bool {
    let names: Vec<_> =
        arguments.iter().map(|argument| argument.to_string_lossy()).filter(|name| !name.starts_with('-')).collect();
    names.is_empty() || names.iter().any(|name| name.contains(PACKAGED))
}

pub fn run(launcher: &Launcher, arguments: &[OsString]) -> anyhow::Result<()> {
    let mut test = launcher.cargo();
    test.args(["test", "--locked", "--workspace", "--no-fail-fast"]);
    if !host::is_root() {
        test.args(["--config", r#"target."cfg(unix)".runner = ["sudo", "--preserve-env=RUST_TEST_THREADS"]"#]);
    }
    // The end-to-end tests mostly wait, so more of them fit than there are cores.
    test.env("RUST_TEST_THREADS", std::env::var_os("RUST_TEST_THREADS").unwrap_or("4".into()));
    test.arg("--").args(arguments);
    let build = || launcher.build(&["--nodes", "--tests"], &["--all-targets"]);
    if !takes_packages(arguments) {
        return build().and_then(|()| command::show(test.args(["--skip", PACKAGED])));
    }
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
        build()?;
        // If the packaging has failed, only its own tests do.
        let _ = built.send(());
        command::show(&mut test)
    })
}
