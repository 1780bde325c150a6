//! The steps that a queue pair takes as its identifier connects and disconnects.

use super::{Channel, Id, Parameters};
use crate::{
    DeviceAttributes, QpAttributes, QpMask, QpState, QpType, Result, Token, Transport, ensure,
};

/// Modifies a queue pair, as [`QueuePair::modify`](crate::provider::QueuePair::modify) does.
pub type Modify<'a> = &'a dyn Fn(&QpAttributes, QpMask) -> Result<()>;

/// An identifier together with its queue pair, for the length of one step.
#[derive(Clone, Copy)]
pub struct Handshake<'a> {
    /// The identifier's channel.
    pub channel: &'a dyn Channel,
    /// The identifier.
    pub id: Id,
    /// The type of queue pair that it was created for.
    pub kind: QpType,
    /// Its queue pair, or `None` if the program moves that itself.
    pub qp: Option<Modify<'a>>,
}

/// How many reads and atomics a queue pair may have in flight, in each direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReadLimits {
    /// Those that it serves.
    pub responder_resources: u8,
    /// Those that it starts.
    pub initiator_depth: u8,
}

impl Handshake<'_> {
    /// Readies a new queue pair to take receives; one for datagrams is ready to send as well.
    pub fn prepare(&self) -> Result<()> {
        self.advance(QpState::Init, |_| ())?;
        if self.kind == QpType::Ud {
            self.enter(QpState::Rtr, QpMask::empty())?;
            self.enter(QpState::Rts, QpMask::SQ_PSN)?;
        }
        Ok(())
    }

    /// Sends a request. [`Parameters::MOST`] stands for the `device`'s limit.
    pub fn connect(&self, mut parameters: Parameters, device: ReadLimits) -> Result<()> {
        self.settle(&mut parameters, device, device)?;
        self.channel.connect(self.id, &parameters)
    }

    /// Readies the queue pair to send, and accepts a request. [`Parameters::MOST`] stands for what
    /// the request `asked`, or the `device`'s limit if that is lower.
    pub fn accept(
        &self,
        token: Token,
        mut parameters: Parameters,
        asked: ReadLimits,
        device: ReadLimits,
    ) -> Result<()> {
        self.settle(&mut parameters, asked, device)?;
        if self.kind == QpType::Ud {
            return self.channel.accept(self.id, token, &parameters);
        }
        self.start(Some(ReadLimits::from(&parameters)))?;
        self.failing_qp(self.channel.accept(self.id, token, &parameters))
    }

    /// After a response, readies the queue pair to send and tells the server.
    pub fn establish(&self) -> Result<()> {
        self.failing_qp(self.start(None).and_then(|()| self.channel.establish(self.id)))
    }

    /// Flushes the queue pair and ends the connection. Each end calls this for its own.
    pub fn disconnect(&self, transport: Transport) -> Result<()> {
        // iWARP closes gracefully through the state that Linux maps SQD to.
        let state = if transport == Transport::Iwarp { QpState::Sqd } else { QpState::Error };
        self.enter(state, QpMask::empty())?;
        self.channel.disconnect(self.id)
    }

    /// Flushes the queue pair, as is due after a rejection.
    pub fn abandon(&self) -> Result<()> {
        self.enter(QpState::Error, QpMask::empty())
    }

    fn settle(&self, terms: &mut Parameters, most: ReadLimits, device: ReadLimits) -> Result<()> {
        let settle = |name, value: &mut u8, most: u8, limit: u8| -> Result<()> {
            if *value == Parameters::MOST || self.kind == QpType::Ud {
                *value = most.min(limit);
            }
            ensure!(*value <= limit, "{name} is {value}, but the device allows {limit}");
            Ok(())
        };
        let Parameters { responder_resources: resources, initiator_depth: depth, .. } = terms;
        settle("initiator_depth", depth, most.initiator_depth, device.initiator_depth)?;
        let (most, limit) = (most.responder_resources, device.responder_resources);
        settle("responder_resources", resources, most, limit)
    }

    /// The server's `limits` override the manager's, which has not heard them yet.
    fn start(&self, limits: Option<ReadLimits>) -> Result<()> {
        // Only now is it known which remote access the connection allows.
        self.advance(QpState::Init, |_| ())?;
        [QpState::Rtr, QpState::Rts].into_iter().try_for_each(|state| {
            self.advance(state, |attributes| {
                if let Some(limits) = limits {
                    attributes.responder_resources = limits.responder_resources;
                    attributes.initiator_depth = limits.initiator_depth;
                }
            })
        })
    }

    fn advance(&self, state: QpState, adjust: impl FnOnce(&mut QpAttributes)) -> Result<()> {
        let Some(modify) = self.qp else { return Ok(()) };
        let (mut attributes, mask) = self.channel.qp_attributes(self.id, state)?;
        adjust(&mut attributes);
        modify(&attributes, mask)
    }

    fn enter(&self, state: QpState, zeroed: QpMask) -> Result<()> {
        let attributes = QpAttributes { state, ..QpAttributes::default() };
        self.qp.map_or(Ok(()), |modify| modify(&attributes, QpMask::STATE | zeroed))
    }

    fn failing_qp(&self, outcome: Result<()>) -> Result<()> {
        // The first failure is the one to report.
        outcome.inspect_err(|_| drop(self.abandon()))
    }
}

impl From<&Parameters> for ReadLimits {
    fn from(terms: &Parameters) -> Self {
        let &Parameters { responder_resources, initiator_depth, .. } = terms;
        Self { responder_resources, initiator_depth }
    }
}

impl From<&DeviceAttributes> for ReadLimits {
    fn from(device: &DeviceAttributes) -> Self {
        Self::saturating(device.max_responder_resources, device.max_initiator_depth)
    }
}

impl ReadLimits {
    /// The limits nearest to these that a connection can agree on.
    pub fn saturating(responder_resources: u32, initiator_depth: u32) -> Self {
        let narrow = |limit| u8::try_from(limit).unwrap_or(u8::MAX);
        Self {
            responder_resources: narrow(responder_resources),
            initiator_depth: narrow(initiator_depth),
        }
    }
}
