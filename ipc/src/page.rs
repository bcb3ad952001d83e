//! The page that the daemon writes and clients map read-only: the ring, the leader and the end of the lease.
//!
//! It is sealed memory, handed over on the socket: no client can write or shrink it, and no disk can stall it. A
//! sequence number that is odd during a write guards it, and the kernel voids it when the daemon dies.

mod life;
mod map;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::fence;
use std::time::Duration;

use crate::{Claim, Error, Result, RingId, clock};
use life::Life;
use map::Map;

const THIS_FORMAT: u64 = u64::from_le_bytes(*b"quorumd1");
type Fields = [u64; map::FIELDS];
/// Flags above the node's id, in its field.
const GIVING_UP_QUORUM: u64 = 1 << 32;
const GIVING_UP_LEADERSHIP: u64 = 1 << 33;

/// How long a reader waits for a write to end. A write takes nanoseconds, unless the daemon loses its CPU in one.
const PATIENCE_NS: u64 = 20_000_000;

/// What the daemon last published.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Snapshot {
    pub node_id: u32,
    pub ring_id: RingId,
    /// `None` without quorum.
    pub lease: Option<Lease>,
}

/// Quorum, true only while the boot clock is below `until_ns`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease {
    pub until_ns: u64,
    /// How long after that the other nodes still wait before they go on without this one.
    pub grace: Duration,
    pub leader: Option<u32>,
    pub term: u64,
    /// Set during a planned stop or hand-over: holders of it are to stop now.
    pub giving_up: Option<Claim>,
}

impl Snapshot {
    fn to_fields(self) -> Fields {
        let (until, grace, leader, term) = self.lease.map_or((0, 0, 0, 0), |lease| {
            (lease.until_ns, lease.grace.as_nanos() as u64, lease.leader.unwrap_or(0).into(), lease.term)
        });
        let flags = match self.lease.and_then(|lease| lease.giving_up) {
            None => 0,
            Some(Claim::Quorum) => GIVING_UP_QUORUM,
            Some(Claim::Leadership) => GIVING_UP_LEADERSHIP,
        };
        let node_id = u64::from(self.node_id) | flags;
        [until, grace, leader, term, node_id, self.ring_id.seq, self.ring_id.representative.into()]
    }

    #[inline]
    fn from_fields([until_ns, grace, leader, term, node_id, seq, representative]: Fields, now_ns: u64) -> Self {
        let leader = (leader != 0).then_some(leader as u32);
        let flagged = |flag: u64, claim: Claim| (node_id & flag != 0).then_some(claim);
        let giving_up = flagged(GIVING_UP_QUORUM, Claim::Quorum).or(flagged(GIVING_UP_LEADERSHIP, Claim::Leadership));
        let grace = Duration::from_nanos(grace);
        Self {
            node_id: node_id as u32,
            ring_id: RingId { seq, representative: representative as u32 },
            lease: (now_ns < until_ns).then_some(Lease { until_ns, grace, leader, term, giving_up }),
        }
    }
}

/// A client's view of the page, from [`crate::Client::page`]. Its checks make no system call. They go false at once
/// when the daemon dies, and at the end of the lease when it freezes.
#[derive(Clone, Debug)]
pub struct Page(Arc<Map>);

impl Page {
    /// Maps the descriptor that came with the answer to [`crate::Request::Page`].
    pub fn from_fd(fd: OwnedFd) -> Result<Self> {
        let map = Map::read_only(fd).map_err(Error::Page)?;
        if map.format.load(Relaxed) != THIS_FORMAT {
            return Err(Error::Page(io::Error::other("it is from another version of quorumd")));
        }
        Ok(Self(map.into()))
    }

    /// Whether its daemon has ended. It then never shows quorum again: connect anew, for the next daemon's page.
    #[inline]
    pub fn is_orphaned(&self) -> bool {
        !life::goes_on(&self.0.life)
    }

    #[inline]
    pub fn is_quorate(&self) -> bool {
        self.read().lease.is_some()
    }

    /// Whether this node has quorum and leads.
    #[inline]
    pub fn is_leader(&self) -> bool {
        let snapshot = self.read();
        snapshot.lease.is_some_and(|lease| lease.leader == Some(snapshot.node_id))
    }

    /// Whether a holder of that claim may start, or go on. In a planned stop this goes false while the claim lasts.
    #[inline]
    pub fn may_hold(&self, claim: Claim) -> bool {
        let Snapshot { node_id, lease, .. } = self.read();
        lease.is_some_and(|lease| {
            (claim == Claim::Quorum || lease.leader == Some(node_id)) && !claim.ends_with(lease.giving_up)
        })
    }

    /// The state now: a lease that has ended is `None`, as is that of a page which stays half-written.
    #[inline]
    pub fn read(&self) -> Snapshot {
        self.try_read().unwrap_or_else(|| self.read_after_write())
    }

