//! The bytes of the state file: a header, then its place and each entry in a checksummed frame, then possibly zeros.
//!
//! ```text
//! header  "quorumd\n" | format u32 | mark u64 | CRC-32 of these
//! frame   size u32, with these 8 bytes | CRC-32 of its offset, size and entry | entry
//! ```
//!
//! The mark is a length that is known to be durable. It is rewritten after each append has been synced, and needs
//! no sync of its own. So a bad frame below the mark is damage, and one above it is an append that a power loss
//! cut short, and that nobody was told of. The header lies within one sector, which a disk writes whole or not at
//! all. Later formats keep the header as it is.
//!
//! The *place* is a number that the caller derives from what a copy of the file would not keep, such as its birth
//! time. Format 1 has none.

use crate::format1;

const MAGIC: &[u8; 8] = b"quorumd\n";
const FORMAT: u32 = 2;
const HEADER_SIZE: usize = 24;
const FRAME_OVERHEAD: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Damage {
    #[error("it is empty")]
    Empty,
    #[error("it does not begin as a quorumd state file does")]
    Header,
    #[error("it has format {0}, and this quorumd reads formats up to {FORMAT}")]
    OtherFormat(u32),
    #[error("it has {have} bytes, of {had} that were written")]
    Truncated { have: u64, had: u64 },
    #[error("the entry at byte {0} fails its checksum")]
    Entry(u64),
}

#[derive(Debug, PartialEq, Eq)]
pub struct Contents<'a> {
    pub format: u32,
    pub place: Option<u64>,
    pub entries: Vec<&'a [u8]>,
    /// Whether the last entries lie above the mark, so that their writer may not have synced them.
    pub unmarked: bool,
}

/// Where the next entry of a file goes.
#[derive(Clone, Copy, Debug)]
pub struct Journal {
    end: u64,
}

impl Journal {
    /// A whole file that holds this one entry. It must take the old file's place atomically.
    pub fn create(entry: &[u8], place: u64) -> (Self, Vec<u8>) {
        let mut journal = Self { end: HEADER_SIZE as u64 };
        let ((_, place), (_, head)) = (journal.append(&place.to_le_bytes()), journal.begin_frame(entry));
        (journal, [&journal.header(), place.as_slice(), head.as_flattened(), entry].concat())
    }

    /// The offset and the bytes that add an entry.
    pub fn append(&mut self, entry: &[u8]) -> (u64, Vec<u8>) {
        let (offset, head) = self.begin_frame(entry);
        (offset, [head.as_flattened(), entry].concat())
    }

    fn begin_frame(&mut self, entry: &[u8]) -> (u64, [[u8; 4]; 2]) {
        let offset = self.end;
        let size = u32::try_from(FRAME_OVERHEAD + entry.len()).expect("the record's limits keep entries small");
        self.end += u64::from(size);
        (offset, [size, checksum(offset, entry)].map(u32::to_le_bytes))
    }

    /// What to write at offset 0, once all appends so far are durable.
    pub fn header(&self) -> [u8; HEADER_SIZE] {
        header(FORMAT, self.end)
    }

    /// The length of the file, without any zeros after the last entry.
    pub fn end(&self) -> u64 {
        self.end
    }
}

pub fn read(file: &[u8]) -> Result<Contents<'_>, Damage> {
    if file.is_empty() {
        return Err(Damage::Empty);
    }
    let (format, mark) = read_header(file).ok_or(Damage::Header)?;
    if !(format1::FORMAT..=FORMAT).contains(&format) {
        return Err(Damage::OtherFormat(format));
    }
    if mark > file.len() as u64 {
        return Err(Damage::Truncated { have: file.len() as u64, had: mark });
    }
    let (mut entries, mut offset) = (Vec::new(), HEADER_SIZE);
    while let Some(entry) = read_frame(file, offset) {
        entries.push(entry);
        offset += FRAME_OVERHEAD + entry.len();
    }
    let end = offset as u64;
    let place = (format != format1::FORMAT && !entries.is_empty()).then(|| entries.remove(0));
    let place = place.map(<[u8; 8]>::try_from).transpose().map_err(|_| Damage::Header)?.map(u64::from_le_bytes);
    if end < mark || entries.is_empty() {
        return Err(Damage::Entry(end));
    }
    Ok(Contents { format, place, entries, unmarked: end > mark })
}

