//! Posting and polling allocate nothing.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use adverb::{Access, Request};

use crate::fixture::{Expect, Fixture, Outcome};

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: by the caller's contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: by the caller's contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[test]
fn a_request_allocates_nothing() -> Outcome {
    let on = Fixture::new();
    let (mut a, mut b) = on.pair();
    let memory = on.domain.shared_memory(64, Access::REMOTE)?;
    let buffer = || on.domain.buffer(8).unwrap();
    let mut buffers = vec![buffer(), buffer().chain(buffer()), buffer(), buffer(), buffer()];
    let mut round = || -> adverb::Result<()> {
        let mut next = || buffers.remove(0);
        let (word, chain) = (next(), next());
        b.qp.receive(next())?;
        b.qp.receive_all([next(), next()])?;
        a.qp.send(b"inline 8")?;
        a.qp.post_all([
            Request::send(memory.part(..8)).unsignaled(),
            Request::fetch_add(word, memory.remote(), 1),
            Request::write(chain, memory.remote().at(8)),
            Request::send(memory.part(8..16)),
        ])?;
        buffers.extend((0..5).filter_map(|_| a.cq.success().into_buffer()));
        buffers.extend((0..3).filter_map(|_| b.cq.success().into_buffer()));
        Ok(())
    };
    // The first opens the way between the two ends.
    round()?;
    let before = ALLOCATIONS.get();
    (0..1000).try_for_each(|_| round())?;
    assert_eq!(ALLOCATIONS.get() - before, 0);
    Ok(())
}
