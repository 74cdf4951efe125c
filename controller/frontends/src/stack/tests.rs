use serde_json::json;
use stoker_model::bundle::{Bundle, Source};
use stoker_model::facts::Facts;
use stoker_model::job::Work;
use stoker_model::step::{Blob, File, Form, Step};

use super::*;
use crate::input::Given;

const HEAD: &str = "name: s\ngroups: {all: {select: {}}}\n";

pub fn bundle(stack: &str) -> Bundle {
    Bundle { main: "stack.yaml".into(), texts: [("stack.yaml".into(), stack.into())].into(), ..Bundle::default() }
}

/// What the tests look at of a compiled stack.
pub(super) struct Built {
    pub plan: Plan,
    given: serde_json::Map<String, serde_json::Value>,
    recipe: Arc<dyn Recipe>,
}

pub(super) fn compile_bundle(bundle: Bundle, options: &[(&str, &str)]) -> Result<Built, Problem> {
    let mut given = Given::default();
    options.iter().for_each(|(name, text)| given.add_option(name, text));
    let (Compiled { plan, given, .. }, recipe) =
        compile(Input::new("stack.yaml", Arc::new(bundle), &given, Missing::Refuse))?;
    Ok(Built { plan, given, recipe })
}

pub(super) fn member(index: u32) -> Member {
    let name = format!("n{}", index + 1).parse().unwrap();
    Member {
        name,
        address: format!("10.0.0.{}", index + 1),
        labels: Default::default(),
        facts: Facts::default().into(),
        index,
    }
}

pub(super) fn bind(compiled: &Built) -> Box<dyn Render> {
    compiled.recipe.clone().bind(&RenderContext {
        members: vec![vec![member(0), member(1)]],
        ids: compiled.plan.steps.iter().map(|step| step.name.to_string()).collect(),
        ..RenderContext::default()
    })
}

pub(super) fn applied(rendered: Rendered) -> Step {
    match rendered.work {
        Some(Work::Apply(step)) => step,
        other => panic!("not a step to apply: {other:?}"),
    }
}

/// The first step of a stack with the one group `all`, on its first node.
fn first_step(rest: &str, options: &[(&str, &str)]) -> Step {
    applied(bind(&compile_bundle(bundle(&format!("{HEAD}{rest}")), options).unwrap()).step(0, &member(0)).unwrap())
}

pub(super) fn content(file: &File) -> &str {
    match &file.form {
        Form::Content(content) => std::str::from_utf8(content).unwrap(),
        other => panic!("no content: {other:?}"),
    }
}

