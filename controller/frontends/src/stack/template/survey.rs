//! Lists the names that one template file uses, in every branch, by walking the parser's tree.

use std::collections::BTreeSet;

use minijinja::machinery::ast::{Call, CallArg, Expr, ForLoop, Macro, Stmt};

use super::tree::{Tokens, arguments, children, literal_text};

/// Starts a key in a path that is an expression. No name has it.
pub const COMPUTED: char = '=';

/// The methods that read a whole map.
const MAP_METHODS: [&str; 7] = ["items", "keys", "values", "get", "copy", "__left", "__or_empty"];

/// The methods that change a list or a map in place.
const CHANGING_METHODS: [&str; 3] = ["append", "extend", "update"];

#[derive(Default)]
pub struct Survey {
    pub uses: Vec<Use>,
    /// Every name that the file sets, in any scope. The files that it includes may read these.
    pub bound: BTreeSet<String>,
    /// The paths that `include`, `import`, `from` and `extends` name in quotes.
    pub includes: Vec<String>,
    /// The source of each expression that computes such a path.
    pub computed_includes: Vec<String>,
    /// It calls a method that changes a list or a map.
    pub changes_collections: bool,
}

pub struct Use {
    pub name: Name,
    pub line: usize,
}

pub enum Name {
    /// A variable that the file has not certainly set at that point, with the keys that follow it.
    Variable(Vec<String>),
    Function(String),
    Filter(String),
    Test(String),
}

/// An expression that stands directly in a statement.
pub struct Root<'t, 's> {
    pub expr: &'t Expr<'s>,
    pub role: Role,
}

/// What is done with the value of an expression.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// It is tested for truth.
    Condition,
    /// It may be kept, under a name or inside another value.
    Kept,
    Other,
}

/// Surveys a file. Also gives its expressions, for the rewriting.
pub fn survey<'t, 's>(tree: &'t Stmt<'s>, source: &'s str, tokens: &'t Tokens<'s>) -> (Survey, Vec<Root<'t, 's>>) {
    let mut walk = Walk { source, tokens, survey: Survey::default(), roots: Vec::new(), in_scope: Vec::new() };
    walk.statement(tree);
    (walk.survey, walk.roots)
}

struct Walk<'t, 's> {
    source: &'s str,
    tokens: &'t Tokens<'s>,
    survey: Survey,
    roots: Vec<Root<'t, 's>>,
    /// The names that are set on every way to the current statement.
    in_scope: Vec<&'s str>,
}

impl<'t, 's> Walk<'t, 's> {
    fn statement(&mut self, statement: &'t Stmt<'s>) {
        match statement {
            Stmt::Template(template) => self.body(&template.children),
            Stmt::EmitExpr(emit) => self.value(&emit.expr),
            Stmt::EmitRaw(_) | Stmt::Continue(_) | Stmt::Break(_) => {}
            Stmt::ForLoop(for_loop) => self.for_loop(for_loop),
            Stmt::IfCond(choice) => {
                self.condition(&choice.expr);
                self.body(&choice.true_body);
                self.body(&choice.false_body);
            }
            Stmt::WithBlock(with) => self.scoped(|walk| {
                for (target, value) in &with.assignments {
                    walk.kept(value);
                    walk.assign(target);
                }
                walk.body(&with.body);
            }),
            Stmt::Set(set) => {
                self.kept(&set.expr);
                self.assign(&set.target);
            }
            Stmt::SetBlock(set) => {
                self.body(&set.body);
                set.filter.iter().for_each(|filter| self.value(filter));
                self.assign(&set.target);
            }
            Stmt::AutoEscape(block) => {
                self.value(&block.enabled);
                self.body(&block.body);
            }
            Stmt::FilterBlock(block) => {
                self.value(&block.filter);
                self.body(&block.body);
            }
            Stmt::Block(block) => {
                // Another file, or `self.NAME()`, can render a block from where nothing is set.
                let outer = std::mem::take(&mut self.in_scope);
                self.body(&block.body);
                self.in_scope = outer;
            }
            Stmt::Import(import) => {
                self.include(&import.expr);
                self.assign(&import.name);
            }
            Stmt::FromImport(import) => {
                self.include(&import.expr);
                import.names.iter().for_each(|(name, alias)| self.assign(alias.as_ref().unwrap_or(name)));
            }
            Stmt::Extends(extends) => self.include(&extends.name),
            Stmt::Include(include) => self.include(&include.name),
            Stmt::Macro(definition) => {
                self.macro_definition(definition);
                self.bind(definition.name);
            }
            Stmt::CallBlock(block) => {
                self.call_statement(&block.call);
                self.macro_definition(&block.macro_decl);
            }
            Stmt::Do(statement) => self.call_statement(&statement.call),
        }
    }

    /// Runs `walk`, and then forgets the names that it set.
    fn scoped(&mut self, walk: impl FnOnce(&mut Self)) {
        let outer = self.in_scope.len();
        walk(self);
        self.in_scope.truncate(outer);
    }

