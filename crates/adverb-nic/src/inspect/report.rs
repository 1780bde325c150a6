//! What a process says about itself, and how that crosses to the inspector.

use adverb_verbs::{Failure, PortCounters, QpNumber, QpState, QpType, Status};

/// A record whose fields cross in the order in which they are declared.
macro_rules! records {
    ($($(#[$meta:meta])* pub struct $name:ident {
        $($(#[$field_meta:meta])* pub $field:ident: $type:ty,)+
    })+) => {$(
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub struct $name {
            $($(#[$field_meta])* pub $field: $type,)+
        }
        fields!($name { $($field),+ });
    )+};
}

macro_rules! fields {
    ($name:ident { $($field:tt),+ }) => {
        impl Portable for $name {
            fn put(&self, out: &mut Vec<u8>) {
                $(self.$field.put(out);)+
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                Some(Self { $($field: Portable::take(bytes)?),+ })
            }
        }
    };
}

records! {
    /// A process's use of the NIC at one moment.
    pub struct Report {
        /// The monotonic clock at that moment, in nanoseconds.
        pub time: u64,
        /// The name of its program.
        pub command: String,
        /// Its traffic since it joined the fabric. An access that it made directly in a peer's
        /// memory counts here as both sent and received.
        pub counters: PortCounters,
        /// Its regions and windows.
        pub memory_keys: u32,
        /// Its queue pairs.
        pub qps: Vec<QpReport>,
        /// Its latest failures, oldest first. Their queue pairs may be gone.
        pub failures: Vec<QpFailure>,
    }

    /// A queue pair at one moment.
    pub struct QpReport {
        /// Its address on the fabric.
        pub number: QpNumber,
        /// Its transport.
        pub kind: QpType,
        /// Its state.
        pub state: QpState,
        /// The queue pair that it is connected to.
        pub peer: Option<QpNumber>,
        /// The slots of its send queue that are taken.
        pub send_queue: Fill,
        /// The receives that wait for a message, in its own queue or its shared one.
        pub receive_queue: Fill,
        /// The unpolled completions where its sends complete.
        pub send_cq: Fill,
        /// The unpolled completions where its receives complete.
        pub receive_cq: Fill,
        /// The requests that its send queue has finished since it left RESET. It wraps.
        pub completed: u32,
        /// If its oldest request is being retried, the status that it gets if that is in vain.
        pub retrying: Option<Status>,
    }

    /// How full a queue is.
    #[derive(Copy)]
    pub struct Fill {
        /// The entries that it holds.
        pub used: u32,
        /// The most that it can.
        pub capacity: u32,
    }

    /// What began the flush of a queue pair.
    pub struct QpFailure {
        /// The queue pair.
        pub qp: QpNumber,
        /// The status, and why.
        pub failure: Failure,
    }
}

/// A value that crosses between processes of one machine.
pub trait Portable: Sized {
    fn put(&self, out: &mut Vec<u8>);

    /// Reads one from the front of `bytes`.
    fn take(bytes: &mut &[u8]) -> Option<Self>;

    fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.put(&mut bytes);
        bytes
    }
}

fields!(QpNumber { 0 });
fields!(Failure { status, reason });
fields!(PortCounters {
    sent_packets,
    sent_bytes,
    received_packets,
    received_bytes,
    out_of_buffer,
    qkey_violations,
    discarded
});

macro_rules! integers {
    ($($name:ty),+) => {$(
        impl Portable for $name {
            fn put(&self, out: &mut Vec<u8>) {
                out.extend(self.to_ne_bytes());
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                Some(Self::from_ne_bytes(bytes.split_off(..size_of::<Self>())?.try_into().ok()?))
            }
        }
    )+};
}
integers!(u8, u32, u64);

macro_rules! enumerations {
    ($($name:ty),+) => {$(
        impl Portable for $name {
            fn put(&self, out: &mut Vec<u8>) {
                out.push(*self as u8);
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                Self::from_raw(u8::take(bytes)?.into())
            }
        }
    )+};
}
enumerations!(QpType, QpState, Status);

fn put_all<T: Portable>(items: &[T], out: &mut Vec<u8>) {
    (items.len() as u32).put(out);
    items.iter().for_each(|item| item.put(out));
}

impl<T: Portable> Portable for Vec<T> {
    fn put(&self, out: &mut Vec<u8>) {
        put_all(self, out);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        (0..u32::take(bytes)?).map(|_| T::take(bytes)).collect()
    }
}

impl<T: Portable> Portable for Option<T> {
    fn put(&self, out: &mut Vec<u8>) {
        put_all(self.as_slice(), out);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        Some(Vec::take(bytes)?.pop())
    }
}

impl Portable for String {
    fn put(&self, out: &mut Vec<u8>) {
        put_all(self.as_bytes(), out);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        Self::from_utf8(Vec::take(bytes)?).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_round_trips_and_no_part_of_one_does() {
        let (qp, fill) = (QpNumber(7), Fill { used: 1, capacity: 2 });
        let failure = Failure { status: Status::RemoteAccess, reason: "why".into() };
        let report = Report {
            time: u64::MAX,
            command: "prögram".into(),
            counters: PortCounters { sent_bytes: 5, ..Default::default() },
            memory_keys: 3,
            qps: vec![QpReport {
                number: qp,
                kind: QpType::Rc,
                state: QpState::Rts,
                peer: Some(QpNumber(8)),
                send_queue: fill,
                receive_queue: fill,
                send_cq: fill,
                receive_cq: fill,
                completed: 9,
                retrying: None,
            }],
            failures: vec![QpFailure { qp, failure }],
        };
        let bytes = report.encode();
        assert_eq!(Report::take(&mut &bytes[..]), Some(report));
        assert!((0..bytes.len()).all(|len| Report::take(&mut &bytes[..len]).is_none()));
    }
}
