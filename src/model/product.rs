//! Exact products of quantised rows with an input that has codes.

use super::WeightMatrix;
use super::blocks::{self, Blocks, Pass};
use super::strip::{GROUP, Offsets, RUN, STRIP, Strip};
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
    /// What offsets are multiplied by: the sums of each run's first group, with any excess, and of its second.
    whole_sums: [[i64; STRIP / RUN]; 2],
}

impl Span {
    /// What each run of a strip adds to its row's product.
    #[inline(always)]
    fn terms<V: Vector, B: Blocks>(&self, strip: Strip<V>) -> V {
        let runs = strip.scales.weigh(V::dots(strip.codes, B::CODE_BITS, &self.codes));
        let (first, second) = (V::from_lanes(self.whole_sums[0]), V::from_lanes(self.whole_sums[1]));
        let offsets = strip.whole_offsets();
        let taken = if strip.scales.is_shared() {
            offsets[0].mul(first.add(second))
        } else {
            offsets[0].mul(first).add(offsets[1].mul(second))
        };
        runs.mul(V::from_lanes(self.scales)).sub(taken)
    }

    /// The same for a plain input. Its scales apply to the offsets too, which leaves one 64-bit multiplication.
    #[inline(always)]
    fn plain_terms<V: Vector, B: Blocks>(&self, Strip { codes, scales, offsets }: Strip<V>) -> V {
        let sums = V::new(transmute!(self.sums));
        let runs = match offsets {
            Offsets::Zero(128) => scales.weigh(V::signed_dots(codes, &self.codes, sums)),
            Offsets::Zero(code) => scales.weigh(V::dots(codes, B::CODE_BITS, &self.codes).add_words(sums.times(-code))),
            Offsets::Own(offsets) => scales.weigh(V::dots(codes, B::CODE_BITS, &self.codes)).sub(offsets.weigh(sums)),
        };
        runs.mul(V::from_lanes(self.scales))
    }
}

/// An input, laid out for the kernel.
pub struct Input {
    spans: Vec<Span>,
    form: Form,
}

/// What an input needs of the kernel.
#[derive(Clone, Copy)]
enum Form {
    /// Like most inputs, it has no excess and no code of −128.
    Plain,
    General,
    /// The weights' factors are rounded first.
    HalfWeights,
}

impl Input {
    pub fn new(input: &GridInput) -> Self {
        let empty = Span { codes: [0; _], sums: [0; _], scales: [0; _], whole_sums: [[0; _]; 2] };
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
        for Span { sums, scales, whole_sums, .. } in &mut spans {
            *whole_sums =
                [0, 1].map(|second| std::array::from_fn(|run| scales[run] * i64::from(sums[2 * run + second])));
        }
        let firsts = spans.iter_mut().flat_map(|span| &mut span.whole_sums[0]).step_by(runs_per_block);
        firsts.zip(&input.excess).for_each(|(sum, excess)| *sum += excess);
        let form = match (input.half_weights, &input.excess[..], input.codes.iter().copied().fold(0, i8::min)) {
            (true, ..) => Form::HalfWeights,
            (false, [], -127..) => Form::Plain,
            (false, ..) => Form::General,
        };
        Self { spans, form }
    }

    /// Gives each row its product.
    pub fn multiply(&self, matrix: WeightMatrix, products: &mut [i64]) {
        assert_eq!(self.spans.len(), matrix.columns.div_ceil(STRIP));
        blocks::run(matrix.kind, Multiply { input: self, matrix, products });
    }

    /// Terms may wrap: the grid keeps the whole sum in range, and that is all that counts modulo 2^64.
    #[inline(always)]
    fn product<V: Vector, B: Blocks>(&self, form: Form, row: &[u8]) -> i64 {
        let mut total = V::splat(0);
        for (bytes, span) in row.chunks_exact(B::BYTES).zip(&self.spans) {
            fetch_ahead(bytes);
            let strip = B::read::<V>(bytes);
            total = total.add(match form {
                Form::Plain => span.plain_terms::<V, B>(strip),
                Form::General => span.terms::<V, B>(strip),
                Form::HalfWeights => span.terms::<V, B>(strip.rounded_to_halves()),
            });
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
            // Each form gets a loop without branches, which keeps its vectors in registers.
            *product = match input.form {
                Form::Plain => input.product::<V, B>(Form::Plain, &rest[..length]),
                Form::General => input.product::<V, B>(Form::General, &rest[..length]),
                Form::HalfWeights => input.product::<V, B>(Form::HalfWeights, &rest[..length]),
            };
        }
    }
}
