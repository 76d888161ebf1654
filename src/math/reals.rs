//! Weights that are floats, and their places on the grid.

use super::grid::WEIGHT_EXPONENT;
use super::vector::{Kernel, Vector, dispatch, fetch_ahead};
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
    /// Bytes in a float.
    #[inline(always)]
    pub fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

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

/// Gives each weight of a row its point of the grid.
pub fn put_on_grid(format: FloatFormat, row: &[u8], weights: &mut [i64]) {
    dispatch(PutOnGrid { format, row, weights });
}

struct PutOnGrid<'a> {
    format: FloatFormat,
    row: &'a [u8],
    weights: &'a mut [i64],
}

impl Kernel for PutOnGrid<'_> {
    #[inline(always)]
    fn run<V: Vector>(self) {
        let Self { format, row, weights } = self;
        let (mut least, size) = (V::splat(0), 16 * format.bytes());
        for (floats, weights) in row.chunks_exact(size).zip(weights.as_chunks_mut::<16>().0) {
            fetch_ahead(floats);
            let words = V::on_grid(format, floats);
            least = least.min_words(words);
            let words: [i32; 16] = zerocopy::transmute!(words.bytes());
            *weights = words.map(i64::from);
        }
        let done = if least.has_least_word() { 0 } else { row.len() / size * 16 };
        let (row, weights) = (&row[done * format.bytes()..], weights[done..].iter_mut());
        format.for_each(
            row,
            weights,
            #[inline(always)]
            |value, weight| *weight = on_grid(value),
        );
    }
}

vectorised! {
    /// The Euclidean norm of a row on the grid. `scratch` has room for its weights.
    pub fn float_norm(format: FloatFormat, row: &[u8], scratch: &mut [i64]) -> f64 {
        put_on_grid(format, row, scratch);
        let squares = float::sum_of(scratch, scratch, |weight, _| weight as f64 * weight as f64);
        squares.sqrt() * float::power_of_two(-WEIGHT_EXPONENT)
    }
}

/// An `f16` in units of 2^-24, as a mantissa and how far that is shifted left. Infinity and NaN make 2^40 or more.
#[inline(always)]
pub fn split_half(bits: u16) -> (i16, i64) {
    /// For each sign and exponent: the bits of a mantissa of zero, the sign and the shift.
    static RANGES: [(u16, i16, i64); 64] = {
        let (mut table, mut top) = ([(0, 0, 0); 64], 0);
        while top < 64 {
            let shift = (top as u16 & 31).saturating_sub(1);
            table[top] = ((top as u16 & 32 | shift) << 10, if top < 32 { 1 } else { -1 }, shift as i64);
            top += 1;
        }
        table
    };
    let (zero, sign, shift) = RANGES[usize::from(bits >> 10)];
    // The mask tells LLVM that the shift is in range.
    ((bits - zero) as i16 * sign, shift & 31)
}
