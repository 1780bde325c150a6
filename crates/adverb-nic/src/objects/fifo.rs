//! A queue of small values, for the data path.

use std::ops::Range;

/// Like a `VecDeque`, but its size is a power of two, which makes each step a few instructions.
pub struct Fifo<T> {
    slots: Box<[T]>,
    /// How many have been popped, and how many pushed.
    head: usize,
    tail: usize,
}

impl<T: Copy + Default> Fifo<T> {
    /// It grows as needed.
    pub fn new() -> Self {
        Self { slots: [T::default(); 4].into(), head: 0, tail: 0 }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.tail - self.head
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.tail == self.head
    }

    #[inline(always)]
    pub fn push(&mut self, value: T) {
        if self.len() == self.slots.len() {
            self.grow();
        }
        self.slots[self.slot(self.tail)] = value;
        self.tail += 1;
    }

    /// Adds `values` ahead of all that it has. That moves the others to new positions.
    #[cold]
    pub fn prepend(&mut self, values: &[T]) {
        let others = self.len();
        values.iter().for_each(|&value| self.push(value));
        for _ in 0..others {
            self.pop().copied().inspect(|&value| self.push(value));
        }
    }

    /// Removes the oldest, which stays where it is until the next push.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<&T> {
        self.pop_if(|_| true)
    }

    #[inline(always)]
    pub fn pop_if(&mut self, due: impl FnOnce(&T) -> bool) -> Option<&T> {
        let oldest = &self.slots[self.slot(self.head)];
        if self.is_empty() || !due(oldest) {
            return None;
        }
        self.head += 1;
        Some(oldest)
    }

    /// The positions of its values. A value keeps its position until [`retain`](Self::retain).
    pub fn positions(&self) -> Range<usize> {
        self.head..self.tail
    }

    pub fn get_mut(&mut self, position: usize) -> Option<&mut T> {
        let slot = self.slot(position);
        self.positions().contains(&position).then(|| &mut self.slots[slot])
    }

    /// Keeps the oldest `len`.
    pub fn truncate(&mut self, len: usize) {
        self.tail = self.head + self.len().min(len);
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&T) -> bool) {
        for _ in 0..self.len() {
            if let Some(&value) = self.pop().filter(|value| keep(value)) {
                self.push(value);
            }
        }
    }

    #[inline(always)]
    fn slot(&self, position: usize) -> usize {
        position & (self.slots.len() - 1)
    }

    /// In two copies of a full ring, each value is at its position under the wider mask too.
    #[cold]
    fn grow(&mut self) {
        self.slots = self.slots.repeat(2).into();
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn it_behaves_as_a_deque(steps in prop::collection::vec(any::<u8>(), 0..300)) {
            let (mut fifo, mut model) = (Fifo::new(), VecDeque::new());
            for step in steps {
                if step < 2 {
                    fifo.truncate(3);
                    model.truncate(3);
                } else if step < 6 {
                    fifo.retain(|value| value % 3 != 0);
                    model.retain(|value| value % 3 != 0);
                } else if step < 96 {
                    prop_assert_eq!(fifo.pop().copied(), model.pop_front());
                } else {
                    fifo.push(step);
                    model.push_back(step);
                }
                prop_assert_eq!(fifo.len(), model.len());
            }
        }
    }
}
