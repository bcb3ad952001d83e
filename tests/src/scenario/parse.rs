//! The words of a scenario file; `tests/lab/README.md` has the language.

use std::str::FromStr;
use std::time::Duration;

use quorum::{Options, Status, TieBreaker};
use totem::NodeId;

use crate::check::{Verdict, fail};
use crate::node;
use crate::setup::{File, Layout};

pub fn unreadable<T>(what: &str) -> Verdict<T> {
    fail("scenario", format!("cannot read `{what}`"))
}

pub fn number<T: FromStr>(word: &str) -> Verdict<T> {
    word.parse().or_else(|_| unreadable(word))
}

pub fn seconds(word: &str) -> Verdict<Duration> {
    Duration::try_from_secs_f64(number(word)?).or_else(|_| unreadable(word))
}

/// `1-3,7`
pub fn ids(word: &str) -> Verdict<Vec<NodeId>> {
    let mut ids = Vec::new();
    for span in word.split(',') {
        let (first, last) = span.split_once('-').unwrap_or((span, span));
        ids.extend((number::<NodeId>(first)?.get() as usize..=number(last)?).map(node));
    }
    ids.sort();
    Ok(ids)
}

fn pair(word: &str) -> Verdict<(&str, &str)> {
    word.split_once('=').map_or_else(|| unreadable(word), Ok)
}

/// What the set-up lines have said about one host.
#[derive(Clone, Debug)]
pub struct Setup {
    pub layout: Layout,
    pub permits: bool,
    file: File,
    listed: Option<Vec<NodeId>>,
    tie_breaker: TieBreaker,
    window: Duration,
}

impl Default for Setup {
    fn default() -> Self {
        let (tie_breaker, window) = (TieBreaker::Lowest, Duration::from_secs(10));
        Self { layout: Layout::new(3), permits: true, file: File::new(0), listed: None, tie_breaker, window }
    }
}

impl Setup {
    /// Applies a set-up line; false if the line is a step instead.
    pub fn change(&mut self, words: &[&str]) -> Verdict<bool> {
        let options = &mut self.file.options;
        match *words {
            ["nodes", count] => self.layout.hosts = number(count)?,
            ["transport", kind] => self.layout.multicast = kind == "multicast",
            ["listed", "none"] => self.file.listed = None,
            ["listed", nodes] => self.listed = Some(ids(nodes)?),
            ["links", count] => self.layout.links = number(count)?,
            ["no-permits"] => self.permits = false,
            ["full-mesh"] => options.full_mesh = true,
            ["ipv6"] => self.layout.ipv6 = true,
            ["token", "default"] => options.token_timeout = Options::default().token_timeout,
            ["token", milliseconds] => options.token_timeout = Duration::from_millis(number(milliseconds)?),
            ["votes", ref pairs @ ..] => {
                for word in pairs {
                    let (id, votes) = pair(word)?;
                    self.file.votes.insert(number(id)?, number(votes)?);
                }
            }
            ["witness", nodes] => self.file.witnesses = ids(nodes)?.into_iter().collect(),
            ["quorum", ref pairs @ ..] => pairs.iter().try_for_each(|word| self.set_option(word))?,
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn set_option(&mut self, word: &str) -> Verdict {
        let (options, (key, value)) = (&mut self.file.options, pair(word)?);
        let on = value == "1";
        match (key, value) {
            ("expected_votes", _) => options.expected_votes = Some(number(value)?),
            ("auto_tie_breaker", _) => options.tie_breaker = on.then_some(TieBreaker::Lowest),
            ("auto_tie_breaker_node", "lowest") => self.tie_breaker = TieBreaker::Lowest,
            ("auto_tie_breaker_node", "highest") => self.tie_breaker = TieBreaker::Highest,
            ("auto_tie_breaker_node", _) => {
                self.tie_breaker = TieBreaker::List(value.split(',').map(number).collect::<Verdict<_>>()?);
            }
            ("last_man_standing", _) => options.last_man_standing = on.then_some(self.window),
            ("last_man_standing_window", _) => self.window = Duration::from_millis(number(value)?),
            ("stop_grace", _) => options.stop_grace = Duration::from_millis(number(value)?),
            ("wait_for_all", _) => options.wait_for_all = Some(on),
            ("two_node", _) => options.two_node = on,
            ("allow_downscale", _) => options.allow_downscale = on,
            ("expected_votes_tracking", _) => {}
            _ => return unreadable(word),
        }
        Ok(())
    }

    pub fn file(&self) -> File {
        let mut file = self.file.clone();
        let everyone = || (1..=self.layout.hosts).map(node).collect();
        file.listed = file.listed.map(|_| self.listed.clone().unwrap_or_else(everyone).into_iter().collect());
        file.options.tie_breaker = file.options.tie_breaker.map(|_| self.tie_breaker.clone());
        file.options.last_man_standing = file.options.last_man_standing.map(|_| self.window);
        file
    }
}

/// Whether a node's answer, or its silence, meets a condition.
pub fn meets(status: Option<&Status>, condition: &str) -> Verdict<bool> {
    let Some(status) = status else { return Ok(condition == "down") };
    let leader = status.lease.and_then(|lease| lease.leader);
    Ok(match condition.split_once('=').unwrap_or((condition, "")) {
        ("down", _) => false,
        ("quorate", _) => status.lease.is_some(),
        ("inquorate", _) => status.lease.is_none(),
        ("members", members) => status.ring.ids().eq(ids(members)?),
        ("expected", votes) => status.expected_votes == number(votes)?,
        ("total", votes) => status.total_votes == number(votes)?,
        ("quorum", votes) => status.quorum == number(votes)?,
        ("leader", "any") => leader.is_some(),
        ("leader", "none") => leader.is_none(),
        ("leader", id) => leader == Some(number(id)?),
        _ => return unreadable(condition),
    })
}
