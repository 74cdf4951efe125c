//! The same job by Salt, Ansible and pyinfra, each with its fast settings: no facts, warm connections, pipelining,
//! and a fork for each node.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::job::{self, FILES, ROUNDS};
use crate::measure::{median, on_all, time};
use lab::cluster::Cluster;
use lab::command::{self, until};

const JOBS: [(&str, &str); 3] = [
    ("job.py", include_str!("job.py")),
    ("playbook.yaml", include_str!("playbook.yaml")),
    ("job.sls", include_str!("job.sls")),
];

/// `tools` is the folder that has them, which the nodes have as `/opt/peers`.
pub fn run(cluster: &Cluster, tools: &Path) -> anyhow::Result<()> {
    let folder = cluster.site.folder().join("peers");
    fs::create_dir(&folder)?;
    FILES.iter().chain(&JOBS).try_for_each(|(name, text)| fs::write(folder.join(name), text))?;
    // In the lab's control group, so that what it leaves running ends with the lab.
    let shell = |script: &str| {
        let joining = cluster
            .site
            .cgroups()
            .into_iter()
            .map(|cgroup| format!("echo 0 >{}/boot/cgroup.procs; ", cgroup.display()));
        let mut shell = cluster.site.in_hub("sh".as_ref());
        shell
            .args(["-ec", &(joining.collect::<String>() + script)])
            .current_dir(&folder)
            .env("LC_ALL", "C.UTF-8")
            .env("HOME", &folder);
        shell.env("PATH", format!("{0}/ssh/bin:{0}/salt/bin:/usr/bin:/bin", tools.display()));
        shell
    };
    let measure = |name: &str, (tool, package): (&str, &str), deploy: &str, one_command: &str| {
        let shown = command::output(Command::new(tools.join(tool).join("bin/pip")).args(["show", package]))?;
        let version = shown.lines().find_map(|line| line.strip_prefix("Version: ")).unwrap_or_default();
        let first = job::first(cluster, || Ok(()), || time(&mut shell(deploy), ""))?;
        let [unchanged, one_command] =
            [deploy, one_command].map(|script| median(ROUNDS, || time(&mut shell(script), "")));
        job::show(&format!("{name} {version}"), [first, unchanged?, one_command?]);
        anyhow::Ok(())
    };

    let key = command::output(&mut shell("ssh-keygen -q -t ed25519 -N '' -f key; cat key.pub"))?;
    on_all(&cluster.nodes, &format!("mkdir -p /root/.ssh; echo '{key}' >/root/.ssh/authorized_keys"))?;
    let hosts = Vec::from_iter(cluster.nodes.iter().map(|node| node.address.as_str())).join(",");
    let pyinfra = format!(
        "pyinfra -y --ssh-user root --ssh-key key --data ssh_known_hosts_file=/dev/null --data ssh_strict_host_key_checking=no {hosts}"
    );
    measure("pyinfra", ("ssh", "pyinfra"), &format!("{pyinfra} job.py"), &format!("{pyinfra} exec -- /bin/true"))?;

    let settings = format!(
        "[defaults]\nforks=10\nremote_user=root\nprivate_key_file=key\nhost_key_checking=no\ninterpreter_python=/usr/bin/python3\nlocal_tmp={0}/tmp\n\
         [ssh_connection]\npipelining=yes\ncontrol_path_dir={0}\nssh_common_args=-o UserKnownHostsFile=/dev/null\n",
        folder.display()
    );
    fs::write(folder.join("ansible.cfg"), settings)?;
    let mitogen = format!(
        "export ANSIBLE_STRATEGY=mitogen_linear ANSIBLE_STRATEGY_PLUGINS=\"$(echo {}/ssh/lib/*/site-packages/ansible_mitogen/plugins/strategy)\";",
        tools.display()
    );
    for (name, package, setting) in [("Ansible", "ansible-core", ""), ("Ansible with Mitogen", "mitogen", &mitogen)] {
        let [deploy, one_command] = ["ansible-playbook playbook.yaml", "ansible all -m command -a /bin/true"]
            .map(|start| format!("{setting} {start} -i {hosts}"));
        measure(name, ("ssh", package), &deploy, &one_command)?;
    }

    let master = "interface: 10.77.0.1\nauto_accept: true\nenable_fqdns_grains: false\n";
    fs::write(
        folder.join("master"),
        format!("{master}root_dir: {0}/../salt\nfile_roots: {{base: [{0}]}}\n", folder.display()),
    )?;
    command::output(&mut shell("salt-master -c . --daemon >/dev/null 2>&1"))?;
    let minion = "master: 10.77.0.1\\nenable_fqdns_grains: false\\nacceptance_wait_time: 2\\nid: $(hostname)\\n";
    on_all(
        &cluster.nodes,
        &format!(
            "mkdir -p /etc/salt; printf \"{minion}\" >/etc/salt/minion; systemd-run --quiet /opt/peers/salt/bin/python /opt/peers/salt/bin/salt-minion"
        ),
    )?;
    let answers = || {
        command::output(&mut shell("salt -c . '*' test.ping"))
            .ok()
            .filter(|answers| answers.matches("True").count() == cluster.nodes.len())
    };
    until("Salt's minions", answers)?;
    measure("Salt", ("salt", "salt"), "salt -c . -t 60 '*' state.apply job", "salt -c . -t 60 '*' cmd.run /bin/true")
}
