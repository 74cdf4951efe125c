//! The modules whose programs cannot be had for the tests. What they render is held against a snapshot, read by a
//! parser of its format, and, if it is a unit, given to `systemd-analyze verify`.

#![cfg(test)]

use std::sync::Arc;

use stoker_frontends::input::{Given, Input, Missing, Sources};
use stoker_frontends::stack::{self, library};
use stoker_model::bundle::Source;
use stoker_model::facts::Facts;
use stoker_model::job::Work;
use stoker_model::problem::Problem;
use stoker_model::step::{File, Form};
use stoker_plan::Member;

/// A stack file, and the library.
struct Stack(String);

impl Sources for Stack {
    fn text(&self, path: &str) -> Result<String, String> {
        library::text(path)
            .unwrap_or_else(|| if path == "stack.yaml" { Ok(self.0.clone()) } else { Err("no such file".into()) })
    }

    fn tree(&self, _: &str) -> Result<Vec<(String, Source)>, String> {
        Err("no such file".into())
    }

    fn matching(&self, _: &str) -> Vec<String> {
        Vec::new()
    }
}

/// The files of a step with this module, on the second of four nodes. `with` starts on line 9.
fn render(module: &str, with: &str) -> Result<Vec<File>, Problem> {
    render_on("10.0.0.", module, with)
}

/// The nodes' addresses are `network` and a number.
fn render_on(network: &str, module: &str, with: &str) -> Result<Vec<File>, Problem> {
    let with: String = with.lines().map(|line| format!("      {line}\n")).collect();
    let text = format!(
        "name: s\nparams: {{password: {{secret: true, default: \"p'w\\\"d\"}}}}\ngroups: {{all: {{select: {{}}}}}}\nsteps:\n  a:\n    nodes: all\n    use: {module}\n    with:\n{with}"
    );
    let (_, recipe) =
        stack::compile(Input::new("stack.yaml", Arc::new(Stack(text)), &Given::default(), Missing::Refuse))?;
    let member = |index| Member {
        name: format!("n{index}").parse().unwrap(),
        address: format!("{network}{}", index + 1),
        labels: Default::default(),
        facts: Facts::default().into(),
        index,
    };
    let members = vec![(0..4).map(member).collect()];
    match recipe
        .bind(&stoker_plan::RenderContext { members, ids: vec!["a".into()], ..Default::default() })
        .step(0, &member(1))?
        .work
    {
        Some(Work::Apply(step)) => {
            Ok(step.files.into_iter().chain(step.services.into_iter().flat_map(|service| service.files)).collect())
        }
        _ => Ok(Vec::new()),
    }
}

fn parse(path: &str, text: &str) {
    let (_, name) = path.rsplit_once('/').unwrap();
    match name {
        "10-calico.conflist" | "executor_environment_variables" if text.starts_with('{') => {
            drop(serde_json::from_str::<serde_json::Value>(text).unwrap())
        }
        "telegraf.conf" => drop(text.parse::<toml::Table>().unwrap()),
        "calicoctl.cfg" | "config.yml" => {
            granit_parser::Parser::new_from_str(text).for_each(|event| drop(event.unwrap()))
        }
        _ if name.ends_with(".service") => {
            let folder = tempfile::tempdir().unwrap();
            std::fs::write(folder.path().join(name), text).unwrap();
            let verify = std::process::Command::new("systemd-analyze")
                .args(["verify", "--man=no"])
                .arg(folder.path().join(name))
                .output();
            let verified = verify.expect("this test needs systemd-analyze, which `cargo lab test` installs");
            let said = String::from_utf8_lossy(&verified.stderr);
            assert!(verified.status.success() && !said.contains(name), "{said}");
        }
        _ => {}
    }
}

#[track_caller]
fn check(name: &str, module: &str, with: &str) {
    let show = |file: File| {
        let text = match file.form {
            Form::Content(_) if file.path.ends_with(".sh") => "(a script)\n".into(),
            Form::Content(content) => String::from_utf8(content).unwrap(),
            Form::Block(block) => format!("(a block)\n{}", block.text),
            Form::Link(target) => return format!("==> {} -> {target}\n", file.path),
            _ => "(a folder)\n".into(),
        };
        parse(&file.path, &text);
        format!("==> {}{}\n{text}", file.path, file.mode.map(|mode| format!(" {mode:04o}")).unwrap_or_default())
    };
    insta::assert_snapshot!(name, render(module, with).unwrap().into_iter().map(show).collect::<String>());
}

