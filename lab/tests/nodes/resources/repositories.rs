//! `repositories`, and packages that are `absent` or `latest`.

use super::{Contract, Revision, step};
use crate::harness::{Lab, until};
use crate::packages::{APT_REPOSITORY, DNF_REPOSITORY};

/// Makes `/repo` a signed repository with the suite `stable`, and puts its key beside the stack as `key.asc`.
pub fn sign_apt_repository(lab: &Lab) {
    let key = lab.sh(
        1,
        &format!(
            r#"({APT_REPOSITORY}
        architecture=$(dpkg --print-architecture); list=main/binary-$architecture/Packages
        mkdir -p dists/stable/${{list%/*}}; mv Packages dists/stable/$list; cd dists/stable
        printf 'Suite: stable\nDate: %s\nComponents: main\nArchitectures: %s\nSHA256:\n %s %s %s\n' \
          "$(date -Ru)" $architecture $(sha256sum <$list | cut -c-64) $(stat -c %s $list) $list >Release
        gpg --batch --passphrase '' --quick-generate-key packages ed25519; gpg --clearsign -o InRelease Release
        ) >&2; gpg --armor --export"#
        ),
    );
    lab.file("key.asc", key);
}

#[test]
fn an_apt_repository_meets_the_contract_and_must_be_signed() {
    let lab = Lab::new(1);
    sign_apt_repository(&lab);
    lab.sh(1, "cp -a /repo /mirror");
    lab.deploy(&step("repositories: {own: {url: 'file:/repo', suite: stable}}"))
        .exits(1)
        .says("cannot use the repository own");
    assert_eq!(lab.sh(1, "ls /etc/apt/sources.list.d"), "");

    let parts = |folder: &str| {
        format!("repositories: {{own: {{url: 'file:/{folder}', suite: stable, key: key.asc}}}}, packages: [hello]")
    };
    Contract {
        probe: "grep -rh URIs /etc/apt/sources.list.d; ls /etc/apt/keyrings; dpkg-query -W hello",
        first: Revision { parts: &parts("repo"), state: "URIs: file:/repo own.asc hello 2" },
        second: Revision { parts: &parts("mirror"), state: "URIs: file:/mirror own.asc hello 2" },
        planned: "+URIs: file:/mirror",
        tamper: "rm /etc/apt/sources.list.d/own.sources",
        drift: "own.sources",
        removed: "hello 2",
    }
    .verify(&lab);
}

#[test]
fn an_absent_package_meets_the_contract_and_latest_follows_the_repository() {
    let lab = Lab::new(1);
    lab.sh(
        1,
        &format!(
            "{APT_REPOSITORY} echo 'deb [trusted=yes] file:/repo ./' >/etc/apt/sources.list
        apt-get update; DEBIAN_FRONTEND=noninteractive apt-get install -y hello=1 other"
        ),
    );
    Contract {
        probe: "dpkg -l hello other | awk '/^ii/ { print $2, $3 }'",
        first: Revision { parts: "packages: {other: absent}", state: "hello 1" },
        second: Revision { parts: "packages: {other: present}", state: "hello 1 other 1" },
        planned: "install other",
        tamper: "DEBIAN_FRONTEND=noninteractive apt-get install -y other",
        drift: "the package other was installed",
        removed: "hello 1 other 1",
    }
    .verify(&lab);

    lab.deploy(&step("packages: {hello: latest}")).ok();
    lab.run("deploy .").ok().says("1 unchanged");
    lab.sh(1, &format!("dpkg-query -W hello | grep 2; rm /repo/Packages; {APT_REPOSITORY} build hello 3"));
    lab.run("plan . --exit-code").exits(3).says("hello");
    lab.run("deploy .").ok();
    assert_eq!(lab.sh(1, "dpkg-query -W hello"), "hello\t3\n");

    lab.deploy(&step("packages: {hello: latest}, files: {/etc/bad: {content: x}}")).ok();
    lab.sh(1, "echo 'deb [trusted=yes] file:/gone ./' >>/etc/apt/sources.list");
    lab.run("deploy .").exits(1).says("cannot refresh the package lists");
    let history = lab.run("history app --json").json();
    lab.run(&format!("rollback app {}", history.as_array().unwrap().last().unwrap()["revision"].as_u64().unwrap() - 1))
        .ok();
    assert!(lab.holds(1, "test ! -e /etc/bad && dpkg -s hello"));
}

#[test]
fn dnf_installs_from_a_signed_repository_upgrades_and_removes() {
    let lab = Lab::new(1);
    let key = lab.sh(
        1,
        &format!(
            "({DNF_REPOSITORY} rm /etc/yum.repos.d/test.repo
        gpg --batch --passphrase '' --quick-generate-key packages rsa2048
        rpmsign --define '_gpg_name packages' --define '__gpg /usr/bin/gpg' --addsign /repo/*/*.rpm; createrepo_c /repo
        ) >&2; gpg --armor --export"
        ),
    );
    lab.file("key.asc", key);
    lab.await_agent(1, "connected");
    let deploy = |wish: &str| {
        let repository = "repositories: {own: {url: 'file:///repo', key: key.asc}}";
        lab.deploy(&step(&format!("{repository}, packages: {{hello: {wish}}}"))).ok();
        lab.run("deploy .").ok().says("1 unchanged");
        lab.sh(1, "rpm -qa hello")
    };
    assert_eq!(["1-1", "latest", "absent"].map(deploy), ["hello-1-1.noarch\n", "hello-2-1.noarch\n", ""]);
    lab.sh(1, "dnf install --assumeyes hello");
    until("the drift to be reported", || lab.run("status app").stdout.contains("the package hello was installed"));
}

#[test]
fn a_package_whose_removal_was_refused_is_not_installed_again() {
    let lab = Lab::new(1);
    lab.deploy(&step("packages: {nginx-common: absent}")).exits(1).says("would remove nginx");
    lab.stack(&step("run: 'true'"));
    lab.run("plan .").ok().says("run the script").never_says("nginx");
}

#[test]
fn a_new_repository_repairs_a_broken_one_and_its_latest_package_restarts_the_service() {
    let lab = Lab::new(1);
    sign_apt_repository(&lab);
    let stack = |folder: &str| {
        let repository = format!("repositories: {{own: {{url: 'file:/{folder}', suite: stable, key: key.asc}}}}");
        step(&format!("{repository}, packages: {{hello: latest}}, services: {{app: {{exec: [sleep, infinity]}}}}"))
    };
    lab.deploy(&stack("repo")).ok();
    let pid = lab.main_pid(1, "app");
    lab.deploy(&stack("typo")).exits(1).says("to revision 1 succeeded");
    assert_eq!(lab.main_pid(1, "app"), pid);

    lab.deploy(&stack("repo")).ok();
    lab.sh(1, "DEBIAN_FRONTEND=noninteractive dpkg -i /repo/hello_1.deb; mv /repo /moved");
    lab.run("plan .").says("fail: cannot refresh the package lists");
    lab.deploy(&stack("moved")).ok();
    assert_eq!(lab.sh(1, "dpkg-query -W hello"), "hello\t2\n");
    assert_ne!(lab.main_pid(1, "app"), pid);
    lab.run("deploy .").ok().says("1 unchanged");
}

#[test]
fn a_rollback_removes_only_a_conflicting_package_that_stoker_has_put_in_place_of_another() {
    let lab = Lab::new(1);
    let conflicting = "build old 1; build new 1 'Conflicts: old\\n'; build theirs 1 'Conflicts: old\\n'";
    lab.sh(
        1,
        &format!("{APT_REPOSITORY} {conflicting}; echo 'deb [trusted=yes] file:/repo ./' >/etc/apt/sources.list"),
    );
    let installed = || lab.sh(1, "dpkg -l old new theirs 2>/dev/null | awk '/^ii/ { print $2 }'");
    // The second time, the earlier package is one that the node merely has.
    for good in ["packages: [old]", "packages: [other]"] {
        lab.deploy(&step(good)).ok();
        lab.deploy(&step("packages: {new: present, old: absent}, run: 'false'")).exits(1).says("succeeded");
        assert_eq!(installed(), "old\n");
    }

    lab.sh(1, "DEBIAN_FRONTEND=noninteractive apt-get install -y theirs");
    lab.deploy(&step("packages: [old, hello]")).exits(1).says("would remove theirs");
    assert_eq!(installed(), "theirs\n");
}
