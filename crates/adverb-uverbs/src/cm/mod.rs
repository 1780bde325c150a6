//! The kernel's connection manager.

mod abi;

use std::any::Any;
use std::cell::Cell;
use std::collections::{HashMap, VecDeque};
use std::ffi::{c_int, c_void};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use abi::{Ask, Header, command};
use adverb_verbs::cm::{
    Address, Channel, Event, EventKind, Id, MembershipId, Parameters, PortSpace, RejectReason,
    Route, Setting,
};
use adverb_verbs::provider::EventSource;
use adverb_verbs::{Error, QpAttributes, QpMask, QpState, QpType, Result, Token};
use zerocopy::IntoBytes;

use crate::kernel::open_device_file;
use crate::{Layout, readiness};

/// An open `/dev/infiniband/rdma_cm`.
pub struct KernelCm {
    file: File,
    state: Mutex<State>,
}

/// It is held over any command that takes events away, so that fetching one cannot block.
#[derive(Default)]
struct State {
    /// Each identifier's token, and whether it is for datagrams, whose events differ.
    ids: HashMap<Id, (Token, bool)>,
    /// The kernel has no wait that takes nothing, so a waiting thread leaves its event here.
    fetched: VecDeque<abi::Event>,
    /// Each waiting thread has a clone.
    waiters: Arc<()>,
}

thread_local! {
    /// That clone. It lies here so that it goes with a thread that is cancelled as it waits.
    static WAITING: Cell<Option<Arc<()>>> = const { Cell::new(None) };
}

impl KernelCm {
    /// Opens a channel.
    pub fn open() -> Result<Self> {
        Ok(Self { file: open_device_file("rdma_cm")?, state: Mutex::default() })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Carries out the command that `request` makes from the address of its response.
    fn call<C: Layout, R: Layout>(
        &self,
        command: u32,
        request: impl FnOnce(u64) -> C,
    ) -> Result<R> {
        let mut response = R::new_zeroed();
        let request = request((&raw mut response).expose_provenance() as u64);
        let header = Header {
            command,
            request_size: size_of::<C>() as u16,
            response_size: size_of::<R>() as u16,
        };
        match rustix::io::write(&self.file, &[header.as_bytes(), request.as_bytes()].concat()) {
            Ok(_) => Ok(response),
            Err(errno) => Err(Error::system("the kernel's connection manager refused", errno)),
        }
    }

    fn tell(&self, command: u32, request: impl Layout) -> Result<()> {
        self.call(command, |_| request)
    }

    fn ask<R: Layout>(&self, command: u32, id: u32, argument: u32) -> Result<R> {
        self.call(command, |response| Ask { response, id, argument })
    }
}

impl State {
    fn has_waiters(&self) -> bool {
        Arc::strong_count(&self.waiters) > 1
    }

    fn decode(&mut self, record: &abi::Event) -> Option<Event> {
        let (kind, id, token) =
            (EventKind::from_raw(record.kind)?, Id(record.id), Token(record.token));
        let datagram = match kind {
            EventKind::Joined | EventKind::JoinError => true,
            EventKind::Request => self.ids.values().any(|&listener| listener == (token, true)),
            _ => self.ids.get(&id).is_some_and(|known| known.1),
        };
        if kind == EventKind::Request {
            self.ids.insert(id, (token, datagram));
        }
        let event = Event { status: record.status, ..Event::new(kind, id, token) };
        if !datagram {
            return Some(Event { parameters: record.parameters(), ..event });
        }
        let (parameters, destination) = record.service();
        let found = matches!(kind, EventKind::Established | EventKind::Joined);
        Some(Event { parameters, destination: found.then_some(destination), ..event })
    }
}

impl AsFd for KernelCm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl EventSource<Event> for KernelCm {
    fn try_next(&self) -> Result<Option<Event>> {
        let mut state = self.state();
        loop {
            let record = match state.fetched.pop_front() {
                Some(record) => record,
                None if state.has_waiters() || readiness(self.as_fd()).is_empty() => {
                    return Ok(None);
                }
                None => self.call(command::GET_EVENT, |response| response)?,
            };
            if let Some(event) = state.decode(&record) {
                return Ok(Some(event));
            }
        }
    }

