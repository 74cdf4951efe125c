//! A file's `unpack`.

use super::{Contract, Revision, SERVE, sha256, step};
use crate::harness::Lab;

fn unpacking(lab: &Lab, name: &str) -> String {
    let digest = sha256(lab, &format!("/www/{name}"));
    format!("files: {{/opt/app: {{url: 'http://127.0.0.1:8000/{name}', sha256: '{digest}', unpack: {{strip: 1}}}}}}")
}

#[test]
fn an_archive_meets_the_contract() {
    let lab = Lab::new(1);
    lab.sh(
        1,
        &format!(
            "{SERVE}; cd /tmp; mkdir -p app/bin; echo one >app/bin/run; touch app/old; tar -czf /www/1.tgz app
        rm app/old; echo two >app/bin/run; python3 -m zipfile -c /www/2.zip app"
        ),
    );
    Contract {
        probe: "ls -A /opt /opt/app; cat /opt/app/bin/run",
        first: Revision { parts: &unpacking(&lab, "1.tgz"), state: "/opt: app /opt/app: bin old one" },
        second: Revision { parts: &unpacking(&lab, "2.zip"), state: "/opt: app /opt/app: bin two" },
        planned: "into /opt/app",
        tamper: "echo patched >/opt/app/bin/run",
        drift: "/opt/app/bin/run was changed",
        removed: "/opt:",
    }
    .verify(&lab);
}

const MAKE_ARCHIVES: &str = r#"
import io, tarfile
def archive(name, *entries):
    with tarfile.open('/www/' + name, 'w:xz', preset=0) as tar:
        for path, content in entries:
            info = tarfile.TarInfo(path)
            if isinstance(content, str):
                info.type, info.linkname = tarfile.SYMTYPE, content
                tar.addfile(info)
            else:
                info.size = len(content)
                tar.addfile(info, io.BytesIO(content))
archive('good', ('app/run', b'good'))
archive('upwards', ('app/run', b'bad'), ('app/../../../escaped', b'x'))
archive('linked', ('app/run', b'bad'), ('app/out', '/'), ('app/out/escaped', b'x'))
archive('huge', ('app/run', bytes(300 << 20)))
archive('torn', ('app/run', b'bad'), ('app/rest', open('/bin/bash', 'rb').read()))
open('/www/torn', 'r+').truncate(100000)
"#;

#[test]
fn an_archive_that_escapes_or_is_too_large_or_torn_leaves_the_folder_as_it_was() {
    let lab = Lab::new(1);
    lab.sh(1, &format!("{SERVE}\npython3 - <<'END'{MAKE_ARCHIVES}END"));
    lab.deploy(&step(&unpacking(&lab, "good"))).ok();
    let inode = lab.sh(1, "stat -c %i /opt/app/run");
    for name in ["upwards", "linked", "huge", "torn"] {
        lab.deploy(&step(&unpacking(&lab, name))).exits(1).says("cannot unpack the archive for /opt/app");
        assert_eq!(lab.sh(1, "test ! -e /escaped; ls -A /opt; cat /opt/app/run"), "app\ngood", "{name}");
        assert_eq!(lab.sh(1, "stat -c %i /opt/app/run"), inode, "{name}");
    }
}

#[test]
fn an_archive_beside_the_stack_restarts_its_service_and_keeps_what_the_service_wrote() {
    let lab = Lab::new(1);
    lab.stack(&step("files: {/opt/app: {source: app.tar, unpack: true}}, services: {app: {exec: [sleep, infinity]}}"));
    lab.shell("echo one >version; tar -cf app.tar version; controller deploy .").ok();
    let pid = lab.main_pid(1, "app");
    lab.sh(1, "echo data >/opt/app/upload");
    lab.run("plan . --exit-code").ok();
    lab.shell("echo two >version; tar -cf app.tar version; controller deploy .").ok();
    assert_ne!(lab.main_pid(1, "app"), pid);
    assert_eq!(lab.sh(1, "cat /opt/app/*"), "data\ntwo\n");
    lab.run("destroy app --yes").ok();
    assert_eq!(lab.sh(1, "cat /opt/app/*"), "data\n");

    lab.stack(&step("files: {/etc: {source: app.tar, unpack: true}}"));
    lab.run("plan .").says("an archive needs a folder of its own");
    lab.run("deploy .").exits(1).says("an archive needs a folder of its own");
}

#[test]
fn the_draft_of_an_unpacking_that_never_finished_goes_with_the_step() {
    let lab = Lab::new(1);
    lab.file("app.tar", "no archive");
    lab.deploy(&step("files: {/opt/app: {source: app.tar, unpack: true}}")).exits(1);
    // As a power cut leaves it.
    lab.sh(1, "mkdir -p /opt/.stoker-draft-app/draft");
    lab.run("destroy app --yes").ok();
    assert_eq!(lab.sh(1, "ls -A /opt"), "");
}

