//! The attributes, sorted by key. Each takes one allocation, and a clone shares all with the original, so that a
//! listing costs neither time nor memory.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use minicbor::decode::Error;
use minicbor::encode::Write;
use minicbor::{Decode, Decoder, Encode, Encoder};
use totem::codec::Encoded;

/// A write beside a clone copies one page.
const PAGE: usize = 128;
/// The revision, the length of the key, and whether there is a value.
const HEAD: usize = 8 + 4 + 1;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attr {
    pub value: Bytes,
    /// Of the write that set it. Revisions rise across all keys.
    pub revision: u64,
}

/// What one write made of one attribute.
#[derive(Clone, PartialEq, Eq)]
pub struct AttrChange(Arc<[u8]>);

impl AttrChange {
    /// `None` is a deletion.
    pub fn new(key: &str, value: Option<&[u8]>, revision: u64) -> Self {
        let (revision, length) = (revision.to_le_bytes(), (key.len() as u32).to_le_bytes());
        Self([&revision[..], &length, &[value.is_some().into()], key.as_bytes(), value.unwrap_or(&[])].concat().into())
    }

    fn number<const N: usize>(&self, at: usize) -> [u8; N] {
        std::array::from_fn(|nth| self.0[at + nth])
    }

    fn key_bytes(&self) -> &[u8] {
        &self.0[HEAD..][..u32::from_le_bytes(self.number(8)) as usize]
    }

    pub fn key(&self) -> &str {
        str::from_utf8(self.key_bytes()).expect("it was made from a string")
    }

    pub fn has_prefix(&self, prefix: &str) -> bool {
        self.key_bytes().starts_with(prefix.as_bytes())
    }

    pub fn value(&self) -> Option<&[u8]> {
        (self.0[HEAD - 1] != 0).then(|| &self.0[HEAD + self.key_bytes().len()..])
    }

    pub fn revision(&self) -> u64 {
        u64::from_le_bytes(self.number(0))
    }

    pub fn attr(&self) -> Option<Attr> {
        let start = self.0.len() - self.value()?.len();
        Some(Attr { value: Bytes::from_owner(self.0.clone()).slice(start..), revision: self.revision() })
    }

    /// Roughly the memory that it takes.
    pub fn size(&self) -> usize {
        self.0.len() + 3 * size_of::<Self>()
    }
}

impl fmt::Debug for AttrChange {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (self.key(), self.attr(), self.revision()).fmt(formatter)
    }
}

/// The last change of each attribute that is set.
#[derive(Clone, Debug, Default)]
pub struct Attrs {
    /// None is empty.
    pages: Arc<Vec<Arc<Vec<AttrChange>>>>,
}

impl Attrs {
    /// The page for that key, and its place there or the place that it would take.
    fn find(&self, key: &[u8]) -> (usize, Result<usize, usize>) {
        let page = self.pages.partition_point(|page| page[0].key_bytes() <= key).saturating_sub(1);
        (page, self.pages.get(page).map_or(Err(0), |page| page.binary_search_by_key(&key, AttrChange::key_bytes)))
    }

    pub fn last_change(&self, key: &str) -> Option<&AttrChange> {
        let (page, place) = self.find(key.as_bytes());
        Some(&self.pages.get(page)?[place.ok()?])
    }

    pub fn get(&self, key: &str) -> Option<Attr> {
        self.last_change(key)?.attr()
    }

    pub fn count(&self) -> usize {
        self.pages.iter().map(|page| page.len()).sum()
    }

    pub fn iter(&self) -> impl Iterator<Item = &AttrChange> {
        self.with_prefix("")
    }

    pub fn with_prefix<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a AttrChange> {
        let (page, Ok(place) | Err(place)) = self.find(prefix.as_bytes());
        self.pages[page..].iter().flat_map(|page| page.iter()).skip(place).take_while(|it| it.has_prefix(prefix))
    }

    /// Returns the change that this one replaces.
    pub fn apply(&mut self, change: AttrChange) -> Option<AttrChange> {
        let ((number, place), sets) = (self.find(change.key_bytes()), change.value().is_some());
        let pages = Arc::make_mut(&mut self.pages);
        if pages.is_empty() {
            pages.push(Arc::default());
        }
        let (page, mut old) = (Arc::make_mut(&mut pages[number]), None);
        match place {
            Ok(at) if sets => old = Some(std::mem::replace(&mut page[at], change)),
            Ok(at) => old = Some(page.remove(at)),
            Err(at) if sets => page.insert(at, change),
            Err(_) => {}
        }
        if page.is_empty() {
            pages.remove(number);
        } else if page.len() == PAGE {
            let upper = page.split_off(PAGE / 2);
            page.shrink_to_fit();
            pages.insert(number + 1, upper.into());
        } else if page.len() < page.capacity() / 4 {
            page.shrink_to_fit();
        }
        old
    }
}

impl FromIterator<AttrChange> for Attrs {
    fn from_iter<I: IntoIterator<Item = AttrChange>>(changes: I) -> Self {
        let mut attrs = Self::default();
        changes.into_iter().for_each(|change| drop(attrs.apply(change)));
        attrs
    }
}

impl PartialEq for Attrs {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

impl Eq for Attrs {}

/// The encoding is a map from each key to this.
#[derive(Encode, Decode)]
struct StoredAttr<'a> {
    #[cbor(b(0), with = "minicbor::bytes")]
    value: &'a [u8],
    #[n(1)]
    revision: u64,
}

impl<C> Encode<C> for Attrs {
    fn encode<W: Write>(&self, encoder: &mut Encoder<W>, _: &mut C) -> Encoded<W> {
        encoder.map(self.count() as u64)?;
        for it in self.iter() {
            encoder.str(it.key())?.encode(StoredAttr { value: it.value().unwrap_or(&[]), revision: it.revision() })?;
        }
        Ok(())
    }
}

impl<'b, C> Decode<'b, C> for Attrs {
    fn decode(decoder: &mut Decoder<'b>, _: &mut C) -> Result<Self, Error> {
        let all = decoder.map_iter::<&str, StoredAttr<'_>>()?;
        all.map(|pair| pair.map(|(key, it)| AttrChange::new(key, Some(it.value), it.revision))).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use totem::codec;

    use super::*;

    #[test]
    fn it_acts_as_a_sorted_map_whose_clones_stay_as_they_were() {
        let (mut rng, mut attrs, mut model) = (fastrand::Rng::with_seed(1), Attrs::default(), BTreeMap::new());
        let mut clones = Vec::new();
        for revision in 0..30_000u64 {
            let key = format!("é{}", rng.u32(..1500));
            // The map grows, is emptied, and grows again.
            let sets = revision / 10_000 != 1 && rng.u8(..4) > 0;
            let change = AttrChange::new(&key, sets.then_some(&[7; 2][..rng.usize(..=2)]), revision);
            let old = if sets { model.insert(key.clone(), change.clone()) } else { model.remove(&key) };
            assert_eq!(attrs.apply(change), old);
            assert_eq!(attrs.last_change(&key), model.get(&key));
            clones.extend((revision % 999 == 0).then(|| (attrs.clone(), model.clone())));
        }
        for (attrs, model) in clones {
            for prefix in ["", "a", "é", "é14", "é999", "ü"] {
                assert!(attrs.with_prefix(prefix).eq(model.values().filter(|it| it.key().starts_with(prefix))));
            }
            assert_eq!(codec::decode(&codec::encode(&attrs)), Ok(attrs));
        }
    }
}
