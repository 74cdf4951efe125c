//! `serve`, `restore` and `storage-key` run the server in this process. The command line knows the server only by [`Server`].

use std::path::PathBuf;

use stoker_client::options::ServerOptions;
use stoker_proto::backup_part::Part;

/// The program that holds the command line gives it the server.
pub trait Server {
    type Database;

    /// Checks the URL, without connecting.
    fn database(given: Database) -> Result<Self::Database, String>;

    fn serve(options: ServerOptions, database: Option<Self::Database>) -> impl Future<Output = anyhow::Result<()>>;

    /// Gives the folder that holds what was in `state_dir` before, if anything was.
    fn restore(
        state_dir: PathBuf,
        database: Option<Self::Database>,
        parts: impl Iterator<Item = anyhow::Result<Part>>,
    ) -> impl Future<Output = anyhow::Result<Option<PathBuf>>>;

    /// Gives the path of the new key.
    fn rotate_storage_key(
        state_dir: PathBuf,
        database: Option<Self::Database>,
    ) -> impl Future<Output = anyhow::Result<PathBuf>>;
}

/// A PostgreSQL database, as the operator has named it.
pub struct Database {
    pub url: String,
    pub password: Option<String>,
}
