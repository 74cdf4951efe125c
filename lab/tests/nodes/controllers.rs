//! Several controllers on PostgreSQL.

use std::fs;

use lab::cluster::SETTINGS;
use lab::database::{self, Database};
use lab::machine::Machine;

use crate::harness::{GATED, Lab, programs, until};

const STATE: &str = "/var/lib/stoker-controller";

/// The first controller is the leader.
fn shared(nodes: u8) -> Lab {
    let mut lab = Lab::unenrolled(nodes);
    lab.cluster.share().unwrap();
    lab.cluster.enrol(&lab.cluster.nodes, &["role=test"]).unwrap();
    lab
}

fn database(lab: &Lab) -> &Database {
    lab.cluster.database.as_ref().unwrap()
}

fn states(lab: &Lab) -> Vec<String> {
    let listed: serde_json::Value = serde_json::from_str(&lab.run("controllers --json").stdout).unwrap_or_default();
    listed.as_array().into_iter().flatten().map(|controller| controller["state"].as_str().unwrap().into()).collect()
}

/// Makes the operator `NAME`, who knows one controller alone.
pub fn only_at(lab: &Lab, name: &str, machine: &Machine) {
    let mut config: toml::Table = fs::read_to_string(lab.cluster.admin_file()).unwrap().parse().unwrap();
    config["addresses"] = vec![format!("{}:7470", machine.address)].into();
    lab.file(&format!("{name}.toml"), config.to_string());
}

fn is_at(lab: &Lab, node: usize, controller: &Machine) -> bool {
    lab.try_on(lab.node(node), "stoker-agent status")
        .stdout
        .contains(&format!("{}:7470 (controller", controller.address))
}

#[test]
fn the_other_controller_finishes_a_rolling_update_when_the_driver_is_killed() {
    let lab = shared(4);
    let step = "{nodes: all, settle: 0s, rollout: {batch: 1}, env: {V: '{{ params.v }}'}, services: {app: {exec: [sleep, infinity], env: {V: '{{ params.v }}'}}},
        run: 'echo $V $(date +%s%N) >>/runs; seq 3; until [ $V = 1 ] || [ -e /go ]; do sleep 0.05; done; seq 4 6; echo end $(date +%s%N) >>/runs'}";
    lab.stack(&format!("params: {{v: {{}}}}\nsteps: {{work: {step}}}"));
    lab.run("deploy . -p v=1").ok();
    (1..=4).for_each(|node| drop(lab.sh(node, ": >/runs")));
    let deploy = lab.start("deploy . -p v=2");
    let next = |but: usize| {
        lab::command::until("a node's turn", || (1..=4).find(|node| *node != but && lab.holds(*node, "test -s /runs")))
            .unwrap()
    };
    let first = next(0);
    lab.sh(first, "touch /go");
    let logs = lab.start(&format!("logs app -f --node n{}", next(first)));
    logs.await_text("3");

    assert_eq!(states(&lab), ["driving", "relaying"]);
    lab.cluster.controller.cut_power().unwrap();
    (1..=4).for_each(|node| drop(lab.sh(node, "touch /go")));
    deploy.wait().ok().says("4 changed");
    assert_eq!(states(&lab), ["silent", "driving"]);
    assert_eq!(
        Vec::from_iter(logs.wait().ok().stdout.lines().filter_map(|line| line.rsplit(' ').next()?.parse::<u8>().ok())),
        [1, 2, 3, 4, 5, 6]
    );

    // Each node ran it once, and none began before the last had ended.
    let notes = String::from_iter((1..=4).map(|node| lab.sh(node, "cat /runs")));
    let mut notes = Vec::from_iter(notes.lines().map(|line| line.split_once(' ').unwrap()));
    notes.sort_by_key(|(_, time)| *time);
    assert_eq!(Vec::from_iter(notes.iter().map(|(word, _)| *word)), ["2", "end"].repeat(4));
    assert_eq!(lab.history("app"), ["deploy succeeded"; 2]);
    lab.run("events").never_says("offline");
}

