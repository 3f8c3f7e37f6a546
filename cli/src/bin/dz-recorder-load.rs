fn main() -> std::process::ExitCode {
    dz_cli::loader_main()
}
