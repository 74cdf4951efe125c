//! `examples/shop` through an operator's week: two teams, two stages, and clients that must never see an error.

use serde_json::json;

use crate::harness::{Ended, Lab, Started, example, until};
use crate::packages::APT_REPOSITORY;

const PRIMARY: usize = 1;
const REPLICA: usize = 2;
const WEB: [usize; 2] = [3, 4];
const FRONT: usize = 5;
const STAGING_DATABASE: usize = 6;

const LABELS: [&[&str]; 7] = [
    &["env=prod", "team=data", "database=primary"],
    &["env=prod", "team=data", "database=replica"],
    &["env=prod", "team=shop", "role=web"],
    &["env=prod", "team=shop", "role=web"],
    &["env=prod", "team=shop", "balancer=public"],
    &["env=staging", "team=data", "database=primary"],
    &["env=staging", "team=shop", "role=web", "balancer=public"],
];

/// With characters that SQL, a shell, a unit or a password file would take for its own.
const PASSWORD: &str = r#"it's: a \ "sesame" $word"#;

/// Each order logs in to the database anew, and is slow enough to be cut off by a careless restart. The answer names the
/// release, the account and the instance. The release `bad` answers with errors.
const APPLICATION: &str = r#"#!/usr/bin/python3
import getpass, http.server, os, socket, subprocess, sys, time
version, port = open(sys.path[0] + '/VERSION').read().strip(), int(sys.argv[2])
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == '/order':
            time.sleep(0.5)
            subprocess.run(['psql', '--quiet', '--command', "INSERT INTO orders VALUES ('teapot')"], check=True)
        self.send_response(500 if version == 'bad' else 200)
        self.end_headers()
        self.wfile.write(f'{version} {os.environ["PGUSER"]} {getpass.getuser()}@{socket.gethostname()}:{port}\n'.encode())
http.server.ThreadingHTTPServer(('', port), Handler).serve_forever()
"#;

/// Each run leaves a row.
const MIGRATION: &str = r#"#!/bin/sh
psql --command "CREATE TABLE IF NOT EXISTS orders (item text); CREATE TABLE IF NOT EXISTS migrations (version text);
    INSERT INTO migrations VALUES ('$(cat "$(dirname "$0")/VERSION")')"
"#;

/// Serves the releases and the packages, and makes the site's certificate.
const PREPARE: &str = "
    mkdir shop
    install /application shop/shop
    install /migration shop/migrate
    for version in v1 v2 bad; do echo $version >shop/VERSION; tar czf $version.tgz shop; done
    systemd-run --quiet busybox httpd -f -p 81 -h /repo
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=shop \
        -addext subjectAltName=IP:10.77.0.15 -keyout /site.key -out /site.crt 2>/dev/null
";

const DOWNLOADS: &str = "http://10.77.0.2:81";
const CURL: &str = "curl -sSf -m 20 --cacert /site.crt https://10.77.0.15";

/// The operators `data` and `shop` are each confined to their team's nodes. Each release has its parameters in
/// `VERSION.yaml`. The controller's machine is also the download server and the clients.
fn site() -> Lab {
    let lab = Lab::unenrolled(LABELS.len() as u8);
    for (node, labels) in lab.cluster.nodes.chunks(1).zip(LABELS) {
        lab.cluster.enrol(node, labels).unwrap();
    }
    for team in ["data", "shop"] {
        lab.add_operator(team, &format!("--role deployer --select team={team}"));
    }
    lab.cluster.controller.write("/application", APPLICATION.as_bytes()).unwrap();
    lab.cluster.controller.write("/migration", MIGRATION.as_bytes()).unwrap();
    lab.on_controller(&format!("{APT_REPOSITORY}{PREPARE}"));
    for version in ["v1", "v2", "bad"] {
        let params = json!({
            "version": version,
            "url": format!("{DOWNLOADS}/{version}.tgz"),
            "sha256": lab.on_controller(&format!("sha256sum /repo/{version}.tgz | cut -d' ' -f1")).trim(),
            "tls_certificate": lab.on_controller("cat /site.crt"),
            "tls_key": lab.on_controller("cat /site.key"),
            "start_timeout": if version == "bad" { "2s" } else { "60s" },
        });
        lab.file(&format!("{version}.yaml"), params.to_string());
    }
    let params = json!({
        "networks": ["10.77.0.0/24"],
        "password_a": PASSWORD,
        "replication_password": format!("another {PASSWORD}"),
    });
    lab.file("database.yaml", params.to_string());
    lab
}

