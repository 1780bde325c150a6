//! The byte stream over a connected QP.
//!
//! Each end has a receive ring of two halves. It announces a half when that is empty, by writing to a
//! table at its peer. The peer writes data straight into the half, and follows each write with a
//! [`Message`]. Credits bound the messages by the receives that are posted.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use adverb_sys::span::Span;
use adverb_verbs::{
    Destination, Error, Immediate, Operation, QpType, RemoteAddress, Result, Status, Token,
    Transport,
};
use zerocopy::{FromBytes, IntoBytes};

use super::mappings::Mappings;
use crate::device::Device;
use crate::options::{self, Options};
use crate::queue::{Queue, Sizes};
use crate::wire::{Buffer, Hello, Mapping, Message, decode_count, encode_count};
use crate::{routine, would_block};

/// The entries in the table of the peer's receive buffers.
const HALVES: usize = 2;
/// Receives for the messages that take no credit: credits themselves, and the ends of the stream.
const SPARE_RECEIVES: u32 = 8;
/// What one message can take of the send queue, beside its data. On iWARP it is two WQEs.
const MESSAGE_WQES: u32 = 2;
const MESSAGE_BYTES: usize = 64;
/// The stream is writable only when the send ring has this much room for data.
const LOW_WATER: usize = 2048;
const LONGEST_WRITE: usize = 64 << 10;

pub struct Connection {
    pub queue: Queue,
    peer: Peer,
    incoming: Incoming,
    outgoing: Outgoing,
    pub mappings: Mappings,
    pub is_readable: bool,
    pub is_writable: bool,
    /// Why nothing more can cross, once that is so: zero for a disconnection, or else an errno.
    pub end: Option<i32>,
    /// A [`Message::Shutdown`] or [`Message::Disconnect`] that waits for room.
    farewell: Option<Message>,
    messages: Vec<Message>,
}

/// What the peer's [`Hello`] said.
#[derive(Default)]
struct Peer {
    table: Buffer,
    is_big_endian: bool,
}

/// The receive ring. Its counts of bytes run from the start of the stream.
struct Incoming {
    /// Its offset in the exposed memory, behind the tables.
    start: usize,
    size: u64,
    announced: u64,
    arrived: u64,
    consumed: u64,
    /// How many messages the peer may have under way.
    window: u16,
    messages: u16,
    /// The value of `messages` when credits were last sent.
    credited: u16,
}

#[derive(Default)]
struct Outgoing {
    /// What is left of the halves that the peer has announced.
    buffers: VecDeque<Buffer>,
    /// The entry of the table that the peer will write next.
    next_entry: usize,
    messages: u16,
    limit: u16,
}

impl Connection {
    pub fn new(device: Arc<Device>, options: &Options, token: Token) -> Result<Self> {
        let (most, number) = (device.attributes.max_qp_wr, |name| options.number(name));
        let window = number(options::RQ_SIZE).min(most - SPARE_RECEIVES);
        let tables = HALVES * Buffer::LEN + number(options::MAPPINGS) as usize * Mapping::LEN;
        let (start, size) =
            (tables.next_multiple_of(64), u64::from(number(options::RECEIVE_BUFFER)));
        let sizes = Sizes {
            sends: number(options::SQ_SIZE).min(most),
            inline: number(options::INLINE),
            send_ring: number(options::SEND_BUFFER) as usize,
            receives: window + SPARE_RECEIVES,
            slot: if device.transport() == Transport::Iwarp { size_of::<u32>() } else { 0 },
            exposed: start + size as usize,
        };
        Ok(Self {
            queue: Queue::new(device, QpType::Rc, sizes, token)?,
            peer: Peer::default(),
            incoming: Incoming {
                start,
                size,
                announced: size / 2,
                arrived: 0,
                consumed: 0,
                window: window as u16,
                messages: 0,
                credited: 0,
            },
            outgoing: Outgoing::default(),
            mappings: Mappings::new(number(options::MAPPINGS)),
            is_readable: true,
            is_writable: true,
            end: None,
            farewell: None,
            messages: Vec::new(),
        })
    }

