//! The one seam under a driver.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use adverb_verbs::provider::Context;
use adverb_verbs::{Error, Memory, Notify, Result, Status};
use zerocopy::{FromZeros, IntoBytes};

use crate::abi::{Command, EXTENDED, RegisterRegion, ReregisterRegion};
use crate::dma::{Direction, DmaBuffer};
use crate::method::{self, Invocation, Method};
use crate::{Call, Layout};

/// An open device file, or a model of one. Queues are mapped from its file descriptor.
pub trait Channel: AsFd + Send + Sync {
    /// Carries out a command.
    ///
    /// # Safety
    ///
    /// The device may use any memory that the command names, until the object made is destroyed.
    unsafe fn execute(&self, call: &mut Call<'_>) -> Result<()>;

    /// Carries out a method.
    ///
    /// # Safety
    ///
    /// A file descriptor that it names must be open. The device may use the memory of that, and any
    /// other that it names, until the object made is destroyed.
    unsafe fn invoke(&self, _invocation: &mut Invocation<'_>) -> Result<()> {
        Err(method::unknown())
    }

    /// Whether its device's node type is that of iWARP. No command says so.
    fn is_iwarp(&self) -> bool {
        false
    }

    /// Whether it must be told to [`process`](Self::process) doorbells. Hardware watches them
    /// itself.
    fn is_model(&self) -> bool {
        false
    }

    /// The verbs that Linux keeps for its own consumers, such as fast registration. A model lends
    /// them, and they use the same handles as its commands. No real kernel does.
    fn kernel_verbs(&self) -> Option<Arc<dyn Context>> {
        None
    }

    /// Has a model process a queue's doorbell: after each post, and before a poll.
    fn process(&self, _queue: Queue) {}

    /// Runs `ring`, by which a stock driver arms the completion queue with this handle, and which
    /// returns whether it has. A model looks only afterwards, when another thread's poll may have
    /// overwritten the doorbell, and arms the queue even then.
    fn arm_by(&self, _cq: u32, _notify: Notify, ring: &mut dyn FnMut() -> bool) {
        ring();
    }

    /// Lets a model use a thread that is about to sleep on a completion channel, for a moment or
    /// until there is an event. One that the thread itself raises is returned, and is not in the file.
    fn busy_wait(&self, _events: BorrowedFd<'_>) -> Option<u64> {
        None
    }

    /// Tells a model that the next send of [`INVALID_SGE`](adverb_verbs::seam::INVALID_SGE) on the
    /// queue pair with this handle stands for a failure with `status`. Hardware picks its own.
    fn expect_failure(&self, _qp: u32, _status: Status) {}

    /// Has a model keep looking at a queue, whose doorbells the program now rings with no call.
    fn watch(&self, _queue: Queue) {}

    /// Gives up every object, although queues may still hold the channel.
    fn close(&self) {}
}

/// A queue that a driver shares with its device, by the handle of its owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    /// A queue pair's send queue.
    Send(u32),
    /// A queue pair's receive queue.
    Recv(u32),
    /// A shared receive queue.
    SharedRecv(u32),
    /// A completion queue.
    Completion(u32),
    /// The clock, which is about to be read.
    Clock,
    /// Whichever a doorbell that all queues share has named.
    Any,
}

impl dyn Channel + '_ {
    /// Carries out a command that has nothing for the driver.
    pub fn call<C: Command>(&self, request: &C) -> Result<C::Response> {
        self.call_with::<C, ()>(request, &()).map(|(response, ())| response)
    }

    /// Carries out a command with the driver's own request and response, which name no memory.
    pub fn call_with<C: Command, R: Layout>(
        &self,
        request: &C,
        driver: &impl Layout,
    ) -> Result<(C::Response, R)> {
        const { assert!(!matches!(C::NUMBER, RegisterRegion::NUMBER | ReregisterRegion::NUMBER)) };
        // SAFETY: no other command names memory in its common part.
        unsafe { self.lend(request, driver) }
    }

    /// Carries out a command that has nothing for the driver, and whose request goes on in `rest`.
    pub fn call_long<C: Command>(&self, request: &C, rest: &[u8]) -> Result<C::Response> {
        const { assert!(C::NUMBER & EXTENDED != 0) };
        let mut bytes = [request.as_bytes(), rest].concat();
        bytes.resize(bytes.len().next_multiple_of(8), 0);
        // SAFETY: no extended command names memory in its common part.
        unsafe { self.exchange::<C, ()>(&bytes, &[], None) }.map(|(response, ())| response)
    }

    /// Carries out a command that names memory.
    ///
    /// # Safety
    ///
    /// As for [`execute`](Channel::execute).
    pub unsafe fn lend<C: Command, R: Layout>(
        &self,
        request: &C,
        driver: &impl Layout,
    ) -> Result<(C::Response, R)> {
        // SAFETY: the caller's promise.
        unsafe { self.exchange::<C, R>(request.as_bytes(), driver.as_bytes(), None) }
    }

    /// Carries out a command that registers `memory`.
    ///
    /// # Safety
    ///
    /// As for [`execute`](Channel::execute), and the command must name that memory.
    pub unsafe fn register<C: Command>(
        &self,
        request: &C,
        driver: &impl Layout,
        memory: &Memory,
    ) -> Result<C::Response> {
        // SAFETY: the caller's promise.
        unsafe { self.exchange::<C, ()>(request.as_bytes(), driver.as_bytes(), Some(memory)) }
            .map(|(response, ())| response)
    }

    /// # Safety
    ///
    /// As for [`execute`](Channel::execute).
    unsafe fn exchange<C: Command, R: Layout>(
        &self,
        request: &[u8],
        driver_request: &[u8],
        memory: Option<&Memory>,
    ) -> Result<(C::Response, R)> {
        let (mut response, mut driver_response) = (C::Response::new_zeroed(), R::new_zeroed());
        let mut call = Call {
            number: C::NUMBER,
            request,
            driver_request,
            response: response.as_mut_bytes(),
            driver_response: driver_response.as_mut_bytes(),
            memory,
        };
        // SAFETY: the caller's promise.
        unsafe { self.execute(&mut call) }.map_err(|error| during(C::DOING, error))?;
        Ok((response, driver_response))
    }

    /// Carries out a method of the kernel's driver that has this number, and returns its answers.
    ///
    /// # Safety
    ///
    /// As for [`invoke`](Channel::invoke).
    pub unsafe fn perform<M: Method>(&self, driver: u32, mut method: M) -> Result<M> {
        // SAFETY: the caller's promise.
        unsafe { self.perform_in_place(driver, &mut method) }.map(|()| method)
    }

    /// The same, for a method that has answers even when it fails.
    ///
    /// # Safety
    ///
    /// As for [`invoke`](Channel::invoke).
    pub unsafe fn perform_in_place<M: Method>(&self, driver: u32, method: &mut M) -> Result<()> {
        // SAFETY: the caller's promise.
        Invocation::framed(method, driver, |invocation| unsafe { self.invoke(invocation) })
            .map_err(|error| during(M::DOING, error))
    }

    /// Maps the memory that a response named by `key`.
    pub fn map(&self, key: u64, length: usize, direction: Direction) -> Result<Arc<DmaBuffer>> {
        DmaBuffer::new(self.as_fd(), key, length, direction)
    }
}

fn during(doing: &str, error: Error) -> Error {
    if error.is_routine() { error } else { Error::new(error.errno(), format!("{doing}: {error}")) }
}
