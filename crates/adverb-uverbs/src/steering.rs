//! The commands for flow rules, work queues and indirection tables.

use adverb_verbs::{
    Error, Filter, FlowKind, FlowRule, Layer, QpAttributes, QpMask, QpState, QpType, RawPackets,
    Result,
};
use zerocopy::{FromBytes, IntoBytes};

use crate::Layout;

/// In the mask of an extended request for a queue pair: it is for RSS, and names a table.
pub const QP_HAS_TABLE: u32 = 1 << 0;
const DONT_TRAP: u32 = 1 << 1;
/// Among the flags of a work queue: frames lose their VLAN tags.
pub const WQ_STRIPS_VLAN: u32 = 1 << 0;
/// A device strips VLAN tags, and fills in and checks checksums.
const OFFLOADS: u32 = 1 << 0 | 1 << 2;

layouts! {
    /// A device's limits. `rss_types` has a bit for each type of queue pair.
    Steering[24] {
        rss_types: u32, max_tables: u32, max_table_size: u32, reserved: u32, max_wq: u32,
        offloads: u32,
    }

    /// Creates a flow rule. Its specifications follow, in `size` bytes.
    CreateFlow[24] {
        comp_mask: u32, qp: u32, kind: u32, size: u16, priority: u16, specifications: u8,
        reserved: [u8; 2], port: u8, flags: u32,
    }
    /// The start of a specification, which `size` counts too.
    Specification[8] { kind: u32, size: u16, reserved: u16 }
    /// The answer to [`CreateFlow`].
    FlowCreated[8] { comp_mask: u32, handle: u32 }
    /// Destroys a flow rule.
    DestroyFlow[8] { comp_mask: u32, handle: u32 }

    /// Creates a work queue.
    CreateWq[40] {
        comp_mask: u32, kind: u32, token: u64, pd: u32, cq: u32, max_wr: u32, max_sge: u32,
        flags: u32, reserved: u32,
    }
    /// The answer to [`CreateWq`].
    WqCreated[24] { comp_mask: u32, length: u32, handle: u32, max_wr: u32, max_sge: u32, number: u32 }
    /// Sets a work queue's state. The first two bits of `mask` are those of a queue pair's.
    ModifyWq[24] { mask: u32, handle: u32, state: u32, current_state: u32, flags: [u32; 2] }
    /// Destroys a work queue.
    DestroyWq[8] { comp_mask: u32, handle: u32 }
    /// The answer to [`DestroyWq`]: how many of its events were read.
    WqDestroyed[16] { comp_mask: u32, length: u32, events: u32, reserved: u32 }

    /// Creates an indirection table. The handles of its `1 << log_size` work queues follow.
    CreateTable[8] { comp_mask: u32, log_size: u32 }
    /// The answer to [`CreateTable`].
    TableCreated[16] { comp_mask: u32, length: u32, handle: u32, number: u32 }
    /// Destroys an indirection table.
    DestroyTable[8] { comp_mask: u32, handle: u32 }
}

impl Steering {
    /// The limits, but for that of TSO, which is the driver's to tell.
    pub fn decode(&self) -> Option<RawPackets> {
        let Self { max_wq, max_tables, max_table_size, .. } = *self;
        (max_wq != 0).then_some(RawPackets { max_tso: 0, max_wq, max_tables, max_table_size })
    }
}

impl From<RawPackets> for Steering {
    fn from(limits: RawPackets) -> Self {
        alike!(Self, limits, [max_tables max_table_size max_wq]
            rss_types: 1 << QpType::Raw as u32,
            offloads: OFFLOADS,
            reserved: 0,
        )
    }
}

