//! A base layer of 60 resources, on ten nodes over the slow link, by Stoker and by its peers.

use std::fs;
use std::time::Duration;

use lab::cluster::Cluster;

use crate::measure::{on_all, operate, row, seconds, time};
use crate::peers::{Peers, Tool};
use crate::slow_link::SlowLink;

const ACCOUNTS: usize = 4;
const FOLDERS: usize = 8;
const FILES: usize = 32;
const LINKS: usize = 4;
const LINES: usize = 4;
const SERVICES: usize = 2;

/// The file that the lines go into is there before, as a distribution's would be.
const RESET: &str = "
systemctl --quiet disable --now base0 base1 2>/dev/null || true
rm -rf /etc/base /etc/systemd/system/base?.service; mkdir /etc/base; echo '# settings' >/etc/base/settings
for number in 0 1 2 3; do userdel user$number || true; groupdel team$number || true; done 2>/dev/null
systemctl daemon-reload; sync";

const VERIFY: &str = "
systemctl --quiet is-active base0; systemctl --quiet is-enabled base1; id -Gn user3 | grep -q team3
test $(cat /etc/base/folder*/file* | wc -l) = 32; test $(grep -c ^key /etc/base/settings) = 4; test -f /etc/base/link3";

const UNIT: &str = "[Service]\nExecStart=/bin/sleep infinity\n[Install]\nWantedBy=multi-user.target\n";

/// The layer in each tool's language. Stoker has a step for the accounts, one for the files and one for the services.
#[derive(Default)]
struct Layer {
    user_groups: Vec<String>,
    users: Vec<String>,
    files: Vec<String>,
    services: Vec<String>,
    pyinfra: Vec<String>,
    ansible: Vec<String>,
    salt: Vec<String>,
}

impl Layer {
    fn new() -> Self {
        let mut layer = Self::default();
        (0..ACCOUNTS).for_each(|number| layer.add_account(number));
        (0..FOLDERS).for_each(|number| layer.add_folder(&format!("/etc/base/folder{number}")));
        for number in 0..FILES {
            let path = format!("/etc/base/folder{}/file{number}", number % FOLDERS);
            layer.add_file(&path, &format!("file{number}"));
        }
        (0..LINKS).for_each(|number| layer.add_link(&format!("/etc/base/link{number}"), "/etc/base/folder0/file0"));
        layer.add_lines("/etc/base/settings");
        (0..SERVICES).for_each(|number| layer.add_service(&format!("base{number}")));
        layer
    }

    fn add_for_peers(&mut self, pyinfra: String, ansible: String, salt: String) {
        self.pyinfra.push(pyinfra);
        self.ansible.push(format!("    - ansible.builtin.{ansible}"));
        self.salt.push(format!("state{}: {{{salt}}}", self.salt.len()));
    }

    fn add_account(&mut self, number: usize) {
        let [user, group] = ["user", "team"].map(|name| format!("{name}{number}"));
        self.user_groups.push(group.clone());
        self.add_for_peers(
            format!("server.group(group='{group}')"),
            format!("group: {{name: {group}}}"),
            format!("group.present: [{{name: {group}}}]"),
        );
        self.users.push(format!("{user}: {{groups: [{group}]}}"));
        self.add_for_peers(
            format!("server.user(user='{user}', groups=['{group}'])"),
            format!("user: {{name: {user}, groups: [{group}]}}"),
            format!("user.present: [{{name: {user}}}, {{groups: [{group}]}}]"),
        );
    }

    fn add_folder(&mut self, path: &str) {
        self.files.push(format!("{path}: {{directory: true}}"));
        self.add_for_peers(
            format!("files.directory(path='{path}')"),
            format!("file: {{path: {path}, state: directory}}"),
            format!("file.directory: [{{name: {path}}}]"),
        );
    }

    fn add_file(&mut self, path: &str, source: &str) {
        self.files.push(format!("{path}: {{source: {source}}}"));
        self.add_for_peers(
            format!("files.put(src='{source}', dest='{path}', create_remote_dir=False)"),
            format!("copy: {{src: {source}, dest: {path}}}"),
            format!("file.managed: [{{name: {path}}}, {{source: 'salt://{source}'}}]"),
        );
    }

