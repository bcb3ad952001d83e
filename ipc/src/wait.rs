//! The two ways to wait for a descriptor: by blocking, and under tokio.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::Result;

/// Waits until `fd` may be readable, or writable if asked. False once the deadline has passed.
pub fn block(fd: BorrowedFd<'_>, or_writable: bool, deadline: Option<Instant>) -> Result<bool> {
    let flags = if or_writable { PollFlags::POLLIN | PollFlags::POLLOUT } else { PollFlags::POLLIN };
    let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()).into());
    match ppoll(&mut [PollFd::new(fd, flags)], timeout, None) {
        Ok(ready) => Ok(ready > 0),
        Err(Errno::EINTR) => Ok(true),
        Err(error) => Err(error.into()),
    }
}

/// A descriptor's registration with tokio.
#[derive(Debug)]
pub struct Readiness(AsyncFd<OwnedFd>);

impl Readiness {
    #[allow(unsafe_code)]
    pub fn new(source: &impl AsFd, interest: Interest) -> Result<Self> {
        let fd = source.as_fd().try_clone_to_owned()?;
        // SAFETY: the registration owns this descriptor, and nothing replaces or closes it before the drop.
        let registered = unsafe { AsyncFd::register_with_interest(fd, interest) };
        Ok(Self(registered.map_err(|error| error.into_parts().1)?))
    }

    /// As `block`. The caller must then go on until the descriptor would block, before it waits again.
    pub async fn wait(&self, or_writable: bool, deadline: Option<Instant>) -> Result<bool> {
        let ready =
            self.0.ready(if or_writable { Interest::READABLE | Interest::WRITABLE } else { Interest::READABLE });
        let guard = match deadline {
            Some(deadline) => tokio::time::timeout_at(deadline.into(), ready).await.ok(),
            None => Some(ready.await),
        };
        Ok(guard.transpose()?.map(|mut guard| guard.clear_ready()).is_some())
    }
}
