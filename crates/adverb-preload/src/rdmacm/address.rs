//! Socket addresses, between C and Rust.

use std::ffi::c_int;
use std::mem;
use std::net::{SocketAddr, SocketAddrV6};

use adverb_abi::rdmacm::{AF_IB, sockaddr_ib};
use adverb_abi::verbs::ibv_gid;
use adverb_verbs::cm::Address;
use adverb_verbs::{Error, Gid, Result};
use libc::{
    AF_INET, AF_INET6, in_addr, in6_addr, sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage,
};

use crate::edge::{Argument, null};

impl Argument for Option<Address> {
    type C = *mut sockaddr;

    unsafe fn from_c(address: Self::C, name: &'static str) -> Result<Self> {
        if address.is_null() {
            return Ok(None);
        }
        // SAFETY: the caller's promise covers as many bytes as the address's family has.
        let address = unsafe {
            match address.cast::<u16>().read_unaligned().into() {
                AF_INET => from_ipv4(address.cast::<sockaddr_in>().read_unaligned()),
                AF_INET6 => from_ipv6(address.cast::<sockaddr_in6>().read_unaligned()),
                AF_IB => from_ib(address.cast::<sockaddr_ib>().read_unaligned()),
                family => return Err(unknown_family(name, family)),
            }
        };
        Ok(Some(address))
    }
}

impl Argument for Address {
    type C = *mut sockaddr;

    unsafe fn from_c(address: Self::C, name: &'static str) -> Result<Self> {
        // SAFETY: the caller's promise.
        let address = unsafe { Option::from_c(address, name) }?;
        address.ok_or_else(|| null(name))
    }
}

/// An address and its length. A GID's service ID also names the port `space`.
pub fn to_c(address: Address, space: u32) -> (sockaddr_storage, usize) {
    match address {
        Address::Ip(SocketAddr::V4(address)) => stored(sockaddr_in {
            sin_family: AF_INET as u16,
            sin_port: address.port().to_be(),
            sin_addr: in_addr { s_addr: address.ip().to_bits().to_be() },
            sin_zero: [0; 8],
        }),
        Address::Ip(SocketAddr::V6(address)) => stored(sockaddr_in6 {
            sin6_family: AF_INET6 as u16,
            sin6_port: address.port().to_be(),
            sin6_flowinfo: address.flowinfo(),
            sin6_addr: in6_addr { s6_addr: address.ip().octets() },
            sin6_scope_id: address.scope_id(),
        }),
        Address::Ib { gid, port } => stored(sockaddr_ib {
            sib_family: AF_IB as u16,
            sib_pkey: u16::MAX,
            sib_addr: ibv_gid { raw: gid.0 },
            sib_sid: (u64::from(space) << 16 | u64::from(port)).to_be(),
            sib_sid_mask: u64::MAX,
            ..Default::default()
        }),
    }
}

/// The port in network byte order, or zero if there is no address.
pub fn port_of(mut address: sockaddr_storage) -> u16 {
    // SAFETY: the storage has room for any family.
    let address = unsafe { Address::from_c((&raw mut address).cast(), "") };
    address.map_or(0, |address| address.port().to_be())
}

fn stored<T>(address: T) -> (sockaddr_storage, usize) {
    const { assert!(size_of::<T>() <= size_of::<sockaddr_storage>()) };
    // SAFETY: the storage is plain bytes, with room and alignment for any address.
    unsafe {
        let mut storage: sockaddr_storage = mem::zeroed();
        (&raw mut storage).cast::<T>().write(address);
        (storage, size_of::<T>())
    }
}

fn from_ipv4(address: sockaddr_in) -> Address {
    Address::Ip((address.sin_addr.s_addr.to_ne_bytes(), u16::from_be(address.sin_port)).into())
}

fn from_ipv6(address: sockaddr_in6) -> Address {
    let (ip, port) = (address.sin6_addr.s6_addr.into(), u16::from_be(address.sin6_port));
    Address::Ip(SocketAddrV6::new(ip, port, address.sin6_flowinfo, address.sin6_scope_id).into())
}

fn from_ib(address: sockaddr_ib) -> Address {
    Address::Ib { gid: Gid(address.sib_addr.raw), port: u64::from_be(address.sib_sid) as u16 }
}

fn unknown_family(name: &str, family: c_int) -> Error {
    Error::invalid(format!("{name} has family {family}, not AF_INET, AF_INET6 or AF_IB"))
}
