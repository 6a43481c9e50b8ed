//! A worker's numeric class: its hardware and its software, which together determine every bit of a result.

use std::fmt;

/// Starts the software part of a class's text.
const SEPARATOR: &str = ", libtorch ";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NumericClass<'a> {
    /// The GPU model, or the CPU model and its SIMD level.
    pub hardware: &'a str,
    /// The libtorch version, followed by the version and build digest of kshot.
    pub software: &'a str,
}

impl<'a> NumericClass<'a> {
    pub fn parse(text: &'a str) -> Self {
        let (hardware, software) = text.split_once(SEPARATOR).unwrap_or((text, ""));
        Self { hardware, software }
    }
}

impl fmt::Display for NumericClass<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}{SEPARATOR}{}", self.hardware, self.software)
    }
}
