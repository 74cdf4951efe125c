//! `confirm`.

use crate::harness::Lab;

/// The rule lets established connections live, so the agent's stream stays up.
const FIREWALL: &str = r#"
params: {port: {}}
steps:
  firewall:
    nodes: all
    confirm: 2s
    files:
      /etc/rules.nft:
        content: |
          flush ruleset
          table inet filter {
            chain output {
              type filter hook output priority 0;
              tcp dport {{ params.port }} tcp flags syn drop
            }
          }
    run: |
      nft -f /etc/rules.nft
      if [ -e /hang ]; then rm /hang; touch /hanging; sleep infinity; fi
    undo: nft flush ruleset
"#;

fn blocked(lab: &Lab) -> String {
    lab.sh(1, "nft list ruleset | grep -o 'dport [0-9]*' || true")
}

#[test]
fn a_step_that_blocks_new_connections_is_reverted_by_the_node() {
    let lab = Lab::new(1);
    lab.stack(FIREWALL);
    let cut_off = "firewall failed on n1: no new connection to the controller could be opened within 2s, so the node reverted the step";
    lab.run("deploy . -p port=7470").exits(1).says(cut_off);
    assert_eq!(blocked(&lab), "");
    assert!(!lab.holds(1, "test -e /etc/rules.nft"));

    lab.run("deploy . -p port=25").ok();
    lab.run("deploy . -p port=7470 --no-rollback").exits(1).says(cut_off);
    assert_eq!(blocked(&lab), "dport 25\n");
    lab.sh(1, "systemctl restart stoker-agent");
    lab.run("deploy . -p port=25").ok().says("1 unchanged");
}

#[test]
fn it_is_reverted_after_a_power_cut_too() {
    let lab = Lab::new(1);
    lab.stack(FIREWALL);
    lab.run("deploy . -p port=25").ok();
    lab.sh(1, "touch /hang");
    let deploy = lab.start("deploy . -p port=7470 --no-rollback");
    lab.await_that(1, "test -e /hanging");
    // The rules belong to the lab's network namespace, so they last through the boot as saved ones would.
    lab.node(1).cut_power().unwrap();
    lab.node(1).power_on().unwrap();
    deploy.wait().exits(1).says("so the node reverted the step");
    assert_eq!(blocked(&lab), "dport 25\n");
}
