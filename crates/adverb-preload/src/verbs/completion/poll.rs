//! Polling: into an array, or one completion at a time.

use std::ffi::{c_int, c_void};

use adverb_abi::verbs::*;
use adverb_verbs::{Completion, Result, ensure};

use super::Cq;
use crate::edge::{Count, Found, Handle, room, set_errno};
use crate::verbs::Extended;

type CqEx = Handle<Extended<Cq>>;

entry! {
    guarded fn ibv_poll_cq(cq: Handle<Cq>, num_entries: c_int, wc: *mut ibv_wc) -> Count {
        // SAFETY: the program passes an array of this length.
        let mut places = unsafe { room(wc, num_entries.max(0) as usize, "wc") }?.iter_mut();
        let count = cq.inner.poll(places.len(), &mut |completion| {
            if let Some(place) = places.next() {
                place.write(to_c(completion));
            }
        })?;
        Ok(count as c_int)
    }

    guarded fn ibv_start_poll(cq: CqEx, attr: Option<&ibv_poll_cq_attr>) -> Found {
        ensure!(attr.is_none_or(|attr| attr.comp_mask == 0), "comp_mask must be 0");
        cq.current.enter();
        // SAFETY: this thread has entered.
        let found = unsafe { advance(&cq) };
        if !matches!(found, Ok(true)) {
            cq.current.leave();
        }
        found
    }

    guarded fn ibv_next_poll(cq: CqEx) -> Found {
        // SAFETY: the program calls this only after `ibv_start_poll` found something.
        unsafe { advance(&cq) }
    }

    fast fn ibv_end_poll(cq: CqEx) {
        cq.current.leave();
        Ok(())
    }
}

/// Defines the functions that read the current completion, and the table that holds them.
macro_rules! readers {
    ($($slot:ident: $function:ident($cq:ident, $current:ident) -> $type:ty = $value:expr;)+) => {
        entry! {$(
            fast fn $function($cq: CqEx) -> $type {
                // SAFETY: the program reads only between `ibv_start_poll` and `ibv_end_poll`.
                let $current = &*unsafe { $cq.current.state() };
                Ok($value)
            }
        )+}

        /// A queue's struct, with only its functions filled in.
        pub(super) fn table() -> ibv_cq_ex {
            ibv_cq_ex {
                start_poll: Some(ibv_start_poll),
                next_poll: Some(ibv_next_poll),
                end_poll: Some(ibv_end_poll),
                $($slot: Some($function),)+
                read_tm_info: Some(absent),
                ..Default::default()
            }
        }
    };
}
readers! {
    read_opcode: ibv_wc_read_opcode(cq, c) -> u32 = to_c(c).opcode;
    read_vendor_err: ibv_wc_read_vendor_err(cq, c) -> u32 = to_c(c).vendor_err;
    read_byte_len: ibv_wc_read_byte_len(cq, c) -> u32 = to_c(c).byte_len;
    read_imm_data: ibv_wc_read_imm_data(cq, c) -> u32 = to_c(c).imm_data;
    read_qp_num: ibv_wc_read_qp_num(cq, c) -> u32 = to_c(c).qp_num;
    read_src_qp: ibv_wc_read_src_qp(cq, c) -> u32 = to_c(c).src_qp;
    read_wc_flags: ibv_wc_read_wc_flags(cq, c) -> u32 = to_c(c).wc_flags;
    read_slid: ibv_wc_read_slid(cq, c) -> u32 = to_c(c).slid.into();
    read_sl: ibv_wc_read_sl(cq, c) -> u8 = to_c(c).sl;
    read_dlid_path_bits: ibv_wc_read_dlid_path_bits(cq, c) -> u8 = to_c(c).dlid_path_bits;
    read_flow_tag: ibv_wc_read_flow_tag(cq, c) -> u32 = c.flow_tag();
    read_cvlan: ibv_wc_read_cvlan(cq, c) -> u16 = c.partition;
    read_completion_ts: ibv_wc_read_completion_ts(cq, c) -> u64 = c.timestamp;
    read_completion_wallclock_ns: ibv_wc_read_completion_wallclock_ns(cq, c) -> u64 =
        cq.context.inner.wall_clock(c.timestamp)?;
}

/// Reads a field that no queue can be created with. The header calls it without a check.
extern "C" fn absent(_: *mut ibv_cq_ex, _: *mut c_void) {
    set_errno(libc::EOPNOTSUPP);
}

/// Makes the next completion the current one, if there is one.
///
/// # Safety
///
/// This thread must be in the queue's section.
#[inline]
unsafe fn advance(cq: &Cq) -> Result<bool> {
    let count = cq.inner.poll(1, &mut |completion| {
        // SAFETY: the section guards the current completion, and these two fields of it.
        unsafe {
            *cq.current.state() = *completion;
            (*cq.c.as_ptr()).wr_id = completion.id;
            (*cq.c.as_ptr()).status = completion.status as u32;
        }
    })?;
    Ok(count != 0)
}

#[inline(always)]
pub(crate) fn to_c(completion: &Completion) -> ibv_wc {
    ibv_wc {
        wr_id: completion.id,
        status: completion.status as u32,
        opcode: completion.opcode as u32,
        vendor_err: completion.vendor_error,
        byte_len: completion.length,
        imm_data: completion.extra,
        qp_num: completion.qp.0,
        src_qp: completion.source_qp.0,
        wc_flags: completion.flags.bits().into(),
        pkey_index: completion.partition,
        slid: completion.source_lid.0,
        sl: completion.service_level,
        dlid_path_bits: completion.path_bits,
    }
}
