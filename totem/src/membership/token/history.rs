//! The tokens received from one sender, and the promises that they prove.

use std::time::Duration;

use crate::BootTime;
use crate::bitmap::Bitmap;
use crate::membership::view::View;
use crate::membership::wire::{Score, Token};
use crate::promise::Promises;
use crate::timing::Timing;

pub struct History {
    round: u64,
    /// When this node first returned the token of `round`.
    first_returned: Option<BootTime>,
    /// If that token listed this node: when it first sent the return that got it listed.
    listed_for: Option<BootTime>,
    /// The last token that showed the sender hearing this node.
    heard_at: Option<BootTime>,
    score: Score,
    heard: Bitmap,
}

impl History {
    pub fn new(score: Score) -> Self {
        let heard = Bitmap::default();
        Self { round: 0, first_returned: None, listed_for: None, heard_at: None, score, heard }
    }

    /// False for a repeat. `heard` is whether the sender hears this node.
    pub fn record(&mut self, now: BootTime, view: &View, promises: &mut Promises, token: &Token, heard: bool) -> bool {
        let fresh = token.round > self.round;
        if fresh {
            let in_turn = token.round - 1 == self.round;
            // All that this token lists returned the previous one, and so promised all that it listed.
            if let Some(asked) = self.listed_for.filter(|_| in_turn && view.passes) {
                let listed = (0..view.size()).filter(|&position| token.listed.contains(position));
                promises.hold_all(listed, asked, token.terms);
            }
            self.listed_for = self.first_returned.take().filter(|_| in_turn && token.listed.contains(view.position));
            (self.round, self.score) = (token.round, token.score);
            self.heard.clone_from(&token.heard);
            self.heard_at = if heard { Some(now) } else { self.heard_at };
        }
        // Keep the first time: dating from a resend would let our view of a promise outlast the giver's (G1).
        self.first_returned.get_or_insert(now);
        fresh
    }

    pub fn excuse(&mut self, now: BootTime, span: Duration) {
        self.heard_at = self.heard_at.map(|at| (at + span).min(now));
    }

    pub fn is_current(&self, now: BootTime, t: Timing) -> bool {
        self.heard_at.is_some_and(|at| now < at + t.two_rounds())
    }

    pub fn round(&self) -> u64 {
        self.round
    }

    pub fn score(&self) -> Score {
        self.score
    }

    pub fn heard(&self) -> &Bitmap {
        &self.heard
    }
}
