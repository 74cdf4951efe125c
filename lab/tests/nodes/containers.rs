//! `container` services, under real podman, with a real registry on the node.

use crate::harness::Lab;

/// Leaves two images of busybox in a registry on loopback, and none in podman.
pub const REGISTRY: &str = r#"
    printf 'version: 0.1\nstorage: {filesystem: {rootdirectory: /var/lib/docker-registry}}\nhttp: {addr: "127.0.0.1:5000"}\n' >/etc/docker/registry/config.yml
    systemctl start docker-registry
    printf '[[registry]]\nlocation = "127.0.0.1:5000"\ninsecure = true\n' >/etc/containers/registries.conf.d/local.conf
    mkdir -p /tmp/root/bin; cp /bin/busybox /tmp/root/bin; ln -s busybox /tmp/root/bin/sh
    ldd /bin/busybox | grep -o '/[^ ]*' | xargs cp --parents --target-directory /tmp/root
    until curl -s 127.0.0.1:5000; do sleep 0.1; done
    for tag in 1 2; do
      echo $tag >/tmp/root/tag
      tar -C /tmp/root -c . | podman import --quiet - 127.0.0.1:5000/app:$tag
      podman push --quiet 127.0.0.1:5000/app:$tag
    done
    podman rmi --all
    mkdir -m 777 /shared
"#;

const STACK: &str = r#"
params: {tag: {}, password: {secret: true, default: "p $w\"d%"}}
steps:
  app:
    nodes: all
    settle: 1s
    services:
      app:
        container:
          image: "127.0.0.1:5000/app:{{ params.tag }}"
          network: host
          volumes: ["/shared:/shared"]
          args:
            - /bin/sh
            - -c
            - printf '%s|' "$(busybox id -u)" "$PASSWORD" "$LINES" "$PATH" "$0" >/shared/seen; trap exit TERM; busybox httpd -f -p 8080 -h / & wait
            - "100% ${arg}"
        user: 1000
        env: {PASSWORD: "{{ params.password }}", LINES: "one\n\"two\"", PATH: /bin}
    check: {http: "http://127.0.0.1:8080/tag"}
"#;

#[test]
fn a_container_runs_is_replaced_only_once_its_image_is_there_and_goes_with_its_stack() {
    let lab = Lab::new(1);
    lab.sh(1, REGISTRY);
    lab.stack(STACK);
    lab.run("deploy . -p tag=1").ok();
    assert_eq!(lab.sh(1, "cat /shared/seen"), "1000|p $w\"d%|one\n\"two\"|/bin|100% ${arg}|");
    assert!(!lab.sh(1, "systemctl show app; systemctl cat app; ps -eo args").contains("p $w"));
    lab.run("deploy . -p tag=1").ok().says("1 unchanged");

    let pid = lab.main_pid(1, "app");
    lab.run("deploy . -p tag=missing").exits(1).says("cannot pull 127.0.0.1:5000/app:missing");
    assert_eq!((lab.main_pid(1, "app"), lab.sh(1, "curl -s 127.0.0.1:8080/tag")), (pid, "1\n".into()));

    lab.run("deploy . -p tag=2").ok();
    let log = lab.run("logs app").stdout;
    assert!(log.find("pulling 127.0.0.1:5000/app:2").unwrap() < log.find("restarting app.service").unwrap());
    assert_eq!(lab.sh(1, "curl -s 127.0.0.1:8080/tag"), "2\n");

    lab.sh(1, "podman kill app");
    lab.await_that(1, "podman ps -q | grep . && curl -s 127.0.0.1:8080/tag");
    lab.run("destroy app --yes").ok();
    assert_eq!(lab.sh(1, "podman ps --all --quiet; ls /etc/stoker 2>/dev/null || true"), "");
    lab.sh(1, "rm /usr/bin/podman");
    lab.run("deploy . -p tag=2").exits(1).says("neither Docker nor podman");
}

/// The container's first process ignores SIGTERM, so only the engine can stop it.
fn sleeper(service: &str, options: &str) -> String {
    let container = format!(
        "{{image: '127.0.0.1:5000/app:1', network: host, args: [/bin/busybox, sleep, 1d], options: [--stop-timeout=1, {options}]}}"
    );
    format!("steps: {{app: {{nodes: all, settle: 1s, services: {{'{service}': {{container: {container}}}}}}}}}")
}

