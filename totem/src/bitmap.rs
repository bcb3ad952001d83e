//! A set of ring positions.

use minicbor::{Decode, Encode};

/// Rings of up to 64 members need no allocation.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Bitmap {
    #[n(0)]
    first: u64,
    #[cbor(n(1), with = "minicbor::bytes")]
    rest: Vec<u8>,
}

impl Bitmap {
    pub fn insert(&mut self, position: usize) {
        let Some(beyond) = position.checked_sub(64) else { return self.first |= 1 << position };
        if self.rest.len() <= beyond / 8 {
            self.rest.resize(beyond / 8 + 1, 0);
        }
        self.rest[beyond / 8] |= 1 << (beyond % 8);
    }

    pub fn len(&self) -> usize {
        self.rest.iter().fold(self.first.count_ones(), |sum, byte| sum + byte.count_ones()) as usize
    }

    #[inline]
    pub fn contains(&self, position: usize) -> bool {
        match position.checked_sub(64) {
            None => self.first >> position & 1 == 1,
            Some(beyond) => self.rest.get(beyond / 8).is_some_and(|byte| byte >> (beyond % 8) & 1 == 1),
        }
    }
}

impl FromIterator<usize> for Bitmap {
    fn from_iter<I: IntoIterator<Item = usize>>(positions: I) -> Self {
        let mut bitmap = Self::default();
        positions.into_iter().for_each(|position| bitmap.insert(position));
        bitmap
    }
}
