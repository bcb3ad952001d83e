//! `quorumctl keygen`.

use std::path::PathBuf;
use std::process::ExitCode;

use quorumd_config::{DEFAULT_KEY_PATH, key};
use serde_json::json;

use super::text::printable;
use super::{Context, Outcome};

#[derive(clap::Args)]
pub struct Args {
    /// Where to write it; a file that exists is never overwritten
    #[arg(default_value = DEFAULT_KEY_PATH)]
    file: PathBuf,
}

pub fn run(args: Args, context: &Context) -> Outcome {
    let id = key::create(&args.file)?.id().to_string();
    let file = args.file.to_string_lossy();
    context.show(&json!({ "key_file": file, "key_id": id }), || {
        format!("Wrote key {id} to {}. Copy it to every host, and keep it private.", printable(&file))
    })?;
    Ok(ExitCode::SUCCESS)
}