#[test]
fn a_controller_that_was_frozen_past_its_lease_changes_nothing_and_starts_nothing() {
    let lab = shared(4);
    let first = &lab.cluster.controller;
    let second = &lab.cluster.others[0];
    let held = (1..=4).find(|node| is_at(&lab, *node, first)).unwrap();
    only_at(&lab, "first", first);
    only_at(&lab, "second", second);
    lab.stack(&format!("steps: {{{GATED}, next: {{nodes: all, run: touch /next}}}}"));
    lab.run("deploy . --detach").ok();
    (1..=4).for_each(|node| lab.await_that(node, "test -e /runs"));

    // It freezes in the middle of the commit that would lead to the node's next step.
    let database = database(&lab).clone();
    let holding = std::thread::spawn(move || database.psql("stoker", "BEGIN; LOCK tasks; SELECT pg_sleep(100)"));
    let count = |which: &str| {
        self::database(&lab).psql("stoker", &format!("SELECT COUNT(*) FROM pg_stat_activity WHERE {which}")).unwrap()
    };
    until("the lock", || count("wait_event = 'PgSleep'") == "1\n");
    lab.sh(held, "touch /go");
    until("the commit to wait", || count("wait_event_type = 'Lock' AND usename = 'stoker'") == "1\n");
    lab.on_controller("pkill -STOP -x controller");
    self::database(&lab)
        .psql("stoker", "SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'PgSleep'")
        .unwrap();
    holding.join().unwrap().unwrap_err();

    until("the takeover", || {
        lab.run_as("second", "controllers").stdout.contains(&format!("{}:7470  driving", second.address))
    });
    let cancel = lab.start("--config second.toml cancel app");
    until("the cancel to be stored", || lab.run_as("second", "events --audit").stdout.contains("cancel app"));
    lab.on_controller("pkill -CONT -x controller");
    cancel.wait().ok().says("was cancelled");

    lab.cluster.nodes.iter().for_each(|node| lab.cluster.await_state(node, "online").unwrap());
    lab.run_as("first", "exec --all -- test ! -e /next").ok();
    until("the first to be heard of", || states(&lab) == ["relaying", "driving"]);
    assert_eq!(lab.history("app"), ["deploy cancelled"]);
    assert_eq!(
        self::database(&lab).psql("stoker", "SELECT COUNT(*) FROM attempts WHERE step_name = 'next'").unwrap(),
        "0\n"
    );
}

#[test]
fn while_the_database_is_away_nothing_is_changed_or_acknowledged_and_afterwards_all_goes_on() {
    let lab = shared(2);
    only_at(&lab, "first", &lab.cluster.controller);
    only_at(&lab, "second", &lab.cluster.others[0]);
    lab.stack(&format!("steps: {{up: {{nodes: all, settle: 0s, services: {{app: {{exec: [sleep, infinity]}}}}}}, {GATED}, last: {{nodes: all, run: touch /last}}}}"));
    let deploy = lab.start("deploy .");
    (1..=2).for_each(|node| lab.await_that(node, "test -e /runs"));
    let service = lab.main_pid(1, "app");
    database(&lab).systemctl("restart").unwrap();
    lab.sh(2, "touch /go");
    lab.await_that(2, "test -e /last");

    database(&lab).systemctl("stop").unwrap();
    lab.sh(1, "touch /go");
    lab.await_agent(1, "the database is unreachable");
    for operator in ["first", "second"] {
        until("a clear refusal", || {
            lab.run_as(operator, "token create --label late=1")
                .exits(1)
                .stderr
                .contains("the database is unreachable, so nothing can be changed")
        });
    }
    lab.await_that(1, "ls /var/lib/stoker-agent/attempts/*/result");
    assert!(!lab.holds(1, "test -e /last"));

    database(&lab).systemctl("start").unwrap();
    deploy.wait().ok().says("6 changed");
    assert_eq!((lab.sh(1, "cat /runs"), lab.main_pid(1, "app")), ("ran\n".into(), service));
    lab.run("token list").ok().never_says("late");
}

