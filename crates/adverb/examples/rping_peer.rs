//! Speaks the protocol of rdma-core's `rping`, so that either side can be that program.
//!
//! In each round the client names a source, which the server reads, and then a sink, to which the
//! server writes the same bytes. The server answers each with a message that means "go on".
#![forbid(unsafe_code)]

mod common;

use adverb::verbs::Key;
use adverb::{
    Access, Completion, CompletionQueue, Device, Domain, Listener, Qp, Rc, Remote, Request,
};
use anyhow::{Context, Result, ensure};
use clap::Parser;
use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const ROUNDS: usize = 10;
const MESSAGE: usize = size_of::<Place>();

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Place {
    address: U64,
    key: U32,
    len: U32,
}

struct End {
    domain: Domain,
    qp: Qp<Rc>,
    sent: CompletionQueue,
    received: CompletionQueue,
}

fn main() -> Result<()> {
    common::Sides::parse().run(&[], server, client)
}

fn server(device: &Device, mut listener: Listener) -> Result<()> {
    let mut end = End::new(device)?;
    listener.wait()?.accept(&mut end.qp, &[])?;
    let mut rounds = 0;
    while let Some(source) = end.next_place()? {
        let read = end.run(Request::read(end.domain.buffer(source.len as usize)?, source))?;
        end.run(Request::send(&[0; MESSAGE]))?;

        let sink = end.next_place()?.context("the client left in the middle of a round")?;
        end.run(Request::write(read.into_buffer().context("a read lost its buffer")?, sink))?;
        end.run(Request::send(&[0; MESSAGE]))?;
        rounds += 1;
    }
    println!("served {rounds} pings");
    Ok(())
}

fn client(device: &Device, address: &str) -> Result<()> {
    let mut end = End::new(device)?;
    let source = end.domain.shared_memory(64, Access::REMOTE_READ)?;
    let sink = end.domain.shared_memory(64, Access::REMOTE_WRITE)?;
    end.qp.dial(address, &[])?;
    for round in 0..ROUNDS {
        // The C server takes it for a string, and echoes up to its terminator.
        source.write(0, format!("{:.<63}\0", format!("rust-ping-{round}")).as_bytes());
        for Remote { address, len, key } in [source.remote(), sink.remote()] {
            let place =
                Place { address: address.into(), key: key.0.into(), len: (len as u32).into() };
            end.run(Request::send(place.as_bytes()))?;
            end.next_place()?.context("the server left")?;
        }
        ensure!(sink.to_vec() == source.to_vec(), "ping {round} came back changed");
    }
    println!("{ROUNDS} pings came back unchanged");
    Ok(())
}

impl End {
    fn new(device: &Device) -> Result<Self> {
        let (domain, sent, received) =
            (device.domain()?, device.completion_queue()?, device.completion_queue()?);
        let mut qp = domain.qp_builder().receive_on(&received).build(&sent)?;
        qp.receive(domain.buffer(MESSAGE)?)?;
        Ok(Self { domain, qp, sent, received })
    }

    fn run(&mut self, request: Request<'_, Rc>) -> Result<Completion> {
        self.qp.post(request)?;
        Ok(self.sent.wait()?)
    }

    /// The peer's next message, or `None` if it has disconnected.
    fn next_place(&mut self) -> Result<Option<Remote>> {
        let message = match self.received.wait() {
            Err(error) if error.is_flushed() => return Ok(None),
            other => other?.into_buffer().context("a receive lost its buffer")?,
        };
        let Place { address, key, len } =
            Place::read_from_bytes(&message).ok().context("a message is too short")?;
        self.qp.receive(message)?;
        Ok(Some(Remote { address: address.get(), len: len.get().into(), key: Key(key.get()) }))
    }
}
