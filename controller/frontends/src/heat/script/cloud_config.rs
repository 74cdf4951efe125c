//! The part of cloud-config that Stoker carries out, as lines of shell.

use base64::prelude::{BASE64_STANDARD, Engine};
use indexmap::IndexSet;

use super::{quote, settings};
use crate::heat::value::{Map, Value};
use crate::heat::{document, python};

const KEYS: [&str; 9] = [
    "write_files",
    "bootcmd",
    "runcmd",
    "packages",
    "package_update",
    "package_upgrade",
    "final_message",
    "merge_how",
    "merge_type",
];
const FILE_KEYS: [&str; 7] = ["path", "content", "encoding", "owner", "permissions", "append", "defer"];

#[derive(Default)]
pub struct CloudConfig(Map);

pub fn parse(name: &str, text: &str) -> Result<Value, String> {
    document::parse(name, text)
        .map(|node| document::value(&node))
        .map_err(|problem| format!("in the user data, {problem}"))
}

/// The keys of a map that are not `known`, each after `prefix`. cloud-init takes `-` for `_` in most.
pub fn unknown_keys(map: &Value, prefix: &str, known: &[&str]) -> Vec<String> {
    let keys = map.map().into_iter().flatten().map(|(key, _)| python::text(key));
    keys.filter(|key| !known.contains(&key.replace('-', "_").as_str())).map(|key| format!("{prefix}{key}")).collect()
}

/// The settings of one merger in `merge_how`, which is text such as `list(append)+dict()`, or a list of maps.
fn settings(how: &Value, merger: &str) -> Vec<String> {
    let words = |text: &str| Vec::from_iter(text.split(',').map(|word| word.trim().replace('-', "_")));
    let in_text = how
        .text()
        .into_iter()
        .flat_map(|text| text.split('+'))
        .filter_map(|part| part.trim().strip_prefix(merger)?.strip_prefix('(')?.strip_suffix(')'));
    let in_list = how.list().into_iter().flatten().filter(|entry| entry.get("name") == Some(&merger.into()));
    in_text
        .flat_map(words)
        .chain(in_list.filter_map(|entry| entry.get("settings")?.list()).flatten().map(python::text))
        .collect()
}

impl CloudConfig {
    /// As cloud-init does: a later part's key replaces an earlier one's, unless its `merge_how` says otherwise.
    pub fn merge(&mut self, part: Value) -> Result<(), String> {
        if part.is_null() {
            return Ok(());
        }
        part.map().ok_or("cloud-config must be a map")?;
        let how = part.get("merge_how").or(part.get("merge_type")).cloned().unwrap_or("dict(replace)".into());
        let of_maps = settings(&how, "dict");
        let of_lists = settings(&how, "list");
        let has = |settings: &[String], wanted: &str| settings.iter().any(|setting| setting == wanted);
        for (key, new) in part.map().into_iter().flatten() {
            let old = self.0.get(key);
            let lists = old.and_then(Value::list).zip(new.list());
            let merges_lists = has(&of_maps, "recurse_array") || has(&of_maps, "recurse_list");
            let lists = if merges_lists { lists } else { None };
            let merged = match lists {
                _ if old.is_none() || has(&of_maps, "replace") => new.clone(),
                Some((old, new)) if has(&of_lists, "append") => [old, new].concat().into(),
                Some((old, new)) if has(&of_lists, "prepend") => [new, old].concat().into(),
                Some((old, new)) if !has(&of_lists, "no_replace") => {
                    new.iter().chain(old.iter().skip(new.len())).take(old.len()).cloned().collect()
                }
                _ => continue,
            };
            self.0.insert(key.clone(), merged);
        }
        Ok(())
    }

    /// Names them all at once.
    pub fn refuse_unsupported(&self) -> Result<(), String> {
        let mut keys = unknown_keys(&self.0.clone().into(), "", &[&KEYS[..], &settings::KEYS].concat());
        keys.extend(self.list("write_files")?.iter().flat_map(|file| unknown_keys(file, "write_files.", &FILE_KEYS)));
        keys.extend(settings::unsupported(self));
        let keys = Vec::from_iter(IndexSet::<String>::from_iter(keys).iter().map(|key| format!("`{key}`")));
        if keys.is_empty() {
            Ok(())
        } else {
            Err(format!("cloud-config has keys that are not supported: {}", keys.join(", ")))
        }
    }