#[test]
fn each_mistake_is_reported_at_its_line_with_its_cause() {
    // The step's own keys start on line 8.
    let cases = [
        ("rnu: x", 8, "`rnu` is not a key of a step; did you mean `run`?"),
        ("run: x\nrun: y", 9, "the key `run` is repeated; it is also on line 8"),
        ("run: x\nretries: many", 9, "expected a whole number, 0 or more, found `many`"),
        ("run: x\ntimeout: 30", 9, "a duration with its unit"),
        ("run: [a, b]", 8, "expected a script, found a list"),
        ("run: x\nenv: [A]", 9, "expected a map"),
        ("run: x\nenv: {A: [1]}", 9, "expected text, found a list"),
        ("run: x\nenv: {A-B: 1}", 9, "a name of letters, digits and `_`"),
        ("run: x\nneeds: [last]", 9, "the step `last` comes later"),
        ("run: x\nneeds: [frist-one]", 9, "did you mean `first-one`?"),
        ("run: x\nneeds: step", 9, "cannot wait for itself"),
        ("files:\n  etc/x: {content: x}", 9, "an absolute path"),
        ("files:\n  /etc/../x: {content: x}", 9, "without `..`"),
        ("files:\n  /x: {content: x}\n  //./x: {content: y}", 10, "/x is declared twice"),
        ("files:\n  /x: {mode: 644}", 9, "a file needs one of: content"),
        ("files:\n  /x: {content: x, link: y}", 9, "cannot have both"),
        ("files:\n  /x: {content: x, mode: 688}", 9, "octal digits"),
        ("files:\n  /x: {template: missing.j2}", 9, "cannot read missing.j2"),
        ("files:\n  /x: {source: \"certs/{{ node.name }}.key\"}", 9, "no file fits certs/*.key"),
        (
            "files:\n  /x:\n    content: |\n      one\n      {{ params.prot }}",
            12,
            "`params.prot` is undefined; did you mean `port`?",
        ),
        (
            "files:\n  /x:\n    content: |\n      one\n      {% for n in groups.all %}{{ n.adress }}{% endfor %}",
            12,
            "n.adress",
        ),
        ("files:\n  /x:\n    content: |\n      one\n      {{ 1 + }}", 12, "does not parse"),
        ("run: x\nenv: {A: {{ params.port }}}", 9, "must be in quotes"),
        ("run: x\nenv: {A: '{{ port }}'}", 9, "the parameter is written `params.port`"),
        ("run: x\nenv: {A: '{{ ansible_fqdn }}'}", 9, "`node.name` and `node.facts`"),
        ("run: x\nenv: {A: '{{ item }}'}", 9, "only an entry with `each` has it"),
        ("run: x\nwith_items: [a]", 9, "Stoker calls it `each`"),
        ("run: x\neach: [a, a]", 9, "twice"),
        ("run: x\neach: '{{ node.facts.addresses }}'", 9, "can read only `params`"),
        ("run: x\nunless: y\nonce: true", 10, "cannot go with `unless`"),
        ("users: {root: {state: absent}}", 8, "root cannot be absent"),
        ("users: {a: {password_hash: plain}}", 8, "not the password itself"),
        ("users: {a: {ssh_keys: [id.pub]}}", 8, "a public SSH key"),
        ("packages: {a: lastest}", 8, "present, absent and latest"),
        ("files: {/a: {url: 'https://example.com/a'}}", 8, "needs `sha256`"),
        ("files: {/a: {content: x, unpack: true}}", 8, "belongs to a `url` or a `source`"),
        ("files: {/a: {content: x, validate: [visudo, -c]}}", 8, "with %s for the new file"),
        ("files: {/a: {lines: [{match: '.*', absent: true}]}}", 8, "does not match every line"),
        ("services: {a: {exec: [x], schedule: '*/5 * * * *'}}", 8, "not cron's five fields"),
        ("services: {a: {each: [1, 2], exec: [x]}}", 8, "declared twice"),
        ("run: x\nenv: {A: '{{ node.adress }}'}", 9, "did you mean `address`?"),
        ("run: x\nenv: {A: '{{ groups.al }}'}", 9, "did you mean `all`?"),
        ("run: x\nenv: {A: \"{{ groups.all | map(attribute='adress') | list }}\"}", 9, "undefined"),
        ("run: x\nenv: {A: \"{{ groups.all | map(attribute='adress') | join(',') }}\"}", 9, "undefined"),
        ("run: x\nenv: {A: '{{ params.port | frobnicate }}'}", 9, "unknown filter"),
        ("run: x\nenv: {A: '{{ steps.first-one.outputs.id }}'}", 9, "steps['first-one']"),
        ("run: x\nenv: {A: \"{{ steps['first-one'].outputs.di }}\"}", 9, "did you mean `id`?"),
        ("run: x\nenv: {A: '{{ steps.last.nodes }}'}", 9, "comes later"),
        ("run: x\nwhen: params.prot", 9, "`params.prot` is undefined"),
        ("run: x\nwhen: false\nenv: {A: '{{ params.prot }}'}", 10, "`params.prot` is undefined"),
        ("services: ['bad name']", 8, "a systemd unit's name"),
        ("services: [../x]", 8, "a systemd unit's name"),
        ("services:\n  a: {exec: /bin/sleep 9}", 9, "a list of the program and its arguments"),
        ("services:\n  a: {exec: [./a]}", 9, "absolute path or bare name"),
        ("services:\n  a: {exec: [a, '{{ params.password }}']}", 9, "pass it in `env`"),
        ("services:\n  a: {unit: {Service: {Nice: \"1\\nUser=root\"}}}", 9, "one line"),
        ("services: [a]\nuser: app", 9, "a service takes its own"),
        ("check: {http: localhost/health}", 8, "a URL"),
        ("check: {tcp: 80, body: x}", 8, "belongs to an `http` check"),
        ("check:\n- tcp: 80\n- {http: 'http://a/', status: 2000}", 10, "an HTTP status"),
        ("check: {http: 'http://a/', body: ''}", 8, "text that the answer must contain"),
        ("check: {http: 'http://a/', status: []}", 8, "at least one status"),
        ("check: {tcp: 80, interval: 10ms}", 8, "at least 1s"),
        ("run: x\ndrain: y", 9, "has neither"),
        ("traffic: {drain: x, resume: y}", 8, "`traffic` needs `for`"),
        ("traffic: {for: nope, drain: x, resume: y}", 8, "there is no step `nope`"),
        ("traffic: {drain: x}", 8, "`traffic` needs `resume`"),
        ("services: [a]\ntimeout: 2s", 6, "before its services had settled for 3s"),
        ("services:\n  a: {exec: [/bin/sleep 9]}", 9, "separate items"),
        ("services:\n  a: {env: {A: \"\\uFFFE\"}}", 9, "noncharacter"),
        ("files:\n  /x/: {content: x}", 9, "ends in `/`"),
        ("files:\n  /x: {content: x}\n  /x/y: {content: y}", 9, "/x/y is inside /x"),
        ("files:\n  '/x/{{ params.password }}': {content: x}", 9, "holds a secret"),
        ("run: x\nwhen: \"'false'\"", 9, "which is not a boolean"),
        ("run: x\nwhen: node.index = 0", 9, "the expression does not parse"),
        ("run: x\nrollout: {batch: 0}", 9, "above zero"),
        ("run: x\nrollout: {canary: 101%}", 9, "a percentage"),
        ("run: x\nrollout: {batch: '{{ groups.all | length }}'}", 9, "only `params`"),
        ("services: [a]\nundo: x", 9, "belongs to a script"),
        ("files:\n  /x: {content: one, and two}", 9, "a comma must be in quotes"),
        ("packages: [nginx-]", 8, "a package"),
        ("timeout: 1s", 6, "at least one of"),
    ];
    for (keys, line, message) in cases {
        let keys: String = keys.lines().map(|line| format!("    {line}\n")).collect();
        let stack = format!(
            "{HEAD}params: {{port: {{default: 1}}, password: {{default: p, secret: true}}}}\nsteps:\n  \
             first-one: {{nodes: all, run: x, outputs: [id]}}\n  step:\n    nodes: all\n{keys}  last: {{nodes: all, run: x}}\n"
        );
        let problem = compile_bundle(bundle(&stack), &[]).err().unwrap_or_else(|| panic!("accepted:\n{keys}"));
        assert!(problem.at.line == line && problem.message.contains(message), "{keys}gave: {problem}");
    }
}

