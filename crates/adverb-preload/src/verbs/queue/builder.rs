//! The `ibv_wr_*` functions, which build a batch of requests and post it whole or not at all.

use std::ffi::c_void;

use adverb_abi::verbs::*;
use adverb_verbs::{
    Batch, Destination, Error, Key, Operation, PostError, Result, SendFlags, Sge, SrqNumber,
};

use super::staging::Staging;
use super::{Qp, datagram, immediate, remote, segmentation, sges};
use crate::edge::{Argument, Errno, Handle, array};
use crate::verbs::{Ah, Context, Extended, bind};

type QpEx = Handle<Extended<Qp>>;

entry! {
    fast fn ibv_wr_start(qp: QpEx) {
        qp.staging.enter();
        Ok(())
    }

    guarded fn ibv_wr_complete(qp: QpEx) -> Errno {
        // SAFETY: the program has called `ibv_wr_start`.
        let requests = unsafe { qp.staging.state() }.requests().map_err(PostError::from);
        // SAFETY: as above. Inline SGEs point into the staging, and the program gives the device
        // the memory that the others name.
        unsafe { qp.end_with(requests.and_then(|list| qp.inner.post_send(list, Batch::Whole))) }
    }

    fast fn ibv_wr_abort(qp: QpEx) {
        // SAFETY: the program has called `ibv_wr_start`.
        unsafe {
            drop(qp.staging.state().requests());
            qp.end_with(Ok(()))
        }
    }

    fast fn ibv_wr_send(qp: QpEx) {
        begin(qp, || Ok(Operation::Send))
    }

    fast fn ibv_wr_send_imm(qp: QpEx, imm_data: u32) {
        begin(qp, || Ok(Operation::SendWithImmediate(immediate(imm_data))))
    }

    fast fn ibv_wr_send_inv(qp: QpEx, rkey: u32) {
        begin(qp, || Ok(Operation::SendWithInvalidate(Key(rkey))))
    }

    fast fn ibv_wr_send_tso(qp: QpEx, hdr: *mut c_void, hdr_sz: u16, mss: u16) {
        begin(qp, || segmentation(hdr, hdr_sz, mss).map(Operation::Tso))?;
        // SAFETY: the program passes a header of this length.
        step(qp, |staging| staging.keep_header(unsafe { array(hdr.cast(), hdr_sz.into(), "hdr") }?))
    }

    fast fn ibv_wr_rdma_write(qp: QpEx, rkey: u32, address: u64) {
        begin(qp, || Ok(Operation::Write(remote(rkey, address))))
    }

    fast fn ibv_wr_rdma_write_imm(qp: QpEx, rkey: u32, address: u64, imm_data: u32) {
        begin(qp, || Ok(Operation::WriteWithImmediate(remote(rkey, address), immediate(imm_data))))
    }

    fast fn ibv_wr_rdma_read(qp: QpEx, rkey: u32, address: u64) {
        begin(qp, || Ok(Operation::Read(remote(rkey, address))))
    }

    fast fn ibv_wr_atomic_cmp_swp(qp: QpEx, rkey: u32, address: u64, compare: u64, swap: u64) {
        begin(qp, || Ok(Operation::CompareSwap { target: remote(rkey, address), compare, swap }))
    }

    fast fn ibv_wr_atomic_fetch_add(qp: QpEx, rkey: u32, address: u64, add: u64) {
        begin(qp, || Ok(Operation::FetchAdd { target: remote(rkey, address), add }))
    }

    fast fn ibv_wr_atomic_write(qp: QpEx, rkey: u32, address: u64, atomic_wr: *const c_void) {
        begin(qp, || {
            // SAFETY: the program passes 8 bytes, which need not be aligned.
            let bytes = unsafe { <&[u8; 8]>::from_c(atomic_wr.cast_mut().cast(), "atomic_wr") }?;
            let (target, value) = (remote(rkey, address), u64::from_ne_bytes(*bytes));
            Ok(Operation::AtomicWrite { target, value })
        })
    }

    fast fn ibv_wr_local_inv(qp: QpEx, rkey: u32) {
        begin(qp, || Ok(Operation::LocalInvalidate(Key(rkey))))
    }

    fast fn ibv_wr_bind_mw(qp: QpEx, mw: *mut ibv_mw, rkey: u32, info: *mut ibv_mw_bind_info) {
        // SAFETY: the program passes its live objects.
        begin(qp, || unsafe { bind(&qp.context, mw, rkey, Argument::from_c(info, "bind_info")?) })
    }

    fast fn ibv_wr_set_ud_addr(qp: QpEx, ah: Option<Handle<Ah>>, remote_qpn: u32, qkey: u32) {
        stage_destination(qp, datagram(ah, remote_qpn, qkey))
    }

    fast fn ibv_wr_set_xrc_srqn(qp: QpEx, remote_srqn: u32) {
        stage_destination(qp, Destination::Xrc(SrqNumber(remote_srqn)))
    }

    fast fn ibv_wr_set_sge(qp: QpEx, lkey: u32, address: u64, length: u32) {
        set(qp, |staging| staging.set_sge(Sge { address, length, key: Key(lkey) }))
    }

    fast fn ibv_wr_set_sge_list(qp: QpEx, num_sge: usize, sg_list: *const ibv_sge) {
        // SAFETY: the program passes a list of this length.
        step(qp, |staging| staging.set_sges(unsafe { sges(sg_list, num_sge) }?))
    }

    fast fn ibv_wr_set_inline_data(qp: QpEx, addr: *mut c_void, length: usize) {
        // SAFETY: the program passes a buffer of this length.
        step(qp, |staging| unsafe { set_inline(staging, &[ibv_data_buf { addr, length }]) })
    }

    fast fn ibv_wr_set_inline_data_list(qp: QpEx, num_buf: usize, buf_list: *const ibv_data_buf) {
        // SAFETY: the program passes a list of this length, of valid buffers.
        step(qp, |staging| unsafe { set_inline(staging, array(buf_list, num_buf, "buf_list")?) })
    }
}

