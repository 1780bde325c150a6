//! A device's features, limits and clock.

use adverb_abi::verbs::*;
use adverb_verbs::{DeviceAttributes, HashFields, OnDemandPaging, QpType, RawPackets, ensure};

use super::{saturated, text};
use crate::edge::{Errno, Handle, Out, write_sized};
use crate::verbs::{Context, only};

entry! {
    fn ibv_query_device(context: Handle<Context>, device_attr: Out<ibv_device_attr>) -> Errno {
        device_attr.write(classic(&context.device.attributes()?));
        Ok(())
    }

    fn ibv_query_device_ex(
        context: Handle<Context>,
        input: Option<&ibv_query_device_ex_input>,
        attr: *mut ibv_device_attr_ex,
        size: usize,
    ) -> Errno {
        ensure!(input.is_none_or(|input| input.comp_mask == 0), "input.comp_mask must be 0");
        // SAFETY: the header passes the size of the program's struct.
        unsafe { write_sized(attr, size, &extended(&context.device.attributes()?)) }
    }

    guarded fn ibv_query_rt_values_ex(context: Handle<Context>, values: &mut ibv_values_ex) -> Errno {
        only(IBV_VALUES_MASK_RAW_CLOCK, values.comp_mask, "comp_mask")?;
        if values.comp_mask != 0 {
            // The clock counts its own ticks, and programs expect all of them in `tv_nsec`.
            let ticks = context.inner.clock()?.cast_signed();
            values.raw_clock = libc::timespec { tv_sec: 0, tv_nsec: ticks };
        }
        Ok(())
    }
}

fn classic(device: &DeviceAttributes) -> ibv_device_attr {
    let attachments = device.max_multicast_groups.saturating_mul(device.max_multicast_members);
    ibv_device_attr {
        fw_ver: text(&device.firmware),
        node_guid: device.guid.to_be(),
        sys_image_guid: device.system_guid.to_be(),
        max_mr_size: device.max_region_size,
        page_size_cap: device.page_sizes,
        vendor_id: device.vendor_id,
        vendor_part_id: device.part_id,
        hw_ver: device.hardware_version,
        max_qp: saturated(device.max_qp),
        max_qp_wr: saturated(device.max_qp_wr),
        device_cap_flags: device.capabilities.bits() as u32,
        max_sge: saturated(device.max_sge),
        max_sge_rd: saturated(device.max_read_sge),
        max_cq: saturated(device.max_cq),
        max_cqe: saturated(device.max_cqe),
        max_mr: saturated(device.max_region),
        max_pd: saturated(device.max_pd),
        max_qp_rd_atom: saturated(device.max_responder_resources),
        max_res_rd_atom: saturated(device.max_total_responder_resources),
        max_qp_init_rd_atom: saturated(device.max_initiator_depth),
        atomic_cap: device.atomics as u32,
        max_mw: saturated(device.max_window),
        max_mcast_grp: saturated(device.max_multicast_groups),
        max_mcast_qp_attach: saturated(device.max_multicast_members),
        max_total_mcast_qp_attach: saturated(attachments),
        max_ah: saturated(device.max_ah),
        max_srq: saturated(device.max_srq),
        max_srq_wr: saturated(device.max_srq_wr),
        max_srq_sge: saturated(device.max_srq_sge),
        max_pkeys: device.max_pkeys,
        local_ca_ack_delay: device.ack_delay,
        phys_port_cnt: device.ports,
        ..Default::default()
    }
}

fn extended(device: &DeviceAttributes) -> ibv_device_attr_ex {
    ibv_device_attr_ex {
        orig_attr: classic(device),
        odp_caps: device.on_demand.map(on_demand).unwrap_or_default(),
        xrc_odp_caps: device.on_demand.map_or(0, |paging| paging.xrc.bits()),
        completion_timestamp_mask: device.timestamp_mask,
        hca_core_clock: device.clock_khz,
        packet_pacing_caps: device
            .rate_limits
            .map_or([0; 3], |rates| [rates.least, rates.most, rates.types]),
        device_cap_flags_ex: device.capabilities.bits(),
        cq_mod_caps: [device.max_moderation.count, device.max_moderation.period],
        max_dm_size: device.max_device_memory,
        phys_port_cnt_ex: device.ports.into(),
        ..device.raw_packets.map(raw_packets).unwrap_or_default()
    }
}

fn raw_packets(limits: RawPackets) -> ibv_device_attr_ex {
    let supported_qpts = 1 << QpType::Raw as u32;
    ibv_device_attr_ex {
        tso_caps: ibv_tso_caps { max_tso: limits.max_tso, supported_qpts },
        rss_caps: ibv_rss_caps {
            supported_qpts,
            max_rwq_indirection_tables: limits.max_tables,
            max_rwq_indirection_table_size: limits.max_table_size,
            rx_hash_fields_mask: HashFields::all().bits(),
            rx_hash_function: IBV_RX_HASH_FUNC_TOEPLITZ,
        },
        max_wq_type_rq: limits.max_wq,
        raw_packet_caps: IBV_RAW_PACKET_CAP_CVLAN_STRIPPING | IBV_RAW_PACKET_CAP_IP_CSUM,
        ..Default::default()
    }
}

fn on_demand(paging: OnDemandPaging) -> ibv_odp_caps {
    ibv_odp_caps {
        general_caps: IBV_ODP_SUPPORT | if paging.implicit { IBV_ODP_SUPPORT_IMPLICIT } else { 0 },
        per_transport_caps: ibv_odp_transport_caps {
            rc_odp_caps: paging.rc.bits(),
            uc_odp_caps: paging.uc.bits(),
            ud_odp_caps: paging.ud.bits(),
        },
    }
}
