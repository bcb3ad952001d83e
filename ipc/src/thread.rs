//! Threads inside other people's programs.

use std::thread::{Builder, JoinHandle};

use nix::sys::signal::{SigSet, SigmaskHow};

use crate::Result;

/// Spawns a thread that gets no signals: the host program's must not land on a thread that it does not know of.
pub fn spawn_unseen(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let thread = Builder::new().name(name.into()).spawn(work);
    mask.thread_set_mask()?;
    Ok(thread?)
}
