//! `backup` and `restore`.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::harness::{GATED, Lab};

/// As the docs say, on a new machine whose controller has already started once.
fn restore_elsewhere(lab: &mut Lab) {
    lab.cluster.replace_controller().unwrap();
    let file = lab.cluster.controller.copy(&lab.folder().join("saved"), "/root").unwrap();
    lab.try_on(&lab.cluster.controller, &format!("controller restore {file}")).exits(1).says("stop it first");
    lab.on_controller(&format!(
        "systemctl stop stoker-controller; controller restore {file}; systemctl start stoker-controller"
    ));
}

#[test]
fn a_run_that_was_saved_halfway_goes_on_from_another_machine_and_repeats_nothing() {
    let mut lab = Lab::new(2);
    lab.file("data", "from a source file");
    let second = "second: {nodes: all, run: 'echo second >>/runs'}";
    let third = "third: {nodes: all, needs: second, files: {/data: {source: data}}}";
    lab.stack(&format!("steps: {{{GATED}, {second}, {third}}}"));
    lab.run("deploy . --detach").ok();
    [1, 2].into_iter().for_each(|node| lab.await_that(node, "test -e /runs"));
    lab.run("backup saved --unencrypted").ok().says("root on every node");
    assert_eq!(fs::metadata(lab.folder().join("saved")).unwrap().permissions().mode() & 0o777, 0o600);
    lab.sh(1, "touch /go");
    lab.start("status app --wait").await_text("second on n1: changed");

    restore_elsewhere(&mut lab);
    lab.sh(2, "touch /go");
    lab.run("status app --wait").ok();
    assert_eq!([1, 2].map(|node| lab.sh(node, "cat /runs /data")), ["ran\nsecond\nfrom a source file"; 2]);
    lab.on_controller("controller exec --all -- true");
}

#[test]
fn a_node_that_has_had_a_later_revision_is_not_taken_back_automatically() {
    let mut lab = Lab::new(1);
    lab.stack(
        r#"
drift: repair
params: {version: {}}
steps:
  gate: {nodes: all, run: 'touch /waiting; until [ -e /go ]; do sleep 0.05; done'}
  app: {nodes: all, env: {V: "{{ params.version }}"}, run: 'echo $V >>/runs', files: {/version: {content: "{{ params.version }}"}}}
"#,
    );
    lab.run("deploy . -p version=1 --detach").ok();
    lab.await_that(1, "test -e /waiting");
    lab.run("backup saved --unencrypted").ok();
    lab.run("cancel app").ok();
    lab.sh(1, "touch /go");
    lab.run("deploy . -p version=2").ok();

    restore_elsewhere(&mut lab);
    lab.run("status app --wait").exits(1).says("n1 has had a later run");
    lab.run("status app").ok().says("n1: has had a later run").says("The stack is paused");
    lab.run("deploy . -p version=2").ok().says("2 unchanged");
    lab.sh(1, "systemctl restart stoker-agent; echo changed >/version");
    lab.await_that(1, "test $(cat /version) = 2");
    lab.run("status app").ok().never_says("later run");
    assert!(!lab.sh(1, "cat /runs").contains('1'));
}

#[test]
fn a_run_that_was_rolled_back_after_the_backup_does_not_succeed_on_its_old_results() {
    let mut lab = Lab::new(1);
    lab.deploy("steps: {app: {nodes: all, files: {/version: {content: one}}}}").ok();
    lab.stop_agent(1);
    lab.stack(&format!(
        "steps: {{app: {{nodes: all, files: {{/version: {{content: two}}}}}}, {}}}",
        GATED.replace("echo through", "false")
    ));
    lab.run("deploy . --detach").ok();
    lab.run("backup saved --unencrypted").ok();
    lab.sh(1, "touch /go; systemctl start stoker-agent");
    lab.run("status app --wait").exits(1).says("the rollback of app to revision 1 succeeded");

    restore_elsewhere(&mut lab);
    lab.run("status app --wait").exits(1).says("n1 has had a later run").never_says("changed");
    assert_eq!(lab.sh(1, "cat /version /runs"), "oneran\n");
}

#[test]
fn a_backup_that_is_not_whole_is_refused_and_touches_nothing() {
    let lab = Lab::new(1);
    lab.run("backup saved --unencrypted").ok();
    lab.run("backup nowhere/saved --unencrypted").exits(2).says("cannot write nowhere/saved");
    let whole = fs::read(lab.folder().join("saved")).unwrap();
    let mut changed = whole.clone();
    changed[whole.len() - 100] ^= 1;
    for (content, cause) in [
        (&whole[..whole.len() - 70], "it is cut short"),
        (&changed, "it is damaged"),
        (b"name: app\n", "it is not a file that"),
    ] {
        lab.file("bad", content);
        lab.run("restore bad --state-dir state").exits(2).says(cause);
        assert!(!lab.folder().join("state").exists());
    }
}

