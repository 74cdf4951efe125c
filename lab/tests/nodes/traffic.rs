//! The balancer follows the rollout.

use crate::harness::{Lab, Started, UNSTEADY_SYSTEMCTL, kill, until};

/// It knows nothing of draining: SIGTERM ends it in the middle of a request. The version `bad` answers with errors.
const SERVER: &str = "
import http.server, sys, time
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(500 if sys.argv[1] == 'bad' else 200); self.end_headers()
        self.wfile.write(f'{sys.argv[1]} {sys.argv[2]}'.encode())
    def do_POST(self):
        self.rfile.read(int(self.headers['Content-Length']))
        if self.path == '/slow': open('/slow', 'w')
        time.sleep(8 if self.path == '/slow' else 1); self.do_GET()
http.server.ThreadingHTTPServer(('', 8080), Handler).serve_forever()
";

const CLIENTS: &str = r#"
    for _ in 1 2 3 4 5 6; do
      while [ ! -e /stop ]; do echo "$(curl -sSf -m 20 -d order 10.77.0.14 2>&1 || echo LOST)"; done &
    done
    wait
"#;

fn shop() -> Lab {
    let lab = Lab::labelled(&["role=web", "role=web", "role=web", "role=front"]);
    lab.file("server.py", SERVER);
    lab.file(
        "stack.yaml",
        r#"
name: app
params: {version: {default: v1}, servers: {type: integer, default: 3}, idle: {default: 60s}}
groups:
  web: {select: {role: web}, count: "{{ params.servers }}"}
  front: {select: {role: front}}
steps:
  api:
    nodes: web
    settle: 1s
    files: {/srv/server.py: {source: server.py}}
    services: {api: {exec: [python3, /srv/server.py, "{{ params.version }}", "{{ node.name }}"]}}
    check: {http: "http://127.0.0.1:8080/", body: "{{ params.version }}", timeout: 8s}
  balancer:
    nodes: front
    use: haproxy
    settle: 1s
    with: {backends: "{{ steps.api.nodes }}", backend_port: 8080, idle_timeout: "{{ params.idle }}"}
"#,
    );
    lab.run("deploy .").ok();
    lab
}

fn clients(lab: &Lab) -> Started {
    let clients = lab.spawn(lab.cluster.controller.command(&["sh", "-c", CLIENTS]).unwrap());
    clients.await_text("v1 n3");
    clients
}

/// Each server's status, as haproxy has it.
fn statuses(lab: &Lab) -> String {
    let stats = "echo show stat | socat - /run/haproxy-stoker.sock";
    lab.sh(4, &format!("{stats} | awk -F, '$2 ~ /^n/ {{ print $18 }}' | cut -d' ' -f1 | xargs")).trim().into()
}

#[test]
fn no_request_is_lost_through_a_release_a_bad_release_a_rolling_reboot_and_a_scale_in() {
    let lab = shop();
    let clients = clients(&lab);
    lab.run("deploy . -p version=v2").ok().says("the balancer n4 is taking the node out of traffic");
    clients.await_text("v2 n3");
    lab.run("deploy . -p version=bad").exits(1).says("the rollback of app to revision 2 succeeded");
    assert_eq!(statuses(&lab), "UP UP UP");

    lab.file("os/stack.yaml", "name: os\ngroups: {web: {select: {role: web}}}\nsteps: {kernel: {nodes: web, reboot: true, rollout: {batch: 100%}}}");
    lab.run("deploy os").ok().says("3 changed");
    // These outlast the balancer's reload, so its previous process has them. One is for the member that leaves.
    let slow = lab.spawn(
        lab.cluster
            .controller
            .command(&["sh", "-c", "for _ in $(seq 20); do curl -sSf -d order 10.77.0.14/slow & done; wait"])
            .unwrap(),
    );
    lab.await_that(3, "test -e /slow");
    lab.run("deploy . -p version=v2 -p servers=2").ok();
    slow.wait().says("v2 n3").never_says("curl");
    assert!(!lab.holds(3, "systemctl is-active api"));
    until("the two to serve alone", || statuses(&lab) == "UP UP");
    lab.on_controller("touch /stop");
    clients.wait().ok().never_says("LOST").never_says("bad");
}

