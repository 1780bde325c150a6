//! One end of a reliable connection, with an outbox and an inbox.
//!
//! Nothing here is destroyed or freed, because an end lasts as long as its process.

use std::alloc::{Layout, alloc_zeroed};
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::{io, process, ptr, slice};

use adverb_abi::verbs::*;
use adverb_sys::protection::areas;
use adverb_verbs::{
    Access, Mtu, QpMask, QpState, QpType, RNR_RETRY_FOREVER, SendFlags, Status, Transport,
};
use anyhow::{Context, Result, bail, ensure};
use rustix::param::page_size;

use super::iwarp::{self, Listener};
use super::order::{Address, Memory, Operation};
use super::verbs::*;

/// How many requests each queue holds.
pub const DEPTH: u64 = 256;
/// The most requests that are posted in one call.
pub const LIST: u64 = 32;

const PORT: u8 = 1;
const MAX_INLINE: u32 = 64;
/// The `wr_id` of every receive. That of a send is the number of requests that it completes.
const RECEIVE: u64 = 0;

/// A queue pair, and all that it needs.
pub struct End {
    calls: ibv_context_ops,
    cq: *mut ibv_cq,
    qp: *mut ibv_qp,
    outbox: &'static [AtomicU8],
    inbox: &'static [AtomicU8],
    local_key: u32,
    listener: Option<Listener>,
    own: Address,
    peer: Address,
    /// A chain of identical requests, of which any tail can be posted. The last is signaled.
    requests: &'static mut [ibv_send_wr],
    receives: &'static mut [ibv_recv_wr],
    completions: [ibv_wc; LIST as usize],
    unfinished: u64,
    received: u64,
    /// How many more receives the queue has room for.
    vacant: u64,
}

impl End {
    /// Opens the first device, for messages of up to `bytes`.
    pub fn open(bytes: u32, memory: Memory) -> Result<Self> {
        let room = (bytes.max(1) as usize).next_multiple_of(page_size());
        let (context, device) = open_device()?;
        let (outbox, inbox) = allocate(2 * room, memory)?.split_at(room);
        let start = outbox.as_ptr().addr();
        let is_shareable = areas(start..start + 1)?.iter().any(|area| area.shared);
        let access = (Access::LOCAL_WRITE | remote_access(device.has_atomics)).bits();
        // SAFETY: each pointer is to a local or comes from an earlier call, and the region's
        // memory is never freed.
        let (calls, region, cq, qp, number) = unsafe {
            let pd = ibv_alloc_pd(context)?;
            let region = *ibv_reg_mr(pd, outbox[0].as_ptr(), 2 * room, access)?;
            let cq = ibv_create_cq(context, 2 * DEPTH as i32, 0, ptr::null_mut(), 0)?;
            let qp = ibv_create_qp(pd, &mut specification(cq))?;
            ((*context).ops, region, cq, qp, (*qp).qp_num)
        };
        // SAFETY: a context's device lasts as long as it does.
        let is_iwarp = unsafe { (*(*context).device).transport_type } == Transport::Iwarp as i32;
        let listener = is_iwarp.then(Listener::new).transpose()?;
        let port = listener.as_ref().map(|listener| listener.port);
        let boxes = [outbox, inbox].map(|bytes| bytes.as_ptr().expose_provenance() as u64);
        let sg_list = entry(boxes[1], bytes, region.lkey);
        let receive = ibv_recv_wr { wr_id: RECEIVE, next: ptr::null_mut(), sg_list, num_sge: 1 };
        Ok(Self {
            calls,
            cq,
            qp,
            outbox,
            inbox,
            local_key: region.lkey,
            listener,
            own: Address { qp: number, port, key: region.rkey, boxes, is_shareable, ..device },
            peer: Address::default(),
            requests: &mut [],
            receives: chain(receive, |receive| &mut receive.next),
            completions: Default::default(),
            unfinished: 0,
            received: 0,
            vacant: DEPTH,
        })
    }

    /// What its peer must know of it.
    pub fn address(&self) -> Address {
        self.own
    }

    /// Fills its receive queue, and takes it to RTS.
    pub fn connect(&mut self, peer: Address) -> Result<()> {
        use QpMask as M;
        self.peer = peer;
        self.modify(QpState::Init, M::PKEY_INDEX | M::PORT | M::ACCESS_FLAGS)?;
        self.replenish()?;
        match self.listener.as_ref().zip(peer.port) {
            Some((listener, port)) if listener.port < port => listener.accept(self.own.qp),
            Some((_, port)) => iwarp::dial(port, self.own.qp),
            None => {
                let responder = M::RQ_PSN | M::MAX_DEST_RD_ATOMIC | M::MIN_RNR_TIMER;
                let retries = M::TIMEOUT | M::RETRY_CNT | M::RNR_RETRY;
                self.modify(QpState::Rtr, M::AV | M::PATH_MTU | M::DEST_QPN | responder)?;
                self.modify(QpState::Rts, M::SQ_PSN | M::MAX_QP_RD_ATOMIC | retries)
            }
        }
    }

