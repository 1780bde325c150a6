//! The options of a socket.

use std::collections::BTreeMap;

use adverb_verbs::{Error, Result, ensure};
use libc::{
    IP_TOS, IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, IPV6_V6ONLY, SO_KEEPALIVE, SO_LINGER,
    SO_OOBINLINE, SO_RCVBUF, SO_REUSEADDR, SO_SNDBUF, SOL_SOCKET, TCP_CONGESTION, TCP_KEEPCNT,
    TCP_KEEPIDLE, TCP_KEEPINTVL, TCP_MAXSEG, TCP_NODELAY,
};

use crate::wire::{decode_count, encode_count};

/// The level and the name of an option.
pub type Name = (i32, i32);

/// The level of the options in `rsocket.h`.
pub const SOL_RDMA: i32 = 0x10000;
pub const SQ_SIZE: Name = (SOL_RDMA, 0);
pub const RQ_SIZE: Name = (SOL_RDMA, 1);
pub const INLINE: Name = (SOL_RDMA, 2);
pub const MAPPINGS: Name = (SOL_RDMA, 3);
pub const SEND_BUFFER: Name = (SOL_SOCKET, SO_SNDBUF);
pub const RECEIVE_BUFFER: Name = (SOL_SOCKET, SO_RCVBUF);
pub const KEEPALIVE: Name = (SOL_SOCKET, SO_KEEPALIVE);
pub const KEEPALIVE_SECONDS: Name = (IPPROTO_TCP, TCP_KEEPIDLE);
pub const REUSE_ADDRESS: Name = (SOL_SOCKET, SO_REUSEADDR);
pub const TYPE_OF_SERVICE: Name = (IPPROTO_IP, IP_TOS);
pub const IPV6_ONLY: Name = (IPPROTO_IPV6, IPV6_V6ONLY);

/// The options that rdma-core's rsockets take, with their defaults. The last few change nothing on a
/// reliable connection, and are only remembered.
const DEFAULTS: [(Name, i32); 18] = [
    (SQ_SIZE, 384),
    (RQ_SIZE, 384),
    (INLINE, 64),
    (MAPPINGS, 0),
    (SEND_BUFFER, 1 << 17),
    (RECEIVE_BUFFER, 1 << 17),
    (KEEPALIVE, 0),
    (KEEPALIVE_SECONDS, 7200),
    (REUSE_ADDRESS, 0),
    (TYPE_OF_SERVICE, 0),
    (IPV6_ONLY, 0),
    ((SOL_SOCKET, SO_LINGER), 1),
    ((SOL_SOCKET, SO_OOBINLINE), 0),
    ((IPPROTO_TCP, TCP_NODELAY), 0),
    ((IPPROTO_TCP, TCP_MAXSEG), 2048),
    ((IPPROTO_TCP, TCP_KEEPCNT), 1),
    ((IPPROTO_TCP, TCP_KEEPINTVL), 1),
    ((IPPROTO_TCP, TCP_CONGESTION), 1),
];

/// The value of an option. Of a `struct linger`, it is the first field.
pub type Value = i32;

/// The values of a socket's options. An accepted socket starts with its listener's.
#[derive(Clone)]
pub struct Options(BTreeMap<Name, Value>);

impl Default for Options {
    fn default() -> Self {
        Self(DEFAULTS.into())
    }
}

impl Options {
    pub(crate) fn get(&self, name: Name) -> Result<Value> {
        let unknown =
            || Error::unsupported(&format!("rsocket option {} of level {}", name.1, name.0));
        self.0.get(&name).copied().ok_or_else(unknown)
    }

    /// One of this module's own options, none of which is negative.
    pub(crate) fn number(&self, name: Name) -> u32 {
        self.0[&name].cast_unsigned()
    }

    /// Stores the nearest value that the option can have.
    pub(crate) fn set(&mut self, name: Name, value: Value) -> Result<()> {
        self.get(name)?;
        ensure!(name != KEEPALIVE_SECONDS || value > 0, "TCP_KEEPIDLE cannot be {value}");
        let size = value.cast_unsigned();
        let value = match name {
            SQ_SIZE | RQ_SIZE => size.clamp(16, 0x7ffe),
            INLINE => size.min(0xfffe),
            MAPPINGS => decode_count(encode_count(size)),
            // Linux doubles these too.
            SEND_BUFFER | RECEIVE_BUFFER => size.clamp(1 << 11, 1 << 28) * 2,
            _ => size,
        };
        self.0.insert(name, value.cast_signed());
        Ok(())
    }
}
