//! Steps that print too much, files that are large, and callers that never stop.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;

use lab::machine::Machine;
use stoker_proto::EnrolRequest;
use stoker_proto::enrolment_client::EnrolmentClient;
use tonic::Code;

use crate::controllers::only_at;
use crate::harness::{Lab, kill, until};
use crate::trust::{connect, on_network};

const GIB: u64 = 1 << 30;

/// What no process may grow to, in MiB. It is far above what they use, and far below what they pass on.
const FLAT: u64 = 256;

fn mebibytes(status_line: &str) -> u64 {
    status_line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() >> 10
}

fn assert_flat(lab: &Lab) {
    for (machine, unit) in [(lab.node(1), "stoker-agent"), (&lab.cluster.controller, "stoker-controller")] {
        let peak = mebibytes(
            &machine
                .sh(&format!("grep VmHWM /proc/$(systemctl show --value --property MainPID {unit})/status"))
                .unwrap(),
        );
        println!("{unit} peaked at {peak} MiB");
        assert!(peak < FLAT);
    }
    let peak = mebibytes(&lab.sh(1, "cat /apply-peak"));
    println!("apply peaked at {peak} MiB");
    assert!(peak < FLAT);
}

const NOTE_PEAK: &str = "grep VmHWM /proc/$PPID/status >/apply-peak";

#[test]
fn a_step_that_prints_a_gigabyte_keeps_its_status_and_the_ends_of_its_log() {
    let lab = Lab::new(1);
    let flood = format!("echo first; yes {} | head -c {GIB}; echo; echo last; {NOTE_PEAK}; exit 4", "x".repeat(99));
    lab.deploy(&format!("steps: {{a: {{nodes: all, run: '{flood}'}}}}"))
        .exits(1)
        .says("exited with status 4")
        .says("| last");
    let log = lab.run("logs app --step a --node n1").ok().stdout;
    let telling: Vec<_> = log.lines().filter(|line| !line.starts_with('x')).collect();
    assert!(
        matches!(telling[..], ["first", _, cut, "last", _] if cut.ends_with(" bytes of output were cut here")),
        "{telling:?}"
    );
    assert!((7 << 20..9 << 20).contains(&log.len()));
    assert_flat(&lab);
}

#[test]
fn an_endless_line_and_bytes_that_are_no_text_keep_the_status_and_cannot_act_on_a_terminal() {
    let lab = Lab::new(1);
    let line = "printf '<'; head -c 10000000 /dev/zero | tr '\\0' x; echo '>'";
    let hostile = r"printf 'caf\351 \033]0;title\007 \033[2J \302\2332J \177 \rover\n' | tee /hostile";
    lab.file(
        "run.sh",
        format!("{line}\n{hostile}\niconv -c -t utf-8 /hostile >\"$STOKER_OUTPUTS/x\" || true\nexit $STATUS"),
    );
    let stack = |status| {
        format!(
            "steps: {{a: {{nodes: all, script: run.sh, outputs: [x], env: {{STATUS: {status}}}}}}}\noutputs: {{x: '{{{{ steps.a.outputs.x[0] }}}}'}}"
        )
    };
    let mut shown = vec![lab.deploy(&stack(5)).exits(1).says("exited with status 5").says("caf\u{fffd}")];
    shown.push(lab.run("status app --json").ok().says("over"));
    shown.push(lab.deploy(&stack(0)).ok().says("over"));
    for command in [
        "logs app",
        "logs app --json",
        "outputs app --json",
        "exec --all -- cat /hostile",
        "exec --all --json -- cat /hostile",
    ] {
        shown.push(lab.run(command).ok().says("over"));
    }
    for printed in shown.iter().flat_map(|ended| [&ended.stdout, &ended.stderr]) {
        assert_eq!(printed.chars().find(|character| character.is_control() && *character != '\n'), None);
    }
    let log = lab.run("logs app --step a --node n1").ok().stdout.replace(['x', '\n'], "");
    assert!(
        log.starts_with("<stoker: the output is too long") && log.contains(" bytes of output were cut here>caf"),
        "{log}"
    );

    let outputs = "steps: {a: {nodes: all, outputs: [x], run: 'head -c 2M /dev/zero >\"$STOKER_OUTPUTS/x\"'}}";
    lab.deploy(outputs).exits(1).says("outputs may hold 1024 KiB together");
}

pub fn received(machine: &Machine) -> u64 {
    machine.sh("grep eth0 /proc/net/dev").unwrap().split_whitespace().nth(1).unwrap().parse().unwrap()
}

