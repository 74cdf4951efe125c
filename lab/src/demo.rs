//! `cargo lab demo`: three fresh nodes become a ZooKeeper quorum.

use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
use lab::cluster::Cluster;
use lab::command;
use lab::relay::WEB_PORT;
use lab::site::Site;

pub const NAME: &str = "demo";

/// Asks a ZooKeeper server what it is.
const MODE: &str = "echo srvr | busybox nc 127.0.0.1 2181 | sed -n 's/^Mode: //p'";

pub fn run(name: &str, workspace: &Path, programs: &Path, keep: bool, spares: u8) -> anyhow::Result<()> {
    Site::unowned().iter().filter(|site| site.name() == name).try_for_each(Site::remove)?;
    ensure!(!Site::named(name).folder().exists(), "another demo is running");
    println!("Booting {} nodes and a machine for the controller, and enrolling the nodes.", 3 + spares);
    let cluster = Cluster::boot(name, 3 + spares, programs)?;
    if keep {
        serve_page(&cluster, programs)?;
    }
    let deployed = deploy(&cluster, workspace);
    if keep {
        let link = command::output(cluster.operator().arg("web"))?;
        cluster.leave_standing()?;
        println!("\nThe web page, which this link opens once, within 5 minutes:\n  {}", link.trim());
        println!("\nThe nodes are still up, on a network of their own. From this folder:");
        println!("  cargo lab controller status mesos    # any `controller` command, against them");
        println!("  cargo lab controller web             # a new link");
        println!("  cargo lab shell n1                   # a root shell on a node");
        println!("  cargo lab down                       # remove them");
    }
    deployed
}

fn serve_page(cluster: &Cluster, programs: &Path) -> anyhow::Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    cluster.serve_with(&format!("--web 127.0.0.1:{WEB_PORT} --web-url http://{}", listener.local_addr()?))?;
    let mut relay = Command::new(programs.join("lab"));
    relay
        .args(["relay", cluster.site.name()])
        .stdin(OwnedFd::from(listener))
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    Ok(relay.process_group(0).spawn().map(drop)?)
}

fn deploy(cluster: &Cluster, workspace: &Path) -> anyhow::Result<()> {
    let (masters, spares) = cluster.nodes.split_at(3);
    cluster.enrol(masters, &["role=master"])?;
    cluster.enrol(spares, &["role=spare"])?;
    let controller = |arguments: &str| {
        println!("\n$ controller {arguments}");
        command::show(cluster.operator().args(arguments.split(' ')).current_dir(workspace)).context("the demo failed")
    };
    controller("nodes")?;

    println!("\nMesos and Marathon have no Debian package, so they are configured, and only ZooKeeper is started.");
    controller("deploy examples/mesos -p services=zookeeper")?;

    println!("\nAsking each ZooKeeper server for its role:");
    let mut modes = Vec::new();
    for node in masters {
        let mode = node.sh(MODE)?.trim().to_owned();
        println!("{} ({}): {mode}", node.name, node.address);
        modes.push(mode);
    }
    modes.sort();
    ensure!(modes == ["follower", "follower", "leader"], "that is not a quorum of one leader and two followers");
    println!("One leader and two followers.");

    Ok(())
}
