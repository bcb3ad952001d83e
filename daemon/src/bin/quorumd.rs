fn main() -> std::process::ExitCode {
    quorumd::service::main()
}
