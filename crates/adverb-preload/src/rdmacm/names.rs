//! Looking up hosts and services by name.

use std::ffi::{c_char, c_int};
use std::{mem, ptr};

use adverb_abi::rdmacm::*;
use adverb_verbs::cm::{Address, Event, EventKind, PortSpace};
use adverb_verbs::{Error, QpType, Result, ensure};
use libc::{addrinfo, sockaddr, socklen_t};

use super::address::to_c;
use super::id::Id;
use crate::edge::{Argument, Count, Handle, MinusOne, Out, allocated, array, lock};

/// A list of `rdma_addrinfo`, which it frees unless it is handed to the program.
pub struct Names(*mut rdma_addrinfo);

/// The code with which `getaddrinfo` failed.
type Failure = c_int;

entry! {
    /// A failure to resolve is returned as `getaddrinfo` gave it.
    fn rdma_getaddrinfo(
        node: *const c_char,
        service: *const c_char,
        hints: Option<&rdma_addrinfo>,
        res: Out<*mut rdma_addrinfo>,
    ) -> Count {
        // SAFETY: the program passes strings, and hints with valid addresses.
        let names = unsafe { Names::look_up(node, service, hints) }?;
        Ok(names.map(|names| res.write(names.into_raw())).err().unwrap_or(0))
    }

    fn rdma_freeaddrinfo(res: *mut rdma_addrinfo) {
        drop(Names(res));
        Ok(())
    }

    fn rdma_resolve_addrinfo(
        id: Handle<Id>,
        node: *const c_char,
        service: *const c_char,
        hints: Option<&rdma_addrinfo>,
    ) -> MinusOne {
        if lock(&id.names).is_some() {
            return Err(Error::busy("the last result has not been taken with rdma_query_addrinfo"));
        }
        // SAFETY: the program passes strings, and hints with valid addresses.
        let names = unsafe { Names::look_up(node, service, hints) }?;
        let unknown = |_| Error::new(libc::ENOENT, "the host or the service is unknown").routine();
        *lock(&id.names) = Some(names.map_err(unknown)?);
        let event = Event::new(EventKind::NameResolved, id.handle, id.token);
        Id::start(id, |channel, _| channel.post(event))
    }

    fn rdma_query_addrinfo(id: Handle<Id>, info: Out<*mut rdma_addrinfo>) -> MinusOne {
        let none = Error::new(libc::ENOENT, "rdma_resolve_addrinfo has left no result");
        info.write(lock(&id.names).take().ok_or(none)?.into_raw());
        Ok(())
    }
}

impl Names {
    /// # Safety
    ///
    /// The strings, and the addresses that the hints give a length for, must be null or valid.
    unsafe fn look_up(
        node: *const c_char,
        service: *const c_char,
        hints: Option<&rdma_addrinfo>,
    ) -> Result<Result<Self, Failure>> {
        let has_name = !node.is_null() || !service.is_null();
        ensure!(has_name || hints.is_some(), "node, service and hints are all NULL");
        let hints = hints.copied().unwrap_or_default();
        if hints.ai_flags & RAI_SA != 0 {
            return Err(Error::unsupported("the subnet administrator's service records"));
        }
        let rdma_addrinfo { ai_flags, ai_family, ai_qp_type, ai_port_space, .. } = hints;
        let blank =
            rdma_addrinfo { ai_flags, ai_family, ai_qp_type, ai_port_space, ..Default::default() };
        let names = Self(allocated(&[blank])?);
        // SAFETY: the entry is new, and the rest is the caller's promise.
        unsafe {
            let info = &mut *names.0;
            if !has_name {
                (info.ai_dst_addr, info.ai_dst_len) = copy(hints.ai_dst_addr, hints.ai_dst_len)?;
            } else if let Err(failure) = resolve(node, service, info)? {
                return Ok(Err(failure));
            }
            if info.ai_src_len == 0 {
                (info.ai_src_addr, info.ai_src_len) = copy(hints.ai_src_addr, hints.ai_src_len)?;
            }
        }
        Ok(Ok(names))
    }

    fn into_raw(mut self) -> *mut rdma_addrinfo {
        mem::take(&mut self.0)
    }
}

