//! What callers tell apart among the store's failures.

use sqlx::migrate::MigrateError;

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum StoreError {
    #[error("no space is left on the controller's disk")]
    Full,
    #[error("the controller's database is damaged")]
    Damaged,
    #[error("a source file changed while it was being sent; try again")]
    WrongContent,
    #[error("the database is unreachable, so nothing can be changed")]
    Unreachable,
    #[error("another controller has taken over")]
    Deposed,
    #[error("a newer controller has changed the database's schema; upgrade this one")]
    Newer,
}

/// The innermost cause, without what its library adds for programmers.
pub fn cause(error: &anyhow::Error) -> String {
    match error.chain().find_map(|cause| cause.downcast_ref::<sqlx::Error>()?.as_database_error()) {
        Some(database) => database.message().into(),
        None if error.root_cause().to_string().contains("close_notify") => "the connection was closed".into(),
        None => error.root_cause().to_string(),
    }
}

impl StoreError {
    pub fn of(error: &anyhow::Error) -> Option<Self> {
        let is_newer = |cause: &MigrateError| matches!(cause, MigrateError::VersionMissing(_));
        let of_database = match error.chain().find_map(|cause| cause.downcast_ref::<sqlx::Error>()) {
            // rustls reports a certificate that it refuses so.
            Some(sqlx::Error::Io(cause)) if cause.kind() == std::io::ErrorKind::InvalidData => None,
            Some(sqlx::Error::Io(_) | sqlx::Error::PoolTimedOut) => Some(Self::Unreachable),
            Some(sqlx::Error::Database(cause)) => cause.code().and_then(|code| Self::of_code(&code)),
            _ => error.downcast_ref().is_some_and(is_newer).then_some(Self::Newer),
        };
        of_database.or_else(|| error.downcast_ref().copied())
    }

    fn of_code(code: &str) -> Option<Self> {
        match code.parse::<i32>() {
            // PostgreSQL's: the connection, resources, a shutdown or a timeout, and a server that only reads.
            _ if code.len() == 5 => {
                ["08", "53", "57", "25006"].iter().any(|class| code.starts_with(class)).then_some(Self::Unreachable)
            }
            // SQLITE_FULL and SQLITE_IOERR_SHMSIZE; SQLITE_CORRUPT and SQLITE_NOTADB.
            Ok(13 | 4874) => Some(Self::Full),
            Ok(code) if matches!(code & 0xff, 11 | 26) => Some(Self::Damaged),
            _ => None,
        }
    }
}

/// Any error of the controller, in words for an operator.
pub fn describe(error: &anyhow::Error) -> String {
    match StoreError::of(error) {
        Some(_) if error.is::<StoreError>() => format!("{error:#}"),
        Some(kind) => format!("{kind}: {}", cause(error)),
        None => format!("the controller failed: {error:#}"),
    }
}
