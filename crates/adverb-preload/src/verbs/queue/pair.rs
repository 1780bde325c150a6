//! A queue pair's life: its creation, its multicast groups and its destruction.

use std::ffi::c_int;
use std::ptr;
use std::sync::OnceLock;

use adverb_abi::verbs::*;
use adverb_verbs::provider::QueuePair;
use adverb_verbs::{
    Error, Gid, Lid, Operations, PostError, QpNumber, QpSpec, QpType, Result, Token, ensure,
};

use super::staging::Staging;
use super::{Srq, builder, capacities_from_c, capacities_to_c};
use crate::edge::{Acknowledgements, Errno, Handle, Object, Released, Section, Shared};
use crate::mlx5dv::DirectBuilder;
use crate::verbs::{Context, Cq, Extended, Pd, Xrcd, enumerated, only, rss_spec};

/// `struct ibv_qp`, and `struct ibv_qp_ex`.
pub(crate) struct Qp {
    pub(super) c: Shared<ibv_qp_ex>,
    pub context: Handle<Context>,
    pub inner: Box<dyn QueuePair>,
    pub(super) kind: QpType,
    pub(super) signal_all: bool,
    /// An XRC target, a DCT or an RSS queue pair has none, and so is of another type in its driver.
    pub has_queues: bool,
    /// Whether the program asked for the builder. If not, the staging has no room.
    has_builder: bool,
    pub staging: Section<Staging>,
    /// Made when the program first asks for it.
    pub direct_builder: OnceLock<DirectBuilder>,
    pub async_events: Acknowledgements,
}
child!(Qp: ibv_qp);

// SAFETY: `Extended` is transparent, and `c` is this struct.
unsafe impl Object for Extended<Qp> {
    type C = ibv_qp_ex;
    const OFFSET: usize = Qp::OFFSET;
}

/// The objects that a queue pair uses.
#[derive(Default)]
struct Parts {
    pd: Option<Handle<Pd>>,
    xrcd: Option<Handle<Xrcd>>,
    send_cq: Option<Handle<Cq>>,
    recv_cq: Option<Handle<Cq>>,
    srq: Option<Handle<Srq>>,
}

entry! {
    fn ibv_create_qp(pd: Handle<Pd>, qp_init_attr: &mut ibv_qp_init_attr) -> Handle<Qp> {
        let attr = extended_qp_attr(pd.as_ptr(), qp_init_attr);
        // SAFETY: the program passes its live objects.
        let qp = unsafe { create(pd.context, &attr) }?;
        qp_init_attr.cap = capacities_to_c(qp.inner.capacities());
        Ok(qp)
    }

    fn ibv_create_qp_ex(context: Handle<Context>, attr: &mut ibv_qp_init_attr_ex) -> Handle<Qp> {
        // SAFETY: the program passes its live objects.
        let qp = unsafe { create(context, attr) }?;
        attr.cap = capacities_to_c(qp.inner.capacities());
        Ok(qp)
    }

    fn ibv_open_qp(context: Handle<Context>, attr: &ibv_qp_open_attr) -> Handle<Qp> {
        let needed = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;
        only(needed | IBV_QP_OPEN_ATTR_CONTEXT, attr.comp_mask, "comp_mask")?;
        ensure!(
            attr.comp_mask & needed == needed,
            "comp_mask needs IBV_QP_OPEN_ATTR_NUM, IBV_QP_OPEN_ATTR_XRCD and IBV_QP_OPEN_ATTR_TYPE"
        );
        ensure!(attr.qp_type == QpType::XrcRecv as u32, "only IBV_QPT_XRC_RECV can be opened");
        // SAFETY: the program passes its live domain.
        let xrcd = unsafe { context.child::<Xrcd>(attr.xrcd, "xrcd") }?;
        let has_context = attr.comp_mask & IBV_QP_OPEN_ATTR_CONTEXT != 0;
        let qp_context = if has_context { attr.qp_context } else { ptr::null_mut() };
        Handle::with_token(|token| {
            let inner = context.inner.open_qp(xrcd.id, QpNumber(attr.qp_num), token)?;
            let state = inner.query().unwrap_or_default().state as u32;
            let base = ibv_qp { qp_context, state, ..Default::default() };
            Ok(Qp::new(context, inner, QpType::XrcRecv, base))
        })
    }

    fast fn ibv_qp_to_qp_ex(qp: Handle<Qp>) -> *mut ibv_qp_ex {
        Ok(if qp.has_builder { qp.as_ptr().cast() } else { ptr::null_mut() })
    }

    /// A write's last bytes land last, but no device promises an order for the rest.
    fast fn ibv_query_qp_data_in_order(_qp: Handle<Qp>, _opcode: u32, _flags: u32) -> c_int {
        Ok(0)
    }

    fn ibv_attach_mcast(qp: Handle<Qp>, gid: &[u8; 16], lid: u16) -> Errno {
        qp.inner.attach(Gid(*gid), Lid(lid))
    }

    fn ibv_detach_mcast(qp: Handle<Qp>, gid: &[u8; 16], lid: u16) -> Errno {
        let group = Gid(*gid);
        crate::edge::tear_down("ibv_detach_mcast", move || qp.inner.detach(group, Lid(lid)))
    }

    teardown fn ibv_destroy_qp(qp: Released<Qp>) -> Errno {
        let delivered = qp.inner.destroy()?;
        qp.async_events.wait(delivered.asynchronous, "ibv_destroy_qp", "ibv_ack_async_event");
        qp.free();
        Ok(())
    }
}