impl CreateFlow {
    /// The request that gives `rule` to the queue pair with this handle, and what follows it.
    pub fn encode(qp: u32, rule: &FlowRule) -> Result<(Self, Vec<u8>)> {
        let mut all = Vec::from_iter(rule.filters.iter().map(encode_filter));
        all.extend((rule.tag != 0).then(|| specification(FlowRule::TAG, [rule.tag, 0].as_bytes())));
        all.extend(rule.drops.then(|| specification(FlowRule::DROP, &[])));
        let too_many = |_| Error::invalid("a flow rule may have 255 specifications");
        let (specifications, bytes) = (all.len().try_into().map_err(too_many)?, all.concat());
        let request = alike!(Self, rule, [priority port]
            qp,
            specifications,
            kind: rule.kind as u32,
            size: bytes.len() as u16,
            flags: DONT_TRAP * u32::from(rule.dont_trap),
            ..Self::default()
        );
        Ok((request, bytes))
    }

    /// The rule that it asks for, given what follows it.
    pub fn decode(&self, mut rest: &[u8]) -> Result<FlowRule> {
        let kind = FlowKind::from_raw(self.kind).filter(|_| self.flags & !DONT_TRAP == 0);
        let kind =
            kind.ok_or_else(|| Error::unsupported("this type of flow rule, or its flags"))?;
        let (port, priority, dont_trap) = (self.port, self.priority, self.flags != 0);
        let mut rule = FlowRule { kind, port, priority, dont_trap, ..FlowRule::default() };
        for _ in 0..self.specifications {
            let Specification { kind, size, .. } = Layout::from_prefix(rest);
            let body =
                rest.split_off(..size.into()).and_then(|all| all.get(size_of::<Specification>()..));
            rule.specify(
                kind,
                body.ok_or_else(|| Error::invalid("a specification is cut short"))?,
            )?;
        }
        Ok(rule)
    }
}

/// The kernel tells the two filters of IPv4 apart by their sizes.
fn encode_filter(Filter { layer, value, mask }: &Filter) -> Vec<u8> {
    let kind = if *layer == Layer::Ipv4Extended { Layer::Ipv4 } else { *layer };
    specification(kind as u32, &[&value.0[..layer.size()], &mask.0[..layer.size()]].concat())
}

fn specification(kind: u32, body: &[u8]) -> Vec<u8> {
    let size = (size_of::<Specification>() + body.len()) as u16;
    [Specification { kind, size, reserved: 0 }.as_bytes(), body].concat()
}

impl ModifyWq {
    /// The request that sets the attributes in `mask`.
    pub fn encode(handle: u32, attributes: &QpAttributes, mask: QpMask) -> Result<Self> {
        let number = |state| {
            let place = QpState::OF_WQ.iter().position(|&known| known == state);
            place.ok_or_else(|| Error::invalid(format!("a work queue cannot be in {state}")))
        };
        let (state, current_state) =
            (number(attributes.state)? as u32, number(attributes.current_state)? as u32);
        Ok(Self { mask: mask.bits(), handle, state, current_state, flags: [0; 2] })
    }

    /// The attributes that it sets.
    pub fn decode(&self) -> Result<(QpAttributes, QpMask)> {
        let mask = QpMask::from_bits_retain(self.mask);
        if !(QpMask::STATE | QpMask::CUR_STATE).contains(mask) {
            return Err(Error::unsupported("the flags of a work queue"));
        }
        let given = |bit, raw| QpState::of_wq(if mask.contains(bit) { raw } else { 0 });
        let (state, current_state) =
            (given(QpMask::STATE, self.state)?, given(QpMask::CUR_STATE, self.current_state)?);
        Ok((QpAttributes { state, current_state, ..QpAttributes::default() }, mask))
    }
}

impl CreateTable {
    /// The handles of its work queues, given what follows it.
    pub fn queues(&self, rest: &[u8]) -> Result<Vec<u32>> {
        let handles = 4usize.checked_shl(self.log_size).and_then(|size| rest.get(..size));
        let handles = handles.ok_or_else(|| Error::invalid("an indirection table is cut short"))?;
        Ok(handles.chunks(4).flat_map(u32::read_from_bytes).collect())
    }
}
