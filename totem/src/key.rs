//! The cluster's secret.

use std::fmt;

use minicbor::{Decode, Encode};
use ring::digest;
use zeroize::Zeroize;

/// A cluster key. It is wiped on drop, and prints only its id.
#[derive(Clone, PartialEq, Eq, Encode, Decode)]
#[cbor(transparent)]
pub struct Key(#[cbor(n(0), with = "minicbor::bytes")] [u8; 32]);

/// Names a key without giving it away.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(transparent)]
pub struct KeyId(#[n(0)] pub u32);

impl Key {
    /// Condenses key material of any length.
    pub fn from_material(material: &[u8]) -> Self {
        Self(hash(b"quorumd key", material))
    }

    pub fn id(&self) -> KeyId {
        let [a, b, c, d, ..] = hash(b"quorumd key id", &self.0);
        KeyId(u32::from_le_bytes([a, b, c, d]))
    }

    pub(crate) fn secret(&self) -> &[u8; 32] {
        &self.0
    }
}

impl Drop for Key {
    fn drop(&mut self) {
        self.0.zeroize();
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Key({})", self.id())
    }
}

impl fmt::Display for KeyId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:08x}", self.0)
    }
}

fn hash(purpose: &[u8], bytes: &[u8]) -> [u8; 32] {
    let mut context = digest::Context::new(&digest::SHA256);
    context.update(purpose);
    context.update(&[0]);
    context.update(bytes);
    let mut out = [0; 32];
    out.copy_from_slice(context.finish().as_ref());
    out
}

/// A short name for some content, the same on every host.
pub fn fingerprint(bytes: &[u8]) -> u64 {
    let [a, b, c, d, e, f, g, h, ..] = hash(b"quorumd fingerprint", bytes);
    u64::from_le_bytes([a, b, c, d, e, f, g, h])
}
