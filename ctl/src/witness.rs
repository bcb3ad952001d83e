//! `quorumctl witness`: replace a corosync.conf's quorum device.

use std::fmt::Write as _;
use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context as _;
use quorumd_config::{COROSYNC_PATH, ConfigFile, Device};
use serde_json::json;

use super::{Context, Outcome};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a shell script that starts the witness on the device's host. It holds the cluster's key
    #[command(after_help = "Example: quorumctl witness setup | ssh root@qnetd.example sh")]
    Setup(Args),
    /// Exit 0 if the witness answers; it needs no daemon on this host
    Check(Args),
}

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_name = "COROSYNC_CONF", default_value = COROSYNC_PATH)]
    file: PathBuf,
}

pub fn run(command: Command, context: &Context) -> Outcome {
    let (Command::Setup(args) | Command::Check(args)) = &command;
    let file = ConfigFile::load(&args.file)?;
    let device = Device::of(&file).with_context(|| {
        format!(
            "{} has no quorum device with a `host`\nhelp: `quorumctl add --witness` gives any cluster a witness",
            args.file.display()
        )
    })?;
    match command {
        Command::Setup(_) => {
            let script = script(&file, &device)?;
            context.show(&json!({ "script": script }), || script.clone())?;
        }
        Command::Check(_) => {
            device.check()?;
            context.show(&json!({ "answers": true }), || format!("the witness at {} answers", device.address))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn script(file: &ConfigFile, device: &Device<'_>) -> anyhow::Result<String> {
    file.read_key()?;
    let key = fs::read(file.key_path())?.iter().fold(String::new(), |mut text, byte| {
        let _ = write!(text, "\\{byte:03o}");
        text
    });
    let settings = [
        ("name", instance_name(&file.document.cluster_name)),
        ("id", device.id.to_string()),
        ("port", device.port().to_string()),
        ("key", key),
        ("conf", device.file_for_witness()?),
    ];
    let settings = settings.map(|(name, value)| format!("{name}='{}'\n", value.replace('\'', r"'\''")));
    Ok(include_str!("witness.sh").replace("# SETTINGS\n", &settings.concat()))
}

/// A name for a unit and a folder, which no other cluster's name gives.
fn instance_name(cluster: &str) -> String {
    let escape = |byte: u8| match byte {
        b'_' => "__".to_owned(),
        _ if byte.is_ascii_alphanumeric() || byte == b'-' => char::from(byte).to_string(),
        _ => format!("_{byte:02x}"),
    };
    cluster.bytes().map(escape).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cluster_name_cannot_leave_its_folder() {
        assert_eq!(["web-1", "../a b", "_20"].map(instance_name), ["web-1", "_2e_2e_2fa_20b", "__20"]);
    }
}
