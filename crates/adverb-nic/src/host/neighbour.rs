//! Resolving a path, as Linux does when a QP or an address handle gets one (`ib_resolve_eth_dmac`).
//!
//! On RoCE that asks the destination for its MAC address, so a wrong GID fails at once. A wrong LID
//! shows only when a request goes unanswered.

use std::net::IpAddr;

use adverb_verbs::{AddressVector, Error, GidType, Result, ensure};

use super::{Host, network, routing};
use crate::Link;

/// Checks that a path, which suits the port, leads to somebody. Another host is taken on trust.
pub fn resolve(host: &Host<'_>, path: &AddressVector) -> Result<()> {
    let port = host.setup.port;
    let Some(route) = path.global.filter(|_| port.link == Link::Roce) else { return Ok(()) };
    let (to, index) = (route.destination, route.source_index);
    let Some(source) = port.gid(index.into()) else { return Ok(()) };
    // The MAC address is part of these GIDs.
    let is_link_local = matches!(to.to_ip(), IpAddr::V6(ip) if ip.is_unicast_link_local());
    if to.is_multicast() || is_link_local && source.kind == GidType::RoceV1 {
        return Ok(());
    }
    let from = source.gid;
    ensure!(
        from.to_ip().is_ipv4() == to.to_ip().is_ipv4(),
        "grh.dgid is {to}, but GID {index} is {from}: one is IPv4 and the other IPv6; give both \
         ends the same kind of GID"
    );
    let advice = "grh.dgid must be what ibv_query_gid gives the peer";
    if to.to_ip().is_unspecified() {
        return Err(Error::new(libc::ENETUNREACH, format!("the GID is zero: {advice}")));
    }
    match routing::destination(host, path) {
        Err(reason) if network::flow(host, path).is_none() => {
            let more = if port.interface.is_none() { ", and other hosts need --net" } else { "" };
            Err(Error::new(libc::ETIMEDOUT, format!("{reason}: {advice}{more}")))
        }
        _ => Ok(()),
    }
}
