//! Who may do what. The tests that speak gRPC themselves do so with real nodes' keys, from the lab's network.

use std::fs;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use prost::Message;
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, KeyPair};
use stoker_proto::agent_client::AgentClient;
use stoker_proto::enrolment_client::EnrolmentClient;
use stoker_proto::operator_client::OperatorClient;
use stoker_proto::*;
use tonic::Code;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};

use crate::harness::Lab;

/// Runs `calls` on a thread that is on the lab's network.
pub fn on_network<T: Send>(lab: &Lab, calls: impl AsyncFnOnce() -> T + Send) -> T {
    let enter = || {
        lab.cluster.site.enter().unwrap();
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(calls())
    };
    std::thread::scope(|scope| scope.spawn(enter).join().unwrap())
}

pub async fn connect(lab: &Lab, identity: Option<Identity>) -> Channel {
    let admin: toml::Table = fs::read_to_string(lab.cluster.admin_file()).unwrap().parse().unwrap();
    let tls = ClientTlsConfig::new()
        .domain_name(SERVER_NAME)
        .ca_certificate(Certificate::from_pem(admin["authority"].as_str().unwrap()));
    let tls = identity.into_iter().fold(tls, ClientTlsConfig::identity);
    Endpoint::from_shared(format!("https://{}:7470", lab.cluster.controller.address))
        .unwrap()
        .tls_config(tls)
        .unwrap()
        .connect_lazy()
}

pub fn admin(lab: &Lab) -> Identity {
    let admin: toml::Table = fs::read_to_string(lab.cluster.admin_file()).unwrap().parse().unwrap();
    Identity::from_pem(admin["certificate"].as_str().unwrap(), admin["key"].as_str().unwrap())
}

fn enrolled_as(lab: &Lab, node: usize, field: &str) -> String {
    let identity: serde_json::Value =
        serde_json::from_str(&lab.sh(node, "cat /var/lib/stoker-agent/identity.json")).unwrap();
    identity[field].as_str().unwrap().into()
}

pub fn identity_of(lab: &Lab, node: usize) -> Identity {
    Identity::from_pem(enrolled_as(lab, node, "certificate"), lab.sh(node, "cat /var/lib/stoker-agent/key.pem"))
}

pub fn read_token(text: &str) -> JoinToken {
    JoinToken::decode(BASE64_URL_SAFE_NO_PAD.decode(text.strip_prefix(TOKEN_PREFIX).unwrap()).unwrap().as_slice())
        .unwrap()
}

pub fn write_token(token: &JoinToken) -> String {
    format!("{TOKEN_PREFIX}{}", BASE64_URL_SAFE_NO_PAD.encode(token.encode_to_vec()))
}

pub fn facts() -> Option<Facts> {
    Some(Facts { address: "10.77.0.99".into(), ..Facts::default() })
}

fn join(lab: &Lab, node: usize, arguments: &[&str]) -> crate::harness::Ended {
    lab.spawn(lab.node(node).command(&[&["stoker-agent", "join"], arguments].concat()).unwrap()).wait()
}

/// What a certificate for an operator would say.
fn as_admin() -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "admin");
    params.distinguished_name.push(DnType::OrganizationalUnitName, "operator");
    params
}

#[test]
fn only_a_valid_token_enrols() {
    let lab = Lab::unenrolled(2);
    let create = |options: &str| lab.run(&format!("token create {options}")).ok().stdout.trim().to_owned();
    let once = create("--uses 1");
    let revoked = create("--ttl 1h");
    let expired = create("--ttl 1ms");
    lab.run(&format!("token revoke {}", lab.run("token list --json").json()[2]["id"].as_str().unwrap())).ok();

    join(&lab, 1, &[&write_token(&JoinToken { secret: vec![0; 24], ..read_token(&once) })])
        .exits(1)
        .says("the token is not known");
    join(&lab, 1, &[&once[..40]]).exits(1).says("not a whole join token");
    join(&lab, 1, &[&revoked]).exits(1).says("has been revoked");
    join(&lab, 1, &[&expired]).exits(1).says("has expired");
    assert_eq!(lab.run("nodes --json").json(), serde_json::json!([]));

    join(&lab, 1, &[&once]).ok();
    join(&lab, 1, &[&once]).ok();
    join(&lab, 2, &[&once]).exits(1).says("is used up");
    join(&lab, 2, &[&create("--uses 5"), "--name", "n1"]).exits(1).says("the name n1 is taken");
    assert_eq!(lab.sh(1, "stat -c %a /var/lib/stoker-agent /var/lib/stoker-agent/key.pem; ss -Hltun"), "700\n600\n");
    assert_eq!(lab.cluster.controller.sh("find /var/lib/stoker-controller -perm /077").unwrap(), "");
}

