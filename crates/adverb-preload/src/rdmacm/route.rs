//! Binding and resolving, and the copy of the outcome that the program reads.

use std::ffi::c_int;
use std::time::Duration;

use adverb_abi::rdmacm::*;
use adverb_abi::verbs::ibv_gid;
use adverb_verbs::Result;
use adverb_verbs::cm::{Address, Attachment, Path};

use super::address::{port_of, to_c};
use super::device::Device;
use super::id::Id;
use crate::edge::{Handle, MinusOne};

entry! {
    fn rdma_bind_addr(id: Handle<Id>, addr: Address) -> MinusOne {
        id.bind(addr)
    }

    fn rdma_resolve_addr(
        id: Handle<Id>,
        src_addr: Option<Address>,
        dst_addr: Address,
        timeout_ms: c_int,
    ) -> MinusOne {
        resolve_address(id, src_addr, dst_addr, timeout(timeout_ms))
    }

    fn rdma_resolve_route(id: Handle<Id>, timeout_ms: c_int) -> MinusOne {
        resolve_route(id, timeout(timeout_ms))
    }

    fn rdma_get_src_port(id: Handle<Id>) -> u16 {
        Ok(port_of(field!(id.route.addr.src_storage).get()))
    }

    fn rdma_get_dst_port(id: Handle<Id>) -> u16 {
        Ok(port_of(field!(id.route.addr.dst_storage).get()))
    }
}

pub fn resolve_address(
    id: Handle<Id>,
    from: Option<Address>,
    to: Address,
    timeout: Duration,
) -> Result<()> {
    let shown = field!(id.route.addr.dst_storage);
    // Programs read this before the event. A second call will fail, and must not change it.
    if shown.get().ss_family == 0 {
        shown.set(to_c(to, field!(id.ps).get()).0);
    }
    Id::exchange(id, |channel, handle| channel.resolve_address(handle, from, to, timeout))
}

pub fn resolve_route(id: Handle<Id>, timeout: Duration) -> Result<()> {
    Id::exchange(id, |channel, handle| channel.resolve_route(handle, timeout))
}

impl Id {
    pub fn bind(&self, address: Address) -> Result<()> {
        self.channel()?.inner.bind(self.handle, address)?;
        self.refresh()
    }

    /// Shows the program what the manager now knows of the route.
    pub fn refresh(&self) -> Result<()> {
        let route = self.channel()?.inner.route(self.handle)?;
        let ends = [field!(self.route.addr.src_storage), field!(self.route.addr.dst_storage)];
        for (end, address) in ends.into_iter().zip([route.source, route.destination]) {
            if let Some(address) = address {
                end.set(to_c(address, field!(self.ps).get()).0);
            }
        }
        let Some(attachment) = route.attachment else { return Ok(()) };
        let ends = self.attach(&attachment)?;
        if let Some(path) = route.path {
            // SAFETY: the program reads the record only after the event that announces it.
            unsafe { self.path.as_ptr().write(record(ends, &path)) };
            field!(self.route.path_rec).set(self.path.as_ptr());
            field!(self.route.num_paths).set(1);
        }
        Ok(())
    }

    fn attach(&self, attachment: &Attachment) -> Result<rdma_ib_addr> {
        if self.device.get().is_none() {
            let device = Device::with_guid(attachment.guid)?;
            self.device.get_or_init(|| device);
            field!(self.verbs).set(device.context);
            field!(self.pd).set(device.pd);
            field!(self.port_num).set(attachment.port);
        }
        let [sgid, dgid] =
            [attachment.source, attachment.destination].map(|gid| ibv_gid { raw: gid.0 });
        let ends = rdma_ib_addr { sgid, dgid, pkey: attachment.pkey.to_be() };
        field!(self.route.addr.addr).set(ends);
        Ok(ends)
    }
}

fn record(rdma_ib_addr { sgid, dgid, pkey }: rdma_ib_addr, path: &Path) -> ibv_sa_path_rec {
    const EXACTLY: u8 = 2;
    ibv_sa_path_rec {
        dgid,
        sgid,
        dlid: path.destination.0.to_be(),
        slid: path.source.0.to_be(),
        flow_label: path.flow_label.to_be(),
        hop_limit: path.hop_limit,
        traffic_class: path.traffic_class,
        reversible: 1,
        numb_path: 1,
        pkey,
        sl: path.service_level,
        mtu_selector: EXACTLY,
        mtu: path.mtu as u8,
        rate_selector: EXACTLY,
        rate: path.rate,
        packet_life_time_selector: EXACTLY,
        packet_life_time: path.packet_lifetime,
        ..Default::default()
    }
}

fn timeout(milliseconds: c_int) -> Duration {
    Duration::from_millis(milliseconds.try_into().unwrap_or(0))
}
