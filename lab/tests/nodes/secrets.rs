//! Secrets reach what needs them, and nothing else.

use crate::harness::Lab;

const PASSWORD: &str = "s3cret/p@ssw0rd";
const NEXT_PASSWORD: &str = "an0ther-0ne";
const KEY: &str = "private-key-material";
const TOKEN: &str = "generated-t0ken";

const STACK: &str = r#"
params:
  password: {secret: true}
  fail: {default: ""}
steps:
  make:
    nodes: all
    outputs: {token: {secret: true}, echoed: {}}
    env: {PASSWORD: "{{ params.password }}"}
    run: |
      echo "generated-t$((0))ken" | tee "$STOKER_OUTPUTS/token"
      printf %s "$PASSWORD" >"$STOKER_OUTPUTS/echoed"
      touch /made; until [ ! -e /hold ]; do sleep 0.05; done
  use:
    nodes: all
    settle: 0s
    env:
      PASSWORD: "{{ params.password }}"
      URL: "db://user:{{ params.password | urlencode }}@db"
      FAIL: "{{ params.fail }}"
    files:
      /etc/app.conf: {content: "password={{ params.password }}\n"}
      /etc/app.key: {source: app.key, secret: true}
      /etc/app.upper: {content: "{{ params.password | upper }}"}
      /etc/app.token: {content: "{{ steps.make.outputs.token[0] }}"}
      /etc/app.echoed: {content: "{{ steps.make.outputs.echoed[0] }}"}
    run: |
      #!/bin/bash
      printf 'split=%s' "${PASSWORD:0:5}"; sleep 0.5; echo "${PASSWORD:5}"
      echo "$URL"; cat /etc/app.key /etc/app.token
      touch /using; until [ ! -e /pause ]; do sleep 0.05; done
      [ -z "$FAIL" ]
    services:
      app: {exec: [sleep, infinity], env: {PASSWORD: "{{ params.password }}"}}
outputs:
  login: "user:{{ params.password }}"
  token: "{{ steps.make.outputs.token[0] }}"
  plain: visible
"#;

fn lab() -> Lab {
    let lab = Lab::new(1);
    lab.stack(STACK);
    lab.file("app.key", format!("{KEY}\n"));
    lab.file("password", format!("{PASSWORD}\r\n"));
    lab
}

#[track_caller]
fn assert_clean(text: &str) {
    for secret in [&PASSWORD[..5], &PASSWORD[7..], "p%40ssw0rd", "S3CRET", NEXT_PASSWORD, KEY, TOKEN] {
        assert!(!text.contains(secret), "{secret} shows in:\n{text}");
    }
}

#[test]
fn secrets_are_masked_in_all_that_an_operator_sees_and_sealed_in_the_database() {
    let lab = lab();
    lab.sh(1, "touch /hold");
    let deploy = lab.start("deploy . -p password=@password");
    lab.await_that(1, "test -e /made");
    let early = lab.run("logs app").ok();
    let following = lab.start("logs app -f");
    lab.sh(1, "rm /hold");
    let mut seen = vec![early, deploy.wait().ok().says("login = ***"), following.wait().ok().says("split=***")];
    assert_eq!(lab.sh(1, "cat /etc/app.conf /etc/app.token"), format!("password={PASSWORD}\n{TOKEN}"));
    let revealed = lab.run("outputs app --reveal --json").json();
    assert_eq!([&revealed["login"], &revealed["token"]], [&format!("user:{PASSWORD}"), TOKEN]);

    for command in [
        "plan . --secret-env password -p fail=yes",
        "plan . --secret-env password --json",
        "deploy . --secret-env password -p fail=yes",
    ] {
        let mut command = lab.operator(&command.split(' ').collect::<Vec<_>>());
        command.env("PASSWORD", NEXT_PASSWORD);
        seen.push(lab.spawn(command).wait());
    }
    assert!(seen[3].stdout.contains("change /etc/app.conf (secret, not shown)"));
    assert!(seen[5].stderr.contains("| split=***"), "{}", seen[5].stderr);
    lab.cluster.controller.sh("systemctl restart stoker-controller").unwrap();
    for command in [
        "logs app",
        "status app",
        "history app",
        "outputs app",
        "exec --all -- cat /etc/app.conf /etc/app.key /etc/app.token /etc/app.upper",
    ] {
        seen.extend([lab.run(command).ok(), lab.run(&format!("--json {command}")).ok()]);
    }
    seen.iter().for_each(|ended| assert_clean(&format!("{}{}", ended.stdout, ended.stderr)));
    lab.run("outputs app").says("plain = visible");

    let stored = lab
        .cluster
        .controller
        .sh("cat /var/lib/stoker-controller/stoker.db*; journalctl --sync; journalctl -u stoker-controller")
        .unwrap();
    assert!(stored.contains("placements"), "this must be the database");
    assert!([PASSWORD, NEXT_PASSWORD, KEY, TOKEN].iter().all(|secret| !stored.contains(secret)));
}

#[test]
fn an_ordinary_user_of_a_node_finds_no_secret() {
    let lab = lab();
    let look = || {
        let everywhere = "systemctl show '*'; systemctl cat app; cat /proc/[0-9]*/cmdline /proc/[0-9]*/environ; journalctl; \
                          find /etc /run /tmp /var/lib/stoker-agent /var/log /var/tmp -type f -exec cat {} +; true";
        let mut nobody = lab
            .node(1)
            .command(&["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "sh", "-c", everywhere])
            .unwrap();
        let seen = lab::command::output(&mut nobody).unwrap();
        assert!(seen.contains("stoker-agent") && seen.contains("Debian"), "the user must see what is public");
        [PASSWORD, KEY, TOKEN].iter().for_each(|secret| assert!(!seen.contains(secret), "{secret} can be read"));
    };
    lab.sh(1, "touch /pause");
    let deploy = lab.start("deploy . -p password=@password");
    lab.await_that(1, "test -e /using");
    look();
    lab.sh(1, "rm /pause");
    deploy.wait().ok();
    look();
    assert_eq!(lab.sh(1, "stat -c %a /etc/app.* | uniq"), "600\n");
    assert!(lab.sh(1, "cat /proc/$(pgrep -xf 'sleep infinity')/environ").contains(PASSWORD));

    lab.stack(&STACK.replace("exec: [sleep, infinity]", "exec: [sleep, '{{ steps.make.outputs.token[0] }}']"));
    lab.run("deploy . -p password=@password").exits(2).says("pass it in `env`");
}

#[test]
fn a_log_stays_hidden_if_its_secret_output_was_lost_in_a_power_cut() {
    let lab = Lab::new(1);
    let script = "echo tok$((6*7))en | tee $STOKER_OUTPUTS/t; sleep infinity";
    lab.stack(&format!("steps: {{a: {{nodes: all, run: '{script}', outputs: {{t: {{secret: true}}}}}}}}"));
    let deploy = lab.start("deploy .");
    lab.await_that(1, "grep tok42en /var/lib/stoker-agent/attempts/*/log");
    lab.node(1).cut_power().and_then(|()| lab.node(1).power_on()).unwrap();
    deploy.wait().exits(1).says("a was interrupted on n1").never_says("tok42en");
    lab.run("logs app").ok().never_says("tok42en");
}
