//! A thread that looks at a folder whenever something in it may have changed. It may wait for a hung disk.

use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use tokio::sync::oneshot;

use super::threads;

/// Inotify misses changes behind a symbolic link or from another host, and a user may have run out of instances.
const POLL_MS: u16 = 3000;
const WAITERS: usize = 64;
const PATIENCE: Duration = Duration::from_millis(250);

pub struct FolderWatcher {
    waker: Arc<EventFd>,
    waiters: mpsc::SyncSender<oneshot::Sender<()>>,
}

impl FolderWatcher {
    /// The thread lasts as long as the process. `look` is also called once at the start.
    pub fn spawn(name: &str, folder: &Path, mut look: impl FnMut() + Send + 'static) -> io::Result<Self> {
        let waker = Arc::new(EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?);
        let (waiters, waiting) = mpsc::sync_channel::<oneshot::Sender<()>>(WAITERS);
        let (woken, folder) = (waker.clone(), folder.to_owned());
        threads::spawn(name, move || {
            let inotify = watch(&folder).ok();
            loop {
                let served = Vec::from_iter(waiting.try_iter().take(WAITERS));
                look();
                served.into_iter().for_each(|waiter| _ = waiter.send(()));
                let sources = inotify.iter().map(Inotify::as_fd).chain([woken.as_fd()]);
                let _ = poll(&mut Vec::from_iter(sources.map(|fd| PollFd::new(fd, PollFlags::POLLIN))), POLL_MS);
                let _ = (woken.read(), inotify.as_ref().map(Inotify::read_events));
            }
        })?;
        Ok(Self { waker, waiters })
    }

    pub fn wake(&self) {
        // It fails only when the counter is full, and then the descriptor is readable anyway.
        let _ = self.waker.write(1);
    }

    /// Returns after a look that began later than this call, or soon regardless.
    pub async fn catch_up(&self) {
        let (waiter, served) = oneshot::channel();
        let _ = self.waiters.try_send(waiter);
        self.wake();
        let _ = tokio::time::timeout(PATIENCE, served).await;
    }
}

fn watch(folder: &Path) -> nix::Result<Inotify> {
    let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?;
    inotify.add_watch(folder, AddWatchFlags::IN_CLOSE_WRITE | AddWatchFlags::IN_MOVE | AddWatchFlags::IN_DELETE)?;
    Ok(inotify)
}
