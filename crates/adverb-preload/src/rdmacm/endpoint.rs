//! Endpoints: synchronous identifiers that are made ready in one call.

use std::time::Duration;

use adverb_abi::rdmacm::*;
use adverb_abi::verbs::{ibv_pd, ibv_qp_init_attr};
use adverb_verbs::cm::{Address, EventKind};
use adverb_verbs::{Error, QpType, Result, ensure};

use super::event::Event;
use super::id::Id;
use super::queues;
use super::route::{resolve_address, resolve_route};
use crate::edge::{Argument, Attempt, Handle, MinusOne, Out, Released};
use crate::verbs::enumerated;

const TIMEOUT: Duration = Duration::from_secs(2);

/// The queue pair that a listening endpoint makes for each request.
pub type Template = ibv_qp_init_attr;

entry! {
    fn rdma_create_ep(
        id: Out<*mut rdma_cm_id>,
        res: &rdma_addrinfo,
        pd: *mut ibv_pd,
        qp_init_attr: Option<&mut ibv_qp_init_attr>,
    ) -> MinusOne {
        let named = (res.ai_qp_type != 0).then_some(res.ai_qp_type.cast_unsigned());
        let kind = named.map(|raw| enumerated(QpType::from_abi, raw, "ai_qp_type")).transpose()?;
        let new = Id::create(None, std::ptr::null_mut(), res.ai_port_space.cast_unsigned(), kind)?;
        // SAFETY: the program passes its live objects, and has not been given the identifier.
        unsafe { prepare(new, res, pd, qp_init_attr).inspect_err(|_| Id::discard(new)) }?;
        id.write(new.as_ptr());
        Ok(())
    }

    teardown fn rdma_destroy_ep(id: Released<Id>) {
        queues::destroy_all(&id);
        id.close("rdma_destroy_ep")?;
        id.free();
        Ok(())
    }

    blocking fn rdma_get_request(listen: Handle<Id>, id: Out<*mut rdma_cm_id>) -> MinusOne {
        ensure!(listen.is_synchronous(), "the id has an event channel: use rdma_get_cm_event");
        listen.release_event();
        let channel = listen.channel()?;
        // SAFETY: this thread is done with it when the call returns.
        let source = unsafe { channel.clone().watch() };
        let Some(event) = Event::next(&channel)? else { return Ok(Attempt::Wait(source)) };
        id.write(take_request(&listen, event)?.as_ptr());
        Ok(Attempt::Done(()))
    }
}

/// # Safety
///
/// The pointers must each be null or live.
unsafe fn prepare(
    id: Handle<Id>,
    info: &rdma_addrinfo,
    pd: *mut ibv_pd,
    attr: Option<&mut ibv_qp_init_attr>,
) -> Result<()> {
    let qp_type = id.kind as u32;
    if info.ai_flags & RAI_PASSIVE != 0 {
        // SAFETY: the caller's promise.
        id.bind(unsafe { Address::from_c(info.ai_src_addr, "ai_src_addr") }?)?;
        if !pd.is_null() {
            field!(id.pd).set(pd);
        }
        if let Some(attr) = attr {
            id.template.get_or_init(|| Template { qp_type, ..*attr });
        }
        return Ok(());
    }
    // SAFETY: the caller's promise.
    unsafe {
        let source = Option::from_c(info.ai_src_addr, "ai_src_addr")?;
        resolve_address(id, source, Address::from_c(info.ai_dst_addr, "ai_dst_addr")?, TIMEOUT)?;
        resolve_route(id, TIMEOUT)?;
        let Some(attr) = attr else { return Ok(()) };
        attr.qp_type = qp_type;
        queues::create_plain_qp(&id, pd, attr)
    }
}

fn take_request(listener: &Id, event: Handle<Event>) -> Result<Handle<Id>> {
    let (id, kind) = (event.id, event.inner.kind);
    field!(id.event).set(event.as_ptr());
    if kind != EventKind::Request {
        event.inner.outcome()?;
        return Err(Error::invalid(format!("the next event is {kind}, not a request")));
    }
    if let Some(mut attr) = listener.template.get().copied() {
        let pd = field!(listener.pd).get();
        // SAFETY: the program keeps the template's objects, and has not been given the identifier.
        unsafe { queues::create_plain_qp(&id, pd, &mut attr).inspect_err(|_| Id::discard(id)) }?;
    }
    Ok(id)
}