#[test]
fn a_wrong_pin_stops_the_agent_before_it_sends_the_secret() {
    let lab = Lab::unenrolled(1);
    let token = read_token(&lab.cluster.token(&[]).unwrap());
    join(&lab, 1, &[&write_token(&JoinToken { pin: vec![0; 32], ..token })])
        .exits(1)
        .says("does not match the token's pin");
    // The secret was a good one: had it arrived, the node would be enrolled.
    assert_eq!(lab.run("token list --json").json()[0]["used"], 0);
}

#[test]
fn nothing_is_served_without_this_controllers_certificate() {
    let lab = Lab::unenrolled(0);
    let key = KeyPair::generate().unwrap();
    let self_made = Identity::from_pem(as_admin().self_signed(&key).unwrap().pem(), key.serialize_pem());
    on_network(&lab, async || {
        let unauthenticated = connect(&lab, None).await;
        assert_eq!(
            OperatorClient::new(unauthenticated.clone()).list_nodes(Nothing {}).await.unwrap_err().code(),
            Code::Unauthenticated
        );
        assert_eq!(
            AgentClient::new(unauthenticated.clone()).attach(tokio_stream::empty()).await.unwrap_err().code(),
            Code::Unauthenticated
        );
        assert_eq!(
            AgentClient::new(unauthenticated).fetch(FetchRequest::default()).await.unwrap_err().code(),
            Code::Unauthenticated
        );
        assert!(OperatorClient::new(connect(&lab, Some(self_made)).await).list_nodes(Nothing {}).await.is_err());
    });
    let curl = |options: &str| {
        lab.cluster
            .controller
            .sh(&format!("curl -sk {options}://127.0.0.1:7470/ >/dev/null && echo answered || true"))
            .unwrap()
    };
    assert_eq!(
        [curl("--tlsv1.3 https"), curl("--tls-max 1.2 https"), curl("--http2-prior-knowledge http")],
        ["answered\n", "", ""]
    );
}

#[test]
fn a_signing_request_cannot_ask_for_more_than_a_nodes_certificate() {
    let lab = Lab::unenrolled(0);
    let token = read_token(&lab.cluster.token(&[]).unwrap());
    let key = KeyPair::generate().unwrap();
    let mut wish = as_admin();
    wish.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    on_network(&lab, async || {
        let signing_request = wish.serialize_request(&key).unwrap().der().to_vec();
        let request = EnrolRequest { secret: token.secret, name: "admin".into(), signing_request, facts: facts() };
        let granted = EnrolmentClient::new(connect(&lab, None).await).enrol(request).await.unwrap().into_inner();
        let node = connect(&lab, Some(Identity::from_pem(&granted.certificate, key.serialize_pem()))).await;
        assert_eq!(OperatorClient::new(node).list_nodes(Nothing {}).await.unwrap_err().code(), Code::PermissionDenied);

        let issuer = rcgen::Issuer::from_ca_cert_pem(&granted.certificate, &key).unwrap();
        let second_key = KeyPair::generate().unwrap();
        let chain = as_admin().signed_by(&second_key, &issuer).unwrap().pem() + &granted.certificate;
        let minted = connect(&lab, Some(Identity::from_pem(chain, second_key.serialize_pem()))).await;
        assert!(OperatorClient::new(minted).list_nodes(Nothing {}).await.is_err());
    });
}

