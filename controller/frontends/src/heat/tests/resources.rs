//! Resources, their attributes, and the steps that they come to.

use serde_json::{Value as Json, json};

use super::{Stack, assert_refused, output};

const MEMBER: &str =
    "parameters: {label: {type: string, default: none}, tags: {type: comma_delimited_list, default: []}}
resources:
  port: {type: OS::Neutron::Port}
  public: {type: OS::Neutron::FloatingIP, properties: {port_id: {get_resource: port}}}
  server: {type: OS::Nova::Server, properties: {networks: [{port: {get_resource: port}}]}}
outputs:
  label: {value: [{get_param: label}, {get_param: tags}]}
  public: {value: {get_attr: [public, floating_ip_address]}}
  OS::stack_id: {value: {get_attr: [port, fixed_ips, 0, ip_address]}}";

fn group(properties: &str, value: &str) -> Stack {
    let member = "{type: member.yaml, properties: {label: m%index%, tags: ['p,q', r]}}";
    let template = format!(
        "resources: {{g: {{type: OS::Heat::ResourceGroup, properties: {{resource_def: {member}, {properties}}}}}}}\noutputs: {{o: {{value: {value}}}}}"
    );
    Stack::new(&[("t.yaml", &template), ("member.yaml", MEMBER)], &[])
}

#[test]
fn a_group_has_every_form_of_attribute() {
    let forms = [
        "label, 0",
        "attributes, public",
        "resource.1.label",
        "resource.1",
        "refs, 0",
        "refs_map",
        "removed_rsrc_list",
        "resource.1.resource.server.networks, any",
    ];
    let all = format!("[{}]", forms.map(|form| format!("{{get_attr: [g, {form}]}}")).join(", "));
    let a = "192.0.2.1";
    let b = "192.0.2.2";
    let expected = json!([["m1", "m2"], {"1": a, "2": b}, ["m1", ["p", "q", "r"]], a, a, {"1": a, "2": b}, ["0"], [a]]);
    assert_eq!(
        group("count: 2, removal_policies: [{resource_list: [0]}]", &all).after(None, 1).unwrap().output(),
        Ok(expected)
    );
    assert_refused(group("count: 2", "{get_attr: [g, resource.2]}").output(), "g has no resource `2`");
    assert_refused(group("count: 2", "{get_attr: [g, lable]}").output(), "did you mean `label`?");
}

#[test]
fn a_member_is_removed_by_name_or_reference_and_its_name_is_not_used_again() {
    let mut stack = None;
    let updates = [
        ("count: 3", ["m0", "m1", "m2"].as_slice()),
        ("count: 3, removal_policies: [{resource_list: [192.0.2.2, '7']}]", &["m0", "m2", "m3"]),
        ("count: 3, index_var: '%index%', removal_policies: [{resource_list: [192.0.2.2]}]", &["m0", "m2", "m3"]),
        ("count: 2, removal_policies: [{resource_list: ['0']}]", &["m2", "m3"]),
        ("count: 1", &["m2"]),
        ("count: 2, removal_policies_mode: update", &["m0", "m1"]),
    ];
    for (properties, members) in updates {
        let next = group(properties, "{get_attr: [g, label, 0]}").after(stack.as_ref(), 1).unwrap();
        assert_eq!(stack.insert(next).output(), Ok(json!(members)), "{properties}");
    }
}