    /// This end's private data.
    pub fn hello(&self) -> Vec<u8> {
        let Incoming { start, size, window, .. } = self.incoming;
        let hello = Hello {
            version: Hello::VERSION,
            flags: Hello::HAS_MAPPINGS,
            credits: window.into(),
            reserved: [0; 3],
            mappings: encode_count(self.mappings.table_len()),
            table: self.queue.buffer(0, HALVES as u32).into(),
            buffer: self.queue.buffer(start, size as u32 / 2).into(),
        };
        hello.as_bytes().to_vec()
    }

    /// Takes the peer's private data.
    pub fn meet(&mut self, private_data: &[u8]) -> Result<()> {
        let hello = Hello::read_from_prefix(private_data).ok().map(|(hello, _)| hello);
        let hello = hello.filter(|it| it.version == Hello::VERSION);
        let hello = hello.ok_or_else(|| Error::new(libc::ENOTSUP, "the peer is not an rsocket"))?;
        let is_big_endian = hello.flags & Hello::BIG_ENDIAN != 0;
        self.peer = Peer { table: hello.table.into(), is_big_endian };
        self.outgoing.buffers.push_back(hello.buffer.into());
        (self.outgoing.next_entry, self.outgoing.limit) = (1, hello.credits.get());
        if hello.flags & Hello::HAS_MAPPINGS != 0 {
            self.mappings.allow(decode_count(hello.mappings));
        }
        Ok(())
    }

    /// Takes the completions, and sends the messages that are due. A failure ends the stream.
    pub fn progress(&mut self) {
        if self.end.is_none()
            && let Err(error) = self.take_completions().and_then(|()| self.send_due())
        {
            self.fail(&error);
        }
    }

    /// Whether a receive would return at once.
    pub fn can_receive(&self) -> bool {
        self.has_unread() || !self.is_readable
    }

    pub fn has_unread(&self) -> bool {
        self.incoming.arrived > self.incoming.consumed
    }

    /// Whether a send would take a byte.
    pub fn can_send(&self) -> bool {
        self.is_writable
            && self.has_room_for_data()
            && self.outgoing.has_credit()
            && !self.outgoing.buffers.is_empty()
            && !self.mappings.has_unannounced()
    }

    /// Whether the peer has all that was sent, or never will.
    pub fn is_drained(&self) -> bool {
        self.end.is_some() || self.farewell.is_none() && self.queue.is_idle()
    }

    /// Sends as much as there is room for, which may be nothing.
    pub fn send(&mut self, mut data: Span<'_>) -> Result<usize> {
        let total = data.len();
        while !data.is_empty() && self.can_send() {
            let (room, buffer) = (self.room(), &mut self.outgoing.buffers[0]);
            let (now, later) = data.split_at(data.len().min(room).min(buffer.length as usize));
            let target = buffer.at(0);
            buffer.address += now.len() as u64;
            buffer.length -= now.len() as u32;
            self.outgoing.buffers.pop_front_if(|buffer| buffer.length == 0);
            self.outgoing.messages = self.outgoing.messages.wrapping_add(1);
            self.post(Message::Data(now.len() as u32), target, now)?;
            data = later;
        }
        Ok(total - data.len())
    }

    /// Writes to the peer's mappings from `offset`. It stops where there is none.
    pub fn write_mapped(&mut self, mut data: Span<'_>, mut offset: u64) -> Result<usize> {
        let total = data.len();
        while let Some((target, length)) = self.mappings.find(offset).filter(|_| !data.is_empty()) {
            if !self.has_room_for_data() {
                return if data.len() == total {
                    Err(would_block())
                } else {
                    Ok(total - data.len())
                };
            }
            let (now, later) = data.split_at(data.len().min(self.room()).min(length));
            self.queue.post(Operation::Write(target), now, Destination::Connected)?;
            (data, offset) = (later, offset + now.len() as u64);
        }
        Ok(total - data.len())
    }

