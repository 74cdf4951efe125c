//! A lab with Stoker in it: the controller on a machine of its own, and nodes with the agent.
//! Both run under the units in `systemd/`.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};

use crate::command::{self, until};
use crate::database::{self, Database};
use crate::image;
use crate::machine::{Machine, VirtualMachine};
use crate::site::{Keeper, Site};

const STATE: &str = "/var/lib/stoker-controller";
pub const SETTINGS: &str = "/etc/stoker/controller.toml";
const PASSWORD_FILE: &str = "/etc/database.password";
const ADMIN: &str = "/var/lib/stoker-controller/admin.toml";

pub struct Cluster {
    pub site: Site,
    pub controller: Machine,
    /// Further controllers, and the database that they share.
    pub others: Vec<Machine>,
    pub database: Option<Database>,
    /// `n1`, `n2` and so on.
    pub nodes: Vec<Machine>,
    programs: PathBuf,
    keeper: Keeper,
}

/// The `controller` command of an operator on the lab's network.
pub fn operator(site: &Site, programs: &Path) -> Command {
    let mut command = site.in_hub(&programs.join("controller"));
    command.env("STOKER_CONFIG", Machine::standing(site, "controller").on_disk(ADMIN));
    command
}

fn controller(site: &Site, name: &str, host: u8, programs: &Path) -> anyhow::Result<Machine> {
    let machine = Machine::build(site, name, host, &image::ensure()?, vec![programs.join("controller")])?;
    machine.preinstall_unit("stoker-controller.service", include_str!("../../systemd/stoker-controller.service"))?;
    machine.preinstall("/etc/sysusers.d/stoker.conf", include_str!("../../systemd/stoker-controller.sysusers"))?;
    machine.power_on().map(|()| machine)
}

impl Cluster {
    /// Boots the machines; none is enrolled yet. `programs` is the folder that cargo built the workspace into.
    pub fn boot(name: &str, nodes: u8, programs: &Path) -> anyhow::Result<Self> {
        Self::boot_from(&image::ensure()?, name, nodes, programs)
    }

    /// With another image for the nodes.
    pub fn boot_from(image: &Path, name: &str, nodes: u8, programs: &Path) -> anyhow::Result<Self> {
        let agent = programs.join("stoker-agent");
        let server = programs.join("controller");
        ensure!(
            agent.exists() && server.exists(),
            "the agent and the controller are not built; `cargo lab test` builds them first"
        );
        let site = Site::named(name);
        let keeper = site.build(&programs.join("lab"))?;

        let controller = controller(&site, "controller", 2, programs)?;
        let node = |number: u8| {
            let node = Machine::build(&site, &format!("n{number}"), 10 + number, image, vec![agent.clone()])?;
            node.preinstall_unit("stoker-agent.service", include_str!("../../systemd/stoker-agent.service"))?;
            node.power_on().map(|()| node)
        };
        let nodes = (1..=nodes).map(node).collect::<anyhow::Result<Vec<_>>>()?;
        nodes.iter().chain([&controller]).try_for_each(Machine::await_boot)?;
        Ok(Self { site, controller, others: Vec::new(), database: None, nodes, programs: programs.into(), keeper })
    }

    /// Puts a new machine at the controller's address. Operators keep the configuration that they had.
    pub fn replace_controller(&mut self) -> anyhow::Result<()> {
        self.controller.cut_power()?;
        self.controller.set_link(false)?;
        let new = controller(&self.site, "successor", 2, &self.programs)?;
        new.await_boot()?;
        self.controller = new;
        // The old machine's hardware address would otherwise be tried for a while.
        let namespaces = self.nodes.iter().map(|node| node.name.as_str()).chain(["hub"]);
        namespaces
            .map(|name| format!("-n {} neighbour flush all", self.site.namespace(name)))
            .try_for_each(|flush| command::ip(&flush))
    }

    /// Boots a database, and stops the controller, whose next start takes that. Gives the options that name it.
    pub fn add_database(&mut self) -> anyhow::Result<String> {
        self.database = Some(Database::boot(&self.site)?);
        self.point_at_database(&self.controller)
    }

    fn point_at_database(&self, machine: &Machine) -> anyhow::Result<String> {
        let database = self.database.as_ref().context("the lab has no database")?;
        let url = database.url("stoker", database::CERTIFICATE.as_ref());
        machine
            .write(SETTINGS, format!("database = '{url}'\ndatabase_password_file = '{PASSWORD_FILE}'\n").as_bytes())?;
        machine.write(PASSWORD_FILE, format!("{}\n", database::PASSWORD).as_bytes())?;
        machine.copy(&database.machine.on_disk(database::CERTIFICATE), "/etc")?;
        machine.sh("systemctl stop stoker-controller; sync")?;
        Ok(format!("--database {url} --database-password-file {PASSWORD_FILE}"))
    }

