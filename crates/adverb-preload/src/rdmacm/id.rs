//! An identifier's life: its creation, its options, its channel and its destruction.

use std::ffi::{c_int, c_void};
use std::mem::{self, offset_of};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use adverb_abi::rdmacm::*;
use adverb_verbs::cm::{self, Ece, MembershipId, PortSpace, ReadLimits, Setting};
use adverb_verbs::{Error, QpType, Result, Token, ensure};

use super::channel::Channel;
use super::device::Device;
use super::endpoint::Template;
use super::event::REMEDY;
use super::multicast::Membership;
use super::names::Names;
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
    /// Whether it is established, and has yet to hear of its disconnection.
    pub connected: AtomicBool,
    /// Whether it could not be established, which makes its later events old news.
    pub failed: AtomicBool,
    pub terms: Mutex<Terms>,
    pub memberships: Mutex<Vec<(MembershipId, Arc<Membership>)>>,
    pub template: OnceLock<Template>,
    pub names: Mutex<Option<Names>>,
    home: Mutex<Home>,
}

// SAFETY: the offset is that of `c`.
unsafe impl Object for Id {
    type C = rdma_cm_id;
    const OFFSET: usize = offset_of!(Self, c);
}

/// What it must remember between a request and its answer.
#[derive(Clone, Copy, Default)]
pub struct Terms {
    pub asked: ReadLimits,
    pub local_ece: Ece,
    pub remote_ece: Ece,
}

/// Where an identifier's events go.
enum Home {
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
    pub fn offspring(&self, channel: &Arc<Channel>, handle: cm::Id) -> Result<Handle<Self>> {
        let shared = (!self.is_synchronous()).then(|| channel.clone());
        let (context, space) = (field!(self.context).get(), field!(self.ps).get());
        let adopt = |own: &dyn cm::Channel, _| own.adopt(handle, &*channel.inner).map(|_| handle);
        Self::new(shared, context, space, self.kind, adopt)
            .inspect_err(|_| _ = channel.inner.destroy_id(handle))
    }

    pub fn channel(&self) -> Result<Arc<Channel>> {
        match &*lock(&self.home) {
            Home::Shared(channel) => channel.upgrade(),
            Home::Private(channel) => Some(channel.clone()),
        }
        .ok_or_else(|| Error::new(libc::EBADF, "the id's event channel has been destroyed"))
    }

    pub fn is_synchronous(&self) -> bool {
        matches!(*lock(&self.home), Home::Private(_))
    }

    pub fn device(&self) -> Result<&'static Device> {
        let unbound = "the id has no device until it is bound to an address or has resolved one";
        self.device.get().copied().ok_or(Error::invalid(unbound))
    }

    /// Ends it, once its events are acknowledged. All that is left is to free it.
    pub fn close(&self, verb: &str) -> Result<()> {
        let channel = self.channel().ok();
        let handed_out =
            channel.map(|channel| channel.inner.destroy_id(self.handle)).transpose()?;
        self.release_event();
        self.acknowledgements.wait(handed_out.unwrap_or(0), verb, REMEDY);
        // This also waits for a join whose event overtook its call.
        lock(&self.memberships).clear();
        mem::replace(&mut *lock(&self.home), Home::Shared(Weak::new())).leave();
        Ok(())
    }

    /// Destroys one that the program has not been given.
    ///
    /// # Safety
    ///
    /// No copy of the handle may be used again.
    pub unsafe fn discard(id: Handle<Self>) {
        id.destroy_queues();
        // The failure that led here is the one to report.
        let _ = id.close("rdma_destroy_id");
        // SAFETY: the caller's promise.
        unsafe { id.free() };
    }

    fn new(
        channel: Option<Arc<Channel>>,
        context: *mut c_void,
        ps: u32,
        kind: QpType,
        register: impl FnOnce(&dyn cm::Channel, Token) -> Result<cm::Id>,
    ) -> Result<Handle<Self>> {
        let (channel, home) = Home::new(channel)?;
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
                terms: Mutex::default(),
                memberships: Mutex::default(),
                template: OnceLock::new(),
                names: Mutex::default(),
                home: Mutex::new(home),
            })
        })
    }
}

impl Home {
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

    fn rdma_destroy_id(id: Released<Id>) -> MinusOne {
        id.close("rdma_destroy_id")?;
        id.free();
        Ok(())
    }

    fn rdma_migrate_id(id: Handle<Id>, channel: Option<Arc<Channel>>) -> MinusOne {
        ensure!(channel.is_some() || !id.is_synchronous(), "the id is synchronous already");
        let (old, (new, home)) = (id.channel()?, Home::new(channel)?);
        id.release_event();
        // Another thread may take an event from the new channel as soon as it is there.
        let mut current = lock(&id.home);
        let handed_out = new.inner.adopt(id.handle, &*old.inner)?;
        field!(id.channel).set(new.as_ptr());
        let left = mem::replace(&mut *current, home);
        drop(current);
        left.leave();
        id.acknowledgements.wait(handed_out, "rdma_migrate_id", REMEDY);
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
