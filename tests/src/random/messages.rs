//! Group members that join, send, fall behind and leave. A burst is over within a round trip or so, which puts the
//! fault that follows it among its packets.

use totem::{Action, Reason};

use super::{Dice, Director};
use crate::check::Verdict;

impl Director<'_> {
    pub(super) fn use_groups(&mut self) -> Verdict {
        if !self.rng.percent(self.messages) {
            return Ok(());
        }
        for _ in 0..self.rng.u32(1..5) {
            self.use_group()?;
            self.world.run_for(self.rng.u64(..=self.world.cluster.network.round_trip()) / 2)?;
        }
        Ok(())
    }

    fn use_group(&mut self) -> Verdict {
        let members: Vec<_> = self.world.ledger.members().collect();
        let scarce = members.len() < self.founders.min(6);
        let member = self.rng.choice(members).filter(|_| !self.rng.percent(if scarce { 50 } else { 4 }));
        let Some((client, id)) = member else {
            let (id, group) = (self.any_host(), self.rng.weighted(&[(4, 0), (1, 1)]));
            return self.world.use_group(id, |order, ledger| {
                if order.is_witness() {
                    return "refuses a client".into();
                }
                let (client, join) = ledger.join(id, group);
                order.submit(client, join);
                format!("{client:?} joins group {group}")
            });
        };
        let (kind, len) = (self.rng.u8(..50), self.rng.weighted(&[(85, 20), (14, 3_000), (1, 20_000)]));
        self.world.use_group(id, |order, ledger| {
            let (action, what) = match kind {
                0 => (ledger.leave(client, Reason::Leave), "leaves"),
                1 => (ledger.leave(client, Reason::ProcessDown), "ends"),
                2..8 => (Action::Full(kind == 2), "says whether it is full"),
                _ if order.may_send(client) => (ledger.send(client, len), "sends"),
                _ => return format!("{client:?} is pushed back"),
            };
            order.submit(client, action);
            format!("{client:?} {what}")
        })
    }
}
