//! Replay protection.

const WORDS: usize = 128;

/// Remembers which of a sender's last 8,000 or so counters were seen. A sender counts its packets to all receivers
/// together, so the window is wide.
pub struct Window {
    /// Counters below this are refused unseen.
    floor: u64,
    highest: u64,
    seen: Box<[u64; WORDS]>,
}

impl Window {
    pub fn from(floor: u64) -> Self {
        Self { floor, highest: floor, seen: Box::new([0; WORDS]) }
    }

    pub fn highest(&self) -> u64 {
        self.highest
    }

    /// True the first time that a counter is offered, unless it is too old to tell.
    pub fn admit(&mut self, counter: u64) -> bool {
        let (word, top) = (counter / 64, self.highest / 64);
        if counter < self.floor || word + WORDS as u64 <= top {
            return false;
        }
        for passed in (top + 1..=word).rev().take(WORDS) {
            self.seen[passed as usize % WORDS] = 0;
        }
        self.highest = self.highest.max(counter);
        let (slot, bit) = (&mut self.seen[word as usize % WORDS], 1 << (counter % 64));
        let fresh = *slot & bit == 0;
        *slot |= bit;
        fresh
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn admits_each_recent_counter_once_and_none_twice() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut window, mut seen, mut top) = (Window::from(50), BTreeSet::new(), 50u64);
        for _ in 0..100_000 {
            let leap = if rng.u8(..) == 0 { 20_000 } else { 40 };
            let counter = if rng.bool() { top + rng.u64(..leap) } else { top.saturating_sub(rng.u64(..9000)) };
            let (first, admitted) = (seen.insert(counter), window.admit(counter));
            assert!(!admitted || (first && counter >= 50));
            assert!(admitted || !first || counter < 50 || counter + 8000 < top);
            top = top.max(counter);
        }
    }
}
