//! How far each member has got with the record, and sending it what it lacks.

use std::sync::Arc;
use std::time::Duration;

use totem::{BootTime, NodeId, Route};

use super::Inputs;
use crate::message::{Progress, RingMessage};
use crate::node::outbox::Outbox;
use crate::replica::CatchUp;
use crate::rules::Rules;
use crate::timing;
use crate::version::RecordVersion;

/// An update that its member has yet to apply. It is repeated as it is, so that a long one can reach its end while
/// the record moves on.
#[derive(Clone)]
struct PendingUpdate {
    message: Arc<RingMessage>,
    from: RecordVersion,
    to: RecordVersion,
    /// The member has made no progress since then.
    since: BootTime,
    resend_at: BootTime,
}

#[derive(Default)]
struct FollowerProgress {
    reported: Option<Progress>,
    pending: Option<PendingUpdate>,
}

/// Every member of the ring by position, the sequencer's own node included.
pub struct Followers {
    all: Vec<FollowerProgress>,
    /// Every member got these with the ring, and holds them until it has adopted the record.
    judged_by: Rules,
}

impl Followers {
    pub fn new(members: usize, judged_by: Rules) -> Self {
        Self { all: (0..members).map(|_| FollowerProgress::default()).collect(), judged_by }
    }

    pub fn progress(&self, position: usize) -> Option<&Progress> {
        self.all[position].reported.as_ref()
    }

    /// `None` until every member has reported.
    pub fn progress_of_all(&self) -> Option<Vec<&Progress>> {
        self.all.iter().map(|follower| follower.reported.as_ref()).collect()
    }

    /// Whether every member has reported, and passes the test.
    pub fn all(&self, test: impl Fn(usize, &Progress) -> bool) -> bool {
        (0..self.all.len()).all(|position| self.progress(position).is_some_and(|progress| test(position, progress)))
    }

    /// The oldest version from which some member has yet to be sent the entries.
    pub fn oldest_unsent(&self) -> Option<RecordVersion> {
        let sent =
            |it: &FollowerProgress| it.pending.as_ref().map(|it| it.to).or(it.reported.as_ref().map(|it| it.applied));
        self.all.iter().filter_map(sent).min()
    }

    /// Returns the report that this one replaces; `None` if this one is the older, and is dropped.
    pub fn record(&mut self, position: usize, progress: Progress) -> Option<Progress> {
        let follower = &mut self.all[position];
        if follower.reported.as_ref().is_some_and(|known| progress.serial < known.serial) {
            return None;
        }
        follower.pending.take_if(|update| update.from != progress.applied || update.to == progress.applied);
        Some(follower.reported.replace(progress).unwrap_or_default())
    }

    /// This node did not run for that long, which is no fault of the members'.
    pub fn excuse(&mut self, span: Duration) {
        for update in self.all.iter_mut().filter_map(|follower| follower.pending.as_mut()) {
            update.since = update.since + span;
        }
    }

    /// Sends each member what it lacks, and returns when to do so again. Those that lack the same share one sealing.
    pub fn send_updates(&mut self, inputs: &Inputs<'_>, outbox: &mut Outbox) -> BootTime {
        let Inputs { situation, view, replica, totem, .. } = *inputs;
        let (now, timeout, ring, version) = (situation.now, situation.timeout, view.ring(), replica.version());
        let mut groups: Vec<(PendingUpdate, Route, Vec<NodeId>)> = Vec::new();
        let (mut stuck, mut next_at) = (Vec::new(), BootTime::NEVER);
        for (id, follower) in ring.ids().zip(&mut self.all).filter(|(id, _)| *id != view.me()) {
            let stated = || totem.voter_state_of(id).map(|voter_state| voter_state.version).unwrap_or_default();
            let has = follower.reported.as_ref().map_or_else(stated, |progress| progress.applied);
            if has == version && follower.reported.is_some() {
                continue;
            }
            let route = if follower.pending.is_some() { Route::AllLinks } else { Route::Working };
            let update = follower.pending.get_or_insert_with(|| {
                let same = groups.iter().find(|(it, ..)| (it.from, it.to) == (has, version));
                let message = same.map(|(it, ..)| it.message.clone()).unwrap_or_else(|| {
                    let held = (!has.is_of(ring.id)).then_some(&self.judged_by);
                    let catch_up = replica.catch_up(has, held).unwrap_or(CatchUp::Entries(Vec::new()));
                    Arc::new(RingMessage::Update { catch_up, committed: replica.committed() })
                });
                PendingUpdate { message, from: has, to: version, since: now, resend_at: now }
            });
            // A member that is receiving a long update is neither stuck nor in need of a resend.
            let moved_at = if now >= update.resend_at { totem.transfer_moved_at(id) } else { BootTime(0) };
            if moved_at > update.since {
                (update.since, update.resend_at) = (moved_at, moved_at + timing::transfer_pause(timeout));
            }
            if now >= update.resend_at {
                update.resend_at = now + timing::resend_update(timeout, now - update.since);
                stuck.extend((now >= update.since + timing::follower_stuck(timeout)).then_some(id));
                match groups.iter_mut().find(|(it, by, _)| Arc::ptr_eq(&it.message, &update.message) && *by == route) {
                    Some((.., ids)) => ids.push(id),
                    None => groups.push((update.clone(), route, vec![id])),
                }
            }
            next_at = next_at.min(update.resend_at);
        }
        for (update, route, ids) in groups {
            outbox.send_in_ring(ring.id, ids, route, RingMessage::clone(&update.message));
        }
        stuck.into_iter().for_each(|id| outbox.shun(id));
        next_at
    }
}
