//! Inserts checks around the operands in a template's source, since the engine's operators cannot be replaced.
//!
//! `a < b` becomes `(a)|__left() < (b)|__right('<')`. The filters, which [`super::operators`] owns, hand their value on
//! or fail. Nothing is removed and no line break is added, so every line keeps its number.

use std::ops::Range;

use minijinja::machinery::ast::{BinOp, BinOpKind, Compare, CompareOpKind, Expr, UnaryOpKind};

use super::meaning;
use super::survey::Root;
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
    pub fn plan(roots: &[Root], tokens: &Tokens) -> Self {
        let mut planner = Planner { tokens, insertions: Vec::new() };
        roots.iter().for_each(|root| planner.expression(root.expr, root.is_condition));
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
        self.check_at(range).unwrap_or_else(|| original(range.start)..original(range.end))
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
    insertions: Vec<Insertion>,
}

impl Planner<'_, '_> {
    fn expression(&mut self, expr: &Expr, is_condition: bool) {
        // These hand on the value of an operand, so a check for truth goes there and no checks pile up along a chain.
        match expr {
            Expr::BinOp(logic) if matches!(logic.op, BinOpKind::ScAnd | BinOpKind::ScOr) => {
                self.expression(&logic.left, true);
                self.expression(&logic.right, is_condition);
            }
            Expr::IfExpr(choice) => {
                self.expression(&choice.true_expr, is_condition);
                self.expression(&choice.test_expr, true);
                choice.false_expr.iter().for_each(|other| self.expression(other, is_condition));
            }
            Expr::UnaryOp(not) if matches!(not.op, UnaryOpKind::Not) => self.expression(&not.expr, true),
            _ => {
                children(expr).into_iter().for_each(|child| self.expression(child, false));
                match expr {
                    Expr::BinOp(binary) => self.binary(binary),
                    Expr::Compare(chain) => self.chain(chain),
                    _ => {}
                }
                if is_condition && may_be_text(expr) {
                    self.check(expr, "__truth()");
                }
            }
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
