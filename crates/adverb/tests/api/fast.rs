//! Fast registration.

use adverb::verbs::{Destination, Operation, SendFlags, SendRequest, Sge};
use adverb::{Access, Memory, Nic, Rc, Receive, Request, Status};
use rustix::param::page_size;

use crate::fixture::{Expect, Fixture, Outcome, assert_says};
use crate::memory::write;

const ALL: Access = Access::REMOTE.union(Access::LOCAL_WRITE);

/// Makes each function a test of both devices that have the kernel's verbs.
macro_rules! test_each_nic {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            #[test]
            fn on_soft() -> super::Outcome {
                super::$name(super::Fixture::new())
            }

            #[test]
            fn on_qedr() -> super::Outcome {
                super::$name(super::Fixture::of(adverb::Nic::Qedr))
            }
        }
    )+};
}

test_each_nic!(
    scattered_pages_are_one_range_to_a_peer,
    it_is_revoked_by_either_side_and_by_dropping,
    one_batch_registers_sends_from_and_invalidates_each_page_in_turn,
    a_read_fills_it_and_invalidates_it,
    the_dma_region_reaches_any_address,
    mistakes_are_explained,
);

fn scattered_pages_are_one_range_to_a_peer(on: Fixture) -> Outcome {
    let page = page_size();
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

fn it_is_revoked_by_either_side_and_by_dropping(on: Fixture) -> Outcome {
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

fn one_batch_registers_sends_from_and_invalidates_each_page_in_turn(on: Fixture) -> Outcome {
    let page = page_size();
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

fn a_read_fills_it_and_invalidates_it(on: Fixture) -> Outcome {
    let page = page_size();
    let (mut peer, mut owner) = on.pair();
    let origin = on.domain.shared_memory(4, Access::REMOTE_READ)?;
    let memory = on.domain.shared_memory(2 * page, Access::empty())?;
    let mut fast = memory.fast_region(2)?;
    // A registration fails unless the read before it has invalidated the last one.
    for round in 1..=40 {
        origin.write(0, &[round, 2, 3, 4]);
        owner.qp.post(Request::register(&mut fast, [2 * page - 1..2 * page, 0..3], ALL)?)?;
        owner.qp.post(Request::read_and_invalidate(&fast, origin.remote()))?;
        (0..2).for_each(|_| drop(owner.cq.success()));
        let bytes = memory.to_vec();
        assert_eq!((bytes[2 * page - 1], &bytes[..4]), (round, &[2, 3, 4, 0][..]));
    }
    let sges = &[Sge { address: memory.remote().address, length: 1, key: memory.local_key() }];
    let (operation, flags, destination) = (
        Operation::ReadWithInvalidate(Default::default()),
        SendFlags::SIGNALED,
        Destination::Connected,
    );
    // SAFETY: the memory outlives the queue pair's requests, and has no slice.
    let plain = unsafe { Request::raw(SendRequest { id: 0, operation, flags, sges, destination }) };
    assert!(owner.qp.post(plain).is_err());
    assert_eq!(write(&mut peer, b"no", fast.remote()), Status::RemoteAccess);
    Ok(())
}

fn the_dma_region_reaches_any_address(on: Fixture) -> Outcome {
    let (mut sender, mut receiver) = on.pair();
    let (source, mut sink) = (*b"anywhere", vec![0u8; 8]);
    let (from, to) = (source.as_ptr().expose_provenance(), sink.as_mut_ptr().expose_provenance());
    // SAFETY: both arrays outlive the requests, and are not touched until those have come back.
    let all = unsafe { on.domain.dma_region(Access::LOCAL_WRITE) }?;
    receiver.qp.receive(all.part(to..to + 8))?;
    sender.qp.post(Request::send(all.part(from..from + 8)))?;
    sender.cq.success();
    receiver.cq.success();
    assert_eq!(sink, source);
    let target = adverb::Remote { len: 8, ..all.remote().at(to as u64) };
    assert_eq!(write(&mut sender, b"no", target), Status::RemoteAccess);
    Ok(())
}

#[test]
fn other_models_have_neither() -> Outcome {
    let on = Fixture::of(Nic::Irdma);
    let memory = on.domain.shared_memory(1, Access::empty())?;
    assert_says(&memory.fast_region(1).unwrap_err(), "fast registration");
    // SAFETY: no request names it.
    assert_says(&unsafe { on.domain.dma_region(Access::empty()) }.unwrap_err(), "on-demand");
    Ok(())
}

fn mistakes_are_explained(on: Fixture) -> Outcome {
    let page = page_size();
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
    let failure = owner.cq.failure();
    assert_says(&failure, "IBV_WC_MW_BIND_ERR");
    // A CQE has no room for a reason.
    if on.device.name() != "qedr0" {
        assert_says(&failure, "the fast region is registered; invalidate key");
    }
    Ok(())
}
