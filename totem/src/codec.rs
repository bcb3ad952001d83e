//! The encoding of packets and state: CBOR, with a number for every field and variant.
//!
//! A reader skips fields that it does not know, and ignores a whole message that has a variant which it does not
//! know. So that versions can share a cluster:
//!
//! - A number keeps its meaning and its type for good. Only an `Option` field may be dropped, and its number is never
//!   used again.
//! - A new field takes the next number, and is an `Option` or has `skip_if = "codec::is_default"`. While it is absent
//!   or default, the bytes stay as they were, and so does any fingerprint of them.
//! - An `Option` field with an enum anywhere inside has `with = "codec::strict"`.

use std::cmp::Reverse;
use std::sync::Arc;

use ::bytes::Bytes;
use minicbor::decode::Error;
use minicbor::encode::Write;
use minicbor::encode::write::Cursor;
use minicbor::{Decode, Decoder, Encode, Encoder};

pub type Encoded<W> = Result<(), minicbor::encode::Error<<W as Write>::Error>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unreadable {
    #[error("it has a variant that this version does not know")]
    Newer,
    #[error("it is malformed")]
    Malformed,
}

pub fn encode(value: &impl Encode<()>) -> Vec<u8> {
    let mut bytes = Vec::new();
    append(value, &mut bytes);
    bytes
}

pub fn append(value: &impl Encode<()>, bytes: &mut Vec<u8>) {
    // Writing to a `Vec` cannot fail.
    let _ = minicbor::encode(value, bytes);
}

/// `None` if it does not fit.
pub fn encode_into<'a>(value: &impl Encode<()>, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
    let mut cursor = Cursor::new(&mut *buffer);
    minicbor::encode(value, &mut cursor).ok()?;
    let length = cursor.position();
    buffer.get(..length)
}

/// `bytes` must hold one value and no more.
pub fn decode<'b, T: Decode<'b, ()>>(bytes: &'b [u8]) -> Result<T, Unreadable> {
    let mut decoder = Decoder::new(bytes);
    match decoder.decode() {
        Ok(value) if decoder.position() == bytes.len() => Ok(value),
        // Only `strict` makes custom errors.
        Err(error) if error.is_unknown_variant() || error.is_custom() => Err(Unreadable::Newer),
        Ok(_) | Err(_) => Err(Unreadable::Malformed),
    }
}

pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// For an optional field with an enum inside, and for a field of a `Wire` type. Left alone, minicbor reads an unknown
/// variant as `None`, which could turn "fails for a reason that is new" into "passes".
pub mod strict {
    use super::*;

    pub fn encode<C, T: Encode<()>, W: Write>(value: &T, encoder: &mut Encoder<W>, _: &mut C) -> Encoded<W> {
        value.encode(encoder, &mut ())
    }

    pub fn decode<'b, C, T: Decode<'b, ()>>(decoder: &mut Decoder<'b>, _: &mut C) -> Result<T, Error> {
        decoder
            .decode()
            .map_err(|error| if error.is_unknown_variant() { Error::custom(Unreadable::Newer) } else { error })
    }
}

/// For an `Arc` field.
pub mod shared {
    use super::*;

    pub fn encode<C, T: Encode<C>, W: Write>(value: &Arc<T>, encoder: &mut Encoder<W>, context: &mut C) -> Encoded<W> {
        T::encode(value, encoder, context)
    }

    pub fn decode<'b, C, T: Decode<'b, C>>(decoder: &mut Decoder<'b>, context: &mut C) -> Result<Arc<T>, Error> {
        T::decode(decoder, context).map(Arc::new)
    }
}

/// For a `Reverse` field.
pub mod reversed {
    use super::*;

    pub fn encode<C, T: Encode<C>, W: Write>(
        value: &Reverse<T>,
        encoder: &mut Encoder<W>,
        context: &mut C,
    ) -> Encoded<W> {
        value.0.encode(encoder, context)
    }

    pub fn decode<'b, C, T: Decode<'b, C>>(decoder: &mut Decoder<'b>, context: &mut C) -> Result<Reverse<T>, Error> {
        T::decode(decoder, context).map(Reverse)
    }
}

/// For a `Bytes` field.
pub mod bytes {
    use super::*;

    pub fn encode<C, W: Write>(value: &Bytes, encoder: &mut Encoder<W>, _: &mut C) -> Encoded<W> {
        encoder.bytes(value)?.ok()
    }

    pub fn decode<C>(decoder: &mut Decoder<'_>, _: &mut C) -> Result<Bytes, Error> {
        decoder.bytes().map(Bytes::copy_from_slice)
    }
}

/// For an `Option<Bytes>` field.
pub mod optional_bytes {
    use super::*;

    pub fn encode<C, W: Write>(value: &Option<Bytes>, encoder: &mut Encoder<W>, context: &mut C) -> Encoded<W> {
        minicbor::bytes::encode(&value.as_deref(), encoder, context)
    }

    pub fn decode<C>(decoder: &mut Decoder<'_>, context: &mut C) -> Result<Option<Bytes>, Error> {
        let value: Option<&[u8]> = minicbor::bytes::decode(decoder, context)?;
        Ok(value.map(Bytes::copy_from_slice))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, PartialEq, Encode, Decode)]
    enum OldCause {
        #[n(0)]
        Known,
    }

    #[derive(Debug, PartialEq, Encode, Decode)]
    enum NewCause {
        #[n(0)]
        Known,
        #[n(1)]
        Added,
    }

    #[derive(Debug, PartialEq, Encode, Decode)]
    struct Old {
        #[n(0)]
        number: u32,
        #[cbor(n(1), with = "strict")]
        cause: Option<OldCause>,
    }

    #[derive(Debug, Default, PartialEq, Encode, Decode)]
    struct New {
        #[n(0)]
        number: u32,
        #[cbor(n(1), with = "strict")]
        cause: Option<NewCause>,
        #[cbor(n(2), skip_if = "is_default")]
        list: Vec<u32>,
        #[n(3)]
        text: Option<String>,
    }

    #[test]
    fn absent_fields_leave_the_bytes_as_they_were() {
        for (old, new) in [(None, None), (Some(OldCause::Known), Some(NewCause::Known))] {
            let (old, new) = (Old { number: 7, cause: old }, New { number: 7, cause: new, ..New::default() });
            assert_eq!(encode(&new), encode(&old));
            assert_eq!(decode(&encode(&old)), Ok(new));
        }
    }

    #[test]
    fn unknown_fields_are_skipped() {
        for list in [vec![], vec![1, 2]] {
            let new = New { number: 7, cause: None, list, text: Some("more".to_owned()) };
            assert_eq!(decode(&encode(&new)), Ok(Old { number: 7, cause: None }));
            assert_eq!(decode(&encode(&new)), Ok(new));
        }
    }

    #[test]
    fn an_unknown_variant_is_neither_rubbish_nor_none() {
        assert_eq!(decode::<OldCause>(&encode(&NewCause::Added)), Err(Unreadable::Newer));
        let new = New { cause: Some(NewCause::Added), ..New::default() };
        assert_eq!(decode::<Old>(&encode(&new)), Err(Unreadable::Newer));
    }

    #[test]
    fn too_few_or_too_many_bytes_are_malformed() {
        let bytes = encode(&Old { number: 7, cause: Some(OldCause::Known) });
        assert_eq!(decode::<Old>(&bytes[..bytes.len() - 1]), Err(Unreadable::Malformed));
        assert_eq!(decode::<Old>(&[&bytes[..], &[0]].concat()), Err(Unreadable::Malformed));
    }
}
