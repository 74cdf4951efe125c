//! Reads a step's `files`.

use std::collections::BTreeMap;

use stoker_model::problem::Problem;
use stoker_plan::yaml::Node;
use stoker_proto::file::Form;
use stoker_proto::source::Kind;
use stoker_proto::{Block, File, Nothing};
use stoker_redaction::Secret;

use super::fields::Fields;
use super::reader::{Reader, SHORTEST_DERIVED};
use super::{keys, scalar, unit_file};

/// The files come in the order of their paths, so a folder comes before what is in it. `owner` names the step.
pub fn read(reader: &mut Reader, node: &Node, owner: &str) -> Result<Vec<File>, Problem> {
    let mut files: BTreeMap<String, (File, bool)> = BTreeMap::new();
    for (key, node) in reader.entries(node)? {
        let Some(fields) = reader.fields(&node, &keys::FILE)? else { continue };
        let fields = Fields { at: key.at.clone(), ..fields };
        let read = reader.when(&fields, |reader| {
            Ok((reader.public(&key, scalar::absolute_path)?, entry(reader, &fields, owner)?))
        })?;
        let Some((Some(path), entries)) = read else { continue };
        let is_file = |(_, file): &(String, File)| {
            file.form.as_ref().is_some_and(|form| !matches!(form, Form::Directory(_) | Form::Absent(_)))
        };
        if key.text().is_some_and(|path| path.ends_with('/')) && entries.first().is_some_and(is_file) {
            return Err(key.at.problem("the path ends in `/`, and the entry is no folder; give the file's whole path"));
        }
        for (below, file) in entries {
            let named = below.is_empty();
            let path = if named { path.clone() } else { format!("{path}/{below}") };
            // An entry of its own replaces what a `source` folder has at that path.
            match files.get(&path) {
                Some((_, true)) if !named => {}
                Some((_, other_named)) if *other_named == named && !reader.left_blanks() => {
                    return Err(key.at.problem(format!("{path} is declared twice in this step")));
                }
                _ => drop(files.insert(path.clone(), (File { path, ..file }, named))),
            }
        }
    }
    for path in files.keys().filter(|_| !reader.seen.uncertain) {
        let holds_nothing = |above: &&str| {
            files
                .get(*above)
                .is_some_and(|(file, _)| !matches!(file.form, None | Some(Form::Directory(_) | Form::Link(_))))
        };
        if let Some(above) = path.match_indices('/').map(|(at, _)| &path[..at]).find(holds_nothing) {
            return Err(node.at.problem(format!("{path} is inside {above}, which this step does not make a folder")));
        }
    }
    Ok(files.into_values().map(|(file, _)| file).collect())
}

