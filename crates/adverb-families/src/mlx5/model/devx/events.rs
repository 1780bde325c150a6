//! The channels on which a program hears of events, and of the answers to its queries.

use std::collections::HashMap;
use std::os::fd::{BorrowedFd, IntoRawFd, RawFd};

use adverb_sys::descriptor::KeptFd;
use adverb_uverbs::layouts;
use adverb_verbs::{Error, EventKind, Result, ensure};
use zerocopy::big_endian::U32;

use crate::mlx5::methods::{OMITS_DATA, Subscribe};
use crate::model::Pipe;

const COMPLETION: u8 = 0x00;
const CQ_ERROR: u8 = 0x04;
const PORT_CHANGE: u8 = 0x09;
/// The types of event of an object, from `is_legacy_obj_event_num`.
const AFFILIATED: [u16; 15] = [0, 1, 2, 3, 4, 5, 7, 0x10, 0x11, 0x12, 0x13, 0x14, 0x18, 0x1c, 0x1d];
const MOST_TYPES: usize = 16;
/// The syndrome of a CQ's error.
const OVERRUN: u32 = 1;
/// The file system that eventfds are in.
const ANONYMOUS_INODES: u32 = 0x0904_1934;

layouts! {
    /// An entry of an event queue.
    Eqe[64] {
        reserved: u8, kind: u8, padding: u8, subtype: u8, unused: [u32; 7], data: [U32; 7], owner: u32,
    }
    /// What a channel that does not omit the data gives for each event.
    Record[72] { cookie: u64, eqe: Eqe }
}

impl Eqe {
    pub fn completion(cq: u32) -> Self {
        Self::new(COMPLETION, [0, 0, 0, 0, 0, 0, cq])
    }

    /// That of the queue with this `number`, which is of a `queue_type` if it is no CQ.
    pub fn of_queue(kind: EventKind, queue_type: u8, number: u32) -> Option<Self> {
        let kind = match kind {
            EventKind::CqError => {
                return Some(Self::new(CQ_ERROR, [number, 0, OVERRUN, 0, 0, 0, 0]));
            }
            EventKind::PathMigrated => 0x01,
            EventKind::Established => 0x02,
            EventKind::SqDrained => 0x03,
            EventKind::QpFatal => 0x05,
            EventKind::PathMigrationError => 0x07,
            EventKind::QpRequestError => 0x10,
            EventKind::QpAccessError => 0x11,
            EventKind::SrqError => 0x12,
            EventKind::LastRequestReached => 0x13,
            EventKind::SrqLimitReached => 0x14,
            _ => return None,
        };
        Some(Self::new(kind, [0, 0, 0, 0, 0, u32::from(queue_type) << 24, number]))
    }

    pub fn of_port(kind: EventKind, port: u8) -> Option<Self> {
        let subtype = match kind {
            EventKind::PortError => 1,
            EventKind::PortActive => 4,
            EventKind::LidChange => 6,
            EventKind::PkeyChange => 7,
            EventKind::GidChange => 8,
            EventKind::ClientReregister => 9,
            _ => return None,
        };
        Some(Self { subtype, ..Self::new(PORT_CHANGE, [0, 0, u32::from(port) << 28, 0, 0, 0, 0]) })
    }

    fn new(kind: u8, data: [u32; 7]) -> Self {
        Self { kind, data: data.map(U32::new), ..Self::default() }
    }
}

/// Both kinds of channel, by the program's file descriptors.
#[derive(Default)]
pub struct Channels {
    events: HashMap<RawFd, EventChannel>,
    answers: HashMap<RawFd, Pipe<u64>>,
}

struct EventChannel {
    records: Records,
    /// By the handle of their object, which those for the device's events lack.
    subscriptions: HashMap<Option<u32>, Vec<Subscription>>,
}

enum Records {
    Cookies(Pipe<u64>),
    Whole(Pipe<Record>),
}

struct Subscription {
    kind: u16,
    cookie: u64,
    /// The eventfd that counts its events, which the channel then does not get.
    counter: Option<KeptFd>,
    has_fired: bool,
}

impl Channels {
    pub fn create_for_events(&mut self, flags: u32) -> Result<RawFd> {
        ensure!(flags & !OMITS_DATA == 0, "flags cannot be {flags:#x}");
        self.events.retain(|_, channel| !channel.records.is_abandoned());
        let (records, reader) = match flags {
            OMITS_DATA => Pipe::new().map(|(pipe, reader)| (Records::Cookies(pipe), reader))?,
            _ => Pipe::new().map(|(pipe, reader)| (Records::Whole(pipe), reader))?,
        };
        let reader = reader.into_raw_fd();
        self.events.insert(reader, EventChannel { records, subscriptions: HashMap::new() });
        Ok(reader)
    }

    pub fn create_for_answers(&mut self) -> Result<RawFd> {
        self.answers.retain(|_, pipe| !pipe.is_abandoned());
        let (pipe, reader) = Pipe::new()?;
        let reader = reader.into_raw_fd();
        self.answers.insert(reader, pipe);
        Ok(reader)
    }

