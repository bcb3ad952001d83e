//! `quorumctl reset`: forget a stopped host's state.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context as _;
use quorum::Stored;
use quorumd_state::store::{self, Store};
use serde_json::json;

use super::{Context, Outcome};

#[derive(clap::Args)]
pub struct Args {
    /// The daemon's state folder
    #[arg(long, value_name = "DIR", default_value = store::DEFAULT_DIR)]
    state_dir: PathBuf,
}

pub fn run(Args { state_dir }: Args, context: &Context) -> Outcome {
    // A new host has no folder yet. Any other missing folder is more likely a slip, which must not pass for a reset.
    let is_default = state_dir.as_os_str() == store::DEFAULT_DIR;
    let mut store = if is_default { Store::open_or_create(&state_dir) } else { Store::open(&state_dir) }?;
    let copy = store.keep_copy().context("cannot keep a copy of the state, so it is left as it was")?;
    store.replace(&Stored::reset_entry()).with_context(|| format!("cannot write to {}", state_dir.display()))?;
    context.show(&json!({ "state_dir": state_dir, "copy": copy }), || {
        let kept = copy.as_ref().map(|copy| format!("The old state is kept in {}.\n", copy.display()));
        kept.unwrap_or_default()
            + "This host has no state now. When it starts it joins its cluster. It founds none without `quorumctl found`."
    })?;
    Ok(ExitCode::SUCCESS)
}
