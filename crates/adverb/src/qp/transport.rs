//! The transports, as types, so that a queue pair offers only its own operations.

use adverb_verbs::{QpType, RouteHeader};

/// Reliable connection: sends, writes, reads and atomics, in order and acknowledged.
#[derive(Debug)]
pub enum Rc {}

/// Unreliable connection: sends and writes, which may be lost.
#[derive(Debug)]
pub enum Uc {}

/// Unreliable datagram: sends of one packet, to any queue pair or multicast group.
///
/// A receive needs [`Ud::HEADER`] bytes of capacity beyond the message.
#[derive(Debug)]
pub enum Ud {}

/// EFA's scalable reliable datagram: sends, writes and reads, to any queue pair. They are
/// acknowledged, but have no order, and one that fails does not end the queue pair.
///
/// Every request is signaled. EFA and the software NIC have it.
#[derive(Debug)]
pub enum Srd {}

/// Extended reliable connection: like [`Rc`], but one way, from a `Qp<Xrc>` through an
/// [`XrcTarget`](crate::XrcTarget) to any of the shared receive queues of its domain.
#[derive(Debug)]
pub enum Xrc {}

impl Ud {
    /// The room that a receive gives to the route header. A buffer's contents leave it out.
    pub const HEADER: usize = RouteHeader::LEN;
}

/// [`Rc`], [`Uc`], [`Ud`], [`Srd`] or [`Xrc`].
pub trait Transport: Sealed + Send + Sync + 'static {
    /// The type of its queue pairs.
    const KIND: QpType;
}

/// A transport whose queue pairs have one peer: [`Rc`], [`Uc`] or [`Xrc`].
#[diagnostic::on_unimplemented(message = "`{Self}` is not a connected transport")]
pub trait Connected: Transport {}

/// A transport whose requests each name their [`Route`](crate::Route): [`Ud`] or [`Srd`].
#[diagnostic::on_unimplemented(message = "`{Self}` is not a datagram transport")]
pub trait Datagram: Receiving {}

/// A transport whose requests are acknowledged, and retried: [`Rc`], [`Srd`] or [`Xrc`].
#[diagnostic::on_unimplemented(message = "`{Self}` does not retry")]
pub trait Acknowledged: Transport {}

/// A connected transport that has reads and atomics: [`Rc`] or [`Xrc`].
#[diagnostic::on_unimplemented(message = "`{Self}` is not a reliable connection")]
pub trait Reliable: Connected + Acknowledged {}

/// A transport whose queue pairs take receives: [`Rc`], [`Uc`], [`Ud`] or [`Srd`].
#[diagnostic::on_unimplemented(message = "a `{Self}` queue pair takes no receives")]
pub trait Receiving: Transport {}

pub trait Sealed {}

macro_rules! transports {
    ($($name:ident = $kind:ident: $($ability:ident),+;)+) => {$(
        impl Sealed for $name {}
        impl Transport for $name {
            const KIND: QpType = QpType::$kind;
        }
        $(impl $ability for $name {})+
    )+};
}

transports! {
    Rc = Rc: Connected, Acknowledged, Reliable, Receiving;
    Uc = Uc: Connected, Receiving;
    Ud = Ud: Datagram, Receiving;
    Srd = Srd: Datagram, Acknowledged, Receiving;
    Xrc = XrcSend: Connected, Acknowledged, Reliable;
}
