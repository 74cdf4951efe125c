//! Connections that die, and clocks that jump.

use std::time::Instant;

use rcgen::{CertificateParams, KeyPair};
use stoker_proto::agent_client::AgentClient;
use stoker_proto::enrolment_client::EnrolmentClient;
use stoker_proto::{EnrolRequest, FromAgent, Hello, from_agent, to_agent};
use tokio::task::JoinSet;
use tokio_stream::StreamExt;
use tonic::transport::Identity;

use crate::harness::{GATED, Lab};
use crate::trust::{connect, facts, on_network, read_token};

#[test]
fn both_ends_notice_a_dead_connection_and_the_run_goes_on_when_there_is_another() {
    let lab = Lab::new(1);
    lab.stack(&format!("steps: {{{GATED}}}"));
    let deploy = lab.start("deploy .");
    lab.await_that(1, "test -e /runs");
    lab.node(1).set_silenced(true).unwrap();
    let silenced = Instant::now();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            lab.await_agent(1, "not connected");
            println!("the agent had noticed after {:.1?}", silenced.elapsed());
        });
        lab.cluster.await_state(lab.node(1), "offline").unwrap();
        println!("the controller had noticed after {:.1?}", silenced.elapsed());
    });
    lab.sh(1, "touch /go");
    lab.node(1).set_silenced(false).unwrap();
    deploy.wait().ok();
    assert_eq!(lab.sh(1, "cat /runs"), "ran\n");
}

#[test]
fn a_followed_log_goes_on_where_it_was_though_a_rollback_has_followed_its_run() {
    let lab = Lab::new(1);
    lab.deploy("steps: {work: {nodes: all, run: echo the old one}}").ok();
    lab.stack(&format!("steps: {{{}}}", GATED.replace("echo through", "echo through; false")));
    lab.run("deploy . --detach").ok();
    let following = lab.start("logs app --step work --node n1 -f");
    following.await_text("waiting\n");
    let signal = |signal| {
        nix::sys::signal::kill(nix::unistd::Pid::from_raw(following.child.id().try_into().unwrap()), signal).unwrap()
    };
    signal(nix::sys::signal::SIGSTOP);
    lab.on_controller("systemctl restart stoker-controller");
    lab.sh(1, "touch /go");
    lab.run("status app --wait").exits(1).says("the rollback of app to revision 1 succeeded");
    signal(nix::sys::signal::SIGCONT);
    assert_eq!(following.wait().ok().stdout, "waiting\nthrough\nstoker: the script exited with status 1\n");
}

#[test]
fn a_clock_that_jumps_fires_no_timeout_even_over_a_restart() {
    let lab = Lab::new(1);
    let library = lab.on_controller("echo +0 >/etc/faketimerc; ls /usr/lib/*/faketime/libfaketimeMT.so.1");
    lab.cluster
        .reconfigure(&format!("Environment=LD_PRELOAD={} FAKETIME_NO_CACHE=1 DONT_FAKE_MONOTONIC=1", library.trim()))
        .unwrap();
    lab.stack(&format!("steps: {{{GATED}}}"));
    let deploy = lab.start("deploy . --timeout 20m --json");
    lab.await_that(1, "test -e /runs");
    lab.stop_agent(1);

    // Each jump is past the run's timeout and the time that a node may be offline.
    let jump = |offset: &str| {
        lab.on_controller(&format!("echo {offset} >/etc/faketimerc.new; mv /etc/faketimerc.new /etc/faketimerc"))
    };
    // A run that waits for the node ends only by its own timeout, and by then every timer has been looked at.
    let timers_have_fired = || {
        let other = lab.run("deploy . --name other --timeout 1s --json").exits(1).json();
        other["ended_at"].as_str().unwrap().to_owned()
    };
    let before = timers_have_fired();
    jump("+30d");
    assert_ne!(timers_have_fired()[..10], before[..10]);
    jump("+50m");
    lab.on_controller("systemctl restart stoker-controller");
    timers_have_fired();
    lab.sh(1, "touch /go; systemctl start stoker-agent");
    assert_eq!(deploy.wait().ok().json()["state"], "succeeded");
}

#[test]
fn the_command_line_is_served_while_a_fleet_dials_and_each_node_is_told_to_spread_out() {
    const FLEET: u64 = 200;
    let lab = Lab::unenrolled(0);
    let token = read_token(&lab.cluster.token(&[]).unwrap());
    on_network(&lab, async || {
        let mut enrolment = EnrolmentClient::new(connect(&lab, None).await);
        let mut fleet = JoinSet::new();
        let mut agents = Vec::new();
        for number in 0..FLEET {
            let key = KeyPair::generate().unwrap();
            let signing_request = CertificateParams::default().serialize_request(&key).unwrap().der().to_vec();
            let request = EnrolRequest {
                secret: token.secret.clone(),
                name: format!("m{number}"),
                signing_request,
                facts: facts(),
            };
            let certificate = enrolment.enrol(request).await.unwrap().into_inner().certificate;
            agents.push(AgentClient::new(
                connect(&lab, Some(Identity::from_pem(certificate, key.serialize_pem()))).await,
            ));
        }
        let listing: Vec<_> = (0..5).map(|_| lab.start("nodes --json")).collect();
        for mut agent in agents {
            let hello =
                FromAgent { message: Some(from_agent::Message::Hello(Hello { facts: facts(), ..Hello::default() })) };
            fleet.spawn(async move {
                let mut stream =
                    agent.attach(tokio_stream::once(hello).chain(tokio_stream::pending())).await.unwrap().into_inner();
                (stream.message().await.unwrap().unwrap().message, stream)
            });
        }
        let streams = fleet.join_all().await;
        assert!(streams.iter().all(
            |(first, _)| matches!(first, Some(to_agent::Message::Welcome(welcome)) if welcome.spread_ms == FLEET)
        ));
        listing
            .into_iter()
            .for_each(|listed| assert_eq!(listed.wait().ok().json().as_array().unwrap().len() as u64, FLEET));
        assert_eq!(lab.run("nodes").ok().stdout.matches("online").count() as u64, FLEET);
    });
}
