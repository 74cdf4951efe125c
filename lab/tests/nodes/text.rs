//! Users' text stays text.

use crate::harness::Lab;

const TEXTS: [&str; 5] = [
    "100% %h %% $HOME ${HOME} $$ $(touch /pwned) `touch /pwned` \"double\" 'single' back\\slash \\n \\",
    " two\nlines\n\n#not a comment\\\nend\ttab \r é 日本 ; ",
    "{{ 7 * 7 }} {% if x %} {# gone #}",
    "http://user:p%40ss%25w0rd@proxy.example:3128",
    ";",
];

#[test]
fn any_text_reaches_scripts_files_environments_and_arguments_byte_for_byte() {
    let lab = Lab::new(1);
    lab.stack(
        r#"
params: {text: {}}
steps:
  produce:
    nodes: all
    env: {TEXT: "{{ params.text }}"}
    outputs: [text]
    files:
      /etc/text.env: {env: {TEXT: "{{ params.text }}"}}
    run: |
      mkdir -p /seen
      printf %s "$TEXT" >/seen/script
      printf '%s\n' "$TEXT" >"$STOKER_OUTPUTS/text"
      env -i sh -c '. /etc/text.env; printf %s "$TEXT" >/seen/sourced'
  consume:
    nodes: all
    settle: 0s
    files:
      /seen/content: {content: "{{ steps.produce.outputs.text[0] }}"}
    services:
      own:
        exec:
          - sh
          - -c
          - printf %s "$1" >/seen/argument; printf %s "$TEXT" >/seen/environment; exec sleep infinity
          - ""
          - "{{ steps.produce.outputs.text[0] }}"
        env: {TEXT: "{{ params.text }}"}
      reading:
        exec: [sh, -c, 'printf %s "$TEXT" >/seen/env-file; exec sleep infinity']
        unit: {Service: {EnvironmentFile: /etc/text.env}}
    check: {run: 'test "$(pgrep -cx sleep)" = 2'}
outputs: {text: "{{ steps.produce.outputs.text[0] }}"}
"#,
    );
    for text in TEXTS {
        lab.run_with(&["deploy", ".", "-p", &format!("text={text}")]).ok();
        for way in ["script", "sourced", "content", "argument", "environment", "env-file"] {
            assert_eq!(lab.sh(1, &format!("cat /seen/{way}")), text, "through {way}");
        }
        assert_eq!(lab.run("outputs app --json").json()["text"], text);
        assert_eq!(lab.run_with(&["exec", "--all", "--json", "--", "printf", "%s", text]).json()[0]["output"], text);
    }
    assert!(!lab.holds(1, "test -e /pwned"));
}

#[test]
fn files_saved_on_windows_work_and_sources_stay_byte_for_byte() {
    let lab = Lab::new(1);
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let stack = "\
name: app
params: {country: {}}
groups: {all: {select: {}}}
steps:
  inline:
    nodes: all
    env: {A: NO, B: 1.10, C: 010, D: '{{ params.country }}'}
    files:
      /template: {template: t.j2}
      /source: {source: t.j2}
    run: |
      echo $A $B $C $D >/inline
      echo second >>/inline
  file: {nodes: all, script: s.sh}
";
    lab.file("stack.yaml", windows(stack));
    lab.file("t.j2", windows("{{ node.name }}\nend\n"));
    lab.file("s.sh", windows("#!/bin/bash\n[[ 1 ]] && echo script >/script\n"));
    lab.file("params.yaml", windows("country: NO\n"));
    lab.run("deploy . -f params.yaml").ok();
    assert_eq!(lab.sh(1, "cat /inline /script /template"), "NO 1.10 010 NO\nsecond\nscript\nn1\nend\n");
    assert_eq!(lab.sh(1, "cat /source"), windows("{{ node.name }}\nend\n"));
}

#[test]
fn bad_input_in_a_later_step_touches_no_node() {
    let lab = Lab::new(1);
    let mistakes = [
        ("rnu: x", "did you mean `run`?"),
        ("run: x, run: y", "is repeated"),
        ("run: x, retries: [1]", "expected a whole number"),
        ("run: x, env: {A: '{{ params.nope }}'}", "`params.nope` is undefined"),
        ("run: x, env: {A: '{{ node.labels.zone }}'}", "for the node n1"),
        ("run: x, needs: [third]", "comes later"),
        ("files: {etc/x: {content: x}}", "an absolute path"),
        ("files: {'{{ node.name }}/x': {content: x}}", "found `n1/x`"),
        ("services: ['a b']", "unit's name"),
    ];
    for (keys, cause) in mistakes {
        let stack = format!(
            "steps:\n  first: {{nodes: all, run: touch /touched}}\n  second: {{nodes: all, {keys}}}\n  third: {{nodes: all, run: x}}"
        );
        lab.deploy(&stack).exits(2).says("./stack.yaml:5: ").says(cause);
    }
    lab.deploy("params: {needed: {}}\nsteps: {first: {nodes: all, run: touch /touched}}")
        .exits(2)
        .says("stack.yaml:3: the parameter `needed` is missing");
    assert_eq!(
        lab.sh(
            1,
            "find /touched /var/lib/stoker-agent/attempts /var/lib/stoker-agent/settled -mindepth 1 2>/dev/null || true"
        ),
        ""
    );
    assert_eq!(lab.run("status --json").json(), serde_json::json!([]));
}
