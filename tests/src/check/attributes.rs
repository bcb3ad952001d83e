//! G6 for attributes: each key's history is linearizable, so no acknowledged write is lost.

use std::collections::BTreeMap;

use bytes::Bytes;
use quorum::{Answer, Attr, AttrWrite, Condition, Event, RefusalKind, Reply, Request, RequestId};
use totem::NodeId;

use super::linearizable::{Effect, LONGEST, Operation, Value, is_linearizable};
use super::{Checker, Past, Verdict, fail};
use crate::timeline::describe_value;
use crate::world::{Action, Cluster};

#[derive(Default)]
struct History {
    values: Vec<Bytes>,
    /// The value that each revision was seen to set.
    revisions: BTreeMap<u64, Value>,
    operations: Vec<(RequestId, Operation)>,
    /// A force may have undone writes, or the history is full: later operations are not judged.
    closed: bool,
}

impl History {
    fn number(&mut self, value: Option<&Bytes>) -> Value {
        let value = value?;
        self.values.iter().position(|known| known == value).or_else(|| {
            self.values.push(value.clone());
            Some(self.values.len() - 1)
        })
    }

    fn add(&mut self, request: RequestId, operation: Operation) {
        self.closed |= self.operations.len() == LONGEST;
        if !self.closed {
            self.operations.push((request, operation));
        }
    }

    fn date(&mut self, key: &str, revision: u64, value: Value) -> Verdict {
        match self.revisions.insert(revision, value) {
            Some(other) if other != value && !self.closed => {
                fail("G6 one revision, two values", format!("revision {revision} of {key}"))
            }
            _ => Ok(()),
        }
    }

    fn read(&mut self, key: &str, found: Option<&Attr>) -> Verdict<Effect> {
        let value = self.number(found.map(|attr| &attr.value));
        found.map_or(Ok(()), |attr| self.date(key, attr.revision, value))?;
        Ok(Effect::Read(value))
    }

    /// The write is open-ended until it is answered.
    fn begin_write(&mut self, request: RequestId, write: &AttrWrite, called: u64) {
        let value = self.number(write.value.as_ref());
        let over = match &write.only_if {
            Condition::Always => None,
            Condition::Absent => Some(None),
            Condition::Value(value) => Some(self.number(Some(value))),
            Condition::Revision(revision) => self.revisions.get(revision).copied(),
        };
        self.closed |= over.is_none() && write.only_if != Condition::Always;
        self.add(request, Operation { effect: Effect::Write { value, over }, called, answered: None });
    }

    fn end_write(&mut self, key: &str, request: RequestId, answer: &Answer, at: u64) -> Verdict {
        let position = self.operations.iter().position(|&(other, _)| other == request);
        let Some(position) = position.filter(|_| !self.closed) else { return Ok(()) };
        let operation = &mut self.operations[position].1;
        let Effect::Write { value, over } = operation.effect else { return Ok(()) };
        match (answer.as_ref().map_err(|refusal| refusal.kind), over) {
            (Ok(&Reply::Written { revision }), _) => {
                operation.answered = Some(at);
                // Deleting what is absent makes no revision.
                return value.map_or(Ok(()), |_| self.date(key, revision, value));
            }
            (Err(RefusalKind::Conflict), Some(over)) => {
                (operation.effect, operation.answered) = (Effect::Missed(over), Some(at));
            }
            (Err(RefusalKind::Unknown), _) => {}
            _ => drop(self.operations.remove(position)),
        }
        Ok(())
    }

    fn judge(&self, key: &str) -> Verdict {
        if is_linearizable(&self.operations.iter().map(|&(_, operation)| operation).collect::<Vec<_>>()) {
            return Ok(());
        }
        let values = self.values.iter().enumerate().map(|(n, value)| format!(" {n}={}", describe_value(Some(value))));
        let operations = self.operations.iter().map(|(request, op)| format!("\n  #{} {op:?}", request.0));
        fail("G6 not linearizable", format!("key {key}, with values{}", values.chain(operations).collect::<String>()))
    }
}

enum Call {
    Get(String),
    List,
    Write(String),
}

