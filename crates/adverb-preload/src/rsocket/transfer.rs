//! Sending and receiving on rsockets.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use adverb_rsocket::Socket;
use adverb_sys::span::Span;
use adverb_verbs::cm::Address;
use adverb_verbs::{Error, Result};
use libc::{MSG_DONTWAIT, MSG_PEEK, MSG_WAITALL, iovec, msghdr, sockaddr, socklen_t};

use super::blocking::{Step, persist, run};
use super::{Descriptor, ip, store_address};
use crate::edge::{Argument, array, null};

/// The arguments of any of these calls, as `sendmsg` and `recvmsg` take them.
#[derive(Clone, Copy)]
struct Call {
    name: &'static str,
    fd: c_int,
    pieces: (*const iovec, usize),
    flags: c_int,
    address: *mut sockaddr,
    has_control: bool,
}

/// Defines entry points that may sleep, and that return a count of bytes.
macro_rules! transfers {
    ($($name:ident($($parameter:ident: $type:ty),*) = |$call:ident| $body:expr;)+) => {$(
        #[unsafe(export_name = concat!("adverb_", stringify!($name)))]
        unsafe extern "C-unwind" fn $name(fd: c_int, $($parameter: $type),*) -> isize {
            let $call = Call::new(stringify!($name), fd);
            // SAFETY: the program keeps the contract of the function's manual page.
            unsafe { $body }
        }
    )+};
}
transfers! {
    rwrite(buf: *mut c_void, len: usize) = |call| call.of(&piece(buf, len), 0).send();
    rsend(buf: *mut c_void, len: usize, flags: c_int) = |call| call.of(&piece(buf, len), flags).send();
    rsendto(buf: *mut c_void, len: usize, flags: c_int, address: *mut sockaddr) =
        |call| Call { address, ..call }.of(&piece(buf, len), flags).send();
    rwritev(iov: *const iovec, count: c_int) = |call| Call { pieces: (iov, count as usize), ..call }.send();
    rsendmsg(msg: *mut msghdr, flags: c_int) = |call| call.of_message(msg, flags).send();

    rread(buf: *mut c_void, len: usize) = |call| call.of(&piece(buf, len), 0).receive(null_mut());
    rrecv(buf: *mut c_void, len: usize, flags: c_int) =
        |call| call.of(&piece(buf, len), flags).receive(null_mut());
    rrecvfrom(buf: *mut c_void, len: usize, flags: c_int, address: *mut sockaddr, length: *mut socklen_t) =
        |call| Call { address, ..call }.of(&piece(buf, len), flags).receive(length);
    rreadv(iov: *const iovec, count: c_int) =
        |call| Call { pieces: (iov, count as usize), ..call }.receive(null_mut());
    rrecvmsg(msg: *mut msghdr, flags: c_int) = |call| {
        let length = msg.as_mut().map_or(null_mut(), |msg| {
            msg.msg_flags = 0;
            &raw mut msg.msg_namelen
        });
        call.of_message(msg, flags).receive(length)
    };

    riowrite(buf: *mut c_void, len: usize, offset: u64, flags: c_int) = |call| {
        call.of(&piece(buf, len), flags).repeat(true, |socket, rest, done| {
            let data = rest.next().unwrap_or(Span::from(&mut [][..]));
            socket.write_mapped(data, offset.wrapping_add(done as u64))
        })
    };
}

fn piece(iov_base: *mut c_void, iov_len: usize) -> iovec {
    iovec { iov_base, iov_len }
}

impl Call {
    fn new(name: &'static str, fd: c_int) -> Self {
        // Until it is given pieces, it stands for a null `msghdr`.
        Self {
            name,
            fd,
            pieces: (null_mut(), 1),
            flags: 0,
            address: null_mut(),
            has_control: false,
        }
    }

    fn of(self, piece: *const iovec, flags: c_int) -> Self {
        Self { pieces: (piece, 1), flags, ..self }
    }

