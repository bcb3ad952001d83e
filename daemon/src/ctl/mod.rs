//! `quorumctl`: the command line, and a module for each command.

mod bench;
mod check;
mod context;
mod import;
mod init;
mod keygen;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use context::Context;

/// Show and change a quorumd cluster.
#[derive(Parser)]
#[command(name = "quorumctl", version, after_help = EXIT_STATUS)]
pub struct Cli {
    #[command(flatten)]
    context: Context,
    #[command(subcommand)]
    command: Command,
}

const EXIT_STATUS: &str = "Exit status: 0 done, 1 failed, 2 usage; `status` and `why` give 3 without quorum.";

#[derive(Subcommand)]
enum Command {
    /// Write a first config and key
    Init(init::Args),
    /// Make a cluster key
    Keygen(keygen::Args),
    /// Validate a config, and print what is in force
    Check(check::Args),
    /// Print a corosync.conf as TOML; what has no equivalent is named on standard error
    Import(import::Args),
    /// Measure this node's speed
    #[command(subcommand)]
    Bench(bench::Command),
}

/// How a command ends. An error is printed, and gives exit status 1.
type Outcome = anyhow::Result<ExitCode>;

pub fn main() -> ExitCode {
    let Cli { context, command } = Cli::parse();
    let outcome = match command {
        Command::Init(args) => init::run(args, &context),
        Command::Keygen(args) => keygen::run(args, &context),
        Command::Check(args) => check::run(args, &context),
        Command::Import(args) => import::run(args, &context),
        Command::Bench(command) => bench::run(command, &context),
    };
    outcome.unwrap_or_else(|error| context.fail(&error))
}
