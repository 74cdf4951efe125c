//! QEMU is killed, so a machine loses all that it has not synced.
//!
//! The scripts tell a witness outside the machine when they begin. A note on their own disk would need a sync, which
//! would also do the work of one that Stoker lacks.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use lab::machine::Machine;
use parking_lot::Mutex;

use super::{cloud_machine, install, with_virtual_node};
use crate::harness::{Lab, until};
use crate::packaged;

/// For each of the two tests.
const CUTS: usize = 50;

const STEPS: [&str; 2] = ["first", "second"];
const LINES: usize = 20_000;

/// Each step replaces a file, edits another, and runs a script. The witness closes the connection once it has the note.
const STACK: &str = r#"
params: {version: {}}
steps:
  first:
    nodes: all
    env: {NOTE: "{{ node.name }} first {{ params.version }}"}
    files:
      /srv/first: &replaced {content: "{{ (params.version ~ '\n') * 20000 }}"}
      /srv/first.conf: &edited {marker: test, block: "{{ params.version }}"}
    run: &tell bash -c 'exec 3<>/dev/tcp/10.77.0.1/9000; echo "$NOTE" >&3; cat <&3; sleep 0.1'
  second:
    nodes: all
    env: {NOTE: "{{ node.name }} second {{ params.version }}"}
    files: {/srv/second: *replaced, /srv/second.conf: *edited}
    run: *tell
"#;

/// Counts how often each script has begun.
struct Witness(Arc<Mutex<BTreeMap<String, usize>>>);

impl Witness {
    fn listen(lab: &Lab) -> Self {
        let notes = Arc::new(Mutex::new(BTreeMap::new()));
        let witness = Self(notes.clone());
        let site = lab.cluster.site.clone();
        let (listening, is_listening) = mpsc::channel();
        thread::spawn(move || {
            site.enter().unwrap();
            let listener = TcpListener::bind("10.77.0.1:9000").unwrap();
            listening.send(()).unwrap();
            for connection in listener.incoming().flatten() {
                let notes = notes.clone();
                // A connection that a cut has left open must not hold up the next.
                thread::spawn(move || {
                    if let Some(Ok(note)) = BufReader::new(&connection).lines().next() {
                        *notes.lock().entry(note).or_default() += 1;
                    }
                });
            }
        });
        is_listening.recv().unwrap();
        witness
    }

    fn count(&self, node: &str, step: &str, version: usize) -> usize {
        self.0.lock().get(&format!("{node} {step} {version}")).copied().unwrap_or(0)
    }
}

fn deploy(version: usize) -> String {
    format!("deploy . -p version={version} --no-rollback")
}

/// The moment of each cut, spread evenly over a deployment and a little past its end.
fn moment(cut: usize, deployment: Duration) -> Duration {
    deployment.mul_f64(1.1 * (cut + 1) as f64 / CUTS as f64)
}

fn time(work: impl FnOnce()) -> Duration {
    let started = Instant::now();
    work();
    started.elapsed()
}

/// The versions in a step's two files. It fails unless each is whole.
#[track_caller]
fn versions_on_disk(lab: &Lab, step: &str) -> [usize; 2] {
    let printed = lab.sh(1, &format!("uniq -c /srv/{step}; grep -v '^#' /srv/{step}.conf"));
    match printed.split_whitespace().collect::<Vec<_>>()[..] {
        [count, replaced, "kept", edited] if count == LINES.to_string() => {
            [replaced, edited].map(|it| it.parse().unwrap())
        }
        _ => panic!("a file of {step} is torn: {printed}"),
    }
}

