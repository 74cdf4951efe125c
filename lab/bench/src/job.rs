//! Four steps on ten nodes: a file, a script that reads it, another file, and a service.

use std::fs;
use std::time::Duration;

use lab::cluster::Cluster;

use crate::measure::{median, on_all, operate, row, seconds, time};
use crate::peers::{self, Peers, Tool};

pub const ROUNDS: usize = 3;

/// The job's files, by name, as each tool is given them.
const FILES: [(&str, &str); 4] = [
    ("params", "MEMBERS='10.77.0.11 10.77.0.12 10.77.0.13'\n"),
    ("configure", "#!/bin/sh\n. /etc/job/params\nprintf 'server=%s\\n' $MEMBERS >/etc/job/servers\n"),
    ("proxy", "http_proxy=http://proxy.example:3128\n"),
    ("job.service", "[Service]\nExecStart=/bin/sleep infinity\n[Install]\nWantedBy=multi-user.target\n"),
];

const STACK: &str = "
name: job
params: {settle: {default: 3s}}
groups: {all: {select: {}}}
steps:
  params: {nodes: all, files: {/etc/job/params: {template: params}}}
  configure: {nodes: all, script: configure}
  proxy: {nodes: all, files: {/etc/job/proxy: {template: proxy}}}
  service: {nodes: all, settle: '{{ params.settle }}', services: {job: {exec: [/bin/sleep, infinity]}}}
";

const RESET: &str = "systemctl --quiet disable --now job 2>/dev/null || true
rm -rf /etc/job /etc/systemd/system/job.service; mkdir /etc/job; systemctl daemon-reload; sync";
const VERIFY: &str = "systemctl --quiet is-active job; systemctl --quiet is-enabled job; grep -q 0.13 /etc/job/servers; test -s /etc/job/proxy";

pub fn write_files(cluster: &Cluster) -> std::io::Result<()> {
    FILES
        .iter()
        .chain([&("stack.yaml", STACK)])
        .try_for_each(|(name, text)| fs::write(cluster.site.folder().join(name), text))
}

/// The median time of a deployment to nodes that have none of the job.
fn first(
    cluster: &Cluster,
    before: impl Fn() -> anyhow::Result<()>,
    deploy: impl Fn() -> anyhow::Result<Duration>,
) -> anyhow::Result<Duration> {
    median(ROUNDS, || {
        before()?;
        on_all(&cluster.nodes, RESET)?;
        let time = deploy()?;
        on_all(&cluster.nodes, VERIFY).map(|_| time)
    })
}

fn show(tool: &str, [first, unchanged, command]: [Duration; 3]) {
    row(
        tool,
        format_args!("first {}, unchanged {}, one command {}", seconds(first), seconds(unchanged), seconds(command)),
    );
}

pub fn run(cluster: &Cluster) -> anyhow::Result<()> {
    write_files(cluster)?;
    // The script runs as a unit here too.
    let [params, configure, proxy, unit] = FILES.map(|(_, text)| format!("'{}'", text.replace('\'', r"'\''")));
    let by_hand = format!(
        "printf %s {params} >/etc/job/params; printf %s {configure} >/run/configure; systemd-run --quiet --wait sh /run/configure
         printf %s {proxy} >/etc/job/proxy; printf %s {unit} >/etc/systemd/system/job.service; systemctl --quiet enable --now job"
    );
    let floor = first(cluster, || Ok(()), || on_all(&cluster.nodes, &by_hand))?;
    row("the floor: a shell in each of 10 nodes", format_args!("first {}", seconds(floor)));

    let destroy = || operate(cluster, "destroy job --yes", "succeeded").map(drop);
    let deploy = |settle: &str, says| operate(cluster, &format!("deploy . -p settle={settle}"), says);
    deploy("0s", "succeeded")?;
    let settled = first(cluster, destroy, || deploy("3s", "40 changed"))?;
    let at_once = first(cluster, destroy, || deploy("0s", "40 changed"))?;
    let unchanged = median(ROUNDS * 4 + 1, || deploy("0s", "40 unchanged"))?;
    let command = median(ROUNDS * 4 + 1, || operate(cluster, "exec --all -- /bin/true", ""))?;
    show("Stoker, with settle: 0s", [at_once, unchanged, command]);
    let floors = |time: Duration| time.div_duration_f64(floor);
    row("  in floors", format_args!("first {:.2}, unchanged {:.2}", floors(at_once), floors(unchanged)));
    row("Stoker, with the default settle", format_args!("first {}", seconds(settled)));
    let chatty = median(ROUNDS, || operate(cluster, "exec --all -- seq 500000", "| 500000"))?;
    row("Stoker, a command that prints 500,000 lines on each", seconds(chatty));

    // An unchanged deploy has really looked.
    on_all(&cluster.nodes, "echo >/etc/job/proxy; systemctl stop job")?;
    deploy("0s", "20 changed")?;
    destroy()?;
    six_services(cluster)
}

pub fn run_peers(cluster: &Cluster, peers: &Peers) -> anyhow::Result<()> {
    FILES.iter().chain(&peers::JOB).try_for_each(|(name, text)| fs::write(peers.folder.join(name), text))?;
    for tool in [Tool::Pyinfra, Tool::Ansible, Tool::Mitogen, Tool::Salt] {
        let title = peers.start(tool)?;
        let deploy = || time(&mut peers.deploy(tool, "job"), "");
        let first = first(cluster, || Ok(()), deploy)?;
        show(&title, [first, median(ROUNDS, deploy)?, median(ROUNDS, || time(&mut peers.one_command(tool), ""))?]);
    }
    Ok(())
}

/// Each is a step of its own, with the default `settle`.
fn six_services(cluster: &Cluster) -> anyhow::Result<()> {
    let steps = (1..=6).map(|number| {
        format!("  s{number}: {{nodes: all, services: {{s{number}: {{exec: [/bin/sleep, infinity]}}}}}}\n")
    });
    fs::write(
        cluster.site.folder().join("six.yaml"),
        format!("name: six\ngroups: {{all: {{select: {{}}}}}}\nsteps:\n{}", String::from_iter(steps)),
    )?;
    let time = median(ROUNDS, || {
        let time = operate(cluster, "deploy six.yaml", "60 changed")?;
        on_all(&cluster.nodes, "for number in 1 2 3 4 5 6; do systemctl --quiet is-active s$number; done")?;
        operate(cluster, "destroy six --yes", "succeeded").map(|_| time)
    })?;
    row("Stoker, six services with the default settle", format_args!("first {}", seconds(time)));
    Ok(())
}
