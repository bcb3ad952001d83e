//! What this node last knew to be committed, and telling clients of each commit.

use super::outbox::Outbox;
use crate::electorate::Electorate;
use crate::rules::Rules;
use crate::version::RecordVersion;
use crate::{Event, describe};

pub struct Commits {
    /// The rules that clients were last told of.
    rules: Rules,
    /// Of the last commit in this run.
    version: Option<RecordVersion>,
}

impl Commits {
    pub fn new(rules: Rules) -> Self {
        Self { rules, version: None }
    }

    pub fn rules(&self) -> &Rules {
        &self.rules
    }

    /// Marks this node's record as committed, and announces what it changed. True if the rules are new.
    pub fn commit(&mut self, electorate: &mut Electorate, witness: bool, outbox: &mut Outbox) -> bool {
        let attrs = electorate.replica.commit();
        if !attrs.is_empty() && !witness {
            outbox.event(Event::Attrs(attrs));
        }
        let (rules, version) = (electorate.rules(), electorate.replica.version());
        if let Some(last) = self.version.replace(version) {
            let same_history = self.rules.cluster == rules.cluster && self.rules.forced == rules.forced;
            assert!(!same_history || version >= last, "the committed record fell from {last:?} to {version:?}");
        }
        if rules.fingerprint == self.rules.fingerprint {
            return false;
        }
        // How the first record differs from the file is no change to the cluster; `status` shows it.
        let changes =
            if self.rules.founded { describe::changes(&self.rules.voter_set, &rules.voter_set) } else { Vec::new() };
        if !changes.is_empty() {
            outbox.event(Event::Settings { changes });
        }
        self.rules = rules.clone();
        true
    }
}
