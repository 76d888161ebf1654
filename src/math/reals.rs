//! Weights that are floats, and their places on the grid.

use super::grid::WEIGHT_EXPONENT;
use super::{float, vectorised};

/// How a float is stored.
#[derive(Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs, reason = "the usual names")]
pub enum FloatFormat {
    F32,
    F16,
    BF16,
}

impl FloatFormat {
    /// Calls `visit` with each weight of a row, and the item that goes with it.
    #[inline(always)]
    pub fn for_each<T>(self, row: &[u8], items: impl Iterator<Item = T>, mut visit: impl FnMut(f64, T)) {
        let halves = || row.as_chunks().0.iter().map(|&bytes| u16::from_le_bytes(bytes));
        match self {
            Self::F32 => row
                .as_chunks()
                .0
                .iter()
                .zip(items)
                .for_each(|(&bytes, item)| visit(f32::from_le_bytes(bytes).into(), item)),
            Self::F16 => halves().zip(items).for_each(|(bits, item)| visit(float::widen_f16(bits), item)),
            Self::BF16 => halves().zip(items).for_each(|(bits, item)| visit(float::widen_bf16(bits), item)),
        }
    }
}

/// The nearest point of the grid. What is too large, or NaN, comes out at 2^40.
#[inline(always)]
pub fn on_grid(weight: f64) -> i64 {
    float::round_to_int(if weight.abs() < 65536.0 { weight } else { 65536.0 } * float::power_of_two(WEIGHT_EXPONENT))
}

/// The dot product of a row on the grid with an input, modulo 2^64. No weight may be too large.
pub fn float_dot(format: FloatFormat, row: &[u8], input: &[i64]) -> i64 {
    #[cfg(target_arch = "x86_64")]
    if super::Isa::current() == super::Isa::Avx512 && input.len().is_multiple_of(16) {
        // SAFETY: `current` names only what the CPU has.
        return unsafe { super::avx512::float_dot(format, row, input) };
    }
    plain_dot(format, row, input)
}

vectorised! {
    fn plain_dot(format: FloatFormat, row: &[u8], input: &[i64]) -> i64 {
        let mut sum = 0_i64;
        format.for_each(row, input.iter(), #[inline(always)] |weight, &x| sum = sum.wrapping_add(on_grid(weight).wrapping_mul(x)));
        sum
    }
}
