//! What this host must have on disk before it acts: ring sequences, and the length of its promises.

use totem::{BootTime, RingSeq, Terms, Totem};

use super::view::RingView;
use crate::Options;
use crate::electorate::Electorate;
use crate::saver::Saver;

/// Ring sequences are reserved this far ahead, and again when fewer than half are left.
const SEQUENCE_BLOCK: u64 = 128;

/// The horizon is the longest promise that may be running. It is on disk, so that a restart can wait it out.
pub struct Horizon {
    started_at: BootTime,
    /// Until then, a promise as long as the stored horizon may be running.
    needed_until: BootTime,
}

impl Horizon {
    pub fn new(now: BootTime, stored: Terms) -> Self {
        Self { started_at: now, needed_until: now + stored.binds_for() }
    }

    /// Raises the horizon to these terms at once, and lowers it to them when the longer promises have run out.
    fn follow(&mut self, now: BootTime, terms: Terms, saver: &mut Saver) {
        let horizon = saver.local.horizon.unwrap_or(terms).longest(terms);
        if horizon == terms {
            self.needed_until = self.needed_until.max(now + terms.binds_for());
        }
        saver.local.horizon = Some(if now > self.needed_until + horizon.binds_for() { terms } else { horizon });
    }

    /// Keeps the disk ahead of what totem needs from it, and totem within what the disk allows.
    pub fn tend(
        &mut self,
        now: BootTime,
        file: &Options,
        electorate: &Electorate,
        saver: &mut Saver,
        totem: &mut Totem<Electorate>,
    ) {
        let terms = electorate.rules().voter_set.terms();
        reserve_sequences(totem.wanted_seq(), saver);
        self.follow(now, terms, saver);
        saver.tend(now, electorate.replica.record());

        let safe = saver.safe_horizon().unwrap_or(Terms::new(file.token_timeout, file.stop_grace));
        totem.set_offer(terms.shortest(safe));
        totem.set_disk(saver.on_disk().local.reserved, saver.is_sick(now, totem.timeout()));
    }

    /// On entering a ring that passes, ends the wait after a start. Nobody outside such a ring has a lease, so what a
    /// former run promised can matter only to its members, and this run promises them as much.
    pub fn end_restart_wait(
        &self,
        view: &RingView,
        saver: &Saver,
        electorate: &mut Electorate,
        totem: &mut Totem<Electorate>,
    ) {
        if std::mem::take(&mut electorate.restart_wait_until) > view.entered_at() || !electorate.unblocked {
            // A wiped node's file may name a shorter timeout than the record that its former run promised by.
            let record = view.rules().voter_set.terms();
            let longest = saver.local.horizon.map_or(record, |horizon| horizon.longest(record));
            totem.promise_members(self.started_at + longest.binds_for());
        }
        electorate.unblocked = true;
    }
}

fn reserve_sequences(wanted: RingSeq, saver: &mut Saver) {
    if saver.local.reserved < wanted.after(SEQUENCE_BLOCK / 2) {
        saver.local.reserved = wanted.after(SEQUENCE_BLOCK);
    }
}
