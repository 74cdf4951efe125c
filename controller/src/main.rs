fn main() -> std::process::ExitCode {
    stoker_controller::cli::main()
}
