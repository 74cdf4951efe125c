//! Security groups, balancers, scaling and healing.

use serde_json::json;

use super::deploy;
use crate::harness::{Lab, example, until};
use crate::library::reaches;

const CLIENT: &str =
    r#"while [ ! -e /stop ]; do echo "$(curl -sSf -m 20 10.77.0.11 2>&1 || echo LOST)"; sleep 0.02; done"#;

#[test]
fn the_autoscaling_example_is_filtered_and_balanced_and_rolls_scales_and_heals() {
    let lab = Lab::new(5);
    let deploy = format!("deploy {} --all --replace-after 3s", example("heat/autoscaling.yaml"));
    lab.run(&deploy).ok().says("website_url = http://10.77.0.11/");
    let await_answers = |answers: &str| {
        let ask = "for _ in 1 2 3 4 5 6; do curl -s -m 5 10.77.0.11; done | sort -u | xargs";
        until(answers, || lab.cluster.controller.sh(ask).is_ok_and(|got| got.trim() == answers));
    };
    await_answers("v1 from n2 v1 from n3");
    assert_eq!([3, 4].map(|from| reaches(&lab, from, "10.77.0.12:80")), [true, false]);
    lab.run(&deploy).ok().never_says(" changed");

    let client = lab.spawn(lab.cluster.controller.command(&["sh", "-c", CLIENT]).unwrap());
    lab.run(&format!("{deploy} -p version=v2")).ok().says("the balancer n1 is taking the node out of traffic");
    lab.run("scale autoscaling scale_uo").exits(2).says("did you mean `scale_up`");
    lab.run("scale autoscaling scale_up").ok();
    await_answers("v2 from n2 v2 from n3 v2 from n4");
    assert!(reaches(&lab, 4, "10.77.0.13:80"));
    lab.run("scale autoscaling scale_down").ok().says(r#"servers = ["10.77.0.13","10.77.0.14"]"#);
    assert!(!lab.holds(2, "systemctl is-active nginx || systemctl is-enabled nginx || nft list table inet stoker"));
    lab.run("scale autoscaling scale_down").exits(2).says("would stay at 2");
    lab.run("scale autoscaling scale_up").exits(2).says("is in its cooldown");
    lab.on_controller("touch /stop");
    client.wait().never_says("LOST");

    lab.node(3).cut_power().unwrap();
    await_answers("v2 from n2 v2 from n4");
    lab.node(3).power_on().unwrap();
    lab.await_that(3, "! systemctl is-enabled nginx && ! pgrep nginx");
    lab.run("nodes").ok().says("reserved for autoscaling");
}

const FILTERED: &str = r##"
parameters: {groups: {type: comma_delimited_list, default: [own]}}
resources:
  subnet: {type: OS::Neutron::Subnet, properties: {cidr: 192.0.2.0/24}}
  group:
    type: OS::Neutron::SecurityGroup
    properties:
      name: own
      rules:
        - {protocol: tcp, port_range_min: 7001, port_range_max: 7002}
        - {protocol: tcp, port_range_min: 7003, port_range_max: 7003, remote_ip_prefix: 192.0.2.0/24}
        - {direction: egress}
  rule:
    type: OS::Neutron::SecurityGroupRule
    properties: {security_group: {get_resource: group}, port_range_min: 7004, remote_ip_prefix: 10.77.0.13}
  port: {type: OS::Neutron::Port, properties: {security_groups: {get_param: groups}, fixed_ips: [{ip_address: 192.0.2.9}]}}
  n1:
    type: OS::Nova::Server
    properties:
      key_name: mine
      networks: [{port: {get_resource: port}}]
      user_data: "#!/bin/sh\nfor port in 22 7002 7003 7004 7005; do systemd-run busybox httpd -f -p $port; done"
  n2: {type: OS::Nova::Server, depends_on: rule}
"##;

#[test]
fn security_groups_open_what_their_rules_say_and_a_group_that_is_only_named_is_refused() {
    let lab = Lab::new(3);
    let open_to = |node| {
        Vec::from_iter(
            [22, 7002, 7003, 7004, 7005].into_iter().filter(|port| reaches(&lab, node, &format!("10.77.0.11:{port}"))),
        )
    };
    deploy(&lab, FILTERED, "-p groups=own,admin")
        .exits(2)
        .says("the rules of the security group `admin` are not known");
    deploy(&lab, FILTERED, "").ok().says("Ignored properties:");
    lab.await_that(1, "curl -s 127.0.0.1:7005");
    assert_eq!([2, 3].map(open_to), [[7002, 7003], [7002, 7004]]);
    for command in ["check app.yaml", "plan app.yaml --all", "status app"] {
        lab.run(command)
            .ok()
            .says("key_name")
            .says("fixed_ips.ip_address")
            .says("egress rules")
            .says("OS::Neutron::Subnet");
    }

    lab.file("env.yaml", "security_groups: {admin: {rules: [{remote_ip_prefix: 10.77.0.13/32}]}}");
    deploy(&lab, FILTERED, "-p groups=own,admin -e env.yaml").ok();
    assert_eq!(open_to(3).len(), 5);
    deploy(&lab, FILTERED, "-p groups=own,admin --unmanaged security-groups")
        .ok()
        .says("OS::Neutron::SecurityGroupRule");
    deploy(&lab, FILTERED, "-p groups=own").exits(2).says("the last deploy gave `--unmanaged security-groups`");
    deploy(&lab, FILTERED, "-p groups=own --reuse-params").ok();
    assert_eq!(open_to(2).len(), 5);
}

#[test]
fn a_named_node_serves_several_listeners_and_admits_only_their_allowed_ranges() {
    let lab = Lab::new(3);
    let listener = |port: u16, more: &str| {
        format!(
            "  listener{port}: {{type: OS::Neutron::LBaaS::Listener, properties: {{loadbalancer: {{get_resource: lb}}, protocol: TCP, protocol_port: {port}, {more}}}}}
  pool{port}: {{type: OS::Neutron::LBaaS::Pool, properties: {{listener: {{get_resource: listener{port}}}, protocol: TCP, lb_algorithm: LEAST_CONNECTIONS}}}}
  member{port}: {{type: OS::Neutron::LBaaS::PoolMember, properties: {{pool: {{get_resource: pool{port}}}, address: {{get_attr: [n1, first_address]}}, protocol_port: 1{port}}}}}\n"
        )
    };
    let script = r##""#!/bin/sh\nfor port in 181 182; do mkdir /$port; echo $port >/$port/index.html; busybox httpd -p $port -h /$port; done""##;
    let sections = format!(
        "resources:\n  n1: {{type: OS::Nova::Server, properties: {{user_data: {script}}}}}\n  lb: {{type: OS::Neutron::LBaaS::LoadBalancer}}\n{}{}\
         outputs: {{o: {{value: {{get_attr: [lb, vip_address]}}}}}}",
        listener(81, ""),
        listener(82, "allowed_cidrs: [10.77.0.2/32]")
    );
    assert_eq!(deploy(&lab, &sections, "--balancer n3 --json").ok().json()["outputs"]["o"], json!("10.77.0.13"));
    let both = "curl -s 10.77.0.13:81 || true; curl -s 10.77.0.13:82 || true";
    until("both pools to answer", || lab.on_controller(both) == "181\n182\n");
    assert_eq!(lab.sh(2, both), "181\n");

    // Every listener's server leaves traffic together.
    lab.run("node drain n1").ok();
    assert_eq!(lab.sh(3, "echo show stat | socat - /run/haproxy-stoker.sock | grep -c DRAIN"), "2\n");
}
