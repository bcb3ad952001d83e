//! `quorumctl key rotate`: a new cluster key, with no ring change.
//!
//! The new key is on this host's disk, as `KEY.new`, before any daemon has it. So whatever fails, the key that
//! the cluster uses is in a file, and the same command again finishes the job.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context as _, anyhow, bail};
use quorumd_config::key;
use quorumd_ipc::{Error, RefusalKind};
use serde_json::json;
use zeroize::Zeroizing;

use super::text::printable;
use super::{Context, Outcome};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a new key, move every member to it, and put it in this host's key file
    Rotate,
}

pub fn run(Command::Rotate: Command, context: &Context) -> Outcome {
    let mut client = context.connect()?;
    let report = client.report()?;
    let named = &report.cluster.key_file;
    let path = named.canonicalize().with_context(|| format!("cannot find the key file {}", named.display()))?;
    // Two at once would each put the other's key in place.
    let folder = File::open(path.parent().unwrap_or(&path)).context("cannot open the key's folder")?;
    let folder = nix::fcntl::Flock::lock(folder, nix::fcntl::FlockArg::LockExclusiveNonblock)
        .map_err(|_| anyhow!("another `key rotate` is running on this host"))?;
    let draft = beside(&path, ".new");
    let resumed = draft.exists();
    if resumed {
        context.note(&printable(&format!("finishing an earlier rotation, with the key in {}", draft.display())));
    }
    let contents = prepare(&draft, &path, resumed).with_context(|| format!("cannot save {}", draft.display()))?;
    let id = key::from_contents(&contents).map_err(|cause| anyhow!("{}: {cause}", draft.display()))?.id();
    match client.rotate_key(&contents) {
        Ok(_) => {}
        Err(Error::Refused(refusal)) if resumed && refusal.kind == RefusalKind::Invalid => {
            bail!("{refusal}: delete {}, and run this again", draft.display());
        }
        Err(Error::Refused(refusal)) if !resumed && refusal.kind != RefusalKind::Unknown => {
            fs::remove_file(&draft)?;
            return Err(Error::Refused(refusal).into());
        }
        Err(error) => {
            let advice = format!("the rotation is unfinished; keep {}, and run this again", draft.display());
            return Err(anyhow::Error::new(error).context(advice));
        }
    }
    fs::rename(&draft, &path)
        .and_then(|()| folder.sync_all())
        .with_context(|| format!("the cluster has the new key; move {} to {}", draft.display(), path.display()))?;

    let report = client.report().unwrap_or(report);
    let absent = report.nodes.iter().filter(|node| node.listed && node.absence.is_some());
    let absent: Vec<_> = absent.map(|node| node.spec.id).collect();
    context.show(&json!({ "key_id": id.to_string(), "key_file": path, "absent": absent }), || {
        let mut lines = vec![
            format!("every member now uses key {id}, which is in {}", path.display()),
            "copy that file to the other hosts: members go on without it, but need it after a reset".to_owned(),
        ];
        lines.extend(absent.iter().map(|&id| format!("node {} is absent, and needs it to return", report.label(id))));
        super::change::lines(&lines)
    })?;
    Ok(ExitCode::SUCCESS)
}

fn beside(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// Gives the draft's content, once it is durable and the daemon could read it as it does the old file.
fn prepare(draft: &Path, old: &Path, resumed: bool) -> io::Result<Zeroizing<Vec<u8>>> {
    if !resumed {
        key::write_new(draft, key::generate().as_bytes(), 0o600, None)?;
    }
    let old = fs::metadata(old)?;
    chown(draft, Some(old.uid()), Some(old.gid()))?;
    fs::set_permissions(draft, std::os::unix::fs::PermissionsExt::from_mode(old.mode() & 0o660))?;
    File::open(draft)?.sync_all()?;
    fs::read(draft).map(Zeroizing::new)
}