    /// # Safety
    ///
    /// `message` must be null or valid.
    unsafe fn of_message(self, message: *const msghdr, flags: c_int) -> Self {
        // SAFETY: the caller's promise.
        let Some(message) = (unsafe { message.as_ref() }) else { return self };
        Self {
            pieces: (message.msg_iov, message.msg_iovlen),
            flags,
            address: message.msg_name.cast(),
            has_control: !message.msg_control.is_null() && message.msg_controllen != 0,
            ..self
        }
    }

    /// # Safety
    ///
    /// Its pointers must be as `sendmsg` needs them.
    unsafe fn send(self) -> isize {
        // SAFETY: the caller's promise.
        unsafe {
            self.repeat(true, |socket, rest, _| {
                let to = Option::<Address>::from_c(self.address, "the address")?;
                socket.send(rest, to.map(ip).transpose()?)
            })
        }
    }

    /// # Safety
    ///
    /// Its pointers, and the `length` of its address, must be as `recvmsg` needs them.
    unsafe fn receive(self, length: *mut socklen_t) -> isize {
        let (peek, has_datagram) = (self.flags & MSG_PEEK != 0, Cell::new(false));
        // SAFETY: the caller's promise.
        unsafe {
            self.repeat(self.flags & MSG_WAITALL != 0 && !peek, |socket, rest, _| {
                if has_datagram.get() {
                    return Ok(0);
                }
                let received = socket.receive(rest, peek)?;
                has_datagram.set(received.source.is_some());
                if !self.address.is_null() {
                    let source = received.source.map_or_else(|| socket.peer_address(), Ok)?;
                    store_address(source, self.address, length);
                }
                Ok(received.length)
            })
        }
    }

    /// Has `transfer` move bytes, given those that are left and how many are done. If `whole`, it goes
    /// on until none is left or none moves. A failure after some have moved waits for the next call.
    ///
    /// # Safety
    ///
    /// Its pieces must be memory that `transfer` may use.
    unsafe fn repeat(
        self,
        whole: bool,
        transfer: impl Fn(&Socket, &mut dyn Iterator<Item = Span<'_>>, usize) -> Result<usize> + Copy,
    ) -> isize {
        let done = Cell::new(0);
        let result = run(self.name, || {
            if self.has_control {
                return Err(Error::unsupported("control messages on rsockets"));
            }
            let descriptor = Descriptor::get(self.fd)?;
            let socket = descriptor.socket()?;
            let may_wait = descriptor.is_blocking() && self.flags & MSG_DONTWAIT == 0;
            // SAFETY: the caller's promise.
            let pieces = unsafe { array(self.pieces.0, self.pieces.1, "the list of buffers") }?;
            if pieces.iter().any(|piece| piece.iov_base.is_null() && piece.iov_len != 0) {
                return Err(null("a buffer"));
            }
            let total = pieces.iter().map(|piece| piece.iov_len).sum();
            loop {
                // SAFETY: the caller's promise.
                let attempt =
                    || transfer(socket, &mut unsafe { beyond(pieces, done.get()) }, done.get());
                let moved = match persist(socket, may_wait, attempt)? {
                    Step::Done(moved) => moved,
                    sleep => return Ok(sleep),
                };
                done.set(done.get() + moved);
                if !whole || moved == 0 || done.get() == total {
                    return Ok(Step::Done(done.get()));
                }
            }
        });
        if done.get() > 0 { done.get().cast_signed() } else { result }
    }
}

/// What is left of `pieces` without their first `skip` bytes.
///
/// # Safety
///
/// As for [`Span::new`], for each piece.
unsafe fn beyond(pieces: &[iovec], mut skip: usize) -> impl Iterator<Item = Span<'_>> {
    pieces.iter().map(move |piece| {
        let skipped = skip.min(piece.iov_len);
        skip -= skipped;
        // SAFETY: the caller's promise.
        unsafe { Span::new(piece.iov_base.expose_provenance(), piece.iov_len) }.split_at(skipped).1
    })
}
