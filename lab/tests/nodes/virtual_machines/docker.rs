//! Debian's Docker, with a real registry on the node.

use super::{BUSYBOX_ROOT, boot_id, server, with_virtual_node};
use crate::harness::Lab;
use crate::packaged;

/// Leaves the images `app:1` and `app:2` in the registry, and none in Docker. Only a proxy can resolve `registry.test`.
const REGISTRY: &str = r#"
    printf 'version: 0.1\nstorage: {filesystem: {rootdirectory: /var/lib/docker-registry}}\nhttp: {addr: ":5000"}\n' >/etc/docker/registry/config.yml
    echo '{"insecure-registries": ["registry.test:5000"]}' >/etc/docker/daemon.json
    systemctl enable --now docker docker-registry
    until curl -s 127.0.0.1:5000; do sleep 0.5; done
    for tag in 1 2; do
      echo $tag >/tmp/root/tag
      tar -C /tmp/root -c . | docker import - 127.0.0.1:5000/app:$tag
      docker push --quiet 127.0.0.1:5000/app:$tag
      docker rmi 127.0.0.1:5000/app:$tag
    done
    mkdir -m 777 /shared
"#;

fn with_docker() -> Lab {
    let lab = with_virtual_node(server());
    lab.sh(1, &[BUSYBOX_ROOT, REGISTRY].concat());
    lab
}

const APP: &str = r#"
params: {image: {}, port: {default: "80"}, password: {secret: true, default: "p $w\"d%"}}
steps:
  app:
    nodes: all
    services:
      app:
        container:
          image: "{{ params.image }}"
          ports: ["8080:80"]
          volumes: ["/shared:/shared"]
          args: [/bin/sh, -c, 'printf "%s|%s" "$PASSWORD" "$LINES" >/shared/seen; trap exit TERM; busybox httpd -f -p "$PORT" -h / & wait']
        env: {PASSWORD: "{{ params.password }}", LINES: "one\ntwo", PORT: "{{ params.port }}"}
    check: {http: "http://127.0.0.1:8080/tag", timeout: 30s}
"#;

const PROXY: &str = "listen proxy
  mode http
  bind :3128
  http-request set-uri %[pathq]
  server registry 10.77.0.11:5000
";

fn served(lab: &Lab) -> String {
    lab.sh(1, "curl -s 127.0.0.1:8080/tag; docker ps --all --format '{{.Names}}'")
}

#[test]
fn a_container_is_updated_rolled_back_and_removed_and_outlasts_a_reboot_a_power_cut_and_a_new_proxy() {
    let mut lab = with_docker();
    lab.stack(APP);
    lab.run("deploy . -p image=127.0.0.1:5000/app:1").ok();
    assert_eq!(lab.sh(1, "cat /shared/seen"), "p $w\"d%|one\ntwo");
    assert!(!lab.sh(1, "systemctl show app; ps -eo args").contains("p $w"));
    lab.run("deploy . -p image=127.0.0.1:5000/app:1").ok().says("1 unchanged");

    let pid = lab.main_pid(1, "app");
    lab.run("deploy . -p image=127.0.0.1:5000/app:3").exits(1).says("cannot pull 127.0.0.1:5000/app:3");
    assert_eq!(lab.main_pid(1, "app"), pid);
    lab.run("deploy . -p image=127.0.0.1:5000/app:2 -p port=81")
        .exits(1)
        .says("the rollback of app to revision 1 succeeded");
    assert_eq!(served(&lab), "1\napp\n");
    lab.run("deploy . -p image=127.0.0.1:5000/app:2 -p port=80").ok();
    assert_eq!(served(&lab), "2\napp\n");

    let other_stack = |name: &str, step: &str| {
        lab.file(name, format!("name: {name}\ngroups: {{all: {{select: {{}}}}}}\nsteps: {{a: {{nodes: all, {step}}}}}"))
    };
    other_stack("reboot", "reboot: true");
    other_stack("proxy", "use: add-proxy, with: {http_proxy: 'http://10.77.0.12:3128', no_proxy: 127.0.0.1}");
    let before = boot_id(lab.node(1));
    lab.run("deploy reboot").ok();
    assert_ne!(boot_id(lab.node(1)), before);
    assert_eq!(served(&lab), "2\napp\n");
    lab.node(1).cut_power().unwrap();
    packaged::boot(lab.node(1));
    lab.await_that(1, "curl -sf 127.0.0.1:8080/tag");
    assert_eq!(served(&lab), "2\napp\n");

    packaged::boot(&lab.cluster.add_bare().unwrap());
    lab.node(2).write("/etc/haproxy/haproxy.cfg", PROXY.as_bytes()).unwrap();
    lab.sh(2, "systemctl start haproxy");
    let through_proxy = "deploy . -p image=registry.test:5000/app:1 -p port=80";
    lab.run(through_proxy).exits(1).says("cannot pull");
    lab.run("deploy proxy").ok();
    assert_eq!(served(&lab), "2\napp\n");
    assert_eq!(lab.sh(1, "systemctl show --value --property NRestarts app"), "0\n");
    lab.run(through_proxy).ok();
    assert_eq!(served(&lab), "1\napp\n");

    lab.run("destroy app --yes").ok();
    lab.run("destroy proxy --yes").ok();
    assert_eq!(lab.sh(1, "docker ps --all --quiet; docker info --format '{{.HTTPProxy}}'"), "\n");
}

