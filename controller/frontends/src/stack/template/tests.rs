use minijinja::value::Serde;
use serde_json::json;
use stoker_model::bundle::Bundle;
use stoker_redaction::Secret;

use super::*;
use crate::input::{Given, Input, Missing};
use crate::stack::compile;
use crate::stack::reader::Reader;
use crate::stack::tests::{Built, applied, bind, bundle, compile_bundle, content, member};

fn context() -> Value {
    Value::from(Serde(json!({"params": {
        "no": "no", "upper": "False", "zero": "0.00", "half": "0.50", "nine": "9", "ten": "10", "word": "web",
        "empty": "", "off": false, "on": true, "nothing": null, "three": 3, "list": [true, null], "ports": {"80": "http"},
    }})))
}

fn templates(source: &str) -> Templates {
    Templates::new(Arc::new(Bundle { texts: [("t.j2".into(), source.into())].into(), ..Bundle::default() }))
}

/// `p` is short for `params`. The source starts on line 2.
fn render(source: &str) -> Result<String, Problem> {
    let templates = templates(&format!("{{% set p = params -%}}\n{source}"));
    let template = Template::file("t.j2");
    templates.reads(&template, &context())?;
    templates.evaluate(&template, context()).map(|text| text.to_string()).map_err(|failure| failure.problem)
}

pub(super) fn assert_prints(cases: &[(&str, &str)]) {
    for (expression, expected) in cases {
        let printed = render(&format!("{{{{ {expression} }}}}")).map_err(|problem| problem.message);
        assert_eq!(printed.as_deref(), Ok(*expected), "{expression}");
    }
}

pub(super) fn assert_fails(source: &str, expected: &str) {
    let problem = render(source).expect_err(source);
    assert!(problem.message.contains(expected), "{source}: {}", problem.message);
    assert!(!problem.message.contains("__") || source.contains("__"), "{source}: {}", problem.message);
    assert_eq!(problem.at.line, 2 + source.matches('\n').count(), "{source}");
}

pub(super) fn assert_all_fail(expressions: &[&str], expected: &str) {
    expressions.iter().for_each(|expression| assert_fails(&format!("{{{{ {expression} }}}}"), expected));
}

fn reads(source: &str) -> Vec<String> {
    let reads = templates(source).reads(&Template::file("t.j2"), &context()).unwrap();
    reads.iter().map(|read| format!("{}:{}", read.path.join("."), read.line)).collect()
}

/// A stack with the steps `a` and `b`. The keys of `b` are on line 6.
fn stack(keys: &str, files: &[(&str, &str)]) -> Bundle {
    let mut stack = bundle(&format!(
        "name: s\ngroups: {{all: {{select: {{}}}}}}\n\
         params: {{env: {{default: prod}}, password: {{default: hunter2, secret: true}}, other: {{default: abc, secret: true}}}}\n\
         steps:\n  a: {{nodes: all, run: x, outputs: [o]}}\n  b: {{nodes: all, {keys}}}\n"
    ));
    stack.texts.extend(files.iter().map(|(path, text)| (path.to_string(), text.to_string())));
    stack
}

fn compiled(keys: &str, files: &[(&str, &str)]) -> Built {
    compile_bundle(stack(keys, files), &[]).unwrap()
}

fn refusal(keys: &str, files: &[(&str, &str)]) -> Problem {
    compile_bundle(stack(keys, files), &[]).err().expect(keys)
}

