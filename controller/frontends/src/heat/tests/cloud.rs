//! What stands in for the cloud.

use std::time::Duration;

use serde_json::json;
use stoker_model::job::Work;
use stoker_model::step::Form;

use super::{Stack, assert_refused, members, output};
use crate::input::{Compiled, Trigger};

pub fn unmanaged(compiled: &Compiled) -> Vec<String> {
    let shown = |it: &stoker_plan::Unmanaged| {
        it.property.as_ref().map_or(it.name.clone(), |property| format!("{}: {property}", it.name))
    };
    compiled.plan.unmanaged.iter().map(shown).collect()
}

fn stack(resources: &str) -> Stack {
    Stack::new(&[("t.yaml", &format!("resources:\n{resources}"))], &[])
}

fn refusal(stack: &Stack) -> String {
    stack.compile().map(drop).unwrap_err().to_string()
}

/// The rules that the firewall of the first server has from its groups.
fn rules(stack: &Stack) -> Vec<String> {
    let (compiled, recipe) = crate::compile(stack.input()).unwrap();
    let members = members(&compiled);
    let rendered = recipe
        .bind(&stoker_plan::RenderContext { members: members.clone(), ..Default::default() })
        .step(0, &members[0][0])
        .unwrap();
    assert!(!rendered.confirm.is_zero());
    let Some(Work::Apply(step)) = rendered.work else { panic!("no step") };
    let Form::Content(table) = &step.files.iter().find(|file| file.path.ends_with("firewall.nft")).unwrap().form else {
        panic!("no text")
    };
    let table = String::from_utf8_lossy(table.as_ref());
    let rules = table.split("dport 546 accept").nth(1).unwrap().lines().filter(|line| line.contains("accept"));
    rules.map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

#[test]
fn each_kind_of_rule_opens_what_neutron_would_and_nothing_else() {
    let stack = stack(
        "  net: {type: OS::Neutron::Subnet, properties: {cidr: 10.0.0.0/24}}
  other: {type: AWS::EC2::SecurityGroup, properties: {SecurityGroupIngress: [{IpProtocol: udp, FromPort: '53', ToPort: '54', CidrIp: 198.51.100.7/24}]}}
  own:
    type: OS::Neutron::SecurityGroup
    properties:
      rules:
        - {protocol: icmp, port_range_min: 8}
        - {protocol: 6, port_range_min: 443, ethertype: IPv6}
        - {protocol: tcp, remote_mode: remote_group_id}
        - {protocol: tcp, port_range_min: 1, remote_group_id: {get_resource: other}, remote_ip_prefix: 10.0.0.0/24}
        - {remote_ip_prefix: 10.0.0.0/8}
        - {direction: egress, protocol: tcp}
  a: {type: OS::Nova::Server, properties: {security_groups: [{get_resource: own}, {get_resource: other}]}}
  b: {type: OS::Nova::Server, depends_on: a}",
    );
    let expected = [
        "ip saddr 0.0.0.0/0 meta l4proto 1 accept",
        "ip6 saddr ::/0 tcp dport { 443 } accept",
        "ip saddr 192.0.2.1 meta l4proto tcp accept",
        "ip saddr 192.0.2.1 tcp dport { 1 } accept",
        "ip saddr 192.0.2.2 tcp dport { 1 } accept",
        "ip saddr 192.0.2.1 accept",
        "ip saddr 192.0.2.2 accept",
        "ip saddr 10.0.0.0/8 accept",
        "ip saddr 198.51.100.0/24 udp dport { 53-54 } accept",
    ];
    assert_eq!(rules(&stack), expected);
}

const FILTERED_WITH_A_VOLUME: &str =
    "  a: {type: OS::Nova::Server, properties: {security_groups: [default], user_data: '#!/bin/sh'}}
  lb: {type: OS::Octavia::LoadBalancer}
  disk: {type: OS::Cinder::VolumeAttachment, properties: {instance_uuid: {get_resource: a}}}";

#[test]
fn a_named_group_and_a_volume_need_the_operators_word() {
    let mut stack = stack(FILTERED_WITH_A_VOLUME);
    assert!(refusal(&stack).contains("t.yaml:5: disk attaches a volume as /dev/vdb"));
    stack.bundle.cloud.as_mut().unwrap().devices.insert("/dev/vdb".into());
    assert!(refusal(&stack).contains("t.yaml:3: the rules of the security group `default` are not known"));
    stack.bundle.cloud.as_mut().unwrap().leaves_security_groups = true;
    assert_eq!(unmanaged(&stack.compile().unwrap()), ["a: security_groups", "disk"]);

    let mapped = |disk: &str| {
        self::stack(&format!("  a: {{type: OS::Nova::Server, properties: {{block_device_mapping_v2: [{disk}]}}}}"))
    };
    assert!(mapped("{volume_id: v}, {device_name: vda}, {device_name: vdx, boot_index: 0}").compile().is_ok());
    assert!(refusal(&mapped("{device_name: vdc}")).contains("--device /dev/vdc"));
    assert!(refusal(&mapped("{boot_index: -1}")).contains("--device /dev/vdb"));
}

#[test]
fn a_revision_from_before_the_cloud_was_stood_in_for_gets_no_new_step_node_or_refusal() {
    let mut stack = stack(FILTERED_WITH_A_VOLUME);
    stack.bundle.cloud = None;
    stack.bundle.texts.retain(|path, _| path == "t.yaml");
    let plan = stack.compile().unwrap().plan;
    assert_eq!((Vec::from_iter(plan.steps.iter().map(|step| &*step.name)), plan.groups.len()), (vec!["a"], 1));
}

fn scaling(group: &str) -> Stack {
    let policy = |name: &str, kind: &str, more: &str| {
        format!(
            "  {name}: {{type: OS::Heat::ScalingPolicy, properties: {{auto_scaling_group_id: {{get_resource: g}}, adjustment_type: {kind}, {more}}}}}\n"
        )
    };
    let resources = [
        format!(
            "  g: {{type: OS::Heat::AutoScalingGroup, properties: {{resource: {{type: OS::Heat::Value, properties: {{value: 7}}}}, {group}}}}}\n"
        ),
        policy("up", "change_in_capacity", "scaling_adjustment: 2, cooldown: 60"),
        policy("less", "percent_change_in_capacity", "scaling_adjustment: -10"),
        policy("double", "percent_change_in_capacity", "scaling_adjustment: 110"),
        policy("none", "exact_capacity", "scaling_adjustment: 0"),
        "outputs: {o: {value: {get_attr: [g, outputs, value]}}}".into(),
    ];
    stack(&resources.concat())
}

/// Gives the names of the members afterwards.
fn scale(stack: &mut Stack, policy: &str, seconds: i64) -> Result<String, String> {
    let trigger = Trigger { policy: policy.into(), at: seconds * 1000 };
    stack.bundle.memory =
        super::super::remember(&stack.input(), None, [0; 32], Some(&trigger)).map_err(|problem| problem.message)?;
    Ok(names(stack))
}

fn names(stack: &Stack) -> String {
    let mut numbers: Vec<u32> =
        stack.output().unwrap().as_object().unwrap().keys().map(|name| name.parse().unwrap()).collect();
    numbers.sort();
    format!("{numbers:?}")
}

#[test]
fn a_policy_keeps_to_the_limits_and_the_cooldown_and_the_oldest_members_leave() {
    let mut stack = scaling("min_size: 1, max_size: 6").after(None, 1).unwrap();
    assert_eq!(scale(&mut stack, "up", 100).unwrap(), "[0, 1, 2]");
    assert_eq!(scale(&mut stack, "less", 130).unwrap_err(), "g is in its cooldown for another 30s");
    assert_eq!(scale(&mut stack, "less", 160).unwrap(), "[1, 2]");
    assert_eq!(scale(&mut stack, "double", 160).unwrap(), "[1, 2, 3, 4]");
    assert_eq!(scale(&mut stack, "double", 160).unwrap(), "[1, 2, 3, 4, 5, 6]");
    assert!(scale(&mut stack, "up", 160).unwrap_err().contains("g would stay at 6"));

    let mut stack = scaling("min_size: 1, max_size: 4").after(Some(&stack), 2).unwrap();
    assert_eq!(names(&stack), "[3, 4, 5, 6]");
    assert_eq!(scale(&mut stack, "none", 160).unwrap(), "[6]");
    assert_eq!(
        names(&scaling("min_size: 1, max_size: 4, desired_capacity: 2").after(Some(&stack), 3).unwrap()),
        "[6, 7]"
    );
}

#[test]
fn a_chains_members_come_one_after_another_unless_it_is_concurrent() {
    let waits = |concurrent: bool| {
        let chain = format!(
            "resources: [OS::Heat::Delay, OS::Heat::Delay], resource_properties: {{min_wait: 1}}, concurrent: {concurrent}"
        );
        let plan =
            stack(&format!("  c: {{type: OS::Heat::ResourceChain, properties: {{{chain}}}}}")).compile().unwrap().plan;
        Vec::from_iter(plan.steps.iter().map(|step| format!("{} {:?}", step.name, step.waits_for)))
    };
    assert_eq!([waits(false), waits(true)], [["c.0 []", "c.1 [0]"], ["c.0 []", "c.1 []"]]);
}

#[test]
fn only_a_server_whose_alarm_leads_to_a_healing_workflow_is_replaced_and_nothing_waits_for_the_alarm() {
    let healed = |action: &str| {
        let plan = stack(&format!(
            "  a: {{type: OS::Nova::Server}}
  b: {{type: OS::Nova::Server}}
  queue: {{type: OS::Zaqar::Queue}}
  alarm: {{type: OS::Aodh::EventAlarm, properties: {{query: [{{field: traits.instance_id, value: {{get_resource: b}}}}], alarm_queues: [{{get_resource: queue}}]}}}}
  cache: {{type: OS::Heat::TestResource, properties: {{wait_secs: 60, value: {{get_attr: [alarm, show]}}}}}}
  workflow: {{type: OS::Mistral::Workflow, properties: {{tasks: [{{action: {action}}}]}}}}
  trigger: {{type: OS::Zaqar::MistralTrigger, properties: {{queue_name: {{get_resource: queue}}, workflow_id: {{get_resource: workflow}}}}}}"
        ));
        let plan = plan.compile().unwrap().plan;
        assert_eq!(Vec::from_iter(plan.steps.iter().map(|step| &*step.name)), ["stoker.servers"]);
        Vec::from_iter(plan.groups.iter().map(|group| group.replace_after))
    };
    assert_eq!(healed("heat.resources_mark_unhealthy"), [None, Some(Duration::from_secs(120))]);
    assert_eq!(healed("std.email"), [None, None]);
}

#[test]
fn all_unsupported_keys_of_cloud_config_are_named_at_once() {
    let config = r##""#cloud-config\nmounts: []\nusers: [{name: a, inactive: true}]\nwrite_files: [{path: a, source: b}]\nswap: {}""##;
    let stack = stack(&format!("  a: {{type: OS::Nova::Server, properties: {{user_data: {config}}}}}"));
    assert!(refusal(&stack).ends_with("not supported: `mounts`, `swap`, `write_files.source`, `users.inactive`"));
}

#[test]
fn a_file_with_a_dot_in_its_name_gives_a_stack_its_name_and_a_bad_output_is_a_warning() {
    let files = [(
        "1.1_web.yaml",
        "resources: {v: {type: OS::Heat::Value, properties: {value: 1}}}\noutputs: {o: {value: {get_attr: [v, other]}}}",
    )];
    assert_refused(output(&files), "v has no attribute `other`");
    let (compiled, recipe) = crate::compile(Stack::new(&files, &[]).input()).unwrap();
    assert_eq!(
        (&*compiled.name, &recipe.bind(&Default::default()).outputs().unwrap()[0].value),
        ("1-1_web", &json!(null))
    );
}

fn with_rule(rule: &str, more: &str) -> Stack {
    stack(&format!(
        "  own: {{type: OS::Neutron::SecurityGroup, properties: {{name: web, rules: [{rule}]}}}}
  port: {{type: OS::Neutron::Port, properties: {{name: by-name, security_groups: [web]}}}}
  a: {{type: OS::Nova::Server, properties: {{networks: [{{port: by-name}}], user_data_format: SOFTWARE_CONFIG}}}}
{more}"
    ))
}

#[test]
fn a_rule_with_an_odd_range_of_ports_never_opens_them_all() {
    let from_zero = with_rule("{protocol: tcp, port_range_min: 0, port_range_max: 1024}", "");
    assert_eq!(rules(&from_zero), ["ip saddr 0.0.0.0/0 tcp dport { 1-1024 } accept"]);
    assert!(refusal(&with_rule("{protocol: udp, port_range_max: 53}", "")).contains("needs `port_range_min`"));
}

#[test]
fn a_rule_may_read_a_subnet_and_no_deployment_and_its_group_must_be_the_only_one_of_its_name() {
    let subnet = "  net: {type: OS::Neutron::Subnet, properties: {cidr: 10.0.0.0/24}}";
    assert_eq!(rules(&with_rule("{remote_ip_prefix: {get_attr: [net, cidr]}}", subnet)), ["ip saddr 192.0.2.1 accept"]);

    let deployment = "  b: {type: OS::Nova::Server, properties: {user_data_format: SOFTWARE_CONFIG}}
  c: {type: OS::Heat::SoftwareConfig, properties: {group: script, config: 'true', outputs: [{name: range}]}}
  d: {type: OS::Heat::SoftwareDeployment, properties: {config: {get_resource: c}, server: {get_resource: b}}}";
    let late = with_rule("{remote_ip_prefix: {get_attr: [d, range]}}", deployment);
    assert!(refusal(&late).contains("a rule cannot read a deployment"));

    let twin = "  twin: {type: OS::Neutron::SecurityGroup, properties: {name: web}}";
    assert!(refusal(&with_rule("", twin)).contains("several security groups are named `web`"));
}

#[test]
fn the_groups_of_a_port_without_a_server_are_listed() {
    let spare = with_rule("", "  spare: {type: OS::Neutron::Port, properties: {security_groups: [web]}}");
    assert_eq!(unmanaged(&spare.compile().unwrap()), ["spare: security_groups, since it leads to no server"]);
}

#[test]
fn a_server_without_scripts_keeps_the_step_whose_removal_stops_its_services() {
    let plan = stack("  a: {type: OS::Nova::Server}").compile().unwrap().plan;
    assert_eq!(Vec::from_iter(plan.steps.iter().map(|step| &*step.name)), ["stoker.servers"]);
}

fn balanced(listener: &str, second_port: u16) -> Stack {
    let member = |server: &str, port: u16| {
        format!(
            "  {server}: {{type: OS::Nova::Server}}
  member_{server}:
    type: OS::Octavia::PoolMember
    properties: {{pool: {{get_resource: pool}}, address: {{get_attr: [{server}, first_address]}}, protocol_port: {port}}}\n"
        )
    };
    stack(&format!(
        "  net: {{type: OS::Neutron::Subnet, properties: {{cidr: 10.0.0.0/24}}}}
  lb: {{type: OS::Octavia::LoadBalancer}}
  listener:
    type: OS::Octavia::Listener
    properties: {{loadbalancer: {{get_resource: lb}}, protocol: TCP, protocol_port: 80, {listener}}}
  pool: {{type: OS::Octavia::Pool, properties: {{listener: {{get_resource: listener}}}}}}\n{}{}",
        member("a", 8080),
        member("b", second_port)
    ))
}

#[test]
fn a_pool_with_differing_ports_is_refused_and_a_listener_that_is_switched_off_is_left_out() {
    assert!(refusal(&balanced("", 8081)).contains("every member of its pool must have the same ports"));
    let has_haproxy = |stack: Stack| stack.compile().unwrap().plan.steps.iter().any(|step| &*step.name == "lb.haproxy");
    assert!(has_haproxy(balanced("admin_state_up: true", 8080)));
    assert!(!has_haproxy(balanced("admin_state_up: false", 8080)));
}

#[test]
fn a_listener_that_admits_the_templates_subnet_admits_the_nodes() {
    let (compiled, recipe) = crate::compile(balanced("allowed_cidrs: [10.0.0.0/24]", 8080).input()).unwrap();
    let position = compiled.plan.steps.iter().position(|step| &*step.name == "lb.haproxy").unwrap();
    let members = members(&compiled);
    let context = stoker_plan::RenderContext { members: members.clone(), ..Default::default() };
    let host = &members[compiled.plan.steps[position].groups[0]][0];
    let Some(Work::Apply(step)) = recipe.bind(&context).step(position, host).unwrap().work else { panic!("no step") };
    let Form::Content(config) = &step.files.iter().find(|file| file.path.ends_with("haproxy.cfg")).unwrap().form else {
        panic!("no text")
    };
    let config = String::from_utf8_lossy(config.as_ref());
    assert!(config.contains("src 192.0.2.1 192.0.2.2 192.0.2.3") && !config.contains("10.0.0.0"), "{config}");
}

#[test]
fn a_value_is_converted_to_its_type() {
    for (kind, given, expected) in
        [("boolean", "'false'", json!(false)), ("number", "'5'", json!(5)), ("string", "80", json!("80"))]
    {
        let resource = format!("{{type: OS::Heat::Value, properties: {{type: {kind}, value: {given}}}}}");
        let template = format!("resources: {{v: {resource}}}\noutputs: {{o: {{value: {{get_attr: [v, value]}}}}}}");
        assert_eq!(output(&[("t.yaml", &template)]).unwrap(), expected);
    }
}

#[test]
fn a_port_without_security_gets_no_default_group() {
    let compiled = |networks: &str| {
        let template = format!(
            "resources:
  open: {{type: OS::Neutron::Port, properties: {{port_security_enabled: false}}}}
  closed: {{type: OS::Neutron::Port}}
  a: {{type: OS::Nova::Server, properties: {{networks: [{networks}]}}}}"
        );
        let files = [("t.yaml", template.as_str()), ("env.yaml", "security_groups: {default: {rules: []}}")];
        Stack::new(&files, &[]).compile().unwrap()
    };
    let open = compiled("{port: {get_resource: open}}");
    let has_firewall = |compiled: &Compiled| compiled.plan.steps.iter().any(|step| &*step.name == "stoker.firewall");
    assert!(!has_firewall(&open) && unmanaged(&open).is_empty());
    let both = compiled("{port: {get_resource: open}}, {port: {get_resource: closed}}");
    assert!(has_firewall(&both));
    assert_eq!(unmanaged(&both), ["open: port_security_enabled, since its server is in a security group"]);
}

#[test]
fn a_listener_may_name_only_its_pool() {
    let stack = stack(
        "  lb: {type: OS::Octavia::LoadBalancer}
  pool: {type: OS::Octavia::Pool, properties: {loadbalancer: {get_resource: lb}, protocol: TCP}}
  listener: {type: OS::Octavia::Listener, properties: {default_pool: {get_resource: pool}, protocol: TCP, protocol_port: 80}}",
    );
    let compiled = stack.compile().unwrap();
    assert_eq!((&*compiled.plan.steps[0].name, unmanaged(&compiled).len()), ("lb.haproxy", 0));
}

#[test]
fn a_refusal_of_user_data_quotes_only_its_mark() {
    let stack =
        stack("  a: {type: OS::Nova::Server, properties: {user_data: '#include https://me:PassWord@example.com'}}");
    assert!(refusal(&stack).ends_with("user data that starts with `#include` is not supported"), "{}", refusal(&stack));
}