#[test]
fn a_node_cannot_operate_report_for_another_or_fetch_its_files() {
    let lab = Lab::new(2);
    lab.file("n1.key", "for n1 alone");
    lab.stack("steps: {a: {nodes: all, when: node.name == 'n1', files: {/key: {source: n1.key}}, run: 'until [ -e /go ]; do sleep 0.05; done; exit 5'}}");
    let run = lab.run("deploy . --detach --json").json()["run"].as_str().unwrap().to_owned();
    lab.await_that(1, "test -e /key");
    lab.stop_agent(2);
    let facts = facts().map(|facts| Facts { machine: enrolled_as(&lab, 2, "machine"), ..facts });
    let fetch = FetchRequest { digest: lab.sh(1, "sha256sum </key")[..64].into(), offset: 0, ..Default::default() };

    on_network(&lab, async || {
        let owner = connect(&lab, Some(identity_of(&lab, 1))).await;
        let other = connect(&lab, Some(identity_of(&lab, 2))).await;
        assert_eq!(
            AgentClient::new(owner)
                .fetch(fetch.clone())
                .await
                .unwrap()
                .into_inner()
                .message()
                .await
                .unwrap()
                .unwrap()
                .data,
            "for n1 alone"
        );
        assert_eq!(AgentClient::new(other.clone()).fetch(fetch).await.unwrap_err().code(), Code::PermissionDenied);
        let mut operator = OperatorClient::new(other.clone());
        assert_eq!(
            operator.create_token(CreateTokenRequest::default()).await.unwrap_err().code(),
            Code::PermissionDenied
        );
        assert_eq!(operator.exec(ExecRequest::default()).await.unwrap_err().code(), Code::PermissionDenied);

        let attempt = Some(Attempt { run, step: 0, number: 1 });
        let forged = [
            from_agent::Message::Hello(Hello { facts, ..Hello::default() }),
            from_agent::Message::Log(Log { attempt: attempt.clone(), offset: 0, data: vec![b'!'; 1000] }),
            from_agent::Message::Finished(Finished {
                attempt,
                report: Some(Report { outcome: Outcome::Changed.into(), ..Report::default() }),
            }),
        ];
        let forged = tokio_stream::iter(forged.map(|message| FromAgent { message: Some(message) }));
        let mut replies = AgentClient::new(other).attach(forged).await.unwrap().into_inner();
        while !matches!(replies.message().await.unwrap().unwrap().message, Some(to_agent::Message::Acknowledge(_))) {}
    });
    lab.sh(1, "touch /go");
    lab.run("status app --wait").exits(1).says("a failed on n1: the script exited with status 5");
    assert!(!lab.run("logs app").stdout.contains('!'));
}

#[test]
fn a_deploy_that_is_sent_again_is_the_same_run() {
    let lab = Lab::new(1);
    let admin = admin(&lab);
    let stack = "name: app\ngroups: {all: {select: {}}}\nsteps: {a: {nodes: all, run: 'echo ran >>/ran; false'}}";
    let bundle =
        Bundle { main: "stack.yaml".into(), texts: [("stack.yaml".into(), stack.into())].into(), ..Bundle::default() };
    let request = DeployRequest {
        run: "0123456789ab".into(),
        name: "app".into(),
        bundle: Some(bundle),
        ..DeployRequest::default()
    };
    let send_twice = || {
        on_network(&lab, async || {
            let mut operator = OperatorClient::new(connect(&lab, Some(admin.clone())).await);
            let mut other = operator.clone();
            tokio::try_join!(operator.deploy(request.clone()), other.deploy(request.clone())).unwrap();
        });
    };
    send_twice();
    lab.run("status app --wait").exits(1);
    lab.cluster.controller.sh("systemctl restart stoker-controller").unwrap();
    send_twice();
    assert_eq!(
        (lab.run("history app --json").json().as_array().unwrap().len(), lab.sh(1, "cat /ran")),
        (1, "ran\n".into())
    );
}
