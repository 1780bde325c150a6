//! A key-value store whose lookups never involve the server: the client reads its table itself.
//!
//! The table is open-addressed. A read can race with an update, so each slot has a checksum, and
//! the client reads again if that is wrong. Updates are messages, which the server carries out.
#![forbid(unsafe_code)]

mod common;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use adverb::{
    Access, Buffer, CompletionQueue, Device, Listener, Qp, Rc, Remote, Request, SharedMemory,
};
use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

const SLOTS: usize = 4096;
const SLOT_SIZE: usize = size_of::<Slot>();

/// A slot of all zeros is empty, so zero is not a key.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Slot {
    key: u64,
    value: [u8; 48],
    checksum: u64,
}

fn main() -> Result<()> {
    common::Sides::parse().run(&[], server, client)
}

fn server(device: &Device, mut listener: Listener) -> Result<()> {
    let (domain, mut cq) = (device.domain()?, device.completion_queue()?);
    let table = domain.shared_memory(SLOTS * SLOT_SIZE, Access::REMOTE_READ)?;
    let mut qp = domain.qp::<Rc>(&cq)?;
    qp.receive(domain.buffer(SLOT_SIZE)?)?;
    listener.wait()?.accept(&mut qp, &table.remote().to_bytes())?;
    loop {
        let update = match cq.wait() {
            Err(error) if error.is_flushed() => return Ok(()),
            other => other?.into_buffer(),
        };
        if let Some(update) = update {
            let stored = store(&table, &Slot::parse(&update)?);
            qp.receive(update)?;
            qp.send(&[u8::from(stored)])?;
        }
    }
}

/// Returns false if the table is full.
fn store(table: &SharedMemory, new: &Slot) -> bool {
    let is_its_place = |&offset: &usize| {
        let mut slot = Slot::new_zeroed();
        table.read(offset, slot.as_mut_bytes());
        slot.key == 0 || slot.key == new.key
    };
    probes(new.key)
        .find(is_its_place)
        .inspect(|&offset| table.write(offset, new.as_bytes()))
        .is_some()
}

fn client(device: &Device, address: &str) -> Result<()> {
    let value = |key: u64, version: u8| [key as u8 ^ version; 48];
    let mut store = Client::dial(device, address)?;
    for key in 1..=2000 {
        store.put(key, value(key, 0))?;
    }
    for key in (1..=2000).step_by(2) {
        store.put(key, value(key, 1))?;
    }
    for key in 1..=3000 {
        let expected = (key <= 2000).then(|| value(key, key as u8 % 2));
        ensure!(store.get(key)? == expected, "key {key} has the wrong value");
    }
    println!("3000 lookups were right, and took {} one-sided reads", store.reads);
    Ok(())
}

struct Client {
    qp: Qp<Rc>,
    cq: CompletionQueue,
    table: Remote,
    /// Those that are not in a queue.
    buffers: Vec<Buffer>,
    reads: u64,
}

impl Client {
    fn dial(device: &Device, address: &str) -> Result<Self> {
        let (domain, cq) = (device.domain()?, device.completion_queue()?);
        let mut qp = domain.qp::<Rc>(&cq)?;
        let table = Remote::from_bytes(&qp.dial(address, &[])?)?;
        let buffers = vec![domain.buffer(SLOT_SIZE)?, domain.buffer(SLOT_SIZE)?];
        Ok(Self { qp, cq, table, buffers, reads: 0 })
    }

    fn put(&mut self, key: u64, value: [u8; 48]) -> Result<()> {
        ensure!(key != 0, "zero is not a key");
        let (mut update, answer) = (self.buffer()?, self.buffer()?);
        update.copy_from_slice(Slot { key, value, checksum: hash((key, value)) }.as_bytes());
        self.qp.receive(answer)?;
        self.qp.send(update)?;
        for _ in 0..2 {
            let done = self.cq.wait()?;
            ensure!(!done.is_receive() || done.bytes() == [1], "the table is full");
            self.buffers.extend(done.into_buffer());
        }
        Ok(())
    }

    fn get(&mut self, key: u64) -> Result<Option<[u8; 48]>> {
        for offset in probes(key) {
            match self.read(offset)? {
                Slot { key: 0, .. } => break,
                slot if slot.key == key => return Ok(Some(slot.value)),
                _ => {}
            }
        }
        Ok(None)
    }

    fn read(&mut self, offset: usize) -> Result<Slot> {
        for _ in 0..1000 {
            let buffer = self.buffer()?;
            self.qp.post(Request::read(buffer, self.table.at(offset as u64)))?;
            self.reads += 1;
            let done = self.cq.wait()?;
            let slot = Slot::parse(done.bytes())?;
            self.buffers.extend(done.into_buffer());
            if slot.key == 0 || slot.checksum == hash((slot.key, slot.value)) {
                return Ok(slot);
            }
        }
        bail!("the slot at {offset} stays torn")
    }

    fn buffer(&mut self) -> Result<Buffer> {
        let mut buffer = self.buffers.pop().context("an earlier request failed")?;
        buffer.set_len(SLOT_SIZE);
        Ok(buffer)
    }
}

impl Slot {
    fn parse(bytes: &[u8]) -> Result<Self> {
        Self::read_from_bytes(bytes).ok().context("a slot has the wrong size")
    }
}

/// The offsets at which `key` may lie, in order.
fn probes(key: u64) -> impl Iterator<Item = usize> {
    let home = hash(key) as usize % SLOTS;
    (home..home + SLOTS).map(|index| index % SLOTS * SLOT_SIZE)
}

fn hash(value: impl std::hash::Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}
