fn main() -> std::process::ExitCode {
    quorumd::ctl::main()
}
