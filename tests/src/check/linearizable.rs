//! Searches for an order of one key's operations that explains every answer and respects real time.

use std::collections::HashSet;

/// A value, by its number among those of its key; `None` is an absent key.
pub type Value = Option<usize>;

/// The most operations that a history may have.
pub const LONGEST: usize = u128::BITS as usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Read(Value),
    /// Done, having found `over` if that is set.
    Write {
        value: Value,
        over: Option<Value>,
    },
    /// Refused, having found anything else than this.
    Missed(Value),
}

#[derive(Clone, Copy, Debug)]
pub struct Operation {
    pub effect: Effect,
    /// Positions in one sequence of all calls and answers.
    pub called: u64,
    /// `None` if it may take effect at any later time, or never.
    pub answered: Option<u64>,
}

pub fn is_linearizable(history: &[Operation]) -> bool {
    search(history, 0, None, &mut HashSet::new())
}

fn search(history: &[Operation], done: u128, held: Value, seen: &mut HashSet<(u128, Value)>) -> bool {
    let left = || history.iter().enumerate().filter(|(index, _)| done & 1 << index == 0);
    let Some(first_answer) = left().filter_map(|(_, operation)| operation.answered).min() else { return true };
    if !seen.insert((done, held)) {
        return false;
    }
    let ready = || left().filter(|(_, operation)| operation.called < first_answer);
    // An operation that fits and changes nothing can only help.
    let fits = |effect| effect == Effect::Read(held) || matches!(effect, Effect::Missed(value) if value != held);
    if let Some((index, _)) = ready().find(|(_, operation)| fits(operation.effect)) {
        return search(history, done | 1 << index, held, seen);
    }
    let certain_first = [true, false].map(|certain| ready().filter(move |(_, op)| op.answered.is_some() == certain));
    certain_first.into_iter().flatten().any(|(index, operation)| match operation.effect {
        Effect::Write { value, over } if over.is_none_or(|over| over == held) => {
            search(history, done | 1 << index, value, seen)
        }
        _ => false,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judge(history: &[(Effect, u64, Option<u64>)]) -> bool {
        let operations = history.iter().map(|&(effect, called, answered)| Operation { effect, called, answered });
        is_linearizable(&operations.collect::<Vec<_>>())
    }

    fn set(value: usize) -> Effect {
        Effect::Write { value: Some(value), over: None }
    }

    #[test]
    fn a_read_sees_every_write_acknowledged_before_it() {
        assert!(judge(&[(set(1), 0, Some(2)), (Effect::Read(None), 1, Some(3))]));
        assert!(!judge(&[(set(1), 0, Some(1)), (Effect::Read(None), 2, Some(3))]));
    }

    #[test]
    fn an_unanswered_write_happens_late_or_never_but_not_twice() {
        let start = [(set(1), 0, None), (set(2), 1, Some(2)), (Effect::Read(Some(2)), 3, Some(4))];
        assert!(judge(&start));
        let late = [&start[..], &[(Effect::Read(Some(1)), 5, Some(6))]].concat();
        assert!(judge(&late));
        assert!(!judge(&[&late[..], &[(set(3), 7, Some(8)), (Effect::Read(Some(1)), 9, Some(10))]].concat()));
    }

    #[test]
    fn only_one_of_two_racing_swaps_wins() {
        let swap = |value| Effect::Write { value: Some(value), over: Some(None) };
        assert!(judge(&[(swap(1), 0, Some(2)), (Effect::Missed(None), 1, Some(3))]));
        assert!(!judge(&[(swap(1), 0, Some(2)), (swap(2), 1, Some(3))]));
        assert!(!judge(&[(Effect::Missed(None), 0, Some(1))]));
    }
}
