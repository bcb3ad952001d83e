//! Answers to clients: lines of JSON, and refusals.

use bytes::Bytes;
use quorumd_ipc::{Refusal, RefusalKind};
use serde::Serialize;

use crate::handle::Gone;
use crate::view;

pub fn line(value: &impl Serialize) -> Bytes {
    let mut line = serde_json::to_vec(value).expect("the socket's types hold only what JSON can");
    line.push(b'\n');
    line.into()
}

/// Why a request failed, as the client is to hear it.
pub struct Refused(pub Refusal);

impl From<Refusal> for Refused {
    fn from(refusal: Refusal) -> Self {
        Self(refusal)
    }
}

impl From<quorum::Refusal> for Refused {
    fn from(refusal: quorum::Refusal) -> Self {
        Self(view::refusal_kind(refusal.kind).because(refusal.message))
    }
}

impl From<Gone> for Refused {
    fn from(gone: Gone) -> Self {
        quorum::Refusal::from(gone).into()
    }
}

impl Refused {
    pub fn invalid(message: impl Into<String>) -> Self {
        Self(RefusalKind::Invalid.because(message))
    }

    pub fn unexpected_reply() -> Self {
        Self(RefusalKind::Unknown.because("the node gave an answer of the wrong kind; this is a bug in quorumd"))
    }
}
