//! YAML, functions, conditions, parameters and environments.

use serde_json::{Value as Json, json};
use stoker_model::problem::Problem;

use super::{Stack, assert_refused, output};

fn evaluate(version: &str, expression: &str) -> Result<Json, Problem> {
    let parameters = "{tree: {type: json, default: {k: [p, {q: 5}], 7: seven}}, words: {type: comma_delimited_list, default: 'x, y'}}";
    output(&[(
        "t.yaml",
        &format!("heat_template_version: {version}\nparameters: {parameters}\noutputs: {{o: {{value: {expression}}}}}"),
    )])
}

#[test]
fn yaml_is_read_as_version_1_1_and_json_as_json() {
    let read = evaluate(
        "wallaby",
        "[On, NO, y, 0755, 0o7, 098, -0x10, 0b101, 1_0, 1:30, 1:60, 2e2, 2.0e+2, .25, 2020-01-02, {k: 1, j: 2, k: 3}]",
    );
    assert_eq!(
        read.unwrap(),
        json!([true, false, "y", 493, "0o7", "098", -16, 5, 10, 90, "1:60", "2e2", 200.0, 0.25, "2020-01-02", {"k": 3, "j": 2}])
    );
    let as_json = r#"{"heat_template_version": "pike", "outputs": {"o": {"value": [2e2, "no"]}}}"#;
    assert_eq!(output(&[("t.json", as_json)]).unwrap(), json!([200.0, "no"]));
}

