//! The records that come in thousands, written many to a statement. Each statement is a trip to the database
//! and back, which costs more than a row does.

use std::collections::BTreeMap;

use sqlx::{AnyConnection, AssertSqlSafe, query};
use stoker_scheduler::records::{AttemptKey, Record};

use super::Store;

const ROWS_IN_A_STATEMENT: usize = 256;

/// In the order in which they are carried out, so that a row is there before what refers to it.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum Statement {
    Token,
    Node,
    Event,
    Condition,
    Placement,
    Task,
    Attempt,
    LogChunk,
    LogLength,
    Result,
}

impl Statement {
    /// What stands before and after `VALUES` and its rows.
    fn text(self) -> (&'static str, &'static str) {
        macro_rules! of_attempt {
            () => {
                ") AS new WHERE run = new.column1 AND step = new.column2 AND node = new.column3 AND number = new.column4"
            };
        }
        match self {
            Self::Token => ("INSERT INTO tokens ", " ON CONFLICT (digest) DO UPDATE SET record = excluded.record"),
            Self::Node => ("INSERT INTO nodes ", " ON CONFLICT (name) DO UPDATE SET record = excluded.record"),
            Self::Event => ("INSERT INTO events ", ""),
            Self::Condition => {
                ("INSERT INTO conditions ", " ON CONFLICT (stack, node) DO UPDATE SET record = excluded.record")
            }
            Self::Placement => {
                ("INSERT INTO placements ", " ON CONFLICT (stack, node, step) DO UPDATE SET record = excluded.record")
            }
            Self::Task => {
                ("INSERT INTO tasks ", " ON CONFLICT (run, step, node) DO UPDATE SET record = excluded.record")
            }
            Self::Attempt => {
                ("INSERT INTO attempts (run, step, node, number, step_name, withheld, log_length, former) ", "")
            }
            Self::LogChunk => ("INSERT INTO log_chunks ", ""),
            Self::LogLength => {
                ("UPDATE attempts SET log_length = new.column5, received = new.column6 FROM (", of_attempt!())
            }
            Self::Result => ("UPDATE attempts SET result = new.column5 FROM (", of_attempt!()),
        }
    }
}

#[derive(Eq, Ord, PartialEq, PartialOrd)]
enum Cell {
    Text(String),
    Number(i64),
    Sealed(Vec<u8>),
}

fn text(value: &impl ToString) -> Cell {
    Cell::Text(value.to_string())
}

fn attempt(key: &AttemptKey) -> Vec<Cell> {
    vec![text(&key.run), Cell::Number(key.step.into()), text(&key.node), Cell::Number(key.number.into())]
}

/// Such as `VALUES ($1, $2), ($3, $4)`.
fn values(rows: usize, columns: usize) -> String {
    let row = |row: usize| {
        format!("({})", Vec::from_iter((1..=columns).map(|column| format!("${}", row * columns + column))).join(", "))
    };
    format!("VALUES {}", Vec::from_iter((0..rows).map(row)).join(", "))
}

/// For each statement, its rows by their key. A later row takes the place of an earlier one.
#[derive(Default)]
pub(super) struct Rows(BTreeMap<Statement, BTreeMap<Vec<Cell>, Vec<Cell>>>);

impl Rows {
    /// Tells whether the record is of a kind that it takes.
    pub fn gather(&mut self, record: &Record, store: &Store) -> anyhow::Result<bool> {
        use Cell::{Number, Sealed};
        let (statement, key, rest) = match record {
            Record::Token(token) => (Statement::Token, vec![text(&token.digest)], vec![Sealed(store.encode(token)?)]),
            Record::Node(node) => (Statement::Node, vec![text(&node.name)], vec![Sealed(store.encode(node)?)]),
            Record::Event(event) => {
                let series = Cell::Text(if event.is_audit() { event.kind.clone() } else { String::new() });
                (Statement::Event, vec![Number(event.sequence)], vec![Sealed(store.encode(event)?), series])
            }
            Record::Condition(stack, node, Some(condition)) => {
                (Statement::Condition, vec![text(stack), text(node)], vec![Sealed(store.encode(condition)?)])
            }
            Record::Placement { stack, node, step, placement: Some(placement) } => (
                Statement::Placement,
                vec![text(stack), text(node), text(step)],
                vec![Sealed(store.encode(placement)?)],
            ),
            Record::Task { run, step, node, task } => (
                Statement::Task,
                vec![text(run), Number((*step).into()), text(node)],
                vec![Sealed(store.encode(task)?)],
            ),
            Record::Attempt { key, step_name, withheld } => (
                Statement::Attempt,
                attempt(key),
                vec![text(step_name), Number((*withheld).into()), Number(0), Number(0)],
            ),
            Record::Log { key, offset, data, received } => {
                let start = i64::try_from(*offset)?;
                let mut chunk = attempt(key);
                chunk.push(Number(start));
                self.0
                    .entry(Statement::LogChunk)
                    .or_default()
                    .insert(chunk, vec![Sealed(store.seal.close(data.clone())?)]);
                (
                    Statement::LogLength,
                    attempt(key),
                    vec![Number(start + i64::try_from(data.len())?), Number(i64::try_from(*received)?)],
                )
            }
            Record::Ended { key, result } => (Statement::Result, attempt(key), vec![Sealed(store.encode(result)?)]),
            _ => return Ok(false),
        };
        self.0.entry(statement).or_default().insert(key, rest);
        Ok(true)
    }

    pub async fn write(&mut self, database: &mut AnyConnection) -> sqlx::Result<()> {
        for (statement, mut rows) in std::mem::take(&mut self.0) {
            while !rows.is_empty() {
                // Each number of rows makes another prepared statement, and the connection keeps only a hundred.
                let (before, after) = statement.text();
                let count = 1_usize << rows.len().min(ROWS_IN_A_STATEMENT).ilog2();
                let cells = Vec::from_iter(
                    std::iter::from_fn(|| rows.pop_first())
                        .take(count)
                        .flat_map(|(key, rest)| key.into_iter().chain(rest)),
                );
                let mut query = query(AssertSqlSafe(format!("{before}{}{after}", values(count, cells.len() / count))));
                for cell in cells {
                    query = match cell {
                        Cell::Text(text) => query.bind(text),
                        Cell::Number(number) => query.bind(number),
                        Cell::Sealed(bytes) => query.bind(bytes),
                    };
                }
                query.execute(&mut *database).await?;
            }
        }
        Ok(())
    }
}
