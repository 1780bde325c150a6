//! Doorbell pacing. The device queues doorbells in a FIFO, and drops those that overflow it.
//!
//! Reading how full that is costs a round trip to the device, so the kernel says what share of
//! doorbells must look. It raises the share when a driver alerts it.

use std::cell::Cell;
use std::hint::spin_loop;
use std::time::{Duration, Instant};

use adverb_sys::random::random;
use adverb_uverbs::Channel;
use adverb_uverbs::dma::{Direction, Register, page_size};
use adverb_verbs::Result;

use crate::bnxt_re::abi::{self, Alert, AllocPage, pacing};

/// 65,536 divided by the golden ratio. Its multiples spread evenly over 16 bits.
const DRAW_STEP: u16 = 0x9e37;
const LONGEST_PAUSE_US: u64 = 128;

/// One queue's view of the FIFO, and of the kernel's values.
#[derive(Clone)]
pub struct Pacing {
    share: Register,
    wait_above: Register,
    alert_above: Register,
    room: Register,
    room_mask: u32,
    room_shift: u32,
    depth: u32,
    /// A doorbell looks at the FIFO when this is below the share.
    draw: Cell<u16>,
}

impl Pacing {
    pub fn map(channel: &dyn Channel) -> Result<Self> {
        let map = |kind, direction| {
            // SAFETY: it names no file descriptor.
            let page =
                unsafe { channel.perform(abi::DRIVER, AllocPage { kind, ..Default::default() }) }?;
            channel.map(page.key, page.length as usize, direction)
        };
        let (values, bar) =
            (map(abi::FOR_PACING, Direction::Read)?, map(abi::FOR_FIFO, Direction::Both)?);
        let constant = |at| values.register(at).map(|value| value.read());
        Ok(Self {
            share: values.register(pacing::SHARE)?,
            wait_above: values.register(pacing::WAIT_ABOVE)?,
            alert_above: values.register(pacing::ALERT_ABOVE)?,
            room: bar.register(constant(pacing::REGISTER_AT)? as usize % page_size())?,
            room_mask: constant(pacing::ROOM_MASK)?,
            room_shift: constant(pacing::ROOM_SHIFT)?,
            depth: constant(pacing::FIFO_DEPTH)?,
            draw: Cell::new(random() as u16),
        })
    }

    /// Comes before each doorbell.
    #[inline]
    pub fn pace(&self, channel: Option<&dyn Channel>) {
        let draw = self.draw.replace(self.draw.get().wrapping_add(DRAW_STEP));
        if u32::from(draw) < self.share.read() {
            self.wait(channel);
        }
    }

    /// Each pause is random, so that the queues which wait do not all ring together.
    #[cold]
    fn wait(&self, channel: Option<&dyn Channel>) {
        let mut longest = 1;
        while let Some(queued) = self.queued().filter(|&queued| queued > self.wait_above.read()) {
            if let Some(channel) =
                channel.filter(|_| (1..queued).contains(&self.alert_above.read()))
            {
                // SAFETY: it has no attributes. If it fails, the wait still ends as the FIFO drains.
                let _ = unsafe { channel.perform(abi::DRIVER, Alert) };
            }
            let end = Instant::now() + Duration::from_micros(random() % longest);
            while Instant::now() < end {
                spin_loop();
            }
            longest = LONGEST_PAUSE_US.min(2 * longest);
        }
    }

    /// The doorbells in the FIFO. A device that has failed claims more room than there is.
    fn queued(&self) -> Option<u32> {
        self.depth.checked_sub((self.room.read() & self.room_mask).checked_shr(self.room_shift)?)
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::{AsFd, BorrowedFd};
    use std::sync::atomic::{AtomicU32, Ordering};

    use adverb_uverbs::Call;
    use adverb_uverbs::dma::DmaBuffer;
    use adverb_uverbs::method::{Invocation, Method};

    use super::*;

    /// A kernel at whose third alert the FIFO has drained.
    struct Kernel {
        room: Register,
        alerts: AtomicU32,
    }

    impl AsFd for Kernel {
        fn as_fd(&self) -> BorrowedFd<'_> {
            unreachable!("nothing is mapped")
        }
    }

    impl Channel for Kernel {
        unsafe fn execute(&self, _: &mut Call<'_>) -> Result<()> {
            unreachable!("pacing gives no commands")
        }

        unsafe fn invoke(&self, invocation: &mut Invocation<'_>) -> Result<()> {
            assert_eq!(invocation.numbers(), Alert::NUMBERS);
            if self.alerts.fetch_add(1, Ordering::Relaxed) % 3 == 2 {
                self.room.write(750 << 4);
            }
            Ok(())
        }
    }

    #[test]
    fn the_kernels_share_of_doorbells_waits_for_a_full_fifo() {
        let page = DmaBuffer::private(16).unwrap();
        let [share, wait_above, alert_above, room] =
            [(0, 0x100), (4, 250), (8, 500), (12, 0)].map(|(at, value)| {
                page.register(at).inspect(|register| register.write(value)).unwrap()
            });
        let kernel = Kernel { room: room.clone(), alerts: 0.into() };
        let (room_mask, room_shift, depth, draw) = (0xfff0, 4, 1000, Cell::new(0));
        let pacing =
            Pacing { share, wait_above, alert_above, room, room_mask, room_shift, depth, draw };
        // A FIFO that is nearly full, and then a device that has failed.
        for register in [10 << 4, u32::MAX] {
            for _ in 0..=u16::MAX {
                kernel.room.write(register);
                pacing.pace(Some(&kernel));
            }
            assert_eq!(kernel.alerts.load(Ordering::Relaxed), 3 * 0x100);
        }
    }
}
