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
        format!("attempt 1\n*** {MARKUP}\nthe end\nstoker: the script exited with status 1")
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
    browser.await_text("main", "controller node resume n2");
    browser.click("main", "1 awaiting promotion");
    browser.await_that("document.querySelector('tbody').innerText.match(/^n\\d/gm).join() == 'n2'");
    browser.click("nav", "Stacks");
    browser.await_text("main", "revision 1 awaits promotion");
    browser.click("main", "next");
    browser.await_text("main", "controller promote next 1");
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

const PAGE: &str = "https://10.77.0.2:7471/#";

fn with_page(lab: Lab) -> (Lab, Browser) {
    lab.cluster.serve_with("--web :7471").unwrap();
    let mut browser = Browser::start(&lab);
    browser.open(&lab.run("web").ok().stdout);
    browser.await_text("#who", "admin");
    (lab, browser)
}

/// A condition: the log's box shows a line with this text.
fn in_sight(text: &str) -> String {
    format!(
        "[...log.querySelectorAll('div div div')].some((line) => line.innerText == '{text}'
            && line.getBoundingClientRect().top >= log.getBoundingClientRect().top
            && line.getBoundingClientRect().bottom <= log.getBoundingClientRect().bottom)"
    )
}

const LONG_LOG: &str = r"
seq -f 'line %g' 50000
printf '10%%\r50%%\r100%%\r\n\033[31mred\nstill red\033[0m plain\n'
for mark in first second; do until [ -e /$mark ]; do sleep 0.05; done; echo $mark; done
exit 1
";

#[test]
fn a_long_log_opens_at_its_end_is_followed_and_searched_and_keeps_its_place_over_a_break() {
    let (lab, mut browser) = with_page(Lab::new(1));
    lab.file("work.sh", LONG_LOG);
    lab.stack("steps: {work: {nodes: all, script: work.sh}}");
    lab.run("deploy . --detach").ok();
    browser.click("main", "running");
    browser.click(".grid", "running");
    browser.await_that(&in_sight("still red plain"));
    assert!(browser.text("#log").ends_with("line 50000\n100%\nred\nstill red plain"));
    assert_eq!(browser.evaluate("[...log.querySelectorAll('.red')].map((it) => it.innerText).join()"), "red,still red");
    browser.await_that("log.querySelectorAll('div').length < 1000");
    lab.sh(1, "touch /first");
    browser.await_that(&in_sight("first"));

    browser.type_into("input", "LINE 2345");
    browser.await_text("[role=status]", "11 of 11 lines");
    browser.press("Enter");
    browser.await_that(&in_sight("line 23458"));
    kill(&lab.cluster.controller, "stoker-controller");
    lab.sh(1, "touch /second");
    browser.await_text("main", "failed");
    browser.await_that(&in_sight("line 23458"));
    browser.click("main", "Follow");
    browser.await_text("#log", "first\nsecond\nstoker: the script exited");
    browser.type_into("input", "line 50000");
    browser.await_text("[role=status]", "1 of 1 lines");
    assert!(browser.errors.is_empty(), "{:?}", browser.errors);
}

const LONG_NODE: &str = "ip-10-0-0-15.eu-central-1.compute.internal";
const LONG_STACK: &str = "customer_facing_payment_gateway_eu_central_1";

#[test]
fn long_names_hide_nothing_on_a_phone_and_a_rolled_back_update_leads_to_its_failure() {
    let lab = Lab::unenrolled(1);
    lab.sh(1, &format!("stoker-agent join --name {LONG_NODE} {}", lab.run("token create").ok().stdout));
    let (lab, mut browser) = with_page(lab);
    browser.set_width(390);
    let files =
        (1..=6).map(|number| format!("/srv/a_rather_long_folder_name/and_another_below_it/{number}: {{content: x}}"));
    lab.file(
        "stack.yaml",
        format!(
            "name: {LONG_STACK}\ngroups: {{all: {{select: {{}}}}}}\nparams: {{status: {{}}}}\nsteps:
  install_and_configure_the_payment_gateway_service:
    {{nodes: all, env: {{STATUS: '{{{{ params.status }}}}'}}, run: exit $STATUS, files: {{{}}}}}",
            Vec::from_iter(files).join(", ")
        ),
    );
    lab.run("deploy stack.yaml -p status=0").ok();
    lab.run("deploy stack.yaml -p status=1").exits(1);
    lab.sh(1, "rm /srv/*/*/?");
    let fits = "[document.documentElement, ...document.querySelectorAll('.card')].every((it) => it.scrollWidth <= it.clientWidth)";

    browser.await_text("main", "drifted");
    browser.await_that(fits);
    browser.click("main", "rolled back");
    browser.await_text("h1", "deploy, revision 2");
    browser.await_that("document.querySelector('.grid td').getBoundingClientRect().right < 390");
    browser.await_that(
        "[...document.querySelectorAll('.timeline :is(small, strong)')].every((it) => it.clientWidth > 120)",
    );
    browser.click(".grid", LONG_NODE);
    browser.await_text("main", "and_another_below_it/6 was deleted");
    browser.await_that(fits);
    browser.click("main", LONG_STACK);
    browser.await_text("main", "Revision 1 is live.");
    browser.await_that(fits);
}

