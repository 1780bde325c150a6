//! Reading and writing big-endian fields, one after another.

use crate::Malformed;

/// The bytes that are still to be read.
pub struct Reader<'a>(pub &'a [u8]);

/// The room that is still to be filled. Whoever makes one has measured it.
pub struct Writer<'a>(pub &'a mut [u8]);

impl Reader<'_> {
    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (field, rest) = self.0.split_first_chunk().ok_or(Malformed::Truncated)?;
        self.0 = rest;
        Ok(*field)
    }

    #[inline]
    pub fn u32(&mut self) -> Result<u32, Malformed> {
        self.array().map(u32::from_be_bytes)
    }

    #[inline]
    pub fn u64(&mut self) -> Result<u64, Malformed> {
        self.array().map(u64::from_be_bytes)
    }

    /// A byte, and the 24-bit number after it.
    #[inline]
    pub fn u8_u24(&mut self) -> Result<(u8, u32), Malformed> {
        self.u32().map(|word| ((word >> 24) as u8, word & 0xff_ffff))
    }

    /// A 24-bit number, and the byte after it.
    pub fn u24_u8(&mut self) -> Result<(u32, u8), Malformed> {
        self.u32().map(|word| (word >> 8, word as u8))
    }
}

impl Writer<'_> {
    /// Leaves bytes as they are.
    pub fn skip(&mut self, len: usize) {
        self.0.split_off_mut(..len).expect("the room was measured");
    }

    pub fn u24_u8(&mut self, high: u32, low: u8) {
        self.u32(high << 8 | u32::from(low));
    }

    #[inline]
    pub fn bytes(&mut self, bytes: &[u8]) {
        self.0.split_off_mut(..bytes.len()).expect("the room was measured").copy_from_slice(bytes);
    }

    #[inline]
    pub fn u16(&mut self, value: u16) {
        self.bytes(&value.to_be_bytes());
    }

    #[inline]
    pub fn u32(&mut self, value: u32) {
        self.bytes(&value.to_be_bytes());
    }

    #[inline]
    pub fn u64(&mut self, value: u64) {
        self.bytes(&value.to_be_bytes());
    }

    #[inline]
    pub fn u8_u24(&mut self, high: u8, low: u32) {
        self.u32(u32::from(high) << 24 | low & 0xff_ffff);
    }
}
