//! What to tell the operator of another node.

use super::peers::{Peer, Peers};
use super::view::View;
use super::wire::PeerStatus;
use crate::transport::Transport;
use crate::{BootTime, LinkReport, NodeId, Sighting};

/// `packet_size` is what group messages have found to pass, on the link that they take.
pub fn links(transport: &Transport, id: NodeId, packet_size: Option<usize>) -> Vec<LinkReport> {
    let paths = transport.contacts.get(&id).into_iter().flat_map(|contact| &contact.paths).zip(0..);
    // A link that was deleted leaves its path behind.
    let paths = paths.take_while(|(path, link)| *link < transport.links || !path.configured.is_empty());
    let mut links: Vec<_> = paths.map(|(path, link)| path.report(link)).collect();
    let is_up = |link: &usize| links.get(*link).is_some_and(|link| link.up == Some(true));
    let taken = transport.preferred_links().map(usize::from).find(is_up);
    if let Some((link, size)) = taken.zip(packet_size) {
        links[link].packet_size = size;
    }
    links
}

pub fn sighting<C>(
    now: BootTime,
    view: &View,
    transport: &Transport,
    peers: &Peers<C>,
    id: NodeId,
    full_mesh: bool,
) -> Sighting {
    let (t, peer) = (view.timing, peers.get(id));
    let Some(contact) = transport.contacts.get(&id) else { return Sighting::NoAddress };
    let recent = |at: BootTime| now < at + t.report();
    let heard_at = contact.session.as_ref().and_then(|session| session.heard_at);
    let last_sign = heard_at.max(peer.map(|peer| peer.health.trusted_at())).filter(|at| *at > BootTime(0));
    if let Some((cause, _)) = contact.rejected.filter(|(_, at)| recent(*at)) {
        return Sighting::Rejected(cause);
    }
    if contact.challenged_since().is_some_and(|(began, last)| recent(last) && now > began + t.report()) {
        return Sighting::OneWay;
    }
    let cut_from = |status: &PeerStatus<C>| {
        status.unreached.iter().copied().find(|other| full_mesh && *other != view.me.id && view.ring.contains(*other))
    };
    match (peer, last_sign) {
        (Some(&Peer { stopped_at: Some(at), .. }), _) => Sighting::Stopped { at },
        (Some(Peer { health, status, .. }), _) if health.answered_within(now, t.timeout) => {
            match (status, health.backs_off_until(now, t)) {
                _ if health.stays_poor(now, t) => Sighting::Lossy,
                (_, Some(until)) => Sighting::BackingOff { until },
                (Some(it), _) if let Some(member) = cut_from(it) => Sighting::CutFrom(member),
                (Some(it), _) => {
                    Sighting::Reached { representative: it.ring.representative, quorate: it.in_quorate_ring }
                }
                (None, None) => Sighting::Lossy,
            }
        }
        _ if heard_at.is_some_and(|at| now < at + t.one_way()) => Sighting::OneWay,
        (_, Some(since)) => Sighting::Silent { since },
        _ if transport.multicast.is_none() && !contact.has_address() => Sighting::NoAddress,
        _ => Sighting::NeverHeard,
    }
}