/// The content of the one file whose path has this end.
#[track_caller]
fn content<'a>(files: &'a [File], end: &str) -> &'a str {
    match files.iter().find(|file| file.path.ends_with(end)).map(|file| &file.form) {
        Some(Form::Content(content)) => std::str::from_utf8(content).unwrap(),
        _ => panic!("there is no file {end}"),
    }
}

#[test]
fn a_mesos_master_of_four_has_a_quorum_of_three() {
    check("mesos-master", "configure-master", "cluster_name: my cluster");
}

#[test]
fn a_mesos_worker_gets_its_options_and_the_isolators_that_its_images_need() {
    check("mesos-worker-least", "configure-worker", "zookeeper: zk.example.com:2181");
    let with = "masters: '{{ groups.all[:3] }}'\nisolation: [cgroups/cpu]\nimage_providers: [docker]\nexecutor_environment: {PATH: /bin, N: 010}";
    check("mesos-worker-most", "configure-worker", with);
}

#[test]
fn calico_gets_its_unit_and_both_configurations() {
    check("calico-least", "calico-node", "etcd: {members: etcd.example.com}");
    let with = "etcd: {members: ['{{ groups.all[:2] }}', 'fd00::1'], port: 4001, tls: true}\naddress6: fd00::2\nas_number: 65000\nbackend: vxlan\n\
                pool_cidr: 10.244.0.0/16\npolicy: true\nmtu: 1440\nprometheus_port: 9091\nlog_level: debug\nvolumes: ['/opt/x:/x:ro']";
    check("calico-most", "calico-node", with);
}

#[test]
fn calico_on_an_ipv6_node_has_an_address_a_router_id_and_ipv6_pods() {
    let files = render_on("fd00::", "calico-node", "etcd: {members: a}").unwrap();
    let variables: Vec<_> = content(&files, ".container-env").lines().collect();
    for variable in ["IP=none", "IP6=fd00::2", "CALICO_ROUTER_ID=hash", "CALICO_K8S_NODE_REF=n1"] {
        assert!(variables.contains(&variable), "no {variable} in {variables:?}");
    }
    let cni: serde_json::Value = serde_json::from_str(content(&files, ".conflist")).unwrap();
    let ipam = serde_json::json!({"type": "calico-ipam", "assign_ipv4": "false", "assign_ipv6": "true"});
    assert_eq!(cni["plugins"][0]["ipam"], ipam);

    let files = render_on("fd00::", "calico-node", "etcd: {members: a}\nrouter_id: 192.0.2.9").unwrap();
    assert!(content(&files, ".container-env").contains("CALICO_ROUTER_ID=192.0.2.9\n"));
}

#[test]
fn neither_kind_of_aggregator_asks_elasticsearch_for_its_version() {
    let service = render("fluentd-aggregator", "elasticsearch: {host: es, version: 9}").unwrap();
    let pod = render("kube-addons", "fluentd: {elasticsearch: {host: es, version: 9}}").unwrap();
    for settings in [content(&service, "/fluent.conf"), content(&pod, "/fluentd.yaml")] {
        assert!(settings.contains("verify_es_version_at_startup false"), "{settings}");
        assert!(settings.contains("default_elasticsearch_version 9"), "{settings}");
    }
}

#[test]
fn telegraf_keeps_its_tags_as_text() {
    check(
        "telegraf-container",
        "telegraf",
        "global_tags: {cost: '$5 \"each\"', dc: 010}\nagent: {interval: 30s, debug: true}",
    );
    check("telegraf-program", "telegraf", "program: /bin/true");
}

#[test]
fn rexray_is_private_and_names_a_domain_only_for_keystone_v3() {
    let with = |version| {
        format!(
            "auth_url: https://keystone.example.com/{version}\nusername: mesos\npassword: '{{{{ params.password }}}}'\ntenant_name: t\ndomain_name: d\npreempt: true"
        )
    };
    check("rexray-v3", "rexray", &with("v3"));
    check("rexray-v2", "rexray", &with("v2.0"));
}

