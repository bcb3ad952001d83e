//! TOML text to a tree.

use std::collections::BTreeSet;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::diagnostic::{Problem, Span};
use super::tree::{Item, Value};
use super::value::parse_bool;

/// The items at the top of the file. Beyond TOML, a bare `yes`, `Off` or `TRUE` is taken for what it says.
pub fn parse(text: &str) -> Result<Vec<Item>, Problem> {
    let (table, errors) = DeTable::parse_recoverable(text);
    let mut bare_booleans = BTreeSet::new();
    for error in errors {
        let word = error.span().map(|span| word_around(text, span.start));
        match word {
            Some(word) if parse_bool(&text[word.clone()]).is_some() && is_whole_value(text, &word) => {
                bare_booleans.insert(word.start);
            }
            _ => return Err(explain(text, &error)),
        }
    }
    Ok(Converter { text, bare_booleans }.table(table.get_ref()))
}

fn word_around(text: &str, at: usize) -> Span {
    let ends_word = |c: char| c.is_ascii_whitespace() || "=,[]{}#".contains(c);
    let Some((before, after)) = text.split_at_checked(at) else { return 0..0 };
    before.trim_end_matches(|c| !ends_word(c)).len()..at + after.find(ends_word).unwrap_or(after.len())
}

fn is_whole_value(text: &str, word: &Span) -> bool {
    let after = text[word.end..].trim_start_matches([' ', '\t']);
    text[..word.start].trim_end_matches([' ', '\t']).ends_with('=')
        && (after.is_empty() || after.starts_with(['\r', '\n', '#', ',', '}']))
}

fn explain(text: &str, error: &toml::de::Error) -> Problem {
    let span = error.span().unwrap_or(0..0);
    let word = word_around(text, span.start);
    let (before, after) = text.split_at(word.start);
    let lead = before.rsplit('\n').next().unwrap_or_default();
    let line = format!("{lead}{}", after.lines().next().unwrap_or_default());
    let bare = &text[word.clone()];
    let message = error.message();
    let help = if line.contains('\r') {
        "end lines with LF or CRLF, not with a lone carriage return".to_owned()
    } else if line.contains(['“', '”', '‘', '’', '„']) {
        "replace the curly quotes with straight ones: \"".to_owned()
    } else if let Some(space) = line.chars().find(|c| c.is_whitespace() && !c.is_ascii()) {
        format!("replace the non-breaking or wide space (U+{:04X}) with a plain one", u32::from(space))
    } else if message.contains("duplicate") {
        "keep one of the two; each node has a [[node]] of its own, with double brackets".to_owned()
    } else if line.trim_start().starts_with([';', '/']) {
        "start a comment with #".to_owned()
    } else if line.contains(':') && !line.contains(['=', '"']) {
        "write `key = value`, with `=` in place of `:`".to_owned()
    } else if lead.contains('=') && !bare.is_empty() && !line.contains(['"', '\'']) {
        let problem = Problem::new(format!("`{bare}` is not a TOML value"), format!("put text in quotes: \"{bare}\""));
        return problem.at(word);
    } else {
        "write TOML, such as `name = \"web\"` or `addresses = [\"192.0.2.1\"]`, one key a line".to_owned()
    };
    Problem::new(message, help).at(span)
}

struct Converter<'a> {
    text: &'a str,
    bare_booleans: BTreeSet<usize>,
}

impl Converter<'_> {
    fn table(&self, table: &DeTable<'_>) -> Vec<Item> {
        let mut items: Vec<Item> =
            table.iter().map(|(key, value)| self.item(&key.get_ref().to_lowercase(), key.span(), value)).collect();
        items.sort_by_key(|item| item.key_span.start);
        items
    }

    fn item(&self, key: &str, key_span: Span, value: &Spanned<DeValue<'_>>) -> Item {
        let span = value.span();
        let as_written = || Value::Text(self.text.get(span.clone()).unwrap_or_default().to_owned());
        let value = match value.get_ref() {
            _ if self.bare_booleans.contains(&span.start) => as_written(),
            DeValue::String(text) => Value::Text(text.to_string()),
            DeValue::Integer(integer) => i128::from_str_radix(integer.as_str(), integer.radix())
                .map_or_else(|_| as_written(), |number| Value::Text(number.to_string())),
            DeValue::Float(_) | DeValue::Boolean(_) | DeValue::Datetime(_) => as_written(),
            DeValue::Array(items) => {
                Value::List(items.iter().map(|item| self.item(key, key_span.clone(), item)).collect())
            }
            DeValue::Table(table) => Value::Table(self.table(table)),
        };
        // The cap keeps a long key above a long list from taking memory by their product.
        Item { key: key.chars().take(64).collect(), key_span, span, value }
    }
}
