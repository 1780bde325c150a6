//! XRC domains, and their targets, which have no rings.

use std::os::fd::BorrowedFd;

use adverb_uverbs::{Call, abi};
use adverb_verbs::provider::QueuePair;
use adverb_verbs::{
    Error, QpAttributes, QpMask, QpNumber, QpSpec, QpType, Result, Token, XrcdId, XrcdSpec, ensure,
};

use super::Hardware;
use super::commands::find;
use super::interrupts::Source;
use super::queues::Machine;
use crate::driver::{Driver, Extras};

/// It sets a target's handle apart from those of other queue pairs.
const TARGET: u32 = 1 << 30;

pub(super) struct Target {
    pub(super) nic: Box<dyn QueuePair>,
    pub(super) source: Source,
}

/// The place among the targets of the queue pair with this handle, if it is one.
pub(super) fn place_of(handle: u32) -> Option<u32> {
    handle.checked_sub(TARGET)
}

impl<H: Hardware> Machine<H> {
    pub(super) fn open_xrcd(
        &mut self,
        &abi::OpenXrcd { file, flags }: &abi::OpenXrcd,
    ) -> Result<u32> {
        H::Driver::EXTRAS.check(Extras::XRC, true)?;
        ensure!(file >= -1, "{file} is not a descriptor");
        // SAFETY: the caller keeps it for the length of the command. If it is not open, the NIC's
        // attempt to duplicate it fails.
        let file = (file >= 0).then(|| unsafe { BorrowedFd::borrow_raw(file) });
        let (create, exclusive) = (flags & libc::O_CREAT != 0, flags & libc::O_EXCL != 0);
        Ok(self.nic.open_xrcd(&XrcdSpec { file, create, exclusive })?.0)
    }

    pub(super) fn create_xrc_srq(
        &mut self,
        request: &abi::CreateXrcSrq,
        call: &mut Call<'_>,
    ) -> Result<abi::SrqCreated> {
        let abi::CreateXrcSrq { token, kind, pd, max_wr, max_sge, limit, xrcd, cq, .. } = *request;
        let xrc = match kind {
            0 => None,
            abi::SRQ_XRC => Some((XrcdId(xrcd), find(&mut self.cqs, cq, "CQ")?.nic.id())),
            _ => return Err(Error::unsupported("tag matching")),
        };
        self.create_srq(&abi::CreateSrq { token, pd, max_wr, max_sge, limit }, xrc, call)
    }

    pub(super) fn create_target(&mut self, request: &abi::CreateQp) -> Result<abi::QpCreated> {
        let nic = self.nic.create_qp(&QpSpec {
            token: self.next_target(),

            xrcd: Some(XrcdId(request.pd)),
            ..QpSpec::new(QpType::XrcRecv)
        })?;
        Ok(self.add_target(nic, request.token))
    }

    pub(super) fn open_target(&mut self, request: &abi::OpenQp) -> Result<abi::QpCreated> {
        ensure!(request.kind == QpType::XrcRecv as u8, "only IBV_QPT_XRC_RECV can be opened");
        let nic =
            self.nic.open_qp(XrcdId(request.xrcd), QpNumber(request.number), self.next_target())?;
        Ok(self.add_target(nic, request.token))
    }

    pub(super) fn modify_target(
        &mut self,
        place: u32,
        mut attributes: QpAttributes,
        mut mask: QpMask,
    ) -> Result<()> {
        let nic = &find(&mut self.targets, place, "QP")?.nic;
        H::plan_change(QpType::XrcRecv, nic.query()?.state, &mut attributes, &mut mask)?;
        nic.modify(&attributes, mask)
    }

    pub(super) fn destroy_target(&mut self, place: u32) -> Result<u32> {
        find(&mut self.targets, place, "QP")?.nic.destroy()?;
        Ok(self.outlets.close(&self.targets.remove(place as usize).source).async_events)
    }

    fn next_target(&self) -> Token {
        Token(u64::from(TARGET) + self.targets.vacant_key() as u64)
    }

    pub(super) fn add_target(&mut self, nic: Box<dyn QueuePair>, token: u64) -> abi::QpCreated {
        let (handle, number) = (self.next_target().0 as u32, nic.number().0);
        self.targets.insert(Target { nic, source: Source::new(token, None) });
        abi::QpCreated { handle, number, ..Default::default() }
    }
}
