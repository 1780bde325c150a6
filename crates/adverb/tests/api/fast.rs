//! Fast registration.

use adverb::verbs::{Destination, Operation, SendFlags, SendRequest, Sge};
use adverb::{Access, Memory, Rc, Receive, Request, Status};
use rustix::param::page_size;

use crate::fixture::{Expect, Fixture, Outcome, assert_says};
use crate::memory::write;

const ALL: Access = Access::REMOTE.union(Access::LOCAL_WRITE);

#[test]
fn scattered_pages_are_one_range_to_a_peer() -> Outcome {
    let (on, page) = (Fixture::new(), page_size());
    let (mut peer, mut owner) = on.pair();
    let memory = on.domain.shared_memory(64 * page, Access::empty())?;
    let mut fast = memory.fast_region(42)?;
    let ranges = [63 * page + 8..64 * page, 10 * page..50 * page, 0..100];
    owner.qp.post(Request::register(&mut fast, ranges.clone(), ALL)?)?;
    owner.cq.success();

    let bytes = Vec::from_iter((0..fast.remote().len).map(|at| (at % 251) as u8));
    peer.qp.post(Request::write(on.domain.buffer_from(&bytes)?, fast.remote()))?;
    peer.qp.post(Request::read(on.domain.buffer(bytes.len())?, fast.remote()))?;
    peer.cq.success();
    assert_eq!(peer.cq.success().into_buffer().unwrap()[..], bytes);
    let mut whole = memory.to_vec();
    assert_eq!(ranges.clone().map(|range| whole[range].to_vec()).concat(), bytes);
    ranges.into_iter().for_each(|range| whole[range].fill(0));
    assert!(whole.iter().all(|&byte| byte == 0));

    let beyond = adverb::Remote { len: 1, ..fast.remote().at(bytes.len() as u64) };
    assert_eq!(write(&mut peer, b"x", beyond), Status::RemoteAccess);
    Ok(())
}

#[test]
fn it_is_revoked_by_either_side_and_by_dropping() -> Outcome {
    let on = Fixture::new();
    let memory = on.domain.shared_memory(2, Access::empty())?;
    for revocation in ["invalidate", "send", "drop"] {
        // It serves a queue pair other than the one that registered it.
        let ((_, mut registrar), (mut peer, mut owner)) = (on.pair(), on.pair());
        let mut fast = memory.fast_region(1)?;
        registrar.qp.post(Request::register(&mut fast, Some(0..2), ALL)?)?;
        registrar.cq.success();
        let lent = fast.remote();
        assert_eq!(write(&mut peer, b"ok", lent), Status::Success);
        match revocation {
            "invalidate" => owner.qp.post(Request::invalidate(&fast))?,
            "send" => {
                owner.qp.receive(Receive::empty())?;
                peer.qp.post(Request::send_with_invalidate(b"", lent.key))?;
                peer.cq.success();
            }
            _ => drop(fast),
        }
        if revocation != "drop" {
            owner.cq.success();
        }
        assert_eq!(write(&mut peer, b"no", lent), Status::RemoteAccess, "{revocation}");
        assert_eq!(memory.to_vec(), b"ok");
    }
    Ok(())
}

#[test]
fn one_batch_registers_sends_from_and_invalidates_each_page_in_turn() -> Outcome {
    let (on, page) = (Fixture::new(), page_size());
    let (mut peer, mut owner) = on.pair();
    let memory = on.domain.shared_memory(3 * page, Access::empty())?;
    let mut fast = memory.fast_region(1)?;
    // With no receive yet, the first send holds up all that follows while it is staged.
    for number in 0..3 {
        memory.write(number * page, &[number as u8]);
        let range = number * page..number * page + 1;
        owner.qp.post(Request::register(&mut fast, Some(range), Access::ZERO_BASED)?)?;
        let sges = &[Sge { address: 0, length: 1, key: fast.local_key() }];
        let (operation, flags, destination) =
            (Operation::Send, SendFlags::SIGNALED, Destination::Connected);
        // SAFETY: the memory outlives the queue pair's requests, and is not changed again.
        owner.qp.post(unsafe {
            Request::raw(SendRequest { id: 0, operation, flags, sges, destination })
        })?;
        owner.qp.post(Request::invalidate(&fast))?;
    }
    for number in 0..3 {
        peer.qp.receive(on.domain.buffer(1)?)?;
        assert_eq!(peer.cq.success().into_buffer().unwrap()[..], [number]);
    }
    (0..9).for_each(|_| drop(owner.cq.success()));
    Ok(())
}

#[test]
fn mistakes_are_explained() -> Outcome {
    let (on, page) = (Fixture::new(), page_size());
    let memory = on.domain.shared_memory(4 * page, Access::empty())?;
    assert_says(&memory.fast_region(0).unwrap_err(), "1 to 4096 pages, not 0");
    let mut own = [0u8; 8];
    let address = own.as_mut_ptr().expose_provenance();
    // SAFETY: the array outlives the region, and no request names it.
    let private =
        unsafe { on.domain.register(Memory::Host { address }, own.len(), Access::empty()) }?;
    assert_says(&private.fast_region(1).unwrap_err(), "memory that cannot be shared");

    let mut fast = memory.fast_region(2)?;
    for (ranges, words) in [
        (vec![], "take 0 pages"),
        (vec![0..page, page..page], "is empty"),
        (vec![0..page - 1, page..2 * page], "pieces 0 and 1 do not meet"),
        (vec![page - 1..2 * page, 0..1], "take 3 pages"),
    ] {
        assert_says(&Request::<Rc>::register(&mut fast, ranges, ALL).unwrap_err(), words);
    }
    let (_peer, mut owner) = on.pair();
    owner.qp.post(Request::register(&mut fast, Some(0..1), ALL)?)?;
    owner.qp.post(Request::register(&mut fast, Some(0..1), ALL)?)?;
    owner.cq.success();
    assert_says(&owner.cq.failure(), "the fast region is registered; invalidate key");
    Ok(())
}
