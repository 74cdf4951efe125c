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
