//! Each kind of memory.

use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};

use adverb::verbs::{Destination, Operation, SendFlags, SendRequest, Sge};
use adverb::{Access, Buffer, Memory, Rc, Receive, Remote, Request, Status, WindowType};

use crate::fixture::{End, Expect, Fixture, Outcome, assert_says};

pub fn write(end: &mut End, bytes: &[u8], target: Remote) -> Status {
    end.qp.post(Request::write(bytes, target)).unwrap();
    end.cq.wait().map_or_else(|error| error.request().unwrap().status, |_| Status::Success)
}

#[test]
fn a_buffer_fills_up_to_its_capacity() -> Outcome {
    let on = Fixture::new();
    let mut buffer = on.domain.buffer(8)?;
    assert_eq!(*buffer, [0; 8]);
    buffer.clear();
    write!(buffer, "{}", 12345)?;
    assert!(buffer.write_all(b"6789").is_err());
    assert_eq!(&buffer[..], b"12345678");
    assert!(catch_unwind(AssertUnwindSafe(|| buffer.set_len(9))).is_err());
    Ok(())
}

#[test]
fn impossible_sizes_and_ranges_are_refused() -> Outcome {
    let on = Fixture::new();
    assert_says(
        &on.domain.buffer(Buffer::MAX_CAPACITY + 1).unwrap_err(),
        "at most 2147483648 bytes",
    );
    for len in [0, 1 << 60, usize::MAX] {
        assert!(on.domain.shared_memory(len, Access::REMOTE).is_err());
    }
    let memory = on.domain.shared_memory(12, Access::REMOTE)?;
    let outside: [&dyn Fn(); 6] = [
        &|| memory.read(5, &mut [0; 8]),
        &|| memory.write(usize::MAX, &[0]),
        &|| _ = memory.atomic(4),
        &|| _ = memory.atomic(8),
        &|| _ = memory.part(..=12),
        &|| _ = memory.part(..=usize::MAX),
    ];
    assert!(outside.iter().all(|access| catch_unwind(AssertUnwindSafe(access)).is_err()));
    Ok(())
}

#[test]
fn a_remote_survives_both_encodings() -> Outcome {
    let on = Fixture::new();
    let remote = on.domain.shared_memory(100, Access::REMOTE)?.remote().at(30);
    assert_eq!((remote.len, remote.at(71).len), (70, 0));
    assert_eq!(Remote::from_bytes(&[&remote.to_bytes()[..], &[0; 9]].concat())?, remote);
    assert_eq!(format!("{remote}\n").parse::<Remote>()?, remote);
    Ok(())
}

#[test]
fn one_part_serves_many_requests_at_once() -> Outcome {
    let on = Fixture::new();
    let (mut a, mut b) = on.pair();
    let shared = |len| on.domain.shared_memory(len, Access::empty());
    let (source, sink) = (shared(3)?, shared(6)?);
    source.write(0, b"abc");
    a.qp.post_all([0, 1, 2].map(|start| Request::send(source.part(start..))))?;
    drop(source);
    b.qp.receive_all([0..3, 3..5, 5..6].map(|range| sink.part(range)))?;
    assert_eq!([(); 3].map(|()| b.cq.success().transferred()), [3, 2, 1]);
    assert_eq!(sink.to_vec(), b"abcbcc");
    Ok(())
}

#[test]
fn a_peer_gets_only_what_both_the_region_and_the_queue_pair_allow() -> Outcome {
    let on = Fixture::new();
    let memory = on.domain.shared_memory(8, Access::REMOTE)?;
    let elsewhere = on.device.domain()?.shared_memory(8, Access::REMOTE)?;
    let dropped = on.domain.shared_memory(8, Access::REMOTE)?.remote();
    let overstated = Remote { len: 100, ..memory.remote() }.at(4);
    for target in [elsewhere.remote(), dropped, overstated] {
        let (mut a, _b) = on.pair();
        assert_eq!(write(&mut a, b"12345678", target), Status::RemoteAccess);
    }
    let (mut a, _b) = on.pair_with::<Rc>(|qp| qp.remote_access(Access::REMOTE_READ));
    assert_ne!(write(&mut a, b"12345678", memory.remote()), Status::Success);
    assert_eq!([memory.to_vec(), elsewhere.to_vec()], [[0; 8]; 2]);
    Ok(())
}

#[test]
fn a_window_lends_part_of_a_region_until_it_is_revoked() -> Outcome {
    let on = Fixture::new();
    for revocation in ["rebind", "invalidate", "send", "drop"] {
        let (mut peer, mut owner) = on.pair();
        let memory = on.domain.shared_memory(6, Access::MW_BIND)?;
        let kind = if revocation == "rebind" { WindowType::Type1 } else { WindowType::Type2 };
        let mut window = memory.window(kind)?;
        owner.qp.post(Request::bind(&mut window, 2..4, Access::REMOTE_WRITE))?;
        owner.cq.success();
        let lent = window.remote();
        assert_eq!(write(&mut peer, b"ok", lent), Status::Success);

        match revocation {
            "rebind" => owner.qp.post(Request::bind(&mut window, ..0, Access::empty()))?,
            "invalidate" => owner.qp.post(Request::invalidate(&window))?,
            "send" => {
                owner.qp.receive(Receive::empty())?;
                peer.qp.post(Request::send_with_invalidate(b"", lent.key))?;
                peer.cq.success();
            }
            _ => drop(window),
        }
        if revocation != "drop" {
            assert_eq!(
                owner.cq.success().invalidated(),
                (revocation == "send").then_some(lent.key)
            );
        }
        assert_eq!(write(&mut peer, b"no", lent), Status::RemoteAccess, "{revocation}");
        assert_eq!(memory.to_vec(), b"\0\0ok\0\0");
    }
    Ok(())
}

#[test]
fn device_memory_and_the_null_region_take_part_in_requests() -> Outcome {
    let on = Fixture::new();
    let (mut a, _b) = on.pair();
    let (memory, null) = (on.domain.device_memory(64, Access::REMOTE)?, on.domain.null_region()?);
    memory.write(0, b"abcdefgh")?;
    a.qp.post(Request::write(null.part(..2), memory.remote().at(2)))?;
    a.cq.success();
    let mut bytes = [0; 8];
    memory.read(0, &mut bytes)?;
    assert_eq!(&bytes, b"ab\0\0efgh");
    assert_says(&a.qp.send(null.part(..)).unwrap_err(), "too many for a request");
    Ok(())
}

#[test]
fn foreign_memory_is_registered_and_posted_raw() -> Outcome {
    let on = Fixture::new();
    let (mut a, mut b) = on.pair();
    let mut bytes = *b"from....";
    let address = bytes.as_mut_ptr().expose_provenance();
    // SAFETY: the bytes outlive the region, and are not touched until both requests are back.
    let region = unsafe { on.domain.register(Memory::Host { address }, 8, Access::LOCAL_WRITE) }?;
    let half =
        |offset| [Sge { address: address as u64 + offset, length: 4, key: region.local_key() }];
    let (operation, flags, destination) =
        (Operation::Send, SendFlags::SIGNALED, Destination::Connected);
    // SAFETY: as above.
    unsafe {
        b.qp.receive(Receive::raw(&half(4)))?;
        a.qp.post(Request::raw(SendRequest {
            id: 3,
            operation,
            flags,
            sges: &half(0),
            destination,
        }))?;
    }
    assert_eq!((a.cq.success().id(), b.cq.success().transferred()), (3, 4));
    drop(region);
    assert_eq!(&bytes, b"fromfrom");
    Ok(())
}
