//! The entry points of libmlx5.

mod dc;
mod devx;

use std::ffi::c_void;
use std::{ptr, slice};

use adverb_abi::mlx5dv::*;
use adverb_abi::verbs::*;
use adverb_families::driver::{DriverContext, DriverQp};
use adverb_families::mlx5::{
    CqOptions, MAX_WQE, Mlx5, QpOptions, RingLayout, Scatter, VENDOR_ID, wqe_size,
};
use adverb_insight::vendor;
use adverb_verbs::{Error, QpSpec, Result, ensure};

use crate::edge::{Argument, Errno, Handle, Object, Out};
use crate::verbs::*;

/// A field of a struct that may be shorter than its type here, and so is never borrowed whole.
macro_rules! field {
    ($pointer:ident.$field:ident) => {
        (&raw const (*$pointer).$field).read()
    };
}

/// `struct mlx5dv_qp_ex`, and the address of its queue pair.
#[repr(C)]
pub(crate) struct DirectBuilder {
    c: mlx5dv_qp_ex,
    qp: usize,
}

impl DirectBuilder {
    /// # Safety
    ///
    /// `builder` must be null, or that of a live queue pair.
    unsafe fn qp_of(builder: *const mlx5dv_qp_ex) -> Option<Handle<Extended<Qp>>> {
        // SAFETY: the caller's promise.
        unsafe {
            Handle::from_ptr(ptr::with_exposed_provenance_mut(builder.cast::<Self>().as_ref()?.qp))
        }
    }
}