#[test]
fn a_gigabyte_file_resumes_on_both_of_its_ways_and_is_sent_once() {
    let lab = Lab::new(1);
    let mut large = File::create(lab.folder().join("large")).unwrap();
    let mut block = vec![0; 1 << 20];
    fastrand::Rng::with_seed(1).fill(&mut block);
    for number in 0..GIB >> 20 {
        block[..8].copy_from_slice(&number.to_le_bytes());
        large.write_all(&block).unwrap();
    }
    let stack = |more: &str| {
        lab.stack(&format!(
            "steps: {{a: {{nodes: all, files: {{/large: {{source: large}}}}, run: '{NOTE_PEAK}{more}'}}}}"
        ))
    };
    stack("");
    let deploy = lab.start("deploy .");
    let controller = &lab.cluster.controller;
    let node = lab.node(1);
    until("a third of the upload", || received(controller) > GIB / 3);
    kill(controller, "stoker-controller");
    deploy.await_text("sending the rest of 1 file").await_text("the node is fetching");
    let client = mebibytes(
        fs::read_to_string(format!("/proc/{}/status", deploy.child.id()))
            .unwrap()
            .lines()
            .find(|line| line.starts_with("VmHWM"))
            .unwrap(),
    );
    println!("the client peaked at {client} MiB");
    assert!(client < FLAT);
    until("a third of the download", || received(node) > GIB / 3);
    kill(node, "stoker-agent");
    deploy.wait().ok();
    lab::command::output(std::process::Command::new("cmp").arg(lab.folder().join("large")).arg(node.on_disk("/large")))
        .unwrap();
    assert_flat(&lab);

    stack("; true");
    lab.run("deploy .").ok().never_says("sending");
    assert!([controller, node].map(received).iter().all(|bytes| *bytes < GIB + GIB / 5));
}

#[test]
fn a_part_of_a_file_that_is_wrong_is_found_out_by_its_hash_and_fetched_anew() {
    let lab = Lab::new(1);
    lab.file("data", "the whole truth");
    lab.sh(1, "printf 'a half' >/var/lib/stoker-agent/blobs/$(printf 'the whole truth' | sha256sum | cut -c-64).part");
    lab.deploy("steps: {a: {nodes: all, files: {/data: {source: data}}}}").ok();
    assert_eq!(lab.sh(1, "cat /data"), "the whole truth");
}

#[test]
fn connections_that_never_finish_their_handshake_are_bounded_and_keep_nobody_else_out() {
    let lab = Lab::new(1);
    let silent: Vec<_> =
        on_network(&lab, async || (0..600).map(|_| TcpStream::connect("10.77.0.2:7470").unwrap()).collect());
    until("the controller to turn them away", || {
        lab.on_controller("journalctl -u stoker-controller").contains("turning 10.77.0.1 away: 256 of")
    });
    lab.sh(1, "systemctl restart stoker-agent");
    lab.on_controller("controller exec --all -- true");
    for mut connection in silent {
        assert_eq!(connection.read(&mut [0]).unwrap(), 0);
    }
    lab.run("nodes").ok();
}

#[test]
fn one_address_cannot_enrol_without_end_and_keeps_no_other_out() {
    let lab = Lab::unenrolled(1);
    let refused_after = on_network(&lab, async || {
        let enrolment = EnrolmentClient::new(connect(&lab, None).await);
        for round in 0..200 {
            let mut calls = tokio::task::JoinSet::new();
            for mut enrolment in std::iter::repeat_n(enrolment.clone(), 100) {
                calls.spawn(async move { enrolment.enrol(EnrolRequest::default()).await.unwrap_err() });
            }
            if let Some(refusal) = calls.join_all().await.iter().find(|status| status.code() == Code::ResourceExhausted)
            {
                assert!(refusal.message().contains("100 times a second"));
                return Some(round * 100);
            }
        }
        None
    });
    assert!(refused_after.is_some_and(|calls| calls >= 1000), "{refused_after:?}");
    lab.cluster.enrol(&lab.cluster.nodes, &[]).unwrap();
}

#[test]
fn the_server_deletes_old_logs_by_itself() {
    let lab = Lab::new(1);
    let deploy = |version| lab.deploy(&format!("steps: {{a: {{nodes: all, run: 'echo version {version}'}}}}")).ok();
    (1..=21).for_each(|version| drop(deploy(version)));
    let history = lab.run("history app --json").json();
    let log = |run: usize| lab.run(&format!("logs {}", history[run]["run"].as_str().unwrap())).ok().stdout;
    // It looks when it starts, and then every minute.
    lab.on_controller("systemctl restart stoker-controller");
    until("the oldest log to go", || log(0).is_empty());
    assert_eq!(log(1), "n1 a | version 2\n");
    deploy(22);
    lab.run("rollback app 1").exits(2).says("revision 1 of app is no longer kept");
}

#[test]
fn twenty_thousand_tiny_files_are_uploaded_in_one_go_also_through_a_relay() {
    let mut lab = Lab::unenrolled(0);
    // The run waits for its node, so only the upload takes time.
    let deploy = |lab: &Lab, name: &str, files: usize| {
        for number in 0..files {
            lab.file(&format!("{name}/{number}"), format!("{name}{number}"));
        }
        let steps = format!("steps: {{a: {{nodes: all, files: {{/srv/tree: {{source: {name}}}}}}}}}");
        lab.file("stack.yaml", format!("name: {name}\ngroups: {{all: {{select: {{}}, count: 1}}}}\n{steps}"));
        let started = std::time::Instant::now();
        let said = lab.run_as(name, "deploy . --detach").ok().stderr;
        println!("{files} files took {:?}", started.elapsed());
        assert_eq!(said.matches("sending ").count(), 1, "{said}");
    };
    only_at(&lab, "direct", &lab.cluster.controller);
    deploy(&lab, "direct", 20_000);

    lab.cluster.share().unwrap();
    only_at(&lab, "relayed", &lab.cluster.others[0]);
    deploy(&lab, "relayed", 8_000);
}
