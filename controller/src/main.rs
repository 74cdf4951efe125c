//! The `controller` program: a worker if it is started as one, and otherwise the command line.

/// With 10,000 nodes, glibc's allocator takes a quarter of the server's time, and keeps what a run has freed.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    if std::env::args_os().skip(1).eq([stoker_frontends::worker::ARGUMENT]) {
        stoker_frontends::worker::main()
    } else {
        stoker_controller::cli::main()
    }
}
