//! Loads and parses each template's source once, and records which files a rendering asks for.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, Error, ErrorKind};
use parking_lot::Mutex;

use super::INLINE;
use super::header::{self, Header, InHeader};
use super::rewrite::Insertions;
use super::survey::{Survey, survey};
use super::tree::Tokens;
use crate::input::sources::{Sources, normalise, within};

thread_local! {
    /// The files that have been asked for during [`recording`]. The engine tells its callback nothing about the
    /// rendering that asks, but a rendering stays on one thread.
    static ASKED_FOR: RefCell<Option<BTreeSet<String>>> = const { RefCell::new(None) };
}

pub struct Files {
    sources: Arc<dyn Sources>,
    parsed: Mutex<HashMap<String, Arc<File>>>,
}

/// A template file, or a template that is written in the stack file.
pub struct File {
    pub header: Option<Header>,
    /// As the user wrote it, without the header.
    pub source: String,
    pub survey: Survey,
    pub insertions: Insertions,
    /// Where each expression that stands directly in a statement is written.
    pub expressions: Vec<Range<usize>>,
}

impl Files {
    pub fn new(sources: Arc<dyn Sources>) -> Arc<Self> {
        Arc::new(Self { sources, parsed: Mutex::default() })
    }

    /// Makes the environment load its templates from the sources, with the checks inserted.
    pub fn install(self: &Arc<Self>, environment: &mut Environment) {
        environment.set_path_join_callback(|path, including| {
            let name = included(path, including);
            ASKED_FOR.with_borrow_mut(|asked_for| {
                if let Some(asked_for) = asked_for {
                    asked_for.insert(name.clone());
                }
            });
            name.into()
        });
        let loader = self.clone();
        environment.set_loader(move |name| loader.get(name).map(|file| Some(file.insertions.apply(&file.source))));
    }

    /// How many lines a file has before those that the engine is given. It need not parse.
    pub fn header_lines(&self, name: &str) -> usize {
        let has_header = |source: String| header::split(&source).0.is_some();
        usize::from(!name.starts_with(INLINE) && self.sources.text(name).is_ok_and(has_header))
    }

    pub fn get(&self, name: &str) -> Result<Arc<File>, Error> {
        let parsed = || self.parsed.lock();
        if let Some(file) = parsed().get(name) {
            return Ok(file.clone());
        }
        let file = Arc::new(self.parse(name)?);
        parsed().insert(name.into(), file.clone());
        Ok(file)
    }

    fn parse(&self, name: &str) -> Result<File, Error> {
        let missing = |cause| Error::new(ErrorKind::TemplateNotFound, format!("{name}: {cause}"));
        let (header, source) = match name.strip_prefix(INLINE) {
            Some(text) => (None, text.to_owned()),
            None => {
                let text = self.sources.text(name).map_err(missing)?;
                let (options, body) = header::split(&text);
                let refused = |why| Error::new(ErrorKind::InvalidOperation, why).with_source(InHeader(name.into()));
                (options.map(Header::parse).transpose().map_err(refused)?, body.to_owned())
            }
        };
        // The options for whitespace change only the text between tags, so one parse serves them all.
        let (mut survey, insertions, expressions) = {
            let tree = minijinja::machinery::parse(&source, name, SyntaxConfig::default())?;
            let tokens = Tokens::of(&source, SyntaxConfig::default());
            let (survey, roots) = survey(&tree, &source, &tokens);
            let insertions = Insertions::plan(&source, &roots, &tokens, survey.changes_collections);
            let expressions = roots.iter().map(|root| tokens.range(root.expr)).collect();
            (survey, insertions, expressions)
        };
        survey.uses.iter_mut().for_each(|used| used.line += usize::from(header.is_some()));
        Ok(File { header, source, survey, insertions, expressions })
    }
}

/// The files that `render` includes, imports or extends, whether or not it succeeds.
pub fn recording(render: impl FnOnce()) -> BTreeSet<String> {
    ASKED_FOR.set(Some(BTreeSet::new()));
    render();
    ASKED_FOR.take().unwrap_or_default()
}

/// A path that starts with a dot is relative to the template that names it, as a module needs; any other, to the stack file.
pub fn included(path: &str, including: &str) -> String {
    match including.rsplit_once('/') {
        Some((folder, _)) if (path.starts_with("./") || path.starts_with("../")) && !including.starts_with(INLINE) => {
            within(folder, path)
        }
        _ => normalise(path),
    }
}
