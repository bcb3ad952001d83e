//! `quorumctl`: the command line, and a module for each command.

mod add;
mod attr;
mod bench;
mod change;
mod check;
mod context;
pub mod demo;
mod found;
mod group;
mod history;
mod import;
mod init;
mod key;
mod keygen;
mod leave;
mod ok_to_stop;
mod reset;
mod run;
mod status;
mod switch;
mod text;
mod top;
mod wait;
mod watch;
mod why;
mod witness;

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
    /// Show quorum, the leader, and every node and link
    Status,
    /// Explain why this node has quorum or not, why each absent node is, and what to do
    Why,
    /// List past rings, losses of quorum and stalls, with their times and causes; the daemon may be down
    History(history::Args),
    /// Show the cluster live, on the whole screen
    Top,
    /// Print a line for each change of the state
    Watch,
    /// Block until this node has quorum, or until other conditions hold
    Wait(wait::Args),
    /// Run a command only while this node has quorum, or leads
    Run(run::Args),
    /// Exit 0 if quorum would outlast stopping these nodes
    OkToStop(ok_to_stop::Args),
    /// Add a node to the cluster, and print the config file for its host, and update this host's
    Add(add::Args),
    /// Take this node out of the cluster for good
    Leave(leave::Args),
    #[command(flatten)]
    Change(change::Command),
    /// Read and write the replicated attributes
    #[command(subcommand)]
    Attr(attr::Command),
    /// Send and receive ordered messages
    #[command(subcommand)]
    Group(group::Command),
    /// Change the cluster key
    #[command(subcommand)]
    Key(key::Command),
    /// Forget this stopped host's state, keeping a copy; it then joins its cluster afresh
    Reset(reset::Args),
    /// Let this blank host found a new cluster with a majority, where it would wait for every node
    Found(found::Args),
    /// Write a first config and key
    Init(init::Args),
    /// Make a cluster key
    Keygen(keygen::Args),
    /// Validate a config, and print what is in force
    Check(check::Args),
    /// Print a corosync.conf as TOML; what has no equivalent is named on standard error
    Import(import::Args),
    /// Replace the quorum device of a corosync.conf
    #[command(subcommand)]
    Witness(witness::Command),
    /// For the package quorumd-corosync
    #[command(subcommand, hide = true)]
    Switch(switch::Command),
    /// Measure this node's speed
    Bench(bench::Args),
}

/// How a command ends. An error is printed, and gives exit status 1.
type Outcome = anyhow::Result<ExitCode>;

pub fn main() -> ExitCode {
    let Cli { context, command } = Cli::parse();
    let outcome = match command {
        Command::Status => status::run(&context),
        Command::Why => why::run(&context),
        Command::History(args) => history::run(args, &context),
        Command::Top => top::run(&context),
        Command::Run(args) => run::run(args, &context),
        Command::Watch => watch::run(&context),
        Command::Wait(args) => wait::run(args, &context),
        Command::OkToStop(args) => ok_to_stop::run(args, &context),
        Command::Add(args) => add::run(args, &context),
        Command::Leave(args) => leave::run(args, &context),
        Command::Change(command) => change::run(command, &context),
        Command::Attr(command) => attr::run(command, &context),
        Command::Group(command) => group::run(command, &context),
        Command::Key(command) => key::run(command, &context),
        Command::Reset(args) => reset::run(args, &context),
        Command::Found(args) => found::run(args, &context),
        Command::Init(args) => init::run(args, &context),
        Command::Keygen(args) => keygen::run(args, &context),
        Command::Check(args) => check::run(args, &context),
        Command::Import(args) => import::run(args, &context),
        Command::Witness(command) => witness::run(command, &context),
        Command::Switch(command) => switch::run(command, &context),
        Command::Bench(args) => bench::run(args, &context),
    };
    outcome.unwrap_or_else(|error| context.fail(&error))
}