impl Drop for Names {
    fn drop(&mut self) {
        // SAFETY: each entry, and all that it points to, is null or came from `malloc`.
        unsafe {
            while let Some(&info) = self.0.as_ref() {
                let addresses = [info.ai_src_addr.cast(), info.ai_dst_addr.cast()];
                let names = [info.ai_src_canonname.cast(), info.ai_dst_canonname.cast()];
                let rest = [info.ai_route, info.ai_connect, self.0.cast()];
                addresses.into_iter().chain(names).chain(rest).for_each(|part| libc::free(part));
                self.0 = info.ai_next;
            }
        }
    }
}

/// Replaces the hints in `info` with the first answer of the system's resolver.
///
/// # Safety
///
/// The strings must be null or valid.
unsafe fn resolve(
    node: *const c_char,
    service: *const c_char,
    info: &mut rdma_addrinfo,
) -> Result<Result<(), Failure>> {
    let (hints, mut list) = (socket_hints(info), ptr::null_mut());
    // SAFETY: the caller's promise, and the list is freed after its last use.
    let (address, is_datagram) = unsafe {
        let failure = libc::getaddrinfo(node, service, &raw const hints, &raw mut list);
        if failure != 0 {
            return Ok(Err(failure));
        }
        let first = (
            Address::from_c((*list).ai_addr, "the result"),
            (*list).ai_socktype == libc::SOCK_DGRAM,
        );
        libc::freeaddrinfo(list);
        first
    };
    describe(address?, is_datagram, info).map(Ok)
}

fn socket_hints(info: &rdma_addrinfo) -> addrinfo {
    let flag = |ours, theirs| if info.ai_flags & ours != 0 { theirs } else { 0 };
    let space = PortSpace::from_raw(info.ai_port_space.cast_unsigned());
    let kind =
        QpType::from_abi(info.ai_qp_type.cast_unsigned()).or(space.map(PortSpace::usual_qp_type));
    addrinfo {
        ai_flags: flag(RAI_PASSIVE, libc::AI_PASSIVE) | flag(RAI_NUMERICHOST, libc::AI_NUMERICHOST),
        ai_family: if info.ai_family == AF_IB { libc::AF_UNSPEC } else { info.ai_family },
        ai_socktype: if kind == Some(QpType::Ud) { libc::SOCK_DGRAM } else { libc::SOCK_STREAM },
        // SAFETY: zero is a value of every integer and pointer.
        ..unsafe { mem::zeroed() }
    }
}

fn describe(mut address: Address, is_datagram: bool, info: &mut rdma_addrinfo) -> Result<()> {
    let usual = if is_datagram { PortSpace::Udp } else { PortSpace::Tcp };
    if info.ai_port_space == 0 {
        info.ai_port_space = usual as c_int;
    }
    if info.ai_qp_type == 0 {
        info.ai_qp_type = usual.usual_qp_type() as c_int;
    }
    let literal = RAI_FAMILY | RAI_NUMERICHOST;
    if info.ai_family == AF_IB && info.ai_flags & literal == literal {
        let gid = if address.is_wildcard() { Default::default() } else { address.host() };
        address = Address::Ib { gid, port: address.port() };
    }
    let (mut storage, length) = to_c(address, info.ai_port_space.cast_unsigned());
    // SAFETY: the storage has that many bytes.
    let found = unsafe { copy((&raw mut storage).cast(), length as socklen_t) }?;
    (info.ai_family, info.ai_flags) = (storage.ss_family.into(), info.ai_flags & RAI_PASSIVE);
    match info.ai_flags {
        RAI_PASSIVE => (info.ai_src_addr, info.ai_src_len) = found,
        _ => (info.ai_dst_addr, info.ai_dst_len) = found,
    }
    Ok(())
}

/// # Safety
///
/// Unless it is null, `address` must point to `length` bytes.
unsafe fn copy(address: *mut sockaddr, length: socklen_t) -> Result<(*mut sockaddr, socklen_t)> {
    // SAFETY: the caller's promise.
    match unsafe { array(address.cast::<u8>(), length as usize, "an address of the hints") }? {
        [] => Ok((ptr::null_mut(), 0)),
        bytes => Ok((allocated(bytes)?.cast(), length)),
    }
}
