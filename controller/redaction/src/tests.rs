use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE, Engine};
use serde_json::json;

use super::{Secret, *};

const AWKWARD: &str = "pä ss+w$r/d\"'😀&x";

fn masker(secrets: &[&str], public_names: &[&str]) -> Masker {
    let patterns = secrets.iter().map(|secret| Arc::new(Patterns::new(&[Secret::Text(secret.to_string())])));
    Masker::new(patterns.collect(), public_names.iter().map(|name| name.to_string()))
}

fn streamed<'a>(masker: &Masker, chunks: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut pending = Vec::new();
    let mut output = Vec::new();
    for chunk in chunks {
        pending.extend(chunk);
        output.extend(masker.drain(&mut pending));
    }
    output.extend(masker.bytes(&pending));
    output
}

/// Masks the text as a whole, and checks that a stream of single bytes gives the same.
fn mask(masker: &Masker, text: &str) -> String {
    let mut masked = text.to_owned();
    masker.mask(&mut masked);
    assert_eq!(String::from_utf8(streamed(masker, text.as_bytes().chunks(1))).unwrap(), masked, "{text:?}");
    masked
}

#[test]
fn a_secret_is_masked_with_the_control_sequences_inside_it() {
    let masker = masker(&["hunter2"], &[]);
    let hidden = [
        "\x1b[01;31m\x1b[K",
        "\x1b(B\x1b[m",
        "\x1b[38:5:1m",
        "\u{9b}0m",
        "\x1b]8;;https://example.org\x1b\\",
        "\x1b]0;title\x07",
        "\x1bPq\x1b\\",
        "\0\r\x08\x7f",
        // A terminal takes the next letter as well, but the web page does not.
        "\x1b",
    ];
    for hidden in hidden {
        assert_eq!(mask(&masker, &format!("\x1b[1m<hun{hidden}ter2\x1b[m>")), "\x1b[1m<***\x1b[m>", "{hidden:?}");
    }
    assert_eq!(mask(&masker, "\x1b]8;;https://a:hunter2@b\x07link"), "\x1b]8;;https://a:***@b\x07link");
    assert_eq!(mask(&masker, "hun\tter2 hun\nter2"), "hun\tter2 hun\nter2");
}