#[test]
fn a_node_that_loses_power_in_mid_step_runs_no_script_twice_and_keeps_its_results_and_whole_files() {
    let lab = with_virtual_node(cloud_machine());
    let node = lab.node(1);
    let witness = Witness::listen(&lab);
    lab.sh(1, "echo kept | tee /srv/first.conf /srv/second.conf; sync");
    lab.stack(STACK);
    lab.run(&deploy(0)).ok();
    let deployment = time(|| drop(lab.run(&deploy(1)).ok()));
    let mut outcomes = BTreeMap::<_, usize>::new();

    for cut in 0..CUTS {
        let version = cut + 2;
        // By default, ext4 syncs a file that is renamed over another. Other file systems do no such favour.
        lab.sh(1, "mount -o remount,noauto_da_alloc /");
        let deploying = lab.start(&deploy(version));
        // Two cuts in three come as a script runs or soon afterwards, when the node has the most to lose.
        if let Some(step) = STEPS.get(cut % 3) {
            until("the script to begin", || witness.count("n1", step, version) > 0);
            thread::sleep(moment(cut, deployment) / 8);
        } else {
            thread::sleep(moment(cut, deployment));
        }
        node.cut_power().unwrap();
        packaged::boot(node);
        deploying.wait();

        let states = lab.states();
        let begun = || STEPS.map(|step| witness.count("n1", step, version));
        let before = begun();
        for ((step, state), begun) in STEPS.iter().zip(&states).zip(before) {
            let on_disk = versions_on_disk(&lab, step);
            assert!(begun <= 1, "cut {cut}: the script of {step} ran twice");
            match state.as_str() {
                "changed" => assert_eq!((begun, on_disk), (1, [version; 2]), "cut {cut}: {step} is not as reported"),
                "interrupted" => assert!(on_disk.iter().all(|found| [version - 1, version].contains(found))),
                "cancelled" => assert_eq!((begun, on_disk), (0, [version - 1; 2]), "cut {cut}: {step} has run"),
                _ => panic!("cut {cut}: {}", lab.run("status app").stdout),
            }
        }

        // The node must remember what it has reported as done, and do the rest.
        lab.run(&deploy(version)).ok();
        for ((state, before), after) in states.iter().zip(before).zip(begun()) {
            assert!(after > 0 && (state != "changed" || after == before), "cut {cut}: {states:?}, {:?}", begun());
        }
        STEPS.iter().for_each(|step| assert_eq!(versions_on_disk(&lab, step), [version; 2]));
        *outcomes.entry(states.join(" and ")).or_default() += 1;
    }
    println!("{CUTS} power cuts of a node left the two steps so: {outcomes:?}");
    assert!(outcomes.keys().any(|states| states.contains("interrupted")), "no cut came in mid-step");
}

/// Installs the controller on a virtual machine, with the operator `virtual`, and enrols the lab's containers there.
fn add_virtual_controller(lab: &mut Lab) -> Machine {
    let nodes = lab.cluster.nodes.clone();
    let controller = lab.cluster.add_virtual(cloud_machine()).unwrap();
    packaged::boot(&controller);
    install(&controller, "stoker-controller");
    let admin = controller.sh("systemctl start stoker-controller; cat /var/lib/stoker-controller/admin.toml").unwrap();
    lab.file("virtual.toml", admin.replace("localhost", &controller.address).replace("127.0.0.1", &controller.address));
    let token = lab.run_as("virtual", "token create").ok().stdout;
    nodes.iter().for_each(|node| drop(node.sh(&format!("stoker-agent join {token}")).unwrap()));
    controller
}

#[test]
fn a_controller_that_loses_power_in_mid_commit_keeps_all_that_it_has_acknowledged() {
    let mut lab = Lab::unenrolled(2);
    let controller = add_virtual_controller(&mut lab);
    let witness = Witness::listen(&lab);
    let run = |arguments: &str| lab.run_as("virtual", arguments);
    until("both nodes", || run("nodes").stdout.matches("online").count() == 2);
    lab.stack(STACK);
    run(&deploy(0)).ok();
    let deployment = time(|| drop(run(&deploy(1)).ok()));
    let mut tokens = 0;
    let mut carried_on = 0;

    for cut in 0..CUTS {
        let version = cut + 2;
        let is_cut = AtomicBool::new(false);
        let deploying = lab.start(&format!("--config virtual.toml {}", deploy(version)));
        let mut was_running = false;
        // Each new token is one more commit.
        tokens += thread::scope(|scope| {
            let creating = scope.spawn(|| {
                let tries = (0..).take_while(|_| !is_cut.load(Ordering::Relaxed));
                tries.filter(|_| run("token create").status == Some(0)).count()
            });
            thread::sleep(moment(cut, deployment));
            controller.cut_power().unwrap();
            is_cut.store(true, Ordering::Relaxed);
            was_running = deploying.printed().contains("(run ") && !deploying.printed().contains("succeeded");
            packaged::boot(&controller);
            creating.join().unwrap()
        });

        let followed = deploying.wait();
        if was_running {
            followed.ok();
            carried_on += 1;
        }
        run("status app --wait").ok();
        run(&deploy(version)).ok();
        for (node, step) in ["n1", "n2"].into_iter().flat_map(|node| STEPS.map(|step| (node, step))) {
            assert_eq!(witness.count(node, step, version), 1, "cut {cut}: the script of {step} on {node}");
        }
        let kept = run("token list --json").json().as_array().unwrap().len();
        assert!(kept > tokens, "cut {cut}: {tokens} further tokens were acknowledged, and it has {kept} in all");
        tokens = kept - 1;
    }
    println!("{CUTS} power cuts of the controller: {carried_on} runs carried on, and all {tokens} tokens were kept");
    assert!(carried_on > 0, "no cut came during a run");
}
