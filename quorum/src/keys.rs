//! The cluster key through a rotation. Nodes at neighbouring stages always understand each other, and a stage ends
//! only when every member has it on disk.

use minicbor::{Decode, Encode};
use totem::{Key, KeyId};

const RETIRED_KEPT: usize = 1024;

#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
enum Stage {
    /// Never rotated: each host uses its key file.
    #[default]
    #[n(0)]
    FromFiles,
    #[n(1)]
    Offered {
        #[n(0)]
        old: Key,
        #[n(1)]
        new: Key,
    },
    #[n(2)]
    Switched {
        #[n(0)]
        old: Key,
        #[n(1)]
        new: Key,
    },
    #[n(3)]
    Settled(#[n(0)] Key),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Keys {
    #[n(0)]
    stage: Stage,
    #[n(1)]
    retired: Vec<KeyId>,
}

impl Keys {
    pub fn is_rotating(&self) -> bool {
        matches!(self.stage, Stage::Offered { .. } | Stage::Switched { .. })
    }

    pub fn was_used(&self, key: &Key) -> bool {
        self.retired.contains(&key.id())
    }

    pub fn offering(&self, old: Key, new: Key) -> Self {
        let mut retired = self.retired.clone();
        if let Stage::Settled(overridden) = &self.stage
            && *overridden != old
        {
            retired.push(overridden.id());
        }
        Self { stage: Stage::Offered { old, new }, retired }
    }

    pub fn next_stage(&self) -> Option<Self> {
        let mut retired = self.retired.clone();
        let stage = match self.stage.clone() {
            Stage::FromFiles | Stage::Settled(_) => return None,
            Stage::Offered { old, new } => Stage::Switched { old, new },
            Stage::Switched { old, new } => {
                retired.push(old.id());
                retired.drain(..retired.len().saturating_sub(RETIRED_KEPT));
                Stage::Settled(new)
            }
        };
        Some(Self { stage, retired })
    }

    /// The key to seal with, and one more to accept. A key file that the record has never heard of is newer than it.
    pub fn in_force<'a>(&'a self, file: &'a Key, seen_in_use: Option<KeyId>) -> (&'a Key, Option<&'a Key>) {
        let known = |keys: &[&Key]| keys.contains(&file) || self.was_used(file);
        match &self.stage {
            // Whoever seals with the new key knows that all had it; this node missed the rest.
            Stage::Offered { old, new } if file == new || seen_in_use == Some(new.id()) => (new, Some(old)),
            Stage::Offered { old, new } if known(&[old]) => (old, Some(new)),
            Stage::Switched { old, new } if known(&[old, new]) => (new, Some(old)),
            Stage::Settled(key) if known(&[key]) => (key, None),
            Stage::FromFiles | Stage::Offered { .. } | Stage::Switched { .. } | Stage::Settled(_) => (file, None),
        }
    }
}
