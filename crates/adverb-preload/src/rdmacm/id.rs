//! An identifier's life: its creation, its options, its channel and its destruction.

use std::ffi::{c_int, c_void};
use std::mem::{self, offset_of};
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use adverb_abi::rdmacm::*;
use adverb_abi::verbs::ibv_gid;
use adverb_verbs::cm::{
    self, Address, Attachment, Ece, MembershipId, PortSpace, ReadLimits, Setting,
};
use adverb_verbs::{Error, QpType, Result, Token, ensure};

use super::address::to_c;
use super::channel::Channel;
use super::device::Device;
use super::endpoint::Template;
use super::event::{ACK_FUNCTION, Event};
use super::multicast::Membership;
use super::names::Names;
use super::queues;
use super::route::path_record;
use crate::edge::{Acknowledgements, Handle, MinusOne, Object, Out, Released, Shared, array, lock};

/// `struct rdma_cm_id`.
pub struct Id {
    pub c: Shared<rdma_cm_id>,
    pub path: Shared<ibv_sa_path_rec>,
    pub handle: cm::Id,
    pub token: Token,
    pub kind: QpType,
    pub device: OnceLock<&'static Device>,
    pub acknowledgements: Acknowledgements,
    /// Whether it is between `ESTABLISHED` and `DISCONNECTED`.
    pub connected: AtomicBool,
    /// Whether it got `CONNECT_ERROR`, after which `REJECTED` and `DISCONNECTED` are dropped.
    pub failed: AtomicBool,
    pub negotiation: Mutex<Negotiation>,
    pub memberships: Mutex<Vec<(MembershipId, Arc<Membership>)>>,
    pub template: OnceLock<Template>,
    pub names: Mutex<Option<Names>>,
    events: Mutex<EventChannel>,
}

// SAFETY: the offset is that of `c`.
unsafe impl Object for Id {
    type C = rdma_cm_id;
    const OFFSET: usize = offset_of!(Self, c);
}

/// What an identifier remembers between the REQ and the REP.
#[derive(Clone, Copy, Default)]
pub struct Negotiation {
    pub asked: ReadLimits,
    pub local_ece: Ece,
    pub remote_ece: Ece,
}

/// Where an identifier's events go.
enum EventChannel {
    /// To the program's channel, whose destruction ends the identifier.
    Shared(Weak<Channel>),
    /// To a channel of its own, on which its calls wait.
    Private(Arc<Channel>),
}

impl Id {
    /// With no `channel`, it is synchronous.
    pub fn create(
        channel: Option<Arc<Channel>>,
        context: *mut c_void,
        space: u32,
        kind: Option<QpType>,
    ) -> Result<Handle<Self>> {
        let unknown = || Error::invalid(format!("there is no port space {space:#x}"));
        let known = PortSpace::from_raw(space).ok_or_else(unknown)?;
        let kind = kind.unwrap_or(known.usual_qp_type());
        Self::new(channel, context, space, kind, |channel, token| {
            channel.create_id(token, known, kind)
        })
    }

    /// The identifier of a request that this listener has taken from `channel`.
    pub fn for_request(&self, channel: &Arc<Channel>, handle: cm::Id) -> Result<Handle<Self>> {
        let shared = (!self.is_synchronous()).then(|| channel.clone());
        let (context, space) = (field!(self.context).get(), field!(self.ps).get());
        let adopt = |own: &dyn cm::Channel, _| own.adopt(handle, &*channel.inner).map(|_| handle);
        Self::new(shared, context, space, self.kind, adopt)
            .inspect_err(|_| _ = channel.inner.destroy_id(handle))
    }

    pub fn channel(&self) -> Result<Arc<Channel>> {
        match &*lock(&self.events) {
            EventChannel::Shared(channel) => channel.upgrade(),
            EventChannel::Private(channel) => Some(channel.clone()),
        }
        .ok_or_else(|| Error::new(libc::EBADF, "the id's event channel has been destroyed"))
    }

    pub fn is_synchronous(&self) -> bool {
        matches!(*lock(&self.events), EventChannel::Private(_))
    }