    fn wait(&self) -> io::Result<()> {
        unsafe extern "C-unwind" {
            fn write(fd: c_int, buffer: *const c_void, length: usize) -> isize;
        }
        let mut record = abi::Event::default();
        let header = Header {
            command: command::GET_EVENT,
            request_size: 8,
            response_size: size_of_val(&record) as u16,
        };
        let request =
            [u64::from_prefix(header.as_bytes()), (&raw mut record).expose_provenance() as u64];
        WAITING.set(Some(self.state().waiters.clone()));
        // SAFETY: the buffer has that length, and names `record`, which outlives the call.
        let failure = (unsafe {
            write(self.file.as_raw_fd(), request.as_ptr().cast(), size_of_val(&request))
        } < 0)
            .then(io::Error::last_os_error);
        let mut state = self.state();
        WAITING.set(None);
        state.fetched.extend(failure.is_none().then_some(record));
        failure.map_or(Ok(()), Err)
    }
}

impl Channel for KernelCm {
    fn create_id(&self, token: Token, space: PortSpace, kind: QpType) -> Result<Id> {
        let request = |response| abi::CreateId {
            token: token.0,
            response,
            space: space as u16,
            kind: kind as u8,
            reserved: [0; 5],
        };
        let id = Id(self.call(command::CREATE_ID, request)?);
        self.state().ids.insert(id, (token, kind == QpType::Ud));
        Ok(id)
    }

    fn destroy_id(&self, id: Id) -> Result<u32> {
        let mut state = self.state();
        self.ask(command::DESTROY_ID, id.0, 0).inspect(|_| _ = state.ids.remove(&id))
    }

    fn adopt(&self, id: Id, from: &dyn Channel) -> Result<u32> {
        let from: &dyn Any = from;
        let from: &Self = from
            .downcast_ref()
            .ok_or_else(|| Error::invalid("the channels belong to different managers"))?;
        let mut old = from.state();
        let events = self.ask(command::MIGRATE, id.0, from.file.as_raw_fd().cast_unsigned())?;
        let known = old.ids.remove_entry(&id);
        drop(old);
        self.state().ids.extend(known);
        Ok(events)
    }

    fn set(&self, id: Id, setting: Setting) -> Result<()> {
        // The kernel takes a byte or an int, and both start with the low byte.
        let (name, value, size): (_, u32, _) = match setting {
            Setting::TypeOfService(service) => (0, service.into(), 1),
            Setting::ReuseAddress(reuse) => (1, reuse.into(), 4),
            Setting::Ipv6Only(only) => (2, only.into(), 4),
            Setting::AckTimeout(timeout) => (3, timeout.into(), 1),
            Setting::Device(_) => return Ok(()),
        };
        let value = (&raw const value).expose_provenance() as u64;
        self.tell(command::SET_OPTION, abi::SetOption { value, id: id.0, level: 0, name, size })
    }

    fn bind(&self, id: Id, address: Address) -> Result<()> {
        self.tell(command::BIND, abi::Bind { response: 0, address: address.try_into()?, id: id.0 })
    }

    fn listen(&self, id: Id, backlog: u32) -> Result<()> {
        self.tell(command::LISTEN, [id.0, backlog])
    }

    fn resolve_address(
        &self,
        id: Id,
        source: Option<Address>,
        destination: Address,
        timeout: Duration,
    ) -> Result<()> {
        let source = source.map(abi::Socket::try_from).transpose()?.unwrap_or_default();
        let request = abi::Resolve {
            source,
            destination: destination.try_into()?,
            id: id.0,
            timeout_ms: milliseconds(timeout),
        };
        self.tell(command::RESOLVE_ADDRESS, request)
    }

    fn resolve_route(&self, id: Id, timeout: Duration) -> Result<()> {
        self.tell(command::RESOLVE_ROUTE, [id.0, milliseconds(timeout)])
    }

    fn route(&self, id: Id) -> Result<Route> {
        Ok((&self.ask::<abi::Route>(command::QUERY_ROUTE, id.0, 0)?).into())
    }