/// A queue pair's struct, with only its functions filled in.
pub(super) fn table(context: &Context) -> ibv_qp_ex {
    ibv_qp_ex {
        wr_start: Some(ibv_wr_start),
        wr_complete: context.wr_complete.or(Some(ibv_wr_complete)),
        wr_abort: Some(ibv_wr_abort),
        wr_send: Some(ibv_wr_send),
        wr_send_imm: Some(ibv_wr_send_imm),
        wr_send_inv: Some(ibv_wr_send_inv),
        wr_rdma_write: Some(ibv_wr_rdma_write),
        wr_rdma_write_imm: Some(ibv_wr_rdma_write_imm),
        wr_rdma_read: Some(ibv_wr_rdma_read),
        wr_atomic_cmp_swp: Some(ibv_wr_atomic_cmp_swp),
        wr_atomic_fetch_add: Some(ibv_wr_atomic_fetch_add),
        wr_atomic_write: Some(ibv_wr_atomic_write),
        wr_local_inv: Some(ibv_wr_local_inv),
        wr_bind_mw: Some(ibv_wr_bind_mw),
        wr_set_ud_addr: Some(ibv_wr_set_ud_addr),
        wr_set_xrc_srqn: Some(ibv_wr_set_xrc_srqn),
        wr_set_sge: Some(ibv_wr_set_sge),
        wr_set_sge_list: Some(ibv_wr_set_sge_list),
        wr_set_inline_data: Some(ibv_wr_set_inline_data),
        wr_set_inline_data_list: Some(ibv_wr_set_inline_data_list),
        wr_send_tso: Some(ibv_wr_send_tso),
        wr_flush: Some(flush),
        ..Default::default()
    }
}

unsafe extern "C" fn flush(qp: *mut ibv_qp_ex, _: u32, _: u64, _: usize, _: u8, _: u8) {
    // SAFETY: the program passes its live queue pair.
    if let Some(qp) = unsafe { QpEx::from_ptr(qp) } {
        let _ = begin(qp, || Err(Error::unsupported("IBV_WR_FLUSH")));
    }
}

/// Adds a request that is the `wqe` itself.
pub(crate) fn stage_raw_wqe(qp: QpEx, wqe: Result<&[u8]>) -> Result<()> {
    begin(qp, || Ok(Operation::Descriptor))?;
    step(qp, |staging| staging.keep_raw_wqe(wqe?))
}

/// Sets where the latest request goes.
#[inline(always)]
pub(crate) fn stage_destination(qp: QpEx, destination: Destination) -> Result<()> {
    set(qp, |staging| staging.set_destination(destination))
}

/// Starts a request with the `wr_id` and `wr_flags` that the program has set.
#[inline(always)]
fn begin(qp: QpEx, operation: impl FnOnce() -> Result<Operation>) -> Result<()> {
    // SAFETY: the section that the program is in guards these fields too.
    let (id, flags) = unsafe { ((*qp.as_ptr()).wr_id, (*qp.as_ptr()).wr_flags) };
    let flags = SendFlags::from_bits_truncate(flags as u8);
    step(qp, |staging| operation().map(|operation| staging.begin(id, flags, operation)))
}

/// Its error is left for `ibv_wr_complete` to return.
#[inline(always)]
fn step(qp: QpEx, step: impl FnOnce(&mut Staging) -> Result<()>) -> Result<()> {
    set(qp, |staging| staging.step(step))
}

#[inline(always)]
fn set(qp: QpEx, set: impl FnOnce(&mut Staging)) -> Result<()> {
    // SAFETY: the program builds only after `ibv_wr_start`, and before the batch ends.
    set(unsafe { qp.staging.state() });
    Ok(())
}

/// # Safety
///
/// Each buffer must be readable.
#[inline(always)]
unsafe fn set_inline(staging: &mut Staging, buffers: &[ibv_data_buf]) -> Result<()> {
    let length = buffers.iter().fold(0u64, |sum, buffer| sum.saturating_add(buffer.length as u64));
    // SAFETY: the caller's promise.
    let bytes = |buffer: &ibv_data_buf| unsafe { array(buffer.addr.cast(), buffer.length, "addr") };
    staging.set_inline(length, buffers.iter().map(bytes))
}
