//! Every duration of this crate that follows from the token timeout, with its reason. `t` is that timeout.

use std::time::Duration;

/// Between repeats of a batch, a progress report or an update. Many fit in one timeout, so that losing a few packets
/// fails no request.
pub fn resend(t: Duration) -> Duration {
    t / 20
}

/// Between requests for the newest record. Slower than `resend`, since each answer may be the whole record.
pub fn refetch_record(t: Duration) -> Duration {
    t / 10
}

/// Between requests for the same rules. A ring cannot form until they come, so this is the quickest repeat.
pub fn refetch_rules(t: Duration) -> Duration {
    t / 25
}

/// Between repeats of an update that a follower has left unapplied for `waited`. It backs off, so that a slow
/// follower is not swamped.
pub fn resend_update(t: Duration, waited: Duration) -> Duration {
    (waited / 4).clamp(resend(t), t / 4)
}

/// A follower that acknowledged part of a long update this recently is still at work on it.
pub fn transfer_pause(t: Duration) -> Duration {
    t / 6
}

/// A transfer that has taken this long is shown to the operator.
pub fn noticeable_transfer(t: Duration) -> Duration {
    t / 20
}

/// A follower that applies nothing for this long is left out, since no change commits without it. It is more than a
/// timeout, so that one that is merely dead is dropped as silent first.
pub fn follower_stuck(t: Duration) -> Duration {
    t * 3 / 2
}

/// How long members get to confirm that a change of voters would keep their leases: time for all promises to be renewed.
pub fn lease_check_limit(t: Duration) -> Duration {
    t * 3 / 2
}

/// Between repeats of such a check, or of a barrier, at that age. It starts fast, since in a new ring the answer may
/// wait only for a token or two.
pub fn resend_soon(t: Duration, age: Duration) -> Duration {
    age.clamp(t / 1000, resend(t))
}

/// What a promise must have left to count in such a check, so that it outlasts the change.
pub fn lease_check_margin(t: Duration) -> Duration {
    t / 3
}

/// The pause after a failed check before the ring tries a change of its own, so that clients' requests get a turn.
pub fn upkeep_retry(t: Duration) -> Duration {
    t
}

/// A node that is quorate by itself renews its lease when less than this is left, and so not at every input.
pub fn lone_lease_renewal(t: Duration) -> Duration {
    t * 17 / 20
}

/// A new member gets its lease from the ring's first three tokens. Until then it reports "forming", not "lapsed".
pub fn first_lease(t: Duration) -> Duration {
    t / 2
}

/// How long a stopping node waits for the ring to move its tie-breaker or votes: a check, and the two entries after it.
pub fn handover_limit(t: Duration) -> Duration {
    t * 2
}

/// The most that a member which is catching up can add to that. After holders that took their 90 s, systemd waits 30.
pub const LONGEST_HANDOVER_DELAY: Duration = Duration::from_secs(20);

/// How long a removed node waits for its disk to record that. A write that takes longer counts as a sick disk.
pub fn removal_write_limit(t: Duration) -> Duration {
    t / 2
}

/// How long a request may wait: time for a failover or two, and for a slow disk.
pub fn request_limit(t: Duration, stop_grace: Duration) -> Duration {
    (t + stop_grace) * 4 + Duration::from_secs(2)
}

/// How long a blank or restored node listens for a running cluster. Whatever this host's file says, that cluster
/// calls each absent node four times a second, or with hundreds of them within 1.25 s.
pub fn listening(t: Duration) -> Duration {
    t.max(Duration::from_millis(1500))
}

/// How long a working ring gets to take a reloaded edit. It is more than a timeout, so that a ring which had lost its
/// quorum before the reload does not count.
pub fn edit_declined(t: Duration) -> Duration {
    t * 2
}

/// Between checkpoints under a stream of writes, and the longest that one waits for a slow disk.
pub fn checkpoint_gap(t: Duration) -> Duration {
    t / 10
}

/// After a pause, this much of the time saved may be spent on a checkpoint after every write.
pub fn checkpoint_burst(t: Duration) -> Duration {
    t
}

/// A write that takes longer shows a sick disk.
pub fn slow_write(t: Duration) -> Duration {
    t / 2
}

/// The pause after a failed write, so that a full disk is not hammered.
pub fn write_retry(t: Duration) -> Duration {
    slow_write(t).min(Duration::from_secs(1))
}
