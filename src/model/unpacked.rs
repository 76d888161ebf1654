//! A quantised row, unpacked to memory.

use super::blocks::{self, Blocks, MAX_BYTES, Pass};
use super::quant::WeightType;
use super::strip::{GROUP, STRIP};
use crate::math::field::RowSum;
use crate::math::grid::WEIGHT_EXPONENT;
use crate::math::vector::{Kernel, Vector, dispatch, fetch_ahead};
use crate::math::{float, vectorised};
use std::marker::PhantomData;

/// Weight = scale · code − offset. Weights of zero pad the row to whole strips.
pub struct Unpacked {
    /// One for each weight.
    pub codes: Vec<u8>,
    /// One for each group.
    pub scales: Vec<i64>,
    /// One for each group.
    pub offsets: Vec<i64>,
}

impl Unpacked {
    /// Room for a row.
    pub fn new(columns: usize) -> Self {
        let groups = columns.next_multiple_of(STRIP) / GROUP;
        Self { codes: vec![0; groups * GROUP], scales: vec![0; groups], offsets: vec![0; groups] }
    }

    /// Takes in a row of any type that has codes. `half_weights` rounds each scale and offset to eleven bits.
    pub fn unpack(&mut self, kind: WeightType, row: &[u8], half_weights: bool) {
        blocks::run(kind, Unpack { into: self, row, half_weights });
    }

    /// The weights.
    pub fn decode(&self, weights: &mut [i64]) {
        decode(self, weights);
    }

    /// The Euclidean norm, or infinity if an offset is too large for a fold.
    pub fn norm(&self) -> f64 {
        norm(self)
    }

    #[inline(always)]
    fn groups(&self) -> impl Iterator<Item = ((&[u8; GROUP], &i64), &i64)> {
        // The barrier makes LLVM vectorise within a group. Across groups it would gather single bytes.
        self.codes.as_chunks().0.iter().zip(&self.scales).zip(&self.offsets).inspect(|_| std::hint::black_box(()))
    }
}

vectorised! {
    fn decode(row: &Unpacked, weights: &mut [i64]) {
        for (weights, ((codes, &scale), &offset)) in weights.as_chunks_mut::<GROUP>().0.iter_mut().zip(row.groups()) {
            for (weight, &code) in weights.iter_mut().zip(codes) {
                *weight = scale * i64::from(code) - offset;
            }
        }
    }
}

vectorised! {
    fn norm(row: &Unpacked) -> f64 {
        if row.offsets.iter().fold(0, |all, offset| all | offset.unsigned_abs()) >> RowSum::ENTRY_BITS != 0 {
            return f64::INFINITY;
        }
        // A group has one weight for each accumulator of the lane sum. A scale's mantissa is short, so only the
        // subtraction rounds, as converting the integer weight would.
        let mut lanes = [0.0; GROUP];
        for ((codes, &scale), &offset) in row.groups() {
            for (lane, &code) in lanes.iter_mut().zip(codes) {
                let weight = scale as f64 * f64::from(code) - offset as f64;
                *lane += weight * weight;
            }
        }
        let lanes = std::hint::black_box(lanes);
        float::sum_of(&lanes, &lanes, |lane, _| lane).sqrt() * float::power_of_two(-WEIGHT_EXPONENT)
    }
}

struct Unpack<'a> {
    into: &'a mut Unpacked,
    row: &'a [u8],
    half_weights: bool,
}

impl Pass for Unpack<'_> {
    fn run<B: Blocks>(self) {
        dispatch((self, PhantomData::<B>));
    }
}

impl<B: Blocks> Kernel for (Unpack<'_>, PhantomData<B>) {
    #[inline(always)]
    fn run<V: Vector>(self) {
        let (Unpack { into, row, half_weights }, mut padded) = (self.0, [0; MAX_BYTES]);
        let factors = into.scales.as_chunks_mut().0.iter_mut().zip(into.offsets.as_chunks_mut().0);
        let outputs = into.codes.as_chunks_mut::<STRIP>().0.iter_mut().zip(factors);
        for (mut bytes, (codes, (scales, offsets))) in row.chunks(B::BYTES).zip(outputs) {
            if bytes.len() < B::BYTES {
                padded[..bytes.len()].copy_from_slice(bytes);
                bytes = &padded;
            } else {
                fetch_ahead(&bytes[..B::BYTES]);
            }
            let mut strip = B::read::<V>(bytes);
            if half_weights {
                strip = strip.rounded_to_halves();
            }
            for (codes, vector) in codes.as_chunks_mut().0.iter_mut().zip(strip.codes) {
                *codes = vector.bytes();
            }
            (*scales, *offsets) = (interleave(strip.scales.multiples(1)), interleave(strip.whole_offsets()));
        }
    }
}

#[inline(always)]
fn interleave<V: Vector>([first, second]: [V; 2]) -> [i64; 16] {
    let lanes = [first.to_lanes(), second.to_lanes()];
    std::array::from_fn(|group| lanes[group % 2][group / 2])
}
