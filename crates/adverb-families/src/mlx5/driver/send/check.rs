//! What a send queue refuses.

use adverb_verbs::{
    Access, Bind, Error, Key, Operation, Operations, QpNumber, QpState, Refusal, Result, SendFlags,
    SendRequest, Sge, WindowType, check_entries, ensure,
};

use super::SendQueue;
use super::encode::inline_segments;
use crate::driver::grant::check_ready;
use crate::mlx5::layouts::{BLOCK_SEGMENTS, Binding, LOCAL, MAX_WINDOW, SEGMENT, head_segments};

impl SendQueue {
    #[inline(always)]
    pub(super) fn check_request(&self, request: &SendRequest<'_>, state: QpState) -> Result<()> {
        check_ready(state).map_err(refuse)?;
        if matches!(request.operation, Operation::Descriptor) {
            return self.check_descriptor(&{ *request });
        }
        // The limit holds for inline requests too.
        check_entries(request.sges, self.grant.capacities.max_send_sge.max(1)).map_err(refuse)?;
        let length = self.grant.check(request).map_err(refuse)?;
        match request.operation {
            Operation::Send | Operation::SendWithImmediate(_) => return Ok(()),
            Operation::Tso(cut) => self.parts.tso.check(&cut, length)?,
            Operation::Bind(bind) => _ = self.binding(&bind)?,
            _ => {}
        }
        self.check_size(request, length)
    }

    /// Checks the size of a request that is not a send, since only those always have room.
    #[inline(always)]
    fn check_size(&self, request: &SendRequest<'_>, length: u64) -> Result<()> {
        let operation = request.operation.kind();
        let data = match request.is_inline() {
            true => inline_segments(length as usize),
            false if LOCAL.contains(operation) => 0,
            false => request.sges.len() as u32,
        };
        if head_segments(self.grant.kind, operation) + data > self.max_segments.max(BLOCK_SEGMENTS)
        {
            return Err(too_long(operation));
        }
        Ok(())
    }

    #[cold]
    fn check_descriptor(&self, request: &SendRequest<'_>) -> Result<()> {
        ensure!(
            self.grant.operations.contains(Operations::DESCRIPTOR),
            "the QP was not made for raw descriptors"
        );
        ensure!(request.flags.contains(SendFlags::INLINE), "a descriptor must be inline");
        let most = self.max_segments.max(BLOCK_SEGMENTS) * SEGMENT as u32;
        ensure!(
            matches!(request.sges, [only] if (SEGMENT as u32..=most).contains(&only.length)),
            "a descriptor on this QP has {SEGMENT} to {most} bytes"
        );
        Ok(())
    }

    /// The key and the segments of a bind.
    pub(super) fn binding(&self, bind: &Bind) -> Result<(Key, Binding)> {
        if bind.length > MAX_WINDOW {
            return Err(Error::unsupported("windows of more than 2 GiB"));
        }
        let (window, region) = self.parts.keys.resolve(bind)?;
        if window.kind == WindowType::Type1 {
            let access = region.map_or(bind.access, |region| region.access | bind.access);
            let is_zero_based = access.contains(Access::ZERO_BASED);
            ensure!(!is_zero_based, "neither a type 1 window nor its region can be zero-based");
        }
        let key = region.map_or(Key(0), |known| known.region.lkey);
        let binding = Binding {
            tag: window.key.0 as u8,
            qp: (window.kind == WindowType::Type2).then_some(QpNumber(self.number)),
            target: (&Sge { address: bind.address, length: bind.length as u32, key }).into(),
            access: bind.access,
        };
        Ok((window.key, binding))
    }
}

#[cold]
fn refuse(refusal: Refusal) -> Error {
    refusal.with_errno(match refusal {
        Refusal::State(_) | Refusal::Entries { .. } | Refusal::Inline { .. } => libc::ENOMEM,
        _ => libc::EINVAL,
    })
}

#[cold]
fn too_long(operation: Operations) -> Error {
    Error::invalid(format!(
        "the QP's descriptors have no room for this {operation}: add that to send_ops_flags"
    ))
}
