//! A scenario's `ctl` steps, as the requests that `quorumctl` would make.

use bytes::Bytes;
use quorum::{AttrWrite, Condition, Reply, Request};
use totem::{Key, NodeId};

use super::Player;
use super::parse::{number, unreadable};
use crate::check::{Verdict, fail};
use crate::world::Action;

/// Whether the command succeeded, and what it printed, where that is the node's wording.
type Said = (bool, String);

impl Player<'_> {
    pub(super) fn control(&mut self, id: NodeId, arguments: &[&str], succeeds: bool) -> Verdict {
        let (arguments, wanted) = match arguments {
            [arguments @ .., "=>", wanted] => (arguments, *wanted),
            _ => (arguments, ""),
        };
        let (flags, words): (Vec<&str>, Vec<&str>) = arguments.iter().partition(|word| word.starts_with("--"));
        match self.run_command(id, &words, &flags)? {
            (succeeded, said) if succeeded == succeeds && said.contains(wanted) => Ok(()),
            (succeeded, said) => {
                fail("scenario", format!("{}: {said}", if succeeded { "succeeded" } else { "failed" }))
            }
        }
    }

    fn run_command(&mut self, id: NodeId, words: &[&str], flags: &[&str]) -> Verdict<Said> {
        let (now, host) = (self.world.now(), &self.world.cluster.hosts[id]);
        let flag = |name| flags.contains(&name);
        let write = |key: &str, value: Option<&str>| {
            let value = value.map(|value| Bytes::copy_from_slice(value.as_bytes()));
            Request::Write(AttrWrite { key: key.into(), value, only_if: Condition::Always })
        };
        let request = match *words {
            ["attr", "set", key, value] => write(key, Some(value)),
            ["attr", "del", key] => write(key, None),
            ["attr", "get", key] => Request::Get { key: key.into(), stale: flag("--stale") },
            ["attr", "list"] => Request::List { stale: flag("--stale") },
            ["add", added, ..] => {
                let id = number(added)?;
                Request::Add { id, spec: host.file.spec(id, &self.world.cluster.network.layout) }
            }
            ["remove", node] => Request::Remove { id: node_named(node)? },
            ["votes", node, votes] => Request::SetVotes { id: node_named(node)?, votes: number(votes)? },
            ["expected-votes", votes] => Request::SetExpectedVotes { votes: number(votes)?, force: flag("--force") },
            ["reload"] => self.world.reload_request(id, flag("--dry-run"), false),
            ["leave"] if flag("--cancel") => Request::CancelLeave,
            ["leave"] => Request::Leave,
            ["step-down"] => Request::StepDown,
            ["found"] => Request::Found,
            ["unblock"] => Request::Unblock,
            ["key", "rotate"] => Request::RotateKey(Key::from_material(&now.to_le_bytes())),
            ["status" | "why"] => return Ok((host.is_up() && host.quorate(now).is_some(), self.describe(id))),
            ["ok-to-stop", ref nodes @ ..] => {
                let stopped = nodes.iter().map(|node| node_named(node)).collect::<Verdict<Vec<_>>>()?;
                let outlasts = host.daemon.as_ref().is_some_and(|d| d.node.outlasts(host.clock.read(now), &stopped));
                return Ok((outlasts, String::new()));
            }
            ["reset"] => {
                let is_down = host.daemon.is_none();
                return self.world.apply(Action::Reset(id)).map(|()| (is_down, String::new()));
            }
            _ => return unreadable(&words.join(" ")),
        };
        let awaits_exit = matches!(request, Request::Leave) && !flag("--no-wait");
        let said = self.call(id, request)?;
        if said.0 && awaits_exit {
            self.await_exit(id)?;
        }
        Ok(said)
    }

    fn call(&mut self, id: NodeId, request: Request) -> Verdict<Said> {
        let Some(number) = self.world.ask(id, request)? else { return Ok((false, "no daemon".into())) };
        let answer = self.await_some(|world| match world.answers.remove(&number) {
            None if world.cluster.hosts[id].daemon.is_some() => None,
            answer => Some(answer),
        })?;
        let text = |value: &[u8]| String::from_utf8_lossy(value).into_owned();
        Ok(match answer {
            None => (false, "the daemon ended".into()),
            Some(Err(refusal)) => (false, refusal.message),
            Some(Ok(Reply::Attr(attr))) => (attr.is_some(), attr.map(|attr| text(&attr.value)).unwrap_or_default()),
            Some(Ok(Reply::Attrs(all))) => (
                true,
                all.iter().map(|it| format!("{} {}\n", it.key(), text(it.value().unwrap_or_default()))).collect(),
            ),
            Some(Ok(Reply::Written { .. })) => (true, String::new()),
            Some(Ok(Reply::Done(lines))) => (true, lines.join("\n")),
        })
    }
}

/// Hosts go by their id, or by a name such as `n3`.
fn node_named(word: &str) -> Verdict<NodeId> {
    number(word.strip_prefix('n').unwrap_or(word))
}
