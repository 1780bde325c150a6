//! Creating, connecting, configuring and closing rsockets.

use std::ffi::{c_int, c_void};
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use adverb_rsocket::Socket;
use adverb_verbs::cm::Address;
use adverb_verbs::{Error, ensure};
use libc::{sockaddr, socklen_t};

use super::blocking::{insist, persist, run};
use super::{Descriptor, OPEN, Object, ip, stack, store_address};
use crate::edge::{Argument, Count, MinusOne, array, lock, room};

entry! {
    fn rsocket(domain: c_int, kind: c_int, protocol: c_int) -> Count {
        let flags = kind & (libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK);
        // librspreload offers every socket of a program, and makes a plain one of each that is refused.
        let create = match (domain, kind & !flags, protocol) {
            (libc::AF_INET | libc::AF_INET6, libc::SOCK_STREAM, 0 | libc::IPPROTO_TCP) => Socket::stream,
            (libc::AF_INET | libc::AF_INET6, libc::SOCK_DGRAM, 0 | libc::IPPROTO_UDP) => Socket::datagram,
            _ => return Err(Error::unsupported("rsockets other than TCP and UDP over IP")),
        };
        Descriptor::open(Object::Socket(create(stack()?, domain == libc::AF_INET6)?), flags)
    }

    fn rbind(socket: Arc<Socket>, addr: Address, _addrlen: socklen_t) -> MinusOne {
        socket.bind(ip(addr)?)
    }

    fn rlisten(socket: Arc<Socket>, backlog: c_int) -> MinusOne {
        socket.listen(backlog.try_into().unwrap_or(0))
    }

    fn rshutdown(socket: Arc<Socket>, how: c_int) -> MinusOne {
        ensure!(matches!(how, libc::SHUT_RD | libc::SHUT_WR | libc::SHUT_RDWR), "how cannot be {how}");
        insist(&socket, || socket.shut_down(how != libc::SHUT_WR, how != libc::SHUT_RD))?;
        insist(&socket, || socket.drain())
    }

    fn rclose(fd: c_int) -> MinusOne {
        let descriptor = Descriptor::get(fd)?;
        lock(OPEN.get()).remove(&fd);
        let Object::Socket(socket) = &descriptor.object else { return Ok(()) };
        // Only a connected stream has a peer to tell.
        let _ = socket.shut_down(true, true);
        insist(socket, || socket.drain())
    }

    fn rgetsockname(socket: Arc<Socket>, addr: *mut sockaddr, addrlen: &mut socklen_t) -> MinusOne {
        // SAFETY: the program passes room for that many bytes.
        socket.local_address().map(|address| unsafe { store_address(address, addr, addrlen) })
    }

    fn rgetpeername(socket: Arc<Socket>, addr: *mut sockaddr, addrlen: &mut socklen_t) -> MinusOne {
        // SAFETY: the program passes room for that many bytes.
        socket.peer_address().map(|address| unsafe { store_address(address, addr, addrlen) })
    }

    fn rsetsockopt(
        socket: Arc<Socket>,
        level: c_int,
        optname: c_int,
        optval: *const u8,
        optlen: socklen_t,
    ) -> MinusOne {
        // SAFETY: the program passes that many bytes.
        let bytes = unsafe { array(optval, optlen as usize, "optval") }?;
        ensure!(!bytes.is_empty(), "optlen cannot be 0");
        let value = bytes.first_chunk().map_or(bytes[0].into(), |&int| c_int::from_ne_bytes(int));
        socket.set_option((level, optname), value, |udp| {
            // SAFETY: as above. librspreload stands in for the C library's function.
            let result = unsafe {
                libc::syscall(libc::SYS_setsockopt, udp.as_raw_fd(), level, optname, optval, optlen)
            };
            let refused = || Error::system("setsockopt", io::Error::last_os_error()).routine();
            if result == 0 { Ok(()) } else { Err(refused()) }
        })
    }

    fn rgetsockopt(
        socket: Arc<Socket>,
        level: c_int,
        optname: c_int,
        optval: *mut u8,
        optlen: &mut socklen_t,
    ) -> MinusOne {
        // A `struct linger` has a second field, which is zero.
        let fields = [socket.option((level, optname))?, 0].map(c_int::to_ne_bytes);
        let count = if (level, optname) == (libc::SOL_SOCKET, libc::SO_LINGER) { 2 } else { 1 };
        let bytes = fields[..count].as_flattened();
        *optlen = (*optlen).min(bytes.len() as socklen_t);
        // SAFETY: the program passes room for that many bytes.
        let place = unsafe { room(optval, *optlen as usize, "optval") }?;
        place.write_copy_of_slice(&bytes[..place.len()]);
        Ok(())
    }

    /// It is variadic. On these architectures, an `int` is passed to such a function as to any other.
    fn rfcntl(fd: c_int, cmd: c_int, argument: c_int) -> Count {
        let descriptor = Descriptor::get(fd)?;
        let flags = match cmd {
            libc::F_GETFL | libc::F_SETFL => &descriptor.status_flags,
            libc::F_GETFD | libc::F_SETFD => &descriptor.flags,
            _ => return Err(Error::unsupported(&format!("command {cmd} of rfcntl"))),
        };
        if matches!(cmd, libc::F_GETFL | libc::F_GETFD) {
            return Ok(flags.load(Relaxed));
        }
        flags.store(argument, Relaxed);
        Ok(0)
    }

    fn riomap(
        socket: Arc<Socket>,
        buf: *mut c_void,
        len: usize,
        prot: c_int,
        _flags: c_int,
        offset: i64,
    ) -> isize {
        ensure!(prot & !libc::PROT_WRITE == 0, "prot must be PROT_WRITE or PROT_NONE");
        let address = buf.expose_provenance();
        let offset = if offset == -1 { address as u64 } else { offset.cast_unsigned() };
        // SAFETY: by mapping memory, the program gives it to the device.
        unsafe { socket.map(address, len, (prot != 0).then_some(offset)) }.map(|()| offset as isize)
    }

    fn riounmap(socket: Arc<Socket>, buf: *mut c_void, len: usize) -> MinusOne {
        socket.unmap(buf.addr(), len)
    }
}