#[test]
fn a_fleet_moves_from_sqlite_spreads_over_a_second_controller_and_is_served_alike_by_both() {
    let mut lab = Lab::new(4);
    lab.add_operator("vera", "--role viewer");
    lab.file("data", vec![7; 3 << 20]);
    lab.stack("params: {v: {}}\nsteps: {a: {nodes: all, files: {/data: {source: data}}, env: {V: '{{ params.v }}'}, run: echo version $V}}");
    lab.run("deploy . -p v=1").ok();
    lab.on_controller("controller backup /root/saved --unencrypted");
    let options = lab.cluster.add_database().unwrap();
    let on_first = |script: &str| lab.try_on(&lab.cluster.controller, script);
    on_first(&format!("controller serve {options}")).exits(1).says("has an SQLite database");
    on_first("controller restore /root/saved").ok();
    on_first("controller serve --settings /dev/null").exits(1).says("give its --database");
    on_first("controller serve --state-dir /tmp/other --database postgres://stoker@10.77.0.3/stoker")
        .exits(1)
        .says("certificate");
    on_first(&format!(
        "PGPASSWORD=wrong controller serve --state-dir /tmp/other {}",
        options.split(" --").next().unwrap()
    ))
    .exits(1)
    .says("password authentication failed");
    on_first(&format!("controller serve --state-dir /tmp/other {options}"))
        .exits(1)
        .says("copy the state folder")
        .never_says(database::PASSWORD);
    lab.on_controller("systemctl start stoker-controller");
    lab.cluster.nodes.iter().for_each(|node| lab.cluster.await_state(node, "online").unwrap());
    on_first(&format!("controller restore /root/saved --state-dir /tmp/again {options}"))
        .exits(1)
        .says("has been in use");
    assert_eq!(
        lab.on_controller(&format!("cd {STATE}; rm -r replaced-*; echo *")),
        "admin.toml authority.pem storage.key\n"
    );
    lab.run_as("vera", "logs app").ok().says("version 1");
    lab.run("deploy . -p v=1").ok().says("4 unchanged");

    lab.cluster.add_controller().unwrap();
    let second = &lab.cluster.others[0];
    until("some nodes to move", || (1..=4).any(|node| is_at(&lab, node, second)));
    assert!((1..=4).any(|node| is_at(&lab, node, &lab.cluster.controller)));
    (1..=4).for_each(|node| lab.await_that(node, "grep 10.77.0.4:7470 /var/lib/stoker-agent/identity.json"));
    lab.run("events").never_says("offline");
    assert_eq!(crate::trust::read_token(&lab.cluster.token(&[]).unwrap()).addresses.len(), 2);
    lab.run("operator add dan --role deployer").says("10.77.0.2:7470").says("10.77.0.4:7470");

    // Through the one that relays: files, roles, the audit's address, the page, a backup, and a revocation.
    only_at(&lab, "second", second);
    lab.file("data", vec![8; 3 << 20]);
    lab.run_as("second", "deploy . -p v=2").ok().says("4 changed");
    let forged = "-H 'stoker-caller: 192.0.2.1 0' -H \"stoker-web-url: x\"";
    lab.shell(&format!(
        "grpcurl {forged} -cacert vera.toml -cert vera.toml -key vera.toml 10.77.0.4:7470 stoker.v1.Operator/ListTokens"
    ))
    .says("vera is a viewer");
    lab.shell("curl -s --cacert vera.toml --cert vera.toml https://10.77.0.4:7470/relay/presence")
        .says("for controllers");
    lab.run("events --audit").says("vera from 10.77.0.1: token list").never_says("192.0.2.1");
    let restart_with = |line: &str| {
        second
            .sh(&format!("sed -i '/^w/d' {SETTINGS}; echo '{line}' >>{SETTINGS}; systemctl restart stoker-controller"))
    };
    restart_with("wep = 7471").unwrap_err();
    until("the mistake to be named", || {
        second.sh("journalctl -u stoker-controller | grep 'controller.toml:3: wep: .*`web`'").is_ok()
    });
    until("the start", || restart_with("web = 7471").is_ok());
    let link = lab.run_as("second", "web").ok().says("https://10.77.0.4:7471/").stdout;
    let curl = |options: String| lab.shell(&format!("curl -sS --cacert vera.toml {options}")).ok();
    let pass =
        curl(format!("--data-raw {} https://10.77.0.4:7471/sign-in", link.trim().rsplit('/').next().unwrap())).json();
    curl(format!(
        "--http1.1 -H 'authorization: Bearer {}' https://10.77.0.4:7471/api/nodes?find=n3",
        pass["pass"].as_str().unwrap()
    ))
    .says("10.77.0.13");
    lab.run_as("second", "backup saved --unencrypted").ok();
    lab.run("restore saved --state-dir back").ok();
    lab.run_as("second", "operator revoke admin").ok();
    until("the second's admin.toml", || second.sh("controller nodes").is_ok());
}

