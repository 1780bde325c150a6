//! The commonest calls, compiled once for each driver.
//!
//! A context's function table is its own, so a driver's context gets functions that know the types
//! of its queues. Conversion, checks and encoding then become one piece of code, with no request
//! or completion built in memory between them. Every other way is marked cold:
//! so many conditions would make the usual one look too rare to inline.

use std::any::Any;
use std::ffi::c_int;
use std::{hint, ptr, slice};

use adverb_abi::verbs::*;
use adverb_families::bnxt_re::BnxtRe;
use adverb_families::driver::{Driver, DriverContext, DriverCq, DriverQp};
use adverb_families::efa::Efa;
use adverb_families::irdma::Irdma;
use adverb_families::mlx5::Mlx5;
use adverb_families::qedr::Qedr;
use adverb_verbs::provider::{self, QueuePair};
use adverb_verbs::{Batch, Destination, Error, Operation, Result, SendFlags, SendRequest};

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

fn of<D: Driver>(context: &dyn Any, mut table: ibv_context_ops) -> Option<Functions> {
    if context.downcast_ref::<DriverContext<D>>()?.is_modelled() {
        table.post_send = Some(guarded_post_send::<D>);
        table.post_recv = Some(guarded_post_recv::<D>);
        table.poll_cq = Some(guarded_poll_cq::<D>);
        return Some(Functions { table, wr_complete: Some(guarded_wr_complete::<D>) });
    }
    table.post_send = Some(post_send::<D>);
    table.post_recv = Some(post_recv::<D>);
    table.poll_cq = Some(poll_cq::<D>);
    Some(Functions { table, wr_complete: Some(wr_complete::<D>) })
}

/// Defines the same functions for a driver on a model, where they take the software NIC's locks.
macro_rules! guarded {
    ($($name:ident = $verb:ident($($parameter:ident: $type:ty),+);)+) => {$(
        unsafe extern "C" fn $name<D: Driver>($($parameter: $type),+) -> c_int {
            // SAFETY: it has the same contract.
            edge::guarded(move || unsafe { $verb::<D>($($parameter),+) })
        }
    )+};
}
guarded! {
    guarded_post_send = post_send(qp: *mut ibv_qp, wr: *mut ibv_send_wr, bad: *mut *mut ibv_send_wr);
    guarded_post_recv = post_recv(qp: *mut ibv_qp, wr: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr);
    guarded_poll_cq = poll_cq(cq: *mut ibv_cq, num_entries: c_int, wc: *mut ibv_wc);
    guarded_wr_complete = wr_complete(qp: *mut ibv_qp_ex);
}

/// Chooses the code for a list. It only jumps, so no way pays for the registers of another.
///
/// A lone request that is known here saves 130 to 200 instructions. Atomics go as lists, since a NIC
/// takes far longer than that over each.
#[inline(never)]
unsafe extern "C" fn post_send<D: Driver>(
    qp: *mut ibv_qp,
    list: *mut ibv_send_wr,
    bad_wr: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the program keeps the contract of the verb, and reached this through the table of
    // the queue pair's context. Each way gets only the requests that it is for.
    unsafe {
        let (Some(true), Some(wr)) =
            (Handle::<Qp>::from_ptr(qp).map(|qp| qp.has_queues), list.as_ref())
        else {
            adverb_verbs::cold_path();
            return ibv_post_send(qp, list, bad_wr);
        };
        if !wr.next.is_null() || wr.sg_list.is_null() {
            return send_list::<D>(qp, list, bad_wr);
        }
        if (wr.num_sge, wr.opcode) == (1, IBV_WR_SEND) {
            return send_lone::<D, IBV_WR_SEND, 1>(qp, list, bad_wr);
        }
        adverb_verbs::cold_path();
        macro_rules! ways {
            ($($opcode:ident of $sges:literal),+) => {
                match (wr.num_sge, wr.opcode) {
                    $(($sges, $opcode) => send_lone::<D, $opcode, $sges>(qp, list, bad_wr),)+
                    _ => send_list::<D>(qp, list, bad_wr),
                }
            };
        }
        ways! {
            IBV_WR_RDMA_WRITE of 1, IBV_WR_RDMA_WRITE_WITH_IMM of 1, IBV_WR_SEND_WITH_IMM of 1,
            IBV_WR_RDMA_READ of 1, IBV_WR_SEND of 2
        }
    }
}