#[test]
fn a_secret_is_masked_as_common_tools_escape_it() {
    let masker = masker(&[AWKWARD, "one\ntwo\x1b!"], &[]);
    let cases = [
        // bash's %q, in the locales C and C.UTF-8.
        (r#"$'p\303\244 ss+w$r/d"\'\360\237\230\200&x'"#, "$'***'"),
        (r#"pä\ ss+w\$r/d\"\'😀\&x"#, "***"),
        (r"$'one\ntwo\E!'", "$'***'"),
        // JSON from Python, from other writers, and inside JSON.
        (r#""p\u00e4 ss+w$r/d\"'\ud83d\ude00&x""#, r#""***""#),
        (r#""p\u00E4 ss\u002Bw$r\/d\"'\uD83D\uDE00\u0026x""#, r#""***""#),
        (r#""\"p\\u00e4 ss+w$r/d\\\"'\\ud83d\\ude00&x\"""#, r#""\"***\"""#),
        // Python's quote_plus, quote, repr of bytes and shlex.quote.
        ("a=p%C3%A4+ss%2Bw%24r%2Fd%22%27%F0%9F%98%80%26x&b", "a=***&b"),
        ("p%C3%A4%20ss%2Bw%24r/d%22%27%F0%9F%98%80%26x", "***"),
        (r#"b'p\xc3\xa4 ss+w$r/d"\'\xf0\x9f\x98\x80&x'"#, "b'***'"),
        (r#"'pä ss+w$r/d"'"'"'😀&x'"#, "'***'"),
        (r#"'pä ss+w$r/d"'\''😀&x'"#, "'***'"),
        // Escaped, and then coloured.
        ("p%C3%\x1b[31mA4+ss\x1b[m%2bw%24r%2fd%22%27%F0%9F%98%80%26x", "***"),
    ];
    for (text, expected) in cases {
        assert_eq!(mask(&masker, text), expected);
    }
}

#[test]
fn a_secret_is_masked_inside_base64_at_any_offset() {
    let masker = masker(&[AWKWARD], &[]);
    assert_eq!(mask(&masker, "cMOkIHNzK3ckci9kIifwn5iAJng="), "***=");
    assert_eq!(mask(&masker, "Basic dXNlcjpww6Qgc3MrdyRyL2QiJ/CfmIAmeA=="), "Basic dXNlcjp***A==");
    for engine in [BASE64_STANDARD, BASE64_URL_SAFE] {
        for before in 0..70 {
            let encoded = engine.encode(format!("{}{AWKWARD} and more", "x".repeat(before)));
            let lines: Vec<_> = encoded.as_bytes().chunks(76).map(|line| str::from_utf8(line).unwrap()).collect();
            for line_break in ["", "\n", "\r\n", "\\n"] {
                let masked = mask(&masker, &lines.join(line_break));
                let shown = masked.replace(line_break, "").replace(MASK, "").len();
                assert!(shown <= encoded.len() - (AWKWARD.len() * 4 / 3 - 1), "{masked}");
            }
        }
    }
}

#[test]
fn only_text_is_recognised_by_its_lines() {
    let secrets = [
        Secret::Text("{\nfirst-long-line\nshort\n}\n".into()),
        Secret::Rendered("listen 8080\nkey ABC\n".into()),
        Secret::Text("ab".into()),
    ];
    let masker = Masker::new(vec![Arc::new(Patterns::new(&secrets))], []);
    assert_eq!(mask(&masker, "{ first-long-line short ab listen 8080"), "{ *** short ab listen 8080");
    assert_eq!(mask(&masker, "listen 8080\r\nkey ABC\r\n"), "***\r\n");
}

#[test]
fn secrets_that_overlap_or_start_alike_are_masked_whole() {
    let secrets = ["abcd", "cdef", "abcdXY", "abcdXZZ"].map(|text| Secret::Text(text.into()));
    let masker = Masker::new(vec![Arc::new(Patterns::new(&secrets))], []);
    assert_eq!(mask(&masker, "abcdef abcdXY abcdXZ! abcdabcd"), "*** *** ***XZ! ******");
}

#[test]
fn a_secret_is_left_alone_only_inside_a_longer_public_name() {
    let masker = masker(&["postgres", "x/private"], &["/etc/postgres/x", "postgresql.service", "postgres", "/srv"]);
    for public in ["/etc/postgres/x", "postgresql.service", "/etc/\x1b[31mpostgres\x1b[m/x"] {
        assert_eq!(mask(&masker, public), public);
    }
    assert_eq!(mask(&masker, "postgres /etc/postgres/y /etc/postgres/x/private"), "*** /etc/***/y /etc/postgres/***");
}

#[test]
fn keys_and_texts_of_json_are_masked() {
    let masked = masker(&["hunter2"], &[]).json(json!({"hunter2": ["a hunter2", 1, null]}));
    assert_eq!(masked, json!({"***": ["a ***", 1, null]}));
}

#[test]
fn complete_lines_are_not_held_back() {
    let masker = masker(&["hunter2"], &[]);
    for line in ["hunt\n", "100%\n", "C:\\\n", "\x1b[1mdone\x1b[m\r\n", "\x1b]broken\n", "\x1b[\n"] {
        let mut pending = format!("{line}hun\x1b[3").into_bytes();
        assert_eq!(masker.drain(&mut pending), line.as_bytes(), "{line:?}");
        assert_eq!(pending, b"hun\x1b[3");
    }
}

#[test]
fn a_masker_without_secrets_holds_nothing_back() {
    let masker = masker(&["ab"], &["/etc"]);
    assert!(masker.is_empty());
    assert_eq!(masker.drain(&mut b"word\x1b[".to_vec()), b"word\x1b[");
}

#[test]
fn what_is_held_back_is_bounded() {
    let masker = masker(&["hunter2"], &[]);
    let mut pending = format!("hun{}", format!("\x1b[{}m", "0".repeat(1000)).repeat(1100)).into_bytes();
    assert!(pending.len() > MAX_PENDING);
    masker.drain(&mut pending);
    assert!(pending.len() <= MAX_PENDING);
}

#[test]
fn patterns_take_memory_in_proportion_to_the_secret() {
    let mut random = fastrand::Rng::with_seed(1);
    let secret: String = (0..4096).map(|at| if at % 65 == 64 { '\n' } else { random.alphanumeric() }).collect();
    let held = Patterns::new(&[Secret::Text(secret)]).spellings.bytes_held();
    assert!(held < 16 * 4096, "{held}");
}

#[test]
fn a_stream_is_masked_alike_wherever_its_chunks_end() {
    let almost_a_line = "Q".repeat(57);
    let pieces: Vec<_> =
        "a|a|b|b|ab|ba|ä| |+|\n|\r|\x1b|\x1b[|1|m|\x1b[m|\x1b]|\x07|\u{9b}|(|\\|\\\\|\\n|\\u00|\\x|\\141|61|\
        \\ud83d|\\ude00|%|%62|YW|Jh|YmFi"
            .split('|')
            .chain([almost_a_line.as_str()])
            .collect();
    let words = ["aba", "abab", "bab", "a b", "aäb", "a\nb", "b\\a", "a😀", "b%a", "aaa"];
    let mut random = fastrand::Rng::with_seed(1);
    let mut changed = 0;
    for _ in 0..4000 {
        let secrets = random.choose_multiple(words, 3);
        let masker = masker(&secrets, &random.choose_multiple(["abab", "baba", "aaab", "+aba "], 1));
        let text: String = (0..random.usize(..40)).map(|_| pieces[random.usize(..pieces.len())]).collect();
        let whole = masker.bytes(text.as_bytes());
        let size = random.usize(1..12);
        assert_eq!(streamed(&masker, text.as_bytes().chunks(size)), whole, "{secrets:?} in {text:?} by {size}");
        changed += usize::from(whole != text.as_bytes());
    }
    assert!(changed > 400, "{changed}");
}
