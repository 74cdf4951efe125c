//! `lines`, `initial`, `validate`, and a file's `on_change`.

use super::{Contract, Revision, step};
use crate::harness::Lab;

#[test]
fn lines_meet_the_contract_and_only_their_own_are_taken_back() {
    let lab = Lab::new(1);
    lab.sh(1, r"printf 'port=22\nroot=yes\nx11=yes\n' >/etc/app.conf");
    let parts = |root: &str| {
        format!(
            "files: {{/etc/app.conf: {{lines: [{{line: root={root}, match: ^root=}}, {{match: ^x11, absent: true}}]}}}}"
        )
    };
    Contract {
        probe: "grep -v others /etc/app.conf",
        first: Revision { parts: &parts("no"), state: "port=22 root=no" },
        second: Revision { parts: &parts("keys"), state: "port=22 root=keys" },
        planned: "-root=no\n    +root=keys",
        tamper: "sed -i s/root=no/root=maybe/ /etc/app.conf; echo others >>/etc/app.conf",
        drift: "a line of /etc/app.conf was changed",
        removed: "port=22 root=yes x11=yes",
    }
    .verify(&lab);
    assert!(lab.holds(1, "grep others /etc/app.conf"));
    lab.deploy(&step("files: {/etc/app.conf: {lines: [others, '{{ node.name }}']}}")).ok();
    assert_eq!(lab.sh(1, "tail -3 /etc/app.conf | xargs"), "x11=yes others n1\n");
}

#[test]
fn an_initial_file_is_never_overwritten_or_removed() {
    let lab = Lab::new(1);
    lab.deploy(&step("files: {/etc/app.conf: {content: one, initial: true}}")).ok();
    lab.sh(1, "grep one /etc/app.conf; echo mine >/etc/app.conf");
    lab.run("plan . --exit-code").ok();
    lab.deploy(&step("files: {/etc/app.conf: {content: two, initial: true}}")).ok();
    lab.run("destroy app --yes").ok();
    assert_eq!(lab.sh(1, "cat /etc/app.conf"), "mine\n");
}

#[test]
fn a_file_that_its_validator_rejects_never_gets_into_place() {
    let lab = Lab::new(1);
    let rule = |text: &str| {
        step(&format!(
            "files: {{/etc/sudoers.d/ops: {{content: \"{text}\\n\", mode: '0440', validate: [visudo, -cf, '%s']}}}}"
        ))
    };
    lab.deploy(&rule("ops ALL=(ALL")).exits(1).says("syntax error");
    assert_eq!(lab.sh(1, "ls -A /etc/sudoers.d"), "README\n");
    lab.deploy(&rule("ops ALL=(ALL) ALL")).ok();
    assert!(lab.holds(1, "grep ops /etc/sudoers.d/ops"));
}

#[test]
fn files_that_the_steps_script_rejects_are_put_back_and_nginx_is_not_touched() {
    let lab = Lab::new(1);
    lab.sh(1, "systemctl start nginx");
    let site = |text: &str| {
        step(&format!(
            "files: {{/etc/nginx/conf.d/a.conf: {{content: '{text}'}}}}, validate: nginx -t, services: [nginx]"
        ))
    };
    let pid = lab.main_pid(1, "nginx");
    lab.deploy(&site("nonsense;")).exits(1).says("unknown directive");
    assert!(lab.holds(1, "nginx -t") && lab.main_pid(1, "nginx") == pid);

    lab.deploy(&site("server { listen 81; }")).ok();
    let pid = lab.main_pid(1, "nginx");
    lab.deploy(&site("nonsense;")).exits(1);
    assert!(lab.holds(1, "grep 81 /etc/nginx/conf.d/a.conf"));
    assert_eq!(lab.main_pid(1, "nginx"), pid);
}

