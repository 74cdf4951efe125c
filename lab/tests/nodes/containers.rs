//! `container` services, under real podman, with a real registry on the node.

use crate::harness::Lab;

/// Leaves two images of busybox in a registry on loopback, and none in podman.
const REGISTRY: &str = r#"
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
