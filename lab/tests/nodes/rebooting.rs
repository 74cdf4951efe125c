//! `reboot: true`.

use crate::harness::{Lab, kill};

const BOOT: &str = "cat /proc/sys/kernel/random/boot_id";

#[test]
fn each_node_reboots_once_in_its_turn_and_the_run_goes_on() {
    let lab = Lab::new(3);
    // The machines share one clock. The check passes only after a boot has emptied /run.
    lab.stack(
        r#"
params: {version: {default: "1"}}
steps:
  patch:
    nodes: all
    reboot: true
    env: {VERSION: "{{ params.version }}"}
    run: date +%s%N >>/times; touch /run/unbooted; echo "$VERSION" >"$STOKER_OUTPUTS/version"
    outputs: [version]
    services: {app: {exec: [sh, -c, "echo start >>/starts; exec sleep infinity"]}}
    check: {run: 'test ! -e /run/unbooted; [ -e /back ] || date +%s%N >/back'}
    settle: 0s
  after: {nodes: all, files: {/after: {content: "{{ steps.patch.outputs.version | join }}"}}}
"#,
    );
    let boots = || [1, 2, 3].map(|node| lab.sh(node, BOOT));
    let before = boots();
    lab.run("plan .").ok().says("reboot the node");
    lab.run("deploy .").ok().says("6 changed");
    let after = boots();
    assert!(before.iter().zip(&after).all(|(before, after)| before != after));
    let mut spans = [1, 2, 3].map(|node| lab.sh(node, "cat /times /back"));
    spans.sort();
    assert!(spans.concat().lines().is_sorted() && spans.concat().lines().count() == 6, "{spans:?}");
    assert_eq!(lab.sh(3, "cat /starts /after"), "start\n111");
    lab.run("logs app --step patch --node n1").ok().says("stoker: rebooting\nstoker: the node has booted\n");

    lab.sh(1, "systemctl stop app");
    lab.run("deploy .").ok().says("1 changed, 5 unchanged");
    assert_eq!(boots(), after);
}

#[test]
fn a_node_keeps_its_place_until_its_other_steps_are_back_and_a_rollback_waits_for_its_boot() {
    let lab = Lab::new(2);
    let stack = |script: &str| {
        lab.stack(&format!(
            "
steps:
  database: {{nodes: all, check: {{run: test -e /run/ready}}}}
  patch: {{nodes: all, reboot: true, run: 'echo {script} >>/runs', check: {{run: 'test {script} = good', timeout: 0s}}}}"
        ))
    };
    stack("good");
    [1, 2].iter().for_each(|node| drop(lab.sh(*node, "touch /run/ready")));
    let deploy = lab.start("deploy .");
    deploy.await_text("the step app/database is not back after the reboot");
    let first = if lab.holds(1, "test -e /runs") { 1 } else { 2 };
    kill(&lab.cluster.controller, "stoker-controller");
    lab.cluster.await_state(lab.node(3 - first), "online").unwrap();
    assert!(!lab.holds(3 - first, "test -e /runs"));
    for node in [3 - first, first] {
        lab.sh(node, "echo 'f /run/ready' >/etc/tmpfiles.d/ready.conf; touch /run/ready");
    }
    deploy.wait().ok();

    stack("bad");
    lab.run("deploy .").exits(1).says("the rollback of app to revision 1 succeeded").never_says("skipped");
    let mut runs = [1, 2].map(|node| lab.sh(node, "cat /runs"));
    runs.sort();
    assert_eq!(runs, ["good\n", "good\nbad\ngood\n"]);
}

#[test]
fn a_file_that_every_boot_loses_asks_for_no_further_reboot_and_a_secret_output_stays_masked_over_one() {
    let lab = Lab::new(1);
    let stack = |setting: &str| {
        let files = format!("{{/run/lost: {{content: x}}, /etc/setting: {{content: {setting}}}}}");
        format!("steps: {{a: {{nodes: all, files: {files}, run: 'true'}}, b: {{nodes: all, needs: a, reboot: true}}}}")
    };
    lab.deploy(&stack("one")).ok();
    let boot = lab.sh(1, BOOT);
    lab.run("deploy .").ok();
    assert_eq!(lab.sh(1, BOOT), boot);
    lab.deploy(&stack("two")).ok();
    assert_ne!(lab.sh(1, BOOT), boot);

    let script = "echo tok$((6*7))en | tee $STOKER_OUTPUTS/t";
    lab.stack(&format!("steps: {{c: {{nodes: all, reboot: true, run: '{script}', outputs: {{t: {{secret: true}}}}, check: {{run: 'false', timeout: 0s}}}}}}"));
    lab.run("deploy . --no-rollback --allow-removal").exits(1).says("the check did not pass");
    lab.run("logs app --step c").ok().says("***").never_says("tok42en");
}