    /// Starts the controller afresh on PostgreSQL, and a second beside it. The first is the leader.
    pub fn share(&mut self) -> anyhow::Result<()> {
        self.add_database()?;
        self.controller.sh(&format!("rm -r {STATE}/*; systemctl start stoker-controller"))?;
        self.add_controller()
    }

    /// With a copy of the first one's state folder.
    pub fn add_controller(&mut self) -> anyhow::Result<()> {
        let number = u8::try_from(self.others.len() + 2)?;
        let machine = controller(&self.site, &format!("controller{number}"), 2 + number, &self.programs)?;
        machine.await_boot()?;
        self.point_at_database(&machine)?;
        machine.sh(&format!("rm -r {STATE}/*"))?;
        command::output(self.operator().arg("controllers"))?;
        for file in std::fs::read_dir(self.controller.on_disk(STATE))?.flatten().filter(|entry| entry.path().is_file())
        {
            machine.copy(&file.path(), STATE)?;
        }
        machine.sh(&format!("chown stoker: {STATE}/*; chmod 600 {STATE}/*; systemctl start stoker-controller"))?;
        let is_listed = || {
            std::fs::read_to_string(self.admin_file()).is_ok_and(|file| file.contains(&format!("{}:", machine.address)))
        };
        until("admin.toml to have the new controller", || is_listed().then_some(()))?;
        self.others.push(machine);
        Ok(())
    }

    pub fn controllers(&self) -> impl Iterator<Item = &Machine> {
        [&self.controller].into_iter().chain(&self.others)
    }

    /// Adds a machine that is off, and has no agent.
    pub fn add_bare(&mut self) -> anyhow::Result<Machine> {
        let number = u8::try_from(self.nodes.len() + 1)?;
        let machine = Machine::build(&self.site, &format!("n{number}"), 10 + number, &image::ensure()?, Vec::new())?;
        self.nodes.push(machine.clone());
        Ok(machine)
    }

    /// Adds a virtual machine that is off, and has no agent.
    pub fn add_virtual(&mut self, settings: VirtualMachine) -> anyhow::Result<Machine> {
        let number = u8::try_from(self.nodes.len() + 1)?;
        let machine = Machine::build_virtual(&self.site, &format!("n{number}"), 10 + number, settings)?;
        self.nodes.push(machine.clone());
        Ok(machine)
    }

    pub fn operator(&self) -> Command {
        operator(&self.site, &self.programs)
    }

    /// Restarts the controller with these lines in its unit's `[Service]` section.
    pub fn reconfigure(&self, lines: &str) -> anyhow::Result<()> {
        let drop_in = "/etc/systemd/system/stoker-controller.service.d/lab.conf";
        self.controller.write(drop_in, format!("[Service]\n{lines}\n").as_bytes())?;
        self.controller.sh("systemctl daemon-reload; systemctl restart stoker-controller").map(drop)
    }

    /// Restarts the controller with further options of `serve`.
    pub fn serve_with(&self, options: &str) -> anyhow::Result<()> {
        self.reconfigure(&format!(
            "ExecStart=\nExecStart=/usr/bin/controller serve --state-dir /var/lib/stoker-controller {options}"
        ))
    }

    pub fn admin_file(&self) -> PathBuf {
        self.controller.on_disk(ADMIN)
    }

    /// Makes a token with labels such as `role=web`.
    pub fn token(&self, labels: &[&str]) -> anyhow::Result<String> {
        let labels = labels.iter().flat_map(|label| ["--label", label]);
        Ok(command::output(self.operator().args(["token", "create"]).args(labels))?.trim().into())
    }

    /// Joins the nodes, and waits until they are online.
    pub fn enrol(&self, nodes: &[Machine], labels: &[&str]) -> anyhow::Result<()> {
        let token = self.token(labels)?;
        nodes
            .iter()
            .try_for_each(|node| command::output(&mut node.command(&["stoker-agent", "join", &token])?).map(drop))?;
        nodes.iter().try_for_each(|node| self.await_state(node, "online"))
    }

    /// Waits until the controller says that the node is `online` or `offline`.
    pub fn await_state(&self, node: &Machine, state: &str) -> anyhow::Result<()> {
        until(&format!("{} to be {state}", node.name), || {
            let nodes: serde_json::Value =
                serde_json::from_str(&command::output(self.operator().args(["nodes", "--json"])).ok()?).ok()?;
            nodes
                .as_array()?
                .iter()
                .any(|listed| listed["name"] == *node.name && listed["state"] == state)
                .then_some(())
        })
    }

    pub fn leave_standing(self) -> anyhow::Result<()> {
        self.keeper.leave_standing().context("the lab's keeper has gone")
    }
}
