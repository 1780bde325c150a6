//! What a figure measures, and how it is written.

use serde::Serialize;

/// The unit of a row's figures.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    /// A latency.
    Seconds,
    /// A bandwidth.
    BytesPerSecond,
    /// A rate.
    MessagesPerSecond,
    /// An amount of memory.
    Bytes,
    /// A fraction of one core's time.
    Cores,
}

impl Unit {
    /// The figure for operations of `size` bytes that each have this cost.
    pub fn figure(self, size: u64, cost: f64) -> f64 {
        match self {
            Self::Seconds | Self::Bytes | Self::Cores => cost,
            Self::BytesPerSecond => size as f64 / cost,
            Self::MessagesPerSecond => 1.0 / cost,
        }
    }

    /// Whether the cost behind a figure is the seconds that something took.
    pub fn is_timed(self) -> bool {
        !matches!(self, Self::Bytes | Self::Cores)
    }

    /// Whether a figure, or a ratio of two, is at least as good as `other`.
    pub fn reaches(self, figure: f64, other: f64) -> bool {
        if self.more_is_better() { figure >= other } else { figure <= other }
    }

    /// Whether the better of two figures is the larger.
    pub fn more_is_better(self) -> bool {
        matches!(self, Self::BytesPerSecond | Self::MessagesPerSecond)
    }

    /// Writes a figure to three significant digits.
    pub fn show(self, figure: f64) -> String {
        let (scale, symbol) = match self {
            Self::Seconds if figure < 1e-6 => (1e-9, "ns"),
            Self::Seconds if figure < 1e-3 => (1e-6, "µs"),
            Self::Seconds if figure < 1.0 => (1e-3, "ms"),
            Self::Seconds => (1.0, "s"),
            Self::BytesPerSecond => (1e9, "GB/s"),
            Self::MessagesPerSecond => (1e6, "M/s"),
            Self::Bytes => (f64::from(1 << 20), "MiB"),
            Self::Cores => (0.01, "% of a core"),
        };
        format!("{} {symbol}", digits(figure / scale)).replace(" %", "%")
    }
}

/// Writes a number with no more decimals than three significant digits need, and at most two.
pub fn digits(number: f64) -> String {
    let decimals = usize::from(number < 99.95) + usize::from(number < 9.995);
    format!("{number:.decimals$}")
}

/// Writes a message size, which is a power of two.
pub fn size(bytes: u64) -> String {
    let power = (bytes.trailing_zeros() / 10).min(3);
    format!("{}{}", bytes >> (10 * power), ["B", "KiB", "MiB", "GiB"][power as usize])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_are_written_in_decimal_units_and_sizes_in_binary_ones() {
        assert_eq!(Unit::Seconds.show(88.04e-9), "88.0 ns");
        assert_eq!(Unit::Seconds.show(5.1e-6), "5.10 µs");
        let bandwidth = Unit::BytesPerSecond;
        assert_eq!(bandwidth.show(bandwidth.figure(1 << 20, 1e-5)), "105 GB/s");
        assert_eq!([8, 4096, 8 << 20].map(size), ["8B", "4KiB", "8MiB"]);
    }
}
