//! DEVX: a program's own commands to the firmware, which the driver passes on unread.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use adverb_sys::lock::Lock;
use adverb_uverbs::Channel;
use adverb_uverbs::dma::{Direction, DmaBuffer};
use adverb_uverbs::method::Method;
use adverb_verbs::Result;
use zerocopy::IntoBytes;

use super::Mlx5;
use crate::driver::{Driver, DriverContext, DriverQp};
use crate::mlx5::methods::*;

/// Where the first send doorbell lies in a UAR.
const FIRST_REGISTER: u64 = 0x800;

/// A context's way to the firmware.
///
/// Each command takes its mailboxes as `input` and `output`. If the firmware refuses, the error is
/// `EREMOTEIO`, and the output has the status and the syndrome.
#[derive(Clone)]
pub struct Devx {
    channel: Arc<dyn Channel>,
    uars: Uars,
}

/// A context's UARs. They stay until it closes, since a queue may outlast the program's claim.
#[derive(Clone, Default)]
pub(super) struct Uars(Arc<Lock<Vec<Arc<DevxUar>>>>);

/// A page of doorbells.
pub struct DevxUar {
    kind: UarKind,
    mapping: Arc<DmaBuffer>,
    /// Its offset in the device file.
    pub offset: u64,
    /// What commands name it by.
    pub page: u32,
}

/// How a UAR is mapped, and who may have it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UarKind {
    /// It combines writes, and has one holder.
    BlueFlame,
    /// It is not cached, and has one holder.
    Uncached,
    /// It is not cached, and a context has only one.
    Shared,
}

/// Memory that queues may lie in.
#[derive(Clone, Copy, Debug)]
pub struct Umem {
    handle: u32,
    /// What commands name it by.
    pub id: u32,
}

/// The kernel's handle for an object of the firmware's.
#[derive(Clone, Copy, Debug)]
pub struct DevxObject(u32);

/// How a subscriber hears of an event.
#[derive(Clone, Copy, Debug)]
pub enum Delivery {
    /// It reads this cookie from the channel.
    Cookie(u64),
    /// The eventfd with this number counts it.
    Counter(i32),
}

impl DriverContext<Mlx5> {
    /// Whether the kernel lets it make objects by DEVX.
    pub fn has_devx(&self) -> bool {
        self.driver().has_devx
    }

    /// Its way to the firmware.
    pub fn devx(&self) -> Devx {
        Devx { channel: self.shared_channel(), uars: self.driver().devx_uars.clone() }
    }
}

impl DriverQp<Mlx5> {
    /// What DEVX modifies and queries it by.
    pub fn devx_object(&self) -> DevxObject {
        DevxObject(self.handle())
    }
}

impl DevxUar {
    /// Its first byte.
    pub fn address(&self) -> u64 {
        self.mapping.address()
    }

    /// The address of its send doorbell.
    pub fn register(&self) -> u64 {
        self.address() + FIRST_REGISTER
    }
}

impl Devx {
    /// Gives a command that is about no object.
    pub fn command(&self, input: &[u8], output: &mut [u8]) -> Result<()> {
        let method = General { input: input.into(), output: output.into() };
        self.exchange(method, output, |method| &method.output).map(drop)
    }

    /// Gives a command that creates an object.
    pub fn create(&self, input: &[u8], output: &mut [u8]) -> Result<DevxObject> {
        let method = CreateObject { handle: 0, input: input.into(), output: output.into() };
        self.exchange(method, output, |method| &method.output).map(|made| DevxObject(made.handle))
    }

    /// Gives a command that modifies `object`.
    pub fn modify(&self, object: DevxObject, input: &[u8], output: &mut [u8]) -> Result<()> {
        let method = ModifyObject { handle: object.0, input: input.into(), output: output.into() };
        self.exchange(method, output, |method| &method.output).map(drop)
    }

    /// Gives a command that queries `object`.
    pub fn query(&self, object: DevxObject, input: &[u8], output: &mut [u8]) -> Result<()> {
        let method = QueryObject { handle: object.0, input: input.into(), output: output.into() };
        self.exchange(method, output, |method| &method.output).map(drop)
    }

    /// The same, but `id` and then `length` bytes of output arrive on a channel for answers.
    pub fn query_later(
        &self,
        DevxObject(handle): DevxObject,
        input: &[u8],
        length: usize,
        id: u64,
        channel: BorrowedFd<'_>,
    ) -> Result<()> {
        let (input, channel, length) = (input.into(), channel.as_raw_fd(), length as u64);
        self.perform(QueryLater { handle, input, channel, id, length }).map(drop)
    }