    /// Copies what has arrived, less its first `skip` bytes, and leaves it there.
    pub fn peek(&self, skip: usize, into: Span<'_>) -> usize {
        let Incoming { start, size, arrived, consumed, .. } = self.incoming;
        let from = consumed + skip as u64;
        let length = into.len().min((arrived - from) as usize);
        let offset = (from % size) as usize;
        let (first, second) = into.part(0, length).split_at(length.min(size as usize - offset));
        first.copy_from(self.queue.exposed(start + offset, first.len()));
        second.copy_from(self.queue.exposed(start, second.len()));
        length
    }

    /// Drops bytes that have been read, and gives their room back to the peer.
    pub fn consume(&mut self, length: usize) {
        self.incoming.consumed += length as u64;
        if self.end.is_none()
            && let Err(error) = self.send_due()
        {
            self.fail(&error);
        }
    }

    /// Ends either direction, or both.
    pub fn shut_down(&mut self, reading: bool, writing: bool) {
        let was = (self.is_readable, self.is_writable);
        self.is_readable &= !reading;
        self.is_writable &= !writing;
        if !self.is_writable && was != (self.is_readable, self.is_writable) {
            self.farewell =
                Some(if self.is_readable { Message::Shutdown } else { Message::Disconnect });
        }
        self.progress();
    }

    /// Has the NIC find out whether the peer is still there.
    pub fn probe(&mut self) {
        self.progress();
        if self.end.is_none() && self.has_room_for_message() {
            let nothing = Operation::Write(RemoteAddress::default());
            let posted = self.queue.post(nothing, Span::from(&mut [][..]), Destination::Connected);
            posted.unwrap_or_else(|error| self.fail(&error));
        }
    }

    /// Takes what came before the peer disconnected, and sends nothing more.
    pub fn take_last(&mut self) {
        // A request that has failed since then is no news.
        let _ = self.take_completions();
        self.finish(0);
    }

    /// Notes that nothing more can cross. What has arrived can still be read.
    pub fn finish(&mut self, errno: i32) {
        (self.is_readable, self.is_writable) = (false, false);
        self.end.get_or_insert(errno);
    }

    fn fail(&mut self, error: &Error) {
        if !error.is_routine() {
            log::warn!("an rsocket has failed: {error}");
        }
        self.finish(libc::EIO);
    }

    fn take_completions(&mut self) -> Result<()> {
        let mut messages = std::mem::take(&mut self.messages);
        let status = self.queue.poll(|completion, slot| {
            let word = match completion.immediate() {
                Some(immediate) => Some(immediate.value()),
                None => (!slot.is_empty()).then(|| u32::from_le_bytes(slot.to_array())),
            };
            messages.extend(word.and_then(Message::decode));
        })?;
        let taken = messages.drain(..).try_for_each(|message| self.take(message));
        self.messages = messages;
        match status {
            Status::Success => {}
            // The NIC has flushed the QP because the peer has gone.
            Status::Flushed => self.finish(0),
            // The NIC has given the explanation.
            _ => return Err(routine(libc::EIO)),
        }
        taken
    }

    fn take(&mut self, message: Message) -> Result<()> {
        let incoming = &mut self.incoming;
        match message {
            Message::Data(length) if incoming.arrived + u64::from(length) > incoming.announced => {
                return Err(Error::new(libc::EIO, "the peer sent more than there was room for"));
            }
            Message::Data(length) => {
                incoming.arrived += u64::from(length);
                incoming.messages = incoming.messages.wrapping_add(1);
            }
            Message::Mapped(index) => {
                incoming.messages = incoming.messages.wrapping_add(1);
                let (queue, table) = (&self.queue, HALVES * Buffer::LEN);
                let entry = |at| queue.exposed(table + at * Mapping::LEN, Mapping::LEN).to_array();
                self.mappings.learn(index.into(), |at| Mapping::from_bytes(entry(at)));
            }
            Message::Credits(limit) => {
                self.outgoing.limit = limit;
                self.take_buffer();
            }
            Message::Shutdown if self.is_writable => self.is_readable = false,
            Message::Shutdown | Message::Disconnect => self.finish(0),
        }
        Ok(())
    }

