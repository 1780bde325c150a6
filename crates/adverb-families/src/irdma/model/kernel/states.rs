//! Modifying a queue pair: `irdma_modify_qp_roce`, and `irdma_modify_qp` on iWARP.

use std::mem::offset_of;

use adverb_uverbs::Call;
use adverb_uverbs::abi::{Command, ModifyQpEx};
use adverb_verbs::{Access, Error, QpAttributes, QpMask, QpState, Result, ensure};

use crate::irdma::FAMILY;
use crate::irdma::abi::{ModifyQp, QpModified};
use crate::irdma::model::variant::{Chip, Kernel};
use crate::model::udata::check_sizes;

/// What peers may do from a queue pair's creation on. No modification takes any of it away.
pub const ACCESS: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);

/// Checks the form of the command, whose driver's parts are optional.
pub fn check_command(kernel: Kernel, call: &Call<'_>) -> Result<()> {
    if kernel == Kernel::I40iw && call.number == ModifyQpEx::NUMBER {
        return Err(Error::unsupported("the extended command to modify a QP").routine());
    }
    let unless_absent = |given: usize, least| if given == 0 { 0 } else { least };
    check_sizes(
        call,
        unless_absent(call.driver_request.len(), offset_of!(ModifyQp, reserved)),
        unless_absent(call.driver_response.len(), offset_of!(QpModified, reserved)),
    )
}

/// Checks the attributes, and gives them the values that the device gets. `most_reads` is how many
/// the model can have in flight.
pub fn plan(
    chip: &Chip,
    most_reads: u8,
    attributes: &mut QpAttributes,
    mask: QpMask,
) -> Result<()> {
    attributes.access = ACCESS;
    for (name, bit, reads, most) in [
        ("max_rd_atomic", QpMask::MAX_QP_RD_ATOMIC, &mut attributes.initiator_depth, chip.max_ord),
        (
            "max_dest_rd_atomic",
            QpMask::MAX_DEST_RD_ATOMIC,
            &mut attributes.responder_resources,
            chip.max_ird,
        ),
    ] {
        if mask.contains(bit) {
            FAMILY.at_most(name, (*reads).into(), most.into())?;
            // Zero leaves the value that the queue pair was made with.
            *reads = if *reads == 0 { most } else { *reads }.min(most_reads);
        }
    }
    Ok(())
}

/// What the kernel remembers of a queue pair, beside the state that it reports.
pub struct History {
    kernel: Kernel,
    /// Whether it has been moved to RESET, which puts the device's queue pair in its error state.
    was_reset: bool,
    /// Whether its requests get no flush CQE.
    pub is_silent: bool,
}

impl History {
    pub fn new(kernel: Kernel) -> Self {
        Self { kernel, was_reset: false, is_silent: false }
    }

    pub fn note_reset(&mut self) {
        self.was_reset = true;
    }

    /// Checks a move. The device has no way out of its error state.
    pub fn plan_move(&mut self, from: QpState, to: QpState) -> Result<()> {
        let ends = matches!(to, QpState::Reset | QpState::Error);
        let has_ended = self.was_reset || matches!(from, QpState::Sqe | QpState::Error);
        ensure!(
            ends || !has_ended,
            "irdma cannot reuse a QP that has failed or been reset; destroy it and create another"
        );
        if self.kernel != Kernel::I40iw {
            return Ok(());
        }
        // `i40iw_modify_qp`.
        ensure!(!has_ended, "the QP has failed or been reset, and i40iw moves it no further");
        // `i40iw_cm_disconn_true` flushes, and only for a connection.
        self.is_silent = to == QpState::Error && matches!(from, QpState::Init | QpState::Rtr);
        Ok(())
    }
}