    fn add_link(&mut self, path: &str, target: &str) {
        self.files.push(format!("{path}: {{link: {target}}}"));
        self.add_for_peers(
            format!("files.link(path='{path}', target='{target}', create_remote_dir=False)"),
            format!("file: {{path: {path}, src: {target}, state: link}}"),
            format!("file.symlink: [{{name: {path}}}, {{target: {target}}}]"),
        );
    }

    fn add_lines(&mut self, path: &str) {
        let lines = Vec::from_iter((0..LINES).map(|number| format!("key{number}=on")));
        let rules = Vec::from_iter(lines.iter().map(|line| format!("{{line: {line}}}")));
        self.files.push(format!("{path}: {{lines: [{}]}}", rules.join(", ")));
        for line in lines {
            self.add_for_peers(
                format!("files.line(path='{path}', line='{line}')"),
                format!("lineinfile: {{path: {path}, line: {line}}}"),
                format!("file.append: [{{name: {path}}}, {{text: {line}}}]"),
            );
        }
    }

    /// It counts as two resources: its unit file, and its state.
    fn add_service(&mut self, name: &str) {
        self.add_file(&format!("/etc/systemd/system/{name}.service"), "unit");
        self.files.pop();
        self.services.push(format!("{name}: {{exec: [/bin/sleep, infinity]}}"));
        self.add_for_peers(
            format!("systemd.service('{name}', running=True, enabled=True)"),
            format!("systemd_service: {{name: {name}, enabled: true, state: started}}"),
            format!("service.running: [{{name: {name}}}, {{enable: true}}]"),
        );
    }

    /// Each with its name.
    fn texts(&self) -> Vec<(String, String)> {
        let [user_groups, users, files, services] =
            [&self.user_groups, &self.users, &self.files, &self.services].map(|entries| entries.join(", "));
        let stack = format!(
            "name: base\ngroups: {{all: {{select: {{}}}}}}\nsteps:
  accounts: {{nodes: all, user_groups: [{user_groups}], users: {{{users}}}}}
  files: {{nodes: all, files: {{{files}}}}}
  services: {{nodes: all, settle: 0s, services: {{{services}}}}}"
        );
        let texts = [
            ("stack.yaml", stack),
            ("base.py", format!("from pyinfra.operations import files, server, systemd\n{}", self.pyinfra.join("\n"))),
            ("base.yaml", format!("- hosts: all\n  gather_facts: false\n  tasks:\n{}", self.ansible.join("\n"))),
            ("base.sls", self.salt.join("\n")),
            ("unit", UNIT.into()),
        ];
        let sources = (0..FILES).map(|number| (format!("file{number}"), format!("setting={number}\n")));
        texts.into_iter().map(|(name, text)| (name.into(), text)).chain(sources).collect()
    }
}

/// The peers take minutes, so each time is one try. Before it, the tool has run a command on the nodes.
pub fn run(cluster: &Cluster, link: &SlowLink, peers: &Peers) -> anyhow::Result<()> {
    for (name, text) in Layer::new().texts() {
        fs::write(peers.folder.join(name), text)?;
    }
    link.set_slow(true);
    let measure = |title: &str, deploy: &dyn Fn(&str) -> anyhow::Result<Duration>| {
        on_all(&cluster.nodes, RESET)?;
        let first = deploy("30 changed")?;
        on_all(&cluster.nodes, VERIFY)?;
        let [first, unchanged] = [first, deploy("30 unchanged")?].map(seconds);
        row(&format!("60 resources over 50 ms: {title}"), format_args!("first {first}, unchanged {unchanged}"));
        anyhow::Ok(())
    };
    operate(cluster, "exec --all -- /bin/true", "")?;
    measure("Stoker", &|says| operate(cluster, "deploy peers/stack.yaml", says))?;
    operate(cluster, "destroy base --yes", "succeeded")?;
    for tool in [Tool::Pyinfra, Tool::Mitogen, Tool::Salt] {
        let title = peers.start(tool)?;
        time(&mut peers.one_command(tool), "")?;
        measure(&title, &|_| time(&mut peers.deploy(tool, "base"), ""))?;
    }
    Ok(())
}