/// # Safety
///
/// As for `ibv_post_send`. The queue pair must be a [`DriverQp<D>`], and the request must have this
/// opcode and a list of so many SGEs.
#[inline(never)]
unsafe extern "C" fn send_lone<D: Driver, const OPCODE: u32, const SGES: c_int>(
    qp: *mut ibv_qp,
    wr: *mut ibv_send_wr,
    bad_wr: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        let qp = Handle::<Qp>::from_ptr(qp).unwrap_unchecked();
        edge::fast::<Errno, _>(
            "ibv_post_send",
            #[inline(always)]
            move || {
                hint::assert_unchecked((*wr).opcode == OPCODE);
                hint::assert_unchecked((*wr).num_sge == SGES);
                hint::assert_unchecked(!(*wr).sg_list.is_null());
                let request = (*wr).convert(&qp).map_err(|error| refuse(error, wr, bad_wr))?;
                let posted =
                    driver_qp::<D>(&qp).post_send(slice::from_ref(&request), Batch::Prefix);
                posted.map_err(|refused| qp.blame(refuse(refused.error, wr, bad_wr)))
            },
        )
    }
}

#[inline(never)]
unsafe extern "C" fn post_recv<D: Driver>(
    qp: *mut ibv_qp,
    list: *mut ibv_recv_wr,
    bad_wr: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the program keeps the contract of the verb, and reached this through the table of
    // the queue pair's context.
    unsafe {
        match (Handle::<Qp>::from_ptr(qp), list.as_ref()) {
            (Some(qp), Some(wr))
                if wr.next.is_null() && qp.has_queues && has_one(wr.num_sge, wr.sg_list) =>
            {
                edge::fast::<Errno, _>(
                    "ibv_post_recv",
                    #[inline(always)]
                    move || {
                        let inner = driver_qp::<D>(&qp);
                        let request =
                            wr.convert(&()).map_err(|error| refuse(error, list, bad_wr))?;
                        let posted = inner.post_recv(slice::from_ref(&request), Batch::Prefix);
                        posted.map_err(|refused| qp.blame(refuse(refused.error, list, bad_wr)))
                    },
                )
            }
            _ => {
                adverb_verbs::cold_path();
                recv_list::<D>(qp, list, bad_wr)
            }
        }
    }
}

/// # Safety
///
/// The queue pair must have queues, and its context the driver `D`.
#[inline]
unsafe fn driver_qp<D: Driver>(qp: &Qp) -> &DriverQp<D> {
    // SAFETY: those are the queue pairs of this type.
    unsafe { &*ptr::from_ref(&*qp.inner).cast() }
}

/// Defines a function that posts any list in one pass. Each `usual` request gets its own code.
macro_rules! list {
    ($name:ident($wr:ident: $type:ty) by $append:ident, usually [$($usual:expr),+], given |$qp:pat_param| $queue:expr, else $verb:ident) => {
        #[inline(never)]
        unsafe extern "C" fn $name<D: Driver>(
            qp: *mut ibv_qp,
            list: *mut $type,
            bad_wr: *mut *mut $type,
        ) -> c_int {
            // SAFETY: as in `post_recv`.
            unsafe {
                let Some(qp) = Handle::<Qp>::from_ptr(qp).filter(|qp| qp.has_queues && !list.is_null()) else {
                    adverb_verbs::cold_path();
                    return $verb(qp, list, bad_wr);
                };
                edge::fast::<Errno, _>(
                    stringify!($verb),
                    #[inline(always)]
                    move || {
                        let (inner, $qp) = (driver_qp::<D>(&qp), &*qp);
                        let mut next = list;
                        let posted = inner.$append(
                            #[inline(always)]
                            |queue| {
                                while let Some($wr) = next.as_ref() {
                                    match () {
                                        $(() if $usual => queue.append(&$wr.convert($queue)?)?,)+
                                        () => queue.append(&$wr.convert($queue)?)?,
                                    }
                                    next = $wr.next;
                                }
                                Ok(())
                            },
                        );
                        posted.map_err(|error| qp.blame(refuse(error, next, bad_wr)))
                    },
                )
            }
        }
    };
}
list!(send_list(wr: ibv_send_wr) by append_sends, usually [is(wr, IBV_WR_SEND), is(wr, IBV_WR_RDMA_WRITE)], given |qp| qp, else ibv_post_send);
list!(recv_list(wr: ibv_recv_wr) by append_receives, usually [has_one(wr.num_sge, wr.sg_list)], given |_| &(), else ibv_post_recv);

#[inline]
fn is(wr: &ibv_send_wr, opcode: u32) -> bool {
    wr.opcode == opcode && has_one(wr.num_sge, wr.sg_list)
}

