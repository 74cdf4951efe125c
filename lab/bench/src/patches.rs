//! How many bytes an update of a large file takes, beside rsync.

use std::fs;
use std::process::Command;

use anyhow::{Context, ensure};
use lab::cluster::Cluster;
use lab::{command, conda, host};

use crate::measure::{operate, row, seconds};
use crate::slow_link::SlowLink;

const STACK: &str =
    "name: release\ngroups: {all: {select: {}}}\nsteps: {file: {nodes: all, files: {/srv/release: {source: release}}}}";

/// Saves a program from the newest version of a Debian package as `0`, and from the one before as `1`.
const TWO_BUILDS: &str = r#"
name=$(apt-cache search --names-only "^$1\$" | cut -d ' ' -f 1 | tail -n 1); program=$2
set -- $(apt-cache madison "$name" | grep Packages | cut -d '|' -f 2 | uniq)
[ $# -gt 1 ] || { echo "apt knows no two versions of $name" >&2; exit 1; }
save() { apt-get -qq download "$name=$1"; dpkg-deb --fsys-tarfile ./*.deb | tar -xO --wildcards "./$program" >"$2"; rm ./*.deb; }
save "$1" 0; save "$2" 1; echo "$name, from $2 to $1""#;

/// The cluster has one node, which has not enrolled yet.
pub fn run(cluster: &Cluster) -> anyhow::Result<()> {
    host::install_packages(host::FOR_PATCHES)?;
    let link = SlowLink::insert(cluster)?;
    cluster.enrol(&cluster.nodes, &[])?;
    fs::write(cluster.site.folder().join("stack.yaml"), STACK)?;

    let mut noise = vec![0; 80_000_000];
    fastrand::fill(&mut noise);
    let (head, tail) = noise.split_at(fastrand::usize(..noise.len()));
    update("8 bytes inserted in 80 MB", [&noise, &[head, b"inserted", tail].concat()], &link, cluster)?;
    for (package, program) in
        [("containerd", "usr/bin/containerd"), ("postgresql-[0-9][0-9]", "usr/lib/postgresql/*/bin/postgres")]
    {
        let folder = tempfile::tempdir()?;
        let mut fetch = Command::new("sh");
        let versions = command::output(fetch.args(["-ec", TWO_BUILDS, "sh", package, program]).current_dir(&folder))?;
        let [before, after] = ["1", "0"].map(|name| fs::read(folder.path().join(name)));
        update(versions.trim(), [&before?, &after?], &link, cluster)?;
    }
    let [before, after] = conda::REBUILT.map(|set| anyhow::Ok(fs::read(set.ensure()?.join("bin/sops"))?));
    update("sops, from 3.10.1 to 3.10.2", [&before?, &after?], &link, cluster)
}

fn update(what: &str, [before, after]: [&[u8]; 2], link: &SlowLink, cluster: &Cluster) -> anyhow::Result<()> {
    let folder = cluster.site.folder();
    let deploy = |content| {
        fs::write(folder.join("release"), content)?;
        link.take_bytes();
        let time = operate(cluster, "deploy .", "1 changed")?;
        let bytes = link.take_bytes();
        ensure!(fs::read(cluster.nodes[0].on_disk("/srv/release"))? == content, "the node has another file");
        Ok((time, bytes))
    };
    let (first_time, [_, first]) = deploy(before)?;
    let (time, [upload, to_node]) = deploy(after)?;
    operate(cluster, "destroy release --yes", "succeeded")?;

    fs::write(folder.join("copy"), before)?;
    let arguments = ["-z", "--no-whole-file", "--ignore-times", "--stats", "--no-human-readable", "release", "copy"];
    let stats = command::output(Command::new("rsync").args(arguments).current_dir(&folder))?;
    let total = |line: &str| line.strip_prefix("Total bytes ")?.split_once(": ")?.1.parse::<u64>().ok();
    let rsync =
        stats.lines().filter_map(total).reduce(|sent, received| sent + received).context("rsync gave no totals")?;

    let share = |bytes: u64| format!("{:.2}%", bytes as f64 * 100.0 / after.len() as f64);
    let [first, upload, to_node, rsync] = [first, upload, to_node, rsync].map(share);
    row(&format!("{what}, {} bytes", after.len()), format_args!("rsync -z sends {rsync}"));
    row("  Stoker, the first time", format_args!("{first} to the node, {}", seconds(first_time)));
    row("  Stoker, the update", format_args!("{upload} on the upload, {to_node} to the node, {}", seconds(time)));
    Ok(())
}