#[test]
fn a_random_string_meets_its_classes_and_lasts_until_a_property_changes() {
    let stack = |properties: &str, comment: &str| {
        let template = format!(
            "resources: {{r: {{type: OS::Heat::RandomString, properties: {{{properties}}}}}}}\noutputs: {{o: {{value: {{get_resource: r}}}}}}\n#{comment}"
        );
        Stack::new(&[("t.yaml", &template)], &[])
    };
    let classes =
        "length: 9, character_classes: [{class: octdigits, min: 2}], character_sequences: [{sequence: '#', min: 6}]";
    for seed in 0..50 {
        let drawn = stack(classes, "").after(None, seed).unwrap().output().unwrap();
        let count = |characters: &str| {
            drawn.as_str().unwrap().chars().filter(|character| characters.contains(*character)).count()
        };
        assert!(count("#") >= 6 && count("01234567") >= 2 && count("#01234567") == 9, "{drawn}");
    }
    let first = stack("", "").after(None, 1).unwrap();
    let next = |properties, before| stack(properties, "edited").after(before, 2).unwrap().output().unwrap();
    let value = first.output().unwrap();
    assert!(value.as_str().unwrap().len() == 32 && first.compile().unwrap().plan.secrets.len() == 1);
    assert!(next("", Some(&first)) == value && next("salt: new", Some(&first)) != value && next("", None) != value);
    assert_refused(stack("length: 1, character_sequences: [{sequence: x}]", "").output(), "is less than");
}

#[test]
fn an_immutable_parameter_cannot_change() {
    let stack = |value| {
        Stack::new(
            &[("t.yaml", "parameters: {p: {type: number, immutable: true}}\noutputs: {o: {value: 1}}")],
            &[("p", value)],
        )
    };
    let first = stack("1").after(None, 1).unwrap();
    assert!(stack("01").after(Some(&first), 1).is_ok());
    assert_refused(stack("2").after(Some(&first), 1).map(|_| Json::Null), "`p` is immutable");
}

const SERVERS: &str = "resources:
  config: {type: OS::Heat::SoftwareConfig, properties: {group: script, outputs: [{name: out}]}}
  volume: {type: OS::Cinder::Volume}
  handle: {type: OS::Heat::WaitConditionHandle}
  a: {type: OS::Nova::Server, properties: {user_data_format: SOFTWARE_CONFIG, user_data: {list_join: ['', ['#!/bin/sh', {get_attr: [handle, curl_cli]}]]}}}
  b: {type: OS::Heat::DeployedServer}
";

fn deployment(name: &str, server: &str, input: &str) -> String {
    format!(
        "  {name}: {{type: OS::Heat::SoftwareDeployment, properties: {{config: {{get_resource: config}}, server: {{get_resource: {server}}}, input_values: {{i: {input}}}}}}}\n"
    )
}

#[test]
fn a_step_waits_for_what_it_reads_but_not_for_user_data() {
    let wait = "  wait: {type: OS::Heat::WaitCondition, properties: {handle: {get_resource: handle}, timeout: 9}}\n";
    let steps = [
        deployment("last", "b", "[{get_attr: [first, out]}, {get_attr: [wait, data]}]"),
        deployment("first", "b", "{get_attr: [a, first_address]}"),
    ];
    let compiled = Stack::new(&[("t.yaml", &format!("{SERVERS}{wait}{}", steps.concat()))], &[]).compile().unwrap();
    let shown =
        compiled.plan.steps.iter().map(|step| format!("{} on {:?} after {:?}", step.name, step.groups, step.waits_for));
    assert_eq!(
        Vec::from_iter(shown),
        [
            "stoker.servers on [0, 1] after []",
            "a on [1] after []",
            "wait on [1] after []",
            "first on [0] after []",
            "last on [0] after [3, 2]"
        ]
    );
    assert_eq!((super::cloud::unmanaged(&compiled), compiled.rolls_back), (vec!["volume".into()], false));
}

