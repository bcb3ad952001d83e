//! The thread that writes the state file.

use std::io;
use std::sync::mpsc;

use quorum::Write;
use quorumd_state::store::Store;
use tracing::{error, info};

use crate::handle::{Command, NodeHandle};
use crate::os::{clock, threads};

/// The thread answers each write with `Command::Written`, and ends when the sender is dropped.
pub fn spawn(mut store: Store, handle: NodeHandle) -> io::Result<(mpsc::Sender<Write>, threads::Running)> {
    // The node has one write under way at a time, which bounds this queue.
    let (sender, writes) = mpsc::channel();
    let thread = threads::spawn("disk", move || {
        let mut sick = false;
        for write in writes {
            let began = clock::now();
            let result = store.apply(&write);
            handle.vitals().slowest_sync.note(clock::now(), clock::now() - began);
            let _ = handle.send_blocking(Command::Written(result.is_ok()));
            match &result {
                Err(cause) if !sick => error!(
                    "cannot write to {}: {cause}; this node runs on, but stores no change until it can",
                    store.path().display()
                ),
                Ok(()) if sick => info!("{} can be written again", store.path().display()),
                _ => {}
            }
            sick = result.is_err();
        }
        store.trim();
    })?;
    Ok((sender, thread))
}
