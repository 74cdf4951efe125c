//! `cargo lab package`: the programs, linked against an old glibc, as .deb and .rpm files.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};

use crate::{command, conda, host, notices};

/// The minor number of the glibc that RHEL 8 has.
const OLDEST_GLIBC: u32 = 28;

#[derive(Clone, Copy)]
pub struct Program {
    package: &'static str,
    pub file: &'static str,
}

pub const AGENT: Program = Program { package: "stoker-agent", file: "stoker-agent" };
pub const CONTROLLER: Program = Program { package: "stoker-controller", file: "controller" };

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Architecture {
    #[value(alias = "x86_64")]
    Amd64,
    #[value(alias = "aarch64")]
    Arm64,
}

impl Architecture {
    pub const OWN: Self = if cfg!(target_arch = "aarch64") { Self::Arm64 } else { Self::Amd64 };

    /// As `uname -m` prints it.
    pub fn machine(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    /// As dpkg has it.
    pub fn debian_name(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }

    /// With an explicit target, a build's flags stay off the build scripts, which run on this machine.
    fn target(self) -> String {
        format!("{}-unknown-linux-gnu", self.machine())
    }

    /// A program of the GNU toolchain for it, such as `gcc`.
    fn tool(self, name: &str) -> String {
        if self == Self::OWN { name.into() } else { format!("{}-linux-gnu-{name}", self.machine()) }
    }

    fn old_glibc(self) -> conda::Set {
        match self {
            Self::Amd64 => conda::OLD_GLIBC_FOR_AMD64,
            Self::Arm64 => conda::OLD_GLIBC_FOR_ARM64,
        }
    }

    /// Installs all that a build for it needs, but for Rust's own target.
    pub fn prepare(self) -> anyhow::Result<()> {
        match self {
            _ if self == Self::OWN => {}
            Self::Amd64 => host::install_packages(&[("x86_64-linux-gnu-gcc", "gcc-x86-64-linux-gnu")])?,
            Self::Arm64 => host::install_packages(&[("aarch64-linux-gnu-gcc", "gcc-aarch64-linux-gnu")])?,
        }
        self.old_glibc().ensure().map(drop)
    }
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
    pub fn staged(&self, architecture: Architecture) -> PathBuf {
        self.debug.join("staged").join(architecture.machine())
    }

    /// Each program is built by itself, so that the agent gets none of the features that the controller turns on.
    pub fn stage_release(
        &self,
        program: Program,
        architecture: Architecture,
        cargo: impl Fn() -> Command,
    ) -> anyhow::Result<()> {
        let target = architecture.target();
        let sysroot =
            architecture.old_glibc().prefix().join(format!("{}-conda-linux-gnu/sysroot", architecture.machine()));
        let sysroot = sysroot.display();
        let flags = [
            format!("-Clinker={}", architecture.tool("gcc")),
            format!("-Clink-arg=--sysroot={sysroot}"),
            format!("-Clink-arg=-B{sysroot}/usr/lib64"),
            // This machine's libgcc_s wants a newer glibc. A node has its own.
            "-Clink-arg=-Wl,--allow-shlib-undefined".into(),
        ];
        let mut build = cargo();
        build.args(["build", "--release", "--locked", "--package", program.package, "--target", &target]);
        build.env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
        // A cross compiler looks among its own, newer headers before those of the sysroot.
        let c_flags = format!("--sysroot={sysroot} -isystem {sysroot}/usr/include");
        command::show(build.env(format!("CFLAGS_{}", target.replace('-', "_")), c_flags))?;

        let built = self.debug.with_file_name(target).join("release").join(program.file);
        let needed = newest_glibc(&built)?;
        ensure!(needed <= OLDEST_GLIBC, "{} needs glibc 2.{needed}", program.file);
        self.stage(program, architecture, &built, cargo)
    }

    pub fn stage(
        &self,
        program: Program,
        architecture: Architecture,
        built: &Path,
        cargo: impl Fn() -> Command,
    ) -> anyhow::Result<()> {
        let staged = self.staged(architecture).join(program.file);
        fs::create_dir_all(self.staged(architecture))?;
        command::output(Command::new(architecture.tool("strip")).arg(built).arg("-o").arg(&staged))?;
        let notices = notices::of(program.package, &architecture.target(), cargo)?;
        Ok(fs::write(staged.with_extension("notices"), notices)?)
    }

    /// `assemble.sh`, which takes further arguments. It needs the debug build too. Whatever `out` had is removed.
    pub fn assemble(&self, architectures: &[Architecture], out: &Path) -> anyhow::Result<Command> {
        if out.exists() {
            fs::remove_dir_all(out)?;
        }
        let mut assemble = Command::new(self.workspace.join("packaging/assemble.sh"));
        assemble.arg(self.debug.join("staged")).arg(out).env("NATIVE_PROGRAMS", self.debug);
        assemble.env("ARCHITECTURES", Vec::from_iter(architectures.iter().map(|it| it.machine())).join(" "));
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