#[derive(Default)]
pub struct Attributes {
    keys: BTreeMap<String, History>,
    calls: BTreeMap<RequestId, (Call, u64)>,
    /// The key that each revision was seen to set.
    revisions: BTreeMap<u64, String>,
    /// Counts calls and answers.
    clock: u64,
}

impl Attributes {
    fn watched(&mut self, id: NodeId, change: &quorum::AttrChange) -> Verdict {
        let (key, Some(attr)) = (&change.key().to_owned(), &change.attr()) else { return Ok(()) };
        if self.revisions.insert(attr.revision, key.clone()).is_some_and(|other| other != *key) {
            return fail("G6 one revision, two values", format!("revision {} on node {id}", attr.revision));
        }
        // A watcher is told only of committed writes, so this one has taken effect.
        let history = self.keys.entry(key.clone()).or_default();
        let Effect::Read(seen) = history.read(key, Some(attr))? else { return Ok(()) };
        let sets_it = |op: &Operation| matches!(op.effect, Effect::Write { value, .. } if value == seen);
        match history.operations.iter_mut().find(|(_, operation)| sets_it(operation)) {
            _ if history.closed => {}
            Some((_, write)) => write.answered = write.answered.or(Some(u64::MAX)),
            None => return fail("G6 a refused write took effect", format!("node {id}, key {key}")),
        }
        Ok(())
    }
}

impl Checker for Attributes {
    /// What a forced side wrote may be on its disks alone.
    fn acted(&mut self, _: &Cluster, past: &Past, action: &Action) {
        if let (Action::Wipe(id) | Action::Reset(id) | Action::Restore(id, _), Some(force)) = (action, &past.force)
            && force.side.contains(id)
        {
            self.keys.values_mut().for_each(|history| history.closed = true);
            self.revisions.clear();
        }
    }

    fn asked(&mut self, _: &Cluster, past: &Past, id: NodeId, number: RequestId, request: &Request) -> Verdict {
        self.clock += 1;
        let call = match request {
            Request::Write(write) => {
                let history = self.keys.entry(write.key.clone()).or_default();
                history.closed |= !past.covers(id);
                history.begin_write(number, write, self.clock);
                Call::Write(write.key.clone())
            }
            Request::Get { key, stale: false } if past.covers(id) && !past.may_read_stale(id) => Call::Get(key.clone()),
            Request::List { stale: false } if past.covers(id) && !past.may_read_stale(id) => Call::List,
            Request::SetExpectedVotes { force: true, .. } => {
                self.keys.values_mut().for_each(|history| history.closed = true);
                self.revisions.clear();
                return Ok(());
            }
            _ => return Ok(()),
        };
        self.calls.insert(number, (call, self.clock));
        Ok(())
    }

    fn told(&mut self, _: &Cluster, past: &Past, id: NodeId, event: &Event) -> Verdict {
        self.clock += 1;
        let (request, answer) = match event {
            Event::Answer { request, answer } => (*request, answer),
            Event::Attrs(changes) if past.covers(id) => return changes.iter().try_for_each(|it| self.watched(id, it)),
            _ => return Ok(()),
        };
        let Some((call, called)) = self.calls.remove(&request) else { return Ok(()) };
        let answered = Some(self.clock);
        match (call, answer) {
            (Call::Write(key), _) => {
                self.keys.entry(key.clone()).or_default().end_write(&key, request, answer, self.clock)?
            }
            (Call::Get(key), Ok(Reply::Attr(found))) => {
                let history = self.keys.entry(key.clone()).or_default();
                let effect = history.read(&key, found.as_ref())?;
                history.add(request, Operation { effect, called, answered });
            }
            (Call::List, Ok(Reply::Attrs(all))) => {
                for (key, history) in &mut self.keys {
                    let effect = history.read(key, all.get(key).as_ref())?;
                    history.add(request, Operation { effect, called, answered });
                }
            }
            (_, Ok(reply)) => return fail("the wrong kind of answer", format!("#{}: {reply:?}", request.0)),
            (_, Err(_)) => {}
        }
        Ok(())
    }

    fn conclude(&mut self) -> Verdict {
        self.keys.iter().try_for_each(|(key, history)| history.judge(key))
    }
}