#[inline]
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

/// Defines a function that ends a batch which is one `operation` of one SGE, and else calls
/// `other`.
macro_rules! complete {
    ($name:ident if $pattern:pat => $operation:expr, else $other:expr) => {
        #[inline(never)]
        unsafe extern "C" fn $name<D: Driver>(qp: *mut ibv_qp_ex) -> c_int {
            // SAFETY: the program has called `ibv_wr_start`, and keeps the contract of the verb.
            // Only a queue pair with queues can stage a request, and its context has this driver.
            unsafe {
                if let Some(qp) = Handle::<Extended<Qp>>::from_ptr(qp)
                    && let Some(staged) = qp.staging.state().lone()
                    && let (&$pattern, [_]) = (&staged.operation, staged.sges)
                    && !staged.flags.contains(SendFlags::INLINE)
                {
                    return edge::fast::<Errno, _>(
                        "ibv_wr_complete",
                        #[inline(always)]
                        move || complete_lone::<D>(&qp, staged, $operation),
                    );
                }
                adverb_verbs::cold_path();
                $other(qp)
            }
        }
    };
}
complete!(wr_complete if Operation::Send => Operation::Send, else complete_write::<D>);
complete!(complete_write if Operation::Write(to) => Operation::Write(to), else ibv_wr_complete);

/// Posts the `staged` request, restating what the compiler would otherwise not know of it.
///
/// # Safety
///
/// As for `ibv_wr_complete`. The queue pair must be a [`DriverQp<D>`].
#[inline(always)]
unsafe fn complete_lone<D: Driver>(
    qp: &Qp,
    staged: &SendRequest<'_>,
    operation: Operation,
) -> Result<()> {
    let (id, flags, sges) = (staged.id, staged.flags - SendFlags::INLINE, &staged.sges[..1]);
    let to = |destination| [SendRequest { id, operation, flags, sges, destination }];
    // SAFETY: the caller's promise.
    unsafe {
        let inner = driver_qp::<D>(qp);
        match staged.destination {
            Destination::Connected => {
                qp.end_with(inner.post_send(&to(Destination::Connected), Batch::Whole))
            }
            Destination::Datagram { ah, qp: peer, qkey } => qp.end_with(
                inner.post_send(&to(Destination::Datagram { ah, qp: peer, qkey }), Batch::Whole),
            ),
            other => qp.end_with(qp.inner.post_send(&to(other), Batch::Whole)),
        }
    }
}

/// A poll for one completion compiles to no loop, and any other is kept out of its way.
#[inline(never)]
unsafe extern "C" fn poll_cq<D: Driver>(
    cq: *mut ibv_cq,
    num_entries: c_int,
    wc: *mut ibv_wc,
) -> c_int {
    #[inline(never)]
    unsafe extern "C" fn poll_any<D: Driver>(
        cq: *mut ibv_cq,
        count: c_int,
        wc: *mut ibv_wc,
    ) -> c_int {
        // SAFETY: as below.
        unsafe { poll::<D, false>(cq, count, wc) }
    }
    // SAFETY: the program keeps the contract of the verb, and reached this through the table of
    // the queue's context.
    unsafe {
        if num_entries == 1 {
            poll::<D, true>(cq, 1, wc)
        } else {
            poll_any::<D>(cq, num_entries, wc)
        }
    }
}

/// # Safety
///
/// As for `ibv_poll_cq`. The queue's context must have the driver `D`.
#[inline(always)]
unsafe fn poll<D: Driver, const ONE: bool>(
    cq: *mut ibv_cq,
    num_entries: c_int,
    wc: *mut ibv_wc,
) -> c_int {
    // SAFETY: the caller's promise. A poll keeps to its limit.
    unsafe {
        match Handle::<Cq>::from_ptr(cq) {
            Some(cq) if num_entries > 0 && !wc.is_null() => edge::fast::<Count, _>(
                "ibv_poll_cq",
                #[inline(always)]
                move || {
                    let inner = &*ptr::from_ref(&*cq.inner).cast::<DriverCq<D>>();
                    let store = move |at, completion: &_| wc.add(at).write(to_c(completion));
                    // A constant captures nothing.
                    Ok(match ONE {
                        true => inner.poll_into(|| 1, store),
                        false => inner.poll_into(move || num_entries as usize, store),
                    }? as c_int)
                },
            ),
            _ => ibv_poll_cq(cq, num_entries, wc),
        }
    }
}
