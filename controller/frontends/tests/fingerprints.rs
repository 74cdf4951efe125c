//! Pins what every example and every built-in module renders to.
//!
//! A node applies a step again when its fingerprint changes. So a change to these snapshots means that an upgrade of
//! the controller restarts services and repeats scripts, and it needs a line in the changelog.

#![cfg(test)]

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;
use std::sync::Arc;

use stoker_frontends as front;
use stoker_frontends::input::{Given, Input};
use stoker_frontends::stack::library;
use stoker_model::bundle::{Bundle, Source};
use stoker_model::facts::Facts;
use stoker_model::job::Work;
use stoker_model::protocol::Outputs;
use stoker_plan::feed::{Document, Documents, Format};
use stoker_plan::{Member, Members, Plan, SharedOutputs, StackOutput};

/// A bundle of these texts and the whole library.
fn bundle(main: &str, texts: impl IntoIterator<Item = (String, String)>) -> Bundle {
    let modules = Path::new(env!("CARGO_MANIFEST_DIR")).join("../modules");
    let library = texts_in(&modules).map(|(path, text)| (format!("{}/{path}", library::FOLDER), text));
    Bundle { main: main.into(), texts: library.chain(texts).collect(), ..Bundle::default() }
}

/// Each file below the folder, by its path from there.
fn texts_in(folder: &Path) -> impl Iterator<Item = (String, String)> {
    let files = walkdir::WalkDir::new(folder).into_iter().map(Result::unwrap).filter(|entry| entry.path().is_file());
    files.map(move |entry| {
        let path = entry.path().strip_prefix(folder).unwrap().to_str().unwrap().to_owned();
        (path, std::fs::read_to_string(entry.path()).unwrap())
    })
}

/// Fills each group with nodes of its own. A group without a count gets two.
fn members(plan: &Plan) -> Members {
    let mut numbers = 1..;
    let mut member = |labels, index| {
        let number = numbers.next().unwrap();
        let facts = Facts {
            hostname: format!("n{number}"),
            os: "debian".into(),
            architecture: "x86_64".into(),
            package_manager: "apt".into(),
            ..Facts::default()
        };
        Member {
            name: format!("n{number}").parse().unwrap(),
            address: format!("192.0.2.{number}"),
            labels,
            facts: facts.into(),
            index,
        }
    };
    let mut members = Vec::new();
    for group in &plan.groups {
        let size = group.count.unwrap_or(2) as u32;
        members.push((0..size).map(|index| member(group.select.clone(), index)).collect());
    }
    members
}

/// Each output that the plan reads from another stack has its name as its value.
fn shared_outputs(plan: &Plan) -> SharedOutputs {
    let output = |name: &String| {
        let value = name.as_str().into();
        (name.clone(), StackOutput { name: name.clone(), value, secret: false, from_scripts: false, share: None })
    };
    plan.stacks.iter().map(|(stack, names)| (stack.clone(), names.iter().map(output).collect())).collect()
}

/// A line for each task. Each script is taken to give its outputs' names as their values.
fn fingerprints(bundle: &Bundle, given: &Given, feeds: &Documents) -> String {
    let (compiled, recipe) = front::compile(Input::stored(bundle, None, given)).unwrap();
    let plan = compiled.plan;
    let members = members(&plan);
    let ids: Vec<_> = plan.steps.iter().map(|step| step.name.to_string()).collect();
    let mut render = recipe.bind(&stoker_plan::RenderContext {
        members: members.clone(),
        ids,
        feeds: feeds.clone(),
        shared: shared_outputs(&plan),
        ..Default::default()
    });
    let mut lines = String::new();
    for (position, step) in plan.steps.iter().enumerate() {
        let outputs: Outputs = step.outputs.iter().map(|output| (output.name.clone(), output.name.clone())).collect();
        let mut results = Vec::new();
        for node in step.nodes(&members) {
            let fingerprint = match render.step(position, node).unwrap().work {
                Some(Work::Apply(step)) => Some(stoker_proto::fingerprint::of_step(&step)),
                _ => None,
            };
            writeln!(lines, "{} on {}: {}", step.name, node.name, fingerprint.as_deref().unwrap_or("skipped")).unwrap();
            results.push((node, fingerprint.is_some().then_some(&outputs)));
        }
        render.learn(position, &results);
    }
    lines
}

const BASE_PARAMETERS: &str = "
admins: [{name: ops, ssh_keys: [ssh-ed25519 AAAA]}]
repository: company
repository_url: https://packages.example.com
tool_url: https://example.com/tool.tgz
tool_sha256: aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa
";

