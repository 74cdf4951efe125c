//! Roles, confinement, revocation and the audit.

use std::fs;

use prost::Message;
use serde_json::Value as Json;
use stoker_proto::operator_client::OperatorClient;
use stoker_proto::upload_part::{Begin, Copy, Part};
use stoker_proto::{Blob, Bundle, DeployRequest, Digests, SignaturesRequest, Source, UploadPart, source};
use tonic::Code;
use tonic::transport::{Channel, Identity};

use crate::harness::{GATED, Lab, kill};
use crate::trust::{admin, connect, identity_of, on_network};

/// Each call, after the callers that may make it.
const RULES: [(&str, &str); 6] = [
    ("nobody node viewer planner deployer admin", "Enrol"),
    ("node", "Attach Ping Fetch FetchSmall FetchPackage Leave ReplaceKey"),
    (
        "viewer planner deployer admin",
        "ListNodes ListControllers ListStacks ListPackages StackNodes History Watch Logs Outputs Events Renew SignIn Check ServerReflectionInfo",
    ),
    ("planner deployer admin", "MissingBlobs Plan GivenParams"),
    (
        "deployer admin",
        "Signatures Upload Deploy Promote Rollback Scale Restart RunJob Destroy Exec Cancel DrainNode ResumeNode ReplaceNode ReadFile WriteFile ServiceLogs",
    ),
    (
        "admin",
        "CreateToken ListTokens RevokeToken AddOperator ListOperators RevokeOperator RemoveNode ReleaseNode LabelNode Backup AddWebhook \
         ListWebhooks RemoveWebhook AddFeed ListFeeds ShowFeed ShareFeed RefreshFeed RemoveFeed TranslateProfile WatchProfiles \
         ShowAuthority RotateAuthority RetireAuthority",
    ),
];

/// The paths of the API's own descriptor, and those of the standard services.
fn every_call() -> Vec<String> {
    let files = prost_types::FileDescriptorSet::decode(stoker_proto::DESCRIPTOR).unwrap().file;
    let services = files.iter().flat_map(|file| &file.service);
    let own = services.flat_map(|service| {
        service.method.iter().map(|method| format!("/stoker.v1.{}/{}", service.name(), method.name()))
    });
    let reflection =
        ["v1", "v1alpha"].map(|version| format!("/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"));
    own.chain(["Check", "Watch"].map(|method| format!("/grpc.health.v1.Health/{method}"))).chain(reflection).collect()
}

/// Whether an empty request gets past the guard, whatever the call then makes of it.
async fn is_admitted(channel: Channel, path: &str) -> bool {
    let mut client = tonic::client::Grpc::new(channel);
    client.ready().await.unwrap();
    let codec = tonic_prost::ProstCodec::<(), ()>::default();
    let Err(status) = client.streaming(tonic::Request::new(tokio_stream::once(())), path.parse().unwrap(), codec).await
    else {
        return true;
    };
    assert!(!matches!(status.code(), Code::Unimplemented | Code::Unavailable | Code::Unknown), "{path}: {status}");
    status.code() != Code::Unauthenticated
        && !(status.code() == Code::PermissionDenied && status.message().contains(" is for "))
}

#[test]
fn every_call_in_the_descriptor_is_open_to_just_those_whom_its_rule_names() {
    let lab = Lab::new(1);
    let of_role = |role: &str| {
        lab.add_operator(role, &format!("--role {role}"));
        let file = fs::read(lab.folder().join(format!("{role}.toml"))).unwrap();
        let config: toml::Table = toml::from_slice(&file).unwrap();
        Some(Identity::from_pem(config["certificate"].as_str().unwrap(), config["key"].as_str().unwrap()))
    };
    let callers = [
        ("nobody", None),
        ("node", Some(identity_of(&lab, 1))),
        ("viewer", of_role("viewer")),
        ("planner", of_role("planner")),
        ("deployer", of_role("deployer")),
        ("admin", Some(admin(&lab))),
    ];
    on_network(&lab, async || {
        for (caller, identity) in callers {
            let channel = connect(&lab, identity).await;
            for path in every_call() {
                let rule = RULES
                    .iter()
                    .find(|(_, methods)| methods.split(' ').any(|method| path.ends_with(&format!("/{method}"))));
                let (allowed, _) = rule.unwrap_or_else(|| panic!("{path} has no rule"));
                assert_eq!(is_admitted(channel.clone(), &path).await, allowed.contains(caller), "{caller}: {path}");
            }
        }
    });
}

