//! `quorumctl found`: let a blank host found its cluster without waiting for every node.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, anyhow, bail};
use quorum::Permit;
use quorumd_ipc::Done;
use quorumd_state::store::{self, Store};

use super::{Context, Outcome, change};

#[derive(clap::Args)]
#[command(
    after_help = "Use it only for a new cluster. If an absent host has the state of an old one, both may have quorum."
)]
pub struct Args {
    /// Leave the permit in this state folder, for the next start, and ask no daemon
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
}

pub fn run(Args { state_dir }: Args, context: &Context) -> Outcome {
    let done = match state_dir {
        Some(folder) => {
            leave_permit(&folder, Permit::AtOnce)?;
            let line = format!("{} holds a permit: this host may found its cluster with a majority", folder.display());
            Done { changes: vec![line] }
        }
        None => {
            let offline = format!("note: without a daemon, use `quorumctl found --state-dir {}`", store::DEFAULT_DIR);
            context.connect().inspect_err(|_| context.note(&offline))?.found()?
        }
    };
    change::show(&done, context)
}

pub fn leave_permit(folder: &Path, permit: Permit) -> anyhow::Result<()> {
    let mut store = Store::open_or_create(folder).map_err(|error| match error {
        store::Error::InUse(_) => {
            anyhow!("a running quorumd is using {}\nhelp: run `quorumctl found` without --state-dir", folder.display())
        }
        error => error.into(),
    })?;
    let stored = store.load()?;
    let Some(entry) = stored.permit_entry(permit) else {
        let was = if stored.is_removed() { "was removed from its cluster" } else { "is in a founded cluster already" };
        bail!("this host {was}\nhelp: {}", store::reset_advice(folder));
    };
    store.replace(&entry).with_context(|| format!("cannot write to {}", folder.display()))
}