#[test]
fn what_stoker_cannot_do_is_refused_with_its_line_and_what_no_node_needs_is_null() {
    let with = |more: &str| {
        output(&[("t.yaml", &format!("{SERVERS}{more}outputs: {{o: {{value: {{get_attr: [volume, size]}}}}}}"))])
    };
    assert_eq!(with(""), Ok(Json::Null));
    let user_data = |text: &str| format!("  c: {{type: OS::Nova::Server, properties: {{user_data: {text}}}}}\n");
    let cases = [
        (deployment("d", "b", "{get_attr: [volume, size]}"), "t.yaml:8: only the cloud would know the attribute `size` of volume, and d"),
        (deployment("d", "b", "{get_attr: [d, out]}"), "t.yaml:8: d depends on itself"),
        (deployment("d", "b", "1") + &deployment("e", "b", "{get_attr: [d, other]}"), "t.yaml:9: d has no attribute `other`"),
        (user_data("''") + &deployment("d", "c", "1"), "is not SOFTWARE_CONFIG"),
        (user_data(r##""#cloud-config\nswap: []""##), "t.yaml:8: cloud-config has keys that are not supported: `swap`"),
        (user_data(r##"{str_replace: {template: "#cloud-config\nntp: X", params: {X: {get_attr: [a, first_address]}}}}"##), "not supported: `ntp`"),
        ("  c: {type: OS::Nova::Sever}\n".into(), "t.yaml:8: Stoker does not know the type OS::Nova::Sever of c; did you mean OS::Nova::Server?"),
        ("  c: {type: OS::Nova::Server, properties: {flavour: x}}\n".into(), "did you mean `flavor`?"),
        ("  h: {type: OS::Heat::WaitConditionHandle}\n  w: {type: OS::Heat::WaitCondition, properties: {handle: {get_resource: h}, timeout: 1}}\n".into(), "nothing can signal w"),
    ];
    cases.iter().for_each(|(more, cause)| assert_refused(with(more), cause));
}

#[test]
fn a_cloud_config_and_a_message_of_parts_read_back_as_they_were() {
    let config = json!({"runcmd": [["echo", "a: b", "yes", 1, "it's"], "é\n#😀"], "write_files": [{"content": "", "permissions": "0644"}], "packages": []});
    let text = crate::heat::document::dump(&(&config).into(), 0);
    assert!(text.starts_with("packages: []\nruncmd:\n- - echo\n  - 'a: b'\n  - 'yes'\n"), "{text}");
    assert_eq!(crate::heat::document::value(&crate::heat::document::parse("", &text).unwrap()).to_json(), config);

    let texts = ["#!/bin/sh\n--x\n\n", "no end", "", "é\n", "\n\nMIME-Version: 1.0\n"];
    let parts = texts.map(|text| crate::heat::mime::Part {
        subtype: String::new(),
        filename: String::new(),
        text: text.into(),
    });
    let read = crate::heat::mime::parts(&crate::heat::mime::message(&parts)).unwrap();
    assert_eq!(Vec::from_iter(read.iter().map(|part| &part.text)), texts);
}

#[test]
fn a_groups_members_go_in_batches_only_when_it_is_new_or_its_definition_has_changed() {
    let mut stack = None;
    let mut pauses = |count: u8, value: &str| {
        let policy = "{batch_create: {max_batch_size: 2, pause_time: 1}, rolling_update: {pause_time: 1}}";
        let properties =
            format!("{{count: {count}, resource_def: {{type: OS::Heat::Value, properties: {{value: {value}}}}}}}");
        let template = format!(
            "resources: {{g: {{type: OS::Heat::ResourceGroup, update_policy: {policy}, properties: {properties}}}}}"
        );
        let next = Stack::new(&[("t.yaml", &template)], &[]).after(stack.as_ref(), 1).unwrap();
        stack.insert(next).compile().unwrap().plan.steps.len()
    };
    assert_eq!([pauses(4, "a"), pauses(5, "a"), pauses(5, "b")], [1, 0, 4]);
}

#[test]
fn a_wait_goes_after_the_other_steps_of_its_node_and_a_node_that_is_named_is_the_server_of_that_name() {
    let more = "  wait: {type: OS::Heat::WaitCondition, depends_on: a, properties: {handle: {get_resource: handle}, timeout: 9}}
  named: {type: OS::Heat::SoftwareDeployment, properties: {server: late}}
  late: {type: OS::Heat::DeployedServer, depends_on: [a, named]}\n";
    let plan = Stack::new(&[("t.yaml", &format!("{SERVERS}{more}{}", deployment("d", "a", "1")))], &[])
        .compile()
        .unwrap()
        .plan;
    assert_eq!(
        Vec::from_iter(plan.steps.iter().map(|step| &*step.name)),
        ["stoker.servers", "a", "named", "d", "wait"]
    );
    assert!(plan.groups.len() == 3 && plan.groups.iter().all(|rule| rule.count == Some(1)));
}