#[test]
fn the_keyboard_keeps_its_place_and_so_do_back_and_a_link_that_is_opened_too_early() {
    let (lab, mut browser) = with_page(Lab::new(1));
    browser.click("#who", "Sign out");
    browser.open(&format!("{PAGE}/stacks/app"));
    browser.await_that("sessionStorage.length == 1 && Object.values(sessionStorage)[0] == '#/stacks/app'");
    browser.open(&lab.run("web").ok().stdout);
    browser.await_text("main .notice", "app");
    lab.stack("steps: {work: {nodes: all, run: 'until [ -e /go ]; do sleep 0.05; done'}}");
    lab.run("deploy . --detach").ok();
    browser.await_text("main", "History");

    browser.type_into("input", "n1");
    browser.click("main", "running");
    browser.await_text(".grid", "running");
    browser.type_into("input", "");
    browser.press("Tab");
    browser.press("Tab");
    browser.await_text(":focus", "running");
    lab.sh(1, "touch /go");
    browser.await_text("a:focus", "changed");
    browser.press("Enter");
    browser.await_text("h1", "work on n1");
    browser.evaluate("history.go(-2)");
    browser
        .await_that("document.querySelector('h1').innerText == 'app' && document.querySelector('input').value == 'n1'");
}

#[test]
fn every_tab_follows_a_sign_in_and_a_finished_run_goes_with_a_revocation() {
    let (lab, mut browser) = with_page(Lab::new(1));
    lab.deploy("steps: {work: {nodes: all, run: 'true'}}").ok();
    browser.click("main", "succeeded");
    browser.await_text(".grid", "changed");

    lab.add_operator("vera", "--role viewer");
    let first = browser.new_tab();
    browser.open(&lab.run_as("vera", "web").ok().stdout);
    browser.await_text("#who", "vera");
    browser.switch_to(first);
    browser.await_text("#who", "vera");
    browser.await_text(".grid", "changed");

    lab.on_controller("systemctl kill --signal STOP stoker-controller");
    browser.await_that("!stale.hidden");
    lab.on_controller("systemctl kill --signal CONT stoker-controller");
    browser.await_that("stale.hidden");
    lab.run("operator revoke vera").ok();
    browser.await_text("main", "has been revoked");
}

#[test]
fn values_and_activity_show_no_secret_and_only_what_the_operator_may_see() {
    let (lab, mut browser) = with_page(Lab::labelled(&["team=a", "team=b"]));
    lab.stack(
        "params: {colour: {}, word: {secret: true}}
steps: {work: {nodes: all, run: 'true'}}
outputs: {plain: '{{ params.colour }}-ish', hidden: '{{ params.word }}'}",
    );
    lab.run("deploy . -p colour=mauve -p word=sesame").ok();
    lab.run("run . --name tidy -p colour=a -p word=sesame").ok();
    lab.run("exec --node n2 -- uname").ok();
    browser.click("main", "app");
    browser.click("main", "Parameters and outputs");
    browser.await_text("main", "mauve-ish");
    assert!(browser.text("main").contains("colour") && !browser.text("main").contains("sesame"));

    browser.click("nav", "Activity");
    browser.await_text("main", "run.ended");
    browser.click("main", "Commands and jobs");
    browser.await_text("main", "the job tidy");
    browser.await_text("main", "the command uname");
    browser.click("main", "Audit");
    browser.type_into("input", "EXEC n2");
    browser.await_that("document.querySelectorAll('tbody tr').length == 1");

    lab.add_operator("vera", "--role viewer");
    browser.open(&lab.run_as("vera", "web").ok().stdout);
    browser.await_text("#who", "vera");
    browser.open(&format!("{PAGE}/values/app"));
    browser.await_text("main", "need the role planner");
    assert!(!browser.text("main").contains("colour"));

    lab.add_operator("ann", "--role deployer --select team=a");
    browser.open(&lab.run_as("ann", "web").ok().stdout);
    browser.await_text("#who", "ann");
    for (page, title) in
        [("commands", "Commands and jobs"), ("audit?find=exec", "Audit"), ("events?find=tidy", "Events")]
    {
        browser.open(&format!("{PAGE}/activity/{page}"));
        browser.await_that(&format!(
            "document.title.startsWith('{title}') && main.innerText.includes('Nothing was found.')"
        ));
    }
    browser.open(&format!("{PAGE}/values/app"));
    browser.await_text("main .notice", "team=a");
    assert!(browser.errors.is_empty(), "{:?}", browser.errors);
}

