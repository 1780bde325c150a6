//! What each request does, and how it comes back.

use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

use adverb::{Access, CompletionOpcode, Link, Rc, Receive, Request, Status, Uc};

use crate::fixture::{Expect, Fixture, Outcome, assert_says};

#[test]
fn a_message_arrives_and_both_buffers_come_back() -> Outcome {
    for link in [Link::Ib, Link::Roce] {
        let on = Fixture::on(link);
        let (mut a, mut b) = on.pair();
        for len in [0, 1, 4096, 3 << 20] {
            let message: Vec<u8> = (0..len).map(|index| (index % 251) as u8).collect();
            let (source, sink) = (on.domain.buffer_from(&message)?, on.domain.buffer(len + 9)?);
            let addresses = (source.as_ptr(), sink.as_ptr());
            b.qp.receive(Receive::new(sink).id(7))?;
            a.qp.post(Request::send_with_immediate(source, 0x0102_0304).id(u64::MAX))?;

            let (sent, got) = (a.cq.success(), b.cq.success());
            assert_eq!((sent.id(), sent.qp(), sent.transferred()), (u64::MAX, a.qp.number(), len));
            assert_eq!((got.id(), got.immediate(), got.transferred()), (7, Some(0x0102_0304), len));
            assert!(got.is_receive() && !sent.is_receive() && got.bytes() == message);
            assert_eq!((sent.bytes().as_ptr(), got.bytes().as_ptr()), addresses);
        }
    }
    Ok(())
}

#[test]
fn a_slice_is_copied_as_it_is_posted() -> Outcome {
    let on = Fixture::new();
    let (mut a, mut b) = on.pair();
    let mut bytes = *b"before";
    a.qp.send(&bytes)?;
    bytes.fill(0);
    b.qp.receive(on.domain.buffer(64)?)?;
    assert_eq!(b.cq.success().bytes(), b"before");
    assert_says(&a.qp.send(&[0; 5000]).unwrap_err(), "5000 inline bytes");
    Ok(())
}

#[test]
fn chains_gather_and_scatter() -> Outcome {
    let on = Fixture::new();
    let (mut a, mut b) = on.pair_with::<Rc>(|qp| qp.pieces(3));
    let (empty, text) =
        (|len| on.domain.buffer(len).unwrap(), |text| on.domain.buffer_from(text).unwrap());
    b.qp.receive(empty(4).chain(empty(20)).chain(empty(5)))?;
    a.qp.send(text("head ").chain(text("")).chain(text("and body")))?;

    let mut got = b.cq.success().into_buffer().unwrap();
    assert_eq!(got.pieces().collect::<Vec<_>>(), [&b"head"[..], b" and body", b""]);
    assert_eq!(got.unchain().unwrap().capacity(), 20);
    assert_eq!(a.cq.success().buffer().unwrap().pieces().count(), 3);

    let error = a.qp.send((0..3).fold(text("a"), |chain, _| chain.chain(text("b")))).unwrap_err();
    assert_says(&error, "more pieces than the queue's 3");
    assert_eq!(error.into_buffers()[0].pieces().count(), 4);
    Ok(())
}

#[test]
fn one_sided_operations_reach_shared_memory() -> Outcome {
    let on = Fixture::new();
    let (mut a, mut b) = on.pair();
    let memory = on.domain.shared_memory(100, Access::REMOTE)?;
    let (remote, word) = (memory.remote(), || on.domain.buffer(8).unwrap());
    memory.write(50, b"to be read");
    b.qp.receive(Receive::empty())?;
    a.qp.post_all([
        Request::atomic_write(remote.at(8), 40),
        Request::fetch_add(word(), remote.at(8), 2),
        Request::compare_swap(word(), remote.at(8), 0, 1),
        Request::compare_swap(word(), remote.at(8), 42, 99),
        Request::read(on.domain.buffer(10)?, remote.at(50)),
        Request::write_with_immediate(b"written", remote.at(93), 5).fenced(),
    ])?;

    let done = [(); 6].map(|()| a.cq.success());
    assert_eq!(
        done.each_ref().map(|done| done.fetched()),
        [None, Some(40), Some(42), Some(42), None, None]
    );
    assert_eq!(done[4].bytes(), b"to be read");
    let told = b.cq.success();
    assert_eq!(
        (told.opcode(), told.immediate(), told.transferred()),
        (CompletionOpcode::RecvWriteImmediate, Some(5), 7)
    );
    assert_eq!((memory.atomic(8).load(Acquire), &memory.to_vec()[93..]), (99, &b"written"[..]));
    Ok(())
}

