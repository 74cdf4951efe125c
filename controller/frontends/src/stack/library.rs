//! The built-in modules: the folder `modules`, embedded. They are read like a user's own.

use include_dir::{Dir, include_dir};

static MODULES: Dir = include_dir!("$CARGO_MANIFEST_DIR/../modules");

/// What the library's paths start with, in a bundle and in messages.
pub const FOLDER: &str = "<library>";

pub fn names() -> impl Iterator<Item = &'static str> {
    let modules = MODULES.dirs().filter(|folder| MODULES.contains(folder.path().join("module.yaml")));
    modules.filter_map(|folder| folder.path().to_str()).collect::<std::collections::BTreeSet<_>>().into_iter()
}

/// Gives `None` for a path that is not the library's.
pub fn text(path: &str) -> Option<Result<String, String>> {
    let file = MODULES.get_file(path.strip_prefix(FOLDER)?.strip_prefix('/')?);
    Some(file.and_then(|file| file.contents_utf8()).map(Into::into).ok_or("the library has no such file".into()))
}
