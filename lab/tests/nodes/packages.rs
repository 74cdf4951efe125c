//! `packages`, with real apt and real dnf, from repositories on the nodes.

use crate::harness::{Lab, UNSTEADY_SYSTEMCTL};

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
    lab.run("logs app").says("Unpacking hello").never_says("\r").never_says("5%");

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

#[test]
fn a_plan_shows_what_the_package_manager_would_do() {
    let lab = lab_with_rivals();
    lab.sh(2, "dnf makecache --refresh");
    lab.stack("steps: {a: {nodes: all, packages: [rival]}}");
    lab.run("plan .")
        .says("the package manager adds rival 1\n")
        .says("the package manager adds rival 1-1\n")
        .says("the package manager removes hello, which needs --allow-removal");
    lab.stack("steps: {a: {nodes: all, packages: [hello=1]}}");
    lab.run("plan .")
        .says("the package manager changes to hello 1\n")
        .says("the package manager changes to hello 1-1\n");
    lab.stack("steps: {a: {nodes: all, packages: [helo]}}");
    lab.run("plan .").says("Unable to locate package helo").says("No match for argument: helo");
    assert_eq!(rivals_installed(&lab), ["hello\n"; 2]);
}

#[test]
fn an_older_version_comes_with_the_older_dependencies_that_it_needs() {
    let lab = Lab::new(2);
    lab.sh(
        1,
        &format!(
            r#"{APT_REPOSITORY} echo 'deb [trusted=yes] file:/repo ./' >/etc/apt/sources.list
               for v in 1 2; do
                 build app $v "Depends: app-common (= $v)\n"; build app-common $v "Depends: app-data (>= $v), app-data (<< $v.1)\n"; build app-data $v
               done"#
        ),
    );
    lab.sh(
        2,
        &format!(
            r#"build() {{
                printf 'Name: %s\nVersion: %s\nRelease: 1\nSummary: a test\nLicense: none\nBuildArch: noarch\n%s\n%%description\n%%files\n' "$@" >/tmp/p.spec
                rpmbuild --quiet -bb --define '_rpmdir /repo' /tmp/p.spec
              }}
              {DNF_REPOSITORY} for v in 1 2; do build app $v "Requires: app-common = $v"; build app-common $v; done; createrepo_c --quiet /repo"#
        ),
    );
    let stack = |version| format!("steps: {{a: {{nodes: all, packages: [app={version}], run: test {version} = 1}}}}");
    lab.deploy(&stack(1)).ok();
    lab.deploy(&stack(2)).exits(1).says("the rollback of app to revision 1 succeeded");
    assert_eq!(lab.sh(1, "dpkg-query -W 'app*' | grep '^app[-\t]' | xargs"), "app 1 app-common 1 app-data 1\n");
    assert_eq!(lab.sh(1, "apt-mark showauto | grep ^app- | xargs"), "app-common app-data\n");
    assert_eq!(lab.sh(2, "rpm -q app app-common | xargs"), "app-1-1.noarch app-common-1-1.noarch\n");
}

#[test]
fn apt_takes_the_nodes_proxy_and_a_failed_update_is_named() {
    let lab = apt_lab();
    // The name resolves nowhere, so only a proxy can serve it.
    lab.sh(1, "echo 'deb [trusted=yes] http://repo.invalid/ ./' >/etc/apt/sources.list; echo 'Acquire::Retries 0;' >/etc/apt/apt.conf.d/retries");
    let stack = "steps: {a: {nodes: all, packages: ['hello:amd64']}}";
    let stack = stack.replace("amd64", lab.sh(1, "dpkg --print-architecture").trim());
    lab.deploy(&stack).exits(1).says("apt-get update failed (Failed to fetch http://repo.invalid/");

    lab.sh(
        1,
        r#"mkdir -p /srv/proxy/http:; ln -s /repo /srv/proxy/http:/repo.invalid
           systemd-run python3 -m http.server --directory /srv/proxy 3128
           printf 'HTTP_PROXY="http://127.0.0.1:3128"\r\n' >/etc/environment"#,
    );
    lab.await_that(1, "curl -s localhost:3128");
    lab.deploy(&stack).ok();
    lab.deploy(&stack).ok().says("1 unchanged");
}

