//! Every form of file.

use std::os::unix::fs::{PermissionsExt, symlink};

use crate::harness::Lab;

#[test]
fn every_form_arrives_with_its_mode_and_owner_and_then_stays_unchanged() {
    let lab = Lab::new(2);
    let binary: Vec<u8> =
        (0..6_000_000_u32).map(|position| (position.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
    lab.file("app/bin/tool", &binary);
    std::fs::set_permissions(lab.folder().join("app/bin/tool"), PermissionsExt::from_mode(0o755)).unwrap();
    lab.file("app/empty", "");
    symlink("bin/tool", lab.folder().join("app/current")).unwrap();
    lab.file("keys/n1.key", "one");
    lab.file("keys/n2.key", "two");
    lab.file("peers.j2", "{% for peer in groups.all if peer.name != node.name %}{{ peer.address }}{% endfor %}\n");
    lab.sh(1, "touch /etc/obsolete");
    let stack = r#"
steps:
  files:
    nodes: all
    files:
      /opt/deep/er/a: {content: a, mode: 644}
      /opt/deep/er/b: {content: b, mode: 0640, owner: daemon, group: adm}
      /opt/deep/er/c: {content: c, mode: "4755"}
      /opt/peers: {template: peers.j2}
      /opt/app: {source: app}
      /opt/key: {source: "keys/{{ node.name }}.key", secret: true}
      /opt/data: {directory: true, mode: 750, owner: daemon}
      /opt/link: {link: deep/er/a}
      "/opt/of-{{ node.name }}": {content: x, when: node.index == 1}
      /etc/obsolete: {absent: true}
      /etc/hosts: {block: "10.0.0.9 db"}
"#;
    lab.deploy(stack).ok();
    let listing = lab.sh(1, "cd /opt; find . -mindepth 1 -printf '%P %M %u:%g\n' | sort");
    let expected = "\
app drwxr-xr-x root:root
app/bin drwxr-xr-x root:root
app/bin/tool -rwxr-xr-x root:root
app/current lrwxrwxrwx root:root
app/empty -rw-r--r-- root:root
data drwxr-x--- daemon:root
deep drwxr-xr-x root:root
deep/er drwxr-xr-x root:root
deep/er/a -rw-r--r-- root:root
deep/er/b -rw-r----- daemon:adm
deep/er/c -rwsr-xr-x root:root
key -rw------- root:root
link lrwxrwxrwx root:root
peers -rw-r--r-- root:root
";
    assert_eq!(listing, expected);
    assert!(std::fs::read(lab.node(2).on_disk("/opt/app/bin/tool")).unwrap() == binary);
    assert_eq!(lab.sh(2, "cat /opt/key /opt/link /opt/of-n2 /opt/peers"), "twoax10.77.0.11\n");
    assert!(!lab.holds(1, "test -e /etc/obsolete || grep -rx two /var/lib/stoker-agent"));
    assert_eq!(
        lab.sh(1, "cat /etc/hosts"),
        "127.0.0.1 localhost\n127.0.1.1 n1\n# BEGIN stoker app.files\n10.0.0.9 db\n# END stoker app.files\n"
    );

    let again = lab.run("deploy .").ok();
    assert!(!again.stderr.contains("sending"), "{}", again.stderr);
    assert_eq!(lab.states(), ["unchanged", "unchanged"]);
}

#[test]
fn a_reader_sees_the_old_file_or_the_new_one() {
    let lab = Lab::new(1);
    let stack = |letter| {
        format!("steps: {{a: {{nodes: all, files: {{/etc/big: {{content: \"{{{{ '{letter}' * 3000000 }}}}\"}}}}}}}}")
    };
    lab.deploy(&stack('a')).ok();
    let reading =
        lab.spawn(lab.node(1).command(&["sh", "-c", "until [ -e /stop ]; do cksum </etc/big; done"]).unwrap());
    reading.await_text("3000000");
    for letter in "baba".chars() {
        lab.deploy(&stack(letter)).ok();
    }
    lab.sh(1, "touch /stop");
    let seen = reading.wait().ok().stdout;
    assert!(
        seen.lines().collect::<std::collections::BTreeSet<_>>().len() <= 2
            && seen.lines().all(|line| line.ends_with(" 3000000"))
    );
}

#[test]
fn a_path_can_turn_from_a_link_into_a_folder_and_back() {
    let lab = Lab::new(1);
    let current = lab.folder().join("site/current");
    lab.file("site/v1/index", "old");
    symlink("v1", &current).unwrap();
    lab.deploy("steps: {a: {nodes: all, files: {/opt/site: {source: site}}}}").ok();

    std::fs::remove_file(&current).unwrap();
    lab.file("site/current/index", "new");
    lab.run("deploy .").ok();
    assert_eq!(lab.sh(1, "cd /opt/site; test ! -L current; cat v1/index current/index"), "oldnew");
    lab.run("deploy .").ok().says("1 unchanged");

    lab.run("rollback app").ok();
    assert_eq!(lab.sh(1, "cd /opt/site; readlink current; cat current/index"), "v1\nold");
    lab.run("destroy app --yes").ok();
    assert_eq!(lab.sh(1, "ls -A /opt"), "");
}

#[test]
fn a_link_that_a_user_has_planted_redirects_neither_a_write_nor_the_read_of_an_output() {
    let lab = Lab::new(1);
    lab.sh(1, "useradd -m eve; mkdir /vault; echo hidden >/vault/key; chmod 700 /vault");
    lab.sh(1, "runuser eve -c 'cd; mkdir own; ln -s /vault folder; ln -s own to-own; ln -s /vault/key file; ln -s /vault/key shared'");
    let deploy = |files: &str| lab.deploy(&format!("steps: {{a: {{nodes: all, files: {{{files}}}}}}}"));
    for files in [
        "/home/eve/folder/key: {content: mine}",
        "/home/eve/folder/new/deep: {content: mine}",
        "/home/eve/folder/key: {absent: true}",
        "/home/eve/folder: {directory: true, owner: eve}",
        "/home/eve/to-own/key: {content: mine}",
        "/home/eve/shared: {block: mine}",
    ] {
        deploy(files).exits(1).says("is a link made by user 1000");
    }
    deploy("/home/eve/file: {content: mine, owner: eve}").ok();
    assert_eq!(
        lab.sh(1, "stat -c %F /home/eve/file; ls /home/eve/own /vault; cat /vault/key; stat -c '%U %a' /vault"),
        "regular file\n/home/eve/own:\n\n/vault:\nkey\nhidden\nroot 700\n"
    );

    for (script, cause) in [
        ("ln -s /vault/key \"$STOKER_OUTPUTS/x\"", "it is a symbolic link"),
        ("rmdir \"$STOKER_OUTPUTS\"", "Permission denied"),
    ] {
        let steps = format!("steps: {{a: {{nodes: all, user: eve, outputs: [x], run: '{script}'}}}}");
        lab.deploy(&steps).exits(1).says(cause).never_says("hidden");
    }
}

/// A stack of one step with these files.
fn with_files(files: &str) -> String {
    format!("steps: {{a: {{nodes: all, files: {{{files}}}}}}}")
}

#[test]
fn a_replaced_file_keeps_its_acl_and_attributes_and_gets_its_capabilities_back_at_removal() {
    let lab = Lab::new(1);
    lab.sh(
        1,
        "mkdir /srv/d; cd /srv/d; echo old >conf; echo old >plain; chmod 600 conf; cp /bin/true tool
         setfacl -m u:www-data:rw conf; setfattr -n user.origin -v vendor conf; setcap cap_net_raw+p tool
         setfacl -d -m u:nobody:rwx .",
    );
    let look = || lab.sh(1, "cd /srv/d; getfacl conf plain; getfattr -d conf; getcap tool");
    let before = look();
    assert!(before.contains("group::---") && before.contains("cap_net_raw"), "{before}");

    lab.stack(&with_files("/srv/d/conf: {content: new}, /srv/d/plain: {content: new}, /srv/d/tool: {content: new}"));
    lab.run("plan .").says("change /srv/d/tool, which drops its capabilities");
    lab.run("deploy .").ok();
    assert_eq!(look(), before.replace("tool cap_net_raw=p\n", ""));
    assert!(lab.holds(1, "runuser -u www-data -- grep -q new /srv/d/conf"));

    // As a script would. A change of the mode alone is no new content.
    lab.sh(1, "setcap cap_chown+p /srv/d/tool; setfacl -b /srv/d/conf");
    lab.deploy(&with_files("/srv/d/conf: {content: new}, /srv/d/tool: {content: new, mode: 750}")).ok();
    assert!(lab.holds(1, "getcap /srv/d/tool | grep -q cap_chown"));

    lab.run("destroy app --yes").ok();
    assert_eq!(look(), before);
}

#[test]
fn a_replaced_file_keeps_its_selinux_label_and_a_new_path_gets_the_policys() {
    let lab = Lab::new(1);
    lab.sh(
        1,
        r"mkdir -p /etc/selinux/p/contexts/files /srv/www; echo old >/srv/www/kept
          printf 'SELINUX=disabled\nSELINUXTYPE=p\n' >/etc/selinux/config
          printf '%s u:object_r:%s:s0\n' '/srv/www(/.*)?' www_t '/srv/www/new -d' folder_t '/srv/www/new/.* --' file_t \
            '/srv/www/new/.* -l' link_t >/etc/selinux/p/contexts/files/file_contexts
          setfattr -n security.selinux -v u:object_r:www_t:s0 /srv/www
          setfattr -n security.selinux -v u:object_r:custom_t:s0 /srv/www/kept",
    );
    lab.deploy(&with_files("/srv/www/kept: {content: x}, /srv/www/new/f: {content: x}, /srv/www/new/l: {link: f}"))
        .ok();
    let labels = lab.sh(1, "cd /srv/www; getfattr -h --only-values -n security.selinux kept new new/f new/l");
    let types: Vec<_> = labels.split(':').filter(|part| part.ends_with("_t")).collect();
    assert_eq!(types, ["custom_t", "folder_t", "file_t", "link_t"]);

    // The kernel passes a custom label on. This one has no SELinux, so the file gets none.
    lab.sh(1, "setfattr -n security.selinux -v u:object_r:custom_t:s0 /srv/www");
    lab.file(
        "other.yaml",
        "name: other\ngroups: {all: {select: {}}}\nsteps: {a: {nodes: all, files: {/srv/www/g: {content: x}}}}",
    );
    lab.run("deploy other.yaml").ok();
    assert!(!lab.holds(1, "getfattr -n security.selinux /srv/www/g"));
}

#[test]
fn hard_links_and_bind_mounts_are_written_in_place() {
    let lab = Lab::new(1);
    lab.sh(1, "echo a long old text >/etc/one; ln /etc/one /etc/two; cp /etc/hosts /run/hosts; mount --bind /run/hosts /etc/hosts");
    let hosts = lab.sh(1, "cat /etc/hosts");
    lab.deploy(&with_files("/etc/one: {content: new, mode: 640}, /etc/hosts: {block: 10.0.0.9 db}")).ok();
    assert_eq!(lab.sh(1, "cat /etc/two; stat -c ' %h %a' /etc/two"), "new 2 640\n");
    assert!(lab.holds(1, "grep -q '10.0.0.9 db' /run/hosts"));

    lab.deploy(&with_files("/etc/one: {content: one}, /etc/two: {content: two}, /etc/hosts: {block: 10.0.0.9 db}"))
        .exits(1)
        .says("/etc/one is a hard link to another file of the step");

    lab.run("destroy app --yes").ok();
    assert_eq!(lab.sh(1, "cat /etc/two; stat -c '%h %a' /etc/two"), "a long old text\n2 644\n");
    assert_eq!(lab.sh(1, "cat /etc/hosts"), hosts);
    assert_eq!(lab.sh(1, "ls /var/lib/stoker-agent/overwriting"), "");
}

#[test]
fn a_write_in_place_that_fills_the_disk_leaves_the_old_content() {
    let lab = Lab::new(1);
    lab.sh(1, "mkdir /srv/small; mount -t tmpfs -o size=64k,mode=755 none /srv/small; echo old >/srv/small/a; ln /srv/small/a /srv/small/b");
    lab.deploy(&with_files("/srv/small/a: {content: \"{{ 'x' * 200000 }}\"}")).exits(1).says("No space left");
    assert_eq!(lab.sh(1, "cat /srv/small/b"), "old\n");
}

#[test]
fn a_hard_link_in_a_users_folder_does_not_carry_a_write_to_roots_file() {
    let lab = Lab::new(1);
    lab.sh(1, "echo roots >/etc/precious; install -d -o daemon /srv/home; ln /etc/precious /srv/home/conf");
    lab.deploy(&with_files("/srv/home/conf: {content: new, owner: daemon}")).ok();
    assert_eq!(lab.sh(1, "cat /etc/precious /srv/home/conf; stat -c ' %U' /etc/precious"), "roots\nnew root\n");
}

#[test]
fn new_paths_in_a_setgid_folder_take_its_group() {
    let lab = Lab::new(1);
    lab.sh(1, "install -d -g adm -m 2775 /srv/team");
    let files = "/srv/team/f: {content: x}, /srv/team/d: {directory: true}, /srv/team/made/f: {content: x}";
    lab.deploy(&with_files(files)).ok();
    assert_eq!(
        lab.sh(1, "cd /srv/team; stat -c '%n %a %G' f d made made/f"),
        "f 644 adm\nd 2755 adm\nmade 2755 adm\nmade/f 644 adm\n"
    );
    lab.deploy(&with_files(files)).ok();
    assert_eq!(lab.states(), ["unchanged"]);
}

#[test]
fn a_secret_block_does_not_lock_others_out_of_their_file() {
    let lab = Lab::new(1);
    let hosts = lab.sh(1, "cat /etc/hosts");
    lab.stack(&with_files("/etc/first: {content: x}, /etc/hosts: {block: 10.0.0.9 hidden, secret: true}"));
    lab.run("plan .").says("/etc/hosts has mode 0644, and a secret block would make it 0600");
    lab.run("deploy .").exits(1).says("give the block a `mode`");
    assert_eq!(lab.sh(1, "cat /etc/hosts; stat -c %a /etc/hosts"), format!("{hosts}644\n"));
    assert!(!lab.holds(1, "test -e /etc/first"));

    let files =
        "/etc/own: {block: password, secret: true}, /etc/hosts: {block: 10.0.0.9 hidden, secret: true, mode: 644}";
    lab.deploy(&with_files(files)).ok();
    // A file that Stoker made for the block is its own to put right.
    lab.sh(1, "chmod 644 /etc/own");
    lab.deploy(&with_files(files)).ok();
    assert_eq!(lab.sh(1, "stat -c %a /etc/hosts /etc/own"), "644\n600\n");
}

#[test]
fn what_an_application_wrote_to_a_declared_file_is_copied_before_it_is_lost() {
    let lab = Lab::new(1);
    let stack = |version| with_files(&format!("/etc/a: {{content: v{version}}}, /etc/hosts: {{block: v{version}}}"));
    let copies = || lab.sh(1, "find /var/lib/stoker-agent/backups -type f -perm 600 | sort");
    lab.deploy(&stack(1)).ok();
    lab.sh(1, "echo 10.0.0.1 others >>/etc/hosts");
    lab.deploy(&stack(2)).ok();
    assert_eq!(copies(), "", "what Stoker wrote itself needs no copy");

    lab.sh(1, "printf state >/etc/a");
    lab.stack(&stack(3));
    let plan = lab.run("plan .");
    lab.run("deploy .").ok();
    let copy = copies().trim().to_owned();
    assert_eq!(lab.sh(1, &format!("cat {copy} /etc/a")), "statev3");
    let named = format!("a copy of /etc/a, which was changed outside Stoker, for 30 days as {copy}");
    plan.says(&format!("keep {named}"));
    lab.run("logs app").ok().says(&format!("kept {named}"));

    lab.sh(1, "printf more >/etc/a; sed -i s/v3/edited/ /etc/hosts");
    lab.run("destroy app --yes").ok();
    assert!(lab.holds(1, "cd /var/lib/stoker-agent/backups; grep -qx more */etc/a && grep -qx edited */etc/hosts"));

    lab.sh(1, &format!("touch -d '31 days ago' $(dirname $(dirname {copy})); systemctl restart stoker-agent"));
    lab.await_that(1, &format!("! test -e {copy}"));
    assert!(lab.holds(1, "grep -qx more /var/lib/stoker-agent/backups/*/etc/a"));
}

#[test]
fn dropping_an_absent_entry_leaves_a_file_that_has_appeared_since() {
    let lab = Lab::new(1);
    lab.sh(1, "printf original >/etc/had");
    lab.deploy(&with_files("/etc/had: {absent: true}, /etc/lacked: {absent: true}")).ok();
    lab.sh(1, "printf new | tee /etc/had /etc/lacked");
    lab.stack(&with_files("/etc/other: {content: x}"));
    lab.run("plan .").says("leave /etc/lacked, which has appeared").says("keep a copy of the original /etc/had");
    lab.run("deploy .").ok();
    assert_eq!(lab.sh(1, "cat /etc/had /etc/lacked /var/lib/stoker-agent/backups/*/etc/had"), "newneworiginal");
}

#[test]
fn a_running_program_with_a_second_hard_link_is_replaced() {
    let lab = Lab::new(1);
    lab.sh(1, "cp /bin/sleep /opt/app; ln /opt/app /opt/snapshot; systemd-run --service-type=exec /opt/app infinity");
    lab.deploy(&with_files("/opt/app: {content: new}")).ok();
    assert!(lab.holds(1, "grep -qx new /opt/app && cmp /opt/snapshot /bin/sleep"));
}
