//! Exact products of rows of floats with an input.

use crate::math::reals::{FloatFormat, on_grid};
use crate::math::vector::{Kernel, Vector, dispatch, fetch_ahead};
use crate::math::vectorised;

/// A word of each of 16 elements.
#[repr(C, align(64))]
struct Sixteen([i32; 16]);

impl Sixteen {
    /// Lanes that add up to its dot product with some words.
    #[inline(always)]
    fn times<V: Vector>(&self, words: V) -> V {
        let own = V::new(zerocopy::transmute!(self.0));
        words.mul_low(own).add(words.high().mul_low(own.high()))
    }
}

/// An input for rows of floats, laid out for the kernel. Each element is `low + 2^32 · high`, with both words signed.
pub struct FloatInput<'a> {
    values: &'a [i64],
    lows: Vec<Sixteen>,
    /// The grid bounds the input's norm, so few runs of 16 have a high word. These are they, with their indices.
    highs: Vec<(usize, Sixteen)>,
}

impl<'a> FloatInput<'a> {
    /// Takes an input on its grid.
    pub fn new(values: &'a [i64]) -> Self {
        let runs = values.as_chunks::<16>().0.iter();
        let highs = runs.clone().map(|run| Sixteen(run.map(|value| (value.wrapping_add(1 << 31) >> 32) as i32)));
        let highs = highs.enumerate().filter(|(_, run)| run.0 != [0; 16]).collect();
        Self { values, lows: runs.map(|run| Sixteen(run.map(|value| value as i32))).collect(), highs }
    }

    /// Gives each row on the grid its product, modulo 2^64. No weight may be too large.
    pub fn multiply(&self, format: FloatFormat, rows: &[u8], products: &mut [i64]) {
        dispatch(Multiply { input: self, format, rows, products });
    }

    #[inline(always)]
    fn product<V: Vector>(&self, format: FloatFormat, row: &[u8]) -> i64 {
        let ([mut low, mut high, mut least], size) = ([V::splat(0); 3], 16 * format.bytes());
        for (floats, input) in row.chunks_exact(size).zip(&self.lows) {
            fetch_ahead(floats);
            let weights = V::on_grid(format, floats);
            (low, least) = (low.add(input.times(weights)), least.min_words(weights));
        }
        // Hardly any model has a weight of 128 or more, which does not fit in a word.
        if least.has_least_word() {
            return plain_dot(format, row, self.values);
        }
        for (index, input) in &self.highs {
            high = high.add(input.times(V::on_grid(format, &row[index * size..])));
        }
        let (row_rest, input_rest) = (&row[size * self.lows.len()..], &self.values[16 * self.lows.len()..]);
        let rest = if row_rest.is_empty() { 0 } else { plain_dot(format, row_rest, input_rest) };
        low.add(high.shl(V::splat(32))).to_lanes().into_iter().fold(rest, i64::wrapping_add)
    }
}

struct Multiply<'a> {
    input: &'a FloatInput<'a>,
    format: FloatFormat,
    rows: &'a [u8],
    products: &'a mut [i64],
}

impl Kernel for Multiply<'_> {
    #[inline(always)]
    fn run<V: Vector>(self) {
        let Self { input, format, rows, products } = self;
        for (product, row) in products.iter_mut().zip(rows.chunks_exact(input.values.len() * format.bytes())) {
            // Each format gets a loop of its own.
            *product = match format {
                FloatFormat::F32 => input.product::<V>(FloatFormat::F32, row),
                FloatFormat::F16 => input.product::<V>(FloatFormat::F16, row),
                FloatFormat::BF16 => input.product::<V>(FloatFormat::BF16, row),
            };
        }
    }
}

vectorised! {
    fn plain_dot(format: FloatFormat, row: &[u8], input: &[i64]) -> i64 {
        let mut sum = 0_i64;
        format.for_each(row, input.iter(), #[inline(always)] |weight, &x| sum = sum.wrapping_add(on_grid(weight).wrapping_mul(x)));
        sum
    }
}
