//! Bounces a counter between two processes, and prints how long that takes.
#![forbid(unsafe_code)]

mod common;

use std::time::Instant;

use adverb::{Buffer, CompletionQueue, Device, Listener, Rc};
use anyhow::{Result, ensure};
use clap::Parser;

const ROUNDS: u64 = 5_000;

fn main() -> Result<()> {
    common::Sides::parse().run(&[], server, client)
}

fn server(device: &Device, mut listener: Listener) -> Result<()> {
    let (domain, mut cq) = (device.domain()?, device.completion_queue()?);
    let mut qp = domain.qp::<Rc>(&cq)?;
    qp.receive_all([domain.buffer(8)?, domain.buffer(8)?])?;
    listener.wait()?.accept(&mut qp, &[])?;
    loop {
        let ping = match next_message(&mut cq) {
            // The client has gone, so the receive that waited for it came back unused.
            Err(error) if error.is_flushed() => return Ok(()),
            other => other?,
        };
        // A short slice is copied as it is posted, so the buffer is free at once.
        qp.send(&ping[..])?;
        qp.receive(ping)?;
    }
}

fn client(device: &Device, address: &str) -> Result<()> {
    let (domain, mut cq) = (device.domain()?, device.completion_queue()?);
    let mut qp = domain.qp::<Rc>(&cq)?;
    qp.receive(domain.buffer(8)?)?;
    qp.dial(address, &[])?;

    let start = Instant::now();
    for round in 0..ROUNDS {
        qp.send(&round.to_le_bytes())?;
        let pong = next_message(&mut cq)?;
        ensure!(*pong == round.to_le_bytes(), "round {round} came back as {:?}", &pong[..]);
        qp.receive(pong)?;
    }
    println!("{ROUNDS} round trips, {:.2?} each", start.elapsed() / ROUNDS as u32);
    Ok(())
}

/// Passes over the completions of sends, which had no buffer.
fn next_message(cq: &mut CompletionQueue) -> adverb::Result<Buffer> {
    loop {
        if let Some(message) = cq.wait()?.into_buffer() {
            return Ok(message);
        }
    }
}
