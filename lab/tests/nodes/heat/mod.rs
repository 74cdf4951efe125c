//! Heat templates, on real nodes.

mod cloud;
mod deployments;
mod leaving;
mod servers;
mod settings;

use serde_json::json;

use crate::harness::{Ended, Lab, example};

/// Deploys the stack `app` with these sections, and further arguments.
fn deploy(lab: &Lab, sections: &str, arguments: &str) -> Ended {
    lab.file("app.yaml", format!("heat_template_version: wallaby\n{sections}"));
    lab.run(format!("deploy app.yaml --all {arguments}").trim())
}

/// What a node's scripts have noted since this was last asked.
fn noted(lab: &Lab, node: usize) -> String {
    lab.sh(node, "touch /noted; xargs </noted; rm /noted").trim().into()
}

#[test]
fn the_example_is_deployed_updated_shrunk_rolled_back_and_destroyed() {
    let lab = Lab::new(4);
    let files = format!("{0}/cluster.yaml -e {0}/env.yaml", example("heat"));
    lab.run(&format!("check {files}")).ok().says("cluster is valid");
    lab.run(&format!("deploy {files}")).exits(2).says("--select KEY=VALUE or --all");
    let deploy = format!("deploy {files} --select role=test");
    let plan = format!("plan {files} --select role=test --exit-code");
    lab.run(&plan).exits(3).says("Not managed").says("OS::Neutron::Net  network");
    lab.run(&deploy).ok().says("Not managed");
    let outputs = || lab.run("outputs cluster --json").json();
    let first = json!([r#"{"1": "n3 is in rack-0"}"#]);
    let second = json!([r#"{"1": "n4 is in rack-1"}"#]);
    assert_eq!(outputs(), json!({"masters": ["10.77.0.11", "10.77.0.12"], "workers": {"0": first, "1": second}}));
    let settings = r#"{"name": "example", "masters": {"0": "n1", "1": "n2"}}"#;
    assert_eq!(lab.sh(4, "cat /etc/example/settings.json; stat -c %a /etc/example/url"), format!("{settings}\n600\n"));
    lab.run(&plan).ok().says("no changes");
    lab.run(&deploy).ok().says("14 unchanged");

    let published = || lab.sh(3, "curl -s $(cat /etc/example/url)");
    lab.run(&format!("{deploy} -p cluster_name=other"))
        .ok()
        .says("2 changed, 12 unchanged")
        .says("settings on n1: waiting: the batch of 1 is full");
    assert!(published().contains("other"));
    lab.run("rollback cluster").ok();
    assert_eq!(published().trim(), settings);

    lab.run(&format!("{deploy} -p racks=1 -p racks_to_remove=0")).ok();
    lab.run(&format!("{deploy} -p racks=1 --reset-params")).ok().says("11 unchanged");
    assert_eq!(outputs()["workers"], json!({"1": second}));
    lab.run("history cluster").ok().says("racks_to_remove=0");
    lab.run("status cluster").ok().says("rack_group.1.workers.0.server[0]");
    lab.run("logs cluster --step serving").ok().says("nginx");

    lab.run("destroy cluster --yes").ok();
    assert!(lab.holds(1, "! systemctl is-active nginx && ! grep -r masters /var/www"));
    assert_eq!([1, 3, 4].map(|node| lab.sh(node, "find /var/lib/stoker-heat -mindepth 2")), [""; 3]);
}
