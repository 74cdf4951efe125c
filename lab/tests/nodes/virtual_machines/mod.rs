//! What needs a kernel of its own. `cargo lab test --vm` runs these tests, with Stoker from its packages.

mod cloud_image;
mod docker;
mod power_cuts;
mod selinux;

use lab::machine::{Machine, VirtualMachine};
use lab::package::Architecture;
use lab::virtual_image;

use crate::harness::Lab;
use crate::packaged;

/// The first node is a virtual machine. The others are containers, whose commands are quick.
fn with_virtual_node(settings: VirtualMachine) -> Lab {
    let mut lab = Lab::unenrolled(0);
    let machine = lab.cluster.add_virtual(settings).unwrap();
    packaged::boot(&machine);
    install(&machine, "stoker-agent");
    lab.enrol(1, "role=test");
    lab
}

fn cloud_machine() -> VirtualMachine {
    VirtualMachine::new(virtual_image::cloud(Architecture::OWN).unwrap())
}

fn server() -> VirtualMachine {
    VirtualMachine::new(virtual_image::server().unwrap())
}

/// Leaves the files of a container image, with busybox alone, in `/tmp/root`.
const BUSYBOX_ROOT: &str = "
    mkdir -p /tmp/root/bin; cp /bin/busybox /tmp/root/bin; ln -s busybox /tmp/root/bin/sh
    ldd /bin/busybox | grep -o '/[^ ]*' | xargs cp --parents --target-directory /tmp/root
";

fn install(machine: &Machine, package: &str) {
    let file = machine.copy(&lab::package::find(&packaged::dist(), package, "deb").unwrap(), "/tmp").unwrap();
    machine.sh(&format!("dpkg --install {file}; rm {file}; sync")).unwrap();
}

fn boot_id(machine: &Machine) -> String {
    machine.sh("cat /proc/sys/kernel/random/boot_id").unwrap()
}
