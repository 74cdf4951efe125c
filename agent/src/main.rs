//! The `stoker-agent` program.

fn main() -> std::process::ExitCode {
    stoker_agent::program::main()
}
