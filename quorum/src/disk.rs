//! A voter is a node id and a disk. Another disk under that id never stored what the voter acknowledged.

use minicbor::{Decode, Encode};

/// Names one state folder. It is drawn at the first start, and again when the state turns out to be a copy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
#[cbor(transparent)]
pub struct DiskId(#[n(0)] u32);

impl DiskId {
    pub const NONE: Self = Self(0);
    /// Format 1 had no ids, so every folder and every voter that comes from it has this one.
    pub const MIGRATED: Self = Self(1);

    pub fn draw(rng: &mut fastrand::Rng) -> Self {
        Self(rng.u32(2..))
    }
}
