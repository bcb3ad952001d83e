//! Following the state and the attributes as they change.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use tokio::io::Interest;

use crate::wait::{self, Readiness};
use crate::wire::Wire;
use crate::{AttrChange, Change, Error, Page, Request, Result, Status, clock};

/// Every change of the state, in order. It reports a loss of quorum by itself when the daemon's lease ends with no
/// word from it. When the daemon goes away it reports a loss too, then the error, and then it ends.
///
/// For an event loop of your own, poll its descriptor, and call `try_next` until that gives `None`.
#[derive(Debug)]
pub struct Watch {
    wire: Wire,
    page: Page,
    /// Rings when the lease ends.
    alarm: TimerFd,
    wire_or_alarm: Epoll,
    first: Option<Change>,
    /// As the caller last heard it.
    told: Status,
    failure: Option<Error>,
    ended: bool,
}

impl Watch {
    pub(crate) fn new(wire: Wire, page: Page, first: Change) -> Result<Self> {
        let alarm = TimerFd::new(ClockId::CLOCK_BOOTTIME, TimerFlags::TFD_NONBLOCK | TimerFlags::TFD_CLOEXEC)?;
        let wire_or_alarm = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        for fd in [wire.as_fd(), alarm.as_fd()] {
            wire_or_alarm.add(fd, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        }
        let told = Status::default();
        let watch = Self { wire, page, alarm, wire_or_alarm, first: Some(first), told, failure: None, ended: false };
        // The first change is waiting, so the descriptor must be readable.
        watch.set_alarm(1)?;
        Ok(watch)
    }

    pub fn page(&self) -> &Page {
        &self.page
    }

    /// The next change, if there is one now.
    pub fn try_next(&mut self) -> Result<Option<Change>> {
        if self.failure.is_none() {
            match self.next_from_daemon() {
                Ok(Some(change)) => return Ok(Some(self.tell(change))),
                Ok(None) if !self.told.quorate => return Ok(self.alarm.unset().map(|()| None)?),
                Ok(None) => match self.page.read().lease {
                    Some(lease) => return self.set_alarm(lease.until_ns).map(|()| None),
                    // The daemon may be renewed before it notices the lapse, and then it sends no change.
                    None => self.wire.tell(&Request::Status)?,
                },
                Err(error) if self.told.quorate => self.failure = Some(error),
                Err(error) => return Err(error),
            }
            let mut status = self.told.clone();
            status.lose_quorum(clock::now_ns());
            return Ok(Some(self.tell(Change { status, joined: Vec::new(), left: Vec::new(), lapsed: true })));
        }
        self.failure.take().map_or(Ok(None), Err)
    }

    fn tell(&mut self, change: Change) -> Change {
        self.told.clone_from(&change.status);
        change
    }

    fn next_from_daemon(&mut self) -> Result<Option<Change>> {
        loop {
            let line = match self.first.take() {
                None => self.wire.try_line()?,
                first => first,
            };
            let Some(mut change): Option<Change> = line else { return Ok(None) };
            // The line may have waited a long time to be read. The page is never behind.
            if change.status.quorate && !self.page.is_quorate() {
                change.status.lose_quorum(clock::now_ns());
                change.lapsed = true;
                self.wire.tell(&Request::Status)?;
            } else if change.status.is_leader() && !self.page.is_leader() {
                change.status.leader = None;
                self.wire.tell(&Request::Status)?;
            }
            let untimed = |status: &Status| Status { lease_ms: None, clock_ns: 0, ..status.clone() };
            if untimed(&change.status) != untimed(&self.told) {
                return Ok(Some(change));
            }
        }
    }

    /// Setting it also silences it.
    fn set_alarm(&self, at_ns: u64) -> Result<()> {
        let at = Expiration::OneShot(Duration::from_nanos(at_ns).into());
        Ok(self.alarm.set(at, TimerSetTimeFlags::TFD_TIMER_ABSTIME)?)
    }
}

impl AsFd for Watch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wire_or_alarm.0.as_fd()
    }
}

/// Every committed change of the attributes under a prefix, in order.
#[derive(Debug)]
pub struct AttrWatch {
    wire: Wire,
    ended: bool,
}

impl AttrWatch {
    pub(crate) fn new(wire: Wire) -> Result<Self> {
        Ok(Self { wire, ended: false })
    }

    /// The next change, if there is one now. Call it until it gives `None` before each poll of the descriptor.
    pub fn try_next(&mut self) -> Result<Option<AttrChange>> {
        self.wire.try_line()
    }
}

impl AsFd for AttrWatch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wire.as_fd()
    }
}

/// Builds the blocking and the async way to wait on a watch's `try_next`.
macro_rules! waiting {
    ($watch:ident, $async_watch:ident, $item:ident, $($part:ident: $type:ty),*) => {
        impl $watch {
            /// The next change, or `None` if none came by the deadline.
            pub fn next_before(&mut self, deadline: Option<Instant>) -> Result<Option<$item>> {
                loop {
                    let change = self.try_next()?;
                    if change.is_some() || !wait::block(self.as_fd(), false, deadline)? {
                        return Ok(change);
                    }
                }
            }
        }

        /// Blocks for each change, and ends after the first error.
        impl Iterator for $watch {
            type Item = Result<$item>;

            fn next(&mut self) -> Option<Self::Item> {
                if self.ended {
                    return None;
                }
                let next = self.next_before(None);
                self.ended = next.is_err();
                next.transpose()
            }
        }

        #[doc = concat!("[`", stringify!($watch), "`] for tokio.")]
        #[derive(Debug)]
        pub struct $async_watch {
            watch: $watch,
            readiness: Readiness,
        }

        impl $async_watch {
            pub(crate) fn new($($part: $type),*) -> Result<Self> {
                let watch = $watch::new($($part),*)?;
                Ok(Self { readiness: Readiness::new(&watch, Interest::READABLE)?, watch })
            }

            /// The next change. Dropping the future loses none.
            pub async fn next(&mut self) -> Result<$item> {
                loop {
                    if let Some(change) = self.watch.try_next()? {
                        return Ok(change);
                    }
                    self.readiness.wait(false, None).await?;
                }
            }
        }
    };
}

waiting!(Watch, AsyncWatch, Change, wire: Wire, page: Page, first: Change);
waiting!(AttrWatch, AsyncAttrWatch, AttrChange, wire: Wire);
