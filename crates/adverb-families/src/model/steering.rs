//! Flow rules, work queues, indirection tables and RSS queue pairs.
//!
//! A work queue is among the queue pairs that have rings, and an RSS queue pair among those that
//! have none.

use adverb_uverbs::Call;
use adverb_uverbs::abi::{self, Command};
use adverb_uverbs::steering::*;
use adverb_verbs::{Error, FlowId, PdId, QpState, QpType, Result, RssSpec, TableId};

use super::commands::{answer, find};
use super::queues::Machine;
use super::{Hardware, xrc};
use crate::driver::{Driver, Extras};

impl<H: Hardware> Machine<H> {
    /// Answers the commands for these, and refuses any other.
    pub(super) fn steer(&mut self, call: &mut Call<'_>) -> Result<()> {
        let is_offered = H::Driver::EXTRAS.contains(Extras::RAW_PACKETS);
        match Some(call.number).filter(|_| is_offered) {
            Some(CreateFlow::NUMBER) => {
                answer(call, |request, call| self.create_flow(&request, call))
            }
            Some(DestroyFlow::NUMBER) => {
                answer(call, |flow: DestroyFlow, _| self.nic.destroy_flow(FlowId(flow.handle)))
            }
            Some(CreateWq::NUMBER) => answer(call, |request, call| self.create_wq(&request, call)),
            Some(ModifyWq::NUMBER) => answer(call, |request: ModifyWq, call| {
                let (attributes, mask) = request.decode()?;
                self.change_qp(request.handle, attributes, mask, call)
            }),
            Some(DestroyWq::NUMBER) => answer(call, |wq: DestroyWq, _| {
                let (events, length) =
                    (self.destroy_qp(wq.handle)?, size_of::<WqDestroyed>() as u32);
                Ok(WqDestroyed { length, events, ..Default::default() })
            }),
            Some(CreateTable::NUMBER) => {
                answer(call, |request, call| self.create_table(&request, call))
            }
            Some(DestroyTable::NUMBER) => {
                answer(call, |table: DestroyTable, _| self.nic.destroy_table(TableId(table.handle)))
            }
            _ => Err(Error::unsupported("this verb")),
        }
    }

    pub(super) fn create_rss_qp(
        &mut self,
        request: &abi::CreateQp,
        table: u32,
        call: &Call<'_>,
    ) -> Result<abi::QpCreated> {
        let (fields, key) = H::plan_rss(call)?;
        let nic = self.nic.create_rss_qp(&RssSpec {
            pd: PdId(request.pd),
            table: TableId(table),
            fields,
            key,
        })?;
        Ok(self.add_target(nic, request.token))
    }

    /// A driver announces the receives that a raw packet queue pair got in INIT only after the
    /// command that takes it to RTR, and gives no turn then. So each poll and new rule looks.
    #[cold]
    pub(super) fn fetch_unannounced(&mut self) {
        let mut handles = std::mem::take(&mut self.unannounced);
        handles.retain(|&qp| self.qps.get(qp).is_some_and(|qp| qp.state == QpState::Rtr));
        handles.iter().for_each(|&qp| self.fetch_receives(qp));
        self.unannounced = handles;
    }

    fn create_flow(&mut self, request: &CreateFlow, call: &Call<'_>) -> Result<FlowCreated> {
        let rule = request.decode(rest::<CreateFlow>(call))?;
        H::check_flow(&rule)?;
        self.fetch_unannounced();
        let qp = match xrc::place_of(request.qp) {
            Some(place) => &find(&mut self.targets, place, "QP")?.nic,
            None => &find(&mut self.qps, request.qp, "QP")?.nic,
        };
        Ok(FlowCreated { comp_mask: 0, handle: qp.create_flow(&rule)?.0 })
    }

    fn create_wq(&mut self, request: &CreateWq, call: &mut Call<'_>) -> Result<WqCreated> {
        let CreateWq { token, pd, cq, max_wr: max_recv_wr, max_sge: max_recv_sge, .. } = *request;
        if (request.kind, request.flags) != (0, 0) {
            return Err(Error::unsupported("this type of work queue, or its flags"));
        }
        let capacities = abi::Capacities { max_recv_wr, max_recv_sge, ..Default::default() };
        let request =
            abi::CreateQp { token, pd, send_cq: cq, recv_cq: cq, capacities, ..Default::default() };
        let abi::QpCreated { handle, number, capacities, .. } =
            self.add_qp(&request, QpType::Wq, 0, call)?;
        let (max_wr, max_sge) = (capacities.max_recv_wr, capacities.max_recv_sge);
        Ok(WqCreated {
            comp_mask: 0,
            length: size_of::<WqCreated>() as u32,
            handle,
            max_wr,
            max_sge,
            number,
        })
    }

    fn create_table(&mut self, request: &CreateTable, call: &Call<'_>) -> Result<TableCreated> {
        let queues = request.queues(rest::<CreateTable>(call))?.into_iter();
        let queues = queues.map(|wq| Ok(find(&mut self.qps, wq, "work queue")?.nic.number()));
        let TableId(handle) = self.nic.create_table(&queues.collect::<Result<Vec<_>>>()?)?;
        Ok(TableCreated {
            comp_mask: 0,
            length: size_of::<TableCreated>() as u32,
            handle,
            number: handle,
        })
    }
}

/// What follows the fixed part of a request.
fn rest<'a, C: Command>(call: &Call<'a>) -> &'a [u8] {
    call.request.get(size_of::<C>()..).unwrap_or_default()
}
