//! Reads a step's `packages` and `repositories`.

use stoker_model::bundle::Source;
use stoker_model::problem::Problem;
use stoker_model::step::{File, Form, Package, PackageState, Repository};
use stoker_plan::yaml::{Node, Value};

use super::fields::{Fields, under_key};
use super::reader::Reader;
use super::scalar::{self, Expected};
use super::{each, keys};

const HEADER: &str = "# Written by Stoker, which overwrites changes.\n";

pub fn read(reader: &mut Reader, node: &Node) -> Result<Vec<Package>, Problem> {
    let Some(node) = reader.present(Some(node))? else { return Ok(Vec::new()) };
    let Value::Map(entries) = &node.value else { return reader.list(Some(&node), &scalar::package) };
    let mut long_forms = Vec::new();
    for (name, value) in entries.iter() {
        long_forms.extend(reader.present(Some(value))?.map(|value| (name.clone(), long_form(value))));
    }
    let node = Node { value: Value::Map(long_forms.into()), ..node.clone() };
    let packages = each::named(reader, &node, &keys::PACKAGE, |reader, key, fields, _| package(reader, key, fields))?;
    each::distinct(reader, packages, |package| &package.name)
}

/// `telnet: absent` is short for `{state: absent}`, and `nginx: 1.22*` for `{version: 1.22*}`.
fn long_form(value: Node) -> Node {
    let (Some(text), false) = (value.text(), value.is_null()) else { return value };
    under_key(if state(text).is_ok() { "state" } else { "version" }, value)
}

fn package(reader: &mut Reader, key: &Node, fields: &Fields) -> Result<Option<Package>, Problem> {
    let state = reader.field(fields, "state", state)?.unwrap_or_default();
    let version = reader.field(fields, "version", version)?;
    let Some(package) = reader.known(key, scalar::package)? else { return Ok(None) };
    let version = version.unwrap_or(package.version);
    if state != PackageState::Present && !version.is_empty() {
        return Err(key.at.problem("a package that is `absent` or `latest` has no version"));
    }
    Ok(Some(Package { name: package.name, version, state }))
}

fn state(text: &str) -> Result<PackageState, Expected> {
    match text {
        "present" => Ok(PackageState::Present),
        "absent" => Ok(PackageState::Absent),
        "latest" => Ok(PackageState::Latest),
        _ => Err("present, absent or latest"),
    }
}

/// It starts with a digit, so that a misspelt state is not taken for one.
fn version(text: &str) -> Result<String, Expected> {
    let package = if text.starts_with(|first: char| first.is_ascii_digit()) {
        scalar::package(&format!("a={text}")).ok()
    } else {
        None
    };
    package.map(|package| package.version).ok_or("a version such as 1.22*, or one of present, absent and latest")
}

pub fn repositories(reader: &mut Reader, node: &Node) -> Result<Vec<Repository>, Problem> {
    let repositories =
        each::named(reader, node, &keys::REPOSITORY, |reader, key, fields, _| repository(reader, key, fields))?;
    each::distinct(reader, repositories, |repository| &repository.name)
}

/// Gives `None` while its name or the node's package manager is not known.
fn repository(reader: &mut Reader, key: &Node, fields: &Fields) -> Result<Option<Repository>, Problem> {
    let (url, secret) = reader.tracking_secrets(|reader| reader.known(fields.required("url")?, url))?;
    let url = url.unwrap_or_default();
    let signing_key =
        fields.get("key").map(|node| reader.with_source(node, |reader, path| signing_key(reader, path, node)));
    let signing_key = signing_key.transpose()?.flatten();
    let suite = reader.public_field(fields, "suite", word)?;
    let mut components = reader.in_public(key, |reader| reader.list(fields.get("components"), &word))?;
    let name = reader.public(key, name)?;
    let Some((name, manager)) = name.zip(reader.ask("node.facts.package_manager", key)?) else { return Ok(None) };

    let (key_folder, list_path) = match manager.as_str() {
        "apt" => ("/etc/apt/keyrings", format!("/etc/apt/sources.list.d/{name}.sources")),
        "dnf" => ("/etc/pki/rpm-gpg", format!("/etc/yum.repos.d/{name}.repo")),
        _ => return Err(key.at.problem("a node of the step has neither apt nor dnf")),
    };
    // apt tells a key's format by its file's name.
    let key_file = signing_key.map(|form| {
        let ending = if matches!(form, Form::Content(_)) { "asc" } else { "gpg" };
        File { path: format!("{key_folder}/{name}.{ending}"), form, mode: Some(0o644), ..File::default() }
    });
    let mut text = HEADER.to_owned();
    if manager == "apt" {
        let suite = suite.map_or_else(|| reader.ask("node.facts.os_codename", key), |suite| Ok(Some(suite)))?;
        let suite =
            suite.filter(|suite| !suite.is_empty()).ok_or_else(|| key.at.problem("the repository needs a `suite`"))?;
        // A flat repository's suite is a folder, and it has no components.
        components.extend((components.is_empty() && !suite.ends_with('/')).then(|| "main".into()));
        text += &format!("Types: deb\nURIs: {url}\nSuites: {suite}\n");
        text.extend((!components.is_empty()).then(|| format!("Components: {}\n", components.join(" "))));
        text.extend(key_file.as_ref().map(|file| format!("Signed-By: {}\n", file.path)));
    } else {
        text += &format!("[{name}]\nname={name}\nbaseurl={url}\ngpgcheck=1\n");
        text.extend(key_file.as_ref().map(|file| format!("gpgkey=file://{}\n", file.path)));
    }
    let mode = Some(if secret { 0o600 } else { 0o644 });
    let list = File { path: list_path, form: Form::Content(text.into()), mode, secret, ..File::default() };
    Ok(Some(Repository { name, files: key_file.into_iter().chain([list]).collect() }))
}

/// A key in ASCII armour is text, and any other is sent byte for byte.
fn signing_key(reader: &Reader, path: &str, node: &Node) -> Result<Form, Problem> {
    match reader.sources().text(path) {
        Ok(text) if text.contains("BEGIN PGP PUBLIC KEY BLOCK") => return Ok(Form::Content(text.into())),
        Ok(_) => return Err(node.at.problem(format!("{path} holds no public OpenPGP key"))),
        Err(_) => {}
    }
    let advice = "`key` names a file beside the stack, so download the key once";
    match reader
        .sources()
        .tree(path)
        .map_err(|cause| node.at.problem(format!("cannot read {path}: {cause}; {advice}")))?
        .pop()
    {
        Some((below, Source::File(blob) | Source::Program(blob))) if below.is_empty() => Ok(Form::Blob(blob)),
        _ => Err(node.at.problem(format!("{path} is no file"))),
    }
}

fn name(text: &str) -> Result<String, Expected> {
    let is_plain = text.chars().all(|character| character.is_ascii_alphanumeric() || "-_".contains(character));
    if is_plain && !text.is_empty() { Ok(text.into()) } else { Err("a name of letters, digits, `-` and `_`") }
}

fn word(text: &str) -> Result<String, Expected> {
    let is_one =
        !text.is_empty() && !text.contains(|character: char| character.is_whitespace() || character.is_control());
    if is_one { Ok(text.into()) } else { Err("one word") }
}

fn url(text: &str) -> Result<String, Expected> {
    let has_scheme = ["https://", "http://", "file:/"].iter().any(|scheme| text.starts_with(scheme));
    match word(text) {
        Ok(url) if has_scheme => Ok(url),
        _ => Err("a URL that starts with https://, http:// or file:"),
    }
}