#[test]
fn an_unreliable_connection_sends_and_writes() -> Outcome {
    let on = Fixture::new();
    let (mut a, mut b) = on.pair_with::<Uc>(|qp| qp);
    let memory = on.domain.shared_memory(3, Access::REMOTE_WRITE)?;
    b.qp.receive(on.domain.buffer(8)?)?;
    a.qp.post_all([Request::write(b"one", memory.remote()), Request::send(b"two")])?;
    assert_eq!((b.cq.success().bytes(), &memory.to_vec()[..]), (&b"two"[..], &b"one"[..]));
    Ok(())
}

#[test]
fn unsignaled_buffers_come_back_with_the_next_signaled_request() -> Outcome {
    let on = Fixture::new();
    let (mut a, _b) = on.pair();
    let memory = on.domain.shared_memory(8, Access::REMOTE_WRITE)?;
    let write = |id: u8| {
        Request::write(on.domain.buffer_from([id]).unwrap(), memory.remote()).id(id.into())
    };
    a.qp.post_all((0..3).map(|id| write(id).unsignaled()))?;
    a.cq.silence();
    a.qp.post(write(3))?;
    for id in 0..4 {
        let done = a.cq.success();
        assert_eq!(
            (done.id(), done.bytes(), done.opcode()),
            (id.into(), &[id][..], CompletionOpcode::Write)
        );
    }
    Ok(())
}

#[test]
fn a_queue_of_unsignaled_requests_cannot_jam() -> Outcome {
    let on = Fixture::new();
    let (mut a, _b) = on.pair_with::<Rc>(|qp| qp.send_depth(3));
    let memory = on.domain.shared_memory(8, Access::REMOTE_WRITE)?;
    let write = |id| Request::write(b"x", memory.remote()).id(id).unsignaled();
    (0..3).try_for_each(|id| a.qp.post(write(id)))?;
    assert_eq!([(); 3].map(|()| a.cq.success().id()), [0, 1, 2]);
    a.qp.post_all((3..6).map(write))?;
    assert_eq!([(); 3].map(|()| a.cq.success().id()), [3, 4, 5]);
    Ok(())
}

#[test]
fn a_refused_batch_posts_nothing_and_returns_every_buffer() -> Outcome {
    let on = Fixture::new();
    let (mut a, _b) = on.pair_with::<Rc>(|qp| qp.send_depth(3));
    let memory = on.domain.shared_memory(4, Access::REMOTE)?;
    let (remote, buffer) = (memory.remote(), |text| on.domain.buffer_from(text).unwrap());
    let write = |text| Request::write(buffer(text), remote);
    let refusals = [
        (
            vec![write("a"), write("bb"), write("c"), write("d")],
            "room for 3 of its 3 requests, not 4",
        ),
        (
            vec![write("a"), write("too long"), write("c")],
            "request 1 of the batch was refused: the request is for 8 bytes, but the remote range has 4",
        ),
        (
            vec![write("a"), Request::fetch_add(buffer("b"), remote, 1)],
            "request 1 of the batch was refused: an atomic needs an 8-byte SGE",
        ),
    ];
    for (batch, reason) in refusals {
        let count = batch.len();
        let error = a.qp.post_all(batch).unwrap_err();
        assert_says(&error, reason);
        let buffers = error.into_buffers();
        assert_eq!((buffers.len(), &buffers[0][..], a.qp.send_room()), (count, &b"a"[..], 3));
    }
    a.cq.silence();
    assert_eq!(memory.to_vec(), [0; 4]);
    a.qp.post(write("fine").id(9))?;
    assert_eq!(a.cq.success().id(), 9);
    Ok(())
}