/// Starts a container as somebody else would, and gives its id.
fn start_foreign(lab: &Lab, name: &str, image: &str) -> String {
    lab.sh(1, &format!("podman run --quiet --detach --network=host --name={name} {image} /bin/busybox sleep 1d"))
}

fn running(lab: &Lab) -> String {
    lab.sh(1, "podman ps --format '{{.Names}}' | sort | xargs")
}

#[test]
fn a_container_that_stoker_did_not_make_is_never_stopped_or_removed() {
    let lab = Lab::new(1);
    lab.sh(1, REGISTRY);
    let theirs = start_foreign(&lab, "db", "127.0.0.1:5000/app:1");
    let only_theirs_is_left = || assert_eq!(lab.sh(1, "podman ps --quiet --no-trunc"), theirs);

    let id_prefix = &theirs[..6];
    lab.deploy(&sleeper(id_prefix, "")).ok();
    lab.run("destroy app --yes").ok();
    only_theirs_is_left();

    lab.deploy(&sleeper("db", "")).exits(1).says("a container named db exists, and Stoker did not make it");
    only_theirs_is_left();
    lab.run("destroy app --yes").ok();
    only_theirs_is_left();

    // A copy of Stoker's container has its labels.
    lab.deploy(&sleeper("db", "--name, our-db")).ok();
    lab.sh(1, "podman commit --quiet --pause=false our-db copy");
    start_foreign(&lab, "copy-of-our-db", "localhost/copy");
    assert_eq!(running(&lab), "copy-of-our-db db our-db\n");
    lab.run("destroy app --yes").ok();
    assert_eq!(running(&lab), "copy-of-our-db db\n");
}

#[test]
fn a_container_that_a_power_cut_left_behind_makes_way_for_the_next() {
    let lab = Lab::new(1);
    lab.sh(1, REGISTRY);
    lab.deploy(&sleeper("app", "--rm=false")).ok();
    let before = lab.sh(1, "podman ps --quiet");
    lab.node(1).cut_power().unwrap();
    lab.node(1).power_on().unwrap();
    lab.await_that(1, &format!("podman ps --quiet | grep -v {}", before.trim()));
    assert_eq!(lab.sh(1, "podman ps --all --format '{{.Names}}'"), "app\n");
}

/// The commands of a unit that Stoker 0.1.0 wrote.
const UNLABELLED_UNIT: &str = r#"
[Service]
Type=exec
Restart=always
ExecStartPre=-/bin/sh -c 'exec "$$(command -v docker || command -v podman)" "$$@"' engine rm --force app
ExecStart=/bin/sh -c 'exec "$$(command -v docker || command -v podman)" "$$@"' engine run --rm --name=app --network=host --stop-timeout=1 127.0.0.1:5000/app:1 /bin/busybox sleep 1d
ExecStop=-/bin/sh -c 'exec "$$(command -v docker || command -v podman)" "$$@"' engine stop app
ExecStopPost=-/bin/sh -c 'exec "$$(command -v docker || command -v podman)" "$$@"' engine rm --force app
"#;

#[test]
fn a_container_without_a_label_is_replaced_if_the_service_itself_runs_it() {
    let lab = Lab::new(1);
    lab.sh(1, REGISTRY);
    lab.deploy(&sleeper("app", "")).ok();
    lab.sh(1, "systemctl stop app");
    lab.node(1).write("/etc/systemd/system/app.service", UNLABELLED_UNIT.as_bytes()).unwrap();
    lab.sh(1, "systemctl daemon-reload; systemctl start app");
    lab.await_that(1, "podman ps --quiet | grep .");

    lab.run("deploy .").ok();
    assert_eq!(
        lab.sh(1, r#"podman ps --all --format '{{.Names}} {{index .Labels "stoker.unit"}}'"#),
        "app app.service\n"
    );
    assert!(!lab.holds(1, "journalctl -u app | grep 'timed out'"));
}
