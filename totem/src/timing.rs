//! Every duration and ration of this crate, with its reason. T is the token timeout.

use std::time::Duration;

/// No peer can make this node's timers run faster than this.
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(20);
/// However long T is, a healed partition is noticed within this time.
const LONGEST_PROBE_GAP: Duration = Duration::from_millis(250);
/// A node that has just started probes this often at first, since its peers may be starting too.
pub const FIRST_PROBE_GAP: Duration = Duration::from_millis(4);
/// Ignored packets are reported this often at most, so that a flood cannot fill the log.
pub const REJECTION_REPORT_GAP: Duration = Duration::from_secs(1);
/// How long an acknowledgement that nobody waits for is put off, so that one serves many datagrams.
pub const ACK_DELAY: Duration = Duration::from_millis(2);
/// Allows for the receiver's timer being late.
pub const ACK_SLACK: Duration = Duration::from_micros(250);
/// Assumed until one is measured: that of a slow LAN.
pub const FIRST_ROUND_TRIP: Duration = Duration::from_millis(4);
/// What was learnt about a path's speed is forgotten after this long without use.
pub const PACE_MEMORY: Duration = Duration::from_secs(1);
/// On a throttled path, both the longest batch and the most credit that a late timer earns.
pub const PACE_GRAIN: Duration = Duration::from_millis(1);
/// A throttle opens at most this often, so that the losses of one step show before the next.
pub const PACE_RAISE_GAP: Duration = Duration::from_millis(10);
/// How long datagrams go singly after batches vanished. It doubles each time that they do again.
pub const FIRST_BATCH_PAUSE: Duration = Duration::from_millis(100);
/// A path that was mended is tried with batches and larger datagrams within this time.
pub const LONGEST_SIZE_WAIT: Duration = Duration::from_secs(60);

/// With more nodes than this a cluster is large, and work that grows with n² is rationed.
pub const SMALL_CLUSTER: usize = 16;
/// How many nodes the best candidate of a large cluster probes at a time while it is alone, as all are at a start.
pub const LONE_RATION: usize = 8;
/// The same for a node that knows a better candidate, or that asks for promises in an overloaded ring.
pub const LEAST_RATION: usize = 2;
/// About how many nodes of a large cluster answer a stranger's multicast: enough that some answer arrives.
pub const MULTICAST_ANSWERS: usize = 12;
/// Members test their paths to one another, for `status`, with one ping in this many rounds.
pub const ROUNDS_PER_SURVEY: u32 = 8;
/// In a full mesh they test every path within this many rounds, so that all cuts are known before one is acted on.
pub const ROUNDS_PER_MESH_SURVEY: u32 = 4;
/// How many paths a node surveys at a time, of its sound ones and again of those that fail.
pub const SURVEY_RATION: usize = 32;
/// A lease takes three tokens, so a new token sender sends two more without a pause.
pub const HURRIED_ROUNDS: u8 = 2;
/// Nothing acknowledges a goodbye, and each that is lost costs T.
pub const GOODBYES: usize = 3;
/// A return that is this many rounds late is older than T, and shows nothing.
pub const STALE_ROUNDS: u64 = 12;

/// How many absent nodes the best candidate probes at a time: all within five probes.
pub fn search_ration(nodes: usize) -> usize {
    (nodes / 5).max(64)
}

/// How many members a gathering node probes at a time: each often enough to count as reached.
pub fn gather_ration(members: usize) -> usize {
    (members / 4).max(32)
}

/// How many members are asked for a promise at a time: all before a low lease ends.
pub fn ask_ration(members: usize) -> usize {
    (members / 6).max(32)
}

/// How much a member must be nearer, beyond half the distance, to take over as representative. The returns of a
/// large ring queue up behind each other.
pub fn nearness_margin(members: usize) -> Duration {
    Duration::from_micros(5000 + 200 * members as u64)
}

/// What a holder counts of a promise. Clocks that each err by 1% drift apart by just over 2%.
pub fn less_drift(span: Duration) -> Duration {
    span - span / 48
}

/// T, and the durations that follow from it.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub timeout: Duration,
}

