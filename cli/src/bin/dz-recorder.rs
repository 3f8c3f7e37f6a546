fn main() -> std::process::ExitCode {
    dz_cli::recorder_main()
}