#[test]
fn dnf_5s_lock_is_waited_for() {
    let lab = Lab::new(1);
    lab.sh(1, &format!("{DNF_REPOSITORY} mkdir -p /run/dnf; touch /hold"));
    let script = HOLD_LOCK.replace("/var/lib/dpkg/lock-frontend", "/run/dnf/rpmtransaction.lock");
    let holder = lab.spawn(lab.node(1).command(&["python3", "-c", &script]).unwrap());
    holder.await_text("locked");
    lab.stack("steps: {a: {nodes: all, packages: [hello]}}");
    let deploy = lab.start("deploy .");
    deploy.await_text("waiting for the package manager's lock");
    lab.sh(1, "rm /hold");
    deploy.wait().ok();
}

/// Adds two versions of `daemon`, which starts its service as Debian's packages do, and fails if that does. The
/// service logs its configuration, and does not start while `/taken` names its port.
const DAEMON: &str = r#"
    for version in 1 2; do
      rm -rf /tmp/p; mkdir -p /tmp/p/DEBIAN /tmp/p/etc /tmp/p/lib/systemd/system
      printf 'Package: daemon\nVersion: %s\nArchitecture: all\nMaintainer: Stoker tests\nDescription: a test\n' $version >/tmp/p/DEBIAN/control
      printf 80 >/tmp/p/etc/daemon.conf; echo /etc/daemon.conf >/tmp/p/DEBIAN/conffiles
      printf '%s\n' '[Service]' "ExecStartPre=/bin/sh -c 'echo $version \$\$(cat /etc/daemon.conf) >>/starts; ! cmp -s /etc/daemon.conf /taken'" \
        'ExecStart=/bin/sleep infinity' 'ExecReload=/bin/true' '[Install]' WantedBy=multi-user.target >/tmp/p/lib/systemd/system/daemon.service
      printf '%s\n' '#!/bin/sh -e' 'systemctl daemon-reload; systemctl enable daemon' \
        'if [ "$2" ]; then action=restart; else action=start; fi' "$START" >/tmp/p/DEBIAN/postinst
      chmod +x /tmp/p/DEBIAN/postinst; dpkg-deb --build /tmp/p daemon_$version.deb
      { dpkg-deb --field daemon_$version.deb; echo "Filename: daemon_$version.deb"; echo "Size: $(stat -c %s daemon_$version.deb)"; echo "SHA256: $(sha256sum <daemon_$version.deb | cut -c-64)"; echo; } >>Packages
    done
    printf 80 >/taken; echo 'deb [trusted=yes] file:/repo ./' >/etc/apt/sources.list
"#;

#[test]
fn a_package_does_not_start_a_declared_service_before_its_step() {
    let lab = Lab::new(3);
    let ways = ["invoke-rc.d daemon $action", "deb-systemd-invoke $action daemon.service", "systemctl start daemon"];
    for (node, start) in (1..).zip(ways) {
        lab.sh(node, &format!("START='{start}'; {APT_REPOSITORY} {DAEMON}"));
    }
    lab.sh(2, "printf '#!/bin/sh\nexit 104\n' >/usr/sbin/policy-rc.d; chmod +x /usr/sbin/policy-rc.d");
    let traces =
        |node| lab.sh(node, "cat /usr/sbin/policy-rc.d* 2>&1 || true; find /run/systemd/system -name 'stoker-hold*'");
    let before = [1, 2, 3].map(traces);
    lab.stack(
        "params: {version: {default: 1}}
steps:
  package: {nodes: all, packages: ['daemon={{ params.version }}']}
  between: {nodes: all, run: '! systemctl is-enabled daemon'}
  configuration: {nodes: all, files: {/etc/daemon.conf: {content: '8080'}}}
  service: {nodes: all, settle: 100ms, services: {daemon: {on_change: reload}}}",
    );
    lab.run("deploy .").ok();
    lab.run("deploy . -p version=2").ok();
    // The third package asks for no restart at its upgrade.
    assert_eq!([1, 2, 3].map(|node| lab.sh(node, "cat /starts")), ["1 8080\n2 8080\n", "1 8080\n2 8080\n", "1 8080\n"]);
    assert_eq!([1, 2, 3].map(traces), before);
    lab.run("destroy app --yes").ok();
    assert!((1..=3).all(|node| !lab.holds(node, "systemctl is-active daemon || systemctl is-enabled daemon")));
}