    fn modify(&self, state: QpState, mask: QpMask) -> Result<()> {
        let mask = (QpMask::STATE | mask).bits();
        // SAFETY: the queue pair is alive.
        unsafe { ibv_modify_qp(self.qp, &mut attributes(state, self.peer), mask) }.map(drop)
    }

    /// Reads a byte of the peer's outbox with `process_vm_readv`.
    pub fn try_cross_memory_attach(&self) -> io::Result<()> {
        let byte_at = |address: *mut u8| libc::iovec { iov_base: address.cast(), iov_len: 1 };
        let ours = byte_at(self.inbox[0].as_ptr());
        let theirs = byte_at(ptr::without_provenance_mut(self.peer.boxes[0] as usize));
        // SAFETY: it writes only a byte of the inbox.
        let copied = unsafe {
            libc::process_vm_readv(self.peer.process.cast_signed(), &ours, 1, &theirs, 1, 0)
        };
        if copied < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    }

    /// Sets what [`post`](Self::post) posts, and counts receives from zero again. Every operation
    /// copies from an outbox to an inbox, except that an atomic adds one to the peer's inbox.
    pub fn set_operation(&mut self, operation: Operation, bytes: u32) {
        let ([outbox, inbox], [peer_outbox, peer_inbox]) = (self.own.boxes, self.peer.boxes);
        let (opcode, local, remote_addr) = match operation {
            Operation::Send => (IBV_WR_SEND, outbox, 0),
            Operation::Write => (IBV_WR_RDMA_WRITE, outbox, peer_inbox),
            Operation::Read => (IBV_WR_RDMA_READ, inbox, peer_outbox),
            Operation::Atomic => (IBV_WR_ATOMIC_FETCH_AND_ADD, inbox, peer_inbox),
        };
        let sg_list = entry(local, bytes, self.local_key);
        let mut request = ibv_send_wr { opcode, sg_list, num_sge: 1, ..Default::default() };
        let rkey = self.peer.key;
        if operation == Operation::Atomic {
            request.wr.atomic = ibv_send_atomic { remote_addr, compare_add: 1, swap: 0, rkey };
        } else {
            request.wr.rdma = ibv_send_rdma { remote_addr, rkey };
        }
        if local == outbox && bytes <= MAX_INLINE {
            request.send_flags = SendFlags::INLINE.bits().into();
        }
        self.requests = chain(request, |request| &mut request.next);
        self.requests[LIST as usize - 1].send_flags |= u32::from(SendFlags::SIGNALED.bits());
        self.received = 0;
    }

    /// Posts from one to [`LIST`] requests.
    pub fn post(&mut self, count: u64) -> Result<()> {
        let list = &mut self.requests[(LIST - count) as usize..];
        list[count as usize - 1].wr_id = count;
        let post_send = self.calls.post_send.context("ibv_post_send is missing")?;
        // SAFETY: the requests and their memory are never freed.
        unsafe { post_send(self.qp, list.as_mut_ptr(), &mut ptr::null_mut()) }
            .check()
            .context("ibv_post_send")?;
        self.unfinished += count;
        Ok(())
    }

    /// Takes the completions that are waiting, and replaces the receives that were used.
    pub fn poll(&mut self) -> Result<()> {
        let poll_cq = self.calls.poll_cq.context("ibv_poll_cq is missing")?;
        // SAFETY: the array has that many entries.
        let count = unsafe { poll_cq(self.cq, LIST as i32, self.completions.as_mut_ptr()) };
        let count = usize::try_from(count).context("ibv_poll_cq failed")?;
        for completion in &self.completions[..count] {
            match (Status::from_raw(completion.status).unwrap_or(Status::General), completion.wr_id)
            {
                (Status::Success, RECEIVE) => {
                    self.received += 1;
                    self.vacant += 1;
                }
                (Status::Success, finished) => self.unfinished -= finished,
                (status, _) => bail!("a request completed with {status}"),
            }
        }
        self.replenish()
    }

    /// How many requests are not known to have finished.
    pub fn unfinished(&self) -> u64 {
        self.unfinished
    }

    /// How many messages have been received.
    pub fn received(&self) -> u64 {
        self.received
    }

    /// A byte of its inbox.
    pub fn inbox(&self, index: u32) -> u8 {
        self.inbox[index as usize].load(Acquire)
    }

