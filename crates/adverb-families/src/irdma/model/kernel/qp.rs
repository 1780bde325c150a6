//! The checks of a new queue pair, and the sizes of its rings.

use adverb_verbs::{Error, QpCapacities, QpSpec, QpType, Result, ensure};

use super::context::Terms;
use crate::irdma::FAMILY;
use crate::irdma::abi::{OLD_VERSION, capability, feature};
use crate::irdma::layouts::{Generation, QUANTUM};
use crate::irdma::model::variant::Kernel;

/// The quanta of each ring that are not counted for requests.
pub const RESERVED_SEND_QUANTA: u32 = 258;
const RESERVED_RECV_QUANTA: u32 = 1;

/// A ring, as the device is told of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RingSize {
    pub quanta: u32,
    /// The largest WQE has two to this power of quanta.
    pub shift: u32,
}

/// Both rings of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sizes {
    pub send: RingSize,
    pub recv: RingSize,
    /// What `irdma_query_qp` gives as `max_send_wr` and `max_recv_wr`.
    pub depths: [u32; 2],
}

impl RingSize {
    pub fn slots(self) -> u32 {
        self.quanta >> self.shift
    }

    pub fn bytes(self) -> usize {
        self.quanta as usize * QUANTUM
    }
}

/// `irdma_validate_qp_attrs`. `i40iw_create_qp` lowers what is too large instead.
pub fn validate(terms: &Terms, is_iwarp: bool, spec: &mut QpSpec) -> Result<()> {
    let (chip, asked) = (&terms.chip, &mut spec.capacities);
    if terms.kernel == Kernel::I40iw {
        ensure!(spec.kind == QpType::Rc, "i40iw has RC QPs, but no {}", spec.kind);
        asked.max_inline_data = asked.max_inline_data.min(chip.max_inline);
        asked.max_send_sge = asked.max_send_sge.min(chip.max_sge);
        asked.max_recv_sge = asked.max_recv_sge.min(chip.max_sge);
    }
    FAMILY.at_most("max_inline_data", asked.max_inline_data, chip.max_inline)?;
    FAMILY.at_most("max_send_sge", asked.max_send_sge, chip.max_sge)?;
    FAMILY.at_most("max_recv_sge", asked.max_recv_sge, chip.max_sge)?;
    FAMILY.at_most("max_send_wr", asked.max_send_wr, chip.max_send_quanta)?;
    FAMILY.at_most("max_recv_wr", asked.max_recv_wr, chip.max_recv_quanta)?;
    if spec.srq.is_some() {
        return Err(Error::unsupported("shared receive queues"));
    }
    FAMILY.check_kind(spec.kind, if is_iwarp { &[QpType::Rc] } else { &[QpType::Rc, QpType::Ud] })
}

/// `irdma_setup_umode_qp`, for capacities that have been validated.
pub fn sizes(terms: &Terms, asked: &QpCapacities) -> Result<Sizes> {
    let (chip, [send_shift, recv_shift]) = (&terms.chip, shifts(terms, asked));
    let (send, recv) = if terms.has_raw_depths {
        // `irdma_get_sqdepth` and `irdma_get_rqdepth`.
        let rounded = |depth: u32, shift: u32, reserved| {
            let quanta: u32 = (depth << shift) + reserved;
            RingSize { quanta: quanta.next_power_of_two().max(chip.min_slots << shift), shift }
        };
        (
            rounded(asked.max_send_wr, send_shift, RESERVED_SEND_QUANTA),
            rounded(asked.max_recv_wr, recv_shift, RESERVED_RECV_QUANTA),
        )
    } else {
        let as_given = |slots: u32, shift| RingSize { quanta: slots << shift, shift };
        (as_given(asked.max_send_wr, send_shift), as_given(asked.max_recv_wr, recv_shift))
    };
    check_ring("send", send, RESERVED_SEND_QUANTA, chip.max_send_quanta)?;
    check_ring("receive", recv, chip.min_slots << recv.shift, chip.max_recv_quanta)?;
    let depths = match terms.has_raw_depths {
        true => [
            (send.quanta - RESERVED_SEND_QUANTA) >> send.shift,
            (recv.quanta - RESERVED_RECV_QUANTA) >> recv.shift,
        ],
        false => [asked.max_send_wr, asked.max_recv_wr],
    };
    Ok(Sizes { send, recv, depths })
}

/// The device is told only a logarithm (`irdma_get_encoded_wqe_size`). Linux would take any other
/// size from a driver, which would then wrap at another place than the device.
fn check_ring(name: &str, RingSize { quanta, .. }: RingSize, least: u32, most: u32) -> Result<()> {
    ensure!(
        (least..=most).contains(&quanta) && quanta.is_power_of_two(),
        "the {name} ring needs {quanta} quanta, but irdma allows powers of two from {least} to {most}"
    );
    Ok(())
}

/// `irdma_uk_calc_shift_wq`: those of the send ring and the receive ring.
fn shifts(terms: &Terms, asked: &QpCapacities) -> [u32; 2] {
    let generation = terms.chip.generation;
    let immediate = u32::from(generation != Generation::First);
    let send = shift(generation, asked.max_send_sge + immediate, asked.max_inline_data);
    let is_fixed = generation == Generation::First && terms.version > OLD_VERSION;
    [send, if is_fixed { 2 } else { shift(generation, asked.max_recv_sge, 0) }]
}

/// `irdma_get_wqe_shift`.
fn shift(generation: Generation, sges: u32, inline: u32) -> u32 {
    match (generation, sges, inline) {
        (Generation::First, ..=1, ..=16) | (Generation::Second, ..=1, ..=8) => 0,
        (Generation::First, ..=3, ..=48) | (Generation::Second, ..=3, ..=39) => 1,
        (Generation::First, ..) | (Generation::Second, ..=7, ..=101) => 2,
        (Generation::Second, ..) => 3,
    }
}

/// The quanta that start an iWARP connection, before a driver's first WQE
/// (`irdma_setup_connection_wqes`).
pub fn connection_quanta(terms: &Terms) -> u32 {
    if terms.chip.has(feature::RTS_EVENT) { 3 } else { 1 }
}

/// What `irdma_create_qp` says that a queue pair can do. The first generation has no room for
/// immediates, although it is said to have them.
pub fn capabilities(terms: &Terms, is_iwarp: bool, kind: QpType) -> u32 {
    let roce = capability::ROCE | capability::SEND_WITH_IMMEDIATE;
    let push = if terms.chip.generation == Generation::First { 0 } else { capability::PUSH };
    match kind {
        _ if terms.kernel == Kernel::I40iw => 0,
        _ if is_iwarp => push | capability::WRITE_WITH_IMMEDIATE,
        QpType::Ud => push | roce,
        _ => push | roce | capability::WRITE_WITH_IMMEDIATE,
    }
}
