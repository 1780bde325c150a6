//! Events: how each updates its identifier before the program sees it, and their acknowledgement.

use std::ffi::{CString, c_char, c_int};
use std::mem::offset_of;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};

use adverb_abi::rdmacm::*;
use adverb_verbs::cm::{self, EventKind, ReadLimits};
use adverb_verbs::{QpType, Result, Transport, ensure};

use super::channel::Channel;
use super::connect::IdSnapshot;
use super::id::Id;
use super::multicast::Membership;
use crate::edge::{Argument, Attempt, Handle, MinusOne, Object, Out, Released, Shared, lock};
use crate::verbs::ah_attr_to_c;

/// `struct rdma_cm_event`. Dropping it acknowledges it.
pub struct Event {
    c: Shared<rdma_cm_event>,
    pub inner: cm::Event,
    /// Its subject, which for a request is a new identifier.
    pub id: Handle<Id>,
    /// The identifier that it keeps alive, which for a request is the listener.
    owner: Handle<Id>,
    membership: Option<Arc<Membership>>,
}

// SAFETY: the offset is that of `c`.
unsafe impl Object for Event {
    type C = rdma_cm_event;
    const OFFSET: usize = offset_of!(Self, c);
}

/// The call that acknowledges an event.
pub const ACK_FUNCTION: &str = "rdma_ack_cm_event";

entry! {
    blocking fn rdma_get_cm_event(channel: Arc<Channel>, event: Out<*mut rdma_cm_event>) -> MinusOne {
        // SAFETY: this thread is done with it when the call returns.
        let source = unsafe { channel.clone().watch() };
        let Some(next) = Event::next(&channel)? else { return Ok(Attempt::Wait(source)) };
        event.write(next.as_ptr());
        Ok(Attempt::Done(()))
    }

    teardown fn rdma_ack_cm_event(event: Released<Event>) -> MinusOne {
        event.free();
        Ok(())
    }

    fn rdma_write_cm_event(id: Handle<Id>, event: u32, status: c_int, arg: u64) -> MinusOne {
        ensure!(event == EventKind::User as u32, "only RDMA_CM_EVENT_USER can be written");
        let mut event = cm::Event { status, ..cm::Event::new(EventKind::User, id.handle, id.token) };
        event.parameters.private_data = arg.to_ne_bytes().into();
        id.channel()?.inner.post(event)
    }

    fast fn rdma_event_str(event: u32) -> *const c_char {
        static NAMES: LazyLock<Vec<CString>> = LazyLock::new(|| {
            EventKind::ALL.iter().flat_map(|kind| CString::new(kind.to_string())).collect()
        });
        Ok(NAMES.get(event as usize).map_or(c"UNKNOWN EVENT", CString::as_c_str).as_ptr())
    }
}

impl Event {
    /// The next event that the program should see, if one is waiting.
    pub fn next(channel: &Arc<Channel>) -> Result<Option<Handle<Self>>> {
        while let Some(inner) = channel.inner.try_next()? {
            let mut event = Self::new(inner)?;
            if event.apply(channel)? {
                let event = Handle::new(event);
                // SAFETY: the program has not seen it yet.
                unsafe { event.c.as_ptr().write(event.to_c()) };
                return Ok(Some(event));
            }
        }
        Ok(None)
    }

    fn new(inner: cm::Event) -> Result<Self> {
        let is_membership = matches!(inner.kind, EventKind::Joined | EventKind::JoinError);
        // SAFETY: what a token names lives until the events that were handed out are acknowledged.
        let membership = is_membership.then(|| unsafe { Membership::from_token(inner.token) });
        let token = membership.as_ref().map_or(inner.token, |membership| membership.owner);
        // SAFETY: as above.
        let id = unsafe { Handle::from_c(Handle::<Id>::pointer_for(token), "the event's id") }?;
        Ok(Self { c: Shared::new(rdma_cm_event::default()), inner, id, owner: id, membership })
    }

