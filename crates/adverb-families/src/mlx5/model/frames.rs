//! What Linux's driver and the device make of flow rules and RSS.

use adverb_uverbs::{Call, abi as uverbs};
use adverb_verbs::{Error, Filter, FlowRule, HashFields, HashKey, Layer, Result, ensure};

use crate::mlx5::layouts::LOW_24;
use crate::mlx5::{FAMILY, abi};

pub(super) const MAX_TSO: u32 = 256 << 10;
/// The device is not told how long a queue pair's headers may be, so each allows this.
pub(super) const MAX_TSO_HEADER: u16 = 512;
const LAST_PRIORITY: u16 = 7;

/// Adds the limits of TSO and RSS, if the device has them.
pub(super) fn describe(
    device: &uverbs::DeviceEx,
    rest: abi::DeviceDescribed,
) -> abi::DeviceDescribed {
    match device.steering.rss_types {
        0 => rest,
        types => abi::DeviceDescribed {
            tso: [MAX_TSO, types],
            rss: [HashFields::all().bits(), u64::from_le(abi::TOEPLITZ.into())],
            ..rest
        },
    }
}

/// `create_rss_raw_qp_tir`.
pub(super) fn plan_rss(table_size: usize, call: &Call<'_>) -> Result<(HashFields, HashKey)> {
    use HashFields as F;
    let request: abi::CreateRss = call.driver_request()?;
    let is_plain = (request.function, request.comp_mask, request.flags) == (abi::TOEPLITZ, 0, 0);
    let fields = F::from_bits(request.fields).filter(|_| is_plain);
    let fields = fields.ok_or_else(|| Error::unsupported("this hash, or tunnel offloads"))?;
    ensure!(!fields.is_empty() || table_size <= 1, "a QP that hashes nothing needs a table of one");
    let has_both = |a, b| fields.intersects(a) && fields.intersects(b);
    ensure!(
        !has_both(F::SRC_IPV4 | F::DST_IPV4, F::SRC_IPV6 | F::DST_IPV6)
            && !has_both(F::SRC_PORT_TCP | F::DST_PORT_TCP, F::SRC_PORT_UDP | F::DST_PORT_UDP),
        "an mlx5 QP hashes IPv4 or IPv6, and TCP or UDP, but not both"
    );
    let length = request.key_length;
    let key = request.key.get(..length.into()).and_then(|key| key.try_into().ok());
    Ok((fields, key.ok_or_else(|| Error::invalid(format!("rx_hash_key_len is {length}, not 40")))?))
}

/// `mlx5_ib_create_flow` and `parse_flow_attr`.
pub(super) fn check_flow(rule: &FlowRule) -> Result<()> {
    if rule.priority > LAST_PRIORITY {
        let priority = rule.priority;
        return Err(Error::exhausted(format!(
            "priority is {priority}, but mlx5 allows {LAST_PRIORITY}"
        )));
    }
    if rule.filters.iter().any(looks_too_far) {
        return Err(Error::unsupported("matching a TTL, a hop limit or IPv4's flags"));
    }
    FAMILY.at_most("tag_id", rule.tag, LOW_24)
}

/// The device matches no field after the type of service, or the traffic class.
fn looks_too_far(filter: &Filter) -> bool {
    let unmatched = match filter.layer {
        Layer::Ipv4 | Layer::Ipv4Extended => &filter.mask.0[10..],
        Layer::Ipv6 => &filter.mask.0[38..],
        _ => &[],
    };
    unmatched.iter().any(|&bits| bits != 0)
}