    fn body(&mut self, body: &'t [Stmt<'s>]) {
        self.scoped(|walk| body.iter().for_each(|statement| walk.statement(statement)));
    }

    fn for_loop(&mut self, for_loop: &'t ForLoop<'s>) {
        self.value(&for_loop.iter);
        self.scoped(|walk| {
            walk.assign(&for_loop.target);
            for_loop.filter_expr.iter().for_each(|filter| walk.condition(filter));
            walk.body(&for_loop.body);
        });
        self.body(&for_loop.else_body);
    }

    fn macro_definition(&mut self, definition: &'t Macro<'s>) {
        definition.defaults.iter().for_each(|default| self.kept(default));
        self.scoped(|walk| {
            definition.args.iter().for_each(|argument| walk.assign(argument));
            walk.body(&definition.body);
        });
    }

    fn call_statement(&mut self, call: &'t Call<'s>) {
        self.call(call);
        self.roots.push(Root { expr: &call.expr, role: Role::Other });
        self.roots.extend(arguments(&call.args).map(|expr| Root { expr, role: Role::Kept }));
    }

    fn assign(&mut self, target: &'t Expr<'s>) {
        match target {
            Expr::Var(variable) => self.bind(variable.id),
            Expr::GetAttr(of_namespace) => self.expression(&of_namespace.expr),
            _ => children(target).into_iter().for_each(|part| self.assign(part)),
        }
    }

    fn bind(&mut self, name: &'s str) {
        self.in_scope.push(name);
        self.survey.bound.insert(name.into());
    }

    fn include(&mut self, path: &'t Expr<'s>) {
        self.value(path);
        self.include_candidates(path);
    }

    fn include_candidates(&mut self, path: &Expr) {
        match path {
            Expr::Const(_) => self.survey.includes.extend(literal_text(path).map(String::from)),
            Expr::List(_) | Expr::Tuple(_) => children(path).into_iter().for_each(|path| self.include_candidates(path)),
            Expr::IfExpr(choice) => {
                self.include_candidates(&choice.true_expr);
                choice.false_expr.iter().for_each(|path| self.include_candidates(path));
            }
            _ => {
                let written = self.source.get(self.tokens.range(path)).unwrap_or_default();
                self.survey.computed_includes.push(written.into());
            }
        }
    }

    fn value(&mut self, expr: &'t Expr<'s>) {
        self.roots.push(Root { expr, role: Role::Other });
        self.expression(expr);
    }

    fn kept(&mut self, expr: &'t Expr<'s>) {
        self.roots.push(Root { expr, role: Role::Kept });
        self.expression(expr);
    }

    fn condition(&mut self, expr: &'t Expr<'s>) {
        self.roots.push(Root { expr, role: Role::Condition });
        self.expression(expr);
    }

    fn expression(&mut self, expr: &Expr) {
        let mut computed_key = None;
        if let Some(path) = self.path(expr, &mut computed_key) {
            computed_key.into_iter().for_each(|key| self.expression(key));
            if !self.in_scope.contains(&path[0].as_str()) {
                self.note(Name::Variable(path), expr.span().end_line);
            }
            return;
        }
        if let Expr::Call(call) = expr {
            return self.call(call);
        }
        children(expr).into_iter().for_each(|child| self.expression(child));
        match expr {
            Expr::Filter(filter) => {
                let line = filter.span().start_line;
                self.note(Name::Filter(filter.name.into()), line);
                self.names_in_quotes(filter.name, &filter.args, line);
            }
            Expr::Test(test) => self.note(Name::Test(test.name.into()), test.span().start_line),
            _ => {}
        }
    }

    fn call(&mut self, call: &Call) {
        if matches!(&call.expr, Expr::GetAttr(method) if CHANGING_METHODS.contains(&method.name)) {
            self.survey.changes_collections = true;
        }
        match &call.expr {
            Expr::Var(function) => self.note(Name::Function(function.id.into()), function.span().start_line),
            Expr::GetAttr(method) if MAP_METHODS.contains(&method.name) => self.expression(&method.expr),
            callee => self.expression(callee),
        }
        arguments(&call.args).for_each(|argument| self.expression(argument));
    }

    /// Notes the filter in `map('upper')`, and the test in `select('odd')` or `selectattr('port', 'odd')`.
    fn names_in_quotes(&mut self, filter: &str, arguments: &[CallArg], line: u16) {
        let quoted = |position: usize| match arguments.get(position) {
            Some(CallArg::Pos(argument)) => literal_text(argument),
            _ => None,
        };
        match (filter, quoted(0), quoted(1)) {
            ("map", Some(mapped), _) => {
                self.note(Name::Filter(mapped.into()), line);
                self.names_in_quotes(mapped, &arguments[1..], line);
            }
            ("select" | "reject", Some(test), _) | ("selectattr" | "rejectattr", _, Some(test)) => {
                self.note(Name::Test(test.into()), line);
            }
            _ => {}
        }
    }

    fn note(&mut self, name: Name, line: u16) {
        self.survey.uses.push(Use { name, line: line.into() });
    }

    /// `a.b['c']` gives `a`, `b` and `c`. An expression of any other form gives `None`. Only a stack's name may be computed:
    /// its key is then [`COMPUTED`] and the expression's source.
    fn path<'e, 'x>(&self, expr: &'e Expr<'x>, computed_key: &mut Option<&'e Expr<'x>>) -> Option<Vec<String>> {
        let (owner, key) = match expr {
            Expr::Var(variable) => return Some(vec![variable.id.into()]),
            Expr::GetAttr(attribute) => (&attribute.expr, attribute.name.into()),
            Expr::GetItem(item) => match (&item.expr, literal_text(&item.subscript_expr)) {
                (owner, Some(key)) => (owner, key.into()),
                (owner @ Expr::Var(variable), None) if variable.id == "stacks" => {
                    *computed_key = Some(&item.subscript_expr);
                    (owner, format!("{COMPUTED}{}", self.source.get(self.tokens.range(&item.subscript_expr))?))
                }
                _ => return None,
            },
            _ => return None,
        };
        let mut path = self.path(owner, computed_key)?;
        path.push(key);
        Some(path)
    }
}
