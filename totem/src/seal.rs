//! The packet header, and AES-256-GCM under a key of each sender's own.
//!
//! GCM must never seal two different packets under one nonce, and a counter alone cannot promise that: a virtual
//! machine that is reverted to a snapshot counts the same numbers again. So a nonce is the counter and a *salt*, which
//! is a pseudorandom function of all that is being sealed. Two runs from one snapshot either send the same bytes, or
//! differ in their salts, but for a chance of 2^-48 for each counter that is used again.
//!
//! The function is a keyed universal hash followed by HMAC, as the synthetic IV of RFC 8452 is one followed by AES.
//! That mode itself is not used since it slows every receiver too, and floods by a fifth. Here the sender pays alone,
//! once for a whole batch of datagrams.

use std::ops::Range;

use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce};
use ring::error::Unspecified;
use ring::{hkdf, hmac};

use crate::{Incarnation, Key, KeyId, MAX_LINKS, NodeId, Rejection, fingerprint};

/// The magic, the version and the sender's id keep their places, so that any version can name another.
const MAGIC: [u8; 3] = *b"QRD";
pub const PROTOCOL_VERSION: u8 = 3;
pub const HEADER: usize = 42;
const COUNTER: Range<usize> = 24..30;
const SALT: Range<usize> = 36..HEADER;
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
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

    pub fn opener(&self, key: &Key, node: NodeId, incarnation: Incarnation) -> Option<Opener> {
        let aead = LessSafeKey::new(self.derive(b"quorumd packets", &AES_256_GCM, key, node, incarnation)?);
        Some(Opener { key: key.id(), aead })
    }

    pub fn sealer(&self, key: &Key, node: NodeId, incarnation: Incarnation) -> Option<Sealer> {
        let Opener { key: id, aead } = self.opener(key, node, incarnation)?;
        let hash_key = LessSafeKey::new(self.derive(b"quorumd salt hash", &AES_256_GCM, key, node, incarnation)?);
        let salt_key = self.derive(b"quorumd salt", hmac::HMAC_SHA256, key, node, incarnation)?;
        Some(Sealer { key: id, aead, hash_key, salt_key, scratch: Vec::new() })
    }

    /// A key for one purpose of one incarnation.
    fn derive<A, K>(&self, purpose: &[u8], algorithm: A, key: &Key, node: NodeId, incarnation: Incarnation) -> Option<K>
    where
        A: hkdf::KeyType,
        K: for<'a> From<hkdf::Okm<'a, A>>,
    {
        let info = [&node.get().to_le_bytes()[..], &incarnation.0.to_le_bytes(), self.name.as_bytes()];
        let secret = hkdf::Salt::new(hkdf::HKDF_SHA256, purpose).extract(key.secret());
        Some(secret.expand(&info, algorithm).ok()?.into())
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
            counter: u64::from_le_bytes(field(bytes, COUNTER.start)) & ((1 << 48) - 1),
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
        bytes[COUNTER].copy_from_slice(&header.counter.to_le_bytes()[..6]);
        bytes[30] = header.channel as u8;
        bytes[31] = header.link;
        bytes[32..36].copy_from_slice(&header.to.map_or(0, NodeId::get).to_le_bytes());
        bytes[SALT].fill(0);
    }
}

fn nonce(head: &[u8]) -> Nonce {
    let mut bytes = [0; 12];
    let (counter, salt) = bytes.split_at_mut(COUNTER.len());
    counter.copy_from_slice(&head[COUNTER]);
    salt.copy_from_slice(&head[SALT]);
    Nonce::assume_unique_for_key(bytes)
}

/// Opens the packets of one incarnation under one cluster key.
pub struct Opener {
    pub key: KeyId,
    aead: LessSafeKey,
}

impl Opener {
    pub fn open<'a>(&self, packet: &'a mut [u8]) -> Option<&'a [u8]> {
        let (head, rest) = packet.split_at_mut_checked(HEADER)?;
        self.aead.open_in_place(nonce(head), Aad::from(&*head), rest).ok().map(|payload| &*payload)
    }
}

/// Seals the packets of one incarnation under one cluster key.
pub struct Sealer {
    pub key: KeyId,
    aead: LessSafeKey,
    hash_key: LessSafeKey,
    salt_key: hmac::Key,
    scratch: Vec<u8>,
}

impl Sealer {
    /// `packet` is the payload, with room for the header before it and the tag after it.
    pub fn seal(&mut self, realm: &Realm, header: &Header, packet: &mut [u8]) {
        self.seal_all(realm, header, packet, usize::MAX);
    }

    /// The same for packets of `segment` bytes each, of which the last may be shorter. Their counters follow `first`'s.
    pub fn seal_all(&mut self, realm: &Realm, first: &Header, packets: &mut [u8], segment: usize) {
        for (packet, counter) in packets.chunks_mut(segment).zip(first.counter..) {
            realm.write(&Header { counter, ..*first }, packet);
        }
        // Only a payload of 64 GiB fails; never let one out in the clear.
        if self.encrypt(packets, segment).is_err() {
            packets.fill(0);
        }
    }

    fn encrypt(&mut self, packets: &mut [u8], segment: usize) -> Result<(), Unspecified> {
        let salt = self.salt(packets, segment)?;
        for packet in packets.chunks_mut(segment) {
            let (head, rest) = packet.split_at_mut(HEADER);
            let (payload, tag) = rest.split_at_mut(rest.len() - TAG);
            head[SALT].copy_from_slice(&salt.as_ref()[..SALT.len()]);
            tag.copy_from_slice(
                self.aead.seal_in_place_separate_tag(nonce(head), Aad::from(&*head), payload)?.as_ref(),
            );
        }
        Ok(())
    }