/// The extended form of a classic request for a queue pair.
pub(crate) fn extended_qp_attr(pd: *mut ibv_pd, attr: &ibv_qp_init_attr) -> ibv_qp_init_attr_ex {
    let ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all } = *attr;
    ibv_qp_init_attr_ex {
        qp_context,
        send_cq,
        recv_cq,
        srq,
        cap,
        qp_type,
        sq_sig_all,
        comp_mask: IBV_QP_INIT_ATTR_PD,
        pd,
        ..Default::default()
    }
}

impl Qp {
    /// Names it in the explanation of a refusal.
    #[cold]
    pub(crate) fn blame(&self, error: Error) -> Error {
        error.about(format_args!("QP {}", self.inner.number()))
    }

    fn new(context: Handle<Context>, inner: Box<dyn QueuePair>, kind: QpType, c: ibv_qp) -> Self {
        let qp_num = inner.number().0;
        let qp_base = ibv_qp {
            context: context.as_ptr(),
            handle: qp_num,
            qp_num,
            qp_type: kind.abi_number().into(),
            ..c
        };
        Self {
            c: Shared::new(ibv_qp_ex { qp_base, ..builder::table(&context) }),
            context,
            inner,
            kind,
            signal_all: false,
            has_queues: false,
            has_builder: false,
            staging: Section::new(Staging::default(), false),
            direct_builder: OnceLock::new(),
            async_events: Acknowledgements::default(),
        }
    }

    /// Ends the batch, and passes on what came of posting it.
    ///
    /// # Safety
    ///
    /// The program must have called `ibv_wr_start`, and nothing may still use the batch.
    #[inline(always)]
    pub(crate) unsafe fn end_with(&self, posted: Result<(), PostError>) -> Result<()> {
        let end = || {
            // SAFETY: the caller's promise.
            unsafe { self.staging.state() }.clear();
            self.staging.leave();
        };
        // Each outcome has its own end, so that success is not tested twice.
        posted.map(|()| end()).map_err(|refused| {
            end();
            self.blame(refused.error)
        })
    }
}

/// # Safety
///
/// The pointers that the queue pair's type uses must each be null or live.
unsafe fn create(context: Handle<Context>, attr: &ibv_qp_init_attr_ex) -> Result<Handle<Qp>> {
    // SAFETY: the caller's promise.
    unsafe { create_plain_qp_by(context, attr, |spec| context.inner.create_qp(spec)) }
}

/// Creates a queue pair of any type that is no vendor's own.
///
/// # Safety
///
/// As for [`create`].
pub(crate) unsafe fn create_plain_qp_by(
    context: Handle<Context>,
    attr: &ibv_qp_init_attr_ex,
    make: impl FnOnce(&QpSpec) -> Result<Box<dyn QueuePair>>,
) -> Result<Handle<Qp>> {
    let kind = match attr.qp_type {
        IBV_QPT_DRIVER => return Err(Error::unsupported("this type of QP")),
        raw => enumerated(QpType::from_abi, raw, "qp_type")?,
    };
    if attr.comp_mask & (IBV_QP_INIT_ATTR_IND_TABLE | IBV_QP_INIT_ATTR_RX_HASH) != 0 {
        // SAFETY: the caller's promise.
        let inner = context.inner.create_rss_qp(&unsafe { rss_spec(&context, kind, attr) }?)?;
        let base = ibv_qp { qp_context: attr.qp_context, pd: attr.pd, ..Default::default() };
        return Ok(Handle::new(Qp::new(context, inner, kind, base)));
    }
    // SAFETY: the caller's promise.
    unsafe { create_qp_by(context, kind, attr, make) }
}