#[unsafe(export_name = "adverb_raccept")]
unsafe extern "C-unwind" fn raccept(
    fd: c_int,
    addr: *mut sockaddr,
    addrlen: *mut socklen_t,
) -> c_int {
    run("raccept", || {
        let listener = Descriptor::get(fd)?;
        persist(listener.socket()?, listener.is_blocking(), || {
            let socket = listener.socket()?.accept()?;
            if let Ok(peer) = socket.peer_address() {
                // SAFETY: the program passes room for that many bytes.
                unsafe { store_address(peer, addr, addrlen) };
            }
            // Unlike Linux, rdma-core passes the listener's flags on.
            let flags = if listener.is_blocking() { 0 } else { libc::SOCK_NONBLOCK };
            Ok(Descriptor::open(Object::Socket(socket), flags)? as usize)
        })
    }) as c_int
}

#[unsafe(export_name = "adverb_rconnect")]
unsafe extern "C-unwind" fn rconnect(fd: c_int, addr: *mut sockaddr, _addrlen: socklen_t) -> c_int {
    run("rconnect", || {
        // SAFETY: the program passes an address.
        let (descriptor, peer) =
            (Descriptor::get(fd)?, ip(unsafe { Address::from_c(addr, "addr") }?)?);
        let socket = descriptor.socket()?;
        persist(socket, descriptor.is_blocking(), || socket.connect(peer).map(|()| 0))
            .map_err(in_progress)
    }) as c_int
}

fn in_progress(error: Error) -> Error {
    match error.errno() {
        libc::EAGAIN => Error::new(libc::EINPROGRESS, "it is connecting").routine(),
        _ => error,
    }
}
