//! Promises between members: "for this long, I will commit to no ring that leaves you out".

use std::time::Duration;

use minicbor::{Decode, Encode};

use crate::bitmap::Bitmap;
use crate::timing::less_drift;
use crate::{BootTime, NodeId, Ring, RingSeq};

/// The length of a promise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Terms {
    #[n(0)]
    timeout_us: u32,
    #[n(1)]
    grace_us: u32,
}

impl Terms {
    /// Each is cut to 71 minutes.
    pub fn new(timeout: Duration, grace: Duration) -> Self {
        let micros = |span: Duration| u32::try_from(span.as_micros()).unwrap_or(u32::MAX);
        Self { timeout_us: micros(timeout), grace_us: micros(grace) }
    }

    /// How long the holder counts the promise.
    pub fn timeout(self) -> Duration {
        Duration::from_micros(self.timeout_us.into())
    }

    /// How much longer the giver keeps it: the holder's time to stop what it runs.
    pub fn grace(self) -> Duration {
        Duration::from_micros(self.grace_us.into())
    }

    /// How long the giver is bound, on its own clock.
    pub fn binds_for(self) -> Duration {
        self.timeout() + self.grace()
    }

    pub fn shortest(self, other: Self) -> Self {
        Self { timeout_us: self.timeout_us.min(other.timeout_us), grace_us: self.grace_us.min(other.grace_us) }
    }

    pub fn longest(self, other: Self) -> Self {
        Self { timeout_us: self.timeout_us.max(other.timeout_us), grace_us: self.grace_us.max(other.grace_us) }
    }
}

/// A promise made to this node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Held {
    pub until: BootTime,
    /// When the grace has run out too.
    pub stop_by: BootTime,
}

