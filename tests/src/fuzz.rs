//! Seeded mutation fuzzing. Random schedules supply real packets and state files, and real nodes take the mutants.

use std::env;
use std::time::Duration;

use fastrand::Rng;
use quorum::{Stored, journal};
use totem::Key;
use totem::seal::{HEADER, Realm, TAG};

use crate::random::{self, Dice};
use crate::setup::{CLUSTER_NAME, File};
use crate::sweep::{Outcome, Sweep};
use crate::timeline::Detail;
use crate::world::Meddler;

/// So many seeds, or as many as fit in `FUZZ_SECONDS`; from `FUZZ_FROM` on.
pub fn sweep(brief: u64) -> Sweep {
    let setting = |name| env::var(name).ok().map(|text| text.parse::<u64>().expect("a whole number"));
    let (from, time_limit) = (setting("FUZZ_FROM").unwrap_or(0), setting("FUZZ_SECONDS").map(Duration::from_secs));
    let end = if time_limit.is_some() { u64::MAX } else { from + brief };
    Sweep { seeds: from..end, jobs: 1, time_limit, until: vec![String::new()] }
}

/// Makes one to a few changes. `words` are worth inserting whole, such as the extremes of a number.
pub fn mutate(rng: &mut Rng, bytes: &mut Vec<u8>, words: &[&[u8]]) {
    for _ in 0..rng.weighted(&[(6, 1), (3, 2), (1, 6)]) {
        let start = rng.usize(..=bytes.len());
        let end = bytes.len().min(start + rng.weighted(&[(6, 1), (2, 2), (1, 8), (1, 64)]));
        let mut piece = bytes[start..end].to_vec();
        match rng.u8(..10) {
            0 | 1 => piece.iter_mut().for_each(|byte| *byte ^= 1 << rng.u8(..8)),
            2 | 3 => piece.iter_mut().for_each(|byte| *byte = byte.wrapping_add_signed(rng.i8(-3..=3))),
            4 => rng.fill(&mut piece),
            5 => piece.clear(),
            6 => piece = piece.repeat(rng.weighted(&[(9, 2), (1, 200)])),
            7 if rng.percent(30) => return bytes.truncate(start),
            _ => piece = rng.choice(words).map_or(piece, |word| word.to_vec()),
        }
        bytes.splice(start..end, piece);
    }
}

/// Zero, one, and the largest numbers of 8, 16, 32 and 64 bits as CBOR writes them.
const NUMBERS: [&[u8]; 6] = [
    &[0],
    &[1],
    &[0x18, 0xff],
    &[0x19, 0xff, 0xff],
    &[0x1a, 0xff, 0xff, 0xff, 0xff],
    &[0x1b, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff],
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Target {
    /// Damaged packets from a stranger with no key. Every guarantee must still hold.
    OutsideTheSeal,
    /// Nonsense from a peer that has the key. No guarantee holds, but no node may panic or spin.
    InsideTheSeal,
    /// Damage must be noticed, and nonsense under a good checksum must not make a node panic or spin.
    StateFile,
}

struct Fuzzer {
    target: Target,
    rng: Rng,
    /// One packet in so many gets a mutant.
    rarity: u32,
    realm: Realm,
    key: Key,
}

pub fn play(target: Target, seed: u64, detail: Detail) -> Outcome {
    let mut rng = Rng::with_seed(seed);
    let rarity = rng.weighted(&[(1, 3), (1, 20), (1, 200)]);
    let fuzzer = Fuzzer { target, rng, rarity, realm: Realm::new(CLUSTER_NAME), key: File::new(0).key };
    random::play_prepared(seed, detail, |world| {
        world.meddler = Some(Box::new(fuzzer));
        if target != Target::OutsideTheSeal {
            world.checks.waive_guarantees();
        }
    })
}

impl Fuzzer {
    fn reseal(&mut self, mut packet: Vec<u8>) -> Option<Vec<u8>> {
        let header = self.realm.read(&packet).ok()?;
        let opener = self.realm.opener(&self.key, header.from, header.incarnation)?;
        let mut payload = opener.open(&mut packet)?.to_vec();
        mutate(&mut self.rng, &mut payload, &NUMBERS);
        let mut packet = [&[0; HEADER], &payload[..], &[0; TAG]].concat();
        self.realm.sealer(&self.key, header.from, header.incarnation)?.seal(&self.realm, &header, &mut packet);
        Some(packet)
    }
}

impl Meddler for Fuzzer {
    fn forge_packets(&mut self, packet: &[u8]) -> Option<Vec<Vec<u8>>> {
        if self.target == Target::StateFile || self.rng.u32(..self.rarity) > 0 {
            return None;
        }
        let mut mutant = packet.to_vec();
        if self.target == Target::InsideTheSeal {
            mutant = self.reseal(mutant)?;
        } else {
            mutate(&mut self.rng, &mut mutant, &NUMBERS);
        }
        Some(vec![mutant, packet.to_vec()])
    }

    fn forge_state(&mut self, file: &[u8]) -> Option<Stored> {
        let whole = journal::read(file).ok().filter(|_| self.target == Target::StateFile)?;
        let mut readable = None;
        for _ in 0..50 {
            let mut damaged = file.to_vec();
            mutate(&mut self.rng, &mut damaged, &NUMBERS);
            if let Ok(found) = journal::read(&damaged) {
                // Only the last append can lie above the mark, where damage looks like a torn write.
                let kept = whole.entries.starts_with(&found.entries) && found.entries.len() + 1 >= whole.entries.len();
                // A change may also complete an append that a power loss cut short.
                let mended = found.entries.split_last().is_some_and(|(_, rest)| rest == whole.entries);
                assert!(kept || mended, "a damaged state file was taken for a sound one");
            }
            let mut entries: Vec<Vec<u8>> = whole.entries.iter().map(|entry| entry.to_vec()).collect();
            let chosen = self.rng.usize(..entries.len());
            mutate(&mut self.rng, &mut entries[chosen], &NUMBERS);
            readable = Stored::from_entries(entries.iter().map(Vec::as_slice)).ok().or(readable);
        }
        readable
    }
}