fn start_database(lab: &Lab, options: &str) -> Started {
    lab.start(&format!("--config data.toml deploy {} {options}", example("shop/database")))
}

fn start_app(lab: &Lab, options: &str) -> Started {
    lab.start(&format!("--config shop.toml deploy {} {options}", example("shop/app")))
}

fn deploy_database(lab: &Lab, options: &str) -> Ended {
    start_database(lab, options).wait().never_says("sesame")
}

fn deploy_app(lab: &Lab, options: &str) -> Ended {
    start_app(lab, options).wait().never_says("sesame")
}

fn query(lab: &Lab, node: usize, query: &str) -> String {
    lab.sh(node, &format!("cd /; runuser -u postgres -- psql -At shop --command '{query}' | xargs")).trim().into()
}

fn migrations(lab: &Lab) -> String {
    query(lab, PRIMARY, "TABLE migrations")
}

/// Waits until the balancer uses exactly these nodes' instances, each with its release and its account.
#[track_caller]
fn await_serving(lab: &Lab, nodes: &[(usize, &str)]) {
    let instances =
        |(node, release): &(usize, &str)| [8001, 8002].map(|port| format!("{release} shop@n{node}:{port}\n"));
    let mut expected: Vec<_> = nodes.iter().flat_map(instances).collect();
    expected.sort();
    let answers = || lab.on_controller(&format!("for _ in $(seq 8); do {CURL}; done | LC_ALL=C sort -u"));
    until(&expected.concat(), || answers() == expected.concat());
}

fn boot_id(lab: &Lab, node: usize) -> String {
    lab.sh(node, "cat /proc/sys/kernel/random/boot_id")
}

fn deploy_both_stages(lab: &Lab) {
    deploy_app(lab, "-f v1.yaml").exits(2).says("pass --stage with one of: staging, prod");
    let staging = start_database(lab, "--stage staging -p networks=10.77.0.0/24");
    deploy_database(lab, "--stage prod -f database.yaml").ok();
    staging.wait().ok();
    let staging = start_app(lab, "--stage staging -f v2.yaml");
    deploy_app(lab, "--stage prod -f v1.yaml").ok().says("url = https://10.77.0.15:443/");
    staging.wait().ok().says("url = https://10.77.0.17:443/");
    await_serving(lab, &[(3, "v1 shop_a"), (4, "v1 shop_a")]);
    assert_eq!(lab.sh(FRONT, "stat -c '%U %a' /etc/haproxy/stoker.pem"), "root 600\n");
    assert_eq!(query(lab, STAGING_DATABASE, "TABLE migrations"), "v2");
    assert_eq!(migrations(lab), "v1");

    deploy_app(lab, "--stage staging -f v2.yaml -p database=shop-database-prod")
        .says("no stack shop-database-prod shares");
    lab.run_as("shop", "outputs shop-database-prod").says("you are confined").never_says("sesame");
    deploy_app(lab, "--stage prod -f v1.yaml").ok().never_says(" changed");
}

fn release_through_a_canary(lab: &Lab) {
    deploy_app(lab, "--stage prod -f v2.yaml").exits(4).says("`controller promote shop-prod 2`");
    lab.run_as("shop", "promote shop-prod 1")
        .exits(2)
        .says("revision 2 of shop-prod awaits promotion, and not revision 1");
    await_serving(lab, &[(3, "v2 shop_a"), (4, "v1 shop_a")]);
    lab.run_as("shop", "promote shop-prod 2").ok().says("is taking the node out of traffic");
    await_serving(lab, &[(3, "v2 shop_a"), (4, "v2 shop_a")]);
    assert_eq!(migrations(lab), "v1 v2");
}

fn roll_back_a_bad_release(lab: &Lab) {
    deploy_app(lab, "--stage prod -f bad.yaml").exits(1).says("the rollback of shop-prod to revision 2 succeeded");
    await_serving(lab, &[(3, "v2 shop_a"), (4, "v2 shop_a")]);
    assert_eq!(migrations(lab), "v1 v2 bad");
}