const SHOP_PARAMETERS: &str = "
version: 1.0.0
url: https://example.com/shop.tgz
sha256: aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa
tls_certificate: certificate
tls_key: key
";

const SHOP_DATABASE_PARAMETERS: &str = "
networks: [192.0.2.0/24]
password_a: one
password_b: two
owner_password: three
replication_password: four
";

#[test]
fn every_example_keeps_its_fingerprints() {
    let examples = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples");
    for example in std::fs::read_dir(examples).unwrap() {
        let folder = example.unwrap().path();
        let name = folder.file_name().unwrap().to_str().unwrap();
        let mut given = Given::default();
        let mut bundle = bundle("stack.yaml", texts_in(&folder));
        match name {
            "kubernetes-node" => given.add_option("elasticsearch", "es.example.com"),
            "base" => {
                bundle.texts.insert("company.asc".into(), "-----BEGIN PGP PUBLIC KEY BLOCK-----\n".into());
                given.add_file("site.yaml", BASE_PARAMETERS).unwrap();
            }
            // It has several stacks, and a test of its own.
            "shop" => continue,
            "heat" => {
                bundle.main = "cluster.yaml".into();
                bundle.environments = vec!["env.yaml".into()];
                bundle.select = Some(Default::default());
                bundle.memory = front::remember(&Input::stored(&bundle, None, &given), None, [1; 32], None).unwrap();
            }
            _ => {}
        }
        insta::assert_snapshot!(format!("example-{name}"), fingerprints(&bundle, &given, &Documents::new()));
    }
}

#[test]
fn the_shop_keeps_its_fingerprints() {
    let shop = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/shop");
    for (name, main, parameters) in [
        ("app", "app/stack.yaml", SHOP_PARAMETERS),
        ("database", "database/stack.yaml", SHOP_DATABASE_PARAMETERS),
        ("patch", "patch.yaml", "{}"),
    ] {
        let mut given = Given::default();
        given.add_file("site.yaml", parameters).unwrap();
        let bundle = Bundle { stage: "prod".into(), ..bundle(main, texts_in(&shop)) };
        insta::assert_snapshot!(format!("example-shop-{name}"), fingerprints(&bundle, &given, &Documents::new()));
    }
}

const PROFILES: &str = r#"{"profile_matrix": {"fast": {
    "csi_plugin_type_selector": {"plugin_type": "lvm"},
    "volume_capabilities": {"mount": {}, "access_mode": {"mode": "SINGLE_NODE_WRITER"}}
}}}"#;

#[test]
fn every_module_keeps_its_fingerprints() {
    let parameters = BTreeMap::from([
        ("add-proxy", "{http_proxy: 'http://proxy.example.com:3128'}"),
        ("ansible", "{folder: roles, role: web}"),
        ("calico-node", "{etcd: {members: etcd.example.com}}"),
        ("configure-worker", "{zookeeper: 'zk.example.com:2181'}"),
        ("coredns", "{kubeconfig: /etc/kubernetes/admin.conf}"),
        ("disk-profiles", "{profiles: '{{ feeds.disks }}'}"),
        ("fluentd-aggregator", "{elasticsearch: {host: es.example.com}}"),
        ("fluentd-logger", "{aggregator: logs.example.com}"),
        ("haproxy", "{backends: '{{ groups.all }}'}"),
        ("postgresql", "{version: 15, primary: '{{ groups.all[0] }}', replication_password: secret}"),
        ("rexray", "{auth_url: 'https://keystone.example.com/v3', username: u, password: p, tenant_name: t}"),
        ("start-services", "{services: [a, b]}"),
        ("upgrade-agent", "{version: 1.2.0}"),
        ("write-params", "{values: {A: b}}"),
    ]);
    let profiles = Document::parse(PROFILES.as_bytes(), Format::DiskProfiles).unwrap();
    let feeds = Documents::from([("disks".parse().unwrap(), Arc::new(profiles))]);
    let mut stack = String::from("name: s\ngroups: {all: {select: {}}}\nsteps:\n");
    for module in library::names() {
        let with = parameters.get(module).unwrap_or(&"{}");
        writeln!(stack, "  {module}: {{nodes: all, use: {module}, with: {with}}}").unwrap();
    }
    let mut bundle = bundle("stack.yaml", [("stack.yaml".into(), stack)]);
    bundle.sources.insert("roles".into(), Source::Folder);
    insta::assert_snapshot!("modules", fingerprints(&bundle, &Given::default(), &feeds));
}
