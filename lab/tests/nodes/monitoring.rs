//! Metrics, health and reflection, with the clients that people use for them.

use crate::harness::Lab;

#[test]
fn promtool_accepts_the_metrics_and_none_is_of_one_node() {
    let lab = Lab::new(2);
    lab.add_operator("prometheus", "--role viewer");
    lab.deploy("steps: {a: {nodes: all, files: {/a: {content: a}}}}").ok();
    lab.run("exec --all -- false").exits(1);
    lab.sh(1, "rm /a");
    lab.stop_agent(2);
    let scrape = "curl -fsS --cacert prometheus.toml --cert prometheus.toml https://10.77.0.2:7470/metrics";
    let expected = [
        r#"stoker_stack_drifted_nodes{stack="app"} 1"#,
        r#"stoker_stack_members{health="offline",stack="app"} 1"#,
        r#"stoker_nodes{state="online"} 1"#,
        r#"stoker_runs_total{cause="deploy",stack="app",state="succeeded"} 1"#,
        r#"stoker_task_duration_seconds_count{state="changed"} 2"#,
        r#"stoker_task_duration_seconds_count{state="failed"} 2"#,
    ];
    let _ = lab::command::until("the drift and the loss", || {
        Some(lab.shell(scrape).stdout).filter(|text| expected[..2].iter().all(|line| text.contains(line)))
    });
    let metrics = expected
        .iter()
        .fold(lab.shell(scrape), |metrics, line| metrics.says(&format!("{line}\n")))
        .never_says("n1")
        .never_says("n2");
    let days_left = ["authority", "node", "operator", "server"].map(|of| {
        let series = format!("stoker_certificate_expiry_timestamp_seconds{{of=\"{of}\"}} ");
        let expiry: u64 = metrics.stdout.lines().find_map(|line| line.strip_prefix(&series)).unwrap().parse().unwrap();
        (expiry - std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() + 3600) / 86_400
    });
    assert_eq!(days_left, [30 * 365, 365, 365, 365]);
    lab.shell(&format!(
        "{scrape} >metrics; {}/usr/bin/promtool check metrics <metrics",
        lab::host::unpacked("prometheus").display()
    ))
    .ok();
}

#[test]
fn grpcurl_lists_describes_and_calls_the_api_with_an_operators_file() {
    let lab = Lab::new(1);
    lab.add_operator("vera", "--role viewer");
    let grpcurl = |arguments: &str| {
        lab.shell(&format!("grpcurl -cacert vera.toml -cert vera.toml -key vera.toml 10.77.0.2:7470 {arguments}"))
    };
    grpcurl("list").ok().says("stoker.v1.Operator").says("grpc.health.v1.Health");
    grpcurl("describe stoker.v1.Operator.History").ok().says("A stack's runs, the oldest first");
    assert_eq!(grpcurl("stoker.v1.Operator/ListNodes").ok().json()["nodes"][0]["name"], "n1");
    assert_eq!(grpcurl("grpc.health.v1.Health/Check").ok().json()["status"], "SERVING");
    grpcurl("stoker.v1.Operator/ListTokens").says("PermissionDenied");
    lab.shell("grpcurl -cacert vera.toml 10.77.0.2:7470 list").exits(1).says("needs a certificate");
}
