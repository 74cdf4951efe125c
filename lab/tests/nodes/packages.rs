//! `packages`, with real apt and real dnf, from repositories on the nodes.

use crate::harness::Lab;

/// Makes `/repo` with two versions of `hello`, which needs `hello-base`, has a conffile and would ask a question.
pub const APT_REPOSITORY: &str = r#"
    mkdir -p /repo; cd /repo
    build() {
      rm -rf /tmp/p; mkdir -p /tmp/p/DEBIAN /tmp/p/etc
      printf 'Package: %s\nVersion: %s\nArchitecture: all\nMaintainer: Stoker tests\nDescription: a test\n%b' $1 $2 "$3" >/tmp/p/DEBIAN/control
      echo "packaged $2" >/tmp/p/etc/$1.conf; echo /etc/$1.conf >/tmp/p/DEBIAN/conffiles
      printf '#!/bin/sh\ntest "$DEBIAN_FRONTEND" = noninteractive\n' >/tmp/p/DEBIAN/postinst; chmod +x /tmp/p/DEBIAN/postinst
      dpkg-deb --build /tmp/p $1_$2.deb
      { dpkg-deb --field $1_$2.deb; echo "Filename: $1_$2.deb"; echo "Size: $(stat -c %s $1_$2.deb)"; echo "SHA256: $(sha256sum <$1_$2.deb | cut -c-64)"; echo; } >>Packages
    }
    build hello-base 1; build other 1 'Provides: virtual\n'
    for version in 1 2; do build hello $version 'Depends: hello-base\n'; done
"#;

/// Makes a Debian node look like one of the RPM family, with two versions of `hello` in `/repo`.
pub const DNF_REPOSITORY: &str = r#"
    rm /usr/bin/apt-get
    mkdir -p /etc/rpm /etc/dnf/vars /etc/yum.repos.d /repo; echo '%_dbpath /var/lib/rpm' >/etc/rpm/macros; echo 1 >/etc/dnf/vars/releasever
    for version in 1 2; do
      printf 'Name: hello\nVersion: %s\nRelease: 1\nSummary: a test\nLicense: none\nBuildArch: noarch\nProvides: virtual\n%%description\n%%files\n' $version >/tmp/hello.spec
      rpmbuild --quiet -bb --define '_rpmdir /repo' /tmp/hello.spec
    done
    createrepo_c --quiet /repo
    printf '[test]\nname=test\nbaseurl=file:///repo\ngpgcheck=0\n' >/etc/yum.repos.d/test.repo
    systemctl restart stoker-agent
"#;

pub const HOLD_LOCK: &str = "import fcntl, os, time
lock = open('/var/lib/dpkg/lock-frontend', 'w'); fcntl.lockf(lock, fcntl.LOCK_EX); print('locked', flush=True)
while os.path.exists('/hold'): time.sleep(0.05)";

fn apt_lab() -> Lab {
    let lab = Lab::new(1);
    lab.sh(1, &format!("{APT_REPOSITORY} echo 'deb [trusted=yes] file:/repo ./' >/etc/apt/sources.list"));
    lab
}

#[test]
fn apt_waits_for_the_lock_says_so_and_installs_in_one_transaction() {
    let lab = apt_lab();
    lab.sh(1, "touch /hold; : >/var/log/apt/history.log");
    let holder = lab.spawn(lab.node(1).command(&["python3", "-c", HOLD_LOCK]).unwrap());
    holder.await_text("locked");
    lab.stack("steps: {a: {nodes: all, packages: [hello, virtual, procps]}}");
    lab.run("plan .").says("install hello, virtual\n");
    let deploy = lab.start("deploy .");
    deploy
        .await_text("a on n1: running: waiting for the package manager's lock, which process")
        .await_text("(python3) holds");
    lab.sh(1, "rm /hold");
    deploy.wait().ok();
    assert_eq!(
        lab.sh(1, "dpkg-query -W hello hello-base other | xargs; grep -c ^Start-Date /var/log/apt/history.log"),
        "hello 2 hello-base 1 other 1\n1\n"
    );

    lab.run("deploy .").ok().says("1 unchanged");
    lab.deploy("steps: {a: {nodes: all, packages: [hello, no-such-package]}}")
        .exits(1)
        .says("Unable to locate package no-such-package");
    lab.run("destroy app --yes").ok();
    assert!(lab.holds(1, "dpkg -s hello"));
}