/// One entry's files, each with its path below the entry's. Only a `source` folder gives more than one.
fn entry(reader: &mut Reader, fields: &Fields, owner: &str) -> Result<Vec<(String, File)>, Problem> {
    let (form, node) = fields.one(&keys::names(&keys::FILE_FORMS))?;
    match form {
        "absent" => fields.refuse(&["mode", "owner", "group", "secret"], "has no effect on a path that is absent")?,
        "link" => fields.refuse(&["mode", "secret"], "has no effect on a link")?,
        "directory" => fields.refuse(&["secret"], "has no effect on a folder; give it a `mode`")?,
        _ => {}
    }
    if form != "block" {
        fields.refuse(&["marker", "comment"], "belongs to a `block`")?;
    }
    let (forms, tainted) = reader.tracking_secrets(|reader| forms(reader, fields, form, node, owner))?;
    let marked = reader.field(fields, "secret", scalar::boolean)?.unwrap_or_default();
    let secret = tainted || marked;
    // All of a marked file is secret. A file that only holds a secret has lines that must stay readable in logs.
    reader.seen.secrets.extend(forms.iter().filter(|_| marked).filter_map(|(_, form, _)| match form.as_ref()? {
        Form::Content(content) => Some(Secret::Text(String::from_utf8_lossy(content).into())),
        Form::Block(block) => Some(Secret::Text(block.text.clone())),
        Form::Blob(blob) => Some(Secret::Blob(blob.digest.clone())),
        _ => None,
    }));
    // Such as a password in capitals, which masking would not know from the password alone.
    let plain = reader.names.params.secrets();
    let derived = forms.iter().filter(|_| tainted && form != "env").filter_map(|(_, form, _)| match form.as_ref()? {
        Form::Content(content) => String::from_utf8(content.clone()).ok(),
        Form::Block(block) => Some(block.text.clone()),
        _ => None,
    });
    reader.seen.secrets.extend(
        derived
            .filter(|text| text.len() >= SHORTEST_DERIVED && !plain.iter().any(|secret| text.contains(secret)))
            .map(Secret::Rendered),
    );
    let mode = reader.field(fields, "mode", scalar::mode)?;
    let owner = reader.public_field(fields, "owner", scalar::account)?.unwrap_or_default();
    let group = reader.public_field(fields, "group", scalar::account)?.unwrap_or_default();

    let from_folder = form == "source";
    let file = |(below, form, program): (String, Option<Form>, bool)| {
        let mode_is_implied = secret && mode.is_none() && matches!(form, Some(Form::Block(_)));
        let mode = match form {
            Some(Form::Link(_) | Form::Absent(_)) => None,
            // A `source` folder's mode is for its files: 0644 would lock its folders.
            Some(Form::Directory(_)) => mode.filter(|_| !from_folder),
            _ if program => mode.or(Some(if secret { 0o700 } else { 0o755 })),
            _ => mode.or(secret.then_some(0o600)),
        };
        let path = String::new();
        (below, File { path, form, mode, mode_is_implied, owner: owner.clone(), group: group.clone(), secret })
    };
    Ok(forms.into_iter().map(file).collect())
}

/// Each form with its path below the entry's, and whether it is executable where it comes from. A blank has no form.
fn forms(
    reader: &mut Reader,
    fields: &Fields,
    form: &str,
    node: &Node,
    owner: &str,
) -> Result<Vec<(String, Option<Form>, bool)>, Problem> {
    let form = match form {
        "source" => {
            let tree = |reader: &mut Reader, path: &str| {
                reader.sources().tree(path).map_err(|cause| node.at.problem(format!("cannot read {path}: {cause}")))
            };
            let Some(tree) = reader.with_source(node, tree)? else { return Ok(vec![(String::new(), None, false)]) };
            return Ok(tree.into_iter().map(|(below, kind)| source_form(below, kind)).collect());
        }
        "content" => Form::Content(reader.text(node)?.into()),
        "template" => Form::Content(
            reader.with_source(node, |reader, path| reader.template_file(path, node))?.unwrap_or_default().into(),
        ),
        "env" => Form::Content(unit_file::environment(&reader.variables(node)?).into()),
        "block" => Form::Block(Block {
            marker: reader
                .field(fields, "marker", scalar::line)?
                .map_or_else(|| owner.into(), |marker| marker.trim().into()),
            comment: reader
                .field(fields, "comment", scalar::line)?
                .map_or_else(|| "#".into(), |comment| comment.trim().into()),
            text: reader.text(node)?,
        }),
        "link" => Form::Link(reader.public(node, scalar::line)?.unwrap_or_default()),
        _ if reader.known(node, scalar::boolean)? == Some(false) => {
            return Err(node.at.problem(format!("`{form}` can only be true; use `when` to leave the entry out")));
        }
        "directory" => Form::Directory(Nothing {}),
        _ => Form::Absent(Nothing {}),
    };
    Ok(vec![(String::new(), Some(form), false)])
}

fn source_form(below: String, kind: Kind) -> (String, Option<Form>, bool) {
    let program = matches!(kind, Kind::Program(_));
    let form = match kind {
        Kind::File(blob) | Kind::Program(blob) => Form::Blob(blob),
        Kind::Link(target) => Form::Link(target),
        Kind::Folder(nothing) => Form::Directory(nothing),
    };
    (below, Some(form), program)
}
