//! Freivalds' check: wrong products pass with probability 2^-61, and right ones always.

use crate::math::field::{self, P};
use crate::math::grid::{GridInput, with_block};
use crate::math::vectorised;

/// The products that are read twice in a row, and so should fit the nearest cache.
const RUN: usize = 2048;

/// A fold's element is cut here into two factors that a 32-bit multiplier takes.
const LOW_BITS: u32 = 31;

/// Whether `r·products ≡ fold·input`, with as much of r and of `fold` as those need.
pub fn freivalds(r: &[u64], fold: &[u64], input: &GridInput, products: &[i64]) -> bool {
    let (weights, offsets) = fold.split_at(input.codes.len().max(input.values.len()));
    let of_weights =
        if input.codes.is_empty() { field::dot(weights, &input.values) } else { dot_blocks(weights, input) };
    let expected = of_weights + field::dot(&offsets[..input.excess.len()], &input.excess);

    let mut runs = r[..products.len()].chunks(RUN).zip(products.chunks(RUN));
    let found = runs.try_fold(0, |sum, (r, products)| {
        let is_in_range = field::in_range(products);
        is_in_range.then(|| (sum + field::dot(r, products)) % P)
    });
    found.is_some_and(|found| found == expected % P)
}

/// The dot product with each block's codes, times its scale.
fn dot_blocks(elements: &[u64], input: &GridInput) -> u64 {
    let scales = Vec::from_iter(input.scales.iter().map(|&scale| field::lift(scale)));
    let [low, high] =
        block_dots(elements, &input.codes, scales.len()).map(|dots| u128::from(field::dot(&scales, &dots)));
    field::reduce(low + (high << LOW_BITS))
}

vectorised! {
    /// For the low and the high bits of the elements, the dot product with each block of codes. Those stay below 2^54.
    fn block_dots(elements: &[u64], codes: &[i8], blocks: usize) -> [Vec<i64>; 2] {
        let [mut lows, mut highs] = [0; 2].map(|_| vec![0; blocks]);
        with_block(codes.len() / blocks, #[inline(always)] |size| {
            let blocks = elements.chunks_exact(size).zip(codes.chunks_exact(size));
            for ((elements, codes), (low, high)) in blocks.zip(lows.iter_mut().zip(&mut highs)) {
                (*low, *high) = elements.iter().zip(codes).fold((0, 0), |(low, high), (&element, &code)| {
                    let times_code = |bits: u64| (bits % (1 << LOW_BITS)) as i64 * i64::from(code);
                    (low + times_code(element), high + times_code(element >> LOW_BITS))
                });
            }
        });
        [lows, highs]
    }
}
