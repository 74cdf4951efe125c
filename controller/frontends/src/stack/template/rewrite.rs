//! Inserts checks around the operands in a template's source, since the engine's operators cannot be replaced.
//!
//! `a < b` becomes `(a)|__left() < (b)|__right('<')`. The filters, which [`super::operators`] owns, hand their value on
//! or fail. Nothing is removed and no line break is added, so every line keeps its number.
//!
//! The same means give the engine what Ansible's Jinja has and it lacks:
//!
//! | written | becomes | so that |
//! |---|---|---|
//! | `a.b is defined` | `a .__or_empty().b is defined` | `a` may be undefined too |
//! | `a[b]` | `a .__left()[(b)\|__key()]` | an integer finds a key of a parameter |
//! | `a % b` | `((a)\|__dividend() % (b)\|__divisor())\|__remainder()` | `a` may be a text to format |
//! | `set a = []` | `set a = ([])\|__changeable()` | `a.append()` works |
//! | `{% raw %}` | `{% raw +%}` | `trim_blocks` leaves the line break after it |

use std::ops::Range;

use minijinja::machinery::ast::{BinOp, BinOpKind, Compare, CompareOpKind, Expr, GetItem, UnaryOpKind};

use super::making::may_make_collection;
use super::meaning;
use super::survey::{Role, Root};
use super::tree::{Tokens, children, literal_text};

/// What is inserted into one source, in the order of the offsets.
pub struct Insertions(Vec<Insertion>);

struct Insertion {
    /// In the original source.
    offset: usize,
    text: String,
    /// What a message quotes when the inserted check fails.
    subject: Range<usize>,
}

impl Insertions {
    pub fn plan(source: &str, roots: &[Root], tokens: &Tokens, changes_collections: bool) -> Self {
        let mut planner = Planner { tokens, changes_collections, insertions: Vec::new() };
        roots.iter().for_each(|root| planner.expression(root.expr, root.role));
        for offset in tokens.raw_tag_ends(source) {
            planner.insertions.push(Insertion { offset, text: "+".into(), subject: offset..offset });
        }
        // The sort is stable, so an inner operand is still closed before the one around it.
        planner.insertions.sort_by_key(|insertion| insertion.offset);
        Self(planner.insertions)
    }

    pub fn apply(&self, original: &str) -> String {
        let mut rewritten = String::with_capacity(original.len());
        let mut done = 0;
        for insertion in &self.0 {
            rewritten += &original[done..insertion.offset];
            rewritten += &insertion.text;
            done = insertion.offset;
        }
        rewritten + &original[done..]
    }

    /// The subject of the check that a range of the rewritten source lies in, if it lies in one.
    pub fn check_at(&self, range: &Range<usize>) -> Option<Range<usize>> {
        let (_, insertion) = self.placed().find(|(place, _)| place.start <= range.start && range.end <= place.end)?;
        Some(insertion.subject.clone())
    }

    /// The range of the original source that a range of the rewritten source came from.
    pub fn original(&self, range: &Range<usize>) -> Range<usize> {
        let original = |offset: usize| {
            let inserted_before = self.placed().map(|(place, _)| offset.clamp(place.start, place.end) - place.start);
            offset - inserted_before.sum::<usize>()
        };
        original(range.start)..original(range.end)
    }

    /// Each insertion with its range in the rewritten source.
    fn placed(&self) -> impl Iterator<Item = (Range<usize>, &Insertion)> {
        self.0.iter().scan(0, |inserted, insertion| {
            let start = insertion.offset + *inserted;
            *inserted += insertion.text.len();
            Some((start..start + insertion.text.len(), insertion))
        })
    }
}

struct Planner<'t, 's> {
    tokens: &'t Tokens<'s>,
    changes_collections: bool,
    insertions: Vec<Insertion>,
}

