//! Flow rules.

use std::mem::offset_of;

use adverb_abi::verbs::*;
use adverb_verbs::{Error, Fields, Filter, FlowId, FlowKind, FlowRule, Layer, Result, ensure};

use crate::edge::{Argument, Errno, Handle, Released, Shared, array};
use crate::verbs::{Context, Qp, enumerated, only};

/// `struct ibv_flow`.
pub(crate) struct Flow {
    c: Shared<ibv_flow>,
    context: Handle<Context>,
    id: FlowId,
}
child!(Flow: ibv_flow);

entry! {
    fn ibv_create_flow(qp: Handle<Qp>, flow: *mut ibv_flow_attr) -> Handle<Flow> {
        // SAFETY: the program passes its attributes, with as many specifications as they count.
        let (context, rule) = (qp.context, unsafe { rule(flow) }?);
        let id = qp.inner.create_flow(&rule).map_err(|error| qp.blame(error))?;
        let c = Shared::new(ibv_flow { comp_mask: 0, context: context.as_ptr(), handle: id.0 });
        Ok(Handle::new(Flow { c, context, id }))
    }

    fn ibv_destroy_flow(flow_id: Released<Flow>) -> Errno {
        flow_id.context.inner.destroy_flow(flow_id.id)?;
        flow_id.free();
        Ok(())
    }
}

/// Programs pack the specifications after the attributes, so nothing here is taken to be aligned.
///
/// # Safety
///
/// Unless it is null, `flow` must point to attributes, and then to their specifications.
unsafe fn rule(flow: *mut ibv_flow_attr) -> Result<FlowRule> {
    // SAFETY: the caller's promise.
    let attr = unsafe { <&u8>::from_c(flow.cast(), "flow").map(|_| flow.read_unaligned()) }?;
    only(0u32, attr.comp_mask, "comp_mask")?;
    only(IBV_FLOW_ATTR_FLAGS_DONT_TRAP, attr.flags, "flags")?;
    let kind = enumerated(FlowKind::from_raw, attr.r#type, "type")?;
    let ibv_flow_attr { port, priority, flags, .. } = attr;
    let mut rule = FlowRule { kind, port, priority, dont_trap: flags != 0, ..FlowRule::default() };
    let mut next = flow.wrapping_add(1).cast::<ibv_flow_spec_action_drop>();
    for _ in 0..attr.num_of_specs {
        // SAFETY: by the caller's promise a specification is here, and it knows its size.
        let (kind, bytes) = unsafe {
            let start = next.read_unaligned();
            (start.r#type, array(next.cast::<u8>(), start.size.into(), "a specification")?)
        };
        specify(&mut rule, kind, bytes)?;
        next = next.wrapping_byte_add(bytes.len());
    }
    Ok(rule)
}

/// Adds a specification to `rule`.
fn specify(rule: &mut FlowRule, kind: u32, bytes: &[u8]) -> Result<()> {
    let check_size = |size: usize| -> Result<()> {
        let given = bytes.len();
        ensure!(given == size, "a specification of type {kind:#x} has size {size}, not {given}");
        Ok(())
    };
    match (Layer::from_raw(kind), kind) {
        (Some(layer), _) => {
            let (size, start) = layout(layer);
            check_size(size)?;
            let fields = |start| Fields::new(&[&bytes[start..][..layer.size()]]);
            rule.filters.push(Filter {
                layer,
                value: fields(start),
                mask: fields(start + layer.size()),
            });
        }
        (_, IBV_FLOW_SPEC_ACTION_TAG) => {
            check_size(size_of::<ibv_flow_spec_action_tag>())?;
            rule.tag = bytes.last_chunk().copied().map_or(0, u32::from_ne_bytes);
        }
        (_, IBV_FLOW_SPEC_ACTION_DROP) => {
            check_size(size_of::<ibv_flow_spec_action_drop>())?;
            rule.drops = true;
        }
        _ => return Err(Error::unsupported(&format!("flow specifications of type {kind:#x}"))),
    }
    Ok(())
}

/// The size of a filter's specification, and where its value starts. The mask follows that.
fn layout(layer: Layer) -> (usize, usize) {
    macro_rules! of {
        ($spec:ty) => {
            (size_of::<$spec>(), offset_of!($spec, val))
        };
    }
    match layer {
        Layer::Ethernet => of!(ibv_flow_spec_eth),
        Layer::Ipv4 => of!(ibv_flow_spec_ipv4),
        Layer::Ipv6 => of!(ibv_flow_spec_ipv6),
        Layer::Ipv4Extended => of!(ibv_flow_spec_ipv4_ext),
        Layer::Tcp | Layer::Udp => of!(ibv_flow_spec_tcp_udp),
    }
}