#[test]
fn a_broken_member_stays_out_through_a_reload_and_a_crash_and_comes_back_when_it_is_fixed() {
    let lab = shop();
    lab.run("deploy . -p version=bad --no-rollback").exits(1);
    assert_eq!(statuses(&lab), "DRAIN UP UP");
    lab.run("status app").says("n1: out of the traffic of n4");
    let worker = || lab.sh(4, "echo show info | socat - /run/haproxy-stoker.sock | grep ^Pid: || true");
    let before = worker();
    lab.sh(4, "systemctl reload haproxy");
    until("the reload", || ![before.as_str(), ""].contains(&worker().as_str()));
    assert_eq!(statuses(&lab), "DRAIN UP UP");

    kill(&lab.cluster.controller, "stoker-controller");
    lab.run("deploy . -p version=v1 -p idle=61s").ok();
    assert_eq!(statuses(&lab), "UP UP UP");
    assert_eq!(lab.sh(4, "cat /etc/haproxy/stoker-8080.state"), "1\n");
}

#[test]
fn scripts_serve_any_balancer_and_a_cancel_puts_the_member_back() {
    let lab = Lab::labelled(&["role=web", "role=front"]);
    lab.file(
        "stack.yaml",
        r#"
name: app
params: {version: {}, limit: {default: 10m}}
groups: {web: {select: {role: web}}, front: {select: {role: front}}}
steps:
  api: {nodes: web, settle: 0s, services: {api: {exec: [sleep, "999{{ params.version }}"]}}}
  balancer:
    nodes: front
    env: {POOL: shop}
    traffic:
      for: api
      timeout: "{{ params.limit }}"
      drain: echo out $POOL $STOKER_MEMBER_NAME $STOKER_MEMBER_ADDRESS >>/calls; until [ -e /idle ]; do sleep 0.05; done
      resume: echo in $STOKER_MEMBER_NAME >>/calls
"#,
    );
    lab.run("deploy . -p version=1").ok();
    let server = lab.main_pid(1, "api");
    let deploy = lab.start("deploy . -p version=2");
    lab.await_that(2, "test -e /calls");
    lab.run("cancel app").ok();
    deploy.wait().exits(1);
    lab.sh(2, "touch /idle");
    lab.await_that(2, "grep -x 'in n1' /calls");
    assert_eq!(
        (lab.sh(2, "cat /calls"), lab.main_pid(1, "api")),
        ("out shop n1 10.77.0.11\nin n1\n".into(), server.clone())
    );

    // The timeout limits the wait for requests in flight.
    lab.run("deploy . -p version=1 -p limit=1s").ok();
    lab.sh(2, "rm /idle");
    lab.run("deploy . -p version=2 -p limit=1s").ok().says("requests to n1 may have been lost");
    assert_ne!(lab.main_pid(1, "api"), server);

    lab.stop_agent(2);
    lab.run("rollback app").ok();
}

#[test]
fn haproxys_scripts_work_while_systemd_gives_no_answer() {
    let lab = shop();
    lab.sh(4, UNSTEADY_SYSTEMCTL);
    let script = "export STATE=/etc/haproxy/stoker-8080.state STOKER_MEMBER_NAME=n1 STOKER_MEMBER_ADDRESS=10.77.0.11
        for verb in drain resume; do
          sh /etc/stoker/haproxy-traffic.sh $verb >/dev/null 2>&1
          echo show stat | socat - /run/haproxy-stoker.sock | awk -F, '$2 == \"n1\" { print $18 }' | cut -d' ' -f1
        done";
    assert_eq!(lab.sh(4, script), "DRAIN\nUP\n");
}
