//! `quorumctl ok-to-stop`: would quorum outlast the clean stop of some nodes?

use std::process::ExitCode;

use quorumd_ipc::NodeRef;

use super::text::id_list;
use super::{Context, Outcome};

#[derive(clap::Args)]
pub struct Args {
    /// By id or name
    #[arg(required = true, value_name = "NODE")]
    nodes: Vec<NodeRef>,
}

pub fn run(args: Args, context: &Context) -> Outcome {
    let verdict = context.connect()?.ok_to_stop(args.nodes)?;
    let (word, code) = if verdict.ok { ("ok", ExitCode::SUCCESS) } else { ("NOT ok", ExitCode::FAILURE) };
    context.show(&verdict, || format!("{word} to stop {}: {}", id_list(&verdict.nodes), verdict.reason))?;
    Ok(code)
}
