//! Disks that are full, and files that are damaged.

use lab::machine::Machine;

use crate::harness::{GATED, Lab, kill};

const AGENT: &str = "/var/lib/stoker-agent";
const CONTROLLER: &str = "/var/lib/stoker-controller";

/// Moves a service's state to a file system of its own.
fn shrink(machine: &Machine, unit: &str, folder: &str, size: &str) {
    let script = format!(
        "systemctl stop {unit}; cp -a {folder} /saved; mount -t tmpfs -o size={size} tmpfs {folder}
         cp -a /saved/. {folder}; systemctl start {unit}"
    );
    machine.sh(&script).unwrap();
}

fn fill(folder: &str) -> String {
    format!("cat /dev/zero >>{folder}/filler 2>/dev/null || true")
}

/// Sends zeros without end. For `/sized`, it announces a size, and sends nothing.
const ENDLESS_SERVER: &str = r#"
import http.server
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        if self.path == '/sized': self.send_header('Content-Length', 1 << 40)
        self.end_headers()
        while self.path != '/sized': self.wfile.write(bytes(1 << 16))
server = http.server.HTTPServer(('127.0.0.1', 8000), Handler)
print('listening', flush=True)
server.serve_forever()
"#;

#[test]
fn a_download_stops_before_it_fills_the_disk() {
    let lab = Lab::new(1);
    shrink(lab.node(1), "stoker-agent", AGENT, "80m");
    let server = lab.spawn(lab.node(1).command(&["python3", "-c", ENDLESS_SERVER]).unwrap());
    server.await_text("listening");
    for path in ["sized", "endless"] {
        let file = format!("{{url: 'http://127.0.0.1:8000/{path}', sha256: {}}}", "a".repeat(64));
        lab.deploy(&format!("steps: {{a: {{nodes: all, files: {{/opt/large: {file}}}}}}}"))
            .exits(1)
            .says("it would leave less than 64 MiB free");
        assert_eq!(lab.sh(1, &format!("find {AGENT} -name '*.download'")), "");
    }
}

#[test]
fn a_full_disk_on_a_node_fails_the_step_clearly_and_the_next_deploy_repairs_it() {
    let lab = Lab::new(1);
    shrink(lab.node(1), "stoker-agent", AGENT, "4m");
    lab.sh(1, "mount -t tmpfs -o size=1m tmpfs /srv");
    let deploy = |files: &str| {
        lab.stack(&format!("steps: {{a: {{nodes: all, files: {{/srv/app: {files}}}}}}}"));
        lab.run("deploy . --no-rollback")
    };
    deploy("{content: old}").ok();

    // Too large for where it goes, and then for the agent's own folder.
    for size in [2 << 20, 8 << 20] {
        lab.file("large", vec![b'x'; size]);
        deploy("{source: large}").exits(1).says("No space left on device");
        assert_eq!(lab.sh(1, &format!("ls -A /srv; cat /srv/app; find {AGENT} -name '*.part'")), "app\nold");
    }

    lab.sh(1, &fill(AGENT));
    kill(lab.node(1), "stoker-agent");
    deploy("{content: new}").exits(1).says("cannot record the attempt in the journal: No space left on device");
    assert_eq!(lab.run("nodes --json").json()[0]["state"], "online");
    lab.sh(1, &format!("rm {AGENT}/filler"));
    deploy("{content: new}").ok();
    assert_eq!(lab.sh(1, "cat /srv/app"), "new");
}

#[test]
fn the_result_of_a_script_that_fills_the_disk_arrives_even_if_the_agent_was_away() {
    let lab = Lab::new(1);
    shrink(lab.node(1), "stoker-agent", AGENT, "4m");
    let ending = format!("{}; seq 5000; exit 9", fill(AGENT));
    lab.stack(&format!("steps: {{{}}}", GATED.replace("echo through", &ending)));
    let deploy = lab.start("deploy .");
    lab.await_that(1, "test -e /runs");
    lab.sh(1, "systemctl stop stoker-agent; touch /go");
    lab.await_that(1, "! systemctl list-units | grep stoker-step-");
    lab.sh(1, "systemctl start stoker-agent");
    deploy.wait().exits(1).says("work failed on n1: the script exited with status 9").says("| 5000");
    assert_eq!(lab.sh(1, "cat /runs"), "ran\n");
}

