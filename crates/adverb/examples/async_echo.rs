//! An echo server with a task for each client, and clients that talk to it all at once.
#![forbid(unsafe_code)]

mod common;

use adverb::{Device, Domain, Incoming, Listener, Rc};
use anyhow::{Result, ensure};
use clap::Parser;
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinSet;

const CLIENTS: usize = 16;
const MESSAGES: usize = 100;

fn main() -> Result<()> {
    common::Sides::parse().run(
        &[],
        |device, listener| runtime()?.block_on(server(device, listener)),
        |device, address| runtime()?.block_on(clients(device, address)),
    )
}

fn runtime() -> Result<Runtime> {
    Ok(Builder::new_current_thread().enable_all().build()?)
}

async fn server(device: &Device, mut listener: Listener) -> Result<()> {
    let (domain, mut tasks) = (device.domain()?, JoinSet::new());
    for _ in 0..CLIENTS {
        tasks.spawn(echo(domain.clone(), listener.wait_async().await?));
    }
    tasks.join_all().await.into_iter().collect()
}

/// Each buffer goes in as a receive, out as a send, and in again, and is never copied.
async fn echo(domain: Domain, client: Incoming) -> Result<()> {
    let mut cq = domain.device().completion_queue()?;
    let mut qp = domain.qp::<Rc>(&cq)?;
    qp.receive_all([domain.buffer(4096)?, domain.buffer(4096)?])?;
    client.accept_async(&mut qp, &[]).await?;
    loop {
        let done = match cq.wait_async().await {
            Err(error) if error.is_flushed() => return Ok(()),
            other => other?,
        };
        match (done.is_receive(), done.into_buffer()) {
            (true, Some(message)) => qp.send(message)?,
            (false, Some(spent)) => qp.receive(spent)?,
            (_, None) => unreachable!("every request had a buffer"),
        }
    }
}

async fn clients(device: &Device, address: &str) -> Result<()> {
    let domain = device.domain()?;
    let tasks: JoinSet<_> =
        (0..CLIENTS).map(|name| talk(domain.clone(), address.to_owned(), name)).collect();
    tasks.join_all().await.into_iter().collect::<Result<()>>()?;
    println!("{CLIENTS} clients each had {MESSAGES} messages echoed");
    Ok(())
}

async fn talk(domain: Domain, address: String, name: usize) -> Result<()> {
    let mut cq = domain.device().completion_queue()?;
    let mut qp = domain.qp::<Rc>(&cq)?;
    qp.dial_async(address, &[]).await?;
    for number in 0..MESSAGES {
        let message = format!("message {number} from client {name}");
        qp.receive(domain.buffer(4096)?)?;
        qp.send(domain.buffer_from(&message)?)?;
        // The send and the receive complete in either order, and both hold the message.
        for _ in 0..2 {
            ensure!(cq.wait_async().await?.bytes() == message.as_bytes(), "{message} was garbled");
        }
    }
    Ok(())
}
