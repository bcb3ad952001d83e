//! The commands that ask for one change and print what it did.

use std::process::ExitCode;

use quorumd_ipc::{Done, NodeRef, Request};

use super::text::printable;
use super::{Context, Outcome};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Remove a node from the cluster for good
    Remove {
        /// By id or name
        node: NodeRef,
    },
    /// Change a node's votes
    Votes {
        /// By id or name
        node: NodeRef,
        votes: u32,
    },
    /// Change the expected votes; a lower figure suspends absent voters until they return
    ExpectedVotes {
        votes: u32,
        /// Do it without quorum. If the absent nodes still run, both sides will be quorate: a split brain
        #[arg(long)]
        force: bool,
    },
    /// Apply this host's config file to the whole cluster
    Reload {
        /// Only show what would change
        #[arg(long)]
        dry_run: bool,
        /// Act as SIGHUP does: remove a node only if every member's file drops it. `systemctl reload` uses this
        #[arg(long)]
        as_signal: bool,
    },
    /// Hand leadership on to another node
    StepDown,
    /// Stop waiting under wait_for_all, this once
    Unblock,
}

pub fn run(command: Command, context: &Context) -> Outcome {
    let mut client = context.connect()?;
    let done = match command {
        Command::Remove { node } => client.remove(node),
        Command::Votes { node, votes } => client.set_votes(node, votes),
        Command::ExpectedVotes { votes, force } => client.set_expected_votes(votes, force),
        Command::Reload { dry_run, as_signal } => {
            client.call(&Request::Reload { dry_run, by_signal: as_signal }).inspect(|done: &Done| {
                if dry_run && !done.changes.is_empty() {
                    context.note("this is a dry run; a reload would make these changes:");
                }
            })
        }
        Command::StepDown => client.step_down(),
        Command::Unblock => client.unblock(),
    };
    show(&done?, context)
}

pub fn show(done: &Done, context: &Context) -> Outcome {
    context.show(done, || lines(&done.changes))?;
    Ok(ExitCode::SUCCESS)
}

pub fn lines(changes: &[String]) -> String {
    match changes {
        [] => "nothing to change".to_owned(),
        _ => changes.iter().map(|change| printable(change)).collect::<Vec<_>>().join("\n"),
    }
}
