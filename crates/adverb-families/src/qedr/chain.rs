//! A ring of any number of pages, which each side walks an element at a time.

use adverb_uverbs::Layout;
use adverb_uverbs::dma::{Area, Mapping, page_size};
use adverb_verbs::{Result, ensure};

use super::abi::Lent;

/// One side's place in a ring whose elements have `SIZE` bytes.
pub struct Chain<const SIZE: usize> {
    area: Area,
    index: u32,
    is_even_lap: bool,
}

impl<const SIZE: usize> Chain<SIZE> {
    /// A driver's ring of at least `elements`, and how a command names it.
    pub fn allocate(elements: u32) -> Result<(Self, Lent)> {
        let length = (elements as usize * SIZE).next_multiple_of(page_size());
        let memory = Mapping::private(length)?;
        let lent = Lent { address: memory.address(), length: length as u64 };
        Ok((Self::new(memory.area(0, length)?), lent))
    }

    /// A model's view of a ring, which must have at least `elements`.
    ///
    /// # Safety
    ///
    /// As for [`Mapping::borrowed`].
    pub unsafe fn borrow(Lent { address, length }: Lent, elements: u32) -> Result<Self> {
        let length = length as usize;
        ensure!(
            length.is_multiple_of(SIZE) && length / SIZE >= elements.max(1) as usize,
            "a ring of {length} bytes cannot be one of {elements} elements of {SIZE}"
        );
        // SAFETY: the caller's promise.
        Ok(Self::new(unsafe { Mapping::borrowed(address, length) }?.area(0, length)?))
    }

    fn new(area: Area) -> Self {
        Self { area, index: 0, is_even_lap: true }
    }

    /// How many elements it has.
    pub fn elements(&self) -> usize {
        self.area.size() / SIZE
    }

    /// Whether this lap is even, as the first is.
    #[inline(always)]
    pub fn is_even_lap(&self) -> bool {
        self.is_even_lap
    }

    /// Copies out what lies `offset` bytes into the element.
    #[inline(always)]
    pub fn read_at<T: Layout>(&self, offset: usize) -> T {
        self.area.read(self.start() + offset)
    }

    /// Copies `value` to `offset` bytes into the element.
    #[inline(always)]
    pub fn write_at(&self, offset: usize, value: &impl Layout) {
        self.area.write(self.start() + offset, value);
    }

    /// Reads the element, and moves on.
    #[inline(always)]
    pub fn pull<T: Layout>(&mut self) -> T {
        let element = self.read_at(0);
        self.advance();
        element
    }

    /// Writes the element, and moves on.
    #[inline(always)]
    pub fn push(&mut self, element: &impl Layout) {
        self.write_at(0, element);
        self.advance();
    }

    /// Moves to the next element.
    #[inline(always)]
    pub fn advance(&mut self) {
        self.index += 1;
        if self.start() == self.area.size() {
            std::hint::cold_path();
            (self.index, self.is_even_lap) = (0, !self.is_even_lap);
        }
    }

    #[inline(always)]
    fn start(&self) -> usize {
        self.index as usize * SIZE
    }

    /// Goes back to the start.
    pub fn rewind(&mut self) {
        (self.index, self.is_even_lap) = (0, true);
    }
}