entry! {
    fn mlx5dv_is_supported(device: Handle<Device>) -> u8 {
        Ok(is_mlx5(&device)?.into())
    }

    fn mlx5dv_open_device(device: Handle<Device>, attr: Option<&mlx5dv_context_attr>) -> Handle<Context> {
        if !is_mlx5(&device)? {
            return Err(foreign_device());
        }
        let mlx5dv_context_attr { flags, comp_mask } = attr.copied().unwrap_or_default();
        let wants_devx = flags & MLX5DV_CONTEXT_FLAGS_DEVX != 0;
        ensure!(flags & !MLX5DV_CONTEXT_FLAGS_DEVX == 0, "flags cannot be {flags:#x}");
        ensure!(comp_mask == 0, "comp_mask must be 0");
        let context = open_device(device)?;
        if wants_devx && !context.driver::<Mlx5>().is_some_and(DriverContext::has_devx) {
            // SAFETY: the program never sees it.
            unsafe { context.free() };
            return Err(Error::unsupported("DEVX"));
        }
        Ok(context)
    }

    fn mlx5dv_query_device(context: Handle<Context>, whole: *const mlx5dv_context) -> Errno {
        // SAFETY: the program passes null, or a struct that has at least these fields.
        let attrs_out = unsafe { <&mut mlx5dv_context>::from_c(whole.cast_mut(), "attrs_out") }?;
        let asked = attrs_out.comp_mask;
        let features = mlx5(&context)?.features();
        attrs_out.version = 0;
        attrs_out.flags = (MLX5DV_CONTEXT_FLAGS_CQE_V1 * u64::from(features.cqe_version == 1))
            | (MLX5DV_CONTEXT_FLAGS_MPW_ALLOWED * u64::from(features.packs_equal_frames))
            | (MLX5DV_CONTEXT_FLAGS_ENHANCED_MPW * u64::from(features.packs_frames))
            | (MLX5DV_CONTEXT_FLAGS_BLUEFLAME * u64::from(features.has_blue_flame));
        attrs_out.comp_mask &= MLX5DV_CONTEXT_MASK_CQE_COMPRESION;
        if attrs_out.comp_mask != 0 {
            attrs_out.cqe_comp_caps = [features.max_compressed, features.compression_formats];
        }
        if asked & MLX5DV_CONTEXT_MASK_MAX_DC_RD_ATOM != 0 {
            attrs_out.comp_mask |= MLX5DV_CONTEXT_MASK_MAX_DC_RD_ATOM;
            // Linux reports no other limits for DC than those of any queue pair.
            let device = mlx5(&context)?.attributes();
            let limits = [device.max_responder_resources, device.max_initiator_depth].map(u64::from);
            // SAFETY: a struct whose mask names those fields has them.
            unsafe { whole.cast_mut().byte_add(OFFSET_OF_MAX_DC_RD_ATOM).cast::<[u64; 2]>().write(limits) };
        }
        Ok(())
    }

    guarded fn mlx5dv_get_clock_info(context: Handle<Context>, clock_info: Out<mlx5dv_clock_info>) -> Errno {
        let info = mlx5(&context)?.clock_info()?;
        clock_info.write(mlx5dv_clock_info {
            nsec: info.nanoseconds,
            last_cycles: info.cycles,
            frac: info.fraction,
            mult: info.multiplier,
            shift: info.shift,
            mask: info.mask,
        });
        Ok(())
    }

    fn mlx5dv_create_cq(
        context: Handle<Context>,
        cq_attr: &ibv_cq_init_attr_ex,
        mlx5_cq_attr: *const mlx5dv_cq_init_attr,
    ) -> *mut ibv_cq_ex {
        let driver = mlx5(&context)?;
        // SAFETY: the program passes null, or a struct with the fields that its mask names.
        let options = unsafe { cq_options(mlx5_cq_attr) }?;
        let create = |spec: &_| vendor::create_cq(&*context.inner, spec, || driver.create_cq_with(spec, options));
        // SAFETY: the program passes its live objects.
        Ok(unsafe { create_cq_by(context, cq_attr, create) }?.as_ptr().cast())
    }

    fn mlx5dv_create_qp(
        context: Handle<Context>,
        qp_attr: &mut ibv_qp_init_attr_ex,
        mlx5_qp_attr: *const mlx5dv_qp_init_attr,
    ) -> Handle<Qp> {
        let driver = mlx5(&context)?;
        // SAFETY: the program passes null, or a struct with the fields that its mask names.
        let options = unsafe { qp_options(mlx5_qp_attr) }?;
        if options.takes_raw_wqes && vendor::is_layered(&*context.inner) {
            return Err(Error::unsupported("raw WQEs with --strict, --fault or --capture"));
        }
        let create = |spec: &QpSpec| vendor::create_qp(&*context.inner, spec, || driver.create_qp_with(spec, options));
        // SAFETY: as above, and the program passes its live objects.
        let qp = unsafe {
            match dc::end(qp_attr, mlx5_qp_attr)? {
                Some((kind, dc_key)) => create_qp_by(context, kind, qp_attr, |spec| create(&QpSpec { dc_key, ..*spec })),
                None => create_plain_qp_by(context, qp_attr, create),
            }
        }?;
        if options.takes_raw_wqes
            // SAFETY: no other thread has the queue pair yet.
            && let Err(error) = unsafe { qp.staging.state() }.allow_raw_wqes(MAX_WQE)
        {
            // SAFETY: it is live, and the program never sees it.
            unsafe { ibv_destroy_qp(qp.as_ptr()) };
            return Err(error);
        }
        qp_attr.cap = capacities_to_c(qp.inner.capacities());
        Ok(qp)
    }

    /// perftest asks this of a DCT too, which has no builder, and never uses the answer.
    fn mlx5dv_qp_ex_from_ibv_qp_ex(qp: Option<Handle<Extended<Qp>>>) -> *mut mlx5dv_qp_ex {
        let Some(qp) = qp else { return Ok(ptr::null_mut()) };
        mlx5(&qp.context)?;
        let builder = qp.direct_builder.get_or_init(|| DirectBuilder {
            c: mlx5dv_qp_ex {
                wr_raw_wqe: Some(raw_wqe),
                wr_set_dc_addr: Some(dc::mlx5dv_wr_set_dc_addr),
                wr_set_dc_addr_stream: Some(dc::mlx5dv_wr_set_dc_addr_stream),
                ..Default::default()
            },
            qp: qp.as_ptr().expose_provenance(),
        });
        Ok(ptr::from_ref(builder).cast_mut().cast())
    }

    fn mlx5dv_init_obj(obj: *const mlx5dv_obj, obj_type: u64) -> Errno {
        ensure!(!obj.is_null(), "obj is NULL");
        let known = MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ | MLX5DV_OBJ_SRQ | MLX5DV_OBJ_AH | MLX5DV_OBJ_PD;
        only(known | MLX5DV_OBJ_DM, obj_type, "obj_type")?;
        let wants = |kind| obj_type & kind != 0;
        // SAFETY: for each type that it names, the program passes a live object and room to
        // describe it.
        unsafe {
            wants(MLX5DV_OBJ_QP).then(|| describe(field!(obj.qp), describe_qp)).transpose()?;
            wants(MLX5DV_OBJ_CQ).then(|| describe(field!(obj.cq), describe_cq)).transpose()?;
            wants(MLX5DV_OBJ_SRQ).then(|| describe_srq(field!(obj.srq))).transpose()?;
            wants(MLX5DV_OBJ_DM).then(|| describe(field!(obj.dm), describe_dm)).transpose()?;
            wants(MLX5DV_OBJ_AH).then(|| describe(field!(obj.ah), describe_ah)).transpose()?;
            wants(MLX5DV_OBJ_PD).then(|| describe(field!(obj.pd), describe_pd)).transpose()?;
        }
        Ok(())
    }
}