fn audit(lab: &Lab) -> Vec<String> {
    let line = |line: &str| {
        let event: Json = serde_json::from_str(line).unwrap();
        assert!(event["address"].as_str().unwrap().starts_with("10.77.0.") && event["time"].is_string(), "{event}");
        ["kind", "operator", "action", "target"]
            .map(|field| event[field].as_str().unwrap())
            .join(" ")
            .trim()
            .replace("audit.", "")
    };
    lab.run("events --audit --json").ok().stdout.lines().map(line).collect()
}

#[test]
fn a_viewer_reads_all_but_secrets_and_the_audit_has_each_change_and_refusal_without_them() {
    let lab = Lab::new(1);
    lab.add_operator("vera", "--role viewer");
    lab.add_operator("dan", "--role deployer");
    lab.stack("params: {word: {secret: true}}\nsteps: {a: {nodes: all, env: {W: '{{ params.word }}'}, run: echo it is $W}}\noutputs: {word: '{{ params.word }}'}");
    lab.run_as("dan", "deploy . -p word=sesame").ok();
    for reading in [
        "nodes",
        "node show n1",
        "status",
        "status app",
        "history app",
        "logs app",
        "outputs app",
        "events",
        "events --audit",
    ] {
        lab.run_as("vera", reading).ok().never_says("sesame");
    }
    let from_each_byte = r#"for at in $(seq 0 13); do grpcurl -cacert vera.toml -cert vera.toml -key vera.toml -d '{"of": {"stack": "app"},
        "received": [{"step": "a", "node": "n1", "attempt": 1, "position": '$at'}]}' 10.77.0.2:7470 stoker.v1.Operator/Logs; done"#;
    let logs =
        lab.shell(&format!(r#"{from_each_byte} | sed -n 's/.*"data": "\(.*\)".*/\1/p' | base64 -d"#)).ok().stdout;
    assert_eq!(logs, "it is ***\nt is ***\n is ***\nis ***\ns ***\n ***\n***\n**\n*\n\n");
    lab.run_as("vera", "outputs app --reveal")
        .exits(1)
        .says("is for deployers and admins, and vera is a viewer")
        .never_says("sesame");
    lab.run_as("vera", "destroy app --yes").exits(1);
    lab.run_as("dan", "outputs app --reveal").ok().says("sesame");
    lab.run_as("dan", "exec --all -- ls /swordfish").exits(1);
    let of_exec = lab.run("events --audit").stdout.rsplit("the run ").next().unwrap()[..12].to_owned();
    lab.run_as("dan", &format!("status {of_exec} --json")).says("swordfish");
    lab.run_as("vera", &format!("status {of_exec} --json")).says("failed").never_says("swordfish");
    lab.run_as("vera", &format!("logs {of_exec}")).exits(1).says("vera is a viewer").never_says("swordfish");
    lab.run_as("dan", "plan . --reuse-params").ok();
    lab.run_as("dan", "deploy . -p word=app").ok();
    lab.run_as("dan", "rollback app 7").exits(2);
    lab.run_as("dan", "node label n1 a=b --yes").exits(1).says("is for admins");
    lab.run("node label n1 a=b --yes").ok();
    lab.run("webhook add hook http://me:swordfish@10.77.0.11:1/").ok();
    lab.run("feed add f http://me:swordfish@10.77.0.11:1/");
    lab.run("backup saved --unencrypted").ok();
    let token = lab.run("token create").ok().stdout.trim().to_owned();
    lab.run(&format!("token revoke {}", &token[..token.len() - 3])).exits(2);
    lab.shell("curl -sk https://10.77.0.2:7470/metrics").says("needs a certificate");

    kill(&lab.cluster.controller, "stoker-controller");
    let expected = "done admin token create role=test, done admin operator add vera, done admin operator add dan, done dan deploy app, \
        refused vera outputs app, refused vera destroy app, done dan outputs app, done dan exec all, refused vera logs EXEC, done dan plan app, done dan deploy app, refused dan rollback app, \
        refused dan node label n1, done admin node label n1, done admin webhook add hook, done admin feed add f, done admin backup, \
        done admin token create, refused admin token revoke, turned_away  metrics";
    assert_eq!(audit(&lab).join(", "), expected.replace("EXEC", &of_exec));
    lab.run("events").never_says("audit");
    for kept in [
        lab.run("events --audit --json").stdout,
        lab.on_controller("journalctl --output export --unit stoker-controller"),
    ] {
        assert!(
            !["sesame", "swordfish", &token[token.len() - 20..token.len() - 3]]
                .iter()
                .any(|secret| kept.contains(secret)),
            "{kept}"
        );
    }
    let logged =
        lab.on_controller("journalctl --output cat STOKER_OPERATOR=vera STOKER_ACTION=destroy STOKER_TARGET=app");
    assert_eq!(
        logged,
        "vera from 10.77.0.1: destroy app: `destroy` is for deployers and admins, and vera is a viewer\n"
    );
    assert!(lab.sh(1, "journalctl --output cat STOKER_STACK=app STOKER_STEP=a").contains("starting"));
}

#[test]
fn revoking_cuts_an_operators_streams_for_good_and_replaces_admins_file() {
    let lab = Lab::new(1);
    lab.add_operator("dan", "--role deployer");
    lab.run("operator add dan --role viewer").exits(2).says("revoke it first");
    lab.run("operator add root --role admin --select a=b").exits(2).says("cannot be confined");
    lab.stack(&format!("steps: {{{GATED}}}"));
    let deploy = lab.start("--config dan.toml deploy .");
    lab.await_that(1, "test -e /runs");
    let logs = lab.start("--config dan.toml logs app -f");
    let events = lab.start("--config dan.toml events -f");
    logs.await_text("waiting");
    events.await_text("run.started");
    lab.run("operator revoke dan").ok();
    for command in [deploy, logs, events] {
        command.wait().exits(1).says("the certificate of dan has been revoked");
    }
    lab.sh(1, "touch /go");
    lab.run("status app --wait").ok();

    fs::rename(lab.folder().join("dan.toml"), lab.folder().join("old.toml")).unwrap();
    fs::copy(lab.cluster.admin_file(), lab.folder().join("copy.toml")).unwrap();
    lab.add_operator("dan", "--role viewer");
    lab.run_as("copy", "operator revoke admin").ok();
    kill(&lab.cluster.controller, "stoker-controller");
    for revoked in ["old", "copy"] {
        lab.run_as(revoked, "nodes").exits(1).says("has been revoked");
    }
    lab.run_as("dan", "nodes").ok();
    lab.run("operator list").ok().says("dan    viewer  all    admin");
}

#[test]
fn a_confined_deployer_reaches_no_other_node_or_stack_by_any_route() {
    let lab = Lab::labelled(&["team=a", "team=b", ""]);
    lab.add_operator("ann", "--role deployer --select team=a");
    let write = |name: &str, select: &str| {
        let step = format!("{{nodes: g, run: 'echo $(hostname) says {name}; touch /{name}'}}");
        lab.file(
            "stack.yaml",
            format!("name: {name}\ngroups: {{g: {select}}}\nsteps: {{s: {step}}}\noutputs: {{o: of {name}}}"),
        );
    };
    let refused = |arguments: &str| {
        lab.run_as("ann", arguments).exits(1).says("you are confined to the nodes with team=a").never_says("says")
    };
    write("theirs", "{select: {team: b}, count: 1}");
    let run = lab.run("deploy . --json").ok().json()["run"].as_str().unwrap().to_owned();
    for command in ["status", "logs", "history", "outputs", "outputs --reveal", "rollback", "cancel", "destroy --yes"] {
        refused(&format!("{command} theirs"));
    }
    for command in ["status", "logs", "cancel"] {
        refused(&format!("{command} {run}"));
    }
    for command in
        ["node replace n2", "exec --select team=b -- touch /mine", "deploy . --name mine", "plan . --name mine"]
    {
        refused(command);
    }
    write("mine", "{select: {}}");
    refused("deploy .").says("add those labels to its `select`");
    lab.file(
        "heat.yaml",
        "heat_template_version: 2016-10-14\nresources: {s: {type: OS::Nova::Server, properties: {name: n2}}}",
    );
    refused("deploy heat.yaml --all");
    write("mine", "{select: {team: a}}");
    for command in ["deploy . --name theirs", "plan . --name theirs"] {
        refused(command);
    }

    lab.run_as("ann", "deploy .").ok();
    lab.run_as("ann", "exec --all -- hostname").ok().says("n1").never_says("n2");
    for listing in ["nodes", "status", "events", "events --audit"] {
        lab.run_as("ann", listing)
            .ok()
            .never_says("10.77.0.12")
            .never_says("n2 has")
            .never_says(&format!("deploy {run}"))
            .never_says("admin");
    }
    lab.shell("curl -s --cacert ann.toml --cert ann.toml https://10.77.0.2:7470/metrics").says("you are confined");

    // An admin has widened it, and narrowed it again: the wide revision stays out of reach.
    write("mine", "{select: {}}");
    lab.run("deploy .").ok();
    refused("destroy mine --yes");
    write("mine", "{select: {team: a}}");
    lab.run("deploy .").ok();
    refused("rollback mine 2");
    let narrowing = lab.run("status mine --json").says("n2").json()["run"].as_str().unwrap().to_owned();
    lab.run_as("ann", &format!("status {narrowing} --json")).ok().says("n1").never_says("n2");
    lab.run_as("ann", "logs mine").ok().says("n1 says mine").never_says("n2");
    assert_eq!(lab.run_as("ann", "history mine --json").json().as_array().unwrap().len(), 2);

    // A stack without groups is its deployer's, and stays so when its name has passed on.
    lab.file("keys.yaml", "heat_template_version: 2016-10-14\nparameters: {p: {type: string, hidden: true}}\noutputs: {o: {value: {get_param: p}}}");
    lab.run("deploy keys.yaml -p p=sesame").ok();
    refused("outputs keys --reveal");
    lab.run("destroy keys --yes").ok();
    lab.run_as("ann", "deploy keys.yaml -p p=hers").ok();
    refused("rollback keys 1");

    // A node that has gone to another team still has its step, which a run would remove.
    lab.enrol(3, "team=a");
    lab.await_that(3, "test -e /mine");
    lab.run("status mine --wait").ok();
    lab.stop_agent(3);
    lab.run("node label n3 team=b --yes").ok();
    refused("destroy mine --yes").says("mine is still on n3");
    assert!(!lab.holds(1, "test -e /theirs"));
}

#[test]
fn a_confined_deployer_cannot_use_another_stacks_file_by_its_digest() {
    let mut lab = Lab::unenrolled(1);
    confined_uploads(&lab);
    lab.sh(1, "stoker-agent leave; rm /srv/*");
    lab.cluster.share().unwrap();
    confined_uploads(&lab);
}

fn confined_uploads(lab: &Lab) {
    lab.enrol(1, "team=a");
    for name in ["ann", "amy"] {
        lab.add_operator(name, "--role deployer --select team=a");
    }
    let stack = |name: &str, team: &str| {
        let steps = "steps: {a: {nodes: g, files: {/srv/key: {source: key}, /srv/large: {source: large}}}}";
        format!("name: {name}\ngroups: {{g: {{select: {{team: {team}}}, count: 1}}}}\n{steps}")
    };
    lab.file("key", "the other team's key");
    lab.file("large", "");
    lab.file("theirs", "large enough to have a signature\n".repeat(10_000));
    lab.file("stack.yaml", stack("theirs", "b").replace("files: {", "files: {/srv/theirs: {source: theirs}, "));
    lab.run("deploy . --detach").ok();

    let blob = |name: &str| Blob {
        digest: lab.shell(&format!("sha256sum {name}")).ok().stdout[..64].into(),
        size: fs::metadata(lab.folder().join(name)).unwrap().len(),
    };
    let key = blob("key");
    let empty = blob("large");
    let config: toml::Table = toml::from_slice(&fs::read(lab.folder().join("ann.toml")).unwrap()).unwrap();
    let ann = Identity::from_pem(config["certificate"].as_str().unwrap(), config["key"].as_str().unwrap());
    on_network(lab, async || {
        let mut api = OperatorClient::new(connect(lab, Some(ann)).await);
        let digests = Digests { digests: vec![key.digest.clone(), "0".repeat(64)] };
        let offsets = api.missing_blobs(digests).await.unwrap().into_inner().offsets;
        assert_eq!(Vec::from_iter(offsets.into_values()), [0, 0], "a stored file must look like any other");

        let begin = |blob: &Blob| {
            let begin = Begin { blob: Some(blob.clone()), offset: 0 };
            tokio_stream::once(UploadPart { part: Some(Part::Begin(begin)) })
        };
        api.upload(begin(&empty)).await.unwrap();
        assert_eq!(api.upload(begin(&key)).await.unwrap_err().code(), Code::DataLoss);

        let copy = Part::Copy(Copy { digest: key.digest.clone(), start: 0, length: key.size });
        let parts = [Part::Begin(Begin { blob: Some(key.clone()), offset: 0 }), copy];
        let copied = api.upload(tokio_stream::iter(parts.map(|part| UploadPart { part: Some(part) }))).await;
        assert!(copied.unwrap_err().message().contains("lacks the earlier file"));
        let request = SignaturesRequest { stack: "theirs".into(), staying: Vec::new(), missing_bytes: u64::MAX };
        assert_eq!(api.signatures(request).await.unwrap().into_inner().message().await.unwrap(), None);

        let file = |blob: &Blob| Source { kind: Some(source::Kind::File(blob.clone())) };
        let bundle = Bundle {
            main: "stack.yaml".into(),
            texts: [("stack.yaml".into(), stack("mine", "a"))].into(),
            sources: [("key".into(), file(&key)), ("large".into(), file(&empty))].into(),
            ..Bundle::default()
        };
        let request = DeployRequest {
            run: "0123456789ab".into(),
            name: "mine".into(),
            bundle: Some(bundle),
            ..DeployRequest::default()
        };
        let refusal = api.deploy(request).await.unwrap_err();
        assert!(refusal.message().contains("have not all been uploaded"), "{refusal}");
    });

    // With the content she may use it. A file that is new to the controller reaches the node too.
    lab.shell("seq 1500000 >large").ok();
    lab.file("stack.yaml", stack("mine", "a"));
    lab.run_as("ann", "deploy .").ok().says("sending 2 files");
    assert_eq!(lab.sh(1, "seq 1500000 | cmp - /srv/large; cat /srv/key"), "the other team's key");
    lab.run_as("amy", "deploy .").ok().never_says("sending");
}
