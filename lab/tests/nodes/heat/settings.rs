//! What user data is given, and the keys of cloud-config that become accounts and files.

use super::deploy;
use crate::harness::Lab;

const KEY: &str = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA";

const SETTINGS: &str = r#"
parameters: {key: {type: string}, authority: {type: string}}
resources:
  config:
    type: OS::Heat::CloudConfig
    properties:
      cloud_config:
        hostname: web.example.test
        manage_etc_hosts: true
        groups: [{admins: [daemon]}]
        ssh_authorized_keys: [{get_param: key}]
        users:
          - default
          - {name: deploy, shell: /bin/sh, groups: "adm, builders", sudo: "ALL=(ALL) NOPASSWD:ALL", ssh-authorized-keys: [{get_param: key}]}
        apt: {conf: '// {{ text }}', sources: {own: {source: "deb [trusted=yes] file:/repo-$RELEASE ./"}}}
        ca-certs: {trusted: [{get_param: authority}]}
        runcmd: [echo $(hostname) $(id -nG deploy) >/seen]
  server: {type: OS::Nova::Server, properties: {user_data: {get_resource: config}}}
"#;

#[test]
fn accounts_a_host_name_a_repository_and_an_authority_are_there_for_the_scripts_and_go_with_the_server() {
    let lab = Lab::new(1);
    lab.sh(1, ". /etc/os-release; mkdir /repo-$VERSION_CODENAME; touch /repo-$VERSION_CODENAME/Packages");
    lab.sh(
        1,
        "useradd -m -G users debian; install -d -o debian ~debian/.ssh; echo theirs >~debian/.ssh/authorized_keys",
    );
    let authority = lab.sh(1, "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=own -keyout /key 2>/dev/null | tee /own");
    lab.file("env.yaml", serde_json::json!({"parameters": {"key": KEY, "authority": authority}}).to_string());
    deploy(&lab, SETTINGS, "-e env.yaml").ok();
    assert_eq!(
        lab.sh(1, "cat /seen; id -nG daemon; su deploy -c 'sudo id -u'"),
        "web deploy adm builders\ndaemon admins\n0\n"
    );
    assert_eq!(lab.sh(1, "grep -hv '^#' /home/*/.ssh/authorized_keys"), format!("theirs\n{KEY}\n{KEY}\n"));
    assert!(
        lab.holds(1, "getent hosts web.example.test && openssl verify /own && apt-cache policy | grep file:/repo-")
    );
    assert_eq!(lab.sh(1, "cat /etc/apt/apt.conf.d/90stoker-heat"), "// {{ text }}\n");
    deploy(&lab, SETTINGS, "-e env.yaml").ok().never_says(" changed");

    lab.run("destroy app --yes").ok();
    assert_eq!(lab.sh(1, "hostname; cat /home/*/.ssh/authorized_keys; ls /etc/sudoers.d"), "n1\ntheirs\nREADME\n");
    assert!(!lab.holds(1, "openssl verify /own || su deploy -c true"));
}

const SIGNALLING: &str = r#"
parameters: {version: {type: string}}
resources:
  network: {type: OS::Neutron::Net}
  port: {type: OS::Neutron::Port}
  handle: {type: AWS::CloudFormation::WaitConditionHandle}
  wait: {type: AWS::CloudFormation::WaitCondition, properties: {Handle: {get_resource: handle}, Timeout: 60}}
  server:
    type: OS::Nova::Server
    properties:
      networks: [{port: {get_resource: port}}]
      user_data:
        list_join:
          - ""
          - - str_replace:
                params: {MAC: {get_attr: [port, mac_address]}, NETWORK: {get_resource: network}, URL: {get_resource: handle}}
                template: |
                  #!/bin/sh -e
                  echo MAC NETWORK >/given
                  curl -sS -X PUT -o /dev/null -w '%{http_code}' -d '{}' URL0 >/refused
                  curl -fsS -X PUT -H Content-Type: --data-binary '{"Status": "SUCCESS", "UniqueId": "a", "Data": "up"}' URL
            - {get_param: version}
outputs: {o: {value: {get_attr: [wait, Data]}}}
"#;

#[test]
fn user_data_gets_a_mac_address_an_id_and_a_url_to_signal_and_its_change_is_listed_as_ignored() {
    let lab = Lab::new(1);
    deploy(&lab, SIGNALLING, "-p version=#1").ok().says(r#"o = {"a": "up"}"#);
    let given = lab.sh(1, "cat /given");
    let (mac_address, id) = given.trim().split_once(' ').unwrap();
    assert_eq!((format!("{mac_address}\n404"), id.len()), (lab.sh(1, "cat /sys/class/net/eth0/address /refused"), 36));
    deploy(&lab, SIGNALLING, "-p version=#2").ok().says("user_data, which has changed").never_says(": changed");
}

#[test]
fn plan_warns_of_a_missing_hook_and_no_signal_does_not_hide_it() {
    let lab = Lab::new(1);
    let sections = "resources:
  server: {type: OS::Nova::Server, properties: {user_data_format: SOFTWARE_CONFIG}}
  config: {type: OS::Heat::SoftwareConfig, properties: {group: puppet}}
  run: {type: OS::Heat::SoftwareDeployment, properties: {config: {get_resource: config}, server: {get_resource: server}, signal_transport: NO_SIGNAL}}";
    deploy(&lab, sections, "").exits(1).says("this node has no hook for the group puppet");
    lab.run("plan app.yaml --all").ok().says("warning: the node has no hook for the group puppet");
    lab.sh(1, "install -D /bin/true /var/lib/heat-config/hooks/puppet");
    lab.run("plan app.yaml --all").ok().never_says("warning");
}