    pub fn device(&self) -> Result<&'static Device> {
        let unbound = "the id has no device until it resolves an address, or binds one that is \
                       neither a wildcard nor loopback";
        self.device.get().copied().ok_or(Error::invalid(unbound))
    }

    pub fn bind(&self, address: Address) -> Result<()> {
        self.channel()?.inner.bind(self.handle, address)?;
        self.refresh()
    }

    /// Copies the manager's addresses and path record into the C struct.
    pub fn refresh(&self) -> Result<()> {
        let route = self.channel()?.inner.route(self.handle)?;
        let ends = [field!(self.route.addr.src_storage), field!(self.route.addr.dst_storage)];
        for (end, address) in ends.into_iter().zip([route.source, route.destination]) {
            if let Some(address) = address {
                end.set(to_c(address, field!(self.ps).get()).0);
            }
        }
        let Some(attachment) = route.attachment else { return Ok(()) };
        let ends = self.attach(&attachment)?;
        if let Some(path) = route.path {
            // SAFETY: the program reads the record only after the event that announces it.
            unsafe { self.path.as_ptr().write(path_record(ends, &path)) };
            field!(self.route.path_rec).set(self.path.as_ptr());
            field!(self.route.num_paths).set(1);
        }
        Ok(())
    }

    /// Starts an operation that ends in an event. A synchronous identifier waits for that event,
    /// and keeps it for the program to read.
    pub fn start(
        id: Handle<Self>,
        start: impl FnOnce(&dyn cm::Channel, cm::Id) -> Result<()>,
    ) -> Result<()> {
        let (channel, is_synchronous) = (id.channel()?, id.is_synchronous());
        start(&*channel.inner, id.handle)?;
        if !is_synchronous {
            return Ok(());
        }
        id.release_event();
        loop {
            if let Some(event) = Event::next(&channel)? {
                field!(id.event).set(event.as_ptr());
                return event.inner.outcome();
            }
            channel.inner.wait().map_err(|error| Error::system("waiting", error).routine())?;
        }
    }

    /// Acknowledges the event of the last synchronous call, if there is one.
    pub fn release_event(&self) {
        let kept = field!(self.event).replace(ptr::null_mut());
        // SAFETY: the field was null, or the only pointer to an event.
        unsafe {
            if let Some(event) = Handle::<Event>::from_ptr(kept) {
                event.free();
            }
        }
    }

    /// Ends it, once its events are acknowledged. All that is left is to free it.
    pub fn close(&self, verb: &str) -> Result<()> {
        let channel = self.channel().ok();
        let handed_out =
            channel.map(|channel| channel.inner.destroy_id(self.handle)).transpose()?;
        self.release_event();
        self.acknowledgements.wait(handed_out.unwrap_or(0), verb, ACK_FUNCTION);
        // This also waits for a join whose event overtook its call.
        lock(&self.memberships).clear();
        mem::replace(&mut *lock(&self.events), EventChannel::Shared(Weak::new())).leave();
        Ok(())
    }

    /// Destroys one that the program has not been given.
    ///
    /// # Safety
    ///
    /// No copy of the handle may be used again.
    pub unsafe fn discard(id: Handle<Self>) {
        queues::destroy_all(&id);
        // The failure that led here is the one to report.
        let _ = id.close("rdma_destroy_id");
        // SAFETY: the caller's promise.
        unsafe { id.free() };
    }

    fn attach(&self, attachment: &Attachment) -> Result<rdma_ib_addr> {
        if self.device.get().is_none() {
            let device = Device::with_guid(attachment.guid)?;
            self.device.get_or_init(|| device);
            field!(self.verbs).set(device.context);
            field!(self.pd).set(device.pd);
            field!(self.port_num).set(attachment.port);
        }
        let [sgid, dgid] =
            [attachment.source, attachment.destination].map(|gid| ibv_gid { raw: gid.0 });
        let ends = rdma_ib_addr { sgid, dgid, pkey: attachment.pkey.to_be() };
        field!(self.route.addr.addr).set(ends);
        Ok(ends)
    }

    fn new(
        channel: Option<Arc<Channel>>,
        context: *mut c_void,
        ps: u32,
        kind: QpType,
        register: impl FnOnce(&dyn cm::Channel, Token) -> Result<cm::Id>,
    ) -> Result<Handle<Self>> {
        let (channel, events) = EventChannel::new(channel)?;
        let (pointer, qp_type) = (channel.as_ptr(), kind as u32);
        let c = rdma_cm_id { channel: pointer, context, ps, qp_type, ..Default::default() };
        Handle::with_token(|token| {
            Ok(Self {
                c: Shared::new(c),
                path: Shared::new(ibv_sa_path_rec::default()),
                handle: register(&*channel.inner, token)?,
                token,
                kind,
                device: OnceLock::new(),
                acknowledgements: Acknowledgements::default(),
                connected: AtomicBool::new(false),
                failed: AtomicBool::new(false),
                negotiation: Mutex::default(),
                memberships: Mutex::default(),
                template: OnceLock::new(),
                names: Mutex::default(),
                events: Mutex::new(events),
            })
        })
    }
}