#[test]
fn the_containers_of_the_other_modules_have_sound_units() {
    check("fluentd-logger", "fluentd-logger", "aggregator: [logs.example.com]\nshared_key: '{{ params.password }}'");
    check(
        "fluentd-aggregator",
        "fluentd-aggregator",
        "elasticsearch: {host: es.example.com, user: logs}\nelasticsearch_password: '{{ params.password }}'",
    );
    check("coredns", "coredns", "kubeconfig: /etc/kubernetes/admin.conf");
    check("zookeeper", "zookeeper", "image: docker.io/library/zookeeper:3.9");
}

#[test]
fn a_wrong_or_unknown_value_is_an_error_at_its_line_in_the_users_stack() {
    let cases = [
        ("haproxy", "backends: []\nprot: 80", 10, "did you mean `port`?"),
        ("haproxy", "backends: []\nport: eighty", 10, "parameter `port`: expected an integer, found `eighty`"),
        ("haproxy", "backends: []\nmode: udp", 10, "one of: http, tcp"),
        ("haproxy", "port: 80", 7, "needs `backends` in `with`"),
        ("haproxy", "backends:\n  - 10.0.0.1\n  - 10.0.0.2:80", 11, "without a port"),
        ("haproxy", "backends: \"{{ groups.all | map(attribute='facts') | list }}\"", 9, "expected nodes"),
        ("haproxi", "", 7, "did you mean `haproxy`?"),
        ("firewall", "allow:\n  - ports: [80]\n  - prots: [443]", 11, "did you mean `ports`?"),
        ("firewall", "allow:\n  - from: '1.2.3.4 accept'", 10, "`from`: expected text that fits"),
        ("firewall", "allow:\n  - protocol: 256", 10, "`protocol`: expected text that fits"),
        ("firewall", "allow: [{protocol: ipip, ports: [4]}]", 7, "`ports` needs the protocol tcp, udp or sctp"),
        ("calico-node", "etcd:\n  members: a\n  tls: maybe", 11, "`tls`: expected true or false"),
        (
            "calico-node",
            "etcd: {members: a}\ndefault_pools: false\npool_cidr: 10.0.0.0/8",
            7,
            "`pool_cidr` needs `default_pools`",
        ),
        ("configure-worker", "work_dir: /w", 7, "give `masters` or `zookeeper`"),
        ("rexray", "auth_url: http://k\nusername: u\ntenant_name: t\npassword: [hunter2]", 12, "expected text"),
    ];
    for (module, with, line, message) in cases {
        let problem = render(module, with).err().unwrap_or_else(|| panic!("{module} took {with}"));
        assert!(
            problem.to_string().starts_with(&format!("stack.yaml:{line}: ")) && problem.message.contains(message),
            "{with} gave: {problem}"
        );
    }
}

#[test]
fn no_empty_rule_opens_the_firewall_to_everyone() {
    let table = |rule: &str| {
        let files = render("firewall", &format!("allow:\n  - {{ports: [80]}}\n  - {rule}"));
        files.map(|files| content(&files, "firewall.nft").to_owned()).map_err(|problem| problem.message)
    };
    let left_out = table(r#""{{ {'ports': [443]} if false }}""#).unwrap();
    assert!(left_out.contains("ip saddr 0.0.0.0/0 tcp dport { 80 }") && !left_out.contains("l4proto"), "{left_out}");
    assert!(table("# {ports: [443]}").unwrap_err().contains("expected a map"));
    for rule in ["{}", "{ports: []}", r#"{protocol: udp, ports: "{{ none }}"}"#] {
        assert!(table(rule).unwrap_err().contains("neither `ports` nor `from`"), "{rule}");
    }
    assert!(table("{ports: [22], from: }").unwrap_err().contains("`from` is blank"));
    assert!(table(r#"{ports: ["{{ none }}"], from: 10.0.0.1}"#).unwrap_err().contains("every item of this list"));
    assert!(table("{from: 10.0.0.0/8}").unwrap().contains("ip saddr 10.0.0.0/8 meta l4proto tcp accept"));
}
