//! What a node has heard of records outside its own. An empty or restored state folder is no evidence that no
//! cluster runs, so its node must first listen for one.

use std::collections::BTreeMap;
use std::time::Duration;

use totem::{BootTime, NodeId};

use crate::version::RecordVersion;

pub struct Listening {
    /// Long enough for a founded cluster to have called every node that it lacks.
    span: Duration,
    until: Option<BootTime>,
    /// Each with when it is forgotten. Only peers with a session are heard, which bounds this.
    heard: BTreeMap<NodeId, (RecordVersion, BootTime)>,
}

impl Listening {
    pub fn new(now: BootTime, span: Duration) -> Self {
        Self { span, until: Some(now + span), heard: BTreeMap::new() }
    }

    pub fn is_unfinished(&self) -> bool {
        self.until.is_some()
    }

    pub fn is_due_to_end(&self, now: BootTime) -> bool {
        self.until.is_some_and(|until| now >= until)
    }

    pub fn begin_again(&mut self, now: BootTime) {
        self.until = Some(now + self.span);
    }

    /// `newer` is the version of the peer's record, if that is one to wait for.
    pub fn hear(&mut self, now: BootTime, from: NodeId, newer: Option<RecordVersion>) {
        match newer {
            Some(version) => self.heard.insert(from, (version, now + self.span)),
            None => self.heard.remove(&from),
        };
    }

    pub fn newest_heard(&self) -> Option<(RecordVersion, NodeId)> {
        self.heard.iter().map(|(id, (version, _))| (*version, *id)).max()
    }

    /// True if something has ended.
    pub fn expire(&mut self, now: BootTime) -> bool {
        let before = self.heard.len();
        self.heard.retain(|_, (_, forgotten_at)| now < *forgotten_at);
        self.until.take_if(|until| now >= *until).is_some() || self.heard.len() < before
    }

    pub fn deadline(&self) -> BootTime {
        self.heard.values().map(|(_, at)| *at).chain(self.until).min().unwrap_or(BootTime::NEVER)
    }
}
