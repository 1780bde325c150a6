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

/// Extended reliable connection: like [`Rc`], but one way, from a `Qp<Xrc>` through an
/// [`XrcTarget`](crate::XrcTarget) to any of the shared receive queues of its domain.
#[derive(Debug)]
pub enum Xrc {}

impl Ud {
    /// The room that a receive gives to the route header. A buffer's contents leave it out.
    pub const HEADER: usize = RouteHeader::LEN;
}

/// [`Rc`], [`Uc`], [`Ud`] or [`Xrc`].
pub trait Transport: Sealed + Send + Sync + 'static {
    /// The type of its queue pairs.
    const KIND: QpType;
}

/// A transport whose queue pairs have one peer: [`Rc`], [`Uc`] or [`Xrc`].
#[diagnostic::on_unimplemented(message = "`{Self}` is not a connected transport")]
pub trait Connected: Transport {}

/// A transport that has reads and atomics: [`Rc`] or [`Xrc`].
#[diagnostic::on_unimplemented(message = "`{Self}` has no reads or atomics")]
pub trait Reliable: Connected {}

/// A transport whose queue pairs take receives: [`Rc`], [`Uc`] or [`Ud`].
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
    Rc = Rc: Connected, Reliable, Receiving;
    Uc = Uc: Connected, Receiving;
    Ud = Ud: Receiving;
    Xrc = XrcSend: Connected, Reliable;
}
