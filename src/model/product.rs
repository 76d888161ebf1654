//! Exact products of quantised rows with an input that has codes.

use super::WeightMatrix;
use super::blocks::{self, Blocks, Pass};
use super::strip::{GROUP, Offsets, RUN, STRIP};
use crate::math::grid::GridInput;
use crate::math::vector::{Kernel, Vector, dispatch, fetch_ahead};
use std::marker::PhantomData;
use zerocopy::transmute;

/// The elements that meet one strip of each row. Past the input's end all is zero.
#[derive(Clone)]
#[repr(C, align(64))]
struct Span {
    codes: [i8; STRIP],
    /// The sum of each group's codes.
    sums: [i32; STRIP / GROUP],
    scales: [i64; STRIP / RUN],
    excess: [i64; STRIP / RUN],
}

/// An input, laid out for the kernel.
pub struct Input {
    spans: Vec<Span>,
    has_excess: bool,
    half_weights: bool,
    /// It has neither, nor a code of −128, as with nearly all inputs.
    is_plain: bool,
}

impl Input {
    pub fn new(input: &GridInput) -> Self {
        let empty = Span { codes: [0; _], sums: [0; _], scales: [0; _], excess: [0; _] };
        let mut spans = vec![empty; input.codes.len().div_ceil(STRIP)];
        for (span, codes) in spans.iter_mut().zip(input.codes.chunks(STRIP)) {
            span.codes[..codes.len()].copy_from_slice(codes);
            for (sum, group) in span.sums.iter_mut().zip(codes.as_chunks::<GROUP>().0) {
                *sum = group.iter().map(|&code| i16::from(code)).sum::<i16>().into();
            }
        }
        let runs_per_block = input.codes.len() / RUN / input.scales.len();
        let scales = input.scales.iter().flat_map(|&scale| std::iter::repeat_n(scale, runs_per_block));
        spans.iter_mut().flat_map(|span| &mut span.scales).zip(scales).for_each(|(slot, scale)| *slot = scale);
        let firsts = spans.iter_mut().flat_map(|span| &mut span.excess).step_by(runs_per_block);
        firsts.zip(&input.excess).for_each(|(slot, &excess)| *slot = excess);
        let (has_excess, half_weights) = (!input.excess.is_empty(), input.half_weights);
        let is_plain = !has_excess && !half_weights && input.codes.iter().copied().fold(0, i8::min) > i8::MIN;
        Self { spans, has_excess, half_weights, is_plain }
    }

    /// Gives each row its product.
    pub fn multiply(&self, matrix: WeightMatrix, products: &mut [i64]) {
        assert_eq!(self.spans.len(), matrix.columns.div_ceil(STRIP));
        blocks::run(matrix.kind, Multiply { input: self, matrix, products });
    }

    /// Terms may wrap: the grid keeps the whole sum in range, and that is all that counts modulo 2^64.
    #[inline(always)]
    fn product<V: Vector, B: Blocks, const IS_PLAIN: bool>(&self, row: &[u8]) -> i64 {
        let mut total = V::splat(0);
        for (bytes, span) in row.chunks_exact(B::BYTES).zip(&self.spans) {
            fetch_ahead(bytes);
            let mut strip = B::read::<V>(bytes);
            if !IS_PLAIN && self.half_weights {
                strip.round_to_halves();
            }
            let sums = V::new(transmute!(span.sums));
            let runs = match strip.offsets {
                Offsets::Zero(128) if IS_PLAIN => strip.scales.weigh(V::signed_dots(strip.codes, &span.codes, sums)),
                Offsets::Zero(code) => {
                    strip.scales.weigh(V::dots(strip.codes, B::CODE_BITS, &span.codes).add_words(sums.times(-code)))
                }
                Offsets::Own(offsets) => {
                    strip.scales.weigh(V::dots(strip.codes, B::CODE_BITS, &span.codes)).sub(offsets.weigh(sums))
                }
            };
            total = total.add(runs.mul(V::from_lanes(span.scales)));
            if !IS_PLAIN && self.has_excess {
                total = total.sub(strip.whole_offsets()[0].mul(V::from_lanes(span.excess)));
            }
        }
        total.to_lanes().into_iter().fold(0, i64::wrapping_add)
    }
}

struct Multiply<'a> {
    input: &'a Input,
    matrix: WeightMatrix<'a>,
    products: &'a mut [i64],
}

impl Pass for Multiply<'_> {
    fn run<B: Blocks>(self) {
        dispatch((self, PhantomData::<B>));
    }
}

impl<B: Blocks> Kernel for (Multiply<'_>, PhantomData<B>) {
    #[inline(always)]
    fn run<V: Vector>(self) {
        let Multiply { input, matrix, products } = self.0;
        let (row_bytes, length, mut padded) = (matrix.row_bytes(), input.spans.len() * B::BYTES, Vec::new());
        for (index, product) in products.iter_mut().enumerate() {
            // A row's last strip may reach into the next rows, whose weights then meet zeros.
            let mut rest = &matrix.bytes[index * row_bytes..];
            if rest.len() < length {
                rest.clone_into(&mut padded);
                padded.resize(length, 0);
                rest = &padded;
            }
            // A plain input gets a loop without branches, which keeps its vectors in registers.
            *product = if input.is_plain {
                input.product::<V, B, true>(&rest[..length])
            } else {
                input.product::<V, B, false>(&rest[..length])
            };
        }
    }
}
