//! Running CRC-32 backwards.
//!
//! A CRC is linear. Changing some bytes changes it by those changes, as a polynomial, times x⁸ for
//! each byte from them to the end. Dividing by that factor gives the changes back.

use crate::Crc;

/// Polynomials are reflected: the top bit is the constant term.
const ONE: u32 = 1 << 31;
const POLYNOMIAL: u32 = Crc::Ieee.polynomial();

/// x⁻⁸ⁿ for each value of the low and of the high byte of n.
static FACTORS: [[u32; 256]; 2] = {
    let (mut step, mut bit) = (ONE, 0);
    while bit < 8 {
        step = if step & ONE == 0 { step << 1 } else { (step ^ POLYNOMIAL) << 1 | 1 };
        bit += 1;
    }
    let low = powers(step);
    [low, powers(multiply(low[255], step))]
};

/// Whether a change to the two bytes that start `distance` from the end could make this
/// `difference` to the CRC.
pub fn two_bytes_explain(difference: u32, distance: usize) -> bool {
    u16::try_from(distance).is_ok_and(|distance| {
        let [low, high] = distance.to_le_bytes().map(usize::from);
        multiply(multiply(difference, FACTORS[0][low]), FACTORS[1][high]) >> 16 == 0
    })
}

const fn multiply(mut a: u32, mut b: u32) -> u32 {
    let mut product = 0;
    while a != 0 {
        product ^= b & (a >> 31).wrapping_neg();
        (a, b) = (a << 1, b >> 1 ^ POLYNOMIAL & (b & 1).wrapping_neg());
    }
    product
}

const fn powers(base: u32) -> [u32; 256] {
    let (mut table, mut n) = ([ONE; 256], 1);
    while n < table.len() {
        table[n] = multiply(table[n - 1], base);
        n += 1;
    }
    table
}
