//! `quorumctl import`.

use std::path::PathBuf;
use std::process::ExitCode;

use quorumd_config::Import;
use quorumd_config::format_duration;
use serde_json::json;

use super::{Context, Outcome};

#[derive(clap::Args)]
pub struct Args {
    /// A file of corosync 2 or 3
    #[arg(value_name = "COROSYNC_CONF", default_value = quorumd_config::COROSYNC_PATH)]
    file: PathBuf,
}

pub fn run(args: Args, context: &Context) -> Outcome {
    let Import { document, notes, corosync_stall, .. } = Import::read(&args.file)?;
    let (toml, stall) = (document.to_toml(), document.options().token_timeout);
    let result = json!({
        "toml": toml,
        "warnings": notes,
        "stall_before_ms": corosync_stall.as_millis(),
        "stall_now_ms": stall.as_millis(),
    });
    context.show(&result, || toml)?;
    for note in &notes {
        context.note(&format!("warning: {}", note.one_line()));
    }
    let [before, now] = [corosync_stall, stall].map(format_duration);
    context.note(&format!(
        "note: corosync tolerated a stall of up to {before} (token plus consensus); quorumd will tolerate {now} (token_timeout)"
    ));
    Ok(ExitCode::SUCCESS)
}
