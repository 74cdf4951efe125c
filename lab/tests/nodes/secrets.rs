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

#[test]
fn a_secret_is_masked_as_a_reader_would_see_it_and_in_the_ways_that_programs_encode_it() {
    let lab = Lab::new(1);
    lab.file("password", "Zq7 päss<XkJv>&w");
    lab.stack(
        r#"
params: {pw: {secret: true}}
steps:
  print:
    nodes: all
    env: {PW: "{{ params.pw }}"}
    run: |
      #!/bin/bash
      echo "colour=$PW" | grep --color=always Xk
      printf 'quoted=%q\n' "$PW"
      echo "basic=$(printf %s "user:$PW" | base64)"
      echo 'json=Zq7 p\u00e4ss\u003cXkJv\u003e\u0026w form=Zq7+p%C3%A4ss%3CXkJv%3E%26w'
      exit 1
"#,
    );
    let shown =
        [lab.run("deploy . -p pw=@password").exits(1), lab.run("logs app").ok(), lab.run("--json logs app").ok()];
    for shown in shown {
        let shown = shown.says("colour=***").says("quoted=***").says("basic=dXNlcjp***").says("json=*** form=***");
        shown.never_says("Zq7").never_says("Jv");
    }
}

#[test]
fn a_stack_s_secret_changes_no_name_and_no_other_stack_s_output_and_is_forgotten_with_the_stack() {
    let lab = Lab::labelled(&["role=db", "role=web"]);
    lab.file(
        "db.yaml",
        r#"
name: db
params: {pw: {secret: true}}
groups: {db: {select: {role: db}}}
steps:
  configure:
    nodes: db
    files: {/etc/postgres/password: {content: "{{ params.pw }}"}}
    run: ls /etc/postgres/password; echo "is $(cat /etc/postgres/password)."
outputs: {url: "postgres://{{ groups.db[0].name }}"}
"#,
    );
    lab.stack(
        r#"
steps: {tell: {nodes: all, run: 'echo postgres://db | tee $STOKER_OUTPUTS/url', outputs: [url]}}
outputs: {url: "{{ steps.tell.outputs.url[0] }}"}
"#,
    );
    lab.run("plan db.yaml -p pw=postgres").ok().says("create /etc/postgres/password");
    lab.run("deploy db.yaml -p pw=postgres").ok().says("url = postgres://n1");
    lab.run("logs db").ok().says("| /etc/postgres/password").says("| is ***.");

    // Only the node that has the secret can print it.
    lab.run("deploy .").ok().says("url = postgres://db");
    lab.run("logs app").ok().says("n1 tell | ***://db").says("n2 tell | postgres://db");
    lab.run("exec --all -- echo postgres").ok().says("n1 | ***").says("n2 | postgres");

    lab.run("destroy db --yes").ok();
    lab.run("exec --all -- echo postgres").ok().says("n1 | postgres");
    lab.run("logs db").ok().never_says("is postgres");
}

#[test]
fn a_secret_that_another_node_has_made_is_masked_where_it_is_read() {
    let lab = Lab::labelled(&["role=db", "role=web"]);
    lab.file(
        "stack.yaml",
        r#"
name: app
groups: {db: {select: {role: db}}, web: {select: {role: web}}}
steps:
  make: {nodes: db, run: 'echo tok$((6*7))en >$STOKER_OUTPUTS/token', outputs: {token: {secret: true}}}
  use:
    nodes: web
    files: {/etc/app.conf: {content: "port=80\ntoken={{ steps.make.outputs.token[0] }}\n"}}
    run: grep token= /etc/app.conf
"#,
    );
    lab.run("deploy .").ok();
    lab.run("logs app").ok().says("n2 use | token=***");
    lab.on_controller("systemctl restart stoker-controller");
    lab.run("exec --select role=web -- grep token= /etc/app.conf").ok().says("token=***");
}

#[test]
fn a_log_that_a_restart_cuts_within_a_secret_is_masked_and_whole() {
    let lab = Lab::new(1);
    let script = "echo first; printf 'is %.6s' \"$PW\"; until [ -e /go ]; do sleep 0.05; done; echo \"${PW#??????}.\"";
    lab.stack(&format!(
        "params: {{pw: {{secret: true}}}}\nsteps:\n  a:\n    nodes: all\n    env: {{PW: '{{{{ params.pw }}}}'}}\n    run: |\n      {script}"
    ));
    lab.run("deploy . --detach -p pw=abcdef-ghijkl").ok();
    lab.start("logs app -f").await_text("first");
    crate::harness::kill(&lab.cluster.controller, "stoker-controller");
    lab.sh(1, "touch /go");
    lab.run("status app --wait").ok();
    lab.run("logs app").ok().says("| first\nn1 a | is ***.\n");
}

