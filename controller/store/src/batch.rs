//! Statements about many rows at once, since one statement for each of thousands of files is slow.

use super::Store;

/// How many rows go into one statement.
pub(super) const ROWS: usize = 128;

/// `count` parameters, numbered from `first`: `$2, $3, $4`.
pub(super) fn parameters(first: usize, count: usize) -> String {
    (first..first + count).map(|number| format!("${number}")).collect::<Vec<_>>().join(", ")
}

impl Store {
    /// What follows `VALUES`, in a statement that has no other parameters: `($1, $2), ($3, $4)`.
    pub(super) fn values(&self, rows: usize, columns: usize) -> String {
        if !self.is_shared() {
            // SQLite takes `$1` for a name, and searches all of a statement's names for each value that is bound.
            return vec![format!("({})", vec!["?"; columns].join(", ")); rows].join(", ");
        }
        (0..rows).map(|row| format!("({})", parameters(row * columns + 1, columns))).collect::<Vec<_>>().join(", ")
    }
}
