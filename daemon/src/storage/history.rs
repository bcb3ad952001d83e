//! The node's past: kept in memory for clients, and on disk for after a crash.
//!
//! The protocol thread only queues entries. Whoever next reads or writes moves them to the buffer, so a hung disk
//! hides nothing from `quorumctl history`.

mod queue;
mod recorder;

use std::path::Path;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;
use std::{fs, io};

use quorumd_ipc::{History, HistoryEntry};
use quorumd_state::history::{FILE, HistoryBuffer, Writer, signpost};
use tracing::warn;

pub use queue::EntryQueue;
pub use recorder::Recorder;

use crate::handle::NodeHandle;
use crate::os::{clock, threads};

const QUEUE: usize = 256;

/// The reading end, for the server.
#[derive(Clone)]
pub struct Archive(Arc<Mutex<(HistoryBuffer, Receiver<HistoryEntry>)>>);

impl Archive {
    /// An archive, and the queue that feeds it.
    pub fn new(buffer: HistoryBuffer) -> (Self, mpsc::SyncSender<HistoryEntry>) {
        let (sender, queue) = mpsc::sync_channel(QUEUE);
        (Self(Arc::new(Mutex::new((buffer, queue)))), sender)
    }

    fn up_to_date(&self) -> MutexGuard<'_, (HistoryBuffer, Receiver<HistoryEntry>)> {
        let mut guard = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let (buffer, queue) = &mut *guard;
        queue.try_iter().for_each(|entry| buffer.add(&entry));
        guard
    }

    pub fn last(&self, count: Option<usize>) -> History {
        self.up_to_date().0.last(count)
    }
}

/// Loads the history and starts the thread that writes it, which ends when the recorder is dropped.
pub fn start(state_dir: &Path, socket: &Path, handle: NodeHandle) -> io::Result<(Recorder, Archive, threads::Running)> {
    let path = state_dir.join(FILE);
    let (mut writer, buffer) = Writer::open(path.clone());
    let (waker, woken) = mpsc::sync_channel(1);
    let started = recorder::start_after(
        &buffer.last(None).entries,
        handle.status().0.node_id.get(),
        SystemTime::now(),
        clock::now(),
    );
    let (archive, queue) = Archive::new(buffer);
    let (shared, signpost) = (archive.clone(), signpost(socket));
    let thread = threads::spawn("history", move || {
        // Without it, a reader has to name the state folder while the daemon is down.
        if signpost.is_symlink() {
            let _ = fs::remove_file(&signpost);
        }
        let _ = std::path::absolute(&path).and_then(|target| std::os::unix::fs::symlink(target, signpost));
        let mut failing = false;
        for () in woken {
            let batch = writer.next_batch(&mut shared.up_to_date().0);
            let result = writer.write(batch);
            if let (Err(cause), false) = (&result, failing) {
                warn!("cannot write to {}: {cause}; the history is kept in memory meanwhile", path.display());
            }
            failing = result.is_err();
        }
    })?;
    Ok((Recorder::new(handle, EntryQueue::new(queue, waker), started), archive, thread))
}
