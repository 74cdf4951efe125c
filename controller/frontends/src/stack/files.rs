//! Reads a step's `files`.

use std::collections::BTreeMap;

use stoker_model::bundle::Source;
use stoker_model::problem::Problem;
use stoker_model::step::{Block, File, Form};
use stoker_plan::yaml::Node;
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
        let is_file = |(_, file): &(String, File)| !matches!(file.form, Form::Directory | Form::Absent | Form::Unknown);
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
                _ => {
                    files.insert(path.clone(), (File { path, ..file }, named));
                }
            }
        }
    }
    if !reader.seen.uncertain {
        refuse_paths_inside_files(&files, node)?;
    }
    Ok(files.into_values().map(|(file, _)| file).collect())
}

fn refuse_paths_inside_files(files: &BTreeMap<String, (File, bool)>, node: &Node) -> Result<(), Problem> {
    for path in files.keys() {
        let holds_nothing = |above: &&str| {
            files
                .get(*above)
                .is_some_and(|(file, _)| !matches!(file.form, Form::Unknown | Form::Directory | Form::Link(_)))
        };
        if let Some(above) = path.match_indices('/').map(|(at, _)| &path[..at]).find(holds_nothing) {
            return Err(node.at.problem(format!("{path} is inside {above}, which this step does not make a folder")));
        }
    }
    Ok(())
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
    for EntryPath { form: given, .. } in &forms {
        let text = match given {
            Form::Content(content) => std::str::from_utf8(content).ok(),
            Form::Block(block) => Some(block.text.as_str()),
            _ => None,
        };
        // All of a marked file is secret. A file that only holds a secret has lines that must stay readable in logs.
        match (given, text) {
            (Form::Blob(blob), _) if marked => reader.seen.secrets.push(Secret::Blob(blob.digest.clone())),
            (_, Some(text)) if marked => reader.seen.secrets.push(Secret::Text(text.into())),
            _ => {}
        }
        // Such as a password in capitals, which masking would not know from the password alone.
        if let Some(text) = text
            && tainted
            && form != "env"
            && text.len() >= SHORTEST_DERIVED
            && !reader.names.params.secrets().iter().any(|secret| text.contains(secret))
        {
            reader.seen.secrets.push(Secret::Rendered(text.into()));
        }
    }
    let mode = reader.field(fields, "mode", scalar::mode)?;
    let owner = reader.public_field(fields, "owner", scalar::account)?.unwrap_or_default();
    let group = reader.public_field(fields, "group", scalar::account)?.unwrap_or_default();

    let from_folder = form == "source";
    let file = |EntryPath { below, form, is_program }| {
        let mode_is_implied = secret && mode.is_none() && matches!(form, Form::Block(_));
        let mode = match form {
            Form::Link(_) | Form::Absent => None,
            // A `source` folder's mode is for its files: 0644 would lock its folders.
            Form::Directory if from_folder => None,
            Form::Directory => mode,
            _ if is_program => mode.or(Some(if secret { 0o700 } else { 0o755 })),
            _ => mode.or(secret.then_some(0o600)),
        };
        let path = String::new();
        (below, File { path, form, mode, mode_is_implied, owner: owner.clone(), group: group.clone(), secret })
    };
    Ok(forms.into_iter().map(file).collect())
}

/// One of the paths that an entry gives.
struct EntryPath {
    /// Its path below the entry's.
    below: String,
    form: Form,
    /// It is executable where it comes from.
    is_program: bool,
}

impl EntryPath {
    fn alone(form: Form) -> Vec<Self> {
        vec![Self { below: String::new(), form, is_program: false }]
    }
}

fn forms(
    reader: &mut Reader,
    fields: &Fields,
    form: &str,
    node: &Node,
    owner: &str,
) -> Result<Vec<EntryPath>, Problem> {
    let form = match form {
        "source" => {
            let tree = |reader: &mut Reader, path: &str| {
                reader.sources().tree(path).map_err(|cause| node.at.problem(format!("cannot read {path}: {cause}")))
            };
            let Some(tree) = reader.with_source(node, tree)? else { return Ok(EntryPath::alone(Form::Unknown)) };
            return Ok(tree.into_iter().map(|(below, source)| source_form(below, source)).collect());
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
        "directory" => Form::Directory,
        _ => Form::Absent,
    };
    Ok(EntryPath::alone(form))
}

fn source_form(below: String, source: Source) -> EntryPath {
    let is_program = matches!(source, Source::Program(_));
    let form = match source {
        Source::File(blob) | Source::Program(blob) => Form::Blob(blob),
        Source::Link(target) => Form::Link(target),
        Source::Folder => Form::Directory,
    };
    EntryPath { below, form, is_program }
}
