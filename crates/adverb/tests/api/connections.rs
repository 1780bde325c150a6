//! Connecting by address.

use std::io::ErrorKind;
use std::process::Command;
use std::thread;

use adverb::{Access, Error, Incoming, Link, Listener, Rc, Remote, Request};
use tokio::time::timeout;

use crate::fixture::{End, Expect, Fixture, MOMENT, Outcome, PATIENCE, assert_says};
use crate::programs::example;

/// Dials `listener`, which gives its client to `answer`.
fn dial(
    client: &mut End,
    listener: &mut Listener,
    answer: impl FnOnce(Incoming) + Send,
) -> Result<Vec<u8>, Error> {
    let address = listener.local_addr();
    thread::scope(|scope| {
        scope.spawn(|| answer(listener.wait_timeout(PATIENCE).unwrap().unwrap()));
        client.qp.dial(address, b"knock")
    })
}

#[test]
fn a_connection_carries_private_data_and_then_traffic() -> Outcome {
    for (link, address) in
        [(Link::Ib, "localhost:0"), (Link::Roce, "127.0.0.1:0"), (Link::Roce, "[::1]:0")]
    {
        let on = Fixture::on(link);
        let [mut client, mut server] = [(); 2].map(|()| on.end::<Rc>(|qp| qp));
        let memory = on.domain.shared_memory(4, Access::REMOTE_READ)?;
        memory.write(0, b"open");
        let reply = dial(&mut client, &mut Listener::bind(&on.device, address)?, |incoming| {
            assert!(
                incoming.private_data().starts_with(b"knock\0")
                    && incoming.peer_addr().ip().is_loopback()
            );
            incoming.accept(&mut server.qp, &memory.remote().to_bytes()).unwrap();
        })?;
        client.qp.post(Request::read(on.domain.buffer(4)?, Remote::from_bytes(&reply)?))?;
        assert_eq!(client.cq.success().bytes(), b"open");
    }
    Ok(())
}

#[test]
fn each_end_connects_on_its_own_device() -> Outcome {
    for link in [Link::Ib, Link::Roce, Link::Iwarp] {
        let first = Fixture::on(link);
        let second = first.beside(1, link);
        for (near, far) in [(&first, &second), (&second, &first), (&second, &second)] {
            let [mut client, mut server] = [near, far].map(|on| on.end::<Rc>(|qp| qp));
            server.qp.receive_all([far.domain.buffer(8)?])?;
            let mut listener = Listener::bind(&far.device, "127.0.0.1:0")?;
            dial(&mut client, &mut listener, |it| it.accept(&mut server.qp, &[]).unwrap())?;
            client.qp.send(b"across")?;
            assert_eq!(server.cq.success().bytes(), b"across");
        }
    }
    Ok(())
}

#[test]
fn either_end_learns_that_the_other_has_gone() -> Outcome {
    let on = Fixture::new();
    let mut listener = Listener::bind(&on.device, "127.0.0.1:0")?;
    for (server_leaves, closes) in [(false, false), (false, true), (true, false), (true, true)] {
        let [mut client, mut server] = [(); 2].map(|()| on.end::<Rc>(|qp| qp));
        dial(&mut client, &mut listener, |incoming| incoming.accept(&mut server.qp, &[]).unwrap())?;
        let (mut leaver, mut stayer) =
            if server_leaves { (server, client) } else { (client, server) };
        stayer.qp.receive_all([on.domain.buffer(8)?, on.domain.buffer(8)?])?;
        leaver.qp.send(b"bye")?;
        leaver.cq.success();
        if closes {
            leaver.qp.close()?;
        } else {
            drop(leaver);
        }

        assert_eq!(stayer.cq.success().bytes(), b"bye");
        let error = stayer.cq.failure();
        assert_says(&error, "the peer disconnected");
        assert!(error.is_flushed() && error.into_buffers().len() == 1);
    }
    Ok(())
}