/// # Safety
///
/// As for [`create`].
pub(crate) unsafe fn create_qp_by(
    context: Handle<Context>,
    kind: QpType,
    attr: &ibv_qp_init_attr_ex,
    make: impl FnOnce(&QpSpec) -> Result<Box<dyn QueuePair>>,
) -> Result<Handle<Qp>> {
    // SAFETY: the caller's promise.
    let parts = unsafe { Parts::new(&context, kind, attr) }?;
    let base = ibv_qp {
        qp_context: attr.qp_context,
        pd: Handle::or_null(parts.pd),
        send_cq: Handle::or_null(parts.send_cq),
        recv_cq: Handle::or_null(parts.recv_cq),
        srq: Handle::or_null(parts.srq),
        ..Default::default()
    };
    let has_queues = !matches!(kind, QpType::XrcRecv | QpType::Dct);
    let has_builder = has_queues && attr.comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0;
    let single_threaded = parts.pd.is_some_and(|pd| pd.is_single_threaded());
    Handle::with_token(|token| {
        let spec = parts.spec(token, kind, attr)?;
        let inner = make(&spec)?;
        let mut qp =
            Qp { signal_all: spec.signal_all, has_queues, ..Qp::new(context, inner, kind, base) };
        if has_builder {
            let staging = Staging::new(qp.inner.capacities(), spec.max_tso_header);
            let staging = staging.or_else(|error| qp.inner.destroy().and(Err(error)))?;
            (qp.has_builder, qp.staging) = (true, Section::new(staging, single_threaded));
        }
        Ok(qp)
    })
}

impl Parts {
    /// The fields that `kind` has no use for may hold anything, so they are not read.
    ///
    /// # Safety
    ///
    /// The others must each be null or live.
    unsafe fn new(context: &Context, kind: QpType, attr: &ibv_qp_init_attr_ex) -> Result<Self> {
        let has = |bit| attr.comp_mask & bit != 0;
        let mut parts = Self::default();
        // SAFETY: the caller's promise.
        unsafe {
            if kind == QpType::XrcRecv {
                ensure!(has(IBV_QP_INIT_ATTR_XRCD), "an XRC target needs IBV_QP_INIT_ATTR_XRCD");
                parts.xrcd = Some(context.child(attr.xrcd, "xrcd")?);
                return Ok(parts);
            }
            ensure!(has(IBV_QP_INIT_ATTR_PD), "comp_mask needs IBV_QP_INIT_ATTR_PD");
            parts.pd = Some(context.child(attr.pd, "pd")?);
            parts.send_cq = context.optional_child(attr.send_cq, "send_cq")?;
            if kind != QpType::XrcSend {
                parts.recv_cq = context.optional_child(attr.recv_cq, "recv_cq")?;
                parts.srq = context.optional_child(attr.srq, "srq")?;
            }
        }
        Ok(parts)
    }

    fn spec(&self, token: Token, kind: QpType, attr: &ibv_qp_init_attr_ex) -> Result<QpSpec> {
        let has = |bit| attr.comp_mask & bit != 0;
        let options = IBV_QP_INIT_ATTR_CREATE_FLAGS
            | IBV_QP_INIT_ATTR_MAX_TSO_HEADER
            | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        only(IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_XRCD | options, attr.comp_mask, "comp_mask")?;
        let flags = if has(IBV_QP_INIT_ATTR_CREATE_FLAGS) { attr.create_flags } else { 0 };
        only(
            IBV_QP_CREATE_BLOCK_SELF_MCAST_LB | IBV_QP_CREATE_CVLAN_STRIPPING,
            flags,
            "create_flags",
        )?;
        let required = if has(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) { attr.send_ops_flags } else { 0 };
        only(Operations::STANDARD.bits(), required, "send_ops_flags")?;
        Ok(QpSpec {
            token,
            kind,
            pd: self.pd.map(|pd| pd.id),
            xrcd: self.xrcd.map(|xrcd| xrcd.id),
            send_cq: self.send_cq.map(|cq| cq.inner.id()),
            recv_cq: self.recv_cq.map(|cq| cq.inner.id()),
            srq: self.srq.map(|srq| srq.inner.id()),
            capacities: capacities_from_c(attr.cap),
            signal_all: attr.sq_sig_all != 0,
            required: Operations::from_bits_retain(required as u32),
            block_own_multicast: flags & IBV_QP_CREATE_BLOCK_SELF_MCAST_LB != 0,
            strip_vlan: flags & IBV_QP_CREATE_CVLAN_STRIPPING != 0,
            drop_long_datagrams: false,
            dc_key: Default::default(),
            max_tso_header: if has(IBV_QP_INIT_ATTR_MAX_TSO_HEADER) {
                attr.max_tso_header
            } else {
                0
            },
        })
    }
}