unsafe extern "C" fn raw_wqe(builder: *const mlx5dv_qp_ex, wqe: *const c_void) {
    // SAFETY: the program passes the builder of a live queue pair, and null or a WQE that is as
    // long as its control segment says.
    unsafe {
        let Some(qp) = DirectBuilder::qp_of(builder) else { return };
        let wqe = Argument::from_c(wqe.cast_mut().cast(), "wqe")
            .map(|control| slice::from_raw_parts(wqe.cast(), wqe_size(control)));
        let _ = stage_raw_wqe(qp, wqe);
    }
}

fn is_mlx5(device: &Device) -> Result<bool> {
    Ok(device.inner.attributes()?.vendor_id == VENDOR_ID)
}

fn foreign_device() -> Error {
    Error::unsupported("mlx5's direct verbs")
}

fn mlx5(context: &Context) -> Result<&DriverContext<Mlx5>> {
    context.driver().ok_or_else(foreign_device)
}

/// # Safety
///
/// `attr` must be null, or have the fields that its mask names.
unsafe fn cq_options(attr: *const mlx5dv_cq_init_attr) -> Result<CqOptions> {
    // SAFETY: the caller's promise.
    unsafe {
        let mask = if attr.is_null() { 0 } else { field!(attr.comp_mask) };
        let (has, sized) = (|bit| mask & bit != 0, MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE);
        let known =
            MLX5DV_CQ_INIT_ATTR_MASK_COMPRESSED_CQE | MLX5DV_CQ_INIT_ATTR_MASK_FLAGS | sized;
        ensure!(!has(!known), "comp_mask cannot be {mask:#x}");
        let flags = if has(MLX5DV_CQ_INIT_ATTR_MASK_FLAGS) { field!(attr.flags) } else { 0 };
        ensure!(flags == 0, "flags is {flags:#x}, but the device has none of those");
        Ok(CqOptions {
            cqe_size: has(sized).then(|| field!(attr.cqe_size).into()),
            compression: has(MLX5DV_CQ_INIT_ATTR_MASK_COMPRESSED_CQE)
                .then(|| field!(attr.cqe_comp_res_format)),
        })
    }
}

