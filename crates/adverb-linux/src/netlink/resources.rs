//! The answers about the objects that running programs hold.

use std::time::Duration;

use adverb_nic::inspect::{DeviceReport, Inspector, QpReport, Report};
use adverb_verbs::{QpType, Result};

use super::message::{Attributes, Key};
use super::{Request, handle, invalid};
use crate::host::{Adapter, Host};

/// A process that has not answered by then, as when it is stopped, is left out.
const PATIENCE: Duration = Duration::from_secs(2);
/// So many entries always fit in a page.
const ENTRIES_IN_A_MESSAGE: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Pd,
    Cq,
    Qp,
    Mr,
    Context,
    Srq,
}

impl Kind {
    const ALL: [Self; 6] = [Self::Pd, Self::Cq, Self::Qp, Self::Mr, Self::Context, Self::Srq];

    /// Its name in a summary, the keys of its table, and the key of an entry's id.
    fn layout(self) -> (&'static str, [Key; 2], Key) {
        match self {
            Self::Pd => ("pd", [Key::ResPd, Key::ResPdEntry], Key::ResPdn),
            Self::Cq => ("cq", [Key::ResCq, Key::ResCqEntry], Key::ResCqn),
            Self::Qp => ("qp", [Key::ResQp, Key::ResQpEntry], Key::ResLqpn),
            Self::Mr => ("mr", [Key::ResMr, Key::ResMrEntry], Key::ResMrn),
            Self::Context => ("ctx", [Key::ResCtx, Key::ResCtxEntry], Key::ResCtxn),
            Self::Srq => ("srq", [Key::ResSrq, Key::ResSrqEntry], Key::ResSrqn),
        }
    }
}

/// What each process on the fabric has said of itself, and its id.
pub struct Resources(Vec<(Option<u32>, Report)>);

impl Resources {
    pub fn survey(host: &Host) -> Result<Self> {
        let members = Inspector::open(&host.config)?.survey(PATIENCE)?.into_iter();
        Ok(Self(members.filter_map(|member| Some((member.pid, member.report.ok()?))).collect()))
    }

    /// As `fill_res_info`.
    pub fn summary(&self, adapter: &Adapter) -> Attributes {
        let entries = Kind::ALL.map(|kind| {
            Attributes::default()
                .with_text(Key::ResSummaryEntryName, kind.layout().0)
                .with(Key::ResSummaryEntryCurr, self.entries(adapter, kind).len() as u64)
        });
        handle(adapter).with_table([Key::ResSummary, Key::ResSummaryEntry], entries)
    }

    /// The objects of one kind, or the one that the request names.
    pub fn list(&self, request: &Request<'_>, kind: Kind) -> Result<Vec<Attributes>> {
        let (adapter, (_, keys, id)) = (request.adapter()?, kind.layout());
        let mut entries = self.entries(adapter, kind);
        if kind == Kind::Qp
            && let Some(port) = request.attributes.number(Key::PortIndex)
        {
            entries.retain(|entry| entry.number(Key::PortIndex) == Some(port));
        }
        if request.is_dump {
            let message = |part: &[Attributes]| handle(adapter).with_table(keys, part.to_vec());
            return Ok(entries.chunks(ENTRIES_IN_A_MESSAGE).map(message).collect());
        }
        let found = entries.iter().find(|entry| entry.get(id) == request.attributes.get(id));
        let found = found.ok_or_else(|| invalid("the request names no object that exists"))?;
        Ok(vec![Attributes([&handle(adapter).0[..], &found.0].concat())])
    }

    fn entries(&self, adapter: &Adapter, kind: Kind) -> Vec<Attributes> {
        let mut entries = Vec::new();
        for (pid, report) in &self.0 {
            let qps = Vec::from_iter(report.qps.iter().filter(|qp| qp.device == adapter.name()));
            let owner =
                pid.iter().fold(Attributes::default(), |it, &pid| it.with(Key::ResPid, pid));
            for device in report.devices.iter().filter(|device| device.name == adapter.name()) {
                entries.extend(describe(kind, device, &qps, &owner));
            }
        }
        entries
    }
}

/// The entries of one process's objects. Each starts with what `owner` has.
fn describe(
    kind: Kind,
    device: &DeviceReport,
    qps: &[&QpReport],
    owner: &Attributes,
) -> Vec<Attributes> {
    let entry = |id: u32| owner.clone().with(kind.layout().2, id);
    let users = |count: usize, entry: Attributes| entry.with(Key::ResUsecnt, count as u64);
    match kind {
        Kind::Context => (0..device.contexts).map(entry).collect(),
        Kind::Pd => {
            let pds = qps.iter().map(|qp| qp.pd).chain(device.regions.iter().map(|it| it.1));
            let pds = pds.chain(device.srqs.iter().map(|it| it.1));
            let describe = |&pd| users(pds.clone().filter(|&it| it == pd).count(), entry(pd));
            device.pds.iter().map(describe).collect()
        }
        Kind::Cq => {
            let cqs = qps.iter().flat_map(|qp| qp.cqs);
            let describe = |&(cq, size): &(u32, u32)| {
                users(cqs.clone().filter(|&it| it == cq).count(), entry(cq).with(Key::ResCqe, size))
            };
            device.cqs.iter().map(describe).collect()
        }
        Kind::Mr => {
            let describe = |&(region, pd, length): &(u32, u32, u64)| {
                entry(region).with(Key::ResPdn, pd).with(Key::ResMrlen, length)
            };
            device.regions.iter().map(describe).collect()
        }
        Kind::Srq => {
            device.srqs.iter().map(|&(srq, pd)| entry(srq).with(Key::ResPdn, pd)).collect()
        }
        Kind::Qp => qps.iter().map(|qp| describe_qp(entry(qp.number.0), qp)).collect(),
    }
}

/// As `fill_res_qp_entry`.
fn describe_qp(entry: Attributes, qp: &QpReport) -> Attributes {
    const DRIVER: u8 = 0xff;
    let kind = if matches!(qp.kind, QpType::Dci | QpType::Dct) { DRIVER } else { qp.kind as u8 };
    let entry = entry
        .with(Key::PortIndex, u32::from(qp.port))
        .with(Key::ResPdn, qp.pd)
        .with(Key::ResSqPsn, qp.psns.0)
        .with(Key::ResType, kind)
        .with(Key::ResState, qp.state as u8);
    if !matches!(qp.kind, QpType::Rc | QpType::Uc) {
        return entry;
    }
    entry.with(Key::ResRqpn, qp.peer.map_or(0, |peer| peer.0)).with(Key::ResRqPsn, qp.psns.1)
}
