//! The web page, in a real browser.

use crate::browser::Browser;
use crate::harness::{Lab, kill};

const MARKUP: &str = "<script>document.title='run'</script><img src=x onerror=document.title='run'>";

#[test]
fn a_browser_signs_in_watches_a_run_fail_and_reads_its_log_as_text() {
    let lab = Lab::labelled(&["role=test", "note=<b>bold</b>"]);
    lab.run("web").exits(2).says("serve --web");
    lab.cluster.serve_with("--web :7471").unwrap();
    lab.add_operator("vera", "--role viewer");
    lab.file(
        "work.sh",
        format!("echo \"$WORD {MARKUP}\"; until [ -e /go ]; do sleep 0.05; done; echo the end; test $(hostname) = n1"),
    );
    lab.stack(
        "params: {word: {secret: true}}
steps:
  work: {nodes: all, script: work.sh, env: {WORD: '{{ params.word }}'}}
  after: {nodes: all, needs: work, run: 'true'}",
    );
    lab.run("deploy . -p word=sesame --detach").ok();

    let mut browser = Browser::start(&lab);
    browser.open("https://10.77.0.2:7471/#/stacks/app");
    browser.await_text("main", "controller web");
    assert!(!browser.text("body").contains("app"));
    browser.open(&lab.run_as("vera", "web").ok().stdout);
    browser.click("main", "running");
    browser.await_text(".grid tbody tr:last-child", "► running");
    browser.await_text(".grid tbody tr:first-child", "► running");
    lab.sh(1, "touch /go");
    browser.await_text(".grid tbody tr:first-child", "✓ changed");
    browser.await_text(".grid tbody tr:first-child", "needs the step work on all of its nodes");

    browser.click(".grid tbody tr:last-child", "running");
    browser.await_text("#log", &format!("*** {MARKUP}"));
    kill(&lab.cluster.controller, "stoker-controller");
    lab.sh(2, "touch /go");
    browser.await_text("#log", "the end");
    browser.click("main", "deploy, revision 1");
    browser.await_text(".grid tbody tr:first-child", "n2");
    browser.await_text(".timeline", "✕ failed");
    browser.click(".grid", "✕ failed");
    browser.await_text("#log", "exited with status 1");
    assert_eq!(
        browser.text("#log"),
        format!("attempt 1\n*** {MARKUP}\nthe end\nstoker: the script exited with status 1\n")
    );
    browser.click("nav", "Nodes");
    browser.await_text("main", "note=<b>bold</b>");
    assert_eq!(
        browser.evaluate("[document.title, document.querySelectorAll('main :is(script, img, b)').length].join()"),
        "Nodes · Stoker,0"
    );
    browser.click("main", "n1");
    browser.await_text("main", "os_version");
    browser.click("main", "app");
    browser.await_text("main", "first deployment");

    lab.stack("steps: {after: {nodes: all, run: 'true'}}");
    lab.run("deploy . --name next --limit n1").exits(4);
    lab.run("node drain n2").ok();
    browser.click("nav", "Nodes");
    browser.await_text("main", "online ‖ drained");
    browser.click("nav", "Stacks");
    browser.await_text("main", "revision 1 awaits promotion");
    browser.click("main", "next");
    browser.await_text("main", "controller promote next");
    browser.click("main", "awaiting promotion");
    browser.await_text(".grid", "awaits promotion");
    browser.click("main", "next");
    browser.await_text("main", "History");

    lab.run("operator revoke vera").ok();
    browser.await_text("main", "has been revoked");
    assert!(!browser.text("body").contains("app"));
    assert!(browser.errors.is_empty(), "{:?}", browser.errors);
    assert!(browser.requests.iter().all(|url| url.starts_with("https://10.77.0.2:7471/")), "{:?}", browser.requests);
}

#[test]
fn nothing_is_served_without_a_pass_or_in_the_clear_beyond_loopback() {
    let lab = Lab::labelled(&["team=a", "team=b"]);
    lab.cluster.serve_with("--web 10.77.0.2").unwrap();
    lab.add_operator("ann", "--role viewer --select team=a");
    lab.deploy("steps: {a: {nodes: all, run: 'true'}}").ok();
    let run = lab.run("status app --json").json()["run"].as_str().unwrap().to_owned();
    let curl = |options: &str, path: &str| {
        lab.shell(&format!("curl -sS --cacert ann.toml {options} https://10.77.0.2:7471/{path}")).ok()
    };
    let of_app =
        ["stacks/app".into(), format!("runs/{run}"), format!("runs/{run}/a/n1"), format!("runs/{run}/a/n1/log")];
    for path in ["session", "stacks", "nodes", "nodes/n1"].map(String::from).iter().chain(&of_app) {
        assert_eq!(
            curl("-H 'authorization: Bearer a.b'", &format!("api/{path}")).stdout,
            "the page is not signed in\n"
        );
    }
    assert_ne!(lab.shell("curl -s http://10.77.0.2:7471/").status, Some(0));

    let code = lab
        .run_as("ann", "web")
        .ok()
        .stdout
        .trim()
        .rsplit('/')
        .next()
        .map(|code| format!("--data-raw {code}"))
        .unwrap();
    let pass = format!("-H 'authorization: Bearer {}'", curl(&code, "sign-in").json()["pass"].as_str().unwrap());
    curl(&code, "sign-in").says("has been used");
    curl(&pass, "api/nodes").says("n1").never_says("n2").never_says("app");
    for path in of_app {
        curl(&pass, &format!("api/{path}")).says("you are confined");
    }
    lab.run("events --audit")
        .says("ann from 10.77.0.1: web sign-in\n")
        .says("ann from 10.77.0.1: web /api/stacks/app: you are confined");

    lab.on_controller("cd /etc; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=own -addext subjectAltName=IP:127.0.0.1 -keyout - -out - >own.pem");
    lab.cluster.serve_with("--web 127.0.0.1 --web-certificate /etc/own.pem").unwrap();
    lab.on_controller("curl -fs --cacert /etc/own.pem https://127.0.0.1:7471/app.js");
    lab.cluster.serve_with("--web 127.0.0.1").unwrap();
    lab.run("web").says("http://127.0.0.1:7471/#/sign-in/");
    assert!(lab.on_controller(&format!("curl -fs {pass} http://127.0.0.1:7471/api/nodes")).contains("n1"));
}
