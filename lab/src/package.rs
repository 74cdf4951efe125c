//! `cargo lab package`: the programs, linked against an old glibc, as .deb and .rpm files.

use std::env::consts::ARCH;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};

use crate::{command, conda, notices};

/// The minor number of the glibc that RHEL 8 has.
const OLDEST_GLIBC: u32 = 28;

#[derive(Clone, Copy)]
pub struct Program {
    package: &'static str,
    pub file: &'static str,
}

pub const AGENT: Program = Program { package: "stoker-agent", file: "stoker-agent" };
pub const CONTROLLER: Program = Program { package: "stoker-controller", file: "controller" };

/// With an explicit target, the flags below stay off the build scripts, which run on this machine.
fn target() -> String {
    format!("{ARCH}-unknown-linux-gnu")
}

/// Makes [`await_build`] wait until the file is closed.
pub fn announce(debug: &Path) -> std::io::Result<File> {
    let file = File::create(debug.join("packaging.lock"))?;
    file.lock().map(|()| file)
}

/// Where the tests' packages go. They are kept from `dist`, as their controller is the debug build.
pub fn for_tests(debug: &Path) -> PathBuf {
    debug.join("dist")
}

pub fn await_build(debug: &Path) -> anyhow::Result<()> {
    let file = File::open(debug.join("packaging.lock")).context("`cargo lab test` has not built the packages")?;
    Ok(file.lock_shared()?)
}

/// Gathers the programs and their notices in a folder, and packs them from there.
pub struct Packer<'a> {
    pub workspace: &'a Path,
    /// The folder of the lab's own program.
    pub debug: &'a Path,
}

impl Packer<'_> {
    pub fn staged(&self, file: &str) -> PathBuf {
        self.debug.join("staged").join(file)
    }

    /// Each program is built by itself, so that the agent gets none of the features that the controller turns on.
    pub fn stage_release(&self, program: Program, cargo: impl Fn() -> Command) -> anyhow::Result<()> {
        let sysroot = conda::OLD_GLIBC.prefix().join(format!("{ARCH}-conda-linux-gnu/sysroot"));
        let sysroot = sysroot.display();
        let flags = [
            format!("-Clink-arg=--sysroot={sysroot}"),
            format!("-Clink-arg=-B{sysroot}/usr/lib64"),
            // This machine's libgcc_s wants a newer glibc. A node has its own.
            "-Clink-arg=-Wl,--allow-shlib-undefined".into(),
        ];
        let mut build = cargo();
        build.args(["build", "--release", "--locked", "--package", program.package, "--target", &target()]);
        build.env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
        command::show(build.env(format!("CFLAGS_{}", target().replace('-', "_")), format!("--sysroot={sysroot}")))?;

        let built = self.debug.with_file_name(target()).join("release").join(program.file);
        let needed = newest_glibc(&built)?;
        ensure!(needed <= OLDEST_GLIBC, "{} needs glibc 2.{needed}", program.file);
        self.stage(program, &built, cargo)
    }

    pub fn stage(&self, program: Program, built: &Path, cargo: impl Fn() -> Command) -> anyhow::Result<()> {
        fs::create_dir_all(self.staged(""))?;
        command::output(Command::new("strip").arg(built).arg("-o").arg(self.staged(program.file)))?;
        let notices = notices::of(program.package, &target(), cargo)?;
        Ok(fs::write(self.staged(&format!("{}.notices", program.file)), notices)?)
    }

    /// `assemble.sh`, which takes further arguments. Whatever `out` had is removed.
    pub fn assemble(&self, out: &Path) -> anyhow::Result<Command> {
        if out.exists() {
            fs::remove_dir_all(out)?;
        }
        let mut assemble = Command::new(self.workspace.join("packaging/assemble.sh"));
        assemble.arg(self.staged("")).arg(out);
        Ok(assemble)
    }

    /// `repositories.sh`, for the packages in a folder.
    pub fn repositories(&self, folder: &Path, key: &str) -> Command {
        let mut write = Command::new(self.workspace.join("packaging/repositories.sh"));
        write.arg(folder).arg(key);
        write
    }
}

/// The minor number of the newest version whose symbols the program uses.
pub fn newest_glibc(program: &Path) -> anyhow::Result<u32> {
    let headers = command::output(Command::new("objdump").arg("-p").arg(program))?;
    let versions = headers.split_whitespace().filter_map(|word| word.strip_prefix("GLIBC_"));
    let minor = |version: &str| version.split('.').nth(1).and_then(|minor| minor.parse().ok()).unwrap_or(u32::MAX);
    versions.map(minor).max().context("it does not use glibc")
}

/// The file of a package such as `stoker-agent`, in a format such as `deb`.
pub fn find(folder: &Path, name: &str, format: &str) -> anyhow::Result<PathBuf> {
    let missing = || format!("{} has no .{format} of {name}; `cargo lab package` makes it", folder.display());
    let files = fs::read_dir(folder).with_context(missing)?.flatten().map(|entry| entry.file_name());
    let mut fitting =
        files.filter(|file| file.to_str().is_some_and(|file| file.starts_with(name) && file.ends_with(format)));
    fitting.next().map(|file| folder.join(file)).with_context(missing)
}
