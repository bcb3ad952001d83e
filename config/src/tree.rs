//! A config as tables, lists and text, each with its place in the file.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::diagnostic::{Problem, Span};
use super::value;

#[derive(Clone, Debug)]
pub struct Item {
    /// The key that it stands under, in lower case; the items of a list share the list's.
    pub key: String,
    pub key_span: Span,
    pub span: Span,
    pub value: Value,
}

#[derive(Clone, Debug)]
pub enum Value {
    /// Any single value. The key decides what it means, so `1`, `"1"` and `true` can all be true.
    Text(String),
    List(Vec<Item>),
    Table(Vec<Item>),
}

impl Item {
    pub fn new(key: &str, span: Span, value: Value) -> Self {
        Self { key: key.to_owned(), key_span: span.clone(), span, value }
    }

    pub fn problem(&self, message: impl Into<String>, help: impl Into<String>) -> Problem {
        Problem::new(message, help).at(self.span.clone())
    }

    pub fn text(&self) -> Result<&str, Problem> {
        let key = &self.key;
        match &self.value {
            Value::Text(text) if text.contains(char::REPLACEMENT_CHARACTER) => {
                Err(self.problem(format!("`{key}` is not UTF-8 text"), "save the file in the UTF-8 encoding"))
            }
            Value::Text(text) => Ok(text.trim()),
            Value::List(_) | Value::Table(_) => {
                Err(self.problem(format!("`{key}` takes a single value here"), "remove the brackets"))
            }
        }
    }

    /// Reads the text with a parser whose errors are the cause alone.
    pub fn parsed<T>(&self, help: &str, parse: impl FnOnce(&str) -> Result<T, String>) -> Result<T, Problem> {
        parse(self.text()?).map_err(|cause| self.problem(format!("bad `{}`: {cause}", self.key), help))
    }

    pub fn boolean(&self) -> Result<bool, Problem> {
        self.parsed("write true or false", |text| {
            value::parse_bool(text).ok_or_else(|| format!("{text:?} is neither true nor false"))
        })
    }

    pub fn number(&self, range: RangeInclusive<u32>) -> Result<u32, Problem> {
        let help = format!("write a whole number from {} to {}", range.start(), range.end());
        self.parsed(&help, |text| match text.parse::<i128>() {
            Ok(number) => {
                u32::try_from(number).ok().filter(|n| range.contains(n)).ok_or(format!("{number} is out of range"))
            }
            Err(_) => Err(format!("{text:?} is not a whole number")),
        })
    }

    pub fn duration(&self, range: RangeInclusive<Duration>) -> Result<Duration, Problem> {
        let [least, most] = [*range.start(), *range.end()].map(value::format_duration);
        let help = format!("write a time from \"{least}\" to \"{most}\"; a bare number counts milliseconds");
        self.parsed(&help, |text| match value::parse_duration(text)? {
            duration if range.contains(&duration) => Ok(duration),
            duration => Err(format!("{} is out of range", value::format_duration(duration))),
        })
    }

    /// A single value counts as a list of one.
    pub fn list(&self) -> &[Item] {
        match &self.value {
            Value::List(items) => items,
            Value::Text(_) | Value::Table(_) => std::slice::from_ref(self),
        }
    }
}

/// The known word that `word` is most likely a slip for.
pub fn nearest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word: String = word.chars().take(64).collect();
    let scored = known.into_iter().map(|candidate| (strsim::jaro_winkler(&word, candidate), candidate));
    scored.filter(|(score, _)| *score > 0.75).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, candidate)| candidate)
}