impl Planner<'_, '_> {
    fn expression(&mut self, expr: &Expr, role: Role) {
        // These hand on the value of an operand, so a check for truth goes there and no checks pile up along a chain.
        match expr {
            Expr::BinOp(logic) if matches!(logic.op, BinOpKind::ScAnd | BinOpKind::ScOr) => {
                self.expression(&logic.left, Role::Condition);
                self.expression(&logic.right, role);
            }
            Expr::IfExpr(choice) => {
                self.expression(&choice.true_expr, role);
                self.expression(&choice.test_expr, Role::Condition);
                choice.false_expr.iter().for_each(|other| self.expression(other, role));
            }
            Expr::UnaryOp(not) if matches!(not.op, UnaryOpKind::Not) => self.expression(&not.expr, Role::Condition),
            _ => {
                for (position, child) in children(expr).into_iter().enumerate() {
                    self.expression(child, role_of_child(expr, position));
                }
                match expr {
                    Expr::BinOp(binary) if matches!(binary.op, BinOpKind::Rem) => self.percent(expr, binary),
                    Expr::BinOp(binary) => self.binary(binary),
                    Expr::GetItem(item) => self.subscript(item),
                    Expr::Filter(filter) if matches!(filter.name, "default" | "d" | "mandatory") => {
                        filter.expr.iter().for_each(|input| self.allow_missing_owners(input));
                    }
                    Expr::Test(test) if matches!(test.name, "defined" | "undefined") => {
                        self.allow_missing_owners(&test.expr)
                    }
                    Expr::Compare(chain) => self.chain(chain),
                    _ => {}
                }
                if role == Role::Condition && may_be_text(expr) {
                    self.check(expr, "__truth()");
                }
                if role == Role::Kept && self.changes_collections && may_make_collection(expr) {
                    self.check(expr, "__changeable()");
                }
            }
        }
    }

    fn percent(&mut self, whole: &Expr, binary: &BinOp) {
        if may_be_text(&binary.left) {
            let whole = self.tokens.range(whole);
            self.wrap(self.tokens.range(&binary.left), "__dividend()", whole.clone());
            self.wrap(self.tokens.range(&binary.right), "__divisor()", whole.clone());
            self.wrap(whole.clone(), "__remainder()", whole);
        }
    }

    fn subscript(&mut self, item: &GetItem) {
        let may_be_integer = !is_text(&item.subscript_expr) && !matches!(item.subscript_expr, Expr::Tuple(_));
        if may_be_integer && let Some((bracket, true)) = self.tokens.access_after(&item.expr) {
            self.call_method(&item.expr, bracket, "__left");
            self.check(&item.subscript_expr, "__key()");
        }
    }

    /// Lets `a` and `a.b` be undefined in `a.b.c`.
    fn allow_missing_owners(&mut self, mut expr: &Expr) {
        loop {
            expr = match expr {
                Expr::GetAttr(attribute) => &attribute.expr,
                Expr::GetItem(item) => &item.expr,
                _ => return,
            };
            if let Some((offset, _)) = self.tokens.access_after(expr) {
                self.call_method(expr, offset, "__or_empty");
            }
        }
    }

    /// Unlike a filter, a method needs no parentheses, which would change the meaning of `x is in a[b]`.
    fn call_method(&mut self, owner: &Expr, offset: usize, method: &str) {
        // The engine takes each method of `self` for a block.
        if !matches!(owner, Expr::Var(variable) if variable.id == "self") {
            let subject = self.tokens.range(owner);
            self.insertions.push(Insertion { offset, text: format!(" .{method}()"), subject });
        }
    }

    fn binary(&mut self, binary: &BinOp) {
        let operands = [&binary.left, &binary.right];
        let is_chain = |operand: &Expr| matches!(operand, Expr::BinOp(inner) if matches!(inner.op, BinOpKind::Add | BinOpKind::Mul));
        let may_be_meant_as_number = |operand: &Expr| may_be_text(operand) && !is_text(operand) && !is_chain(operand);
        let operator = match binary.op {
            BinOpKind::Concat => {
                let unprinted = operands.into_iter().filter(|operand| !is_text(operand));
                return unprinted.for_each(|operand| self.check(operand, "__text()"));
            }
            BinOpKind::Mul => {
                let doubtful = operands.into_iter().filter(|operand| may_be_meant_as_number(operand));
                return doubtful.for_each(|operand| self.check(operand, "__factor()"));
            }
            BinOpKind::Add if operands.into_iter().all(may_be_meant_as_number) => "+",
            BinOpKind::Eq | BinOpKind::Ne if operands.into_iter().any(is_only_a_word) => return,
            BinOpKind::In if is_only_a_word(&binary.left) => return,
            BinOpKind::Eq => "==",
            BinOpKind::Ne => "!=",
            BinOpKind::Lt => "<",
            BinOpKind::Lte => "<=",
            BinOpKind::Gt => ">",
            BinOpKind::Gte => ">=",
            BinOpKind::In => "in",
            _ => return,
        };
        self.pairs(&binary.left, &[(operator, &binary.right)]);
    }

