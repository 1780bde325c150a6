//! Work queues.

use adverb_abi::verbs::*;
use adverb_uverbs::steering::ModifyWq;
use adverb_verbs::provider::QueuePair;
use adverb_verbs::{QpCapacities, QpMask, QpSpec, QpType, Result, Token, ensure};

use crate::edge::{Acknowledgements, Errno, Handle, Released, Shared};
use crate::verbs::{Context, Cq, Pd, ibv_post_wq_recv, only};

/// `struct ibv_wq`.
pub(crate) struct Wq {
    c: Shared<ibv_wq>,
    context: Handle<Context>,
    pub inner: Box<dyn QueuePair>,
    pub async_events: Acknowledgements,
}
child!(Wq: ibv_wq);

entry! {
    fn ibv_create_wq(context: Handle<Context>, attr: &mut ibv_wq_init_attr) -> Handle<Wq> {
        only(IBV_WQ_INIT_ATTR_FLAGS, attr.comp_mask, "comp_mask")?;
        ensure!(attr.wq_type == IBV_WQT_RQ, "wq_type cannot be {}", attr.wq_type);
        Handle::with_token(|token| {
            // SAFETY: the program passes its live objects.
            let inner = context.inner.create_qp(&unsafe { spec(&context, token, attr) }?)?;
            let (granted, wq_num) = (inner.capacities(), inner.number().0);
            (attr.max_wr, attr.max_sge) = (granted.max_recv_wr, granted.max_recv_sge);
            let c = Shared::new(ibv_wq {
                context: context.as_ptr(),
                wq_context: attr.wq_context,
                pd: attr.pd,
                cq: attr.cq,
                wq_num,
                handle: wq_num,
                post_recv: Some(ibv_post_wq_recv),
                ..Default::default()
            });
            Ok(Wq { c, context, inner, async_events: Acknowledgements::default() })
        })
    }

    fn ibv_modify_wq(wq: Handle<Wq>, wq_attr: &ibv_wq_attr) -> Errno {
        let ibv_wq_attr { attr_mask: mask, wq_state: state, curr_wq_state: current_state, .. } = *wq_attr;
        let (attributes, mask) = ModifyWq { mask, state, current_state, ..Default::default() }.decode()?;
        wq.inner.modify(&attributes, mask)?;
        if mask.contains(QpMask::STATE) {
            // SAFETY: the program expects this call to change the field.
            unsafe { (*wq.c.as_ptr()).state = wq_attr.wq_state };
        }
        Ok(())
    }

    teardown fn ibv_destroy_wq(wq: Released<Wq>) -> Errno {
        let delivered = wq.inner.destroy()?;
        wq.async_events.wait(delivered.asynchronous, "ibv_destroy_wq", "ibv_ack_async_event");
        wq.free();
        Ok(())
    }
}

/// # Safety
///
/// The pointers in `attr` must each be null or live.
unsafe fn spec(context: &Context, token: Token, attr: &ibv_wq_init_attr) -> Result<QpSpec> {
    // SAFETY: the caller's promise.
    let (pd, cq) =
        unsafe { (context.child::<Pd>(attr.pd, "pd")?, context.child::<Cq>(attr.cq, "cq")?) };
    let (max_recv_wr, max_recv_sge) = (attr.max_wr, attr.max_sge);
    let flags = if attr.comp_mask == 0 { 0 } else { attr.create_flags };
    only(IBV_WQ_FLAGS_CVLAN_STRIPPING, flags, "create_flags")?;
    Ok(QpSpec {
        strip_vlan: flags != 0,
        token,
        pd: Some(pd.id),
        send_cq: Some(cq.inner.id()),
        recv_cq: Some(cq.inner.id()),
        capacities: QpCapacities { max_recv_wr, max_recv_sge, ..QpCapacities::default() },
        ..QpSpec::new(QpType::Wq)
    })
}
