//! Queue pairs that have no queues: XRC targets, and those for RSS.

use adverb_uverbs::abi::{self, Command};
use adverb_verbs::provider::QueuePair;
use adverb_verbs::{
    Batch, Error, EventsDelivered, FlowId, FlowRule, PostError, QpAttributes, QpCapacities, QpMask,
    QpNumber, QpSpec, QpType, RecvRequest, Result, SendRequest, Token, XrcdId,
};

use super::context::Line;
use super::lifetime::Lifetime;
use super::qp::modification;
use super::steering::create_flow;
use super::{Creation, Driver, DriverContext, Extras};

pub(super) struct BareQp {
    line: Line,
    handle: u32,
    number: QpNumber,
    query: QpMask,
    lifetime: Lifetime,
}

impl BareQp {
    pub(super) fn new<D: Driver>(context: &DriverContext<D>, created: abi::QpCreated) -> Self {
        let (line, number) = (context.line.clone(), QpNumber(created.number));
        Self {
            line,
            handle: created.handle,
            number,
            query: D::QUERY,
            lifetime: Lifetime::new("QP"),
        }
    }

    pub(super) fn create_target<D: Driver>(
        context: &DriverContext<D>,
        spec: &QpSpec,
    ) -> Result<Self> {
        D::EXTRAS.check(Extras::XRC, true)?;
        let xrcd = spec.xrcd.ok_or_else(|| Error::invalid("an XRC target needs an XRC domain"))?;
        let (created, ()) = Creation::run(
            context.channel(),
            abi::CreateQp {
                token: spec.token.0,
                pd: xrcd.0,
                kind: spec.kind as u8,
                ..Default::default()
            },
            |creation| context.driver.create_xrc_target(creation),
            |created| abi::DestroyQp { handle: created.handle, reserved: 0 },
        )?;
        Ok(Self::new(context, created))
    }

    pub(super) fn open_target<D: Driver>(
        context: &DriverContext<D>,
        xrcd: XrcdId,
        number: QpNumber,
        token: Token,
    ) -> Result<Self> {
        let kind = QpType::XrcRecv as u8;
        let request =
            abi::OpenQp { token: token.0, xrcd: xrcd.0, number: number.0, kind, reserved: [0; 7] };
        Ok(Self::new(context, context.channel().call(&request)?))
    }

    fn call<C: Command>(&self, request: &C) -> Result<C::Response> {
        self.lifetime.check()?;
        self.line.channel.call(request)
    }
}

impl QueuePair for BareQp {
    fn number(&self) -> QpNumber {
        self.number
    }

    fn capacities(&self) -> QpCapacities {
        QpCapacities::default()
    }

    fn query(&self) -> Result<QpAttributes> {
        Ok((&self.call(&abi::QueryQp { handle: self.handle, mask: self.query.bits() })?).into())
    }

    fn modify(&self, attributes: &QpAttributes, mask: QpMask) -> Result<()> {
        self.call(&modification(self.handle, attributes, mask)?)
    }

    unsafe fn post_send(&self, _: &[SendRequest<'_>], _: Batch) -> Result<(), PostError> {
        Err(Error::invalid("a QP of this type has no send queue").into())
    }

    unsafe fn post_recv(&self, _: &[RecvRequest<'_>], _: Batch) -> Result<(), PostError> {
        Err(Error::invalid("a QP of this type has no receive queue").into())
    }

    fn create_flow(&self, rule: &FlowRule) -> Result<FlowId> {
        self.lifetime.check()?;
        create_flow(&self.line, self.handle, rule)
    }

    fn destroy(&self) -> Result<EventsDelivered> {
        let request = abi::DestroyQp { handle: self.handle, reserved: 0 };
        let asynchronous = self.lifetime.end(|| self.line.channel.call(&request))?;
        Ok(EventsDelivered { completion: 0, asynchronous })
    }
}