/// Makes a method of each line `name = numerator / denominator`, for that share of T.
macro_rules! shares_of_t {
    ($($(#[$reason:meta])+ $name:ident = $numerator:literal / $denominator:literal;)+) => {
        impl Timing {
            $($(#[$reason])+ #[inline] pub fn $name(self) -> Duration { self.timeout * $numerator / $denominator })+
        }
    };
}

shares_of_t! {
    /// A timer that fires this late shows that this node was stalled, and not its peers.
    stall = 1 / 8;
    /// Lets packets that arrive together be read before they are acted on.
    moment = 1 / 1000;

    // Tokens.
    /// Between tokens, so that several may be lost before a lease runs low.
    round = 1 / 10;
    /// The longest that one of the `HURRIED_ROUNDS` waits for its returns.
    hurried_round = 1 / 30;
    /// Just over a third of a round, so that a token is sent twice more.
    token_resend = 1 / 29;
    /// In a large ring, no token is sent until returns have paused for this long.
    return_lull = 1 / 60;
    /// The most that such returns put off the first resend.
    latest_token_resend = 1 / 16;
    /// Two rounds and their resends. After that much silence a token sender, a member or a link is not relied on.
    two_rounds = 1 / 4;
    /// Between waves of backup token senders: time for the first token of one to stop the next.
    takeover_wave = 1 / 64;
    /// Most of a round. Repeats within it are one probe, and an answer is overdue after it.
    probe_patience = 1 / 12;

    // Leases.
    /// With this much lease left a node asks for promises: tokens have failed, and nine tries remain.
    low_lease = 45 / 100;
    /// It asks those whose promises end within this time, as they would be the next to run low.
    short_promise = 6 / 10;
    /// Between asks.
    ask_gap = 1 / 20;
    /// In a large ring a node waits for a backup sender's tokens, which cost less than asking, until this much is left.
    lowest_lease = 1 / 3;
    /// How long a joiner of a large ring waits for its first three tokens before it asks.
    first_lease = 1 / 2;

    // Health.
    /// An answer that took longer shows only that the peer was there when it was probed.
    prompt_answer = 1 / 8;
    /// Five rounds. What was heard within them is current.
    lately = 1 / 2;
    /// A path counts as reached for this long after an answer: less than T, so that nobody about to be dropped does.
    reach = 7 / 10;
    /// A member that was silent for this long is not waited for by the layer above.
    answering = 2 / 5;
    /// A return that is this much slower than the quickest is the answer to a resend.
    late_return = 1 / 40;
    /// A return that is owed for this much longer than the quickest took is lost.
    owed_return = 1 / 120;
    /// How much the quickest return rises each round, to follow a path that has become slower.
    round_trip_creep = 1 / 500;
    /// How far back losses count in deciding that this node is the lossy one: twenty rounds, to catch light loss.
    loss_memory = 2 / 1;
    /// The least round trip is remembered for once to twice this long: longer than a queue lasts.
    round_trip_memory = 30 / 1;
    /// How long that member is left out, beyond the grace: time for a ring to form and to do some work.
    shun = 3 / 1;
    /// How long it counts against a node that it dropped out.
    drop_memory = 60 / 1;

    /// Three probes. A path that has failed for this long is told to others as cut.
    cut = 3 / 10;
    /// The rest of T, for which a full mesh keeps a member that is cut from another.
    mesh_patience = 7 / 10;

    // Discovery.
    /// How soon a node that looks for a ring is probed in return.
    seeker_probe = 1 / 20;
    /// A member that answered within this time, and that the token sender does not hear, is cut off and not dead.
    cut_off = 1 / 6;
    /// How long a member gathers: past the T after which it may propose.
    gathering = 3 / 2;
    /// How long the search is left to a better candidate after the last word of it.
    better_candidate = 1 / 3;
    /// When an unlisted node is forgotten: well after its drops are.
    forget = 120 / 1;
    /// How long a rejected packet or an unanswered challenge is shown to the operator.
    report = 2 / 1;
    /// A node that was heard within this time, but has not answered for T, is shown as heard one way.
    one_way = 3 / 4;

    // Forming a ring.
    /// Between repeats of an invitation or a commit.
    invite_resend = 1 / 20;
    /// In a large ring, nothing is repeated until replies have paused for this long.
    reply_lull = 1 / 40;
    /// The most that such replies put off a repeat.
    latest_invite_resend = 1 / 6;
    /// How soon a reply that calls for another invitation gets it.
    prompt_resend = 1 / 500;
    /// An invitation outlives seven lost repeats, and lapses before the promises that it withholds run low.
    invitation = 2 / 5;
    /// The most that a proposer with a longer T can make of that.
    longest_invitation = 64 / 1;
    /// Before an attempt is started again: members that failed together fall silent moments apart.
    retry = 1 / 100;

    // Transport and ordered delivery.
    /// How long an unanswered challenge or an idle long message is kept: past the T in which its peer must act.
    transfer_memory = 2 / 1;
    /// A clone that was told that its id is taken is told again after this long: half of `lately`.
    clone_recheck = 1 / 4;
    /// Polls of a silent receiver back off to this gap, or to `two_rounds` on a slow path.
    poll_gap = 1 / 16;
    /// A queue of messages that tokens still pass within a round.
    harmless_queue = 1 / 16;
    /// The most that a throttle pauses, or that a round trip counts for, lest a sound member count as stuck.
    longest_pace_delay = 1 / 8;
}

impl Timing {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout: timeout.max(SHORTEST_TIMEOUT) }
    }

    /// Between repeats of a challenge. However long T is, a lost one barely delays a join.
    pub fn challenge_resend(self) -> Duration {
        (self.timeout / 40).min(Duration::from_millis(20))
    }

    /// The queue that messages may build on a link: long enough to measure, and short for their latency's sake.
    pub fn queue_target(self) -> Duration {
        self.harmless_queue().clamp(Duration::from_millis(4), Duration::from_millis(25))
    }

    /// Between probes of absent nodes.
    pub fn probe_gap(self) -> Duration {
        self.round().min(LONGEST_PROBE_GAP)
    }

    /// The same just after a start. It doubles each time, and in a large cluster starts at a quarter.
    pub fn early_probe_gap(self, age: Duration, large: bool) -> Duration {
        let usual = self.probe_gap();
        age.clamp(if large { usual / 4 } else { FIRST_PROBE_GAP.min(usual) }, usual)
    }

    /// Backup token senders start in waves of 1, 1, 2, 4, ..., so that n failed ones cost log n waves.
    pub fn takeover_delay(self, place_in_line: usize) -> Duration {
        self.takeover_wave() * (usize::BITS - place_in_line.leading_zeros())
    }

    /// Joiners share one ring change: how long to wait for the next to answer, and how long for all of them.
    pub fn joiner_waits(self, nodes: usize) -> (Duration, Duration) {
        let next = Duration::from_micros(1500 + 200 * nodes as u64);
        (next, (self.timeout / if nodes > SMALL_CLUSTER { 4 } else { 20 }).min(next * 10))
    }

    /// From its third drop a node must first stay reached for 2, 4, then 8 T, so that flapping costs few rings.
    pub fn back_off(self, drops: usize) -> Option<Duration> {
        (drops > 2).then(|| self.timeout * (1 << (drops - 2).min(3)))
    }
}
