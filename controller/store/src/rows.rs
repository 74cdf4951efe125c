//! The records that come in thousands, written many to a statement. Each statement is a trip to the database
//! and back, which costs more than a row does.

use std::collections::BTreeMap;

use sqlx::{AnyConnection, AssertSqlSafe, query};
use stoker_engine::Record;
use stoker_engine::logs::LogRecord;
use stoker_scheduler::records::{self, AttemptKey, Ending, TaskRecord};

use super::Store;
use super::format::Stored;

const ROWS_IN_A_STATEMENT: usize = 256;

/// In the order in which they are carried out, so that a row is there before what refers to it.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum Statement {
    Token,
    Node,
    Event,
    Member,
    MemberGone,
    Condition,
    ConditionGone,
    Placement,
    PlacementGone,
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
            Self::Member => {
                ("INSERT INTO members ", " ON CONFLICT (stack, node) DO UPDATE SET record = excluded.record")
            }
            Self::MemberGone => ("DELETE FROM members WHERE (stack, node) IN (", ")"),
            Self::ConditionGone => ("DELETE FROM conditions WHERE (stack, node) IN (", ")"),
            Self::PlacementGone => ("DELETE FROM placements WHERE (stack, node, step) IN (", ")"),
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

fn sealed(record: &impl Stored, store: &Store) -> anyhow::Result<Cell> {
    store.encode(record).map(Cell::Sealed)
}

fn attempt(key: &AttemptKey) -> Vec<Cell> {
    vec![text(&key.run), Cell::Number(key.step.into()), text(&key.node), Cell::Number(key.number.into())]
}

/// For each statement, its rows by their key. A later row takes the place of an earlier one.
#[derive(Default)]
pub(super) struct Rows(BTreeMap<Statement, BTreeMap<Vec<Cell>, Vec<Cell>>>);

impl Rows {
    /// Tells whether the record is of a kind that it takes.
    pub fn gather(&mut self, record: &Record, store: &Store) -> anyhow::Result<bool> {
        match record {
            Record::Scheduler(record) => return self.gather_for_scheduler(record, store),
            Record::Event(event) => {
                let series = Cell::Text(if event.is_audit() { event.kind.clone() } else { String::new() });
                self.put(Statement::Event, vec![Cell::Number(event.sequence)], vec![sealed(event, store)?, series]);
            }
            Record::Log(LogRecord { key, offset, data, received }) => {
                let start = i64::try_from(*offset)?;
                let mut chunk = attempt(key);
                chunk.push(Cell::Number(start));
                self.put(Statement::LogChunk, chunk, vec![Cell::Sealed(store.seal.close(data.clone())?)]);
                let lengths = [start + i64::try_from(data.len())?, i64::try_from(*received)?];
                self.put(Statement::LogLength, attempt(key), lengths.map(Cell::Number).into());
            }
            Record::Authorities(_) | Record::Operator(..) | Record::Webhook(..) | Record::Secrets(..) => {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn gather_for_scheduler(&mut self, record: &records::Record, store: &Store) -> anyhow::Result<bool> {
        use Statement::*;
        use records::Record;
        match record {
            Record::Token(token) => self.put(Token, vec![text(&token.digest)], vec![sealed(token, store)?]),
            Record::Node(node) => self.put(Node, vec![text(&node.name)], vec![sealed(node, store)?]),
            Record::Member(stack, node, member) => {
                self.put_or_delete(Member, MemberGone, vec![text(stack), text(node)], member, store)?
            }
            Record::Condition(stack, node, condition) => {
                self.put_or_delete(Condition, ConditionGone, vec![text(stack), text(node)], condition, store)?
            }
            Record::Placement { stack, node, step, placement } => {
                let key = vec![text(stack), text(node), text(step)];
                self.put_or_delete(Placement, PlacementGone, key, placement, store)?
            }
            Record::Task { run, step, node, task } => {
                self.put(Task, vec![text(run), Cell::Number((*step).into()), text(node)], vec![sealed(task, store)?])
            }
            Record::Attempt { key, step_name, has_secret_outputs } => {
                let [withheld, log_length, former] = [(*has_secret_outputs).into(), 0, 0].map(Cell::Number);
                self.put(Attempt, attempt(key), vec![text(step_name), withheld, log_length, former])
            }
            Record::Ended { key, report, at } => {
                let Ending { state, report } = report.clone().into();
                let result = TaskRecord { state, report, ended_at: Some(*at), ..TaskRecord::default() };
                self.put(Result, attempt(key), vec![sealed(&result, store)?])
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn put(&mut self, statement: Statement, key: Vec<Cell>, rest: Vec<Cell>) {
        self.0.entry(statement).or_default().insert(key, rest);
    }

    /// Whichever comes last for a key is the one that counts.
    fn put_or_delete(
        &mut self,
        upsert: Statement,
        delete: Statement,
        key: Vec<Cell>,
        record: &Option<impl Stored>,
        store: &Store,
    ) -> anyhow::Result<()> {
        let outdated = if record.is_some() { delete } else { upsert };
        if let Some(rows) = self.0.get_mut(&outdated) {
            rows.remove(&key);
        }
        match record {
            Some(record) => self.put(upsert, key, vec![sealed(record, store)?]),
            None => self.put(delete, key, Vec::new()),
        }
        Ok(())
    }

    pub async fn write(&mut self, store: &Store, database: &mut AnyConnection) -> sqlx::Result<()> {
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
                let mut query =
                    query(AssertSqlSafe(format!("{before}VALUES {}{after}", store.values(count, cells.len() / count))));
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
