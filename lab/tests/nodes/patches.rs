//! A large file that changes travels as its difference from the earlier one.

use stoker_proto::FetchRequest;
use stoker_proto::agent_client::AgentClient;

use crate::harness::Lab;
use crate::limits::received;
use crate::trust::{connect, identity_of, on_network};

const SIZE: usize = 20_000_000;

fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Gives how many bytes the controller has received, and how many the node.
fn release(lab: &Lab, version: u32, content: &[u8]) -> [usize; 2] {
    lab.file(&format!("app-{version}.bin"), content);
    let machines = [&lab.cluster.controller, lab.node(1)];
    let before = machines.map(received);
    lab.deploy(&format!("steps: {{a: {{nodes: all, files: {{/opt/app-{version}: {{source: app-{version}.bin}}}}}}}}"))
        .ok();
    assert!(std::fs::read(lab.node(1).on_disk(&format!("/opt/app-{version}"))).unwrap() == content);
    [0, 1].map(|machine| (received(machines[machine]) - before[machine]) as usize)
}

#[test]
fn a_release_under_a_new_name_costs_its_difference_and_a_damaged_base_costs_only_time() {
    let lab = Lab::new(1);
    let mut content = noise(1, SIZE);
    assert!(release(&lab, 1, &content).iter().all(|bytes| *bytes > SIZE));

    content.splice(9_000_000..9_000_000, *b"inserted");
    let bytes = release(&lab, 2, &content);
    assert!(bytes.iter().all(|bytes| *bytes < SIZE / 100), "{bytes:?}");

    lab.sh(
        1,
        "for blob in /var/lib/stoker-agent/blobs/*; do echo damaged | dd of=$blob bs=1M seek=3 conv=notrunc; done",
    );
    content.splice(..0, *b"inserted");
    let [upload, to_node] = release(&lab, 3, &content);
    assert!(upload < SIZE / 100 && to_node > SIZE, "{upload} and {to_node}");

    let text = "a line that compresses well\n".repeat(300_000);
    let bytes = release(&lab, 4, text.as_bytes());
    assert!(bytes.iter().all(|bytes| *bytes < text.len() / 20), "{bytes:?}");
}

#[test]
fn a_node_cannot_have_its_file_compared_with_another_stacks() {
    let lab = Lab::new(1);
    let content = noise(2, 1 << 20);
    for name in ["other", "earlier", "own"] {
        lab.file(name, [&content, name.as_bytes()].concat());
    }
    lab.stack("steps: {a: {nodes: all, files: {/other: {source: other}}}}");
    lab.run("deploy . --name other").ok();
    lab.deploy("steps: {a: {nodes: all, files: {/own: {source: earlier}}}}").ok();
    lab.stack("steps: {a: {nodes: all, files: {/own: {source: own}}, run: 'touch /ready; sleep 600'}}");
    lab.run("deploy . --detach").ok();
    lab.await_that(1, "test -e /ready");

    let digest = |name: &str| lab.shell(&format!("sha256sum {name}")).ok().stdout[..64].to_owned();
    let [own, earlier, other] = ["own", "earlier", "other"].map(digest);
    let identity = identity_of(&lab, 1);
    on_network(&lab, async || {
        let mut api = AgentClient::new(connect(&lab, Some(identity)).await);
        for (base, is_used) in [(earlier, true), (other, false)] {
            let request = FetchRequest { digest: own.clone(), offset: 0, takes_patches: true, base };
            let first = api.fetch(request).await.unwrap().into_inner().message().await.unwrap().unwrap();
            assert_eq!(first.patch.is_some(), is_used);
        }
    });
}
