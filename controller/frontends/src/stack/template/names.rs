//! Resolves the names in a template and the files that it includes, without rendering it.
//!
//! Filters, tests and functions must exist. The variables that are left are what the template reads from outside.

use std::collections::BTreeSet;
use std::sync::Arc;

use minijinja::{Environment, ErrorKind};
use stoker_model::problem::{Problem, suggestion};

use super::Template;
use super::failure::Failure;
use super::files::{File, Files, included};
use super::survey::Name;

/// The variables that Stoker gives to templates.
pub const CONTEXT: [&str; 9] =
    ["params", "vars", "secret_params", "node", "peers", "groups", "steps", "feeds", "stacks"];

/// The variables that the engine sets in loops, macros and blocks.
const IMPLICIT: [&str; 6] = ["loop", "caller", "self", "super", "varargs", "kwargs"];

/// For suggestions only, since the engine cannot list its filters and tests.
pub const FILTERS: &str = "abs attr b64decode b64encode basename batch bool capitalize chain combine comment \
    default dict2items dictsort difference dirname escape extract filesizeformat first flatten float format \
    from_json from_yaml groupby hash indent int intersect ipaddr ipwrap items items2dict join last length lines list \
    lower mandatory map max min password_hash pluralize pprint quote regex_findall regex_replace regex_search reject \
    rejectattr replace reverse round safe select selectattr shuffle slice sort split string striptags sum ternary \
    title to_json to_nice_json to_nice_yaml to_yaml tojson trim truncate type_debug union unique upper urlencode \
    urlsplit zip";
pub const TESTS: &str = "boolean defined divisibleby endingwith eq even false filter float ge gt in integer \
    iterable le lower lt mapping match ne none number odd safe sameas search sequence startingwith string test true \
    undefined upper version";

/// A name that a template reads, with the attributes that follow it: `params`, `port`.
#[derive(Debug)]
pub struct Read {
    pub path: Vec<String>,
    pub(super) file: Arc<str>,
    pub(super) line: usize,
}

/// A template with the files that it includes, directly or not.
pub struct Family(Vec<(Arc<str>, Arc<File>)>);

impl Family {
    /// `computed` has the files that computed paths have turned out to name.
    pub fn gather(files: &Files, template: &Template, computed: &BTreeSet<String>) -> Result<Self, Problem> {
        let mut members = Vec::new();
        let mut seen = BTreeSet::new();
        let mut next: Vec<_> = computed.iter().chain([&template.name]).cloned().collect();
        while let Some(name) = next.pop() {
            if !seen.insert(name.clone()) {
                continue;
            }
            match files.get(&name) {
                Ok(file) => {
                    next.extend(file.survey.includes.iter().map(|path| included(path, &name)));
                    members.push((name.into(), file));
                }
                // A missing file fails when it is reached, at the line that includes it.
                Err(error) if error.kind() == ErrorKind::TemplateNotFound && name != template.name => {}
                Err(error) => return Err(Failure::new(files, template, &error).problem),
            }
        }
        Ok(Self(members))
    }

    /// Each expression that computes a path to include, after the name of its file.
    pub fn computed_includes(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().flat_map(|(name, file)| file.survey.computed_includes.iter().map(|path| (&**name, path.as_str())))
    }

    /// Fails on the first unknown filter, test or function.
    pub fn reads(&self, environment: &Environment, template: &Template) -> Result<Vec<Read>, Problem> {
        let state = environment.empty_state();
        // One file may set a name for another, so a name that any of them sets is left for the rendering to check.
        let bound = self.0.iter().flat_map(|(_, file)| &file.survey.bound).map(String::as_str);
        let own: BTreeSet<_> = bound.chain(environment.globals().map(|(name, _)| name)).collect();
        let is_own = |name: &str| own.contains(name) || IMPLICIT.contains(&name);
        let is_private = |name: &str| name.starts_with("__");

        let mut reads = Vec::new();
        let mut paths = BTreeSet::new();
        for (file, used) in self.0.iter().flat_map(|(name, file)| file.survey.uses.iter().map(move |used| (name, used)))
        {
            let unknown = |what: &str, name: &str, known: Vec<&str>| {
                let message = format!("unknown {what} `{name}`{}", suggestion(name, known));
                Err(template.locate(file, used.line).problem(message))
            };
            match &used.name {
                Name::Filter(name) if is_private(name) || !minijinja::tests::is_filter(&state, name) => {
                    return unknown("filter", name, FILTERS.split(' ').collect());
                }
                Name::Test(name) if is_private(name) || !minijinja::tests::is_test(&state, name) => {
                    return unknown("test", name, TESTS.split(' ').collect());
                }
                Name::Function(name) if !is_own(name) => {
                    return unknown("function", name, own.iter().copied().filter(|own| !is_private(own)).collect());
                }
                Name::Variable(path) if (is_context(path) || !is_own(&path[0])) && paths.insert(path) => {
                    reads.push(Read { path: path.clone(), file: file.clone(), line: used.line });
                }
                _ => {}
            }
        }
        // In `steps.first-one`, what is wrong with `steps.first` explains more than that `one` is undefined.
        reads.sort_by_key(|read| !is_context(&read.path));
        Ok(reads)
    }
}

fn is_context(path: &[String]) -> bool {
    CONTEXT.contains(&path[0].as_str())
}