#[test]
fn nodes_and_the_command_line_move_on_from_a_controller_that_is_cut_off_or_killed() {
    let mut lab = Lab::unenrolled(4);
    lab.cluster.share().unwrap();
    let first = &lab.cluster.controller;
    let second = &lab.cluster.others[0];
    lab.cluster.enrol(&lab.cluster.nodes[..3], &[]).unwrap();
    lab.file("stack.yaml", "name: app\ngroups: {g: {select: {}}}\nsteps: {a: {nodes: g, run: 'true'}}");
    lab.run("deploy .").ok();

    // The second relays these nodes, and when it is killed they have not been offline since they came.
    let relayed = (1..=3).find(|node| is_at(&lab, *node, second)).unwrap();
    let attached = lab.sh(relayed, "sleep 8; pkill -STOP -x stoker-agent; date -u -d '1 second ago' +%FT%TZ");
    crate::harness::kill(second, "stoker-controller");
    let member = || lab.run("status app --json").json()["nodes"][relayed - 1].clone();
    until("the node to be offline", || member()["health"] == "offline");
    assert!(member()["since"].as_str().unwrap() >= attached.trim(), "{}", member());
    lab.sh(relayed, "pkill -CONT -x stoker-agent");

    // The first still answers, but reaches neither the database nor the second.
    let mut token = crate::trust::read_token(&lab.cluster.token(&[]).unwrap());
    token.addresses.sort();
    let cut = "nft 'add table ip cut; add chain ip cut in { type filter hook input priority 0; }; add rule ip cut in ip saddr { 10.77.0.3, 10.77.0.4 } drop'";
    first.sh(cut).unwrap();
    only_at(&lab, "first", first);
    until("the first to give up", || lab.run_as("first", "nodes").stderr.contains("the database is unreachable"));
    lab.sh(4, &format!("stoker-agent join {}", crate::trust::write_token(&token)));
    (1..=4).for_each(|node| until("the node to move", || is_at(&lab, node, second)));
    lab.run("token create").ok();
    lab.run("exec --all -- hostname").ok().says("n4");
}

#[test]
fn healing_feeds_and_webhooks_act_once_through_a_takeover() {
    let lab = shared(3);
    let hook = "#!/bin/sh\nhead -c $CONTENT_LENGTH >>/got; echo >>/got; printf 'Status: 200 OK\\r\\n\\r\\n'";
    lab.node(1).write("/www/cgi-bin/hook", hook.as_bytes()).unwrap();
    lab.sh(1, "chmod +x /www/cgi-bin/hook; echo 'v: 1' >/www/feed; systemd-run busybox httpd -f -p 81 -h /www");
    lab.await_that(1, "curl -f localhost:81/feed");
    lab.run("feed add f http://10.77.0.11:81/feed --poll 300ms").ok();
    lab.run("webhook add hook http://10.77.0.11:81/cgi-bin/hook --event member.replaced --event feed.changed").ok();
    lab.file("stack.yaml", "name: app\ngroups: {g: {select: {}, count: 2, replace_after: 1s}}\nsteps: {a: {nodes: g, files: {/v: {content: '{{ feeds.f.v }}'}}}}");
    lab.run("deploy .").ok();

    lab.on_controller("systemctl stop stoker-controller");
    until("the takeover", || states(&lab) == ["silent", "driving"]);
    lab.on_controller("systemctl start stoker-controller");
    until("the first to be back", || states(&lab) == ["relaying", "driving"]);
    lab.cluster.nodes.iter().for_each(|node| lab.cluster.await_state(node, "online").unwrap());
    lab.sh(1, "echo 'v: 2' >/www/next; mv /www/next /www/feed");
    lab.await_runs("app", &["deploy succeeded", "feed succeeded"]);
    lab.stop_agent(2);
    lab.await_runs("app", &["deploy succeeded", "feed succeeded", "replace succeeded"]);
    lab.await_that(1, "grep member.replaced /got");
    assert_eq!((lab.sh(1, "wc -l </got"), lab.sh(3, "cat /v")), ("2\n".into(), "2".into()));
}

#[test]
fn the_promise_holds_in_a_short_run_of_chaos_on_postgres() {
    let report = lab::chaos::run(&format!("test-{}-postgres", std::process::id()), 1, 12, true, programs()).unwrap();
    assert!(report.contains("1 frozen controllers") && report.contains("deploy succeeded"), "{report}");
}

#[test]
fn a_refused_call_under_relay_is_in_the_audit_whichever_controller_it_reaches() {
    let lab = shared(0);
    lab.add_operator("vera", "--role viewer");
    let mut expected = Vec::new();
    for controller in lab.cluster.controllers() {
        for (options, path, entry) in [
            ("--cert vera.toml", "presence", "audit.refused vera 10.77.0.1"),
            ("", "web/api/nodes", "audit.turned_away  10.77.0.1"),
        ] {
            let url = format!("https://{}:7470/relay/{path}", controller.address);
            lab.shell(&format!("curl -s --cacert vera.toml {options} {url}")).says("this call is for controllers");
            expected.push(entry);
        }
    }
    let audit = lab.run("events --audit --json").ok().stdout;
    let events = audit.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    let entries = events
        .filter(|event| event["action"] == "relay")
        .map(|event| ["kind", "operator", "address"].map(|field| event[field].as_str().unwrap()).join(" "));
    assert_eq!(Vec::from_iter(entries), expected);
}

