//! The formats that rsockets exchange.

use std::net::{IpAddr, SocketAddr};

use adverb_verbs::{Key, QpNumber, RemoteAddress};
use zerocopy::byteorder::{BE, ByteOrder, LE, U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The private data of a connection request or response.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Hello {
    pub version: u8,
    pub flags: u8,
    /// How many messages the peer may send before it gets more credits.
    pub credits: U16<BE>,
    pub reserved: [u8; 3],
    /// The entries in the sender's table of mappings, as [`encode_count`] gives them.
    pub mappings: u8,
    /// Where the peer announces its receive buffers. The length counts entries.
    pub table: Entry<BE>,
    /// The sender's first receive buffer.
    pub buffer: Entry<BE>,
}

impl Hello {
    pub const VERSION: u8 = 1;
    /// The sender is big-endian, and wants the entries of its tables so.
    pub const BIG_ENDIAN: u8 = 1 << 0;
    pub const HAS_MAPPINGS: u8 = 1 << 1;
}

/// A [`Buffer`] on the wire.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Entry<O: ByteOrder> {
    address: U64<O>,
    key: U32<O>,
    length: U32<O>,
}

/// Memory that one end lets the other write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Buffer {
    pub address: u64,
    pub key: Key,
    pub length: u32,
}

impl Buffer {
    pub const LEN: usize = size_of::<Entry<LE>>();

    /// The place `offset` bytes into it.
    pub fn at(self, offset: u64) -> RemoteAddress {
        RemoteAddress { address: self.address.wrapping_add(offset), key: self.key }
    }

    /// Its entry in the table of a peer.
    pub fn to_bytes(self, big_endian: bool) -> [u8; Self::LEN] {
        match big_endian {
            true => zerocopy::transmute!(Entry::<BE>::from(self)),
            false => zerocopy::transmute!(Entry::<LE>::from(self)),
        }
    }

    /// Reads an entry of this end's own table.
    pub fn from_bytes(bytes: [u8; Self::LEN]) -> Self {
        let entry: Entry<LE> = zerocopy::transmute!(bytes);
        entry.into()
    }
}

impl<O: ByteOrder> From<Buffer> for Entry<O> {
    fn from(Buffer { address, key, length }: Buffer) -> Self {
        Self { address: address.into(), key: key.0.into(), length: length.into() }
    }
}

impl<O: ByteOrder> From<Entry<O>> for Buffer {
    fn from(Entry { address, key, length }: Entry<O>) -> Self {
        Self { address: address.get(), key: Key(key.get()), length: length.get() }
    }
}

/// A buffer of `riomap`, and the offset by which `riowrite` names its start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mapping {
    pub offset: u64,
    pub buffer: Buffer,
}

impl Mapping {
    pub const LEN: usize = 8 + Buffer::LEN;

    pub fn to_bytes(self, big_endian: bool) -> Vec<u8> {
        let offset = if big_endian { self.offset.to_be_bytes() } else { self.offset.to_le_bytes() };
        [&offset[..], &self.buffer.to_bytes(big_endian)].concat()
    }

    pub fn from_bytes(bytes: [u8; Self::LEN]) -> Self {
        #[derive(FromBytes)]
        #[repr(C)]
        struct Layout(U64<LE>, Entry<LE>);
        let Layout(offset, entry) = zerocopy::transmute!(bytes);
        Self { offset: offset.get(), buffer: entry.into() }
    }
}

/// A count in one byte: exact up to 128, and beyond that in units of 256.
pub fn encode_count(count: u32) -> u8 {
    if count <= 128 { count as u8 } else { 0x80 | count.div_ceil(256).min(0x7f) as u8 }
}

pub fn decode_count(code: u8) -> u32 {
    if code <= 128 { code.into() } else { u32::from(code & 0x7f) << 8 }
}

/// What a stream tells its peer: in a write's immediate data, or on iWARP in a send behind the write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    /// This many bytes have been written to the receive buffer.
    Data(u32),
    /// The peer may send messages up to this sequence number. A new receive buffer may come with it.
    Credits(u16),
    /// This entry of the table of mappings has been written.
    Mapped(u16),
    /// The sender will neither send nor receive any more.
    Disconnect,
    /// The sender will send no more.
    Shutdown,
}

impl Message {
    const VALUE_BITS: u32 = 29;

    pub fn encode(self) -> u32 {
        let (opcode, value) = match self {
            Self::Data(length) => (0, length),
            Self::Credits(limit) => (4, limit.into()),
            Self::Mapped(index) => (6, index.into()),
            Self::Disconnect => (7, 0),
            Self::Shutdown => (7, 2),
        };
        opcode << Self::VALUE_BITS | value
    }