    /// Takes the next entry of the table, if the peer has written it. Its length lands last.
    fn take_buffer(&mut self) {
        let entry = self.queue.exposed(self.outgoing.next_entry * Buffer::LEN, Buffer::LEN);
        let key_and_length = entry.part(8, 8).word().expect("the table is aligned");
        if key_and_length.load(Acquire) >> 32 != 0 {
            self.outgoing.buffers.push_back(Buffer::from_bytes(entry.to_array()));
            self.outgoing.next_entry = (self.outgoing.next_entry + 1) % HALVES;
            entry.zero();
        }
    }

    fn send_due(&mut self) -> Result<()> {
        while self.end.is_none() && self.has_room_for_message() {
            if let Some(farewell) = self.farewell.take() {
                self.post(farewell, RemoteAddress::default(), Span::from(&mut [][..]))?;
            } else if self.is_readable && self.incoming.owes_credits() {
                self.send_credits()?;
            } else if self.is_writable
                && self.outgoing.has_credit()
                && let Some((index, mapping)) = self.mappings.next_unannounced()
            {
                self.announce(index, mapping)?;
            } else {
                break;
            }
        }
        Ok(())
    }

    fn send_credits(&mut self) -> Result<()> {
        let (incoming, Peer { table, is_big_endian }) = (&mut self.incoming, &self.peer);
        let credits = Message::Credits(incoming.messages.wrapping_add(incoming.window));
        incoming.credited = incoming.messages;
        if !incoming.has_empty_half() {
            return self.post(credits, RemoteAddress::default(), Span::from(&mut [][..]));
        }
        let half = incoming.size / 2;
        let offset = incoming.start + (incoming.announced % incoming.size) as usize;
        let entry = incoming.announced / half % u64::from(table.length.max(1));
        incoming.announced += half;
        let mut bytes = self.queue.buffer(offset, half as u32).to_bytes(*is_big_endian);
        self.post(credits, table.at(entry * Buffer::LEN as u64), Span::from(&mut bytes[..]))
    }

    /// Writes a mapping to the peer's table of them, which follows its table of buffers.
    fn announce(&mut self, index: u16, mapping: Mapping) -> Result<()> {
        let Peer { table, is_big_endian } = self.peer;
        let offset = table.length as usize * Buffer::LEN + usize::from(index) * Mapping::LEN;
        let mut bytes = mapping.to_bytes(is_big_endian);
        self.outgoing.messages = self.outgoing.messages.wrapping_add(1);
        self.post(Message::Mapped(index), table.at(offset as u64), Span::from(&mut bytes[..]))
    }

    /// Writes `payload` to `target`, and tells the peer. iWARP has no immediate data.
    fn post(&mut self, message: Message, target: RemoteAddress, payload: Span<'_>) -> Result<()> {
        let (word, to) = (message.encode(), Destination::Connected);
        if self.queue.device.transport() != Transport::Iwarp {
            let write = Operation::WriteWithImmediate(target, Immediate::from_value(word));
            return self.queue.post(write, payload, to);
        }
        if !payload.is_empty() {
            self.queue.post(Operation::Write(target), payload, to)?;
        }
        self.queue.post(Operation::Send, Span::from(&mut word.to_le_bytes()[..]), to)
    }

    fn has_room_for_message(&self) -> bool {
        self.queue.free_wqes() >= MESSAGE_WQES && self.queue.free_bytes() >= MESSAGE_BYTES
    }

    /// Data leaves room for two other messages, so that credits can always be returned.
    fn has_room_for_data(&self) -> bool {
        self.queue.free_wqes() >= 3 * MESSAGE_WQES
            && self.queue.free_bytes() >= LOW_WATER + 3 * MESSAGE_BYTES
    }

    /// The most data that one write can carry now.
    fn room(&self) -> usize {
        let free = self.queue.free_bytes() - 3 * MESSAGE_BYTES;
        free.min(self.queue.bytes_to_wrap()).min(LONGEST_WRITE)
    }
}

impl Incoming {
    fn has_empty_half(&self) -> bool {
        self.announced + self.size / 2 <= self.consumed + self.size
    }

    fn owes_credits(&self) -> bool {
        self.has_empty_half() || self.messages.wrapping_sub(self.credited) >= self.window / 2
    }
}

impl Outgoing {
    fn has_credit(&self) -> bool {
        self.messages != self.limit
    }
}
