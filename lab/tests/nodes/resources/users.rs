//! `users` and `user_groups`.

use super::{Contract, Revision, step};
use crate::harness::Lab;

pub const KEY: &str = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA";

#[test]
fn a_user_meets_the_contract_and_is_locked_when_it_leaves() {
    let lab = Lab::new(1);
    Contract {
        probe: "getent passwd ops | cut -d: -f7; id -Gn ops; cut -d' ' -f3 /home/ops/.ssh/authorized_keys
            grep ^ops: /etc/shadow | cut -d: -f2,8 --output-delimiter ' '; stat -c %U /home/ops",
        first: Revision {
            parts: &format!("users: {{ops: {{groups: [adm], password_hash: $6$a$b, ssh_keys: ['{KEY} laptop']}}}}"),
            state: "/bin/bash ops adm laptop $6$a$b ops",
        },
        second: Revision {
            parts: &format!(
                "users: {{ops: {{shell: /bin/sh, groups: [], password_hash: $6$a$b, ssh_keys: ['{KEY} desk']}}}}"
            ),
            state: "/bin/sh ops desk $6$a$b ops",
        },
        planned: "desk",
        tamper: &format!("echo '{KEY} stray' >>/home/ops/.ssh/authorized_keys"),
        drift: "the user ops was changed",
        removed: "/bin/bash ops ! 1 ops",
    }
    .verify(&lab);
}

#[test]
fn a_group_meets_the_contract() {
    Contract {
        probe: "getent group web",
        first: Revision { parts: "user_groups: {web: {gid: 3000}}", state: "web:x:3000:" },
        second: Revision { parts: "user_groups: {web: {gid: 3001}}", state: "web:x:3001:" },
        planned: "give the group web the gid 3001",
        tamper: "groupdel web",
        drift: "the group web was changed",
        removed: "web:x:3000:",
    }
    .verify(&Lab::new(1));
}

#[test]
fn an_account_from_before_gets_its_settings_back_and_one_from_a_directory_is_never_touched() {
    let lab = Lab::new(1);
    lab.sh(1, &format!("useradd -m -s /bin/sh -G adm -p old ops; mkdir ~ops/.ssh; echo '{KEY} own' >~ops/.ssh/authorized_keys; chown -R ops: ~ops"));
    let account = || lab.sh(1, "grep -h ops /etc/passwd /etc/group /etc/shadow ~ops/.ssh/authorized_keys");
    let before = account();
    lab.deploy(&step("users: {ops: {shell: /bin/bash, groups: [mail], password_hash: $6$a$b, ssh_keys: []}}")).ok();
    assert_eq!(lab.sh(1, "id -Gn ops; cat ~ops/.ssh/authorized_keys || true"), "ops mail\n");
    lab.run("destroy app --yes").ok();
    assert_eq!(account(), before);

    lab.sh(
        1,
        "echo 'remote:x:5000:5000::/home/remote:/bin/sh' >/var/lib/extrausers/passwd
        sed -i 's/^passwd:.*/& extrausers/' /etc/nsswitch.conf; systemctl restart stoker-agent",
    );
    lab.deploy(&step("users: {remote: {shell: /bin/bash}}")).exits(1).says("remote");
    assert!(!lab.holds(1, "grep remote /etc/passwd") && lab.holds(1, "getent passwd remote | grep /bin/sh"));
}

#[test]
fn a_steps_files_and_service_belong_to_the_user_that_it_creates_and_a_deleted_account_returns() {
    let lab = Lab::new(1);
    lab.stack(&step(
        "users: {shop: {system: true}}, files: {/etc/shop.conf: {content: x, owner: shop, group: shop}},
         services: {shop: {exec: [sleep, infinity], user: shop}}",
    ));
    lab.run("plan .").ok().says("create the user shop");
    lab.run("deploy .").ok();
    let owners = "stat -c %U:%G /etc/shop.conf; ps -o user= -C sleep";
    assert_eq!(lab.sh(1, owners), "shop:shop\nshop\n");
    lab.sh(1, "systemctl stop shop; userdel shop");
    lab.run("plan .").ok().says("create the user shop");
    lab.run("deploy .").ok();
    assert_eq!(lab.sh(1, owners), "shop:shop\nshop\n");
}

#[test]
fn an_account_that_was_deleted_as_absent_comes_back_with_its_ids() {
    let lab = Lab::new(1);
    let before = lab.sh(1, "useradd -m -u 4000 ops; id ops");
    lab.deploy(&step("users: {ops: {state: absent}}")).ok();
    assert!(!lab.holds(1, "id ops"));
    lab.run("destroy app --yes").ok();
    assert_eq!(lab.sh(1, "id ops"), before);
}

#[test]
fn the_keys_in_a_shared_home_are_its_owners() {
    let lab = Lab::new(1);
    lab.sh(1, "useradd --system --home /root guest; mkdir -p /root/.ssh; echo theirs >/root/.ssh/authorized_keys");
    let keys = || lab.sh(1, "cd /root/.ssh; stat -c %U . authorized_keys; cat authorized_keys");
    lab.deploy(&step("users: {guest: {state: absent}, lodger: {home: /root}}")).ok();
    assert!(!lab.holds(1, "id guest"));
    lab.deploy(&step("users: {lodger: {home: /root, ssh_keys: []}}")).exits(1).says("are another account's");
    lab.run("destroy app --yes").ok();
    assert!(lab.holds(1, "id guest"));
    assert_eq!(keys(), "root\nroot\ntheirs\n");
    lab.deploy(&step("users: {root: {ssh_keys: []}}")).ok();
    assert!(!lab.holds(1, "test -e /root/.ssh/authorized_keys"));
}

#[test]
fn a_new_account_without_ssh_keys_keeps_those_in_its_home() {
    let lab = Lab::new(1);
    lab.sh(1, "mkdir -p /home/ops/.ssh; echo theirs >/home/ops/.ssh/authorized_keys; chown -R 3000 /home/ops");
    lab.deploy(&step("users: [ops]")).ok();
    lab.run("destroy app --yes").ok();
    assert!(lab.holds(1, "grep '^ops:!:.*:1:$' /etc/shadow"));
    assert_eq!(lab.sh(1, "id -u ops; cat /home/ops/.ssh/authorized_keys"), "3000\ntheirs\n");
}