fn rotate_the_password(lab: &Lab) {
    let old_password_works = || {
        let login = ["env", &format!("PGPASSWORD={PASSWORD}"), "psql", "-h10.77.0.11", "-Ushop_a", "shop", "-cSELECT"];
        lab.spawn(lab.node(FRONT).command(&login).unwrap()).wait().status == Some(0)
    };
    let earlier_runs = lab.history("shop-prod").len();
    deploy_database(lab, "--stage prod --reuse-params --rotate password_b -p account=b").ok();
    until("the application's run", || lab.history("shop-prod").len() > earlier_runs);
    assert_eq!(lab.history("shop-prod")[earlier_runs..], ["shared_outputs succeeded"]);
    await_serving(lab, &[(3, "v2 shop_b"), (4, "v2 shop_b")]);
    assert!(old_password_works());

    // A new access rule comes with it, which saves a deploy.
    deploy_database(lab, "--stage prod --reuse-params --rotate password_a -p networks=10.77.0.0/24,192.0.2.0/24").ok();
    assert!(!old_password_works());
    for node in [PRIMARY, REPLICA] {
        assert!(query(lab, node, "SELECT address FROM pg_hba_file_rules").contains("192.0.2.0"));
        assert!(lab.holds(node, "grep 'received SIGHUP' /var/log/postgresql/*.log"));
    }
}

fn maintain_a_node(lab: &Lab) {
    lab.run_as("shop", "node drain n3").ok().says("n3 is drained");
    lab.node(3).cut_power().unwrap();
    lab.node(3).power_on().unwrap();
    lab.node(3).await_boot().unwrap();
    lab.await_agent(3, "connected");
    assert!(!lab.holds(3, "systemctl is-active shop-8001 shop-8002"));
    await_serving(lab, &[(4, "v2 shop_b")]);
    lab.run_as("shop", "node resume n3").ok().says("n3 is in service");
    await_serving(lab, &[(3, "v2 shop_b"), (4, "v2 shop_b")]);
}

fn patch_the_web_nodes(lab: &Lab) {
    for node in WEB {
        lab.sh(node, &format!("echo 'deb [trusted=yes] {DOWNLOADS} ./' >/etc/apt/sources.list"));
        lab.sh(node, "export DEBIAN_FRONTEND=noninteractive; apt-get update; apt-get install --yes hello=1");
    }
    let boots = WEB.map(|node| boot_id(lab, node));
    lab.run_as("shop", &format!("run {} --stage prod -p packages=hello", example("shop/patch.yaml"))).ok();
    for (node, boot) in WEB.into_iter().zip(boots) {
        assert_ne!(boot_id(lab, node), boot);
        assert_eq!(lab.sh(node, "dpkg-query -Wf '${Version}' hello"), "2");
    }
    await_serving(lab, &[(3, "v2 shop_b"), (4, "v2 shop_b")]);
}

#[test]
fn the_shop_loses_no_order_through_a_week_of_releases_and_maintenance() {
    let lab = site();
    deploy_both_stages(&lab);
    let start_times = || [PRIMARY, REPLICA].map(|node| query(&lab, node, "SELECT pg_postmaster_start_time()"));
    let started = start_times();
    let client = format!("while [ ! -e /stop ]; do {CURL}/order || echo LOST; done");
    let clients = format!("for _ in 1 2 3; do {client} & done; wait");
    let clients = lab.spawn(lab.cluster.controller.command(&["sh", "-c", &clients]).unwrap());
    clients.await_text("v1 shop_a");

    release_through_a_canary(&lab);
    roll_back_a_bad_release(&lab);
    rotate_the_password(&lab);
    maintain_a_node(&lab);
    patch_the_web_nodes(&lab);

    lab.on_controller("touch /stop");
    let orders = clients.wait().ok().never_says("LOST").stdout.lines().count();
    assert!(orders >= 100, "only {orders} orders were made");
    until("the replica to have every order", || {
        query(&lab, REPLICA, "SELECT count(*) FROM orders") == orders.to_string()
    });
    assert_eq!(query(&lab, REPLICA, "SELECT pg_is_in_recovery()"), "t");
    assert_eq!(migrations(&lab), "v1 v2 bad");
    assert_eq!(start_times(), started);
}