    fn qp_attributes(&self, id: Id, state: QpState) -> Result<(QpAttributes, QpMask)> {
        Ok((&self.ask::<abi::Modification>(command::QP_ATTRIBUTES, id.0, state as u32)?).into())
    }

    fn connect(&self, id: Id, parameters: &Parameters) -> Result<()> {
        self.tell(command::CONNECT, abi::Connect::new(id, parameters)?)
    }

    fn accept(&self, id: Id, token: Token, parameters: &Parameters) -> Result<()> {
        self.state().ids.entry(id).and_modify(|known| known.0 = token);
        self.tell(
            command::ACCEPT,
            abi::Accept { token: token.0, connect: abi::Connect::new(id, parameters)? },
        )
    }

    fn establish(&self, id: Id) -> Result<()> {
        self.tell(
            command::ACCEPT,
            abi::Accept { token: 0, connect: abi::Connect { id: id.0, ..Default::default() } },
        )
    }

    fn reject(&self, id: Id, reason: RejectReason, private_data: &[u8]) -> Result<()> {
        let (private_data, private_length) = abi::private_data(private_data)?;
        self.tell(
            command::REJECT,
            abi::Reject {
                id: id.0,
                private_length,
                reason: reason.0 as u8,
                reserved: 0,
                private_data,
            },
        )
    }

    fn notify_established(&self, id: Id) -> Result<()> {
        self.tell(command::NOTIFY, [id.0, adverb_verbs::EventKind::Established as u32])
    }

    fn disconnect(&self, id: Id) -> Result<()> {
        self.tell(command::DISCONNECT, id.0)
    }

    fn join(&self, id: Id, token: Token, group: Address, send_only: bool) -> Result<MembershipId> {
        let group = abi::Socket::try_from(group)?;
        let size = if i32::from(group.family) == libc::AF_INET {
            size_of::<libc::sockaddr_in>()
        } else {
            size_of_val(&group)
        };
        let request = abi::Join {
            token: token.0,
            id: id.0,
            size: size as u16,
            send_only: send_only.into(),
            group,
            ..Default::default()
        };
        self.call(command::JOIN, |response| abi::Join { response, ..request }).map(MembershipId)
    }

    fn leave(&self, membership: MembershipId) -> Result<u32> {
        let _state = self.state();
        self.ask(command::LEAVE, membership.0, 0)
    }

    fn post(&self, _: Event) -> Result<()> {
        Err(Error::unsupported("posting a program's own connection events"))
    }
}

fn milliseconds(timeout: Duration) -> u32 {
    timeout.as_millis().min(i32::MAX as u128) as u32
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::fd::OwnedFd;
    use std::os::unix::net::UnixStream;
    use std::{ptr, thread};

    use super::*;

    #[allow(improper_ctypes, reason = "C only passes the channel on")]
    unsafe extern "C" {
        fn pthread_create(
            thread: &mut libc::pthread_t,
            attributes: *const c_void,
            body: extern "C-unwind" fn(&KernelCm) -> usize,
            argument: &KernelCm,
        ) -> c_int;
    }

    /// A full socket stands for the kernel's file, whose `write` blocks until there is an event.
    #[test]
    fn a_cancelled_thread_no_longer_counts_as_waiting() {
        extern "C-unwind" fn wait(channel: &KernelCm) -> usize {
            channel.wait().is_ok().into()
        }
        let (mut full, _peer) = UnixStream::pair().unwrap();
        full.set_nonblocking(true).unwrap();
        while full.write_all(&[0; 4096]).is_ok() {}
        full.set_nonblocking(false).unwrap();
        let channel = KernelCm { file: OwnedFd::from(full).into(), state: Mutex::default() };
        let mut waiter = 0;
        // SAFETY: the thread is joined while the channel lives, and owns nothing as it sleeps.
        unsafe {
            assert_eq!(pthread_create(&mut waiter, ptr::null(), wait, &channel), 0);
            while !channel.state().has_waiters() {
                thread::yield_now();
            }
            assert_eq!(libc::pthread_cancel(waiter), 0);
            assert_eq!(libc::pthread_join(waiter, ptr::null_mut()), 0);
        }
        assert!(!channel.state().has_waiters());
    }
}
