//! Where a connection stands with its group. It may be one member after another.

use bytes::Bytes;
use totem::ClientId;

/// A group's name and a pid.
pub type MemberKey = (Bytes, u32);

/// What a member is yet to be told, when its own join is delivered.
pub struct Welcome {
    pub announce_ring: bool,
}

#[derive(Default)]
pub enum State {
    #[default]
    Idle,
    Member {
        id: ClientId,
        key: MemberKey,
        welcome: Option<Welcome>,
    },
    /// It sends no more, but gets what was ordered before its leave.
    Leaving {
        id: ClientId,
        welcome: Option<Welcome>,
    },
    /// It has been told why it is disconnected, and goes once it has read that.
    Closing,
}

impl State {
    /// The id under which it may send.
    pub fn sender(&self) -> Option<ClientId> {
        if let Self::Member { id, .. } = self { Some(*id) } else { None }
    }

    /// The id whose deliveries it gets.
    pub fn receiver(&self) -> Option<ClientId> {
        match self {
            Self::Member { id, .. } | Self::Leaving { id, .. } => Some(*id),
            Self::Idle | Self::Closing => None,
        }
    }

    pub fn is_closing(&self) -> bool {
        matches!(self, Self::Closing)
    }

    pub fn take_welcome(&mut self) -> Option<Welcome> {
        match self {
            Self::Member { welcome, .. } | Self::Leaving { welcome, .. } => welcome.take(),
            Self::Idle | Self::Closing => None,
        }
    }

    /// Gives the membership that this ends, if there is one.
    pub fn leave(&mut self) -> Option<(ClientId, MemberKey)> {
        match std::mem::take(self) {
            Self::Member { id, key, welcome } => {
                *self = Self::Leaving { id, welcome };
                Some((id, key))
            }
            other => {
                *self = other;
                None
            }
        }
    }
}
