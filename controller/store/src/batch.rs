//! Statements about many rows at once, since one statement for each of thousands of files is slow.

/// How many rows go into one statement.
pub(super) const ROWS: usize = 128;

/// `count` parameters, numbered from `first`: `$2, $3, $4`.
pub(super) fn parameters(first: usize, count: usize) -> String {
    (first..first + count).map(|number| format!("${number}")).collect::<Vec<_>>().join(", ")
}

/// What follows `VALUES`: `($1, $2), ($3, $4)`.
pub(super) fn values(rows: usize, columns: usize) -> String {
    (0..rows).map(|row| format!("({})", parameters(row * columns + 1, columns))).collect::<Vec<_>>().join(", ")
}
