//! Salt, Ansible and pyinfra, each with its fast settings: no facts, warm connections, pipelining, and a fork for
//! each node.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use lab::cluster::Cluster;
use lab::command::{self, until};

use crate::measure::on_all;
use crate::slow_link::{HUB, SlowLink};

/// The job of [`crate::job`], as each is given it.
pub const JOB: [(&str, &str); 3] =
    [("job.py", include_str!("job.py")), ("job.yaml", include_str!("job.yaml")), ("job.sls", include_str!("job.sls"))];

#[derive(Clone, Copy, PartialEq)]
pub enum Tool {
    Pyinfra,
    Ansible,
    Mitogen,
    Salt,
}

pub struct Peers<'a> {
    cluster: &'a Cluster,
    /// The folder that has the tools, which the nodes have as `/opt/peers`.
    tools: PathBuf,
    /// Where they run, and find their files.
    pub folder: PathBuf,
    /// The addresses for ssh, with commas between.
    hosts: String,
    link: Option<&'a SlowLink>,
}

impl<'a> Peers<'a> {
    /// With a link, they reach the nodes through it.
    pub fn new(cluster: &'a Cluster, image: &Path, link: Option<&'a SlowLink>) -> anyhow::Result<Self> {
        let folder = cluster.site.folder().join("peers");
        fs::create_dir(&folder)?;
        let mut hosts = Vec::from_iter(cluster.nodes.iter().map(|node| node.address.clone()));
        if let Some(link) = link {
            for (number, host) in hosts.iter_mut().enumerate() {
                let node = std::mem::replace(host, format!("127.0.1.{}", number + 1));
                link.relay(format!("{host}:22"), format!("{node}:22"))?;
            }
        }
        let peers = Self { cluster, tools: image.join("opt/peers"), folder, hosts: hosts.join(","), link };
        peers.set_up_ssh().map(|()| peers)
    }

    /// Gives the tool's name and version. Salt goes last, since its minions stay and take processor time.
    pub fn start(&self, tool: Tool) -> anyhow::Result<String> {
        let (name, environment, package) = match tool {
            Tool::Pyinfra => ("pyinfra", "ssh", "pyinfra"),
            Tool::Ansible => ("Ansible", "ssh", "ansible-core"),
            Tool::Mitogen => ("Ansible with Mitogen", "ssh", "mitogen"),
            Tool::Salt => ("Salt", "salt", "salt"),
        };
        if tool == Tool::Salt {
            self.start_salt()?;
        }
        let shown =
            command::output(Command::new(self.tools.join(environment).join("bin/pip")).args(["show", package]))?;
        Ok(format!("{name} {}", shown.lines().find_map(|line| line.strip_prefix("Version: ")).unwrap_or_default()))
    }

    /// `job` is the name of a file in the folder, without its ending.
    pub fn deploy(&self, tool: Tool, job: &str) -> Command {
        self.run(tool, [&format!("{job}.py"), &format!("ansible-playbook {job}.yaml"), &format!("state.apply {job}")])
    }

    pub fn one_command(&self, tool: Tool) -> Command {
        self.run(tool, ["exec -- /bin/true", "ansible all -m command -a /bin/true", "cmd.run /bin/true"])
    }

    fn run(&self, tool: Tool, [pyinfra, ansible, salt]: [&str; 3]) -> Command {
        let hosts = &self.hosts;
        let plugins =
            format!("$(echo {}/ssh/lib/*/site-packages/ansible_mitogen/plugins/strategy)", self.tools.display());
        let ssh = "--ssh-user root --ssh-key key --data ssh_known_hosts_file=/dev/null --data ssh_strict_host_key_checking=no";
        self.shell(&match tool {
            Tool::Pyinfra => format!("pyinfra -y {ssh} {hosts} {pyinfra}"),
            Tool::Ansible => format!("{ansible} -i {hosts}"),
            Tool::Mitogen => {
                format!("ANSIBLE_STRATEGY=mitogen_linear ANSIBLE_STRATEGY_PLUGINS={plugins} {ansible} -i {hosts}")
            }
            Tool::Salt => format!("salt -c . -t 120 '*' {salt}"),
        })
    }

    /// In the lab's control group, so that what it leaves running ends with the lab.
    fn shell(&self, script: &str) -> Command {
        let site = &self.cluster.site;
        let joining =
            site.cgroups().into_iter().map(|cgroup| format!("echo 0 >{}/boot/cgroup.procs; ", cgroup.display()));
        let mut shell = site.in_hub("sh".as_ref());
        shell.args(["-ec", &(joining.collect::<String>() + script)]).current_dir(&self.folder);
        shell.env("LC_ALL", "C.UTF-8").env("HOME", &self.folder);
        shell.env("PATH", format!("{0}/ssh/bin:{0}/salt/bin:/usr/bin:/bin", self.tools.display()));
        shell
    }

    fn set_up_ssh(&self) -> anyhow::Result<()> {
        let key = command::output(&mut self.shell("ssh-keygen -q -t ed25519 -N '' -f key; cat key.pub"))?;
        on_all(&self.cluster.nodes, &format!("mkdir -p /root/.ssh; echo '{key}' >/root/.ssh/authorized_keys"))?;
        let settings = format!(
            "[defaults]\nforks=10\nremote_user=root\nprivate_key_file=key\nhost_key_checking=no\ninterpreter_python=/usr/bin/python3\nlocal_tmp={0}/tmp\n\
             [ssh_connection]\npipelining=yes\ncontrol_path_dir={0}\nssh_common_args=-o UserKnownHostsFile=/dev/null\n",
            self.folder.display()
        );
        Ok(fs::write(self.folder.join("ansible.cfg"), settings)?)
    }

    fn start_salt(&self) -> anyhow::Result<()> {
        let interface = if self.link.is_some() { std::net::Ipv4Addr::LOCALHOST } else { HUB };
        if let Some(link) = self.link {
            for port in [4505, 4506] {
                link.relay(format!("{HUB}:{port}"), format!("{interface}:{port}"))?;
            }
        }
        let master = format!(
            "interface: {interface}\nauto_accept: true\nenable_fqdns_grains: false\nroot_dir: {0}/../salt\nfile_roots: {{base: [{0}]}}\n",
            self.folder.display()
        );
        fs::write(self.folder.join("master"), master)?;
        command::output(&mut self.shell("salt-master -c . --daemon >/dev/null 2>&1"))?;
        let minion =
            format!("master: {HUB}\\nenable_fqdns_grains: false\\nacceptance_wait_time: 2\\nid: $(hostname)\\n");
        let start = "systemd-run --quiet /opt/peers/salt/bin/python /opt/peers/salt/bin/salt-minion";
        on_all(&self.cluster.nodes, &format!("mkdir -p /etc/salt; printf \"{minion}\" >/etc/salt/minion; {start}"))?;
        let have_all_answered = |answers: &String| answers.matches("True").count() == self.cluster.nodes.len();
        let answers = || command::output(&mut self.shell("salt -c . '*' test.ping")).ok().filter(have_all_answered);
        until("Salt's minions", answers).map(drop)
    }
}
