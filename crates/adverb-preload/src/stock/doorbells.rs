//! Has a model process the doorbells that a stock driver rings.
//!
//! Posting and polling are inline functions that call through tables, so the tables are patched.
//! Each command that creates a queue carries its struct's address as its token, which leads to
//! them however the library was loaded. A table is patched at the first command by which the
//! driver has filled it in, and before which it has no use.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::mem::offset_of;
use std::ptr;
use std::sync::OnceLock;

use adverb_abi::verbs::*;
use adverb_families::model::{Nameplate, Quirks};
use adverb_sys::lock::Lock;
use adverb_uverbs::abi::{self, Command};
use adverb_uverbs::steering::{CreateWq, ModifyWq, WqCreated};
use adverb_uverbs::{Call, Layout, Queue};
use adverb_verbs::{Error, Notify, QpType, Result};

use super::Session;
use crate::edge::{self, Count, Errno};

type StartPoll = unsafe extern "C" fn(*mut ibv_cq_ex, *mut ibv_poll_cq_attr) -> c_int;
type Start = unsafe extern "C" fn(*mut ibv_qp_ex);
type ReadClock = unsafe extern "C" fn(*mut ibv_context, *mut ibv_values_ex) -> c_int;
type PostWq = unsafe extern "C" fn(*mut ibv_wq, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int;
type Arm = unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int;
type Complete = unsafe extern "C" fn(*mut ibv_qp_ex) -> c_int;

/// The driver's own functions.
pub(super) struct Doorbells {
    nameplate: Nameplate,
    quirks: Quirks,
    /// Held from before a call until the model has seen its doorbell, if there is only one.
    gate: Option<Lock<()>>,
    table: OnceLock<ibv_context_ops>,
    read_clock: OnceLock<ReadClock>,
    starts: Lock<BTreeMap<u32, Patch<Start>>>,
    cqs: Lock<BTreeMap<u32, Patch<StartPoll>>>,
    qps: Lock<BTreeMap<u32, Patch<Complete>>>,
    wqs: Lock<BTreeMap<u32, Patch<PostWq>>>,
}

/// A queue's struct, and the function that was in it.
struct Patch<F> {
    address: u64,
    original: Option<F>,
}

impl Doorbells {
    pub(super) fn new(nameplate: Nameplate, quirks: Quirks) -> Self {
        let gate = quirks.one_doorbell.then(Lock::default);
        Self {
            nameplate,
            quirks,
            gate,
            table: OnceLock::new(),
            read_clock: OnceLock::new(),
            starts: Lock::default(),
            cqs: Lock::default(),
            qps: Lock::default(),
            wqs: Lock::default(),
        }
    }

    /// What arms a queue. Under a gate no poll can come between that and the model.
    fn arming(&self) -> Option<Arm> {
        let original = self.table.get()?.req_notify_cq?;
        Some(if self.gate.is_some() || self.quirks.postpones_arming { original } else { arm })
    }

    /// Patches what a command that has succeeded makes usable.
    ///
    /// # Safety
    ///
    /// The command must be of libibverbs, so that its tokens are the addresses of live queues.
    pub(super) unsafe fn follow(&self, call: &Call<'_>) {
        let created = u32::from_prefix(call.response);
        // SAFETY: the caller's promise, and the nameplate says which structs those queues have.
        unsafe {
            match call.number {
                abi::CreateCq::NUMBER | abi::CreateCqEx::NUMBER => {
                    let address = abi::CreateCq::from_prefix(call.request).token;
                    self.patch_tables((*at::<ibv_cq>(address)).context);
                    self.cqs.lock().insert(created, Patch { address, original: None });
                }
                abi::CreateSrq::NUMBER => {
                    let address = abi::CreateSrq::from_prefix(call.request).token;
                    self.patch_tables((*at::<ibv_srq>(address)).context);
                }
                abi::CreateXrcSrq::NUMBER => {
                    let abi::CreateXrcSrq { kind, cq, .. } = Layout::from_prefix(call.request);
                    (kind == abi::SRQ_XRC).then(|| self.patch_cq(cq));
                }
                abi::CreateQpEx::NUMBER
                    if abi::CreateQpEx::from_prefix(call.request).comp_mask != 0 => {}
                CreateWq::NUMBER => self.add_wq(call),
                ModifyWq::NUMBER => {
                    let wq = ModifyWq::from_prefix(call.request).handle;
                    patch(&self.wqs, wq, |wq: *mut ibv_wq| &raw mut (*wq).post_recv, post_wq_recv);
                }
                abi::CreateQp::NUMBER | abi::CreateQpEx::NUMBER => {
                    self.add_qp(created, &Layout::from_prefix(call.request));
                }
                abi::ModifyQp::NUMBER if self.quirks.late_extended_qps => {}
                abi::ModifyQp::NUMBER | abi::ModifyQpEx::NUMBER => {
                    self.patch_qp(abi::ModifyQp::from_prefix(call.request).handle);
                }
                _ => {}
            }
        }
    }

    /// # Safety
    ///
    /// The context must be live, and the first call must come before it has queues.
    unsafe fn patch_tables(&self, context: *mut ibv_context) {
        // SAFETY: the caller's promise, and libibverbs makes each context part of an extended one.
        self.table.get_or_init(|| unsafe {
            let extended =
                context.byte_sub(offset_of!(verbs_context, context)).cast::<verbs_context>();
            if let Some(original) = (*extended).query_rt_values {
                self.read_clock.get_or_init(|| original);
                (*extended).query_rt_values = Some(read_clock);
            }
            patch_context(context)
        });
    }

    /// # Safety
    ///
    /// The handle must be that of a live queue.
    unsafe fn patch_cq(&self, handle: u32) {
        if self.nameplate.stock_extended_cqs {
            // SAFETY: the caller's promise, and the nameplate's.
            unsafe {
                patch(
                    &self.cqs,
                    handle,
                    |cq: *mut ibv_cq_ex| &raw mut (*cq).start_poll,
                    start_poll,
                );
            }
        }
    }

    /// # Safety
    ///
    /// As for [`patch_cq`](Self::patch_cq).
    unsafe fn patch_qp(&self, handle: u32) {
        // SAFETY: the caller's promise. Only extended queue pairs are listed.
        unsafe {
            if self.quirks.replaces_complete {
                patch(&self.starts, handle, |qp: *mut ibv_qp_ex| &raw mut (*qp).wr_start, start);
            } else {
                patch(
                    &self.qps,
                    handle,
                    |qp: *mut ibv_qp_ex| &raw mut (*qp).wr_complete,
                    wr_complete,
                );
            }
        }
    }

    /// # Safety
    ///
    /// The call must have created a work queue.
    unsafe fn add_wq(&self, call: &Call<'_>) {
        let CreateWq { token: address, cq, .. } = Layout::from_prefix(call.request);
        self.wqs.lock().insert(
            WqCreated::from_prefix(call.response).handle,
            Patch { address, original: None },
        );
        // SAFETY: the work queue uses it.
        unsafe { self.patch_cq(cq) };
    }

    /// # Safety
    ///
    /// The request must have succeeded.
    unsafe fn add_qp(&self, handle: u32, request: &abi::CreateQp) {
        let abi::CreateQp { token: address, send_cq, recv_cq, kind, .. } = *request;
        let cqs: &[_] = match QpType::from_raw(kind.into()) {
            Some(QpType::XrcRecv) => return,
            Some(QpType::XrcSend) => &[send_cq],
            _ => &[send_cq, recv_cq],
        };
        if self.nameplate.stock_extended_qps {
            self.qps.lock().insert(handle, Patch { address, original: None });
            self.starts.lock().insert(handle, Patch { address, original: None });
        }
        // SAFETY: the queue pair uses them.
        cqs.iter().for_each(|&cq| unsafe { self.patch_cq(cq) });
    }
}

fn at<T>(address: u64) -> *mut T {
    ptr::with_exposed_provenance_mut(address as usize)
}

/// Puts `ours` in a queue's slot, once, if the driver has filled that.
///
/// # Safety
///
/// The queue must be a live `T`, and `slot` must give the address of one of its fields.
unsafe fn patch<T, F: Copy>(
    queues: &Lock<BTreeMap<u32, Patch<F>>>,
    handle: u32,
    slot: impl FnOnce(*mut T) -> *mut Option<F>,
    ours: F,
) {
    if let Some(Patch { address, original: original @ None }) = queues.lock().get_mut(&handle) {
        let slot = slot(at(*address));
        // SAFETY: the caller's promise. Another thread calls either function, and both work.
        unsafe {
            *original = slot.read_volatile();
            slot.write_volatile(original.and(Some(ours)));
        }
    }
}

/// Returns the table as it was.
///
/// # Safety
///
/// The context must be live, and have no queues yet.
unsafe fn patch_context(context: *mut ibv_context) -> ibv_context_ops {
    // SAFETY: the caller's promise.
    unsafe {
        let original = (*context).ops;
        (*context).ops = ibv_context_ops {
            post_send: Some(post_send),
            post_recv: Some(post_recv),
            post_srq_recv: Some(post_srq_recv),
            bind_mw: original.bind_mw.and(Some(bind_mw)),
            poll_cq: Some(poll_cq),
            req_notify_cq: Some(req_notify_cq),
            ..original
        };
        original
    }
}

/// Defines functions that call the driver's own, and run the model `before` or `after` it. Each
/// undoes what it must and `fails` in its own way, if it cannot get so far.
macro_rules! wrappers {
    ($($name:ident($queue:ident: $type:ty as $base:ty $(, $rest:ident: $rest_type:ty)*):
        $(before $before:ident)? $(after $after:ident)?, |$doorbells:ident, $handle:pat_param| $original:expr,
        fails $convention:ty $(, $undo:expr)?;)+
    ) => {$(
        unsafe extern "C" fn $name($queue: *mut $type $(, $rest: $rest_type)*) -> c_int {
            #[inline(never)]
            unsafe extern "C" fn verb($queue: *mut $type $(, $rest: $rest_type)*) -> c_int {
                // SAFETY: the program passes its live queue, whose context is open, and keeps the
                // contract of the driver's function.
                unsafe {
                    let base = $queue.cast::<$base>();
                    let handle = (*base).handle;
                    let found = own_session((*base).context).and_then(|session| {
                        let ($doorbells, $handle) = (&session.doorbells, handle);
                        Ok((session, $original.ok_or_else(|| Error::unsupported("this function"))?))
                    });
                    let (session, original) = match found {
                        Ok(found) => found,
                        Err(error) => {
                            $($undo;)?
                            let name = concat!("ibv_", stringify!($name));
                            return edge::fast::<$convention, _>(name, || Err(error));
                        }
                    };
                    let gate = session.doorbells.gate.as_ref().map(Lock::lock);
                    $(process(session, Queue::$before(handle));)?
                    let result = original($queue $(, $rest)*);
                    $(process(session, Queue::$after(handle));)?
                    if gate.is_some() {
                        process(session, Queue::Any);
                    }
                    result
                }
            }
            // SAFETY: it has the same contract.
            edge::guarded(move || unsafe { verb($queue $(, $rest)*) })
        }
    )+};
}
wrappers! {
    post_send(qp: ibv_qp as ibv_qp, wr: *mut ibv_send_wr, bad: *mut *mut ibv_send_wr):
        after Send, |own, _| own.table.get().and_then(|table| table.post_send),
        fails Errno, bad.write(wr);
    post_recv(qp: ibv_qp as ibv_qp, wr: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr):
        after Recv, |own, _| own.table.get().and_then(|table| table.post_recv),
        fails Errno, bad.write(wr);
    post_srq_recv(srq: ibv_srq as ibv_srq, wr: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr):
        after SharedRecv, |own, _| own.table.get().and_then(|table| table.post_srq_recv),
        fails Errno, bad.write(wr);
    post_wq_recv(wq: ibv_wq as ibv_wq, wr: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr):
        after Recv, |own, handle| own.wqs.lock().get(&handle).and_then(|wq| wq.original),
        fails Errno, bad.write(wr);
    bind_mw(qp: ibv_qp as ibv_qp, mw: *mut ibv_mw, bind: *mut ibv_mw_bind):
        after Send, |own, _| own.table.get().and_then(|table| table.bind_mw),
        fails Errno;
    poll_cq(cq: ibv_cq as ibv_cq, count: c_int, wc: *mut ibv_wc):
        before Completion, |own, _| own.table.get().and_then(|table| table.poll_cq),
        fails Count;
    req_notify_cq(cq: ibv_cq as ibv_cq, solicited_only: c_int):
        after Completion, |own, _| own.arming(),
        fails Errno;
    start_poll(cq: ibv_cq_ex as ibv_cq, attr: *mut ibv_poll_cq_attr):
        before Completion, |own, handle| own.cqs.lock().get(&handle).and_then(|cq| cq.original),
        fails Errno;
    wr_complete(qp: ibv_qp_ex as ibv_qp):
        after Send, |own, handle| own.qps.lock().get(&handle).and_then(|qp| qp.original),
        fails Errno, (*qp).wr_abort.inspect(|abort| abort(qp));
}

/// The session of a context, unless that is a parent's, whose doorbells a forked child shares.
///
/// # Safety
///
/// The context must stay open during `'a`.
#[inline]
unsafe fn own_session<'a>(context: *mut ibv_context) -> Result<&'a Session> {
    // SAFETY: the caller's promise.
    let session = unsafe { Session::find((*context).cmd_fd) };
    let session = session.ok_or_else(|| Error::new(libc::EBADF, "the device file is closed"))?;
    session.generation.check().map(|()| session)
}

/// Arms a queue by the driver's function, in a way that no other thread's poll can undo.
unsafe extern "C" fn arm(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    let notify = if solicited_only == 0 { Notify::Next } else { Notify::Solicited };
    let mut result = libc::EBADF;
    // SAFETY: the program passes its live queue, and keeps the contract of the driver's function.
    unsafe {
        if let Some(Session { model, doorbells, .. }) = Session::find((*(*cq).context).cmd_fd)
            && let Some(original) = doorbells.table.get().and_then(|table| table.req_notify_cq)
        {
            edge::fast::<(), _>("the device", || {
                model.arm_by((*cq).handle, notify, &mut || {
                    result = original(cq, solicited_only);
                    result == 0
                });
                Ok(())
            });
        }
    }
    result
}

/// Starts a batch, and puts ours back in place of whichever function the driver now completes it by.
unsafe extern "C" fn start(qp: *mut ibv_qp_ex) {
    // SAFETY: the program passes its live queue pair, which starting a batch locks.
    unsafe {
        let ibv_qp { context, handle, .. } = (*qp).qp_base;
        let Some(Session { doorbells, .. }) = Session::find((*context).cmd_fd) else { return };
        let original = doorbells.starts.lock().get(&handle).and_then(|qp| qp.original);
        original.inspect(|original| original(qp));
        if let Some(current) =
            (*qp).wr_complete.filter(|&current| !ptr::fn_addr_eq(current, wr_complete as Complete))
        {
            doorbells.qps.lock().entry(handle).and_modify(|qp| qp.original = Some(current));
            (*qp).wr_complete = Some(wr_complete);
        }
    }
}

unsafe extern "C" fn read_clock(context: *mut ibv_context, values: *mut ibv_values_ex) -> c_int {
    // SAFETY: the program passes its open context, and keeps the contract of the driver's function.
    unsafe {
        let Some(session) = Session::find((*context).cmd_fd) else { return libc::EBADF };
        edge::control::<(), _>("the device", || {
            session.model.process(Queue::Clock);
            Ok(())
        });
        session
            .doorbells
            .read_clock
            .get()
            .map_or(libc::EOPNOTSUPP, |original| original(context, values))
    }
}

fn process(session: &Session, queue: Queue) {
    edge::fast::<(), _>("the device", || {
        session.model.process(queue);
        Ok(())
    });
}
