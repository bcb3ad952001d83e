//! The daemon's threads. None dies alone, and none is awaited without a limit.

use std::convert::Infallible;
use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc;
use std::time::Duration;
use std::{io, process, thread};

/// The exit status after a panic; `EX_SOFTWARE` in sysexits.h.
const PANICKED: i32 = 70;
/// How long the exit waits for each thread; one may be stuck on a hung disk or a full pipe.
pub const PATIENCE: Duration = Duration::from_millis(200);

/// Dropping it lets the thread run on.
pub struct Running(mpsc::Receiver<Infallible>);

impl Running {
    pub fn wait_briefly(self) {
        let _ = self.0.recv_timeout(PATIENCE);
    }
}

pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<Running> {
    let (alive, ended) = mpsc::sync_channel(0);
    thread::Builder::new().name(name.to_owned()).spawn(move || {
        or_exit(work);
        drop(alive);
    })?;
    Ok(Running(ended))
}

/// Ends the process if `work` panics: a restart is safe, and a daemon that lacks a part is not.
pub fn or_exit<T>(work: impl FnOnce() -> T) -> T {
    panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| process::exit(PANICKED))
}
