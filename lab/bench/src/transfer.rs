//! One large file to every node, by Stoker and by curl from nginx. Each node checks its hash, and syncs it.

use std::fs;

use crate::measure::{median, on_all, operate, row, seconds};
use lab::cluster::Cluster;
use lab::command;

const STACK: &str =
    "name: big\ngroups: {all: {select: {}}}\nsteps: {file: {nodes: all, files: {/srv/big: {source: big}}}}";
const SITE: &str =
    "server { listen 443 ssl; ssl_certificate /etc/site.pem; ssl_certificate_key /etc/site.pem; root /srv; }";

pub fn run(cluster: &Cluster) -> anyhow::Result<()> {
    let (folder, server) = (cluster.site.folder(), &cluster.controller);
    let digest = server.sh("head -c 500000000 /dev/urandom | tee /srv/big | sha256sum | cut -c-64")?;
    command::output(std::process::Command::new("cp").arg(server.on_disk("/srv/big")).arg(&folder))?;
    fs::write(folder.join("stack.yaml"), STACK)?;
    let rcgen::CertifiedKey { cert, signing_key } = rcgen::generate_simple_self_signed([server.address.clone()])?;
    server.write("/etc/site.pem", (cert.pem() + &signing_key.serialize_pem()).as_bytes())?;
    server.write("/etc/nginx/conf.d/site.conf", SITE.as_bytes())?;
    server.sh("systemctl start nginx")?;
    cluster.nodes.iter().try_for_each(|node| node.write("/etc/site.pem", cert.pem().as_bytes()))?;

    // OpenSSL's hash, since that of coreutils is several times slower.
    let verify = format!("openssl dgst -sha256 /srv/big | grep -q {}", digest.trim());
    let clear = || on_all(&cluster.nodes, "rm -f /srv/big; sync");
    let fetch =
        format!("curl -fsS --cacert /etc/site.pem -o /srv/big https://{}/big; {verify}; sync /srv/big", server.address);
    let curl = median(1, || clear().and_then(|_| on_all(&cluster.nodes, &fetch)))?;
    clear()?;
    let uploaded = operate(cluster, "deploy .", "10 changed")?;
    on_all(&cluster.nodes, &verify)?;
    operate(cluster, "destroy big --yes", "succeeded").and_then(|_| clear())?;
    on_all(&cluster.nodes, "rm -f /var/lib/stoker-agent/blobs/*; sync")?;
    let stored = operate(cluster, "deploy .", "10 changed")?;
    row("500 MB to 10 nodes: curl", seconds(curl));
    for (what, time) in [("  Stoker, with the upload", uploaded), ("  Stoker, from the controller", stored)] {
        row(what, format_args!("{}, {:.2} × curl", seconds(time), time.div_duration_f64(curl)));
    }
    Ok(())
}
