//! Creating and destroying flow rules, indirection tables and RSS queue pairs.

use adverb_verbs::{Error, FlowId, FlowRule, QpNumber, QpType, Result, RssSpec, TableId, ensure};

use super::Engine;
use crate::Link;
use crate::host::Pace;
use crate::objects::qp::QpIndex;
use crate::objects::steering::{RssId, Sink};
use crate::objects::table::Owner;
use crate::profile::{MAX_TABLE_SIZE, check_port};

impl Engine {
    pub fn create_table(&mut self, owner: Owner, queues: &[QpNumber]) -> Result<TableId> {
        let size = queues.len();
        ensure!(
            size.is_power_of_two() && size <= MAX_TABLE_SIZE as usize,
            "the table has {size} entries, but must have a power of two up to {MAX_TABLE_SIZE}"
        );
        let queues = queues.iter().map(|&number| self.work_queue(owner, number));
        let queues: Box<[_]> = queues.collect::<Result<_>>()?;
        let table = self.objects.steering.tables.insert(owner, queues.clone())?;
        queues.iter().for_each(|&queue| self.qps.hold(queue));
        Ok(table)
    }

    pub fn destroy_table(&mut self, owner: Owner, table: TableId) -> Result<()> {
        let queues = self.objects.steering.tables.remove(owner, table)?;
        queues.iter().for_each(|&queue| self.qps.release(queue));
        Ok(())
    }

    pub fn create_rss_qp(&mut self, owner: Owner, spec: &RssSpec) -> Result<RssId> {
        self.objects.pds.get(owner, spec.pd)?;
        self.objects.steering.tables.get(owner, spec.table)?;
        let id = self.objects.steering.rss.insert(owner, *spec)?;
        self.objects.pds.hold(spec.pd);
        self.objects.steering.tables.hold(spec.table);
        Ok(id)
    }

    pub fn destroy_rss_qp(&mut self, owner: Owner, id: RssId) -> Result<()> {
        let spec = self.objects.steering.rss.remove(owner, id)?;
        self.objects.pds.release(spec.pd);
        self.objects.steering.tables.release(spec.table);
        Ok(())
    }

    /// A rule applies to exactly the frames that are sent while it exists.
    pub fn create_flow(&mut self, owner: Owner, sink: Sink, rule: &FlowRule) -> Result<FlowId> {
        if self.profile.link != Link::Roce {
            return Err(Error::unsupported("flow rules without --link roce"));
        }
        self.check_sink(owner, sink)?;
        check_port(rule.port)?;
        rule.check()?;
        self.progress(Pace::Thorough);
        self.start_listening()?;
        let flow = self.objects.steering.add(owner, rule, sink);
        let flow = flow.inspect_err(|_| self.stop_listening())?;
        match sink {
            Sink::Raw(index) => self.qps.hold(index),
            Sink::Rss(id) => self.objects.steering.rss.hold(id),
        }
        Ok(flow)
    }

    pub fn destroy_flow(&mut self, owner: Owner, flow: FlowId) -> Result<()> {
        self.progress(Pace::Thorough);
        match self.objects.steering.remove(owner, flow)? {
            Sink::Raw(index) => self.qps.release(index),
            Sink::Rss(id) => self.objects.steering.rss.release(id),
        }
        self.stop_listening();
        Ok(())
    }

    /// Destroys all of these that a context still holds.
    pub(super) fn stop_steering(&mut self, owner: Owner) -> Result<()> {
        for flow in self.objects.steering.flows.owned_by(owner) {
            self.destroy_flow(owner, flow)?;
        }
        for id in self.objects.steering.rss.owned_by(owner) {
            self.destroy_rss_qp(owner, id)?;
        }
        let tables = self.objects.steering.tables.owned_by(owner);
        tables.into_iter().try_for_each(|table| self.destroy_table(owner, table))
    }

    fn work_queue(&self, owner: Owner, number: QpNumber) -> Result<QpIndex> {
        let found = self.qps.index_of(number).map(|index| &self.qps[index].qp.parts);
        let found = found.filter(|parts| (parts.owner, parts.kind) == (owner, QpType::Wq));
        let missing = || Error::invalid(format!("this context has no work queue {number}"));
        found.map(|parts| parts.index).ok_or_else(missing)
    }

    fn check_sink(&mut self, owner: Owner, sink: Sink) -> Result<()> {
        let kind = match sink {
            Sink::Raw(index) => self.qps.get_mut(owner, index)?.qp.parts.kind,
            Sink::Rss(id) => self.objects.steering.rss.get(owner, id).map(|_| QpType::Raw)?,
        };
        ensure!(kind == QpType::Raw, "a flow rule needs a RAW_PACKET QP, and this is {kind}");
        Ok(())
    }
}
