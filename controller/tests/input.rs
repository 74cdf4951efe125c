//! The command line and the files that people give it. No server is running.

#![cfg(test)]

use std::path::Path;
use std::process::Command;

const STACK: &str = "\
name: shop
params:
  port: {type: integer}
groups:
  web: {select: {role: web}}
steps:
  api:
    nodes: web
    files:
      /etc/api.conf: {template: api.j2}
";

type Files<'a> = &'a [(&'a str, &'a [u8])];

/// Runs in a folder that holds `shop/`, and gives the exit status and standard error.
fn controller(files: Files, arguments: &str) -> (i32, String) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::create_dir(folder.path().join("shop")).unwrap();
    for (name, content) in
        [("shop/stack.yaml", STACK.as_bytes()), ("shop/api.j2", b"port={{ params.port }}\n")].iter().chain(files)
    {
        std::fs::write(folder.path().join(name), content).unwrap();
    }
    let mut command = Command::new(env!("CARGO_BIN_EXE_controller"));
    let output =
        command.args(arguments.split(' ')).current_dir(&folder).env("STOKER_CONFIG", "none.toml").output().unwrap();
    (output.status.code().unwrap(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn bad_input_exits_2_with_the_file_and_line_as_the_user_named_them() {
    let utf16: Vec<u8> = [0xff, 0xfe].into_iter().chain(STACK.bytes().flat_map(|byte| [byte, 0])).collect();
    let cases: [(Files, &str, &str); 9] = [
        (&[], "deploy shop", "shop/stack.yaml:3: the parameter `port` is missing"),
        (&[], "deploy shop -p port=eighty", "-p port: parameter `port`: expected an integer, found `eighty`"),
        (&[], "deploy shop -p prot=80", "did you mean `port`?"),
        (
            &[("p.yaml", b"# ports\nport: eighty\n")],
            "deploy shop -f p.yaml",
            "p.yaml:2: parameter `port`: expected an integer",
        ),
        (
            &[("shop/api.j2", b"\n\n{{ params.prot }}")],
            "check shop/stack.yaml",
            "shop/api.j2:3: `params.prot` is undefined",
        ),
        (
            &[("shop/api.j2", b"ok\ncaf\xe9")],
            "check shop",
            "shop/stack.yaml:10: cannot read api.j2: line 2 is not UTF-8",
        ),
        (
            &[("shop/stack.yaml", &utf16)],
            "check shop",
            "shop/stack.yaml: line 1 is not UTF-8 text; save the file as UTF-8",
        ),
        (
            &[("shop/stack.yaml", b"name: a\nsteps:\n\tx: 1\n")],
            "check shop",
            "shop/stack.yaml:3: this is not valid YAML",
        ),
        (&[], "check nowhere.yaml", "nowhere.yaml: No such file"),
    ];
    for (files, arguments, expected) in cases {
        let (status, stderr) = controller(files, arguments);
        assert!(status == 2 && stderr.contains(expected), "{arguments} exited with {status}: {stderr}");
    }
}

#[test]
fn check_needs_neither_a_server_nor_every_parameter() {
    assert_eq!(controller(&[], "check shop"), (0, String::new()));
}

#[test]
fn every_example_passes_check() {
    let examples: Vec<_> =
        std::fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples")).unwrap().collect();
    assert!(!examples.is_empty());
    for example in examples {
        let folder = example.unwrap().path();
        let checks: &[&str] = match folder.file_name().and_then(|name| name.to_str()) {
            Some("heat") => &["cluster.yaml -e env.yaml"],
            Some("shop") => &["database", "app", "patch.yaml"],
            _ => &["."],
        };
        for files in checks {
            let mut check = Command::new(env!("CARGO_BIN_EXE_controller"));
            let output = check.arg("check").args(files.split(' ')).current_dir(&folder).output().unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        }
    }
}

#[test]
fn a_stack_past_a_limit_is_refused_with_the_limit() {
    let with_content = |content: &str| STACK.replace("{template: api.j2}", &format!("{{content: \"{content}\"}}"));
    let aliases: String =
        (1..30).map(|level| format!("l{level}: &l{level} [*l{0}, *l{0}, *l{0}]\n", level - 1)).collect();
    let nest = "{% set n = namespace(v='x') %}{% for _ in range(70) %}{% set n.v = ";
    let cases = [
        (format!("{STACK}#{}", " ".repeat(8 << 20)), "it is over 8 MiB"),
        (format!("name: {}", "[".repeat(100_000)), "nested more than 64 deep"),
        (format!("l0: &l0 x\n{aliases}"), "with its aliases expanded, the file is over 64 MiB"),
        (with_content("{% for a in range(9999) %}{{ 'x' * 9999 }}{% endfor %}"), "renders to more than 16 MiB"),
        (with_content("{{ 'x' * 20000000 }}"), "renders to more than 16 MiB"),
        (
            with_content("{% for a in range(9999) %}{% if 'x' * 9999999 %}{% endif %}{% endfor %}"),
            "takes more than 20000000 steps",
        ),
        (with_content(&format!("{nest}n.v ~ n.v %}}{{% endfor %}}")), "takes more than 20000000 steps"),
        (with_content(&format!("{nest}[n.v] %}}{{% endfor %}}{{{{ n.v }}}}")), "is nested more than 64 deep"),
        (with_content("{{ [1] | tojson(indent=2000000000) }}"), "indents by at most 16"),
        (with_content("{{ [[[0] * 999] * 999] * 999 }}"), "has more than 2000000 parts"),
    ];
    for (stack, expected) in cases {
        let (status, stderr) = controller(&[("shop/stack.yaml", stack.as_bytes())], "check shop");
        assert!(
            status == 2 && stderr.contains(expected),
            "expected {expected:?}, and it exited with {status}: {stderr}"
        );
    }
}

/// `check` must refuse the stack whose file has this template on its second line.
fn assert_overruns(template: &str, expected: &str) {
    let (status, stderr) = controller(&[("shop/api.j2", format!("\n{template}").as_bytes())], "check shop");
    assert!(status == 2 && stderr.contains(expected), "expected {expected:?}, and it exited with {status}: {stderr}");
    assert!(stderr.contains("shop/api.j2:"), "{stderr}");
}

#[test]
fn a_template_that_overflows_the_stack_is_refused() {
    assert_overruns(&format!("{{{{ 1{} }}}}", " + 1".repeat(50_000)), "is nested too deeply");
    let cycles = "{% set a = namespace() %}{% set a.x = a %}{% set b = namespace() %}{% set b.x = b %}";
    assert_overruns(&format!("{cycles}{{{{ [a, b] | unique | length }}}}"), "has a value that holds itself");
}

#[test]
fn a_template_that_fills_the_memory_is_refused() {
    let hoard =
        "{% set n = namespace(x=[]) %}{% for _ in range(200) %}{% set n.x = [n.x, 'x' * 15000000] %}{% endfor %}";
    assert_overruns(hoard, "takes more than 1024 MiB of memory");
}

#[test]
fn a_template_that_never_ends_is_refused() {
    let doubled = "{% set n = namespace(x=[1], y=[1]) %}{% for _ in range(50) %}{% set n.x = [n.x, n.x] %}{% set n.y = [n.y, n.y] %}{% endfor %}";
    assert_overruns(&format!("{doubled}{{{{ [n.x, n.y] | unique | length }}}}"), "takes more than 20s");
}

#[test]
fn a_heat_template_that_blows_up_is_refused() {
    let text = "a".repeat(100_000);
    let replacement = "b".repeat(100_000);
    let value = format!("{{str_replace: {{template: {text}, params: {{a: {replacement}}}}}}}");
    let template = format!(
        "heat_template_version: wallaby\nresources:\n  r: {{type: OS::Heat::Value, properties: {{value: {value}}}}}"
    );
    let (status, stderr) = controller(&[("heat.yaml", template.as_bytes())], "check heat.yaml");
    assert!(status == 2 && stderr.contains("heat.yaml:3: "), "it exited with {status}: {stderr}");
}

#[test]
fn every_parameter_of_every_module_is_described() {
    fn undescribed(params: &serde_json::Value) -> Vec<String> {
        let own = |param: &serde_json::Value| (param["description"] == "").then(|| param["name"].to_string());
        params
            .as_array()
            .into_iter()
            .flatten()
            .flat_map(|param| own(param).into_iter().chain(undescribed(&param["keys"])))
            .collect()
    }
    let listed = Command::new(env!("CARGO_BIN_EXE_controller")).args(["modules", "--json"]).output().unwrap();
    let modules: Vec<serde_json::Value> = serde_json::from_slice(&listed.stdout).unwrap();
    assert_eq!(modules.len(), stoker_frontends::stack::library::names().count());
    modules.iter().for_each(|module| assert_eq!(undescribed(&module["params"]), [""; 0], "in {}", module["name"]));
}

#[test]
fn a_script_that_looks_like_a_template_gets_a_warning_at_its_line() {
    let stack = b"\
name: shop
groups: {web: {select: {}}}
steps:
  one:
    nodes: web
    run: echo {{ node.name }}
    undo: |
      docker inspect --format '{{.State}}' shop
      rm /srv/{{ node.index }}
    check: {run: 'ping {{ peers[0].address }}'}
  two: {nodes: web, script: two.sh}
  again: {nodes: web, script: two.sh}
";
    let files: Files = &[("shop/stack.yaml", stack), ("shop/two.sh", b"true\n{% if params.tls %}\n")];
    let (status, said) = controller(files, "check shop");
    assert_eq!(status, 0, "{said}");
    let mut places: Vec<_> =
        said.lines().filter_map(|line| line.strip_prefix("warning: ")?.split(": ").next()).collect();
    places.sort();
    assert_eq!(places, ["shop/stack.yaml:10", "shop/stack.yaml:6", "shop/stack.yaml:9", "shop/two.sh:2"], "{said}");
    assert!(said.contains("scripts are not templated, so `{{ node.name }}` reaches the shell as it is"), "{said}");
}

#[test]
fn an_empty_variable_for_the_operator_file_is_named_by_the_commands_that_need_the_file() {
    for variable in ["STOKER_CONFIG", "STOKER_CONFIG_TEXT"] {
        let run = |command: &str| {
            Command::new(env!("CARGO_BIN_EXE_controller")).arg(command).env_clear().env(variable, "").output().unwrap()
        };
        assert!(run("schema").status.success());
        let refused = run("nodes");
        let message = String::from_utf8(refused.stderr).unwrap();
        assert!(refused.status.code() == Some(2) && message.contains(&format!("${variable} is empty")), "{message}");
    }
}

#[test]
fn a_command_for_this_machine_that_would_reach_another_state_is_refused() {
    for (arguments, cause) in
        [("--config prod.toml apply shop", "take no --config"), ("--local restore backup", "pass --state-dir")]
    {
        let (status, message) = controller(&[], arguments);
        assert!(status == 2 && message.contains(cause), "{message}");
    }
}