#[test]
fn a_controller_with_a_full_disk_refuses_changes_keeps_its_nodes_and_goes_on_when_there_is_room() {
    let lab = Lab::new(1);
    shrink(&lab.cluster.controller, "stoker-controller", CONTROLLER, "32m");
    lab.file("data", "anything");
    lab.deploy("steps: {a: {nodes: all, files: {/data: {source: data}}}}")
        .exits(1)
        .says("no space is left on the controller's disk");

    lab.stack(&format!("steps: {{{}}}", GATED.replace("echo through", "seq 100000")));
    let deploy = lab.start("deploy .");
    lab.await_that(1, "test -e /runs");
    lab.on_controller(&fill(CONTROLLER));
    lab.sh(1, "touch /go");
    deploy.await_text("waiting: no space is left on the controller's disk");
    lab.run("token create").exits(1).says("no space is left on the controller's disk");
    lab.run("exec --all -- touch /never").exits(1).says("no space is left on the controller's disk");
    assert_eq!(lab.run("nodes --json").json()[0]["state"], "online");
    let health = "f=$STOKER_CONFIG; grpcurl -cacert $f -cert $f -key $f 10.77.0.2:7470 grpc.health.v1.Health/Check";
    lab.shell(health).says("NOT_SERVING");
    lab.run("backup saved --unencrypted").ok();
    kill(&lab.cluster.controller, "stoker-controller");
    lab.cluster.await_state(lab.node(1), "online").unwrap();
    lab.run("status app").ok().says("1 running");

    lab.on_controller(&format!("rm {CONTROLLER}/filler"));
    deploy.wait().ok();
    assert_eq!(lab.run("logs app --step work --node n1").ok().stdout.lines().count(), 100_001);
    assert_eq!(lab.sh(1, "cat /runs; test ! -e /never"), "ran\n");
}

#[test]
fn a_damaged_result_or_ledger_is_reported_and_nothing_runs_again() {
    let lab = Lab::new(1);
    lab.deploy("steps: {first: {nodes: all, once: true, run: 'echo first >>/once'}}").ok();
    lab.stack(&format!("steps: {{first: {{nodes: all, once: true, run: 'echo first >>/once'}}, {GATED}}}"));
    let deploy = lab.start("deploy . --no-rollback");
    lab.await_that(1, "test -e /runs");
    lab.sh(1, "systemctl stop stoker-agent; touch /go");
    lab.await_that(1, &format!("truncate --no-create --size 0 $(ls {AGENT}/attempts/*/result)"));
    lab.sh(1, "systemctl start stoker-agent");
    deploy.wait().exits(1).says("work was interrupted on n1: its result cannot be read").says("result is damaged");

    for (damage, cause) in [(": >", "EOF while parsing"), ("rm ", "it is missing, though steps have been applied")] {
        lab.sh(1, &format!("{damage}{AGENT}/ledger.json"));
        lab.run("deploy . --no-rollback").exits(1).says("cannot read the node's ledger").says(cause);
    }
    assert_eq!(lab.sh(1, "cat /once /runs"), "first\nran\n");
}

#[test]
fn a_damaged_database_is_never_taken_for_an_empty_or_an_older_one() {
    let lab = Lab::new(1);
    lab.on_controller(&format!("systemctl stop stoker-controller; cp -a {CONTROLLER} /saved"));
    for damage in [
        ": >stoker.db",
        "rm stoker.db stoker.db-*",
        "rm stoker.db-wal",
        "truncate --size -5000 stoker.db-wal",
        "head -c 4096 /dev/urandom >stoker.db; rm stoker.db-wal",
        "tr 0-9 1-90 </saved/storage.key >storage.key",
    ] {
        let script = format!(
            "rm -rf /tried; cp -a /saved /tried; cd /tried; {damage}; timeout 20 controller serve --state-dir /tried"
        );
        let refused = lab.try_on(&lab.cluster.controller, &script).exits(1);
        assert!(refused.stderr.contains("is damaged"), "{damage}: {}", refused.stderr);
    }
}
