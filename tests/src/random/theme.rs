//! What a seed dwells on. Some faults need three unlikely things in a row, which an even mix would never draw.

use fastrand::Rng;

use super::Dice;
use super::faults::{Fault, Strike};
use super::operations::Operation;
use crate::world::Cue;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Theme {
    /// Any fault.
    Faults,
    /// Any fault, and any operation.
    Operations,
    /// Changes of the record that are cut short, one after the other.
    Records,
    /// Partial reach that lasts.
    Reach,
    /// Nodes that freeze between two packets.
    Stalls,
    /// Hosts that are rebuilt, restored and cloned, and files that are edited, among splits.
    Administration,
}

#[derive(Clone, Copy, Debug)]
pub enum Move {
    Fault(Fault),
    Operation(Operation),
}

/// What a schedule draws from, with weights.
pub struct Odds {
    pub moves: Vec<(u32, Move)>,
    /// The percentage of moves that are followed by a strike in the middle of a step.
    pub traps: u32,
    pub cues: &'static [(u32, Cue)],
    pub strikes: &'static [(u32, Strike)],
}

const ANY_CUE: &[(u32, Cue)] = &[
    (3, Cue::AnyStep),
    (3, Cue::InstallsRing),
    (1, Cue::GainsQuorum),
    (3, Cue::StartsWrite),
    (3, Cue::FinishesWrite),
    (1, Cue::ChangesSeats),
];

const ANY_STRIKE: &[(u32, Strike)] = &[
    (4, Strike::Crash),
    (2, Strike::CrashMany),
    (2, Strike::Restart),
    (2, Strike::StayFrozen),
    (2, Strike::Oversleep),
    (3, Strike::Isolate),
    (4, Strike::Split),
    (1, Strike::CutThenSplit),
];

impl Theme {
    pub fn draw(rng: &mut Rng) -> Self {
        rng.weighted(&[
            (26, Self::Faults),
            (32, Self::Operations),
            (20, Self::Records),
            (15, Self::Administration),
            (3, Self::Reach),
            (4, Self::Stalls),
        ])
    }

    /// Mostly few: most faults show with few nodes, and sooner.
    pub fn nodes(self, rng: &mut Rng) -> usize {
        let usual =
            [(15, 1), (160, 2), (490, 3), (160, 4), (120, 5), (28, 6), (13, 7), (6, 8), (5, 9), (2, 12), (1, 19)];
        rng.weighted(match self {
            Self::Faults | Self::Operations => &usual,
            Self::Records => &[(1, 2), (16, 3), (2, 4), (1, 5)],
            Self::Administration => &[(1, 1), (3, 2), (12, 3), (3, 4), (2, 5)],
            Self::Reach => &[(4, 4), (2, 5), (3, 6)],
            Self::Stalls => &[(1, 3)],
        })
    }

    /// Hosts that may be added later.
    pub fn spares(self, rng: &mut Rng) -> usize {
        if self == Self::Operations { rng.weighted(&[(12, 0), (6, 1), (1, 2)]) } else { 0 }
    }

    pub fn has_twin(self, rng: &mut Rng) -> bool {
        match self {
            Self::Faults | Self::Operations => rng.percent(15),
            Self::Administration => rng.percent(60),
            Self::Records | Self::Reach | Self::Stalls => false,
        }
    }

    /// Each seed leaves some moves out and favours others, so that rare combinations are not drowned by common ones.
    pub fn odds(self, rng: &mut Rng) -> Odds {
        let (faults, operations): (&[_], &[_]) = match self {
            Self::Faults => (&Fault::WEIGHTS, &[]),
            Self::Operations => (&Fault::WEIGHTS, &Operation::WEIGHTS),
            Self::Records => (
                &[(8, Fault::Depose), (6, Fault::Split), (2, Fault::Restart), (2, Fault::Disk), (3, Fault::Wipe)],
                &[(12, Operation::Crown), (4, Operation::Votes), (3, Operation::ExpectedVotes), (1, Operation::Remove)],
            ),
            Self::Administration => (
                &[
                    (6, Fault::Split),
                    (5, Fault::Crash),
                    (2, Fault::CrashMany),
                    (2, Fault::Disk),
                    (5, Fault::Wipe),
                    (4, Fault::BackUp),
                    (6, Fault::Restore),
                    (2, Fault::MoveState),
                    (6, Fault::UseIdTwice),
                    (3, Fault::StopClock),
                ],
                &[
                    (4, Operation::EditAndRestart),
                    (2, Operation::Reload),
                    (1, Operation::StaleFile),
                    (3, Operation::Votes),
                    (1, Operation::Remove),
                    (1, Operation::Add),
                    (3, Operation::StopIfOk),
                    (1, Operation::Force),
                ],
            ),
            Self::Reach => (&[(12, Fault::Tangle), (1, Fault::Restart), (1, Fault::CutOneWay)], &[]),
            Self::Stalls => (&[(3, Fault::Stall), (3, Fault::Delay), (1, Fault::Loss), (1, Fault::Isolate)], &[]),
        };
        let faults = faults.iter().map(|&(weight, fault)| (weight, Move::Fault(fault)));
        let operations = operations.iter().map(|&(weight, operation)| (weight, Move::Operation(operation)));
        let left_out = if matches!(self, Self::Faults | Self::Operations) { 5 } else { 1 };
        let vary = |(weight, it)| (weight * rng.weighted(&[(left_out, 0), (4, 1), (1, 4)]), it);
        let mut moves: Vec<(u32, Move)> = faults.chain(operations).map(vary).collect();
        moves.push((moves.iter().map(|(weight, _)| weight).sum::<u32>() / 3 + 1, Move::Fault(Fault::Repair)));

        let traps = rng.weighted(&[(1, 0), (2, 25), (2, 70)]);
        let usual = Odds { moves, traps, cues: ANY_CUE, strikes: ANY_STRIKE };
        match self {
            Self::Faults | Self::Operations | Self::Administration => usual,
            Self::Records => Odds {
                traps: rng.weighted(&[(1, 30), (2, 85)]),
                cues: &[(8, Cue::ChangesSeats), (1, Cue::StartsWrite), (1, Cue::FinishesWrite)],
                strikes: &[
                    (1, Strike::Restart),
                    (1, Strike::SplitAndRestart),
                    (3, Strike::Split),
                    (3, Strike::CutThenSplit),
                ],
                ..usual
            },
            Self::Reach => Odds { traps: 0, ..usual },
            Self::Stalls => Odds { traps: 80, cues: &[(1, Cue::AnyStep)], strikes: &[(1, Strike::Oversleep)], ..usual },
        }
    }
}