#[test]
fn parameters_are_held_to_their_declarations() {
    let cases = [
        ("{}", "010", Ok(json!("010"))),
        ("{type: integer, min: 1, max: 20}", "010", Ok(json!(10))),
        ("{type: integer, max: 20}", "21", Err("at most 20")),
        ("{type: integer}", "1.5", Err("expected an integer")),
        ("{type: number}", "1.50", Ok(json!(1.5))),
        ("{type: number}", "NaN", Err("expected a number")),
        ("{type: boolean}", "No", Ok(json!(false))),
        ("{type: list}", "a, 1.10", Ok(json!(["a", "1.10"]))),
        ("{type: list}", "[NO, 2]", Ok(json!(["NO", 2]))),
        ("{type: list}", "", Ok(json!([]))),
        ("{type: list, choices: [80, 443]}", "80,443", Ok(json!([80, 443]))),
        ("{type: map}", "{a: 010}", Ok(json!({"a": "010"}))),
        ("{choices: [NO, SE]}", "DK", Err("one of: NO, SE")),
        ("{pattern: '[a-z]+'}", "abc1", Err("fits `[a-z]+`")),
        ("{secret: true, min: 20}", "hunter2", Err("found a secret value")),
    ];
    for (declaration, text, expected) in cases {
        let stack = bundle(&format!("{HEAD}params: {{p: {declaration}}}\nsteps: {{}}"));
        match (compile_bundle(stack, &[("p", text)]), expected) {
            (Ok(compiled), Ok(expected)) => assert_eq!(compiled.given["p"], expected, "{declaration}"),
            (Err(problem), Err(expected)) => assert!(problem.message.contains(expected), "{problem}"),
            (actual, _) => panic!("{declaration} with {text} gave {:?}", actual.map(|compiled| compiled.given)),
        }
    }
}

