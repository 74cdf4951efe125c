//! What the tests share: a cluster, a folder for a stack's files, and an operator in it.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};

use lab::cluster::Cluster;
use lab::machine::Machine;
use serde_json::Value as Json;

pub fn programs() -> &'static Path {
    Path::new(env!("CARGO_BIN_EXE_lab")).parent().unwrap()
}

pub fn example(name: &str) -> String {
    format!("{}/../examples/{name}", env!("CARGO_MANIFEST_DIR"))
}

fn serial() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

pub struct Lab {
    pub cluster: Cluster,
}

impl Lab {
    /// With every node enrolled as `role=test`.
    pub fn new(nodes: u8) -> Self {
        let lab = Self::unenrolled(nodes);
        lab.cluster.enrol(&lab.cluster.nodes, &["role=test"]).unwrap();
        lab
    }

    /// Enrols each node with the label at its position, unless that is empty.
    pub fn labelled(labels: &[&str]) -> Self {
        let lab = Self::unenrolled(labels.len() as u8);
        (1..).zip(labels).filter(|(_, label)| !label.is_empty()).for_each(|(node, label)| lab.enrol(node, label));
        lab
    }

    pub fn enrol(&self, node: usize, label: &str) {
        self.cluster.enrol(std::slice::from_ref(self.node(node)), &[label]).unwrap();
    }

    /// Waits for an event whose line has this text.
    #[track_caller]
    pub fn await_event(&self, text: &str) {
        self.start("events -f").await_text(text);
    }

    /// The runs of a stack that have ended, the first first, each as its cause and its state.
    pub fn history(&self, stack: &str) -> Vec<String> {
        let mut runs = self.run(&format!("history {stack} --json")).json().as_array().unwrap().clone();
        runs.retain(|run| run["state"] != "running");
        runs.iter().map(|run| format!("{} {}", run["cause"], run["state"]).replace('"', "")).collect()
    }

    #[track_caller]
    pub fn await_runs(&self, stack: &str, runs: &[&str]) {
        let _ = lab::command::until("the runs", || (self.history(stack).len() >= runs.len()).then_some(()));
        assert_eq!(self.history(stack), runs, "{}", self.run("events").stdout);
    }

    pub fn unenrolled(nodes: u8) -> Self {
        let lab = Self {
            cluster: Cluster::boot(&format!("test-{}-{}", std::process::id(), serial()), nodes, programs()).unwrap(),
        };
        fs::create_dir(lab.folder()).unwrap();
        lab
    }

    /// The operator's working folder.
    pub fn folder(&self) -> PathBuf {
        self.cluster.site.folder().join("operator")
    }

    /// `n1` is node 1.
    pub fn node(&self, number: usize) -> &Machine {
        &self.cluster.nodes[number - 1]
    }

    pub fn sh(&self, node: usize, script: &str) -> String {
        self.node(node).sh(script).unwrap()
    }

    pub fn on_controller(&self, script: &str) -> String {
        self.cluster.controller.sh(script).unwrap()
    }

    /// Runs a shell command on a machine, whatever it exits with.
    pub fn try_on(&self, machine: &Machine, script: &str) -> Ended {
        self.spawn(machine.command(&["sh", "-c", script]).unwrap()).wait()
    }

    /// Waits until `stoker-agent status` says so.
    pub fn await_agent(&self, node: usize, text: &str) {
        until(text, || self.try_on(self.node(node), "stoker-agent status").stdout.contains(text));
    }

    pub fn holds(&self, node: usize, script: &str) -> bool {
        self.sh(node, &format!("if {script}; then echo yes; fi")).ends_with("yes\n")
    }

    pub fn await_that(&self, node: usize, script: &str) {
        until(script, || self.node(node).sh(script).is_ok());
    }

    pub fn main_pid(&self, node: usize, unit: &str) -> String {
        self.sh(node, &format!("systemctl show --value --property MainPID {unit}"))
    }

    pub fn stop_agent(&self, node: usize) {
        self.sh(node, "systemctl stop stoker-agent");
        self.cluster.await_state(self.node(node), "offline").unwrap();
    }

