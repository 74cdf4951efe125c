//! Controllers as plain processes, on the loopback address of a lab's network.

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::Duration;

use anyhow::{Context, ensure};
use lab::command::{self, until};
use lab::database::{Database, PASSWORD};
use lab::site::Site;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::measure::memory;
use crate::simulated::Invitation;

/// Gives `measure` its controllers, in a network of their own. With `None` there is one, on SQLite.
pub fn with_servers<T: Send>(
    on_postgres: Option<usize>,
    programs: &Path,
    measure: impl FnOnce(Servers) -> anyhow::Result<T> + Send,
) -> anyhow::Result<T> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    ensure!(most > 15_000, "so many agents need more than the {most} files that a process may open here");
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    let site = Site::named(&format!("bench-{}-{:x}", std::process::id(), fastrand::u16(..)));
    let _keeper = site.build(&programs.join("lab"))?;
    let database = on_postgres.map(|_| Database::boot(&site)).transpose()?;
    let url = database.as_ref().map(|database| database.url_for_host("stoker"));
    // On a thread of its own, since later parts need the host's network.
    let on_network = || site.enter().and_then(|()| measure(Servers::start(on_postgres.unwrap_or(1), url, programs)?));
    std::thread::scope(|scope| scope.spawn(on_network).join())
        .map_err(|_| anyhow::anyhow!("the benchmark has panicked"))?
}

pub struct Servers<'a> {
    programs: &'a Path,
    pub folder: tempfile::TempDir,
    /// The URL of the one that they share.
    database: Option<String>,
    addresses: Vec<String>,
    processes: Vec<Option<Child>>,
}

impl<'a> Servers<'a> {
    /// Without a database they are on SQLite, and there must be one. The first is the leader.
    fn start(count: usize, database: Option<String>, programs: &'a Path) -> anyhow::Result<Self> {
        let free = (0..count).map(|_| TcpListener::bind("127.0.0.1:0")).collect::<Result<Vec<_>, _>>()?;
        let addresses =
            free.into_iter().map(|listener| Ok(listener.local_addr()?.to_string())).collect::<anyhow::Result<_>>()?;
        let processes = (0..count).map(|_| None).collect();
        let mut servers = Self { programs, folder: tempfile::tempdir_in("/var/tmp")?, database, addresses, processes };
        for number in 0..count {
            if number > 0 {
                command::output(
                    Command::new("cp").args(["-a", "state0", &format!("state{number}")]).current_dir(&servers.folder),
                )?;
            }
            servers.serve(number)?;
            let listed = || servers.run("controllers").ok();
            until("the controller", || listed().filter(|listed| listed.contains(&servers.addresses[number])))?;
        }
        Ok(servers)
    }

    pub fn controller(&self, arguments: &str) -> Command {
        let mut command = Command::new(self.programs.join("controller"));
        command.args(arguments.split(' ')).current_dir(&self.folder).env("STOKER_CONFIG", self.operator_file());
        command
    }

    pub fn run(&self, arguments: &str) -> anyhow::Result<String> {
        command::output(&mut self.controller(arguments))
    }

    pub fn operator_file(&self) -> PathBuf {
        self.folder.path().join("state0/admin.toml")
    }

    /// `options` are those of `token create`, each after a space.
    pub fn invite(&self, options: &str) -> anyhow::Result<Invitation> {
        Invitation::new(&self.run(&format!("token create{options}"))?, &self.operator_file())
    }

    pub fn write(&self, name: &str, text: &str) -> std::io::Result<()> {
        fs::write(self.folder.path().join(name), text)
    }

    pub fn serve(&mut self, number: usize) -> anyhow::Result<()> {
        let mut serve = self.controller(&format!(
            "serve --state-dir state{number} --listen {} --web 127.0.0.1:0",
            self.addresses[number]
        ));
        serve.envs(self.database.iter().map(|url| ("STOKER_DATABASE", url))).env("PGPASSWORD", PASSWORD);
        self.processes[number] =
            Some(serve.stderr(File::create(self.folder.path().join(format!("log{number}")))?).spawn()?);
        Ok(())
    }

    pub fn kill(&mut self, number: usize) -> std::io::Result<()> {
        self.processes[number]
            .take()
            .map_or(Ok(()), |mut process| process.kill().and_then(|()| process.wait()).map(drop))
    }

    fn sum(&self, file: &str, figure: impl Fn(&str) -> anyhow::Result<f64>) -> anyhow::Result<f64> {
        let of = |process: &Child| {
            figure(&fs::read_to_string(format!("/proc/{}/{file}", process.id())).context("a controller has ended")?)
        };
        self.processes.iter().flatten().map(of).sum()
    }

    /// Of all of them, in KiB.
    pub fn memory(&self, field: &str) -> anyhow::Result<f64> {
        self.sum("status", |status| memory(status, field))
    }

    /// Of all of them, without their workers.
    pub fn processor_time(&self) -> anyhow::Result<Duration> {
        let ticks = |stat: &str| stat.split(' ').skip(13).take(2).map(|ticks| Ok(ticks.parse::<f64>()?)).sum();
        Ok(Duration::from_secs_f64(self.sum("stat", ticks)? / 100.0))
    }

    pub fn are_several(&self) -> bool {
        self.processes.len() > 1
    }
}

impl Drop for Servers<'_> {
    fn drop(&mut self) {
        (0..self.processes.len()).for_each(|number| drop(self.kill(number)));
    }
}