#[test]
fn a_killed_peer_counts_as_gone() -> Outcome {
    let on = Fixture::new();
    let mut server = on.end::<Rc>(|qp| qp);
    server.qp.receive_all([on.domain.buffer(8)?, on.domain.buffer(8)?])?;
    let mut listener = Listener::bind(&on.device, "127.0.0.1:0")?;
    let mut client = Command::new(example("ping_pong"))
        .arg(format!("--dial={}", listener.local_addr()))
        .env("ADVERB_FABRIC", on.fabric.path().join("fabric"))
        .spawn()?;
    listener.wait_timeout(PATIENCE)?.unwrap().accept(&mut server.qp, &[])?;
    assert_eq!(server.cq.success().bytes(), [0; 8]);
    client.kill()?;
    client.wait()?;
    assert_says(&server.cq.failure(), "the peer disconnected");
    Ok(())
}

#[test]
fn each_refusal_is_explained_and_the_client_can_dial_again() -> Outcome {
    let on = Fixture::new();
    let [mut client, mut server] = [(); 2].map(|()| on.end::<Rc>(|qp| qp));
    let error = client.qp.dial("127.0.0.1:9", &[]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
    assert_says(&error, "connecting with 127.0.0.1:9: nothing listens");
    assert_says(&client.qp.dial("no port", &[]).unwrap_err(), "resolving the address");

    let mut listener = Listener::bind(&on.device, "127.0.0.1:0")?;
    assert_eq!(
        Listener::bind(&on.device, listener.local_addr()).unwrap_err().kind(),
        ErrorKind::AddrNotAvailable
    );
    assert_says(
        &client.qp.dial(listener.local_addr(), &[0; 57]).unwrap_err(),
        "57 bytes of private data",
    );
    let error =
        dial(&mut client, &mut listener, |incoming| incoming.reject(b"busy").unwrap()).unwrap_err();
    assert!(error.private_data().starts_with(b"busy\0"));
    assert_says(&dial(&mut client, &mut listener, drop).unwrap_err(), "the peer rejected");

    dial(&mut client, &mut listener, |incoming| incoming.accept(&mut server.qp, &[]).unwrap())?;
    Ok(())
}

#[test]
fn a_server_that_never_answers_times_out() -> Outcome {
    let on = Fixture::new();
    let listener = Listener::bind(&on.device, "127.0.0.1:0")?;
    let mut client = on.end::<Rc>(|qp| qp.handshake_timeout(MOMENT));
    assert_eq!(client.qp.dial(listener.local_addr(), &[]).unwrap_err().kind(), ErrorKind::TimedOut);
    Ok(())
}

#[tokio::test]
async fn a_cancelled_handshake_leaves_neither_end_waiting() -> Outcome {
    let on = Fixture::new();
    let [mut client, mut first, mut second, mut third] = [(); 4].map(|()| on.end::<Rc>(|qp| qp));
    let mut listener = Listener::bind(&on.device, "127.0.0.1:0")?;
    let address = listener.local_addr();
    assert!(timeout(MOMENT, listener.wait_async()).await.is_err());

    // The client gives up.
    let mut dialling = Box::pin(client.qp.dial_async(address, &[]));
    let incoming = tokio::select! { _ = &mut dialling => unreachable!(), incoming = listener.wait_async() => incoming? };
    drop(dialling);
    assert!(timeout(PATIENCE, incoming.accept_async(&mut first.qp, &[])).await?.is_err());

    // The server gives up, after it has answered.
    second.qp.receive(on.domain.buffer(8)?)?;
    let mut dialling = Box::pin(client.qp.dial_async(address, &[]));
    let incoming = tokio::select! { _ = &mut dialling => unreachable!(), incoming = listener.wait_async() => incoming? };
    assert!(timeout(MOMENT, incoming.accept_async(&mut second.qp, &[])).await.is_err());
    assert_says(&second.cq.failure(), "the connection was never completed");
    // The client sees the answer, and then its withdrawal, in the handshake or just after.
    if timeout(PATIENCE, dialling).await?.is_ok() {
        client.qp.receive(on.domain.buffer(8)?)?;
        assert!(client.cq.failure().is_flushed());
    }

    let mut client = on.end::<Rc>(|qp| qp);
    let accepting =
        async { listener.wait_async().await?.accept_async(&mut third.qp, b"yes").await };
    let (reply, ()) = tokio::try_join!(client.qp.dial_async(address, &[]), accepting)?;
    assert!(reply.starts_with(b"yes"));
    Ok(())
}
