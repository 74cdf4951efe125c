//! The module `ansible`, with the real ansible-core.

use crate::harness::Lab;

/// The first task counts Ansible's runs in `/runs`, and keeps every command line of that moment in `/commands`.
const TASKS: &str = r#"
- {shell: 'echo ran >>/runs; cat /proc/[0-9]*/cmdline >>/commands || true', changed_when: false}
- copy: {src: motd, dest: /etc/app.motd}
- {template: {src: app.j2, dest: /etc/app.conf, mode: '0600'}, notify: restart}
- lineinfile: {path: /etc/app.env, line: 'PASSWORD={{ password }}', create: true, mode: '0600'}
- {name: Refuse port 0, fail: {msg: 'no port for {{ password }}'}, when: port == 0}
"#;

const ROLE_STACK: &str = r#"
params:
  port: {type: integer, default: 8080}
  unused: {default: a}
  password: {secret: true, default: "hunter'2\"{{ 6 * 7 }}"}
steps:
  app:
    nodes: all
    use: ansible
    with:
      folder: roles
      role: app
      vars:
        port: "{{ params.port }}"
        unused: "{{ params.unused }}"
        password: "{{ params.password }}"
        nested: {list: ["{{ '{{ 1 }}' }}", "010", true, no, "no"]}
  needing: {nodes: all, needs: app, settle: 0s, services: {needing: {exec: [sleep, infinity]}}}
  following:
    nodes: all
    settle: 0s
    services:
      following: {exec: [sleep, infinity], env: {CHANGE: "{{ steps.app.outputs.last_change[node.index] }}"}}
"#;

#[test]
fn a_role_runs_when_its_variables_change_keeps_its_secret_and_restarts_only_for_a_change() {
    let lab = Lab::new(1);
    lab.file("roles/base/tasks/main.yml", "- copy: {content: '{{ inventory_hostname }}', dest: /etc/base}");
    lab.file("roles/app/meta/main.yml", "dependencies: [base]");
    lab.file("roles/app/tasks/main.yml", TASKS);
    lab.file("roles/app/files/motd", "hello\n");
    lab.file("roles/app/templates/app.j2", "{{ port + 1 }} {{ password }} {{ nested | to_json }}\n");
    lab.file("roles/app/handlers/main.yml", "- {name: restart, shell: 'echo restarted >>/restarts'}");
    let runs_and_restarts = || ["/runs", "/restarts"].map(|path| lab.sh(1, &format!("cat {path}")).lines().count());
    let services = || ["needing", "following"].map(|unit| lab.main_pid(1, unit));

    lab.deploy(ROLE_STACK).ok();
    assert_eq!(lab.sh(1, "cat /etc/app.motd /etc/base"), "hello\nn1");
    assert_eq!(
        lab.sh(1, "cat /etc/app.conf"),
        "8081 hunter'2\"{{ 6 * 7 }} {\"list\": [\"{{ 1 }}\", \"010\", true, false, \"no\"]}\n"
    );
    let first = services();

    lab.run("deploy .").ok().says("3 unchanged");
    assert_eq!(runs_and_restarts(), [1, 1]);

    lab.run("deploy . -p unused=b").ok();
    assert_eq!(runs_and_restarts(), [2, 1]);
    assert_eq!(services(), first);

    lab.run("deploy . -p unused=b -p port=9000").ok();
    assert_eq!(runs_and_restarts(), [3, 2]);
    let [needing, following] = services();
    assert_eq!(needing, first[0]);
    assert_ne!(following, first[1]);

    let failed = lab.run("deploy . -p unused=b -p port=0").exits(1);
    failed.says("TASK [app : Refuse port 0]").says("no port for ***").never_says("hunter");
    assert!(lab.holds(1, "grep -q '^9001 ' /etc/app.conf"), "the rollback runs the role with the old variables");

    assert!(lab.holds(1, "grep -q ansible-playbook /commands"));
    assert!(!lab.holds(1, "grep -q hunter /commands"));
    assert!(!lab.holds(1, "journalctl | grep -q hunter"));
    assert_eq!(lab.sh(1, "stat -c '%a %U' /var/lib/stoker-ansible/roles-app/vars.json"), "600 root\n");
}

const PLAYBOOK: &str = "
- hosts: web
  gather_facts: false
  tasks:
    - copy: {content: '{{ greeting }} {{ who }}', dest: '/etc/{{ who }}'}
    - {fail: {}, tags: [broken]}
";

#[test]
fn two_stacks_run_one_playbook_side_by_side_and_an_update_goes_node_by_node() {
    let lab = Lab::new(2);
    lab.file("book/site.yml", PLAYBOOK);
    lab.file("book/group_vars/web.yml", "greeting: '{{ inventory_hostname }} greets'");
    let stack = |with: &str| {
        let common = "folder: book, playbook: site.yml, skip_tags: [broken]";
        lab.stack(&format!("steps: {{site: {{nodes: all, use: ansible, with: {{{common}, {with}}}}}}}"));
    };

    stack("vars: {who: one}");
    lab.run("deploy .").exits(1).says("No play of site.yml ran on this node");
    stack("groups: [web], vars: {who: one}");
    lab.run("deploy .").ok();

    stack("groups: [web], vars: {who: two}");
    lab.run("deploy . --name other").exits(2).says("/var/lib/stoker-ansible/book-site.yml");
    assert!(!lab.holds(1, "test -e /etc/two"));
    stack("name: other, groups: [web], vars: {who: two}");
    lab.run("deploy . --name other").ok();
    assert_eq!(lab.sh(2, "cat /etc/one; echo; cat /etc/two"), "n2 greets one\nn2 greets two");

    stack("groups: [web], vars: {who: cy}");
    lab.run("deploy .").ok().says("the batch of 1 is full");

    lab.run("destroy app --yes").ok();
    assert!(lab.holds(1, "test ! -e /var/lib/stoker-ansible/book-site.yml && test -e /etc/cy"));
    lab.run("status other").ok();
    assert!(lab.holds(1, "test -e /var/lib/stoker-ansible/other/project/site.yml"));
}
