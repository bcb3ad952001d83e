//! The syntax of corosync.conf: `name {`, `key: value` and `}`, one a line.

use std::cell::Cell;

use crate::diagnostic::{Problem, Span};
use crate::tree::{Item, Value};

/// Corosync's own limit on a key's full name, which also bounds the nesting.
const MAX_PATH: usize = 255;

/// A `key: value` line, or a section that holds nothing.
#[derive(Debug)]
pub struct Entry {
    /// In lower case, such as `totem.interface.mcastport`.
    pub path: String,
    pub value: String,
    pub span: Span,
    /// Whether a comment was cut from the value; corosync would have kept it.
    pub had_comment: bool,
    carried: Cell<bool>,
}

impl Entry {
    pub fn key(&self) -> &str {
        self.path.rsplit('.').next().unwrap_or_default()
    }

    /// The value, to be carried over. Entries that are never taken are reported as dropped.
    pub fn take(&self) -> Item {
        self.take_as(self.key())
    }

    pub fn take_as(&self, key: &str) -> Item {
        self.carried.set(true);
        Item::new(key, self.span.clone(), Value::Text(self.value.clone()))
    }

    pub fn is_carried(&self) -> bool {
        self.carried.get()
    }
}

#[derive(Debug)]
struct Section {
    path: String,
    span: Span,
    entries: std::ops::Range<usize>,
}

#[derive(Debug, Default)]
pub struct Conf {
    pub entries: Vec<Entry>,
    sections: Vec<Section>,
}

/// One section, with all that is nested in it.
#[derive(Clone, Copy)]
pub struct Block<'a> {
    path: &'a str,
    pub span: &'a Span,
    entries: &'a [Entry],
}

/// The last of the entries with this path: as in corosync, it overrides the others.
fn last<'a>(entries: &'a [Entry], path: &str) -> Option<&'a Entry> {
    entries.iter().filter(|entry| entry.path == path).reduce(|overridden, entry| {
        overridden.carried.set(true);
        entry
    })
}

impl<'a> Block<'a> {
    pub fn get(&self, key: &str) -> Option<&'a Entry> {
        last(self.entries, &format!("{}.{key}", self.path))
    }

    pub fn all(&self, key: &str) -> impl Iterator<Item = &'a Entry> + use<'a> {
        let path = format!("{}.{key}", self.path);
        self.entries.iter().filter(move |entry| entry.path == path)
    }
}

/// A line without its comment and the spaces around it.
fn content(line: &str) -> &str {
    let starts_comment = |&(at, _): &(usize, &str)| line[..at].chars().next_back().is_none_or(char::is_whitespace);
    line[..line.match_indices('#').find(starts_comment).map_or(line.len(), |(at, _)| at)].trim()
}

/// Whether some line opens a section the way corosync does, which no line of TOML can.
pub fn is_corosync_conf(text: &str) -> bool {
    let is_name = |name: &str| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphabetic());
    let mut openings = text.lines().filter_map(|line| content(line).split_once('{'));
    openings.any(|(name, _)| is_name(name.trim_end_matches([':', ' ', '\t'])))
}

impl Conf {
    pub fn get(&self, path: &str) -> Option<&Entry> {
        last(&self.entries, path)
    }

    pub fn blocks<'a>(&'a self, path: &'a str) -> impl Iterator<Item = Block<'a>> {
        let sections = self.sections.iter().filter(move |section| section.path == path);
        sections.map(move |section| Block {
            path,
            span: &section.span,
            entries: &self.entries[section.entries.clone()],
        })
    }

    pub fn parse(text: &str) -> Result<Self, Problem> {
        let mut conf = Self::default();
        let mut open: Vec<Section> = Vec::new();
        let mut offset = 0;
        for raw in text.split_inclusive(['\n', '\r']) {
            let line = content(raw);
            let start = offset + raw.len() - raw.trim_start().len();
            offset += raw.len();
            if !line.is_empty() {
                let span = start..start + line.len();
                conf.add_line(line, span.clone(), line != raw.trim(), &mut open).map_err(|problem| problem.at(span))?;
            }
        }
        match open.pop() {
            Some(Section { path, span, .. }) => {
                Err(Problem::new(format!("the section `{path}` is never closed"), "add its `}`").at(span))
            }
            None => Ok(conf),
        }
    }

    fn add_line(&mut self, line: &str, span: Span, had_comment: bool, open: &mut Vec<Section>) -> Result<(), Problem> {
        let malformed = || {
            let help = "write `name {`, `key: value` or `}`, each on a line of its own";
            Problem::new("this line neither opens a section, closes one nor sets a key", help)
        };
        let path_to = |name: &str| {
            let name = name.trim_end_matches(|c: char| c == ':' || c.is_whitespace()).to_lowercase();
            if name.is_empty() || name.contains(['{', '}', '=', ':']) {
                return Err(malformed());
            }
            let path = open.last().map_or_else(|| name.clone(), |parent| format!("{}.{name}", parent.path));
            let too_long = || Problem::new(format!("this key's full name is over {MAX_PATH} bytes"), "nest it less");
            if path.len() > MAX_PATH { Err(too_long()) } else { Ok(path) }
        };
        let entry =
            |path, value: &str, span| Entry { path, value: value.into(), span, had_comment, carried: false.into() };
        let here = self.entries.len();
        if let Some(name) = line.strip_suffix('{') {
            open.push(Section { path: path_to(name)?, span, entries: here..here });
        } else if let Some((key, value)) = line.split_once(':') {
            let value = value.trim_start();
            self.entries.push(entry(path_to(key)?, value, span.end - value.len()..span.end));
        } else if line == "}" {
            let mut section = open.pop().ok_or_else(|| Problem::new("this `}` closes nothing", "remove it"))?;
            if section.entries.start == here {
                self.entries.push(entry(section.path.clone(), "", section.span.clone()));
            }
            section.entries.end = here;
            self.sections.push(section);
        } else {
            return Err(malformed());
        }
        Ok(())
    }
}
