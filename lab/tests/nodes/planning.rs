//! `controller plan`.

use crate::harness::Lab;

const STACK: &str = r#"
params: {port: {default: 80}, seed: {default: 1}}
steps:
  config:
    nodes: all
    files:
      /etc/app.conf: {content: "first\nport={{ params.port }}\n"}
      /etc/data: {source: data}
      /etc/old: {content: x, when: params.port == '80'}
  serve:
    nodes: all
    needs: config
    settle: 0s
    run: "true"
    services:
      app: {exec: [sleep, "9{{ params.port }}"]}
      helper: {exec: [sleep, infinity]}
  token: {nodes: all, env: {SEED: "{{ params.seed }}"}, outputs: [id], run: 'echo $SEED >$STOKER_OUTPUTS/id'}
  use: {nodes: all, files: {/etc/id: {content: "{{ steps.token.outputs.id[0] }}\n"}}}
"#;

#[test]
fn a_plan_shows_each_change_once_and_touches_nothing() {
    let lab = Lab::new(3);
    lab.file("data", "one\n");
    lab.stack(STACK);
    lab.run("plan . --exit-code").exits(3).says("create /etc/app.conf").says("start app.service");
    lab.run("history app").exits(2);
    lab.run("deploy .").ok();
    assert_eq!(lab.run("plan . --exit-code").ok().stdout, "app: no changes\n");

    lab.stop_agent(3);
    lab.file("data", "two\n");
    lab.await_that(
        1,
        "test -z \"$(ls /var/lib/stoker-agent/attempts; systemctl list-units --no-legend 'stoker-step-*')\"",
    );
    let trace =
        || lab.sh(1, "journalctl --sync; journalctl -q _PID=1; find /etc /var/lib/stoker-agent -printf '%p %i %C@\n'");
    let before = trace();
    let plan = lab.run("plan . -p port=81 -p seed=2").ok().stdout;
    assert_eq!(trace(), before);
    assert_eq!(lab.run("history app --json").json().as_array().unwrap().len(), 1);
    let expected = "\
config on n1, n2:
  remove /etc/old
  change /etc/app.conf
    --- /etc/app.conf
    +++ /etc/app.conf
    @@ -1,2 +1,2 @@
     first
    -port=80
    +port=81
  change /etc/data
    --- /etc/data
    +++ /etc/data
    @@ -1 +1 @@
    -one
    +two

config on n3: unknown: the node is offline, or did not answer
";
    assert!(plan.starts_with(expected), "{plan}");
    for line in [
        "    -ExecStart=sleep 980\n    +ExecStart=sleep 981\n",
        "  run the script: the step changed\n",
        "  restart helper.service: /etc/app.conf and 2 more changed\n",
        "use on n1, n2: uncertain: it depends on an output of token that has not been produced yet\n",
        "    +(not known yet: token.id)\n",
        "app: 6 tasks would change, 2 uncertain, 4 unknown\n",
    ] {
        assert!(plan.contains(line), "no {line:?} in:\n{plan}");
    }
}