#[test]
fn a_refused_request_returns_its_buffer() -> Outcome {
    let on = Fixture::new();
    let mut end = on.end::<Rc>(|qp| qp.receive_depth(1));
    let error = end.qp.send(on.domain.buffer_from("early")?).unwrap_err();
    assert_says(&error, "the QP is in INIT");
    assert_eq!(&error.into_buffers()[0][..], b"early");

    end.qp.receive(Receive::empty())?;
    let error = end.qp.receive(on.domain.buffer(5)?).unwrap_err();
    assert_eq!((error.errno(), error.request(), end.qp.receive_room()), (libc::ENOMEM, None, 0));
    assert_eq!(error.into_buffers()[0].len(), 5);
    Ok(())
}

#[test]
fn a_failure_is_explained_and_so_is_the_flush_after_it() -> Outcome {
    let on = Fixture::new();
    let (mut a, _b) = on.pair();
    let memory = on.domain.shared_memory(8, Access::REMOTE_READ)?;
    let buffer = || on.domain.buffer(8).unwrap();
    a.qp.post_all([
        Request::read(buffer(), memory.remote()).id(1).unsignaled(),
        Request::write(buffer(), memory.remote()).id(2).unsignaled(),
        Request::send(buffer()).id(3).unsignaled(),
    ])?;
    assert_eq!(a.cq.success().id(), 1);
    for (id, status) in [(2, Status::RemoteAccess), (3, Status::Flushed)] {
        let error = a.cq.failure();
        assert_says(&error, "lacks IBV_ACCESS_REMOTE_WRITE");
        let request = error.request().unwrap();
        assert_eq!((request.id, request.status, request.qp), (id, status, a.qp.number()));
        assert_eq!((error.is_flushed(), error.into_buffers().len()), (id == 3, 1));
    }
    Ok(())
}

#[test]
fn retries_can_be_limited() -> Outcome {
    let on = Fixture::new();
    let (mut a, _no_receives) = on.pair_with::<Rc>(|qp| qp.rnr_retries(1));
    a.qp.send(b"")?;
    assert_eq!(a.cq.failure().request().unwrap().status, Status::RnrRetryExceeded);

    let (mut a, gone) = on.pair_with::<Rc>(|qp| qp.retries(1, Duration::from_millis(1)));
    assert_eq!(a.qp.attributes()?.ack_timeout(), Some(Duration::from_nanos(4096 << 8)));
    drop(gone);
    a.qp.send(b"")?;
    assert_eq!(a.cq.failure().request().unwrap().status, Status::RetryExceeded);
    Ok(())
}

#[test]
fn a_paused_queue_starts_nothing() -> Outcome {
    let on = Fixture::new();
    let (mut a, mut b) = on.pair();
    b.qp.receive(Receive::empty())?;
    a.qp.pause()?;
    a.qp.send(b"")?;
    b.cq.silence();
    a.qp.resume()?;
    b.cq.success();
    Ok(())
}

#[test]
fn mismatched_objects_are_refused() -> Outcome {
    let (on, other) = (Fixture::new(), Fixture::new());
    let (mut a, b) = on.pair();
    assert_says(&a.qp.connect(&b.qp.endpoint()).unwrap_err(), "each connects once");
    let error = on.end::<Uc>(|qp| qp).qp.connect(&b.qp.endpoint()).unwrap_err();
    assert_says(&error, "a UC queue pair connects to UC, but the peer is RC");
    assert_says(&other.domain.qp::<Rc>(&a.cq).unwrap_err(), "made from another Device");
    assert_says(
        &on.domain.qp_builder::<Rc>().send_depth(0).build(&a.cq).unwrap_err(),
        "at least 1",
    );
    let error = on.domain.qp_builder::<Rc>().rnr_retries(8).build(&a.cq).unwrap_err();
    // This is what `unwrap` and a failed `main` print.
    assert_eq!(format!("{error:?}"), "a count of retries is at most 7, not 8");

    a.qp.send(on.device.domain()?.buffer(8)?)?;
    assert_says(&a.cq.failure(), "belongs to PD");
    Ok(())
}