#[test]
fn nodes_find_a_controller_at_an_address_that_was_advertised_beforehand() {
    let lab = Lab::new(1);
    let serve = "/usr/bin/controller serve --state-dir /var/lib/stoker-controller";
    lab.cluster
        .reconfigure(&format!("ExecStart=\nExecStart={serve} --advertise 10.77.0.2 --advertise 10.77.0.3"))
        .unwrap();
    lab.await_that(1, "grep 10.77.0.3:7470 /var/lib/stoker-agent/identity.json");
    lab.on_controller("systemctl stop stoker-controller; ip address flush eth0; ip address add 10.77.0.3/24 dev eth0; systemctl start stoker-controller");
    lab.await_agent(1, "connected to 10.77.0.3:7470");
}

#[test]
fn a_restored_controller_applies_its_automatic_runs_and_undoes_no_step_that_was_there() {
    let mut lab = Lab::labelled(&["colour=red"]);
    let paint = "paint: {nodes: all, files: {/colour: {content: '{{ node.labels.colour }}'}}}";
    let site = |content: &str| format!("site: {{nodes: all, files: {{/site: {{content: {content}}}}}}}");
    lab.deploy(&format!("steps: {{{paint}, {}}}", site("old"))).ok();
    lab.run("backup saved --unencrypted").ok();
    lab.run("node label n1 colour=green --yes").ok();
    lab.await_runs("app", &["deploy succeeded", "scale succeeded"]);

    restore_elsewhere(&mut lab);
    lab.cluster.await_state(lab.node(1), "online").unwrap();
    lab.run("node label n1 colour=blue --yes").ok();
    lab.await_runs("app", &["deploy succeeded", "scale succeeded"]);
    assert_eq!(lab.sh(1, "cat /colour"), "blue");

    let with_data = |version: u32, last: &str| {
        let data = format!("data: {{nodes: all, run: 'echo {version} >>/data', undo: 'rm /data'}}");
        format!("steps: {{{paint}, {}, {data}, last: {{nodes: all, run: '{last}'}}}}", site("new"))
    };
    lab.deploy(&with_data(1, "true")).ok();
    lab.on_controller(
        "systemctl stop stoker-controller; controller restore /root/saved; systemctl start stoker-controller",
    );
    lab.cluster.await_state(lab.node(1), "online").unwrap();
    lab.deploy(&with_data(2, "false")).exits(1).says("the rollback of app to revision 1 succeeded");
    assert_eq!(lab.sh(1, "cat /data /site"), "1\n2\nnew");
    lab.run("status app").ok().says("n1: has had a later run");
    lab.deploy(&with_data(2, "true")).ok();
    lab.run("status app").ok().never_says("later run");
}

#[test]
fn a_backup_is_encrypted_to_a_recipient_or_a_passphrase_and_the_program_age_agrees() {
    let lab = Lab::unenrolled(0);
    lab.run("backup saved").exits(2).says("give --recipient, --passphrase-file or --unencrypted");
    lab.shell("for key in own spare other; do age-keygen -o $key; done").ok();
    let to = |keys: &str| {
        lab.shell(&format!(
            "controller backup saved $(for key in {keys}; do echo --recipient $(age-keygen -y $key); done)"
        ))
    };
    lab.shell("controller backup saved --recipient $(tail -n 1 own)")
        .exits(2)
        .says("public key")
        .never_says("AGE-SECRET");
    assert!(!lab.folder().join("saved").exists());
    to("own spare").ok();
    lab.shell("grep -a PRIVATE saved && exit 1; age --decrypt --identity spare saved >plain; head -c -1 saved >cut")
        .ok();

    let restore = |arguments: &str| lab.run(&format!("restore {arguments} --state-dir state"));
    restore("saved").exits(2).says("--identity");
    restore("saved --identity other").exits(2).says("other keys");
    restore("cut --identity own").exits(2).says("damaged or cut short");
    restore("plain --identity own").exits(2).says("it is not encrypted");
    assert!(!lab.folder().join("state").exists());
    restore("plain").ok();
    lab.shell(r"sed -i 's/$/ \r/' own").ok();
    restore("saved --identity own").ok();
    let authority = fs::read(lab.folder().join("state/authority.pem")).unwrap();
    assert_eq!(authority, fs::read(lab.cluster.admin_file().with_file_name("authority.pem")).unwrap());

    // What is typed before a question is thrown away, so the lines keep coming.
    let typing = |line: &str| {
        let on_terminal = "script --quiet --return --command 'controller backup typed' /dev/null";
        lab.shell(&format!("while echo {line}; do sleep 0.05; done | {on_terminal}"))
    };
    typing("$(date +%N)").exits(2).says("differ");
    typing("one two").ok();
    lab.file("right", "\u{feff}one two\r\n");
    lab.file("wrong", "one");
    restore("typed").exits(2).says("--passphrase-file");
    restore("typed --passphrase-file wrong").exits(2).says("the passphrase is wrong");
    restore("typed --passphrase-file right").ok();
}

#[test]
fn a_backup_that_is_killed_leaves_nothing_and_a_pipe_is_named_as_the_cause() {
    let lab = Lab::new(1);
    lab.on_controller("systemctl kill --signal STOP stoker-controller");
    lab.shell(
        "mkdir out; timeout --signal KILL 2 controller backup out/backup --unencrypted || test -z \"$(ls -A out)\"",
    )
    .ok();
    lab.on_controller("systemctl kill --signal CONT stoker-controller");
    lab.run("backup whole --unencrypted").ok();
    lab.shell("cat whole | controller restore /dev/stdin --state-dir restored").exits(2).says("no pipe");
}
