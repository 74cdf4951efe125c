//! The licence notices of the crates that are linked into a program, from those crates' own files.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Context;
use serde_json::Value as Json;
use walkdir::WalkDir;

use crate::command;

/// How the names of such files start, in capitals.
const NAMES: [&str; 6] = ["LICENSE", "LICENCE", "COPYING", "COPYRIGHT", "NOTICE", "UNLICENSE"];

/// Deep enough for the C libraries that some crates bring along.
const DEPTH: usize = 5;

const HEAD: &str = "This program includes Rust's standard library (MIT OR Apache-2.0), and the crates below.
Each is listed with its licence, its authors and its source. Their notices follow the list.\n\n";

pub fn of(package: &str, target: &str, cargo: impl Fn() -> Command) -> anyhow::Result<String> {
    let tree = ["tree", "--locked", "--edges=normal,no-proc-macro", "--prefix=none", "--format={p}"];
    let tree = command::output(cargo().args(tree).args(["--package", package, "--target", target]))?;
    let linked: BTreeSet<_> = tree.lines().map(|line| line.trim_end_matches(" (*)")).collect();
    let metadata =
        command::output(cargo().args(["metadata", "--locked", "--format-version=1", "--filter-platform", target]))?;
    let metadata: Json = serde_json::from_str(&metadata)?;

    let mut list = String::new();
    let mut crates_by_notice = BTreeMap::<_, BTreeSet<_>>::new();
    // The project's own crates have no source.
    for described in metadata["packages"].as_array().into_iter().flatten().filter(|it| !it["source"].is_null()) {
        let field = |name: &str| described[name].as_str().unwrap_or_default();
        let name = format!("{} v{}", field("name"), field("version"));
        if !linked.contains(name.as_str()) {
            continue;
        }
        let authors = described["authors"].as_array().into_iter().flatten().filter_map(Json::as_str);
        let details = authors.chain([field("repository")]).filter(|detail| !detail.is_empty());
        list += &format!("{name}: {}\n", described["license"].as_str().unwrap_or("see its notice"));
        list.extend(details.map(|detail| format!("    {detail}\n")));
        for notice in notices_in(Path::new(field("manifest_path")).parent().context("a crate is in no folder")?)? {
            crates_by_notice.entry(notice).or_default().insert(name.clone());
        }
    }
    let rule = "=".repeat(80);
    let notices = crates_by_notice
        .into_iter()
        .map(|(notice, crates)| format!("\n{rule}\n{}\n{rule}\n\n{notice}\n", Vec::from_iter(crates).join("\n")));
    Ok([HEAD.into(), list].into_iter().chain(notices).collect())
}

fn notices_in(folder: &Path) -> anyhow::Result<Vec<String>> {
    let mut notices = Vec::new();
    for entry in WalkDir::new(folder).max_depth(DEPTH) {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().to_uppercase();
        if entry.file_type().is_file() && NAMES.iter().any(|start| name.starts_with(start)) && !name.ends_with(".RS") {
            notices.push(String::from_utf8_lossy(&fs::read(entry.path())?).trim_end().replace("\r\n", "\n"));
        }
    }
    Ok(notices)
}
