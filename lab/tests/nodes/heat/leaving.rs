//! What becomes of a node when its server leaves.

use super::deploy;
use crate::harness::{Lab, UNSTEADY_SYSTEMCTL};

const GROUP: &str = r##"
parameters: {count: {type: number}}
resources:
  keeper: {type: OS::Nova::Server, properties: {name: n2, user_data: "#!/bin/sh\n"}}
  group:
    type: OS::Heat::ResourceGroup
    properties:
      count: {get_param: count}
      resource_def:
        type: OS::Nova::Server
        properties:
          user_data: |
            #cloud-config
            write_files: [{path: /etc/password, content: secret}, {path: /etc/debian_version, content: x, append: true}]
            runcmd:
              - systemd-run --unit transient sleep 1001
              - systemctl enable --now nginx ssh
              - setsid sh -c 'trap "" TERM; sleep 1002' >/dev/null 2>&1 &
              - echo secret >/data
"##;

#[test]
fn its_services_stop_and_no_other_stack_takes_it_until_it_is_released_or_enrols_anew() {
    let lab = Lab::new(2);
    deploy(&lab, GROUP, "-p count=1").ok();
    lab.sh(1, "systemd-run --unit theirs sleep 1003");
    deploy(&lab, GROUP, "-p count=0").ok();
    assert_eq!(
        lab.sh(1, "systemctl is-active transient nginx ssh theirs | xargs; pgrep -c sleep"),
        "inactive inactive active active\n1\n"
    );
    assert!(
        lab.holds(1, "! systemctl is-enabled nginx && test ! -e /etc/password -a -e /etc/debian_version -a -e /data")
    );

    lab.file("next.yaml", "heat_template_version: rocky\nresources: {n1: {type: OS::Nova::Server}}");
    lab.file(
        "counted.yaml",
        "name: counted\ngroups: {two: {select: {}, count: 2}}\nsteps: {a: {nodes: two, run: 'true'}}",
    );
    lab.run("plan counted.yaml").says("n1 may still hold another stack's data");
    let next = lab.start("deploy next.yaml --all");
    next.await_text("n1 may still hold another stack's data; see `controller node release`");
    lab.run("node release n2").exits(2).says("n2 is not reserved");
    lab.run("node release n1").ok();
    next.wait().ok();

    lab.run("destroy app --yes").ok().says("Left behind on n2").says("controller node release n2");
    lab.on_controller("systemctl restart stoker-controller");
    assert_eq!(lab.run("nodes --json").json()[1]["reserved_for"], "app");
    lab.enrol(2, "role=wiped");
    assert!(lab.run("nodes --json").json()[1]["reserved_for"].is_null());
}

const WITH_CONTAINERS: &str = r##"
resources:
  server:
    type: OS::Nova::Server
    properties:
      user_data: |
        #!/bin/sh -e
        podman start theirs
        podman run --detach --name own --network host --stop-timeout 0 127.0.0.1:5000/app:1 /bin/busybox sleep 1000
"##;

#[test]
fn its_containers_stop_and_only_those_that_it_has_created_are_removed() {
    let lab = Lab::new(1);
    lab.sh(1, crate::containers::REGISTRY);
    // Times are compared in whole seconds.
    lab.sh(1, "podman create --name theirs --network host --stop-timeout 0 127.0.0.1:5000/app:1 /bin/busybox sleep 1000; sleep 1");
    deploy(&lab, WITH_CONTAINERS, "").ok();
    assert_eq!(lab.sh(1, "podman ps --format '{{.Names}}' | sort | xargs"), "own theirs\n");
    lab.run("destroy app --yes").ok();
    assert_eq!(lab.sh(1, "podman ps --quiet; podman ps --all --format '{{.Names}}'"), "theirs\n");
}

#[test]
fn a_question_that_systemd_does_not_answer_changes_nothing_about_what_stops() {
    let lab = Lab::new(2);
    lab.sh(1, "systemd-run --unit theirs sleep 1003");
    lab.sh(1, UNSTEADY_SYSTEMCTL);
    deploy(&lab, GROUP, "-p count=1").ok();
    deploy(&lab, GROUP, "-p count=0").ok();
    assert_eq!(lab.sh(1, "/bin/systemctl is-active transient nginx theirs | xargs"), "inactive inactive active\n");
}