    #[inline]
    fn try_read(&self) -> Option<Snapshot> {
        if self.is_orphaned() {
            return Some(Snapshot::default());
        }
        let before = self.0.sequence.load(Relaxed);
        fence(Acquire);
        let fields = self.0.fields.each_ref().map(|field| field.load(Relaxed));
        // Read inside the guarded span: a reader that is paused here must not judge an old lease by a new time.
        let now_ns = clock::now_ns();
        fence(Acquire);
        let whole = before.is_multiple_of(2) && self.0.sequence.load(Relaxed) == before;
        whole.then(|| Snapshot::from_fields(fields, now_ns))
    }

    /// Meeting a renewal is no loss of quorum, so wait for the write to end.
    #[cold]
    fn read_after_write(&self) -> Snapshot {
        let give_up = clock::now_ns().saturating_add(PATIENCE_NS);
        loop {
            let late = clock::now_ns() >= give_up;
            match self.try_read() {
                Some(snapshot) => return snapshot,
                None if late => return Snapshot::default(),
                None => std::thread::yield_now(),
            }
        }
    }
}

/// The daemon's end of the page. Dropping it voids the page.
#[derive(Debug)]
pub struct PageWriter {
    life: Life,
}

impl PageWriter {
    /// A page without quorum, and the descriptor to hand to clients.
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        let (map, fd) = Map::create()?;
        map.format.store(THIS_FORMAT, Relaxed);
        Ok((Self { life: Life::begin(map)? }, fd))
    }

    /// A few stores and no system call.
    pub fn publish(&mut self, snapshot: Snapshot) {
        let map = self.life.map();
        let before = map.sequence.load(Relaxed);
        map.sequence.store(before + 1, Relaxed);
        fence(Release);
        for (word, field) in map.fields.iter().zip(snapshot.to_fields()) {
            word.store(field, Relaxed);
        }
        map.sequence.store(before + 2, Release);
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::io::Write;
    use std::os::fd::AsRawFd;

    use super::*;

    fn quorate(term: u64, until_ns: u64) -> Snapshot {
        let lease = Lease { until_ns, grace: Duration::from_secs(term), leader: Some(1), term, giving_up: None };
        Snapshot { node_id: 1, ring_id: RingId { seq: term, representative: 2 }, lease: Some(lease) }
    }

    fn pair() -> (PageWriter, Page) {
        let (mut writer, fd) = PageWriter::create().unwrap();
        let page = Page::from_fd(fd).unwrap();
        assert!(!page.is_quorate());
        writer.publish(quorate(7, u64::MAX));
        assert_eq!(page.read(), quorate(7, u64::MAX));
        (writer, page)
    }

    #[test]
    fn quorum_ends_with_the_lease() {
        let (mut writer, page) = pair();
        assert!(page.is_leader());
        writer.publish(quorate(7, clock::now_ns()));
        assert!(!page.is_quorate() && !page.is_leader() && !page.is_orphaned());
    }

    #[test]
    fn a_planned_stop_ends_holding_before_it_ends_the_lease() {
        let (mut writer, page) = pair();
        for (giving_up, may_hold) in
            [(None, [true, true]), (Some(Claim::Leadership), [true, false]), (Some(Claim::Quorum), [false, false])]
        {
            let mut snapshot = quorate(7, u64::MAX);
            snapshot.lease.as_mut().unwrap().giving_up = giving_up;
            writer.publish(snapshot);
            assert_eq!((page.read(), page.is_leader()), (snapshot, true));
            assert_eq!([Claim::Quorum, Claim::Leadership].map(|claim| page.may_hold(claim)), may_hold);
        }
    }

    #[test]
    fn quorum_ends_with_the_writer() {
        let (writer, page) = pair();
        drop(writer);
        assert!(!page.is_quorate() && page.is_orphaned());
    }

    #[test]
    fn a_half_written_page_is_inquorate() {
        let (writer, page) = pair();
        writer.life.map().sequence.fetch_add(1, Relaxed);
        assert!(!page.is_quorate());
    }

    #[test]
    fn a_reader_never_mixes_two_writes() {
        let (mut writer, page) = pair();
        std::thread::scope(|scope| {
            let writing = scope.spawn(|| (1..200_000).for_each(|term| writer.publish(quorate(term, u64::MAX))));
            while !writing.is_finished() {
                let seen = page.read();
                assert!(seen == quorate(seen.ring_id.seq, u64::MAX) || seen == Snapshot::default());
            }
        });
    }

    #[test]
    fn a_client_can_neither_write_nor_shrink_it() {
        let (_writer, fd) = PageWriter::create().unwrap();
        let reopened = File::options().read(true).write(true).open(format!("/proc/self/fd/{}", fd.as_raw_fd()));
        for mut file in [File::from(fd), reopened.unwrap()] {
            assert!(file.write_all(b"forged").is_err());
            assert!(file.set_len(0).is_err());
        }
    }
}