#[test]
fn the_database_is_verified_against_the_root_certificate_alone() {
    let lab = shared(0);
    let address = &database(&lab).machine.address;
    fs::copy(database(&lab).machine.on_disk(database::CERTIFICATE), lab.folder().join("right")).unwrap();
    lab.shell(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=other -keyout key -out wrong",
    )
    .ok();
    lab.run("backup saved --unencrypted").ok();

    // With a wrong password, a connection that gets past TLS ends at the login, and changes nothing.
    let trusted = "password authentication failed";
    let distrusted = "invalid peer certificate";
    let cases = [
        ("", "sslmode=require", trusted),
        ("", "sslmode=require&sslrootcert=right", trusted),
        ("", "sslmode=require&sslrootcert=wrong", distrusted),
        ("PGSSLROOTCERT=wrong", "sslmode=require", distrusted),
        ("", "", distrusted),
        ("SSL_CERT_FILE=right", "", trusted),
        ("SSL_CERT_FILE=right", "sslrootcert=system", trusted),
        ("SSL_CERT_FILE=right", "sslmode=verify-ca&sslrootcert=wrong", distrusted),
        ("SSL_CERT_FILE=right", "sslmode=verify-full&sslrootcert=wrong", distrusted),
        ("SSL_CERT_FILE=right", "sslmode=verify-ca", "needs sslrootcert=FILE"),
        ("", "sslmode=prefer&sslrootcert=right", "would not verify"),
        ("PGSSLMODE=verify_full", "", "there is no sslmode"),
    ];
    for (number, (variables, query, expected)) in cases.into_iter().enumerate() {
        let url = format!("postgres://stoker@{address}/stoker?{query}");
        println!("{variables} {url}");
        lab.shell(&format!(
            "{variables} PGPASSWORD=wrong controller restore saved --state-dir state{number} --database '{url}'"
        ))
        .says(expected);
    }
}

#[test]
fn three_controllers_carry_a_run_through_a_failover_of_the_database_and_hand_over_when_they_are_stopped() {
    let mut lab = shared(2);
    lab.cluster.add_controller().unwrap();
    let primary = database(&lab);
    assert_eq!(primary.psql("stoker", "SELECT rolsuper FROM pg_roles WHERE rolname = 'stoker'").unwrap(), "f\n");
    let standby = primary.add_standby(&lab.cluster.site).unwrap();
    let certificates = [primary, &standby].map(|it| it.machine.sh(&format!("cat {}", database::CERTIFICATE)).unwrap());
    let [first_host, second_host] = [&standby, primary].map(|it| &it.machine.address);
    for controller in lab.cluster.controllers() {
        controller.write(database::CERTIFICATE, certificates.concat().as_bytes()).unwrap();
        let name_both = format!("sed -i 's/@{second_host}/@{first_host},{second_host}:5432/' {SETTINGS}");
        controller.sh(&format!("{name_both}; systemctl restart stoker-controller")).unwrap();
    }

    lab.stack(&format!("steps: {{{GATED}, last: {{nodes: all, run: touch /last}}}}"));
    let deploy = lab.start("deploy .");
    (1..=2).for_each(|node| lab.await_that(node, "test -e /runs"));
    primary.machine.cut_power().unwrap();
    (1..=2).for_each(|node| drop(lab.sh(node, "touch /go")));
    lab.await_agent(1, "it only reads, as a standby does");
    standby.psql("postgres", "SELECT pg_promote()").unwrap();
    deploy.wait().ok().says("4 changed");
    assert_eq!([1, 2].map(|node| lab.sh(node, "cat /runs")), ["ran\n"; 2]);

    // The database notes each lease that ends early. One that runs out leaves no note.
    let note = "CREATE TABLE released (term BIGINT); GRANT ALL ON released TO stoker;
        CREATE RULE note AS ON UPDATE TO lease WHERE NEW.expires_at < OLD.expires_at DO ALSO INSERT INTO released VALUES (OLD.term)";
    standby.psql("stoker", note).unwrap();
    let leader = || {
        let listed = || lab.run("controllers").stdout;
        let find = || lab.cluster.controllers().find(|it| listed().contains(&format!("{}:7470  driving", it.address)));
        lab::command::until("a leader", find).unwrap()
    };
    for stopped in 1..=2 {
        leader().sh("systemctl stop stoker-controller").unwrap();
        assert_eq!(standby.psql("stoker", "SELECT COUNT(*) FROM released").unwrap(), format!("{stopped}\n"));
        lab.run("exec --all -- true").ok();
        assert_eq!(states(&lab).iter().filter(|state| *state == "silent").count(), stopped);
    }
}
