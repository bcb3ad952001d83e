//! Readiness, the watchdog and socket activation. Outside systemd all of it does nothing.

use std::os::fd::FromRawFd;
use std::os::unix::net::UnixListener;
use std::sync::mpsc::{self, RecvTimeoutError, SyncSender};
use std::time::Duration;
use std::{env, io};

use sd_notify::NotifyState;

use crate::os::{clock, threads};

const QUEUE: usize = 64;
/// A stop waits for holders, whose stop timeouts no unit can know. So it keeps asking for this much more time.
const STOP_EXTENSION: Duration = Duration::from_secs(30);

/// The listening socket that a socket unit passed. Call it once only.
#[allow(unsafe_code)]
pub fn activated_socket() -> io::Result<Option<UnixListener>> {
    // SAFETY: systemd passed this descriptor for this process to own, and nothing else here takes it.
    Ok(sd_notify::listen_fds()?.next().map(|fd| unsafe { UnixListener::from_raw_fd(fd) }))
}

/// For a start that has nothing to do: systemd counts an exit before readiness as a failure, whatever its status.
pub fn finish_early(status: &str) {
    let _ = sd_notify::notify(&[NotifyState::Ready, NotifyState::Status(status)]);
}

/// Tells systemd the state, through a thread that may block.
pub struct Notifier(SyncSender<News>);

enum News {
    Status(String),
    Stopping,
}

impl Notifier {
    /// Reports readiness as soon as the protocol loop answers. The thread ends when this is dropped.
    pub fn spawn(loop_answers: impl Fn() -> bool + Send + 'static) -> io::Result<(Self, threads::Running)> {
        let (sender, news) = mpsc::sync_channel(QUEUE);
        let mut pause = sd_notify::watchdog_enabled().map_or(Duration::MAX, |limit| limit / 3);
        let thread = threads::spawn("systemd", move || {
            if env::var_os("NOTIFY_SOCKET").is_none() {
                return;
            }
            // Only an answer from the loop feeds the watchdog, so a stuck loop starves it.
            let vouch = |state| loop_answers().then(|| sd_notify::notify(&[state]));
            let _ = vouch(NotifyState::Ready);
            let (mut due, mut stopping) = (clock::now() + pause, false);
            loop {
                match news.recv_timeout(due - clock::now()) {
                    Ok(News::Status(text)) => _ = sd_notify::notify(&[NotifyState::Status(&text)]),
                    Ok(News::Stopping) => {
                        let _ = sd_notify::notify(&[NotifyState::Stopping]);
                        stopping = true;
                        pause = pause.min(STOP_EXTENSION / 3);
                        due = due.min(clock::now() + pause);
                    }
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return,
                }
                if clock::now() >= due {
                    let _ = vouch(NotifyState::Watchdog);
                    let _ = stopping.then(|| vouch(NotifyState::ExtendTimeoutUsec(STOP_EXTENSION.as_micros() as u32)));
                    due = clock::now() + pause;
                }
            }
        })?;
        Ok((Self(sender), thread))
    }

    /// The line that `systemctl status` shows.
    pub fn status(&self, text: String) {
        let _ = self.0.try_send(News::Status(text));
    }

    pub fn stopping(&self) {
        let _ = self.0.try_send(News::Stopping);
    }
}
