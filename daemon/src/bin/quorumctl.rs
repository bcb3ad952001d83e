fn main() -> std::process::ExitCode {
    quorumd_ctl::main()
}
