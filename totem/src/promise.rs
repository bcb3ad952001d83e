//! Promises between members: "for this long, I will commit to no ring that leaves you out".

use std::time::Duration;

use minicbor::{Decode, Encode};

use crate::{BootTime, Ring, RingSeq};

/// Clocks that each err by 1% drift apart by just over 2%.
fn less_drift(span: Duration) -> Duration {
    span - span / 48
}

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

#[derive(Clone, Copy, Debug)]
struct Pair {
    given_until: BootTime,
    held: Held,
    /// No promise counts that was asked for until then.
    void_until: Option<BootTime>,
    /// The first ring since which this node has committed to none without that member; `None` once it has.
    together_since: Option<RingSeq>,
    /// This node has accepted an invitation that leaves the member out. That can still be undone.
    withheld: bool,
    /// The member has stopped, and needs no promises.
    released: bool,
}

/// The promises to and from each member of the installed ring, by position.
#[derive(Debug, Default)]
pub struct Promises {
    pairs: Vec<Pair>,
    /// As in a pair, for members that are yet to join.
    void_until: Option<BootTime>,
    /// Counts changes of what is held, so that the lease is recomputed only then.
    pub revision: u64,
}

impl Promises {
    /// Promises outlive their ring, for members that move on together.
    pub fn install(&mut self, old: Option<&Ring>, new: &Ring) {
        let fresh = Pair {
            given_until: BootTime(0),
            held: Held::default(),
            void_until: self.void_until,
            together_since: None,
            withheld: false,
            released: false,
        };
        let carried = new.members.iter().map(|member| {
            let before = old.and_then(|old| old.position(member.id).filter(|&place| old.members[place] == *member));
            let pair = before.map_or(fresh, |place| self.pairs[place]);
            Pair { together_since: pair.together_since.or(Some(new.id.seq)), withheld: false, ..pair }
        });
        self.pairs = carried.collect();
        self.revision += 1;
    }

    /// Whether a member that is in ring `its_ring` may be promised. One that this node was ever apart from must be in
    /// a later ring than that, or the promise would revive its old one (G1).
    pub fn may_give(&self, position: usize, its_ring: RingSeq) -> bool {
        let pair = &self.pairs[position];
        !pair.withheld && !pair.released && pair.together_since.is_some_and(|since| since <= its_ring)
    }

    pub fn give(&mut self, position: usize, until: BootTime) {
        let pair = &mut self.pairs[position];
        pair.given_until = pair.given_until.max(until);
    }

    pub fn given_until(&self, position: usize) -> BootTime {
        let pair = &self.pairs[position];
        if pair.released { BootTime(0) } else { pair.given_until }
    }

    pub fn hold(&mut self, position: usize, asked: BootTime, terms: Terms) {
        let (pair, held) = (&mut self.pairs[position], Held::dated(asked, terms));
        if pair.together_since.is_some() && Some(asked) > pair.void_until && held.until > pair.held.until {
            pair.held = held;
            self.revision += 1;
        }
    }

    pub fn forget_held(&mut self) {
        self.pairs.iter_mut().for_each(|pair| pair.held = Held::default());
        self.revision += 1;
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

    pub fn release(&mut self, position: usize) {
        self.pairs[position].released = true;
    }

    pub fn is_released(&self, position: usize) -> bool {
        self.pairs[position].released
    }

    /// Renews no promise to these members, and resumes for all others.
    pub fn withhold(&mut self, positions: &[usize]) {
        self.pairs.iter_mut().for_each(|pair| pair.withheld = false);
        positions.iter().for_each(|&position| self.pairs[position].withheld = true);
    }

    /// This node has committed to a ring without that member.
    pub fn part(&mut self, position: usize) {
        let pair = &mut self.pairs[position];
        (pair.together_since, pair.held) = (None, Held::default());
        self.revision += 1;
    }
}
