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

/// Gives /srv/denied an ACL that lets everyone read it but the user 1000. Each entry is a tag, permissions and an id.
const DENY_ONE_USER: &str = r#"python3 -c "import os, struct
entries = [(1, 6, -1), (2, 0, 1000), (4, 4, -1), (16, 4, -1), (32, 4, -1)]
os.setxattr('/srv/denied', 'system.posix_acl_access', struct.pack('<I', 2) + b''.join(struct.pack('<HHi', *e) for e in entries))""#;

#[test]
fn a_plan_shows_no_private_content_that_stoker_did_not_write() {
    let lab = Lab::new(1);
    let private = ["key", "closed/deep/file", "denied", "not-for-group"];
    lab.sh(
        1,
        &format!(
            "mount -t tmpfs -o mode=755 tmpfs /srv; cd /srv; mkdir -p closed/deep; chmod 750 closed
             for file in {} shared; do echo hunter2 >$file; done; echo for-all >open
             chmod 600 key shared; chmod 604 not-for-group; {DENY_ONE_USER}",
            private.join(" ")
        ),
    );
    let write = |text: &str| {
        lab.file("data", format!("{text} as a source\n"));
        let taken_over = private.map(|name| format!("/srv/{name}: {{content: x}}")).join(", ");
        lab.stack(&format!(
            "steps: {{a: {{nodes: all, files: {{{taken_over}, /srv/open: {{content: x}}, /srv/shared: {{block: {text} in a block}},
               /srv/own: {{content: {text} as content, mode: '0600'}}, /srv/data: {{source: data, mode: '0600'}}}}}}}}"
        ));
    };
    let plan = || lab.run("plan .").ok().never_says("hunter2");
    let hidden = |name: &str| format!("change /srv/{name} (not shown: the file is private");

    write("one");
    let first = plan().says("-for-all").says("only the block is shown").says("+one in a block");
    private.iter().fold(first, |shown, name| shown.says(&hidden(name)));
    lab.run("deploy .").ok();

    write("two");
    plan().says("-one as content").says("-one as a source").says("-one in a block").says("+two in a block");
    lab.sh(1, "cd /srv; echo hunter2 | tee -a own data; sed -i 's/one in/hunter2 in/' shared");
    plan().says(&hidden("own")).says(&hidden("data")).says(&hidden("shared"));

    // The originals were private when they were replaced, whatever has been opened since.
    lab.run("deploy .").ok();
    lab.sh(1, "chmod 755 /srv/closed; chmod 644 /srv/key");
    lab.stack("steps: {a: {nodes: all, run: 'true'}}");
    let last = plan().says("+for-all").says("-two in a block");
    private.iter().fold(last, |shown, name| shown.says(&format!("restore the original /srv/{name} (not shown")));
}
