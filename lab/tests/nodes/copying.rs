//! `cp` and `logs --service`.

use crate::harness::{Lab, kill};

#[test]
fn a_file_is_copied_both_ways_by_a_deployer_of_its_node_and_a_failed_copy_changes_nothing() {
    let lab = Lab::labelled(&["team=a", "team=b"]);
    lab.add_operator("team-a", "--role deployer --select team=a");
    lab.add_operator("planner", "--role planner");
    lab.shell("head -c 9000001 /dev/urandom >data; chmod 750 data; : >empty").ok();
    let digest = lab.shell("sha256sum <data").ok().stdout[..64].to_owned();

    lab.run_as("team-a", "cp data n1:/srv").ok().says(&digest);
    assert_eq!(lab.sh(1, "stat -c %a /srv/data; sha256sum </srv/data"), format!("750\n{digest}  -\n"));
    assert_eq!(lab.run_as("team-a", "cp n1:/srv/data back --json").ok().json()["sha256"], digest);
    lab.shell("cmp data back").ok();
    lab.sh(1, "chown nobody /srv/data; chmod 640 /srv/data; ln -s data /srv/link");
    lab.run("cp empty n1:/srv/link").ok();
    assert_eq!(lab.sh(1, "stat -c '%a %U %s' /srv/data; readlink /srv/link"), "640 nobody 0\ndata\n");
    lab.run("events --audit").says("cp n1:/srv: to the node").says("cp n1:/srv/data: from the node");

    lab.run_as("team-a", "cp n2:/etc/shadow .").exits(1).says("team=a");
    lab.run_as("planner", "cp n1:/etc/shadow .").exits(1).says("is for deployers");
    lab.run_as("planner", "cp data n1:/srv/").exits(1).says("is for deployers");
    lab.run("cp n1:/no/such back").exits(1).says("n1: /no/such: No such file");
    lab.run("cp n1:/dev/zero back").exits(1).says("not a regular file");
    lab.run("cp n1:/etc back").exits(1).says("is a folder");
    lab.run("cp data n1:/no/such/").exits(1).says("cannot write in /no/such");
    lab.run("cp n3:/etc/hosts back").exits(2).says("n3");
    lab.sh(1, "mkdir /small; mount -t tmpfs -o size=1m none /small; echo old >/small/data");
    lab.run("cp data n1:/small").exits(1).says("No space left");
    assert_eq!(lab.sh(1, "ls -A /small; cat /small/data"), "data\nold\n");
    lab.stop_agent(2);
    lab.run("cp n2:/etc/hosts back").exits(1).says("n2 is offline");
    lab.shell("cmp data back; ! ls -A | grep stoker-cp").ok();
}

#[test]
fn a_services_journal_comes_from_every_node_without_secrets_and_is_followed_through_restarts() {
    let lab = Lab::new(2);
    lab.stack(
        "params: {token: {secret: true}}
steps:
  serve:
    nodes: all
    settle: 0s
    services: {talk: {exec: [sh, -c, 'touch /say; printenv TOKEN; exec tail -f /say'], env: {TOKEN: '{{ params.token }}'}}}",
    );
    lab.run("deploy . -p token=open-sesame").ok();
    let say = |node, word: &str| {
        lab.sh(node, &format!("echo {word} >>/say"));
        lab.await_that(node, &format!("journalctl -u talk | grep {word}"));
    };
    [(2, "first"), (1, "second"), (2, "third")].into_iter().for_each(|(node, word)| say(node, word));

    let logs = lab.run("logs app --service talk --since 1h").ok().says("n1 talk | ***").never_says("sesame").stdout;
    let last: Vec<_> = logs.lines().rev().take(3).map(|line| line.split_once(' ').unwrap().1).collect();
    assert_eq!(last, ["n2 talk | third", "n1 talk | second", "n2 talk | first"]);
    lab.run("logs app --service talk.service --node n1").ok().says("second").never_says("n2");
    lab.run("logs app --service takl").exits(2).says("app has no service takl; it has talk.service");
    lab.add_operator("viewer", "--role viewer");
    lab.run_as("viewer", "logs app --service talk").exits(1).says("is for deployers");

    let following = lab.start("logs app --service talk -f");
    following.await_text("third").await_text("second");
    lab.stop_agent(1);
    lab.run("logs app --service talk").exits(1).says("n1 is offline").says("third");
    say(1, "meanwhile");
    lab.sh(1, "systemctl start stoker-agent");
    following.await_text("meanwhile");
    kill(&lab.cluster.controller, "stoker-controller");
    say(2, "afterwards");
    let printed = following.await_text("afterwards").printed();
    assert_eq!(["first", "second", "meanwhile"].map(|word| printed.matches(word).count()), [1; 3], "{printed}");
    drop(following);
    lab.await_that(2, "! pgrep journalctl");
}
