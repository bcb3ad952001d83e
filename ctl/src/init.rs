//! `quorumctl init`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context as _, ensure};
use quorum::NodeSpec;
use quorumd_config::{ConfigFile, DEFAULT_PATH, Document, check_name, key, parse_address};
use quorumd_state::store;
use serde_json::json;
use totem::NodeId;

use super::text::printable;
use super::{Context, Outcome, found};

#[derive(clap::Args)]
#[command(after_help = "Example: quorumctl init --name web alder=192.0.2.11 birch=192.0.2.12 cedar=192.0.2.13")]
pub struct Args {
    /// Every host, this one too, as [NAME=]ADDRESS[,ADDRESS...]; they get the ids 1, 2, ... in order
    #[arg(required = true, value_name = "HOST", value_parser = parse_host)]
    hosts: Vec<NodeSpec>,
    /// The cluster's name
    #[arg(long, default_value = "cluster", value_parser = check_name)]
    name: String,
    /// A further host that only votes
    #[arg(long, value_name = "HOST", value_parser = parse_host)]
    witness: Vec<NodeSpec>,
    /// Where to write the config; the key goes beside it, unless one is there. Only the default also leaves a permit to found
    #[arg(long, value_name = "FILE", default_value = DEFAULT_PATH)]
    config: PathBuf,
}

fn parse_host(text: &str) -> Result<NodeSpec, String> {
    let (name, addresses) = text.split_once('=').map_or((None, text), |(name, addresses)| (Some(name), addresses));
    Ok(NodeSpec {
        name: name.map(check_name).transpose().map_err(|cause| format!("bad name: {cause}"))?,
        addresses: addresses.split(',').map(parse_address).collect::<Result<_, _>>()?,
        ..NodeSpec::default()
    })
}

pub fn run(args: Args, context: &Context) -> Outcome {
    let path = printable(&args.config.to_string_lossy());
    let packaged = args.config == Path::new(DEFAULT_PATH);
    ensure!(!args.config.exists(), "{path} exists, and is never overwritten; edit it, or give another with --config");

    let witnesses = args.witness.into_iter().map(|spec| NodeSpec { witness: true, ..spec });
    let document = Document {
        key_file: (!packaged).then(|| "key".into()),
        nodes: (1..).filter_map(NodeId::new).zip(args.hosts.into_iter().chain(witnesses)).collect(),
        ..Document::new(args.name)
    };
    let text = format!(
        "# The same file goes on every host. `quorumctl check` shows what is in force.\n\n{}",
        document.to_toml()
    );
    let file = ConfigFile::parse(&args.config, &text)?;

    let key_path = file.key_path();
    let new_key = !key_path.exists();
    let (key, key_warnings) = if new_key { (key::create(&key_path)?, Vec::new()) } else { file.read_key()? };
    key::write_new(&args.config, text.as_bytes(), 0o644, None).with_context(|| format!("cannot write {path}"))?;

    // Only the default config has a known state folder.
    let permit = packaged
        && found::leave_permit(Path::new(store::DEFAULT_DIR), quorum::Permit::AfterListening)
            .inspect_err(|cause| {
                context.note(&format!("warning: this host gets no permit to found the cluster: {cause:#}"));
            })
            .is_ok();

    for warning in file.warnings.iter().chain(&key_warnings) {
        context.note(&warning.to_string());
    }
    if document.nodes.len() == 2 {
        context.note("note: two nodes lose quorum when either fails; a third host or a witness prevents that");
    }
    let (key_file, key_id) = (key_path.to_string_lossy(), key.id().to_string());
    let config = args.config.to_string_lossy();
    let result =
        json!({ "config": config, "key_file": key_file, "key_id": key_id, "new_key": new_key, "permit": permit });
    context.show(&result, || {
        let start = if packaged { "systemctl enable --now quorumd".into() } else { format!("quorumd --config {path}") };
        let hosts = if permit { "a majority runs, this host among them" } else { "every host runs" };
        format!(
            "Wrote {path}, and {} key {key_id} in {}.\n\
             Copy both to every host, keeping their owner and mode, then run on each: {start}\n\
             The cluster is founded once {hosts}.",
            if new_key { "the new" } else { "kept the" },
            printable(&key_file),
        )
    })?;
    Ok(ExitCode::SUCCESS)
}