#[test]
fn text_that_reads_as_false_is_no_condition() {
    let conditions = [
        "1 if p.no",
        "not p.upper",
        "p.zero and 1",
        "p.no or 1",
        "1 if p.on and p.no",
        "1 if (p.no if p.on else 1)",
        "1 if 'NULL'",
        "1 if 'n' ~ 'o'",
        "[p.no] | select",
        "[p.no] | reject",
        "[p] | selectattr('no')",
        "[p] | rejectattr('zero')",
    ];
    assert_all_fail(&conditions, "`| bool`");
    assert_fails("{% if p.off %}\n{% elif p.no %}{% endif %}", "in `p.no`, the condition gives the text `no`");
    assert_fails("{% for x in [p.no] if x %}{% endfor %}", "`| bool`");
    assert_fails("{% macro m(x=not p.no) %}{% endmacro %}{{ m() }}", "`| bool`");
    assert_prints(&[
        ("p.empty or p.no", "no"),
        ("p.on and p.zero", "0.00"),
        ("1 if p.word and not p.empty and not p.missing | default(false)", "1"),
        ("['a', '', 0, 1] | select", r#"["a",1]"#),
    ]);
}

#[test]
fn a_misspelt_key_is_no_condition() {
    for source in ["{% if p.wrod %}{% endif %}", "{{ 1 if not p.wrod }}", "{{ p.wrod or 'a' }}"] {
        assert_fails(source, "in `p.wrod`, the condition is undefined");
    }
}

#[test]
fn the_filter_bool_reads_text() {
    assert_prints(&[
        ("['true', 'YES', 'On', 'y', '1', 2, true] | map('bool') | unique", "[true]"),
        ("['False', 'no', 'OFF', 'n', '0', '', 0, none, false] | map('bool') | unique", "[false]"),
    ]);
    assert_all_fail(&["p.word | bool"], "not `web`");
}

#[test]
fn numbers_in_text_are_neither_repeated_nor_joined() {
    for number in ["0.50", "010", "1e3", "+1", ".5", "0x10", "1_000"] {
        assert_fails(&format!("{{% set x = '{number}' %}}{{{{ 2 * 2 * x }}}}"), "`| float`");
    }
    assert_all_fail(&["p.half * 4", "(p.empty or p.half) * 4", "p.nine + p.ten", "p.nine + p.ten + p.ten"], "`| int`");
    assert_prints(&[
        ("p.half | float * 4", "2.0"),
        ("'0' * p.three", "000"),
        ("p.word * 2", "webweb"),
        ("p.nine | string * 2", "99"),
        ("p.word + p.nine + p.ten", "web910"),
        ("p.nine + '0'", "90"),
    ]);
}

#[test]
fn order_needs_values_of_one_type() {
    let mixed = [
        "p.ten >= 13",
        "13 < p.word",
        "p.nothing < 1",
        "p.list > 1",
        "1 < p.three < p.ten",
        "p.ten is gt(13)",
        "[p.ten] | select('>=', 13)",
        "[p] | selectattr('ten', 'lessthan', 13)",
        "p.half.split('.') > [1]",
        "p.nine < p.ten",
        "'1.2.9' < '1.2.10'",
        "p.nine is odd",
        "p.ten is even",
        "p.ten is divisibleby(2)",
    ];
    assert_all_fail(&mixed, "`| int`");
    assert_prints(&[
        ("p.nine | int < p.ten | int", "true"),
        ("'22.04' >= '20.04'", "true"),
        ("p.word < 'x'", "true"),
        ("1 < p.three <= 3.5", "true"),
        ("5 < p.three < p.ten", "false"),
        // A chain that stops early leaves no operand behind for the comparison around it.
        ("p.ten < ('2' if not (5 < p.three < 9) else '')  ~ 'x'", "true"),
    ]);
}

#[test]
fn versions_are_compared_part_by_part() {
    assert_prints(&[
        ("p.nine is version('13', '>=')", "false"),
        ("'1.10' is version('1.9', 'gt')", "true"),
        ("'13.0' is version(13)", "true"),
        ("'v1.0rc1' is version('1.0', operator='<')", "true"),
        ("['22.04', '8.10'] | select('version', '22.4', '==')", r#"["22.04"]"#),
    ]);
    assert_all_fail(&["p.empty is version('1', '>')", "p.nothing is version('1')"], "not a version");
    assert_all_fail(&["p.nine is version('1', '=>')"], "is one of");
}

#[test]
fn values_that_differ_only_in_type_are_not_called_unequal() {
    let confused = [
        "p.ten == 10",
        "0.5 != p.half",
        "p.upper == false",
        "p.off == 'false'",
        "p.no is false",
        "p.ten is eq(10)",
        "80 in p.ports",
        "p.ports.get(80)",
        "p.ten not in [9, 10]",
        "p.ten is in([10])",
        "[{'a': p.ten}] == [{'a': 10}]",
    ];
    assert_all_fail(&confused, "never equals");
    assert_prints(&[
        ("p.ten == 11", "false"),
        ("p.word == 1", "false"),
        ("p.no is true", "false"),
        ("p.ten in [10, '10']", "true"),
        ("81 in p.ports", "false"),
        ("[p.ten, 1] == [10, 2]", "false"),
        ("[p, {}] | selectattr('ten', 'eq', '10') | length", "1"),
    ]);
}

#[test]
fn sorting_refuses_numbers_in_text_where_the_answer_would_be_wrong() {
    let wrong = [
        "[p.half, 2] | sort",
        "[p.half, 2] | min",
        "[p.nine, p.ten] | max",
        "[p.nine, p.ten] | min",
        "[{'a': p.nine}, {'a': p.ten}] | max(attribute='a')",
        "[{'a': [p.half]}, {'a': [2]}] | sort(attribute='b, a.0')",
    ];
    assert_all_fail(&wrong, "map('int')");
    assert_prints(&[
        ("['10.0.0.9', '10.0.0.10'] | sort | first", "10.0.0.10"),
        ("['3', p.nine] | max", "9"),
        ("[{'a': 2}, {'a': 1}] | sort(attribute='a', reverse=true) | min(attribute='a')", r#"{"a":1}"#),
    ]);
}

#[test]
fn every_way_to_make_text_prints_a_value_alike() {
    let ways = [
        "'' ~ x",
        "x ~ ''",
        "'%s' | format(x)",
        "'%(a)s' | format({'a': x})",
        "'{}'.format(x)",
        "'{a}'.format(a=x)",
        "'{0[0]}'.format([x])",
        "''.join([x])",
        "'a' | replace('a', x)",
        "x | replace('?', '')",
        "[x] | map('trim') | first",
        "x | indent",
        "x | safe",
        "x | escape",
        "x | striptags",
        "x | truncate(length=99)",
    ];
    for (value, expected) in [("p.off", "false"), ("p.nothing", ""), ("p.list", "[true,null]")] {
        for way in ways {
            assert_eq!(render(&format!("{{% set x = {value} %}}{{{{ {way} }}}}")).unwrap(), expected, "{way}");
        }
    }
    assert_prints(&[
        ("p.nothing | upper ~ p.nothing | lower ~ p.nothing | title ~ p.nothing | capitalize", ""),
        ("{'a': p.on, 'b': none} | urlencode ~ p.off | urlencode", "a=truefalse"),
        ("'%03d %.1f' | format(p.three, 0.25 * 2)", "003 0.5"),
        ("'aaa' | replace('a', 'b', 2) | replace('b', 'c', count=1)", "cba"),
        ("'a\\nb' | indent(2, first=true)", "  a\n  b"),
        ("p.on is startingwith('t')", "true"),
        ("('a' if p.off) ~ ('a' if p.off) | upper ~ 'b'", "b"),
    ]);
}

#[test]
fn values_without_end_are_errors() {
    let cycle = "{% set ns = namespace() %}{% set ns.x = ns %}\n";
    for way in ["ns ~ ''", "ns == ns.x", "ns < ns", "ns in [ns]", "ns | upper", "ns | pprint", "'{}'.format(ns)"] {
        assert_fails(&format!("{cycle}{{{{ {way} }}}}"), "nested more than");
    }
    let doubled = "{% set ns = namespace(x=[1], y=[1]) %}{% for i in range(50) %}\
        {% set ns.x = [ns.x, ns.x] %}{% set ns.y = [ns.y, ns.y] %}{% endfor %}\n{{ ns.x == ns.y }}";
    assert_fails(doubled, "parts");
    assert_all_fail(&["'a' | indent(99999999999, true)", "('a' * 99999) | replace('a', 'b' * 99999)"], "steps");
}

#[test]
fn messages_quote_what_the_user_wrote() {
    assert_fails("{{ 'é' ~ p.on }}\n{{ (p.nine) | trim >= (13) }}", "in `(p.nine) | trim >= (13)`, text is compared");
    assert_fails("{{ p.on ~ p.on }}{{ p.word ~ p.typo }}", "something is undefined in `p.word ~ p.typo`");
    let wholes =
        ["p.typo == 'db'", "p.typo | upper", "[p] | map(attribute='typo') | join(',')", "p.typo.b", "p.typo[0]"];
    for whole in wholes {
        for source in ["{{ # }}", "{% if # %}{% endif %}", "{% for x in # %}{{ p.on }}{% endfor %}"] {
            assert_fails(&source.replace('#', whole), &format!("something is undefined in `{whole}`"));
        }
    }
    assert_eq!(value_of("{{ params.typo == 'db' }}").unwrap_err(), "something is undefined in `params.typo == 'db'`");
    assert_all_fail(&["p.typo < 1", "p.typo * 2", "p.typo + p.ten", "1 < p.typo < 2", "p.typo | upper"], "undefined");
}

#[test]
fn only_a_guard_allows_a_missing_owner() {
    assert_prints(&[("p.typo.a[0].b | default('d')", "d"), ("(p.typo).a is defined", "false")]);
    let unguarded =
        ["p.typo.a", "1 if p.typo.a", "not p.typo.a", "p.word | default(p.typo.a)", "p[p.typo.a] | default(1)"];
    assert_all_fail(&unguarded, "undefined");
    let keys = "run: x, env: {A: \"{{ node.labels.a.b | default('d') }}\"}";
    assert!(!bind(&compiled(keys, &[])).step(1, &member(0)).unwrap().incomplete);
}

#[test]
fn an_integer_finds_the_key_of_a_parameter() {
    assert_prints(&[
        ("p.ports[80] ~ p.ports[79 + 1] ~ 80 | extract(p.ports)", "httphttphttp"),
        ("p.ports[81] is defined", "false"),
        ("{'1': 'text', 1: 'integer'}[1]", "integer"),
        ("{1: {2: 3} }", r#"{"1":{"2":3}}"#),
    ]);
}

#[test]
fn percent_formats_text_within_the_rules() {
    assert_prints(&[("'%s %s' % (p.on, p.list)", "true [true,null]"), ("'%s' % p.list", "[true,null]")]);
    assert_all_fail(&["p.nine % 2"], "in `p.nine % 2`, `%` is given more values");
    assert_all_fail(&["1 if '%s' % p.no"], "`| bool`");
    assert_all_fail(&["'%s%s' % (1, p.typo)"], "undefined");
    assert_all_fail(&["'%9999999999s' % 1"], "");
}

#[test]
fn a_template_changes_only_what_it_has_made() {
    assert_eq!(
        render("{% set l = p.list | list %}{% do l.append(1) %}{{ l }}{{ p.list }}").unwrap(),
        "[true,null,1][true,null]"
    );
    assert_eq!(
        render("{% set m = dict(p.ports) %}{% do m.update({1: 2}) %}{{ m }}").unwrap(),
        r#"{"80":"http","1":2}"#
    );
    assert_fails("{% set l = p.list | default([]) %}{% do l.append(1) %}", "only a list that it has made");
    assert_fails("{% set m = [p.ports] | first %}{% do m.update(a=1) %}", "only a map that it has made");
    assert_fails("{% set l = [] %}{% do l.append(p.typo) %}", "undefined");
    assert_fails("{% set m = {} %}{% do m.update(p.typo) %}", "undefined");
    assert_fails("{% set l = [] %}{% do l.append({'a': [l]}) %}", "cannot hold itself");
    assert_fails("{% set m = {} %}{% do m.update(a=m) %}", "cannot hold itself");
    assert_fails("{% set l = [1] %}{% for i in range(99) %}{% do l.extend(l) %}{% endfor %}", "parts");
}

#[test]
fn a_macro_may_have_the_name_of_a_method() {
    let files = [("lib.j2", "{% macro update() %}u{% endmacro %}{% macro copy() %}c{% endmacro %}")];
    let stack =
        compiled("files: {/f: {content: \"{% import 'lib.j2' as lib %}{{ lib.update() }}{{ lib.copy() }}\"}}", &files);
    assert_eq!(content(&applied(bind(&stack).step(1, &member(0)).unwrap()).files[0]), "uc");
}

#[test]
fn long_chains_stay_within_the_parsers_depth() {
    for (operator, expected) in [(" ~ ", "3".repeat(160)), (" + ", "480".into()), (" and ", "3".into())] {
        assert_prints(&[(&["p.three"; 160].join(operator), &expected)]);
    }
}

/// An expression over whole numbers, with parentheses here and there.
fn random_expression(random: &mut fastrand::Rng, depth: u32) -> String {
    if depth == 0 {
        return random.choice(["a", "b", "2", "-a", "l[0]", "l.1", "(a, b)[1]", "{'k': a}.k", "a|abs"]).unwrap().into();
    }
    let forms = "X + X;X * X;X % X;X % 3;l[(X) and 1];(X) is in [l][0];[l][0].1|default(X);X - X;X < X;X == X;X <= X != X;X and X;X or X;not X;not not X;(X);((X));X if X else X;\
        X in [X];X not in (X, 2);(X) is odd;(X) is not odd;[X][0];(X)|int;((X)|int ~ 1)|length;(X)if(X)else(X)";
    let form = random.choice(forms.split(';').collect::<Vec<_>>()).unwrap();
    let mut parts = form.split('X');
    let mut expression = parts.next().unwrap().to_owned();
    for part in parts {
        let inner_depth = random.u32(..depth);
        expression += &random_expression(random, inner_depth);
        expression += part;
    }
    expression
}

#[test]
fn the_inserted_checks_change_no_result() {
    let mut random = fastrand::Rng::with_seed(1);
    let context = minijinja::context! { a => 3, b => 0, l => vec![1, 2] };
    let plain = Environment::new();
    let templates = templates("");
    let mut compared = 0;
    for _ in 0..3000 {
        let expression = random_expression(&mut random, 4);
        let expected = plain.compile_expression(&expression).and_then(|compiled| compiled.eval(context.clone()));
        let Ok(expected) = expected else { continue };
        // A comparison of a list with a number is refused on purpose.
        match templates
            .evaluate(&Template::expression(&format!("{expression} "), &Location::new("t", 1)), context.clone())
        {
            Ok(value) => assert_eq!(value, expected, "{expression}"),
            Err(failure) => assert!(failure.problem.message.contains("a list"), "{expression}: {}", failure.problem),
        }
        compared += 1;
    }
    assert!(compared > 2000, "{compared}");
}

#[test]
fn unknown_filters_tests_and_functions_are_found_in_every_branch() {
    let cases = [
        ("{{ 1 | uper }}", "unknown filter `uper`; did you mean `upper`?"),
        ("{{ 1 is od }}", "unknown test `od`; did you mean `odd`?"),
        ("{{ rnage(3) }}", "unknown function `rnage`; did you mean `range`?"),
        ("{{ debug() }}", "unknown function `debug`"),
        ("{{ 1 | __left }}", "unknown filter"),
        ("{{ [] | map('uper') }}", "unknown filter"),
        ("{{ [] | map('select', 'od') }}", "unknown test"),
        ("{{ [] | reject('od') }}", "unknown test"),
        ("{{ [] | selectattr('a', 'od') }}", "unknown test"),
        ("{% filter trim | uper %}{% endfilter %}", "unknown filter"),
        ("{% set x | uper %}{% endset %}", "unknown filter"),
        ("{% macro m(a=1 | uper) %}{% endmacro %}", "unknown filter"),
        ("{% call nowhere() %}{% endcall %}", "unknown function"),
    ];
    for (source, expected) in cases {
        assert_fails(&format!("{{% if false %}}\n{source}{{% endif %}}"), expected);
    }
    let unset = bundle(
        "name: s\ngroups: {g: {select: {}}}\nparams: {p: {type: string}}\n\
         steps: {a: {nodes: g, when: false, run: x, env: {A: '{{ params.p | uper }}'}}}",
    );
    let problem = compile(Input::new("stack.yaml", Arc::new(unset), &Given::default(), Missing::Allow)).err().unwrap();
    assert!(problem.message.contains("unknown filter"), "{problem}");
}

#[test]
fn a_name_is_read_from_outside_unless_it_is_certainly_set() {
    let cases: [(&str, &[&str]); 11] = [
        ("params.a\n{{ steps['x-y'].outputs[params.k] }}", &["steps.x-y.outputs:2", "params.k:2"]),
        ("{% for node in peers if node.a %}{{ node.b }}{% else %}{{ node.c }}{% endfor %}", &["peers:1", "node.c:1"]),
        ("{% if 1 %}{% set params = {} %}{{ params.a }}{% endif %}{{ params.b }}", &["params.b:1"]),
        ("{% set params = params.a %}{{ params.b }}", &["params.a:1"]),
        ("{% with node = 1 %}{{ node.a }}{% endwith %}{{ node.b }}", &["node.b:1"]),
        ("{% macro m(node=node.a) %}{{ node.b }}{% endmacro %}{{ m(node.c) }}", &["node.a:1", "node.c:1"]),
        ("{% set node = 1 %}{% block b %}{{ node.a }}{% endblock %}", &["node.a:1"]),
        ("{{ params.a[1:params.b] }}", &["params.a:1", "params.b:1"]),
        ("{{ params.get('a') }}", &["params:1"]),
        ("{{ params.copy().a }}", &["params:1"]),
        ("{# {% set x = 1 %} #}{{ x }}", &["x:1"]),
    ];
    for (source, expected) in cases {
        assert_eq!(reads(source), expected, "{source}");
    }
}

#[test]
fn a_secret_is_tracked_through_every_kind_of_include() {
    let files = [("prod.j2", "{% macro m() %}{{ params.password }}{% endmacro %}{{ m() }}")];
    let includes = [
        "{% include params.env ~ '.j2' %}",
        "{% include ['absent.j2', 'prod.j2'] %}",
        "{% for name in [params.env] %}{% include name ~ '.j2' %}{% endfor %}",
        "{% import params.env ~ '.j2' as lib %}{{ lib.m() }}",
        "{% from params.env ~ '.j2' import m %}{{ m() }}",
        "{% extends params.env ~ '.j2' %}",
    ];
    for include in includes {
        let stack = compiled(&format!("files: {{/f: {{content: \"{include}\"}}}}"), &files);
        let file = &applied(bind(&stack).step(1, &member(0)).unwrap()).files[0];
        assert_eq!((content(file), file.secret), ("hunter2", true), "{include}");
        let problem = refusal(&format!("services: {{s: {{exec: [a, \"{include}\"]}}}}"), &files);
        assert!(problem.message.contains("holds a secret"), "{include}: {problem}");
    }
}

#[test]
fn a_failure_in_a_computed_include_does_not_show_its_secret() {
    let keys = "files: {/f: {content: \"{% for e in [params.env] %}{% include e ~ '.j2' %}{% endfor %}\"}}";
    for source in ["{{ fail(params.password) }}", "{% include params.password %}"] {
        let problem = refusal(keys, &[("prod.j2", source)]);
        assert!(problem.message.contains("the cause is not shown"), "{problem}");
    }
}

#[test]
fn a_step_waits_for_what_a_computed_include_reads() {
    // No rendering with a made-up node takes this branch.
    let keys = "files: {/f: {content: \"{% if node.index == 1 %}{% include params.env ~ '.j2' %}{% endif %}\"}}";
    let stack = compiled(keys, &[("prod.j2", "{{ steps.a.outputs.o }}")]);
    assert_eq!(stack.plan.steps[1].waits_for, [0]);
    assert!(bind(&stack).step(1, &member(1)).unwrap().incomplete);
}

#[test]
fn a_fact_compared_with_a_number_is_refused_before_any_node_is_known() {
    let problem = refusal("run: x, when: node.facts.os_version >= 13", &[]);
    assert!(problem.message.contains("version('13', '>=')") && problem.at.line == 6, "{problem}");
    compiled("run: x, when: \"node.facts.os_version is version('13', '>=')\"", &[]);
    assert!(refusal("run: x, when: \"'0'\"", &[]).message.contains("`| bool`"));
}

#[test]
fn a_rendered_step_lists_the_secret_parameters_that_it_read() {
    let stack = compiled("run: x, env: {A: '{{ params.password }}', B: '{{ params.password | length }}'}", &[]);
    assert_eq!(bind(&stack).step(1, &member(0)).unwrap().secrets, [Secret::Text("hunter2".into())]);
    assert_eq!(bind(&stack).step(0, &member(0)).unwrap().secrets, []);
}

#[test]
fn a_reader_notes_the_facts_that_are_read() {
    use crate::stack::params::Params;
    use crate::stack::{scope, top_level};

    let sources = Arc::new(stack("run: x", &[]));
    let top = top_level("stack.yaml", &*sources).unwrap();
    let templates = Templates::new(sources);
    let params = Params::new(Default::default());
    let outline = crate::stack::outlining::read(&top, "s".parse().unwrap(), &templates, &params).unwrap();
    let scope = scope::Scope::stand_in(&outline);
    let cases = [
        ("[node.name, node.index, node.labels.a, feeds.f, steps.a.outputs.o]", ""),
        ("[node.address, node.facts.cpus]", "address cpus"),
        ("node", "*"),
        ("node.facts.get('os')", "*"),
        ("peers", "*"),
        ("groups.all", "*"),
        ("steps.a", "*"),
        ("steps.a.nodes", "*"),
        ("steps", "*"),
    ];
    for (expression, expected) in cases {
        let node = crate::stack::node_value::OwnNode::new(Some(scope::stand_in_node()), &scope);
        let mut reader = Reader::new(&templates, &outline, &params, &scope, 1, node);
        reader.json(&stoker_plan::yaml::parse("t", &format!("\"{{{{ {expression} }}}}\"")).unwrap()).unwrap();
        assert_eq!(Vec::from_iter(reader.seen.facts).join(" "), expected, "{expression}");
    }
}

const INDENTED_BLOCK: &str = "  {% if true %}\na\n  {% endif %}\n";

fn rendered_with(files: &[(&str, &str)], template: Template) -> Result<String, Problem> {
    let texts = files.iter().map(|(path, text)| (path.to_string(), text.to_string())).collect();
    let templates = Templates::new(Arc::new(Bundle { texts, ..Bundle::default() }));
    templates.reads(&template, &context())?;
    templates.evaluate(&template, context()).map(|text| text.to_string()).map_err(|failure| failure.problem)
}

#[test]
fn one_file_is_rendered_with_the_whitespace_of_each_template_that_includes_it() {
    let templates = templates(INDENTED_BLOCK);
    let including = Template::inline("{% include 't.j2' %}", &Location::default(), false).unwrap();
    let cases =
        [(false, false, "  \na\n  \n"), (true, false, "  a\n  "), (false, true, "\na\n\n"), (true, true, "a\n")];
    for (trim_blocks, lstrip_blocks, expected) in cases {
        let template = including.clone().with_whitespace(Whitespace { trim_blocks, lstrip_blocks });
        assert_eq!(templates.evaluate(&template, context()).ok(), Some(expected.into()));
    }
}

#[test]
fn a_header_is_read_as_users_write_it() {
    let headers = [
        "#jinja2: trim_blocks: True, lstrip_blocks: \"True\"",
        "#jinja2:lstrip_blocks:'true',trim_blocks:true",
        "#jinja2: trim_blocks : True , lstrip_blocks: True\r",
    ];
    for header in headers {
        let source = format!("{header}\n{INDENTED_BLOCK}");
        assert_eq!(rendered_with(&[("t.j2", &source)], Template::file("t.j2")).unwrap(), "a\n", "{header}");
    }
    let files = [("t.j2", "{% include 'part.j2' %}"), ("part.j2", "#jinja2: trim_blocks: True\n{# #}\na")];
    assert_eq!(rendered_with(&files, Template::file("t.j2")).unwrap(), "\na");
}

#[test]
fn errors_in_and_after_a_header_have_their_own_lines() {
    let cases = [
        ("#jinja2: variable_start_string: '[%'\n", 1, "and not `variable_start_string`"),
        ("#jinja2: trim_blocks: \"False\"\n", 1, "without quotes"),
        ("#jinja2: trim_blocks\n", 1, "`trim_blocks: True`"),
        ("#jinja2: trim_blocks: True\n{# #}\n{{ 1 | uper }}", 3, "unknown filter"),
        ("#jinja2: trim_blocks: True\n{# #}\n{{ 1 + }}", 3, "does not parse"),
        ("#jinja2: trim_blocks: True\n{# #}\n{{ params.nine * 2 }}", 3, "in `params.nine`"),
    ];
    for (source, line, expected) in cases {
        for start in ["part.j2", "t.j2"] {
            let files = [("t.j2", "\n\n\n{% include 'part.j2' %}"), ("part.j2", source)];
            let problem = rendered_with(&files, Template::file(start)).unwrap_err();
            assert_eq!((&*problem.at.file, problem.at.line), ("part.j2", line), "{source}");
            assert!(problem.message.contains(expected), "{problem}");
        }
    }
}

/// The value of a scalar of the stack file.
fn value_of(text: &str) -> Result<serde_json::Value, String> {
    let template = Template::inline(text, &Location::new("stack.yaml", 1), false).unwrap();
    let value = templates("").evaluate(&template, context()).map_err(|failure| failure.problem.message)?;
    if value.is_undefined() { Err("undefined".into()) } else { Ok(serde_json::to_value(&value).unwrap()) }
}

#[test]
fn one_expression_keeps_its_type_whatever_braces_it_holds() {
    assert_eq!(value_of("{{ {'tls': {'on': true}} }}"), Ok(json!({"tls": {"on": true}})));
    assert_eq!(value_of("{{- ['{{.Names}}'] -}}"), Ok(json!(["{{.Names}}"])));
    assert_eq!(value_of("{{ 1 }}{{ 2 }}"), Ok(json!("12")));
    assert_eq!(value_of("{{ 1 }} }}"), Ok(json!("1 }}")));
    assert!(value_of("{{ 'a }}").unwrap_err().contains("does not parse"));
}

#[test]
fn an_if_without_an_else_gives_none() {
    assert_eq!(value_of("{{ '--tls' if params.off }}"), Ok(json!(null)));
    assert_eq!(value_of("{{ params.typo if params.on }}"), Err("undefined".into()));
}
