//! Errors and warnings that give the file, the line, the cause and the fix.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

use annotate_snippets::{AnnotationKind, Group, Level, Origin, Renderer, Snippet};
use serde::Serialize;

const MAX_FILE: usize = 4 << 20;
/// An unbroken run of letters and digits this long may be a key, and is not shown.
const KEY_LIKE: usize = 40;
const MAX_MESSAGE_CHARS: usize = 2000;

/// Bytes of a [`Source`].
pub type Span = Range<usize>;

/// What is wrong and what to do, not yet tied to a file.
#[derive(Clone, Debug)]
pub struct Problem {
    message: String,
    help: String,
    span: Option<Span>,
    /// The earlier text that this conflicts with, and what to say of it.
    earlier: Option<(Span, String)>,
}

impl Problem {
    pub fn new(message: impl Into<String>, help: impl Into<String>) -> Self {
        Self { message: message.into(), help: help.into(), span: None, earlier: None }
    }

    pub fn at(self, span: impl Into<Option<Span>>) -> Self {
        Self { span: span.into(), ..self }
    }

    pub fn after(self, span: Span, label: impl Into<String>) -> Self {
        Self { earlier: Some((span, label.into())), ..self }
    }

    pub fn error_in(self, path: &Path) -> Error {
        Source::new(path, "").error(self.at(None))
    }

    pub fn warning_in(self, path: &Path) -> Diagnostic {
        Source::new(path, "").warning(self.at(None))
    }
}

/// Displays over several lines, with the text at fault.
#[derive(Clone, Debug, Serialize)]
pub struct Diagnostic {
    pub file: String,
    pub line: Option<usize>,
    pub message: String,
    pub help: String,
    #[serde(skip)]
    rendered: String,
}

impl Diagnostic {
    /// For logs and socket answers.
    pub fn one_line(&self) -> String {
        let line = self.line.map(|line| format!(":{line}")).unwrap_or_default();
        format!("{}{line}: {}; {}", self.file, self.message, self.help)
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.rendered)
    }
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub Box<Diagnostic>);

impl Error {
    pub fn one_line(&self) -> String {
        self.0.one_line()
    }

    /// For a caller that can carry on. It keeps the file's name, but not the line.
    pub fn into_warning(self) -> Diagnostic {
        Problem::new(self.0.message, self.0.help).warning_in(Path::new(&self.0.file))
    }
}

/// Reads a file, but no more than one byte beyond `limit`.
pub fn read_up_to(file: &File, limit: usize, bytes: &mut Vec<u8>) -> io::Result<usize> {
    file.take(limit as u64 + 1).read_to_end(bytes)
}

/// A file's name and text.
pub struct Source {
    pub path: PathBuf,
    pub text: String,
}

impl Source {
    pub fn new(path: &Path, text: &str) -> Self {
        Self { path: path.to_owned(), text: text.trim_start_matches('\u{feff}').to_owned() }
    }

    /// Bytes that are not UTF-8 do no harm in a comment; the reader refuses them in a value.
    pub fn read(path: &Path) -> Result<Self, Error> {
        let mut bytes = Vec::new();
        let problem = match File::open(path).and_then(|file| read_up_to(&file, MAX_FILE, &mut bytes)) {
            Err(error) => {
                let help = match error.kind() {
                    io::ErrorKind::PermissionDenied => "let this user read it; a config holds no secret",
                    _ => "check the path; `quorumctl init` writes a first config",
                };
                Problem::new(format!("cannot read the config: {error}"), help)
            }
            Ok(length) if length > MAX_FILE => {
                Problem::new(format!("the config is larger than {} MiB", MAX_FILE >> 20), "check the path")
            }
            Ok(_) if bytes.contains(&0) => {
                Problem::new("the config is not UTF-8 text: it is UTF-16, or binary", "save it as UTF-8")
            }
            Ok(_) => return Ok(Self::new(path, &String::from_utf8_lossy(&bytes))),
        };
        Err(problem.error_in(path))
    }

    pub fn error(&self, problem: Problem) -> Error {
        Error(Box::new(self.render(Level::ERROR, problem)))
    }

    pub fn warning(&self, problem: Problem) -> Diagnostic {
        self.render(Level::WARNING, problem)
    }

    fn line_of(&self, span: &Span) -> usize {
        1 + self.text.bytes().take(span.start).filter(|&byte| byte == b'\n').count()
    }

    /// The part of `span` that is on its first line, on character boundaries.
    fn first_line(&self, span: &Span) -> Span {
        let boundary = |at: usize| (0..=at.min(self.text.len())).rfind(|&at| self.text.is_char_boundary(at));
        let start = boundary(span.start).unwrap_or(0);
        let end = boundary(span.end).unwrap_or(0).max(start);
        start..self.text[start..end].find(['\r', '\n']).map_or(end, |length| start + length)
    }

    fn render(&self, level: Level<'_>, problem: Problem) -> Diagnostic {
        let file = printable(&self.path.to_string_lossy());
        let message = printable(&hide_keys(&problem.message));
        let help = printable(&hide_keys(&problem.help));
        let mut group = Group::with_title(level.primary_title(&message));
        if let Some(span) = &problem.span {
            let mut mark = AnnotationKind::Primary.span(self.first_line(span));
            if let Some((earlier, label)) = &problem.earlier {
                mark = mark.label(printable(&format!("{label}, on line {}", self.line_of(earlier))));
            }
            group = group.element(Snippet::source(hide_keys(&self.text)).path(&file).annotation(mark));
        } else {
            group = group.element(Origin::path(&file));
        }
        let rendered = Renderer::plain().render(&[group.element(Level::HELP.message(&help))]);
        let rendered = rendered.lines().map(escape_controls).collect::<Vec<_>>().join("\n").replace("\n-->", "\n -->");
        Diagnostic { line: problem.span.map(|span| self.line_of(&span)), file, message, help, rendered }
    }
}

fn escape_controls(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() }).collect()
}

fn printable(text: &str) -> String {
    match text.char_indices().nth(MAX_MESSAGE_CHARS) {
        Some((end, _)) => escape_controls(&text[..end]) + "...",
        None => escape_controls(text),
    }
}

/// Keeps every offset. A key that was pasted into a config, or given in its place, must not reach a log.
fn hide_keys(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for piece in text.split_inclusive(|c: char| !c.is_ascii_alphanumeric()) {
        let run = piece.bytes().take_while(u8::is_ascii_alphanumeric).count();
        let hidden = if run >= KEY_LIKE { run } else { 0 };
        shown.extend(std::iter::repeat_n('*', hidden));
        shown.push_str(&piece[hidden..]);
    }
    shown
}

/// Joins the first few of `items`, and counts the rest.
pub fn some_of(items: impl IntoIterator<Item = impl fmt::Display>) -> String {
    let mut items = items.into_iter();
    let shown = items.by_ref().take(8).map(|item| item.to_string()).collect::<Vec<_>>().join(", ");
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
