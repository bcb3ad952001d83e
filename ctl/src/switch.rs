//! `quorumctl switch`: what the package quorumd-corosync does before and after it takes corosync's place.

use std::fs;
use std::net::TcpStream;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::bail;
use quorum::Permit;
use quorumd_config::{COROSYNC_PATH, ConfigFile, DEFAULT_PATH, Device, Located, QNETD_PORT};
use quorumd_state::store;

use super::{Context, Outcome, found};

const COROSYNC_STATE: &str = "/var/lib/corosync";
const QNETD_PATIENCE: Duration = Duration::from_secs(2);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Fail if quorumd could not take over with all the votes
    Check,
    /// Leave a permit to found, if corosync has run in this cluster on this host
    Permit,
}

pub fn run(command: Command, context: &Context) -> Outcome {
    // With a config of quorumd's own, corosync.conf is not read.
    if !Path::new(DEFAULT_PATH).exists() && Path::new(COROSYNC_PATH).exists() {
        let file = ConfigFile::load(Path::new(COROSYNC_PATH))?;
        match command {
            Command::Check => check(&file)?,
            Command::Permit => permit(&file, context),
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn check(file: &ConfigFile) -> anyhow::Result<()> {
    let key = file.key_path();
    // The package makes a key for a lone node, and a host that is still being set up may get one later.
    if !key.exists() && file.document.nodes.len() != 1 && corosync_has_run(file) {
        bail!(
            "quorumd needs a key, and there is no {}\nhelp: run `corosync-keygen` on one host, and copy it to the others",
            key.display()
        );
    }
    Ok(Device::of(file).map_or(Ok(()), |device| device.check())?)
}

fn permit(file: &ConfigFile, context: &Context) {
    if file.document.nodes.len() == 1 || !corosync_has_run(file) {
        return;
    }
    // Qnetd would give its vote to a host that still runs corosync, while the witness gave the same vote to this one.
    if Device::of(file).is_some_and(|device| qnetd_runs(file, &device)) {
        return context.note(
            "The first quorum needs every host, because corosync-qnetd still runs.\n\
             If a host is down, stop corosync-qnetd, then run 'quorumctl found' on this one.",
        );
    }
    // A host that is in a founded cluster already gets none, and needs none.
    if found::leave_permit(Path::new(store::DEFAULT_DIR), Permit::AfterListening).is_ok() {
        context.note("The first quorum needs a majority. Keep any host that is down from starting corosync.");
    }
}

/// Corosync writes a file for its node id at each new ring. Debian starts it at once as node 1 of a cluster of its
/// own, so that file counts only if it is not older than both the config and the key.
fn corosync_has_run(file: &ConfigFile) -> bool {
    let Ok(Located::Found(identity)) = file.locate(None, None) else { return false };
    let folder = setting(file, "system.state_dir").unwrap_or(COROSYNC_STATE);
    let Ok(ring) = fs::metadata(format!("{folder}/ringid_{}", identity.id)) else { return false };
    // Unlike the time of its last write, that of its last change is not copied from another host.
    let came_before = |path: &Path| {
        fs::metadata(path).is_ok_and(|it| (it.ctime(), it.ctime_nsec()) <= (ring.mtime(), ring.mtime_nsec()))
    };
    came_before(&file.path) || came_before(&file.key_path())
}

fn qnetd_runs(file: &ConfigFile, device: &Device<'_>) -> bool {
    let port = setting(file, "quorum.device.net.port").and_then(|port| port.parse().ok()).unwrap_or(QNETD_PORT);
    let addresses = device.resolve(port).unwrap_or_default();
    addresses.iter().any(|address| TcpStream::connect_timeout(address, QNETD_PATIENCE).is_ok())
}

fn setting<'a>(file: &'a ConfigFile, key: &str) -> Option<&'a str> {
    file.corosync_keys.iter().rfind(|(name, _)| name == key).map(|(_, value)| value.as_str())
}