    /// Destroys an object that [`create`](Self::create) made.
    pub fn destroy(&self, DevxObject(handle): DevxObject) -> Result<()> {
        self.perform(DestroyObject { handle }).map(drop)
    }

    /// Registers memory, in pages of one of the `page_sizes` if those are given.
    ///
    /// # Safety
    ///
    /// The device may use the memory until it is deregistered.
    pub unsafe fn register(
        &self,
        address: u64,
        length: u64,
        access: u32,
        page_sizes: Option<u64>,
    ) -> Result<Umem> {
        let access = Some(access);
        let method = RegisterUmem { address, length, access, page_sizes, ..Default::default() };
        self.perform(method).map(|made| Umem { handle: made.handle, id: made.id })
    }

    /// Takes memory back from the device.
    pub fn deregister(&self, Umem { handle, .. }: Umem) -> Result<()> {
        self.perform(DeregisterUmem { handle }).map(drop)
    }

    /// A UAR, which is the caller's until it drops that.
    pub fn uar(&self, kind: UarKind) -> Result<Arc<DevxUar>> {
        let mut uars = self.uars.0.lock();
        let is_free = |uar| kind == UarKind::Shared || Arc::strong_count(uar) == 1;
        if let Some(uar) = uars.iter().find(|&uar| uar.kind == kind && is_free(uar)) {
            return Ok(uar.clone());
        }
        let mode = if kind == UarKind::BlueFlame { BLUE_FLAME } else { UNCACHED };
        let AllocUar { handle, key: offset, length, page, .. } =
            self.perform(AllocUar { kind: mode, ..Default::default() })?;
        let mapping = self.channel.map(offset, length as usize, Direction::Write);
        let mapping = mapping.inspect_err(|_| drop(self.perform(FreeUar { handle })))?;
        let uar = Arc::new(DevxUar { kind, mapping, offset, page });
        uars.push(uar.clone());
        Ok(uar)
    }

    /// The number of the EQ that serves a completion vector.
    pub fn eq_number(&self, vector: u32) -> Result<u32> {
        self.perform(QueryEqn { vector, number: 0 }).map(|answered| answered.number)
    }

    /// Creates a channel for events.
    pub fn event_channel(&self, flags: u32) -> Result<OwnedFd> {
        let made = self.perform(CreateEventChannel { file: 0, flags })?;
        // SAFETY: the method made the file descriptor for its caller.
        Ok(unsafe { OwnedFd::from_raw_fd(made.file) })
    }

    /// Creates a channel for the answers to [`query_later`](Self::query_later).
    pub fn answer_channel(&self) -> Result<OwnedFd> {
        let made = self.perform(CreateAnswerChannel::default())?;
        // SAFETY: the method made the file descriptor for its caller.
        Ok(unsafe { OwnedFd::from_raw_fd(made.file) })
    }

    /// Asks for these types of event of an object, or of the device, while `channel` is open.
    pub fn subscribe(
        &self,
        channel: BorrowedFd<'_>,
        object: Option<DevxObject>,
        events: &[u16],
        delivery: Delivery,
    ) -> Result<()> {
        let (cookie, counter) = match delivery {
            Delivery::Cookie(cookie) => (Some(cookie), None),
            Delivery::Counter(counter) => (None, Some(counter)),
        };
        let (channel, object) = (channel.as_raw_fd(), object.map(|object| object.0));
        let events = events.as_bytes().into();
        self.perform(Subscribe { channel, object, events, counter, cookie }).map(drop)
    }

    fn perform<M: Method>(&self, method: M) -> Result<M> {
        self.exchange(method, &mut [], |_| &[])
    }

    /// Carries out `method`, and copies its `answer` to `output` even if it fails.
    fn exchange<M: Method>(
        &self,
        mut method: M,
        output: &mut [u8],
        answer: fn(&M) -> &[u8],
    ) -> Result<M> {
        let driver = const { Mlx5::NUMBER.unwrap() };
        // SAFETY: commands name memory only by its umem, which the caller of `register` lent.
        let result = unsafe { self.channel.perform_in_place(driver, &mut method) };
        output.copy_from_slice(answer(&method));
        result.map(|()| method)
    }
}