#[test]
fn a_missing_parameter_stops_a_deployment_but_not_a_check() {
    let stack = bundle(&format!(
        "{HEAD}params:\n  port: {{type: integer}}\nsteps: {{a: {{nodes: all, check: {{tcp: '{{{{ params.port + 1 }}}}'}}}}}}"
    ));
    assert_eq!(compile_bundle(stack.clone(), &[]).err().unwrap().at.line, 4);
    assert!(compile(Input::new("stack.yaml", Arc::new(stack), &Given::default(), Missing::Allow)).is_ok());
}

#[test]
fn scalars_arrive_as_typed_and_modes_are_octal() {
    let step = first_step(
        "steps: {a: {nodes: all, run: x, env: {A: NO, B: 1.10, C: 010, D: null, E: , F: ~}, files: {
           /a: {content: 1.10, mode: 644}, /b: {content: '', mode: 0644}, /c: {content: x, mode: '0644'}}}}",
        &[],
    );
    assert_eq!(step.shell.env.into_values().collect::<Vec<_>>(), ["NO", "1.10", "010", "null", "", "~"]);
    assert!(step.files.iter().all(|file| file.mode == Some(0o644)));
    assert_eq!(content(&step.files[0]), "1.10");
}

#[test]
fn scripts_parameters_and_outputs_are_never_rendered() {
    let stack = format!(
        "{HEAD}{}",
        r#"params: {text: {}, list: {type: list}}
steps:
  a: {nodes: all, run: 'echo {{ params.text }}', outputs: [o], env: {T: "{{ params.text }}"}, services: {s: {exec: "{{ params.list }}"}}}
  b: {nodes: all, files: {/o: {content: "<{{ steps.a.outputs.o[0] }}>{{ steps.a.outputs.o[1] }}|{{ steps.a.nodes | length }}"}}}"#
    );
    let compiled =
        compile_bundle(bundle(&stack), &[("text", "{{ 7 * 7 }}"), ("list", "[echo, '{{ 7 * 7 }}']")]).unwrap();
    assert_eq!(compiled.plan.steps[1].waits_for, [0]);
    let mut render = bind(&compiled);
    let step = applied(render.step(0, &member(0)).unwrap());
    assert_eq!((step.script.run.as_str(), step.shell.env["T"].as_str()), ("echo {{ params.text }}", "{{ 7 * 7 }}"));
    assert!(content(&step.services[0].files[0]).contains("ExecStart=echo \"{{ 7 * 7 }}\"\n"));

    assert!(render.step(1, &member(0)).unwrap().incomplete);
    render.learn(0, &[(&member(0), Some(&[("o".into(), "{{ 7 * 7 }}".into())].into())), (&member(1), None)]);
    assert_eq!(content(&applied(render.step(1, &member(0)).unwrap()).files[0]), "<{{ 7 * 7 }}>|1");
}

#[test]
fn a_false_condition_keeps_what_is_under_it_from_being_rendered() {
    let step = first_step(
        r#"params: {hosts: {type: list, default: []}, on: {type: boolean, default: true}}
steps: {a: {nodes: all, when: "{{ params.on }}", files: {
  /first: {when: params.hosts, content: "{{ params.hosts[0] }}", owner: "{{ params.hosts[0] }}"},
  /gpu: {when: node.labels.gpu is defined, source: "drivers/{{ node.labels.gpu }}"},
  /kept: {content: "on={{ params.on }}\n"}}}}"#,
        &[],
    );
    assert_eq!(step.files.iter().map(content).collect::<Vec<_>>(), ["on=true\n"]);
}