    /// Brings the identifier and its queue pair up to date. Returns whether the program should see it.
    fn apply(&mut self, channel: &Arc<Channel>) -> Result<bool> {
        let id = self.id;
        match self.inner.kind {
            EventKind::AddressResolved => self.fail_as(EventKind::AddressError, id.refresh()),
            EventKind::RouteResolved => self.fail_as(EventKind::RouteError, id.refresh()),
            EventKind::Request => self.id = self.take_request(channel)?,
            EventKind::Response => self.take_response(&*channel.inner),
            EventKind::Established => id.connected.store(id.kind != QpType::Ud, Relaxed),
            EventKind::Rejected | EventKind::Disconnected if id.failed.load(Relaxed) => {
                return Ok(false);
            }
            EventKind::Rejected => {
                id.connected.store(false, Relaxed);
                // The program must get the rejection, even if this fails.
                let _ = IdSnapshot::of(&id).step(&*channel.inner, |step| step.abandon());
            }
            EventKind::Disconnected => id.connected.store(false, Relaxed),
            EventKind::Joined => {
                let joined = self.membership.as_ref().zip(self.inner.destination);
                let attached =
                    joined.map_or(Ok(()), |(membership, group)| membership.attach(&id, &group));
                self.fail_as(EventKind::JoinError, attached);
            }
            _ => {}
        }
        Ok(true)
    }

    fn take_request(&self, channel: &Arc<Channel>) -> Result<Handle<Id>> {
        let id = self.owner.for_request(channel, self.inner.id)?;
        let mut negotiation = lock(&id.negotiation);
        (negotiation.asked, negotiation.remote_ece) =
            (ReadLimits::from(&self.inner.parameters), self.inner.parameters.ece);
        drop(negotiation);
        // SAFETY: nothing else knows of it.
        id.refresh().map(|()| id).inspect_err(|_| unsafe { Id::discard(id) })
    }

    /// Turns a REP into `ESTABLISHED`, unless the program moves its own QP and calls `rdma_establish`.
    fn take_response(&mut self, channel: &dyn cm::Channel) {
        let id = self.id;
        lock(&id.negotiation).remote_ece = self.inner.parameters.ece;
        // An iWARP device moves any QP to RTS itself, so there is no `CONNECT_RESPONSE`.
        if self.is_iwarp() || !field!(id.qp).get().is_null() {
            let outcome = IdSnapshot::of(&id).step(channel, |step| step.establish());
            id.connected.store(outcome.is_ok(), Relaxed);
            id.failed.store(outcome.is_err(), Relaxed);
            self.inner.kind = EventKind::Established;
            self.fail_as(EventKind::ConnectError, outcome);
        }
    }

    fn is_iwarp(&self) -> bool {
        self.id.device().is_ok_and(|device| device.transport == Transport::Iwarp)
    }

    fn fail_as(&mut self, kind: EventKind, outcome: Result<()>) {
        if let Err(error) = outcome {
            if !error.is_routine() {
                log::warn!("{kind}: {error}");
            }
            (self.inner.kind, self.inner.status) = (kind, -error.errno());
        }
    }

    fn to_c(&self) -> rdma_cm_event {
        let cm::Event { kind, status, ref parameters, destination, .. } = self.inner;
        // MPA carries no reason, so on iWARP Linux gives an errno.
        let has_no_reason = kind == EventKind::Rejected && status > 0 && self.is_iwarp();
        let status = if has_no_reason { -libc::ECONNREFUSED } else { status };
        let mut c = rdma_cm_event {
            id: self.id.as_ptr(),
            event: kind as u32,
            status,
            ..Default::default()
        };
        c.listen_id = Handle::or_null((kind == EventKind::Request).then_some(self.owner));
        let bytes = &parameters.private_data[..];
        let private_data = match &self.membership {
            Some(membership) => membership.context.cast_const(),
            None => bytes.first().map_or(ptr::null(), |_| bytes.as_ptr().cast()),
        };
        let private_data_len = bytes.len() as u8;
        if kind == EventKind::User {
            c.param.arg = bytes.try_into().map_or(0, u64::from_ne_bytes);
        } else if self.id.kind == QpType::Ud {
            let cm::Destination { path, qp, qkey } = destination.unwrap_or_default();
            let ah_attr = ah_attr_to_c(&path);
            c.param.ud = rdma_ud_param {
                private_data,
                private_data_len,
                ah_attr,
                qp_num: qp.0,
                qkey: qkey.0,
            };
        } else {
            c.param.conn = rdma_conn_param {
                private_data,
                private_data_len,
                responder_resources: parameters.responder_resources,
                initiator_depth: parameters.initiator_depth,
                flow_control: parameters.flow_control.into(),
                retry_count: parameters.retry_count,
                rnr_retry_count: parameters.rnr_retry,
                srq: parameters.srq.into(),
                qp_num: parameters.qp.0,
            };
        }
        c
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Some(membership) = &self.membership {
            membership.acknowledgements.add(1);
        }
        self.owner.acknowledgements.add(1);
    }
}
