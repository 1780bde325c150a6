//! Connects the sides through librdmacm, which is the only way on iWARP.
//!
//! Its ids have no channel, so each call waits for its outcome. They last as long as the process.

use std::net::Ipv4Addr;
use std::ptr;

use adverb_abi::rdmacm::{rdma_cm_id, rdma_conn_param};
use adverb_verbs::cm::{Parameters, PortSpace};
use anyhow::Result;

use super::verbs::*;

const MILLISECONDS: i32 = 2000;

/// An id that listens on loopback.
pub struct Listener {
    id: *mut rdma_cm_id,
    /// Its port, in network order.
    pub port: u16,
}

impl Listener {
    pub fn new() -> Result<Self> {
        let id = create_id()?;
        // SAFETY: the id is alive.
        unsafe {
            rdma_bind_addr(id, &loopback(0))?;
            rdma_listen(id, 1)?;
            Ok(Self { id, port: rdma_get_src_port(id)? })
        }
    }

    /// Connects the QP with this number to the next that dials.
    pub fn accept(&self, qp: u32) -> Result<()> {
        let mut id = ptr::null_mut();
        // SAFETY: the ids are alive.
        unsafe {
            rdma_get_request(self.id, &mut id)?;
            rdma_accept(id, &mut terms(qp)).map(drop)
        }
    }
}

/// Connects the QP with this number to the [`Listener`] that has `port`.
pub fn dial(port: u16, qp: u32) -> Result<()> {
    let id = create_id()?;
    // SAFETY: the id is alive.
    unsafe {
        rdma_resolve_addr(id, ptr::null(), &loopback(port), MILLISECONDS)?;
        rdma_resolve_route(id, MILLISECONDS)?;
        rdma_connect(id, &mut terms(qp)).map(drop)
    }
}

fn create_id() -> Result<*mut rdma_cm_id> {
    let mut id = ptr::null_mut();
    // SAFETY: it writes only `id`.
    unsafe { rdma_create_id(ptr::null_mut(), &mut id, 0, PortSpace::Tcp as u32) }.map(|_| id)
}

fn loopback(port: u16) -> libc::sockaddr_in {
    let sin_addr = libc::in_addr { s_addr: Ipv4Addr::LOCALHOST.to_bits().to_be() };
    libc::sockaddr_in { sin_family: libc::AF_INET as _, sin_port: port, sin_addr, sin_zero: [0; 8] }
}

fn terms(qp_num: u32) -> rdma_conn_param {
    let [initiator_depth, responder_resources] = [Parameters::MOST; 2];
    rdma_conn_param { qp_num, initiator_depth, responder_resources, ..Default::default() }
}