    /// Follows the handler of `MLX5_IB_METHOD_DEVX_SUBSCRIBE_EVENT`, once the object is known.
    pub fn subscribe(&mut self, method: &Subscribe) -> Result<()> {
        let Subscribe { channel, object, counter, cookie, .. } = *method;
        let found = self.events.get_mut(&channel).filter(|it| !it.records.is_abandoned());
        let channel = found.ok_or_else(|| unknown_channel(channel))?;
        ensure!(counter.is_none() || cookie.is_none(), "an eventfd takes no cookie");
        let (kinds, rest) = method.events.as_chunks();
        ensure!(
            rest.is_empty() && (1..=MOST_TYPES).contains(&kinds.len()),
            "a subscription has 1 to {MOST_TYPES} types of event, of 2 bytes each"
        );
        let subscription = |&kind| {
            let kind = u16::from_ne_bytes(kind);
            match object {
                Some(_) => ensure!(AFFILIATED.contains(&kind), "an object has no event {kind:#x}"),
                None => ensure!(kind == PORT_CHANGE.into(), "the event {kind:#x} needs an object"),
            }
            let counter = counter.map(keep_eventfd).transpose()?;
            Ok(Subscription { kind, cookie: cookie.unwrap_or(0), counter, has_fired: false })
        };
        let subscriptions = kinds.iter().map(subscription).collect::<Result<Vec<_>>>()?;
        channel.subscriptions.entry(object).or_default().extend(subscriptions);
        Ok(())
    }

    /// Tells those who have subscribed to this event of an object, or of the device.
    pub fn raise(&mut self, object: Option<u32>, eqe: Eqe) {
        for EventChannel { records, subscriptions } in self.events.values_mut() {
            let subscriptions = subscriptions.get_mut(&object).into_iter().flatten();
            for subscription in subscriptions.filter(|it| it.kind == eqe.kind.into()) {
                subscription.deliver(records, eqe);
            }
        }
    }

    /// Ends the subscriptions to an object, and takes back their cookies that are unread.
    pub fn forget(&mut self, object: u32) {
        for EventChannel { records, subscriptions } in self.events.values_mut() {
            let ended = subscriptions.remove(&Some(object)).unwrap_or_default();
            ended.iter().for_each(|subscription| subscription.withdraw(records));
        }
    }

    /// Returns whether every event has now reached its file descriptor.
    pub fn flush(&mut self) -> bool {
        self.events.values_mut().map(|channel| channel.records.flush()).filter(|&all| !all).count()
            == 0
    }

    /// Sends the `output` of the query `id`.
    pub fn answer(&self, channel: RawFd, id: u64, output: &[u8]) -> Result<()> {
        let pipe = self.answers.get(&channel).filter(|pipe| !pipe.is_abandoned());
        match pipe
            .ok_or_else(|| unknown_channel(channel))?
            .offer(&[&id.to_ne_bytes(), output].concat())
        {
            true => Ok(()),
            false => {
                Err(Error::new(libc::EAGAIN, "the channel is full of unread answers").routine())
            }
        }
    }
}

impl Subscription {
    /// Follows `dispatch_event_fd` and `deliver_event`, which queues a bare cookie only once.
    fn deliver(&mut self, records: &mut Records, eqe: Eqe) {
        if let Some(counter) = &self.counter {
            if !records.is_abandoned() {
                // It fails only when the count is full.
                let _ = rustix::io::write(counter, &1u64.to_ne_bytes());
            }
            return;
        }
        self.withdraw(records);
        self.has_fired = true;
        match records {
            Records::Cookies(pipe) => pipe.push(self.cookie),
            Records::Whole(pipe) => pipe.push(Record { cookie: self.cookie, eqe }),
        };
    }

    fn withdraw(&self, records: &mut Records) {
        if let (Records::Cookies(pipe), true) = (records, self.has_fired) {
            pipe.withdraw(|&cookie| cookie == self.cookie);
        }
    }
}

impl Records {
    fn flush(&mut self) -> bool {
        match self {
            Self::Cookies(pipe) => pipe.flush(),
            Self::Whole(pipe) => pipe.flush(),
        }
    }

    fn is_abandoned(&self) -> bool {
        match self {
            Self::Cookies(pipe) => pipe.is_abandoned(),
            Self::Whole(pipe) => pipe.is_abandoned(),
        }
    }
}

fn keep_eventfd(file: RawFd) -> Result<KeptFd> {
    let closed = || Error::new(libc::EBADF, format!("{file} is not an open file descriptor"));
    // SAFETY: it is not -1. If it is not open, the attempt to duplicate it fails.
    let borrowed =
        (file >= 0).then(|| unsafe { BorrowedFd::borrow_raw(file) }).ok_or_else(closed)?;
    let copy = borrowed.try_clone_to_owned();
    let copy = copy.map_err(|error| Error::system("keeping the eventfd", error))?;
    let is_anonymous =
        rustix::fs::fstatfs(&copy).is_ok_and(|it| it.f_type as u32 == ANONYMOUS_INODES);
    ensure!(is_anonymous, "file descriptor {file} is not an eventfd");
    Ok(copy.into())
}

fn unknown_channel(file: RawFd) -> Error {
    Error::new(libc::EBADF, format!("file descriptor {file} is no such channel of this context"))
}