    pub fn file(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.folder().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    /// Writes the stack `app`, whose group `all` has every node. `rest` holds its other keys.
    pub fn stack(&self, rest: &str) {
        self.file("stack.yaml", format!("name: app\ngroups: {{all: {{select: {{}}}}}}\n{rest}"));
    }

    pub fn operator(&self, arguments: &[&str]) -> Command {
        let mut command = self.cluster.operator();
        command.args(arguments).current_dir(self.folder());
        command
    }

    /// Starts a `controller` command whose arguments hold no spaces.
    pub fn start(&self, arguments: &str) -> Started {
        self.spawn(self.operator(&arguments.split(' ').collect::<Vec<_>>()))
    }

    /// Starts a shell command on a terminal, where `controller` is the operator's.
    pub fn on_terminal(&self, script: &str, typed: &str) -> Started {
        self.file("typed", typed);
        let mut terminal = self.cluster.site.in_hub("sh".as_ref());
        let script = format!("stty rows 40 cols 120; PATH={}:$PATH; {script}", programs().display());
        terminal
            .args(["-c", r#"exec script --quiet --return --flush --command "$0" /dev/null <typed"#, &script])
            .current_dir(self.folder());
        terminal.env("STOKER_CONFIG", self.cluster.admin_file()).env("TERM", "xterm").env("NO_COLOR", "1");
        self.spawn(terminal)
    }

    pub fn spawn(&self, mut command: Command) -> Started {
        let [stdout, stderr] =
            ["out", "err"].map(|stream| self.cluster.site.folder().join(format!("{}.{stream}", serial())));
        let child = command
            .stdin(Stdio::null())
            .stdout(File::create(&stdout).unwrap())
            .stderr(File::create(&stderr).unwrap())
            .spawn()
            .unwrap();
        Started { child, stdout, stderr }
    }

    pub fn run(&self, arguments: &str) -> Ended {
        self.start(arguments).wait()
    }

    /// Keeps its configuration in `NAME.toml`.
    pub fn add_operator(&self, name: &str, options: &str) {
        self.file(&format!("{name}.toml"), self.run(&format!("operator add {name} {options}")).ok().stdout);
    }

    pub fn run_as(&self, operator: &str, arguments: &str) -> Ended {
        self.run(&format!("--config {operator}.toml {arguments}"))
    }

    /// Runs a script in the operator's folder and on the lab's network, with `controller` and other people's clients.
    pub fn shell(&self, script: &str) -> Ended {
        let mut shell = self.cluster.site.in_hub("sh".as_ref());
        let path = format!("PATH={}:$PATH:{}/bin", programs().display(), lab::conda::CLIENTS.prefix().display());
        shell
            .args(["-ec", &format!("{path}; {script}")])
            .current_dir(self.folder())
            .env("STOKER_CONFIG", self.cluster.admin_file());
        self.spawn(shell).wait()
    }

    pub fn run_with(&self, arguments: &[&str]) -> Ended {
        self.spawn(self.operator(arguments)).wait()
    }

    pub fn deploy(&self, rest: &str) -> Ended {
        self.stack(rest);
        self.run("deploy .")
    }

    /// The states of the latest run's tasks, by step and then by node.
    pub fn states(&self) -> Vec<String> {
        let status = self.run("status app --json").json();
        let tasks = status["steps"].as_array().unwrap().iter().flat_map(|step| step["tasks"].as_array().unwrap());
        tasks.map(|task| task["state"].as_str().unwrap().into()).collect()
    }
}

/// Sends a unit's main process SIGKILL, and waits until the next is ready.
pub fn kill(machine: &Machine, unit: &str) {
    let show = || machine.sh(&format!("systemctl show --property MainPID,SubState {unit}")).unwrap();
    let before = machine.sh(&format!("systemctl show --value --property MainPID {unit}")).unwrap();
    machine.sh(&format!("kill -KILL {before}")).unwrap();
    until("systemd to restart it", || {
        let now = show();
        now.contains("SubState=running") && !now.contains(&format!("MainPID={before}"))
    });
}

/// Installs a `systemctl` that fails every other question, as the real one does while systemd executes itself anew. A
/// real `daemon-reexec` hits a question only by chance, and may stall it for long.
pub const UNSTEADY_SYSTEMCTL: &str = r#"cat >/usr/local/bin/systemctl <<'END'
#!/bin/sh
case " $* " in *" list-units "* | *" show "* | *" is-active "*) mkdir /run/refused 2>/dev/null && exit 1; rmdir /run/refused ;; esac
exec /bin/systemctl "$@"
END
chmod +x /usr/local/bin/systemctl"#;

/// A step whose script counts its runs in `/runs`, and then waits for `/go`.
pub const GATED: &str =
    "work: {nodes: all, run: 'echo ran >>/runs; echo waiting; until [ -e /go ]; do sleep 0.05; done; echo through'}";

pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    lab::command::until(what, || holds().then_some(())).unwrap();
}

pub struct Started {
    pub child: Child,
    stdout: PathBuf,
    stderr: PathBuf,
}

fn read(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap()).into()
}

impl Started {
    pub fn printed(&self) -> String {
        read(&self.stdout) + &read(&self.stderr)
    }

    #[track_caller]
    pub fn await_text(&self, text: &str) -> &Self {
        let seen = lab::command::until(text, || self.printed().contains(text).then_some(()));
        assert!(seen.is_ok(), "never saw {text:?} in:\n{}", self.printed());
        self
    }

    #[track_caller]
    pub fn wait(mut self) -> Ended {
        let status = lab::command::until("the command to end", || self.child.try_wait().unwrap());
        assert!(status.is_ok(), "it did not end; it printed:\n{}", self.printed());
        Ended { status: status.unwrap().code(), stdout: read(&self.stdout), stderr: read(&self.stderr) }
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}

pub struct Ended {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ended {
    #[track_caller]
    pub fn never_says(self, text: &str) -> Self {
        assert!(
            !self.stdout.contains(text) && !self.stderr.contains(text),
            "{text:?} is in:\n{}{}",
            self.stdout,
            self.stderr
        );
        self
    }

    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, Some(status), "it printed:\n{}{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        self.exits(0)
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(
            self.stdout.contains(text) || self.stderr.contains(text),
            "no {text:?} in:\n{}{}",
            self.stdout,
            self.stderr
        );
        self
    }

    #[track_caller]
    pub fn json(self) -> Json {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("no JSON in:\n{}{}", self.stdout, self.stderr))
    }
}
