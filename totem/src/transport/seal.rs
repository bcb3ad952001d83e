//! The packet header, and AES-256-GCM under a key of each sender's own.

use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use ring::hkdf;

use crate::{Incarnation, Key, KeyId, MAX_LINKS, NodeId, Rejection, fingerprint};

/// The magic, the version and the sender's id keep their places, so that any version can name another.
const MAGIC: [u8; 3] = *b"QRD";
pub const PROTOCOL_VERSION: u8 = 3;
pub const HEADER: usize = 36;
pub const TAG: usize = 16;
/// A datagram of this size passes every path, IPv6's smallest included.
pub const SAFE_PACKET: usize = 1200;
pub const SAFE_PAYLOAD: usize = SAFE_PACKET - HEADER - TAG;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Channel {
    Handshake,
    Control,
    Chunk,
    Order,
}

/// Sent in the clear, and authenticated.
#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub key: KeyId,
    pub from: NodeId,
    pub incarnation: Incarnation,
    /// 48 bits: years of packets at line rate, and every start begins anew under a new key.
    pub counter: u64,
    pub channel: Channel,
    pub link: u8,
    /// `None` if the packet is for several nodes.
    pub to: Option<NodeId>,
}

/// What makes one cluster's packets meaningless to another, even under the same key.
pub struct Realm {
    name: String,
    tag: [u8; 4],
}

fn field<const N: usize>(bytes: &[u8; HEADER], at: usize) -> [u8; N] {
    std::array::from_fn(|offset| bytes[at + offset])
}

impl Realm {
    pub fn new(name: &str) -> Self {
        Self { name: name.to_owned(), tag: (fingerprint(name.as_bytes()) as u32).to_le_bytes() }
    }

    pub fn cipher(&self, key: &Key, node: NodeId, incarnation: Incarnation) -> Option<Cipher> {
        let info = [&node.get().to_le_bytes()[..], &incarnation.0.to_le_bytes(), self.name.as_bytes()];
        let secret = hkdf::Salt::new(hkdf::HKDF_SHA256, b"quorumd packets").extract(key.secret());
        let derived = UnboundKey::from(secret.expand(&info, &AES_256_GCM).ok()?);
        Some(Cipher { key: key.id(), aead: LessSafeKey::new(derived) })
    }

    /// On failure, also gives the id that the packet claims, which nothing vouches for.
    pub fn read(&self, packet: &[u8]) -> Result<Header, (Rejection, Option<NodeId>)> {
        let rubbish = (Rejection::Rubbish, None);
        let bytes: &[u8; HEADER] = packet.first_chunk().ok_or(rubbish)?;
        if packet.len() < HEADER + TAG || bytes[..3] != MAGIC {
            return Err(rubbish);
        }
        let from = NodeId::new(u32::from_le_bytes(field(bytes, 4))).ok_or(rubbish)?;
        if bytes[3] != PROTOCOL_VERSION {
            return Err((Rejection::WrongVersion, Some(from)));
        }
        let channels = [Channel::Handshake, Channel::Control, Channel::Chunk, Channel::Order];
        let channel = *channels.get(usize::from(bytes[30])).ok_or(rubbish)?;
        if usize::from(bytes[31]) >= MAX_LINKS {
            return Err(rubbish);
        }
        if bytes[8..12] != self.tag {
            return Err((Rejection::WrongCluster, Some(from)));
        }
        Ok(Header {
            key: KeyId(u32::from_le_bytes(field(bytes, 12))),
            from,
            incarnation: Incarnation(u64::from_le_bytes(field(bytes, 16))),
            counter: u64::from_le_bytes(field(bytes, 24)) & ((1 << 48) - 1),
            channel,
            link: bytes[31],
            to: NodeId::new(u32::from_le_bytes(field(bytes, 32))),
        })
    }

    fn write(&self, header: &Header, bytes: &mut [u8]) {
        bytes[..3].copy_from_slice(&MAGIC);
        bytes[3] = PROTOCOL_VERSION;
        bytes[4..8].copy_from_slice(&header.from.get().to_le_bytes());
        bytes[8..12].copy_from_slice(&self.tag);
        bytes[12..16].copy_from_slice(&header.key.0.to_le_bytes());
        bytes[16..24].copy_from_slice(&header.incarnation.0.to_le_bytes());
        bytes[24..30].copy_from_slice(&header.counter.to_le_bytes()[..6]);
        bytes[30] = header.channel as u8;
        bytes[31] = header.link;
        bytes[32..36].copy_from_slice(&header.to.map_or(0, NodeId::get).to_le_bytes());
    }
}

/// Seals or opens the packets of one incarnation under one cluster key.
pub struct Cipher {
    pub key: KeyId,
    aead: LessSafeKey,
}

fn nonce(counter: u64) -> Nonce {
    let mut bytes = [0; 12];
    bytes[..8].copy_from_slice(&counter.to_le_bytes());
    Nonce::assume_unique_for_key(bytes)
}

impl Cipher {
    /// `packet` is the payload, with room for the header before it and the tag after it.
    pub fn seal(&self, realm: &Realm, header: &Header, packet: &mut [u8]) {
        let (head, rest) = packet.split_at_mut(HEADER);
        let (payload, tag) = rest.split_at_mut(rest.len() - TAG);
        realm.write(header, head);
        match self.aead.seal_in_place_separate_tag(nonce(header.counter), Aad::from(&*head), payload) {
            Ok(sealed) => tag.copy_from_slice(sealed.as_ref()),
            // Only a payload of 64 GiB fails; never let one out in the clear.
            Err(_) => payload.fill(0),
        }
    }

    pub fn open<'a>(&self, header: &Header, packet: &'a mut [u8]) -> Option<&'a [u8]> {
        let (head, rest) = packet.split_at_mut_checked(HEADER)?;
        self.aead.open_in_place(nonce(header.counter), Aad::from(&*head), rest).ok().map(|payload| &*payload)
    }
}
