//! What the kernel says of its network interfaces.

use std::ffi::CStr;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::AsRawFd;
use std::{io, mem, ptr};

use rustix::net::{AddressFamily, SocketFlags, SocketType, netdevice, socket_with};

/// Each IP address of this host, after the name of its interface.
pub fn addresses() -> io::Result<Vec<(String, IpAddr)>> {
    let mut list = ptr::null_mut();
    // SAFETY: it stores one pointer.
    if unsafe { libc::getifaddrs(&raw mut list) } != 0 {
        return Err(io::Error::last_os_error());
    }
    let (mut next, mut found) = (list, Vec::new());
    // SAFETY: the list is live until it is freed, and each address is of the family that it states.
    unsafe {
        while let Some(entry) = next.as_ref() {
            let address = match entry.ifa_addr.as_ref().map(|address| address.sa_family.into()) {
                Some(libc::AF_INET) => {
                    let raw = (*entry.ifa_addr.cast::<libc::sockaddr_in>()).sin_addr.s_addr;
                    Some(Ipv4Addr::from(raw.to_ne_bytes()).into())
                }
                Some(libc::AF_INET6) => {
                    Some((*entry.ifa_addr.cast::<libc::sockaddr_in6>()).sin6_addr.s6_addr.into())
                }
                _ => None,
            };
            let name = CStr::from_ptr(entry.ifa_name).to_string_lossy();
            found.extend(address.map(|address| (name.into(), address)));
            next = entry.ifa_next;
        }
        libc::freeifaddrs(list);
    }
    Ok(found)
}

/// The index and the MTU of an interface.
pub fn describe(name: &str) -> io::Result<(u32, usize)> {
    let socket = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    let index = netdevice::name_to_index(&socket, name)?;
    // SAFETY: it is plain data.
    let mut request: libc::ifreq = unsafe { mem::zeroed() };
    // It has an index, so its name leaves room for a zero.
    request.ifr_name.iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte as _);
    // SAFETY: this request takes an `ifreq`, and sets that member of its union.
    unsafe {
        match libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFMTU, &raw mut request) {
            0 => Ok((index, request.ifr_ifru.ifru_mtu as usize)),
            _ => Err(io::Error::last_os_error()),
        }
    }
}
