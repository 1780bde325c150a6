//! Memory that a driver shares with its device, and the barriers that order it.
//!
//! The other side can change this memory at any time, so it is copied in and out, never borrowed.

mod area;
pub mod barrier;
mod buffer;
mod cursor;
mod pinning;
mod register;
mod ring;
mod words;

pub use area::Area;
pub use buffer::{Direction, DmaBuffer, page_size};
pub use cursor::{Cursor, Peek};
pub use register::Register;
pub use ring::{Packed, Ring};

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;
    use std::sync::Arc;

    use super::*;

    fn page() -> Arc<DmaBuffer> {
        let file = tempfile::tempfile().unwrap();
        file.set_len(page_size() as u64).unwrap();
        DmaBuffer::new(file.as_fd(), 0, 1, Direction::Both).unwrap()
    }

    #[test]
    fn indices_wrap_and_laps_alternate() {
        let ring = page().ring::<[u64; 2]>(64, 4, 32).unwrap();
        ring.publish(5, &[1, 2]);
        ring.write_at(9, 24, &3u64);
        assert_eq!(ring.read_at::<[u64; 4]>(1, 0), [1, 2, 0, 3]);
        assert_eq!([3, 4, 8].map(|index| ring.is_even_lap(index)), [true, false, true]);
    }

    #[test]
    fn a_cursor_tells_this_laps_entries_from_the_last() {
        let page = page();
        let [mut writer, mut reader] = [(); 2].map(|()| page.cursor::<u64>(8, 3, 16).unwrap());
        for count in 0..10 {
            assert!(!reader.is_written(8, 1));
            writer.push(&[count, u64::from(writer.is_even_lap())]);
            assert!(reader.is_written(8, 1));
            assert_eq!(reader.pull::<u64>(), count);
        }
    }

    #[test]
    fn a_peek_is_quiet_until_the_published_entry_is_written() {
        let page = page();
        let [mut writer, mut reader] = [(); 2].map(|()| page.cursor::<u64>(0, 3, 8).unwrap());
        let peek = reader.peek();
        for _ in 0..10 {
            assert!(!peek.is_quiet());
            reader.publish(5);
            assert!(peek.is_quiet());
            peek.suspend();
            assert!(!peek.is_quiet());
            reader.publish(5);
            writer.push(&[u8::from(writer.is_even_lap()); 8]);
            reader.advance();
        }
    }

    #[test]
    fn a_model_sees_what_a_driver_lends_if_it_is_mapped() {
        let lent = DmaBuffer::private(1).unwrap();
        // SAFETY: `lent` outlives the view, and nothing is mapped at the other address.
        let [view, unmapped] =
            [lent.address() + 8, 8].map(|at| unsafe { DmaBuffer::borrowed(at, 24) });
        view.unwrap().area(8, 16).unwrap().write(8, &7u64);
        assert_eq!(lent.area(0, 32).unwrap().read::<[u64; 4]>(0), [0, 0, 0, 7]);
        assert_eq!(unmapped.unwrap_err().errno(), libc::EFAULT);
    }

    fn refusal(address: u64, length: usize) -> String {
        // SAFETY: no view is used.
        let error = unsafe { DmaBuffer::borrowed(address, length) }.unwrap_err();
        assert_eq!(error.errno(), libc::EFAULT);
        error.reason().into()
    }

    #[test]
    fn a_short_allocation_is_not_pinned_whatever_follows_it() {
        let pages = [(); 16].map(|()| DmaBuffer::private(1).unwrap());
        for page in &pages {
            let reason = refusal(page.address(), page_size() + 1);
            assert!(reason.ends_with(&format!("allocated only {}", page_size())), "{reason}");
        }
    }

    #[test]
    fn memory_that_cannot_be_written_is_not_pinned() {
        static CONSTANT: [u64; 8] = [1; 8];
        assert!(refusal(CONSTANT.as_ptr().addr() as u64, 64).contains("read-only"));
    }

    #[test]
    fn a_queue_that_does_not_fit_is_refused() {
        let (page, end) = (page(), page_size());
        for (offset, entries, stride) in
            [(0, 3, 8), (0, 0, 8), (4, 1, 8), (end - 8, 2, 8), (0, 1, 4)]
        {
            assert!(page.ring::<u64>(offset, entries, stride).is_err());
        }
        assert!(page.register(end).is_err() && page.register(2).is_err());
    }
}