    pub fn get(&self, key: &str) -> &Value {
        let get = |key: &str| self.0.get(&Value::from(key));
        get(key).or_else(|| get(&key.replace('_', "-"))).unwrap_or(&Value::Null)
    }

    fn list(&self, key: &str) -> Result<&[Value], String> {
        self.get(key)
            .list()
            .or(self.get(key).is_null().then_some(&[]))
            .ok_or_else(|| format!("`{key}` of cloud-config must be a list"))
    }

    /// A script of `bootcmd` or `runcmd`.
    pub fn commands(&self, key: &str) -> Result<Option<String>, String> {
        let line = |command: &Value| match command {
            Value::List(words) => words
                .iter()
                .map(|word| Ok(quote(&python::text(word))? + " "))
                .collect::<Result<String, String>>()
                .map(|line| line + "\n"),
            Value::Text(text) => Ok(format!("{text}\n")),
            Value::Null => Ok(String::new()),
            other => {
                Err(format!("an item of `{key}` must be text or a list, and is {}; put it in quotes", other.kind()))
            }
        };
        let lines = self.list(key)?.iter().map(line).collect::<Result<String, _>>()?;
        Ok((!lines.is_empty()).then(|| format!("#!/bin/sh\n{lines}")))
    }

    pub fn files(&self, deferred: bool) -> Result<String, String> {
        self.list("write_files")?
            .iter()
            .filter(|file| file.get("defer").is_some_and(Value::is_true) == deferred)
            .map(write_file)
            .collect()
    }

    pub fn packages(&self) -> Result<String, String> {
        let package = |package: &Value| match package.list() {
            Some([name, version]) => quote(&format!("{}={}", python::text(name), python::text(version))),
            _ => quote(
                package
                    .text()
                    .filter(|name| !name.starts_with('-'))
                    .ok_or("an item of `packages` must be a name, or a name and a version")?,
            ),
        };
        let names = self.list("packages")?.iter().map(package).collect::<Result<Vec<_>, _>>()?;
        let upgrades = self.get("package_upgrade").is_true();
        let verbs = [
            (upgrades || !names.is_empty() || self.get("package_update").is_true()).then(|| "update".into()),
            upgrades.then(|| "upgrade".into()),
            (!names.is_empty()).then(|| format!("install {}", names.join(" "))),
        ];
        Ok(verbs.into_iter().flatten().map(|verb: String| format!("noting packages packages {verb}\n")).collect())
    }

    pub fn final_message(&self) -> Result<String, String> {
        self.get("final_message")
            .text()
            .map_or(Ok(String::new()), |text| Ok(format!("printf '%s\\n' {}\n", quote(text)?)))
    }
}

/// An item of `write_files`.
pub fn write_file(file: &Value) -> Result<String, String> {
    let text = |key, default: &str| file.get(key).filter(|value| !value.is_null()).map_or(default.into(), python::text);
    let path = file
        .get("path")
        .and_then(Value::text)
        .filter(|path| !path.is_empty())
        .ok_or("an item of write_files needs a `path`")?;
    let mode = file
        .get("permissions")
        .and_then(Value::integer)
        .or_else(|| i128::from_str_radix(text("permissions", "644").trim().trim_start_matches("0o"), 8).ok());
    let mode = mode
        .filter(|mode| (0..=0o7777).contains(mode))
        .ok_or_else(|| format!("the permissions of {path} are no mode"))?;
    let content = text("content", "");
    let encoding = text("encoding", "text/plain").to_lowercase();
    let (encoded, gzipped) = match encoding.as_str() {
        "text/plain" => (BASE64_STANDARD.encode(content), false),
        "b64" | "base64" => (content.split_whitespace().collect(), false),
        "gz+b64" | "gz+base64" | "gzip+b64" | "gzip+base64" => (content.split_whitespace().collect(), true),
        _ => return Err(format!("the encoding of {path} is not supported; these are: text/plain, b64, gz+b64")),
    };
    BASE64_STANDARD.decode(&encoded).map_err(|_| format!("the content of {path} is not Base64"))?;
    let path = quote(&format!("/{}", path.trim_start_matches('/')))?;
    let appends = file.get("append").is_some_and(Value::is_true);
    Ok(format!(
        "noting {path} write_file {path} {mode:o} {} {appends} {gzipped} '{encoded}'\n",
        quote(&text("owner", "root:root"))?
    ))
}
