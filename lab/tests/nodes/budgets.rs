//! A reboot or a shared unit's restart keeps to the batch of every step that it takes down.

use crate::harness::Lab;

/// Each line is a write: how many servers were part of a quorum, and whether one of them took the write.
const WRITER: &str = r#"
import os, socket, struct, time
HOSTS = ['10.77.0.11', '10.77.0.12', '10.77.0.13']
def text(value): return struct.pack('>i', len(value)) + value
def call(stream, request):
    stream.write(text(request)); stream.flush()
    return stream.read(struct.unpack('>i', stream.read(4))[0])
def write(host):
    try:
        with socket.create_connection((host, 2181), 2) as connection:
            stream = connection.makefile('rwb')
            call(stream, struct.pack('>iqiq', 0, 0, 4000, 0) + text(bytes(16)))
            set_data = struct.pack('>ii', 1, 5) + text(b'/') + text(b'x') + struct.pack('>i', -1)
            return struct.unpack('>iqi', call(stream, set_data)[:16])[2] == 0
    except (OSError, struct.error):
        return False
def listens(host):
    try:
        socket.create_connection((host, 2181), 2).close()
        return True
    except OSError:
        return False
while not os.path.exists('/stop'):
    print(sum(map(listens, HOSTS)), 'written' if any(map(write, HOSTS)) else 'refused', flush=True)
    time.sleep(0.2)
"#;

#[test]
fn zookeeper_keeps_taking_writes_while_another_stack_reboots_all_twelve_nodes_at_once() {
    let labels = [["role=zookeeper"; 3].as_slice(), &["role=other"; 9]].concat();
    let lab = Lab::labelled(&labels);
    let step = "{nodes: servers, use: zookeeper, rollout: {batch: 1}}";
    lab.file(
        "quorum/stack.yaml",
        format!("name: quorum\ngroups: {{servers: {{select: {{role: zookeeper}}}}}}\nsteps: {{zookeeper: {step}}}"),
    );
    lab.run("deploy quorum").ok();
    let boots = || Vec::from_iter((1..=12).map(|node| lab.sh(node, "cat /proc/sys/kernel/random/boot_id")));
    let before = boots();
    let writer = lab.spawn(lab.cluster.controller.command(&["python3", "-c", WRITER]).unwrap());
    writer.await_text("3 written");

    lab.stack("steps: {kernel: {nodes: all, reboot: true, rollout: {batch: 100%}}}");
    let deploy = lab.start("deploy .");
    deploy.await_text("it takes down the step zookeeper of the stack quorum, whose batch of 1 is full");
    deploy.await_text("kernel on n1: changed").await_text("kernel on n2: changed");
    deploy.wait().ok().says("12 changed");
    lab.on_controller("touch /stop");

    assert!(before.iter().zip(boots()).all(|(before, after)| *before != after));
    let writes = writer.wait().ok().says("2 written").stdout;
    assert!(writes.lines().all(|line| line.starts_with(['2', '3'])), "{writes}");
    // Writes are refused only during an election, and the two that are left hold one before the next member goes.
    let outages = writes
        .lines()
        .collect::<Vec<_>>()
        .chunk_by(|a, b| a.ends_with("refused") == b.ends_with("refused"))
        .filter(|run| run[0].ends_with("refused"))
        .count();
    assert!(outages <= 3 && writes.ends_with("3 written\n"), "{writes}");
}

#[test]
fn a_shared_units_restart_and_a_reboot_wait_for_the_other_steps_slot_and_run_its_drain() {
    let lab = Lab::new(2);
    let blog = |drain: &str| {
        let step = format!(
            "{{nodes: all, settle: 0s, rollout: {{batch: 1}}, env: {{WHO: blog}}, services: [nginx], drain: '{drain}'}}"
        );
        lab.file("blog/stack.yaml", format!("name: blog\ngroups: {{all: {{select: {{}}}}}}\nsteps: {{site: {step}}}"));
        lab.run("deploy blog").ok()
    };
    blog("echo outdated >>/drains");
    blog("echo $WHO $STOKER_DRAIN_REASON >>/drains").says("2 unchanged");
    let full = "it takes down the step site of the stack blog, whose batch of 1 is full";
    let shop = "shop: {nodes: all, settle: 1s, rollout: {batch: 100%}, files: {/etc/nginx/conf.d/shop.conf: {content: ''}}, services: [nginx]}";
    lab.deploy(&format!("steps: {{{shop}}}")).ok().says(full);
    assert_eq!(lab.sh(2, "xargs </drains"), "blog restart\n");

    let kernel = "kernel: {nodes: all, reboot: true, rollout: {batch: 100%}, drain: echo kernel >>/drains}";
    lab.deploy(&format!("steps: {{{shop}, {kernel}}}")).ok().says(full);
    assert_eq!([lab.sh(1, "xargs </drains"), lab.sh(2, "xargs </drains")], ["blog restart kernel blog reboot\n"; 2]);
}