#[test]
fn a_package_that_is_half_configured_is_repaired_and_an_undeclared_service_starts_as_ever() {
    let lab = Lab::new(2);
    for node in [1, 2] {
        lab.sh(node, &format!("START='deb-systemd-invoke $action daemon.service'; {APT_REPOSITORY} {DAEMON}"));
    }
    lab.sh(1, "apt-get update; ! apt-get install -y daemon");
    lab.sh(2, "rm /taken");
    lab.deploy(
        "steps:
  a: {nodes: all, settle: 100ms, when: node.name == 'n1', packages: [daemon], files: {/etc/daemon.conf: {content: '8080'}}, services: [daemon]}
  b: {nodes: all, settle: 100ms, packages: [daemon, hello], services: {other: {exec: [sleep, infinity]}}}",
    )
    .ok();
    assert_eq!(lab.sh(1, "dpkg --audit; tail -1 /starts"), "2 8080\n");
    assert_eq!(lab.sh(2, "cat /starts"), "2 80\n");
}

/// Makes `/usr/lib/app/libz.so.1` anew, as an upgrade of a library does.
const REPLACE_LIBRARY: &str =
    "mkdir -p /usr/lib/app; cp /usr/lib/*-gnu/libz.so.1 /usr/lib/app/new; mv /usr/lib/app/new /usr/lib/app/libz.so.1";

#[test]
fn needrestart_restarts_neither_a_running_step_nor_a_declared_service() {
    let lab = apt_lab();
    lab.sh(
        1,
        &format!(
            r#"{REPLACE_LIBRARY}; apt-get update
               mv /etc/apt/apt.conf.d/99needrestart.disabled /etc/apt/apt.conf.d/99needrestart
               echo '$nrconf{{restart}} = "a"; $nrconf{{kernelhints}} = 0; $nrconf{{ucodehints}} = 0;' >/etc/needrestart/conf.d/as-on-ubuntu.conf
               systemd-run --unit=foreign -E LD_PRELOAD=/usr/lib/app/libz.so.1 sleep infinity"#
        ),
    );
    let preload = "env: {LD_PRELOAD: /usr/lib/app/libz.so.1}";
    let service = format!(
        "a: {{nodes: all, settle: 100ms, services: {{my.app.service: {{exec: [sleep, infinity], {preload}}}}}}}"
    );
    lab.deploy(&format!("steps: {{{service}}}")).ok();
    let pids = || [lab.main_pid(1, "my.app.service"), lab.main_pid(1, "foreign")];
    let [declared, foreign] = pids();

    // A script's own upgrade restarts nothing at all.
    let script = format!(
        "{REPLACE_LIBRARY}; DEBIAN_FRONTEND=noninteractive apt-get install -y other; touch /waiting; until test -e /go; do sleep 0.1; done"
    );
    lab.stack(&format!("steps: {{{service}, b: {{nodes: all, {preload}, run: {script:?}}}}}"));
    let deploy = lab.start("deploy .");
    deploy.await_text("b on n1: running");
    lab.await_that(1, "test -e /waiting");
    assert_eq!(pids(), [declared.clone(), foreign.clone()]);

    // As unattended-upgrades would.
    let printed = lab.sh(1, "DEBIAN_FRONTEND=noninteractive apt-get install -y hello 2>&1; touch /go");
    deploy.wait().ok();
    assert!(printed.contains("stoker-step-"), "needrestart must have seen the step: {printed}");
    assert_eq!(pids()[0], declared);
    assert_ne!(pids()[1], foreign, "{printed}");
}

#[test]
fn a_power_cut_during_an_installation_leaves_no_service_held() {
    let lab = Lab::new(1);
    let start = "test -e /waited || { touch /waited; sync; sleep 1000; }; invoke-rc.d daemon $action";
    lab.sh(1, &format!("START='{start}'; {APT_REPOSITORY} {DAEMON}"));
    lab.stack("steps: {a: {nodes: all, retries: 1, packages: [daemon], files: {/etc/daemon.conf: {content: '8080'}}, services: [daemon]}}");
    let deploy = lab.start("deploy .");
    lab.await_that(1, "test -e /waited");
    lab.node(1).cut_power().unwrap();
    lab.node(1).power_on().unwrap();
    deploy.wait().ok();
    assert_eq!(lab.sh(1, "dpkg --audit; tail -1 /starts; ls /usr/sbin | grep policy-rc || true"), "2 8080\n");
}