fn header(format: u32, mark: u64) -> [u8; HEADER_SIZE] {
    let mut bytes = [0; HEADER_SIZE];
    bytes[..8].copy_from_slice(MAGIC);
    bytes[8..12].copy_from_slice(&format.to_le_bytes());
    bytes[12..20].copy_from_slice(&mark.to_le_bytes());
    let sum = crc32fast::hash(&bytes[..20]);
    bytes[20..].copy_from_slice(&sum.to_le_bytes());
    bytes
}

fn read_header(file: &[u8]) -> Option<(u32, u64)> {
    let (format, rest) = file.strip_prefix(MAGIC)?.split_first_chunk()?;
    let (format, mark) = (u32::from_le_bytes(*format), u64::from_le_bytes(*rest.first_chunk()?));
    file.starts_with(&header(format, mark)).then_some((format, mark))
}

fn read_frame(file: &[u8], offset: usize) -> Option<&[u8]> {
    let (size, rest) = file.get(offset..)?.split_first_chunk()?;
    let (sum, rest) = rest.split_first_chunk()?;
    let entry = rest.get(..(u32::from_le_bytes(*size) as usize).checked_sub(FRAME_OVERHEAD)?)?;
    (checksum(offset as u64, entry) == u32::from_le_bytes(*sum)).then_some(entry)
}

/// With the offset in it, a frame that was written to the wrong place does not pass.
fn checksum(offset: u64, entry: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&offset.to_le_bytes());
    hasher.update(&(entry.len() as u64).to_le_bytes());
    hasher.update(entry);
    hasher.finalize()
}

#[cfg(test)]
mod tests {
    use super::*;

    const ENTRIES: [&[u8]; 3] = [b"snapshot", b"", b"a change"];

    fn marked_file() -> (Journal, Vec<u8>) {
        let (mut journal, mut file) = Journal::create(ENTRIES[0], 7);
        for entry in &ENTRIES[1..] {
            let (offset, frame) = journal.append(entry);
            assert_eq!(offset, file.len() as u64);
            file.extend(frame);
        }
        file[..HEADER_SIZE].copy_from_slice(&journal.header());
        (journal, file)
    }

    #[test]
    fn entries_come_back_with_or_without_zeros_after_them() {
        let (_, mut file) = marked_file();
        for zeros in [0, 1, 8, 4096] {
            file.extend(vec![0; zeros]);
            assert_eq!(
                read(&file),
                Ok(Contents { format: FORMAT, place: Some(7), entries: ENTRIES.to_vec(), unmarked: false })
            );
        }
    }

    #[test]
    fn every_flipped_bit_is_damage() {
        let (_, file) = marked_file();
        for bit in 0..file.len() * 8 {
            let mut damaged = file.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(matches!(read(&damaged), Err(Damage::Header | Damage::Entry(_))), "bit {bit}");
        }
    }

    #[test]
    fn every_truncation_and_zeroed_end_is_damage() {
        let (_, file) = marked_file();
        for length in 0..file.len() {
            let mut damaged = file[..length].to_vec();
            assert!(read(&damaged).is_err(), "cut to {length}");
            damaged.resize(file.len(), 0);
            assert!(read(&damaged).is_err(), "zeroed from {length}");
        }
    }

    #[test]
    fn a_torn_append_is_dropped_whichever_end_of_it_arrived() {
        let (mut journal, file) = marked_file();
        let (_, frame) = journal.append(b"never acknowledged");
        for cut in 1..frame.len() {
            let start = [&file, &frame[..cut]].concat();
            let end = [&file, &vec![0; cut], &frame[cut..]].concat();
            assert_eq!(read(&start).unwrap().entries, ENTRIES);
            assert_eq!(read(&end).unwrap().entries, ENTRIES);
        }
    }

    #[test]
    fn an_append_whose_mark_was_lost_is_kept() {
        let (mut journal, mut file) = marked_file();
        file.extend(journal.append(b"acknowledged").1);
        let contents = read(&file).unwrap();
        assert_eq!((contents.entries[3], contents.unmarked), (&b"acknowledged"[..], true));
    }

    #[test]
    fn a_newer_format_is_named() {
        assert_eq!(read(&header(FORMAT + 1, 0)), Err(Damage::OtherFormat(FORMAT + 1)));
    }
}
