//! Asynchronous events.

use adverb_abi::verbs::*;
use adverb_verbs::{AsyncEvent, EventKind, Subject};

use super::{Context, Cq, Qp, Srq, Wq, enumerated};
use crate::edge::{Argument, Attempt, Handle, MinusOne, Out};

entry! {
    blocking fn ibv_get_async_event(
        context: Handle<Context>,
        event: Out<ibv_async_event>,
    ) -> MinusOne {
        let source = context.get().inner.events();
        let Some(next) = source.try_next()? else {
            context.lifeline.hold();
            return Ok(Attempt::Wait(source));
        };
        event.write(to_c(next));
        Ok(Attempt::Done(()))
    }

    fn ibv_ack_async_event(event: &ibv_async_event) {
        use EventKind::*;
        let kind = enumerated(EventKind::from_raw, event.event_type, "event_type")?;
        // SAFETY: the event came from `to_c`, and its queue lives until it is acknowledged.
        let acknowledged = unsafe {
            let queue = event.element.queue;
            match kind {
                CqError => &Handle::<Cq>::from_c(queue.cast(), "cq")?.get().async_events,
                SrqError | SrqLimitReached => {
                    &Handle::<Srq>::from_c(queue.cast(), "srq")?.get().async_events
                }
                WqFatal => &Handle::<Wq>::from_c(queue.cast(), "wq")?.get().async_events,
                QpFatal | QpRequestError | QpAccessError | Established | SqDrained
                | PathMigrated | PathMigrationError | LastRequestReached => {
                    &Handle::<Qp>::from_c(queue.cast(), "qp")?.get().async_events
                }
                DeviceFatal | PortActive | PortError | LidChange | PkeyChange | SmChange
                | ClientReregister | GidChange => return Ok(()),
            }
        };
        acknowledged.add(1);
        Ok(())
    }
}

fn to_c(event: AsyncEvent) -> ibv_async_event {
    let mut c = ibv_async_event { event_type: event.kind as u32, ..Default::default() };
    match event.subject {
        Subject::Cq(token) => c.element.queue = Handle::<Cq>::pointer_for(token).cast(),
        Subject::Qp(token) => c.element.queue = Handle::<Qp>::pointer_for(token).cast(),
        Subject::Srq(token) => c.element.queue = Handle::<Srq>::pointer_for(token).cast(),
        Subject::Wq(token) => c.element.queue = Handle::<Wq>::pointer_for(token).cast(),
        Subject::Port(port) => c.element.port_num = port.into(),
        Subject::Device => {}
    }
    c
}
