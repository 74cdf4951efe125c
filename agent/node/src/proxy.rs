//! The node's proxy, for package managers and image pulls. systemd gives its services none of `/etc/environment`.

use std::collections::BTreeMap;

use anyhow::Context;
use stoker_io::durable;

/// The later wins. The second is root's alone, and the module `add-proxy` writes it.
const FILES: [&str; 2] = ["/etc/environment", "/etc/stoker/proxy.env"];

const NAMES: [&str; 5] = ["http_proxy", "https_proxy", "ftp_proxy", "all_proxy", "no_proxy"];

/// Each in lower case and in capitals, since programs differ in which they read.
pub fn variables() -> anyhow::Result<BTreeMap<String, String>> {
    let mut variables = BTreeMap::new();
    for path in FILES {
        let content = durable::read(path.as_ref()).with_context(|| format!("cannot read {path}"))?;
        for (name, value) in settings(&String::from_utf8_lossy(&content.unwrap_or_default())) {
            variables.insert(name.to_uppercase(), value.clone());
            variables.insert(name.into(), value);
        }
    }
    Ok(variables)
}

/// Where a file has both spellings of a name, that in lower case counts.
fn settings(text: &str) -> Vec<(&'static str, String)> {
    let assignments: BTreeMap<_, _> = text.trim_start_matches('\u{feff}').lines().filter_map(assignment).collect();
    let value = |name: &str| assignments.get(name).or_else(|| assignments.get(name.to_uppercase().as_str()));
    NAMES.into_iter().filter_map(|name| Some((name, value(name)?.clone()))).collect()
}

/// As `pam_env` reads a line, so `$` is not special. Between double quotes, a backslash protects what follows it.
fn assignment(line: &str) -> Option<(&str, String)> {
    let (name, value) = line.trim().trim_start_matches("export ").split_once('=')?;
    let mut characters = value.chars();
    let value = match characters.next() {
        Some('\'') => characters.take_while(|character| *character != '\'').collect(),
        Some('"') => std::iter::from_fn(|| match characters.next()? {
            '"' => None,
            '\\' => characters.next(),
            other => Some(other),
        })
        .collect(),
        _ => value.split('#').next()?.trim().into(),
    };
    Some((name.trim(), value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proxy_is_read_however_its_line_was_typed() {
        for text in [
            "http_proxy=http://u:p$1@proxy:3128",
            "\u{feff}http_proxy=\"http://u:p$1@proxy:3128\"\r\nPATH=/bin\r\n",
            "  export HTTP_PROXY='http://u:p$1@proxy:3128'  \n#http_proxy=http://old\n",
            "http_proxy=http://u:p$1@proxy:3128 # the office's\nHTTP_PROXY=http://other\n",
            "http_proxy=\"http://u:p\\$1@proxy:3128\"\n",
        ] {
            assert_eq!(settings(text), [("http_proxy", "http://u:p$1@proxy:3128".into())], "{text:?}");
        }
    }
}