/// Each port is a container's port 80. The last is on a network of its own.
const PUBLISHED: &str = "
    docker network create --subnet 172.30.0.0/24 own
    serve() { docker run --detach --restart always \"$@\" 127.0.0.1:5000/app:1 /bin/busybox httpd -f -h /; }
    serve --name open --publish 8001:80
    serve --name closed --publish 8002:80
    serve --publish 8003:80 --network own --ip 172.30.0.9
";

#[test]
fn the_firewall_closes_a_published_port_that_it_does_not_allow_and_a_route_to_the_container() {
    let mut lab = with_docker();
    lab.sh(1, PUBLISHED);
    packaged::boot(&lab.cluster.add_bare().unwrap());
    lab.sh(2, "ip route add 172.16.0.0/12 via 10.77.0.11; systemd-run busybox httpd -f -p 81 -h /etc");
    let answering = || {
        let addresses = "10.77.0.11:8001 10.77.0.11:8002 10.77.0.11:8003 172.17.0.3 172.30.0.9";
        lab.sh(
            2,
            &format!(
                "for address in {addresses}; do ! curl -sf -m 3 $address/tag >/dev/null || echo $address; done | xargs"
            ),
        )
    };
    let all = "10.77.0.11:8001 10.77.0.11:8002 10.77.0.11:8003 172.17.0.3 172.30.0.9\n";
    assert_eq!(answering(), all);

    let firewall = |allow: &str| {
        lab.deploy(&format!("steps: {{firewall: {{nodes: all, use: firewall, with: {{allow: [{allow}]}}}}}}")).ok()
    };
    firewall("{ports: [80, 8001]}, {ports: [8003], from: 10.77.0.99}");
    assert_eq!(answering(), "10.77.0.11:8001\n");
    // The node still reaches its containers, and they reach each other and the world.
    let from_container = "docker exec open /bin/busybox wget -qO-";
    let reached = lab.sh(1, &format!("curl -sf 127.0.0.1:8002/tag 10.77.0.11:8003/tag; {from_container} 172.17.0.3/tag; {from_container} 10.77.0.12:81/hostname"));
    assert_eq!(reached, "1\n1\n1\nn2\n");

    lab.sh(1, "systemctl restart docker");
    lab.await_that(1, "curl -sf 127.0.0.1:8001/tag 127.0.0.1:8002/tag");
    assert_eq!(answering(), "10.77.0.11:8001\n");
    firewall("{from: 10.77.0.12}");
    assert_eq!(answering(), all);
}
