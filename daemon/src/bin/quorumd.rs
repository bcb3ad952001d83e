fn main() -> std::process::ExitCode {
    quorumd::service::main(quorumd_ctl::demo::run)
}
