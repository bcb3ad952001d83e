//! SIGTERM, SIGINT and SIGHUP, as input to the loop.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::SignalOnly;

pub struct Signals {
    delivery: SignalDelivery<UnixStream, SignalOnly>,
    starting: Arc<AtomicBool>,
}

#[derive(Default)]
pub struct Pending {
    pub stop: bool,
    pub reload: bool,
}

impl Signals {
    /// Until `started`, a stop ends the process at once with status 0, even while it waits for a name server.
    pub fn catch() -> io::Result<Self> {
        let starting = Arc::new(AtomicBool::new(true));
        for signal in [SIGTERM, SIGINT] {
            signal_hook::flag::register_conditional_shutdown(signal, 0, starting.clone())?;
        }
        let (read, write) = UnixStream::pair()?;
        // A limit on file sizes is one more kind of full disk, and must fail the write and not end the process.
        let delivery = SignalDelivery::with_pipe(read, write, SignalOnly, [SIGTERM, SIGINT, SIGHUP, SIGXFSZ])?;
        Ok(Self { delivery, starting })
    }

    pub fn started(&self) {
        self.starting.store(false, Ordering::SeqCst);
    }

    pub fn take(&mut self) -> Pending {
        let mut pending = Pending::default();
        for signal in self.delivery.pending() {
            pending.stop |= signal == SIGTERM || signal == SIGINT;
            pending.reload |= signal == SIGHUP;
        }
        pending
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.delivery.get_read().as_fd()
    }
}
