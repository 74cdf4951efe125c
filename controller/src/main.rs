//! The `controller` program: a worker or an agent if it is started as one, and otherwise the command line, which can run the server.

use std::path::PathBuf;

use stoker_client::options::ServerOptions;
use stoker_proto::backup_part::Part;

/// With 10,000 nodes, glibc's allocator takes a quarter of the server's time, and keeps what a run has freed.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

struct InProcess;

impl stoker_cli::Server for InProcess {
    type Database = stoker_store::Server;

    fn database(given: stoker_cli::Database) -> Result<Self::Database, String> {
        stoker_store::Server::new(&given.url, given.password.as_deref()).map_err(|cause| cause.to_string())
    }

    async fn serve(options: ServerOptions, database: Option<Self::Database>) -> anyhow::Result<()> {
        stoker_server::serve(options, database).await
    }

    async fn restore(
        state_dir: PathBuf,
        database: Option<Self::Database>,
        parts: impl Iterator<Item = anyhow::Result<Part>>,
    ) -> anyhow::Result<Option<PathBuf>> {
        stoker_server::restore(state_dir, database, parts).await
    }

    async fn rotate_storage_key(state_dir: PathBuf, database: Option<Self::Database>) -> anyhow::Result<PathBuf> {
        stoker_server::rotate_storage_key(state_dir, database).await
    }
}

fn main() -> std::process::ExitCode {
    if std::env::args_os().skip(1).eq([stoker_frontends::worker::ARGUMENT]) {
        stoker_frontends::worker::main()
    } else if stoker_cli::is_local_agent() {
        stoker_agent::program::main()
    } else {
        stoker_cli::main::<InProcess>()
    }
}
