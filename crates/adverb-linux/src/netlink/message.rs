//! Netlink's messages and attributes, with the numbers of `rdma_netlink.h`.

use std::iter;

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// `struct nlmsghdr`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    pub length: u32,
    pub kind: u16,
    pub flags: u16,
    pub sequence: u32,
    pub port: u32,
}

/// `enum rdma_nldev_attr`.
#[derive(Clone, Copy)]
#[repr(u16)]
pub enum Key {
    DevIndex = 1,
    DevName = 2,
    PortIndex = 3,
    CapFlags = 4,
    FwVersion = 5,
    NodeGuid = 6,
    SysImageGuid = 7,
    SubnetPrefix = 8,
    Lid = 9,
    SmLid = 10,
    Lmc = 11,
    PortState = 12,
    PortPhysState = 13,
    DevNodeType = 14,
    ResSummary = 15,
    ResSummaryEntry = 16,
    ResSummaryEntryName = 17,
    ResSummaryEntryCurr = 18,
    ResQp = 19,
    ResQpEntry = 20,
    ResLqpn = 21,
    ResRqpn = 22,
    ResRqPsn = 23,
    ResSqPsn = 24,
    ResType = 26,
    ResState = 27,
    ResPid = 28,
    ResCq = 35,
    ResCqEntry = 36,
    ResCqe = 37,
    ResUsecnt = 38,
    ResMr = 40,
    ResMrEntry = 41,
    ResMrlen = 45,
    ResPd = 46,
    ResPdEntry = 47,
    NdevIndex = 50,
    NdevName = 51,
    ResPdn = 60,
    ResCqn = 61,
    ResMrn = 62,
    ResCtxn = 64,
    SysNetnsMode = 66,
    DevProtocol = 67,
    ChardevType = 69,
    ChardevName = 70,
    ChardevAbi = 71,
    Chardev = 72,
    UverbsDriverId = 73,
    StatMode = 74,
    StatRes = 75,
    StatHwcounters = 80,
    StatHwcounterEntry = 81,
    StatHwcounterEntryName = 82,
    StatHwcounterEntryValue = 83,
    DevDim = 84,
    ResCtx = 86,
    ResCtxEntry = 87,
    ResSrq = 88,
    ResSrqEntry = 89,
    ResSrqn = 90,
    SysCopyOnFork = 93,
    StatHwcounterIndex = 94,
}

/// A list of attributes, as it is on the wire.
#[derive(Clone, Default)]
pub struct Attributes(pub Vec<u8>);

impl Attributes {
    /// Adds a number, in the host's byte order.
    pub fn with(mut self, key: Key, value: impl IntoBytes + Immutable) -> Self {
        self.push(key, value.as_bytes());
        self
    }

    pub fn with_text(mut self, key: Key, text: &str) -> Self {
        self.push(key, &[text.as_bytes(), &[0]].concat());
        self
    }

    /// Adds a table, whose entries each have the key `entry`.
    pub fn with_table(
        mut self,
        [table, entry]: [Key; 2],
        entries: impl IntoIterator<Item = Self>,
    ) -> Self {
        let mut inner = Self::default();
        entries.into_iter().for_each(|attributes| inner.push(entry, &attributes.0));
        self.push(table, &inner.0);
        self
    }

    /// The value of an attribute. The search ends at one that is malformed.
    pub fn get(&self, key: Key) -> Option<&[u8]> {
        const FLAGS: u16 = 0xc000;
        let mut rest = &self.0[..];
        loop {
            let ([length, kind], _) = <[u16; 2]>::read_from_prefix(rest).ok()?;
            let value = rest.get(4..length.into())?;
            if kind & !FLAGS == key as u16 {
                return Some(value);
            }
            rest = rest.get(usize::from(length).next_multiple_of(4)..)?;
        }
    }

    pub fn number(&self, key: Key) -> Option<u32> {
        u32::read_from_bytes(self.get(key)?).ok()
    }

    fn push(&mut self, key: Key, value: &[u8]) {
        self.0.extend([4 + value.len() as u16, key as u16].as_bytes());
        self.0.extend(value);
        self.0.resize(self.0.len().next_multiple_of(4), 0);
    }
}

/// The messages in a datagram, up to the first that is malformed.
pub fn split(mut datagram: &[u8]) -> impl Iterator<Item = (Header, &[u8])> {
    iter::from_fn(move || {
        let (header, _) = Header::read_from_prefix(datagram).ok()?;
        let body = datagram.get(size_of::<Header>()..header.length as usize)?;
        datagram = datagram.get((header.length as usize).next_multiple_of(4)..).unwrap_or(&[]);
        Some((header, body))
    })
}

/// A message with this header, whose length is filled in.
pub fn join(header: Header, body: &[u8]) -> Vec<u8> {
    let length = (size_of::<Header>() + body.len()) as u32;
    [Header { length, ..header }.as_bytes(), body].concat()
}