#[test]
fn what_is_rendered_from_a_secret_is_private_by_default() {
    let step = first_step(
        r#"params: {password: {secret: true}}
steps: {a: {nodes: all, files: {/a: {env: {P: "{{ params.password | upper }}"}}, /b: {content: x, secret: true}, /c: {content: x}}}}"#,
        &[("password", "p")],
    );
    assert_eq!(step.files.iter().map(|file| file.mode).collect::<Vec<_>>(), [Some(0o600), Some(0o600), None]);
}

#[test]
fn an_included_template_is_checked_and_makes_its_step_wait() {
    let mut stack = bundle(&format!(
        "{HEAD}steps:\n  a: {{nodes: all, run: x, outputs: [o]}}\n  b: {{nodes: all, files: {{/f: {{template: ./outer.j2}}}}}}"
    ));
    stack.texts.insert("outer.j2".into(), "{% for n in groups.all %}{% include 'inner.j2' %}{% endfor %}".into());
    stack.texts.insert("inner.j2".into(), "{{ n.name }}\n{{ steps.a.outputs.o }}".into());
    assert_eq!(compile_bundle(stack.clone(), &[]).unwrap().plan.steps[1].waits_for, [0]);
    stack.texts.insert("inner.j2".into(), "{{ n.name }}\n{{ steps.a.outputs.typo }}".into());
    assert_eq!(compile_bundle(stack, &[]).err().unwrap().at.to_string(), "inner.j2:2");
}

#[test]
fn a_node_gets_only_its_own_source_and_a_folder_keeps_its_shape() {
    let mut stack = bundle(&format!(
        "{HEAD}steps: {{a: {{nodes: all, files: {{/key: {{source: 'certs/{{{{ node.name }}}}.key'}}, /app: {{source: app/}}, /app/conf: {{content: mine}}}}}}}}"
    ));
    let blob = |digest: &str| Blob { digest: digest.into(), size: 1 };
    let sources = [
        ("certs/n1.key", Source::File(blob("one"))),
        ("certs/n2.key", Source::File(blob("two"))),
        ("app", Source::Folder),
        ("app/conf", Source::File(blob("conf"))),
        ("app/run", Source::Program(blob("run"))),
        ("app-other", Source::File(blob("other"))),
    ];
    stack.sources = sources.into_iter().map(|(path, source)| (path.into(), source)).collect();
    let render = bind(&compile_bundle(stack, &[]).unwrap());
    let files: Vec<_> = applied(render.step(0, &member(1)).unwrap())
        .files
        .into_iter()
        .map(|file| (file.path, file.form, file.mode))
        .collect();
    assert_eq!(
        files,
        [
            ("/app".into(), Form::Directory, None),
            ("/app/conf".into(), Form::Content("mine".into()), None),
            ("/app/run".into(), Form::Blob(blob("run")), Some(0o755)),
            ("/key".into(), Form::Blob(blob("two")), None),
        ]
    );
    assert!(render.step(0, &member(2)).unwrap_err().message.contains("certs/n3.key"));
}

#[test]
fn a_template_that_never_ends_or_grows_without_bound_is_stopped() {
    for (template, message) in [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "steps to render"),
        ("{% for a in range(99999) %}{{ 'x' * 99999 }}{% endfor %}", "more than 16 MiB"),
    ] {
        let stack = bundle(&format!("{HEAD}steps: {{a: {{nodes: all, files: {{/f: {{content: \"{template}\"}}}}}}}}"));
        assert!(compile_bundle(stack, &[]).err().unwrap().message.contains(message));
    }
}

#[test]
fn every_way_to_name_an_installed_unit_declares_it() {
    for services in ["a", "[a]", "{a: }", "{a: {}}", "\"{{ params.units }}\"", "[\"{{ params.units[0] }}\"]"] {
        let stack = format!("params: {{units: {{type: list}}}}\nsteps: {{x: {{nodes: all, services: {services}}}}}");
        let units: Vec<_> =
            first_step(&stack, &[("units", "a")]).services.into_iter().map(|service| service.unit).collect();
        assert_eq!(units, ["a.service"], "from {services}");
    }
}

