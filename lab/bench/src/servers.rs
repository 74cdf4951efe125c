//! Controllers as plain processes, on the loopback address of a lab's network.

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command};

use anyhow::Context;
use lab::command::{self, until};
use lab::database::PASSWORD;

use crate::measure::memory;

pub struct Servers<'a> {
    programs: &'a Path,
    pub folder: tempfile::TempDir,
    /// The URL of the one that they share.
    database: Option<String>,
    addresses: Vec<String>,
    processes: Vec<Option<Child>>,
}

impl<'a> Servers<'a> {
    /// One on SQLite, or two on the database. The first is the leader.
    pub fn start(database: Option<String>, programs: &'a Path) -> anyhow::Result<Self> {
        let count = 1 + usize::from(database.is_some());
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
            let listed = || command::output(&mut servers.controller("controllers")).ok();
            until("the controller", || listed().filter(|listed| listed.contains(&servers.addresses[number])))?;
        }
        Ok(servers)
    }

    pub fn controller(&self, arguments: &str) -> Command {
        let mut command = Command::new(self.programs.join("controller"));
        command.args(arguments.split(' ')).current_dir(&self.folder).env("STOKER_CONFIG", "state0/admin.toml");
        command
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

    /// Of all of them, in hundredths of a second.
    pub fn processor_time(&self) -> anyhow::Result<f64> {
        self.sum("stat", |stat| stat.split(' ').skip(13).take(2).map(|ticks| Ok(ticks.parse::<f64>()?)).sum())
    }
}

impl Drop for Servers<'_> {
    fn drop(&mut self) {
        (0..self.processes.len()).for_each(|number| drop(self.kill(number)));
    }
}
