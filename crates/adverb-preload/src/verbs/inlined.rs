//! The commonest calls, compiled once for each driver.
//!
//! A context's function table is its own, so a driver's context gets functions that know the types
//! of its queues. Conversion, checks and encoding then become one piece of code, with no request
//! or completion built in memory between them. Any other call takes the general way.

use std::any::Any;
use std::ffi::c_int;
use std::{ptr, slice};

use adverb_abi::verbs::*;
use adverb_families::bnxt_re::BnxtRe;
use adverb_families::driver::{Driver, DriverContext, DriverCq, DriverQp};
use adverb_families::efa::Efa;
use adverb_families::irdma::Irdma;
use adverb_families::mlx5::Mlx5;
use adverb_families::qedr::Qedr;
use adverb_verbs::provider::{self, QueuePair};
use adverb_verbs::{Batch, Error, Operation, SendRequest};

use super::{
    Cq, Extended, Linked, Qp, ibv_poll_cq, ibv_post_recv, ibv_post_send, ibv_wr_complete, to_c,
};
use crate::edge::{self, Count, Errno, Handle};

/// The functions of a context's queues.
pub(super) struct Functions {
    pub table: ibv_context_ops,
    /// Its own end for a batch of `ibv_wr_*`, if it has one.
    pub wr_complete: Option<unsafe extern "C" fn(*mut ibv_qp_ex) -> c_int>,
}

/// Puts the functions of `context`'s own driver in `table`, if it has one.
pub(super) fn specialise(context: &dyn provider::Context, table: ibv_context_ops) -> Functions {
    let candidates = [of::<Efa>, of::<BnxtRe>, of::<Irdma>, of::<Mlx5>, of::<Qedr>];
    let general = Functions { table, wr_complete: None };
    candidates.iter().find_map(|of| of(context, table)).unwrap_or(general)
}

fn of<D: Driver>(context: &dyn Any, table: ibv_context_ops) -> Option<Functions> {
    let table = ibv_context_ops {
        post_send: Some(post_send::<D>),
        post_recv: Some(post_recv::<D>),
        poll_cq: Some(poll_cq::<D>),
        ..table
    };
    let functions = Functions { table, wr_complete: Some(wr_complete::<D>) };
    context.is::<DriverContext<D>>().then_some(functions)
}

/// Defines a function that posts a lone request for which `usual` holds.
macro_rules! post {
    ($name:ident($wr:ident: $type:ty) if $usual:expr, given |$qp:pat_param| $queue:expr, else $general:ident) => {
        unsafe extern "C" fn $name<D: Driver>(
            qp: *mut ibv_qp,
            list: *mut $type,
            bad_wr: *mut *mut $type,
        ) -> c_int {
            // SAFETY: the program keeps the contract of the verb, and reached this through the
            // table of the queue pair's context, where those with queues have this type.
            unsafe {
                match (Handle::<Qp>::from_ptr(qp), list.as_ref()) {
                    (Some(qp), Some($wr)) if $wr.next.is_null() && qp.has_queues && $usual => {
                        edge::fast::<Errno, _>(
                            stringify!($general),
                            #[inline(always)]
                            move || {
                                let (inner, $qp) =
                                    (&*ptr::from_ref(&*qp.inner).cast::<DriverQp<D>>(), &*qp);
                                let request = $wr
                                    .convert($queue)
                                    .map_err(|error| refuse(error, list, bad_wr))?;
                                let posted = inner.$name(slice::from_ref(&request), Batch::Prefix);
                                posted.map_err(|refused| {
                                    qp.blame(refuse(refused.error, list, bad_wr))
                                })
                            },
                        )
                    }
                    _ => $general(qp, list, bad_wr),
                }
            }
        }
    };
}
post!(post_send(wr: ibv_send_wr) if wr.opcode == IBV_WR_SEND && has_one(wr.num_sge, wr.sg_list), given |qp| qp, else ibv_post_send);
post!(post_recv(wr: ibv_recv_wr) if has_one(wr.num_sge, wr.sg_list), given |_| &(), else ibv_post_recv);

#[inline(always)]
fn has_one(count: c_int, list: *mut ibv_sge) -> bool {
    count == 1 && !list.is_null()
}

/// # Safety
///
/// `bad_wr` must be null or writable.
#[cold]
unsafe fn refuse<W>(error: Error, wr: *mut W, bad_wr: *mut *mut W) -> Error {
    if !bad_wr.is_null() {
        // SAFETY: the caller's promise.
        unsafe { bad_wr.write(wr) };
    }
    error
}

unsafe extern "C" fn wr_complete<D: Driver>(qp: *mut ibv_qp_ex) -> c_int {
    // SAFETY: the program has called `ibv_wr_start`, and keeps the contract of the verb. All the
    // queue pairs of this one's context have this type.
    unsafe {
        let Some(handle) = Handle::<Extended<Qp>>::from_ptr(qp) else { return ibv_wr_complete(qp) };
        match handle.staging.state().lone() {
            Some(&request @ SendRequest { operation: Operation::Send, sges: [_], .. }) => {
                edge::fast::<Errno, _>(
                    "ibv_wr_complete",
                    #[inline(always)]
                    move || {
                        let inner = &*ptr::from_ref(&*handle.inner).cast::<DriverQp<D>>();
                        let request = SendRequest { operation: Operation::Send, ..request };
                        let posted = inner.post_send(slice::from_ref(&request), Batch::Whole);
                        handle.end_batch();
                        posted.map_err(|refused| handle.blame(refused.error))
                    },
                )
            }
            _ => ibv_wr_complete(qp),
        }
    }
}

unsafe extern "C" fn poll_cq<D: Driver>(
    cq: *mut ibv_cq,
    num_entries: c_int,
    wc: *mut ibv_wc,
) -> c_int {
    // SAFETY: the program keeps the contract of the verb, and reached this through the table of
    // the queue's context, all of whose queues have this type. A poll keeps to its limit.
    unsafe {
        match Handle::<Cq>::from_ptr(cq) {
            Some(cq) if num_entries > 0 && !wc.is_null() => edge::fast::<Count, _>(
                "ibv_poll_cq",
                #[inline(always)]
                move || {
                    let inner = &*ptr::from_ref(&*cq.inner).cast::<DriverCq<D>>();
                    let store = move |at, completion: &_| wc.add(at).write(to_c(completion));
                    // The first of these compiles to no loop.
                    Ok(match num_entries {
                        1 => inner.poll_into(1, store),
                        _ => inner.poll_into(num_entries as usize, store),
                    } as c_int)
                },
            ),
            _ => ibv_poll_cq(cq, num_entries, wc),
        }
    }
}