    /// Under a fixed nonce, GCM's tag is a universal hash, as long as neither it nor the ciphertext is shown. The
    /// packets go in as a copy to encrypt, because `ring` hashes associated data at a quarter of that speed.
    fn salt(&mut self, packets: &[u8], segment: usize) -> Result<hmac::Tag, Unspecified> {
        packets.clone_into(&mut self.scratch);
        let (fixed, segment) = (Nonce::assume_unique_for_key([0; 12]), Aad::from((segment as u64).to_le_bytes()));
        let hash = self.hash_key.seal_in_place_separate_tag(fixed, segment, &mut self.scratch)?;
        Ok(hmac::sign(&self.salt_key, hash.as_ref()))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn key() -> Key {
        Key::from_material(b"a key")
    }

    fn header() -> Header {
        let (from, incarnation, to) = (NodeId::new(1).unwrap(), Incarnation(77), NodeId::new(2));
        Header { key: key().id(), from, incarnation, counter: 5, channel: Channel::Order, link: 1, to }
    }

    fn framed(payload: &[u8]) -> Vec<u8> {
        [&[0; HEADER], payload, &[0; TAG]].concat()
    }

    /// Each call starts from the same state, as a reverted machine does.
    fn sealed(first: Header, mut packets: Vec<u8>, segment: usize) -> Vec<u8> {
        let realm = Realm::new("web");
        realm.sealer(&key(), first.from, first.incarnation).unwrap().seal_all(&realm, &first, &mut packets, segment);
        packets
    }

    fn open(packet: &[u8]) -> Option<(Header, Vec<u8>)> {
        let realm = Realm::new("web");
        let header = realm.read(packet).ok()?;
        Some((header, realm.opener(&key(), header.from, header.incarnation)?.open(&mut packet.to_vec())?.to_vec()))
    }

    #[test]
    fn each_packet_of_a_batch_opens_alone_under_the_next_counter() {
        for lengths in [&[0][..], &[1], &[SAFE_PAYLOAD], &[65_000], &[100, 100], &[1400, 1400, 3]] {
            let payloads: Vec<_> = lengths.iter().zip(1..).map(|(length, byte)| vec![byte; *length]).collect();
            let segment = HEADER + lengths[0] + TAG;
            let packets = sealed(header(), payloads.iter().flat_map(|payload| framed(payload)).collect(), segment);
            for ((packet, payload), counter) in packets.chunks(segment).zip(payloads).zip(header().counter..) {
                assert!(payload.len() < 3 || packet[HEADER..][..payload.len()] != payload);
                assert_eq!(open(packet), Some((Header { counter, ..header() }, payload)));
            }
        }
    }

    #[test]
    fn no_flipped_bit_or_truncation_opens() {
        let packet = sealed(header(), framed(b"some payload"), usize::MAX);
        for bit in 0..packet.len() * 8 {
            let mut damaged = packet.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(open(&damaged), None, "bit {bit}");
            assert_eq!(open(&packet[..bit / 8]), None);
        }
    }

    #[test]
    fn another_cluster_key_node_or_incarnation_opens_nothing() {
        let (packet, Header { from, incarnation, .. }) = (sealed(header(), framed(b"secret"), usize::MAX), header());
        for (cluster, key, node, incarnation) in [
            ("Web", key(), from, incarnation),
            ("web", Key::from_material(b"another"), from, incarnation),
            ("web", key(), NodeId::new(3).unwrap(), incarnation),
            ("web", key(), from, Incarnation(78)),
        ] {
            let opener = Realm::new(cluster).opener(&key, node, incarnation).unwrap();
            assert_eq!(opener.open(&mut packet.clone()), None);
        }
    }

    #[test]
    fn a_counter_that_is_used_again_for_anything_else_gets_another_nonce() {
        let segment = HEADER + 40 + TAG;
        let batch = framed(&[0; 40]).repeat(2);
        let mut cases = vec![
            (header(), batch.clone(), segment),
            (header(), batch.clone(), usize::MAX),
            (header(), batch[..segment].to_vec(), segment),
            (header(), batch[..2 * segment - 1].to_vec(), segment),
            (Header { channel: Channel::Control, ..header() }, batch.clone(), segment),
            (Header { link: 0, ..header() }, batch.clone(), segment),
            (Header { to: None, ..header() }, batch.clone(), segment),
            (Header { counter: header().counter + 1, ..header() }, batch.clone(), segment),
        ];
        for at in (HEADER..segment - TAG).flat_map(|at| [at, at + segment]) {
            let mut changed = batch.clone();
            changed[at] = 1;
            cases.push((header(), changed, segment));
        }
        let mut nonces = BTreeSet::new();
        for (number, (first, packets, segment)) in cases.into_iter().enumerate() {
            for packet in sealed(first, packets, segment).chunks(segment) {
                assert!(nonces.insert(*nonce(packet).as_ref()), "case {number}");
            }
        }
    }

    #[test]
    fn only_the_same_packet_under_the_same_counter_is_sealed_the_same() {
        let seal = |counter| sealed(Header { counter, ..header() }, framed(b"same"), usize::MAX);
        assert_eq!(seal(5), seal(5));
        assert_ne!(seal(5)[SALT], seal(6)[SALT], "a salt must not show that a payload is repeated");
    }
}
