//! The thread that writes the state file.

use std::io;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use quorum::{Write, WriteKind};
use quorumd_ipc::HistoryEvent;
use quorumd_state::store::{self, Store};
use tracing::{error, info, warn};

use super::history::EntryQueue;
use crate::handle::{Command, NodeHandle};
use crate::os::folder_watcher::FolderWatcher;
use crate::os::{clock, threads};

/// The thread answers each write with `Command::Written`, and ends when the sender is dropped.
pub fn spawn(
    mut store: Store,
    handle: NodeHandle,
    mut history: EntryQueue,
) -> io::Result<(mpsc::Sender<Write>, threads::Running)> {
    let (folder, watching) = (std::path::absolute(store.path())?, handle.clone());
    // Operators delete saved states to end the warning. The disk thread cannot look, as it may be stuck in a sync.
    let saved = FolderWatcher::spawn("saved", store.path(), move || {
        watching.files().diverged.store(Arc::new(store::diverged_files(&folder)));
    })?;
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
                Ok(Some(copy)) if write.kind == WriteKind::ReplaceDiverged => {
                    let file = std::path::absolute(copy).unwrap_or_default().display().to_string();
                    warn!("the state that had diverged is saved; `quorumctl attr list --from {file}` reads it");
                    history.send(Duration::ZERO, HistoryEvent::StateSaved { file });
                    saved.wake();
                }
                Ok(Some(copy)) => {
                    info!("a forced record replaces this node's; the old state is kept in {}", copy.display())
                }
                Ok(None) | Err(_) => {}
            }
            match &result {
                Err(cause) if !sick => error!(
                    "cannot write to {}: {cause}; this node runs on, but stores no change until it can",
                    store.path().display()
                ),
                Ok(_) if sick => info!("{} can be written again", store.path().display()),
                _ => {}
            }
            sick = result.is_err();
        }
        store.trim();
    })?;
    Ok((sender, thread))
}