    /// There is none for a reserved value.
    pub fn decode(word: u32) -> Option<Self> {
        match (word >> Self::VALUE_BITS, word & ((1 << Self::VALUE_BITS) - 1)) {
            (0, length) => Some(Self::Data(length)),
            (4, limit) => Some(Self::Credits(limit as u16)),
            (6, index) => Some(Self::Mapped(index as u16)),
            (7, 0) => Some(Self::Disconnect),
            (7, 2) => Some(Self::Shutdown),
            _ => None,
        }
    }
}

/// What precedes a datagram's payload on a UD QP: its source, as a socket address.
pub fn ud_header(source: SocketAddr) -> Vec<u8> {
    let port = source.port().to_be_bytes();
    match source.ip() {
        IpAddr::V4(ip) => [&[4, 8][..], &port, &ip.octets()].concat(),
        // The zeros are the flow label.
        IpAddr::V6(ip) => [&[6, 24][..], &port, &[0; 4], &ip.octets()].concat(),
    }
}

/// The source and the payload of a datagram from a UD QP.
pub fn parse_ud(bytes: &[u8]) -> Option<(SocketAddr, &[u8])> {
    let (&[version, length, high, low], rest) = bytes.split_first_chunk()?;
    let (ip, payload) = match (version, length) {
        (4, 8) => rest.split_first_chunk::<4>().map(|(&ip, rest)| (IpAddr::from(ip), rest))?,
        (6, 24) => rest.get(4..)?.split_first_chunk::<16>().map(|(&ip, rest)| (ip.into(), rest))?,
        _ => return None,
    };
    Some(((ip, u16::from_be_bytes([high, low])).into(), payload))
}

/// A UDP packet by which a socket tells its QP number to a peer whose own it does not know yet.
#[derive(Debug, PartialEq, Eq)]
pub struct Introduction<'a> {
    pub qp: QpNumber,
    /// The datagram that it carries. An answer has none.
    pub payload: Option<&'a [u8]>,
}

impl<'a> Introduction<'a> {
    const TAG: [u8; 4] = [0x55; 4];
    const DATA: u8 = 0;
    const ANSWER: u8 = 7;

    pub fn to_bytes(&self, source: IpAddr) -> Vec<u8> {
        let (version, address) = match source {
            IpAddr::V4(ip) => (4, ip.octets().to_vec()),
            IpAddr::V6(ip) => (6, ip.octets().to_vec()),
        };
        let opcode = if self.payload.is_some() { Self::DATA } else { Self::ANSWER };
        let fields = [version, opcode, 12 + address.len() as u8, 0];
        let payload = self.payload.unwrap_or_default();
        [&Self::TAG[..], &fields, &self.qp.0.to_be_bytes(), &address, payload].concat()
    }

    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (&[version, opcode, length, _], rest) =
            bytes.strip_prefix(&Self::TAG)?.split_first_chunk()?;
        matches!((version, length), (4, 16) | (6, 28)).then_some(())?;
        let qp = QpNumber(u32::from_be_bytes(*rest.first_chunk()?) & 0xff_ffff);
        let payload = bytes.get(length.into()..)?;
        Some(Self { qp, payload: (opcode == Self::DATA).then_some(payload) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_have_their_published_values() {
        for (message, word) in [
            (Message::Data(5), 5),
            (Message::Credits(384), 0x8000_0180),
            (Message::Mapped(3), 0xc000_0003),
            (Message::Disconnect, 0xe000_0000),
            (Message::Shutdown, 0xe000_0002),
        ] {
            assert_eq!((message.encode(), Message::decode(word)), (word, Some(message)));
        }
        assert_eq!(size_of::<Hello>(), 40);
    }

    #[test]
    fn a_table_is_never_smaller_than_was_asked_for() {
        for count in 0..=0x7f00 {
            assert!(decode_count(encode_count(count)) >= count);
        }
    }

    #[test]
    fn headers_survive_and_short_ones_are_refused() {
        for source in ["10.0.0.1:7174", "[fe80::1]:9"].map(|it| it.parse::<SocketAddr>().unwrap()) {
            let header = ud_header(source);
            assert_eq!(parse_ud(&[&header[..], b"x"].concat()), Some((source, &b"x"[..])));
            assert_eq!(parse_ud(&header[..header.len() - 1]), None);

            let answer = Introduction { qp: QpNumber(0x12_3456), payload: None };
            let bytes = answer.to_bytes(source.ip());
            assert_eq!(Introduction::parse(&bytes), Some(answer));
            assert_eq!(Introduction::parse(&bytes[..bytes.len() - 1]), None);
        }
    }
}