#[test]
fn vars_read_earlier_ones_and_a_list_of_integers_takes_a_single_one() {
    let stack = |text: &str| {
        format!(
            "params: {{ports: {{type: list, items: {{type: integer}}, default: 80}}}}
vars: {{first: '{{{{ params.ports[0] }}}}', next: '{{{{ vars.first + 1 }}}}'}}
steps: {{a: {{nodes: all, files: {{/a: {{content: '{text}'}}}}}}}}"
        )
    };
    assert_eq!(content(&first_step(&stack("{{ vars.next }}"), &[]).files[0]), "81");
    let problem = compile_bundle(bundle(&format!("{HEAD}{}", stack("{{ next }}"))), &[]).err().unwrap();
    assert_eq!(problem.message, "`next` is undefined; the variable is written `vars.next`");
}

#[test]
fn a_step_is_rendered_once_for_all_only_if_it_reads_nothing_of_its_own_node() {
    let is_same_for_all = |keys: &str| {
        let stack =
            format!("{HEAD}vars: {{own: '{{{{ node.name }}}}', plain: x}}\nsteps: {{a: {{nodes: all, {keys}}}}}");
        let mut bundle = bundle(&stack);
        let texts = [
            ("outer.j2", "{% include 'inner.j2' %}"),
            ("inner.j2", "{{ node.index }}"),
            ("macros.j2", "{% macro own() %}{{ node.index }}{% endmacro %}{{ own() }}"),
            ("own/module.yaml", "{run: x, env: {A: '{{ node.name }}'}}"),
            ("plain/module.yaml", "{run: x, env: {A: '{{ groups.all | length }}'}}"),
        ];
        bundle.texts.extend(texts.map(|(name, text)| (name.into(), text.into())));
        bind(&compile_bundle(bundle, &[]).unwrap()).step(0, &member(0)).unwrap().is_same_for_all
    };
    for keys in [
        "run: x",
        "run: x, env: {A: '{{ vars.plain }} {{ groups.all[0].address }} {{ peers | length }}'}",
        "use: ./plain",
    ] {
        assert!(is_same_for_all(keys), "{keys}");
    }
    let own = [
        "run: x, env: {A: '{{ node.address }}'}",
        "run: x, env: {A: '{{ vars.own }}'}",
        "run: x, when: 'node is sameas(groups.all[0])'",
        "run: x, when: 'node in groups.all[:1]'",
        "files: {/a: {template: outer.j2}}",
        "files: {/a: {template: macros.j2}}",
        "use: ./own",
    ];
    for keys in own {
        assert!(!is_same_for_all(keys), "{keys}");
    }
}

#[test]
fn a_secret_part_makes_its_parameter_secret() {
    for (declaration, value) in
        [("{type: map, keys: {a: {secret: true}}}", "{a: x}"), ("{type: list, items: {secret: true}}", "x")]
    {
        let steps = r#"steps: {a: {nodes: all, files: {/a: {content: "is {{ params.p }}"}}}}"#;
        let step = first_step(&format!("params: {{p: {declaration}}}\n{steps}"), &[("p", value)]);
        assert_eq!(step.files[0].mode, Some(0o600), "{declaration}");
    }
}

#[test]
fn none_leaves_out_an_argument_and_a_directive() {
    let step = first_step(
        r#"steps: {a: {nodes: all, services: {app: {
            exec: [/app, "{{ '--tls' if false }}", "{{ ['-a', '-b'] }}", ""],
            unit: {Service: {Restart: "{{ none }}", Group: ["{{ none }}"], MemoryMax: ""}}}}}}"#,
        &[],
    );
    let unit = content(step.services[0].files.iter().find(|file| file.path.ends_with(".service")).unwrap());
    for line in ["ExecStart=/app -a -b \"\"", "Restart=always", "MemoryMax="] {
        assert!(unit.lines().any(|it| it == line), "{line} in {unit}");
    }
    assert!(!unit.contains("Group="), "{unit}");
}
