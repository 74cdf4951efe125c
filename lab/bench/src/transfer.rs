//! One large file to every node, by Stoker and by curl from nginx. Each node checks its hash, and syncs it.

use std::fs::{self, File};
use std::io::Write;
use std::process::Command;

use lab::cluster::Cluster;
use lab::command;

use crate::job::ROUNDS;
use crate::measure::{median, on_all, operate, row, seconds};

const STACK: &str =
    "name: big\ngroups: {all: {select: {}}}\nsteps: {file: {nodes: all, files: {/srv/big: {source: big}}}}";
const SITE: &str =
    "server { listen 443 ssl; ssl_certificate /etc/site.pem; ssl_certificate_key /etc/site.pem; root /srv; }";

pub fn run(cluster: &Cluster) -> anyhow::Result<()> {
    let folder = cluster.site.folder();
    let server = &cluster.controller;
    let digest = server.sh("head -c 500000000 /dev/urandom | tee /srv/big | sha256sum | cut -c-64")?;
    command::output(Command::new("cp").arg(server.on_disk("/srv/big")).arg(&folder))?;
    fs::write(folder.join("stack.yaml"), STACK)?;
    let rcgen::CertifiedKey { cert, signing_key } = rcgen::generate_simple_self_signed([server.address.clone()])?;
    server.write("/etc/site.pem", (cert.pem() + &signing_key.serialize_pem()).as_bytes())?;
    server.write("/etc/nginx/conf.d/site.conf", SITE.as_bytes())?;
    server.sh("systemctl start nginx")?;
    cluster.nodes.iter().try_for_each(|node| node.write("/etc/site.pem", cert.pem().as_bytes()))?;

    // OpenSSL's hash, since that of coreutils is several times slower.
    let verify = |digest: &str| format!("openssl dgst -sha256 /srv/big | grep -q {digest}");
    let clear = || on_all(&cluster.nodes, "rm -f /srv/big; sync");
    let fetch = format!(
        "curl -fsS --cacert /etc/site.pem -o /srv/big https://{}/big; {}; sync /srv/big",
        server.address,
        verify(digest.trim())
    );
    let curl = median(ROUNDS, || clear().and_then(|_| on_all(&cluster.nodes, &fetch)))?;
    let deploy = || {
        clear()?;
        let time = operate(cluster, "deploy .", "10 changed")?;
        let digest = command::output(Command::new("openssl").args(["dgst", "-sha256", "-r"]).arg(folder.join("big")))?;
        on_all(&cluster.nodes, &verify(&digest[..64]))?;
        operate(cluster, "destroy big --yes", "succeeded")?;
        on_all(&cluster.nodes, "rm -f /var/lib/stoker-agent/blobs/*").map(|_| time)
    };
    let stored = median(ROUNDS, deploy)?;
    let uploaded = median(ROUNDS, || {
        // So that the controller does not have it yet.
        File::options().write(true).open(folder.join("big"))?.write_all(&fastrand::u64(..).to_le_bytes())?;
        deploy()
    })?;
    row("500 MB to 10 nodes: curl", seconds(curl));
    for (what, time) in [("  Stoker, with the upload", uploaded), ("  Stoker, from the controller", stored)] {
        row(what, format_args!("{}, {:.2} × curl", seconds(time), time.div_duration_f64(curl)));
    }
    Ok(())
}