#[test]
fn diffs_of_revisions_and_of_drift_show_what_a_plan_would_and_no_secret() {
    let (lab, mut browser) = with_page(Lab::new(2));
    let stack = |script: &str, last_step: &str| {
        lab.stack(&format!(
            "params: {{colour: {{}}, word: {{secret: true}}, plain: {{}}}}
steps:
  first: {{nodes: all, run: 'echo made > $STOKER_OUTPUTS/token', outputs: [token]}}
  work:
    nodes: all
    env: {{WORD: '{{{{ params.word }}}}'}}
    run: {script}
    files:
      /etc/app.conf: {{content: \"colour={{{{ params.colour }}}}\\nplain={{{{ params.plain }}}}\\n{{{{ steps.first.outputs.token[0] }}}}\\n\"}}
      /etc/app.key: {{content: '{{{{ params.word }}}}'}}
      /etc/app.pin: {{content: 'pin-{{{{ params.colour }}}}', secret: true}}
      /etc/app.txt: {{source: app.txt}}
  {last_step}: {{nodes: all, once_per: '1', run: 'true'}}"
        ));
    };
    stack("echo one", "early");
    lab.file("app.txt", "first text\n");
    lab.run("deploy . -p colour=mauve -p word=sesame -p plain=sesame").ok();
    stack("echo two", "late");
    lab.file("app.txt", "second text\n");
    lab.run("deploy . -p colour=teal -p word=barley -p plain=other --allow-removal").ok();

    let shows = |browser: &mut Browser, texts: &[&str]| {
        texts.iter().for_each(|text| browser.await_text("main", text));
        let page = browser.text("main");
        assert!(["sesame", "barley", "pin-"].iter().all(|secret| !page.contains(secret)), "{page}");
    };
    browser.click("main", "app");
    browser.click("main", "Diff from revision 1");
    let files = ["-colour=mauve", "+colour=teal", "-plain=***", "+second text", "/etc/app.pin (secret, not shown)"];
    shows(&mut browser, &files);
    shows(
        &mut browser,
        &[
            "-echo one",
            "+WORD=(a new secret)",
            "late on n1, n2\n\nadd the step\n\nrun the script once for \"1\"",
            "early on n1, n2\n\nremove the step",
        ],
    );
    browser.open(&format!("{PAGE}/diff/app/1/3"));
    browser.await_text("main .notice", "app has no revision 3");

    lab.sh(2, "echo by-hand barley >> /etc/app.conf; echo pin-by-hand > /etc/app.pin");
    browser.open(&format!("{PAGE}/nodes/n2"));
    browser.await_text("main", "/etc/app.pin");
    browser.click("main", "Diff of the drift");
    shows(&mut browser, &["work on n2", "-by-hand ***", "/etc/app.pin (secret, not shown)"]);
    assert!(lab.holds(2, "grep by-hand /etc/app.conf"));

    for (operator, options, of_revisions, of_drift) in [
        ("paul", "--role planner", "need the role deployer", "paul is a planner"),
        ("vera", "--role viewer", "vera is a viewer", "vera is a viewer"),
        ("ann", "--role deployer --select team=a", "team=a", "team=a"),
    ] {
        lab.add_operator(operator, options);
        browser.open(&lab.run_as(operator, "web").ok().stdout);
        browser.await_text("#who", operator);
        for (page, text) in [("diff/app/1/2", of_revisions), ("drift/app/n2", of_drift)] {
            browser.open(&format!("{PAGE}/{page}"));
            browser.await_that(&format!(
                "document.title.startsWith('{}')",
                if page.starts_with("diff") { "Rev" } else { "Drift" }
            ));
            browser.await_text("main .notice", text);
            let shown = browser.text("main");
            assert!(!shown.contains("colour") && !shown.contains("by-hand"), "{shown}");
            assert_eq!(shown.contains("change /etc/app.conf"), (operator, page) == ("paul", "diff/app/1/2"));
        }
    }
    assert!(browser.errors.is_empty(), "{:?}", browser.errors);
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