impl Held {
    /// `asked` is a time on this node's clock that was surely before the giver promised.
    fn dated(asked: BootTime, terms: Terms) -> Self {
        Self { until: asked + less_drift(terms.timeout()), stop_by: asked + less_drift(terms.binds_for()) }
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Pair {
    given_until: BootTime,
    held: Held,
    /// No promise counts that was asked for until then.
    void_until: Option<BootTime>,
    /// The first ring since which this node has committed to none without that member; `None` once it has.
    together_since: Option<RingSeq>,
    /// This node has accepted an invitation that leaves the member out. That can still be undone.
    withheld: bool,
}

/// The promises to and from each member of the installed ring, by position.
#[derive(Debug)]
pub struct Promises {
    /// The promise that this node gives. It counts none for longer, since a restart waits no longer for its holders.
    offer: Terms,
    pairs: Vec<Pair>,
    /// Members that have stopped, and need no promises.
    released: Bitmap,
    /// As in a pair, for members that are yet to join.
    void_until: Option<BootTime>,
    revision: u64,
}

impl Promises {
    pub fn new(ring: &Ring, offer: Terms) -> Self {
        let pairs = vec![Pair { together_since: Some(ring.id.seq), ..Pair::default() }; ring.members.len()];
        Self { offer, pairs, released: Bitmap::default(), void_until: None, revision: 1 }
    }

    /// Promises outlive their ring, for members that move on together. But a ring that fails renews none, so those held
    /// could give the next ring a lease that ends at once.
    pub fn install(&mut self, old: &Ring, new: &Ring, passes: bool, has_stopped: impl Fn(NodeId) -> bool) {
        let (pairs, released) = (std::mem::take(&mut self.pairs), std::mem::take(&mut self.released));
        for (position, member) in new.members.iter().enumerate() {
            let before = old.position(member.id).filter(|&at| old.members[at] == *member);
            let pair = before.map_or(Pair { void_until: self.void_until, ..Pair::default() }, |at| pairs[at]);
            let (held, together_since) = (if passes { pair.held } else { Held::default() }, pair.together_since);
            self.pairs.push(Pair {
                held,
                together_since: together_since.or(Some(new.id.seq)),
                withheld: false,
                ..pair
            });
            if has_stopped(member.id) || before.is_some_and(|at| released.contains(at)) {
                self.release(position);
            }
        }
        self.revision += 1;
    }

    pub fn offer(&self) -> Terms {
        self.offer
    }

    pub fn set_offer(&mut self, offer: Terms) {
        self.offer = offer;
    }

    /// Whether a member that is in ring `its_ring` may be promised. One that this node was ever apart from must be in
    /// a later ring than that, or the promise would revive its old one (G1).
    pub fn may_give(&self, position: usize, its_ring: RingSeq) -> bool {
        let pair = &self.pairs[position];
        !pair.withheld && !self.is_released(position) && pair.together_since.is_some_and(|since| since <= its_ring)
    }

    pub fn give(&mut self, now: BootTime, position: usize) {
        let pair = &mut self.pairs[position];
        pair.given_until = pair.given_until.max(now + self.offer.binds_for());
    }

    pub fn give_all(&mut self, until: BootTime) {
        self.pairs.iter_mut().for_each(|pair| pair.given_until = pair.given_until.max(until));
    }

    pub fn given_until(&self, position: usize) -> BootTime {
        if self.is_released(position) { BootTime(0) } else { self.pairs[position].given_until }
    }

    pub fn hold(&mut self, position: usize, asked: BootTime, terms: Terms) {
        self.hold_all([position], asked, terms);
    }

    pub fn hold_all(&mut self, positions: impl IntoIterator<Item = usize>, asked: BootTime, terms: Terms) {
        let held = Held::dated(asked, terms.shortest(self.offer));
        for position in positions {
            let pair = &mut self.pairs[position];
            if pair.together_since.is_some() && Some(asked) > pair.void_until && held.until > pair.held.until {
                pair.held = held;
                self.revision += 1;
            }
        }
    }

    /// Forgets that member's promise, and any that is still on its way.
    pub fn void(&mut self, now: BootTime, position: usize) {
        let pair = &mut self.pairs[position];
        (pair.held, pair.void_until) = (Held::default(), Some(now));
        self.revision += 1;
    }

    pub fn void_all(&mut self, now: BootTime) {
        self.void_until = Some(now);
        (0..self.pairs.len()).for_each(|position| self.void(now, position));
    }

    #[inline]
    pub fn held(&self, position: usize) -> Held {
        self.pairs[position].held
    }

    /// Counts changes of what is held, so that the lease is recomputed only then.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    pub fn release(&mut self, position: usize) {
        self.released.insert(position);
    }

    pub fn released(&self) -> &Bitmap {
        &self.released
    }

    pub fn is_released(&self, position: usize) -> bool {
        self.released.contains(position)
    }

    /// Renews no promise to these members, and resumes for all others.
    pub fn withhold(&mut self, positions: &[usize]) {
        self.pairs.iter_mut().for_each(|pair| pair.withheld = false);
        positions.iter().for_each(|&position| self.pairs[position].withheld = true);
    }

    /// This node has committed to a ring without that member.
    pub fn part(&mut self, now: BootTime, position: usize) {
        assert!(now >= self.given_until(position), "no commit precedes a promise's end");
        let pair = &mut self.pairs[position];
        (pair.together_since, pair.held) = (None, Held::default());
        self.revision += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Incarnation, Member, RingId};

    fn at(millis: u64) -> BootTime {
        BootTime(0) + Duration::from_millis(millis)
    }

    fn terms(timeout: u64, grace: u64) -> Terms {
        Terms::new(Duration::from_millis(timeout), Duration::from_millis(grace))
    }

    /// This node, and that incarnation of one other.
    fn ring(seq: u64, incarnation: u64) -> Ring {
        let member = |id, run| Member { id: NodeId::new(id).unwrap(), incarnation: Incarnation(run), witness: false };
        let members = vec![member(1, 1), member(2, incarnation)];
        Ring { id: RingId { seq: RingSeq(seq), representative: members[0].id }, members, leader: None }
    }

    fn promises() -> Promises {
        Promises::new(&ring(10, 1), terms(960, 480))
    }

    #[test]
    fn a_promise_counts_for_the_shorter_terms_less_drift() {
        for (given, until, stop_by) in
            [(terms(960, 480), 940, 1410), (terms(480, 0), 470, 470), (terms(9600, 4800), 940, 1410)]
        {
            let mut promises = promises();
            promises.hold(1, at(0), given);
            assert_eq!(promises.held(1), Held { until: at(until), stop_by: at(stop_by) }, "{given:?}");
        }
    }

    #[test]
    fn a_giver_is_bound_for_its_longest_promise_until_it_is_released() {
        let mut promises = promises();
        promises.give(at(0), 1);
        promises.set_offer(terms(100, 0));
        promises.give(at(10), 1);
        assert_eq!(promises.given_until(1), at(1440));
        promises.release(1);
        assert_eq!(promises.given_until(1), BootTime(0));
    }

    #[test]
    fn a_member_is_promised_only_in_a_ring_since_which_they_were_never_apart() {
        for (parted, its_ring, may) in [(false, 10, true), (false, 9, false), (true, 10, false), (true, 12, true)] {
            let mut promises = promises();
            if parted {
                promises.part(at(0), 1);
                assert!(!promises.may_give(1, RingSeq(its_ring)));
            }
            promises.install(&ring(10, 1), &ring(12, 1), true, |_| false);
            assert_eq!(promises.may_give(1, RingSeq(its_ring)), may, "parted: {parted}, in ring {its_ring}");
        }
    }

    #[test]
    fn promises_move_on_only_with_the_same_incarnation() {
        for (incarnation, passes, held, given) in
            [(1, true, true, true), (1, false, false, true), (2, true, false, false)]
        {
            let mut promises = promises();
            promises.give(at(0), 1);
            promises.hold(1, at(0), terms(960, 0));
            promises.install(&ring(10, 1), &ring(11, incarnation), passes, |_| false);
            assert_eq!((promises.held(1).until > at(0), promises.given_until(1) > at(0)), (held, given));
        }
    }

    #[test]
    fn a_voided_promise_stays_void_if_it_was_on_its_way() {
        for (asked, counts) in [(99, false), (100, false), (101, true)] {
            let mut promises = promises();
            promises.hold(1, at(50), terms(960, 0));
            promises.void_all(at(100));
            promises.hold(1, at(asked), terms(960, 0));
            assert_eq!(promises.held(1).until > at(0), counts, "asked at {asked}");
        }
    }

    #[test]
    #[should_panic = "no commit precedes a promise's end"]
    fn parting_from_a_promised_member_is_a_bug() {
        let mut promises = promises();
        promises.give(at(0), 1);
        promises.part(at(1439), 1);
    }
}