#[test]
fn each_file_says_what_its_change_does_to_the_service() {
    let lab = Lab::new(1);
    let deploy = |[access, notes, main]: [u8; 3]| {
        lab.deploy(&step(&format!(
            "files: {{/etc/access: {{content: '{access}', on_change: reload}}, /etc/notes: {{content: '{notes}', on_change: none}},
               /etc/main: {{content: '{main}'}}}},
             services: {{app: {{exec: [sh, -c, 'echo start >>/events; exec sleep infinity'],
               unit: {{Service: {{ExecReload: \"/bin/sh -c 'echo reload >>/events'\"}}}}}}}}"
        )))
        .ok();
    };
    [[1, 1, 1], [2, 1, 1], [2, 2, 1], [3, 2, 2]].into_iter().for_each(deploy);
    lab.await_that(1, "test \"$(xargs </events)\" = 'start reload start'");
}

#[test]
fn a_file_that_goes_from_lines_to_content_gets_its_original_back() {
    let lab = Lab::new(1);
    lab.sh(1, "echo a=1 >/etc/app.conf");
    lab.deploy(&step("files: {/etc/app.conf: {lines: [{line: a=9, match: ^a=}]}}")).ok();
    lab.deploy(&step("files: {/etc/app.conf: {content: new}}")).ok();
    lab.run("destroy app --yes").ok();
    assert_eq!(lab.sh(1, "cat /etc/app.conf"), "a=1\n");
}

#[test]
fn rules_of_two_steps_that_undo_each_other_are_refused_and_a_rule_can_still_move() {
    let lab = Lab::new(1);
    lab.sh(1, "echo root=yes >/etc/app.conf");
    let step =
        |name: &str, rule: &str| format!("\n  {name}: {{nodes: all, files: {{/etc/app.conf: {{lines: [{rule}]}}}}}}");
    let first = step("first", "{line: root=no, match: ^root}");
    lab.deploy(&format!("steps:{first}{}", step("second", "{line: x11=no, match: ^x11}"))).ok();
    for rule in ["{line: root=keys, match: ^root=}", "root=keys", "{match: 'no$', absent: true}"] {
        lab.deploy(&format!("steps:{first}{}", step("second", rule))).exits(2).says("would undo the line");
        lab.stack(&format!("steps:{}", step("rival", rule)));
        lab.run("deploy . --name other").exits(1).says("of app/first would undo each other");
        lab.run("destroy other --yes").ok();
        assert_eq!(lab.sh(1, "cat /etc/app.conf"), "root=no\nx11=no\n");
    }
    let moved = step("moved", "{line: root=keys, match: ^root=}");
    lab.deploy(&format!("steps:{moved}{}", step("second", "{line: x11=no, match: ^x11}"))).ok();
    assert_eq!(lab.sh(1, "cat /etc/app.conf"), "root=keys\nx11=no\n");
    lab.deploy(&format!(
        "steps:{}{}",
        step("earlier", "{line: root=keys, match: '^#?root='}"),
        step("second", "other")
    ))
    .ok();
    assert_eq!(lab.sh(1, "head -1 /etc/app.conf"), "root=keys\n");
    lab.run("destroy app --yes").ok();
    assert_eq!(lab.sh(1, "cat /etc/app.conf"), "root=yes\n");
}

#[test]
fn going_back_to_an_initial_file_brings_back_what_its_program_had_written() {
    let lab = Lab::new(1);
    lab.deploy(&step("files: {/etc/app.conf: {content: one, initial: true}}")).ok();
    lab.sh(1, "echo mine >/etc/app.conf");
    for failure in ["run: 'false'", "validate: 'false'"] {
        lab.deploy(&step(&format!("files: {{/etc/app.conf: {{content: two}}}}, {failure}"))).exits(1);
        assert_eq!(lab.sh(1, "cat /etc/app.conf"), "mine\n", "{failure}");
    }

    let inode = lab.sh(1, "stat -c %i /etc/app.conf");
    lab.deploy(&step("files: {/etc/app.conf: {content: two, validate: ['false', '%s']}}")).exits(1);
    assert_eq!(lab.sh(1, "stat -c %i /etc/app.conf"), inode);

    // A deploy hands the file over as it is.
    lab.deploy(&step("files: {/etc/app.conf: {content: two}}")).ok();
    lab.deploy(&step("files: {/etc/app.conf: {content: three, initial: true}}")).ok();
    assert_eq!(lab.sh(1, "cat /etc/app.conf /var/lib/stoker-agent/backups/*/etc/app.conf"), "twomine\n");
}