#[test]
fn an_upgrade_that_stops_a_running_service_may_start_it_again() {
    let lab = Lab::new(1);
    lab.sh(
        1,
        &format!("START='invoke-rc.d daemon stop; invoke-rc.d daemon $action'; {APT_REPOSITORY} {DAEMON} rm /taken"),
    );
    lab.stack(
        "params: {version: {default: 1}}
steps:
  package:
    nodes: all
    packages: ['daemon={{ params.version }}']
    run: test ! -e /starts || systemctl is-active daemon
  service: {nodes: all, settle: 100ms, services: [daemon]}",
    );
    lab.run("deploy .").ok();
    lab.run("plan . -p version=2").says("if a package asks for it, a later step restarts daemon.service");
    lab.run("deploy . -p version=2").ok();
    assert_eq!(lab.sh(1, "cat /starts"), "1 80\n2 80\n");
}

#[test]
fn a_service_whose_step_never_ran_is_not_taken_for_stokers_own_later() {
    let lab = apt_lab();
    let service = "service: {nodes: all, settle: 100ms, services: [nginx]}";
    lab.deploy(&format!("steps: {{a: {{nodes: all, packages: [hello], run: exit 1}}, {service}}}")).exits(1);
    lab.sh(1, "systemctl enable --now nginx");
    lab.deploy(&format!("steps: {{a: {{nodes: all, packages: [hello]}}, {service}}}")).ok();
    lab.run("destroy app --yes").ok();
    assert!(lab.holds(1, "systemctl is-active nginx && systemctl is-enabled nginx"));
}

#[test]
fn removal_stops_a_packages_daemon_whether_its_socket_or_its_service_was_declared() {
    let lab = Lab::new(2);
    let start = r"printf %s\\n [Socket] ListenStream=7001 [Install] WantedBy=sockets.target >/lib/systemd/system/daemon.socket
        printf %s\\n [Unit] Wants=daemon.socket After=daemon.socket >>/lib/systemd/system/daemon.service
        systemctl daemon-reload; systemctl enable daemon.socket; deb-systemd-invoke start daemon.socket daemon.service";
    for node in [1, 2] {
        lab.sh(node, &format!("START='{start}'; {APT_REPOSITORY} {DAEMON} rm /taken"));
    }
    lab.deploy(
        "steps:
  package: {nodes: all, packages: [daemon]}
  service: {nodes: all, settle: 100ms, services: [\"daemon.{{ ['socket', 'service'][node.index] }}\"], check: {tcp: 7001}}",
    )
    .ok();
    lab.run("destroy app --yes").ok();
    for node in [1, 2] {
        let states = lab.sh(
            node,
            "for ask in is-active is-enabled; do systemctl $ask daemon.socket daemon.service || true; done | xargs",
        );
        assert_eq!(states, "inactive inactive disabled disabled\n", "on node {node}");
    }
}

#[test]
fn a_package_cannot_restart_a_declared_service_while_systemd_gives_no_answer() {
    let lab = Lab::new(1);
    lab.sh(1, &format!("START=true; {APT_REPOSITORY} {DAEMON} rm /taken"));
    lab.stack(
        "params: {version: {default: 1}}
steps: {a: {nodes: all, settle: 100ms, packages: ['daemon={{ params.version }}'], services: [daemon]}}",
    );
    lab.run("deploy .").ok();
    lab.sh(1, UNSTEADY_SYSTEMCTL);
    // It asks the policy what invoke-rc.d would.
    let hook = "PATH=/usr/local/bin:$PATH /usr/sbin/policy-rc.d daemon restart; echo $? >/answer";
    lab.sh(1, &format!(r#"echo 'DPkg::Pre-Invoke {{"{hook}";}};' >/etc/apt/apt.conf.d/hook"#));
    lab.run("deploy . -p version=2").ok();
    assert_eq!(lab.sh(1, "cat /answer; tail -1 /starts"), "101\n2 80\n");
}