#[test]
fn a_secret_is_forgotten_once_no_kept_revision_and_no_node_has_it() {
    let lab = Lab::new(1);
    lab.stack("params: {pw: {secret: true}}\nsteps: {a: {nodes: all, files: {/pw: {content: '{{ params.pw }}'}}}}");
    for rotation in 0..24 {
        lab.run(&format!("deploy . -p pw=password-{rotation}-end")).ok();
    }
    let echo = "steps: {a: {nodes: all, run: echo password-0-end password-22-end}}";
    lab.deploy(echo).ok();
    lab.run("logs app").ok().says("| password-0-end ***");
}

#[test]
fn a_secret_stays_hidden_where_it_has_got_by_a_way_that_no_template_shows() {
    let lab = Lab::labelled(&["role=db", "role=web"]);
    lab.file("key", "8080-is-the-key\n");
    let stack = r#"
name: app
params: {pw: {secret: true}, dsn: {default: ""}, broken: {type: boolean, default: false}}
groups: {db: {select: {role: db}}, web: {select: {role: web}}}
steps:
  setup:
    nodes: db
    once: true
    env: {PW: "{{ params.pw }}"}
    files: {/key: {source: key, secret: true}}
    run: echo "$PW" >/kept; echo "salt$((6*7))" >$STOKER_OUTPUTS/salt; cp /key $STOKER_OUTPUTS/key
    outputs: [salt, key]
  derive: {nodes: db, run: "true", outputs: {token: {secret: true, value: "{{ steps.setup.outputs.salt[0] | upper }}"}}}
  use:
    nodes: web
    files: {/conf: {content: "port=80\ntoken={{ steps.derive.outputs.token[0] }}\n"}}
    run: grep token= /conf
  probe: {nodes: web, when: params.broken, check: {tcp: "{{ steps.setup.outputs.key[0] }}"}}
"#;
    lab.file("stack.yaml", stack);
    lab.run("deploy . -p pw=first-password").ok();
    lab.run("logs app").ok().says("token=***");

    lab.run("deploy . -p pw=second-password -p dsn=db://second-password@db").ok();
    lab.run("exec --select role=db -- cat /kept").ok().says("n1 | ***");
    lab.run("history app").ok().says("dsn=db://***@db");
    lab.run("deploy . --reuse-params -p broken=true").exits(1).says("found `***`").never_says("is-the-key");
}

#[test]
fn the_secret_output_of_an_attempt_that_was_given_up_is_still_masked() {
    let lab = Lab::new(1);
    let script =
        "touch /begun; until [ -e /go ]; do sleep 0.05; done; echo tok$((6*7))en | tee /token $STOKER_OUTPUTS/t";
    lab.stack(&format!("steps: {{a: {{nodes: all, run: '{script}', outputs: {{t: {{secret: true}}}}}}}}"));
    lab.run("deploy . --detach").ok();
    lab.await_that(1, "test -e /begun");
    lab.stop_agent(1);
    lab.run("cancel app").ok();
    lab.sh(1, "touch /go");
    lab.run("status app --wait").exits(1);
    lab.await_that(1, "ls /var/lib/stoker-agent/attempts/*/result");
    lab.sh(1, "systemctl start stoker-agent");
    lab.await_that(1, "test -z \"$(ls /var/lib/stoker-agent/attempts)\"");
    lab.run("logs app").ok().says("n1 a | ***");
    lab.run("exec --all -- cat /token").ok().says("n1 | ***");
}

#[test]
fn a_rotated_secret_that_lingers_on_the_node_is_still_masked() {
    let lab = Lab::new(1);
    lab.stack(
        "params: {pw: {secret: true}, version: {}}
steps: {a: {nodes: all, env: {PW: '{{ params.pw }}'}, run: 'echo was $PW >>/history'}}",
    );
    lab.run("deploy . -p pw=first-password -p version=1.10").ok();
    lab.run("deploy . -p pw=second-password --reuse-params").ok();
    assert_eq!(lab.run("exec --all -- cat /history").ok().stdout, "n1 | was ***\nn1 | was ***\n");
    assert_eq!(lab.run("params app").ok().stdout, "version = 1.10\n");
    lab.run("params ap").exits(2);
}

#[test]
fn a_generated_secret_outlasts_a_revision_without_it_and_not_a_destroy() {
    let lab = Lab::new(1);
    let with = "params: {key: {secret: true, generate: true}}\nsteps: {a: {nodes: all, files: {/key: {content: '{{ params.key }}'}}}}";
    let without = "steps: {a: {nodes: all, run: 'true'}}";
    let key_after = |stacks: [&str; 2]| {
        stacks.iter().for_each(|stack| drop(lab.deploy(stack).ok()));
        lab.sh(1, "cat /key")
    };
    let first = key_after([without, with]);
    assert_eq!(key_after([without, with]), first);
    lab.run("destroy app --yes").ok();
    assert_ne!(key_after([without, with]), first);

    lab.run("destroy app --yes").ok();
    let given = with.replace("generate: true", "description: by hand");
    lab.stack(&given);
    lab.run("deploy . -p key=given-by-hand").ok();
    assert_ne!(key_after([without, with]), "given-by-hand");
}