#[test]
fn a_new_version_restarts_the_service_keeps_the_steps_file_and_is_rolled_back() {
    let lab = apt_lab();
    lab.stack(
        "params: {version: {}}\nsteps: {a: {nodes: all, settle: 0s, packages: ['hello={{ params.version }}'],
           files: {/etc/hello.conf: {content: mine}}, services: {hello: {exec: [sleep, infinity]}}}}",
    );
    let state = || lab.sh(1, "dpkg-query -Wf '${Version} ' hello; cat /etc/hello.conf");
    lab.run("deploy . -p version=1").ok();
    let pid = lab.main_pid(1, "hello");
    lab.run("deploy . -p version=2").ok();
    assert_eq!(state(), "2 mine");
    assert_ne!(lab.main_pid(1, "hello"), pid);
    lab.run("rollback app").ok();
    assert_eq!(state(), "1 mine");
    lab.run("destroy app --yes").ok();
    assert_eq!(state(), "1 packaged 1\n", "the package's own file comes back");
}

#[test]
fn dnf_installs_pins_and_leaves_alone_what_is_there() {
    let lab = Lab::new(1);
    lab.sh(1, DNF_REPOSITORY);
    let version = || lab.sh(1, "rpm -q --qf '%{VERSION}' hello");
    for (packages, expected) in [("hello=1", "1"), ("hello, virtual", "1"), ("hello=2-1", "2"), ("hello=1", "1")] {
        lab.deploy(&format!("steps: {{a: {{nodes: all, packages: [{packages}]}}}}")).ok();
        assert_eq!(version(), expected);
        lab.run("deploy .").ok().says("1 unchanged");
    }
}

/// A node for each manager. Each has `hello` installed, and offers `rival` and `heir`, which cannot be there beside it.
fn lab_with_rivals() -> Lab {
    let lab = Lab::new(2);
    lab.sh(
        1,
        &format!(
            r"{APT_REPOSITORY} build rival 1 'Conflicts: hello, heir\n'; build heir 1 'Conflicts: hello\nReplaces: hello\n'
              echo 'deb [trusted=yes] file:/repo ./' >/etc/apt/sources.list"
        ),
    );
    lab.sh(
        2,
        &format!(
            r"build() {{
                printf 'Name: %s\nVersion: 1\nRelease: 1\nSummary: a test\nLicense: none\nBuildArch: noarch\n%s\n%%description\n%%files\n' $1 $2 >/tmp/$1.spec
                rpmbuild --quiet -bb --define '_rpmdir /offered' /tmp/$1.spec
              }}
              {DNF_REPOSITORY} dnf install --assumeyes hello
              build rival Conflicts:hello,heir; build heir Obsoletes:hello; cp /offered/*/* /repo; createrepo_c --quiet /repo"
        ),
    );
    lab.deploy("steps: {a: {nodes: all, packages: [hello]}}").ok();
    lab
}

/// Which of those three packages each node has.
fn rivals_installed(lab: &Lab) -> [String; 2] {
    let lists = [(1, r"dpkg-query -Wf '${db:Status-Status} ${Package}\n'"), (2, r"rpm -qa --qf 'installed %{NAME}\n'")];
    lists.map(|(node, list)| lab.sh(node, &format!(r"{list} | sed -nE 's/^installed (hello|rival|heir)$/\1/p'")))
}

#[test]
fn a_package_that_would_remove_another_is_refused() {
    let lab = lab_with_rivals();
    for package in ["rival", "heir"] {
        // Each node has a stack of its own, so that one's failure does not cancel the other's task.
        for node in ["n1", "n2"] {
            lab.run(&format!("node label {node} name={node} --yes")).ok();
            let steps = format!("steps: {{a: {{nodes: one, packages: [{package}]}}}}");
            lab.file(
                "stack.yaml",
                format!("name: {package}-{node}\ngroups: {{one: {{select: {{name: {node}}}}}}}\n{steps}"),
            );
            lab.run("deploy .")
                .exits(1)
                .says(&format!("installing {package} would remove hello"))
                .says("pass --allow-removal");
        }
        assert_eq!(rivals_installed(&lab), ["hello\n"; 2]);
    }
}

#[test]
fn with_allow_removal_a_package_takes_the_place_of_another() {
    let lab = lab_with_rivals();
    for package in ["heir", "rival"] {
        lab.stack(&format!("steps: {{a: {{nodes: all, packages: [{package}]}}}}"));
        lab.run("deploy . --allow-removal").ok();
        assert_eq!(rivals_installed(&lab), [format!("{package}\n"), format!("{package}\n")]);
    }
}
