//! Creating queue pairs and work queues.

use adverb_uverbs::Call;
use adverb_verbs::{Error, QpCapacities, QpSpec, QpType, Result, ensure};

use super::context::Context;
use super::{pin_record, pin_ring};
use crate::mlx5::layouts::{BLOCK, SEGMENT};
use crate::mlx5::model::chip::{MAX_RECV_WQE, MAX_RING};
use crate::mlx5::model::pair::QpContext;
use crate::mlx5::rings::{RecvRing, RecvShape, SendRing};
use crate::mlx5::{FAMILY, abi};

/// A driver's request that has passed Linux's checks. One for a work queue has the same form.
pub struct Request {
    pub command: abi::CreateQp,
    index: Option<u32>,
    recv: RecvShape,
}

impl Request {
    /// `mlx5_ib_create_qp`, in the order of its checks.
    pub fn read(context: &Context, spec: &QpSpec, call: &Call<'_>) -> Result<Self> {
        if spec.kind == QpType::Wq {
            return Self::read_wq(spec, call);
        }
        check_kind(context, spec)?;
        let command: abi::CreateQp = super::request(call, 48)?;
        check_flags(if spec.kind == QpType::Dci {
            command.flags - abi::IS_DCI
        } else {
            command.flags
        })?;
        let index = context.index(command.index)?;
        let recv = check_receives(spec, &command)?;
        check_sends(command.send_blocks)?;
        // `create_raw_packet_qp`.
        let has_ring = command.send_blocks != 0 || recv.entries != 0;
        ensure!(spec.kind != QpType::Raw || has_ring, "a RAW_PACKET QP must send or receive");
        Ok(Self { command, index, recv })
    }

    /// `prepare_user_rq` and `set_user_rq_size`. Linux takes any index.
    fn read_wq(spec: &QpSpec, call: &Call<'_>) -> Result<Self> {
        let abi::CreateWq { ring, record, entries, shift, index, flags, striding } =
            super::request(call, 40)?;
        if striding[0] != 0 {
            return Err(Error::unsupported("striding work queues"));
        }
        FAMILY.at_most("max_wr", spec.capacities.max_recv_wr, MAX_RING)?;
        ensure!(entries != 0 && ring != 0, "a work queue needs a ring");
        let command = abi::CreateQp {
            rings: ring,
            record,
            recv_entries: entries,
            recv_shift: shift,
            flags: flags & abi::SIGNED,
            ..Default::default()
        };
        Ok(Self { command, index: Some(index & abi::NO_INDEX), recv: receive_ring(&command)? })
    }

    /// What its rings hold. Each block counts as a request, since a program that writes WQEs may
    /// fill each.
    pub fn capacities(&self, asked: &QpCapacities) -> QpCapacities {
        QpCapacities {
            max_send_wr: self.command.send_blocks,
            max_recv_wr: self.recv.entries,
            max_recv_sge: self.recv.max_sge(),
            ..*asked
        }
    }

    /// `_create_user_qp` and `set_user_buf_size`: the send ring follows the receive ring in one
    /// buffer, except that a raw packet queue pair has a buffer for each.
    pub fn pin(&self, spec: &QpSpec) -> Result<QpContext> {
        let abi::CreateQp { rings, send_blocks, recv_entries, recv_shift, flags, .. } =
            self.command;
        let (recv_bytes, send_bytes) =
            ((recv_entries as usize) << recv_shift, send_blocks as usize * BLOCK);
        let pin = |address, length| (length != 0).then(|| pin_ring(address, length)).transpose();
        let (receives, sends, send_start) = if spec.kind == QpType::Raw {
            (pin(rings, recv_bytes)?, pin(self.command.separate_send_ring, send_bytes)?, 0)
        } else {
            let both = pin(rings, recv_bytes + send_bytes)?;
            (both.clone(), both, recv_bytes)
        };
        let send_ring = |memory| SendRing::new(&memory, send_start, send_blocks);
        let has = |flag| flags & flag != 0;
        Ok(QpContext {
            send: sends.filter(|_| send_bytes != 0).map(send_ring).transpose()?,
            recv: receives
                .filter(|_| recv_bytes != 0)
                .map(|memory| RecvRing::new(&memory, self.recv))
                .transpose()?,
            record: pin_record(self.command.record)?,
            index: self.index,
            signed: has(abi::SIGNED),
            // `create_user_qp` and `configure_requester_scat_cqe`.
            scatters_receives: has(abi::SCATTERS) && matches!(spec.kind, QpType::Rc | QpType::Uc),
            scatters_responses: has(abi::SCATTERS)
                && spec.kind == QpType::Rc
                && (spec.signal_all || has(abi::SCATTERS_RESPONSES)),
        })
    }
}

/// `check_qp_type`, `check_valid_flow` and `check_qp_attr`.
fn check_kind(context: &Context, spec: &QpSpec) -> Result<()> {
    match spec.kind {
        QpType::Dci => super::dc::check_dci(spec),
        QpType::Raw if spec.srq.is_some() => Err(Error::unsupported("an SRQ on a RAW_PACKET QP")),
        QpType::Raw if context.cqe_version == 0 => {
            Err(Error::invalid("a RAW_PACKET QP needs CQEs of version 1"))
        }
        _ => Ok(()),
    }
}

/// `process_vendor_flags`: a flag that the device has no capability for is invalid.
pub(super) fn check_flags(flags: u32) -> Result<()> {
    let known = abi::SIGNED
        | abi::SCATTERS
        | abi::SCATTERS_RESPONSES
        | abi::NAMES_REGISTER
        | abi::NAMES_UAR;
    ensure!(flags & !known == 0, "the device lacks the QP flags {:#x}", flags & !known);
    Ok(())
}

/// `qp_has_rq`, `set_rq_size` and `create_user_qp`: a queue pair that cannot receive must not even
/// give the size of a WQE.
fn check_receives(spec: &QpSpec, command: &abi::CreateQp) -> Result<RecvShape> {
    let asked = if spec.kind == QpType::XrcSend { 0 } else { spec.capacities.max_recv_wr };
    FAMILY.at_most("max_recv_wr", asked, MAX_RING)?;
    if asked != 0 && spec.srq.is_none() {
        return receive_ring(command);
    }
    let is_empty = (command.recv_entries, command.recv_shift) == (0, 0);
    ensure!(is_empty, "the QP has no receive queue of its own, but its driver gave it a ring");
    Ok(RecvShape::default())
}

/// The firmware gets the logarithms of the driver's sizes, and holds them to its limits.
fn receive_ring(command: &abi::CreateQp) -> Result<RecvShape> {
    let abi::CreateQp { recv_entries, recv_shift, flags, .. } = *command;
    let header = flags & abi::SIGNED;
    let shifts = SEGMENT.ilog2() + header..=MAX_RECV_WQE.ilog2();
    ensure!(shifts.contains(&recv_shift), "a receive cannot have 2^{recv_shift} bytes");
    let entries = recv_entries.checked_ilog2().map_or(0, |log| 1 << log);
    FAMILY.at_most("the receive ring's size", entries, MAX_RING)?;
    Ok(RecvShape { entries, shift: recv_shift - SEGMENT.ilog2(), header })
}

/// `set_user_buf_size`. Linux looks at no other limit of a send queue, since its WQEs are the
/// driver's business.
fn check_sends(blocks: u32) -> Result<()> {
    let is_whole = blocks == 0 || blocks.is_power_of_two();
    ensure!(is_whole, "the send ring has {blocks} blocks, not a power of two");
    FAMILY.at_most("the send ring's size", blocks, MAX_RING)
}
