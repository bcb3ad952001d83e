//! The checkers. They see only what clients and operators could see, and the true state of the faults.

mod answers;
mod attributes;
mod divergence;
mod edits;
mod figures;
mod leader;
mod ledger;
mod linearizable;
mod mesh;
mod no_gap;
mod past;
mod progress;
mod rules;
mod split_brain;
mod unknowable;
mod voters;

use std::fmt;

use quorum::{Event, Request, RequestId};
use totem::NodeId;

pub use self::ledger::Ledger;
pub use self::past::Past;
pub use self::progress::settling_time;
pub use self::rules::Rules;
pub use self::unknowable::{Blindness, listening_time};
use crate::Time;
use crate::world::{Action, Cluster, Page};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    /// Failures of one kind are counted together.
    pub kind: String,
    pub text: String,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.kind, self.text)
    }
}

pub type Verdict<T = ()> = Result<T, Box<Failure>>;

pub fn fail<T>(kind: &str, text: String) -> Verdict<T> {
    Err(Box::new(Failure { kind: kind.into(), text }))
}

/// Each checker watches for the few happenings that concern it.
trait Checker {
    /// After a fault or repair has changed the world, and before any node has reacted.
    fn acted(&mut self, _: &Cluster, _: &Past, _: &Action) {}

    fn ended(&mut self, _: &Cluster, _: &Past, _: NodeId) {}

    fn asked(&mut self, _: &Cluster, _: &Past, _: NodeId, _: RequestId, _: &Request) -> Verdict {
        Ok(())
    }

    fn told(&mut self, _: &Cluster, _: &Past, _: NodeId, _: &Event) -> Verdict {
        Ok(())
    }

    /// About twice a timeout.
    fn inspect(&mut self, _: &Cluster, _: &Past) -> Verdict {
        Ok(())
    }

    /// A page differs from the one before in more than the end of a running lease.
    fn changed(&mut self, _: &Cluster, _: &Past, _: &Page, _previous: Option<&Page>) -> Verdict {
        Ok(())
    }

    /// At the end of the run.
    fn conclude(&mut self) -> Verdict {
        Ok(())
    }
}

const UNCONDITIONAL: usize = 2;

pub struct Checks {
    pub past: Past,
    /// The first `UNCONDITIONAL` hold even after something that no daemon can know.
    checkers: Vec<Box<dyn Checker>>,
    /// The steps taken since the last inspection.
    steps: u64,
}

impl Checks {
    pub fn new(cluster: &Cluster) -> Self {
        let checkers: Vec<Box<dyn Checker>> = vec![
            Box::new(answers::Answers::default()),
            Box::new(divergence::LossIsTold::default()),
            Box::new(split_brain::NoSplitBrain::default()),
            Box::new(no_gap::NoGap::default()),
            Box::new(progress::Progress::default()),
            Box::new(leader::OneLeader::default()),
            Box::new(figures::Figures::default()),
            Box::new(attributes::Attributes::default()),
            Box::new(voters::Voters::default()),
        ];
        Self { past: Past::new(cluster), checkers, steps: 0 }
    }

    /// For runs outside the assumptions. Only panics and busy loops still fail.
    pub fn waive_guarantees(&mut self) {
        self.checkers.clear();
    }

    pub fn are_waived(&self) -> bool {
        self.checkers.is_empty()
    }

    fn each(&mut self, mut hook: impl FnMut(&mut dyn Checker, &Past) -> Verdict) -> Verdict {
        self.checkers.iter_mut().try_for_each(|checker| hook(checker.as_mut(), &self.past))
    }

    pub(crate) fn acted(&mut self, cluster: &Cluster, action: &Action) {
        self.past.acted(cluster, action);
        self.checkers.iter_mut().for_each(|checker| checker.acted(cluster, &self.past, action));
    }

    pub(crate) fn ended(&mut self, cluster: &Cluster, id: NodeId) {
        self.past.ended(cluster, id);
        self.checkers.iter_mut().for_each(|checker| checker.ended(cluster, &self.past, id));
    }

    pub(crate) fn asked(&mut self, cluster: &Cluster, id: NodeId, number: RequestId, request: &Request) -> Verdict {
        self.past.asked(cluster, id, number, request);
        self.each(|checker, past| checker.asked(cluster, past, id, number, request))
    }

    pub(crate) fn told(&mut self, cluster: &Cluster, id: NodeId, event: &Event) -> Verdict {
        if !self.are_waived() {
            self.past.told(cluster, id, event);
        }
        self.each(|checker, past| checker.told(cluster, past, id, event))
    }

    /// A mere renewal concerns no checker: the claim that it prolongs is judged whenever a rival one is made.
    pub(crate) fn published(&mut self, cluster: &Cluster, id: NodeId, previous: Option<&Page>) -> Verdict {
        match &cluster.hosts[id].page {
            Some(page) if !previous.is_some_and(|previous| page.renews(previous, cluster.now)) => {
                self.past.changed = cluster.now;
                let is_new_ring = previous.is_none_or(|previous| previous.status.ring.id != page.status.ring.id);
                if is_new_ring && self.checkers.len() > UNCONDITIONAL && self.past.is_deceived_by(cluster, page)? {
                    self.conclude()?;
                    self.checkers.truncate(UNCONDITIONAL);
                }
                self.past.published(cluster, &page.status);
                self.each(|checker, past| checker.changed(cluster, past, page, previous))
            }
            _ => Ok(()),
        }
    }

    /// Catches a deadline that never advances, and nodes that answer each other without end.
    pub(crate) fn stepped(&mut self, cluster: &Cluster, id: NodeId) -> Verdict {
        self.steps += 1;
        let hosts = cluster.network.layout.hosts as u64;
        if self.steps > 100_000 + 100 * hosts * hosts {
            return fail("busy loop", format!("{} steps in half a timeout, the last by node {id}", self.steps));
        }
        Ok(())
    }

    pub(crate) fn next_inspection(&self, cluster: &Cluster) -> Time {
        cluster.now + cluster.timeout / 2
    }

    pub(crate) fn inspect(&mut self, cluster: &Cluster) -> Verdict {
        self.steps = 0;
        if !self.are_waived() {
            self.past.inspect(cluster);
        }
        self.each(|checker, past| checker.inspect(cluster, past))
    }

    pub fn conclude(&mut self) -> Verdict {
        self.each(|checker, _| checker.conclude())
    }
}
