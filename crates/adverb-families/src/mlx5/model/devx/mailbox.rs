//! The input and output of a firmware command, and the ways in which that fails.

use std::fmt::{self, Display};
use std::ops::RangeInclusive;

use adverb_verbs::{Error, Result, ensure};

use super::fields::header;

/// A big-endian number of up to 64 bits, which starts `at` so many bits into a mailbox.
#[derive(Clone, Copy)]
pub struct Field {
    pub name: &'static str,
    pub at: usize,
    pub bits: usize,
}

impl Field {
    /// The byte and the mask of each of its bits, from the lowest.
    fn places(self) -> impl Iterator<Item = (usize, u8)> {
        (self.at..self.at + self.bits).rev().map(|bit| (bit / 8, 0x80 >> (bit % 8)))
    }
}

impl Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name.to_lowercase())
    }
}

/// What the program has written. Any bits past its end are zero.
#[derive(Clone, Copy)]
pub struct Input<'a>(pub &'a [u8]);

impl Input<'_> {
    pub fn wide(self, field: Field) -> u64 {
        let is_set = |(byte, mask)| self.0.get(byte).is_some_and(|byte: &u8| byte & mask != 0);
        field.places().enumerate().map(|(bit, place)| u64::from(is_set(place)) << bit).sum()
    }

    pub fn get(self, field: Field) -> u32 {
        self.wide(field) as u32
    }

    pub fn byte(self, field: Field) -> u8 {
        self.wide(field) as u8
    }

    pub fn has(self, field: Field) -> bool {
        self.wide(field) != 0
    }

    /// A field whose value must be in `range`.
    pub fn within(self, field: Field, range: RangeInclusive<u32>) -> Result<u32> {
        let (value, least, most) = (self.get(field), range.start(), range.end());
        ensure!(range.contains(&value), "{field} is {value}, but must be from {least} to {most}");
        Ok(value)
    }

    /// Refuses these `fields`, which need capabilities that are off.
    pub fn lacks(self, fields: &[Field]) -> Result<()> {
        fields.iter().try_for_each(|&field| {
            ensure!(!self.has(field), "{field} is set, but the device has no such capability");
            Ok(())
        })
    }

    /// Refuses these `fields`, which the hardware has and the model has not.
    pub fn unmodelled(self, fields: &[Field]) -> Result<()> {
        let set = fields.iter().find(|&&field| self.has(field));
        set.map_or(Ok(()), |field| Err(Error::unsupported(&format!("{field} in a DEVX command"))))
    }
}

/// The program's room for the answer. Any bits past its end are left out.
pub struct Output<'a>(pub &'a mut [u8]);

impl Output<'_> {
    pub fn set(&mut self, field: Field, value: impl Into<u64>) -> &mut Self {
        let value = value.into();
        for (bit, (byte, mask)) in field.places().enumerate() {
            if let Some(byte) = self.0.get_mut(byte) {
                *byte = if value >> bit & 1 == 0 { *byte & !mask } else { *byte | mask };
            }
        }
        self
    }
}

/// What the firmware says of a command that it refuses.
#[derive(Clone, Copy, Debug)]
pub enum Status {
    BadParameter = 0x03,
    BadResource = 0x05,
    LimitExceeded = 0x08,
    BadQpState = 0x10,
    BadInputLength = 0x50,
}

/// Why a command has failed.
pub enum Refusal {
    Firmware(Status, String),
    /// The model lacks what it asks for, so there is no telling what the firmware would say.
    Unsupported(Error),
}

impl Refusal {
    /// That of a `field` that names no such `noun`.
    pub fn missing(input: Input<'_>, field: Field, noun: &str) -> Self {
        let reason =
            format!("{field} is {:#x}, which is no {noun} of this context", input.get(field));
        Self::Firmware(Status::BadResource, reason)
    }

    /// Writes it to the `output` of the command called `name`, and returns what Linux then does.
    pub fn report(self, name: &str, opcode: u32, output: &mut Output<'_>) -> Error {
        match self {
            Self::Unsupported(error) => error,
            Self::Firmware(status, reason) => {
                // NVIDIA does not publish its syndromes.
                let syndrome = 0xad_0000 | opcode;
                output.0.fill(0);
                output.set(header::STATUS, status as u8).set(header::SYNDROME, syndrome);
                let codes = format!("status {:#x}, syndrome {syndrome:#x}", status as u8);
                Error::new(libc::EREMOTEIO, format!("{name} failed ({codes}): {reason}"))
            }
        }
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match error.errno() {
            libc::EOPNOTSUPP => Self::Unsupported(error),
            libc::ENOMEM => Self::Firmware(Status::LimitExceeded, error.to_string()),
            _ => Self::Firmware(Status::BadParameter, error.to_string()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_are_big_endian_and_stop_at_the_end_of_a_mailbox() {
        let (field, mut bytes) = (Field { name: "FIELD", at: 12, bits: 16 }, [0xff; 4]);
        Output(&mut bytes).set(field, 0x1234u16);
        assert_eq!(bytes, [0xff, 0xf1, 0x23, 0x4f]);
        assert_eq!((Input(&bytes).get(field), Input(&bytes[..3]).get(field)), (0x1234, 0x1230));
        Output(&mut bytes[..2]).set(field, 0u8);
        assert_eq!(bytes, [0xff, 0xf0, 0x23, 0x4f]);
    }
}
