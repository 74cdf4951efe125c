//! `cargo lab package`: the programs, linked against an old glibc, as .deb and .rpm files.

use std::env::consts::ARCH;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Context;

use crate::{command, conda};

/// With an explicit target, the flags below stay off the build scripts, which run on this machine.
fn target() -> String {
    format!("{ARCH}-unknown-linux-gnu")
}

/// Where the packaged programs are, given the folder of the lab's own.
pub fn programs(debug: &Path) -> PathBuf {
    debug.with_file_name(target()).join("release")
}

/// Makes [`await_build`] wait until the file is closed.
pub fn announce(debug: &Path) -> std::io::Result<File> {
    let file = File::create(debug.join("packaging.lock"))?;
    file.lock().map(|()| file)
}

/// Where the tests' packages go. They are kept from `dist`, as their controller is not optimised.
pub fn for_tests(debug: &Path) -> PathBuf {
    debug.join("dist")
}

pub fn await_build(debug: &Path) -> anyhow::Result<()> {
    let file = File::open(debug.join("packaging.lock")).context("`cargo lab test` has not built the packages")?;
    Ok(file.lock_shared()?)
}

pub fn build(mut cargo: Command, workspace: &Path, debug: &Path, dist: &Path) -> anyhow::Result<()> {
    let sysroot = conda::OLD_GLIBC.prefix().join(format!("{ARCH}-conda-linux-gnu/sysroot"));
    let sysroot = sysroot.display();
    let variable = target().replace('-', "_");
    let flags = [
        format!("-Clink-arg=--sysroot={sysroot}"),
        format!("-Clink-arg=-B{sysroot}/usr/lib64"),
        // This machine's libgcc_s wants a newer glibc. A node has its own.
        "-Clink-arg=-Wl,--allow-shlib-undefined".into(),
    ];
    cargo.args(["build", "--release", "--locked", "--target", &target()]);
    cargo
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env(format!("CFLAGS_{variable}"), format!("--sysroot={sysroot}"));
    command::show(&mut cargo)?;

    if dist.exists() {
        fs::remove_dir_all(dist)?;
    }
    assemble(workspace, debug, dist, &["1"])
}

/// Packs the programs that [`build`] has made, with the further arguments of `assemble.sh`.
pub fn assemble(workspace: &Path, debug: &Path, out: &Path, arguments: &[&str]) -> anyhow::Result<()> {
    let mut assemble = Command::new(workspace.join("packaging/assemble.sh"));
    command::output(assemble.arg(programs(debug)).arg(out).args(arguments)).map(drop)
}

/// The file of a package such as `stoker-agent`, in a format such as `deb`.
pub fn find(folder: &Path, name: &str, format: &str) -> anyhow::Result<PathBuf> {
    let missing = || format!("{} has no .{format} of {name}; `cargo lab package` makes it", folder.display());
    let files = fs::read_dir(folder).with_context(missing)?.flatten().map(|entry| entry.file_name());
    let mut fitting =
        files.filter(|file| file.to_str().is_some_and(|file| file.starts_with(name) && file.ends_with(format)));
    fitting.next().map(|file| folder.join(file)).with_context(missing)
}
