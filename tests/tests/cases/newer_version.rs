//! A node of a later version, which has fields and messages that this one lacks.

use std::cell::Cell;
use std::rc::Rc;

use minicbor::{Decoder, Encoder};
use quorum::{Stored, journal};
use quorumd_tests::setup::CLUSTER_NAME;
use quorumd_tests::world::Meddler;
use totem::seal::{Channel, HEADER, Header, Realm, TAG};
use totem::{Rejection, codec};

use super::*;

/// Above the number of any field or variant.
const UNUSED: usize = 40;

/// The encoded items of an array.
fn items(array: &[u8]) -> Option<Vec<&[u8]>> {
    let mut decoder = Decoder::new(array);
    let items = (0..decoder.array().ok()??).map(|_| {
        let start = decoder.position();
        decoder.skip().unwrap();
        &array[start..decoder.position()]
    });
    Some(items.collect())
}

fn array(items: &[&[u8]]) -> Vec<u8> {
    let mut encoder = Encoder::new(Vec::new());
    encoder.array(items.len() as u64).unwrap();
    [encoder.into_writer(), items.concat()].concat()
}

/// Adds a field to a variant, and to any variant that it merely wraps. `None` if the value is no variant.
fn with_extra_field(value: &[u8]) -> Option<Vec<u8>> {
    let [variant, body] = items(value)?[..] else { return None };
    codec::decode::<u8>(variant).ok()?;
    let mut fields = items(body)?;
    let wrapped = if let [only] = fields[..] { with_extra_field(only) } else { None };
    if let Some(wrapped) = &wrapped {
        fields[0] = wrapped;
    }
    let (absent, extra) = (codec::encode(&None::<u8>), codec::encode(&("news", [1, 2, 3])));
    fields.resize(UNUSED, &absent);
    fields.push(&extra);
    Some(array(&[variant, &array(&fields)]))
}

/// Makes one node's packets, and every node's state, look as a later version would write them.
struct Newer {
    id: NodeId,
    realm: Realm,
    key: Key,
    states_read: Rc<Cell<usize>>,
}

impl Meddler for Newer {
    fn forge_packets(&mut self, packet: &[u8]) -> Option<Vec<Vec<u8>>> {
        let header = self.realm.read(packet).ok().filter(|header| header.from == self.id)?;
        let opener = self.realm.opener(&self.key, header.from, header.incarnation).unwrap();
        let mut sealer = self.realm.sealer(&self.key, header.from, header.incarnation).unwrap();
        let payload = opener.open(&mut packet.to_vec()).unwrap().to_vec();
        let payloads = match header.channel {
            Channel::Order => vec![payload],
            _ => vec![with_extra_field(&payload).unwrap(), codec::encode(&(UNUSED, ["an extra message"]))],
        };
        let sealed = payloads.iter().zip(header.counter * 2..).map(|(payload, counter)| {
            let mut packet = [&[0; HEADER], &payload[..], &[0; TAG]].concat();
            sealer.seal(&self.realm, &Header { counter, ..header }, &mut packet);
            packet
        });
        Some(sealed.collect())
    }

    fn forge_state(&mut self, file: &[u8]) -> Option<Stored> {
        let entries: Vec<_> =
            journal::read(file).unwrap().entries.into_iter().map(|entry| with_extra_field(entry).unwrap()).collect();
        self.states_read.set(self.states_read.get() + 1);
        Some(Stored::from_entries(entries.iter().map(Vec::as_slice)).unwrap())
    }
}

/// Restarts all, so that the ring forms with that node as the newer one. Returns a count of the states that were read.
fn upgrade(world: &mut World, id: usize) -> Verdict<usize> {
    let (realm, key, states_read) = (Realm::new(CLUSTER_NAME), File::new(0).key, Rc::default());
    world.apply_to((1..=3).map(node), Action::PowerOff)?;
    world.meddler = Some(Box::new(Newer { id: node(id), realm, key, states_read: Rc::clone(&states_read) }));
    world.apply_to((1..=3).map(node), Action::Start)?;
    world.run_for(4 * SECOND)?;
    Ok(states_read.get())
}

#[test]
fn a_node_with_an_extra_field_and_an_extra_message_shares_a_ring() {
    for newer in 1..=3 {
        running(3, |world, _| {
            upgrade(world, newer)?;
            let ring = quorate_ring(world, newer);
            assert_eq!(ring.1, [1, 2, 3]);
            for writer in 1..=3 {
                // The longer value goes in chunks.
                for value in [vec![writer as u8], vec![writer as u8; 50_000]] {
                    assert!(ask(world, writer, set("key", value.clone()))?.is_ok());
                    assert_eq!(get(world, writer % 3 + 1, "key")?.unwrap(), value);
                }
            }
            world.run_for(4 * SECOND)?;
            for id in 1..=3 {
                assert_eq!(quorate_ring(world, id), ring);
                let report = world.cluster.hosts[node(id)].report(world.now()).unwrap();
                assert_eq!(report.counters.rejected[Rejection::Rubbish as usize], 0);
            }
            Ok(())
        });
    }
}

#[test]
fn state_with_an_extra_field_opens() {
    running(3, |world, _| {
        assert!(ask(world, 1, set("key", "value"))?.is_ok());
        assert_eq!(upgrade(world, 1)?, 3);
        assert_eq!(get(world, 2, "key")?.unwrap(), "value");
        Ok(())
    });
}
