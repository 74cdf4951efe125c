//! A folder of many small files: put on a node and taken off it, by Stoker and by `tar` and `rm`, each with a sync.

use std::fs;
use std::process::Command;

use lab::cluster::Cluster;
use lab::command;

use crate::job::ROUNDS;
use crate::measure::{median, on_all, operate, row, seconds};

pub const FILES: usize = 4000;

const STACK: &str =
    "name: tree\ngroups: {all: {select: {}}}\nsteps: {tree: {nodes: all, files: {/srv/tree: {source: tree}}}}";

/// Writes the stack `tree.yaml`. Its files have new content each time, of up to 4 KiB, in 40 folders.
pub fn write_files(cluster: &Cluster) -> anyhow::Result<()> {
    for number in 0..FILES {
        let folder = cluster.site.folder().join(format!("tree/{}", number % 40));
        let content = String::from_iter(std::iter::repeat_with(fastrand::alphanumeric).take(fastrand::usize(64..4096)));
        fs::create_dir_all(&folder).and_then(|()| fs::write(folder.join(number.to_string()), content))?;
    }
    Ok(fs::write(cluster.site.folder().join("tree.yaml"), STACK)?)
}

pub fn run(cluster: &Cluster) -> anyhow::Result<()> {
    let nodes = &cluster.nodes;
    let folder = cluster.site.folder();
    let prepare = || {
        write_files(cluster)?;
        command::output(Command::new("tar").args(["cf", "tree.tar", "tree"]).current_dir(&folder))?;
        nodes[0].copy(&folder.join("tree.tar"), "/var/tmp")?;
        // ext4 without a journal passes over the inodes that were deleted in the last 5 s, one by one for each new file.
        on_all(nodes, "test ! -e /srv/tree; sync; sleep 6")
    };
    let verify = || on_all(nodes, "cd /srv; tar df /var/tmp/tree.tar");
    let mut removals = [Vec::new(), Vec::new()];
    let tar = median(ROUNDS, || {
        prepare()?;
        let time = on_all(nodes, "cd /srv; tar xf /var/tmp/tree.tar; sync -f /srv")?;
        verify()?;
        removals[0].push(on_all(nodes, "rm -r /srv/tree; sync -f /srv")?);
        Ok(time)
    })?;
    let stoker = median(ROUNDS, || {
        prepare()?;
        let time = operate(cluster, "deploy tree.yaml", "1 changed")?;
        on_all(nodes, "mkdir /var/tmp/original; tar xf /var/tmp/tree.tar -C /var/tmp/original")?;
        on_all(nodes, "diff -r /var/tmp/original/tree /srv/tree; rm -r /var/tmp/original; sync")?;
        removals[1].push(operate(cluster, "destroy tree --yes", "succeeded")?);
        Ok(time)
    })?;
    let [rm, destroy] = removals.map(|times| {
        let mut times = times.into_iter();
        median(ROUNDS, || Ok(times.next().unwrap_or_default()))
    });
    for (what, peer, peers_time, time) in [("a new folder", "tar", tar, stoker), ("  its removal", "rm", rm?, destroy?)]
    {
        let times = time.div_duration_f64(peers_time);
        row(
            &format!("{what}, with {FILES} files"),
            format_args!("{}, {times:.1} × {peer}'s {}", seconds(time), seconds(peers_time)),
        );
    }
    Ok(())
}