#[test]
fn each_function_gives_what_heats_does() {
    let cases = [
        ("{get_param: [tree, k, '-1', q]}", json!(5)),
        ("[{get_param: [tree, k, 9]}, {get_param: [tree, '7', 0]}, {get_param: [tree, 7]}]", json!(["", "s", ""])),
        ("{get_param: words}", json!(["x", " y"])),
        ("{get_param: OS::stack_name}", json!("t")),
        ("{str_replace: {template: wxyz, params: {wx: 1, xyz: wx}}}", json!("wwx")),
        (
            "{str_replace: {template: a b c d, params: {a: no, b: ~, c: 1.0e+20, d: {y: ü, x: [1]}}}}",
            json!(r#"False  1e+20 {"x": [1], "y": "\u00fc"}"#),
        ),
        ("{list_join: ['-', [p, ~, [q]], '', [r]]}", json!(r#"p--["q"]-r"#)),
        (
            "[{str_split: [':', 'p::q']}, {str_split: [':', 'p:q', '-2']}, {str_split: [':', ~]}]",
            json!([["p", "", "q"], "p", null]),
        ),
        ("{repeat: {for_each: {P: [a, Q], Q: [c, d]}, template: PQ}}", json!(["ac", "ad", "cc", "dd"])),
        (
            "{repeat: {for_each: {P: [a, b], Q: [c, d]}, permutations: no, template: {P: [Q, 1]}}}",
            json!([{"a": ["c", 1]}, {"b": ["d", 1]}]),
        ),
        ("{map_merge: [{p: {x: 1}, q: 1}, ~, {p: 2}]}", json!({"p": 2, "q": 1})),
        ("{map_replace: [{p: 1, q: z}, {keys: {p: r}, values: {true: one}}]}", json!({"r": "one", "q": "z"})),
        ("{list_concat_unique: [[1, p], ~, [true, 1.0, '1', p]]}", json!([1, "p", "1"])),
        ("[{filter: [[1], [1.0, 2]]}, {contains: [b, abc]}, {contains: [b, [abc]]}]", json!([[2], true, false])),
        ("{digest: [MD5, ü]}", json!("cf0eece3a23b680f6266a21aabba4d32")),
        (
            "{make_url: {scheme: https, username: a@b, host: '::1', port: 8, path: p q, query: {r: s /t}, fragment: u}}",
            json!("https://a%40b@[::1]:8/p%20q?r=s+/t#u"),
        ),
        ("[p, {if: [false, q]}, {k: {if: [{not: {equals: [1, true]}}, r]}}]", json!(["p", {}])),
        ("{if: [{or: [true, nameless]}, p, {yaql: never}]}", json!("p")),
        ("[{not: true}, {get_param: tree, other: 1}]", json!([{"not": true}, {"get_param": "tree", "other": 1}])),
    ];
    for (expression, value) in cases {
        assert_eq!(evaluate("wallaby", expression), Ok(value), "{expression}");
    }
    let old = "[{'Fn::Join': [+, {'Fn::Split': [',', 'p,q']}]}, {'Fn::Select': [k, '{\"k\": 1}']}, {'Fn::Replace': [{p: 1}, pq]}, {Ref: words},
        {'Fn::MemberListToMap': [N, V, [.member.0.N=p, .member.0.V=q]]}, {digest: [md5, p]}]";
    assert_eq!(
        evaluate("2013-05-23", old).unwrap(),
        json!(["p+q", 1, "1q", ["x", " y"], {"p": "q"}, {"digest": ["md5", "p"]}])
    );
}

#[test]
fn a_wrong_call_is_refused_with_its_line() {
    let cases = [
        ("wallaby", "{get_param: tre}", "t.yaml:3: `get_param`: there is no parameter `tre`; did you mean `tree`?"),
        ("wallaby", "{yaql: {expression: $}}", "t.yaml:3: `yaql` is not supported"),
        ("wallaby", "{list_join: [',', [true]]}", "expected text, found a boolean"),
        ("wallaby", "{str_replace_strict: {template: pq, params: {pq: 1, q: 2}}}", "q is not in the template"),
        ("wallaby", "{str_replace_vstrict: {template: p, params: {p: []}}}", "is empty"),
        ("wallaby", "{map_replace: [{p: 1, q: 2}, {keys: {p: q}}]}", "is taken"),
        ("wallaby", "{digest: [sha1, ✓]}", "Latin-1"),
        ("wallaby", "{get_file: 'https://example.com/x'}", "fetches no URL"),
        ("wallaby", "{if: [{list_join: ['', []]}, p, q]}", "a condition cannot use `list_join`"),
        ("rocky", "{if: [true, p]}", "two values"),
        ("2015-04-30", "{list_join: [',', [p], [q]]}", "a separator and a list"),
        ("2015-10-15", "{'Fn::Select': [0, [p]]}", "no longer has"),
        ("2020-01-01", "1", "t.yaml:1: expected one of the versions"),
    ];
    cases.into_iter().for_each(|(version, expression, cause)| assert_refused(evaluate(version, expression), cause));
}

#[test]
fn a_small_template_cannot_take_all_memory_or_time() {
    let digits = "[a, b, c, d, e, f, g, h, i, j]";
    let each: Vec<_> = ('A'..='L').map(|key| format!("{key}: {digits}")).collect();
    assert_refused(
        evaluate("wallaby", &format!("{{repeat: {{for_each: {{{}}}, template: 1}}}}", each.join(", "))),
        "more than 2000000 parts",
    );
    let chain = |twice: &str| {
        let value = |at: usize| {
            format!(
                "  v{at}: {{type: OS::Heat::Value, properties: {{value: {}}}}}\n",
                twice.replace('X', &format!("{{get_attr: [v{}, value]}}", at - 1))
            )
        };
        output(&[(
            "t.yaml",
            &format!(
                "resources:\n  v0: {{type: OS::Heat::Value, properties: {{value: pq}}}}\n{}",
                String::from_iter((1..99).map(value))
            ),
        )])
    };
    assert_refused(chain("{list_join: ['', [X, X]]}"), "more than 16 MiB");
    assert_refused(chain("[X]"), "nested more than 64 deep");
    assert_refused(output(&[("t.yaml", "resources: {again: {type: t.yaml}}")]), "nested more than 10 deep");
}

#[test]
fn a_parameter_is_converted_and_held_to_its_constraints() {
    let read = |schema: &str, given: Option<&str>| {
        let template = format!("parameters: {{p: {{{schema}}}}}\noutputs: {{o: {{value: {{get_param: p}}}}}}");
        Stack::new(&[("t.yaml", &template)], &Vec::from_iter(given.map(|given| ("p", given)))).output()
    };
    let good = [
        ("type: string, default: {k: [on, 1.50, ~, \"it's\"]}", None, json!("{'k': [True, 1.5, None, \"it's\"]}")),
        ("type: string", Some("1.10"), json!("1.10")),
        ("type: number, constraints: [{modulo: {step: 5, offset: 2}}, {range: {max: 7}}]", Some("-0_3"), json!(-3)),
        ("type: number, constraints: [{allowed_values: ['200']}]", Some("2e2"), json!(200.0)),
        ("type: boolean", Some(" Y"), json!(true)),
        ("type: comma_delimited_list, default: [1, no]", None, json!(["1", "False"])),
        ("type: json", Some(r#"{"k": null}"#), json!({"k": null})),
        (
            r"type: string, constraints: [{allowed_pattern: '(?!x)[][a-z]+(?=\.)*\Z'}, {custom_constraint: nova.flavor}]",
            Some("p[]"),
            json!("p[]"),
        ),
    ];
    good.into_iter().for_each(|(schema, given, value)| assert_eq!(read(schema, given), Ok(value), "{schema}"));
    let bad = [
        ("type: string, default: ~", None, "the parameter `p` is missing"),
        ("type: number", Some("0x1"), "must be a number"),
        ("type: json", Some("{k: 1}"), "must be JSON"),
        (
            "type: string, constraints: [{allowed_pattern: p|pq, description: Only p}]",
            Some("pq"),
            "is not valid: Only p",
        ),
        ("type: comma_delimited_list, constraints: [{allowed_values: [p, q]}]", Some("p, q"), "allowed_values"),
        ("type: string, default: '', constraints: [{length: {min: 1}}]", Some("p"), "the default of the parameter"),
        ("type: string, constraints: [{range: {min: 1}}]", Some("2"), "cannot have the constraint range"),
    ];
    bad.into_iter().for_each(|(schema, given, cause)| assert_refused(read(schema, given), cause));
}

#[test]
fn a_condition_takes_resources_and_outputs_away_and_cannot_depend_on_itself() {
    let with = |conditions: &str, value: &str| {
        let resources = "{gone: {type: No::Such::Type, condition: small}, kept: {type: OS::Heat::Value, depends_on: gone, properties: {value: 1}}}";
        output(&[("t.yaml", &format!("conditions: {{{conditions}}}\nresources: {resources}\noutputs: {{o: {value}}}"))])
    };
    assert_eq!(with("small: false", "{value: {get_attr: [kept, value]}}"), Ok(json!(1)));
    assert_eq!(
        with("small: {and: [true, {not: true}]}", "{value: {get_resource: gone}, condition: small}"),
        Ok(json!(null))
    );
    assert_refused(with("small: false", "{value: {get_resource: gone}}"), "since its condition is false");
    assert_refused(with("small: {not: large}, large: {not: small}", "{value: 1}"), "depends on itself");
}

#[test]
fn environments_give_values_at_every_depth_and_map_types() {
    let template = "parameters: {a: {type: json}, b: {type: string, default: own}, c: {type: string, default: own}}
resources:
  one: {type: My::Thing}
  two: {type: My::Thing}
  three: {type: Old::Value, properties: {value: 3}}
outputs: {o: {value: [{get_param: a}, {get_param: b}, {get_param: c}, {get_attr: [one, x]}, {get_attr: [two, x]}, {get_attr: [three, value]}]}}";
    let files = [
        ("t.yaml", template),
        (
            "env/1.yaml",
            "parameters: {a: {k: [1]}, b: first}\nparameter_defaults: {c: deep, unknown: 1}\nresource_registry: {My::Thing: My::Other, 'Old::*': 'OS::Heat::*'}",
        ),
        (
            "env/2.yaml",
            "parameters: {a: {k: [2]}, b: second}\nparameter_merge_strategies: {a: deep_merge}\nresource_registry: {My::Other: thing.template, resources: {two: {My::Thing: OS::Heat::None}}}",
        ),
    ];
    let mut stack = Stack::new(&files, &[]);
    let thing = "heat_template_version: pike\nparameters: {b: {type: string, default: inner}, c: {type: string}}\noutputs: {x: {value: [{get_param: b}, {get_param: c}, {get_file: text}]}}";
    stack.bundle.texts.extend([("env/thing.template".into(), thing.into()), ("env/text".into(), "beside".into())]);
    assert_eq!(stack.output(), Ok(json!([{"k": [1, 2]}, "second", "deep", ["inner", "deep", "beside"], null, 3])));
    assert_refused(
        output(&[("t.yaml", ""), ("env.yaml", "parameters: {extra: 1}")]),
        "env.yaml:1: the template has no parameter `extra`",
    );
    assert_refused(output(&[("t.yaml", ""), ("env.yaml", "parameter: {}")]), "did you mean `parameters`?");
}
