//! The rings through which a record has come, which tell a copy that merely lags from one that went another way.

use std::collections::VecDeque;

use minicbor::{Decode, Encode};

use crate::version::RecordVersion;

/// A copy that has missed more rings than this is taken to lag.
const RINGS_KEPT: usize = 512;

/// A record's version, and the revision that its attributes had then.
pub type Point = (RecordVersion, u64);

#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Lineage {
    /// Where each earlier ring left the record, oldest first.
    #[n(0)]
    ring_ends: VecDeque<Point>,
    /// A ring makes a log entry only when the one before has committed, so the copy itself proves this.
    #[n(1)]
    committed: Option<RecordVersion>,
}

impl Lineage {
    pub fn advance(&mut self, from: Point, to: RecordVersion) {
        if to.shares_ring_with(from.0) {
            self.committed = Some(from.0);
        } else {
            self.ring_ends.drain(..self.ring_ends.len().saturating_sub(RINGS_KEPT - 1));
            self.ring_ends.push_back(from);
        }
    }

    pub fn committed(&self) -> Option<RecordVersion> {
        self.committed
    }

    fn ends(&self, last: Point) -> impl DoubleEndedIterator<Item = Point> + '_ {
        self.ring_ends.iter().copied().chain([last])
    }

    /// Whether the record, which is now at `last`, once had that version.
    pub fn includes(&self, last: Point, version: RecordVersion) -> bool {
        let too_old = self.ring_ends.len() >= RINGS_KEPT && version < self.ring_ends[0].0;
        too_old || self.ends(last).any(|(end, _)| end.shares_ring_with(version) && end.index >= version.index)
    }

    /// The first ring that left the attributes as they are now.
    pub fn last_write(&self, last: Point) -> Point {
        let first = self.ring_ends.partition_point(|(_, revision)| *revision < last.1);
        self.ring_ends.get(first).copied().unwrap_or(last)
    }

    /// Whether the record, which is now at `last`, has all the writes of one whose last write was that.
    pub fn has_writes_up_to(&self, last: Point, (ring, revision): Point) -> bool {
        revision == 0 || self.ends(last).any(|(end, own)| end.shares_ring_with(ring) && own >= revision)
    }

    /// The last revision that two records have in common.
    pub fn shared_revision(&self, last: Point, other: &Self, its_last: Point) -> u64 {
        let shared = |(version, revision): Point| {
            other.ends(its_last).find(|(end, _)| end.shares_ring_with(version)).map(|(_, its)| its.min(revision))
        };
        self.ends(last).rev().find_map(shared).unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use totem::RingSeq;

    use super::*;

    fn version(ring: u64, index: u64) -> RecordVersion {
        RecordVersion { ring: RingSeq(ring), index, ..RecordVersion::default() }
    }

    /// One entry in each of these rings, each of them a write.
    fn after(rings: impl IntoIterator<Item = u64>) -> (Lineage, Point) {
        let (mut lineage, mut last) = (Lineage::default(), Point::default());
        for (ring, index) in rings.into_iter().zip(1..) {
            lineage.advance(last, version(ring, index));
            last = (version(ring, index), index);
        }
        (lineage, last)
    }

    #[test]
    fn a_record_includes_its_own_past_and_no_other() {
        let (lineage, last) = after([1, 1, 1, 4, 4]);
        for (ring, index, included) in [(1, 1, true), (1, 3, true), (1, 4, false), (2, 4, false), (4, 5, true)] {
            assert_eq!(lineage.includes(last, version(ring, index)), included, "{ring}.{index}");
        }
        assert!(!lineage.includes(last, RecordVersion { members: 7, ..version(4, 4) }));
        assert_eq!(lineage.committed(), Some(version(4, 4)));
    }

    #[test]
    fn histories_part_where_the_shorter_left_their_last_common_ring() {
        let ((one, its_last), (other, others_last)) = (after([1, 2, 2, 2, 3]), after([1, 2, 5, 5]));
        assert_eq!(one.shared_revision(its_last, &other, others_last), 2);
        assert_eq!(other.shared_revision(others_last, &one, its_last), 2);
    }

    #[test]
    fn only_so_many_rings_are_kept() {
        let (lineage, last) = after(1..2000);
        assert_eq!(lineage.ring_ends.len(), RINGS_KEPT);
        assert!(lineage.includes(last, version(3, 3)));
    }
}
