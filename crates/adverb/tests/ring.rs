//! Every interleaving of the ring that carries requests from the poster to the poller.

#[path = "../src/completion/ring.rs"]
mod ring;

mod sync {
    pub use loom::cell::UnsafeCell;
    pub use loom::sync::atomic::AtomicU64;
}

use loom::thread;

/// Loom fails this if the two ends can ever touch a slot at once.
#[test]
fn items_arrive_in_order_as_slots_are_reused_and_withdrawn_ones_never() {
    loom::model(|| {
        let (mut writer, mut reader) = ring::new::<u64>(2);
        let poller = thread::spawn(move || {
            while reader.position() < 3 {
                let item = match reader.position() {
                    0 => reader.set_aside(std::mem::take).inspect(|_| reader.free()),
                    _ => reader.take(std::mem::take),
                };
                match item {
                    Some(item) => assert_eq!(item, reader.position()),
                    None => thread::yield_now(),
                }
            }
        });
        let mut draft = writer.draft();
        (1..=2).for_each(|item| draft.push(|slot| *slot = item));
        draft.publish();

        while writer.room() == 0 {
            thread::yield_now();
        }
        let mut draft = writer.draft();
        draft.push(|slot| *slot = 99);
        assert_eq!(draft.withdraw(), [99]);

        let mut draft = writer.draft();
        assert!(draft.room() != 0 && draft.position() == 2);
        draft.push(|slot| *slot = 3);
        draft.publish();
        poller.join().unwrap();
        assert_eq!(writer.room(), writer.capacity());
    });
}