    /// Sets a byte of its inbox.
    pub fn set_inbox(&self, index: u32, byte: u8) {
        self.inbox[index as usize].store(byte, Relaxed);
    }

    /// Sets a byte of its outbox.
    pub fn set_outbox(&self, index: u32, byte: u8) {
        self.outbox[index as usize].store(byte, Relaxed);
    }

    fn replenish(&mut self) -> Result<()> {
        while self.vacant >= LIST {
            let post_recv = self.calls.post_recv.context("ibv_post_recv is missing")?;
            // SAFETY: the requests and their memory are never freed.
            unsafe { post_recv(self.qp, self.receives.as_mut_ptr(), &mut ptr::null_mut()) }
                .check()
                .context("ibv_post_recv")?;
            self.vacant -= LIST;
        }
        Ok(())
    }
}

/// The first device's context, and the part of an address that the device decides.
fn open_device() -> Result<(*mut ibv_context, Address)> {
    load_stock_library()?;
    let (mut limits, mut port, mut gid) = Default::default();
    // SAFETY: each pointer is to a local or comes from an earlier call.
    let context = unsafe {
        let device = *ibv_get_device_list(ptr::null_mut())?;
        ensure!(!device.is_null(), "there is no device");
        let context = ibv_open_device(device)?;
        ibv_query_device(context, &mut limits)?;
        ibv_query_port(context, PORT, &mut port)?;
        ibv_query_gid(context, PORT, 0, &mut gid)?;
        context
    };
    let (lid, gid, has_atomics) = (port.lid, gid.raw, limits.atomic_cap != 0);
    Ok((context, Address { process: process::id(), lid, gid, has_atomics, ..Address::default() }))
}

/// The bytes are atomic, because the NIC reads and writes them at any time.
/// Either kind starts at a page, so that they differ in nothing else.
fn allocate(length: usize, memory: Memory) -> Result<&'static [AtomicU8]> {
    let layout = match memory {
        Memory::PageAligned => Layout::from_size_align(length, page_size())?,
        Memory::Heap => Layout::array::<u8>(length + page_size())?,
    };
    // SAFETY: the length is not zero.
    let start = unsafe { alloc_zeroed(layout) };
    ensure!(!start.is_null(), "cannot allocate {length} bytes");
    // SAFETY: that many bytes are initialised, and never freed.
    Ok(unsafe { slice::from_raw_parts(start.add(start.align_offset(page_size())).cast(), length) })
}

fn entry(addr: u64, length: u32, lkey: u32) -> *mut ibv_sge {
    Box::leak(Box::new(ibv_sge { addr, length, lkey }))
}

/// [`LIST`] copies of `request`, each linked to the next.
fn chain<T: Copy>(request: T, next: impl Fn(&mut T) -> &mut *mut T) -> &'static mut [T] {
    let list = vec![request; LIST as usize].leak();
    for index in 1..list.len() {
        *next(&mut list[index - 1]) = &raw mut list[index];
    }
    list
}

fn specification(cq: *mut ibv_cq) -> ibv_qp_init_attr {
    let cap = ibv_qp_cap {
        max_send_wr: DEPTH as u32,
        max_recv_wr: DEPTH as u32,
        max_send_sge: 1,
        max_recv_sge: 1,
        max_inline_data: MAX_INLINE,
    };
    ibv_qp_init_attr {
        send_cq: cq,
        recv_cq: cq,
        cap,
        qp_type: QpType::Rc as u32,
        ..Default::default()
    }
}

fn remote_access(has_atomics: bool) -> Access {
    if has_atomics { Access::REMOTE } else { Access::REMOTE - Access::REMOTE_ATOMIC }
}

/// Every attribute that any transition needs. The path has a GRH, which suits both kinds of link.
fn attributes(state: QpState, peer: Address) -> ibv_qp_attr {
    let grh =
        ibv_global_route { dgid: ibv_gid { raw: peer.gid }, hop_limit: 1, ..Default::default() };
    ibv_qp_attr {
        qp_state: state as u32,
        port_num: PORT,
        qp_access_flags: remote_access(peer.has_atomics).bits(),
        ah_attr: ibv_ah_attr {
            grh,
            dlid: peer.lid,
            is_global: 1,
            port_num: PORT,
            ..Default::default()
        },
        path_mtu: Mtu::Mtu4096 as u32,
        dest_qp_num: peer.qp,
        max_rd_atomic: 16,
        max_dest_rd_atomic: 16,
        min_rnr_timer: 1,
        timeout: 18,
        retry_cnt: 7,
        rnr_retry: RNR_RETRY_FOREVER,
        ..Default::default()
    }
}
