//! The history file: a line with the format's version, then an entry a line. It grows by appends, and is rewritten
//! when it has reached twice what is kept. A torn or damaged line costs only itself.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::fcntl::OFlag;
use serde::Deserialize;
use tracing::warn;

use super::buffer::{HistoryBuffer, MAX_BYTES, MAX_ENTRIES};

pub const FILE: &str = "history";
const FORMAT: u32 = 1;
const MAX_FILE: usize = 4 * MAX_BYTES;

#[derive(Deserialize)]
struct Header {
    history_format: u32,
}

pub struct Contents {
    pub buffer: HistoryBuffer,
    pub damaged_lines: usize,
    /// `None` unless the file can take an append.
    size: Option<Size>,
}

#[derive(Clone, Copy, Default)]
struct Size {
    bytes: usize,
    lines: usize,
}

impl Size {
    fn with<'a>(self, lines: impl Iterator<Item = &'a str>) -> Self {
        lines.fold(self, |size, line| Self { bytes: size.bytes + line.len() + 1, lines: size.lines + 1 })
    }
}

/// The error is `InvalidData` for a file that this version must leave as it is.
pub fn read(path: &Path) -> io::Result<Contents> {
    // Root reads this in a folder that the daemon's user controls, so no pipe is awaited.
    let file = OpenOptions::new().read(true).custom_flags(OFlag::O_NONBLOCK.bits()).open(path)?;
    let mut bytes = Vec::new();
    file.take(MAX_FILE as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > MAX_FILE {
        return Err(io::Error::new(ErrorKind::InvalidData, format!("it is over {MAX_FILE} bytes long")));
    }
    let text = String::from_utf8_lossy(&bytes);
    let format = text.lines().next().and_then(|line| serde_json::from_str(line).ok());
    let format = format.map(|Header { history_format }| history_format);
    if let Some(other) = format.filter(|format| *format != FORMAT) {
        let problem = format!("it has format {other}, from another version of quorumd; this one reads {FORMAT}");
        return Err(io::Error::new(ErrorKind::InvalidData, problem));
    }
    let mut buffer = HistoryBuffer::default();
    let damaged_lines = text.lines().skip(format.is_some().into()).filter(|line| !buffer.restore(line)).count();
    let sound = format.is_some() && damaged_lines == 0 && text.ends_with('\n');
    Ok(Contents { buffer, damaged_lines, size: sound.then(|| Size::default().with(text.lines())) })
}

pub struct Writer {
    path: PathBuf,
    /// `None` when the next write must replace the file.
    size: Option<Size>,
}

pub enum Batch {
    Append(Vec<Arc<str>>),
    Replace(Vec<Arc<str>>),
}

impl Writer {
    /// No state of the file keeps the daemon from starting.
    pub fn open(path: PathBuf) -> (Self, HistoryBuffer) {
        let (buffer, size) = match read(&path) {
            Ok(Contents { buffer, size, .. }) => (buffer, size),
            Err(cause) => {
                let aside = path.with_extension("old");
                if cause.kind() != ErrorKind::NotFound && fs::rename(&path, &aside).is_ok() {
                    warn!("cannot read {}: {cause}; it is kept as {}", path.display(), aside.display());
                }
                (HistoryBuffer::default(), None)
            }
        };
        (Self { path, size }, buffer)
    }

    /// It does no I/O, as the buffer is locked.
    pub fn next_batch(&self, buffer: &mut HistoryBuffer) -> Batch {
        match self.size {
            Some(size) if size.bytes < 2 * MAX_BYTES && size.lines < 2 * MAX_ENTRIES => {
                Batch::Append(buffer.take_lines(false))
            }
            _ => {
                let header = format!("{{\"history_format\":{FORMAT}}}").into();
                Batch::Replace([header].into_iter().chain(buffer.take_lines(true)).collect())
            }
        }
    }

    /// Returns once it is durable.
    pub fn write(&mut self, batch: Batch) -> io::Result<()> {
        let before = self.size.take().unwrap_or_default();
        self.size = Some(match batch {
            Batch::Append(lines) if lines.is_empty() => before,
            Batch::Append(lines) => {
                write_through(OpenOptions::new().append(true), &self.path, &lines)?;
                before.with(lines.iter().map(Arc::as_ref))
            }
            Batch::Replace(lines) => {
                let draft = self.path.with_extension("new");
                write_through(OpenOptions::new().write(true).create(true).truncate(true), &draft, &lines)?;
                fs::rename(draft, &self.path)?;
                File::open(self.path.with_file_name("."))?.sync_all()?;
                Size::default().with(lines.iter().map(Arc::as_ref))
            }
        });
        Ok(())
    }
}

fn write_through(options: &mut OpenOptions, path: &Path, lines: &[Arc<str>]) -> io::Result<()> {
    let mut file = BufWriter::new(options.mode(0o600).custom_flags(OFlag::O_NOFOLLOW.bits()).open(path)?);
    lines.iter().try_for_each(|line| writeln!(file, "{line}"))?;
    file.into_inner()?.sync_data()
}

#[cfg(test)]
mod tests {
    use quorumd_ipc::{HistoryEntry, HistoryEvent};

    use super::*;

    /// One run of a daemon, which writes these entries in batches of 500.
    fn run(path: &Path, times: std::ops::Range<u64>) -> Vec<u64> {
        let (mut writer, mut buffer) = Writer::open(path.to_owned());
        for batch in Vec::from_iter(times).chunks(500) {
            batch
                .iter()
                .for_each(|&time_ms| buffer.add(&HistoryEntry { time_ms, event: HistoryEvent::Missed { count: 1 } }));
            writer.write(writer.next_batch(&mut buffer)).unwrap();
        }
        let contents = read(path).unwrap();
        assert_eq!(contents.damaged_lines, 0);
        contents.buffer.last(None).entries.iter().map(|entry| entry.time_ms).collect()
    }

    #[test]
    fn a_file_torn_anywhere_keeps_its_whole_lines() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(FILE);
        run(&path, 0..2);
        let whole = fs::read(&path).unwrap();
        for length in (0..whole.len()).step_by(7).chain([whole.len() - 1]) {
            fs::write(&path, &whole[..length]).unwrap();
            let kept = whole[..length].iter().filter(|&&byte| byte == b'}').count().saturating_sub(1) as u64;
            assert_eq!(run(&path, 9..10), Vec::from_iter((0..kept).chain([9])));
        }
    }

    #[test]
    fn the_file_stays_bounded() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(FILE);
        assert_eq!(run(&path, 0..6000), Vec::from_iter(5000..6000));
        assert!(fs::read_to_string(path).unwrap().lines().count() <= 2 * MAX_ENTRIES + 500);
    }

    #[test]
    fn another_format_is_set_aside_whole() {
        let folder = tempfile::tempdir().unwrap();
        let (path, future) = (folder.path().join(FILE), "{\"history_format\":2}\nnews\n");
        fs::write(&path, future).unwrap();
        assert!(read(&path).is_err_and(|error| error.to_string().contains("format 2")));
        assert_eq!(run(&path, 0..1), [0]);
        assert_eq!(fs::read_to_string(path.with_extension("old")).unwrap(), future);
    }
}