/// # Safety
///
/// As for [`cq_options`].
unsafe fn qp_options(attr: *const mlx5dv_qp_init_attr) -> Result<QpOptions> {
    let (flagged, extended) =
        (MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS, MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS);
    // SAFETY: the caller's promise.
    let (mask, flags, operations) = unsafe {
        let mask = if attr.is_null() { 0 } else { field!(attr.comp_mask) };
        let flags = if mask & flagged != 0 { field!(attr.create_flags) } else { 0 };
        (mask, flags, if mask & extended != 0 { field!(attr.send_ops_flags) } else { 0 })
    };
    only(flagged | extended | dc::MASKS, mask, "comp_mask")?;
    only(MLX5DV_QP_EX_WITH_RAW_WQE, operations, "send_ops_flags")?;
    let (never, always) =
        (MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE, MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE);
    only(never | always, flags, "create_flags")?;
    ensure!(flags != never | always, "scatter to CQE cannot be both disabled and allowed");
    Ok(QpOptions {
        takes_raw_wqes: operations != 0,
        scatter: (flags != 0).then_some(if flags == never {
            Scatter::Never
        } else {
            Scatter::Always
        }),
    })
}

/// # Safety
///
/// The object must be null or live, and the place for its description null or writable.
unsafe fn describe<T: Object, O>(
    exposure: Exposure<T::C, O>,
    describe: fn(&T) -> Result<O>,
) -> Result<()> {
    ensure!(!exposure.out.is_null(), "out is NULL");
    // SAFETY: the caller's promise.
    unsafe { exposure.out.write(describe(&*Handle::<T>::from_c(exposure.object, "in")?)?) };
    Ok(())
}

fn describe_qp(qp: &Qp) -> Result<mlx5dv_qp> {
    let layout = vendor::qp::<DriverQp<Mlx5>>(&*qp.inner).ok_or_else(foreign_device)?.layout()?;
    let ring = |RingLayout { address, entries, stride }| mlx5dv_ring {
        buf: address,
        wqe_cnt: entries,
        stride,
    };
    let bf = mlx5dv_register { reg: layout.register, size: layout.register_size };
    Ok(mlx5dv_qp {
        dbrec: layout.record,
        sq: ring(layout.send),
        rq: ring(layout.recv),
        bf,
        comp_mask: 0,
    })
}

fn describe_cq(cq: &Cq) -> Result<mlx5dv_cq> {
    let layout = cq.driver::<Mlx5>().ok_or_else(foreign_device)?.layout();
    let RingLayout { address: buf, entries: cqe_cnt, stride: cqe_size } = layout.ring;
    Ok(mlx5dv_cq {
        buf,
        dbrec: layout.record,
        cqe_cnt,
        cqe_size,
        cq_uar: layout.doorbells,
        cqn: layout.number,
        comp_mask: 0,
    })
}

/// # Safety
///
/// As for [`describe`], but the description has its last field only if its mask says so.
unsafe fn describe_srq(Exposure { object, out }: Exposure<ibv_srq, mlx5dv_srq>) -> Result<()> {
    ensure!(!out.is_null(), "out is NULL");
    // SAFETY: the caller's promise.
    unsafe {
        let srq = Handle::<Srq>::from_c(object, "in")?;
        let layout = mlx5(srq.context())?.expose_srq(srq.inner.id())?;
        ((*out).buf, (*out).dbrec, (*out).stride) =
            (layout.ring.address, layout.record, layout.ring.stride);
        ((*out).head, (*out).tail) = (0, layout.ring.entries - 1);
        (*out).comp_mask &= MLX5DV_SRQ_MASK_SRQN;
        if (*out).comp_mask != 0 {
            (*out).srqn = layout.number;
        }
    }
    Ok(())
}

fn describe_dm(dm: &Dm) -> Result<mlx5dv_dm> {
    let (buf, length) = mlx5(dm.context())?.device_memory(dm.inner.id())?;
    Ok(mlx5dv_dm { buf, length, comp_mask: 0 })
}

fn describe_ah(ah: &Ah) -> Result<mlx5dv_ah> {
    Ok(mlx5dv_ah { av: mlx5(ah.context())?.path_address(ah.id), comp_mask: 0 })
}

fn describe_pd(pd: &Pd) -> Result<mlx5dv_pd> {
    Ok(mlx5dv_pd { pdn: mlx5(pd.context())?.pd_number(pd.id)?, comp_mask: 0 })
}