#[test]
fn a_rejected_archive_leaves_the_service_its_folder_and_a_folder_can_become_a_file() {
    let lab = Lab::new(1);
    let make =
        "for v in 1 2 5; do mkdir $v; echo $v >$v/index.html; done; touch 1/conf 5/new; mkdir 2/conf; touch 2/conf/a";
    lab.shell(&format!("{make}; for v in 1 2 5; do tar -C $v -cf $v.tar .; done")).ok();
    let deploy = |version: u8| {
        lab.deploy(&step(&format!(
            "files: {{/opt/x: {{source: {version}.tar, unpack: true}}}}, validate: 'touch /opt/x/by-{version}; ! grep 5 /opt/x/index.html',
            services: {{x: {{exec: [busybox, httpd, -f, -p, '9200', -h, /opt/x]}}}}"
        )))
    };
    for version in [1, 2, 1] {
        deploy(version).ok();
        lab.await_that(1, &format!("curl -fs 127.0.0.1:9200 | grep {version}"));
    }
    let process = lab.main_pid(1, "x");
    deploy(5).exits(1).says("the step's files were put back");
    assert_eq!((lab.sh(1, "curl -fs 127.0.0.1:9200").as_str(), lab.main_pid(1, "x")), ("1\n", process));
    assert_eq!(lab.sh(1, "ls -A /opt /opt/x | xargs"), "/opt: x /opt/x: by-1 by-2 by-5 conf index.html\n");
}

#[test]
fn a_link_in_the_place_of_an_archives_empty_folder_outlasts_an_upgrade() {
    let lab = Lab::new(1);
    lab.stack(&step("files: {/opt/app: {source: app.tar, unpack: true}, /opt/app/logs: {link: /var/log}}"));
    for version in ["one", "two"] {
        lab.shell(&format!(
            "mkdir -p logs; echo {version} >version; tar -cf app.tar version logs; controller deploy ."
        ))
        .ok();
    }
    assert_eq!(lab.sh(1, "cat /opt/app/version; readlink /opt/app/logs"), "two\n/var/log\n");
    lab.run("plan . --exit-code").ok();
}

#[test]
fn a_path_inside_an_archive_follows_the_release_once_the_step_does_not_replace_it() {
    let lab = Lab::new(1);
    let deploy = |release: &str, paths: &str| {
        lab.stack(&step(&format!("files: {{/opt/app: {{source: app.tar, unpack: true}}, {paths}}}")));
        let archive = format!(
            "printf '{release}\\nport={release}\\n' >conf; echo {release} >page; tar --mtime @0 -cf app.tar conf page"
        );
        lab.shell(&format!("{archive}; controller deploy .")).ok();
        lab.run("plan . --exit-code").ok();
        lab.sh(1, "cd /opt/app; cat conf page | xargs")
    };
    let both = "/opt/app/conf: {lines: [{line: port=2, match: ^port=}]}, /opt/app/page: {content: ours}";
    assert_eq!(deploy("one", both), "one port=2 ours\n");
    assert_eq!(deploy("two", both), "two port=2 ours\n");
    let folder = lab.sh(1, "stat -c %i /opt/app");
    assert_eq!(deploy("two", ""), "two port=two two\n");
    assert_eq!(lab.sh(1, "stat -c %i /opt/app; find /var/lib/stoker-agent/backups -type f"), folder);
}

#[test]
fn a_rejected_release_leaves_nothing_in_the_records_of_the_paths_inside_it() {
    let lab = Lab::new(1);
    let deploy = |release: &str, paths: &str| {
        lab.stack(&step(&format!("files: {{/opt/app: {{source: app.tar, unpack: true}}, {paths}}}")));
        lab.shell(&format!(
            "echo {release} | tee conf >page; tar --mtime @0 -cf app.tar conf page; controller deploy ."
        ))
    };
    let both = "/opt/app/conf: {lines: [ours], validate: [grep, -q, good, '%s']}, /opt/app/page: {content: ours}";
    deploy("good-1", "").ok();
    deploy("good-2", both).ok();
    let folder = lab.sh(1, "stat -c %i /opt/app");
    deploy("bad", both).exits(1).says("did not pass its `validate`");
    deploy("good-2", "").ok();
    assert_eq!(lab.sh(1, "stat -c %i /opt/app; cat /opt/app/conf /opt/app/page"), format!("{folder}good-2\ngood-2\n"));
    lab.run("plan . --exit-code").ok();
}