    /// Such as `a < b <= c`.
    fn chain(&mut self, chain: &Compare) {
        let symbol = |operator: &CompareOpKind| match operator {
            CompareOpKind::Eq => "==",
            CompareOpKind::Ne => "!=",
            CompareOpKind::Lt => "<",
            CompareOpKind::Lte => "<=",
            CompareOpKind::Gt => ">",
            CompareOpKind::Gte => ">=",
            CompareOpKind::In => "in",
            CompareOpKind::NotIn => "not in",
        };
        let links: Vec<_> = chain.ops.iter().map(|link| (symbol(&link.op), &link.expr)).collect();
        self.pairs(&chain.expr, &links);
    }

    /// Checks each operand together with the one before it.
    fn pairs(&mut self, first: &Expr, links: &[(&str, &Expr)]) {
        let ranges: Vec<_> = links.iter().map(|(_, operand)| self.tokens.range(operand)).collect();
        let first = self.tokens.range(first);
        let end = ranges.last().map_or(first.end, |last| last.end);
        let whole = self.tokens.balanced(first.start..end);
        self.wrap(first, "__left()", whole.clone());
        for ((operator, _), range) in links.iter().zip(ranges) {
            let filter = if range.end == end { "__right" } else { "__middle" };
            self.wrap(range, &format!("{filter}('{operator}')"), whole.clone());
        }
    }

    fn check(&mut self, operand: &Expr, filter: &str) {
        let range = self.tokens.range(operand);
        self.wrap(range.clone(), filter, range);
    }

    fn wrap(&mut self, operand: Range<usize>, filter: &str, subject: Range<usize>) {
        self.insertions.push(Insertion { offset: operand.start, text: "(".into(), subject: subject.clone() });
        self.insertions.push(Insertion { offset: operand.end, text: format!(")|{filter}"), subject });
    }
}

/// `position` is the child's place among the [`children`].
fn role_of_child(parent: &Expr, position: usize) -> Role {
    match parent {
        Expr::List(_) | Expr::Tuple(_) | Expr::Map(_) => Role::Kept,
        Expr::Call(_) | Expr::Filter(_) if position > 0 => Role::Kept,
        _ => Role::Other,
    }
}

/// Whether the writer has plainly asked for text.
fn is_text(expr: &Expr) -> bool {
    match expr {
        Expr::BinOp(binary) => matches!(binary.op, BinOpKind::Concat),
        Expr::Filter(filter) => filter.name == "string",
        _ => literal_text(expr).is_some(),
    }
}

fn may_be_text(expr: &Expr) -> bool {
    match expr {
        Expr::Const(_) => is_text(expr),
        Expr::UnaryOp(_) | Expr::Compare(_) | Expr::Test(_) | Expr::List(_) | Expr::Tuple(_) | Expr::Map(_) => false,
        Expr::BinOp(binary) if matches!(binary.op, BinOpKind::Rem) => may_be_text(&binary.left),
        Expr::BinOp(binary) => {
            matches!(
                binary.op,
                BinOpKind::Add | BinOpKind::Mul | BinOpKind::Concat | BinOpKind::ScAnd | BinOpKind::ScOr
            )
        }
        Expr::Filter(filter) => !matches!(filter.name, "bool" | "int" | "float" | "length"),
        _ => true,
    }
}

/// Text in quotes that no number or boolean can be mistaken for.
fn is_only_a_word(expr: &Expr) -> bool {
    literal_text(expr).is_some_and(meaning::is_only_a_word)
}