impl EventChannel {
    fn new(shared: Option<Arc<Channel>>) -> Result<(Arc<Channel>, Self)> {
        match shared {
            Some(channel) => Ok((channel.clone(), Self::Shared(Arc::downgrade(&channel)))),
            None => Channel::new().map(|channel| (channel.clone(), Self::Private(channel))),
        }
    }

    fn leave(self) {
        if let Self::Private(channel) = self {
            channel.release();
        }
    }
}

entry! {
    fn rdma_create_id(
        channel: Option<Arc<Channel>>,
        id: Out<*mut rdma_cm_id>,
        context: *mut c_void,
        ps: u32,
    ) -> MinusOne {
        id.write(Id::create(channel, context, ps, None)?.as_ptr());
        Ok(())
    }

    teardown fn rdma_destroy_id(id: Released<Id>) -> MinusOne {
        id.close("rdma_destroy_id")?;
        id.free();
        Ok(())
    }

    fn rdma_migrate_id(id: Handle<Id>, channel: Option<Arc<Channel>>) -> MinusOne {
        ensure!(channel.is_some() || !id.is_synchronous(), "the id is synchronous already");
        let (old, (new, events)) = (id.channel()?, EventChannel::new(channel)?);
        id.release_event();
        // Another thread may take an event from the new channel as soon as it is there.
        let mut current = lock(&id.events);
        let handed_out = new.inner.adopt(id.handle, &*old.inner)?;
        field!(id.channel).set(new.as_ptr());
        let left = mem::replace(&mut *current, events);
        drop(current);
        left.leave();
        id.acknowledgements.wait(handed_out, "rdma_migrate_id", ACK_FUNCTION);
        Ok(())
    }

    fn rdma_set_option(
        id: Handle<Id>,
        level: c_int,
        optname: c_int,
        optval: *const u8,
        optlen: usize,
    ) -> MinusOne {
        // SAFETY: the program passes that many bytes.
        let value = unsafe { array(optval, optlen, "optval") }?;
        id.channel()?.inner.set(id.handle, setting(level, optname, value)?)
    }
}

fn setting(level: c_int, name: c_int, value: &[u8]) -> Result<Setting> {
    let byte = || sized(value).map(u8::from_ne_bytes);
    let flag = || sized(value).map(|int| c_int::from_ne_bytes(int) != 0);
    match (level, name) {
        (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS) => byte().map(Setting::TypeOfService),
        (RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR) => flag().map(Setting::ReuseAddress),
        (RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY) => flag().map(Setting::Ipv6Only),
        (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT) => byte().map(Setting::AckTimeout),
        (RDMA_OPTION_IB, RDMA_OPTION_IB_PATH) => Err(Error::unsupported("the program's own paths")),
        _ => Err(Error::new(libc::ENOSYS, format!("level {level} has no option {name}"))),
    }
}

fn sized<const N: usize>(value: &[u8]) -> Result<[u8; N]> {
    let wrong = |_| Error::invalid(format!("optlen is {}, but this option takes {N}", value.len()));
    value.try_into().map_err(wrong)
}
