//! One large file to every node, by Stoker and by curl from nginx. Each node checks its hash, and syncs it.

use std::fs::{self, File};
use std::io::Write;
use std::process::Command;
use std::time::Duration;

use lab::cluster::Cluster;
use lab::command;

use crate::job::ROUNDS;
use crate::measure::{median, on_all, operate, row, seconds};
use crate::slow_link::{HUB, SlowLink};

const STACK: &str =
    "name: big\ngroups: {all: {select: {}}}\nsteps: {file: {nodes: all, files: {/srv/big: {source: big}}}}";
const SITE: &str =
    "server { listen 443 ssl; ssl_certificate /etc/site.pem; ssl_certificate_key /etc/site.pem; root /srv; }";

pub fn run(cluster: &Cluster) -> anyhow::Result<()> {
    let curl = time_curl(&cluster.controller.address, cluster)?;
    let stored = median(ROUNDS, || deploy(cluster))?;
    let uploaded = median(ROUNDS, || {
        // So that the controller does not have it yet.
        File::options()
            .write(true)
            .open(cluster.site.folder().join("big"))?
            .write_all(&fastrand::u64(..).to_le_bytes())?;
        deploy(cluster)
    })?;
    row("500 MB to 10 nodes: curl", seconds(curl));
    for (what, time) in [("  Stoker, with the upload", uploaded), ("  Stoker, from the controller", stored)] {
        row(what, format_args!("{}, {:.2} × curl", seconds(time), time.div_duration_f64(curl)));
    }
    Ok(())
}

/// The cluster has one node, which has not enrolled yet.
pub fn over_slow_link(cluster: &Cluster) -> anyhow::Result<()> {
    let link = SlowLink::insert(cluster)?;
    cluster.enrol(&cluster.nodes, &[])?;
    link.relay(format!("{HUB}:443"), format!("{}:443", cluster.controller.address))?;
    link.set_slow(true);
    let curl = time_curl(&HUB.to_string(), cluster)?;
    let stored = median(ROUNDS, || deploy(cluster))?;
    let rate = curl.div_duration_f64(stored) * 100.0;
    row("500 MB to one node over 50 ms: curl", seconds(curl));
    row("  Stoker, from the controller", format_args!("{}, {rate:.0}% of curl's rate", seconds(stored)));
    Ok(())
}

/// Makes the file, and serves it from the controller's machine. The nodes reach that at `address`.
fn time_curl(address: &str, cluster: &Cluster) -> anyhow::Result<Duration> {
    let folder = cluster.site.folder();
    let server = &cluster.controller;
    let digest = server.sh("head -c 500000000 /dev/urandom | tee /srv/big | sha256sum | cut -c-64")?;
    command::output(Command::new("cp").arg(server.on_disk("/srv/big")).arg(&folder))?;
    fs::write(folder.join("stack.yaml"), STACK)?;
    let rcgen::CertifiedKey { cert, signing_key } = rcgen::generate_simple_self_signed([address.to_owned()])?;
    server.write("/etc/site.pem", (cert.pem() + &signing_key.serialize_pem()).as_bytes())?;
    server.write("/etc/nginx/conf.d/site.conf", SITE.as_bytes())?;
    server.sh("systemctl start nginx")?;
    cluster.nodes.iter().try_for_each(|node| node.write("/etc/site.pem", cert.pem().as_bytes()))?;

    let fetch = format!(
        "curl -fsS --cacert /etc/site.pem -o /srv/big https://{address}/big; {}; sync /srv/big",
        verify(digest.trim())
    );
    median(ROUNDS, || clear(cluster).and_then(|_| on_all(&cluster.nodes, &fetch)))
}

fn deploy(cluster: &Cluster) -> anyhow::Result<Duration> {
    clear(cluster)?;
    let time = operate(cluster, "deploy .", &format!("{} changed", cluster.nodes.len()))?;
    let file = cluster.site.folder().join("big");
    let digest = command::output(Command::new("openssl").args(["dgst", "-sha256", "-r"]).arg(file))?;
    on_all(&cluster.nodes, &verify(&digest[..64]))?;
    operate(cluster, "destroy big --yes", "succeeded")?;
    on_all(&cluster.nodes, "rm -f /var/lib/stoker-agent/blobs/*").map(|_| time)
}

fn clear(cluster: &Cluster) -> anyhow::Result<Duration> {
    on_all(&cluster.nodes, "rm -f /srv/big; sync")
}

/// With OpenSSL's hash, since that of coreutils is several times slower.
fn verify(digest: &str) -> String {
    format!("openssl dgst -sha256 /srv/big | grep -q {digest}")
}
